"""The reviews saved from the widget, as labelled scans."""

import hashlib
from functools import partial
from pathlib import Path

import numpy as np

from napari_dgpmil.reviews import Review, ReviewStore
from napari_dgpmil.reviews.schema import serialize_review
from napari_dgpmil.scans import ScanError, ScanReference

from ..monitor import log_message
from .records import LABEL_NAMES, UNKNOWN, AnnotatedScan, ScanRecord, create_unreadable_record
from .scan_index import ScanIndex

SOURCE = "reviews"
RELOCATION_HINT = "Open the scan in napari from its current location, and edit its review."


def read_reviews(review_directory: Path) -> list[ScanRecord]:
    """Return a record for each review in `review_directory` that labels its scan. The others are logged."""
    store, index, records = ReviewStore(review_directory), ScanIndex(), []
    reviews, error_messages = store.list_reviews()
    for message in error_messages:
        log_message(f"Excluded a review: {message}")
    for review in reviews:
        name = " ".join(filter(None, [review.series, review.scan_id[:8]]))
        if review.label is None:
            if not review.is_empty:
                log_message(f"Excluded {name}: its review does not label the scan as positive or negative.")
            continue
        try:
            reference = _find_scan(review, index)
        except ScanError as error:
            records.append(create_unreadable_record(name, SOURCE, review.label, f"{error} {RELOCATION_HINT}"))
            continue
        records.append(
            ScanRecord(
                name,
                SOURCE,
                patient=reference.patient_key or review.patient or review.scan_id,  # Unsalted, as in label tables.
                label=review.label,
                fingerprint=hashlib.sha256(serialize_review(review)).hexdigest(),
                load=partial(_load_scan, reference, review, store),
                is_raster_image=reference.picture_window is not None,
                columns={"reader": review.reader},
            )
        )
    return records


def _find_scan(review: Review, index: ScanIndex) -> ScanReference:
    if not review.path:
        raise ScanError("The scan was not opened from a file.")
    path, window = Path(review.path), review.picture_window
    # A series may have been renamed. Loading verifies the content.
    return index.find_references(path, window).get(review.series or "") or index.select_reference(path, window)


def _load_scan(reference: ScanReference, review: Review, store: ReviewStore) -> AnnotatedScan:
    scan = reference.load()
    if scan.legacy_key and scan.legacy_key.content_id == review.scan_id:
        if not store.get_review(scan.content_id).is_empty:
            raise ScanError(f"The review {scan.content_id} of the same scan supersedes this one.")
        review = review.migrate_to(scan.content_id, scan.legacy_key)
    if scan.content_id != review.scan_id:
        raise ScanError(f"{review.path} no longer contains the reviewed scan. {RELOCATION_HINT}")
    labels = np.full((len(scan.hu), len(LABEL_NAMES)), UNKNOWN, np.int8)
    if not all(0 <= index < len(labels) for index in review.slices) or (
        review.mask and review.mask.shape != scan.hu.shape
    ):
        raise ScanError(f"The review's slices or mask do not fit the scan's shape {scan.hu.shape}.")
    labels[list(review.slices), 0] = list(review.slices.values())
    if review.mask is None:
        return AnnotatedScan(scan, labels)
    mask = review.mask.to_array()
    for lesion_label, subtype in review.lesion_subtypes.items():
        labels[(mask == lesion_label).any(axis=(1, 2)), LABEL_NAMES.index(subtype)] = 1
    return AnnotatedScan(scan, labels, mask > 0)
