"""3-D connected components of a SparseMask, computed incrementally from the 2-D regions of its slices."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain, compress, product

import cv2
import numpy as np

from napari_dgpmil.scans import Scan

from .mask import MAX_LABEL, MaskPlane, SparseMask
from .slabs import compute_slice_positions_mm
from .thumbnails import get_spacing_mm
from .volumetry import MAX_INTERPOLATED_STEP_MM

CACHED_VERSION_COUNT = 4  # of each slice
MAX_MARGIN_PIXELS = 32


@dataclass(frozen=True)
class Region:
    """An 8-connected set of pixels with one label on one slice.

    Equality ignores the label, so that cached measurements still apply after a region is relabelled.
    """

    slice_index: int
    top: int
    left: int
    shape: tuple[int, ...]  # (height, width) of the bounding box
    packed_pixels: bytes = field(repr=False)  # one bit for each pixel of the bounding box
    label: int = field(compare=False)
    area: int = field(compare=False)  # pixels

    @property
    def pixels(self) -> np.ndarray:
        """The region within its bounding box, as booleans."""
        bits = np.unpackbits(np.frombuffer(self.packed_pixels, np.uint8), count=self.shape[0] * self.shape[1])
        return bits.reshape(self.shape).view(bool)

    @property
    def window(self) -> tuple[slice, slice]:
        """The bounding box, as an index into the slice."""
        return slice(self.top, self.top + self.shape[0]), slice(self.left, self.left + self.shape[1])


class ComponentFinder:
    """Finds the regions and components of masks on one scan, and caches its work for each unchanged slice."""

    def __init__(self, scan: Scan) -> None:
        find_links = partial(_find_links, get_spacing_mm(scan), np.diff(compute_slice_positions_mm(scan)))
        self._cache_size = CACHED_VERSION_COUNT * len(scan.hu)
        self._get_links = lru_cache(self._cache_size)(find_links)
        self._regions: OrderedDict[tuple[int, MaskPlane], tuple[Region, ...]] = OrderedDict()  # least recent first

    def find_regions(self, mask: SparseMask) -> list[Region]:
        """Return the regions of `mask`, in ascending order of slice index."""
        return [region for index in mask.slice_indices for region in self._get_regions(index, mask.planes[index])]

    def group_regions(self, mask: SparseMask) -> dict[int, list[Region]]:
        """Return the regions of each label of `mask`, in ascending order of slice index."""
        groups = defaultdict(list)
        for region in self.find_regions(mask):
            groups[region.label].append(region)
        return dict(groups)

    def find_components(self, mask: SparseMask) -> list[list[Region]]:
        """Group the regions of `mask` that are connected through consecutive slices, whatever their labels."""
        regions = {index: self._get_regions(index, mask.planes[index]) for index in mask.slice_indices}
        component_of = {region: [region] for region in chain.from_iterable(regions.values())}
        for index, lower in regions.items():
            if upper := regions.get(index + 1):
                for pair in self._get_links(lower, upper):
                    smaller, larger = sorted((component_of[region] for region in pair), key=len)
                    if smaller is not larger:
                        larger += smaller
                        component_of.update(dict.fromkeys(smaller, larger))
        return list({id(component): component for component in component_of.values()}.values())

    def relabel(
        self, mask: SparseMask, planes: Mapping[int, MaskPlane | None], reserved_labels: Collection[int] = ()
    ) -> tuple[SparseMask, dict[int, int]]:
        """Replace slices of `mask` with the binary `planes`, and give each component one label.

        A component keeps the label that it overlaps most in `mask`, unless another overlaps that label more.
        No new label is in `reserved_labels`. Returns the new mask, and for each of its labels the label in
        `mask` that it derives from, or 0 for a new component.
        """
        edited = mask.with_planes(planes)
        components = self.find_components(edited)
        previous_labels = {region: region.label for region in self.find_regions(mask)}
        overlaps = [_find_largest_overlap(component, mask, previous_labels) for component in components]
        used_labels = {*reserved_labels, *previous_labels.values()}
        unused_labels = (label for label in range(1, MAX_LABEL + 1) if label not in used_labels)
        source_labels: dict[int, int] = {}
        labels: dict[Region, int] = {}
        for component, (source, _) in sorted(zip(components, overlaps, strict=True), key=lambda item: -item[1][1]):
            label = source if source and source not in source_labels else next(unused_labels, MAX_LABEL)
            source_labels.setdefault(label, source)
            labels.update(dict.fromkeys(component, label))
        return self.assign_labels(edited, labels), source_labels

    def assign_labels(self, mask: SparseMask, labels: Mapping[Region, int]) -> SparseMask:
        """Return `paint_regions(mask, labels)`, and cache its regions. Those of a slice must not touch each other."""
        painted = paint_regions(mask, labels)
        for index in painted.find_changed_slices(mask).intersection(painted.planes):
            regions = (replace(r, label=labels.get(r, r.label)) for r in self._get_regions(index, mask.planes[index]))
            self._regions[index, painted.planes[index]] = tuple(region for region in regions if region.label)
        return painted

    def _get_regions(self, index: int, plane: MaskPlane) -> tuple[Region, ...]:
        regions = self._regions[index, plane] = self._regions.pop((index, plane), ()) or _split_plane(index, plane)
        while len(self._regions) > self._cache_size:
            self._regions.popitem(last=False)
        return regions


def paint_regions(mask: SparseMask, labels: Mapping[Region, int]) -> SparseMask:
    """Return a copy of `mask` in which each region in `labels` has its new label. Label 0 erases it.

    The regions are those of `mask`, or lie on its empty slices.
    """
    changes = defaultdict(list)
    for region, label in labels.items():
        if label != region.label or region.slice_index not in mask.planes:
            changes[region.slice_index].append((region, label))
    planes = {}
    for index, slice_changes in changes.items():
        plane = mask.get_plane(index)
        for region, label in slice_changes:
            plane[region.window][region.pixels] = label
        planes[index] = MaskPlane.encode(plane)
    return mask.with_planes(planes)


def _split_plane(index: int, plane: MaskPlane) -> tuple[Region, ...]:
    remaining, regions = plane.decode(), []
    while label := int(remaining.max()):
        binary = (remaining == label).view(np.uint8)
        remaining = remaining - binary * np.uint8(label)
        # Tracing and filling the contours is several times faster than connectedComponentsWithStats.
        outlines, hierarchy = cv2.findContours(binary, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        parents = hierarchy[0, :, 3]
        for outer_index in np.flatnonzero(parents < 0).tolist():
            left, top, width, height = cv2.boundingRect(outlines[outer_index])
            polygons = [outlines[outer_index], *compress(outlines, parents == outer_index)]  # with its holes
            pixels = cv2.fillPoly(np.zeros((height, width), np.uint8), polygons, 1, offset=(-left, -top))
            packed, area = np.packbits(pixels).tobytes(), int(np.count_nonzero(pixels))
            regions.append(Region(index, plane.top + top, plane.left + left, pixels.shape, packed, label, area))
    return tuple(regions)


def _find_links(
    spacing_mm: np.ndarray, steps_mm: np.ndarray, lower: Sequence[Region], upper: Sequence[Region]
) -> list[tuple[Region, Region]]:
    """Return the pairs within half a slice step in plane, which allows for oblique lesions and gantry tilt."""
    step_mm = steps_mm[lower[0].slice_index]
    if round(step_mm) > MAX_INTERPOLATED_STEP_MM:
        return []
    margins = [min(max(round(step_mm / 2 / pixel_mm), 1), MAX_MARGIN_PIXELS) for pixel_mm in spacing_mm]
    return [pair for pair in product(lower, upper) if _is_within_margins(*pair, margins)]


def _is_within_margins(first: Region, second: Region, margins: Sequence[int]) -> bool:
    """Whether `first`, dilated by the (row, column) `margins` in pixels, overlaps `second`."""
    dilated_window, second_window = [], []
    for a, b, margin in zip(first.window, second.window, margins, strict=True):
        start, stop = max(a.start - margin, b.start), min(a.stop + margin, b.stop)
        if start >= stop:
            return False
        dilated_window.append(slice(start - a.start + margin, stop - a.start + margin))
        second_window.append(slice(start - b.start, stop - b.start))
    rows, columns = margins
    padded = cv2.copyMakeBorder(first.pixels.view(np.uint8), rows, rows, columns, columns, cv2.BORDER_CONSTANT)
    dilated = cv2.dilate(padded, np.ones((2 * rows + 1, 2 * columns + 1), np.uint8))
    return bool((dilated[tuple(dilated_window)] & second.pixels[tuple(second_window)]).any())


def _find_largest_overlap(component: list[Region], mask: SparseMask, labels: Mapping[Region, int]) -> tuple[int, int]:
    """Return the label of `mask` that `component` overlaps most, and the voxel count; (0, 0) without an overlap."""
    counts: Counter[int] = Counter()
    for region in component:
        if label := labels.get(region):  # It is unchanged from `mask`.
            counts[label] += region.area
        elif region.slice_index in mask.planes:
            histogram = np.bincount(mask.get_plane(region.slice_index)[region.window][region.pixels])
            counts.update({label: count for label, count in enumerate(histogram.tolist()) if label and count})
    return max(counts.items(), key=lambda item: item[1], default=(0, 0))
