"""Loss functions."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def compute_focal_loss(logits: Tensor, labels: Tensor, alpha: float) -> Tensor:
    """Return the mean of −α(1 − p)^γ ln p for the true class's p; γ is 5 below p = 0.2, else 3 (Teneggi 2024)."""
    cross_entropy = binary_cross_entropy_with_logits(logits, labels, reduction="none")
    p = (-cross_entropy).exp()
    return (alpha * (1 - p) ** torch.where(p < 0.2, 5, 3) * cross_entropy).mean()
