"""Times a job against its baseline."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

IDLE_SECONDS = 0.2  # before each run, so that the other job's threads stop spinning


class Comparison(NamedTuple):
    """One row of the speed table."""

    work: str
    baseline_name: str
    seconds: float
    baseline_seconds: float


def compare_timings(
    work: str,
    baseline_name: str,
    ours: Callable[[], object],
    baseline: Callable[[], object],
    round_count: int = 5,
    item_count: int = 1,
) -> Comparison:
    """Alternate `ours` and `baseline` for one warm-up round and `round_count` more; return medians per `item_count`."""
    seconds = np.zeros((1 + round_count, 2))
    for round_seconds in seconds:
        for index, job in enumerate((ours, baseline)):
            time.sleep(IDLE_SECONDS)
            start = time.perf_counter()
            job()
            round_seconds[index] = time.perf_counter() - start
    return Comparison(work, baseline_name, *(np.median(seconds[1:], axis=0) / item_count).tolist())
