"""Detect frames whose pixel data ends in zeros, as an interrupted copy leaves a preallocated file.

Such a file has the right length and a valid header. Zeros are also legitimate: air that was clipped to the
rescale intercept, and the padding of reformatted slices at the ends of a stack.
"""

from collections.abc import Sequence

import numpy as np

from ..scan import MAX_AIR_HU

MIN_LOST_FRACTION = 0.03  # of the image: tissue in another slice where this one has zeros
MIN_BLANK_FRACTION = 0.95  # of the rows


def count_trailing_zero_rows(stored: np.ndarray) -> int:
    """Return how many rows at the end of the (rows, columns) array `stored` are all 0."""
    if stored[-1].any():
        return 0
    nonzero_rows = np.flatnonzero(stored.any(axis=1))
    return len(stored) - 1 - int(nonzero_rows[-1]) if len(nonzero_rows) else len(stored)


def find_zero_filled_frame(
    stored_hu: np.ndarray, zero_row_counts: Sequence[int], zero_values_hu: Sequence[float]
) -> int | None:
    """Return the index of the first zero-filled frame, or None.

    Args:
        stored_hu: (frames, rows, columns) Hounsfield units, in the stored orientation and in slice order.
        zero_row_counts: `count_trailing_zero_rows` of each frame.
        zero_values_hu: The Hounsfield units of a stored 0 in each frame.
    """
    counts, row_count = np.array(zero_row_counts), stored_hu.shape[1]

    def has_tissue_in_rows(index: int, zero_row_count: int) -> bool:
        rows = stored_hu[index, -zero_row_count:]
        tissue_count = np.count_nonzero((rows > MAX_AIR_HU) & (rows != zero_values_hu[index]))
        return bool(tissue_count > MIN_LOST_FRACTION * stored_hu[index].size)

    for index in np.flatnonzero(counts).tolist():
        count = counts[index]
        is_partial = count < row_count
        # Air above rows of water is impossible, unless every frame is padded that way.
        if is_partial and zero_values_hu[index] > MAX_AIR_HU and stored_hu[index].min() < MAX_AIR_HU:
            is_common_padding = len(counts) > 1 and counts.max() - counts.min() <= 1 and count < row_count / 2
            if count > 1 and not is_common_padding:
                return index
        # On each side, compare with the nearest frame that has clearly fewer zero rows.
        fuller = np.flatnonzero(counts < count - 0.1 * row_count)
        neighbors = [*fuller[fuller < index][-1:], *fuller[fuller > index][:1]]
        with_tissue = [neighbor for neighbor in neighbors if has_tissue_in_rows(neighbor, count)]
        # At the end of a stack, the oblique edge of a reformat loses rows gradually, not nearly all at once.
        is_abrupt = is_partial and count > MIN_BLANK_FRACTION * row_count and any(counts[with_tissue] < row_count / 2)
        if len(with_tissue) == 2 or is_abrupt:
            return index
    return None
