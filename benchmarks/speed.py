"""Prints the speed table: python benchmarks/speed.py DATA [BENCHMARK...]

Run it on an idle machine with a display, and without OMP_NUM_THREADS, which would slow only the baselines.
"""

import importlib
import os
import platform
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from napari_dgpmil import load_model
from napari_dgpmil.inference import get_thread_count

# Modules with `compare(data_directory)`.
BENCHMARKS = ("detection", "loading", "batch", "gp_epoch", "encoder_training", "scrolling")


def print_rows(benchmark_name: str, data_directory: Path) -> None:
    """Run one of BENCHMARKS, and print each row as Markdown as soon as it is measured."""
    warnings.simplefilter("ignore")
    for work, baseline, seconds, baseline_seconds in importlib.import_module(benchmark_name).compare(data_directory):
        figures = f"{seconds:.3g} s | {baseline_seconds:.3g} s | {baseline_seconds / seconds:.2f}×"
        print(f"| {work} | {baseline} | {figures} |", flush=True)


def print_table(data_directory: Path, benchmark_names: list[str]) -> None:
    """Run each of `benchmark_names`, or of BENCHMARKS, in a new process, so that their order does not matter."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "onnxruntime"))
    print(f"{get_thread_count()} cores, Python {platform.python_version()}, {versions}, {load_model().label}\n")
    print("| Work | Baseline | Time | Baseline time | Speed-up |\n|---|---|---|---|---|", flush=True)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        for name in benchmark_names or BENCHMARKS:
            executor.submit(print_rows, name, data_directory).result()


if __name__ == "__main__":
    if "OMP_NUM_THREADS" in os.environ:
        sys.exit("Unset OMP_NUM_THREADS: it limits the threads of the PyTorch baselines, but not those of detection.")
    print_table(Path(sys.argv[1]), sys.argv[2:])
