"""The bag likelihood that DGPMIL and VGPMIL share, and the label update that follows from it.

`q` is (slices,), each slice's q(y = 1). `bags` is (slices,), each slice's bag index.
"""

import torch
from torch import Tensor


def compute_bag_maxima(q: Tensor, bags: Tensor, bag_count: int) -> Tensor:
    """Return the (bag_count,) maximum of `q` in each bag."""
    return q.new_zeros(bag_count).scatter_reduce(0, bags, q, "amax")


def compute_leave_one_out_maxima(q: Tensor, bags: Tensor, bag_count: int) -> Tensor:
    """Return the (slices,) maximum of `q` over the other slices of the same bag; 0 in a bag of one slice."""
    maxima = compute_bag_maxima(q, bags, bag_count)[bags]
    is_maximum = q == maxima
    tie_counts = q.new_zeros(bag_count).index_add(0, bags, is_maximum.to(q.dtype))[bags]
    second_maxima = compute_bag_maxima(q * ~is_maximum, bags, bag_count)[bags]
    return torch.where(is_maximum & (tie_counts == 1), second_maxima, maxima)


def update_labels(mean: Tensor, q: Tensor, bags: Tensor, bag_labels: Tensor, log_bag_odds: float) -> Tensor:
    """Return the next `q` from the latent `mean`, for all slices at once (López-Pérez 2022, Eq. 15, with ln H)."""
    bag_term = (2 * bag_labels[bags] - 1) * (1 - compute_leave_one_out_maxima(q, bags, len(bag_labels)))
    return (mean + log_bag_odds * bag_term).sigmoid()
