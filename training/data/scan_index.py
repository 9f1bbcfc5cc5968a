"""Lookup of scans by path and series name, for tables and reviews in which many entries share a path."""

from itertools import islice
from pathlib import Path

from napari_dgpmil.scans import ScanError, ScanReference, find_scans

MAX_LISTED_SERIES = 10


class ScanIndex:
    """Searches each path once. `path` and `picture_window` are as in `find_scans`; methods raise ScanError."""

    def __init__(self) -> None:
        self._references: dict[tuple[Path, str | None], dict[str, ScanReference]] = {}

    def find_references(self, path: Path, picture_window: str | None) -> dict[str, ScanReference]:
        """Return the scans in `path` by name."""
        if (key := (path, picture_window)) not in self._references:
            self._references[key] = {reference.name: reference for reference in find_scans(path, picture_window)}
        return self._references[key]

    def select_reference(self, path: Path, picture_window: str | None, series: str | None = None) -> ScanReference:
        """Return the scan named `series`, or without a name the only scan in `path`."""
        references = self.find_references(path, picture_window)
        if series:
            candidates = [references[series]] if series in references else []
        else:  # A study may have unreadable or non-CT series beside its one CT scan.
            candidates = [reference for reference in references.values() if not reference.error_message]
            candidates = candidates or list(references.values())
        if len(candidates) != 1:
            cause = (
                f"has no series {series!r}" if series else f"contains {len(references):,} scans, and no series is named"
            )
            raise ScanError(f"{path} {cause}. Its series include: {'; '.join(islice(references, MAX_LISTED_SERIES))}.")
        return candidates[0]
