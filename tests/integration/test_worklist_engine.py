"""The worklist's stored results, reviews, exports and follow-up pairs, without a viewer."""

import os
import shutil
from concurrent.futures import CancelledError
from dataclasses import replace
from datetime import timedelta

import nibabel
import numpy as np
import pytest

from napari_dgpmil import detect, detect_many, load_scan
from napari_dgpmil.batch import (
    BatchOptions,
    assess_worklist,
    export_scan,
    export_worklist,
    find_follow_up_pairs,
    list_scans,
    load_stored_result,
)
from napari_dgpmil.batch.report_directory import INCOMPLETE_TABLE_NAME
from napari_dgpmil.detection import Result, Status, compute_heat_map
from napari_dgpmil.reviews import REVIEW_SUFFIX, ReviewEditor, ReviewStore
from napari_dgpmil.scans import ScanReference
from support.phantom import select_slices, write_dicom_series
from support.reports import read_table, read_visible_files


@pytest.fixture
def options(model):
    return BatchOptions(model)


@pytest.fixture
def cohort(cohort_directory, tmp_path):
    for name in ("negative-0", "positive-1"):
        shutil.copytree(cohort_directory / name, tmp_path / "cohort" / name)
    return tmp_path / "cohort"


def assess_directory(directory, options):
    return sorted(assess_worklist(list_scans([directory]), options))


def label_scan(path, label):
    ReviewStore().update_review(load_scan(path).content_id, lambda review: review.with_scan_label(label))


def erase_first_slice(path):
    """Return the edited result."""
    scan = load_scan(path)
    editor = ReviewEditor(scan, detect(scan))
    editor.mask[0] = 0
    editor.commit_mask([0])
    return editor.result


def test_stored_results_come_first_and_need_no_pixels(cohort, options, monkeypatch):
    items = list_scans([cohort])
    list(assess_worklist(items[1:], options))
    entries = list(assess_worklist(items, options))
    assert [entry.index for entry in entries] == [1, 0]
    assert [entry.group for entry in entries] == ["ICH suspected", "Uncertain"]  # The negative scan is partial.
    monkeypatch.delattr(ScanReference, "load")
    assert list(assess_worklist(items, options)) == entries[::-1]


def test_a_stored_result_has_its_mask_and_heat_map(cohort, options):
    assess_directory(cohort, options)
    negative_reference, reference = (item.reference for item in list_scans([cohort]))
    scan = reference.load()
    stored, expected = load_stored_result(reference, scan, options), detect(scan)
    assert stored == expected and stored.mask.any()
    np.testing.assert_array_equal(compute_heat_map(scan, stored), compute_heat_map(scan, expected))
    assert load_stored_result(reference, negative_reference.load(), options) is None
    assert load_stored_result(reference, None, replace(options, threshold=0.123)) is None


def test_a_corrupt_stored_result_is_recomputed(cohort, options, home):
    expected = assess_directory(cohort, options)
    first_path, second_path = (home / "worklist").iterdir()
    first_path.write_bytes(b"")
    second_path.write_bytes(second_path.read_bytes()[:-40])
    assert assess_directory(cohort, options) == expected


def test_a_new_patient_in_an_old_directory_inherits_no_result_or_review(cohort, options):
    """The replacement files have the same names, sizes and modification times."""
    label_scan(cohort / "negative-0", 0)
    old_entry, _ = assess_directory(cohort, options)
    for path in (cohort / "negative-0").iterdir():
        status, content = path.stat(), path.read_bytes()
        pixel_byte_count = 448 * 448 * 2
        new_pixels = (cohort / "positive-1" / path.name).read_bytes()[-pixel_byte_count:]
        path.write_bytes(content[:-pixel_byte_count] + new_pixels)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    new_entry, _ = assess_directory(cohort, options)
    assert (old_entry.review_label, new_entry.review_label, new_entry.verdict) == (0, None, "ICH suspected")


def test_a_review_follows_the_voxels_and_a_corrupt_one_affects_only_its_row(cohort, cohort_directory, options, home):
    label_scan(cohort_directory / "positive-1", 1)
    (home / "reviews" / f"{load_scan(cohort / 'negative-0').content_id}{REVIEW_SUFFIX}").write_text("{")
    for _ in ("computed", "stored"):
        negative, positive = assess_directory(cohort, options)
        assert (positive.review_label, positive.review_error) == (1, None)
        assert negative.probability is not None and REVIEW_SUFFIX in negative.review_error


def test_the_worklist_and_its_exports_use_the_edited_mask_and_say_so(cohort, options, tmp_path):
    original_entry = assess_directory(cohort, options)[1]
    edited = erase_first_slice(cohort / "positive-1")
    entry = assess_directory(cohort, options)[1]
    assert entry.is_edited and entry.volume_ml == edited.volume_ml < original_entry.volume_ml

    directory, notes = export_worklist(list_scans([cohort]), options, tmp_path)
    scans, lesions = read_table(directory / "scans.csv"), read_table(directory / "lesions.csv")
    assert (notes, scans.edited.tolist(), set(lesions.edited)) == ([], ["False", "True"], {"True"})
    assert float(scans.volume_ml[1]) == edited.volume_ml
    mask = nibabel.load(directory / f"{scans.id[1]}-mask.nii.gz")
    np.testing.assert_array_equal(np.asarray(mask.dataobj).T, edited.mask)
    assert b"edited" in mask.header["descrip"].item()
    for name in ("report.html", f"{scans.id[1]}-report.dcm", f"{scans.id[1]}-segmentation.dcm"):
        assert b"edited" in (directory / name).read_bytes().lower(), name


def test_detect_many_applies_reviews_on_request(cohort):
    edited = erase_first_slice(path := cohort / "positive-1")
    label_scan(path, 1)
    plain, reviewed = (detect_many(path, reviews=reviews).iloc[0] for reviews in (False, True))
    assert not plain.edited and (reviewed.edited, reviewed.review, reviewed.volume_ml) == (True, 1, edited.volume_ml)


def test_each_export_of_one_scan_gets_a_new_directory(cohort, tmp_path):
    scan = load_scan(cohort / "positive-1")
    review = ReviewStore().update_review(scan.content_id, lambda review: review.with_slices([1], 0))[1]
    first = export_scan("head", scan, detect(scan), tmp_path, review)
    second = export_scan("bad", None, Result("bad", Status.NOT_ASSESSED, "model", "Unreadable."), tmp_path)
    assert read_table(first.directory / "slices.csv").review.tolist() == ["", "0", ""]
    assert read_table(second.directory / "scans.csv").reason.tolist() == ["Unreadable."]


def test_a_cancelled_export_is_visibly_incomplete(cohort, options, tmp_path):
    def cancel_at_second_scan(completed_count, _):
        if completed_count == 2:
            raise CancelledError

    with pytest.raises(CancelledError):
        export_worklist(list_scans([cohort]), options, tmp_path / "exports", cancel_at_second_scan, tables_only=True)
    (directory,) = (tmp_path / "exports").iterdir()
    assert list(read_visible_files(directory)) == [INCOMPLETE_TABLE_NAME]


@pytest.mark.filterwarnings("ignore:Invalid value for VR DA")
def test_scans_are_paired_by_patient_and_date(positive_scan, tmp_path):
    studies = {
        "0-third": ("A", {"StudyDate": "20240103", "StudyTime": ""}),
        "1-first-bone": ("A", {"StudyTime": "0800", "SeriesDescription": "Bone", "ConvolutionKernel": "BONE"}),
        "2-first": ("A", {"StudyTime": "0800"}),
        "3-second": ("A", {"StudyTime": "143000.25"}),
        "4-undated": ("A", {"StudyDate": ""}),
        "5-invalid-date": ("A", {"StudyDate": "00000000"}),
        "6-other-patient": ("B", {"StudyDate": "20240102"}),
        "7-no-patient": ("", {"StudyDate": "20240101"}),
        "8-no-patient": ("", {"StudyDate": "20240102"}),
    }
    for name, (patient_id, attributes) in studies.items():
        write_dicom_series(select_slices(positive_scan, slice(0, 2)), tmp_path / name, patient_id, **attributes)
    assert find_follow_up_pairs(list_scans([tmp_path])) == [
        (2, 3, timedelta(hours=6.5, seconds=0.25)),
        (3, 0, timedelta(hours=33.5, seconds=-0.25)),
    ]
