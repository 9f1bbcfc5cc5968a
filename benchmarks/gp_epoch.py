"""One DGPMIL2 epoch against gpytorch's own DeepGP layers: python benchmarks/speed.py DATA gp_epoch"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import gpytorch
import torch
from timing import Comparison, compare_timings
from torch import Tensor

from napari_dgpmil.models.nn.dgpmil import DGPMIL
from napari_dgpmil.models.nn.torch_model import predict_probabilities
from napari_dgpmil_training.data.features import Bags, read_feature_table
from napari_dgpmil_training.engine.gp_fit import BATCH_SIZE, DGPMILModule, GPSchedule
from napari_dgpmil_training.evaluation.metrics import compute_auc

SCHEDULE = GPSchedule(epoch_count=12, learning_rate=0.01)


class PlainDGPMIL(DGPMIL):
    """The same parameters and objective, computed by gpytorch's layers."""

    def compute_latent_mean(self, features: Tensor, sample_count: int) -> Tensor:
        return torch.cat(
            [self._run_layers(batch, sample_count).mean.mean(dim=0)[:, 0] for batch in features.split(1024)]
        )

    def compute_loss(
        self, features: Tensor, q: Tensor, slice_count: float, sample_count: int = 10, weights: Tensor | float = 1.0
    ) -> Tensor:
        latent, log_cdf = self._run_layers(features, sample_count), torch.special.log_ndtr
        marginal = torch.distributions.Normal(latent.mean[..., 0], latent.variance[..., 0].sqrt(), validate_args=False)
        log_likelihood = self.quadrature(lambda f: q * log_cdf(f) + (1 - q) * log_cdf(-f), marginal)
        return self.variational_strategy.kl_divergence() / slice_count - log_likelihood.mean()

    def _run_layers(self, features: Tensor, sample_count: int) -> gpytorch.distributions.MultivariateNormal:
        hidden = (features - self.input_mean) / self.input_scale
        with gpytorch.settings.num_likelihood_samples(sample_count):
            for layer in self.layers:
                hidden = layer(hidden)
        return hidden


def create_epoch_runner(gp_type: type[DGPMIL], bags: Bags) -> tuple[DGPMIL, Callable[[], None]]:
    """Return a new DGPMIL2 of `gp_type`, and a function that trains it on `bags` for one epoch."""
    torch.manual_seed(0)
    gp, generator = gp_type(bags.features.shape[1], [3], 200), torch.Generator().manual_seed(0)
    gp.input_mean.copy_(torch.from_numpy(bags.features.mean(axis=0)))
    gp.input_scale.copy_(torch.from_numpy(bags.features.std(axis=0)))
    module = DGPMILModule(gp, bags, SCHEDULE, "benchmark", seed=0)
    plain_adam = torch.optim.Adam(gp.parameters(), SCHEDULE.learning_rate)
    adam = plain_adam if gp_type is PlainDGPMIL else module.create_optimizer(step_count=1)[0]

    def run_epoch() -> None:
        for indices in torch.randperm(len(bags.features), generator=generator).split(BATCH_SIZE):
            adam.zero_grad()
            module.training_step(indices).backward()
            adam.step()
        module.update_q()

    return gp, run_epoch


def compare(data_directory: Path) -> Iterator[Comparison]:
    """Time both on López-Pérez's RSNA features in `data_directory`, and print their AUC on CQ500 as a check."""
    train, test = (
        read_feature_table(data_directory / f"features/{name}-8d-run0.csv") for name in ("rsna-test", "cq500")
    )
    gps, runners = zip(*(create_epoch_runner(gp_type, train) for gp_type in (DGPMIL, PlainDGPMIL)), strict=True)
    yield compare_timings(
        "One DGPMIL2 epoch", "gpytorch's own `DeepGP`", runners[0], runners[1], round_count=SCHEDULE.epoch_count - 1
    )
    aucs = [
        compute_auc(test.bag_labels, test.compute_bag_scores(predict_probabilities(gp, test.features))) for gp in gps
    ]
    print(f"CQ500 scan AUC: {aucs[0]:.3f}, and {aucs[1]:.3f} by gpytorch's layers", file=sys.stderr)
