"""List and load the scans under a path."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from ..progress import ProgressCallback, report_progress
from . import limits
from .entries import FileEntry, walk_files
from .errors import suppress_parser_warnings, wrap_read_errors
from .file_types import DICOM_TYPES, VOLUME_TYPES, DetectedFile, FileType, detect_file_types
from .raster_images import build_raster_reference, check_picture_window, is_icon_image, is_mask_image, remove_previews
from .reference import ScanReference, ScanType
from .scan import Scan, ScanError
from .volumes.reader import build_volume_reference, find_pair_header

if TYPE_CHECKING:
    from .dicom.index import DicomIndex

MAX_PROBED_FILE_COUNT = 2000
MAX_LISTED_SCAN_COUNT = 50
MASK_DESCRIPTION = "label masks or heat maps"
UNSUPPORTED_MESSAGE = (
    "{entry}: this file format is not supported, or its header file is missing. "
    "Use DICOM, NIfTI, Analyze, NRRD or MetaImage files, optionally in a ZIP or tar archive."
)


def find_scans(
    path: str | os.PathLike[str], picture_window: str | None = None, progress_callback: ProgressCallback | None = None
) -> list[ScanReference]:
    """List every scan, and every file that could be one, without loading pixels.

    Args:
        path: A file, a directory tree or an archive.
        picture_window: The window that PNG or JPEG images were saved in. Without it they cannot be loaded.
        progress_callback: Called with counts of files; may raise to cancel.

    Returns:
        References in natural name order. One that cannot be loaded has an `error_message`.

    Raises:
        ScanError: If `path` holds nothing that could be a scan.
    """
    from natsort import natsorted

    check_picture_window(picture_window)
    entries = _list_files(path, progress_callback)
    collector, file_count = _ScanCollector(picture_window), 0
    with suppress_parser_warnings():
        for completed_count, entry in enumerate(entries):
            check_cancelled = partial(report_progress, progress_callback, completed_count, len(entries))
            for file in detect_file_types(entry, check_cancelled):
                check_cancelled()
                _check_file_count(path, file_count := file_count + 1)
                collector.add_file(file, check_cancelled)
        references = collector.build_references(check_cancelled)
    report_progress(progress_callback, len(entries), len(entries))
    if not references:
        skipped = "; ".join(f"{name} ({count:,})" for name, count in collector.skipped_counts.most_common())
        detail = f"no CT slices, only: {skipped}" if skipped else "no DICOM, volume or image file that could be a scan"
        raise ScanError(f"{path} holds {detail}.")
    return _make_names_unique(natsorted(references, key=lambda reference: reference.name))


def load_scan(
    path: str | os.PathLike[str],
    picture_window: str | None = None,
    series: str | int | None = None,
    progress_callback: ProgressCallback | None = None,
) -> Scan:
    """Load the one CT scan at `path`.

    Args:
        path, picture_window, progress_callback: As for `find_scans`.
        series: The name or index of a scan in the list from `find_scans`; required if there are several CT scans.

    Raises:
        ScanError: If the scan cannot be read, or `series` does not select exactly one.
    """
    references = find_scans(path, picture_window, progress_callback)
    if series is None:
        ct_types = (ScanType.DICOM, ScanType.VOLUME, ScanType.UNREADABLE)
        selected = [item for item in references if item.scan_type in ct_types or item.picture_window] or references
    else:
        selected = [item for index, item in enumerate(references) if series in (index, item.name)]
    if len(selected) == 1:
        return selected[0].load(progress_callback)
    lines = [
        f"  {index}: {item.name} ({item.slice_count} slices) {item.error_message or ''}".rstrip()
        for index, item in enumerate(references[:MAX_LISTED_SCAN_COUNT])
    ]
    if len(references) > len(lines):
        lines.append(f"  and {len(references) - len(lines):,} more")
    problem = f"holds {len(references):,} scans" if series is None else f"holds no scan {series!r}"
    raise ScanError("\n".join([f"{path} {problem}. Choose one by its name or index:", *lines]))


def is_scan_path(path: str | os.PathLike[str], include_raster_images: bool = False) -> bool:
    """Return whether the first files under `path` include DICOM or volume files, judged by their first bytes.

    With `include_raster_images`, PNG, JPEG and similar images count too.
    """
    file_types = {*DICOM_TYPES, *VOLUME_TYPES, *([FileType.RASTER] if include_raster_images else [])}
    if not (Path(path).is_file() or Path(path).is_dir()):
        return False
    files = chain.from_iterable(detect_file_types(entry, lambda: None) for entry in _walk_path(Path(path)))
    return any(file.file_type in file_types for file in islice(files, MAX_PROBED_FILE_COUNT))


class _ScanCollector:
    """Routes each file to the reader of its type, and accounts for the files that no scan uses."""

    def __init__(self, picture_window: str | None) -> None:
        self.skipped_counts = Counter[str]()  # description of what is not a scan -> file count
        self._picture_window = picture_window
        self._dicom_index: DicomIndex | None = None
        self._references: list[ScanReference] = []
        self._raster_entries: dict[str, list[FileEntry]] = defaultdict(list)  # by directory
        self._other_files: list[DetectedFile] = []
        self._mask_entries: list[FileEntry] = []

    def add_file(self, file: DetectedFile, check_cancelled: Callable[[], None]) -> None:
        if file.file_type in VOLUME_TYPES:
            reference, is_mask = build_volume_reference(file.entry, file.file_type, check_cancelled)
            if is_mask:
                self._skip_mask(reference.entries)
            else:
                self._references.append(reference)
        elif file.file_type is FileType.RASTER:
            if is_mask_image(file.entry):
                self._skip_mask([file.entry])
            else:
                self._raster_entries[file.entry.directory].append(file.entry)
        elif file.file_type not in DICOM_TYPES or not self._get_dicom_index().add_file(file):
            self._other_files.append(file)

    def build_references(self, check_cancelled: Callable[[], None]) -> list[ScanReference]:
        used = {*self._mask_entries, *(entry for reference in self._references for entry in reference.entries)}
        other_files = [file for file in self._other_files if file.entry not in used]
        references = list(self._references)
        if self._dicom_index or other_files:
            other_files = self._get_dicom_index().claim_lost_slices(other_files)
            references += self._get_dicom_index().build_references(check_cancelled)
        references += list(self._build_raster_references(references, check_cancelled))
        for entry, file_type, error_message in other_files:
            if error_message:
                references.append(ScanReference(str(entry), 0, (entry,), error_message=error_message))
            elif file_type is FileType.UNSUPPORTED:
                error_message = UNSUPPORTED_MESSAGE.format(entry=entry)
                references.append(ScanReference(str(entry), 0, (entry,), None, ScanType.UNSUPPORTED, error_message))
        return references

    def _get_dicom_index(self) -> DicomIndex:
        from .dicom.index import DicomIndex  # Importing pydicom is slow, and volumes do not need it.

        self._dicom_index = self._dicom_index or DicomIndex(self.skipped_counts)
        return self._dicom_index

    def _skip_mask(self, entries: Iterable[FileEntry]) -> None:
        self._mask_entries += entries
        self.skipped_counts[MASK_DESCRIPTION] += 1

    def _build_raster_references(
        self, references: list[ScanReference], check_cancelled: Callable[[], None]
    ) -> Iterator[ScanReference]:
        neighbors = defaultdict(list)  # directory -> the CT scans that have a file in it
        for reference in references if self._raster_entries else ():
            if reference.scan_type in (ScanType.DICOM, ScanType.VOLUME):
                for directory in {entry.directory for entry in reference.entries}:
                    neighbors[directory].append(reference)
        for directory, entries in self._raster_entries.items():
            check_cancelled()
            entries = remove_previews(entries, neighbors[directory])
            if entries and not (references and all(map(is_icon_image, entries))):
                yield build_raster_reference(entries, self._picture_window)


def _walk_path(path: Path) -> Iterator[FileEntry]:
    return walk_files(find_pair_header(path) or path)


def _list_files(path: str | os.PathLike[str], progress_callback: ProgressCallback | None) -> list[FileEntry]:
    with wrap_read_errors(path):
        if not os.fspath(path) or not (Path(path).is_file() or Path(path).is_dir()):
            raise ScanError("there is no such file or directory")
    entries = []
    for entry in _walk_path(Path(path)):
        entries.append(entry)
        if len(entries) % 1000 == 0:
            report_progress(progress_callback, 0, len(entries))
        _check_file_count(path, len(entries))
    if not entries:
        raise ScanError(f"{path} is empty.")
    return entries


def _check_file_count(path: object, file_count: int) -> None:
    if file_count > limits.MAX_FILE_COUNT:
        raise ScanError(f"{path} exceeds the limit of {limits.MAX_FILE_COUNT:,} files. Choose a subdirectory.")


def _make_names_unique(references: list[ScanReference]) -> list[ScanReference]:
    total_counts, seen_counts = Counter(reference.name for reference in references), Counter[str]()
    for index, reference in enumerate(references):
        if (total_count := total_counts[reference.name]) > 1:
            seen_counts[reference.name] += 1
            name = f"{reference.name} ({seen_counts[reference.name]} of {total_count})"
            references[index] = replace(reference, name=name)
    return references
