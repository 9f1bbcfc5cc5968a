"""Recovery of the acquired slices from a stack that was interpolated along the slice axis.

Averaging interpolated slices into slabs would mix neighboring acquired slices, which blurs the skull base into the
brain, where it resembles blood.
"""

import numpy as np

from napari_dgpmil.inference.image_ops import Image, Uploader, get_namespace
from napari_dgpmil.scans import Scan

from .anatomy import Anatomy, Brain
from .defects import select_probe_pixels
from .slabs import compute_slice_positions_mm
from .tissues import SOFT_TISSUE_HU, select_range

MAX_UPSAMPLED_STEP_MM = 2.8  # wider steps are not averaged
MIN_SLICE_COUNT = 8
MAX_RESIDUAL_RATIO = 0.6  # of a slice's noise; an independently acquired slice has about 1.2
MIN_PEAK_RATIO = 0.7  # of the highest curvature within three slices; lower peaks are rounding error
MIN_NOISE_CORRELATION = 0.35  # between adjacent slices; measured: 0.02 on acquired ones, 0.6 after dcm2niix
MAX_LINEAR_CURVATURE_RATIO = 0.2  # two slices from a knot, to that at the knot; cubic splines have about 0.5
OFFSET_RESOLUTION = 0.05  # slices
SAMPLE_SIZE = 64  # pixels along a side
PURE_RANGE_HU = (-20.0, 150.0)  # soft tissue and blood


def is_upsampled(scan: Scan, anatomy: Anatomy) -> bool:
    """Return whether `scan` has thin slices that share their noise with their neighbors."""
    brain, steps_mm = anatomy.brain, np.diff(compute_slice_positions_mm(scan))
    if brain is None or len(scan.hu) < MIN_SLICE_COUNT or np.median(steps_mm) > MAX_UPSAMPLED_STEP_MM:
        return False
    _, noise, is_soft = _probe_noise(scan, brain)
    first, last = anatomy.thumbnails.slice_indices[[brain.first, brain.last]]
    signs = (np.sign(noise) * is_soft)[first : last + 1]  # The signs are robust to anatomical edges.
    return bool(np.sum(signs[:-1] * signs[1:]) > MIN_NOISE_CORRELATION * np.sum(signs**2))


def find_acquired_slices(scan: Scan, brain: Brain) -> np.ndarray:
    """Return the (slices,) mask of the slices of an upsampled `scan` that do not follow from the others in the mask."""
    from scipy.interpolate import make_interp_spline  # Slow to import.

    indices = np.arange(len(scan.hu))
    values, noise, is_soft = _probe_noise(scan, brain)
    knots = _find_knots(_sample_pixels(scan.hu))

    # Only a slice whose very noise follows from the knots is redundant.
    degrees = (min(degree, len(knots) - 1) for degree in (1, 3))
    splines = (make_interp_spline(knots, noise[knots], degree) for degree in degrees)
    residuals = np.min([np.sum(np.abs(noise - spline(indices)) * is_soft, axis=1) for spline in splines], axis=0)
    upper = knots.searchsorted(indices)
    lower_values, upper_values = (values[knots.take(side, mode="clip")] for side in (upper - 1, upper))
    is_copy = (values == lower_values).all(axis=1) | (values == upper_values).all(axis=1)
    is_redundant = is_copy | (residuals <= MAX_RESIDUAL_RATIO * np.sum(np.abs(noise) * is_soft, axis=1))
    is_redundant[knots] = False
    return ~is_redundant


def restore_acquired_slice(scan: Scan, index: int, upload: Uploader) -> Image:
    """Return the acquired slice that lies within half a step of slice `index` of an upsampled `scan`.

    Even a tenth of the next acquired slice gives brain beside its bone the density of blood.
    """
    if not 3 <= index < len(scan.hu) - 3:
        return upload(scan.hu[index])
    values = _sample_pixels(scan.hu[index - 3 : index + 4])
    curvature = np.abs(np.diff(values, 2, axis=0)).mean(axis=1)
    is_linear = min(curvature[0], curvature[4]) <= MAX_LINEAR_CURVATURE_RATIO * curvature[2]
    # A spline's differences of one order above its degree are zero except around a knot, which is their centroid.
    differences = np.diff(values[1:-1], 2, axis=0) if is_linear else np.diff(values, 4, axis=0)
    weights = (differences @ differences[1]).clip(min=1e-6)
    offset = OFFSET_RESOLUTION * round(np.average([-1, 0, 1], weights=weights).clip(-0.5, 0.5) / OFFSET_RESOLUTION)
    if is_linear:  # Extrapolate from the side without the knot.
        previous_weight, next_weight = min(-offset, 0), min(offset, 0)
    else:  # Interpolate a parabola.
        previous_weight, next_weight = offset * (offset - 1) / 2, offset * (offset + 1) / 2
    previous, current, following = upload(scan.hu[index - 1 : index + 2])
    return current + previous_weight * (previous - current) + next_weight * (following - current)


def remove_partial_volume(mean_hu: Image, scan: Scan, indices: np.ndarray, upload: Uploader) -> Image:
    """Return `mean_hu`, the mean of the slices `indices` of `scan`, without the haze of bone from adjacent slices."""
    positions_mm = compute_slice_positions_mm(scan)
    start, stop = positions_mm.searchsorted(positions_mm[indices[[0, -1]]] + np.array([-1, 1]) * MAX_UPSAMPLED_STEP_MM)
    xp, nearby_hu = get_namespace(mean_hu), upload(scan.hu[start:stop])
    lowest_hu = xp.amin(nearby_hu[indices - start], 0)
    is_near_bone = xp.amax(nearby_hu, 0) >= PURE_RANGE_HU[1]
    return xp.where(is_near_bone & (mean_hu < PURE_RANGE_HU[1]) & (lowest_hu > PURE_RANGE_HU[0]), lowest_hu, mean_hu)


def _probe_noise(scan: Scan, brain: Brain) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three (slices, probes) arrays: values, differences from the row above, and whether both are soft."""
    rows, columns = select_probe_pixels(scan, brain.masks[brain.widest])
    values, neighbors = scan.hu[:, rows, columns], scan.hu[:, rows - 1, columns]
    return values, values - neighbors, select_range(values, SOFT_TISSUE_HU) & select_range(neighbors, SOFT_TISSUE_HU)


def _sample_pixels(hu: np.ndarray) -> np.ndarray:
    """Return (slices, probes) on a grid over the whole slice, since the edges of bone show the knots best."""
    stride = max(1, min(hu.shape[1:]) // SAMPLE_SIZE)
    return hu[:, ::stride, ::stride].reshape(len(hu), -1)


def _find_knots(values: np.ndarray) -> np.ndarray:
    """Return the indices of the rows of `values`, (slices, probes), at which interpolation changes direction."""
    steps = np.diff(values, axis=0)
    run_starts = np.flatnonzero(np.r_[True, steps.any(axis=1)])
    if len(run_starts) <= len(values) * 0.6:  # nearest-neighbor interpolation
        return (run_starts + np.r_[run_starts[1:], len(values)] - 1) // 2
    curvature = np.abs(np.diff(steps, axis=0)).mean(axis=1)
    peaks = np.flatnonzero((curvature[1:-1] > curvature[:-2]) & (curvature[1:-1] >= curvature[2:])) + 1
    nearby = np.lib.stride_tricks.sliding_window_view(np.pad(curvature, 3, mode="edge"), 7).max(axis=1)
    return np.r_[0, peaks[curvature[peaks] >= MIN_PEAK_RATIO * nearby[peaks]] + 1, len(values) - 1]
