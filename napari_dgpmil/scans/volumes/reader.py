"""Stream the voxels of a volume file, one plane at a time."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import prod
from pathlib import Path

import numpy as np

from ...progress import ProgressCallback, report_progress
from .. import limits
from ..entries import FileEntry
from ..errors import wrap_read_errors
from ..file_types import MASK_NAME, FileType, has_suffix, strip_compression_suffix
from ..reference import ScanReference, ScanType
from ..scan import MAX_AIR_HU, Scan, ScanError
from ..sources import VolumeGrid, VolumeSource
from ..streams import CHUNK_BYTES
from .headers import VolumeHeader, check_dtype, read_volume_header
from .orientation import compute_legacy_key, place_volume, predict_reorientation

MAX_LABEL_COUNT = 32  # distinct values of a label mask; a CT in the narrowest brain window has 80
UNMARKED_EXPORT_SUFFIX = "-heat-map.nii"  # Version 0.1 wrote heat maps without EXPORT_INTENT_NAME.


def find_pair_header(path: Path) -> Path | None:
    """Return the header beside the data file `path` (.img, .raw or .zraw), or None."""
    if not has_suffix(path.name, (".img", ".raw", ".zraw")) or not path.is_file():
        return None
    data_path = path.with_name(strip_compression_suffix(path.name))
    return next(filter(Path.is_file, map(data_path.with_suffix, (".hdr", ".hdr.gz", ".mhd", ".nhdr"))), None)


def build_volume_reference(
    entry: FileEntry, file_type: FileType, check_cancelled: Callable[[], None]
) -> tuple[ScanReference, bool]:
    """Return the reference to the volume `entry`, and whether it is a mask or heat map rather than a scan.

    `file_type` is one of VOLUME_TYPES. `check_cancelled` may raise.
    """
    entries: tuple[FileEntry, ...] = (entry,)
    is_mask = False
    try:
        with wrap_read_errors(entry):
            header = read_volume_header(entry, file_type)
            entries = tuple(dict.fromkeys((entry, header.data_entry)))
            is_mask = _is_mask(entry, header, check_cancelled)
            shape = predict_reorientation(header.grid).reorder_shape(header.grid.shape)
            limits.check_scan_shape(*shape)
    except ScanError as error:
        return ScanReference(str(entry), 0, entries, error_message=str(error)), is_mask
    return ScanReference(str(entry), shape[0], entries, partial(_read_scan, entry, file_type), ScanType.VOLUME), is_mask


def read_planes(header: VolumeHeader) -> Iterator[np.ndarray]:
    """Yield the rescaled planes of the volume that `header` describes, in file order, each shaped (axis 1, axis 0)."""
    check_dtype(header.dtype)
    *plane_shape, plane_count = header.grid.shape
    plane_bytes = prod(plane_shape) * header.dtype.itemsize
    limits.check_byte_count(plane_bytes * plane_count, limits.MAX_FILE_BYTES)
    offset = header.data_offset
    with header.data_entry.open(limits.MAX_FILE_BYTES) as stream:
        stream.seek(offset if offset >= 0 else max(header.data_entry.get_size() - plane_bytes * plane_count, 0))
        data_stream = header.decompress(stream) if header.decompress else stream
        for index in range(plane_count):
            content = data_stream.read(plane_bytes)
            if len(content) < plane_bytes:
                raise ScanError(f"the voxel data is truncated: it has {index} of {plane_count} planes")
            plane = np.frombuffer(content, header.dtype).reshape(plane_shape[::-1])
            with np.errstate(all="ignore"):
                plane = plane if (header.slope, header.intercept) == (1, 0) else plane * header.slope + header.intercept
            yield plane
        data_stream.read(CHUNK_BYTES)  # Reaching the end verifies the checksum of compressed data.


def build_volume_scan(
    planes: Iterable[np.ndarray], grid: VolumeGrid, progress_callback: ProgressCallback | None = None
) -> Scan:
    """Return an unnamed Scan of `planes`, which are on `grid` and ordered as `read_planes` yields them."""
    predicted = predict_reorientation(grid)
    limits.check_scan_shape(*predicted.reorder_shape(grid.shape))
    stored = predicted.invert(np.empty(predicted.reorder_shape(grid.shape), np.float32))
    for index, plane in enumerate(planes):
        stored[:, :, index] = convert_to_float32(plane).T
        report_progress(progress_callback, index + 1, grid.shape[2])
    reorientation, geometry, cautions = place_volume(stored, grid)
    hu = np.ascontiguousarray(reorientation.apply(stored))  # a copy only if the prediction was corrected
    source, legacy_key = VolumeSource(grid, reorientation), compute_legacy_key(stored, grid, reorientation)
    return Scan(hu, name="", geometry=geometry, cautions=cautions, source=source, legacy_key=legacy_key)


def convert_to_float32(values: np.ndarray) -> np.ndarray:
    """Return a float32 copy of `values`. Raises ScanError if one of them is not finite."""
    with np.errstate(all="ignore"):
        converted = values.astype(np.float32, order="C")
    if values.dtype.kind == "f" and not np.isfinite(converted).all():
        raise ScanError("some voxels are not finite numbers (NaN or infinity)")
    return converted


def _read_scan(entry: FileEntry, file_type: FileType, progress_callback: ProgressCallback | None) -> Scan:
    with wrap_read_errors(entry):
        header = read_volume_header(entry, file_type)
        scan = build_volume_scan(read_planes(header), header.grid, progress_callback)
        if scan.source and _has_zero_filled_tail(scan.source.reorientation.invert(scan.hu).T, header.intercept):
            raise ScanError("the voxel data is zero-filled from the middle of a plane, as after an interrupted copy")
    return scan


def _has_zero_filled_tail(planes: np.ndarray, zero_hu: float) -> bool:
    """Return whether `planes` end in a run of `zero_hu` that starts inside a plane; padding adds whole planes."""
    if zero_hu < MAX_AIR_HU or (planes[-1] != zero_hu).any():
        return False
    index = next((index for index in range(len(planes) - 1, 0, -1) if (planes[index] != zero_hu).any()), 0)
    return bool(index and (planes[index, -1] == zero_hu).all() and (planes[index - 1, -1] < MAX_AIR_HU).all())


def _is_mask(entry: FileEntry, header: VolumeHeader, check_cancelled: Callable[[], None]) -> bool:
    """Return whether the volume is an export, or has few non-negative integer values. A CT fails at its first plane."""
    if header.is_export or (header.dtype == np.uint8 and has_suffix(entry.name, UNMARKED_EXPORT_SUFFIX)):
        return True
    labels, has_background = set(), False
    for plane in read_planes(header):
        check_cancelled()
        if not (plane.min() >= 0 and plane.max() <= 255):
            return False
        has_background |= not plane.all()
        labels.update(np.unique(plane[plane > 0]).tolist())
        if len(labels) > MAX_LABEL_COUNT or any(label % 1 for label in labels):
            return False
    # An all-zero volume may instead be a scan that was zero-filled, which must be reported.
    return has_background and bool(labels or header.dtype.itemsize == 1 or MASK_NAME.search(str(entry)))
