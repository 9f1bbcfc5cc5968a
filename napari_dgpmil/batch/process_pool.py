"""The executor of `dgpmil detect --jobs`."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

from napari_dgpmil.inference import THREADS_VARIABLE, get_thread_count


class IsolatedProcessPool(ThreadPoolExecutor):
    """Runs each task in one of `process_count` child processes, which share the cores equally.

    A ProcessPoolExecutor fails every pending task when one worker dies. Here each thread owns a pool of one process,
    so a death affects one task, which is retried once in a new process.
    """

    def __init__(self, process_count: int) -> None:
        super().__init__(process_count, "dgpmil-job")
        self._inference_thread_count = max(1, get_thread_count() // process_count)
        self._pools: dict[int, ProcessPoolExecutor] = {}  # by thread identifier
        self._pools_lock = threading.Lock()
        self._is_closed = False

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return super().submit(self._run_task, partial(fn, *args, **kwargs))

    def __exit__(self, *_: object) -> None:
        """Kill the workers without waiting for their tasks. They write no file, so nothing is left incomplete."""
        with self._pools_lock:
            self._is_closed = True
            for pool in self._pools.values():
                pool.kill_workers()
        self.shutdown(cancel_futures=True)

    def _run_task[T](self, task: Callable[[], T]) -> T:
        try:
            return self._run_in_process(task)
        except BrokenProcessPool:
            return self._run_in_process(task)

    def _run_in_process[T](self, task: Callable[[], T]) -> T:
        thread_id = threading.get_ident()
        try:
            with self._pools_lock:
                if self._is_closed:
                    raise RuntimeError("the process pool is closed")
                if thread_id not in self._pools:
                    self._pools[thread_id] = ProcessPoolExecutor(
                        1, multiprocessing.get_context("spawn"), _initialize_worker, (self._inference_thread_count,)
                    )
                future = self._pools[thread_id].submit(task)
            return future.result()
        except BrokenProcessPool:
            with self._pools_lock:
                self._pools.pop(thread_id).shutdown()
            raise


def _initialize_worker(inference_thread_count: int) -> None:
    os.environ[THREADS_VARIABLE] = str(inference_thread_count)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl+C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
