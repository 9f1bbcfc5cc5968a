"""RSNA 2019 in Kaggle's layout: a flat directory of slices, and a table with six rows for each."""

from functools import partial
from pathlib import Path

import numpy as np

from napari_dgpmil.scans import ScanReference, find_scans

from ..monitor import log_message
from .records import LABEL_NAMES, UNKNOWN, AnnotatedScan, DataError, ScanRecord
from .tables import read_rows

SOURCE = "rsna"
TABLE_PATTERN = "stage_[12]_train.csv"
ATTRIBUTION = (
    "Brain CT Hemorrhage Dataset, Copyright RSNA, 2019 (Flanders et al., doi:10.1148/ryai.2020190211), "
    "labelled by ASNR volunteer neuroradiologists; for non-commercial use."
)
# A slice's labels are held as six int8 bytes, since the full table has 750,000 slices.
_UNKNOWN_LABELS = np.full(len(LABEL_NAMES), UNKNOWN, np.int8).tobytes()


def read_rsna(table_path: Path) -> list[ScanRecord]:
    """Return a record for each series in the directory named after `table_path`."""
    labels = _read_labels(table_path)
    candidates = table_path.with_suffix(""), table_path.with_name(f"{table_path.stem}_images")
    if (image_directory := next(filter(Path.is_dir, candidates), None)) is None:
        raise DataError(f"{table_path} has no directory {table_path.stem} of slices beside it.")
    records, unlabeled_count = [], 0
    for reference in find_scans(image_directory):
        labels_by_stem = {path.stem: bytes(labels.pop(path.stem, _UNKNOWN_LABELS)) for path in reference.files}
        any_labels = {slice_labels[0] for slice_labels in labels_by_stem.values()}
        if 1 not in any_labels and any_labels != {0}:
            unlabeled_count += 1
            continue
        name, load = reference.name, partial(_load_scan, reference, labels_by_stem)
        fingerprint = f"{reference.fingerprint}{b''.join(labels_by_stem.values()).hex()}"
        records.append(ScanRecord(name, SOURCE, reference.patient_key or name, int(1 in any_labels), fingerprint, load))
    if unlabeled_count:
        log_message(f"Excluded {unlabeled_count} scans in {image_directory}: {table_path.name} lacks their labels.")
    if labels:
        log_message(f"{len(labels)} slices in {table_path.name} have no readable file, such as {next(iter(labels))}.")
    return records


def _read_labels(table_path: Path) -> dict[str, bytearray]:
    labels: dict[str, bytearray] = {}
    repeated_count = 0
    for row in read_rows(table_path, ("id", "label")):
        stem, _, label_name = row.get_text("id").rpartition("_")
        if label_name not in LABEL_NAMES:
            raise row.create_error(f"ID {row.cells['id']} does not end in one of {', '.join(LABEL_NAMES)}.")
        slice_labels, index = labels.setdefault(stem, bytearray(_UNKNOWN_LABELS)), LABEL_NAMES.index(label_name)
        label = row.get_label("label")
        if slice_labels[index] == 1 - label:
            raise row.create_error(f"{row.cells['id']} has label {1 - label} in an earlier row.")
        repeated_count += slice_labels[index] == label
        slice_labels[index] = label
    if repeated_count:
        log_message(f"{table_path.name} repeats {repeated_count} rows; each counts once.")
    return labels


def _load_scan(reference: ScanReference, labels_by_stem: dict[str, bytes]) -> AnnotatedScan:
    scan = reference.load()
    slice_labels = [np.frombuffer(labels_by_stem[Path(name).stem], np.int8) for name in scan.slice_names]
    return AnnotatedScan(scan, np.array(slice_labels))
