"""Slice orientation and gaps between slices."""

from typing import NamedTuple

import numpy as np

from .scan import Geometry, ScanError
from .sources import Reorientation

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # its own inverse
MAX_CONTIGUOUS_STEP_MM = 10.5  # without a stated thickness, a regular step up to this has no gap
DEFAULT_THICKNESS_MM = 5.0
MIN_GAP_MM = 1.0
MIN_PIXEL_MM, MAX_PIXEL_MM = 0.01, 20.0
MAX_COORDINATE_MM = 1e5


class Gap(NamedTuple):
    after_index: int  # the gap lies between this slice and the next
    unimaged_mm: float


def get_plane_name(axes: np.ndarray) -> str:
    """Return "axial", "coronal" or "sagittal" for the plane of the (2, 3) LPS directions `axes`."""
    return ("sagittal", "coronal", "axial")[np.abs(np.cross(axes[0], axes[1])).argmax()]


def check_axial_plane(axes: np.ndarray) -> None:
    """Raise ScanError unless the (2, 3) LPS directions `axes` span an axial plane."""
    if (plane_name := get_plane_name(axes)) != "axial":
        raise ScanError(f"the slices are {plane_name}; only axial slices are supported")


def check_pixel_spacing(spacing_mm: tuple[float, ...], name: str) -> None:
    """Raise ScanError, naming the attribute `name`, if a value of `spacing_mm` is out of range."""
    if not all(MIN_PIXEL_MM <= value <= MAX_PIXEL_MM for value in spacing_mm):
        values = " × ".join(f"{value:g}" for value in spacing_mm)
        raise ScanError(f"{name} {values} mm is outside the range {MIN_PIXEL_MM:g} to {MAX_PIXEL_MM:g} mm")


def compute_reorientation(directions: np.ndarray, slice_axis: int) -> Reorientation:
    """Return the reorientation of an array whose axes have the (3, 3) LPS unit vectors `directions`.

    Raises ScanError if the planes across `slice_axis` are not axial.
    """
    row_axis, column_axis = (axis for axis in range(3) if axis != slice_axis)
    check_axial_plane(directions[[row_axis, column_axis]])
    magnitudes = np.abs(directions)
    if magnitudes[row_axis, 0] + magnitudes[column_axis, 1] > magnitudes[row_axis, 1] + magnitudes[column_axis, 0]:
        row_axis, column_axis = column_axis, row_axis
    normal = np.cross(directions[row_axis], directions[column_axis])
    signs = normal @ directions[slice_axis] * normal[2], directions[row_axis, 1], directions[column_axis, 0]
    return Reorientation((slice_axis, row_axis, column_axis), tuple(axis for axis in range(3) if signs[axis] < 0))


def build_geometry(affine_mm: np.ndarray, slice_count: int) -> Geometry:
    """Return the geometry of `slice_count` slices, given the (4, 4) `affine_mm` from (slice, row, column) to LPS."""
    slice_step, *pixel_steps, origin = affine_mm[:3].T
    row_mm, column_mm = (float(np.linalg.norm(step)) for step in pixel_steps)
    axes = np.array(pixel_steps) / [[row_mm], [column_mm]]
    return Geometry(origin + np.outer(np.arange(slice_count), slice_step), axes, (row_mm, column_mm))


def build_axial_affine(spacing_mm: tuple[float, ...]) -> np.ndarray:
    """Return the (4, 4) affine from (slice, row, column) to LPS for untilted slices with that `spacing_mm`."""
    return np.diag([*spacing_mm, 1.0])[[2, 1, 0, 3]]


def find_gaps(geometry: Geometry) -> list[Gap]:
    """Return where the slices of `geometry` are missing, or too far apart for their thickness."""
    steps = np.diff(geometry.positions_mm)
    if not len(steps):
        return []
    regular_steps = _compute_regular_steps(steps)
    if geometry.thicknesses_mm is not None:
        regular_steps = imaged = (geometry.thicknesses_mm[:-1] + geometry.thicknesses_mm[1:]) / 2
    elif geometry.thickness_mm:
        imaged = np.full_like(steps, geometry.thickness_mm)
    else:
        imaged = np.where(regular_steps <= MAX_CONTIGUOUS_STEP_MM, regular_steps, DEFAULT_THICKNESS_MM)
    # A regular step that exceeds the thickness by at most 2 mm is a sampling choice, not a gap.
    expected = np.where(regular_steps <= imaged + 2 * MIN_GAP_MM, np.maximum(regular_steps, imaged), imaged)
    unimaged = steps - imaged
    is_gap = (steps > 1.5 * expected) & (unimaged >= MIN_GAP_MM)
    return [Gap(int(index), round(float(unimaged[index]), 2)) for index in np.flatnonzero(is_gap)]


def _compute_regular_steps(steps: np.ndarray) -> np.ndarray:
    """For each step, return that of the nearest run of three equal steps: protocols change the step within a scan."""
    is_equal = np.isclose(steps[1:], steps[:-1], rtol=0.1)
    run_centers = np.flatnonzero(is_equal[1:] & is_equal[:-1]) + 1
    if not len(run_centers):
        return np.full_like(steps, np.quantile(steps, 0.5, method="lower"))
    indices = np.arange(len(steps))
    next_run = np.searchsorted(run_centers, indices).clip(max=len(run_centers) - 1)
    before, after = run_centers[(next_run - 1).clip(min=0)], run_centers[next_run]
    distance_difference = np.abs(indices - before) - np.abs(indices - after)
    return np.select(
        [distance_difference < 0, distance_difference > 0],
        [steps[before], steps[after]],
        np.maximum(steps[before], steps[after]),
    )
