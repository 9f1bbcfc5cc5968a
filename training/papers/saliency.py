"""Teneggi 2024's pixel-level evaluation of saliency maps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import cv2
import numpy as np
from skimage.filters import threshold_otsu

from napari_dgpmil.detection.hshap import compute_pixel_shapley_values, generate_cycle_shifts
from napari_dgpmil.detection.saliency import predict_slice_probabilities
from napari_dgpmil.inference import Backend
from napari_dgpmil.models import SUBTYPES

from ..data.cache import CachedScan
from ..engine.encoding import EncodedScan
from ..evaluation.metrics import compute_dice
from ..monitor import track_progress
from .study import Design, Measurement

MIN_LESION_VALUE = 64  # of a cached mask


def build_box_masks(scan: CachedScan) -> np.ndarray:
    """Return (slabs, size, size) bool: the boxes of `scan`, and the bounding boxes of its 8-connected lesions."""
    masks = scan.read_masks() >= MIN_LESION_VALUE
    for mask in masks:
        for left, top, width, height, _ in cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:]:
            mask[top : top + height, left : left + width] = True
    for slab_index, top, left, bottom, right in scan.lesion_boxes:
        masks[slab_index, top:bottom, left:right] = True
    return masks


def compute_saliency_dice(saliency: np.ndarray, box_mask: np.ndarray) -> float:
    """Return the Dice of `box_mask` and the positive part of `saliency`, resized and cut at Otsu's threshold."""
    saliency = cv2.resize(np.maximum(saliency, 0).astype(np.float32), box_mask.shape)
    return compute_dice(saliency > threshold_otsu(saliency, nbins=1024), box_mask)


def measure_saliency(
    name: str,
    data: str,
    backend: Backend,
    slabs: Sequence[tuple[EncodedScan, int]],
    baseline: np.ndarray,
    design: Design,
) -> Iterator[Measurement]:
    """Yield the Dice of Grad-CAM and h-Shap on `slabs`, each a scan of `data` and a slab index, for the model `name`.

    h-Shap masks regions with the image `baseline`. Slabs with several subtypes count only in the overall metric.
    """
    scores = defaultdict(list)
    shifts = generate_cycle_shifts(baseline.shape[-1], design.shift_angle_count, design.shift_radius_count)
    predict = partial(predict_slice_probabilities, backend)
    for (scan, encoder_output, _), slab_index in track_progress(slabs, f"Saliency of {name} on {data}"):
        box_mask, subtypes = build_box_masks(scan)[slab_index], np.flatnonzero(scan.labels[slab_index, 1:] == 1)
        maps = {
            "Grad-CAM": encoder_output.activation_map[slab_index],
            "h-Shap": compute_pixel_shapley_values(predict, scan.read_pixels()[slab_index], baseline, shifts),
        }
        for method, saliency in maps.items():
            for suffix in ("", f", {SUBTYPES[subtypes[0]]}") if len(subtypes) == 1 else ("",):
                scores[method, suffix].append(compute_saliency_dice(saliency, box_mask))
    for (method, suffix), values in scores.items():
        for metric, value in (
            ("mean Dice", np.mean(values)),
            ("median Dice", np.median(values)),
            ("slices", len(values)),
        ):
            yield Measurement(name, data, method, metric + suffix, float(value))
