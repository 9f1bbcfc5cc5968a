"""Derive a volume's reorientation and geometry from its affine, and from its anatomy where the affine is unusable."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..geometry import (
    DEFAULT_THICKNESS_MM,
    MAX_COORDINATE_MM,
    RAS_TO_LPS,
    build_axial_affine,
    build_geometry,
    check_axial_plane,
    check_pixel_spacing,
    compute_reorientation,
)
from ..scan import NOMINAL_FIELD_OF_VIEW_MM, Geometry, LegacyKey, ScanError, compute_content_id
from ..sources import Reorientation, VolumeGrid
from . import anatomy

UNIT_MM = {"mm": 1.0, "meter": 1000.0, "micron": 0.001}
NOMINAL_HEAD_LENGTH_MM, NOMINAL_HEAD_HEIGHT_MM = 190.0, 160.0
HEAD_LENGTH_RANGE_MM, MIN_HEAD_HEIGHT_MM = (130.0, 260.0), 80.0  # plausible for a head in 1 mm voxels
IDENTITY_DEFECT = "has an identity affine"
MISSING_DEFECT = "states no orientation"
CONTRADICTION_DEFECT = "has an affine that contradicts the anatomy"
ORIENTATION_CAUTION = "The volume {defect}, so its orientation was estimated from the image and no side is named."
CALIBRATION_CAUTION = "Its voxel size is unknown, so no length or volume is measured."
SIDES_CAUTION = "The NIfTI file's sform and qform disagree about left and right; the sform was used."


class Placement(NamedTuple):
    """How a volume maps to a Scan."""

    reorientation: Reorientation
    geometry: Geometry
    cautions: tuple[str, ...]


class _Estimate(NamedTuple):
    reorientation: Reorientation
    defect: str | None  # why the affine is not trusted; completes "The volume ..."
    is_calibrated: bool
    head: anatomy.HeadShape | None = None


def compute_lps_affine(grid: VolumeGrid) -> np.ndarray:
    """Return the (4, 4) affine of `grid` from voxel index to LPS in mm. Raises ScanError if it is degenerate."""
    affine = RAS_TO_LPS @ grid.affine
    affine[:3] *= UNIT_MM[grid.unit]
    with np.errstate(all="ignore"):
        if not (np.abs(affine).max() < MAX_COORDINATE_MM and abs(np.linalg.det(_get_directions(affine))) > 0.1):
            raise ScanError("its affine is singular, not finite or out of range, so it gives no voxel size")
    if grid.qform is not None:
        _correct_tilted_sform(affine, np.linalg.norm(grid.qform[:3, :3], axis=0) * UNIT_MM[grid.unit])
    return affine


def predict_reorientation(grid: VolumeGrid) -> Reorientation:
    """Return the reorientation that `grid` implies, before the voxels are seen. Raises ScanError if it is not axial."""
    affine = compute_lps_affine(grid)
    spacing, directions = _get_spacing(affine), _get_directions(affine)
    slice_axis = _find_stated_slice_axis(directions)
    if _find_header_defect(grid, affine):
        guessed_axis = _guess_slice_axis(grid.shape, spacing)
        if guessed_axis not in (None, slice_axis):
            return _get_unflipped_reorientation(guessed_axis)
    else:
        # The axis order does not show the acquisition plane, but a coarse axis or one of length 1 does.
        in_plane_axes = [axis for axis in range(3) if axis != slice_axis]
        for coarse, fine in (in_plane_axes, in_plane_axes[::-1]):
            if grid.shape[coarse] == 1 or spacing[coarse] > max(1.5, 2 * spacing[fine], 1.5 * spacing[slice_axis]):
                check_axial_plane(directions[[fine, slice_axis]])
        check_pixel_spacing(tuple(spacing[in_plane_axes]), "its pixel size")
    return compute_reorientation(directions, slice_axis)


def place_volume(stored: np.ndarray, grid: VolumeGrid) -> Placement:
    """Check the affine of `grid` against `stored`, its voxels in HU, and estimate what is missing or contradicted."""
    affine = compute_lps_affine(grid)
    defect = _find_header_defect(grid, affine)
    is_calibrated = not _has_default_spacing(grid, affine) and defect != CONTRADICTION_DEFECT
    estimate = _Estimate(predict_reorientation(grid), defect, is_calibrated)
    if anatomy.can_estimate_orientation(grid.shape):
        estimate = _check_anatomy(estimate, stored, grid, affine)
    reorientation, shape = estimate.reorientation, estimate.reorientation.reorder_shape(grid.shape)
    if estimate.defect is None:
        geometry = build_geometry(affine @ reorientation.compute_index_matrix(shape), shape[0])
        sides_disagree = grid.qform is not None and grid.affine[0, :3] @ grid.qform[0, :3] < 0
        return Placement(reorientation, geometry, (SIDES_CAUTION,) if sides_disagree else ())
    caution = ORIENTATION_CAUTION.format(defect=estimate.defect)
    if estimate.is_calibrated:
        spacing_mm = _get_perpendicular_spacing(affine[:, [*reorientation.order, 3]])
        check_pixel_spacing(spacing_mm[1:], "its pixel size")
    else:
        spacing_mm = _estimate_spacing(shape, estimate.head, _has_default_spacing(grid, affine))
        caution += f" {CALIBRATION_CAUTION}"
    geometry = build_geometry(build_axial_affine(spacing_mm), shape[0])
    return Placement(reorientation, replace(geometry, oriented=False, calibrated=estimate.is_calibrated), (caution,))


def compute_legacy_key(stored: np.ndarray, grid: VolumeGrid, reorientation: Reorientation) -> LegacyKey | None:
    """Return the key of `stored` as oriented by `grid.affine` alone, as in 0.1.0; None if that is `reorientation`."""
    directions = _get_directions(RAS_TO_LPS @ grid.affine)
    try:
        legacy = compute_reorientation(directions, _find_stated_slice_axis(directions))
    except ScanError:  # 0.1.0 rejected the volume, so it has no review.
        return None
    if legacy == reorientation:
        return None
    hu = legacy.apply(stored)
    step = 1 if (0 in legacy.flipped) == (0 in reorientation.flipped) else -1
    slice_indices = tuple(range(len(hu))[::step]) if legacy.order[0] == reorientation.order[0] else ()
    return LegacyKey(compute_content_id(hu), slice_indices)


def _check_anatomy(estimate: _Estimate, stored: np.ndarray, grid: VolumeGrid, affine: np.ndarray) -> _Estimate:
    """Return `estimate`, which comes from the header, corrected by the voxels `stored`."""
    predicted, defect, is_calibrated, _ = estimate
    (sample, strides), spacing = anatomy.subsample_volume(stored), _get_spacing(affine)
    slice_axis = _choose_slice_axis(sample, grid.shape, spacing, predicted.order[0], defect)
    reorientation = predicted
    if slice_axis != predicted.order[0]:
        # An affine that names the wrong slice axis has its voxel sizes on the wrong axes too.
        reorientation, is_calibrated = _get_unflipped_reorientation(slice_axis), is_calibrated and bool(defect)
    pixel_size = (strides * (spacing if is_calibrated else 1))[list(reorientation.order[1:])]
    if head := anatomy.measure_head_shape(reorientation.apply(sample), pixel_size):
        # ITK's default affine is also correct for a volume that was resampled to 1 mm.
        may_be_1_mm = (
            defect == IDENTITY_DEFECT and reorientation == predicted and not np.allclose(grid.affine, np.eye(4))
        )
        if may_be_1_mm and _fits_1_mm_voxels(head, grid.shape[slice_axis]):
            defect, is_calibrated = None, True
        reorientation = _correct_reorientation(reorientation, head, is_stated=defect is None)
    if reorientation != predicted:
        defect = defect or CONTRADICTION_DEFECT
    return _Estimate(reorientation, defect, is_calibrated, head)


def _get_spacing(affine: np.ndarray) -> np.ndarray:
    return np.linalg.norm(affine[:3, :3], axis=0)


def _get_directions(affine: np.ndarray) -> np.ndarray:
    return (affine[:3, :3] / _get_spacing(affine)).T


def _find_stated_slice_axis(directions: np.ndarray) -> int:
    # Tilt shears the slice axis, so choose the plane whose normal is nearest to z, not the axis that is.
    return int(np.abs(np.cross(directions[[1, 2, 0]], directions[[2, 0, 1]])[:, 2]).argmax())


def _get_perpendicular_spacing(affine: np.ndarray) -> tuple[float, ...]:
    """Return the spacing of `affine`, with that of axis 0 measured along the normal of axes 1 and 2."""
    return tuple((_get_spacing(affine) * [abs(np.linalg.det(_get_directions(affine))), 1, 1]).tolist())


def _get_unflipped_reorientation(slice_axis: int) -> Reorientation:
    return Reorientation((slice_axis, *(axis for axis in range(3) if axis != slice_axis)))


def _correct_tilted_sform(affine: np.ndarray, voxel_size_mm: np.ndarray) -> None:
    """Restore `affine` in place from pixdim (`voxel_size_mm`) if it has the error of dcm2niix's tilted sform.

    For a gantry tilt, dcm2niix scales the y component of axis 1 by 1/cos² and axis 2 by cos²; z stays correct.
    """
    spacing, directions = _get_spacing(affine), _get_directions(affine)
    is_sheared = abs(directions[1] @ directions[2]) > 0.01
    if is_sheared and np.isclose(spacing[0], voxel_size_mm[0]) and 1.001 < spacing[1] / voxel_size_mm[1] < 1.5:
        z_step = affine[2, 1]
        affine[:2, 1] *= np.sqrt(max(voxel_size_mm[1] ** 2 - z_step**2, 0)) / np.linalg.norm(affine[:2, 1])
        affine[:3, 2] *= voxel_size_mm[2] / _get_perpendicular_spacing(affine[:, [2, 0, 1, 3]])[0]


def _has_default_spacing(grid: VolumeGrid, affine: np.ndarray) -> bool:
    """Return whether the voxel size is a library's default of 1 rather than a measurement."""
    is_unit = np.allclose(_get_spacing(affine), 1) and np.allclose(np.abs(affine[:3, :3]).sum(), 3)
    return bool(is_unit and (not affine[:3, 3].any() or sorted(grid.shape)[1] >= 512))


def _find_header_defect(grid: VolumeGrid, affine: np.ndarray) -> str | None:
    shape_axis = _guess_slice_axis(grid.shape, np.ones(3))
    if shape_axis is not None:
        (row_count, column_count), pixel_mm = (
            np.delete(grid.shape, shape_axis),
            np.delete(_get_spacing(affine), shape_axis),
        )
        # A square matrix of elongated pixels means that the spacing was given in another axis order.
        if row_count == column_count >= 2 * anatomy.SAMPLE_SIZE and pixel_mm.max() > 3 * pixel_mm.min():
            return CONTRADICTION_DEFECT
    if not grid.code:
        return MISSING_DEFECT
    return IDENTITY_DEFECT if _has_default_spacing(grid, affine) else None


def _guess_slice_axis(shape: tuple[int, ...], spacing: np.ndarray) -> int | None:
    """Return the axis that differs from a square matrix, or else a much coarser or much shorter one."""
    shortest, median, longest = sorted(shape)
    if shortest < median == longest or shortest == 1:
        return shape.index(shortest)
    if spacing.max() > 1.5 * np.median(spacing):
        return int(spacing.argmax())
    if shortest < 0.5 * median:
        return shape.index(shortest)
    return shape.index(longest) if shortest == median < longest else None


def _choose_slice_axis(
    sample: np.ndarray, shape: tuple[int, ...], spacing: np.ndarray, predicted_axis: int, defect: str | None
) -> int:
    anatomical_axis = anatomy.find_slice_axis(sample, None if defect else predicted_axis)
    guessed_axis = _guess_slice_axis(shape, spacing if defect else np.ones(3))
    if anatomical_axis is None and defect and guessed_axis is None:
        raise ScanError(f"it {defect}, and the image does not show which axis runs from foot to head")
    if anatomical_axis in (None, predicted_axis):
        return predicted_axis
    is_thin_stack = 3 * shape[predicted_axis] < sorted(shape)[1]
    if is_thin_stack or not (defect or anatomical_axis == guessed_axis):
        raise ScanError(
            f"it {defect or CONTRADICTION_DEFECT}: the head runs along axis {anatomical_axis} of shape {shape}, "
            f"so the slices across axis {predicted_axis} are not axial"
        )
    return anatomical_axis


def _correct_reorientation(reorientation: Reorientation, head: anatomy.HeadShape, is_stated: bool) -> Reorientation:
    is_descending, is_transposed, is_reversed = anatomy.find_orientation_errors(head, is_stated)
    axes = [0, 2, 1] if is_transposed else [0, 1, 2]
    is_flipped = [axis in reorientation.flipped for axis in axes]
    is_flipped[0] ^= is_descending
    is_flipped[1] ^= is_reversed
    if is_transposed or is_reversed:
        is_flipped[2] = is_flipped[1]  # The sides are unknown; an array in DICOM's order comes out unmirrored.
    order = tuple(reorientation.order[axis] for axis in axes)
    return Reorientation(order, tuple(np.flatnonzero(is_flipped).tolist()))


def _fits_1_mm_voxels(head: anatomy.HeadShape, slice_count: int) -> bool:
    min_length_mm, max_length_mm = HEAD_LENGTH_RANGE_MM
    return min_length_mm <= head.length <= max_length_mm and head.slice_fraction * slice_count >= MIN_HEAD_HEIGHT_MM


def _estimate_spacing(
    shape: tuple[int, ...], head: anatomy.HeadShape | None, has_default_spacing: bool
) -> tuple[float, ...]:
    """Return a (slice, row, column) spacing in mm that gives the head a nominal size."""
    if head and has_default_spacing and _fits_1_mm_voxels(head, shape[0]):
        return 1.0, 1.0, 1.0
    pixel_mm = NOMINAL_HEAD_LENGTH_MM / head.length if head else NOMINAL_FIELD_OF_VIEW_MM / max(shape[1:])
    step_mm = NOMINAL_HEAD_HEIGHT_MM / (shape[0] * (head.slice_fraction if head else 1))
    return min(step_mm, DEFAULT_THICKNESS_MM), pixel_mm, pixel_mm
