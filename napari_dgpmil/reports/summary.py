"""The table of all scans at the top of report.html."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain

from napari_dgpmil.detection import format_volume
from napari_dgpmil.detection.result import EDITED_NOTE

from .page import Link, Section
from .schema import Record, parse_result
from .text import (
    GROUPS,
    format_notes,
    format_tally,
    format_tally_label,
    format_title,
    format_verdict,
    get_urgency_group,
)

HEADER = ("Scan", "Verdict (90% interval)", "Volume", "Review", "Notes")
REVIEW_NAMES = {None: "", 0: "no ICH", 1: "ICH"}


def build_summary_section(keys: Sequence[str], read_record: Callable[[str], Record]) -> Section:
    """Return the tally and a row for each of `keys`, most urgent first. Rows are read as the table is consumed."""
    tally, sort_keys = Counter[str](), {}
    for key in keys:
        result = parse_result(read_record(key))
        tally[format_tally_label(result)] += 1
        sort_keys[key] = GROUPS.index(get_urgency_group(result)), -(result.probability or 0)
    rows = (_build_row(read_record(key)) for key in sorted(keys, key=sort_keys.__getitem__))
    return Section("Summary", [format_tally(tally)], chain([HEADER], rows))


def _build_row(record: Record) -> list[str | Link]:
    result = parse_result(record)
    title = format_title(record["source"], result)
    page_name = next((name for name in record["files"] if name.endswith(".html")), None)
    return [
        Link(title, page_name or f"#{record['id']}") if record["files"] else title,
        format_verdict(result),
        format_volume(result.volume_ml) if result.lesions else "",
        REVIEW_NAMES[record.get("review", {}).get("label")],
        " ".join([EDITED_NOTE] * result.is_edited + format_notes(result)),
    ]
