"""h-Shap: exact Shapley values of a region's children, recursively for the relevant ones (Teneggi 2024)."""

import math
from bisect import insort
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np

from napari_dgpmil.progress import ProgressCallback, report_progress

RELEVANCE_THRESHOLD = 1e-7  # nodes with a score at or below this are pruned
PIXEL_DEPTH = 3  # quadtree depth: leaves of 64 px at 512 px
Box = tuple[int, int, int, int]  # top, bottom, left, right
Predictor = Callable[[np.ndarray], np.ndarray]  # (batch, windows, size, size) images to (batch,) probabilities


def compute_shapley_values(coalition_values: np.ndarray) -> np.ndarray:
    """Return (players,). Bit p of an index into `coalition_values` is set if player p is in that coalition."""
    player_count = len(coalition_values).bit_length() - 1
    values = np.zeros(player_count)
    for player, coalition in product(range(player_count), range(len(coalition_values))):
        if not coalition >> player & 1:
            weight = 1 / (player_count * math.comb(player_count - 1, coalition.bit_count()))
            values[player] += weight * (coalition_values[coalition | 1 << player] - coalition_values[coalition])
    return values


def compute_slice_shapley_values(predict: Callable[[range], float], slice_count: int, leaf_size: int = 1) -> np.ndarray:
    """Return (slice_count,) scores, to `leaf_size` slices. `predict` maps a slice range to a scan probability."""
    scores = np.zeros(slice_count)
    nodes = [(range(slice_count), 1.0)]
    for _ in range(max(0, math.ceil(math.log2(slice_count / leaf_size)))):
        children: list[tuple[range, float]] = []
        for node, score in nodes:
            halves = node[: len(node) // 2], node[len(node) // 2 :]
            values = np.array([predict(indices) if indices else 0.0 for indices in (range(0), *halves, node)])
            children += zip(halves, score * compute_shapley_values(values), strict=True)
        nodes = [(node, score) for node, score in children if score > RELEVANCE_THRESHOLD]
    for node, score in nodes:
        scores[node] = score
    return scores


def generate_cycle_shifts(image_size: int, angle_count: int = 11, radius_count: int = 3) -> list[tuple[int, int]]:
    """Return (row, column) grid shifts for cycle spinning. The defaults give the paper's 37, of which 34 differ."""
    radii = [image_size / 2**PIXEL_DEPTH * step / radius_count for step in range(1, radius_count + 1)]
    angles = [2 * math.pi * step / angle_count for step in range(angle_count + 1)]
    return [(0, 0), *((-int(r * math.sin(angle)), int(r * math.cos(angle))) for r, angle in product(radii, angles))]


def compute_pixel_shapley_values(
    predict: Predictor,
    image: np.ndarray,
    baseline: np.ndarray,
    shifts: Sequence[tuple[int, int]] = ((0, 0),),
    progress_callback: ProgressCallback | None = None,
    *,
    min_peak_fraction: float = 0.01,
    preview_callback: Callable[[np.ndarray], None] | None = None,
) -> np.ndarray:
    """Return the (size, size) saliency of `image` under `predict`, averaged over the grid `shifts`.

    Args:
        predict: The classifier to explain.
        image: (windows, size, size).
        baseline: Replaces the masked regions of `image`.
        shifts: (row, column) offsets of the grid, in pixels.
        progress_callback: Receives the count of completed shifts, and may raise to cancel.
        min_peak_fraction: A node with less than this fraction of the peak saliency to distribute is pruned.
        preview_callback: Receives a multiple of the saliency so far, after each shift but the last.
    """
    total = np.zeros(image.shape[1:], np.float32)
    distinct_shifts = list(dict.fromkeys(shifts))

    def predict_and_report(completed_count: int, images: np.ndarray) -> np.ndarray:
        report_progress(progress_callback, completed_count, len(distinct_shifts))
        return predict(images)

    for index, shift in enumerate(distinct_shifts):
        if index and preview_callback:
            preview_callback(total.copy())
        saliency = _search_quadtree(partial(predict_and_report, index), image, baseline, shift, min_peak_fraction)
        total += shifts.count(shift) * saliency
    return total / len(shifts)


def _search_quadtree(
    predict: Predictor, image: np.ndarray, baseline: np.ndarray, shift: tuple[int, int], min_peak_fraction: float
) -> np.ndarray:
    # Shift the image so that the grid aligns with its edges, and shift back before each prediction.
    aligned = np.roll(image, (-shift[0], -shift[1]), axis=(1, 2))
    cache: dict[frozenset[Box], float] = {}  # unmasked quadrants -> probability

    def evaluate_coalitions(coalitions: list[frozenset[Box]]) -> np.ndarray:
        if uncached := [boxes for boxes in dict.fromkeys(coalitions) if boxes not in cache]:
            images = np.repeat(baseline[None], len(uncached), axis=0)
            for masked_image, boxes in zip(images, uncached, strict=True):
                for top, bottom, left, right in boxes:
                    masked_image[:, top:bottom, left:right] = aligned[:, top:bottom, left:right]
            cache.update(zip(uncached, predict(np.roll(images, shift, axis=(2, 3))).tolist(), strict=True))
        return np.array([cache[boxes] for boxes in coalitions])

    # Best-first search. The values of a node's children sum to its score times its probability, which is its priority.
    saliency = np.zeros(image.shape[1:], np.float32)
    nodes: list[tuple[float, float, int, Box]] = [(1.0, 1.0, 0, (0, image.shape[1], 0, image.shape[2]))]
    while nodes and nodes[-1][0] >= min_peak_fraction * saliency.max():
        _, score, depth, box = nodes.pop()
        quadrants = _split_into_quadrants(box)
        coalitions = [frozenset(q for bit, q in enumerate(quadrants) if index >> bit & 1) for index in range(15)]
        # The full coalition is `box`, which is cached from the parent node.
        values = score * compute_shapley_values(evaluate_coalitions([*coalitions, frozenset([box])]))
        for quadrant, value in zip(quadrants, values, strict=True):
            if value <= RELEVANCE_THRESHOLD:
                continue
            if depth + 1 < PIXEL_DEPTH:
                insort(nodes, (value * cache[frozenset([quadrant])], value, depth + 1, quadrant))
            else:
                saliency[quadrant[0] : quadrant[1], quadrant[2] : quadrant[3]] = value
    return np.roll(saliency, shift, axis=(0, 1))


def _split_into_quadrants(box: Box) -> list[Box]:
    top, bottom, left, right = box
    row, column = (top + bottom) // 2, (left + right) // 2
    return [(*y, *x) for y, x in product(((top, row), (row, bottom)), ((left, column), (column, right)))]
