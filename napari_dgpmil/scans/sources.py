"""The types of `Scan.source`, which map an array shaped like `Scan.hu` back to the input's grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from pydicom import Dataset


@dataclass(frozen=True)
class Reorientation:
    """The transpose and flips from a stored 3-D array to the axis order of `Scan.hu`."""

    order: tuple[int, ...] = (0, 1, 2)  # the stored axes that become slices, rows and columns
    flipped: tuple[int, ...] = ()  # the axes to flip after the transpose, ascending

    def apply(self, stored: np.ndarray) -> np.ndarray:
        """Return a (slices, rows, columns) view of `stored`."""
        return np.flip(stored.transpose(self.order), self.flipped)

    def invert(self, volume: np.ndarray) -> np.ndarray:
        """Return a view of the (slices, rows, columns) array `volume` in the stored axis order."""
        return np.flip(volume, self.flipped).transpose(np.argsort(self.order).tolist())

    def reorder_shape(self, stored_shape: Sequence[int]) -> tuple[int, ...]:
        """Return the (slices, rows, columns) shape of an array of `stored_shape`."""
        return tuple(stored_shape[axis] for axis in self.order)

    def compute_index_matrix(self, shape: Sequence[int]) -> np.ndarray:
        """Return the (4, 4) affine from an index into a (slices, rows, columns) `shape` to the stored index."""
        matrix = np.eye(4)[:, [*self.order, 3]]
        for axis in self.flipped:
            matrix[self.order[axis], [axis, 3]] = -1, shape[axis] - 1
        return matrix


@dataclass(frozen=True)
class DicomSlice:
    """The DICOM image that one slice came from. It holds the patient's identity."""

    parse_header: Callable[[], Dataset]  # parses on the first call; the frames of one file share it
    frame_number: int | None  # from 1, as in ReferencedFrameNumber; None for a single-frame image

    @property
    def header(self) -> Dataset:
        """The file's dataset, without pixels."""
        return self.parse_header()


@dataclass(frozen=True)
class DicomSource:
    """The frames of a DICOM scan. `reorientation.invert(mask)[i]` is on the stored pixels of `slices[i]`."""

    slices: tuple[DicomSlice, ...]  # in the order of `Scan.hu`
    reorientation: Reorientation  # never moves or flips axis 0


@dataclass(frozen=True)
class VolumeGrid:
    """The voxel grid that a volume file or image states, in NIfTI's terms."""

    shape: tuple[int, ...]  # three axes, the fastest-varying first
    affine: np.ndarray  # (4, 4) voxel index to RAS, in `unit`
    code: int  # NIfTI's xform code; 0 if no orientation is stated, so that `affine` holds only the voxel size
    unit: str = "mm"  # as nibabel names it
    qform: np.ndarray | None = None  # (4, 4) of a NIfTI file that has both an sform and a qform


@dataclass(frozen=True)
class VolumeSource:
    """The grid of a volume file or image. `reorientation.invert(mask)` is on `grid`."""

    grid: VolumeGrid
    reorientation: Reorientation
