"""Refuse labels that a trained model shows to be inverted or misaligned."""

from collections.abc import Sequence

import numpy as np

from ..data.records import UNKNOWN, DataError, ScanRecord
from ..engine.latents import LatentBags
from ..evaluation.metrics import compute_auc
from ..evaluation.statistics import compute_auc_interval

MIN_PLAUSIBLE_AUC = 0.7  # No fine-tuning of the GP repairs a ranking this poor.


def require_plausible_labels(records: Sequence[ScanRecord], site: LatentBags) -> None:
    """Raise DataError if the labels of `records` contradict the base model's predictions for them in `site`.

    All scans together must be ranked better than by chance. Each source, and the slices of fully labeled positive
    scans, must have an AUC whose confidence interval reaches MIN_PLAUSIBLE_AUC.
    """
    labels, scores = site.bag_labels, site.scan_probabilities
    if (auc := compute_auc(labels, scores)) < 0.5:
        raise DataError(
            f"The labels look inverted: the model ranks the negative scans above the positive ones (AUC {auc:.2f}). "
            "Check that 1 means hemorrhage. If you labeled only the model's errors, add scans that it got right."
        )
    sources = np.array([record.source for record in records])
    groups = {f"scan labels of {name}": (labels[sources == name], scores[sources == name]) for name in set(sources)}
    is_fully_labeled = np.bincount(site.bag_indices, site.slice_labels == UNKNOWN) == 0
    positives = site.select_bags(is_fully_labeled & (labels == 1))
    groups["slice labels"] = positives.slice_labels, positives.probits
    for description, (group_labels, group_scores) in groups.items():
        if len(set(group_labels)) < 2 or compute_auc(group_labels, group_scores) >= MIN_PLAUSIBLE_AUC:
            continue
        if (estimate := compute_auc_interval(group_labels, group_scores)).high < MIN_PLAUSIBLE_AUC:
            raise DataError(
                f"The {description} look inverted or misaligned: the model's AUC on them is {estimate.value:.2f}. "
                "Check that 1 means hemorrhage, that each label is in its scan's row, and that slices run foot to head."
            )
