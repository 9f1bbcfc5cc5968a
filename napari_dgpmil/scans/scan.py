"""A CT volume and its geometry in patient coordinates."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from napari_dgpmil.errors import UserError

from .sources import DicomSource, VolumeSource

AIR_HU = -1024.0
MAX_AIR_HU = -500.0  # between air and fat
NOMINAL_FIELD_OF_VIEW_MM = 240.0  # assumed for scans without a pixel size
PICTURE_WINDOWS = {"brain": (40.0, 100.0)}  # name -> nominal (center, width), HU


class ScanError(UserError):
    """A scan cannot be read. The message names the file or attribute and the cause."""


@dataclass(frozen=True)
class Geometry:
    """The position of each acquired slice, in DICOM's coordinates: left, posterior, superior (LPS)."""

    origins_mm: np.ndarray  # (slices, 3) center of each slice's first pixel
    axes: np.ndarray  # (2, 3) unit vectors of increasing row and column
    spacing_mm: tuple[float, float]  # between rows, between columns
    thickness_mm: float | None = None  # nominal, if the file states it
    oriented: bool = True  # False if left and right are unknown
    thicknesses_mm: np.ndarray | None = None  # (slices,) replaces thickness_mm if the slices differ
    calibrated: bool = True  # False if the voxel size is an estimate: usable for preprocessing, never reported

    @property
    def positions_mm(self) -> np.ndarray:
        """(slices,) distance along the slice normal, ascending from inferior to superior."""
        return self.origins_mm @ np.cross(self.axes[1], self.axes[0])


class LegacyKey(NamedTuple):
    """The key of a version 1 review, for an input that release 0.1.0 loaded with different voxels."""

    content_id: str  # of the voxels as 0.1.0 loaded them
    slice_indices: tuple[int, ...]  # the current index of each slice of 0.1.0; empty if the slice axis differs


@dataclass(frozen=True, eq=False)
class Scan:
    """Axial slices from inferior to superior, with anterior in row 0 and the patient's right in column 0."""

    hu: np.ndarray  # (slices, rows, columns) float32 Hounsfield units; read-only
    name: str  # directory and series within the searched path; never a patient's name or ID
    geometry: Geometry | None = None  # None if the input has no pixel size, like raster images
    picture_window: str | None = None  # set for raster images: `hu` then spans only that nominal window
    header: dict[str, str] = field(default_factory=dict)  # DICOM keyword -> value; no patient identity
    cautions: tuple[str, ...] = ()  # sentences about how the scan was read
    slice_names: tuple[str, ...] = ()  # each slice's file name, if it has a file
    source: DicomSource | VolumeSource | None = field(default=None, repr=False)
    identifiers: dict[str, str] = field(default_factory=dict, repr=False)  # DICOM keyword -> value; identifying
    legacy_key: LegacyKey | None = field(default=None, repr=False)  # None if 0.1.0 loaded the same voxels

    @property
    def is_calibrated(self) -> bool:
        """Whether the input states its voxel size, so that lengths and volumes may be reported."""
        return self.geometry is not None and self.geometry.calibrated

    @cached_property
    def content_id(self) -> str:
        """A hash of the voxels, independent of path and file format. Stored reviews are keyed by it."""
        return compute_content_id(self.hu)


def compute_content_id(hu: np.ndarray) -> str:
    """Return the `Scan.content_id` of the (slices, rows, columns) array `hu`."""
    digest = hashlib.sha256(str(hu.shape).encode())
    for image in hu:
        digest.update(np.rint(np.fmax(image, AIR_HU).clip(max=32767)).astype("<i2").tobytes())
    return digest.hexdigest()[:32]
