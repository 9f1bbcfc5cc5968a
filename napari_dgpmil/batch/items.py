"""The input of a batch: one item for every scan, and for every path that yields none."""

import hashlib
import os
import string
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import CancelledError
from functools import partial
from typing import NamedTuple

from napari_dgpmil.errors import format_error
from napari_dgpmil.progress import ProgressCallback, report_progress
from napari_dgpmil.scans import ScanReference, find_scans

ID_LENGTH = 12  # hexadecimal digits


class BatchItem(NamedTuple):
    """One row of a batch."""

    source: str  # the input path, as the user typed it
    reference: ScanReference
    key: str  # unique in a batch, and equal in every run on the same paths
    fingerprint: str  # of `reference`, when it was listed

    @property
    def export_id(self) -> str:
        """The prefix of the scan's export files. Unlike `key`, it changes when an input file changes."""
        return compute_id(self.key, self.fingerprint)


def list_scans(
    paths: Iterable[str | os.PathLike[str]],
    picture_window: str | None = None,
    progress_callback: ProgressCallback | None = None,
) -> list[BatchItem]:
    """List the scans under `paths` from their headers. A path that fails yields one item with an `error_message`.

    Args:
        paths: Files or directories.
        picture_window: The window that PNG or JPEG images were saved in.
        progress_callback: Receives the file counts of a single path, or the path counts of several.
    """
    sources, items = [os.fspath(path) for path in paths], []
    occurrence_counts = Counter[str]()

    def report_listing_progress(source_index: int, *file_counts: int) -> None:
        report_progress(progress_callback, *(file_counts if len(sources) == 1 else (source_index, len(sources))))

    for source_index, source in enumerate(sources):
        try:
            references = find_scans(source, picture_window, partial(report_listing_progress, source_index))
        except CancelledError:
            raise
        except Exception as error:  # One path must not stop the others, whatever it raises.
            references = [ScanReference(source, 0, (), error_message=format_error(error))]
        real_path = os.path.realpath(source)
        occurrence_counts[real_path] += 1
        for reference in references:
            key = compute_id(real_path, occurrence_counts[real_path], reference.name)
            items.append(BatchItem(source, reference, key, reference.fingerprint))
    return items


def compute_id(*parts: str | int) -> str:
    """Return a hexadecimal hash of `parts`. It starts with a letter, so that Excel cannot take it for a number."""
    return hashlib.sha256(repr(parts).encode()).hexdigest().lstrip(string.digits)[:ID_LENGTH]
