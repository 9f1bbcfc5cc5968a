"""Grouping of thin slices into slabs."""

import numpy as np

from napari_dgpmil.scans import Scan

NOMINAL_STEP_MM = 5.0  # assumed between the slices of a scan without geometry
MAX_SLAB_RATIO = 1.11  # of a slab's thickness to the target thickness


def compute_slice_positions_mm(scan: Scan) -> np.ndarray:
    """Return the (slices,) distance of each slice of `scan` from the first."""
    if scan.geometry is None:
        return np.arange(len(scan.hu)) * NOMINAL_STEP_MM
    return scan.geometry.positions_mm - scan.geometry.positions_mm[0]


def compute_slab_edges(positions_mm: np.ndarray, slab_mm: float | None) -> np.ndarray:
    """Return (slabs + 1,) indices: the first slice of each slab, then the slice count.

    Args:
        positions_mm: (slices,) ascending positions.
        slab_mm: Target thickness; None puts each slice in its own slab.
    """
    if slab_mm is None:
        return np.arange(len(positions_mm) + 1)
    edges = [0]
    for index in range(1, len(positions_mm)):
        step_mm = positions_mm[index] - positions_mm[index - 1]
        if positions_mm[index] - positions_mm[edges[-1]] + step_mm > MAX_SLAB_RATIO * slab_mm:
            edges.append(index)
    # A thin, noisy remainder is merged into the previous slab.
    if len(edges) > 1 and len(positions_mm) - edges[-1] < (edges[-1] - edges[-2]) / 2:
        edges.pop()
    return np.array([*edges, len(positions_mm)])


def group_slices(
    positions_mm: np.ndarray, slab_mm: float | None, is_source: np.ndarray, slice_mask: np.ndarray | None
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the slice indices that each slab averages, and the (slices,) slab index of each slice, or -1.

    Args:
        positions_mm: (slices,) ascending positions.
        slab_mm: As in `compute_slab_edges`.
        is_source: (slices,) bool: the slices to average. Each other slice belongs to the slab of the nearest one.
        slice_mask: (slices,) bool, or None for all. Other slices get -1, and slabs left without a slice are omitted.
    """
    sources = np.flatnonzero(is_source)
    edges = compute_slab_edges(positions_mm[sources], slab_mm)
    boundaries_mm = (positions_mm[sources[edges[1:-1] - 1]] + positions_mm[sources[edges[1:-1]]]) / 2
    is_kept = np.ones(len(positions_mm), bool) if slice_mask is None else slice_mask
    slab_of_slice = np.full(len(positions_mm), -1)
    kept_slabs, slab_of_slice[is_kept] = np.unique(
        boundaries_mm.searchsorted(positions_mm[is_kept]), return_inverse=True
    )
    return [sources[edges[slab] : edges[slab + 1]] for slab in kept_slabs], slab_of_slice
