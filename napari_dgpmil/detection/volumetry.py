"""Voxel sizes and volumes from a scan's true geometry."""

import numpy as np

from napari_dgpmil.scans import Scan

MAX_INTERPOLATED_STEP_MM = 10.0  # a wider step is a gap, and only this much of it is attributed to its two slices


def compute_voxel_volumes_ml(scan: Scan) -> np.ndarray | None:
    """Return the (slices,) volume of one voxel on each slice of `scan`, or None if the voxel size is unknown.

    A slice extends half-way to each neighbor along the slice normal, so gantry tilt and uneven steps are exact.
    """
    geometry = scan.geometry
    if geometry is None or not scan.is_calibrated:
        return None
    if len(scan.hu) > 1:
        steps = np.diff(geometry.positions_mm).clip(max=max(MAX_INTERPOLATED_STEP_MM, geometry.thickness_mm or 0))
        extents_mm = np.convolve(np.pad(steps, 1, mode="edge"), [0.5, 0.5], mode="valid")
    elif geometry.thickness_mm:
        extents_mm = np.array([geometry.thickness_mm])
    else:
        return None
    return extents_mm * np.prod(geometry.spacing_mm) / 1000


def format_volume(volume_ml: float | None) -> str:
    """Return `volume_ml` with its unit, such as "12.3 mL" or "<0.1 mL"."""
    if volume_ml is None:
        return "volume unknown"
    return "<0.1 mL" if 0 < volume_ml < 0.05 else f"{volume_ml:.1f} mL"
