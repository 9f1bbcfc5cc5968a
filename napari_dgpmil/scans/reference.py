"""A scan that has been found but whose pixels have not been read."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from pathlib import Path

from ..progress import ProgressCallback
from .entries import FileEntry
from .errors import suppress_parser_warnings
from .scan import Scan, ScanError


class ScanType(StrEnum):
    DICOM = auto()
    VOLUME = auto()  # NIfTI, Analyze, NRRD or MetaImage
    RASTER = auto()  # PNG, JPEG and similar images; loading them requires a `picture_window`
    NOT_CT = auto()  # DICOM images without CT slices, such as MR
    UNSUPPORTED = auto()  # a file format without a reader
    UNREADABLE = auto()


@dataclass(frozen=True, slots=True, eq=False)
class ScanReference:
    """A small, picklable handle to a scan. An unreadable scan has one too, with an `error_message`."""

    name: str  # as Scan.name; unique within the searched path
    slice_count: int
    entries: tuple[FileEntry, ...] = field(repr=False)
    read_scan: Callable[[ProgressCallback | None], Scan] | None = field(default=None, repr=False)
    scan_type: ScanType = ScanType.UNREADABLE
    error_message: str | None = None  # why it cannot be loaded, if the headers already show that
    header: dict[str, str] = field(default_factory=dict)  # as Scan.header
    patient_key: str = ""  # a hash of PatientID, for splits by patient; empty without one
    picture_window: str | None = None  # as Scan.picture_window
    identifiers: dict[str, str] = field(default_factory=dict, repr=False)  # as Scan.identifiers

    @property
    def files(self) -> tuple[Path, ...]:
        """The files on disk, in slice order. An archive replaces its entries."""
        return tuple(dict.fromkeys(entry.path for entry in self.entries))

    @property
    def fingerprint(self) -> str:
        """A hash that changes when one of the files is renamed, rewritten or removed. No file is opened."""
        digest = hashlib.sha256(repr((self.name, self.error_message, self.picture_window)).encode())
        for path in self.files:
            digest.update(os.fsencode(path))
            with suppress(OSError):
                status = path.stat()  # A copy can preserve the size and mtime, but not the ctime and inode.
                digest.update(repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)).encode())
        return digest.hexdigest()[:32]

    def load(self, progress_callback: ProgressCallback | None = None) -> Scan:
        """Read the pixels, calling `progress_callback` for each slice. Raises ScanError with the cause."""
        if self.error_message or self.read_scan is None:
            raise ScanError(self.error_message)
        with suppress_parser_warnings():
            scan = self.read_scan(progress_callback)
        scan.hu.flags.writeable = False
        return replace(scan, name=self.name, header=dict(self.header), identifiers=dict(self.identifiers))
