"""Scans from arrays and from in-memory nibabel and SimpleITK images."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike

from ..progress import ProgressCallback
from .errors import wrap_read_errors
from .find import load_scan
from .geometry import build_axial_affine, build_geometry, check_pixel_spacing
from .limits import check_scan_shape
from .raster_images import check_picture_window, convert_gray_to_hu
from .scan import Geometry, Scan, ScanError
from .sources import VolumeGrid
from .volumes import anatomy
from .volumes.headers import MULTICHANNEL_MESSAGE, build_lps_grid, build_nifti_grid, check_dtype, normalize_shape
from .volumes.reader import build_volume_scan, convert_to_float32

if TYPE_CHECKING:
    from nibabel.spatialimages import SpatialImage
    from SimpleITK import Image

type ScanInput = Scan | str | os.PathLike[str] | SpatialImage | Image

AXIS_ORDER = "(slices, rows, columns)"
ORIENTATION_CAUTION = (
    "The array does not look like slices from foot to head with the face in row 0, which the model expects; "
    "no side is named."
)


def scan_from_array(
    hu: ArrayLike,
    spacing_mm: Sequence[float] | None = None,
    *,
    name: str = "Array",
    oriented: bool = False,
    picture_window: str | None = None,
) -> Scan:
    """Return a Scan of a copy of `hu`. The axes are never reordered, so `result.mask` lies on `hu`.

    Args:
        hu: Hounsfield units, (slices, rows, columns) or one (rows, columns) slice, as in `Scan.hu`.
        spacing_mm: The distance between slices, between rows and between columns. Without it nothing is measured.
        name: The scan's name in results.
        oriented: True if column 0 is known to be the patient's right. Otherwise no side is named.
        picture_window: For a uint8 array of gray levels, the window that they were saved in.

    Raises:
        TypeError: If `hu` is not an array of real numbers.
        ScanError: If its shape, values or `spacing_mm` cannot be those of an axial CT.
    """
    check_picture_window(picture_window)
    shape = np.shape(hu)  # Check the size before a lazy array is computed.
    if not shape or np.asarray(cast(np.ndarray, hu)[:1]).dtype.kind not in "iuf":
        raise TypeError(f"hu must be an array of real numbers shaped {AXIS_ORDER}, not {type(hu).__name__}.")
    with wrap_read_errors(name):
        if len(shape) not in (2, 3):
            raise ScanError(f"its shape is {shape}; pass {AXIS_ORDER}")
        shape = (1, *shape)[-3:]
        check_scan_shape(*shape)
        values = _convert_array(np.asarray(hu).reshape(shape), picture_window)
        geometry = None if spacing_mm is None else _build_array_geometry(spacing_mm, len(values))
        is_upright = _check_array_orientation(values, geometry)
    values.flags.writeable = False
    geometry = geometry and replace(geometry, oriented=oriented and is_upright)
    return Scan(values, name, geometry, picture_window, cautions=() if is_upright else (ORIENTATION_CAUTION,))


def to_scan(
    source: ScanInput, picture_window: str | None = None, progress_callback: ProgressCallback | None = None
) -> Scan:
    """Return `source`, which is a Scan, a path, a nibabel image or a SimpleITK image, as a Scan.

    `picture_window` and `progress_callback` are as for `load_scan`. Any other type raises TypeError.
    """
    if isinstance(source, Scan):
        return source
    if isinstance(source, str | os.PathLike):
        return load_scan(source, picture_window, progress_callback=progress_callback)
    # An instance exists only if its library has been imported, so neither is imported here.
    if "nibabel" in sys.modules and isinstance(source, sys.modules["nibabel"].spatialimages.SpatialImage):
        name, read_image = Path(source.get_filename() or "nibabel image").name, _read_nibabel_image
    elif "SimpleITK" in sys.modules and isinstance(source, sys.modules["SimpleITK"].Image):
        name, read_image = "SimpleITK image", _read_simpleitk_image
    else:
        raise TypeError(
            f"Expected a path, a Scan, a nibabel image or a SimpleITK image, not {type(source).__name__}. "
            "For an array, pass scan_from_array(hu, spacing_mm=(slice, row, column))."
        )
    with wrap_read_errors(name):
        stored, grid = read_image(source)
        check_dtype(stored.dtype)
        scan = build_volume_scan(stored.reshape(grid.shape).T, grid, progress_callback)
    scan.hu.flags.writeable = False
    return replace(scan, name=name)


def _read_nibabel_image(image: SpatialImage) -> tuple[np.ndarray, VolumeGrid]:
    import nibabel

    if isinstance(image.header, nibabel.AnalyzeHeader):
        # A new image of the same class writes an edited affine into a copy of the header.
        grid = build_nifti_grid(type(image)(image.dataobj, image.affine, image.header).header)  # type: ignore[arg-type]
    else:
        grid = VolumeGrid(normalize_shape(image.shape), image.affine, 1)
    return np.asanyarray(image.dataobj), grid


def _read_simpleitk_image(image: Image) -> tuple[np.ndarray, VolumeGrid]:
    if image.GetNumberOfComponentsPerPixel() != 1:
        raise ScanError(MULTICHANNEL_MESSAGE)
    steps = (np.reshape(image.GetDirection(), (image.GetDimension(), -1)) * image.GetSpacing()).T
    grid = build_lps_grid(image.GetSize(), steps, image.GetOrigin(), is_oriented=True)
    return sys.modules["SimpleITK"].GetArrayViewFromImage(image).T, grid


def _convert_array(values: np.ndarray, picture_window: str | None) -> np.ndarray:
    if picture_window and values.dtype != np.uint8:
        raise ScanError(f"picture_window applies to uint8 gray levels, not to {values.dtype} values")
    if not picture_window and values.dtype == np.uint8:
        raise ScanError("uint8 values cannot be Hounsfield units; for a brain window, pass picture_window='brain'")
    return convert_gray_to_hu(values, picture_window) if picture_window else convert_to_float32(values)


def _build_array_geometry(spacing_mm: Sequence[float], slice_count: int) -> Geometry:
    if np.shape(spacing_mm) != (3,):
        raise ScanError(f"spacing_mm is {spacing_mm!r}; pass three distances, in the order {AXIS_ORDER}")
    step_mm, row_mm, column_mm = map(float, spacing_mm)
    check_pixel_spacing((step_mm, row_mm, column_mm), "spacing_mm")
    if max(row_mm, column_mm) > 2 * min(row_mm, column_mm):
        raise ScanError(f"spacing_mm gives pixels of {row_mm:g} × {column_mm:g} mm; pass it in the order {AXIS_ORDER}")
    geometry = build_geometry(build_axial_affine((step_mm, row_mm, column_mm)), slice_count)
    return replace(geometry, thickness_mm=step_mm if slice_count == 1 else None)


def _check_array_orientation(hu: np.ndarray, geometry: Geometry | None) -> bool:
    """Raise ScanError if axis 0 of `hu` is not the slice axis; return whether the head appears upright."""
    is_estimable = anatomy.can_estimate_orientation(hu.shape)
    sample, strides = anatomy.subsample_volume(hu)
    is_elongated = len(hu) >= anatomy.SAMPLE_SIZE and max(hu.shape[1:]) > 3 * min(hu.shape[1:])
    if is_elongated or (is_estimable and anatomy.find_slice_axis(sample, stated_axis=0)):
        raise ScanError(f"axis 0 of its shape {hu.shape} does not run from foot to head; transpose it to {AXIS_ORDER}")
    head = is_estimable and anatomy.measure_head_shape(sample, strides[1:] * (geometry.spacing_mm if geometry else 1))
    return not (head and any(anatomy.find_orientation_errors(head, is_stated=True)))
