"""VGPMIL (Haußmann et al. 2017): one sparse GP with closed-form updates, as configured by López-Pérez 2022."""

import math

import torch
from torch import Tensor, nn

from .mil import update_labels

KERNEL_VARIANCE, LENGTHSCALE = 0.5, 2.0
LOG_BAG_ODDS = math.log(1e12)
SAMPLE_COUNT = 64


class VGPMIL(nn.Module):
    """A float64 GP on `input_dim` features, with M = `inducing_point_count` fixed inducing points."""

    input_mean: Tensor
    input_scale: Tensor
    inducing_points: Tensor  # (M, input_dim)
    inverse_kernel: Tensor  # (M, M)
    mean: Tensor  # (M,) of q(u)
    covariance: Tensor  # (M, M) of q(u)
    normal_quantiles: Tensor  # (SAMPLE_COUNT, 1)

    def __init__(self, input_dim: int, inducing_point_count: int) -> None:
        super().__init__()
        m = inducing_point_count
        shapes = {
            "input_mean": (input_dim,), "input_scale": (input_dim,), "inducing_points": (m, input_dim), "mean": (m,),
            "inverse_kernel": (m, m), "covariance": (m, m),
        }  # fmt: skip
        for name, shape in shapes.items():
            self.register_buffer(name, torch.full(shape, float(name == "input_scale"), dtype=torch.float64))
        levels = (torch.arange(SAMPLE_COUNT)[:, None] + 0.5) / SAMPLE_COUNT
        self.register_buffer("normal_quantiles", torch.special.ndtri(levels))

    def set_inducing_points(self, points: Tensor) -> None:
        """Set the inducing `points`, in standardized units."""
        self.inducing_points.copy_(points)
        gram = _compute_kernel(self.inducing_points, self.inducing_points)
        self.inverse_kernel.copy_((gram + 1e-6 * torch.eye(len(points))).inverse())

    def project_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return a = K⁻¹k(Z, x), (slices, M), and the prior variance that the inducing points explain, (slices,)."""
        kernel = _compute_kernel((features.double() - self.input_mean) / self.input_scale, self.inducing_points)
        weights = kernel @ self.inverse_kernel
        return weights, (weights * kernel).sum(dim=1)

    def update_posterior(
        self, weights: Tensor, explained_variance: Tensor, q: Tensor, xi: Tensor, bags: Tensor, bag_labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update q(u) from the outputs of `project_features`. Return the next `q` and the Jaakkola bound's `xi`."""
        xi = xi.abs().clamp(min=1e-6)
        curvature = (xi.sigmoid() - 0.5) / (2 * xi)
        precision = self.inverse_kernel + 2 * (weights.T * curvature) @ weights + 1e-8 * torch.eye(len(self.mean))
        self.covariance.copy_(precision.inverse())
        self.mean.copy_(self.covariance @ (weights.T @ (q - 0.5)))
        latent = weights @ self.mean
        # The published code has 1 here, where theory has KERNEL_VARIANCE.
        xi = (latent**2 + self._project_variance(weights) + 1 - explained_variance).sqrt()
        return update_labels(latent, q, bags, bag_labels, LOG_BAG_ODDS), xi

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return each slice's probability σ(aᵀm), (slices,), and its posterior samples, (samples, slices)."""
        weights, explained_variance = self.project_features(features)
        mean = weights @ self.mean
        deviation = (self._project_variance(weights) + KERNEL_VARIANCE - explained_variance).clamp(min=0).sqrt()
        return mean.sigmoid().float(), (mean + deviation * self.normal_quantiles).sigmoid().float()

    def build_predictor(self) -> nn.Module:
        """Return this module: its `forward` is already deterministic."""
        return self

    def _project_variance(self, weights: Tensor) -> Tensor:
        return ((weights @ self.covariance) * weights).sum(dim=1)


def _compute_kernel(x: Tensor, z: Tensor) -> Tensor:
    squared_distance = (x * x).sum(dim=1, keepdim=True) - 2 * x @ z.T + (z * z).sum(dim=1)
    return KERNEL_VARIANCE * (-squared_distance / (2 * LENGTHSCALE**2)).clamp(min=-200).exp()
