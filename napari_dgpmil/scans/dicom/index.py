"""Collect the headers of DICOM files and group them into scan references."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from .. import limits
from ..errors import wrap_read_errors
from ..file_types import DetectedFile, FileType
from ..geometry import check_axial_plane, get_plane_name
from ..reference import ScanReference, ScanType
from ..scan import ScanError
from .attributes import Header
from .classification import classify_file
from .file_errors import FileErrors, format_errors
from .frames import (
    Frame,
    Interner,
    Series,
    build_frames,
    build_series,
    get_directories,
    merge_headers,
    merge_identifiers,
)
from .pixel_data import PixelDigests
from .pixels import read_scan
from .skipped_series import SkippedSeries
from .sorting import StackSorter, group_by, group_by_plane, is_consistent_stack

DIRECTORY_FILE_NAMES = ("DICOMDIR", "DIRFILE")
JOINED_SERIES_CAUTION = "Each slice has its own SeriesInstanceUID; the slices were joined by their positions."


class _Stack(NamedTuple):
    series: Series
    frames: list[Frame]
    duplicate_position: tuple[Frame, Frame] | None


class DicomIndex:
    """Call `add_file` for each DICOM file, then `claim_lost_slices`, then `build_references`."""

    def __init__(self, skipped_counts: Counter[str]) -> None:
        """`skipped_counts` receives the number of files that hold no CT slices, by description."""
        self._skipped_counts = skipped_counts
        self._intern = Interner()
        self._series: dict[tuple[str, str], Series] = {}  # The first file of a series gives its name.
        self._frames: dict[Series, list[Frame]] = defaultdict(list)
        self._skipped = SkippedSeries()
        self._errors = FileErrors()

    def add_file(self, file: DetectedFile) -> bool:
        """Read the header of `file`. Return False if it proves not to be DICOM."""
        entry, series, is_dicom = file.entry, None, file.file_type is FileType.DICOM
        try:
            with wrap_read_errors(entry), entry.open() as stream:
                limits.check_byte_count(entry.get_size(), limits.MAX_FILE_BYTES)
                header = Header(stream)
                is_dicom = is_dicom or any(keyword in header for keyword in ("SOPClassUID", "Modality", "Rows"))
                if header.pixel_tag or "Rows" in header:  # An earlier end may have truncated the series' UID.
                    series = build_series(header, entry.directory)
                    series = self._series.setdefault((series.key, series.patient_key), series)
                if reason := classify_file(header):
                    self._skipped_counts[reason.description] += 1
                    self._skipped.add_file(entry, header, series or build_series(header, entry.directory), reason)
                elif series and header.pixel_tag:
                    frames = list(build_frames(entry, header, self._intern))
                    self._frames[series] += frames
                else:
                    raise ScanError("the file is truncated or corrupt: it has no pixel data")
        except ScanError as error:
            if is_dicom and entry.name.upper() not in DIRECTORY_FILE_NAMES:
                self._errors.add_error(entry, str(error), series)
        return is_dicom

    def claim_lost_slices(self, files: list[DetectedFile]) -> list[DetectedFile]:
        """Record those of the non-DICOM `files` that are named like slices as errors, and return the others."""
        slice_entries = (frame.file.entry for frames in self._frames.values() for frame in frames)
        return self._errors.claim_lost_slices(files, slice_entries)

    def build_references(self, check_cancelled: Callable[[], None]) -> list[ScanReference]:
        """Return a reference to each stack, non-CT series and group of bad files. `check_cancelled` may raise."""
        self._join_single_slice_series()
        references = self._build_skipped_references()
        get_pixel_digest, stacks = PixelDigests(check_cancelled), list[_Stack]()
        for series, frames in self._frames.items():
            check_cancelled()
            stacks += self._build_stacks(series, frames, get_pixel_digest)
        stack_counts = Counter(directory for stack in stacks for directory in get_directories(stack.frames))
        references += [self._build_reference(stack, stack_counts) for stack in stacks]
        listed = {entry for reference in references for entry in reference.entries}
        return [*references, *self._errors.build_references(listed, stack_counts)]

    def _join_single_slice_series(self) -> None:
        """Join series of one position each that form a stack, as after an anonymizer gave each file a new UID."""

        def get_group_key(series: Series) -> tuple[object, ...]:
            frame = self._frames[series][0]
            study_date = frame.identifiers.StudyDate
            return frame.file.entry.directory, series.patient_key, study_date, series.number, series.description

        singles = [
            series
            for series, frames in self._frames.items()
            if not frames[0].missing_keywords and all(frame.origin_mm == frames[0].origin_mm for frame in frames)
        ]
        for group in group_by(singles, get_group_key):
            owners = {frame: series for series in group for frame in self._frames[series]}
            for frames in group_by_plane(list(owners)) if len(group) > 1 else ():
                if is_consistent_stack(frames):
                    first, *others = dict.fromkeys(owners[frame] for frame in frames)
                    for series in others:
                        self._frames[first] += self._frames.pop(series, [])
                    # A corrupt slice of this stack had a SeriesInstanceUID of its own too.
                    self._errors.discard_series(first.patient_key, frames[0].file.entry.directory, self._frames)

    def _build_skipped_references(self) -> list[ScanReference]:
        if not self._skipped:
            return []
        for series, entry, reason in self._skipped.pop_corrupt_slices(self._frames):
            message = f"{entry}: it is part of a CT series, but its header describes {reason.description}."
            self._errors.add_error(entry, message, series)
        patient_keys = {series.patient_key for series in self._frames if series.patient_key}
        return self._skipped.build_references(patient_keys, set().union(*map(get_directories, self._frames.values())))

    def _build_stacks(self, series: Series, frames: list[Frame], get_pixel_digest: PixelDigests) -> Iterator[_Stack]:
        # Only a slice that is alone in its series and directory needs no position.
        for directory_frames in group_by(frames, lambda frame: frame.file.entry.directory):
            if len(directory_frames) == 1 and all(frame.missing_keywords for frame in frames):
                yield _Stack(series, directory_frames, None)
                continue
            for frame in directory_frames:
                if frame.missing_keywords:
                    self._errors.add_error(
                        frame.file.entry, f"{frame}: {frame.missing_keywords[0]} is missing.", series
                    )
        planes = group_by_plane([frame for frame in frames if not frame.missing_keywords])
        is_axial = [get_plane_name(group[0].plane.axes) == "axial" for group in planes]
        for group, is_axial_group in zip(planes, is_axial, strict=True):
            if is_axial_group or len(group) > 1 or not any(is_axial):  # Otherwise it is a reference image.
                sorter = StackSorter(group[0].plane, get_pixel_digest)
                for ordered in sorter.split_stacks(group):
                    yield _Stack(series, ordered, sorter.find_duplicate_position(ordered))

    def _build_reference(self, stack: _Stack, stack_counts: Counter[str]) -> ScanReference:
        series, frames = stack.series, stack.frames
        plane_name = get_plane_name(frames[0].plane.axes)
        name = series.format_name(_get_common_directory(frames)) + f" ({plane_name})" * (plane_name != "axial")
        errors, cautions = self._errors.assign_to_stack(series, frames, self._frames[series], stack_counts)
        if len({frame.identifiers.SeriesInstanceUID for frame in frames}) > 1:
            cautions.append(JOINED_SERIES_CAUTION)
        return ScanReference(
            name,
            len(frames),
            (*dict.fromkeys(frame.file.entry for frame in frames), *(error.entry for error in errors)),
            partial(read_scan, tuple(frames), tuple(cautions)),
            ScanType.DICOM,
            format_errors(errors) or _find_stack_error(name, stack),
            merge_headers(frame.header_values for frame in frames),
            series.patient_key,
            identifiers=merge_identifiers(frame.identifiers for frame in frames),
        )


def _find_stack_error(name: str, stack: _Stack) -> str | None:
    try:
        with wrap_read_errors(name):
            check_axial_plane(stack.frames[0].plane.axes)
            limits.check_scan_shape(len(stack.frames), *stack.frames[0].plane.shape)
            if stack.duplicate_position:
                first, second = stack.duplicate_position
                raise ScanError(f"{first} and {second} have the same position but are not exact copies")
    except ScanError as error:
        return str(error)
    return None


def _get_common_directory(frames: list[Frame]) -> str:
    levels = zip(*(directory.split("/") for directory in get_directories(frames)), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
