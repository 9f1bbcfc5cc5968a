"""Work on a thread, with its progress and its outcome delivered on the main thread."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial

from qtpy.QtCore import QObject, Signal

from napari_dgpmil.errors import UserError
from napari_dgpmil.progress import ProgressCallback

PROGRESS_INTERVAL_SECONDS = 0.05
EXIT_TIMEOUT_SECONDS = 10
running_tasks: set[Task] = set()


class Task(QObject):
    """Runs `work(task)` on a thread, then calls `on_success(return value)` or `on_error(message)`.

    `on_progress(completed_count, total_count)` follows `progress_callback`. No callback is called after `cancel`.
    """

    _posted = Signal(object)
    _finished = Signal()

    def __init__[T](
        self,
        work: Callable[[Task], T],
        on_success: Callable[[T], None],
        on_error: Callable[[str], None],
        on_progress: ProgressCallback | None = None,
    ) -> None:
        super().__init__()
        self._on_progress, self._last_progress_time, self._is_cancelled = on_progress, 0.0, False
        self._posted.connect(self._deliver)
        self._finished.connect(self._release)
        self._thread = threading.Thread(target=self._run, args=(work, on_success, on_error), daemon=True)
        running_tasks.add(self)
        self._thread.start()

    def cancel(self) -> None:
        """Drop the outcome, and make the next `progress_callback` raise."""
        self._is_cancelled = True

    def progress_callback(self, completed_count: int, total_count: int) -> None:
        """Report that `completed_count` of `total_count` steps are done, and raise CancelledError if cancelled."""
        if self._on_progress and time.monotonic() - self._last_progress_time > PROGRESS_INTERVAL_SECONDS:
            self._last_progress_time = time.monotonic()
            self.post(self._on_progress, completed_count, total_count)
        if self._is_cancelled:
            raise CancelledError

    def post[*Arguments](self, callback: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """Call `callback(*arguments)` on the main thread."""
        self._posted.emit(partial(callback, *arguments))

    def join(self) -> None:
        """Wait for the thread, for at most EXIT_TIMEOUT_SECONDS."""
        self._thread.join(EXIT_TIMEOUT_SECONDS)

    def _run[T](
        self, work: Callable[[Task], T], on_success: Callable[[T], None], on_error: Callable[[str], None]
    ) -> None:
        try:
            self.post(on_success, work(self))
        except CancelledError:
            pass
        except (UserError, OSError) as error:
            self.post(on_error, str(error))
        except Exception as error:  # Without a callback, the widget would stay busy.
            logging.getLogger(__name__).exception("Background task failed")
            self.post(on_error, f"{type(error).__name__}: {error}")
        self._finished.emit()

    def _deliver(self, callback: Callable[[], None]) -> None:
        if not self._is_cancelled:
            callback()

    def _release(self) -> None:
        self.join()
        running_tasks.discard(self)


@atexit.register
def stop_all_tasks() -> None:
    """Cancel and join every task: a thread that is in native code when Python shuts down can crash it."""
    for task in running_tasks:
        task.cancel()
    for task in running_tasks:
        task.join()
