"""Lesions: the labels of a mask, with their measurements."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import cv2
import numpy as np

from napari_dgpmil.scans import Scan

from .anatomy import measure_anatomy
from .components import ComponentFinder, Region
from .mask import MAX_LABEL, SparseMask
from .midline import Midline, find_midline
from .thumbnails import get_spacing_mm
from .validation import validate_scan
from .volumetry import compute_voxel_volumes_ml, format_volume

Side = Literal["left", "right", "midline", "bilateral"]
MIN_UNCLIPPED_HU = 100.0  # values clipped below this would bias the mean of dense blood
SIDE_SAMPLE_COUNT = 256  # the most pixels of a region that are compared with the midline
MIN_BILATERAL_FRACTION = 0.2  # of a lesion's volume on each side of the midline
MIDLINE_TOLERANCE_MM = 4.0  # about the error of the midline; a lesion with a smaller mean distance gets no side
MAX_MIDLINE_DISTANCE_MM = 10.0  # a two-sided lesion with a smaller mean distance is "midline", not "bilateral"


class LesionClassification(NamedTuple):
    """What the model or the reader says about a lesion, as opposed to what is measured from its voxels."""

    subtype: str | None = None
    additional_subtypes: tuple[str, ...] = ()
    probability: float | None = None


class Lesion(NamedTuple):
    """One label of a mask. A measurement is None if the scan lacks the geometry or the units for it."""

    label: int  # its value in the mask
    volume_ml: float | None
    side: Side | None  # the patient's
    subtype: str | None
    first: int  # slice indices, inclusive
    last: int
    probability: float | None  # None if the reader drew it
    center: tuple[int, int, int]  # (slice, row, column) of its innermost voxel on the slice of largest area
    diameter_mm: float | None  # the largest on an axial slice
    mean_hu: float | None
    additional_subtypes: tuple[str, ...] = ()  # such as the intraventricular extension of a parenchymal hemorrhage

    @property
    def peak(self) -> int:
        """The index of the slice on which the lesion is largest."""
        return self.center[0]


class _RegionStatistics(NamedTuple):
    """Means over the pixels of a region, and its diameter."""

    hu: float
    left_fraction: float
    midline_distance_mm: float
    diameter_mm: float


class LesionMeasurer:
    """Measures masks on one scan. After the first mask, the cost is proportional to the changed slices.

    `scan` must be `Validation.scan`, which has no geometry that its anatomy contradicts.
    """

    def __init__(self, scan: Scan) -> None:
        self.scan, self.finder = scan, ComponentFinder(scan)
        self.voxel_volumes_ml = compute_voxel_volumes_ml(scan)
        self._spacing_mm = get_spacing_mm(scan)
        self._statistics: dict[Region, _RegionStatistics] = {}

    @cached_property
    def midline(self) -> Midline | None:
        """None if left and right are unknown."""
        return find_midline(self.scan) if self.scan.geometry and self.scan.geometry.oriented else None

    def compute_sizes(self, regions: Sequence[Region]) -> np.ndarray:
        """Return the size of each of `regions`: in mL, or in voxels if the voxel size is unknown."""
        areas = np.array([region.area for region in regions], float)
        if self.voxel_volumes_ml is None:
            return areas
        return areas * self.voxel_volumes_ml[[region.slice_index for region in regions]]

    def compute_volume_ml(self, mask: SparseMask) -> float | None:
        """Return the volume of all labels of `mask`, or None if the voxel size is unknown."""
        sizes = self.compute_sizes(self.finder.find_regions(mask))
        return None if self.voxel_volumes_ml is None else float(sizes.sum())

    def label_components(self, mask: SparseMask, components: Sequence[Sequence[Region]]) -> SparseMask:
        """Number the `components` of `mask` from 1 by descending size, and erase its other regions."""
        labels = dict.fromkeys(self.finder.find_regions(mask), 0)
        for label, component in enumerate(sorted(components, key=lambda c: -self.compute_sizes(c).sum()), start=1):
            labels.update(dict.fromkeys(component, min(label, MAX_LABEL)))
        return self.finder.assign_labels(mask, labels)

    def measure_lesions(
        self, mask: SparseMask, classifications: Mapping[int, LesionClassification]
    ) -> tuple[Lesion, ...]:
        """Return a lesion for each label of `mask`, largest first. `classifications` may omit labels."""
        groups = sorted(self.finder.group_regions(mask).items(), key=lambda item: -self.compute_sizes(item[1]).sum())
        return tuple(
            self._measure_lesion(regions, classifications.get(label, LesionClassification()))
            for label, regions in groups
        )

    def _measure_lesion(self, regions: list[Region], classification: LesionClassification) -> Lesion:
        sizes, statistics = self.compute_sizes(regions), np.array([self._get_statistics(r) for r in regions])
        mean = _RegionStatistics(*np.average(statistics, axis=0, weights=sizes).tolist())
        value_range = measure_anatomy(self.scan).value_range
        max_area = max(region.area for region in regions)
        largest = [region for region in regions if region.area == max_area]
        return Lesion(
            label=regions[0].label,
            volume_ml=None if self.voxel_volumes_ml is None else float(sizes.sum()),
            side=_classify_side(mean) if self.midline else None,
            first=regions[0].slice_index,
            last=regions[-1].slice_index,
            center=_find_innermost_voxel(largest[len(largest) // 2]),
            diameter_mm=float(statistics[:, -1].max()) if self.scan.is_calibrated else None,
            mean_hu=None if value_range.has_ceiling and value_range.high < MIN_UNCLIPPED_HU else mean.hu,
            **classification._asdict(),
        )

    def _get_statistics(self, region: Region) -> _RegionStatistics:
        # Not lru_cache on the bound method: that reference cycle would keep the scan in memory.
        if region not in self._statistics:
            self._statistics[region] = self._compute_statistics(region)
        return self._statistics[region]

    def _compute_statistics(self, region: Region) -> _RegionStatistics:
        pixels, distances_mm = region.pixels, np.zeros(1)
        if self.midline:
            row_step, column_step = self.midline.normal * self._spacing_mm
            rows, columns = np.divmod(np.flatnonzero(pixels)[:: 1 + region.area // SIDE_SAMPLE_COUNT], region.shape[1])
            distances_mm = (region.top + rows) * row_step + (region.left + columns) * column_step
            distances_mm -= self.midline.offsets_mm[region.slice_index]
        outline = cv2.findContours(pixels.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0][0]
        hull_mm = cv2.convexHull(outline)[:, 0] @ (self._spacing_mm[::-1] * [1, 1j])  # as complex numbers
        return _RegionStatistics(
            hu=float(self.scan.hu[region.slice_index][region.window][pixels].mean()),
            left_fraction=np.count_nonzero(distances_mm > 0) / len(distances_mm),
            midline_distance_mm=float(np.abs(distances_mm).mean()),
            diameter_mm=max(float(np.abs(hull_mm[:, None] - hull_mm).max()), self._spacing_mm.max()),
        )


def measure_lesions(scan: Scan, mask: np.ndarray) -> tuple[Lesion, ...]:
    """Measure a mask from any source.

    Args:
        scan: The scan that gives the geometry and the Hounsfield units.
        mask: Shaped like `scan.hu`. A binary mask is split into its 3-D components; otherwise each value
            from 1 to 255 is one lesion.

    Returns:
        The lesions, largest first, without subtypes or probabilities.
    """
    if mask.shape != scan.hu.shape:
        raise ValueError(f"mask has the shape {mask.shape}, but scan.hu has the shape {scan.hu.shape}.")
    if not np.array_equal(labels := mask.astype(np.uint8, copy=False), mask):
        raise ValueError(f"mask must hold integers from 0 to {MAX_LABEL}.")
    measurer, sparse_mask = LesionMeasurer(validate_scan(scan).scan), SparseMask.from_array(labels)
    if labels.max() == 1:
        sparse_mask = measurer.label_components(sparse_mask, measurer.finder.find_components(sparse_mask))
    return measurer.measure_lesions(sparse_mask, {})


def format_subtypes(lesion: Lesion) -> str:
    """Return the subtypes of `lesion`, such as "intraparenchymal + intraventricular"; empty without one."""
    return " + ".join(filter(None, (lesion.subtype, *lesion.additional_subtypes)))


def format_slice_range(first: int, last: int) -> str:
    """Return the inclusive slice indices `first` to `last` as numbers from 1, such as "12–18"."""
    return str(first + 1) if first == last else f"{first + 1}–{last + 1}"


def format_lesion(lesion: Lesion) -> str:
    """Return `lesion` as text, such as "Lesion 1: 12.3 mL, left, intraparenchymal, slices 12–18"."""
    slices = f"slice{'s' * (lesion.first != lesion.last)} {format_slice_range(lesion.first, lesion.last)}"
    details = (format_volume(lesion.volume_ml), lesion.side, format_subtypes(lesion), slices)
    return f"Lesion {lesion.label}: {', '.join(filter(None, details))}"


def _classify_side(mean: _RegionStatistics) -> Side:
    is_one_sided = min(mean.left_fraction, 1 - mean.left_fraction) < MIN_BILATERAL_FRACTION
    if is_one_sided and mean.midline_distance_mm >= MIDLINE_TOLERANCE_MM:
        return "left" if mean.left_fraction > 0.5 else "right"
    return "midline" if mean.midline_distance_mm < MAX_MIDLINE_DISTANCE_MM else "bilateral"


def _find_innermost_voxel(region: Region) -> tuple[int, int, int]:
    depths = cv2.distanceTransform(np.pad(region.pixels.view(np.uint8), 1), cv2.DIST_L2, 3)
    column, row = cv2.minMaxLoc(depths)[3]
    return region.slice_index, region.top + row - 1, region.left + column - 1
