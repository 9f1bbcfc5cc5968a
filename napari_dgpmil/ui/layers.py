"""Scans as napari image layers."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from napari.layers import Image, Layer

from napari_dgpmil.detection.series import select_preferred_scan
from napari_dgpmil.detection.slabs import compute_slice_positions_mm
from napari_dgpmil.detection.thumbnails import get_spacing_mm
from napari_dgpmil.models import WINDOWS
from napari_dgpmil.progress import ProgressCallback
from napari_dgpmil.scans import PICTURE_WINDOWS, Scan, ScanReference, ScanType, find_scans

SCAN_KEY, OVERLAY_KEY = "napari-dgpmil scan", "napari-dgpmil overlay"  # in a layer's metadata


@dataclass(frozen=True)
class ScanOrigin:
    """One scan of a path."""

    path: Path  # absolute
    reference: ScanReference
    siblings: tuple[ScanReference, ...] = ()  # the scans that the picker offers, including this one

    @classmethod
    def find_preferred(
        cls, path: str | Path, picture_window: str | None = None, progress_callback: ProgressCallback | None = None
    ) -> ScanOrigin:
        """Return the preferred one of `find_scans(path, picture_window, progress_callback)`."""
        references = tuple(find_scans(path, picture_window, progress_callback))
        return cls(Path(path).resolve(), select_preferred_scan(references), references)

    @classmethod
    def find_containing(cls, path: Path, progress_callback: ProgressCallback | None = None) -> ScanOrigin:
        """Return the scan in the file `path`. A single DICOM slice stands for its series in the same directory."""
        origin = cls.find_preferred(path := path.absolute(), None, progress_callback)
        if origin.reference.scan_type is not ScanType.DICOM or origin.reference.slice_count > 1:
            return origin
        references = tuple(find_scans(path.parent, None, progress_callback))
        series = (cls(path.parent, reference, references) for reference in references if path in reference.files)
        return next(series, origin)

    def list_alternatives(self) -> list[ScanOrigin]:
        """Return the other scans of the path."""
        return [replace(self, reference=sibling) for sibling in self.siblings if sibling is not self.reference]

    def load(self, progress_callback: ProgressCallback | None = None) -> LoadedScan:
        """Read the pixels, reporting to `progress_callback`."""
        return LoadedScan(self.reference.load(progress_callback), self)

    @property
    def name(self) -> str:
        """The scan's name, preceded by the path's unless it already names a file or a subdirectory."""
        name, is_nested = (
            self.reference.name,
            any(self.path in file.parent.parents for file in self.reference.files[:1]),
        )
        return name if is_nested or name.startswith(self.path.name) else f"{self.path.name}: {name}"


@dataclass(frozen=True)
class LoadedScan:
    """A scan in memory."""

    scan: Scan
    origin: ScanOrigin | None = None  # None for a scan that has no file


def get_layer_options(loaded: LoadedScan) -> dict[str, object]:
    """Return the `add_image` arguments for `loaded`. The layer holds the slices as acquired."""
    scan, steps_mm = loaded.scan, np.diff(compute_slice_positions_mm(loaded.scan))
    return {
        "name": escape_markup((loaded.origin or scan).name),
        "scale": (float(np.median(steps_mm)) if len(steps_mm) else 1.0, *get_spacing_mm(scan).tolist()),
        "axis_labels": ("axial", "coronal", "sagittal"),
        "contrast_limits": get_window_limits("brain", scan.picture_window),
        "interpolation2d": "linear",
        "rgb": False,
        "metadata": {SCAN_KEY: loaded},
    }


def get_window_limits(name: str, picture_window: str | None = None) -> tuple[float, float]:
    """Return the lowest and highest HU of the window `name`. Raster images in that `picture_window` show as saved."""
    center, width = PICTURE_WINDOWS[name] if name == picture_window else (WINDOWS[name].center, WINDOWS[name].width)
    return center - width / 2, center + width / 2


def get_loaded_scan(layer: Image) -> LoadedScan | None:
    """Return the scan that this plugin read into `layer`, unless the layer's data has been replaced since."""
    loaded = layer.metadata.get(SCAN_KEY)
    return loaded if loaded and layer.data is loaded.scan.hu else None


def is_scan_candidate(layer: Layer) -> bool:
    """Return whether `layer` is an image other than the widget's overlays."""
    return isinstance(layer, Image) and OVERLAY_KEY not in layer.metadata


def escape_markup(text: str) -> str:
    """Replace the angle brackets of `text`, which napari's tooltips and notifications would parse as HTML."""
    return text.replace("<", "‹").replace(">", "›")
