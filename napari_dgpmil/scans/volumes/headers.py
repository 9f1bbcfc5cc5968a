"""Translate the header of each volume format into one VolumeHeader.

Only headers are parsed here. The voxels of every format are streamed by reader.py, because the readers of
SimpleITK and pynrrd cannot read from archives, follow any data file path, and do not bound decompression.
"""

import io
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import IO, TYPE_CHECKING

import numpy as np

from .. import limits
from ..entries import FileEntry
from ..file_types import FileType, has_suffix, strip_compression_suffix
from ..geometry import RAS_TO_LPS
from ..scan import ScanError
from ..sources import VolumeGrid
from ..streams import decompress_stream, inflate_stream

if TYPE_CHECKING:
    from nibabel import AnalyzeHeader, Nifti1Header

MAX_HEADER_BYTES = 2**18
EXPORT_INTENT_NAME = b"napari-dgpmil"  # marks the NIfTI files that this package writes
NIFTI_UNITS = {1: "meter", 3: "micron"}  # xyzt_units code -> name; any other code means mm
NRRD_UNITS = {"m": "meter", "um": "micron", "microns": "micron"}
NRRD_SPACE_SIGNS = {  # of x, y and z, relative to LPS
    **dict.fromkeys(("left-posterior-superior", "lps"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (1, -1, 1)),
    **dict.fromkeys(("right-anterior-superior", "ras"), (-1, -1, 1)),
}
METAIMAGE_DTYPES = {
    "MET_CHAR": "i1", "MET_UCHAR": "u1", "MET_SHORT": "i2", "MET_USHORT": "u2", "MET_INT": "i4", "MET_UINT": "u4",
    "MET_LONG": "i4", "MET_ULONG": "u4", "MET_LONG_LONG": "i8", "MET_ULONG_LONG": "u8", "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}  # fmt: skip
METAIMAGE_SYNONYMS = {
    "Position": "Offset", "Origin": "Offset", "Rotation": "TransformMatrix", "Orientation": "TransformMatrix",
    "ElementByteOrderMSB": "BinaryDataByteOrderMSB",
}  # fmt: skip
MULTICHANNEL_MESSAGE = "its voxels are colours, vectors or complex numbers, not Hounsfield units"


@dataclass(frozen=True)
class VolumeHeader:
    """Where and how a volume's voxels are stored."""

    grid: VolumeGrid
    dtype: np.dtype
    data_entry: FileEntry
    data_offset: int  # in bytes; -1 if the voxels are the last bytes of the file
    decompress: Callable[[IO[bytes]], IO[bytes]] | None = None  # for the data from `data_offset`
    slope: float = 1.0
    intercept: float = 0.0
    is_export: bool = False  # written by this package


def read_volume_header(entry: FileEntry, file_type: FileType) -> VolumeHeader:
    """Parse the header file `entry`; `file_type` is one of VOLUME_TYPES."""
    with entry.open() as stream:
        head = stream.read(540 if file_type is FileType.NIFTI else MAX_HEADER_BYTES)
    parsers = {FileType.NIFTI: _parse_nifti, FileType.NRRD: _parse_nrrd, FileType.METAIMAGE: _parse_metaimage}
    return parsers[file_type](entry, head)


def normalize_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return `shape` with exactly three axes. Raises ScanError unless it is one volume within the size limits."""
    if len(shape) < 2 or prod(shape[3:]) != 1:
        raise ScanError(f"its shape is {' × '.join(map(str, shape))}; only a single 3-D volume is supported")
    normalized = tuple(map(int, (*shape, 1)[:3]))
    limits.check_scan_shape(*sorted(normalized, reverse=True))
    return normalized


def check_dtype(dtype: np.dtype) -> None:
    """Raise ScanError unless `dtype` is an integer or floating-point type."""
    if dtype.kind not in "iuf":
        raise ScanError(MULTICHANNEL_MESSAGE)


def build_lps_grid(
    shape: Sequence[int], steps: np.ndarray, origin: Sequence[float], is_oriented: bool, unit: str = "mm"
) -> VolumeGrid:
    """Return a grid from the LPS `origin` and `steps`, which has the voxel step of each axis in a row."""
    affine, steps, origin = np.eye(4), steps[:3, :3], origin[:3]
    affine[: steps.shape[1], : steps.shape[0]] = steps.T
    affine[: len(origin), 3] = origin
    # A 2-D image states no plane.
    return VolumeGrid(normalize_shape(shape), RAS_TO_LPS @ affine, int(is_oriented and len(steps) == 3), unit)


def build_nifti_grid(header: AnalyzeHeader) -> VolumeGrid:
    """Return the grid of a NIfTI or Analyze `header`: the sform if it has a code, otherwise the qform."""
    from nibabel import Nifti1Header

    shape = normalize_shape(header.get_data_shape())
    voxel_size = np.abs(header["pixdim"][1:4])
    unoriented_affine = np.diag([*np.where(voxel_size > 0, voxel_size, 1) * [-1, 1, 1], 1.0])
    if not isinstance(header, Nifti1Header):
        return VolumeGrid(shape, unoriented_affine, 0)
    unit = NIFTI_UNITS.get(int(header["xyzt_units"]) % 8, "mm")
    qform = _get_qform(header)
    if header["sform_code"] > 0:
        return VolumeGrid(shape, header.get_sform(), int(header["sform_code"]), unit, qform)
    if qform is not None:
        return VolumeGrid(shape, qform, int(header["qform_code"]), unit)
    return VolumeGrid(shape, unoriented_affine, 0, unit)


def _get_qform(header: Nifti1Header) -> np.ndarray | None:
    header = header.copy()
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # The standard reads 0 as 1.
    header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
    try:
        return header.get_qform() if header["qform_code"] > 0 else None
    except ValueError:  # The quaternion is not a rotation.
        return None


def _parse_nifti(entry: FileEntry, head: bytes) -> VolumeHeader:
    import nibabel

    header_class: type[AnalyzeHeader]
    if (magic := head[4:8]) in (b"n+2\0", b"ni2\0"):
        header_class = nibabel.Nifti2Header
    elif (magic := head[344:348]) in (b"n+1\0", b"ni1\0"):
        header_class = nibabel.Nifti1Header
    elif has_suffix(entry.name, ".hdr"):
        header_class = nibabel.Spm2AnalyzeHeader  # Analyze with SPM's slope and intercept
    else:
        raise ScanError("the file is truncated, corrupt or not NIfTI")
    header = header_class(head[: header_class.sizeof_hdr], check=False)
    data_entry, data_offset = entry, max(header.get_data_offset(), header_class.sizeof_hdr + 4)
    if magic[1:2] != b"+":
        data_entry, data_offset = _find_pair_data(entry), header.get_data_offset()
    slope, intercept = header.get_slope_inter()
    return VolumeHeader(
        build_nifti_grid(header),
        header.get_data_dtype(),
        data_entry,
        data_offset,
        slope=float(slope or 1),
        intercept=float(intercept or 0),
        is_export="intent_name" in header.keys() and header["intent_name"] == EXPORT_INTENT_NAME,  # noqa: SIM118
    )


def _find_pair_data(entry: FileEntry) -> FileEntry:
    stem = strip_compression_suffix(entry.name).rpartition(".")[0]
    for suffix in (".img", ".img.gz", ".IMG"):
        if (data_entry := entry.resolve_data_file(stem + suffix)).exists():
            return data_entry
    raise ScanError(f"its data file {stem}.img is missing")


def _parse_nrrd(entry: FileEntry, head: bytes) -> VolumeHeader:
    import nrrd

    stream = io.BytesIO(head)
    fields = {key.replace(" ", ""): value for key, value in nrrd.read_header(stream).items()}
    encoding, byte_skip = fields["encoding"].lower(), fields.get("byteskip", 0)
    is_raw = encoding == "raw"
    if encoding not in ("raw", "gzip", "gz", "bzip2", "bz2") or fields.get("lineskip") or (byte_skip and not is_raw):
        raise ScanError(f"its NRRD encoding ({encoding}, or a line or byte skip) is not supported; use raw or gzip")
    data_entry, data_offset = entry, stream.tell()
    if "datafile" in fields:
        data_entry, data_offset = _resolve_single_file(entry, fields["datafile"]), 0
    shape = fields["sizes"].tolist()
    if "spacedirections" in fields:
        steps = np.asarray(fields["spacedirections"], float)
        is_spatial = np.isfinite(steps).all(axis=1)
        if np.prod(shape, where=~is_spatial) != 1:
            raise ScanError(MULTICHANNEL_MESSAGE)
        shape, steps = np.compress(is_spatial, shape).tolist(), steps[is_spatial]
    else:
        steps = np.diag(np.nan_to_num(fields.get("spacings", np.ones(len(shape))), nan=1))
    space = fields.get("space", "").lower()
    signs = np.resize(NRRD_SPACE_SIGNS.get(space, 1), steps.shape[1])
    unit = NRRD_UNITS.get(fields.get("spaceunits", ["mm"])[0], "mm")
    is_oriented = space in NRRD_SPACE_SIGNS and "spacedirections" in fields
    return VolumeHeader(
        build_lps_grid(shape, steps * signs, fields.get("spaceorigin", 0) * signs, is_oriented, unit),
        nrrd.reader._determine_datatype(fields),  # pynrrd has no public function for the dtype.
        data_entry,
        -1 if byte_skip == -1 else data_offset + byte_skip,
        None if is_raw else partial(decompress_stream, max_bytes=limits.MAX_FILE_BYTES),
    )


def _parse_metaimage(entry: FileEntry, head: bytes) -> VolumeHeader:
    last_line = re.search(rb"^ElementDataFile *=.*\n?", head, re.MULTILINE)
    if last_line is None:
        raise ScanError("the file is truncated or corrupt: ElementDataFile is missing")
    pairs = (line.partition("=") for line in head[: last_line.end()].decode(errors="replace").splitlines())
    fields = {METAIMAGE_SYNONYMS.get(key.strip(), key.strip()): value.strip() for key, _, value in pairs}

    def get_floats(key: str, default: np.ndarray) -> np.ndarray:
        return np.array(fields[key].split(), float).reshape(default.shape) if key in fields else default

    def get_flag(key: str, default: str = "False") -> bool:
        return fields.get(key, default).lower() in ("true", "1")

    if int(fields.get("ElementNumberOfChannels", 1)) != 1:
        raise ScanError(MULTICHANNEL_MESSAGE)
    if not get_flag("BinaryData", "True"):
        raise ScanError("its voxels are stored as text (BinaryData = False), which is not supported")
    shape = [int(size) for size in fields["DimSize"].split()]
    normalize_shape(shape)
    spacing = get_floats("ElementSpacing", get_floats("ElementSize", np.ones(len(shape))))
    steps = get_floats("TransformMatrix", np.eye(len(shape))) * spacing[:, None]
    data_entry, data_offset = entry, last_line.end()
    if fields["ElementDataFile"].upper() != "LOCAL":
        data_entry = _resolve_single_file(entry, fields["ElementDataFile"])
        data_offset = int(fields.get("HeaderSize", 0))
    return VolumeHeader(
        build_lps_grid(shape, steps, get_floats("Offset", np.zeros(len(shape))).tolist(), "TransformMatrix" in fields),
        np.dtype("<>"[get_flag("BinaryDataByteOrderMSB")] + METAIMAGE_DTYPES[fields["ElementType"]]),
        data_entry,
        data_offset,
        partial(inflate_stream, window_bits=zlib.MAX_WBITS) if get_flag("CompressedData") else None,
    )


def _resolve_single_file(entry: FileEntry, name: str) -> FileEntry:
    if re.match(r"LIST\b|.*%\d*d\S* +-?\d", name):
        raise ScanError(f"its voxels are split over several data files ({name}), which is not supported")
    if not (data_entry := entry.resolve_data_file(name)).exists():
        raise ScanError(f"its data file {name} is missing")
    return data_entry
