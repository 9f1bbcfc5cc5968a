"""The base LightningModule: batches addressed by epoch and step, so that a resumed run is exact."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import lightning
import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

MAX_WORKER_COUNT = 14  # DataLoader workers per GPU
VALIDATION_METRIC = "validation_score"  # logged by modules that validate; higher is better


class BatchIndex(NamedTuple):
    """The key of a batch dataset. Equal keys must give equal batches."""

    epoch: int
    step: int  # within the epoch, counted over all processes


@dataclass(frozen=True)
class Schedule:
    """The length of a run. A checkpoint is saved after each epoch."""

    epoch_count: int
    batches_per_epoch: int  # over all processes
    batches_per_optimizer_step: int = 1
    gradient_clip_norm: float | None = None
    # If set, the module logs VALIDATION_METRIC, training stops after this many epochs without an improvement,
    # and the best epoch's weights are restored.
    early_stopping_epoch_count: int | None = None

    @classmethod
    def from_step_count(cls, step_count: int, checkpoint_interval: int, gradient_clip_norm: float | None) -> Schedule:
        """Split `step_count` batches, rounded up, into equal epochs of at most `checkpoint_interval` batches."""
        epoch_count = math.ceil(step_count / checkpoint_interval)
        return cls(epoch_count, math.ceil(step_count / epoch_count), gradient_clip_norm=gradient_clip_norm)


@lru_cache(1)
def get_epoch_order(item_count: int, seed: int, epoch: int) -> np.ndarray:
    """Return the permutation of `item_count` indices for `seed` and `epoch`."""
    return np.random.default_rng([seed, epoch]).permutation(item_count)


@dataclass
class _BatchIndexSampler(Sampler[BatchIndex]):
    """Sends the epoch to the workers with each index, so that they can persist across epochs."""

    steps: list[int]
    epoch: int

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[BatchIndex]:
        return (BatchIndex(self.epoch, step) for step in self.steps)


class TrainingModule(lightning.LightningModule):
    """Subclasses define `training_step` and `create_optimizer`, and are trained by `trainer.fit`.

    Args:
        name: Names the checkpoints and the progress bar.
        batches: Maps a BatchIndex to a whole batch. It is pickled for the workers.
        schedule: The length of the run.
        seed: Seeds torch's generators at the start of each epoch.
    """

    requires_float64 = False  # True disables mixed precision and MPS
    has_fixed_shapes = False  # True lets cuDNN time its kernels once for each shape
    uses_workers = True  # False builds batches in the training process, on a GPU too

    def __init__(self, name: str, batches: Dataset, schedule: Schedule, seed: int) -> None:
        super().__init__()
        self.name, self.batches, self.schedule, self.seed = name, batches, schedule, seed
        self.first_epoch = 0  # On resume, Lightning starts the DataLoader before it restores `current_epoch`.

    def create_optimizer(self, step_count: int) -> tuple[torch.optim.Optimizer, LRScheduler]:
        """Return the optimizer, and a scheduler that is stepped after each of the `step_count` optimizer steps."""
        raise NotImplementedError

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer, scheduler = self.create_optimizer(int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train_dataloader(self) -> DataLoader:
        batch_count, world_size = self.schedule.batches_per_epoch, self.trainer.world_size
        # DDP needs the same number of batches in every process, so the last ones wrap around.
        steps = [(first + self.global_rank) % batch_count for first in range(0, batch_count, world_size)]
        return self.create_loader(self.batches, _BatchIndexSampler(steps, self.first_epoch))

    def create_loader(self, batches: Dataset, indices: Iterable[BatchIndex]) -> DataLoader:
        """Return a DataLoader of `batches` at `indices`, whose workers persist across epochs."""
        worker_count = self.get_worker_count()
        return DataLoader(
            batches,
            batch_size=None,
            sampler=indices,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=worker_count > 0 and self.trainer.strategy.root_device.type == "cuda",
            generator=torch.Generator(),  # Leaves the global generator's state independent of the DataLoader.
        )

    def get_worker_count(self) -> int:
        """Return the number of DataLoader workers: none on a CPU, whose cores the network already uses."""
        if not self.uses_workers or self.trainer.strategy.root_device.type == "cpu":
            return 0
        return min(max((os.process_cpu_count() or 1) // self.trainer.num_devices - 1, 1), MAX_WORKER_COUNT)

    def on_train_epoch_start(self) -> None:
        torch.manual_seed(hash((self.seed, self.current_epoch, self.global_rank)) % 2**31)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.first_epoch = checkpoint["epoch"] + 1
