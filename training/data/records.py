"""A labelled scan before any pixel is read, and its annotations once it is loaded."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_dgpmil.errors import UserError
from napari_dgpmil.models import SUBTYPES
from napari_dgpmil.scans import Scan, ScanError

UNKNOWN = -1
LABEL_NAMES = ("any", *SUBTYPES)  # the columns of slice and slab labels
SPLIT_NAMES = ("train", "validation", "test")


class DataError(UserError):
    """Training data cannot be used. The message names the file, the row and the cause."""


class LesionBox(NamedTuple):
    """A bounding box in scan pixels. It locates a lesion without outlining it."""

    slice_index: int
    rows: slice
    columns: slice


@dataclass(frozen=True)
class AnnotatedScan:
    """A scan with the annotations that its data set provides."""

    scan: Scan
    slice_labels: np.ndarray | None = None  # (slices, 6) in LABEL_NAMES order: 1, 0 or UNKNOWN
    mask: np.ndarray | None = None  # (slices, rows, columns) bool, True on a lesion; None: not annotated
    boxes: Sequence[LesionBox] = ()

    def resolve_labels(self, scan_label: int) -> tuple[np.ndarray, np.ndarray]:
        """Combine `scan_label` (1 or 0), `slice_labels` and `mask`. Raise ScanError if the mask contradicts a label.

        Returns:
            (slices, 6) int8 labels, and (slices,) bool that is True where the slice's mask is known: outlined, or
            empty because the slice is negative. An empty mask on a positive slice or scan is not an annotation.
        """
        labels = np.full((len(self.scan.hu), len(LABEL_NAMES)), UNKNOWN if scan_label else 0, np.int8)
        if scan_label and self.slice_labels is not None:
            labels[:] = self.slice_labels
        if len(labels) == 1:
            labels[0, 0] = scan_label
        is_outlined = np.zeros(len(labels), bool) if self.mask is None else self.mask.any(axis=(1, 2))
        if (conflicts := np.flatnonzero(is_outlined & (labels[:, 0] == 0))).size:
            raise ScanError(f"The mask has a lesion on slice {conflicts[0] + 1}, which is labelled negative.")
        if is_outlined.any():
            labels[:, 0] = np.where(labels[:, 0] == UNKNOWN, is_outlined, labels[:, 0])
        labels[labels[:, 0] == 0] = 0
        return labels, is_outlined | (labels[:, 0] == 0)


@dataclass(frozen=True)
class ScanRecord:
    """One scan of a data set. Hashable and picklable."""

    name: str  # unique within its source
    source: str  # the data set
    patient: str  # records with an equal value are never in different splits
    label: int  # 1 for hemorrhage, 0 for none
    fingerprint: str  # changes when the files or their annotations do
    load: Callable[[], AnnotatedScan] = field(compare=False)  # raises ScanError
    is_raster_image: bool = False  # 8-bit windowed images, not Hounsfield units
    is_cropped: bool = False  # already cropped around the head, so preprocessing only resizes it
    split: str | None = None  # one of SPLIT_NAMES, where the data set declares it
    columns: Mapping[str, str] = field(default_factory=dict, compare=False)  # its table row, by normalized header


def create_unreadable_record(name: str, source: str, label: int, reason: str) -> ScanRecord:
    """Return a record whose `load` raises ScanError(`reason`), so that it is counted like any unreadable scan."""
    return ScanRecord(name, source, name, label, f"{name}{reason}", partial(_raise_scan_error, reason))


def _raise_scan_error(reason: str) -> AnnotatedScan:
    raise ScanError(reason)


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Return text that changes when one of `paths` is renamed or rewritten."""
    return repr([(str(path.absolute()), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths])


def require_both_classes(labels: Sequence[int], description: str) -> None:
    """Raise DataError, starting with `description`, unless `labels` contains both 1 and 0."""
    if not labels:
        raise DataError(f"{description} contains no labelled scans.")
    if len(set(labels)) == 1:
        class_name = "positive" if labels[0] else "negative"
        raise DataError(f"{description} contains only {class_name} scans ({len(labels)}). Both classes are required.")
