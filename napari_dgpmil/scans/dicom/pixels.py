"""Load the frames of a DICOM stack as Hounsfield units."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pydicom import uid

from ...progress import ProgressCallback, report_progress
from ..errors import wrap_read_errors
from ..geometry import build_geometry, compute_reorientation
from ..scan import AIR_HU, Geometry, LegacyKey, Scan, ScanError, compute_content_id
from ..sources import DicomSlice, DicomSource, Reorientation
from .attributes import LazyDataset
from .decoder_pool import DecoderPool, get_worker_count
from .frames import Frame
from .pixel_data import PixelData, read_pixel_data
from .sorting import group_by
from .zero_fill import count_trailing_zero_rows, find_zero_filled_frame

LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)
WRAPPED_AIR_RANGE = (-1024, -946)  # of stored values, relative to the modulus
MIN_WRAP_MODULUS = 4096
WRAP_CAUTION = "Negative values were stored as unsigned numbers; {modulus} was subtracted from them."
LOSSY_CAUTION = "The images have had lossy compression, which can hide faint bleeding."
UNORIENTED_CAUTION = "The slice has no {keywords}, so its orientation is unknown and no side is named."


class _FrameStatistics(NamedTuple):
    wrap_modulus: int  # 0 unless air is stored as a negative number modulo this
    zero_row_count: int  # trailing rows whose stored values are all 0


def build_stack_geometry(frames: Sequence[Frame]) -> tuple[Reorientation, Geometry | None]:
    """Return the reorientation and geometry of the sorted `frames`. The geometry is None without PixelSpacing."""
    plane, missing_keywords = frames[0].plane, frames[0].missing_keywords
    normal = np.cross(*plane.axes)
    directions = np.array([normal * np.sign(normal[2]), *plane.axes])
    reorientation = compute_reorientation(directions, slice_axis=0)
    if "PixelSpacing" in missing_keywords:
        return reorientation, None
    affine = np.eye(4)
    affine[:3, :3] = directions.T * [0, *plane.spacing_mm]
    matrix = reorientation.compute_index_matrix(reorientation.reorder_shape((len(frames), *plane.shape)))
    geometry = build_geometry(affine @ matrix, len(frames))
    thicknesses_mm = np.array([frame.thickness_mm or np.nan for frame in frames])
    thickness_range = np.ptp(thicknesses_mm)  # NaN if a frame states none
    return reorientation, replace(
        geometry,
        origins_mm=geometry.origins_mm + [frame.origin_mm for frame in frames],
        spacing_mm=(plane.spacing_mm[reorientation.order[1] - 1], plane.spacing_mm[reorientation.order[2] - 1]),
        thickness_mm=frames[0].thickness_mm if thickness_range <= 0.01 else None,
        thicknesses_mm=thicknesses_mm if thickness_range > 0.01 else None,
        oriented=not missing_keywords,
    )


def read_scan(frames: tuple[Frame, ...], cautions: tuple[str, ...], progress_callback: ProgressCallback | None) -> Scan:
    """Return an unnamed Scan of the sorted `frames`, whose cautions start with `cautions`."""
    reorientation, geometry = build_stack_geometry(frames)
    with wrap_read_errors(frames[0]):
        hu = np.empty(reorientation.reorder_shape((len(frames), *frames[0].plane.shape)), np.float32)
    stored_hu = reorientation.invert(hu)
    slices, statistics = _read_frames(frames, stored_hu, progress_callback)
    legacy_key = None
    if modulus := max(item.wrap_modulus for item in statistics):
        # Release 0.1.0 unwrapped only 12-bit values with a BitsStored of 12; a JPEG 2000 codestream can hold more.
        if modulus != MIN_WRAP_MODULUS or frames[0].file.pixel_format.bits_stored != 12:
            legacy_key = LegacyKey(compute_content_id(hu), tuple(range(len(hu))))
        cautions += (WRAP_CAUTION.format(modulus=modulus),)
        for frame, image in zip(frames, hu, strict=True):
            _unwrap_image(image, frame, modulus)
    zero_values_hu = [AIR_HU if 0 in frame.file.pixel_format.padding else frame.rescale[1] for frame in frames]
    index = find_zero_filled_frame(stored_hu, [item.zero_row_count for item in statistics], zero_values_hu)
    if index is not None:
        raise ScanError(f"{frames[index]}: its pixel data is zero-filled, as after an interrupted copy.")
    pixel_formats = {frame.file.pixel_format for frame in frames}
    if any(item.is_lossy or item.transfer_syntax in LOSSY_SYNTAXES for item in pixel_formats):
        cautions += (LOSSY_CAUTION,)
    if missing_keywords := frames[0].missing_keywords:
        cautions += (UNORIENTED_CAUTION.format(keywords=" or ".join(missing_keywords)),)
    slice_names, source = tuple(frame.file.entry.name for frame in frames), DicomSource(slices, reorientation)
    return Scan(hu, "", geometry, cautions=cautions, slice_names=slice_names, source=source, legacy_key=legacy_key)


def _read_frames(
    frames: Sequence[Frame], stored_hu: np.ndarray, progress_callback: ProgressCallback | None
) -> tuple[tuple[DicomSlice, ...], list[_FrameStatistics]]:
    """Fill `stored_hu`. This thread reads the files in turn, while worker threads decode and rescale their frames."""
    slices: dict[int, DicomSlice] = {}
    futures: dict[int, Future[_FrameStatistics]] = {}
    pending: deque[Future[_FrameStatistics]] = deque()
    worker_count = get_worker_count(len(frames))

    def decode_frame(index: int, pixel_data: PixelData) -> _FrameStatistics:
        with wrap_read_errors(frames[index]):
            stored = decoder_pool.decode_frame(pixel_data, frames[index].frame_index)
            return _rescale_image(stored, frames[index], stored_hu[index])

    def wait_for_frames(max_pending_count: int) -> None:
        while len(pending) > max_pending_count:
            if pending[0].done() or wait([pending[0]], timeout=0.1).done:
                pending.popleft().result()
            report_progress(progress_callback, len(futures) - len(pending), len(frames))

    # The pool exits first: killing its processes releases any thread that waits for one.
    with ThreadPoolExecutor(worker_count) as executor, DecoderPool() as decoder_pool:
        for indices in group_by(range(len(frames)), lambda index: frames[index].file.entry):
            file = frames[indices[0]].file
            with wrap_read_errors(file.entry):
                header_bytes, pixel_data = read_pixel_data(frames[indices[0]])
            parse_header = LazyDataset(header_bytes)
            for index in indices:
                frame_number = frames[index].frame_index + 1 if file.pixel_format.has_functional_groups else None
                slices[index] = DicomSlice(parse_header, frame_number)
                futures[index] = executor.submit(decode_frame, index, pixel_data)
                pending.append(futures[index])
                wait_for_frames(4 * worker_count)
        wait_for_frames(0)
    return tuple(slices[index] for index in sorted(slices)), [futures[index].result() for index in sorted(futures)]


def _may_wrap(frame: Frame) -> bool:
    """Return whether `frame` has no way to store air, unless as negative numbers in unsigned pixels."""
    return not frame.file.pixel_format.is_signed and frame.rescale[1] > -100


def _rescale_image(stored: np.ndarray, frame: Frame, hu: np.ndarray) -> _FrameStatistics:
    """Write the Hounsfield units of `stored` into `hu`, in float32 arithmetic, on which `content_id` depends."""
    (slope, intercept), padding = frame.rescale, frame.file.pixel_format.padding
    with np.errstate(all="ignore"):
        if slope == 1 and stored.itemsize <= 2:
            np.add(stored, np.float32(intercept), out=hu)
        else:
            np.multiply(stored, np.float32(slope), out=hu)
            hu += np.float32(intercept)
    if (stored.itemsize > 2 or max(abs(slope), abs(intercept)) > 1e9) and not np.isfinite(hu).all():
        raise ScanError("some pixels are not finite numbers (NaN or infinity)")
    if padding:
        is_padding = stored == padding[0] if len(padding) == 1 else (stored >= min(padding)) & (stored <= max(padding))
        np.copyto(hu, np.float32(AIR_HU), where=is_padding)
    modulus = 0
    if _may_wrap(frame) and stored.dtype.kind == "u":
        modulus = max(MIN_WRAP_MODULUS, 2 ** int(stored.max()).bit_length())
        is_wrapped_air = (stored >= modulus + WRAPPED_AIR_RANGE[0]) & (stored < modulus + WRAPPED_AIR_RANGE[1])
        modulus = modulus if np.count_nonzero(is_wrapped_air) > 0.05 * stored.size else 0
    return _FrameStatistics(modulus, count_trailing_zero_rows(stored))


def _unwrap_image(hu: np.ndarray, frame: Frame, modulus: int) -> None:
    if _may_wrap(frame):
        slope, intercept = frame.rescale
        # Twelve bits must also hold bone up to 3071; wider values wrap at half of their range.
        first_negative = max(modulus // 2, MIN_WRAP_MODULUS + WRAPPED_AIR_RANGE[0])
        hu[hu >= first_negative * slope + intercept] -= modulus * slope
