"""Teneggi 2024's section-level detection. A section is a contiguous range of positive slices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from napari_dgpmil.detection.hshap import compute_slice_shapley_values
from napari_dgpmil.detection.result import find_contiguous_ranges
from napari_dgpmil.inference import Backend
from napari_dgpmil.models import SUBTYPES

from ..engine.encoding import EncodedScan

# In slices. The paper states 3 for h-Shap, but its code and its results use 2.
MIN_SECTION_LENGTHS = {"probability": 4, "attention": 2, "h-Shap": 2}


class SectionMatch(NamedTuple):
    is_detected: list[bool]  # for each true section
    false_positive_count: int


def compute_slice_scores(backend: Backend, encoded: EncodedScan, method: str, leaf_size: int = 2) -> np.ndarray:
    """Return (slices,) scores of `encoded` by `method`, a key of MIN_SECTION_LENGTHS. `leaf_size` is h-Shap's."""
    if method != "h-Shap":
        return encoded.prediction.attention if method == "attention" else encoded.prediction.slice_probabilities

    def predict(indices: range) -> float:
        inputs = encoded.encoder_output.get_scan_inputs(encoded.scan.positions_mm)
        subset = {name: values[indices.start : indices.stop] for name, values in inputs.items()}
        positions_mm = subset.pop("positions_mm")
        return backend.predict(replace(encoded.encoder_output, **subset), positions_mm).scan_probability

    shapley_values = compute_slice_shapley_values(predict, len(encoded.scan.labels), leaf_size)
    return shapley_values / (shapley_values.sum() or 1)


def find_section_peaks(scores: np.ndarray, threshold: float, min_length: int) -> list[int]:
    """Return the index of the maximum of each range of `min_length` or more `scores` that reach `threshold`."""
    ranges = find_contiguous_ranges(scores >= threshold)
    return [first + int(scores[first : last + 1].argmax()) for first, last in ranges if last - first + 1 >= min_length]


def match_sections(labels: np.ndarray, peaks: Sequence[int], margin: int = 0) -> SectionMatch:
    """A section of (slices,) `labels`, extended by `margin` slices, is detected only if it contains one of `peaks`."""
    sections = [range(first - margin, last + margin + 1) for first, last in find_contiguous_ranges(labels == 1)]
    is_detected = [any(peak in section for peak in peaks) for section in sections]
    return SectionMatch(is_detected, sum(not any(peak in section for section in sections) for peak in peaks))


def compute_section_metrics(labels: Sequence[np.ndarray], peaks: Sequence[list[int]], margin: int) -> dict[str, float]:
    """Return the recall over sections and the mean F1 over scans. Each scan has (slices, 6) `labels`, and `peaks`."""
    metrics = {}
    for column, name in enumerate(("recall", *(f"recall, {subtype}" for subtype in SUBTYPES))):
        matches = [
            match_sections(rows[:, column], indices, margin) for rows, indices in zip(labels, peaks, strict=True)
        ]
        if is_detected := [flag for match in matches for flag in match.is_detected]:
            metrics[name] = float(np.mean(is_detected))
        if column == 0 and is_detected:
            scores = [2 * sum(flags) / (sum(flags) + len(flags) + count) for flags, count in matches if flags or count]
            metrics["F1"] = float(np.mean(scores))
    return metrics
