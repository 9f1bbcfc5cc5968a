"""A low-resolution copy of a scan, shared by validation and preprocessing."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from napari_dgpmil.inference.image_ops import Image, download, resize_bilinear
from napari_dgpmil.scans import AIR_HU, NOMINAL_FIELD_OF_VIEW_MM, Scan

from .clipping import ValueRange
from .parallel import map_in_threads
from .slabs import compute_slab_edges, compute_slice_positions_mm

THUMBNAIL_PIXEL_MM = 2.0
MAX_THUMBNAIL_SIZE = 400
SAMPLE_STEP_MM = 5.0
SATURATED_BONE_HU = 150.0  # keeps thin bone above soft tissue after averaging


@dataclass(frozen=True, eq=False)
class Thumbnails:
    """Slices sampled about SAMPLE_STEP_MM apart, including both ends, at about THUMBNAIL_PIXEL_MM."""

    hu: np.ndarray  # (samples, rows, columns) float32
    slice_indices: np.ndarray  # (samples,) ascending
    positions_mm: np.ndarray  # (samples,)
    spacing_mm: np.ndarray  # (2,) between rows, between columns

    @cached_property
    def sample_of_slice(self) -> np.ndarray:
        """(slices,) index of the nearest sample at or below each slice."""
        return np.repeat(np.arange(len(self.hu)), np.diff(self.slice_indices, append=self.slice_indices[-1] + 1))

    def compute_areas_cm2(self, masks: np.ndarray) -> np.ndarray:
        """Return the area of each of `masks`, (count, rows, columns) bool."""
        counts = [np.count_nonzero(mask) for mask in masks]  # far faster than with an `axis`
        return np.array(counts) * self.spacing_mm.prod() / 100


def get_spacing_mm(scan: Scan) -> np.ndarray:
    """Return the (row, column) spacing of `scan`, or a nominal one if it has no geometry."""
    if scan.geometry is None:
        return np.full(2, NOMINAL_FIELD_OF_VIEW_MM / max(scan.hu.shape[1:]))
    return np.array(scan.geometry.spacing_mm)


def create_thumbnails(scan: Scan, value_range: ValueRange) -> Thumbnails:
    """Sample and downscale the slices of `scan`, whose values span `value_range`."""
    positions_mm = compute_slice_positions_mm(scan)
    indices = np.unique([*compute_slab_edges(positions_mm, SAMPLE_STEP_MM)[:-1], len(scan.hu) - 1])
    field_of_view_mm = get_spacing_mm(scan) * scan.hu.shape[1:]
    shape = np.rint(field_of_view_mm / THUMBNAIL_PIXEL_MM).clip(1, MAX_THUMBNAIL_SIZE).astype(int)
    downscale = partial(create_thumbnail, shape=tuple(shape.tolist()), value_range=value_range)
    hu = np.stack(list(map_in_threads(downscale, [scan.hu[index] for index in indices])))
    return Thumbnails(hu, indices, positions_mm[indices], field_of_view_mm / shape)


def create_thumbnail(hu: Image, shape: tuple[int, ...], value_range: ValueRange) -> np.ndarray:
    """Average the slice `hu`, whose values span `value_range`, down to `shape`. Padding becomes AIR_HU."""
    hu = value_range.replace_saturated_values(hu, SATURATED_BONE_HU)
    while hu.shape[0] >= 1.5 * shape[0] and hu.shape[1] >= 1.5 * shape[1]:  # several times faster than INTER_AREA
        hu = resize_bilinear(hu, ((hu.shape[0] + 1) // 2, (hu.shape[1] + 1) // 2))
    thumbnail = download(resize_bilinear(hu.clip(min=AIR_HU), shape))
    thumbnail[thumbnail == 0] = AIR_HU  # Tissue rarely averages exactly 0 HU; zero padding does.
    return thumbnail
