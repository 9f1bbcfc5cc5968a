"""Scan to encoder input: slab averaging, denoising, windowing and the head crop."""

from dataclasses import dataclass, field
from functools import reduce
from operator import iadd

import numpy as np

from napari_dgpmil.inference.image_ops import Image, Uploader, get_namespace
from napari_dgpmil.models.spec import PreprocessingConfig, Window
from napari_dgpmil.progress import ProgressCallback, report_progress
from napari_dgpmil.scans import AIR_HU, PICTURE_WINDOWS, Scan, ScanError

from .anatomy import Anatomy, measure_anatomy
from .crop_boxes import compute_head_gate, compute_skull_box, compute_tissue_box
from .crops import apply_window, crop_and_resize
from .denoising import Smoothing, estimate_smoothing
from .parallel import map_in_threads
from .slabs import compute_slice_positions_mm, group_slices
from .thumbnails import create_thumbnail, get_spacing_mm
from .upsampling import find_acquired_slices, is_upsampled, remove_partial_volume, restore_acquired_slice


@dataclass(frozen=True)
class PreprocessedScan:
    """The encoder's input. A slab is one thick slice, or the mean of several thin ones."""

    pixels: Image  # (slabs, windows, size, size) uint8, on the device that computed them
    boxes: np.ndarray  # (slabs, 4) float32 top, left, height, width in scan pixels; may extend past the edge
    positions_mm: np.ndarray  # (slabs,) float32, from the first slice
    slab_of_slice: np.ndarray  # (slices,) index into the slabs, or -1 for an omitted slice


def preprocess_scan(
    scan: Scan,
    config: PreprocessingConfig,
    progress_callback: ProgressCallback | None = None,
    *,
    slice_mask: np.ndarray | None = None,
    upload: Uploader = np.asarray,
) -> PreprocessedScan:
    """Convert `scan` slab by slab, without copying the volume.

    Args:
        scan: The input, or `Validation.scan`.
        config: The model's preprocessing.
        progress_callback: Receives the count of completed slabs, and may raise to cancel.
        slice_mask: (slices,) bool; the other slices are omitted. By default, all are kept.
        upload: Moves slices to the device that averages, smooths, windows and crops them. By default, the CPU does.

    Raises:
        ScanError: `scan` consists of raster images, and `config` requires other windows.
    """
    windows, anatomy = _select_windows(scan, config), measure_anatomy(scan)
    # Padding must not shift the slab boundaries, nor a blank slice darken its slab.
    is_source = np.ones(len(scan.hu), bool) if slice_mask is None else slice_mask | ~anatomy.is_constant
    undoes_upsampling = config.undo_upsampling and is_upsampled(scan, anatomy)
    if undoes_upsampling and anatomy.brain:
        is_source &= find_acquired_slices(scan, anatomy.brain)
    positions_mm = compute_slice_positions_mm(scan)
    slabs, slab_of_slice = group_slices(positions_mm, config.slab_mm, is_source, slice_mask)
    gate = compute_head_gate(anatomy)
    converter = _SlabConverter(scan, config, windows, anatomy, gate, undoes_upsampling, is_source)
    if config.max_noise_hu and anatomy.brain:
        is_widest = np.arange(len(scan.hu)) == anatomy.thumbnails.slice_indices[anatomy.brain.widest]
        (widest_slab,), _ = group_slices(positions_mm, config.slab_mm, is_source, is_widest)
        hu, brain_mask = converter.average_slices(widest_slab), anatomy.brain.masks[anatomy.brain.widest]
        converter.smoothing = estimate_smoothing(hu, brain_mask, get_spacing_mm(scan), config.max_noise_hu)

    converter.upload = upload  # Only now, so that every device applies the same smoothing.
    crops, boxes = [], np.empty((len(slabs), 4), np.float32)
    for index, (slab_crops, box) in enumerate(map_in_threads(converter.convert_slab, slabs)):
        crops += slab_crops
        boxes[index] = box
        report_progress(progress_callback, index + 1, len(slabs))
    pixels = get_namespace(crops[0]).stack(crops).reshape(len(slabs), len(windows), *crops[0].shape)
    centers_mm = np.array([positions_mm[indices].mean() for indices in slabs], np.float32)
    return PreprocessedScan(pixels, boxes, centers_mm, slab_of_slice)


def _select_windows(scan: Scan, config: PreprocessingConfig) -> tuple[Window, ...]:
    if not scan.picture_window:
        return config.windows
    if (names := [window.name for window in config.windows]) != [scan.picture_window]:
        raise ScanError(
            f"This model requires the {', '.join(names)} windows, but PNG and JPEG images hold only the "
            f"{scan.picture_window} window. Use DICOM or NIfTI, which hold Hounsfield units."
        )
    # The images are already windowed, so their gray levels are kept.
    return (Window(scan.picture_window, *PICTURE_WINDOWS[scan.picture_window]),)


@dataclass
class _SlabConverter:
    """Holds what the slabs of one scan share. Its methods are thread-safe."""

    scan: Scan
    config: PreprocessingConfig
    windows: tuple[Window, ...]
    anatomy: Anatomy
    gate: np.ndarray  # from `compute_head_gate`
    undoes_upsampling: bool
    is_source: np.ndarray  # (slices,) bool: the slices that are not dropped as padding or as interpolated
    upload: Uploader = np.asarray
    smoothing: Smoothing = field(default_factory=Smoothing)

    def convert_slab(self, indices: np.ndarray) -> tuple[list[Image], np.ndarray]:
        """Return one crop for each window, and their box, for the slab of the slices `indices`."""
        hu = self.average_slices(indices)
        box = self._compute_box(hu, indices)
        if not self.scan.picture_window:
            hu = self.anatomy.value_range.replace_saturated_values(hu)
        hu = self.smoothing.apply(hu, get_spacing_mm(self.scan), self.anatomy.value_range)
        return [crop_and_resize(apply_window(hu, window), box, self.config.image_size) for window in self.windows], box

    def average_slices(self, indices: np.ndarray) -> Image:
        """Return the mean of the slices `indices`, without the defective ones unless all are."""
        if len(intact := indices[~self.anatomy.is_defective[indices]]):
            indices = intact
        if len(indices) == 1:
            index = indices[0]
            if self.undoes_upsampling and self.is_source[max(index - 2, 0) : index + 3].sum() == 1:
                return restore_acquired_slice(self.scan, index, self.upload)
            return self.upload(self.scan.hu[index])
        restore_bone = self.anatomy.value_range.restore_bone
        total = reduce(iadd, (restore_bone(self.upload(self.scan.hu[index])).clip(min=AIR_HU) for index in indices))
        total /= len(indices)
        return remove_partial_volume(total, self.scan, indices, self.upload) if self.undoes_upsampling else total

    def _compute_box(self, hu: Image, indices: np.ndarray) -> np.ndarray:
        if not self.config.crop_head:
            return np.array([0, 0, *hu.shape], np.float32)
        if not self.config.crop_skull:
            return compute_tissue_box(hu, self.scan).astype(np.float32)
        thumbnails = self.anatomy.thumbnails
        if len(indices) == 1 and indices[0] in thumbnails.slice_indices:
            thumbnail = thumbnails.hu[thumbnails.slice_indices.searchsorted(indices[0])]
        else:
            thumbnail = create_thumbnail(hu, thumbnails.hu.shape[1:], self.anatomy.value_range)
        sample = thumbnails.sample_of_slice[indices[len(indices) // 2]]
        brain_mask = self.anatomy.tissues.enclosed[sample]
        if self.anatomy.brain:
            brain_mask = brain_mask | self.anatomy.brain.masks[sample]
        return compute_skull_box(thumbnail, self.gate, brain_mask, self.scan).astype(np.float32)
