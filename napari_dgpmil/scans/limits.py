"""Size limits, checked before memory is allocated."""

from math import prod

from .scan import ScanError

MAX_VOXEL_COUNT = 2**31  # in one scan: 8,192 slices of 512 × 512
MAX_IMAGE_SIZE = 8192  # rows or columns of a slice
MAX_SLICE_COUNT = 32_768  # in one scan
MAX_FILE_COUNT = 2_000_000  # under one path
MAX_FILE_BYTES = 8 * 2**30  # one file, decompressed
MAX_ARCHIVE_BYTES = 128 * 2**30  # one ZIP or tar archive, decompressed
MAX_BUFFERED_BYTES = 2 * 2**30  # one nested archive, or one compressed DICOM or raster file, decompressed
MAX_ARCHIVE_DEPTH = 2
DECODE_TIMEOUT_SECONDS = 30.0  # for one slice


def check_scan_shape(slice_count: int, row_count: int, column_count: int) -> None:
    """Raise ScanError if a scan of `slice_count` × `row_count` × `column_count` is empty or exceeds a limit."""
    shape = slice_count, row_count, column_count
    description = f"{slice_count:,} slices of {row_count} × {column_count}"
    if min(shape) < 1:
        raise ScanError(f"its size, {description}, is invalid")
    if prod(shape) > MAX_VOXEL_COUNT or slice_count > MAX_SLICE_COUNT or max(shape[1:]) > MAX_IMAGE_SIZE:
        raise ScanError(
            f"its size, {description}, exceeds the limit of {MAX_VOXEL_COUNT:,} voxels, "
            f"{MAX_SLICE_COUNT:,} slices or {MAX_IMAGE_SIZE:,} rows or columns"
        )


def check_byte_count(byte_count: int, max_bytes: int) -> None:
    """Raise ScanError if `byte_count`, a decompressed size, exceeds `max_bytes`."""
    if byte_count > max_bytes:
        raise ScanError(f"its uncompressed size exceeds the limit of {max_bytes / 2**30:g} GiB")
