"""The square of a slice that the encoder sees. A box is (top, left, height, width) in the scan's pixels."""

import cv2
import numpy as np

from napari_dgpmil.inference.image_ops import Image, download
from napari_dgpmil.scans import Scan

from .anatomy import Anatomy
from .thumbnails import get_spacing_mm
from .tissues import MIN_BONE_HU, MIN_TISSUE_HU, NEIGHBORHOOD, remove_thin_structures

# The smallest box, which keeps the vertex from being magnified. The fraction is of the field of view.
MIN_BOX_MM, MIN_BOX_FRACTION = 180.0, 0.72
MIN_PART_FRACTION = 0.2  # of the largest part of the head on a slice
TISSUE_BOX_SCALE = 1.03
SKULL_BOX_SCALE = 4.25  # in standard deviations of the skull's area; an ellipse spans 4
MIN_GATE_BRAIN_CM2, GATE_MARGIN_MM = 80.0, 30.0
MAX_HEAD_HALF_WIDTH_MM = 105.0  # the gate where less brain is seen


def compute_tissue_box(hu: Image, scan: Scan) -> np.ndarray:
    """Return an integer box around all solid tissue in `hu`, a slab of `scan`."""
    shape, spacing_mm = np.array(hu.shape), get_spacing_mm(scan) if scan.geometry else np.ones(2)
    stride = max(1, min(hu.shape) // 128)
    is_tissue = download(hu[::stride, ::stride] > MIN_TISSUE_HU)
    solid = cv2.morphologyEx(is_tissue.view(np.uint8), cv2.MORPH_CLOSE, NEIGHBORHOOD)
    solid = cv2.morphologyEx(solid, cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    parts = cv2.connectedComponentsWithStats(solid)[2][1:]  # left, top, width, height, area
    center, side_mm = (
        shape / 2,
        min(MIN_BOX_FRACTION * (shape * spacing_mm).max(), MIN_BOX_MM if scan.geometry else np.inf),
    )
    if len(parts):
        parts = parts[parts[:, 4] >= MIN_PART_FRACTION * parts[:, 4].max()]
        low = parts[:, [1, 0]].min(axis=0) * stride
        high = (parts[:, [1, 0]] + parts[:, [3, 2]]).max(axis=0) * stride
        center, side_mm = (low + high) / 2, max(side_mm, TISSUE_BOX_SCALE * ((high - low) * spacing_mm).max())
    size = np.ceil(side_mm / spacing_mm)
    return np.r_[np.rint(center - size / 2), size]


def compute_head_gate(anatomy: Anatomy) -> np.ndarray:
    """Return the mask of the thumbnail pixels that can belong to the skull on any slice. Raised arms lie outside it."""
    brain, thumbnails = anatomy.brain, anatomy.thumbnails
    if brain is None or brain.areas_cm2[brain.widest] < MIN_GATE_BRAIN_CM2:
        outlines = [outline for outline in anatomy.tissues.body_outlines if outline is not None]
        columns = np.indices(thumbnails.hu.shape[1:])[1]
        middle = max(outlines, key=cv2.contourArea)[:, 0, 0].mean() if outlines else columns.mean()
        return np.abs(columns - middle) * thumbnails.spacing_mm[1] <= MAX_HEAD_HALF_WIDTH_MM
    footprint = anatomy.tissues.enclosed[brain.first : brain.last + 1].any(axis=0)
    distance_px = cv2.distanceTransform((~footprint).view(np.uint8), cv2.DIST_L2, 3)
    return distance_px * thumbnails.spacing_mm.mean() <= GATE_MARGIN_MM


def compute_skull_box(thumbnail: np.ndarray, gate: np.ndarray, brain_mask: np.ndarray, scan: Scan) -> np.ndarray:
    """Return a sub-pixel box around the skull, from the moments of its convex hull.

    Unlike a bounding box, it varies continuously with the pixel size and position of the head.

    Args:
        thumbnail: A slab of `scan`, downscaled like its thumbnails.
        gate: From `compute_head_gate`.
        brain_mask: Also kept within the box, since a craniectomy leaves brain outside the hull of the bone.
        scan: Supplies the spacing and the shape.
    """
    spacing_mm = get_spacing_mm(scan)
    field_of_view_mm = spacing_mm * scan.hu.shape[1:]
    side_mm = MIN_BOX_MM if scan.geometry else MIN_BOX_FRACTION * field_of_view_mm.max()
    hull = _find_skull_hull(thumbnail, gate, brain_mask)
    center_mm, moments = field_of_view_mm / 2, cv2.moments(hull)
    if area := moments["m00"]:
        pixel_mm = field_of_view_mm / thumbnail.shape
        center_mm = (np.array([moments["m01"], moments["m10"]]) / area + 0.5) * pixel_mm
        deviation_mm = np.sqrt(np.array([moments["mu02"], moments["mu20"]]) / area) * pixel_mm
        low_mm, high_mm = hull[:, 0, ::-1].min(axis=0) * pixel_mm, (hull[:, 0, ::-1].max(axis=0) + 1) * pixel_mm
        side_mm = max(side_mm, SKULL_BOX_SCALE * deviation_mm.max(), (high_mm - low_mm).max())
        center_mm = center_mm.clip(high_mm - side_mm / 2, low_mm + side_mm / 2)
    return np.r_[(center_mm - side_mm / 2) / spacing_mm, side_mm / spacing_mm]


def _find_skull_hull(thumbnail: np.ndarray, gate: np.ndarray, brain_mask: np.ndarray) -> np.ndarray:
    """Return an OpenCV contour around the bone of the head, or around the scalp on a slice above the skull."""
    tissue = cv2.morphologyEx((thumbnail > MIN_TISSUE_HU).view(np.uint8), cv2.MORPH_CLOSE, NEIGHBORHOOD)
    head = remove_thin_structures(tissue.view(bool)) & gate
    skull = head & (thumbnail >= MIN_BONE_HU)
    part_count, labels = cv2.connectedComponents(head.view(np.uint8))
    if part_count > 2 and skull.any():
        bone_counts = np.bincount(labels[skull], minlength=part_count)
        skull &= (bone_counts >= MIN_PART_FRACTION * bone_counts.max())[labels]
    outlines, _ = cv2.findContours(
        (skull | brain_mask if skull.any() else head).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    return cv2.convexHull(np.concatenate(outlines)) if outlines else np.zeros((1, 1, 2), np.int32)
