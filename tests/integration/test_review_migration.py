"""A version 1 review is found although its scan now loads with other voxels than in release 0.1.0."""

import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest

from napari_dgpmil import find_scans, load_scan
from napari_dgpmil.batch import BatchOptions, assess_worklist, list_scans
from napari_dgpmil.reviews import REVIEW_SUFFIX, ReviewEditor, ReviewError, ReviewStore
from napari_dgpmil.scans import Scan, ScanError, ScanReference
from napari_dgpmil_training.data.records import UNKNOWN
from napari_dgpmil_training.data.reviewed import read_reviews
from support.phantom import build_datasets, build_nifti_image, select_slices, write_nifti
from support.scan_forms import downsample_scan, save_datasets, store_pixels


@pytest.fixture(scope="module")
def scan(positive_scan):
    """28 slices."""
    return downsample_scan(positive_scan, 2)


def write_version_1_review(path, legacy_hu, scan_label=None, slices=None):
    """Write the file as 0.1.0 did for the scan in `path`, which it loaded as `legacy_hu`, and return its path."""
    scan_id, directory = Scan(legacy_hu.astype(np.float32), "").content_id, ReviewStore().directory
    content = {
        "format_version": 1, "scan_id": scan_id, "scan_label": scan_label, "slices": slices or {}, "path": str(path),
        "series": path.name, "picture_window": None, "patient": "",
    }  # fmt: skip
    directory.mkdir(parents=True, exist_ok=True)
    (review_path := directory / f"{scan_id}{REVIEW_SUFFIX}").write_text(json.dumps(content))
    return review_path


def write_volume(path, voxels, affine):
    nibabel.Nifti1Image(voxels.astype(np.int16), affine).to_filename(path)
    return path


def get_review(path):
    loaded = load_scan(path)
    return ReviewStore().get_review(loaded.content_id, loaded.legacy_key)


@pytest.fixture
def reversed_volume(scan, tmp_path):
    """The paths of a volume whose slice order contradicts its affine, and of its version 1 review."""
    path = write_volume(tmp_path / "head.nii", scan.hu[::-1].T, build_nifti_image(scan).affine)
    return path, write_version_1_review(path, scan.hu[::-1], slices={12: 1, 0: 0})


@pytest.mark.parametrize(
    ("transform", "expected_marks"),
    [
        (lambda hu: hu[:, ::-1], {12: 1, 0: 0}),
        (lambda hu: hu.transpose(0, 2, 1), {12: 1, 0: 0}),
        (lambda hu: hu[::-1], {15: 1, 27: 0}),
    ],
    ids=["flipped", "transposed", "reversed"],
)
@pytest.mark.parametrize("slice_step", [1, -1])
def test_slice_marks_follow_their_slices(scan, tmp_path, transform, expected_marks, slice_step):
    legacy_hu, affine = transform(scan.hu), build_nifti_image(scan).affine * [1, 1, slice_step, 1]
    path = write_volume(tmp_path / "head.nii", legacy_hu[::slice_step].T, affine)
    write_version_1_review(path, legacy_hu, slices={12: 1, 0: 0})
    review = get_review(path)
    assert review.legacy_scan_id and (review.scan_label, review.slices) == (None, expected_marks)


@pytest.mark.parametrize(
    ("scan_label", "slices", "expected_label"), [(None, {100: 1, 3: 0}, 1), (0, {3: 0}, 0), (None, {3: 0}, None)]
)
def test_a_changed_slice_axis_keeps_only_the_label(scan, tmp_path, scan_label, slices, expected_label):
    path = write_volume(tmp_path / "head.nii", scan.hu, np.eye(4))
    write_version_1_review(path, scan.hu.T[:, ::-1, ::-1], scan_label, slices)
    review = get_review(path)
    assert review.legacy_scan_id and (review.label, review.slices) == (expected_label, {})


def test_the_review_of_wrapped_16_bit_dicom_pixels_is_found(scan, tmp_path):
    part = select_slices(scan, slice(12, 15))
    datasets, legacy_hu = build_datasets(part), part.hu.astype(np.int16).view(np.uint16)
    for dataset, stored in zip(datasets, legacy_hu, strict=True):
        store_pixels(dataset, stored)
    path = save_datasets(datasets, tmp_path / "dicom")
    write_version_1_review(path, legacy_hu, slices={2: 1})
    review = get_review(path)
    assert review.legacy_scan_id and review.slices == {2: 1}


def test_a_volume_with_a_correct_affine_has_no_legacy_key(scan, tmp_path):
    assert load_scan(write_nifti(scan, tmp_path / "head.nii")).legacy_key is None


def test_an_edit_supersedes_the_version_1_file_and_leaves_it_unchanged(reversed_volume):
    path, review_path = reversed_volume
    content, (reference,) = review_path.read_bytes(), find_scans(path)
    editor = ReviewEditor(reference.load(), None, path, reference)
    editor.edit_review(lambda review: review.with_slices([16], 1))
    assert get_review(path).slices == {15: 1, 16: 1, 27: 0}
    assert ReviewStore().list_reviews().reviews == [editor.review]
    (record,) = read_reviews(review_path.parent)
    assert np.flatnonzero(record.load().slice_labels[:, 0] == 1).tolist() == [15, 16]
    editor.edit_review(lambda review: replace(review, slice_marks={}))
    assert get_review(path).is_empty and read_reviews(review_path.parent) == []
    assert review_path.read_bytes() == content


def test_a_corrupt_version_1_file_is_reported(reversed_volume):
    path, review_path = reversed_volume
    review_path.write_text("{")
    with pytest.raises(ReviewError, match=review_path.name):
        get_review(path)


def test_training_reads_a_review_that_was_never_reopened(reversed_volume):
    (record,) = read_reviews(reversed_volume[1].parent)
    labels = record.load().slice_labels[:, 0].tolist()
    assert record.label == 1 and labels == [{15: 1, 27: 0}.get(index, UNKNOWN) for index in range(28)]


def test_training_loads_one_of_two_files_that_now_have_equal_voxels(scan, reversed_volume, tmp_path):
    write_version_1_review(write_nifti(scan, tmp_path / "upright.nii"), scan.hu, scan_label=0)
    negative, positive = sorted(read_reviews(reversed_volume[1].parent), key=lambda record: record.label)
    assert negative.load().scan.content_id == scan.content_id
    with pytest.raises(ScanError, match="supersedes"):
        positive.load()


def test_new_and_stored_worklist_entries_have_the_label(reversed_volume, model, monkeypatch):
    items, options = list_scans([reversed_volume[0]]), BatchOptions(model)
    (entry,) = assess_worklist(items, options)
    monkeypatch.delattr(ScanReference, "load")
    assert entry.review_label == 1 and list(assess_worklist(items, options)) == [entry]
