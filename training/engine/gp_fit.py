"""Fit DGPMIL and VGPMIL to bags of features."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, LRScheduler
from torch.utils.data import Dataset

from napari_dgpmil.models.nn.dgpmil import DGPMIL
from napari_dgpmil.models.nn.mil import update_labels
from napari_dgpmil.models.nn.vgpmil import VGPMIL

from ..data.features import Bags
from ..monitor import track_progress
from ..run_config import RunConfig
from .module import BatchIndex, Schedule, TrainingModule, get_epoch_order
from .trainer import fit

BATCH_SIZE, SAMPLE_COUNT = 512, 10


@dataclass(frozen=True)
class GPSchedule:
    """The optimization of one DGPMIL."""

    epoch_count: int
    learning_rate: float
    # False follows the paper. True suits a GP that starts near its optimum: it initializes q from the model, uses
    # the exact probit update, damps that so that it cannot oscillate, and anneals the learning rate.
    refine: bool = False


@dataclass(frozen=True)
class _SliceIndices(Dataset):
    slice_count: int
    seed: int

    def __getitem__(self, index: BatchIndex) -> np.ndarray:
        order = get_epoch_order(self.slice_count, self.seed, index.epoch)
        return order[index.step * BATCH_SIZE : (index.step + 1) * BATCH_SIZE]


class DGPMILModule(TrainingModule):
    """Alternates an Adam pass over the shuffled slices with an update of q(y = 1) for all of them.

    The arguments are those of `fit_dgpmil`.
    """

    requires_float64, uses_workers = True, False
    q: Tensor  # (slices,); saved in checkpoints
    features: Tensor
    bag_indices: Tensor
    bag_labels: Tensor
    slice_weights: Tensor

    def __init__(
        self, gp: DGPMIL, bags: Bags, schedule: GPSchedule, name: str, seed: int, weights: np.ndarray | None = None
    ) -> None:
        slice_count = len(bags.features)
        epochs = Schedule(schedule.epoch_count, math.ceil(slice_count / BATCH_SIZE))
        super().__init__(name, _SliceIndices(slice_count, seed), epochs, seed)
        self.gp, self.gp_schedule = gp, schedule
        for buffer_name, values in {
            "features": bags.features,
            "bag_indices": bags.bag_indices,
            "bag_labels": bags.bag_labels.astype(np.float32),
            "slice_weights": (np.ones(slice_count) if weights is None else weights).astype(np.float32),
        }.items():
            self.register_buffer(buffer_name, torch.tensor(values), persistent=False)
        self.register_buffer("q", self.bag_labels[self.bag_indices])

    def create_optimizer(self, step_count: int) -> tuple[torch.optim.Optimizer, LRScheduler]:
        adam = torch.optim.Adam(self.gp.parameters(), self.gp_schedule.learning_rate, fused=True)
        return adam, CosineAnnealingLR(adam, step_count) if self.gp_schedule.refine else ConstantLR(adam, 1.0)

    def training_step(self, indices: Tensor) -> Tensor:
        features, q, weights = self.features[indices], self.q[indices], self.slice_weights[indices]
        return self.gp.compute_loss(features, q, len(self.q), SAMPLE_COUNT, weights)

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        # Not at the epoch's end: Lightning saves the checkpoint before it calls that hook.
        if self.current_epoch or self.gp_schedule.refine:
            self.update_q()

    @torch.no_grad()
    def update_q(self) -> None:
        """Update every slice's q(y = 1) with the GP fixed."""
        if self.gp_schedule.refine:
            latents = (self.gp.sample_latent(batch, SAMPLE_COUNT) for batch in self.features.split(2 * BATCH_SIZE))
            log_odds, iteration_count, damping = (
                torch.cat([self.gp.compute_log_odds(*latent) for latent in latents]),
                8,
                0.5,
            )
        else:
            log_odds, iteration_count, damping = self.gp.compute_latent_mean(self.features, SAMPLE_COUNT), 1, 1.0
        for _ in range(iteration_count):
            self.q.lerp_(
                update_labels(log_odds, self.q, self.bag_indices, self.bag_labels, self.gp.log_bag_odds), damping
            )


def fit_dgpmil(
    gp: DGPMIL, bags: Bags, schedule: GPSchedule, name: str, run: RunConfig, weights: np.ndarray | None = None
) -> None:
    """Train `gp` in place on the bag labels of `bags`.

    Args:
        gp: Its initial parameters are part of the checkpoint's key, as are `bags`, `schedule` and `weights`.
        bags: The training data; slice labels are not read.
        schedule: The optimization settings.
        name: Names the checkpoint and the progress bar.
        run: The hardware, the directories and the seed.
        weights: (slices,) multipliers of the likelihood; 1 by default.
    """
    module, digest = DGPMILModule(gp, bags, schedule, name, run.seed, weights), hashlib.sha256()
    for tensor in (*module.buffers(), *module.parameters()):
        digest.update(tensor.detach().numpy().tobytes())
    fit(module, run.extend_key(schedule, digest.hexdigest()))


def freeze_prior(gp: DGPMIL) -> None:
    """Exclude the kernels and the hidden layer's mean function of `gp` from training.

    The ELBO does not regularize them. A trainable mean overfits the features of a few patients, and then ranks new
    slices worse than the encoder's own logit does.
    """
    for layer in gp.sparse_layers:
        layer.covar_module.requires_grad_(False)
    gp.sparse_layers[0].mean_module.requires_grad_(False)


def fit_vgpmil(gp: VGPMIL, bags: Bags, iteration_count: int, seed: int) -> None:
    """Train `gp` in place on `bags` by `iteration_count` closed-form updates. `seed` seeds the k-means."""
    features = torch.from_numpy(bags.features)
    standardized = ((features - gp.input_mean) / gp.input_scale).float().numpy()
    in_positive_bag = bags.bag_labels[bags.bag_indices] == 1
    kmeans = KMeans(len(gp.inducing_points) // 2, n_init=10, max_iter=10, random_state=seed)
    centers = [kmeans.fit(standardized[mask]).cluster_centers_ for mask in (~in_positive_bag, in_positive_bag)]
    gp.set_inducing_points(torch.from_numpy(np.concatenate(centers)))
    weights, explained_variance = gp.project_features(features)
    q, xi = 0.1 * torch.rand_like(explained_variance), torch.randn_like(explained_variance)
    bag_indices, bag_labels = torch.from_numpy(bags.bag_indices), torch.from_numpy(bags.bag_labels)
    for _ in track_progress(range(iteration_count), "Training VGPMIL"):
        q, xi = gp.update_posterior(weights, explained_variance, q, xi, bag_indices, bag_labels)
