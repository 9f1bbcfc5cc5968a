"""The head's midsagittal plane: the mirror plane under which the skull best overlaps itself.

Points are in mm along the scan's own (slice normal, row, column) axes, without the shear of a gantry tilt.
A plane is (turn, lean, offset): its rotation within the slices and towards the slice normal, in degrees, and its
distance from the center of the brain, in mm.
"""

from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from napari_dgpmil.scans import Scan

from .anatomy import Anatomy, measure_anatomy
from .slabs import compute_slice_positions_mm
from .thumbnails import get_spacing_mm

POINT_COUNT, COARSE_POINT_STRIDE = 600, 4
SKULL_BASE_SAMPLE_COUNT = 3  # below the brain; the base constrains the lean, which the round vault does not
MIN_LEAN_SPAN_MM = 60.0  # a shorter stack is assumed not to lean
COARSE_PLANES = np.array(list(product(range(-48, 49, 6), range(-27, 28, 9), (-5, 0, 5))), np.float32)
# The best coarse planes are refined on a grid around each: (number of planes kept, step in degrees and mm).
REFINEMENT_STAGES = ((5, 3.0), (2, 2.0), (1, 1.0))
NEIGHBOR_STEPS = np.array(list(product((0, -1, 1), repeat=3)), np.float32)


class Midline(NamedTuple):
    """A line on each slice. Coordinates are (row, column) in mm from the slice's first pixel."""

    normal: np.ndarray  # (2,) unit vector towards the patient's left
    offsets_mm: np.ndarray  # (slices,) `normal @ point` for the points on the line


class _Skull:
    """The bone of a scan as points, and as a smooth volume in which to look up their mirror images."""

    def __init__(self, anatomy: Anatomy, samples: np.ndarray, bone: np.ndarray, origins_mm: np.ndarray) -> None:
        """`bone` is the mask on the thumbnails `samples`, and `origins_mm` is the first pixel of each thumbnail."""
        self._origins_mm = origins_mm[samples].astype(np.float32)
        self._spacing_mm = anatomy.thumbnails.spacing_mm.astype(np.float32)
        heights_mm = self._origins_mm[:, 0] - self._origins_mm[0, 0]
        midpoints_mm = (heights_mm[:-1] + heights_mm[1:]) / 2
        self._sample_of_millimeter = np.searchsorted(midpoints_mm, np.arange(heights_mm[-1] + 1))
        self._density = np.stack([cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1.2) for image in bone])
        self._points_mm = self._sample_points(bone)
        interior = self._sample_points(anatomy.brain.masks[samples]) if anatomy.brain else self._points_mm
        self.center_mm = interior.mean(axis=0)

    def score_planes(self, planes: np.ndarray, point_stride: int = 1) -> np.ndarray:
        """Return the mean density at the mirror images of the points, for each of the (n, 3) `planes`."""
        normals, points_mm = _compute_normal(*planes.T[:2]), self._points_mm[::point_stride].T
        distances_mm = normals.T @ (points_mm - self.center_mm[:, None]) - planes[:, 2:]
        heights_mm, *in_plane_mm = points_mm[:, None] - 2 * distances_mm * normals[:, :, None]
        samples = self._sample_of_millimeter.take((heights_mm - self._origins_mm[0, 0] + 0.5).astype(int), mode="clip")
        rows, columns = (
            ((values_mm - self._origins_mm[:, axis].take(samples)) / self._spacing_mm[axis - 1] + 0.5).astype(int)
            for axis, values_mm in enumerate(in_plane_mm, start=1)
        )
        indices = np.ravel_multi_index((samples, rows, columns), self._density.shape, mode="clip")
        return self._density.take(indices).mean(axis=1)

    def _sample_points(self, mask: np.ndarray) -> np.ndarray:
        indices = np.flatnonzero(mask)
        indices = indices[np.linspace(0, len(indices) - 1, min(len(indices), POINT_COUNT)).astype(int)]
        voxels = np.transpose(np.unravel_index(indices, mask.shape))
        return (self._origins_mm[voxels[:, 0]] + voxels * [0, *self._spacing_mm]).astype(np.float32)


def find_midline(scan: Scan) -> Midline | None:
    """Return the midline of `scan`, or None if it shows no bone."""
    anatomy = measure_anatomy(scan)
    samples = np.arange(len(anatomy.thumbnails.hu))
    if brain := anatomy.brain:
        samples = samples[max(brain.first - SKULL_BASE_SAMPLE_COUNT, 0) : brain.last + 2]
    bone = np.zeros((len(samples), *anatomy.tissues.bone.shape[1:]), np.uint8)
    for image, sample in zip(bone, samples, strict=True):
        if (outline := anatomy.tissues.body_outlines[sample]) is not None:  # It excludes the head holder.
            cv2.fillConvexPoly(image, cv2.convexHull(outline), 1)
    if not (bone := bone.view(bool) & anatomy.tissues.bone[samples]).any():
        return None

    shifts_mm = scan.geometry.origins_mm @ scan.geometry.axes.T if scan.geometry else np.zeros((len(scan.hu), 2))
    origins_mm = np.column_stack([compute_slice_positions_mm(scan), shifts_mm])
    half_pixel_mm = (anatomy.thumbnails.spacing_mm - get_spacing_mm(scan)) / 2
    thumbnail_origins_mm = origins_mm[anatomy.thumbnails.slice_indices] + [0, *half_pixel_mm]
    skull = _Skull(anatomy, samples, bone, thumbnail_origins_mm)
    degrees_of_freedom = np.array([True, np.ptp(thumbnail_origins_mm[samples, 0]) >= MIN_LEAN_SPAN_MM, True])

    planes = np.unique(COARSE_PLANES * degrees_of_freedom, axis=0)
    scores = skull.score_planes(planes, COARSE_POINT_STRIDE)
    for kept_count, step in REFINEMENT_STAGES:
        best_planes = planes[np.argsort(-scores)[:kept_count], None]
        planes = np.unique((best_planes + step * NEIGHBOR_STEPS * degrees_of_freedom).reshape(-1, 3), axis=0)
        scores = skull.score_planes(planes)
    turn, lean, offset = planes[scores.argmax()]
    normal = _compute_normal(turn, lean)
    in_plane_length = np.hypot(*normal[1:])
    return Midline(normal[1:] / in_plane_length, (offset + (skull.center_mm - origins_mm) @ normal) / in_plane_length)


def _compute_normal(turn: np.ndarray, lean: np.ndarray) -> np.ndarray:
    """Return (3, ...) unit vectors for the angles `turn` and `lean`, in degrees."""
    turn, lean = np.radians(turn), np.radians(lean)
    return np.array([np.sin(lean), np.cos(lean) * np.sin(turn), np.cos(lean) * np.cos(turn)])
