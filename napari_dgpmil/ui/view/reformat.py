"""Multiplanar reformats in true proportion.

A napari layer has one step for each axis, and cannot be sliced through a shear. A scan with gantry tilt or uneven
steps is therefore resampled, one requested plane at a time, so that a reformat takes no memory of its own.
"""

import numpy as np

from napari_dgpmil.detection.slabs import compute_slice_positions_mm
from napari_dgpmil.detection.thumbnails import get_spacing_mm
from napari_dgpmil.scans import Scan, find_gaps

MAX_PLANE_COUNT = 2048  # along the slice normal; every OpenGL implementation has textures of this size

type Key = tuple[int | slice, ...]
type Voxel = tuple[int, int, int]  # slice, row and column of the scan


class ReformatGrid:
    """An even grid along the slice normal, the rows and the columns of a scan of two or more slices."""

    def __init__(self, scan: Scan) -> None:
        positions_mm, pixel_mm = compute_slice_positions_mm(scan), get_spacing_mm(scan).tolist()
        steps_mm, geometry = np.diff(positions_mm), scan.geometry
        start_mm, stop_mm = -steps_mm[0] / 2, positions_mm[-1] + steps_mm[-1] / 2
        step_mm = max(min(*pixel_mm, steps_mm.min()), (stop_mm - start_mm) / MAX_PLANE_COUNT)
        planes_mm = np.arange(start_mm + step_mm / 2, stop_mm, step_mm)

        self.scale = (float(step_mm), *pixel_mm)
        # (planes,) the fractional index of the scan's slice at each plane, and the nearest slice
        self.slice_coordinates = np.interp(planes_mm, positions_mm, np.arange(len(positions_mm)))
        self.slice_indices = np.rint(self.slice_coordinates).astype(int)
        self.is_imaged = np.ones(len(planes_mm), bool)  # False within a gap between slices
        self.offsets = np.zeros((len(positions_mm), 2), int)  # (slices, 2) row and column of each slice's first pixel
        if geometry:
            offsets = geometry.origins_mm @ geometry.axes.T / pixel_mm
            self.offsets = np.rint(offsets - offsets.min(axis=0)).astype(int)
            for index, unimaged_mm in find_gaps(geometry):
                self.is_imaged &= np.abs(planes_mm - positions_mm[index : index + 2].mean()) >= unimaged_mm / 2
        self.shape = (len(planes_mm), *(scan.hu.shape[1:] + self.offsets.max(axis=0)).tolist())

    def map_to_scan(self, point: np.ndarray) -> Voxel:
        """Return the scan's voxel at the grid index `point`. Its row and column may lie outside the scan."""
        index = int(self.slice_indices[np.clip(point[0], 0, self.shape[0] - 1)])
        row, column = (point[1:] - self.offsets[index]).tolist()
        return index, row, column

    def map_from_scan(self, voxel: Voxel) -> tuple[int, ...]:
        """Return the grid index of the center of the scan's `voxel`."""
        distances = np.abs(self.slice_coordinates - voxel[0])
        return int(np.median(np.flatnonzero(distances == distances.min()))), *(voxel[1:] + self.offsets[voxel[0]])


class ReformattedVolume:
    """A view of `volume`, which is shaped like the scan, on `grid`. It takes integer and slice indices.

    Integer volumes use the nearest slice and can be written to; others are interpolated linearly between slices.
    Voxels that were not imaged read as `fill_value`.
    """

    ndim = 3

    def __init__(self, volume: np.ndarray, grid: ReformatGrid, fill_value: float = 0) -> None:
        self._volume, self._grid, self._fill_value = volume, grid, volume.dtype.type(fill_value)
        self.shape, self.dtype, self.size = grid.shape, volume.dtype, int(np.prod(grid.shape))

    def __getitem__(self, key: Key) -> np.ndarray:
        coordinates = self._grid.slice_coordinates
        if np.issubdtype(self.dtype, np.integer):
            values = self._read(key, self._grid.slice_indices)
        else:
            lower, upper = (self._read(key, round_(coordinates).astype(int)) for round_ in (np.floor, np.ceil))
            values = lower + (upper - lower) * (coordinates % 1).astype(self.dtype)[self._expand_key(key)[0]]
        return values.reshape(np.broadcast_to(0, self.shape)[key].shape)

    def __setitem__(self, key: Key, values: np.ndarray) -> None:
        """Write the values that differ: several planes share one slice, and the unchanged ones must not win."""
        indices, is_inside = self._map_key(key, self._grid.slice_indices)
        values = np.broadcast_to(values, np.broadcast_to(0, self.shape)[key].shape).reshape(is_inside.shape)
        is_changed = is_inside & (values != self._volume[indices])
        self._volume[tuple(index[is_changed] for index in np.broadcast_arrays(*indices))] = values[is_changed]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    def _expand_key(self, key: Key) -> tuple[np.ndarray, ...]:
        """Return three index arrays that broadcast to the region `key`."""
        key = (*np.index_exp[key], *[slice(None)] * 3)
        return np.ix_(*(np.atleast_1d(np.arange(size)[part]) for size, part in zip(self.shape, key, strict=False)))

    def _map_key(self, key: Key, slice_indices: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        """Return the indices into the volume of the region `key`, and whether each lies inside it."""
        planes, rows, columns = self._expand_key(key)
        slices, (row_count, column_count) = slice_indices[planes], self._volume.shape[1:]
        rows, columns = rows - self._grid.offsets[slices, 0], columns - self._grid.offsets[slices, 1]
        clipped_rows, clipped_columns = rows.clip(0, row_count - 1), columns.clip(0, column_count - 1)
        is_inside = (self._grid.is_imaged[planes] & (rows == clipped_rows)) & (columns == clipped_columns)
        return (slices, clipped_rows, clipped_columns), is_inside

    def _read(self, key: Key, slice_indices: np.ndarray) -> np.ndarray:
        indices, is_inside = self._map_key(key, slice_indices)
        return np.where(is_inside, self._volume[indices], self._fill_value)
