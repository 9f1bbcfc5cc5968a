"""Tables of slice features, such as those published with López-Pérez 2022."""

from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from .records import UNKNOWN, DataError
from .tables import read_rows

REQUIRED_COLUMNS = ("feature_0", "bag_name", "bag_label")


@dataclass(frozen=True)
class Bags:
    """Slice features, grouped into labelled scans."""

    features: np.ndarray  # (slices, feature_dim) float32
    bag_indices: np.ndarray  # (slices,) int64, from 0
    bag_labels: np.ndarray  # (bags,) 1 or 0
    slice_labels: np.ndarray  # (slices,) 1, 0 or UNKNOWN
    bag_names: tuple[str, ...] = ()

    def separate_labeled_slices(self) -> Bags:
        """Make each labelled slice a bag of one. Unlabelled slices stay a bag unless a positive slice explains it."""
        labels = np.where(self.bag_labels[self.bag_indices] == 0, 0, self.slice_labels)
        is_kept = (labels != UNKNOWN) | ~np.isin(self.bag_indices, self.bag_indices[labels == 1])
        bag_ids = np.where(labels == UNKNOWN, self.bag_indices, len(self.bag_labels) + np.arange(len(labels)))
        _, first_indices, bag_indices = np.unique(bag_ids[is_kept], return_index=True, return_inverse=True)
        return Bags(self.features[is_kept], bag_indices, np.abs(labels[is_kept][first_indices]), labels[is_kept])

    def compute_bag_scores(self, slice_probabilities: np.ndarray) -> np.ndarray:
        """Return (bags,) the maximum of (slices,) `slice_probabilities` in each bag."""
        scores = np.zeros(len(self.bag_labels))
        np.maximum.at(scores, self.bag_indices, slice_probabilities)
        return scores


def read_feature_table(table_path: Path) -> Bags:
    """Read the columns feature_0, feature_1, ..., bag_name, bag_label and optionally instance_label."""
    features, bag_indices, slice_labels = [], [], []
    bags: dict[str, tuple[int, int]] = {}  # name -> index and label
    columns: list[str] = []
    for row in read_rows(table_path, REQUIRED_COLUMNS):
        columns = columns or list(takewhile(row.cells.__contains__, (f"feature_{index}" for index in count())))
        features.append(np.array([row.get_number(column) for column in columns], np.float32))
        name, label = row.get_text("bag_name"), row.get_label("bag_label")
        bag_index, previous_label = bags.setdefault(name, (len(bags), label))
        if label != previous_label:
            raise row.create_error(f"{name} has bag_label {previous_label} in an earlier row.")
        bag_indices.append(bag_index)
        slice_labels.append(row.get_optional_label("instance_label"))
    if not bags:
        raise DataError(f"{table_path} has no rows.")
    bag_labels = np.array([label for _, label in bags.values()])
    return Bags(np.array(features), np.array(bag_indices), bag_labels, np.array(slice_labels), tuple(bags))
