"""Progress with the remaining time on stderr: a bar in a terminal, and an occasional line in a log file."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from napari_dgpmil.progress import ProgressCallback

BAR_DELAY_SECONDS = 1.5  # Shorter work shows no bar, and does not import rich.
LOG_INTERVAL_SECONDS = 10.0


@contextmanager
def show_progress(description: str) -> Iterator[ProgressCallback]:
    """Yield a callback that shows its counts after `description`."""
    start_time = last_log_time = time.monotonic()
    bar = None

    def update_bar(completed_count: int, total_count: int) -> None:
        nonlocal bar
        if bar is None and time.monotonic() - start_time >= BAR_DELAY_SECONDS:
            from rich.console import Console
            from rich.progress import BarColumn, Progress

            # While the bar is shown, rich prints stdout above it, which is right only if both share the terminal.
            bar = Progress(
                BarColumn(),
                "{task.description}",
                console=Console(stderr=True, soft_wrap=True),
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            cleanup.enter_context(bar).add_task(description)
        if bar is not None:
            text = format_progress(description, completed_count, total_count, time.monotonic() - start_time)
            bar.update(bar.task_ids[0], description=text, completed=completed_count, total=total_count)

    def log_progress(completed_count: int, total_count: int) -> None:
        nonlocal last_log_time
        if (now := time.monotonic()) - last_log_time >= LOG_INTERVAL_SECONDS:
            last_log_time = now
            print(format_progress(description, completed_count, total_count, now - start_time), file=sys.stderr)

    with ExitStack() as cleanup:
        yield update_bar if sys.stderr.isatty() else log_progress


def format_progress(description: str, completed_count: int, total_count: int, elapsed_seconds: float) -> str:
    """Return, for example, "Assessing scans: 20 of 200, 0:03:00 left"."""
    text = f"{description}: {completed_count:,} of {total_count:,}"
    if completed_count == 0:
        return text
    remaining_seconds = round(elapsed_seconds * (total_count - completed_count) / completed_count)
    return f"{text}, {timedelta(seconds=remaining_seconds)} left"
