"""Threads for the work on each slice. OpenCV and NumPy release the GIL."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from napari_dgpmil.inference import get_thread_count

MAX_THREAD_COUNT = 4  # more threads contend for the GIL between the short library calls
MIN_ITEMS_PER_THREAD = 4


def map_in_threads[Item, Output](function: Callable[[Item], Output], items: Sequence[Item]) -> Iterator[Output]:
    """Yield `function` of each of `items`, in order. Closing the iterator cancels the remaining calls."""
    thread_count = min(get_thread_count(), MAX_THREAD_COUNT, len(items) // MIN_ITEMS_PER_THREAD)
    if thread_count <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=4 * thread_count)
