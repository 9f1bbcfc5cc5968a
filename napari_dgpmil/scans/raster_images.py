"""Directories of 8-bit PNG, JPEG or similar images, each read as one scan in a stated window."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ..progress import ProgressCallback, report_progress
from . import limits
from .entries import FileEntry
from .errors import wrap_read_errors
from .file_types import MASK_NAME
from .reference import ScanReference, ScanType
from .scan import PICTURE_WINDOWS, Scan, ScanError

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF")
MIN_SLICE_SIZE, MAX_SLICE_ASPECT_RATIO = 65, 2.0  # Smaller or more elongated images are icons and banners.
MAX_PREVIEW_COUNT = 2
RASTER_CAUTION = (
    "Read from 8-bit images, assumed to be in a {window} window and in name order from foot to head; "
    "they carry no Hounsfield units, measurements or sides."
)
WINDOW_REQUIRED_MESSAGE = (
    "PNG, JPEG and similar images have no Hounsfield units. If they show a brain window, "
    "pass --picture-window brain, or picture_window='brain' in Python."
)


def check_picture_window(picture_window: str | None) -> None:
    """Raise ScanError unless `picture_window` is None or a key of PICTURE_WINDOWS."""
    if picture_window is not None and picture_window not in PICTURE_WINDOWS:
        raise ScanError(f"Unknown picture window {picture_window!r}; use {' or '.join(PICTURE_WINDOWS)}.")


def convert_gray_to_hu(gray: np.ndarray, picture_window: str) -> np.ndarray:
    """Return float32 Hounsfield units for the uint8 array `gray`, which was saved in `picture_window`."""
    center, width = PICTURE_WINDOWS[picture_window]
    return np.linspace(center - width / 2, center + width / 2, 256, dtype=np.float32)[gray]


def build_raster_reference(entries: list[FileEntry], picture_window: str | None) -> ScanReference:
    """Return the images `entries` of one directory as one scan, which cannot load without a `picture_window`."""
    from natsort import natsorted, ns

    ordered = tuple(natsorted(entries, key=lambda entry: entry.name.rsplit(".", 1), alg=ns.IGNORECASE))
    name = str(ordered[0]) if len(ordered) == 1 else ordered[0].directory or "Pictures"
    if picture_window is None:
        return ScanReference(name, len(ordered), ordered, None, ScanType.RASTER, WINDOW_REQUIRED_MESSAGE)
    read_scan = partial(_read_scan, ordered, picture_window)
    return ScanReference(name, len(ordered), ordered, read_scan, ScanType.RASTER, picture_window=picture_window)


def remove_previews(entries: list[FileEntry], neighbors: list[ScanReference]) -> list[FileEntry]:
    """Return the images `entries` without previews of `neighbors`, the CT scans in the same directory.

    A preview is named like a file of a scan, or is one of very few images beside the scans of one patient.
    """
    stems = {_get_stem(entry) for reference in neighbors for entry in reference.entries}
    remaining = [entry for entry in entries if _get_stem(entry) not in stems]
    patients = {reference.patient_key for reference in neighbors if reference.scan_type is ScanType.DICOM}
    return [] if len(patients) == 1 and len(remaining) <= MAX_PREVIEW_COUNT else remaining


def is_mask_image(entry: FileEntry) -> bool:
    """Return whether `entry` is named like a mask and has almost no intermediate gray levels."""
    if not MASK_NAME.search(entry.name):
        return False
    try:
        with wrap_read_errors(entry), _open_image(entry) as image:
            limits.check_scan_shape(1, image.height, image.width)
            gray = np.asarray(image.convert("L"))
    except ScanError:
        return False
    return bool(np.mean((gray > 32) & (gray < gray.max() - 32.0)) < 0.01)


def is_icon_image(entry: FileEntry) -> bool:
    """Return whether the image `entry` is too small or too elongated to be a CT slice."""
    try:
        with wrap_read_errors(entry), _open_image(entry) as image:
            return min(image.size) < MIN_SLICE_SIZE or max(image.size) > MAX_SLICE_ASPECT_RATIO * min(image.size)
    except ScanError:
        return False


def _get_stem(entry: FileEntry) -> str:
    """Strip the alphabetic suffixes: `ct.nii.gz` and `ct.png` give `ct`; a UID keeps its numeric parts."""
    stem, _, suffix = entry.name.rpartition(".")
    return _get_stem(FileEntry("", stem)) if stem and suffix.isalpha() else entry.name


@contextmanager
def _open_image(entry: FileEntry) -> Iterator[ImageFile]:
    from PIL import Image

    limits.check_byte_count(entry.get_size(), limits.MAX_BUFFERED_BYTES)
    with entry.open() as stream:
        content = stream.read()
    with Image.open(io.BytesIO(content), formats=PILLOW_FORMATS) as image:
        # A JPEG decoder turns zeros into pixels without an error.
        if image.format == "JPEG" and content.endswith(bytes(64)) and not content.rstrip(b"\0").endswith(b"\xff\xd9"):
            raise ScanError("the file is zero-filled before its end-of-image marker, as after an interrupted copy")
        yield image


def _read_scan(entries: tuple[FileEntry, ...], picture_window: str, progress_callback: ProgressCallback | None) -> Scan:
    hu = np.empty(0, np.float32)
    for index, entry in enumerate(entries):
        with wrap_read_errors(entry):
            gray = _read_gray_image(entry, len(entries))
            if index == 0:
                hu = np.empty((len(entries), *gray.shape), np.float32)
            if gray.shape != hu.shape[1:]:
                raise ScanError(f"its shape {gray.shape} differs from {hu.shape[1:]}, the shape of {entries[0]}")
        hu[index] = convert_gray_to_hu(gray, picture_window)
        report_progress(progress_callback, index + 1, len(entries))
    cautions, slice_names = (RASTER_CAUTION.format(window=picture_window),), tuple(entry.name for entry in entries)
    return Scan(hu, name="", picture_window=picture_window, cautions=cautions, slice_names=slice_names)


def _read_gray_image(entry: FileEntry, slice_count: int) -> np.ndarray:
    """Return (rows, columns) uint8."""
    from PIL import ImageOps

    with _open_image(entry) as image:
        limits.check_scan_shape(slice_count, image.height, image.width)
        # Pillow reports 16-bit color as mode RGB and drops the low byte; only the raw mode shows the depth.
        if image.mode.startswith(("I", "F")) or any(";16" in str(tile.args) for tile in image.tile):
            pixel_type = "grayscale" if len(image.getbands()) == 1 else "colour"
            raise ScanError(
                f"it has 16-bit or deeper {pixel_type} pixels of unknown scale; use DICOM, NIfTI or 8-bit images"
            )
        if getattr(image, "n_frames", 1) > 1:
            raise ScanError("it is a multi-page image; save each slice as its own file")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "L":
            return np.asarray(image)
        rgb_image = image.convert("RGB")
        red, green, blue = (np.asarray(band, np.int16) for band in rgb_image.split())
        # The tolerances allow for chroma noise from lossy compression and for a small colored annotation.
        if np.mean(np.maximum(abs(red - green), abs(blue - green)) > 20) > 0.01:
            raise ScanError("it is a colour image; only grayscale images can be CT slices")
        return np.asarray(rgb_image.convert("L"))
