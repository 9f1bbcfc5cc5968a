"""Write and read masks and heat maps on the grid of a scan's input."""

import gzip
import io
import os
from pathlib import Path

import numpy as np

from .entries import FileEntry
from .errors import suppress_parser_warnings, wrap_read_errors
from .file_types import VOLUME_TYPES, detect_file_types
from .geometry import DEFAULT_THICKNESS_MM, RAS_TO_LPS, build_axial_affine, build_geometry, find_gaps
from .scan import Geometry, Scan, ScanError
from .sources import Reorientation, VolumeGrid, VolumeSource
from .volumes.headers import EXPORT_INTENT_NAME, read_volume_header
from .volumes.orientation import compute_lps_affine, predict_reorientation
from .volumes.reader import convert_to_float32, read_planes

GRID_TOLERANCE_MM = 0.1  # Slices this close to a regular grid are not resampled.
MAX_PLANES_PER_SLICE = 8
MAX_XFORM_CODE, ALIGNED_XFORM_CODE = 5, 2


def encode_nifti(scan: Scan, volume: np.ndarray, description: str = "") -> bytes:
    """Return `volume`, an array shaped like `scan.hu`, as a .nii.gz file with `description` in its header.

    A volume input gives its own grid. DICOM gives the stored columns and rows, with slices from foot to head:
    sheared if the gantry was tilted, and resampled if the slice steps are uneven. Other input has no orientation.
    """
    import nibabel

    if volume.shape != scan.hu.shape:
        raise ValueError(f"volume has shape {volume.shape}, but scan.hu has shape {scan.hu.shape}.")
    volume = volume.astype({"?": np.uint8, "e": np.float32}.get(volume.dtype.char, volume.dtype), copy=False)
    source = _get_export_source(scan)
    grid, plane_count = source.grid, source.reorientation.reorder_shape(source.grid.shape)[0]
    if scan.geometry and not _is_regular(scan.geometry):
        volume = _resample_to_planes(volume, scan.geometry, plane_count)
    image_class = nibabel.Nifti1Image if max(grid.shape) < 2**15 else nibabel.Nifti2Image
    image = image_class(source.reorientation.invert(volume), None, dtype=volume.dtype)
    code = grid.code if grid.code <= MAX_XFORM_CODE else ALIGNED_XFORM_CODE
    image.header.set_sform(grid.affine, code)
    image.header.set_qform(grid.affine if grid.qform is None else grid.qform, code)  # A qform cannot hold shear.
    image.header.set_xyzt_units(grid.unit if scan.is_calibrated else "unknown")
    image.header["intent_name"], image.header["descrip"] = EXPORT_INTENT_NAME, description.encode("ascii", "replace")
    with gzip.GzipFile(fileobj=(output := io.BytesIO()), mode="wb", compresslevel=1, mtime=0) as stream:
        image.to_stream(stream)  # one plane at a time, so that the volume is not copied
    return output.getvalue()


def load_mask(path: str | os.PathLike[str], scan: Scan) -> np.ndarray:
    """Return the label volume at `path` as uint8, shaped like `scan.hu`.

    The file may be in any volume format and axis order. Raises ScanError if it is not on the grid of `scan`.
    """
    path = Path(path).absolute()
    entry, file_type, error_message = next(detect_file_types(FileEntry(str(path.parent), path.name), lambda: None))
    if error_message:
        raise ScanError(error_message)
    with wrap_read_errors(path), suppress_parser_warnings():
        if file_type not in VOLUME_TYPES:
            raise ScanError("it is not a NIfTI, Analyze, NRRD or MetaImage file")
        header, source = read_volume_header(entry, file_type), _get_export_source(scan)
        reorientation = _match_grid(header.grid, source, scan)
        stored = np.empty(header.grid.shape, np.uint8, order="F")
        for index, plane in enumerate(read_planes(header)):
            stored[:, :, index] = np.rint(convert_to_float32(plane)).clip(0, 255).T
    planes = reorientation.apply(stored)
    if scan.geometry and len(planes) != len(scan.hu):
        return _resample_to_slices(planes, scan.geometry)
    return np.ascontiguousarray(planes)


def _get_export_source(scan: Scan) -> VolumeSource:
    """Return the grid of `scan` as a volume file: (columns, rows, planes), unless the input was a volume itself."""
    if isinstance(scan.source, VolumeSource):
        return scan.source
    shape, geometry = scan.hu.shape, scan.geometry
    if geometry is None:
        # Without an orientation, NIfTI readers assume that the rows run from posterior to anterior.
        reorientation, affine = Reorientation((2, 1, 0), (1,)), build_axial_affine((1, 1, 1))
    else:
        frame_reorientation = scan.source.reorientation if scan.source else Reorientation()
        reorientation = Reorientation(
            tuple(2 - axis for axis in frame_reorientation.order), frame_reorientation.flipped
        )
        shape = (_get_plane_count(geometry), *shape[1:])
        origins, pixel_steps = geometry.origins_mm, geometry.axes * np.array(geometry.spacing_mm)[:, None]
        if len(origins) == 1:
            slice_step = np.cross(geometry.axes[1], geometry.axes[0]) * (geometry.thickness_mm or DEFAULT_THICKNESS_MM)
        else:
            slice_step = (origins[-1] - origins[0]) / (shape[0] - 1)
        affine = np.vstack([np.column_stack([slice_step, *pixel_steps, origins[0]]), [0, 0, 0, 1]])
    stored_affine = RAS_TO_LPS @ affine @ np.linalg.inv(reorientation.compute_index_matrix(shape))
    stored_shape = tuple(shape[axis] for axis in np.argsort(reorientation.order))
    return VolumeSource(
        VolumeGrid(stored_shape, stored_affine, int(bool(geometry and geometry.oriented))), reorientation
    )


def _match_grid(grid: VolumeGrid, source: VolumeSource, scan: Scan) -> Reorientation:
    """Return the reorientation of a mask on `grid`. Raises ScanError unless it covers the voxels of `source`."""
    is_same_affine = np.allclose(grid.affine, source.grid.affine, atol=0.01)
    if grid.shape == source.grid.shape and (is_same_affine or not (grid.code or source.grid.code)):
        return source.reorientation
    if grid.code and scan.geometry and scan.geometry.oriented:
        reorientation, expected = predict_reorientation(grid), scan.geometry
        shape = reorientation.reorder_shape(grid.shape)
        actual = build_geometry(compute_lps_affine(grid) @ reorientation.compute_index_matrix(shape), shape[0])
        # Converters drop the shear of a tilted series, so the origins agree at one slice only.
        if (
            shape in (scan.hu.shape, source.reorientation.reorder_shape(source.grid.shape))
            and np.allclose(actual.axes, expected.axes, atol=0.02)
            and np.allclose(actual.spacing_mm, expected.spacing_mm, rtol=0.03)
            and np.linalg.norm(actual.origins_mm[[0, -1]] - expected.origins_mm[[0, -1]], axis=1).min() < 3
        ):
            return reorientation
    raise ScanError(f"its grid (shape {grid.shape} and affine) is not that of the scan (shape {source.grid.shape})")


def _is_regular(geometry: Geometry) -> bool:
    origins = geometry.origins_mm
    return bool(np.abs(origins - np.linspace(origins[0], origins[-1], len(origins))).max() < GRID_TOLERANCE_MM)


def _get_plane_count(geometry: Geometry) -> int:
    """Return the length of a regular grid that is no coarser than the finest step, so that every slice appears."""
    positions = geometry.positions_mm
    if _is_regular(geometry):
        return len(positions)
    plane_count = int(np.ceil(np.ptp(positions) / np.diff(positions).min() - 0.01)) + 1
    return min(plane_count, MAX_PLANES_PER_SLICE * len(positions) + 512)


def _resample_to_planes(volume: np.ndarray, geometry: Geometry, plane_count: int) -> np.ndarray:
    """Copy the nearest slice into each of `plane_count` evenly spaced planes. Planes inside a gap stay zero."""
    positions = geometry.positions_mm
    midpoints, plane_positions = (
        (positions[:-1] + positions[1:]) / 2,
        np.linspace(positions[0], positions[-1], plane_count),
    )
    nearest = np.searchsorted(midpoints, plane_positions)
    offsets_mm = geometry.origins_mm[nearest] - np.linspace(
        geometry.origins_mm[0], geometry.origins_mm[-1], plane_count
    )
    planes = _shift_images(volume, nearest, offsets_mm, geometry)
    for index, unimaged_mm in find_gaps(geometry):
        planes[np.abs(plane_positions - midpoints[index]) < unimaged_mm / 2] = 0
    return planes


def _resample_to_slices(planes: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Invert `_resample_to_planes`."""
    positions = geometry.positions_mm
    nearest = np.rint((positions - positions[0]) / np.ptp(positions) * (len(planes) - 1)).astype(int)
    offsets_mm = (
        np.linspace(geometry.origins_mm[0], geometry.origins_mm[-1], len(planes))[nearest] - geometry.origins_mm
    )
    return _shift_images(planes, nearest, offsets_mm, geometry)


def _shift_images(images: np.ndarray, indices: np.ndarray, offsets_mm: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Return `images[indices]`, each translated by the in-plane part of its row of `offsets_mm`, in whole pixels."""
    from scipy.ndimage import shift

    shifted = images[indices]
    for image, pixel_offsets in zip(shifted, np.rint(offsets_mm @ geometry.axes.T / geometry.spacing_mm), strict=True):
        if pixel_offsets.any() and image.any():
            image[:] = shift(image, pixel_offsets, order=0)
    return shifted
