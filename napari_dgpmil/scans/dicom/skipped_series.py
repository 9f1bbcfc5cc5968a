"""Account for DICOM images that hold no CT slices, such as MR series and scouts."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from ..entries import FileEntry
from ..reference import ScanReference, ScanType
from .attributes import Header
from .classification import SkipCategory, SkipReason
from .frames import Identifiers, Series, get_header_values, get_identifiers, merge_headers, merge_identifiers

MAX_AUXILIARY_FILE_COUNT = 6  # A longer series of scouts or screen captures is listed as a scan of its own.


@dataclass
class _SkippedFiles:
    header_values: tuple[str, ...]
    identifiers: Identifiers
    reasons: dict[FileEntry, SkipReason] = field(default_factory=dict)


class SkippedSeries:
    """The skipped images, by series and directory."""

    def __init__(self) -> None:
        self._groups: dict[tuple[Series, str], _SkippedFiles] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add_file(self, entry: FileEntry, header: Header, series: Series, reason: SkipReason) -> None:
        """Record that `entry`, which has `header` and belongs to `series`, is skipped for `reason`."""
        if reason.category is not SkipCategory.NOT_AN_IMAGE or reason.has_ct_class:
            key = series, entry.directory
            if key not in self._groups:
                self._groups[key] = _SkippedFiles(get_header_values(header), get_identifiers(header))
            self._groups[key].reasons[entry] = reason

    def pop_corrupt_slices(self, ct_series: Container[Series]) -> Iterator[tuple[Series, FileEntry, SkipReason]]:
        """Remove and yield the files that have a CT storage class and belong to one of `ct_series`."""
        for (series, _), files in self._groups.items():
            if series in ct_series:
                for entry in [entry for entry, reason in files.reasons.items() if reason.has_ct_class]:
                    yield series, entry, files.reasons.pop(entry)

    def build_references(self, ct_patient_keys: Container[str], ct_directories: Container[str]) -> list[ScanReference]:
        """Return a reference to each series, except short auxiliary ones with a CT scan's patient or directory."""
        references = []
        for (series, directory), files in self._groups.items():
            reasons = dict.fromkeys(files.reasons.values())
            is_auxiliary = len(files.reasons) <= MAX_AUXILIARY_FILE_COUNT and all(
                reason.category is SkipCategory.AUXILIARY for reason in reasons
            )
            if reasons and not (
                is_auxiliary and (series.patient_key in ct_patient_keys or directory in ct_directories)
            ):
                descriptions = "; ".join(reason.description for reason in reasons)
                references.append(
                    ScanReference(
                        series.format_name(directory),
                        len(files.reasons),
                        tuple(files.reasons),
                        scan_type=ScanType.NOT_CT,
                        error_message=f"The series holds no CT slices, only {descriptions}.",
                        header=merge_headers([files.header_values]),
                        patient_key=series.patient_key,
                        identifiers=merge_identifiers([files.identifiers]),
                    )
                )
        return references
