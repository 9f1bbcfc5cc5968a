"""Localization of the brain in a scan, shared by validation and preprocessing."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from napari_dgpmil.scans import Scan

from .clipping import ValueRange, measure_value_range
from .defects import find_constant_slices, find_dropouts
from .thumbnails import Thumbnails, create_thumbnails
from .tissues import MAX_HEAD_WIDTH_MM, Tissues, segment_tissues

MIN_BRAIN_CM2 = 15.0  # a newborn's brain is over 50 cm² at its widest
MIN_BRAIN_SAMPLE_COUNT = 4  # in a long scan, fewer are a chance finding in another body part
MIN_AREA_FRACTION = 0.08  # of the largest cross-section; the foramen magnum is about 0.05
MAX_UNENCLOSED_MM = 20.0  # below the lowest enclosed slice
# More brain lies beyond an end slice that has this fraction of the largest cross-section.
MAX_INFERIOR_FRACTION, MAX_SUPERIOR_FRACTION = 0.28, 0.25  # whole heads reach 0.13 and 0.22; the phantom 0.26
MAX_INTERIOR_END_FRACTION = 0.5  # the same, if the next slice still shows the head


@dataclass(frozen=True, eq=False)
class Brain:
    """The intracranial space. Indices refer to the thumbnails."""

    masks: np.ndarray  # (samples, rows, columns) bool
    areas_cm2: np.ndarray  # (samples,)
    first: int
    widest: int
    last: int  # inclusive
    is_cut: tuple[bool, bool]  # whether it continues below `first`, and above `last`


@dataclass(frozen=True, eq=False)
class Anatomy:
    """What a scan shows, according to thresholds and morphology."""

    value_range: ValueRange
    thumbnails: Thumbnails
    tissues: Tissues
    is_constant: np.ndarray  # (slices,) bool
    is_defective: np.ndarray  # (slices,) bool: constant, repeated or partly lost; reliable only within the brain
    brain: Brain | None


_cache: WeakKeyDictionary[Scan, Anatomy] = WeakKeyDictionary()


def measure_anatomy(scan: Scan) -> Anatomy:
    """Return the anatomy of `scan`. It is computed once for each Scan object."""
    if scan not in _cache:
        value_range = measure_value_range(scan)
        thumbnails = create_thumbnails(scan, value_range)
        tissues = segment_tissues(thumbnails, value_range)
        is_defective = is_constant = find_constant_slices(scan)
        brain, widest = None, int(tissues.parenchyma_cm2.argmax())
        if tissues.parenchyma_cm2[widest] >= MIN_BRAIN_CM2:
            fractions = (tissues.parenchyma_cm2 / tissues.parenchyma_cm2[widest])[thumbnails.sample_of_slice]
            is_dropout = find_dropouts(scan, tissues.enclosed[widest], fractions, value_range.is_clipped)
            is_defective = is_constant | is_dropout
            brain = _trace_brain(thumbnails, tissues, widest, is_defective[thumbnails.slice_indices])
        _cache[scan] = Anatomy(value_range, thumbnails, tissues, is_constant, is_defective, brain)
    return _cache[scan]


def _trace_brain(thumbnails: Thumbnails, tissues: Tissues, widest: int, is_defective: np.ndarray) -> Brain | None:
    """Follow each pixel of sample `widest` along the slice axis until it leaves soft tissue.

    Unlike enclosure by bone, this works at the skull base and across a craniectomy, and excludes the face.
    """
    masks = tissues.soft | is_defective[:, None, None]
    masks[widest] = tissues.enclosed[widest]
    for half in (masks[widest:], masks[widest::-1]):
        for index in range(1, len(half)):
            half[index] &= half[index - 1]
    masks[is_defective & (np.arange(len(masks)) != widest)] = False
    areas_cm2 = thumbnails.compute_areas_cm2(masks)
    is_enclosed = tissues.parenchyma_cm2 >= MIN_AREA_FRACTION * areas_cm2[widest]
    is_traced = (areas_cm2 >= MIN_AREA_FRACTION * areas_cm2[widest]) & (tissues.body_width_mm <= MAX_HEAD_WIDTH_MM)
    is_enclosed[widest] = True

    run_ids = np.cumsum(~(is_enclosed | is_traced | is_defective))
    is_brain = (run_ids == run_ids[widest]) & (is_enclosed | is_traced)
    enclosed_indices = np.flatnonzero(is_brain & is_enclosed)
    if len(enclosed_indices) < min(MIN_BRAIN_SAMPLE_COUNT, np.count_nonzero(tissues.tissue_cm2) / 2):
        return None
    # Tracing can continue down the neck, so it ends shortly below the lowest enclosed sample that is not isolated.
    lowest = enclosed_indices[:-1][np.diff(enclosed_indices) <= 2].min(initial=widest)
    is_brain &= thumbnails.positions_mm >= thumbnails.positions_mm[lowest] - MAX_UNENCLOSED_MM
    first, last = np.flatnonzero(is_brain)[[0, -1]].tolist()
    masks[:first], masks[last + 1 :] = False, False

    def is_cut(end: int, beyond: int, max_fraction: float) -> bool:
        if 0 <= beyond < len(masks) and not is_defective[beyond] and tissues.tissue_cm2[beyond] > areas_cm2[end] / 4:
            max_fraction = MAX_INTERIOR_END_FRACTION
        return bool(areas_cm2[end] > max_fraction * areas_cm2[widest])

    cuts = is_cut(first, first - 1, MAX_INFERIOR_FRACTION), is_cut(last, last + 1, MAX_SUPERIOR_FRACTION)
    return Brain(masks, areas_cm2, first, widest, last, cuts)
