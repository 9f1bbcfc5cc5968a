"""Everything that a batch produces for one scan: its record, its export files and its HTML section."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from napari_dgpmil.detection import Result, compute_heat_map
from napari_dgpmil.errors import format_error
from napari_dgpmil.reports.page import Section
from napari_dgpmil.reports.scan_report import build_scan_section
from napari_dgpmil.reports.schema import Record, serialize_headers, serialize_result, serialize_review
from napari_dgpmil.reports.text import format_title
from napari_dgpmil.reviews import Review
from napari_dgpmil.scans import DicomSource, Scan, ScanReference, encode_nifti


@dataclass
class ScanOutput:
    """Picklable, and without pixel data, so that a worker process can return it."""

    record: Record
    content_id: str | None = None  # None if the scan could not be loaded
    files: dict[str, bytes] = field(default_factory=dict)  # file name after "ID-" -> content
    section: Section | None = None

    @property
    def skipped(self) -> list[str]:
        """The record's mutable list of missing exports or reviews, each with its cause."""
        return self.record["skipped"]


def build_record(
    source: str,
    headers: Scan | ScanReference | None,
    result: Result,
    review: Review | None,
    include_identifiers: bool,
    skipped: Sequence[str] = (),
) -> Record:
    """Return the record of `result`, with the attributes in `headers`, any `review`, and the `skipped` notes."""
    return {
        **serialize_result(source, result),
        **serialize_headers(headers, include_identifiers),
        **({"review": serialize_review(review)} if review and not review.is_empty else {}),
        "skipped": list(skipped),
    }


def add_export_files(
    output: ScanOutput, scan: Scan, result: Result, review: Review | None, heat_map: np.ndarray | None = None
) -> None:
    """Fill `output.files` and `output.section`. An export that fails is named in `output.skipped`.

    Args:
        output: Modified in place.
        scan: The loaded scan.
        result: Its result, with `review` already applied.
        review: The reader's review, if any.
        heat_map: (slices, rows, columns) uint8; Grad-CAM on the flagged slices by default.
    """
    # Imported here because `dgpmil detect` without --report needs neither.
    from napari_dgpmil.reports.segmentation import build_segmentation
    from napari_dgpmil.reports.structured_report import build_structured_report

    @contextmanager
    def skip_on_error(export_name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A failed export must not discard the verdict or the other exports.
            output.skipped.append(f"No {export_name} for {result.scan}: {format_error(error)}")

    is_dicom = isinstance(scan.source, DicomSource)
    qualifiers = ["uncertain"] * result.uncertain + ["mask edited"] * result.is_edited
    description = ", ".join([result.verdict, *qualifiers])
    if result.slices:
        with skip_on_error("heat map"):
            volume = compute_heat_map(scan, result) if heat_map is None else heat_map
            output.files["heat-map.nii.gz"] = encode_nifti(scan, volume, description)
    if result.sparse_mask is not None:
        with skip_on_error("NIfTI mask"):
            output.files["mask.nii.gz"] = encode_nifti(scan, result.sparse_mask.to_array(), description)
    if is_dicom and result.lesions:
        with skip_on_error("DICOM Segmentation"):
            output.files["segmentation.dcm"] = build_segmentation(scan, result)
    if is_dicom and result.slices:
        with skip_on_error("DICOM Structured Report"):
            output.files["report.dcm"] = build_structured_report(scan, result, output.files.get("segmentation.dcm"))
    with skip_on_error("HTML section"):
        title = format_title(output.record["source"], result)
        output.section = build_scan_section(title, scan, result, review, output.skipped)
