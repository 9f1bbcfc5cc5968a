"""Editing a mask: relabelling, volumes, undo and persistence."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_dgpmil import find_scans
from napari_dgpmil.detection import Result, Status, components, grow_region, measure_lesions
from napari_dgpmil.reviews import ReviewEditor, ReviewError, ReviewStore, apply_review
from napari_dgpmil.scans import Scan
from support.lesions import BLOOD_HU, BRAIN_HU, create_geometry, create_result

SHAPE = (8, 60, 60)  # voxels of 5 × 1 × 1 mm
FIRST_LESION, SECOND_LESION, EMPTY_BOX = np.s_[1:4, 10:30, 10:20], np.s_[2:4, 10:20, 40:50], np.s_[6:7, 40:50, 20:30]


@pytest.fixture(scope="module")
def scan():
    hu = np.full(SHAPE, BRAIN_HU, np.float32)
    hu[EMPTY_BOX], hu[:, 0] = BLOOD_HU, 1000
    return Scan(hu, "uniform", create_geometry(np.arange(8) * 5, shape=SHAPE[1:]))


@pytest.fixture(scope="module")
def result(scan):
    """Lesion 1 has 3 mL and lesion 2 has 1 mL."""
    mask = np.zeros(SHAPE, np.uint8)
    mask[FIRST_LESION], mask[SECOND_LESION] = 1, 2
    return create_result(scan, mask)


@pytest.fixture
def editor(scan, result):
    return ReviewEditor(scan, result)


def paint_box(editor, box, label=1):
    editor.mask[box] = label
    editor.commit_mask(range(len(editor.mask))[box[0]])


def get_volumes(lesions):
    return {lesion.label: round(lesion.volume_ml, 6) for lesion in lesions}


def set_scan_label(editor, label):
    editor.edit_review(lambda review: review.with_scan_label(label))


def test_opening_a_scan_changes_and_saves_nothing(editor, result, home):
    assert editor.result is result and editor.lesions == result.lesions and not home.exists()
    np.testing.assert_array_equal(editor.mask, result.mask)
    assert editor.mask.nbytes == np.prod(SHAPE)


@pytest.mark.parametrize("brush_label", [1, 2, 9])
def test_a_detached_stroke_is_a_new_lesion_and_a_touching_one_joins_its_lesion(editor, brush_label):
    paint_box(editor, EMPTY_BOX, brush_label)
    paint_box(editor, np.s_[2:3, 15:30, 40:50], brush_label)
    assert get_volumes(editor.lesions) == {1: 3, 2: 1.5, 3: 0.5}
    assert [lesion.probability for lesion in editor.lesions] == [0.9, 0.9, None]
    assert (editor.mask[EMPTY_BOX] == 3).all() and (editor.mask[2, 10:30, 40:50] == 2).all()
    assert editor.review.slices == {2: 1, 6: 1} and editor.review.label == 1


def test_erasing_splits_a_lesion_and_a_bridge_merges_two(editor):
    paint_box(editor, np.s_[1:4, 12:18, 10:20], 0)
    assert get_volumes(editor.lesions) == {1: 1.8, 2: 1, 3: 0.3}
    assert editor.lesions[2].subtype == "intraparenchymal" and editor.review.label is None
    paint_box(editor, np.s_[2:3, 19:20, 20:40])
    assert get_volumes(editor.lesions) == {1: 2.9, 3: 0.3}


def test_the_preview_gives_the_volume_of_an_uncommitted_stroke(editor):
    editor.mask[EMPTY_BOX], editor.mask[1] = 1, 0
    assert editor.preview_volume_ml([1, 6, 6]) == pytest.approx(3.5) and editor.review.is_empty
    editor.commit_mask([1, 6])
    assert editor.volume_ml == pytest.approx(3.5)


def test_a_rejected_lesion_can_be_restored_after_a_restart(editor, scan, result):
    editor.reject_lesion(1)
    paint_box(editor, EMPTY_BOX, 1)
    restarted = ReviewEditor(scan, result)
    assert (get_volumes(restarted.lesions), get_volumes(restarted.rejected_lesions)) == ({2: 1, 3: 0.5}, {1: 3})
    restarted.restore_lesion(1)
    assert restarted.lesions[:2] == result.lesions and not restarted.rejected_lesions


def test_a_restored_lesion_joins_a_stroke_that_it_touches(editor):
    editor.reject_lesion(2)
    paint_box(editor, np.s_[2:4, 10:20, 50:55])
    editor.restore_lesion(2)
    assert get_volumes(editor.lesions) == {1: 3, 2: 1.5}


def test_a_mask_of_another_shape_is_reported(editor, scan, result):
    paint_box(editor, EMPTY_BOX)
    wrong = replace(editor.review.segmentation, mask=replace(editor.review.mask, shape=(9, 60, 60)))
    ReviewStore().update_review(scan.content_id, lambda review: replace(review, segmentation=wrong))
    restarted = ReviewEditor(scan, result)
    assert "shape (9, 60, 60)" in restarted.error_message and restarted.result is result


def test_rejecting_one_lesion_does_not_label_the_scan_but_choosing_a_subtype_does(editor):
    editor.reject_lesion(2)
    assert editor.review.label is None
    editor.set_lesion_subtype(1, "subdural")
    assert (editor.review.label, editor.review.lesion_subtypes) == (1, {1: "subdural"})
    assert editor.result.subtypes == ("subdural",)
    editor.reject_lesion(1)
    assert (editor.review.label, editor.volume_ml) == (None, 0)


def test_edits_outlast_a_change_of_model_until_they_are_reset(editor, scan):
    editor.set_lesion_subtype(2, "epidural")
    negative = create_result(scan, np.zeros(SHAPE, np.uint8))
    edited = apply_review(scan, negative, ReviewStore().get_review(scan.content_id))
    assert edited.is_edited and edited.verdict == "No ICH found" and edited.lesions == editor.lesions
    other_editor = ReviewEditor(scan, negative)
    other_editor.reset_mask()
    assert other_editor.result is negative and not other_editor.mask.any()


def test_negative_labels_hide_lesions_without_erasing_them(editor, result):
    paint_box(editor, EMPTY_BOX)
    set_scan_label(editor, 0)
    assert (editor.volume_ml, editor.review.label, editor.mask.any(), editor.review.mask.planes) == (0, 0, False, {})
    set_scan_label(editor, None)
    assert editor.volume_ml == pytest.approx(4.5)
    editor.reset_mask()
    editor.edit_review(lambda review: review.with_slices([1], 0))
    assert editor.review.changes_lesions(result) and editor.result.volume_ml == pytest.approx(3)


def test_drawing_on_a_scan_labelled_negative_does_not_bring_back_its_false_positives(editor):
    set_scan_label(editor, 0)
    paint_box(editor, EMPTY_BOX)
    assert editor.review.label == 1 and editor.volume_ml == pytest.approx(0.5)
    assert get_volumes(editor.rejected_lesions) == {1: 3, 2: 1}


@pytest.mark.parametrize("base_result", [None, Result("uniform", Status.NOT_ASSESSED, "test model", "reason")])
def test_blood_can_be_grown_without_a_model_mask(scan, base_result):
    editor = ReviewEditor(scan, base_result)
    editor.add_region(grow_region(scan, (6, 45, 25)))
    assert editor.volume_ml == pytest.approx(0.5, abs=0.03) and editor.review.mask.slice_indices == [6]


def test_an_edit_records_the_reader_and_a_comment_is_not_an_undo_step(editor):
    editor.reader = "Reader 1"
    editor.edit_review(lambda review: review)
    assert editor.review.is_empty and not editor.can_undo
    editor.reject_lesion(1)
    editor.edit_review(lambda review: replace(review, comment="Artifact"), undoable=False)
    editor.undo()
    assert (editor.review.reader, editor.review.comment, editor.volume_ml) == ("Reader 1", "Artifact", 4)


def test_two_viewers_keep_the_edits_of_both(editor, scan, result):
    other_editor = ReviewEditor(scan, result)
    set_scan_label(editor, 1)
    editor.reject_lesion(2)
    paint_box(other_editor, EMPTY_BOX)
    assert get_volumes(other_editor.lesions) == {1: 3, 3: 0.5}
    with pytest.raises(ReviewError, match="another window"):
        editor.undo()
    editor.undo()
    assert editor.review.scan_label is None and editor.lesions == other_editor.lesions


def test_a_stroke_that_cannot_be_saved_is_not_shown(editor, result, monkeypatch):
    def fail_to_sync(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail_to_sync)
    with pytest.raises(OSError, match="No space"):
        paint_box(editor, EMPTY_BOX)
    np.testing.assert_array_equal(editor.mask, result.mask)
    assert not editor.can_undo


def test_a_stroke_analyzes_only_its_own_slice(scan, result, monkeypatch):
    split_plane, indices = components._split_plane, []
    monkeypatch.setattr(components, "_split_plane", lambda i, plane: indices.append(i) or split_plane(i, plane))
    editor = ReviewEditor(scan, result)
    indices.clear()
    paint_box(editor, np.s_[2:3, 15:30, 40:50])
    assert set(indices) == {2}


def test_a_review_follows_its_scan_to_a_new_path(short_directory, tmp_path):
    (reference,) = find_scans(short_directory)
    set_scan_label(ReviewEditor(reference.load(), None, tmp_path / "old", reference), 1)
    ReviewEditor(reference.load(), None, short_directory, reference)
    (review,) = ReviewStore().list_reviews().reviews
    assert (review.path, review.series, review.label) == (str(short_directory), reference.name, 1)


boxes = st.tuples(st.integers(0, 7), st.integers(0, 50), st.integers(0, 50)).map(
    lambda corner: np.s_[corner[0] : corner[0] + 2, corner[1] : corner[1] + 14, corner[2] : corner[2] + 22]
)
edits = st.one_of(
    st.tuples(st.just(paint_box), boxes, st.integers(0, 3)),
    st.tuples(st.sampled_from([ReviewEditor.reject_lesion, ReviewEditor.restore_lesion]), st.integers(1, 3)),
    st.tuples(st.just(set_scan_label), st.sampled_from([0, 1, None])),
)


@given(st.lists(edits, max_size=6))
def test_any_edits_are_saved_measured_and_undone_exactly(scan, result, edit_list):
    with tempfile.TemporaryDirectory() as directory:
        store = ReviewStore(Path(directory))
        editor = ReviewEditor(scan, result, store=store)
        for apply_edit, *arguments in edit_list:
            apply_edit(editor, *arguments)
        np.testing.assert_array_equal(ReviewEditor(scan, result, store=store).mask, editor.mask)
        expected_volumes = get_volumes(measure_lesions(scan, editor.mask > 0)).values()
        assert sorted(get_volumes(editor.lesions).values()) == sorted(expected_volumes)
        assert not get_volumes(editor.lesions).keys() & get_volumes(editor.rejected_lesions).keys()
        while editor.can_undo:
            editor.undo()
        assert editor.review.is_empty and editor.result is result
        np.testing.assert_array_equal(editor.mask, result.mask)
