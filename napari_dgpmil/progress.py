"""One callback reports progress, and raises to cancel."""

from collections.abc import Callable

ProgressCallback = Callable[[int, int], None]  # (completed_count, total_count); may raise CancelledError


def report_progress(progress_callback: ProgressCallback | None, completed_count: int, total_count: int) -> None:
    """Call `progress_callback(completed_count, total_count)` unless it is None."""
    if progress_callback is not None:
        progress_callback(completed_count, total_count)
