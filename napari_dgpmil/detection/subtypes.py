"""Subtype probabilities of slabs, and the subtypes of a lesion."""

import numpy as np

from napari_dgpmil.models import SUBTYPES
from napari_dgpmil.models.spec import ModelSpec

MIN_NAMED_PROBABILITY = 0.5  # from this probability on any slab, a subtype is named beside the most probable one
MIN_SUPPORTED_PROBABILITY = 0.25  # from this scan probability, the subtype of a smaller lesion is named for the scan


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the probabilities of `logits`, without overflow."""
    return 0.5 + 0.5 * np.tanh(np.asarray(logits, float) / 2)


def compute_subtype_probabilities(logits: np.ndarray, spec: ModelSpec) -> np.ndarray:
    """Apply `spec.subtype_calibration` to `logits`: (slabs, 5), or (slabs, 0) from a model without subtypes."""
    slopes, offsets = np.array(spec.subtype_calibration or [(1, 0)]).T
    return compute_sigmoid(logits * slopes + offsets)


def select_subtypes(probabilities: np.ndarray, weights: np.ndarray) -> list[str]:
    """Return the subtype with the highest mean of `probabilities` (slabs, 5 or 0) under `weights`, then any others."""
    order = np.argsort(-(weights @ probabilities), kind="stable")
    return [SUBTYPES[i] for i in order if i == order[0] or probabilities[:, i].max() >= MIN_NAMED_PROBABILITY]
