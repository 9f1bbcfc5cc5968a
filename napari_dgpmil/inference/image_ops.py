"""The image operations of preprocessing, dispatched on the array type, so that its logic is the same on every device.

These are the NumPy and OpenCV implementations; `torch_image_ops` registers those for tensors. Arithmetic, comparisons,
slicing and `clip` need no dispatch. A `shape` is (rows, columns).
"""

from collections.abc import Callable
from functools import singledispatch
from typing import Any

import cv2
import numpy as np

type Image = Any  # a NumPy array, or a torch tensor on any device
type Uploader = Callable[[np.ndarray], Image]  # `Backend.upload`


@singledispatch
def download(image: Image) -> np.ndarray:
    """Return `image` in host memory."""
    return np.asarray(image)


@singledispatch
def get_namespace(image: Image) -> Any:
    """Return numpy or torch, for the functions that both have, such as `where`, `amin` and `stack`."""
    return np


@singledispatch
def convert_to_uint8(image: Image, gain: float, offset: float) -> Image:
    """Return `gain` * `image` + `offset`, with rounding and saturation."""
    return cv2.addWeighted(image, gain, image, 0, offset, dtype=cv2.CV_8U)


@singledispatch
def filter_separable(image: Image, row_kernel: np.ndarray, column_kernel: np.ndarray) -> Image:
    """Correlate the float32 `image` along its row and column indices with odd-sized kernels. Borders are reflected."""
    return cv2.sepFilter2D(image, -1, column_kernel, row_kernel)


@singledispatch
def remove_specks(mask: Image) -> Image:
    """Return the morphological opening of the bool `mask` by a 3 × 3 square."""
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)).view(bool)


@singledispatch
def resize_bilinear(image: Image, shape: tuple[int, ...]) -> Image:
    """Sample `image` at the pixel centers of `shape`, without antialiasing."""
    return cv2.resize(image, shape[::-1])


@singledispatch
def resize_by_area(image: Image, shape: tuple[int, ...]) -> Image:
    """Average `image` down to `shape`, weighting each pixel by its overlap."""
    return cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA)


@singledispatch
def sample_grid(image: Image, origin: np.ndarray, step: np.ndarray, shape: tuple[int, ...]) -> Image:
    """Sample `image` bilinearly at `origin` + index * `step`, both (row, column) in pixels, with zeros outside."""
    transform = create_grid_transform(origin, step)
    return cv2.warpAffine(image, transform, shape[::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def create_grid_transform(origin: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Return OpenCV's (2, 3) matrix from the indices of a grid, as in `sample_grid`, to pixel coordinates."""
    return np.array([[step[1], 0, origin[1]], [0, step[0], origin[0]]], float)
