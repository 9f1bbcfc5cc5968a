"""Fit a LocalCorrection: the MAP estimate of a sum of RBF kernels on the residuals of a DGPMIL."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import ndtr
from torch.nn import functional

from napari_dgpmil.models.nn.local_correction import LocalCorrection

from ..monitor import ProgressReporter
from .gp_fit import GPSchedule
from .latents import LatentBags

MAX_POINT_COUNT = 128
COEFFICIENT_DEVIATION = 1.5  # probits
# A kernel's lengthscale is a fraction of the distance to the nearest slice of the other class. So an unusual slice is
# corrected widely, and a lesion that the encoder does not see, among normal slices, hardly beyond itself.
LENGTHSCALE_FRACTION = 0.25
LENGTHSCALE_RANGE = (0.05, 0.35)  # in units of √input_dim
# Of the prior on a site-wide offset, in probits. The offset is fitted with the correction, so that the correction need
# not imitate it, and is then discarded: recalibration and the thresholds take its place.
OFFSET_DEVIATION = 3.0


def fit_correction(
    site: LatentBags,
    replay: LatentBags,
    replay_weight: float,
    schedule: GPSchedule,
    reporter: ProgressReporter | None = None,
) -> LocalCorrection:
    """Return the correction of the calibrated latent that best explains the labels of `site`.

    Args:
        site: A slice label counts for that slice. A positive scan without one counts for its most probable slice.
        replay: The correction is penalized on these slices, most where their probability is far from 0 and 1.
        replay_weight: The penalty is half of this times the weighted mean square of the correction on `replay`.
        schedule: Of full-batch Adam.
        reporter: Advanced on each step.
    """
    bags = replace(site, features=np.arange(len(site.features))).separate_labeled_slices()
    rows, signs = bags.features, 2 * bags.bag_labels - 1

    # The kernels lie at the top slices of the bags that the model explains worst.
    order = np.lexsort((-site.probits[rows], bags.bag_indices))
    top_rows = rows[order][np.unique(bags.bag_indices[order], return_index=True)[1]]
    worst_bags = np.argsort(signs * site.probits[top_rows])[:MAX_POINT_COUNT]
    correction = _build_kernels(torch.from_numpy(site.features[top_rows]), torch.from_numpy(signs), worst_bags)

    probabilities = ndtr(replay.probits)
    weights = torch.from_numpy(np.sqrt(probabilities * (1 - probabilities))).float()
    replay_basis = COEFFICIENT_DEVIATION * correction.compute_kernel(torch.from_numpy(replay.features))
    identity = torch.eye(len(worst_bags))
    precision = identity + (replay_basis.T * (replay_weight * weights / weights.sum())) @ replay_basis
    factor = torch.linalg.cholesky(precision)
    whitening = COEFFICIENT_DEVIATION * torch.linalg.solve_triangular(factor.T, identity, upper=True)

    scale = torch.from_numpy(np.sqrt(1 + site.variance[rows, None])).float()
    basis = correction.compute_kernel(torch.from_numpy(site.features[rows])) @ whitening
    basis = functional.pad(basis, (0, 1), value=OFFSET_DEVIATION) / scale
    probits, bag_indices = torch.from_numpy(site.probits[rows]).float(), torch.from_numpy(bags.bag_indices)
    parameters = torch.zeros(basis.shape[1], requires_grad=True)  # Prior and penalty make them standard normal.
    adam = torch.optim.Adam([parameters], schedule.learning_rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(adam, schedule.epoch_count)
    for _ in range(schedule.epoch_count):
        adam.zero_grad()
        corrected = probits + basis @ parameters
        maxima = torch.zeros(len(signs)).scatter_reduce(0, bag_indices, corrected, "amax", include_self=False)
        loss = 0.5 * parameters @ parameters - torch.special.log_ndtr(torch.from_numpy(signs) * maxima).sum()
        loss.backward()
        adam.step()
        scheduler.step()
        if reporter:
            reporter.advance(loss.detach() / len(site.bag_labels))
    correction.coefficients.copy_(whitening @ parameters.detach()[:-1])
    return correction


def _build_kernels(inputs: torch.Tensor, signs: torch.Tensor, indices: np.ndarray) -> LocalCorrection:
    """Return a zero correction with kernels at `indices` of (slices, input_dim) `inputs`, of the classes `signs`."""
    input_dim = inputs.shape[1]
    distances = torch.cdist(inputs[indices], inputs).where(signs[indices, None] != signs, torch.inf)
    distances = functional.pad(distances, (0, 1), value=torch.inf).amin(dim=1)  # A fold may leave no `inputs`.
    correction = LocalCorrection(input_dim, len(indices))
    correction.points.copy_(inputs[indices])
    limits = (limit * input_dim**0.5 for limit in LENGTHSCALE_RANGE)
    correction.lengthscales.copy_((LENGTHSCALE_FRACTION * distances).clamp(*limits))
    return correction
