import codecs
import csv
import io
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_dgpmil.batch.terminal_progress import format_progress
from napari_dgpmil.detection import Finding, Result, SliceResult, Status
from napari_dgpmil.reports.console import format_result
from napari_dgpmil.reports.page import Link, Section, encode_page
from napari_dgpmil.reports.tables import encode_csv
from napari_dgpmil.reports.text import format_tally, format_tally_label, group_cautions


def build_result(status, low=0.1, high=0.2, **fields):
    return Result("scan", status, "model", probability=(low + high) / 2, low=low, high=high, threshold=0.5, **fields)


@pytest.mark.parametrize(
    ("cautions", "expected"),
    [
        (["Noisy.", "Tilted.", "Noisy."], ["Noisy.", "Tilted."]),
        (["Missing: 5 mm.", "Tilted.", "Missing: 12 mm."], ["Missing: 5 mm; 12 mm.", "Tilted."]),
        (["Slice 3 is blank.", "Slice 14 is blank."], ["Slice 3 is blank; Slice 14 is blank."]),
    ],
)
def test_repeated_cautions_are_grouped_into_one_line(cautions, expected):
    assert group_cautions(cautions) == expected


def test_findings_are_listed_by_descending_probability():
    slices = tuple(SliceResult(index, 0.9, 0.8, 0.95, 0.5, True) for index in range(3))
    findings = (Finding(0, 0, 0, 0.6, "subdural"), Finding(2, 2, 2, 0.9, "epidural"))
    text = format_result("path", build_result(Status.ICH_SUSPECTED, 0.8, 0.95, slices=slices, findings=findings))
    assert text.index("Slice 3, likely epidural") < text.index("Slice 1, likely subdural")


def test_header_text_cannot_control_the_terminal():
    text = format_result("a\x1b[2J\nb", Result("scan", Status.NOT_ASSESSED, "model", "bell\a"))
    assert text == "a?[2J?b: scan\n  Not assessed: bell?"


def test_the_tally_separates_uncertain_and_partial_results():
    results = [
        *[build_result(Status.NO_ICH_FOUND)] * 2,
        build_result(Status.NO_ICH_FOUND, coverage="40 mm"),
        build_result(Status.ICH_SUSPECTED, 0.4, 0.8),
        Result("scan", Status.NOT_ASSESSED, "model", "reason"),
    ]
    assert format_tally(Counter(map(format_tally_label, results))) == (
        "5 scans: 1 ICH suspected (Uncertain), 2 No ICH found, 1 No ICH found (partial coverage), 1 Not assessed."
    )


def test_progress_gives_the_remaining_time():
    assert format_progress("Assessing", 20, 2000, 10.0) == "Assessing: 20 of 2,000, 0:16:30 left"
    assert format_progress("Assessing", 0, 2000, 10.0) == "Assessing: 0 of 2,000"


@given(st.lists(st.text(st.sampled_from('=+-@ \t\r\n",a1–頭')), min_size=2, max_size=4))
def test_csv_cells_round_trip_and_none_is_a_formula(cells):
    content = b"".join(encode_csv(["header"], [cells]))
    assert content.startswith(codecs.BOM_UTF8)
    _, row = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
    assert [cell.removeprefix("'") for cell in row] == cells
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row)


def test_negative_numbers_stay_numbers():
    assert b"".join(encode_csv(["mean_hu"], [[-1.5]])).endswith(b"\r\n-1.5\r\n")


def test_all_text_in_a_page_is_escaped():
    section = Section("<i>", ["<i>"], iter([["<i>"], ["<i>"], [Link("<i>", '"><i>')]]), anchor='"><i>')
    page = b"".join(encode_page("<i>", [section])).decode()
    assert "<i>" not in page and page.count("&lt;i&gt;") == 9
