"""Checks that the voxel values are Hounsfield units, or a window of them that the model can use."""

import numpy as np

from napari_dgpmil.scans import Scan

from .anatomy import MIN_BRAIN_CM2, MIN_BRAIN_SAMPLE_COUNT, Anatomy
from .clipping import MAX_PURE_AIR_HU
from .defects import sample_pixel_pairs
from .tissues import MIN_BONE_HU, PARENCHYMA_HU, select_range

REQUIRED_RANGE_HU = (15.0, 75.0)  # a clipped volume must keep white matter and acute blood
MEDIAN_BRAIN_HU = (12.0, 50.0)  # measured on adults: 28 to 34
MIN_CALIBRATION_AREA_CM2 = 100.0  # near the vertex, beam hardening raises the median
UNSCALED_BRAIN_HU = (1010.0, 1090.0)  # stored values, with air at 0 or 24
MAX_DOUBLY_SCALED_AIR_HU, MAX_PADDING_FRACTION = -1500.0, 0.25  # the corners around the scan circle are 0.21
MIN_CORTICAL_BONE_HU = 500.0
MIN_BODY_CM2, MAX_STRIPPED_BONE_CM2 = 60.0, 1.0
NOT_HOUNSFIELD = "The values are not Hounsfield units"


def get_intensity_rejection_reason(scan: Scan, anatomy: Anatomy) -> str | None:
    """Return why the values of `scan` cannot be assessed, or None. `anatomy` is that of `scan`."""
    if not np.isfinite(anatomy.thumbnails.hu).all():  # The readers have already checked every voxel of a file.
        return "Some pixels are not numbers (NaN or infinity)."
    # The top slice of a head may show only scalp or the head holder, and a brain window hides both.
    may_be_top_slice = len(scan.hu) == 1 and (
        scan.picture_window or scan.hu.max() > max(scan.hu.min(), MAX_PURE_AIR_HU)
    )
    if not may_be_top_slice and (anatomy.is_constant.all() or anatomy.value_range.high <= MAX_PURE_AIR_HU):
        return "The scan is blank: it shows no tissue."
    if scan.picture_window:
        return _check_raster_window(scan, anatomy) or _check_bone(anatomy)
    return _check_intercept(scan, anatomy) or _check_range(anatomy) or _check_bone(anatomy) or _check_brain(anatomy)


def get_intensity_cautions(scan: Scan, anatomy: Anatomy) -> list[str]:
    """Return the cautions for a `scan` that `get_intensity_rejection_reason(scan, anatomy)` accepts."""
    value_range = anatomy.value_range
    if scan.picture_window or not value_range.is_clipped or anatomy.tissues.tissue_cm2.max() < MIN_BRAIN_CM2:
        return []
    return [
        f"The values are clipped to the range {value_range.low:g} to {value_range.high:g} HU, which can make bone "
        "and calcification resemble blood. Prefer the original volume."
    ]


def _check_intercept(scan: Scan, anatomy: Anatomy) -> str | None:
    thumbnails = anatomy.thumbnails
    unscaled_cm2 = thumbnails.compute_areas_cm2(select_range(thumbnails.hu, UNSCALED_BRAIN_HU))
    bone_cm2 = thumbnails.compute_areas_cm2(anatomy.tissues.bone)
    if unscaled_cm2.max() > MIN_BRAIN_CM2 and unscaled_cm2.sum() > 0.3 * bone_cm2.sum():
        return f"{NOT_HOUNSFIELD}: soft tissue reads over 1000. The rescale may be missing (an intercept of -1024)."
    if anatomy.brain is None and thumbnails.compute_areas_cm2(anatomy.tissues.soft).max() < MIN_BRAIN_CM2:
        sample, _ = sample_pixel_pairs(scan)
        if np.mean(sample < MAX_DOUBLY_SCALED_AIR_HU) > MAX_PADDING_FRACTION:
            return f"{NOT_HOUNSFIELD}: air reads about -2000. The rescale intercept may have been applied twice."
    return None


def _check_range(anatomy: Anatomy) -> str | None:
    value_range = anatomy.value_range
    low, high = value_range.low, value_range.high
    span = f"they range from {low:.4g} to {high:.4g}"
    if low <= MAX_PURE_AIR_HU and not value_range.has_ceiling:
        return None
    if low >= 0 and 250 <= high <= 255:
        return f"{NOT_HOUNSFIELD}: {span}, like 8-bit pixels in a display window. Use the original CT."
    if high < REQUIRED_RANGE_HU[1] or (low > REQUIRED_RANGE_HU[0] and value_range.has_ceiling):
        return (
            f"The values were normalized, or clipped too narrowly: {span}, and detection requires Hounsfield units "
            f"from {REQUIRED_RANGE_HU[0]:g} to {REQUIRED_RANGE_HU[1]:g}."
        )
    if (
        value_range.has_ceiling
        or (value_range.has_floor and _shows_skull_and_brain(anatomy))
        or _is_skull_stripped(anatomy)
    ):
        return None
    return f"{NOT_HOUNSFIELD}: {span}, and nothing reads as air. This may be MR, or a derived map."


def _shows_skull_and_brain(anatomy: Anatomy) -> bool:
    brain, tissues = anatomy.brain, anatomy.tissues
    return brain is not None and bool(
        anatomy.thumbnails.hu[brain.widest].max() > MIN_CORTICAL_BONE_HU
        and tissues.parenchyma_cm2[brain.widest] > 0.4 * tissues.tissue_cm2[brain.widest]
    )


def _is_skull_stripped(anatomy: Anatomy) -> bool:
    thumbnails = anatomy.thumbnails
    parenchyma_cm2 = thumbnails.compute_areas_cm2(select_range(thumbnails.hu, PARENCHYMA_HU))
    parenchyma_cm2[anatomy.is_constant[thumbnails.slice_indices]] = 0
    is_large = parenchyma_cm2 >= max(MIN_BODY_CM2, parenchyma_cm2.max() / 2)
    bone_cm2 = thumbnails.compute_areas_cm2(anatomy.tissues.bone[is_large])
    return bool(is_large.any() and np.median(bone_cm2) < MAX_STRIPPED_BONE_CM2)


def _check_bone(anatomy: Anatomy) -> str | None:
    if _is_skull_stripped(anatomy):
        return "The scan shows soft tissue but no bone, so it may be skull-stripped. Detection requires the skull."
    bone_cm2 = anatomy.thumbnails.compute_areas_cm2(anatomy.tissues.bone)
    if anatomy.tissues.tissue_cm2.max() > MIN_BODY_CM2 and bone_cm2.max() < MAX_STRIPPED_BONE_CM2:
        return "This is not a head CT: it shows no bone. It may be MR, a map, or in the wrong window."
    return None


def _check_brain(anatomy: Anatomy) -> str | None:
    brain = anatomy.brain
    if brain is None or brain.last - brain.first < MIN_BRAIN_SAMPLE_COUNT:
        return None
    median_hu = np.median(anatomy.thumbnails.hu[brain.widest][brain.masks[brain.widest]])
    if brain.areas_cm2.max() < MIN_CALIBRATION_AREA_CM2 or MEDIAN_BRAIN_HU[0] <= median_hu <= MEDIAN_BRAIN_HU[1]:
        return None
    return (
        f"{NOT_HOUNSFIELD}: the brain reads {median_hu:.0f}, outside the range {MEDIAN_BRAIN_HU[0]:g} to "
        f"{MEDIAN_BRAIN_HU[1]:g}. The rescale may be wrong."
    )


def _check_raster_window(scan: Scan, anatomy: Anatomy) -> str | None:
    """In a bone window, soft tissue is almost uniform and little of the skull saturates."""
    hu = sample_pixel_pairs(scan)[0][anatomy.thumbnails.slice_indices]
    soft, bright = hu[select_range(hu, (0, 45))], hu[hu >= 45]
    if len(soft) < 0.1 * hu.size or not len(bright):
        return None
    if np.mean(np.abs(soft - np.median(soft)) < 1.5) > 0.5 and np.mean(bright >= MIN_BONE_HU) < 0.5:
        return f"The images are not in a {scan.picture_window} window: soft tissue is uniform, as in a bone window."
    return None
