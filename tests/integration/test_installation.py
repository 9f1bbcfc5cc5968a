import os
from pathlib import Path

from support.reports import run_python

REPOSITORY = Path(__file__).parents[2]


def test_docking_and_detecting_import_no_torch_and_open_no_socket(short_directory):
    script = """if True:
        import sys, napari
        from napari_dgpmil import detect
        events = []
        sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and events.append(event))
        viewer = napari.Viewer(show=False)
        viewer.window.add_plugin_dock_widget("napari-dgpmil", "ICH detection")
        print(detect(sys.argv[1], device="cpu").status, "torch" in sys.modules, events)
    """
    assert run_python("-c", script, short_directory).split() == ["ich_suspected", "False", "[]"]


def test_the_manifest_is_valid():
    from npe2 import PluginManifest

    manifest = PluginManifest.from_distribution("napari-dgpmil")
    manifest.validate_imports()
    assert [sample.key for sample in manifest.contributions.sample_data] == ["phantom", "rsna-bleed", "ge-tilted"]


def test_a_wheel_built_from_git_is_complete_and_detects_outside_the_checkout(short_directory, tmp_path):
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    run_python("-m", "pip", "wheel", *options, "--wheel-dir", tmp_path, f"git+{REPOSITORY.as_uri()}")
    site = tmp_path / "site"
    run_python("-m", "pip", "install", *options, "--no-compile", "--target", site, *tmp_path.glob("*.whl"))
    packages = {"napari_dgpmil": "napari_dgpmil", "training": "napari_dgpmil_training"}
    for source_name, package_name in {**packages, "sample_data": "napari_dgpmil_samples"}.items():
        for path in (REPOSITORY / source_name).rglob("__init__.py"):
            assert (site / package_name / path.relative_to(REPOSITORY / source_name)).exists()

    script = """if True:
        import sys, npe2, napari_dgpmil
        from napari_dgpmil.cli import app
        app(["detect", sys.argv[1], "--report", "report"], standalone_mode=False)
        print(napari_dgpmil.__file__)
        print(npe2.PluginManifest.from_distribution("napari-dgpmil")._source_file)
    """
    output = run_python("-c", script, short_directory, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert [Path(line).is_relative_to(site) for line in output.splitlines()[-2:]] == [True, True]
    assert "ICH suspected" in output and (tmp_path / "report/report.html").exists()
