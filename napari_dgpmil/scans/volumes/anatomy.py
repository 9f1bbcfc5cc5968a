"""Estimate a head's orientation from its voxels, to check an affine or to replace a missing one.

Every function reads a subsampled volume and returns an estimate only if the evidence is strong.
"""

from typing import NamedTuple

import numpy as np

SAMPLE_SIZE = 64  # approximate voxel count along each axis of a subsampled volume
MIN_SLICE_COUNT = 8  # Fewer slices give unreliable estimates.
SOFT_TISSUE_HU = (10, 75)  # excludes padding, the table, and the limits of a clipped brain window
MIN_CUT_FRACTION, MAX_TAPERED_FRACTION = 0.3, 0.2  # area of an end plane, relative to the largest plane


class HeadShape(NamedTuple):
    """Moments of the head in a (slices, rows, columns) volume. The comments give typical upright values."""

    length: float  # of the largest slice, along its longer side, in units of `pixel_size`
    slice_fraction: float  # of the slices that show the head
    elongation: float  # row extent / column extent: 0.96 to 1.36
    cavity_offsets: np.ndarray  # (2,) of air and fat, along rows and columns: -0.04 to 0, and near 0
    skewness: np.ndarray  # (2,) along rows and columns; the face is narrower: mostly below 0, and near 0
    end_area_ratio: float  # first slice / last slice: mostly above 1
    cavity_gradient: float  # fraction of air and fat in the lowest third minus the highest third: 0.04 to 0.18


def subsample_volume(volume: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a copy of `volume` with about SAMPLE_SIZE voxels along each axis, and the (3,) strides."""
    strides = np.maximum(np.array(volume.shape) // SAMPLE_SIZE, 1)
    return np.ascontiguousarray(volume[tuple(slice(None, None, stride) for stride in strides)]), strides


def can_estimate_orientation(shape: tuple[int, ...]) -> bool:
    """Return whether a volume of `shape`, in any axis order, has enough voxels for the estimates."""
    shortest, median, _ = sorted(shape)
    return shortest >= MIN_SLICE_COUNT and median >= SAMPLE_SIZE


def find_slice_axis(sample: np.ndarray, stated_axis: int | None = None) -> int | None:
    """Return the inferior-superior axis of `sample`, or None if it is unclear.

    A scan cuts through the neck or the brain along that axis; along the others, the head tapers to nothing.
    A `stated_axis` is overruled only if the head tapers at both of its ends.
    """
    is_soft = (sample > SOFT_TISSUE_HU[0]) & (sample < SOFT_TISSUE_HU[1])
    if not is_soft.any():
        return None
    end_fractions = np.zeros(3)
    for axis in range(3):
        areas = np.moveaxis(is_soft, axis, 0).sum(axis=(1, 2))
        end_fractions[axis] = areas[areas > 0.05 * areas.max()][[0, -1]].max() / areas.max()
    if stated_axis is not None and end_fractions[stated_axis] > MAX_TAPERED_FRACTION:
        return stated_axis
    _, second, largest = np.sort(end_fractions)
    return int(end_fractions.argmax()) if largest >= max(MIN_CUT_FRACTION, 2 * second) else None


def measure_head_shape(sample: np.ndarray, pixel_size: np.ndarray) -> HeadShape | None:
    """Measure the (slices, rows, columns) `sample`, whose pixels have the (2,) `pixel_size`. None without a head."""
    head_mask = np.stack([_compute_head_mask(image) for image in sample])
    areas = head_mask.sum(axis=(1, 2))
    if areas.max() < 50:
        return None
    has_head = areas > 0.02 * areas.max()
    head_mask, areas = head_mask[has_head], areas[has_head]
    is_cavity = sample[has_head][head_mask] <= 0
    slice_indices, *pixel_indices = np.nonzero(head_mask)
    centroids = np.array([np.bincount(slice_indices, indices) / areas for indices in pixel_indices])
    offsets = (pixel_indices - centroids[:, slice_indices]) * pixel_size[:, None]  # (2, voxels)
    offsets /= np.sqrt((offsets**2).sum(axis=0).mean())
    wide_offsets = offsets[:, (areas > 0.6 * areas.max())[slice_indices]]
    cavity_fractions, third = np.bincount(slice_indices, is_cavity) / areas, max(1, len(areas) // 3)
    largest_mask = head_mask[areas.argmax()]
    return HeadShape(
        length=float((pixel_size * [largest_mask.any(axis=1).sum(), largest_mask.any(axis=0).sum()]).max()),
        slice_fraction=float(has_head.mean()),
        elongation=float(np.divide(*wide_offsets.std(axis=1))),
        cavity_offsets=(offsets * is_cavity).mean(axis=1),
        skewness=(wide_offsets * wide_offsets * wide_offsets).mean(axis=1),
        end_area_ratio=float(areas[0] / areas[-1]),
        cavity_gradient=float(cavity_fractions[:third].mean() - cavity_fractions[-third:].mean()),
    )


def find_orientation_errors(head: HeadShape, is_stated: bool) -> tuple[bool, bool, bool]:
    """Return whether the slices run from superior to inferior, are transposed, and have posterior first.

    The last refers to the image after the transpose. If `is_stated`, the input claims to be upright, and
    stronger evidence is required.
    """
    is_inverted_dome = head.end_area_ratio < (0.42 if is_stated else 0.7) and head.cavity_gradient < -0.03
    is_descending = is_inverted_dome or head.cavity_gradient < -0.1
    row_offset, column_offset = np.abs(head.cavity_offsets)
    is_transposed = head.elongation < 0.95 and column_offset > max(row_offset, 0.005)
    if not is_stated:
        is_transposed = is_transposed or head.elongation < 0.9
    cavity_offset, skewness = head.cavity_offsets[int(is_transposed)], head.skewness[int(is_transposed)]
    is_reversed = cavity_offset > 0.009 and skewness > 0 if is_stated and not is_transposed else cavity_offset > 0.003
    return is_descending, bool(is_transposed), bool(is_reversed)


def _compute_head_mask(image: np.ndarray) -> np.ndarray:
    """Return the orthogonal convex hull of the solid regions of `image` that contain soft tissue."""
    import cv2

    # An opening with a 2 × 2 kernel removes the head holder. The opposite anchors cancel the kernel's shift.
    kernel = np.ones((2, 2), np.uint8)
    eroded = cv2.erode((image > SOFT_TISSUE_HU[0]).astype(np.uint8), kernel, anchor=(0, 0))
    solid = cv2.dilate(eroded, kernel, anchor=(1, 1))
    labels = cv2.connectedComponents(solid)[1].astype(np.intp)
    soft_counts = np.bincount(labels.ravel(), (solid & (image < SOFT_TISSUE_HU[1])).ravel())
    tissue = (soft_counts > 0.1 * np.bincount(labels.ravel()))[labels]
    mask = np.ones(image.shape, bool)
    for axis in range(2):
        mask &= np.logical_or.accumulate(tissue, axis)
        mask &= np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis)
    return mask
