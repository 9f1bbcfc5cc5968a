import json
import os
import shutil
import subprocess
import tarfile

import numpy as np
import pydicom
import pytest
from PIL import Image

from napari_dgpmil import detect, load_scan
from napari_dgpmil.batch import items, terminal_progress, worker
from support.phantom import select_slices, write_dicom_series
from support.reports import DETECT_COMMAND, run_python
from support.scan_forms import compress_jpeg_2000, write_raster_images


def parse_records(outcome):
    return [json.loads(line) for line in outcome.stdout.splitlines()]


def test_json_equals_the_python_result_and_a_bad_path_stops_nothing(short_directory, dgpmil):
    outcome = dgpmil("detect", "absent", short_directory, "--json", status=1)
    missing, assessed = parse_records(outcome)
    expected = detect(short_directory)
    assert (missing["source"], missing["status"], missing["slices"], missing["lesions"]) == (
        ("absent", "not_assessed", [], [])
    )
    assert (assessed["status"], assessed["reason"]) == ("ich_suspected", None)
    assert (assessed["probability"], assessed["volume_ml"]) == (expected.probability, expected.volume_ml)
    assert assessed["slices"] == [row._asdict() for row in expected.slices]
    assert outcome.stderr.startswith("2 scans: 1 ICH suspected") and outcome.stderr.endswith(", 1 Not assessed.\n")


def test_the_text_output_names_the_verdict_findings_lesions_and_cautions(short_directory, dgpmil):
    output = dgpmil("detect", short_directory).stdout
    for text in ("ICH suspected", "Slices 1–4", "mL in total", "Lesion 1", "Caution: Partial coverage"):
        assert text in output


def test_every_scan_in_a_directory_gives_a_row(short_directory, positive_scan, tmp_path, dgpmil):
    cohort = tmp_path / "cohort"
    write_dicom_series(select_slices(positive_scan, slice(0, 2)), cohort / "mr", Modality="MR")
    (cohort / "jpeg").mkdir()
    Image.fromarray(np.clip((positive_scan.hu[14] + 10) * 2.55, 0, 255).astype(np.uint8)).save(cohort / "jpeg/1.jpg")
    (cohort / "truncated.nii.gz").write_bytes(b"\x1f\x8b")
    with tarfile.open(cohort / "archive.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(short_directory, "series")
    records = parse_records(dgpmil("detect", cohort, "--json", status=1))
    for name, status in {"archive": "ich_suspected", **dict.fromkeys(["jpeg", "mr", "trunc"], "not_assessed")}.items():
        assert [record["status"] for record in records if record["scan"].startswith(name)] == [status]
    assert len(records) == 4 and all(record["reason"] or record["slices"] for record in records)


@pytest.mark.parametrize(("module", "function_name"), [(items, "find_scans"), (worker, "detect")])
@pytest.mark.parametrize("error", [ZeroDivisionError("defect"), MemoryError(), OSError("unplugged")])
def test_any_exception_from_one_scan_gives_a_row(cohort_directory, dgpmil, monkeypatch, module, function_name, error):
    original_function = getattr(module, function_name)

    def fail_on_positive(source, *arguments, **options):
        if "positive" in (source if isinstance(source, str) else source.identifiers["PatientID"]):
            raise error
        return original_function(source, *arguments, **options)

    monkeypatch.setattr(module, function_name, fail_on_positive)
    monkeypatch.chdir(cohort_directory)
    failed, assessed = parse_records(dgpmil("detect", "positive-0", "negative-0", "--json", status=1))
    assert failed["status"] == "not_assessed" and type(error).__name__ in failed["reason"]
    assert assessed["slices"]


@pytest.mark.parametrize(
    "options",
    [
        ["--device", "abacus"],
        ["--model", "absent"],
        ["--picture-window", "lung"],
        ["--threshold", "1.5"],
        ["--threshold", "nan"],
        ["--threshold", "lenient"],
        ["--resume"],
        ["--tables-only"],
    ],
)
def test_a_usage_error_exits_with_2_and_names_the_value(dgpmil, options):
    outcome = dgpmil("detect", "scan", *options, status=2)
    assert options[-1] in outcome.stderr and not outcome.stdout


@pytest.mark.parametrize(("threshold", "status"), [("0.000001", "ich_suspected"), ("0.999999", "no_ich_found")])
def test_the_threshold_sets_the_verdict(cohort_directory, dgpmil, threshold, status):
    (record,) = parse_records(dgpmil("detect", cohort_directory / "negative-0", "--json", "--threshold", threshold))
    assert (record["status"], record["threshold"]) == (status, pytest.approx(float(threshold)))


def test_a_preset_gives_the_same_threshold_as_in_python(short_directory, dgpmil):
    (record,) = parse_records(dgpmil("detect", short_directory, "--json", "--threshold", "specific"))
    assert record["threshold"] == detect(short_directory, threshold="specific").threshold


def test_a_log_file_receives_progress_lines(cohort_directory, dgpmil, monkeypatch):
    monkeypatch.setattr(terminal_progress, "LOG_INTERVAL_SECONDS", 0)
    outcome = dgpmil("detect", cohort_directory / "negative-0", "absent", "--json", status=1)
    assert "Assessing scans: 1 of 2, 0:00:" in outcome.stderr and len(parse_records(outcome)) == 2


@pytest.mark.parametrize(("encoding", "expected"), [("cp1252", "\\u982d-é"), ("cp932", "頭-\\xe9")])
def test_redirected_output_is_valid_in_a_windows_code_page(short_directory, tmp_path, encoding, expected):
    path = shutil.copytree(short_directory, tmp_path / "頭-é")
    environment = {**os.environ, "PYTHONIOENCODING": encoding}
    process = subprocess.run([*DETECT_COMMAND, path], capture_output=True, encoding=encoding, env=environment)
    assert process.returncode == 0, process.stderr
    assert expected in process.stdout and "Slices 1-4" in process.stdout.replace("–", "-")


def test_detect_imports_no_heavy_library(short_directory):
    script = """if True:
        import sys
        from napari_dgpmil.cli import app
        app(["detect", sys.argv[1], "--json", "--device", "cpu"], standalone_mode=False)
        print([name for name in sys.argv[2:] if name in sys.modules])
    """
    module_names = ("torch", "napari", "pandas", "matplotlib", "highdicom", "jinja2", "requests", "SimpleITK", "gdcm")
    assert run_python("-c", script, short_directory, *module_names).splitlines()[-1] == "[]"


def test_a_new_process_reads_jpeg_2000_and_png_without_pydicoms_codecs(short_directory, tmp_path):
    scan = load_scan(short_directory)
    for dataset in map(pydicom.dcmread, shutil.copytree(short_directory, tmp_path / "dicom").iterdir()):
        compress_jpeg_2000(dataset, 0)
        dataset.save_as(dataset.filename)
    (tmp_path / "png").mkdir()
    write_raster_images(scan, tmp_path / "png")
    arguments = tmp_path / "dicom", tmp_path / "png", "--json", "--picture-window", "brain"
    dicom, png = map(json.loads, run_python(*DETECT_COMMAND[1:], *arguments).splitlines())
    assert dicom["probability"] == detect(scan).probability
    assert png["probability"] == detect(tmp_path / "png", picture_window="brain").probability
