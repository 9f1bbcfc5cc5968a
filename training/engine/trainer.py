"""Lightning's Trainer, configured for checkpoints, resume, mixed precision and DDP."""

import logging
import warnings
from pathlib import Path
from typing import Any, Literal

import lightning
import torch
from lightning.pytorch.callbacks import Callback, EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from napari_dgpmil.files import open_atomically

from ..monitor import ProgressReporter
from ..run_config import RunConfig
from .module import VALIDATION_METRIC, TrainingModule

for _logger_name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(_logger_name).setLevel(logging.ERROR)


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages a checkpoint in the temporary directory; moving it to another file system is not atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: object = None) -> None:
        with open_atomically(Path(path), overwrite=True) as file:
            torch.save(checkpoint, file)


class _ResumableEarlyStopping(EarlyStopping):
    """Lightning's own would train one more epoch each time that a stopped run is resumed."""

    def on_train_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        trainer.should_stop = self.wait_count >= self.patience


def select_precision(device: str) -> Literal["bf16-mixed", "16-mixed", "32-true"]:
    """Return Lightning's precision for `device`: bfloat16 only where it is native, since emulation is slow."""
    if device == "cuda":
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return "bf16-mixed" if device == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "32-true"


def fit(module: TrainingModule, run: RunConfig) -> None:
    """Train `module` in place, and leave it on the CPU in evaluation mode.

    Args:
        module: Resumes from the checkpoint with its name in `run.checkpoint_directory`, if there is one.
        run: The hardware and the directories. Its key must identify the data and the settings.
    """
    schedule, directory = module.schedule, run.checkpoint_directory
    latest_path, best_path = directory / f"{module.name}.ckpt", directory / f"{module.name}-best.ckpt"
    device = "cpu" if module.requires_float64 and run.device == "mps" else run.device
    reporter = ProgressReporter(f"Training {module.name}", schedule.epoch_count * schedule.batches_per_epoch)
    callbacks: list[Callback] = [
        LambdaCallback(
            on_train_start=lambda *_: reporter.resume_from(module.first_epoch * schedule.batches_per_epoch),
            on_train_batch_end=lambda trainer, _, output, *__: reporter.advance(output["loss"], trainer.world_size),
        )
    ]
    if schedule.early_stopping_epoch_count:
        callbacks += [
            _ResumableEarlyStopping(VALIDATION_METRIC, mode="max", patience=schedule.early_stopping_epoch_count),
            _create_checkpoint_callback(best_path, VALIDATION_METRIC),
        ]
    with reporter, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        lightning.Trainer(
            accelerator=device,
            devices=run.process_count,
            num_nodes=run.machine_count,
            strategy=DDPStrategy(find_unused_parameters=True) if run.process_count * run.machine_count > 1 else "auto",
            # Without an explicit environment, Lightning detects SLURM and starts no process of its own.
            plugins=[LightningEnvironment(), _AtomicCheckpointIO()],
            precision="32-true" if module.requires_float64 else select_precision(device),
            benchmark=module.has_fixed_shapes,
            max_epochs=schedule.epoch_count,
            accumulate_grad_batches=schedule.batches_per_optimizer_step,
            gradient_clip_val=schedule.gradient_clip_norm,
            callbacks=[*callbacks, _create_checkpoint_callback(latest_path)],
            use_distributed_sampler=False,
            num_sanity_val_steps=0,
            logger=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        ).fit(module.train(), ckpt_path=latest_path if latest_path.exists() else None, weights_only=True)
    if schedule.early_stopping_epoch_count:
        module.load_state_dict(torch.load(best_path, map_location="cpu")["state_dict"])
    module.cpu().eval()


def _create_checkpoint_callback(path: Path, metric: str | None = None) -> ModelCheckpoint:
    return ModelCheckpoint(
        path.parent, path.stem, metric, mode="max", save_on_train_epoch_end=True, enable_version_counter=False
    )
