"""The review model, its file format and its store."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_dgpmil import find_scans
from napari_dgpmil.detection import SparseMask
from napari_dgpmil.detection.lesions import LesionClassification
from napari_dgpmil.reviews import Review, ReviewEditor, ReviewError, ReviewStore
from napari_dgpmil.reviews.review import Segmentation
from napari_dgpmil.scans import Scan

# Written by napari-dgpmil 0.1.0 for this scan, with the PatientID "ID-1".
VERSION_1_DIRECTORY = Path(__file__).parents[1] / "fixtures/review-version-1"
VERSION_1_SCAN = Scan(np.arange(6 * 8 * 8, dtype=np.float32).reshape(6, 8, 8) - 100.25, "head")
VERSION_1_PATIENT_KEY = "982c1f66f2b352db"


@pytest.fixture
def version_1_store(tmp_path):
    return ReviewStore(shutil.copytree(VERSION_1_DIRECTORY, tmp_path / "reviews"))


@pytest.fixture
def full_review():
    mask = SparseMask.from_array(np.eye(4, dtype=np.uint8)[None])
    classifications = {1: LesionClassification("intraparenchymal", ("intraventricular",), 0.75)}
    segmentation = Segmentation(mask, classifications, {1: "subdural"}, {2: mask}, frozenset([0]))
    path = "scans/caf\udce9"  # Not valid UTF-8, as the file system may give it.
    return Review("scan", 1, {0: 1}, path, "Series 2", "brain", "hash", "山田", 'A "note"\n', segmentation)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_a_version_1_review_opens_whole_and_unchanged(version_1_store):
    review = version_1_store.get_review(VERSION_1_SCAN.content_id)
    expected = Review(review.scan_id, 1, {1: 1, 2: 1, 4: 0}, "scans/Müller", "Series 2", None, review.patient)
    assert review == expected and review.patient and version_1_store.list_reviews() == ([review], [])
    assert read_files(version_1_store.directory) == read_files(VERSION_1_DIRECTORY)


def test_saving_a_version_1_review_keeps_its_content_and_salts_the_patient_hash(version_1_store):
    before, after = version_1_store.update_review(VERSION_1_SCAN.content_id, lambda old: replace(old, comment="seen"))
    assert version_1_store.get_review(after.scan_id) == after == replace(before, comment="seen")
    assert after.slices == {1: 1, 2: 1, 4: 0}
    assert VERSION_1_PATIENT_KEY.encode() not in b"".join(read_files(version_1_store.directory).values())


def test_old_and_new_reviews_of_one_patient_have_one_hash_that_differs_between_stores(
    version_1_store, short_directory, tmp_path
):
    (reference,) = find_scans(short_directory)
    stores = version_1_store, ReviewStore(tmp_path / "other")
    for store in stores:
        editor = ReviewEditor(reference.load(), None, short_directory, reference, store)
        editor.edit_review(lambda review: review.with_scan_label(1))
    (first, second), (other,) = (store.list_reviews().reviews for store in stores)
    assert first.patient == second.patient
    assert len({first.patient, other.patient, VERSION_1_PATIENT_KEY}) == 3


def test_every_field_is_saved_under_its_documented_key(full_review, home):
    ReviewStore().update_review("scan", lambda _: full_review)
    assert ReviewStore().get_review("scan") == full_review
    content = json.loads((home / "reviews/scan.review.json").read_bytes())
    assert " ".join(content) == (
        "format_version scan_id scan_label slices path series picture_window patient reader comment segmentation "
        "legacy_scan_id"
    )
    assert " ".join(content["segmentation"]) == "mask model_lesions subtypes rejected_lesions confirmed_slices"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "Expecting value"),
        (lambda text: text[:40], "cannot be read"),
        (lambda text: "[]", "content: Input should be"),
        (lambda text: "[" * 200_000, "cannot be read"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "newer"),
        (lambda text: text.replace('"scan_label": 1', '"scan_label": 7'), "scan_label"),
        (lambda text: text.replace('"slices": {"0"', '"slices": {"-1"'), "slices"),
        (lambda text: text.replace('"scan_id": "scan"', '"scan_id": "other"'), "scan_id"),
        (lambda text: text.replace("subdural", "dural"), "'dural' is not one of"),
        (lambda text: text.replace("[1, 4, 4]", "[1, 2, 2]"), "outside the shape"),
        (lambda text: text.replace('4, 4, "eF', '4, 4, "AA'), "damaged"),
        (lambda text: text.replace("0, 4, 4, ", "0, 3, 3, "), "3 × 3 pixels"),
    ],
)
def test_a_bad_file_is_reported_and_hides_no_other_review(full_review, home, damage, message):
    store, path = ReviewStore(), home / "reviews/scan.review.json"
    _, readable = store.update_review("z", lambda review: review.with_scan_label(0))
    store.update_review("scan", lambda _: full_review)
    path.write_text(damage(path.read_text()))
    reviews, (error_message,) = store.list_reviews()
    assert reviews == [readable] and str(path) in error_message and message in error_message


@pytest.mark.parametrize("content", ["{", '{"format_version": 3}'])
def test_an_unreadable_or_newer_file_is_never_replaced(home, content):
    (path := home / f"reviews/{VERSION_1_SCAN.content_id}.review.json").parent.mkdir(parents=True)
    path.write_text(content)
    editor = ReviewEditor(VERSION_1_SCAN, None)
    assert str(path) in editor.error_message and editor.review.is_empty
    with pytest.raises(ReviewError):
        editor.edit_review(lambda review: review.with_scan_label(1))
    assert path.read_text() == content


def test_a_negative_label_hides_the_marked_slices_until_it_is_unset():
    store = ReviewStore()
    store.update_review("scan", lambda review: review.with_slices([3, 4], 1).with_scan_label(0))
    negative = store.get_review("scan")
    assert (negative.label, negative.slices) == (0, {3: 0, 4: 0})
    unset = negative.with_scan_label(None)
    assert (unset.label, unset.slices) == (1, {3: 1, 4: 1})


def test_rejected_slices_do_not_label_the_scan():
    assert Review("scan").with_slices(range(4), 0).label is None


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.sampled_from([0, 1, None]))))
def test_each_edit_can_be_reverted_and_no_review_contradicts_itself(edits):
    before = Review("scan")
    for start, length, label in edits:
        after = before.with_slices(range(start, start + length), label) if length else before.with_scan_label(label)
        assert not (after.label == 0 and 1 in after.slices.values())
        assert after.revert_edit(before, after) == before
        before = after


def test_concurrent_writers_lose_nothing():
    def mark_slice(index):
        ReviewStore().update_review("scan", lambda review: review.with_slices([index], 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(mark_slice, range(20)))
    assert ReviewStore().get_review("scan").slices == dict.fromkeys(range(20), 1)


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_kill_while_saving_leaves_the_earlier_review(full_review):
    ReviewStore().update_review("scan", lambda _: full_review)
    script = """if True:
        import os
        from napari_dgpmil.reviews import Review, ReviewStore
        os.fsync = lambda _: os.kill(os.getpid(), 9)
        ReviewStore().update_review("scan", lambda _: Review("scan"))
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert ReviewStore().list_reviews() == ([full_review], [])
    assert ReviewStore().update_review("scan", lambda review: review)[0] == full_review  # The lock was released.
