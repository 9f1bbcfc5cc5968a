"""Encoder training against the plain loop that comes with the data: python benchmarks/speed.py DATA encoder_training

Both train all layers of a ConvNeXt-Pico and its mask decoder at 320 px, with augmentation, from random weights. The
plain loop holds every slice on the device; the recipe reads each batch from its cache.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import save_file
from timing import Comparison
from torch.optim.optimizer import register_optimizer_step_post_hook

from napari_dgpmil.inference import select_device
from napari_dgpmil_training.data.cache import cache_records
from napari_dgpmil_training.data.sources import read_records
from napari_dgpmil_training.recipes.bundled.config import BundledConfig
from napari_dgpmil_training.recipes.bundled.encoder import train_encoder
from napari_dgpmil_training.recipes.bundled.recipe import select_preprocessing
from napari_dgpmil_training.run_config import RunConfig

BASELINE_DIRECTORY = Path(__file__).parents[2] / "shared" / "encoder"
SLICE_COUNT = 400
# Batch size, warm-up steps and timed steps.
CPU_SETTINGS, GPU_SETTINGS = (16, 2, 5), (96, 50, 150)


def compare(data_directory: Path) -> Iterator[Comparison]:
    """Time one optimizer step of each, on a CUDA GPU if there is one."""
    device = "cuda" if select_device() == "cuda" else "cpu"
    batch_size, *step_counts = GPU_SETTINGS if device == "cuda" else CPU_SETTINGS
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        copy_slices(data_directory / "teknofest-slices", directory / "slices")
        # Each runs first once, so that a drift in the machine's speed affects both alike.
        first, second, third, fourth = (
            time_step(partial(train, directory, device, batch_size), device, *step_counts)
            for train in (train_with_recipe, train_with_plain_loop, train_with_plain_loop, train_with_recipe)
        )
    work = f"One encoder training step of {batch_size} slices, {device.upper()}"
    yield Comparison(work, "A plain PyTorch loop", (first + fourth) / 2, (second + third) / 2)


def copy_slices(source: Path, destination: Path) -> None:
    """Copy SLICE_COUNT training slices of the dataset in `source`, with their masks and labels."""
    table = pd.read_csv(source / "labels.csv").query("split == 'train'").sample(SLICE_COUNT, random_state=0)
    for path in (*table.path, *table.mask_path.dropna()):
        (destination / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / path, destination / path)
    table.to_csv(destination / "labels.csv", index=False)


def time_step(train: Callable[[], None], device: str, warmup_count: int, step_count: int) -> float:
    """Return the mean seconds of `step_count` optimizer steps of `train` after `warmup_count`, and cancel the rest."""
    times: list[float] = []

    def record_step(*_: object) -> None:
        if device == "cuda" and len(times) + 1 in (warmup_count, warmup_count + step_count):
            torch.cuda.synchronize()
        times.append(time.perf_counter())
        if len(times) == warmup_count + step_count:
            raise CancelledError

    with register_optimizer_step_post_hook(record_step), suppress(CancelledError):
        train()
    return (times[-1] - times[warmup_count - 1]) / step_count


def train_with_recipe(directory: Path, device: str, batch_size: int) -> None:
    config = BundledConfig().apply_settings({"batch": str(batch_size), "pretrained": "false"})
    records, run = read_records([directory / "slices"], "brain"), RunConfig(directory / "run", device)
    scans = cache_records(records, select_preprocessing(records, config), run.cache_directory)
    encoder_config = {"kind": "convnext", "backbone": config.backbone, "window_count": 1, "has_decoder": True}
    train_encoder(scans, encoder_config, config, run)


def train_with_plain_loop(directory: Path, device: str, batch_size: int) -> None:
    sys.path.append(str(BASELINE_DIRECTORY))
    import train_encoder as baseline  # It selects `device` itself.

    save_file(baseline.SliceEncoder("convnext_pico").state_dict(), weights_path := directory / "initial.safetensors")
    arguments = argparse.Namespace(
        directories=[directory / "slices"],
        backbone="convnext_pico",
        initial_weights=weights_path,
        output=directory / "plain.safetensors",
        teacher=None,
        steps=1000,
        checkpoint_interval=1000,
        validation_interval=1000,
        batch_size=batch_size,
        learning_rate=2e-4,
        drop_path_rate=0.05,
        seed=0,
    )
    baseline.train_encoder(arguments)
