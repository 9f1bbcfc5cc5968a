"""Run the examples in the README and docs/, and those that version 0.1.0 documented."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from typer.main import get_command

from napari_dgpmil import load_model, load_scan
from napari_dgpmil.cli import app
from napari_dgpmil.models import BUNDLED_PATH
from napari_dgpmil.reports.tables import get_scan_columns
from support.phantom import write_nifti

REPOSITORY = Path(__file__).parents[2]
COHORT_PAGE = REPOSITORY / "docs/cohort.md"
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
EXAMPLE_PATTERN = re.compile(r"^```python\n(?P<code>(?s:.*?))^```|^    dgpmil (?P<command>(?:.*\\\n)*.*)", re.MULTILINE)

VERSION_1_CODE = """
import inspect
from napari_dgpmil import detect, find_scans, load_model, load_scan
from napari_dgpmil.detection import grad_cam, hshap
from napari_dgpmil.scans import ScanError

model = load_model("mine.safetensors")
result = detect(load_scan("head/"), model)
print(result.verdict, result.probability, result.low, result.high)
for stack in find_scans("study/"):
    print(stack.name, detect(stack.load(), model).verdict)
scan = load_scan(path="study/", picture_window=None, series=0)
assert load_scan("study/", None, stack.name).name == stack.name
result = detect(scan, load_model())
assert inspect.signature(hshap).bind(scan=scan, model=model, index=1)
assert grad_cam(scan=scan, result=result, index=1).shape == scan.hu.shape[1:]
"""
VERSION_1_KEYS = (
    "scan", "status", "verdict", "reason", "cautions", "probability", "low", "high", "threshold", "coverage", "slices",
    "findings", "model", "device",
)  # fmt: skip
VERSION_1_COMMANDS = [
    "view",
    "view head/ --picture-window brain",
    "detect scans/ --report out/ --json --model mine.safetensors --device cuda --picture-window brain",
    "train scans.csv --out mine.safetensors",
    "train DATA/rsna-slices DATA/ct-ich --recipe bundled --picture-window brain --out b.safetensors --work WORK",
    "train scans.csv --out m.safetensors --model b --set a=1 --device mps --processes 2 --machines 2 --seed 1",
    "evaluate scans.csv --out report/ --model mine.safetensors --picture-window brain --device cpu",
    "reproduce lopez-perez scans/ study/ --out out/ --picture-window brain --processes 2 --machines 2 --seed 1",
    *(
        f"reproduce {name} scans/ --out out/ --set a=1"
        for name in ("teneggi", "features", "ablations", "mnist", "delong")
    ),
]


@pytest.fixture
def example_directory(short_directory, cohort_directory, tmp_path, monkeypatch):
    """The working directory, with every input that an example names."""
    monkeypatch.chdir(tmp_path)
    for name in ("head", "baseline", "follow-up"):
        Path(name).symlink_to(short_directory)
    Path("scans").symlink_to(cohort_directory)
    Path("mine.safetensors").symlink_to(BUNDLED_PATH)
    for name in ("positive-0", "negative-0"):
        shutil.copytree(cohort_directory / name, Path("study", name))
    write_nifti(load_scan(short_directory), tmp_path / "head.nii.gz")
    rows = [(f"ID-{path.name}", "20240101", int("positive" in path.name)) for path in cohort_directory.iterdir()]
    pd.DataFrame(rows, columns=["patient_id", "study_date", "ich"]).to_csv("clinical.csv", index=False)
    return tmp_path


def list_examples(page, group_name):
    matches = EXAMPLE_PATTERN.finditer(page.read_text("utf-8"))
    return [match[group_name] for match in matches if match[group_name]]


def split_command(command):
    return shlex.split(command.replace("\\\n", " "), comments=True)


def parse_command(command):
    """Return the parameters of `command` without running it."""
    name, *arguments = split_command(command)
    return get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != COHORT_PAGE and list_examples(page, "code")], ids=lambda page: page.name
)
def test_the_python_examples_run(page, example_directory):
    namespace = {}
    exec(compile("\n".join(list_examples(page, "code")), page.name, "exec"), namespace)
    assert namespace.keys() - {"__builtins__"}


def test_the_cohort_page_runs_from_the_directory_to_the_adapted_model(example_directory, dgpmil, monkeypatch):
    distributed = pytest.importorskip("distributed")

    class InProcessCluster(distributed.LocalCluster):
        def __init__(self, **_slurm_options):
            addresses = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            super().__init__(n_workers=1, processes=False, **addresses)

        def scale(self, n=1, **_slurm_options):
            super().scale(n)

    monkeypatch.setitem(sys.modules, "dask_jobqueue", SimpleNamespace(SLURMCluster=InProcessCluster))
    namespace = {}
    for match in EXAMPLE_PATTERN.finditer(COHORT_PAGE.read_text("utf-8").replace("--jobs 4", "--jobs 1")):
        if match["code"]:
            exec(match["code"], namespace)
        else:
            dgpmil(*split_command(match["command"]))
    cohort = pd.read_csv("cohort.csv")
    assert len(cohort) == len(namespace["table"]) == 8 and cohort.probability.notna().all()
    assert Path("evaluation/report.html").exists()
    assert set(pd.read_csv("results-0.3/scans.csv").threshold) == {0.3}
    assert set(pd.read_csv("results-site/scans.csv").model) == {load_model("site.safetensors").label}


def test_the_reference_names_every_option_key_and_column(short_directory, tmp_path, dgpmil):
    reference = (REPOSITORY / "docs/reference.md").read_text("utf-8")
    record = json.loads(dgpmil("detect", short_directory, "--json", "--identifiers", "--report", tmp_path).stdout)
    options = [option for parameter in get_command(app).commands["detect"].params for option in parameter.opts[:1]]
    columns = [column for column in get_scan_columns(True) if not column.endswith("_probability")]
    names = {*options, *record, *record["lesions"][0], *record["findings"][0], *record["slices"][0], *columns}
    names |= {name.replace(record["id"], "ID") for name in record["files"]}
    assert {name for name in names if f"`{name}" not in reference} == {"paths"}


@pytest.mark.parametrize("command", VERSION_1_COMMANDS)
def test_version_1_commands_still_parse(command, example_directory):
    assert parse_command(command)


def test_version_1_python_still_runs(example_directory, dgpmil):
    namespace = {}
    exec(VERSION_1_CODE, namespace)
    record = json.loads(dgpmil("detect", "head/", "--model", "mine.safetensors", "--json").stdout)
    assert (record["source"], record["format_version"]) == ("head/", 1)
    assert all(key in record and hasattr(namespace["result"], key) for key in VERSION_1_KEYS)
    with pytest.raises(namespace["ScanError"]):
        load_scan("study/")
