"""What the fast paths change: python benchmarks/fast_path.py DATA [DEVICE]

It compares DEVICE (by default the CPU, in int8) with float32 on the RSNA validation slices and on whole scans, and
h-Shap's pruned search with the full one.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from detection import SCAN_PATH
from sklearn.metrics import roc_auc_score

from napari_dgpmil import detect, load_model, load_scan
from napari_dgpmil.detection import saliency
from napari_dgpmil.inference import TORCH_CPU

LESION_SLICE_INDICES = [14, 18, 22]  # in the scan at SCAN_PATH


def compare_slices(directory: Path, device: str) -> None:
    """Print the changes in AUC, probability and verdict on the validation images in `directory`."""
    table, rows = pd.read_csv(directory / "labels.csv").query("split == 'validation'"), []
    for path, label in zip(table["path"], table["any"], strict=True):
        scan = load_scan(directory / path, picture_window="brain")
        fast, exact = (detect(scan, device=name) for name in (device, TORCH_CPU))
        if exact.slices:
            is_changed = fast.status != exact.status
            rows.append((label, fast.probability, exact.probability, is_changed, is_changed and not fast.uncertain))
    labels, fast_probabilities, exact_probabilities, changed, changed_unmarked = np.array(rows, float).T
    fast_auc, exact_auc = (roc_auc_score(labels, values) for values in (fast_probabilities, exact_probabilities))
    errors = np.abs(fast_probabilities - exact_probabilities)
    print(f"AUC on {len(labels)} slices: {fast_auc:.4f} on {device}, {exact_auc:.4f} in float32")
    print(f"Probabilities differ by {errors.mean():.4f} on average and {errors.max():.4f} at most")
    print(f"{changed.sum():.0f} verdicts change, of which {changed_unmarked.sum():.0f} are not marked uncertain")


def compare_scans(directory: Path, device: str) -> None:
    """Print the verdict, probability and volume of each scan in `directory`, on `device` and in float32."""
    for path in sorted(directory.iterdir()):
        results = (detect(path, device=name) for name in (device, TORCH_CPU))
        print(path.name, *(f"{r.verdict}, {r.probability:.3f}, {r.volume_ml} mL" for r in results), sep="; ")


def compare_hshap_searches(path: Path) -> None:
    """Print the largest error of h-Shap's pruning on the scan at `path`, relative to the map's peak."""
    scan, model, errors = load_scan(path), load_model(), []
    for index in LESION_SLICE_INDICES:
        with patch.object(saliency, "MIN_PEAK_FRACTION", 0):
            full_map = saliency.hshap(scan, model, index)
        errors.append(np.abs(saliency.hshap(scan, model, index) - full_map).max())
    print(f"h-Shap's pruned search differs from the full one by at most {max(errors):.1%} of the peak")


if __name__ == "__main__":
    data_directory, device = Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "cpu"
    compare_slices(data_directory / "rsna-slices", device)
    compare_scans(data_directory / "heads", device)
    compare_hshap_searches(data_directory / SCAN_PATH)
