"""Windowing, and resampling between a slice and its crop. A box is (top, left, height, width) in the slice's pixels."""

import cv2
import numpy as np

from napari_dgpmil.inference.image_ops import (
    Image,
    convert_to_uint8,
    create_grid_transform,
    resize_bilinear,
    resize_by_area,
    sample_grid,
)
from napari_dgpmil.models.spec import Window

MAX_UNFILTERED_SCALE = 1.5  # up to this reduction, bilinear sampling is close to area averaging


def apply_window(hu: Image, window: Window) -> Image:
    """Map the slice `hu` through `window` to uint8, with rounding and saturation."""
    gain = 255 / window.width
    return convert_to_uint8(hu, gain, 127.5 - window.center * gain)


def crop_and_resize(image: Image, box: np.ndarray, size: int) -> Image:
    """Return `box` of `image` at (`size`, `size`), with zeros outside the image."""
    if not (box % 1).any():
        shape = tuple(box[2:].astype(int).tolist())
    else:
        shape = (size * int(np.ceil(box[2:].max() / size / MAX_UNFILTERED_SCALE)),) * 2
    crop = sample_grid(image, *_compute_crop_grid(box, shape), shape)
    if shape == (size, size):
        return crop
    return (resize_by_area if min(shape) >= size else resize_bilinear)(crop, (size, size))


def invert_crop_and_resize(crop: np.ndarray, box: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample `crop`, a map of `box` at any resolution, onto a slice of `shape`, with zeros outside the box."""
    low, high = np.rint([box[:2], box[:2] + box[2:]]).clip(0, shape).astype(int)
    image = np.zeros(shape, crop.dtype)
    if (high > low).all():
        transform = create_grid_transform(*_compute_crop_grid(box - np.r_[low, 0, 0], crop.shape))
        image[low[0] : high[0], low[1] : high[1]] = cv2.warpAffine(
            crop, transform, (high - low)[::-1], borderMode=cv2.BORDER_REPLICATE
        )
    return image


def _compute_crop_grid(box: np.ndarray, crop_shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (row, column) center of a crop's first pixel, and the step between its pixels, in slice pixels."""
    step = box[2:].astype(float) / crop_shape
    return box[:2] + (step - 1) / 2, step
