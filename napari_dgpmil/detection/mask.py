"""An immutable, compressed label volume, for results and reviews."""

import base64
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import cv2
import numpy as np

MAX_LABEL = 255


class MaskJson(TypedDict):
    shape: list[int]
    planes: list[tuple[int, int, int, int, int, str]]  # slice index, top, left, height, width, base64 of zlib


class MaskPlane(NamedTuple):
    """The bounding box of one slice's labels, and its pixels."""

    top: int
    left: int
    height: int
    width: int
    data: bytes  # zlib of the (height, width) uint8 labels

    @classmethod
    def encode(cls, labels: np.ndarray, top: int = 0, left: int = 0) -> MaskPlane | None:
        """Compress the 2-D `labels`, whose first pixel is at (`top`, `left`). Return None if all are zero."""
        labels = np.ascontiguousarray(labels, np.uint8)
        column, row, width, height = cv2.boundingRect(labels)
        if not width:
            return None
        data = zlib.compress(labels[row : row + height, column : column + width].tobytes(), level=3)
        return cls(top + row, left + column, height, width, data)

    @property
    def window(self) -> tuple[slice, slice]:
        """The bounding box, as an index into the slice."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def decode(self) -> np.ndarray:
        """Return the read-only (height, width) uint8 labels. Raises ValueError if `data` is damaged."""
        decompressor = zlib.decompressobj()
        try:
            pixels = decompressor.decompress(self.data, self.height * self.width + 1)
        except zlib.error as error:
            raise ValueError(f"the mask data is damaged: {error}") from error
        if not decompressor.eof:
            raise ValueError(f"the mask data does not hold {self.height} × {self.width} pixels")
        return np.frombuffer(pixels, np.uint8).reshape(self.height, self.width)


@dataclass(frozen=True)
class SparseMask:
    """uint8 labels shaped like `Scan.hu`. Copies share their unchanged planes."""

    shape: tuple[int, ...]  # (slices, rows, columns)
    planes: Mapping[int, MaskPlane] = field(default_factory=dict, repr=False)  # by slice index; none is empty

    @classmethod
    def from_array(cls, labels: np.ndarray) -> SparseMask:
        """Compress the (slices, rows, columns) array `labels`, whose values are 0 to 255."""
        return cls(labels.shape).with_planes(dict(enumerate(map(MaskPlane.encode, labels))))

    @classmethod
    def from_json(cls, content: MaskJson) -> SparseMask:
        """Invert `to_json`. Raises ValueError if a plane is outside the shape. No plane is decompressed."""
        slice_count, row_count, column_count = content["shape"]
        planes = {}
        for index, top, left, height, width, data in content["planes"]:
            is_inside = 0 <= top < top + height <= row_count and 0 <= left < left + width <= column_count
            if not (is_inside and 0 <= index < slice_count):
                raise ValueError(f"the mask of slice index {index} is outside the shape {content['shape']}")
            planes[index] = MaskPlane(top, left, height, width, base64.b64decode(data, validate=True))
        return cls((slice_count, row_count, column_count), planes)

    @property
    def slice_indices(self) -> list[int]:
        """The slices that have a label, in ascending order."""
        return sorted(self.planes)

    def to_json(self) -> MaskJson:
        """Return the form that reviews and stored results hold."""
        planes = [(i, *self.planes[i][:4], base64.b64encode(self.planes[i].data).decode()) for i in self.slice_indices]
        return {"shape": list(self.shape), "planes": planes}

    def to_array(self) -> np.ndarray:
        """Return a new (slices, rows, columns) uint8 array."""
        labels = np.zeros(self.shape, np.uint8)
        for index, plane in self.planes.items():
            labels[index][plane.window] = plane.decode()
        return labels

    def get_plane(self, index: int) -> np.ndarray:
        """Return the labels of slice `index` as a new (rows, columns) uint8 array."""
        labels = np.zeros(self.shape[1:], np.uint8)
        if plane := self.planes.get(index):
            labels[plane.window] = plane.decode()
        return labels

    def with_planes(self, planes: Mapping[int, MaskPlane | None]) -> SparseMask:
        """Return a copy with `planes` replaced. None clears a slice."""
        return SparseMask(self.shape, {index: plane for index, plane in {**self.planes, **planes}.items() if plane})

    def without_slices(self, indices: Iterable[int]) -> SparseMask:
        """Return a copy with the slices `indices` cleared."""
        return self.with_planes(dict.fromkeys(indices))

    def merge(self, other: SparseMask) -> SparseMask:
        """Return a copy that also has the labels of `other`, which take precedence."""
        planes: dict[int, MaskPlane | None] = {}
        for index, plane in other.planes.items():
            labels, added = self.get_plane(index), plane.decode()
            np.copyto(labels[plane.window], added, where=added > 0)
            planes[index] = MaskPlane.encode(labels)
        return self.with_planes(planes)

    def find_changed_slices(self, other: SparseMask) -> set[int]:
        """Return the indices of the slices that differ from those of `other`."""
        return {index for index, _ in self.planes.items() ^ other.planes.items()}
