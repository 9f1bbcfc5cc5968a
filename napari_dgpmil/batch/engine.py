"""Run `process_item` over a batch on any executor, with bounded memory and one output for every item."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from itertools import islice

from napari_dgpmil.detection import Result, Status
from napari_dgpmil.errors import format_error
from napari_dgpmil.inference import DeviceError
from napari_dgpmil.models import ModelError
from napari_dgpmil.progress import ProgressCallback, report_progress

from .items import BatchItem
from .options import BatchOptions
from .scan_output import ScanOutput, build_record
from .worker import process_item

THREAD_COUNT = 2  # One scan loads while the other is in inference, which uses every core.
MAX_PENDING_COUNT = 512  # submitted items whose output has not been consumed
MAX_PENDING_THREAD_ITEM_COUNT = 8  # the same for the default executor
POLL_INTERVAL_SECONDS = 0.1


def run_batch(
    items: Sequence[BatchItem],
    options: BatchOptions,
    executor: Executor | None = None,
    progress_callback: ProgressCallback | None = None,
) -> Generator[ScanOutput]:
    """Yield one output for each of `items`, in order. An item that raises yields a "Not assessed" output.

    Args:
        items: From `list_scans`.
        options: Applied to every item.
        executor: Runs the items, and is left open. Threads of this process by default.
        progress_callback: Called with scan counts on the consumer's thread, also while a scan is running.

    Raises:
        ModelError, DeviceError: The model or device is unusable, so that every item would fail.
    """
    cancel_event = threading.Event()

    def check_cancelled(*_: int) -> None:
        if cancel_event.is_set():
            raise CancelledError

    with ExitStack() as cleanup:
        if executor is None:
            executor = cleanup.enter_context(ThreadPoolExecutor(THREAD_COUNT, "dgpmil-batch"))
            task = partial(process_item, options=options, progress_callback=check_cancelled)
            max_pending_count = MAX_PENDING_THREAD_ITEM_COUNT
        else:
            task, max_pending_count = partial(process_item, options=options.detach_model()), MAX_PENDING_COUNT
        submissions = (_submit_task(executor, partial(task, item)) for item in items)
        pending = deque[Future[ScanOutput]]()
        try:
            for completed_count, item in enumerate(items):
                pending.extend(islice(submissions, max_pending_count - len(pending)))
                while not (pending[0].done() or wait([pending[0]], POLL_INTERVAL_SECONDS).done):
                    report_progress(progress_callback, completed_count, len(items))
                report_progress(progress_callback, completed_count + 1, len(items))
                yield _get_output(pending.popleft(), item, options)
        finally:
            cancel_event.set()
            for future in pending:
                future.cancel()


def _submit_task(executor: Executor, task: Callable[[], ScanOutput]) -> Future[ScanOutput]:
    """Submit `task`. If `executor` is broken, return a failed future, so that the finished outputs are kept."""
    try:
        return executor.submit(task)
    except BrokenExecutor as error:
        future = Future[ScanOutput]()
        future.set_exception(error)
        return future


def _get_output(future: Future[ScanOutput], item: BatchItem, options: BatchOptions) -> ScanOutput:
    """Return the output of the finished `future`. Any failure of the scan or its worker becomes "Not assessed"."""
    # Raising the error here would create a reference cycle, which keeps the failed scan's pixels alive.
    error = CancelledError("the executor cancelled the task") if future.cancelled() else future.exception()
    if error is None:
        return future.result()
    if isinstance(error, ModelError | DeviceError):
        raise error
    result = Result(item.reference.name, Status.NOT_ASSESSED, options.get_model().label, format_error(error))
    return ScanOutput(build_record(item.source, item.reference, result, None, options.include_identifiers))
