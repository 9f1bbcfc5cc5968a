"""Small training inputs: `--set` arguments, label tables and feature bags."""

import numpy as np
import pandas as pd

from napari_dgpmil_training.data.features import Bags
from napari_dgpmil_training.data.records import UNKNOWN


def format_settings(**values):
    return [f"--set={key}={value}" for key, value in values.items()]


def write_cohort_table(cohort_directory, path, **columns):
    """Write a label table of the scans in `cohort_directory`: the negative ones, then the positive ones."""
    paths = sorted(cohort_directory.iterdir())
    labels = [int(path.name.startswith("positive")) for path in paths]
    pd.DataFrame({"path": paths, "label": labels} | columns).to_csv(path, index=False)
    return path


def create_feature_bags(bag_count, seed=0):
    """Return bags of 10 slices with 3 features. In every second bag, the first slice has a large first feature."""
    features = np.random.default_rng(seed).normal(size=(10 * bag_count, 3)).astype(np.float32)
    features[::20, 0] += 6
    bag_indices = np.arange(10 * bag_count) // 10
    return Bags(features, bag_indices, 1 - np.arange(bag_count) % 2, np.full(len(features), UNKNOWN))


def write_feature_table(bags, path):
    table = pd.DataFrame(bags.features).add_prefix("feature_")
    table.assign(bag_name=bags.bag_indices, bag_label=bags.bag_labels[bags.bag_indices]).to_csv(path, index=False)
    return path
