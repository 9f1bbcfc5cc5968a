"""Seeded batches of labeled slabs for the bundled encoder."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from ...data.cache import CachedScan
from ...data.records import UNKNOWN, DataError
from ...engine.batches import list_labeled_slices
from ...engine.module import BatchIndex
from ...transforms.extra_axial import add_extra_axial_hemorrhage
from .config import BundledConfig

ERROR_RANGE = (0.08, 0.5)  # of |probability − label|; the cap limits the weight of mislabeled slices


class SliceBatch[Array](NamedTuple):
    """NumPy arrays, which the DataLoader converts to tensors."""

    pixels: Array  # (slices, windows, size, size) uint8
    masks: Array  # (slices, 1, size, size) uint8
    has_mask: Array  # (slices,) bool; True for negative slices too
    labels: Array  # (slices, 6) float32


class SliceBatches(Dataset):
    """Samples the labeled slabs of `scans`. Each class of each source is weighted by the square root of its size."""

    def __init__(self, scans: Sequence[CachedScan], config: BundledConfig, seed: int) -> None:
        self.scans, self.config, self.seed = scans, config, seed
        self.scan_indices, self.slab_indices, self.labels = list_labeled_slices(scans).T
        if not self.labels.any():
            raise DataError("The bundled recipe needs slice labels, but no training slice is labeled positive.")
        sources = np.unique([scan.record.source for scan in scans], return_inverse=True)[1][self.scan_indices]
        self.groups = 2 * sources + self.labels
        self.set_probabilities(self.labels)

    def iterate_pixels(self) -> Iterator[np.ndarray]:
        """Yield (slabs, windows, size, size) uint8: the labeled slabs of each scan that has any."""
        masks = ((scan, scan.labels[:, 0] != UNKNOWN) for scan in self.scans)
        return (scan.read_pixels()[is_labeled] for scan, is_labeled in masks if is_labeled.any())

    def set_probabilities(self, probabilities: np.ndarray) -> None:
        """Within each class of each source, weight the slabs of `iterate_pixels` by the errors of `probabilities`."""
        errors = np.abs(probabilities - self.labels).clip(*ERROR_RANGE)
        sizes, totals = (np.bincount(self.groups, weights)[self.groups] for weights in (None, errors))
        self.cumulative_weights = (np.sqrt(sizes) * errors / totals).cumsum()

    def __getitem__(self, index: BatchIndex) -> SliceBatch[np.ndarray]:
        rng = np.random.default_rng([self.seed, *index])
        quantiles = rng.random(self.config.batch_size) * self.cumulative_weights[-1]
        slabs = [self._read_slab(row, rng) for row in np.searchsorted(self.cumulative_weights, quantiles)]
        return SliceBatch(*map(np.stack, zip(*slabs, strict=True)))

    def _read_slab(self, row: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        scan, index = self.scans[self.scan_indices[row]], self.slab_indices[row]
        pixels, mask, labels = scan.read_pixels()[index], scan.read_masks()[index], scan.labels[index].astype("f4")
        # Synthetic blood is defined in the brain window only.
        is_selected = labels[0] == 0 and len(pixels) == 1 and rng.random() < self.config.synthetic_fraction
        if is_selected and (synthetic := add_extra_axial_hemorrhage(pixels[0] / np.float32(255), rng)):
            image, mask = np.rint(255 * np.stack(synthetic)).astype(np.uint8)
            pixels, labels[0], labels[1:] = image[None], 1, UNKNOWN
        return np.array(pixels), np.array(mask[None]), scan.mask_annotated[index], labels
