"""Records as CSV tables."""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from napari_dgpmil.files import open_atomically
from napari_dgpmil.models import SUBTYPES

from .schema import IDENTIFIER_KEYWORDS, SLICE_FIELDS, Record, parse_result
from .text import format_finding, group_cautions

SUBTYPE_COLUMNS = tuple(f"{subtype}_probability" for subtype in SUBTYPES)
EXPORT_COLUMNS = ("id", "files", "skipped")
SCAN_COLUMNS = (
    "source", "scan", "status", "verdict", "probability", "low", "high", "threshold", "flagged_slices", "findings",
    "reason", "cautions", "review", "model", "uncertain", "coverage", "volume_ml", "lesion_count", "edited",
    "subtypes", *SUBTYPE_COLUMNS, "scanner", "kernel", "slice_thickness_mm", "reader", "comment", *EXPORT_COLUMNS,
)  # fmt: skip
FLOAT_SCAN_COLUMNS = ("probability", "low", "high", "threshold", "volume_ml", "slice_thickness_mm", *SUBTYPE_COLUMNS)
SLICE_COLUMNS = ("source", "scan", *SLICE_FIELDS, "review", "cautions", "model", "uncertain", "id")
LESION_COLUMNS = (
    "source", "scan", "label", "volume_ml", "side", "subtype", "additional_subtypes", "first", "last", "probability",
    "diameter_mm", "mean_hu", "edited", "uncertain", "cautions", "model", "id",
)  # fmt: skip


def get_scan_columns(include_identifiers: bool) -> tuple[str, ...]:
    """Return the header of scans.csv."""
    return (*SCAN_COLUMNS, *IDENTIFIER_KEYWORDS) if include_identifiers else SCAN_COLUMNS


def build_scan_row(record: Record) -> Record:
    """Return the cells of `record` in scans.csv, by column name. An absent name is an empty cell."""
    result, review = parse_result(record), record.get("review", {})
    cells = {
        **record,
        **{f"{subtype}_probability": value for subtype, value in result.subtype_probabilities.items()},
        "flagged_slices": sum(row.flagged for row in result.slices),
        "findings": "; ".join(map(format_finding, result.sorted_findings)),
        "cautions": _join_cautions(record),
        "lesion_count": len(result.lesions) if result.lesions or result.volume_ml is not None else None,
        "subtypes": "; ".join(result.subtypes),
        "review": review.get("label"),
        "reader": review.get("reader"),
        "comment": review.get("comment"),
        "files": "; ".join(record.get("files", ())),
        "skipped": " ".join(record.get("skipped", ())),
    }
    return {column: cells.get(column) for column in get_scan_columns(include_identifiers=True)}


def build_slice_rows(record: Record) -> list[Record]:
    """Return the rows of `record` in slices.csv."""
    scan_cells, labels = {**record, "cautions": _join_cautions(record)}, record.get("review", {}).get("slices", {})
    return [{**scan_cells, **row, "review": labels.get(str(row["index"]))} for row in record["slices"]]


def build_lesion_rows(record: Record) -> list[Record]:
    """Return the rows of `record` in lesions.csv."""
    scan_cells = {**record, "cautions": _join_cautions(record)}
    return [
        {**scan_cells, **lesion, "additional_subtypes": "; ".join(lesion["additional_subtypes"])}
        for lesion in record["lesions"]
    ]


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]], *, overwrite: bool = False) -> None:
    """Atomically write `header` and `rows` to `path`. An existing file raises OutputExistsError unless `overwrite`."""
    with open_atomically(path, overwrite=overwrite) as file:
        file.writelines(encode_csv(header, rows))


def encode_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> Iterator[bytes]:
    """Yield a CSV file in chunks. Without the byte order mark, Excel would decode it with the system code page."""
    return chain([codecs.BOM_UTF8 + encode_csv_row(header)], map(encode_csv_row, rows))


def encode_csv_row(cells: Iterable[object]) -> bytes:
    """Return `cells` as one UTF-8 CSV line."""
    text = io.StringIO()
    csv.writer(text).writerow(map(_escape_formula, cells))
    return text.getvalue().encode(errors="backslashreplace")


def _join_cautions(record: Record) -> str:
    return " ".join(group_cautions(record["cautions"]))


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    is_formula = isinstance(cell, str) and (cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if is_formula else cell
