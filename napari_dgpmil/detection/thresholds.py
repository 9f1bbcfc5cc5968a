"""The operating point: the threshold on a scan's probability."""

import math
from numbers import Real

import numpy as np

from napari_dgpmil.errors import UserError
from napari_dgpmil.models.spec import ModelSpec

WHOLE_SCAN_SLAB_COUNT = 20  # from this count, a model's scan threshold applies unchanged


class ThresholdError(UserError):
    """A threshold is neither a probability nor a preset of the model."""


def resolve_threshold(threshold: float | str | None, spec: ModelSpec, slab_count: int = WHOLE_SCAN_SLAB_COUNT) -> float:
    """Return the probability from which a scan is positive.

    Args:
        threshold: A probability between 0 and 1, as a number or text, which applies exactly to every scan; the
            name of one of `spec.presets`; or None for the model's default.
        spec: The model's specification.
        slab_count: The slabs in the scan. The default is interpolated between `spec.slice_threshold` and
            `spec.threshold`, linearly in log(`slab_count`), and a preset's odds are scaled by the same factor.
    """
    default = float(
        np.interp(math.log(slab_count), [0, math.log(WHOLE_SCAN_SLAB_COUNT)], [spec.slice_threshold, spec.threshold])
    )
    if threshold is None:
        return default
    if isinstance(threshold, str) and (preset := spec.presets.get(threshold.strip().lower())) is not None:
        if default == spec.threshold:
            return preset
        weight = preset * default * (1 - spec.threshold)
        return weight / (weight + (1 - preset) * (1 - default) * spec.threshold)
    if not 0 < (probability := _parse_probability(threshold)) < 1:
        names = f"or one of the presets {', '.join(spec.presets)}" if spec.presets else "(this model has no presets)"
        raise ThresholdError(f"The threshold {threshold!r} must be a probability above 0 and below 1 {names}.")
    return probability


def _parse_probability(threshold: object) -> float:
    """Return NaN if `threshold` is not a number. A decimal comma is accepted."""
    try:
        return float(threshold if isinstance(threshold, Real) else str(threshold).replace(",", "."))
    except ValueError:
        return math.nan
