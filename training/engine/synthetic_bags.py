"""Bags sampled from single slices, for methods that learn from scan labels when the data has no whole scans."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..data.cache import CachedScan

BAG_SIZE = 30
POSITIVE_BAG_FRACTION = 0.4  # as among RSNA's scans
POSITIVE_SLICE_COUNTS = range(4, 17)  # of a positive bag
SLICES_PER_BAG = 8  # sets the number of bags; sampling is with replacement


@dataclass(frozen=True)
class SyntheticBag(CachedScan):
    members: Sequence[CachedScan]

    def read_pixels(self) -> np.ndarray:
        return np.concatenate([member.read_pixels() for member in self.members])

    def read_masks(self) -> np.ndarray:
        return np.concatenate([member.read_masks() for member in self.members])


def ensure_bags(scans: Sequence[CachedScan], seed: int) -> Sequence[CachedScan]:
    """Return `scans`, or bags sampled from them with `seed` if each is a single slice.

    A bag holds slices of one source, so that the source does not predict its label. Both classes occur.
    """
    pools: dict[tuple[str, int], list[CachedScan]] = defaultdict(list)
    for scan in scans:
        pools[scan.record.source, scan.record.label].append(scan)
    sources = [scan.record.source for scan in scans if pools[scan.record.source, 0] and pools[scan.record.source, 1]]
    if not sources or any(len(scan.labels) > 1 for scan in scans):
        return scans
    rng, bag_count = np.random.default_rng(seed), max(len(scans) // SLICES_PER_BAG, 2)
    bags = []
    for bag_index, source_index in enumerate(rng.integers(len(sources), size=bag_count)):
        label = int(bag_index < POSITIVE_BAG_FRACTION * bag_count)
        positive_count = label * rng.choice(POSITIVE_SLICE_COUNTS)
        slice_pools = [pools[sources[source_index], int(index < positive_count)] for index in range(BAG_SIZE)]
        members = [pool[rng.integers(len(pool))] for pool in slice_pools]
        bags.append(_create_bag(members, f"bag {bag_index}", label))
    return bags


def _create_bag(members: Sequence[CachedScan], name: str, label: int) -> SyntheticBag:
    fields = vars(members[0]) | {
        "record": replace(members[0].record, name=name, label=label),
        "labels": np.concatenate([member.labels for member in members]),
        "positions_mm": np.concatenate([member.positions_mm for member in members]),
        "crop_boxes": np.concatenate([member.crop_boxes for member in members]),
        "mask_annotated": np.concatenate([member.mask_annotated for member in members]),
        "lesion_boxes": np.zeros((0, 5), int),
    }
    return SyntheticBag(**fields, members=members)  # type: ignore[arg-type]
