"""The figures of the evaluation report."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve

from .metrics import CALIBRATION_BIN_COUNT
from .statistics import Z_SCORE

FIGURE_SIZE_INCHES = (10.5, 3.5)
UNIT_LIMITS = (-0.02, 1.02)
REFERENCE_STYLE: dict[str, Any] = {"linestyle": ":", "color": "gray"}


def plot_classification(labels: np.ndarray, probabilities: np.ndarray, predicted_labels: np.ndarray) -> Figure:
    """Plot ROC, precision-recall and calibration. `predicted_labels` gives the operating point."""
    figure = Figure(FIGURE_SIZE_INCHES, layout="constrained")
    roc_axes, precision_axes, calibration_axes = figure.subplots(1, 3)
    roc_axes.plot(*roc_curve(labels, probabilities)[:2])
    roc_axes.plot(*(predicted_labels[labels == label].mean() for label in (0, 1)), "o", label="Operating point")
    roc_axes.set(title="ROC", xlabel="1 − specificity", ylabel="Sensitivity")
    roc_axes.legend(loc="lower right", frameon=False)
    precision_axes.step(*precision_recall_curve(labels, probabilities)[1::-1], where="post")
    precision_axes.set(title="Precision-recall", xlabel="Recall", ylabel="Precision")
    observed, predicted = calibration_curve(labels, probabilities, n_bins=CALIBRATION_BIN_COUNT, strategy="uniform")
    calibration_axes.plot(predicted, observed, "o-")
    calibration_axes.set(title="Calibration", xlabel="Predicted probability", ylabel="Fraction positive")
    for axes in figure.axes:
        axes.plot([0, 1], [labels.mean()] * 2 if axes is precision_axes else [0, 1], **REFERENCE_STYLE)
        axes.set(xlim=UNIT_LIMITS, ylim=UNIT_LIMITS)
    return figure


def plot_volume_agreement(true_volumes: np.ndarray, volumes: np.ndarray, unit: str) -> Figure:
    """Plot predicted `volumes` against `true_volumes`, both in `unit`, and their Bland-Altman plot."""
    figure = Figure(FIGURE_SIZE_INCHES, layout="constrained")
    scatter_axes, difference_axes = figure.subplots(1, 2)
    scatter_axes.plot(true_volumes, volumes, ".")
    scatter_axes.axline((0, 0), slope=1, **REFERENCE_STYLE)
    scatter_axes.set(title="Lesion volume", xlabel=f"Annotated ({unit})", ylabel=f"Predicted ({unit})")
    differences = volumes - true_volumes
    difference_axes.plot((volumes + true_volumes) / 2, differences, ".")
    for z_score in (-Z_SCORE, 0, Z_SCORE):
        difference_axes.axhline(differences.mean() + z_score * differences.std(ddof=1), **REFERENCE_STYLE)
    difference_axes.set(title="Bland-Altman", xlabel=f"Mean ({unit})", ylabel=f"Predicted − annotated ({unit})")
    return figure
