"""Assign unreadable files to the stacks that they may belong to."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..entries import FileEntry
from ..file_types import DICOM_SUFFIXES, DetectedFile, FileType, has_suffix
from ..geometry import find_gaps, get_plane_name
from ..reference import ScanReference
from .frames import Frame, Series, get_directories
from .pixels import build_stack_geometry
from .sorting import group_by

MAX_NAMED_FILE_COUNT = 3
SLICE_NAME_PATTERN = re.compile(r"[A-Z]*_?#")  # such as IM0001, after _get_name_pattern


class FileReadError(NamedTuple):
    entry: FileEntry
    message: str


class FileErrors:
    """The unreadable files of one search."""

    def __init__(self) -> None:
        self._by_series: dict[Series, list[FileReadError]] = defaultdict(list)
        self._by_directory: dict[str, list[FileReadError]] = defaultdict(list)  # of slices with no known series
        self._non_dicom: dict[str, list[FileReadError]] = defaultdict(list)  # by directory; named unlike its slices

    def add_error(self, entry: FileEntry, message: str, series: Series | None = None) -> None:
        """Record that the slice `entry` cannot be read. `series` is None if its header does not tell."""
        (self._by_series[series] if series else self._by_directory[entry.directory]).append(
            FileReadError(entry, message)
        )

    def claim_lost_slices(self, files: list[DetectedFile], slice_entries: Iterable[FileEntry]) -> list[DetectedFile]:
        """Record the non-DICOM `files` that are named like DICOM files or `slice_entries`, and return the others."""
        directories = {file.entry.directory for file in files}
        neighbors = (entry for entry in slice_entries if entry.directory in directories) if files else ()
        patterns = {(entry.directory, _get_name_pattern(entry)) for entry in neighbors}
        unclaimed = []
        for file in files:
            entry, is_blank = file.entry, file.file_type is FileType.BLANK
            has_dicom_suffix, pattern = has_suffix(entry.name, DICOM_SUFFIXES), _get_name_pattern(entry)
            message = file.error_message or f"{entry}: the file is named like a slice but is empty or corrupt."
            if file.file_type is FileType.ARCHIVE:
                unclaimed.append(file)
            elif (entry.directory, pattern) in patterns or (has_dicom_suffix and (is_blank or file.error_message)):
                self.add_error(entry, message)
            elif has_dicom_suffix or (is_blank and SLICE_NAME_PATTERN.fullmatch(pattern)):
                self._non_dicom[entry.directory].append(FileReadError(entry, message))
            else:
                unclaimed.append(file)
        return unclaimed

    def discard_series(self, patient_key: str, directory: str, kept_series: Container[Series]) -> None:
        """Treat the series of the errors of `patient_key` in `directory` as unknown, unless it is in `kept_series`."""
        for series, errors in self._by_series.items():
            if series.patient_key == patient_key and series not in kept_series:
                self._by_directory[directory] += [error for error in errors if error.entry.directory == directory]
                errors[:] = [error for error in errors if error.entry.directory != directory]

    def assign_to_stack(
        self, series: Series, frames: list[Frame], series_frames: list[Frame], stack_counts: Mapping[str, int]
    ) -> tuple[list[FileReadError], list[str]]:
        """Return the errors that reject the stack `frames` of `series`, and cautions for those that do not.

        `series_frames` are all frames of `series`. `stack_counts` has the number of stacks in each directory.
        """
        directories, errors, cautions = get_directories(frames), self._by_series.get(series, []), []
        if errors:  # A series may have copies in other directories, which keep their own errors.
            other_directories = get_directories(series_frames) - directories
            errors = [error for error in errors if error.entry.directory not in other_directories]
        for directory in sorted(directories):
            lost = self._by_directory.get(directory, [])
            if lost and (stack_counts[directory] == 1 or _has_gap_for(frames, len(lost))):
                errors = errors + lost
            elif lost:
                cautions.append(f"{_format_files(lost)} cannot be read and may belong to any scan in its directory.")
            if non_dicom := self._non_dicom.get(directory):
                cautions.append(f"{_format_files(non_dicom)} is not a DICOM file and was left out.")
        return errors, cautions

    def build_references(
        self, listed_entries: Container[FileEntry], stack_directories: Container[str]
    ) -> Iterator[ScanReference]:
        """Yield a reference, by series and directory, to the errors whose files are not in `listed_entries`."""
        unknown = [error for errors in self._by_directory.values() for error in errors]
        unknown += [
            error for name, errors in self._non_dicom.items() if name not in stack_directories for error in errors
        ]
        for series, errors in (*self._by_series.items(), (None, unknown)):
            unlisted = (error for error in errors if error.entry not in listed_entries)
            for group in group_by(unlisted, lambda error: error.entry.directory):
                directory, entries = group[0].entry.directory, tuple(error.entry for error in group)
                name = series.format_name(directory) if series else f"{directory}: Unreadable files".removeprefix(": ")
                yield ScanReference(name, len(entries), entries, error_message=format_errors(group))


def format_errors(errors: list[FileReadError]) -> str:
    """Return the messages of the first few `errors` and the count of the others."""
    messages = [error.message for error in errors[:MAX_NAMED_FILE_COUNT]]
    if len(errors) > len(messages):
        messages.append(f"{len(errors) - len(messages):,} more files cannot be read.")
    return " ".join(messages)


def _format_files(errors: list[FileReadError]) -> str:
    return str(errors[0].entry) + (f" (and {len(errors) - 1:,} more)" if len(errors) > 1 else "")


def _get_name_pattern(entry: FileEntry) -> str:
    """Replace numbers with #: `CT0012.dcm` and `CT7.dcm` share a pattern, as do `ID_0a3f.dcm` and `ID_b12.dcm`."""
    return re.sub(r"[a-f]*[0-9][0-9a-f]*(\.[0-9]+)*", "#", entry.name)


def _has_gap_for(frames: list[Frame], slice_count: int) -> bool:
    """Return whether `frames` are an axial stack with a gap that at most `slice_count` missing slices would fill."""
    is_axial_stack = len(frames) > 1 and get_plane_name(frames[0].plane.axes) == "axial"
    if not (is_axial_stack and (geometry := build_stack_geometry(frames)[1])):
        return False
    max_gap_mm = (slice_count + 0.5) * np.quantile(np.diff(geometry.positions_mm), 0.5, method="lower")
    return any(gap.unimaged_mm < max_gap_mm for gap in find_gaps(geometry))
