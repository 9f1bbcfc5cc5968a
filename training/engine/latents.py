"""A DGPMIL's predictions in a form that can be corrected and recalibrated without running it again."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from napari_dgpmil.models.nn.dgpmil import DGPMIL
from napari_dgpmil.models.nn.local_correction import LocalCorrection

from ..data.features import Bags

MIN_PROBABILITY = 1e-7  # float32 resolves no less near 1


@dataclass(frozen=True)
class LatentBags(Bags):
    """Bags of standardized GP inputs, with a Gaussian approximation of each slice's calibrated latent."""

    _: KW_ONLY
    mean: np.ndarray  # (slices,)
    variance: np.ndarray  # (slices,)

    @classmethod
    @torch.no_grad()
    def from_gp(cls, gp: DGPMIL, bags: Bags) -> Self:
        """Run `gp` on `bags`. The means are chosen so that the probabilities are exactly its own."""
        predictor, inputs, outputs = gp.build_predictor(), torch.tensor(bags.features), []
        for batch in inputs.split(64):
            mean, variance = predictor.compute_latent_moments(batch)
            total_variance = predictor.slope**2 * (mean.var(dim=0, correction=0) + variance.mean(dim=0))
            outputs.append(torch.stack([predictor(batch)[0], total_variance]))
        probabilities, variances = torch.cat(outputs, dim=1).double().numpy()
        fields = vars(bags) | {"features": ((inputs - gp.input_mean) / gp.input_scale).numpy()}
        return cls(**fields, mean=to_probits(probabilities) * np.sqrt(1 + variances), variance=variances)

    @property
    def probits(self) -> np.ndarray:
        """(slices,) Φ⁻¹ of the probabilities."""
        return self.mean / np.sqrt(1 + self.variance)

    @property
    def scan_probabilities(self) -> np.ndarray:
        return self.compute_bag_scores(ndtr(self.probits))

    @property
    def slice_counts(self) -> np.ndarray:
        return np.bincount(self.bag_indices, minlength=len(self.bag_labels))

    def select_bags(self, bag_mask: np.ndarray) -> Self:
        """Return the bags for which (bags,) `bag_mask` is True."""
        slice_mask = bag_mask[self.bag_indices]
        arrays = {name: getattr(self, name)[slice_mask] for name in ("features", "slice_labels", "mean", "variance")}
        bag_indices = (bag_mask.cumsum() - 1)[self.bag_indices[slice_mask]]
        return replace(self, **arrays, bag_indices=bag_indices, bag_labels=self.bag_labels[bag_mask])

    def add_correction(self, correction: LocalCorrection) -> Self:
        """Return the bags with `correction` added to the latent."""
        changes = [correction(batch) for batch in torch.from_numpy(self.features).split(4096)]
        return replace(self, mean=self.mean + torch.cat(changes).numpy())

    def calibrate(self, slope: float, offset: float) -> Self:
        """Return the bags with the latent f replaced by `slope`·f + `offset`."""
        return replace(self, mean=slope * self.mean + offset, variance=slope**2 * self.variance)


def to_probits(probabilities: np.ndarray | float) -> np.ndarray:
    """Return Φ⁻¹(`probabilities`), which is finite even at 0 and 1."""
    return ndtri(np.clip(probabilities, MIN_PROBABILITY, 1 - MIN_PROBABILITY))
