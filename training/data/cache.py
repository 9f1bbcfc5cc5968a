"""Scans validated and preprocessed once into files, which training memory-maps."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import joblib
import numpy as np
import safetensors.numpy
from filelock import FileLock

from napari_dgpmil.detection.crops import crop_and_resize
from napari_dgpmil.detection.preprocessing import PreprocessedScan, preprocess_scan
from napari_dgpmil.detection.validation import validate_scan
from napari_dgpmil.files import write_atomically
from napari_dgpmil.models.spec import PreprocessingConfig
from napari_dgpmil.scans import ScanError

from ..monitor import log_message, track_progress
from .duplicates import compute_signature, merge_patients
from .records import AnnotatedScan, ScanRecord, require_both_classes
from .splits import get_declared_splits

CACHE_VERSION = 3  # part of every key: increment it when validation, preprocessing or the entry layout changes
MAX_WORKER_COUNT = 16  # each worker holds one scan in memory
MIN_SCANS_PER_WORKER = 32  # fewer do not repay a worker's start-up
METADATA_SUFFIX, PIXELS_SUFFIX, MASKS_SUFFIX = ".safetensors", ".pixels.npy", ".masks.npy"


@dataclass(frozen=True)
class CachedScan:
    """The slabs of a scan that `detect` would score. Slabs outside the head are omitted."""

    record: ScanRecord
    path: Path  # of the entry's files, without a suffix
    labels: np.ndarray  # (slabs, 6) int8 in LABEL_NAMES order: 1, 0 or UNKNOWN
    positions_mm: np.ndarray  # (slabs,)
    crop_boxes: np.ndarray  # (slabs, 4), as in PreprocessedScan
    mask_annotated: np.ndarray  # (slabs,) bool: the slab is outlined, or negative and so known to be empty
    lesion_boxes: np.ndarray  # (boxes, 5) slab index, then top, left, bottom and right (exclusive) in cached pixels
    signature: np.ndarray  # from `compute_signature`

    @property
    def key(self) -> str:
        """A hash of the files, the annotations and the preprocessing."""
        return self.path.name

    def read_pixels(self) -> np.ndarray:
        """Return (slabs, windows, size, size) uint8, memory-mapped."""
        return np.load(self.path.with_suffix(PIXELS_SUFFIX), mmap_mode="r")

    def read_masks(self) -> np.ndarray:
        """Return (slabs, size, size) uint8, read-only: 255 times the lesion fraction, 0 where not `mask_annotated`."""
        if (path := self.path.with_suffix(MASKS_SUFFIX)).exists():
            return np.load(path, mmap_mode="r")
        return np.broadcast_to(np.uint8(0), self.read_pixels()[:, 0].shape)


def cache_records(
    records: Sequence[ScanRecord], config: PreprocessingConfig, cache_directory: Path
) -> list[CachedScan]:
    """Preprocess those `records` that `cache_directory` lacks, in parallel, and return all entries in order.

    Scans that cannot be read, or that `detect` would reject, are logged and excluded. Copies of one scan get one
    `record.patient`, so split the returned records, not `records`.

    Args:
        records: The scans to cache.
        config: The preprocessing of the model to train.
        cache_directory: Created if missing. The processes of a distributed run may share it.
    """
    cache_directory.mkdir(parents=True, exist_ok=True)
    paths = [cache_directory / _compute_key(record, config) for record in records]
    with FileLock(cache_directory / "lock"):
        reasons = _write_missing_entries(dict(zip(paths, records, strict=True)), config)
    scans = []
    for record, path in zip(records, paths, strict=True):
        if reason := reasons.get(path):
            log_message(f"Excluded {record.name}: {reason}")
        else:
            metadata = safetensors.numpy.load(path.with_suffix(METADATA_SUFFIX).read_bytes())
            scans.append(CachedScan(record, path, **metadata))
    scans = _merge_copies(scans)
    if len(scans) < len(records):
        log_message(f"Excluded {len(records) - len(scans):,} of {len(records):,} scans.")
    require_both_classes([scan.record.label for scan in scans], "The usable data")
    return scans


def compute_slab_labels(slice_labels: np.ndarray, slab_indices: np.ndarray) -> np.ndarray:
    """Reduce (slices, n) `slice_labels` to (slabs, n): 1 if any slice is 1, 0 if all are 0, otherwise UNKNOWN.

    `slab_indices` (slices,) is each slice's slab, or -1 for a slice that is in none.
    """
    labels = slice_labels[slab_indices >= 0]
    starts = np.unique(slab_indices[slab_indices >= 0], return_index=True)[1]
    return np.where(np.maximum.reduceat(labels, starts) == 1, 1, np.minimum.reduceat(labels, starts))


def _compute_key(record: ScanRecord, config: PreprocessingConfig) -> str:
    key_parts = CACHE_VERSION, record.fingerprint, record.label, record.is_cropped, config
    return hashlib.sha256(repr(key_parts).encode()).hexdigest()[:32]


def _write_missing_entries(records: dict[Path, ScanRecord], config: PreprocessingConfig) -> dict[Path, str | None]:
    """Return the result of `_write_entry` for each path that had no entry."""
    paths = [path for path in records if not path.with_suffix(METADATA_SUFFIX).exists()]
    worker_count = max(1, min(joblib.cpu_count(), MAX_WORKER_COUNT, len(paths) // MIN_SCANS_PER_WORKER))
    tasks = (joblib.delayed(_write_entry)(records[path], config, path) for path in paths)
    reasons = joblib.Parallel(worker_count, return_as="generator")(tasks)
    return dict(zip(track_progress(paths, "Preprocessing scans"), reasons, strict=True))


def _write_entry(record: ScanRecord, config: PreprocessingConfig, path: Path) -> str | None:
    """Write one entry, or return the reason why the scan cannot be used."""
    if record.is_cropped:
        config = replace(config, crop_head=False)
    try:
        annotated = record.load()
        validation = validate_scan(annotated.scan)
        if validation.rejection_reason:
            return validation.rejection_reason
        slice_labels, mask_annotated = annotated.resolve_labels(record.label)
        preprocessed = preprocess_scan(validation.scan, config, slice_mask=validation.slice_mask)
    except ScanError as error:
        return str(error)
    slab_indices = preprocessed.slab_of_slice
    metadata = {
        "labels": compute_slab_labels(slice_labels, slab_indices),
        "positions_mm": preprocessed.positions_mm,
        "crop_boxes": preprocessed.boxes,
        "mask_annotated": compute_slab_labels(~mask_annotated, slab_indices) == 0,
        "lesion_boxes": _preprocess_boxes(annotated, preprocessed),
        "signature": compute_signature(annotated.scan),
    }
    np.save(path.with_suffix(PIXELS_SUFFIX), preprocessed.pixels)
    if annotated.mask is not None and annotated.mask.any():
        masks = [
            _preprocess_mask(annotated.mask[slab_indices == index].mean(axis=0) * is_annotated, preprocessed, index)
            for index, is_annotated in enumerate(metadata["mask_annotated"])
        ]
        np.save(path.with_suffix(MASKS_SUFFIX), masks)
    # Written last, so that its presence marks a complete entry.
    write_atomically(path.with_suffix(METADATA_SUFFIX), safetensors.numpy.save(metadata))
    return None


def _preprocess_mask(lesion_fraction: np.ndarray, preprocessed: PreprocessedScan, slab_index: int) -> np.ndarray:
    """Map (rows, columns) values from 0 to 1 onto the slab's cached pixels, as uint8."""
    mask = np.rint(lesion_fraction * 255).astype(np.uint8)
    return crop_and_resize(mask, preprocessed.boxes[slab_index], preprocessed.pixels.shape[-1])


def _preprocess_boxes(annotated: AnnotatedScan, preprocessed: PreprocessedScan) -> np.ndarray:
    boxes = []
    for box in annotated.boxes:
        if (slab_index := preprocessed.slab_of_slice[box.slice_index]) >= 0:
            interior = np.zeros(annotated.scan.hu.shape[1:], np.float32)
            interior[box.rows, box.columns] = 1
            rows, columns = np.nonzero(_preprocess_mask(interior, preprocessed, slab_index))
            if rows.size:
                boxes.append((slab_index, rows.min(), columns.min(), rows.max() + 1, columns.max() + 1))
    return np.array(boxes, np.int64).reshape(-1, 5)


def _merge_copies(scans: Sequence[CachedScan]) -> list[CachedScan]:
    """Give the patients of copies one id. If that id has several declared splits, keep only the held-out scans."""
    original_patients = [scan.record.patient for scan in scans]
    patients = merge_patients(original_patients, [scan.signature for scan in scans])
    if merged_count := len(set(original_patients)) - len(set(patients)):
        log_message(f"Patient ids merged into another because they share a copy of a scan: {merged_count:,}.")
    records = [replace(scan.record, patient=patient) for scan, patient in zip(scans, patients, strict=True)]
    splits, kept_scans = get_declared_splits(records), []
    for scan, record in zip(scans, records, strict=True):
        if record.split in (None, split := splits.get(record.patient)):
            kept_scans.append(replace(scan, record=record))
        else:
            log_message(f"Excluded {record.name} from {record.split}: its patient also has a scan in {split}.")
    return kept_scans
