"""Checks that the shape and pose of the head agree with the geometry that the file states."""

from dataclasses import replace

import numpy as np

from napari_dgpmil.scans import Scan

from .anatomy import Anatomy, Brain
from .tissues import MIN_TISSUE_HU, find_enclosed_air

MAX_BRAIN_LENGTH_MM = 240.0
MIN_HEIGHT_RATIO, MAX_HEIGHT_RATIO = 0.4, 1.3  # of a whole brain's height to its length; measured: 0.6 to 0.9
MIN_NECK_FRACTION = 0.55  # of the head's cross-section at the widest slice
NEIGHBORHOOD_RADIUS, MIN_BASE_OFFSET = 3.6, 0.35  # in standard deviations of the brain's coordinates
MAX_AXIAL_ANGLE = 62.0  # degrees; measured: up to 41 on axial stacks, from 73 on coronal and sagittal ones
MIN_FACE_OFFSET_MM, MAX_FACE_ANGLE = 20.0, 75.0
MIN_FACIAL_AIR_CM2 = 20.0  # summed over the samples


def is_non_axial(anatomy: Anatomy, brain: Brain) -> bool:
    """Return whether the skull base lies beside `brain` within the slices, instead of along the slice axis."""
    tissue_cm2 = anatomy.tissues.tissue_cm2
    beyond_brain_cm2 = tissue_cm2.take([brain.first - 2, brain.last + 2], mode="clip")
    if any(brain.is_cut) or beyond_brain_cm2.max() > MIN_NECK_FRACTION * tissue_cm2[brain.widest]:
        return False
    offset = _compute_base_offset(anatomy, brain)
    in_plane = np.hypot(*offset[1:])
    return bool(in_plane >= MIN_BASE_OFFSET and np.degrees(np.arctan2(in_plane, abs(offset[0]))) > MAX_AXIAL_ANGLE)


def discard_contradicted_geometry(scan: Scan, anatomy: Anatomy, brain: Brain) -> Scan:
    """Return `scan`, with a caution and without its voxel size or orientation if `brain` contradicts them."""
    if scan.geometry is None:
        return scan
    if scan.is_calibrated and (size := _find_implausible_size(anatomy, brain)):
        caution = (
            f"The stated voxel size (PixelSpacing, slice positions or affine) makes the brain {size}, which is "
            "implausible. The geometry is treated as unknown: no volume or side is reported."
        )
        return replace(scan, geometry=None, cautions=(*scan.cautions, caution))
    if scan.geometry.oriented and (pose := _find_implausible_pose(anatomy, brain)):
        caution = (
            f"The stated orientation (ImageOrientationPatient or affine) contradicts the anatomy: {pose}. "
            "The orientation is treated as unknown: no side is reported."
        )
        return replace(scan, geometry=replace(scan.geometry, oriented=False), cautions=(*scan.cautions, caution))
    return scan


def _find_implausible_size(anatomy: Anatomy, brain: Brain) -> str | None:
    thumbnails = anatomy.thumbnails
    length_mm = (np.ptp(np.argwhere(brain.masks[brain.widest]), axis=0) * thumbnails.spacing_mm).max()
    height_mm = thumbnails.positions_mm[brain.last] - thumbnails.positions_mm[brain.first]
    min_ratio = 0 if any(brain.is_cut) else MIN_HEIGHT_RATIO
    if length_mm <= MAX_BRAIN_LENGTH_MM and min_ratio <= height_mm / length_mm <= MAX_HEIGHT_RATIO:
        return None
    return f"{length_mm:.0f} mm long and {height_mm:.0f} mm high"


def _find_implausible_pose(anatomy: Anatomy, brain: Brain) -> str | None:
    if any(brain.is_cut):
        return None
    if _compute_base_offset(anatomy, brain)[0] > MIN_BASE_OFFSET:
        return "the skull base is above the brain"
    posterior, left = _compute_face_offset_mm(anatomy, brain)
    angle = np.degrees(np.arctan2(abs(left), -posterior))
    if np.hypot(posterior, left) > MIN_FACE_OFFSET_MM and angle > MAX_FACE_ANGLE:
        return f"the face points {angle:.0f}° away from anterior"
    return None


def _compute_base_offset(anatomy: Anatomy, brain: Brain) -> np.ndarray:
    """Return the (slice, row, column) offset from the brain to the tissue around it, in standard deviations."""
    center, deviation = _compute_moments(brain.masks)
    region = tuple(
        slice(max(int(middle - radius), 0), int(middle + radius) + 1)
        for middle, radius in zip(center, NEIGHBORHOOD_RADIUS * deviation, strict=True)
    )
    tissue = np.zeros_like(brain.masks)
    tissue[region] = anatomy.thumbnails.hu[region] > MIN_TISSUE_HU
    return (_compute_moments(tissue & ~brain.masks)[0] - center) / np.maximum(deviation, 1)


def _compute_face_offset_mm(anatomy: Anatomy, brain: Brain) -> np.ndarray:
    """Return the (row, column) offset from the brain to the sinuses and airways, or zeros if there are none."""
    air = find_enclosed_air(anatomy.thumbnails, anatomy.tissues)[max(brain.first - 3, 0) : brain.widest]
    if anatomy.thumbnails.compute_areas_cm2(air).sum() < MIN_FACIAL_AIR_CM2:
        return np.zeros(2)
    offset = _compute_moments(air)[0] - _compute_moments(brain.masks)[0]
    return offset[1:] * anatomy.thumbnails.spacing_mm


def _compute_moments(masks: np.ndarray) -> np.ndarray:
    """Return (2, 3): the mean and standard deviation of the indices of `masks`, or zeros if it is empty."""
    moments = np.zeros((2, 3))
    if masks.any():
        projection = masks.view(np.uint8).sum(axis=0, dtype=np.uint16)
        profiles = np.array([np.count_nonzero(mask) for mask in masks]), projection.sum(axis=1), projection.sum(axis=0)
        for axis, counts in enumerate(profiles):
            mean = np.average(indices := np.arange(len(counts)), weights=counts)
            moments[:, axis] = mean, np.sqrt(np.average((indices - mean) ** 2, weights=counts))
    return moments
