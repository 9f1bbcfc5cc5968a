"""Lesion masks stored as images or volumes."""

from pathlib import Path

import numpy as np
from natsort import natsorted, ns
from PIL import Image

from napari_dgpmil.scans import Scan, ScanError, load_mask

LOSSLESS_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff")
LOSSY_SUFFIXES = (".jpg", ".jpeg", ".webp")


def read_mask(path: Path, scan: Scan) -> np.ndarray:
    """Return the volume, image or directory of images at `path` as a bool array shaped like `scan.hu`."""
    image_paths = natsorted(filter(_is_image, path.iterdir() if path.is_dir() else [path]), alg=ns.IGNORECASE)
    if not image_paths:
        return load_mask(path, scan) > 0
    if len(image_paths) != len(scan.hu):
        raise ScanError(f"The mask {path} has {len(image_paths)} slices, but the scan has {len(scan.hu)}.")
    return np.array([read_mask_image(image_path, scan) for image_path in image_paths])


def read_mask_image(path: Path, scan: Scan) -> np.ndarray:
    """Return (rows, columns) bool for one slice of `scan`: nonzero pixels, or bright ones if the format is lossy."""
    try:
        with Image.open(path) as image:
            if image.size[::-1] != scan.hu.shape[1:]:
                raise ScanError(f"The mask {path} has shape {image.size[::-1]}, but the scan {scan.hu.shape[1:]}.")
            # The values of a one-band image, palette images included, are labels.
            values = np.asarray(image) if len(image.getbands()) == 1 else np.asarray(image.convert("RGB")).max(axis=2)
    except (OSError, Image.DecompressionBombError) as error:
        raise ScanError(f"The mask {path} cannot be read: {error}") from error
    return values > (values.max() / 2 if path.suffix.lower() in LOSSY_SUFFIXES else 0)


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in LOSSLESS_SUFFIXES + LOSSY_SUFFIXES and not path.name.startswith(".")
