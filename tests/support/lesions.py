"""Analytic heads and lesions in any geometry, and results with a known mask."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from napari_dgpmil.detection import Finding, Result, SliceResult, SparseMask, Status, measure_lesions
from napari_dgpmil.detection.result import find_contiguous_ranges
from napari_dgpmil.scans import Geometry, Scan

BRAIN_HU, BLOOD_HU = 30, 70


def create_geometry(heights_mm, tilt_degrees=0, spacing_mm=(1.0, 1.0), shape=(240, 240), thickness_mm=5.0):
    """Return slices centered on the z axis at `heights_mm`, as a tilted gantry acquires them."""
    axes = Rotation.from_euler("x", tilt_degrees, degrees=True).apply([[0, 1, 0], [1, 0, 0]])
    corner_mm = -((np.array(shape) - 1) / 2 * spacing_mm) @ axes
    return Geometry(corner_mm + np.outer(heights_mm, [0, 0, 1]), axes, spacing_mm, thickness_mm)


def compute_voxel_positions(geometry, shape):
    """Return the (slices, rows, columns, 3) LPS position of each voxel."""
    in_plane = (np.indices(shape).transpose(1, 2, 0) * geometry.spacing_mm) @ geometry.axes
    return geometry.origins_mm[:, None, None].astype(np.float32) + in_plane.astype(np.float32)


def draw_ellipsoid(positions, center_mm, radii_mm):
    return (((positions - np.float32(center_mm)) / np.float32(radii_mm)) ** 2).sum(axis=-1) < 1


def create_head(turn_degrees=0, lean_degrees=0, offset_mm=(0, 0, 0), tilt_degrees=0):
    """Return an egg-shaped skull with brain, and the position of each voxel relative to the head."""
    shape = (130, 130)
    geometry = create_geometry(np.arange(-60, 61, 5), tilt_degrees, (2.0, 2.0), shape)
    rotation = Rotation.from_euler("zy", (turn_degrees, lean_degrees), degrees=True).as_matrix()
    positions = (compute_voxel_positions(geometry, shape) - offset_mm) @ rotation
    x, y, z = np.moveaxis(positions, -1, 0)
    radius = np.sqrt((x / (66 + 0.08 * y)) ** 2 + (y / 84) ** 2 + (z / 70) ** 2)
    hu = np.select([radius < 1, radius < 1.09, radius < 1.16], [BRAIN_HU, 1000, 40], -1000).astype(np.float32)
    hu[(radius < 1) & (z < -30) & (np.abs(np.abs(x) - 0.7 * y - 25) < 10)] = 1000  # the petrous ridges
    return Scan(hu, "head", geometry), positions


def create_result(scan, mask, subtype="intraparenchymal", **changes):
    """Return the result of a model that outlines `mask`, a label volume, on `scan`."""
    flagged = mask.any(axis=(1, 2))
    lesions = tuple(lesion._replace(subtype=subtype, probability=0.9) for lesion in measure_lesions(scan, mask))
    probabilities = np.where(flagged, 0.9, 0.1).tolist()
    probability = max(probabilities)
    result = Result(
        scan.name,
        Status.ICH_SUSPECTED if lesions else Status.NO_ICH_FOUND,
        "test model",
        probability=probability,
        low=probability - 0.05,
        high=probability + 0.05,
        threshold=0.5,
        slices=tuple(
            SliceResult(i, p, p - 0.05, p + 0.05, 1 / len(mask), p > 0.5) for i, p in enumerate(probabilities)
        ),
        findings=tuple(Finding(first, last, first, 0.9, subtype) for first, last in find_contiguous_ranges(flagged)),
        lesions=lesions,
        volume_ml=sum(lesion.volume_ml for lesion in lesions),
        sparse_mask=SparseMask.from_array(mask),
    )
    return replace(result, **changes)
