"""`dgpmil detect --report`: its files, its refusal to overwrite, and --resume."""

import json
import re
import shutil
import signal
import subprocess
import sys
import tracemalloc
from contextlib import closing
from functools import partial

import nibabel
import numpy as np
import psutil
import pytest

from napari_dgpmil import detect, load_scan
from napari_dgpmil.batch import report_writer, scan_output, worker
from napari_dgpmil.batch.report_directory import FINAL_FILE_NAMES, INCOMPLETE_TABLE_NAME, JOURNAL_NAME, ReportDirectory
from napari_dgpmil.batch.scan_output import ScanOutput, build_record
from support.phantom import select_slices, write_dicom_series, write_nifti
from support.reports import DETECT_COMMAND, read_table, read_visible_files

IDENTIFYING_ATTRIBUTES = {"AccessionNumber": "ACC0815", "StudyDate": "20310203"}


@pytest.fixture(scope="module")
def slab(positive_scan):
    return select_slices(positive_scan, slice(13, 15))


@pytest.fixture
def cohort(slab, negative_scan, tmp_path):
    """Two 2-slice NIfTI scans."""
    write_nifti(slab, tmp_path / "cohort/a.nii")
    write_nifti(select_slices(negative_scan, slice(13, 15)), tmp_path / "cohort/b.nii")
    return tmp_path / "cohort"


@pytest.fixture
def detected_names(monkeypatch):
    """The names of the scans that have been through inference."""
    names = []
    monkeypatch.setattr(worker, "detect", lambda scan, *a, **k: names.append(scan.name) or detect(scan, *a, **k))
    return names


@pytest.fixture(scope="module")
def report_directory(slab, tmp_path_factory, dgpmil):
    """The report of three scans with equal voxels: a named patient, an anonymized copy and a NIfTI copy."""
    directory = tmp_path_factory.mktemp("report")
    attributes = {"SeriesDescription": "<b>頭</b>", "ManufacturerModelName": "X1", "ConvolutionKernel": "H31s"}
    attributes["SpecificCharacterSet"] = "ISO_IR 192"
    write_dicom_series(slab, directory / "=named", "ID4711", **attributes, **IDENTIFYING_ATTRIBUTES)
    write_dicom_series(slab, directory / "anonymized", "anonymous", PatientName="Anonymous")
    write_nifti(slab, directory / "copy.nii")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        dgpmil("detect", "=named", "anonymized", "copy.nii", "--report", "out")
    return directory / "out"


def test_each_scan_has_its_own_files_which_scans_csv_names(report_directory):
    scans = read_table(report_directory / "scans.csv")
    names = [cell.split("; ") for cell in scans.files]
    nifti_suffixes = {"heat-map.nii.gz", "mask.nii.gz"}
    expected = [nifti_suffixes | {"report.dcm", "segmentation.dcm"}] * 2 + [nifti_suffixes]
    assert [
        {name.removeprefix(f"{id_}-") for name in row} for id_, row in zip(scans.id, names, strict=True)
    ] == expected
    assert scans.id.is_unique and set(read_visible_files(report_directory)) == set(FINAL_FILE_NAMES).union(*names)


def test_only_the_named_patients_dicom_files_identify_the_patient(report_directory):
    export_id = read_table(report_directory / "scans.csv").id[0]
    identifiers = [b"Secret", b"ID4711", *map(str.encode, IDENTIFYING_ATTRIBUTES.values())]
    names = {path.name for path in report_directory.iterdir() if any(map(path.read_bytes().__contains__, identifiers))}
    assert names == {f"{export_id}-report.dcm", f"{export_id}-segmentation.dcm"}


def test_header_text_stays_text(report_directory):
    scans, page = read_table(report_directory / "scans.csv"), (report_directory / "report.html").read_text("utf-8")
    assert scans.source[0] == "'=named" and "<b>頭</b>" in scans.scan[0]
    assert "&lt;b&gt;頭" in page and "<b>" not in page


def test_scans_csv_has_the_acquisition_columns(report_directory):
    scans = read_table(report_directory / "scans.csv")
    assert scans.loc[0, ["scanner", "kernel", "slice_thickness_mm"]].tolist() == ["Phantom X1", "H31s", "5.0"]


def test_the_tables_and_the_mask_agree(report_directory):
    scans, lesions = (read_table(report_directory / name) for name in ("scans.csv", "lesions.csv"))
    records = json.loads((report_directory / "results.json").read_bytes())
    assert len(read_table(report_directory / "slices.csv")) == 6
    for row, record in zip(scans.itertuples(), records, strict=True):
        mask, rows = nibabel.load(report_directory / f"{row.id}-mask.nii.gz"), lesions[lesions.id == row.id]
        volume_ml = np.count_nonzero(mask.dataobj) * np.prod(mask.header.get_zooms()) / 1000
        expected = pytest.approx(record["volume_ml"], rel=0.01)
        assert [volume_ml, float(row.volume_ml), rows.volume_ml.astype(float).sum()] == [expected] * 3
        assert set(rows.label.astype(int)) == set(np.unique(mask.dataobj)) - {0} and rows.side.iloc[0] == "left"


def test_identifiers_are_added_on_request(slab, tmp_path, dgpmil):
    path = write_dicom_series(slab, tmp_path / "scan", "007", **IDENTIFYING_ATTRIBUTES)
    dgpmil("detect", path, "--report", tmp_path / "out", "--identifiers", "--tables-only")
    row = read_table(tmp_path / "out/scans.csv").iloc[0]
    assert (row.patient_id, row.study_date, row.accession_number) == ("007", "20310203", "ACC0815")
    assert row.series_uid == load_scan(path).identifiers["SeriesInstanceUID"]
    assert set(read_visible_files(tmp_path / "out")) == set(FINAL_FILE_NAMES)
    assert "<img" not in (tmp_path / "out/report.html").read_text("utf-8")


def test_an_uncertain_verdict_is_marked_in_every_file(short_directory, tmp_path, dgpmil):
    result = detect(short_directory)
    threshold = (result.low + result.probability) / 2
    outcome = dgpmil("detect", short_directory, "--threshold", threshold, "--report", tmp_path)
    assert "Uncertain" in outcome.stdout and "Uncertain" in outcome.stderr
    for name in ("scans.csv", "slices.csv", "lesions.csv"):
        assert set(read_table(tmp_path / name).uncertain) == {"True"}
    assert json.loads((tmp_path / "results.json").read_bytes())[0]["uncertain"] is True
    for pattern in ("report.html", "*-report.dcm", "*-segmentation.dcm"):
        assert b"uncertain" in next(tmp_path.glob(pattern)).read_bytes().lower(), pattern
    for path in tmp_path.glob("*.nii.gz"):
        assert b"uncertain" in nibabel.load(path).header["descrip"].item()


def test_a_failed_export_keeps_the_verdict_and_says_why(cohort, tmp_path, dgpmil, monkeypatch):
    monkeypatch.setattr(scan_output, "compute_heat_map", lambda *_: 1 / 0)
    outcome = dgpmil("detect", cohort / "a.nii", "--report", tmp_path / "out")
    row = read_table(tmp_path / "out/scans.csv").iloc[0]
    assert (row.status, row.files) == ("ich_suspected", f"{row.id}-mask.nii.gz")
    assert row.skipped.startswith("No heat map") and row.skipped in outcome.stderr


def test_a_large_batch_links_to_one_page_for_each_scan(cohort, tmp_path, dgpmil, monkeypatch):
    monkeypatch.setattr(report_writer, "MAX_EMBEDDED_SCAN_COUNT", 1)
    dgpmil("detect", cohort / "b.nii", cohort / "a.nii", "--report", output_directory := tmp_path / "out")
    page = (output_directory / "report.html").read_text("utf-8")
    linked_pages = [(output_directory / url).read_text("utf-8") for url in re.findall('href="(.*?)"', page)]
    assert "<img" not in page and ["<img" in linked_page for linked_page in linked_pages] == [True, True]
    assert "a.nii" in linked_pages[0]  # The positive scan is listed first.


def test_a_report_inside_the_input_adds_no_scans(cohort, dgpmil):
    write_dicom_series(load_scan(cohort / "a.nii"), cohort / "dicom")
    first = dgpmil("detect", cohort, "--json", "--report", cohort / "out").stdout
    assert len(dgpmil("detect", cohort, "--json").stdout.splitlines()) == len(first.splitlines()) == 3


def test_a_second_report_is_refused_and_changes_nothing(report_directory, dgpmil):
    files = read_visible_files(report_directory)
    outcome = dgpmil("detect", "absent", "--report", report_directory, status=2)
    assert "--resume" in outcome.stderr and read_visible_files(report_directory) == files


@pytest.mark.parametrize("name", [*FINAL_FILE_NAMES, INCOMPLETE_TABLE_NAME, "0123456789ab-mask.nii.gz"])
@pytest.mark.parametrize("options", [[], ["--resume"]])
def test_a_users_file_with_an_export_name_is_kept(tmp_path, dgpmil, name, options):
    (tmp_path / name).write_text("mine")
    assert name in dgpmil("detect", "absent", "--report", tmp_path, *options, status=2).stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_two_runs_cannot_share_a_directory(tmp_path, dgpmil):
    with closing(ReportDirectory(tmp_path)):
        assert "Another run" in dgpmil("detect", "absent", "--report", tmp_path, "--resume", status=2).stderr


def test_a_directory_whose_report_was_deleted_can_be_reused(tmp_path, dgpmil):
    dgpmil("detect", "first", "--report", tmp_path, status=1)
    for name in FINAL_FILE_NAMES:
        (tmp_path / name).unlink()
    dgpmil("detect", "second", "--report", tmp_path, "--threshold", 0.3, status=1)
    assert read_table(tmp_path / "scans.csv").source.tolist() == ["second"]


def test_a_killed_batch_resumes_to_the_uninterrupted_tables(cohort_directory, tmp_path, dgpmil, detected_names):
    killed, uninterrupted = tmp_path / "killed", tmp_path / "uninterrupted"
    command = [*DETECT_COMMAND, cohort_directory, "--json", "--report", killed, "--jobs", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        printed_names = [json.loads(process.stdout.readline())["scan"] for _ in range(2)]
        children = psutil.Process(process.pid).children()
        process.kill()
        process.stdout.read()  # The workers share the pipe, so it ends only when they have exited too.
    assert len(children) >= 2
    assert read_table(killed / INCOMPLETE_TABLE_NAME).scan.tolist()[:2] == printed_names
    assert not set(FINAL_FILE_NAMES) & set(read_visible_files(killed))
    with (killed / JOURNAL_NAME).open("ab") as journal:
        journal.write(b'{"key": "truncated')
    (killed / f".{'0' * 32}.part").touch()

    resumed_output = dgpmil("detect", cohort_directory, "--json", "--report", killed, "--resume").stdout
    assert detected_names and not set(detected_names) & set(printed_names)
    assert resumed_output == dgpmil("detect", cohort_directory, "--json", "--report", uninterrupted).stdout
    resumed_files, expected_files = read_visible_files(killed), read_visible_files(uninterrupted)
    assert {path.name for path in killed.iterdir()} == {*expected_files, JOURNAL_NAME}
    assert [name for name in FINAL_FILE_NAMES if resumed_files[name] != expected_files[name]] == []


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_exits_with_130_and_leaves_the_report_visibly_incomplete(short_directory, tmp_path):
    command = [*DETECT_COMMAND, *[short_directory] * 100, "--json", "--report", tmp_path, "--tables-only"]
    restore_handler = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job inherits SIG_IGN.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=restore_handler
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert process.returncode == 130 and b"--resume" in errors and b"Traceback" not in errors
    assert list(read_visible_files(tmp_path)) == [INCOMPLETE_TABLE_NAME]


def test_the_writer_keeps_no_record_in_memory(positive_result, tmp_path):
    def measure_peak_bytes(scan_count):
        keys = [f"{index:012x}" for index in range(scan_count)]
        tracemalloc.start()
        with closing(ReportDirectory(tmp_path / str(scan_count))) as directory:
            writer = report_writer.ReportWriter(directory)
            for key in keys:
                writer.add_output(key, key, ScanOutput(build_record(key, None, positive_result, None, False)))
            writer.finish(keys)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    _warm_up, small, large = map(measure_peak_bytes, (1, 10, 110))
    record_bytes = (tmp_path / "1/results.json").stat().st_size
    assert (large - small) / 100 < record_bytes / 4


def test_a_failure_while_writing_the_tables_leaves_the_report_visibly_incomplete(cohort, dgpmil, monkeypatch):
    def fill_disk(_):
        yield b"["
        raise OSError("No space left on device")

    arguments = ("detect", cohort, "--tables-only", "--report", output_directory := cohort.parent / "out")
    with monkeypatch.context() as patch:
        patch.setattr(report_writer, "encode_records", fill_disk)
        assert "No space" in dgpmil(*arguments, status=2).stderr
    assert set(read_visible_files(output_directory)) == {INCOMPLETE_TABLE_NAME, "slices.csv", "lesions.csv"}
    dgpmil(*arguments, "--resume")
    assert set(read_visible_files(output_directory)) == set(FINAL_FILE_NAMES)


def test_resume_assesses_only_new_changed_and_failed_scans(cohort, slab, dgpmil, detected_names):
    arguments = ("--tables-only", "--resume", "--report", output_directory := cohort.parent / "out")
    (cohort / "c.nii").write_bytes(b"still being copied")
    dgpmil("detect", cohort, *arguments, status=1)
    for name in "bcd":
        write_nifti(slab, cohort / f"{name}.nii")
    detected_names.clear()
    dgpmil("detect", f"{cohort}/", *arguments)
    scans = read_table(output_directory / "scans.csv")
    assert sorted(detected_names) == ["b.nii", "c.nii", "d.nii"]
    assert scans.status.tolist() == ["ich_suspected"] * 4 and set(scans.source) == {f"{cohort}/"}


def test_resume_restores_a_deleted_export_and_keeps_an_edited_one(cohort, dgpmil):
    arguments = ("detect", cohort / "a.nii", "--resume", "--report", output_directory := cohort.parent / "out")
    dgpmil(*arguments)
    heat_map_path, mask_path = sorted(output_directory.glob("*.nii.gz"))
    heat_map_path.unlink()
    mask_path.write_bytes(b"edited")
    dgpmil(*arguments)
    assert heat_map_path.exists() and mask_path.read_bytes() == b"edited"


@pytest.mark.parametrize("change", ["--threshold", "--identifiers", "paths", "scans.csv"])
def test_resume_refuses_to_mix_settings_drop_rows_or_replace_an_edited_table(cohort, dgpmil, change):
    arguments = ["--tables-only", "--resume", "--report", output_directory := cohort.parent / "out"]
    dgpmil("detect", cohort, *arguments)
    if change == "paths":
        shutil.move(cohort / "b.nii", cohort.parent)
    elif change == "scans.csv":
        (output_directory / change).write_text("with my own column")
    else:
        arguments += {"--threshold": [change, 0.123], "--identifiers": [change]}[change]
    files = read_visible_files(output_directory)
    assert change in dgpmil("detect", cohort, *arguments, status=2).stderr
    assert read_visible_files(output_directory) == files
