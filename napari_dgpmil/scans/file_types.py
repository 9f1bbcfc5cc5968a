"""Detect a file's type from its content. A suffix only ensures that a corrupt file is tried, and so reported."""

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from .archives import ZIP_MAGIC
from .entries import FileEntry
from .errors import wrap_read_errors
from .scan import ScanError
from .streams import COMPRESSION_SUFFIXES


class FileType(Enum):
    DICOM = auto()
    BARE_DICOM = auto()  # starts like DICOM without a preamble, which other data may also do
    NIFTI = auto()  # also the header of a NIfTI pair or of an Analyze image
    NRRD = auto()
    METAIMAGE = auto()
    RASTER = auto()
    ARCHIVE = auto()
    UNSUPPORTED = auto()  # a format that can hold a scan but has no reader here
    BLANK = auto()  # empty or zero-filled, as an interrupted copy leaves it
    OTHER = auto()


VOLUME_TYPES = (FileType.NIFTI, FileType.NRRD, FileType.METAIMAGE)
DICOM_TYPES = (FileType.DICOM, FileType.BARE_DICOM)
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
MAGIC_PATTERNS = {
    FileType.DICOM: rb".{128}DICM",
    FileType.NIFTI: rb".{344}n[+i]1\0|.{4}n[+i]2\0|(\x5c\x01\0\0|\0\0\x01\x5c).{344}",
    FileType.NRRD: rb"NRRD000\d",
    FileType.METAIMAGE: rb"ObjectType *= *Image\s|NDims *= *\d",
    FileType.ARCHIVE: b"|".join((*ZIP_MAGIC, rb".{257}ustar")),
    FileType.RASTER: rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|GIF8",
    FileType.UNSUPPORTED: rb"7z\xbc\xaf|Rar!\x1a|\x93NUMPY|\x89HDF",
}
SUFFIXES = {
    FileType.NIFTI: (".nii",),
    FileType.NRRD: (".nrrd", ".nhdr"),
    FileType.METAIMAGE: (".mha", ".mhd"),
    FileType.ARCHIVE: (".zip", ".tar", ".tgz"),
    FileType.RASTER: (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    FileType.UNSUPPORTED: (
        *(".7z", ".rar", ".iso"),
        *(".img", ".raw", ".zraw"),  # volume data; reported only if no header refers to it
        *(".mgh", ".mgz", ".mnc", ".gipl", ".vti", ".rec", ".npy", ".npz", ".h5", ".hdf5"),
        *(".jp2", ".j2k", ".heic", ".avif"),
    ),
}
MAGIC = re.compile(
    b"|".join(b"(?P<%b>%b)" % (file_type.name.encode(), pattern) for file_type, pattern in MAGIC_PATTERNS.items()),
    re.DOTALL,
)
BARE_DICOM_MAGIC = re.compile(rb"[\x02\x08]\0.\0|\0\x08\0.[A-Z]{2}", re.DOTALL)  # a tag of group 0002 or 0008
MASK_NAME = re.compile(r"(?<![a-z])(seg(mentation)?|mask|label)s?(?![a-z])", re.IGNORECASE)


class DetectedFile(NamedTuple):
    entry: FileEntry
    file_type: FileType  # from the suffix, if the file cannot be read
    error_message: str | None = None


def detect_file_types(entry: FileEntry, check_cancelled: Callable[[], None]) -> Iterator[DetectedFile]:
    """Yield `entry` with its type or, if it is a readable archive, its entries. `check_cancelled` may raise."""
    file_type = None
    try:
        with wrap_read_errors(entry):
            with entry.open() as stream:
                file_type = _detect_file_type(stream.read(512), entry.name)
            children = entry.list_archive(check_cancelled) if file_type is FileType.ARCHIVE else None
    except ScanError as error:
        yield DetectedFile(entry, file_type or _get_suffix_type(entry.name) or FileType.OTHER, str(error))
        return
    if children is None:
        yield DetectedFile(entry, file_type)
    for child in children or ():
        yield from detect_file_types(child, check_cancelled)


def strip_compression_suffix(name: str) -> str:
    """Return the file name `name` without a final .gz, .bz2, .xz or .zst."""
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSION_SUFFIXES) else name


def has_suffix(name: str, suffixes: str | tuple[str, ...]) -> bool:
    """Return whether the file name `name` ends with one of `suffixes`, ignoring case and a compression suffix."""
    return strip_compression_suffix(name).lower().endswith(suffixes)


def _get_suffix_type(name: str) -> FileType | None:
    return next((file_type for file_type, suffixes in SUFFIXES.items() if has_suffix(name, suffixes)), None)


def _detect_file_type(head: bytes, name: str) -> FileType:
    if match := MAGIC.match(head):
        return FileType[str(match.lastgroup)]
    suffix_type = _get_suffix_type(name)
    if suffix_type in (None, FileType.UNSUPPORTED) and BARE_DICOM_MAGIC.match(head):
        return FileType.BARE_DICOM
    return suffix_type or (FileType.OTHER if any(head[:128]) else FileType.BLANK)
