"""Volumes whose Hounsfield units were clipped to a window before they were saved."""

from typing import NamedTuple

import numpy as np

from napari_dgpmil.inference.image_ops import Image, get_namespace, remove_specks
from napari_dgpmil.scans import PICTURE_WINDOWS, Scan

MAX_PURE_AIR_HU = -700.0
MAX_CEILING_HU = 300.0  # a higher ceiling leaves bone distinct from blood
TYPICAL_BONE_HU = 500.0
MIN_SATURATED_FRACTION = 0.001
SATURATION_TOLERANCE_HU = 1.5  # lossy formats leave white slightly uneven
ROUNDING_TOLERANCE_HU = 1e-3  # CUDA divides by multiplying with the reciprocal, so a mean of equal values can differ
_CENTER_HU, _WIDTH_HU = PICTURE_WINDOWS["brain"]
BLACK_HU, WHITE_HU = _CENTER_HU - _WIDTH_HU / 2, _CENTER_HU + _WIDTH_HU / 2


class ValueRange(NamedTuple):
    """The extreme values of a scan, and whether many voxels saturate at them."""

    low: float
    high: float
    has_floor: bool  # air reads `low`
    has_ceiling: bool  # bone reads `high`

    @property
    def is_clipped(self) -> bool:
        return self.has_floor or self.has_ceiling

    def replace_saturated_values(self, hu: Image, ceiling_hu: float = WHITE_HU) -> Image:
        """Return `hu` with voxels at the floor lowered to BLACK_HU, and those at the ceiling raised to `ceiling_hu`."""
        if self.has_floor and self.low > BLACK_HU:
            hu = get_namespace(hu).where(hu <= self.low + ROUNDING_TOLERANCE_HU, BLACK_HU, hu)
        if self.has_ceiling and self.high < ceiling_hu:
            hu = get_namespace(hu).where(hu >= self.high - SATURATION_TOLERANCE_HU, ceiling_hu, hu)
        return hu

    def find_saturated_regions(self, hu: Image) -> Image:
        """Return the bool mask of the slice `hu` at the floor or the ceiling, without single pixels of noise."""
        low = self.low + SATURATION_TOLERANCE_HU if self.has_floor else -np.inf
        high = self.high - SATURATION_TOLERANCE_HU if self.has_ceiling else np.inf
        return remove_specks((hu <= low) | (hu >= high))

    def restore_bone(self, hu: Image) -> Image:
        """Return the slice `hu` with solid regions at the ceiling raised to TYPICAL_BONE_HU.

        Averaged with brain, clipped bone would have the density of blood. A ceiling inside the brain window is left
        alone, because blood reaches it too.
        """
        if not self.has_ceiling or self.high <= WHITE_HU:
            return hu
        return get_namespace(hu).where(remove_specks(hu >= self.high), TYPICAL_BONE_HU, hu)


def measure_value_range(scan: Scan) -> ValueRange:
    """Estimate the range of `scan` from a sample of its voxels. Raster images span their nominal window."""
    if scan.picture_window:
        return ValueRange(BLACK_HU, WHITE_HU, True, True)
    stride = max(1, min(scan.hu.shape[1:]) // 64)
    sample = np.ascontiguousarray(scan.hu[:: max(1, len(scan.hu) // 32), ::stride, ::stride])
    low, high = float(sample.min()), float(sample.max())
    return ValueRange(
        low,
        high,
        has_floor=low > MAX_PURE_AIR_HU and bool(np.mean(sample == low) > MIN_SATURATED_FRACTION),
        has_ceiling=0 < high < MAX_CEILING_HU and bool(np.mean(sample == high) > MIN_SATURATED_FRACTION),
    )
