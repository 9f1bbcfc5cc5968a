"""The LightningModule of both papers' networks."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.optim.lr_scheduler import LRScheduler, StepLR
from torch.utils.data import DataLoader

from napari_dgpmil.models.nn.attention_cnn import AttentionCNN

from ..engine.batches import ScanBatches
from ..engine.losses import compute_focal_loss
from ..engine.module import VALIDATION_METRIC, BatchIndex, Schedule, TrainingModule
from .configs import NetworkConfig

MAX_CROSS_ENTROPY = 16.0  # per validation label


class NetworkModule(TrainingModule):
    """Trains `network` on `batches` as `config` specifies, and keeps the best epoch on `validation_batches`."""

    def __init__(
        self,
        name: str,
        network: AttentionCNN,
        batches: ScanBatches,
        validation_batches: ScanBatches,
        config: NetworkConfig,
    ) -> None:
        schedule = Schedule(
            config.epoch_count,
            len(batches) * config.passes_per_epoch,
            batches_per_optimizer_step=config.scans_per_step,
            early_stopping_epoch_count=config.early_stopping_epoch_count,
        )
        super().__init__(name, batches, schedule, batches.seed)
        self.network, self.validation_batches, self.config = network, validation_batches, config
        self._validation_outputs: list[Tensor] = []  # each (2, labels): logits and labels

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the logit of each slice, or that of the scan as (1,)."""
        output = self.network(pixels)
        return output.logits[:, 0] if self.config.slices_per_step else self.network.compute_bag_logit(*output[:3])[None]

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        pixels, labels = batch
        if self.config.focal_alpha:
            return compute_focal_loss(self(pixels), labels, self.config.focal_alpha)
        return binary_cross_entropy_with_logits(self(pixels), labels)

    def create_optimizer(self, step_count: int) -> tuple[torch.optim.Optimizer, LRScheduler]:
        config, parameters = self.config, self.network.parameters()
        optimizer = (
            torch.optim.Adam(parameters, config.learning_rate, weight_decay=config.weight_decay)
            if config.optimizer == "adam"
            else torch.optim.SGD(parameters, config.learning_rate, momentum=0.9, weight_decay=config.weight_decay)
        )
        return optimizer, StepLR(optimizer, max(1, 3 * step_count // config.epoch_count), config.learning_rate_decay)

    def val_dataloader(self) -> DataLoader:
        indices = [BatchIndex(0, step) for step in range(len(self.validation_batches))]
        return self.create_loader(self.validation_batches, indices)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        pixels, labels = batch
        self._validation_outputs.append(torch.stack([self(pixels).float(), labels]))

    def on_validation_epoch_end(self) -> None:
        """Log the log-likelihood (López-Pérez), or the accuracy with the log-likelihood as tie-breaker (Teneggi)."""
        logits, labels = torch.cat(self._validation_outputs, dim=1)
        self._validation_outputs.clear()
        score = -binary_cross_entropy_with_logits(logits, labels, reduction="none").clamp(max=MAX_CROSS_ENTROPY).mean()
        if self.config.focal_alpha:
            score = (((logits >= 0) == labels).sum() + score / MAX_CROSS_ENTROPY) / len(labels)
        self.log(VALIDATION_METRIC, score, sync_dist=True)
