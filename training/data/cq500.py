"""CQ500 in Qure.ai's layout: a ZIP or directory for each patient and `reads.csv`, with BHX's boxes if present."""

import ast
import re
from collections import defaultdict
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from napari_dgpmil.detection.series import select_preferred_scan
from napari_dgpmil.scans import DicomSource, ScanError, ScanReference, find_scans

from ..monitor import log_message, track_progress
from .records import (
    LABEL_NAMES,
    AnnotatedScan,
    LesionBox,
    ScanRecord,
    create_unreadable_record,
    fingerprint_files,
)
from .tables import read_rows

SOURCE = "cq500"
TABLE_PATTERN = "*reads.csv"
ATTRIBUTION = "CQ500 (Qure.ai and CARING; Chilamkurthy et al. 2018), read by three radiologists; CC BY-NC-SA 4.0."
BOX_TABLE_NAME = "1_Initial_Manual_Labeling.csv"
READER_COLUMNS = ("r1_ich", "r2_ich", "r3_ich")
_PATIENT_PATTERN = re.compile(r"CQ500\W?CT\W?(\d+)", re.I)
type BoxTable = dict[str, list[tuple[int, slice, slice]]]  # SOPInstanceUID -> index in LABEL_NAMES, rows, columns


def read_cq500(table_path: Path) -> list[ScanRecord]:
    """Return the preferred series of each patient in `table_path`'s directory, with the readers' majority label."""
    labels = {}
    for row in read_rows(table_path, ("name", *READER_COLUMNS)):
        if not (match := _PATIENT_PATTERN.match(row.get_text("name"))):
            raise row.create_error(f"name is {row.cells['name']!r}; expected a name such as CQ500-CT-12.")
        labels[int(match[1])] = int(sum(map(row.get_label, READER_COLUMNS)) >= 2)
    root, patient_paths = table_path.parent, dict[int, Path]()
    for path in sorted(chain(root.glob("*"), root.glob("*/*")), key=lambda p: (p.is_file(), len(p.parts), p)):
        if match := _PATIENT_PATTERN.match(path.name):
            patient_paths.setdefault(int(match[1]), path)
    box_paths = [*root.glob(BOX_TABLE_NAME), *root.glob(f"*/{BOX_TABLE_NAME}")][:1]
    boxes = _read_boxes(box_paths[0]) if box_paths else {}
    records = []
    for patient in track_progress(sorted(patient_paths.keys() & labels.keys()), "Selecting CQ500 series"):
        name, label = f"CQ500-CT-{patient}", labels[patient]
        try:
            reference = select_preferred_scan(find_scans(patient_paths[patient]))
        except ScanError as error:
            records.append(create_unreadable_record(name, SOURCE, label, str(error)))
            continue
        fingerprint = f"{reference.fingerprint}{label}{fingerprint_files(box_paths)}"
        records.append(ScanRecord(name, SOURCE, name, label, fingerprint, partial(_load_scan, reference, boxes)))
    if unmatched_count := len(labels.keys() ^ patient_paths.keys()):
        log_message(f"{unmatched_count} CQ500 patients lack either a scan or a row in {table_path.name}.")
    return records


def _read_boxes(table_path: Path) -> BoxTable:
    boxes: BoxTable = defaultdict(list)
    for row in read_rows(table_path, ("sop_instance_uid", "data", "label_name")):
        box_text, subtype = row.get_text("data"), row.get_text("label_name")
        try:
            box = ast.literal_eval(box_text)
            label_index = LABEL_NAMES.index(subtype.lower().replace("chronic", "subdural"))
            rows, columns = (
                slice(max(round(box[start]), 0), round(box[start] + box[length]))
                for start, length in (("y", "height"), ("x", "width"))
            )
        except (ValueError, SyntaxError, KeyError, TypeError) as error:
            raise row.create_error(f"data and labelName are not a BHX box ({error}).") from error
        boxes[row.get_text("sop_instance_uid")].append((label_index, rows, columns))
    return dict(boxes)


def _load_scan(reference: ScanReference, box_table: BoxTable) -> AnnotatedScan:
    scan = reference.load()
    labels, boxes = np.zeros((len(scan.hu), len(LABEL_NAMES)), np.int8), []
    for index, image in enumerate(scan.source.slices if isinstance(scan.source, DicomSource) else ()):
        for label_index, rows, columns in box_table.get(str(image.header.get("SOPInstanceUID")), ()):
            labels[index, [0, label_index]] = 1
            boxes.append(LesionBox(index, rows, columns))
    return AnnotatedScan(scan, labels if boxes else None, boxes=boxes)
