"""The Qt event loop, for benchmarks of the widget."""

import time

from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QApplication

from napari_dgpmil.ui.tasks import running_tasks

IDLE_ITERATION_COUNT, POLL_SECONDS = 3, 0.005


def process_events_until_idle() -> float:
    """Run the event loop until no task is left. Return its longest iteration in seconds: the longest freeze."""
    longest_seconds, idle_count = 0.0, 0
    while idle_count < IDLE_ITERATION_COUNT:
        start = time.perf_counter()
        QApplication.processEvents()
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)  # as a running event loop does
        time.sleep(POLL_SECONDS)
        longest_seconds = max(longest_seconds, time.perf_counter() - start - POLL_SECONDS)
        idle_count = 0 if running_tasks else idle_count + 1
    return longest_seconds
