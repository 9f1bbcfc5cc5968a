"""Point metrics of classifiers and masks. `labels` are 1 or 0, and `scores` rise with the odds of a 1."""

from typing import Literal

import numpy as np
from scipy.stats import rankdata
from sklearn import metrics

CALIBRATION_BIN_COUNT = 10


def compute_auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return the area under the ROC curve, or NaN unless both classes occur."""
    positive_count = int(np.sum(labels))
    if positive_count in (0, len(labels)):
        return np.nan
    ranks = rankdata(scores)[np.asarray(labels) == 1]
    return float((ranks.mean() - (positive_count + 1) / 2) / (len(labels) - positive_count))


def compute_average_precision(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return the area under the precision-recall curve, or NaN unless both classes occur."""
    if np.sum(labels) in (0, len(labels)):
        return np.nan
    is_positive = np.asarray(labels) == 1
    return float(np.mean(rankdata(-scores[is_positive], "max") / rankdata(-scores, "max")[is_positive]))


def compute_classification_metrics(
    labels: np.ndarray, scores: np.ndarray, predicted_labels: np.ndarray | None = None
) -> dict[str, float]:
    """Return every metric in López-Pérez 2022's tables. `predicted_labels` defaults to `scores` >= 0.5."""
    if predicted_labels is None:
        predicted_labels = scores >= 0.5
    return {
        "accuracy": metrics.accuracy_score(labels, predicted_labels),
        "precision": metrics.precision_score(labels, predicted_labels, zero_division=0),
        "recall": metrics.recall_score(labels, predicted_labels, zero_division=0),
        "specificity": metrics.recall_score(labels, predicted_labels, pos_label=0, zero_division=0),
        "F1": metrics.f1_score(labels, predicted_labels, zero_division=0),
        "kappa": metrics.cohen_kappa_score(labels, predicted_labels) if len(set(labels)) == 2 else np.nan,
        "AUC-ROC": compute_auc(labels, scores),
        "AUC-PR": compute_average_precision(labels, scores),
        "log loss": metrics.log_loss(labels, np.clip(scores, 1e-7, 1 - 1e-7), labels=[0, 1]),
    }


def compute_calibration_error(labels: np.ndarray, probabilities: np.ndarray, prevalence: float | None = None) -> float:
    """Return the expected calibration error in equal-width bins, with the classes reweighted to any `prevalence`."""
    weights = np.ones(len(labels))
    if prevalence is not None:
        weights = np.where(labels == 1, prevalence / labels.mean(), (1 - prevalence) / (1 - labels.mean()))
    bin_indices = np.minimum((probabilities * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    return float(np.abs(np.bincount(bin_indices, weights * (probabilities - labels))).sum() / weights.sum())


def compute_roc_threshold(
    labels: np.ndarray, scores: np.ndarray, rule: Literal["distance", "youden"] = "distance"
) -> float:
    """Return the threshold nearest the ROC curve's corner ("distance") or with the largest TPR − FPR ("youden")."""
    if len(set(labels)) < 2:
        return 0.5
    fpr, tpr, thresholds = (values[1:] for values in metrics.roc_curve(labels, scores))
    costs = {"distance": np.hypot(fpr, 1 - tpr), "youden": fpr - tpr}[rule]
    return float(thresholds[costs.argmin()])


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Dice coefficient of the bool masks `first` and `second`; 0 if both are empty."""
    return float(2 * (first & second).sum() / max(first.sum() + second.sum(), 1))
