"""Progress of a training run: bars in a terminal, and JSON lines for the widget that started it."""

import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Self, SupportsFloat

import psutil
from rich.console import Console
from rich.progress import Progress, TextColumn

from napari_dgpmil.training_protocol import PARENT_PID_VARIABLE

from .run_config import is_main_process

REPORT_INTERVAL_SECONDS = 0.5  # Reading the loss synchronizes with the GPU, so it is not done on every step.
PARENT_POLL_SECONDS = 0.2

console = Console(stderr=True, quiet=not is_main_process(), markup=False, highlight=False, emoji=False)


def emit_event(**event: object) -> None:
    """Print `event` as one JSON line if the widget started this process; see `training_protocol`."""
    if os.environ.get(PARENT_PID_VARIABLE) and is_main_process():
        print(json.dumps(event), flush=True)


def exit_with_parent() -> None:
    """Kill this process and its children once the process in PARENT_PID_VARIABLE, if that is set, has ended."""

    def watch_parent(pid: int) -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(PARENT_POLL_SECONDS)
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        os._exit(1)

    if pid := os.environ.get(PARENT_PID_VARIABLE):
        threading.Thread(target=watch_parent, args=[int(pid)], daemon=True).start()


def log_message(text: str) -> None:
    """Show `text` in the terminal and in the widget."""
    console.print(text, soft_wrap=True)
    emit_event(message=text)


class ProgressReporter:
    """A context manager that reports the progress of `stage`, which has `total_count` steps."""

    def __init__(self, stage: str, total_count: int) -> None:
        self._stage, self._total_count, self._report_time = stage, total_count, 0.0
        self._bar = Progress(*Progress.get_default_columns(), TextColumn("{task.fields[loss]}"), console=console)
        self._task_id = self._bar.add_task(stage.replace("[", r"\["), total=total_count, loss="")
        self.resume_from(0)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def resume_from(self, completed_count: int) -> None:
        """Start at `completed_count` steps, which do not count towards the estimate of the remaining time."""
        self._completed_count, self._initial_count, self._start_time = (
            completed_count,
            completed_count,
            time.monotonic(),
        )
        self._bar.reset(self._task_id, completed=completed_count, loss="")

    def advance(self, loss: SupportsFloat | None = None, step_count: int = 1) -> None:
        """Count `step_count` more steps. `loss` may be a tensor: it is read only when a report is due."""
        self._completed_count += step_count
        now, remaining_count = time.monotonic(), max(self._total_count - self._completed_count, 0)
        if remaining_count and now - self._report_time < REPORT_INTERVAL_SECONDS:
            return
        self._report_time, loss = now, None if loss is None else float(loss)
        self._bar.update(
            self._task_id, completed=self._completed_count, loss="" if loss is None else f"loss {loss:.3f}"
        )
        emit_event(
            stage=self._stage,
            completed_count=self._total_count - remaining_count,
            total_count=self._total_count,
            remaining_seconds=(now - self._start_time)
            / (self._completed_count - self._initial_count)
            * remaining_count,
            loss=loss,
        )


def track_progress[T](items: Sequence[T], stage: str) -> Iterator[T]:
    """Yield `items`, and report each as one step of `stage`."""
    with ProgressReporter(stage, len(items)) as reporter:
        for item in items:
            yield item
            reporter.advance()
