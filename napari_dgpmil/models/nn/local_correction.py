"""What `adapt` adds to a DGPMIL's latent function."""

import torch
from torch import Tensor, nn


class LocalCorrection(nn.Module):
    """A weighted sum of `point_count` RBF kernels on standardized inputs. It is 0 far from all of its points."""

    points: Tensor  # (point_count, input_dim)
    lengthscales: Tensor  # (point_count,)
    coefficients: Tensor  # (point_count,)

    def __init__(self, input_dim: int, point_count: int) -> None:
        super().__init__()
        self.register_buffer("points", torch.zeros(point_count, input_dim))
        self.register_buffer("lengthscales", torch.ones(point_count))
        self.register_buffer("coefficients", torch.zeros(point_count))

    def compute_kernel(self, inputs: Tensor) -> Tensor:
        """Return the (slices, point_count) kernel values of `inputs`, which is (slices, input_dim)."""
        squared_norms = (inputs * inputs).sum(dim=1, keepdim=True) + (self.points * self.points).sum(dim=1)
        exponent = (inputs @ self.points.T - 0.5 * squared_norms) / self.lengthscales**2
        return exponent.clamp(-25, 0).exp()  # The floor avoids subnormal numbers.

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the (slices,) correction at `inputs`."""
        return (self.compute_kernel(inputs) * self.coefficients).sum(dim=1)
