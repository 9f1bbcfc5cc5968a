"""The result format: one object of `detect --json` or results.json. Its keys are independent of attribute names."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from napari_dgpmil.detection import Finding, Lesion, Result, SliceResult, Status
from napari_dgpmil.reviews import Review
from napari_dgpmil.scans import Scan, ScanReference

FORMAT_VERSION = 1
type Record = dict[str, Any]  # a JSON object

# JSON key -> attribute name
SCAN_FIELDS = {
    "scan": "scan", "reason": "reason", "probability": "probability", "low": "low", "high": "high",
    "threshold": "threshold", "coverage": "coverage", "model": "model", "device": "device",
    "volume_ml": "volume_ml", "subtype_probabilities": "subtype_probabilities", "edited": "is_edited",
}  # fmt: skip
SLICE_FIELDS = {
    "index": "index", "probability": "probability", "low": "low", "high": "high", "attention": "attention",
    "flagged": "flagged",
}  # fmt: skip
FINDING_FIELDS = {"first": "first", "last": "last", "peak": "peak", "probability": "probability", "subtype": "subtype"}
LESION_FIELDS = {
    "label": "label", "volume_ml": "volume_ml", "side": "side", "subtype": "subtype", "first": "first", "last": "last",
    "probability": "probability", "center": "center", "diameter_mm": "diameter_mm", "mean_hu": "mean_hu",
    "additional_subtypes": "additional_subtypes",
}  # fmt: skip
# JSON key -> DICOM keyword
IDENTIFIER_KEYWORDS = {
    "patient_id": "PatientID", "study_date": "StudyDate", "study_time": "StudyTime",
    "accession_number": "AccessionNumber", "study_uid": "StudyInstanceUID", "series_uid": "SeriesInstanceUID",
}  # fmt: skip


def serialize_result(source: str, result: Result) -> Record:
    """Return the record of `result`. `source` is the input path as the user typed it."""
    return {
        "format_version": FORMAT_VERSION,
        "source": source,
        "status": result.status.value,
        "verdict": result.verdict,
        "uncertain": result.uncertain,
        **_serialize_fields(result, SCAN_FIELDS),
        "subtypes": list(result.subtypes),
        "cautions": list(result.cautions),
        "findings": [_serialize_fields(finding, FINDING_FIELDS) for finding in result.findings],
        "lesions": [_serialize_fields(lesion, LESION_FIELDS) for lesion in result.lesions],
        "slices": [_serialize_fields(row, SLICE_FIELDS) for row in result.slices],
    }


def parse_result(record: Record) -> Result:
    """Invert `serialize_result`. A record holds no mask or activation maps. Keys added later may be absent."""
    return Result(
        status=Status(record["status"]),
        cautions=tuple(record["cautions"]),
        findings=tuple(Finding(**_parse_fields(finding, FINDING_FIELDS)) for finding in record["findings"]),
        lesions=tuple(Lesion(**_parse_fields(lesion, LESION_FIELDS)) for lesion in record.get("lesions", ())),
        slices=tuple(SliceResult(**_parse_fields(row, SLICE_FIELDS)) for row in record["slices"]),
        **_parse_fields(record, SCAN_FIELDS),
    )


def serialize_headers(scan: Scan | ScanReference | None, include_identifiers: bool) -> Record:
    """Return the acquisition attributes of `scan`, and its identifiers only if `include_identifiers`."""
    header, identifiers = (scan.header, scan.identifiers) if scan else ({}, {})
    scanner = " ".join(header[keyword] for keyword in ("Manufacturer", "ManufacturerModelName") if keyword in header)
    return {
        "scanner": scanner or None,
        "kernel": header.get("ConvolutionKernel"),
        "slice_thickness_mm": _get_slice_thickness_mm(scan),
        **{key: identifiers.get(keyword) for key, keyword in IDENTIFIER_KEYWORDS.items() if include_identifiers},
    }


def serialize_review(review: Review) -> Record:
    """Return the value of a record's "review" key."""
    slice_labels = {str(index): label for index, label in sorted(review.slices.items())}
    return {"label": review.label, "slices": slice_labels, "reader": review.reader, "comment": review.comment}


def encode_records(records: Iterable[Record]) -> Iterator[bytes]:
    """Yield a JSON array of `records` in chunks, one record on each line."""
    yield b"["
    for index, record in enumerate(records):
        yield (b",\n" if index else b"\n") + json.dumps(record).encode()
    yield b"\n]\n"


def _get_slice_thickness_mm(scan: Scan | ScanReference | None) -> float | None:
    """Return the nominal thickness of a loaded scan, or the median where its slices differ."""
    geometry = scan.geometry if isinstance(scan, Scan) and scan.is_calibrated else None
    if geometry is None:
        return None
    thickness_mm = geometry.thickness_mm if geometry.thicknesses_mm is None else np.median(geometry.thicknesses_mm)
    return round(float(thickness_mm), 4) if thickness_mm else None


def _serialize_fields(instance: object, fields: dict[str, str]) -> Record:
    return {key: getattr(instance, attribute) for key, attribute in fields.items()}


def _parse_fields(record: Record, fields: dict[str, str]) -> Record:
    values = {attribute: record[key] for key, attribute in fields.items() if key in record}
    return {attribute: tuple(value) if isinstance(value, list) else value for attribute, value in values.items()}
