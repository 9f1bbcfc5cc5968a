"""Smoothing of noisy scans, such as low-dose, thin or sharp-kernel ones, to the noise that the encoder expects."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from napari_dgpmil.inference.image_ops import Image, filter_separable, get_namespace

from .clipping import ValueRange
from .tissues import NEIGHBORHOOD

CANDIDATE_SIGMAS_MM = (0.0, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0)
NOISE_BAND_MM = (0.25, 1.5)  # Gaussian widths: finer noise is lost in resizing, and coarser variation is anatomy
SMOOTHED_RANGE_HU = (-70.0, 150.0)
RIM_WIDTH_MM, MAX_UNDERSHOOT_HU, MAX_UNDERSHOOT_FRACTION = 1.5, -10.0, 0.03
MIN_PIXEL_COUNT = 200
MAD_TO_SIGMA = 1.4826


class Smoothing(NamedTuple):
    """Two Gaussian filters, applied in order."""

    linear_mm: float = 0.0  # reverses a sharp kernel, whose dark rim inside the skull can hide subdural blood
    soft_tissue_mm: float = 0.0  # leaves out bone, which would otherwise spread into a bright rim

    def apply(self, hu: Image, spacing_mm: np.ndarray, value_range: ValueRange) -> Image:
        """Return the smoothed slab `hu`, of a scan with the (row, column) pixel size `spacing_mm` and `value_range`."""
        hu = _blur(hu, self.linear_mm, spacing_mm)
        if not self.soft_tissue_mm:
            return hu
        is_soft = (hu >= SMOOTHED_RANGE_HU[0]) & (hu <= SMOOTHED_RANGE_HU[1])
        if value_range.is_clipped:  # Bone and air then have the values of soft tissue.
            is_soft &= ~value_range.find_saturated_regions(hu)
        xp = get_namespace(hu)
        weights = xp.asarray(is_soft, dtype=hu.dtype, device=hu.device)
        total, weight = (_blur(image, self.soft_tissue_mm, spacing_mm) for image in (hu * weights, weights))
        return xp.where(is_soft, total / weight.clip(min=1e-12), hu)


def estimate_smoothing(
    hu: np.ndarray, brain_mask: np.ndarray, spacing_mm: np.ndarray, max_noise_hu: float
) -> Smoothing:
    """Return the least smoothing that lowers the noise to `max_noise_hu`.

    Args:
        hu: A slab that shows brain.
        brain_mask: The brain on the thumbnail of `hu`.
        spacing_mm: (row, column) pixel size of `hu`.
        max_noise_hu: Target standard deviation within NOISE_BAND_MM.
    """

    def upscale(mask: np.ndarray) -> np.ndarray:
        return cv2.resize(mask, hu.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT).view(bool)

    is_interior = upscale(cv2.erode(brain_mask.view(np.uint8), NEIGHBORHOOD, iterations=3))[::3, ::3]
    if np.count_nonzero(is_interior) < MIN_PIXEL_COUNT:
        return Smoothing()

    def measure_noise_hu(image: np.ndarray) -> float:
        fine, coarse = (_blur(image, sigma_mm, spacing_mm)[::3, ::3][is_interior] for sigma_mm in NOISE_BAND_MM)
        return MAD_TO_SIGMA * float(np.median(np.abs(fine - coarse)))

    if measure_noise_hu(hu) <= max_noise_hu:
        return Smoothing()
    is_bone = hu >= SMOOTHED_RANGE_HU[1]
    rim_kernel = np.ones(2 * np.ceil(RIM_WIDTH_MM / spacing_mm).astype(int) + 1, np.uint8)
    is_rim = cv2.dilate(is_bone.view(np.uint8), rim_kernel).view(bool) & ~is_bone
    is_rim &= upscale(cv2.dilate(brain_mask.view(np.uint8), NEIGHBORHOOD))

    def count_dark_pixels(sigma_mm: float) -> int:
        return int(np.count_nonzero(_blur(hu, sigma_mm, spacing_mm)[is_rim] < MAX_UNDERSHOOT_HU))

    # Pixels that stay dark at the largest width are air, not undershoot.
    max_dark_count = MAX_UNDERSHOOT_FRACTION * is_rim.sum() + count_dark_pixels(CANDIDATE_SIGMAS_MM[-1])
    linear_mm = _solve_sigma_mm(count_dark_pixels, max_dark_count)
    blurred = _blur(hu, linear_mm, spacing_mm).clip(*SMOOTHED_RANGE_HU)
    return Smoothing(
        linear_mm,
        _solve_sigma_mm(lambda sigma_mm: measure_noise_hu(_blur(blurred, sigma_mm, spacing_mm)), max_noise_hu),
    )


def _solve_sigma_mm(measure: Callable[[float], float], target: float) -> float:
    """Interpolate the width at which the decreasing `measure` reaches `target`, within CANDIDATE_SIGMAS_MM."""
    values: list[float] = []
    for sigma_mm in CANDIDATE_SIGMAS_MM:
        values.append(measure(sigma_mm))
        if values[-1] <= target:
            return float(np.interp(target, values[:-3:-1], CANDIDATE_SIGMAS_MM[: len(values)][:-3:-1]))
    return CANDIDATE_SIGMAS_MM[-1]


def _blur(image: Image, sigma_mm: float, spacing_mm: np.ndarray) -> Image:
    if not sigma_mm:
        return image
    sigmas = sigma_mm / spacing_mm
    size = 2 * int(np.ceil(2.5 * sigmas.max())) + 1
    return filter_separable(image, *(cv2.getGaussianKernel(size, sigma, cv2.CV_32F).ravel() for sigma in sigmas))
