"""Detection of a 36-slice scan with a hemorrhage, masks included, against a ResNet-18 at 512 px."""

import compileall
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import baselines
from timing import Comparison, compare_timings

import napari_dgpmil
from napari_dgpmil import detect, load_model, load_scan
from napari_dgpmil.inference import select_device

SCAN_PATH = "heads/rsna-bleed"


def compare(data_directory: Path) -> Iterator[Comparison]:
    """Time `detect` on the CPU, the command on the CPU, and `detect` on the GPU if there is one."""
    yield compare_loaded_scan(data_directory, "cpu", round_count=3)
    # As an installer does, and has done for the baseline's libraries. A checkout may lack the bytecode.
    compileall.compile_dir(Path(napari_dgpmil.__file__).parent, quiet=1)
    run, path = partial(subprocess.run, check=True, capture_output=True), data_directory / SCAN_PATH
    yield compare_timings(
        "`dgpmil detect` on it, as a command",
        "A script that runs that ResNet-18",
        partial(run, [sys.executable, "-m", "napari_dgpmil", "detect", path]),
        partial(run, [sys.executable, baselines.__file__, path]),
        round_count=3,
    )
    if (device := select_device()) != "cpu":
        yield compare_loaded_scan(data_directory, device, round_count=21)


def compare_loaded_scan(data_directory: Path, device: str, round_count: int) -> Comparison:
    """Time `detect` and the baseline on `device`, from a scan in host memory to results in host memory."""
    scan, model = load_scan(data_directory / SCAN_PATH), load_model()
    return compare_timings(
        f"`detect` on a loaded 36-slice scan, {device.upper()}",
        "Teneggi's ResNet-18 at 512 px in plain PyTorch",
        lambda: detect(replace(scan), model, device),  # A new Scan object has no cached anatomy.
        partial(baselines.create_resnet18_predictor(device), scan.hu),
        round_count,
    )
