"""A result's mask as a DICOM Segmentation on the source frames, with one binary segment for each lesion."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np

from napari_dgpmil.detection import Lesion, Result, format_lesion
from napari_dgpmil.detection.mask import MAX_LABEL
from napari_dgpmil.scans import DicomSlice, DicomSource, Geometry, Scan

from .dicom_source import (
    PRODUCT,
    DicomExportError,
    create_evidence,
    create_hemorrhage_code,
    create_series_arguments,
    encode_document,
    format_tracking_id,
    is_valid_uid,
)

if TYPE_CHECKING:  # pydicom and highdicom are slow to import, so functions import them.
    from highdicom.seg import SegmentDescription
    from pydicom import Dataset

SERIES_NUMBER = 9002


def build_segmentation(scan: Scan, result: Result) -> bytes:
    """Return the DICOM SEG file of the lesions of `result` on `scan`. Raises DicomExportError.

    Segments are numbered from 1 in the order of the lesions' labels. The file names the patient.
    """
    return encode_document(scan, partial(_build_document, scan, result))


def _build_document(scan: Scan, result: Result, source: DicomSource) -> Dataset:
    from highdicom.seg import Segmentation

    if result.sparse_mask is None or not result.lesions:
        raise DicomExportError("it has no lesion.")
    if scan.geometry is None or not (scan.geometry.oriented and scan.is_calibrated):
        raise DicomExportError("its images lack a position, an orientation or a pixel spacing.")
    lesions, indices = sorted(result.lesions), result.sparse_mask.slice_indices
    segment_numbers = np.zeros(MAX_LABEL + 1, np.uint8)
    segment_numbers[[lesion.label for lesion in lesions]] = range(1, len(lesions) + 1)
    frames = np.stack([segment_numbers[result.sparse_mask.get_plane(index)] for index in indices])
    proxies = _create_proxy_images(scan, scan.geometry, source, indices)
    origin = "Mask edited by a reader" if result.is_edited else "Original model output"
    document = Segmentation(
        source_images=proxies,
        pixel_array=np.ascontiguousarray(source.reorientation.invert(frames)),
        segmentation_type="BINARY",
        segment_descriptions=[_describe_segment(number, lesion, result) for number, lesion in enumerate(lesions, 1)],
        manufacturer_model_name=PRODUCT,
        device_serial_number="0",
        content_label="ICH",
        content_description=origin + ", verdict uncertain" * result.uncertain,
        **create_series_arguments(SERIES_NUMBER, "ICH segmentation", result.is_edited),
    )
    images = {proxy.SOPInstanceUID: source.slices[index] for proxy, index in zip(proxies, indices, strict=True)}
    for frame in document.PerFrameFunctionalGroupsSequence:
        reference = frame.DerivationImageSequence[0].SourceImageSequence[0]
        if image := images.get(reference.ReferencedSOPInstanceUID):  # The frames of one slice share this item.
            _set_reference(reference, image.header, image.frame_number)
    del document.SourceImageSequence
    document.ReferencedSeriesSequence = _create_series_references(source.slices)
    return document


def _create_proxy_images(scan: Scan, geometry: Geometry, source: DicomSource, indices: Sequence[int]) -> list[Dataset]:
    """Return a conformant single-frame header for each slice in `indices`, with a temporary SOPInstanceUID.

    highdicom refuses sources that the reader accepts: several multi-frame files, a SeriesInstanceUID for each slice,
    decimal commas, a missing SliceThickness. So it gets these, and the true references are restored afterwards.
    """
    from pydicom import uid
    from pydicom.valuerep import format_number_as_ds

    # The (row, column) in `scan.hu` of each stored pixel gives the stored origin and axes.
    pixels = np.stack([source.reorientation.invert(grid[None])[0] for grid in np.indices(scan.hu.shape[1:])], axis=-1)
    steps_mm = geometry.axes * np.array(geometry.spacing_mm)[:, None]
    stored_steps_mm = (pixels[[1, 0], [0, 1]] - pixels[0, 0]) @ steps_mm
    spacing_mm = np.linalg.norm(stored_steps_mm, axis=1)
    first_header = source.slices[0].header
    frame_uid = first_header.get("FrameOfReferenceUID")
    frame_uid = frame_uid if is_valid_uid(frame_uid) else uid.generate_uid()
    slice_steps_mm = np.diff(geometry.positions_mm)
    proxies = []
    for index in indices:
        decimals = {
            "PixelSpacing": spacing_mm,
            "ImageOrientationPatient": (stored_steps_mm / spacing_mm[:, None])[::-1].ravel(),
            "ImagePositionPatient": geometry.origins_mm[index] + pixels[0, 0] @ steps_mm,
            "SliceThickness": [geometry.thickness_mm or (np.median(slice_steps_mm) if len(slice_steps_mm) else 1)],
        }
        proxy = create_evidence(first_header)
        proxy.update(
            {key: [format_number_as_ds(round(float(v), 8)) for v in values] for key, values in decimals.items()}  # type: ignore[misc]
        )
        proxy.SOPClassUID, proxy.SOPInstanceUID = uid.CTImageStorage, uid.generate_uid()
        proxy.FrameOfReferenceUID, (proxy.Rows, proxy.Columns) = frame_uid, pixels.shape[:2]
        proxies.append(proxy)
    return proxies


def _describe_segment(number: int, lesion: Lesion, result: Result) -> SegmentDescription:
    from highdicom import UID, AlgorithmIdentificationSequence, seg, sr

    is_drawn = lesion.probability is None
    family = sr.CodedConcept("123110", "DCM", "Artificial Intelligence")
    description = seg.SegmentDescription(
        segment_number=number,
        segment_label=format_tracking_id(lesion),
        segmented_property_category=sr.CodedConcept("49755003", "SCT", "Morphologically Abnormal Structure"),
        segmented_property_type=create_hemorrhage_code(lesion.subtype),
        algorithm_type="MANUAL" if is_drawn else "SEMIAUTOMATIC" if result.is_edited else "AUTOMATIC",
        algorithm_identification=None
        if is_drawn
        else AlgorithmIdentificationSequence(PRODUCT, family, version(PRODUCT)),
        tracking_uid=UID(),
        tracking_id=format_tracking_id(lesion),
    )
    description.SegmentDescription = format_lesion(lesion)
    return description


def _set_reference(reference: Dataset, header: Dataset, frame_number: int | None = None) -> None:
    reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = header.SOPClassUID, header.SOPInstanceUID
    if frame_number:
        reference.ReferencedFrameNumber = frame_number


def _create_series_references(images: Sequence[DicomSlice]) -> list[Dataset]:
    from pydicom import Dataset

    series: dict[str, Dataset] = defaultdict(Dataset)
    for header in {image.header.SOPInstanceUID: image.header for image in images}.values():
        _set_reference(reference := Dataset(), header)
        item = series[header.SeriesInstanceUID]
        item.SeriesInstanceUID = header.SeriesInstanceUID
        item.setdefault("ReferencedInstanceSequence", []).value.append(reference)
    return list(series.values())
