"""Time of the training cache, and peak memory of training, on Linux: python benchmarks/training_memory.py DATA"""

import os
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from napari_dgpmil import load_model
from napari_dgpmil_training.data.cache import cache_records
from napari_dgpmil_training.data.sources import read_records

SMALL_RECIPE = "--recipe=weak", "--set=size=32", "--set=epochs=1", "--set=pretrained=false", "--picture-window=brain"


def time_cache(data_directory: Path, work_directory: Path) -> None:
    """Read and cache the single-slice data sets twice: into an empty cache, and from the filled one."""
    config = load_model().spec.preprocessing
    assert config
    for name in ("Fill", "Reload"):
        start_time = time.perf_counter()
        records = read_records([data_directory / "rsna-slices", data_directory / "teknofest-slices"], "brain")
        scans = cache_records(records, config, work_directory / "cache")
        print(f"{name}: {len(scans):,} of {len(records):,} slices in {time.perf_counter() - start_time:.1f} s")


def measure_training_memory(data_directory: Path, work_directory: Path) -> None:
    """Train on CT-ICH, and on ten links to each of its scans."""
    records = read_records([data_directory / "ct-ich"], None)
    for copy_count in (1, 10):
        labels = {}
        for copy_index in range(copy_count):
            for record in records:
                link = work_directory / f"{copy_count}-{copy_index}-{record.name}"
                link.symlink_to(data_directory.resolve() / "ct-ich/Patients_CT" / record.name / "brain")
                labels[link.name] = record.label
        table_path, model_path = work_directory / "scans.csv", work_directory / f"{copy_count}.safetensors"
        pd.Series(labels, name="label").to_csv(table_path, index_label="path")
        command = sys.executable, "-m", "napari_dgpmil", "train", table_path, "--out", model_path, *SMALL_RECIPE
        _, wait_status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        if wait_status:
            raise SystemExit(f"dgpmil train exited with status {os.waitstatus_to_exitcode(wait_status)}.")
        print(f"Training on {len(labels)} scans: {usage.ru_maxrss / 1e6:.2f} GB resident in the largest process")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        time_cache(Path(sys.argv[1]), Path(directory))
        measure_training_memory(Path(sys.argv[1]), Path(directory))
