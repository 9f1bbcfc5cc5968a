"""Image layers that another reader, or a script, opened."""

from dataclasses import replace

import numpy as np
from napari.layers import Image

from napari_dgpmil.progress import ProgressCallback
from napari_dgpmil.scans import Scan, ScanError, is_scan_path, scan_from_array

from .layers import LoadedScan, ScanOrigin

ADVICE = "Open its files with ☰ > Open scan."
CAUTION = (
    "This layer has no header. Its slices are assumed to be axial, with the face at the top{}; "
    "its sides are unknown, and so is whether contrast was given."
)
PIXEL_RANGE_MM = (0.1, 7.5)  # A layer scale outside this range is not in millimeters.
MAX_ASPECT_RATIO = 1.6  # of an axial slice
AIR_RANGE_HU, MIN_AIR_FRACTION = (-1100, -900), 0.02


def is_eight_bit(layer: Image) -> bool:
    """Return whether `layer` holds gray levels rather than Hounsfield units."""
    return layer.dtype == np.uint8


def import_layer(layer: Image, picture_window: str | None, progress_callback: ProgressCallback) -> LoadedScan:
    """Return `layer` as a scan: from its files if possible, since only they state order, sides and units.

    Args:
        layer: A layer that this plugin did not read.
        picture_window: The window that an 8-bit layer shows, if the user has stated it.
        progress_callback: Follows the reading of the files.
    """
    path = layer.source.path
    if path and is_scan_path(path, picture_window is not None):
        origin = ScanOrigin.find_preferred(path, picture_window, progress_callback)
        # The layer may hold one file of a series, or have been cropped since it was read.
        if origin.reference.slice_count in (*layer.level_shapes[0][:-2], 1 if layer.ndim == 2 else None):
            return origin.load(progress_callback)
    return LoadedScan(_convert_layer_data(layer, picture_window))


def _convert_layer_data(layer: Image, picture_window: str | None) -> Scan:
    if layer.rgb or layer.ndim > 3:
        raise ScanError(f"This layer is not a stack of grayscale slices. {ADVICE}")
    data = layer.data[0] if layer.multiscale else layer.data
    shape, scale = (1, *data.shape)[-3:], np.r_[1.0, layer.scale][-3:]
    pixel_mm = np.abs(scale[1:])
    is_scaled = (scale != 1).any() and scale[0] > 0 and (pixel_mm == pixel_mm.clip(*PIXEL_RANGE_MM)).all()
    extents = shape[1:] * (pixel_mm if is_scaled else np.ones(2))
    if extents.max() > MAX_ASPECT_RATIO * extents.min() or shape[0] == shape[1] != shape[2]:
        raise ScanError(f"The slice axis of this layer, of shape {data.shape}, cannot be identified. {ADVICE}")
    if not picture_window:
        _check_hounsfield_units(layer, np.asarray(data[..., ::4, ::4]))
    scan = scan_from_array(data, np.abs(scale) if is_scaled else None, name=layer.name, picture_window=picture_window)
    return replace(scan, cautions=(CAUTION.format("" if is_scaled else ", and 5 mm apart"),))


def _check_hounsfield_units(layer: Image, sample: np.ndarray) -> None:
    if is_eight_bit(layer):
        raise ScanError("8-bit images hold no Hounsfield units. If they show a brain window, tick the checkbox.")
    # Stored pixel values often have negative padding too, but no air near -1000.
    if np.mean((sample > AIR_RANGE_HU[0]) & (sample < AIR_RANGE_HU[1])) <= MIN_AIR_FRACTION:
        raise ScanError(f"This layer is not in Hounsfield units: it has no air near -1000. {ADVICE}")
