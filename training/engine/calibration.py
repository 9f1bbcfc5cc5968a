"""Recalibrate a model and move its thresholds, from out-of-fold predictions on a site's scans."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_ndtr, ndtr

from napari_dgpmil.detection import resolve_threshold
from napari_dgpmil.models.spec import ModelSpec

from .latents import LatentBags, to_probits

LOG_SLOPE_DEVIATION, OFFSET_DEVIATION = 0.5, 1.0  # of the calibration's prior, which is centered on the identity
TARGET_SENSITIVITY = 0.95
MIN_POSITIVE_COUNT = 8  # scans, before a threshold may rise
FALSE_NEGATIVE_COST = 1.5  # of the false negative rate, relative to the false positive rate
MARGIN_BANDWIDTH = 0.5  # probits; smooths the error rates, so that a threshold keeps its distance from the scores
SHIFT_PENALTY = 3.0  # times the squared shift, over the scan count: a small site moves the threshold less
THRESHOLD_SHIFTS = np.linspace(-3, 3, 121)  # probits


def fit_calibration(site: LatentBags) -> tuple[float, float]:
    """Return the MAP slope and offset of the latent, under the likelihood of the scan labels of `site`."""

    def compute_loss(parameters: np.ndarray) -> float:
        log_slope, offset = parameters
        probits = to_probits(site.calibrate(math.exp(log_slope), offset).scan_probabilities)
        penalty = 0.5 * ((log_slope / LOG_SLOPE_DEVIATION) ** 2 + (offset / OFFSET_DEVIATION) ** 2)
        return penalty - log_ndtr((2 * site.bag_labels - 1) * probits).sum()

    log_slope, offset = minimize(compute_loss, [0.0, 0.0], bounds=[(-1, 1), (-3, 3)]).x.tolist()
    return math.exp(log_slope), offset


def compute_thresholds(spec: ModelSpec, site: LatentBags) -> np.ndarray:
    """Return the (bags,) thresholds that `spec` gives the scans of `site`."""
    return np.array([resolve_threshold(None, spec, slice_count) for slice_count in site.slice_counts])


def calibrate_thresholds(spec: ModelSpec, site: LatentBags, slope: float, offset: float) -> ModelSpec:
    """Return `spec` with thresholds that select the same scans after `site.calibrate(slope, offset)` as before."""
    variance = float(np.median(site.variance))
    return _map_thresholds(
        spec, lambda probit: (slope * probit * math.sqrt(1 + variance) + offset) / math.sqrt(1 + slope**2 * variance)
    )


def select_thresholds(spec: ModelSpec, site: LatentBags, base_detected_count: int) -> ModelSpec:
    """Return `spec` with all thresholds shifted to minimize the error rates on `site`, subject to its sensitivity.

    Args:
        spec: Holds the thresholds to start from.
        site: Out-of-fold predictions.
        base_detected_count: The positive scans of `site` that the base model detects. The new thresholds detect as
            many, or TARGET_SENSITIVITY of all if that is fewer.
    """
    margins = (
        to_probits(site.scan_probabilities) - to_probits(compute_thresholds(spec, site)) - THRESHOLD_SHIFTS[:, None]
    )
    positives, negatives = margins[:, site.bag_labels == 1], margins[:, site.bag_labels == 0]
    costs = FALSE_NEGATIVE_COST * ndtr(-positives / MARGIN_BANDWIDTH).mean(axis=1)
    costs += ndtr(negatives / MARGIN_BANDWIDTH).mean(axis=1) + SHIFT_PENALTY * THRESHOLD_SHIFTS**2 / margins.shape[1]
    required_count = min(base_detected_count, math.ceil(TARGET_SENSITIVITY * positives.shape[1]))
    is_allowed = (positives >= 0).sum(axis=1) >= required_count
    if positives.shape[1] < MIN_POSITIVE_COUNT:
        is_allowed &= THRESHOLD_SHIFTS <= 0
    shift = THRESHOLD_SHIFTS[np.where(is_allowed, costs, np.inf).argmin()]
    return _map_thresholds(spec, lambda probit: probit + shift)


def _map_thresholds(spec: ModelSpec, map_probit: Callable[[float], float]) -> ModelSpec:
    def map_threshold(threshold: float) -> float:
        return float(np.clip(ndtr(map_probit(float(to_probits(threshold)))), 1e-4, 1 - 1e-4))

    return replace(
        spec,
        threshold=map_threshold(spec.threshold),
        slice_threshold=map_threshold(spec.slice_threshold),
        presets={name: map_threshold(threshold) for name, threshold in spec.presets.items()},
    )
