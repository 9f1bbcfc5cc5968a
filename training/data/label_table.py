"""A table of `path,label`, with optional patients, splits, slice labels and masks."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np

from napari_dgpmil.models import SUBTYPES
from napari_dgpmil.scans import Geometry, ScanError, ScanReference, ScanType

from ..monitor import log_message
from .masks import read_mask
from .records import LABEL_NAMES, SPLIT_NAMES, UNKNOWN, AnnotatedScan, ScanRecord, fingerprint_files
from .scan_index import ScanIndex
from .tables import Row, normalize_text, read_rows

REQUIRED_COLUMNS = ("path", "label|any")
OPTIONAL_COLUMNS = (
    "patient", "patient_id", "series", "slice_labels", "mask_path", "split", "source", "pixel_mm", *SUBTYPES,
)  # fmt: skip
_SPLITS = {name: name for name in SPLIT_NAMES} | {
    "": None, "training": "train", "val": "validation", "valid": "validation", "testing": "test",
}  # fmt: skip
_SLICE_LABELS = {"0": 0, "1": 1, "?": UNKNOWN}


def read_label_table(table_path: Path, picture_window: str | None) -> list[ScanRecord]:
    """Return a record for each distinct scan in `table_path`. `picture_window` is as in `find_scans`."""
    index = ScanIndex()
    default_source = table_path.parent.resolve().name if table_path.stem == "labels" else table_path.stem
    records: dict[str, ScanRecord] = {}  # by ScanReference.fingerprint
    splits: dict[str, str] = {}  # by patient
    for row in read_rows(table_path, REQUIRED_COLUMNS, OPTIONAL_COLUMNS):
        if not records:
            _log_unused_columns(row)
        try:
            path, series = _resolve_path(row, "path"), row.get_optional_text("series")
            reference = index.select_reference(path, picture_window, series)
        except ScanError as error:
            raise row.create_error(str(error)) from error
        if reference.scan_type is ScanType.RASTER and not picture_window:
            raise row.create_error(str(reference.error_message))
        scan_fingerprint = reference.fingerprint
        record = _build_record(row, reference, scan_fingerprint, default_source)
        previous = records.setdefault(scan_fingerprint, record)
        if previous.fingerprint != record.fingerprint:
            raise row.create_error(f"{record.name} has different labels in an earlier row.")
        if (previous.patient, previous.split) != (record.patient, record.split):
            raise row.create_error(f"{record.name} has a different patient or split in an earlier row.")
        if record.split and (split := splits.setdefault(record.patient, record.split)) != record.split:
            raise row.create_error(f"split is {record.split}, but an earlier row puts this patient in {split}.")
    return list(records.values())


def _get_label_column(row: Row) -> str:
    return "label" if "label" in row.cells else "any"


def _log_unused_columns(row: Row) -> None:
    used_columns = {"path", _get_label_column(row), *OPTIONAL_COLUMNS}
    if unused_columns := [column for column in row.cells if column not in used_columns]:
        log_message(f"{row.table_path.name}: ignored columns (usable with evaluate --by): {', '.join(unused_columns)}.")


def _build_record(row: Row, reference: ScanReference, scan_fingerprint: str, default_source: str) -> ScanRecord:
    cells, label = row.cells, row.get_label(_get_label_column(row))
    name = " ".join(filter(None, [cells["path"].replace("\\", "/"), row.get_optional_text("series")]))
    slice_labels = _parse_slice_labels(row, label, reference.slice_count)
    mask_path = _resolve_path(row, "mask_path") if row.get_optional_text("mask_path") else None
    is_raster_image = reference.picture_window is not None
    is_cropped = is_raster_image and "pixel_mm" in cells
    pixel_mm = row.get_number("pixel_mm") if is_cropped and row.get_optional_text("pixel_mm") else None
    if pixel_mm is not None and pixel_mm <= 0:
        raise row.create_error(f"pixel_mm is {pixel_mm:g}; expected a positive number.")
    if (split := normalize_text(row.get_optional_text("split")).lower()) not in _SPLITS:
        raise row.create_error(f"split is {cells['split']!r}; expected {', '.join(SPLIT_NAMES)} or an empty cell.")
    patient = row.get_optional_text("patient") or row.get_optional_text("patient_id")
    annotations = label, slice_labels.tobytes().hex(), pixel_mm, mask_path and fingerprint_files([mask_path])
    return ScanRecord(
        name,
        source=row.get_optional_text("source") or default_source,
        patient=normalize_text(patient).casefold() or reference.patient_key or name,
        label=label,
        fingerprint=f"{scan_fingerprint}{annotations}",
        load=partial(_load_scan, reference, slice_labels, mask_path, pixel_mm),
        is_raster_image=is_raster_image,
        is_cropped=is_cropped,
        split=_SPLITS[split],
        columns=cells,
    )


def _resolve_path(row: Row, column: str) -> Path:
    text = row.get_text(column)
    path = row.table_path.parent / Path(text.replace("\\", "/")).expanduser()
    if not path.exists():
        hint = "Replace paths from another machine with" if PureWindowsPath(text).anchor else "Expected"
        raise row.create_error(f"{column} {text} does not exist. {hint} paths relative to the table's directory.")
    return path


def _parse_slice_labels(row: Row, label: int, slice_count: int) -> np.ndarray:
    """Return (slices, 6) int8 from the subtype columns, which describe the whole scan, and slice_labels."""
    scan_labels = np.array([label, *map(row.get_optional_label, SUBTYPES)], np.int8)
    if not label and scan_labels.max() == 1:
        raise row.create_error(f"{LABEL_NAMES[scan_labels.argmax()]} is 1, but the scan's label is 0.")
    if slice_count != 1:  # A positive scan label does not identify the positive slices.
        scan_labels[scan_labels == 1] = UNKNOWN
    labels = np.tile(scan_labels, (slice_count, 1))
    if text := normalize_text(row.get_optional_text("slice_labels")):
        symbols = re.sub(r"\.0+|[\s,;\[\]]", "", text).replace("-1", "?")
        if len(symbols) != slice_count or set(symbols) - _SLICE_LABELS.keys():
            raise row.create_error(f"slice_labels needs 0, 1 or ? for each of the {slice_count} slices, foot to head.")
        if set(symbols) == {"0"} if label else "1" in symbols:
            raise row.create_error(f"slice_labels contradicts the scan's label {label}.")
        labels[:, 0] = [_SLICE_LABELS[symbol] for symbol in symbols]
    return labels


def _load_scan(
    reference: ScanReference, slice_labels: np.ndarray, mask_path: Path | None, pixel_mm: float | None
) -> AnnotatedScan:
    scan = reference.load()
    if pixel_mm and len(scan.hu) == 1:
        axial_axes = np.eye(3)[[1, 0]]
        scan = replace(scan, geometry=Geometry(np.zeros((1, 3)), axial_axes, (pixel_mm, pixel_mm), oriented=False))
    return AnnotatedScan(scan, slice_labels, read_mask(mask_path, scan) if mask_path else None)
