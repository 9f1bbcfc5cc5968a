"""Region growing from a seed voxel, for blood that the model missed."""

import cv2
import numpy as np

from napari_dgpmil.errors import UserError
from napari_dgpmil.scans import Scan

from .anatomy import measure_anatomy
from .clipping import SATURATION_TOLERANCE_HU
from .mask import MaskPlane, SparseMask
from .slabs import compute_slice_positions_mm
from .thumbnails import get_spacing_mm
from .volumetry import MAX_INTERPOLATED_STEP_MM

BRAIN_HU, MIN_BLOOD_HU, MAX_BLOOD_HU = 35.0, 45.0, 100.0
MAX_DISTANCE_MM = 50.0  # from the seed, along each axis; bounds a leak along the dura
SMOOTHING_SIGMA_MM = 0.6
MIN_WIDTH_MM = 1.5  # thinner structures, like the falx and the partial volume at the skull, are not followed
MIN_OVERLAP_FRACTION = 0.25  # of the smaller of two regions on consecutive slices


def grow_region(scan: Scan, seed: tuple[int, int, int]) -> SparseMask:
    """Return the binary mask of the blood connected to `seed`, a (slice, row, column) index into `scan.hu`.

    The lower limit is half-way between brain and the seed's value. Raises UserError if `seed` is not in blood.
    """
    if not all(0 <= index < size for index, size in zip(seed, scan.hu.shape, strict=True)):
        raise UserError(f"The seed {seed} is outside the scan, whose shape is {scan.hu.shape}.")
    seed_index, spacing_mm = seed[0], get_spacing_mm(scan)
    radii = np.ceil(MAX_DISTANCE_MM / spacing_mm).astype(int)
    (top, left), (bottom, right) = (seed[1:] - radii).clip(min=0).tolist(), (seed[1:] + radii + 1).tolist()
    kernel = np.ones(np.rint(MIN_WIDTH_MM / spacing_mm / 2 - 0.5).astype(int) * 2 + 1, np.uint8)
    sigma_y, sigma_x = SMOOTHING_SIGMA_MM / spacing_mm
    value_range = measure_anatomy(scan).value_range
    max_hu = min(MAX_BLOOD_HU, value_range.high - SATURATION_TOLERANCE_HU) if value_range.has_ceiling else MAX_BLOOD_HU

    def smooth_slice(index: int) -> np.ndarray:
        hu = scan.hu[index, top:bottom, left:right].clip(0, 2 * MAX_BLOOD_HU)  # Bone would smear into the blood.
        return cv2.GaussianBlur(hu, (0, 0), sigma_x, sigmaY=sigma_y)

    seed_pixel = (seed[1] - top, seed[2] - left)
    seed_hu = smooth_slice(seed_index)[seed_pixel]
    if not MIN_BLOOD_HU <= seed_hu < max_hu:
        raise UserError(
            f"The voxel reads {scan.hu[seed]:.0f} HU, and region growing needs blood of {MIN_BLOOD_HU:.0f} to "
            f"{max_hu:.0f} HU around it. Use the brush here."
        )
    min_hu = max(MIN_BLOOD_HU, (BRAIN_HU + seed_hu) / 2)

    def select_regions(index: int, previous: np.ndarray) -> np.ndarray:
        """Return the pixels of the blood regions on slice `index` that overlap the boolean image `previous`."""
        hu = smooth_slice(index)
        is_blood = cv2.morphologyEx(((hu >= min_hu) & (hu < max_hu)).view(np.uint8), cv2.MORPH_OPEN, kernel)
        count, region_ids = cv2.connectedComponents(is_blood)
        areas, overlaps = (np.bincount(region_ids[pixels], minlength=count) for pixels in (is_blood > 0, previous))
        is_selected = overlaps >= MIN_OVERLAP_FRACTION * areas.clip(max=overlaps.sum())
        is_selected[0] = False
        return is_selected.take(region_ids)

    seed_image = np.zeros(scan.hu[0, top:bottom, left:right].shape, bool)
    seed_image[seed_pixel] = True
    seed_region = select_regions(seed_index, seed_image)
    if not seed_region.any():
        raise UserError(f"The blood at this voxel is thinner than {MIN_WIDTH_MM} mm. Use the brush here.")
    planes, positions = {seed_index: MaskPlane.encode(seed_region, top, left)}, compute_slice_positions_mm(scan)
    for step, stop in ((1, len(positions)), (-1, -1)):
        region = seed_region
        for index in range(seed_index + step, stop, step):
            is_gap = round(abs(positions[index] - positions[index - step])) > MAX_INTERPOLATED_STEP_MM
            if is_gap or abs(positions[index] - positions[seed_index]) > MAX_DISTANCE_MM or not region.any():
                break
            region = select_regions(index, region)
            planes[index] = MaskPlane.encode(region, top, left)
    return SparseMask(scan.hu.shape).with_planes(planes)
