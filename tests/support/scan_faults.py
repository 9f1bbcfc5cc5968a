"""Faults applied to a whole head in Hounsfield units, each with the outcome that validation must give.

The cases run on the phantom and on every real head.
"""

import re
from dataclasses import replace

import cv2
import numpy as np
from scipy import ndimage

from napari_dgpmil.detection.anatomy import measure_anatomy
from napari_dgpmil.detection.validation import validate_scan
from napari_dgpmil.scans import Geometry, Scan
from support.phantom import select_slices

AXIAL_AXES = np.array([[0.0, 1, 0], [1, 0, 0]])


def build_scan(hu, spacing_mm, thickness_mm=None):
    """Return an oriented scan of `hu` with the (slice, row, column) `spacing_mm`."""
    origins_mm = np.outer(np.arange(len(hu)), (0, 0, spacing_mm[0]))
    return Scan(np.array(hu, np.float32), "test", Geometry(origins_mm, AXIAL_AXES, tuple(spacing_mm[1:]), thickness_mm))


def get_voxel_size_mm(scan):
    return np.array([np.diff(scan.geometry.positions_mm).mean(), *scan.geometry.spacing_mm])


def map_values(scan, function):
    return replace(scan, hu=np.array(function(scan.hu), np.float32))


def scale_voxels(scan, factors):
    return build_scan(scan.hu, get_voxel_size_mm(scan) * factors)


def select_level(scan, low, high):
    """Return the mask of the slices between the fractions `low` and `high` of the brain's height."""
    anatomy = measure_anatomy(scan)
    positions_mm = scan.geometry.positions_mm
    bottom_mm, top_mm = positions_mm[anatomy.thumbnails.slice_indices[[anatomy.brain.first, anatomy.brain.last]]]
    levels = (positions_mm - bottom_mm) / (top_mm - bottom_mm)
    return (levels >= low) & (levels <= high)


def fill_level(scan, low, high, value, rows=slice(None)):
    hu = scan.hu.copy()
    hu[select_level(scan, low, high), rows] = value
    return replace(scan, hu=hu)


def keep_slices(scan, slice_mask):
    geometry = scan.geometry
    thicknesses_mm = None if geometry.thicknesses_mm is None else geometry.thicknesses_mm[slice_mask]
    return select_slices(replace(scan, geometry=replace(geometry, thicknesses_mm=thicknesses_mm)), slice_mask)


def repeat_slice(scan):
    return fill_level(scan, 0.4, 0.65, scan.hu[select_level(scan, 0.4, 0.65)][0])


def remove_periodic_slices(scan):
    """Leave 2 mm of every 10 mm."""
    step_mm = get_voxel_size_mm(scan)[0]
    stride = round(10 / step_mm)
    return build_scan(scan.hu[::stride], get_voxel_size_mm(scan) * (stride, 1, 1), thickness_mm=2)


def crop_columns(scan, fill_hu=None):
    """Remove the left 40% of each slice, or replace it with `fill_hu`."""
    column_count = round(0.4 * scan.hu.shape[2])
    cropped = scan.hu[:, :, column_count:]
    if fill_hu is not None:
        cropped = np.pad(cropped, ((0, 0), (0, 0), (column_count, 0)), constant_values=fill_hu)
    return replace(scan, hu=cropped)


def restrict_scan_circle(scan):
    rows, columns = np.indices(scan.hu.shape[1:]) - scan.hu.shape[1] / 2
    radius_mm = np.hypot(rows, columns) * scan.geometry.spacing_mm[0]
    return map_values(scan, lambda hu: np.where(radius_mm < 72, hu, -2000))


def reslice(scan, axis_order):
    """Return 2 mm cubic voxels with their axes in `axis_order`, labeled as axial."""
    small = scan.hu[::-1, ::4, ::4].clip(-1024)
    hu = ndimage.zoom(small, get_voxel_size_mm(scan) * (1, 4, 4) / 2, order=1)
    return build_scan(hu.transpose(axis_order), (2, 2, 2))


def strip_skull(scan, fill_hu):
    anatomy = measure_anatomy(scan)
    sample_of_slice = anatomy.thumbnails.sample_of_slice
    masks = [cv2.resize(mask.view(np.uint8), scan.hu.shape[:0:-1]) for mask in anatomy.brain.masks[sample_of_slice]]
    return map_values(scan, lambda hu: np.where(masks, hu, fill_hu))


def draw_body(shape, spacing_mm, radii_mm, slice_count, ring_index=None):
    """Return an elliptical body with a vertebra, a blood-like blob, and in slice `ring_index` a ring of bone."""
    y_mm, x_mm = (np.indices(shape) - np.array(shape)[:, None, None] / 2) * spacing_mm
    hu = np.where(np.hypot(y_mm / radii_mm[0], x_mm / radii_mm[1]) < 1, 45.0, -1000.0)
    hu[np.hypot(y_mm - 30, x_mm) < 18] = 500
    hu[np.hypot(y_mm + 15, x_mm - 20) < 14] = 72
    hu = np.repeat(hu[None], slice_count, axis=0)
    if ring_index is not None:
        hu[ring_index, np.hypot(y_mm - 20, x_mm) < 44] = 500
        hu[ring_index, np.hypot(y_mm - 20, x_mm) < 38] = 45
    return hu + np.random.default_rng(0).normal(0, 4, hu.shape)


def add_body_below(scan, radii_mm, length_mm=200):
    """Return the head at 1/3 of its resolution in a 450 mm field above a body, and the body's slice count."""
    spacing_mm = get_voxel_size_mm(scan) * (1, 3, 3)
    head = ndimage.uniform_filter(scan.hu.clip(-1024), (1, 3, 3))[:, ::3, ::3]
    padding = round((450 / spacing_mm[1] - head.shape[1]) / 2)
    head = np.pad(head, ((0, 0), (padding, padding), (padding, padding)), constant_values=-1000)
    slice_count = round(length_mm / spacing_mm[0])
    body = draw_body(head.shape[1:], spacing_mm[1], radii_mm, slice_count, ring_index=slice_count // 2)
    return build_scan(np.concatenate([body, head]), spacing_mm), slice_count


def add_arms(scan, distance_mm):
    """Return `scan` in a wider field, with the axis of an arm `distance_mm` from its center on each side."""
    hu = np.pad(scan.hu, ((0, 0), (0, 0), (140, 140)), constant_values=-1000)
    y_mm, x_mm = (np.indices(hu.shape[1:]) - np.array(hu.shape[1:])[:, None, None] / 2) * scan.geometry.spacing_mm[0]
    radius_mm = np.hypot(y_mm, np.abs(x_mm) - distance_mm)
    return replace(scan, hu=np.where((radius_mm < 45) & (hu < -200), np.float32(50 + 900 * (radius_mm < 12)), hu))


def convert_to_raster(scan, center_hu, width_hu):
    """Return what the raster reader gives for images saved in that window and declared as a brain window."""
    gray = np.rint(((scan.hu - center_hu) / width_hu + 0.5).clip(0, 1) * 255)
    return Scan(np.float32(gray * 100 / 255 - 10), "test", picture_window="brain")


def shuffle_raster(scan):
    raster = convert_to_raster(scan, 40, 100)
    return replace(raster, hu=np.random.default_rng(1).permutation(raster.hu))


def generate_noise(scan):
    return np.random.default_rng(0).uniform(-1024, 3071, scan.hu.shape[1:])


def get_outcome(validation):
    """Return the most restrictive outcome of `validation`, and the text that explains it."""
    if validation.rejection_reason:
        return "rejected", validation.rejection_reason
    if validation.inconclusive_reason:
        return "inconclusive", validation.inconclusive_reason
    return "partial" if validation.coverage else "complete", " ".join(validation.cautions)


def assert_outcome(scan, fault_name):
    apply_fault, outcome_pattern, explanation_pattern = FAULTS[fault_name]
    outcome, explanation = get_outcome(validate_scan(apply_fault(scan)))
    assert re.fullmatch(outcome_pattern, outcome), explanation
    assert re.search(explanation_pattern, explanation)


# name -> (fault, pattern for the outcome, pattern for its explanation)
FAULTS = {
    "air only": (lambda scan: map_values(scan, lambda hu: np.full_like(hu, -1000)), "rejected", "blank"),
    "zeros only": (lambda scan: map_values(scan, np.zeros_like), "rejected", "blank"),
    "NaN": (lambda scan: map_values(scan, lambda hu: np.where(hu > 1200, np.nan, hu)), "rejected", "NaN"),
    "empty skull": (lambda scan: map_values(scan, lambda hu: np.where(hu > 150, hu, -1000)), "rejected", "empty skull"),
    "no bone": (lambda scan: map_values(scan, lambda hu: np.where(hu > 80, 60, hu)), "rejected", "no bone"),
    "stripped to zero": (lambda scan: strip_skull(scan, 0), "rejected", "skull-stripped"),
    "stripped to air": (lambda scan: strip_skull(scan, -1024), "rejected", "skull-stripped"),
    "no intercept": (lambda scan: map_values(scan, lambda hu: hu.clip(-1024) + 1024), "rejected", "may be missing"),
    "no intercept, padded": (lambda scan: map_values(scan, lambda hu: hu + 1024), "rejected", "may be missing"),
    "intercept twice": (lambda scan: map_values(scan, lambda hu: hu - 1024), "rejected", "applied twice"),
    "intercept off by 24": (lambda scan: map_values(scan, lambda hu: hu + 24), "rejected", "rescale may be wrong"),
    "8-bit": (lambda scan: map_values(scan, lambda hu: hu.clip(0, 80) * 255 // 80), "rejected", "8-bit"),
    "normalized": (lambda scan: map_values(scan, lambda hu: hu.clip(0, 80) / 80), "rejected", "normalized"),
    "clipped below blood": (lambda scan: map_values(scan, lambda hu: hu.clip(0, 50)), "rejected", "too narrowly"),
    "MR-like": (lambda scan: map_values(scan, lambda hu: np.abs(hu) % 700 * 5), "rejected", "not Hounsfield"),
    "bone window": (lambda scan: convert_to_raster(scan, 600, 2800), "rejected", "bone window"),
    "narrow bone window": (lambda scan: convert_to_raster(scan, 400, 1800), "rejected", "bone window"),
    "coronal": (lambda scan: reslice(scan, (1, 0, 2)), "rejected|inconclusive", "coronal or sagittal|field of view"),
    "sagittal": (lambda scan: reslice(scan, (2, 0, 1)), "rejected", "coronal or sagittal"),
    "slice axis in plane": (lambda scan: build_scan(scan.hu.transpose(1, 0, 2), (5, 0.5, 0.5)), "rejected", "axis"),
    "air in mid-brain": (lambda scan: fill_level(scan, 0.3, 0.6, -1024), "inconclusive", "blank"),
    "zeros in mid-brain": (lambda scan: fill_level(scan, 0.3, 0.6, 0), "inconclusive", "blank"),
    "30 HU in mid-brain": (lambda scan: fill_level(scan, 0.3, 0.6, 30), "inconclusive", "blank"),
    "blank posterior fossa": (lambda scan: fill_level(scan, 0.08, 0.3, 0), "inconclusive|partial", "blank|Partial"),
    "half-written slices": (lambda scan: fill_level(scan, 0.4, 0.7, 0, slice(250, None)), "inconclusive", "damaged"),
    "noise in mid-brain": (lambda scan: fill_level(scan, 0.4, 0.6, generate_noise(scan)), "inconclusive", "damaged"),
    "repeated slice": (repeat_slice, "inconclusive", "repeated"),
    "wide gap": (lambda scan: keep_slices(scan, ~select_level(scan, 0.4, 0.6)), "inconclusive", "missing"),
    "many small gaps": (remove_periodic_slices, "inconclusive", "missing"),
    "cropped": (crop_columns, "inconclusive", "field of view"),
    "cropped and padded with air": (lambda scan: crop_columns(scan, -1024), "inconclusive", "field of view"),
    "cropped and padded with zeros": (lambda scan: crop_columns(scan, 0), "inconclusive", "field of view"),
    "small scan circle": (restrict_scan_circle, "inconclusive", "field of view"),
    "shuffled images": (shuffle_raster, "inconclusive", "damaged|order"),
    "lower half": (lambda scan: keep_slices(scan, select_level(scan, -1, 0.5)), "partial", "Partial coverage"),
    "upper half": (lambda scan: keep_slices(scan, select_level(scan, 0.5, 2)), "partial", "Partial coverage"),
    "no vertex": (lambda scan: keep_slices(scan, select_level(scan, -1, 0.85)), "partial", "Partial coverage"),
    "no posterior fossa": (lambda scan: keep_slices(scan, select_level(scan, 0.17, 2)), "partial", "Partial coverage"),
    "padded above with air": (lambda scan: fill_level(scan, 0.5, 2, -1024), "partial", "Partial coverage"),
    "padded above with zeros": (lambda scan: fill_level(scan, 0.85, 2, 0), "partial", "Partial coverage"),
    "padded below with air": (lambda scan: fill_level(scan, -1, 0.3, -1000), "partial", "Partial coverage"),
    "arms touching the head": (lambda scan: add_arms(scan, 112), "complete", "^$"),
    "clipped to 0..100": (lambda scan: map_values(scan, lambda hu: hu.clip(0, 100)), "complete", "0 to 100 HU"),
    "clipped to 0..80": (lambda scan: map_values(scan, lambda hu: hu.clip(0, 80)), "complete", "0 to 80 HU"),
    "clipped to -100..200": (lambda scan: map_values(scan, lambda hu: hu.clip(-100, 200)), "complete", "-100 to 200"),
    "clipped at 0": (lambda scan: map_values(scan, lambda hu: hu.clip(0)), "complete", "clipped"),
    "brain window": (lambda scan: convert_to_raster(scan, 40, 80), "complete", "^$"),
    "pixels twice too large": (lambda scan: scale_voxels(scan, (1, 2, 2)), "complete", "voxel size"),
    "slices too far apart": (lambda scan: scale_voxels(scan, (3, 1, 1)), "inconclusive|complete", "voxel size|missing"),
}
