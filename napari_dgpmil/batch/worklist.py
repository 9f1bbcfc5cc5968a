"""The widget's worklist: a batch whose results are stored in the user data directory."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from napari_dgpmil.detection import Result
from napari_dgpmil.progress import ProgressCallback, report_progress
from napari_dgpmil.reports.schema import parse_result
from napari_dgpmil.reports.text import format_notes, format_tally_label, format_verdict, get_urgency_group
from napari_dgpmil.reviews import ReviewError, ReviewStore

from .engine import run_batch
from .items import BatchItem
from .options import BatchOptions
from .result_store import get_store_path, read_stored_result


class WorklistEntry(NamedTuple):
    """What a worklist keeps in memory for one scan."""

    index: int  # type: ignore[assignment]  # in the items
    group: str  # one of GROUPS
    verdict: str  # as Result.verdict
    probability: float | None
    volume_ml: float | None  # of the edited mask, if `is_edited`
    uncertain: bool
    coverage: str | None  # as Result.coverage
    lines: tuple[str, ...]  # the verdict with its interval or reason, then the notes and any review error
    tally_label: str  # a short verdict with its qualifier, such as "ICH suspected (Uncertain)"; see `format_tally`
    content_id: str | None  # the key of the scan's review; None if the scan could not be loaded
    review_label: int | None
    review_error: str | None  # why the scan's review file cannot be read
    is_edited: bool


def assess_worklist(
    items: Sequence[BatchItem], options: BatchOptions, progress_callback: ProgressCallback | None = None
) -> Generator[WorklistEntry]:
    """Yield an entry for each of `items`, those with a stored result first.

    Args:
        items: From `list_scans`.
        options: The model, device and threshold.
        progress_callback: Called with scan counts, also while a scan is running. It raises to cancel.
    """
    options = replace(options, include_reviews=True, use_result_store=True)
    pending_indices: list[int] = []
    for index, item in enumerate(items):
        report_progress(progress_callback, index - len(pending_indices), len(items))
        if entry := _load_stored_entry(index, item, options):
            yield entry
        else:
            pending_indices.append(index)

    def report_total_progress(completed_count: int, pending_count: int) -> None:
        report_progress(progress_callback, len(items) - pending_count + completed_count, len(items))

    pending_items = [items[index] for index in pending_indices]
    with closing(run_batch(pending_items, options, None, report_total_progress)) as outputs:
        for index, output in zip(pending_indices, outputs, strict=True):
            review_label = output.record.get("review", {}).get("label")
            yield _build_entry(index, parse_result(output.record), output.content_id, review_label, output.skipped)


def _load_stored_entry(index: int, item: BatchItem, options: BatchOptions) -> WorklistEntry | None:
    """Return None if the entry needs the scan's pixels: no result is stored, or the reader has edited its mask."""
    if (stored := read_stored_result(get_store_path(item.reference, options))) is None:
        return None
    content_id, legacy_key, result = stored
    try:
        review = ReviewStore().get_review(content_id, legacy_key)
    except ReviewError as error:
        return _build_entry(index, result, content_id, None, [str(error)])
    return None if review.changes_lesions(result) else _build_entry(index, result, content_id, review.label, [])


def _build_entry(
    index: int, result: Result, content_id: str | None, review_label: int | None, review_errors: list[str]
) -> WorklistEntry:
    return WorklistEntry(
        index=index,
        group=get_urgency_group(result),
        verdict=result.verdict,
        probability=result.probability,
        volume_ml=result.volume_ml,
        uncertain=result.uncertain,
        coverage=result.coverage,
        lines=(format_verdict(result), *format_notes(result), *review_errors),
        tally_label=format_tally_label(result),
        content_id=content_id,
        review_label=review_label,
        review_error=next(iter(review_errors), None),
        is_edited=result.is_edited,
    )
