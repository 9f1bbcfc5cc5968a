"""Calibration and thresholds, from predictions on slices that the fitted model has not seen."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit, ndtr
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from ...data.records import UNKNOWN
from ...engine.encoding import discount_scan
from .validation_set import MASK_THRESHOLDS, ValidationScan

PREVALENCE = 0.14  # of positive slices in the whole RSNA set
FALSE_NEGATIVE_COST = 3.0  # relative to a false positive
THRESHOLD_LOGITS = np.linspace(-6, 3, 181)
THRESHOLD_BANDWIDTH = 0.6  # log odds; keeps a threshold away from the scores of a few dozen scans
BONE_DISCOUNTS = (0.0, 1.0, 2.0, 3.0, 4.0)  # logits; the limit protects a hemorrhage that does lie on bone
PRESET_ODDS_FACTORS = {"sensitive": 1 / 3, "balanced": 1.0, "specific": 3.0}  # on the default threshold


def compute_sample_weights(labels: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return weights with mean 1 that give every source the same total, and a positive fraction of PREVALENCE."""
    groups = 2 * sources + labels
    weights = np.where(labels == 1, PREVALENCE, 1 - PREVALENCE) / np.bincount(groups)[groups]
    return weights / weights.mean()


def apply_calibration(calibration: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return (slices,) E[Φ(slope·f + offset)] for a latent f with (samples, slices) `mean` and `variance`."""
    slope, offset = calibration
    return ndtr((slope * mean + offset) / np.sqrt(1 + slope**2 * variance)).mean(axis=0).clip(1e-7, 1 - 1e-7)


def fit_calibration(mean: np.ndarray, variance: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (slope, offset) for `apply_calibration` that minimizes the weighted log loss."""

    def compute_log_loss(calibration: np.ndarray) -> float:
        probabilities = apply_calibration(calibration, mean, variance)
        return -np.average(np.log(np.where(labels == 1, probabilities, 1 - probabilities)), weights=weights)

    return minimize(compute_log_loss, [1.0, 0.0], bounds=[(0.25, 3), (-3, 3)]).x


def select_threshold(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None, min_specificity: float = 0.0
) -> float:
    """Return the threshold on `scores` that minimizes FALSE_NEGATIVE_COST · FNR + FPR, with smoothed error rates.

    It is raised as far as `min_specificity` requires.
    """
    if len(set(labels)) < 2:
        return 0.5
    weights = np.ones(len(labels)) if weights is None else weights
    is_flagged = ndtr((logit(scores) - THRESHOLD_LOGITS[:, None]) / THRESHOLD_BANDWIDTH)  # (thresholds, scores)
    false_positive_rate, sensitivity = (np.average(is_flagged, 1, weights * (labels == label)) for label in (0, 1))
    best_index = (false_positive_rate - FALSE_NEGATIVE_COST * sensitivity).argmin()
    min_index = np.count_nonzero(1 - false_positive_rate < min_specificity)
    return float(expit(THRESHOLD_LOGITS.take(max(best_index, min_index), mode="clip")))


def compute_presets(threshold: float) -> dict[str, float]:
    """Return the named operating points around the default scan `threshold`."""
    return {name: float(expit(logit(threshold) + np.log(factor))) for name, factor in PRESET_ODDS_FACTORS.items()}


def select_bone_discount(scans: Sequence[ValidationScan]) -> float:
    """Return the least of BONE_DISCOUNTS with the highest sum of slice and scan AUC on the whole `scans`."""
    scans = [encoded for encoded in scans if len(encoded.scan.labels) > 1 and UNKNOWN not in encoded.scan.labels[:, 0]]
    scan_labels = [scan.labels[:, 0].max() for scan, *_ in scans]
    if len(set(scan_labels)) < 2:
        return 0.0
    slice_labels = np.concatenate([scan.labels[:, 0] for scan, *_ in scans])

    def compute_auc_sum(discount: float) -> float:
        logits = [discount_scan(scan, output, discount).logits[:, 0] for scan, output, _ in scans]
        return roc_auc_score(slice_labels, np.concatenate(logits)) + roc_auc_score(scan_labels, list(map(max, logits)))

    return max(BONE_DISCOUNTS, key=compute_auc_sum)


def select_mask_threshold(scans: Sequence[ValidationScan]) -> float:
    """Return the mask threshold with the highest mean Dice score over the annotated `scans`."""
    dice_scores = [scan.dice_scores for scan in scans if scan.dice_scores is not None]
    return float(MASK_THRESHOLDS[np.mean(dice_scores, axis=0).argmax()]) if dice_scores else 0.5


def fit_subtype_calibration(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[tuple[float, float], ...]:
    """Return a slope and an offset for each column of (slices, 5) `logits`, or () if `labels` lack a subtype."""
    calibration = []
    for subtype_logits, subtype_labels in zip(logits.T, labels.T, strict=True):
        is_known = subtype_labels != UNKNOWN
        if len(set(subtype_labels[is_known])) < 2:
            return ()
        fit = LogisticRegression().fit(subtype_logits[is_known, None], subtype_labels[is_known], weights[is_known])
        calibration.append((fit.coef_.item(), fit.intercept_.item()))
    return tuple(calibration)
