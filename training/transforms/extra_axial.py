"""Synthetic epidural and subdural hemorrhage on real negative slices.

The public masks that the encoder trains on come from stroke patients, and hold almost no blood against the skull.
Images are (size, size) float32 in the brain window, from 0 to 1. Lengths are fractions of the size (about 190 mm).
"""

import cv2
import numpy as np

from .augmentation import BONE_LEVEL

MIN_LESION_FRACTION = 5e-4  # of the image's pixels


def add_extra_axial_hemorrhage(image: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray] | None:
    """Return `image` with a lens or crescent of blood, and its mask from 0 to 1. None if no lesion fits."""
    cavity = _find_cranial_cavity(image)
    if cavity is None:
        return None
    size = len(image)
    depth = _blur(cv2.distanceTransform(cavity, cv2.DIST_L2, 3), 0.8) / size
    coordinates: np.ndarray = np.indices(image.shape, np.float32) / size
    rows, columns = coordinates
    anchor = tuple(rng.choice(np.argwhere((depth > 0.002) & (depth < 0.01))))
    # At the skull base and the vertex, a thin crescent would look like the partial volume of bone.
    is_convex = cavity.sum() > 0.93 * cv2.contourArea(cv2.convexHull(cv2.findNonZero(cavity)))
    is_epidural = rng.random() < 0.45 or not is_convex or cavity.mean() < 0.2
    half_length = float(cavity.mean()) ** 0.5 * (rng.uniform(0.09, 0.36) if is_epidural else rng.uniform(0.25, 0.75))
    max_thickness = half_length * rng.uniform(0.2, 0.6) if is_epidural else rng.uniform(0.012, 0.055)
    profile = 1 - ((rows - rows[anchor]) ** 2 + (columns - columns[anchor]) ** 2) / half_length**2
    irregularity = 1 + (0.05 if is_epidural else 0.15) * _sample_smooth_noise(rng, 14, size)
    thickness = max_thickness * profile.clip(0, 1) ** (1 if is_epidural else 0.7) * irregularity

    inside = (cv2.dilate(cavity, np.ones((3, 3), np.uint8)) > 0) & (image < BONE_LEVEL)
    mask = (((thickness - depth) * size + 1).clip(0, 1) * (thickness * size - 1).clip(0, 1)) * inside
    if mask.mean() < MIN_LESION_FRACTION:
        return None

    # Mass effect: displace the brain towards its centroid, and leave the skull where it is.
    row_offset, column_offset = rows - rows[cavity > 0].mean(), columns - columns[cavity > 0].mean()
    displacement = np.minimum(_blur(thickness, 4) * np.exp(-depth / 0.18), (depth - 0.012).clip(0))
    scale = displacement / (np.hypot(row_offset, column_offset) + 0.08)
    source_pixels = (columns + column_offset * scale) * size, (rows + row_offset * scale) * size
    displaced = cv2.remap(image, *source_pixels, cv2.INTER_CUBIC)

    # Blood keeps the slice's own noise and the bright edge of its bone.
    heterogeneity = 1 + rng.uniform(0.03, 0.25) * _sample_smooth_noise(rng, int(rng.integers(12, 56)), size)
    noise = (displaced - _blur(displaced, 1.2)).clip(-0.04, 0.04)
    blood = np.median(image[cavity > 0]) + rng.uniform(0.14, 0.45) * heterogeneity + noise
    blood = np.where((depth < 0.01) | (displaced > 0.85), np.maximum(blood, displaced), blood)
    alpha = _blur(mask, rng.uniform(0.5, 1.6)) * inside
    return (displaced + alpha * (blood - displaced)).clip(0, 1), mask


def _find_cranial_cavity(image: np.ndarray) -> np.ndarray | None:
    """Return the uint8 mask of the largest soft-tissue region, or None if it is small or not enclosed by bone."""
    soft_tissue = ((image < BONE_LEVEL) & (_blur(image, 2) > 0.06)).astype(np.uint8)
    opened = cv2.morphologyEx(soft_tissue, cv2.MORPH_OPEN, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (9, 9)))
    contours = cv2.findContours(opened, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)[0]
    for contour in sorted(contours, key=cv2.contourArea, reverse=True)[:3]:  # A thick scalp encloses the skull.
        cavity = cv2.drawContours(np.zeros_like(opened), [contour], 0, 1, cv2.FILLED)
        wall = cv2.dilate(cavity, np.ones((5, 5), np.uint8)) > cavity
        is_enclosed = wall.any() and (image[wall] > 0.85).mean() > 0.72
        if cavity.mean() > 0.06 and is_enclosed and (image[cavity > 0] > BONE_LEVEL).mean() < 0.04:
            return cavity
    return None


def _sample_smooth_noise(rng: np.random.Generator, control_point_count: int, size: int) -> np.ndarray:
    coarse = rng.standard_normal((control_point_count, control_point_count), np.float32)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)


def _blur(image: np.ndarray, sigma_pixels: float) -> np.ndarray:
    return cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma_pixels)
