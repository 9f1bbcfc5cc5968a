"""Label tables, as users save and type them."""

import shutil

import numpy as np
import openpyxl
import pytest
from PIL import Image

from napari_dgpmil import find_scans
from napari_dgpmil_training.data import scan_index
from napari_dgpmil_training.data.records import DataError
from napari_dgpmil_training.data.sources import get_attribution, read_records

CLEAN_TABLE = "path,label\npositive-0,1\nnegative-0,0\n"
EQUIVALENT_TABLES = {
    "semicolons": "sep=;\npath;label\npositive-0;1,0\nnegative-0;0\n",
    "tabs and CRLF": "path\tlabel\r\npositive-0\t1\r\nnegative-0\t0\r\n",
    "CR": "path,label\rpositive-0,1\rnegative-0,0\r",
    "byte-order mark": "\ufeffpath,label\npositive-0,1\nnegative-0,0",
    "case and spaces": ' Path , LABEL \n "positive-0" , Yes \nnegative-0 ,no\n',
    "title and empty rows": 'My "scans, 2026\n\n,\npath,any\n\npositive-0,TRUE\n,\nnegative-0,FALSE\n\n',
    "relative Windows paths": "label,path\n1,.\\positive-0\n0,.\\negative-0\\\n",
    "repeated row and header": CLEAN_TABLE + "path,label\npositive-0,1.0\n",
    "multi-line note": 'path,label,note\npositive-0,1,"left,\nsmall, but visible, yes"\nnegative-0,0,5" scar\n',
    "saved by R": '"","path","label","patient","mask_path","split"\n"1","positive-0",1,NA,NA,NA\n"2","negative-0",0,NA',
    "full-width characters": "path,ｌａｂｅｌ,subdural\npositive-0,１,−1\nnegative-0,ｎｏ",
    "unknown subtypes": "path,label,subdural,epidural\npositive-0,1,-1,NA\nnegative-0,0\n",
}
BAD_TABLES = {
    "path,label\npositive-0,1\nnegative-0,maybe": "row 3: label is 'maybe'",
    "path,label\npositive-0,1\nnegative-0,-1": "row 3: label is '-1'",
    "path,label\npositive-0,\nnegative-0,0": "row 2: label is empty",
    "path,label\npositive-0,1\n\nabsent,0": "row 4: path absent does not exist",
    "path,label\npositive-0,1\nD:\\siteB\\negative-0,0": "row 3: .*another machine",
    "path,label\npositive-0,1\n/siteB/negative-0,0": "row 3: .*does not exist",
    'path,label,note\npositive-0,1,"small\nnegative-0,0,\n': "row 2: a quotation mark",
    'path,label,note\npositive-0,1,"small\nnegative-0,0,\npositive-1,1,large"\n': "row 2: a quotation mark",
    'label,path\n\n1,"positive-0\n0,negative-0': "row 3: a quotation mark",
    "path,label\npositive-0,1\npositive-0,0": "row 3: .*different labels",
    "path,label,patient\npositive-0,1,A\npositive-0,1,B": "row 3: .*different patient",
    "path,label\npositive-0,1,2": "row 2: .*more cells",
    "path,label\n.,1": "row 2: .*contains 8 scans, and no series",
    "path,label,series\npositive-0,1,other": "row 2: .*has no series 'other'",
    "path,label,slice_labels\npositive-0,1,01": "row 2: .*each of the 3 slices",
    "path,label,slice_labels\npositive-0,1,000": "row 2: slice_labels contradicts",
    "path,label,subdural\nnegative-0,0,1": "row 2: subdural is 1",
    "path,label,split\npositive-0,1,holdout": "row 2: split is 'holdout'",
    "path,label,patient,split\npositive-0,1,a,train\nnegative-0,0,A,test": "row 3: .*puts this patient in train",
    "path,label,patient,split\npositive-0,1,é,train\nnegative-0,0,e\u0301,test": "row 3: .*this patient in train",
    "path,label,mask_path\npositive-0,1,absent.png": "row 2: mask_path absent.png does not exist",
    "path,label,Label\npositive-0,1,0": "two columns named label",
    "path,label\npositive-0,1": "only positive scans",
    "path,label\n": "no labelled scans",
    "file,class\npositive-0,1": "no header row",
}


@pytest.fixture(scope="module")
def directory(cohort_directory, tmp_path_factory):
    return shutil.copytree(cohort_directory, tmp_path_factory.mktemp("tables") / "study")


def read_text(directory, text, picture_window=None):
    (directory / "scans.csv").write_bytes(text.encode())
    return read_records([directory / "scans.csv"], picture_window)


def summarize_records(records):
    return [(record.fingerprint, record.patient, record.label) for record in records]


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("form", EQUIVALENT_TABLES)
def test_equivalent_table_gives_the_same_records(directory, form):
    expected = summarize_records(read_text(directory, CLEAN_TABLE))
    assert summarize_records(read_text(directory, EQUIVALENT_TABLES[form])) == expected


@pytest.mark.parametrize("text", BAD_TABLES)
def test_bad_table_names_row_and_cause(directory, text):
    with pytest.raises(DataError, match=BAD_TABLES[text]):
        read_text(directory, text)


def test_spreadsheet_gives_the_same_records_as_csv(directory):
    rows = [
        ["My scans"],
        [],
        [None, "Path", "Label", "Patient"],
        [None, "positive-0", True, 7],
        [None, "negative-0", 0, 8],
    ]
    path = write_workbook(directory / "scans.xlsx", notes=[["See the next sheet"]], scans=rows)
    expected = read_text(directory, "path,label,patient\npositive-0,1,7\nnegative-0,0,8")
    assert summarize_records(read_records([path], None)) == summarize_records(expected)


def test_merged_cell_applies_to_each_of_its_rows(directory):
    rows = [["path", "label", "patient"], ["positive-0", 1, "a"], ["negative-0", 0]]
    workbook = openpyxl.load_workbook(path := write_workbook(directory / "merged.xlsx", scans=rows))
    workbook["scans"].merge_cells("C2:C3")
    workbook.save(path)
    assert [record.patient for record in read_records([path], None)] == ["a", "a"]


def test_bad_spreadsheet_names_the_cause(directory):
    rows = [[], ["path", "label"], ["positive-0", "maybe"]]
    with pytest.raises(DataError, match="row 3: label is 'maybe'"):
        read_records([write_workbook(directory / "bad.xlsx", a=rows)], None)
    with pytest.raises(DataError, match="sheets a, b"):
        read_records([write_workbook(directory / "bad.xlsx", a=rows, b=rows)], None)
    (directory / "bad.xlsx").write_text(CLEAN_TABLE)
    with pytest.raises(DataError, match="cannot be read"):
        read_records([directory / "bad.xlsx"], None)


def test_optional_columns_are_read_and_the_others_named(directory, capsys):
    first, second = read_text(
        directory,
        "path,label,PatientID,Slice labels,Subdural,Split,Source,Scanner model,slice_lables\n"
        "positive-0,1,A,0 1 -1,0,Val,teknofest,X1,\nnegative-0,0,B,,,,rsna-dicom,X2,\n",
    )
    assert (first.patient, first.split, first.source, second.split) == ("a", "validation", "teknofest", None)
    assert first.columns["scanner_model"] == "X1"
    assert first.load().slice_labels[:, [0, 1, 5]].tolist() == [[0, -1, 0], [1, -1, 0], [-1, -1, 0]]
    assert "scanner_model, slice_lables." in capsys.readouterr().err
    assert "TEKNOFEST" in get_attribution([first]) and "RSNA" in get_attribution([second])


def test_rows_that_share_a_path_search_it_once(directory, monkeypatch):
    searched_paths = []
    monkeypatch.setattr(scan_index, "find_scans", lambda *args: searched_paths.append(args[0]) or find_scans(*args))
    rows = [f'.,{int("positive" in reference.name)},"{reference.name}"' for reference in find_scans(directory)]
    assert len(read_text(directory, "\n".join(["path,label,series", *rows]))) == 8
    assert searched_paths == [directory]


def test_images_without_a_window_are_refused_at_once(tmp_path):
    Image.fromarray(np.arange(4096, dtype=np.uint8).reshape(64, 64)).save(tmp_path / "a.png")
    with pytest.raises(DataError, match=r"row 2: .*--picture-window brain"):
        read_text(tmp_path, "path,label\na.png,1")
