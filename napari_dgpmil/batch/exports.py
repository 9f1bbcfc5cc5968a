"""The widget's exports. Each one creates a new directory, so that none replaces another."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_dgpmil.detection import Result
from napari_dgpmil.progress import ProgressCallback
from napari_dgpmil.reviews import Review, apply_review
from napari_dgpmil.scans import Scan

from .items import BatchItem, compute_id
from .options import BatchOptions
from .report_directory import ReportDirectory
from .report_writer import ReportWriter
from .scan_output import ScanOutput, add_export_files, build_record


class ExportSummary(NamedTuple):
    directory: Path
    notes: list[str]  # one for each export or review that is missing, with the cause


def export_worklist(
    items: Sequence[BatchItem],
    options: BatchOptions,
    parent_directory: Path,
    progress_callback: ProgressCallback | None = None,
    tables_only: bool = False,
) -> ExportSummary:
    """Write the report of `items`, with their reviews and edited masks, reusing stored results.

    Args:
        items: From `list_scans`.
        options: The model, device and threshold, and whether to include identifiers.
        parent_directory: Receives a new subdirectory.
        progress_callback: Called with scan counts. If it raises, the report is left visibly incomplete.
        tables_only: Write no images, NIfTI or DICOM files.
    """
    options = replace(options, include_reviews=True, use_result_store=True, include_files=not tables_only)
    with closing(_create_export_directory(parent_directory)) as directory:
        records = ReportWriter(directory).write_batch(items, options, None, progress_callback)
        return ExportSummary(directory.path, [note for record in records for note in record["skipped"]])


def export_scan(
    source: str,
    scan: Scan | None,
    result: Result,
    parent_directory: Path,
    review: Review | None = None,
    heat_map: np.ndarray | None = None,
    include_identifiers: bool = False,
) -> ExportSummary:
    """Write the report of one scan.

    Args:
        source: The path or layer name to record.
        scan: None if it could not be loaded.
        result: As `detect` returned it; `review` is applied here.
        parent_directory: Receives a new subdirectory.
        review: The reader's review, if any.
        heat_map: (slices, rows, columns) uint8; Grad-CAM on the flagged slices by default.
        include_identifiers: Add the patient id, study date, accession number and UIDs to the tables.
    """
    if scan and review:
        result = apply_review(scan, result, review)
    output = ScanOutput(build_record(source, scan, result, review, include_identifiers))
    if scan:
        add_export_files(output, scan, result, review, heat_map)
    with closing(_create_export_directory(parent_directory)) as directory:
        writer, export_id = ReportWriter(directory), compute_id(str(directory.path), source)
        writer.add_output(export_id, export_id, output)
        writer.finish([export_id], include_identifiers)
    return ExportSummary(directory.path, output.skipped)


def _create_export_directory(parent_directory: Path) -> ReportDirectory:
    return ReportDirectory(parent_directory / f"ich-export-{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3])
