"""Detection of copies of one scan by content, across file formats, lossy compression and patient ids."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from napari_dgpmil.scans import Scan

SIGNATURE_SIZE = 16  # cells along each side
SIGNATURE_RANGE_HU = (-10.0, 90.0)  # the brain window, which every supported format preserves
MAX_COPY_DIFFERENCE_HU = 1.2  # in any cell; JPEG and WebP compression stay below it
MIN_TISSUE_CELL_COUNT = 24  # nearly empty slices of different patients look alike
EMPTY_SIGNATURE = np.full(SIGNATURE_SIZE**2, SIGNATURE_RANGE_HU[0], np.float32)  # matches nothing


def compute_signature(scan: Scan) -> np.ndarray:
    """Return the mean of `scan`'s slices in the brain window, downsampled to (SIGNATURE_SIZE ** 2,) float32."""
    thumbnails = [
        cv2.resize(hu.clip(*SIGNATURE_RANGE_HU), (SIGNATURE_SIZE, SIGNATURE_SIZE), interpolation=cv2.INTER_AREA)
        for hu in scan.hu
    ]
    return np.mean(thumbnails, axis=0, dtype=np.float32).ravel()


def find_copies(signatures: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """Return the index pairs of those `signatures` that come from copies of one scan."""
    points = np.reshape(signatures, (-1, SIGNATURE_SIZE**2))
    has_tissue = points > SIGNATURE_RANGE_HU[0] + MAX_COPY_DIFFERENCE_HU
    indices = np.flatnonzero(has_tissue.sum(axis=1) >= MIN_TISSUE_CELL_COUNT)
    # A k-d tree is only fast in few dimensions. Means of cells differ no more than the cells do, so no copy is lost.
    row_means = points[indices].reshape(-1, SIGNATURE_SIZE, SIGNATURE_SIZE).mean(axis=2)
    candidates = indices[KDTree(row_means).query_pairs(MAX_COPY_DIFFERENCE_HU, p=np.inf, output_type="ndarray")]
    return [(i, j) for i, j in candidates.tolist() if np.abs(points[i] - points[j]).max() <= MAX_COPY_DIFFERENCE_HU]


def merge_patients(patients: Sequence[str], signatures: Sequence[np.ndarray]) -> list[str]:
    """Return the ids `patients`, with those whose `signatures` are copies replaced by the smallest of them."""
    groups = DisjointSet(patients)
    for first, second in find_copies(signatures):
        groups.merge(patients[first], patients[second])
    merged_ids = {groups[smallest := min(group)]: smallest for group in groups.subsets()}
    return [merged_ids[groups[patient]] for patient in patients]
