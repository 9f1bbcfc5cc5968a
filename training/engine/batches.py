"""Batches of labeled slices or of whole scans, for the papers' networks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch.utils.data import Dataset

from ..data.cache import CachedScan
from ..data.records import UNKNOWN
from .module import BatchIndex, get_epoch_order

MIN_SUBSET_SIZE = 10  # slices of a scan that remain after augmentation
MAX_BAG_SIZE = 70  # A longer scan is subsampled evenly, which bounds the memory of a step.

Augmentation = Callable[[np.ndarray, np.random.Generator], np.ndarray]  # of one (size, size) image from 0 to 1


def list_labeled_slices(scans: Sequence[CachedScan]) -> np.ndarray:
    """Return (slices, 3): the scan index, the slab index and the label of each slab of `scans` that has a label."""
    rows = [
        (scan_index, slab_index, label)
        for scan_index, scan in enumerate(scans)
        for slab_index, label in enumerate(scan.labels[:, 0])
        if label != UNKNOWN
    ]
    return np.array(rows, int).reshape(-1, 3)


@dataclass(frozen=True)
class ScanBatches(Dataset):
    """One scan per batch: float32 pixels (slices, windows, size, size) from 0 to 1, and its label (1,)."""

    scans: Sequence[CachedScan]
    seed: int
    augmentation: Augmentation | None

    def __len__(self) -> int:
        """Return the number of batches in one pass. Later steps of an epoch repeat the pass."""
        return len(self.scans)

    def __getitem__(self, index: BatchIndex) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([self.seed, *index])
        pixels, labels = self._read_batch(index.epoch, index.step % len(self), rng)
        images = np.asarray(pixels, np.float32) / 255
        if self.augmentation:
            images = np.array([[self.augmentation(window, rng) for window in image] for image in images])
        return images, np.asarray(labels, np.float32)

    def _read_batch(self, epoch: int, step: int, rng: np.random.Generator) -> tuple[np.ndarray, Sequence[int]]:
        scan = self.scans[get_epoch_order(len(self.scans), self.seed, epoch)[step]]
        pixels = scan.read_pixels()[:: math.ceil(len(scan.labels) / MAX_BAG_SIZE)]
        if self.augmentation and len(pixels) > MIN_SUBSET_SIZE:
            pixels = pixels[rng.permutation(len(pixels))[: rng.integers(MIN_SUBSET_SIZE, len(pixels))]]
        return pixels, [scan.record.label]


@dataclass(frozen=True)
class SliceBatches(ScanBatches):
    """At most `batch_size` slices per batch, with their labels (slices,)."""

    slices: np.ndarray  # rows of `list_labeled_slices(scans)`
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.slices) / self.batch_size)

    def _read_batch(self, epoch: int, step: int, rng: np.random.Generator) -> tuple[np.ndarray, Sequence[int]]:
        order = get_epoch_order(len(self.slices), self.seed, epoch)
        rows = self.slices[order[step :: len(self)]]  # Strided, so that batch sizes differ by at most 1.
        pixels = [self.scans[scan_index].read_pixels()[slab_index] for scan_index, slab_index, _ in rows]
        return np.array(pixels), rows[:, 2].tolist()
