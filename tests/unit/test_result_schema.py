"""The fixtures in result_v1/ were written by version 0.1.0, from three slices of each phantom and a missing path."""

import csv
import json
from pathlib import Path

import pytest

from napari_dgpmil.reports import tables
from napari_dgpmil.reports.schema import encode_records, parse_result, serialize_result

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/result_v1"
VERSION_1_RECORDS = json.loads((FIXTURE_DIRECTORY / "results.json").read_bytes())


@pytest.mark.parametrize("record", VERSION_1_RECORDS, ids=lambda record: record["status"])
def test_a_version_1_record_loads_and_saves_with_every_value(record):
    result = parse_result(record)
    saved_record = json.loads(json.dumps(serialize_result(record["source"], result)))
    expected = {key: value for key, value in record.items() if key not in ("files", "skipped")}
    assert {key: saved_record[key] for key in expected} == expected
    assert parse_result(saved_record) == result


@pytest.mark.parametrize(
    ("file_name", "columns", "build_rows"),
    [
        ("scans.csv", tables.SCAN_COLUMNS, lambda record: [tables.build_scan_row(record)]),
        ("slices.csv", tables.SLICE_COLUMNS, tables.build_slice_rows),
    ],
)
def test_version_1_columns_keep_their_positions_and_values(file_name, columns, build_rows):
    expected = list(csv.reader((FIXTURE_DIRECTORY / file_name).read_text("utf-8").splitlines()))
    rows = [map(row.get, columns) for record in VERSION_1_RECORDS for row in build_rows(record)]
    lines = b"".join(tables.encode_csv(columns, rows)).decode("utf-8-sig").splitlines()
    assert [row[: len(expected[0])] for row in csv.reader(lines)] == expected


def test_a_result_with_lesions_survives_json(positive_result):
    record = json.loads(json.dumps(serialize_result("head/", positive_result)))
    result = parse_result(record)
    assert result.lesions and result.lesions == positive_result.lesions
    assert json.loads(json.dumps(serialize_result("head/", result))) == record
    assert {"label", "volume_ml", "side", "subtype", "first", "last", "probability"} <= record["lesions"][0].keys()
    assert (record["uncertain"], record["volume_ml"]) == (positive_result.uncertain, positive_result.volume_ml)


@pytest.mark.parametrize("record_count", [0, 1, 3])
def test_streamed_records_form_a_json_array(record_count):
    records = VERSION_1_RECORDS[:record_count]
    assert json.loads(b"".join(encode_records(iter(records)))) == records
