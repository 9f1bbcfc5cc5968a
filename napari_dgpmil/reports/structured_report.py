"""A result as a DICOM Structured Report (TID 1500)."""

import io
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from napari_dgpmil.detection import Lesion, Result, SliceResult, format_lesion
from napari_dgpmil.scans import DicomSlice, DicomSource, Scan

from .dicom_source import (
    PRODUCT,
    create_evidence,
    create_hemorrhage_code,
    create_series_arguments,
    encode_document,
    format_tracking_id,
)
from .scan_report import format_summary
from .text import format_finding

if TYPE_CHECKING:  # pydicom and highdicom are slow to import, so functions import them.
    from highdicom import sr
    from pydicom import Dataset

SERIES_NUMBER = 9001
PRIVATE_SCHEME = "99DGPMIL"
NO_UNITS, MILLILITER, MILLIMETER = ("1", "UCUM", "no units"), ("ml", "UCUM", "milliliter"), ("mm", "UCUM", "millimeter")
# Measurement -> (code value, scheme, meaning) of its name and of its unit.
MEASUREMENT_CODES = {
    "probability": (("P", PRIVATE_SCHEME, "Probability of intracranial haemorrhage"), NO_UNITS),
    "low": (("PLOW", PRIVATE_SCHEME, "Lower end of the 90% interval"), NO_UNITS),
    "high": (("PHIGH", PRIVATE_SCHEME, "Upper end of the 90% interval"), NO_UNITS),
    "threshold": (("THRESHOLD", PRIVATE_SCHEME, "Probability threshold"), NO_UNITS),
    "total_volume_ml": (("VTOTAL", PRIVATE_SCHEME, "Total lesion volume"), MILLILITER),
    "volume_ml": (("118565006", "SCT", "Volume"), MILLILITER),
    "diameter_mm": (("103339001", "SCT", "Long Axis"), MILLIMETER),
    "mean_hu": (("112031", "DCM", "Attenuation Coefficient"), ("[hnsf'U]", "UCUM", "Hounsfield unit")),
}
LATERALITY_CODES = {
    "left": ("7771000", "SCT", "Left"),
    "right": ("24028007", "SCT", "Right"),
    "bilateral": ("51440002", "SCT", "Bilateral"),
}


def build_structured_report(scan: Scan, result: Result, segmentation: bytes | None = None) -> bytes:
    """Return the Structured Report file of `result` on `scan`. Raises DicomExportError.

    It has a measurement group for the verdict, one for each finding, and one for each lesion. A lesion's group refers
    to its segment in `segmentation`, the output of `build_segmentation`, or else to its images. It names the patient.
    """
    return encode_document(scan, partial(_build_document, result, segmentation))


def _build_document(result: Result, segmentation_file: bytes | None, source: DicomSource) -> Dataset:
    from highdicom import sr
    from highdicom.coding_schemes import CodingSchemeIdentificationItem
    from pydicom import dcmread
    from pydicom.uid import generate_uid

    segmentation = dcmread(io.BytesIO(segmentation_file), stop_before_pixels=True) if segmentation_file else None
    groups = [_build_verdict_group(result)]
    for finding in result.sorted_findings:
        images, peak = source.slices[finding.first : finding.last + 1], result.slices[finding.peak]
        groups.append(_build_finding_group(format_finding(finding), images, peak))
    groups += [_build_lesion_group(lesion, source, segmentation) for lesion in result.lesions]  # type: ignore[misc]
    device = sr.DeviceObserverIdentifyingAttributes(generate_uid(entropy_srcs=[PRODUCT]), PRODUCT)
    observer = sr.ObserverContext(sr.CodedConcept("121007", "DCM", "Device"), device)
    procedure = sr.CodedConcept("30799-1", "LN", "CT Head WO contrast")
    content = sr.MeasurementReport(sr.ObservationContext(observer_device_context=observer), procedure, groups)
    headers = {image.header.SOPInstanceUID: image.header for image in source.slices}.values()
    first_header, *other_headers = headers
    return sr.ComprehensiveSR(
        evidence=[create_evidence(first_header), *other_headers, *([segmentation] if segmentation else [])],
        content=content[0],
        is_complete=True,
        coding_schemes=[CodingSchemeIdentificationItem(PRIVATE_SCHEME, name=PRODUCT)],
        **create_series_arguments(SERIES_NUMBER, "ICH detection", result.is_edited),
    )


def _build_verdict_group(result: Result) -> sr.MeasurementsAndQualitativeEvaluations:
    from highdicom import UID, sr

    measurements = _create_measurements(
        probability=result.probability,
        low=result.low,
        high=result.high,
        threshold=result.threshold,
        total_volume_ml=result.volume_ml,
    )
    identifier = sr.TrackingIdentifier(UID(), result.verdict + " (Uncertain)" * result.uncertain)
    group = sr.MeasurementsAndQualitativeEvaluations(identifier, measurements=measurements)
    _add_comments(group, [*format_summary(result), "Research use only. Not a medical device."])
    return group


def _build_finding_group(
    name: str, images: Sequence[DicomSlice], peak: SliceResult
) -> sr.MeasurementsAndQualitativeEvaluations:
    from highdicom import UID, sr

    return sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(UID(), name),
        source_images=_create_image_references(images),
        finding_type=create_hemorrhage_code(None),
        measurements=_create_measurements(probability=peak.probability, low=peak.low, high=peak.high),
    )


def _build_lesion_group(lesion: Lesion, source: DicomSource, segmentation: Dataset | None) -> sr.ContentSequence:
    from highdicom import UID, sr

    laterality = sr.CodedConcept(*LATERALITY_CODES[lesion.side]) if lesion.side in LATERALITY_CODES else None
    tracking_id, images = format_tracking_id(lesion), source.slices[lesion.first : lesion.last + 1]
    arguments: dict[str, Any] = {
        "finding_type": create_hemorrhage_code(lesion.subtype),
        "finding_sites": [sr.FindingSite(sr.CodedConcept("69536005", "SCT", "Head"), laterality)],
        "measurements": _create_measurements(
            volume_ml=lesion.volume_ml,
            diameter_mm=lesion.diameter_mm,
            mean_hu=lesion.mean_hu,
            probability=lesion.probability,
        ),
    }
    group: sr.ContentSequence
    if segmentation is None:
        identifier, references = sr.TrackingIdentifier(UID(), tracking_id), _create_image_references(images)
        group = sr.MeasurementsAndQualitativeEvaluations(identifier, source_images=references, **arguments)
    else:
        segment = next(item for item in segmentation.SegmentSequence if item.TrackingID == tracking_id)
        reference = sr.ReferencedSegment(
            segmentation.SOPClassUID,
            segmentation.SOPInstanceUID,
            segment.SegmentNumber,
            source_series=sr.SourceSeriesForSegmentation(images[0].header.SeriesInstanceUID),
        )
        identifier = sr.TrackingIdentifier(segment.TrackingUID, tracking_id)
        group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            identifier, referenced_segment=reference, **arguments
        )
    _add_comments(group, [format_lesion(lesion)])
    return group


def _create_measurements(**values: float | None) -> list[sr.Measurement]:
    """The keywords are keys of MEASUREMENT_CODES. None is left out."""
    from highdicom import sr

    return [
        sr.Measurement(sr.CodedConcept(*name), round(value, 4), sr.CodedConcept(*unit))
        for key, (name, unit) in MEASUREMENT_CODES.items()
        if (value := values.get(key)) is not None
    ]


def _create_image_references(images: Sequence[DicomSlice]) -> list[sr.SourceImageForMeasurementGroup]:
    from highdicom import sr

    frame_numbers: dict[tuple[str, str], list[int]] = {}
    for image in images:
        numbers = frame_numbers.setdefault((image.header.SOPClassUID, image.header.SOPInstanceUID), [])
        numbers += filter(None, [image.frame_number])
    return [sr.SourceImageForMeasurementGroup(*uids, numbers or None) for uids, numbers in frame_numbers.items()]


def _add_comments(group: sr.ContentSequence, comments: Sequence[str]) -> None:
    from highdicom import sr

    name = sr.CodedConcept("121106", "DCM", "Comment")
    group[0].ContentSequence.extend([sr.TextContentItem(name, text, "CONTAINS") for text in comments])
