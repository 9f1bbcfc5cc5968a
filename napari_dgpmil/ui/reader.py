"""The reader and the samples that napari.yaml declares."""

from collections.abc import Callable
from functools import partial
from os.path import commonpath
from pathlib import Path

import numpy as np
from napari.utils.notifications import show_error, show_info

import napari_dgpmil_samples as samples
from napari_dgpmil.scans import ScanError, is_scan_path

from .layers import LoadedScan, ScanOrigin, escape_markup, get_layer_options

type LayerTuples = list[tuple[np.ndarray, dict[str, object], str] | tuple[None]]
NO_LAYER: LayerTuples = [(None,)]  # napari's value for a successful read that adds nothing


def get_reader(path: str | list[str]) -> Callable[[str | list[str]], LayerTuples] | None:
    """Return the reader if `path`, or the first of several that are opened as a stack, holds a scan."""
    paths = [path] if isinstance(path, str) else path
    return read_paths if paths and is_scan_path(paths[0]) else None


def read_paths(path: str | list[str]) -> LayerTuples:
    """Return the preferred scan of `path`. Several paths stand for their common directory."""
    return _read_scan(lambda: path if isinstance(path, str) else commonpath(path))


def load_phantom_sample() -> LayerTuples:
    """Return the synthetic head."""
    return _convert_to_layers(LoadedScan(samples.create_phantom()))


def load_rsna_bleed_sample() -> LayerTuples:
    """Download and return the RSNA head with a hemorrhage."""
    return _download_sample("rsna-bleed")


def load_ge_tilted_sample() -> LayerTuples:
    """Download and return the head with gantry tilt."""
    return _download_sample("ge-tilted")


def _download_sample(name: str) -> LayerTuples:
    layers = _read_scan(partial(samples.download, name))
    return [] if layers is NO_LAYER else layers


def _read_scan(get_path: Callable[[], str | Path]) -> LayerTuples:
    try:
        origin = ScanOrigin.find_preferred(get_path())
        loaded = origin.load()
    except ScanError as error:
        show_error(escape_markup(str(error)))
        return NO_LAYER
    if len(origin.siblings) > 1:
        show_info(f"Opened 1 of {len(origin.siblings)} scans. The ICH detection widget lists the others.")
    return _convert_to_layers(loaded)


def _convert_to_layers(loaded: LoadedScan) -> LayerTuples:
    return [(loaded.scan.hu, get_layer_options(loaded), "image")]
