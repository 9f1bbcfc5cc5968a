"""Transforms from one scan's encoder outputs to the GP's inputs."""

import torch
from torch import Tensor, nn

NEIGHBOR_SIGMA_MM = 5.0  # of the Gaussian that weights neighboring slabs
MAX_NEIGHBOR_DROP = 3.0  # limits how much neighbors lower a logit, which protects lesions that span one slab
LOGIT_COLUMN_COUNT = 2  # the slice logit and the neighbor logit are the first columns


class GPInputTransform(nn.Module):
    """Concatenates the slice logit, the neighbor logit, and `component_count` principal components of the features."""

    center: Tensor  # (feature_dim,)
    components: Tensor  # (feature_dim, component_count)

    def __init__(self, feature_dim: int, component_count: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(feature_dim))
        self.register_buffer("components", torch.zeros(feature_dim, component_count))

    def forward(self, features: Tensor, logits: Tensor, positions_mm: Tensor) -> Tensor:
        """Return (slabs, LOGIT_COLUMN_COUNT + component_count). The arguments are as in `PredictionStage`."""
        weights = (-0.5 * ((positions_mm[:, None] - positions_mm) / NEIGHBOR_SIGMA_MM) ** 2).softmax(dim=1)
        slice_logit = logits[:, :1]
        neighbor_logit = (weights * torch.maximum(slice_logit.T, slice_logit - MAX_NEIGHBOR_DROP)).sum(1, keepdim=True)
        return torch.cat([slice_logit, neighbor_logit, (features - self.center) @ self.components], dim=1)
