"""Saliency maps of single slices, on the scan's own pixels, scaled from 0 to 1."""

from collections.abc import Callable
from functools import partial

import numpy as np

from napari_dgpmil.inference import Backend, create_backend
from napari_dgpmil.models import Model
from napari_dgpmil.progress import ProgressCallback
from napari_dgpmil.scans import Scan

from .crops import invert_crop_and_resize
from .hshap import compute_pixel_shapley_values, generate_cycle_shifts
from .preprocessing import preprocess_scan
from .result import Result
from .subtypes import compute_sigmoid
from .validation import validate_scan

MIN_PEAK_FRACTION = 0.1  # of h-Shap's pruning. The mean over the shifts errs by far less.


def grad_cam(scan: Scan, result: Result, index: int) -> np.ndarray:
    """Return the (rows, columns) float32 Grad-CAM of slice `index` of `scan`, from the maps that `result` holds."""
    if (maps := result.activation_maps) is None:
        raise ValueError("result has no activation maps: the scan was not assessed, or the result was read from JSON.")
    if (slab := maps.slab_indices[index]) < 0:
        return np.zeros(scan.hu.shape[1:], np.float32)
    return map_to_scan_pixels(maps.values[slab], maps.boxes[slab], scan.hu.shape[1:])


def compute_heat_map(scan: Scan, result: Result) -> np.ndarray:
    """Return uint8 shaped like `scan.hu`: Grad-CAM from 0 to 255 on the slices that `result` flags, else zero."""
    volume = np.zeros(scan.hu.shape, np.uint8)
    for row in result.slices:
        if row.flagged:
            volume[row.index] = np.rint(255 * grad_cam(scan, result, row.index))
    return volume


def hshap(
    scan: Scan,
    model: Model,
    index: int,
    device: str = "auto",
    progress_callback: ProgressCallback | None = None,
    *,
    preview_callback: Callable[[np.ndarray], None] | None = None,
) -> np.ndarray:
    """Return the (rows, columns) float32 h-Shap map of slice `index` of `scan`.

    It runs the encoder of `model` on `device` hundreds of times. It reports each grid shift to `progress_callback`,
    and passes the coarser map of the shifts so far to `preview_callback`.
    """
    backend, config = create_backend(model, device), model.spec.preprocessing
    assert config  # Checked by `create_backend`.
    is_selected = np.zeros(len(scan.hu), bool)
    is_selected[index] = True
    preprocessed = preprocess_scan(validate_scan(scan).scan, config, slice_mask=is_selected)
    map_to_scan = partial(map_to_scan_pixels, box=preprocessed.boxes[0], shape=scan.hu.shape[1:])
    saliency = compute_pixel_shapley_values(
        partial(predict_slice_probabilities, backend),
        preprocessed.pixels[0],
        select_baseline_image(backend, model.extras["mean_image"]),
        generate_cycle_shifts(config.image_size, angle_count=4, radius_count=2),  # 9 shifts; the paper's 34 are slow.
        progress_callback,
        min_peak_fraction=MIN_PEAK_FRACTION,
        preview_callback=preview_callback and (lambda preview: preview_callback(map_to_scan(preview))),
    )
    return map_to_scan(saliency)


def select_baseline_image(backend: Backend, mean_image: np.ndarray) -> np.ndarray:
    """Return h-Shap's baseline: `mean_image` or uniform brain, whichever `backend` scores lower.

    The paper uses the mean training slice, but an encoder can classify its blurred skull as blood.
    """
    margin = mean_image.shape[1] // 3
    brain = np.median(mean_image[:, margin:-margin, margin:-margin], axis=(1, 2), keepdims=True)
    candidates = np.stack([mean_image, np.full_like(mean_image, brain)])
    return candidates[predict_slice_probabilities(backend, candidates).argmin()]


def predict_slice_probabilities(backend: Backend, images: np.ndarray) -> np.ndarray:
    """Return the (images,) probabilities of the preprocessed `images` from the encoder of `backend`, without the GP."""
    return compute_sigmoid(backend.encode(images, with_masks=False).logits[:, 0])


def map_to_scan_pixels(coarse_map: np.ndarray, box: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize the positive part of `coarse_map`, which covers `box`, onto a slice of `shape`, with a peak of 1."""
    saliency = invert_crop_and_resize(np.maximum(coarse_map, 0), box, (shape[0], shape[1]))
    return saliency / max(saliency.max(), np.finfo(np.float32).tiny)
