"""Segmentation of thumbnails by thresholds and morphology. No model is involved."""

from dataclasses import dataclass

import cv2
import numpy as np

from .clipping import MAX_PURE_AIR_HU, ValueRange
from .thumbnails import Thumbnails

MIN_TISSUE_HU = 0.0
MIN_BODY_HU = -300.0  # includes fat
SOFT_TISSUE_HU = (-8.0, 86.0)  # CSF, brain, blood and muscle
PARENCHYMA_HU = (8.0, 65.0)
MIN_BONE_HU = 87.0  # just below saturation in the brain window
MIN_REGION_PIXEL_COUNT = 75
MIN_REGION_FRACTION = 0.4  # of the largest enclosed region; an arm between the skull and the head holder is smaller
MAX_HEAD_WIDTH_MM, MAX_ARM_RADIUS_MM = 280.0, 55.0
# Fractions of a region's outline that must border bone. The lower one allows for a craniectomy. In a wider body
# (a torso, or a head with a wrong pixel size), ribs around the liver reach it, so the higher one applies.
MIN_ENCLOSURE, MIN_WIDE_BODY_ENCLOSURE = 0.5, 0.85
MIN_WIDE_BODY_BRAIN_FRACTION = 0.2  # of the body's cross-section
NEIGHBORHOOD = np.ones((3, 3), np.uint8)
_DISK = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))


@dataclass(frozen=True, eq=False)
class Tissues:
    """Masks are bool and shaped like `Thumbnails.hu`; measurements are (samples,)."""

    soft: np.ndarray
    bone: np.ndarray
    enclosed: np.ndarray  # soft tissue enclosed by bone: candidate brain
    parenchyma_cm2: np.ndarray  # the part of `enclosed` that has the density of brain
    tissue_cm2: np.ndarray  # denser than water
    body_outlines: list[np.ndarray | None]  # OpenCV contour of the largest solid region
    body_width_mm: np.ndarray  # the longer side of that region, without arms


def segment_tissues(thumbnails: Thumbnails, value_range: ValueRange) -> Tissues:
    """Segment each of `thumbnails`, which come from a scan whose values span `value_range`."""
    hu = thumbnails.hu
    bone = hu >= MIN_BONE_HU
    soft = np.stack([cv2.medianBlur(mask.view(np.uint8), 3) > 0 for mask in select_range(hu, SOFT_TISSUE_HU)]) & ~bone
    body = hu > (max(MIN_BODY_HU, min(value_range.low, SOFT_TISSUE_HU[0])) if value_range.has_floor else MIN_BODY_HU)
    enclosed, widths_mm = np.zeros_like(bone), np.zeros(len(hu))
    outlines = [max(find_solid_outlines(mask), key=cv2.contourArea, default=None) for mask in body]
    for index, outline in enumerate(outlines):
        if outline is None:
            continue
        widths_mm[index] = _measure_width_mm(outline, thumbnails)
        limits: tuple[float, float] = MIN_ENCLOSURE, MIN_REGION_PIXEL_COUNT
        if widths_mm[index] > MAX_HEAD_WIDTH_MM:
            limits = MIN_WIDE_BODY_ENCLOSURE, MIN_WIDE_BODY_BRAIN_FRACTION * cv2.contourArea(outline)
        enclosed[index] = _find_enclosed_regions(soft[index], bone[index], *limits)
    parenchyma_cm2 = thumbnails.compute_areas_cm2(enclosed & select_range(hu, PARENCHYMA_HU))
    tissue_cm2 = thumbnails.compute_areas_cm2(hu > MIN_TISSUE_HU)
    return Tissues(soft, bone, enclosed, parenchyma_cm2, tissue_cm2, outlines, widths_mm)


def find_enclosed_air(thumbnails: Thumbnails, tissues: Tissues) -> np.ndarray:
    """Return the masks of the air within the convex hull of the body: sinuses, airways or lungs."""
    hulls = np.zeros(thumbnails.hu.shape, np.uint8)
    for hull, outline in zip(hulls, tissues.body_outlines, strict=True):
        if outline is not None:
            cv2.fillConvexPoly(hull, cv2.convexHull(outline), 1)
    return hulls.view(bool) & (thumbnails.hu < MAX_PURE_AIR_HU)


def select_range(hu: np.ndarray, limits_hu: tuple[float, float]) -> np.ndarray:
    """Return the mask of the values of `hu` that lie strictly between `limits_hu`."""
    return (hu > limits_hu[0]) & (hu < limits_hu[1])


def remove_thin_structures(mask: np.ndarray) -> np.ndarray:
    """Return the parts of a thumbnail's `mask` that are at least 10 mm thick: no scalp, no head holder."""
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, _DISK).view(bool)


def find_solid_outlines(mask: np.ndarray) -> list[np.ndarray]:
    """Return the outer contours of `remove_thin_structures(mask)`, including regions within holes."""
    solid = remove_thin_structures(mask).view(np.uint8)
    outlines, hierarchy = cv2.findContours(solid, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    return [outline for index, outline in enumerate(outlines) if hierarchy[0, index, 3] < 0]


def _measure_width_mm(outline: np.ndarray, thumbnails: Thumbnails) -> float:
    """Return the longer side of the region within `outline`, without arms that touch it."""
    pixel_mm = float(thumbnails.spacing_mm.mean())
    if (width_mm := max(cv2.boundingRect(outline)[2:]) * pixel_mm) <= MAX_HEAD_WIDTH_MM:
        return width_mm
    region = cv2.drawContours(np.zeros(thumbnails.hu.shape[1:], np.uint8), [outline], 0, 1, cv2.FILLED)
    core = cv2.distanceTransform(region, cv2.DIST_L2, 3) * pixel_mm > MAX_ARM_RADIUS_MM
    core_sizes = cv2.connectedComponentsWithStats(core.view(np.uint8))[2][1:, 2:4]
    return min(width_mm, core_sizes.max(initial=0) * pixel_mm + 2 * MAX_ARM_RADIUS_MM)


def _find_enclosed_regions(soft: np.ndarray, bone: np.ndarray, min_enclosure: float, min_area: float) -> np.ndarray:
    borders_bone, regions = cv2.dilate(bone.view(np.uint8), NEIGHBORHOOD), np.zeros(soft.shape, np.uint8)
    for outline in sorted(find_solid_outlines(soft), key=cv2.contourArea, reverse=True):
        area, (columns, rows) = cv2.contourArea(outline), outline[:, 0].T
        if area > min_area and borders_bone[rows, columns].mean() >= min_enclosure:
            cv2.drawContours(regions, [outline], 0, 1, cv2.FILLED)
            min_area = max(min_area, MIN_REGION_FRACTION * area)
    return regions.view(bool)
