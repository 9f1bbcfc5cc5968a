"""Train the bundled encoder: at its full width, and again after pruning."""

import copy
import io
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import default_convert

from napari_dgpmil.files import write_atomically
from napari_dgpmil.inference.torch_backend import TorchBackend
from napari_dgpmil.models.nn.attention_cnn import PRETRAINED_MLP_RATIO, ConvNeXtAttention
from napari_dgpmil.models.nn.torch_model import build_module
from napari_dgpmil.models.spec import ModuleConfig

from ...data.cache import CachedScan
from ...engine.module import BatchIndex, Schedule, TrainingModule
from ...engine.trainer import fit
from ...monitor import log_message
from ...run_config import RunConfig
from ...transforms.augmentation import augment_acquisition, augment_geometry
from .batches import SliceBatch, SliceBatches
from .config import ENCODER_STRIDE, BundledConfig
from .losses import compute_classification_loss, compute_localization_loss
from .pruning import prune_mlps

CPU_CHECKPOINT_INTERVAL, GPU_CHECKPOINT_INTERVAL = 50, 2000  # steps
HEAD_LEARNING_RATE_FACTOR = 3.0  # for the layers that have no ImageNet weights
WEIGHT_DECAY, GRADIENT_CLIP_NORM, DROP_PATH_RATE = 0.05, 2.0, 0.05
COARSE_SIZE_FRACTION = 0.8
PRUNING_BATCH_COUNT = 24
PRUNED_WEIGHT = 0.25  # of the parameters just after pruning, in the final average
FROZEN_LAYERS = (".stem.", ".stages.0.", ".conv_dw.")  # after the first stage: on a CPU, their gradients cost the most


class Stage(NamedTuple):
    name: str
    step_count: int
    learning_rate: float
    image_size: int  # pixels
    warmup_step_count: int = 1
    has_decay: bool = True  # cosine, to zero


class EncoderModule(TrainingModule):
    """Trains `encoder` on the labels and masks of `batches` for one `stage`, which is split into `schedule`."""

    has_fixed_shapes = True

    def __init__(self, encoder: ConvNeXtAttention, batches: SliceBatches, stage: Stage, schedule: Schedule) -> None:
        super().__init__(stage.name, batches, schedule, batches.seed)
        self.encoder, self.stage = encoder, stage
        self.to(memory_format=torch.channels_last)

    def training_step(self, batch: SliceBatch[Tensor]) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            images, masks = _augment_batch(batch, self.stage.image_size)
        output = self.encoder(images)
        classification_loss = compute_classification_loss(output, batch.labels, self.encoder.classifier)
        return classification_loss + compute_localization_loss(output, batch.labels, masks, batch.has_mask)

    def create_optimizer(self, step_count: int) -> tuple[torch.optim.Optimizer, LRScheduler]:
        groups = [
            {
                "params": [
                    parameter
                    for name, parameter in self.encoder.named_parameters()
                    if name.startswith("backbone") == is_backbone and (parameter.ndim > 1) == has_decay
                ],
                "lr": self.stage.learning_rate * (1 if is_backbone else HEAD_LEARNING_RATE_FACTOR),
                "weight_decay": WEIGHT_DECAY * has_decay,
            }
            for is_backbone in (True, False)
            for has_decay in (True, False)
        ]

        def compute_learning_rate_factor(step: int) -> float:
            decay = (1 + math.cos(math.pi * step / step_count)) / 2 if self.stage.has_decay else 1
            return min((step + 1) / self.stage.warmup_step_count, 1) * decay

        optimizer = torch.optim.AdamW(groups)
        return optimizer, LambdaLR(optimizer, compute_learning_rate_factor)


def train_encoder(
    scans: Sequence[CachedScan], encoder_config: ModuleConfig, config: BundledConfig, run: RunConfig
) -> ConvNeXtAttention:
    """Return the encoder of `encoder_config`, trained on `scans` with the settings of `config`."""
    torch.manual_seed(run.seed)
    encoder = build_module(
        encoder_config, pretrained=config.pretrained, mlp_ratio=PRETRAINED_MLP_RATIO, drop_path_rate=DROP_PATH_RATE
    )
    size, batches = config.image_size, SliceBatches(scans, config, run.seed)
    coarse_size = ENCODER_STRIDE * round(COARSE_SIZE_FRACTION * size / ENCODER_STRIDE)

    def train_stage(stage: Stage) -> None:
        for name, parameter in encoder.named_parameters():
            parameter.requires_grad_(stage.name == "first" or not any(layer in name for layer in FROZEN_LAYERS))
        batches.seed = zlib.crc32(f"{run.seed} {stage.name}".encode())
        interval = CPU_CHECKPOINT_INTERVAL if run.device == "cpu" else GPU_CHECKPOINT_INTERVAL
        schedule = Schedule.from_step_count(stage.step_count, interval, GRADIENT_CLIP_NORM)
        fit(EncoderModule(encoder, batches, stage, schedule), run)

    train_stage(Stage("first", config.step_count, config.learning_rate, size, 200))
    train_stage(Stage("coarse", config.coarse_step_count, config.learning_rate, coarse_size, 50, has_decay=False))
    batches.set_probabilities(_predict_slabs("coarse", encoder, batches, coarse_size, run))
    train_stage(Stage("fine", config.fine_step_count, config.fine_learning_rate, size))

    log_message("Pruning the encoder.")
    torch.manual_seed(run.seed)
    samples = (default_convert(batches[BatchIndex(0, step)]) for step in range(PRUNING_BATCH_COUNT))
    prune_mlps(encoder, (_augment_batch(batch, size)[0] for batch in samples), config.mlp_ratio)
    batches.set_probabilities(_predict_slabs("pruned", encoder, batches, coarse_size, run))
    rate, pruned_parameters = config.pruned_learning_rate, copy.deepcopy(list(encoder.cpu().parameters()))
    train_stage(Stage("pruned coarse", config.pruned_coarse_step_count, rate, coarse_size, 50, has_decay=False))
    train_stage(Stage("pruned fine", config.pruned_fine_step_count, rate, size))
    # A weighted mean of both ends ranks the validation slices of every source better than the last weights do.
    for parameter, pruned_parameter in zip(encoder.parameters(), pruned_parameters, strict=True):
        parameter.data.lerp_(pruned_parameter.data, PRUNED_WEIGHT)
    return encoder


def _predict_slabs(
    name: str, encoder: ConvNeXtAttention, batches: SliceBatches, image_size: int, run: RunConfig
) -> np.ndarray:
    """Return the probabilities of the slabs of `batches`. They are saved under `name`, for a resumed run."""
    if not (path := run.checkpoint_directory / f"{name}-logits.npy").exists():
        log_message("Scoring the training slices.")
        backend, logits = TorchBackend(encoder, run.device), []
        for pixels in batches.iterate_pixels():
            resized = _resize(torch.from_numpy(pixels).float(), image_size).round().byte().numpy()
            logits.append(backend.encode(resized, with_masks=False).logits[:, 0])
        np.save(buffer := io.BytesIO(), np.concatenate(logits))
        write_atomically(path, buffer.getvalue())
    return expit(np.load(path))


def _augment_batch(batch: SliceBatch[Tensor], image_size: int) -> tuple[Tensor, Tensor]:
    """Return the images from 0 to 1 at `image_size`, and their masks at half that size."""
    images, masks = augment_geometry(*(_resize(pixels / 255, image_size) for pixels in (batch.pixels, batch.masks)))
    return augment_acquisition(images), masks


def _resize(images: Tensor, size: int) -> Tensor:
    return images if images.shape[-1] == size else functional.interpolate(images, size, mode="bilinear", antialias=True)
