"""Slices whose pixels were lost or corrupted. DICOM pixels have no checksum, and damaged ones often still decode."""

import numpy as np

from napari_dgpmil.scans import Scan

from .slabs import compute_slice_positions_mm
from .tissues import SOFT_TISSUE_HU, select_range

BELOW_AIR_HU = -1150.0
MAX_SCRAMBLED_FRACTION = 0.06  # lossy JPEG around padding reaches 0.02
MAX_REPEAT_MM = 10.0  # nearest-neighbor resampling repeats a slice over its own thickness
PROBE_COUNT = 1000
PROBE_RANGE_HU = (-150.0, 150.0)  # soft tissue with noise and streak artifacts
MIN_PROBE_RATIO = 0.75


def sample_pixel_pairs(scan: Scan) -> tuple[np.ndarray, np.ndarray]:
    """Return about 64 × 64 pixels of every slice of `scan`, and the pixel to the right of each."""
    stride = max(1, min(scan.hu.shape[1:]) // 64)
    return scan.hu[:, ::stride, :-1:stride], scan.hu[:, ::stride, 1::stride]


def select_probe_pixels(scan: Scan, brain_mask: np.ndarray) -> np.ndarray:
    """Return (2, about PROBE_COUNT) row and column indices of `scan`, spread over a thumbnail's `brain_mask`."""
    probes = (np.argwhere(brain_mask) + 0.5) * scan.hu.shape[1:] / brain_mask.shape
    return probes[:: max(1, len(probes) // PROBE_COUNT)].astype(int).T


def find_scrambled_slices(scan: Scan) -> np.ndarray:
    """Return the (slices,) mask of the slices of `scan` with noise below air, where only uniform padding can be."""
    left, right = sample_pixel_pairs(scan)
    is_noisy = (np.maximum(left, right) < BELOW_AIR_HU) & (np.abs(left - right) > 4)
    return np.count_nonzero(is_noisy, axis=(1, 2)) > MAX_SCRAMBLED_FRACTION * is_noisy[0].size


def find_constant_slices(scan: Scan) -> np.ndarray:
    """Return the (slices,) mask of the slices of `scan` that hold a single value."""
    is_uniform = np.ptp(scan.hu[:, scan.hu.shape[1] // 2], axis=1) == 0  # One row rules out most slices.
    for index in np.flatnonzero(is_uniform):
        is_uniform[index] = np.ptp(scan.hu[index]) == 0
    return is_uniform


def find_dropouts(scan: Scan, brain_mask: np.ndarray, brain_fractions: np.ndarray, is_windowed: bool) -> np.ndarray:
    """Return the (slices,) mask of the slices that repeat another, or lack brain that is present on both sides.

    Args:
        scan: The scan to probe.
        brain_mask: The largest cross-section of the brain, on a thumbnail.
        brain_fractions: (slices,) approximate area of the brain in each slice, relative to `brain_mask`.
        is_windowed: Whether air and bone saturate close to the values of soft tissue.
    """
    rows, columns = select_probe_pixels(scan, brain_mask)
    values = scan.hu[:, rows, columns]
    is_soft = select_range(values, SOFT_TISSUE_HU if is_windowed else PROBE_RANGE_HU)
    is_fill = (values == np.roll(values, 1, axis=1)) & (values == np.roll(values, -1, axis=1))
    fractions = (is_soft & ~is_fill).mean(axis=1)
    expected = np.minimum(fractions, brain_fractions)
    envelope = np.minimum(np.maximum.accumulate(expected), np.maximum.accumulate(expected[::-1])[::-1])
    # The square relaxes the limit at the skull base, where bone and sinuses lower the fraction.
    lacks_tissue = fractions < MIN_PROBE_RATIO * envelope**2

    positions_mm = compute_slice_positions_mm(scan)
    is_new = np.r_[True, (values[1:] != values[:-1]).any(axis=1)]
    return lacks_tissue | (positions_mm - np.maximum.accumulate(positions_mm * is_new) >= MAX_REPEAT_MM)
