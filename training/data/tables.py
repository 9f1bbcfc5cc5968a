"""CSV files and spreadsheets, as users save them."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from .records import UNKNOWN, DataError

SEPARATORS = ",;\t|"
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_HEADER_ROW = 30  # a title and notes may precede the header
MAX_HEADER_LENGTH = 100_000  # characters
_MISSING_VALUES = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none", "unknown")
_LABELS = {
    **dict.fromkeys(["1", "yes", "y", "true", "t", "positive", "pos"], 1),
    **dict.fromkeys(["0", "no", "n", "false", "f", "negative", "neg"], 0),
    **dict.fromkeys(["-1", *_MISSING_VALUES], UNKNOWN),
}
type NumberedRows = Iterator[tuple[int, list[str]]]  # row number from 1, and cells; the header comes first


@dataclass(frozen=True)
class Row:
    """One row of a table. Methods take the name of a column in `cells`, and raise DataError for a bad value."""

    table_path: Path
    number: int  # from 1, counting the lines above the header
    cells: Mapping[str, str]  # stripped text, for every named column of the header

    def create_error(self, cause: str) -> DataError:
        return DataError(f"{self.table_path}, row {self.number}: {cause}")

    def get_text(self, column: str) -> str:
        if not (text := self.cells[column]):
            raise self.create_error(f"{column} is empty.")
        return text

    def get_optional_text(self, column: str) -> str:
        """Return "" if the column is absent, or the cell is empty or has a placeholder such as NA."""
        text = self.cells.get(column, "")
        return "" if text.lower() in _MISSING_VALUES else text

    def get_number(self, column: str) -> float:
        if (value := parse_number(text := self.get_text(column))) is None:
            raise self.create_error(f"{column} is {text!r}, which is not a finite number.")
        return value

    def get_label(self, column: str) -> int:
        """Return 1 or 0."""
        if (label := _parse_label(text := self.get_text(column))) is None or label == UNKNOWN:
            raise self.create_error(f"{column} is {text!r}; expected 1 or 0, yes or no, or TRUE or FALSE.")
        return label

    def get_optional_label(self, column: str) -> int:
        """Return 1, 0 or UNKNOWN. The column may be absent."""
        return UNKNOWN if _parse_label(self.cells.get(column, "")) == UNKNOWN else self.get_label(column)


def normalize_text(text: str) -> str:
    """Return `text` with one spelling of accents, spaces, full-width characters and the minus sign."""
    return unicodedata.normalize("NFKC", text).replace("−", "-")


def parse_number(text: str) -> float | None:
    """Parse `text` with a decimal point or a decimal comma. Return None unless it is a finite number."""
    with suppress(ValueError):
        if math.isfinite(value := float(normalize_text(text).replace(",", "."))):
            return value
    return None


def normalize_column_name(name: str, known_columns: Iterable[str] = ()) -> str:
    """Return `name` in lower snake case, or the one of `known_columns` that has the same letters and digits."""
    words = re.findall(r"[^\W_]+", normalize_text(name).lower())
    return next((column for column in known_columns if column.replace("_", "") == "".join(words)), "_".join(words))


def has_columns(table_path: Path, required_columns: Sequence[str]) -> bool:
    """Return whether `table_path` is a table with a header that `read_rows` accepts for `required_columns`."""
    return next(_read_cells(table_path, required_columns), None) is not None


def read_rows(table_path: Path, required_columns: Sequence[str], optional_columns: Sequence[str] = ()) -> Iterator[Row]:
    """Yield each non-empty row below the header.

    Args:
        table_path: A spreadsheet, or UTF-8 text with one of SEPARATORS.
        required_columns: Snake-case names that identify the header row. "a|b" accepts either name.
        optional_columns: More names to match regardless of case and punctuation.
    """
    rows = _read_cells(table_path, required_columns)
    if (header := next(rows, None)) is None:
        names = " and ".join(column.partition("|")[0] for column in required_columns)
        raise DataError(f"{table_path} has no header row with the columns {names}. Expected UTF-8 CSV or .xlsx.")
    known_columns = "|".join([*required_columns, *optional_columns]).split("|")
    columns = [normalize_column_name(name, known_columns) for name in header[1]]
    if repeated := {column for column in columns if column and columns.count(column) > 1}:
        raise DataError(f"{table_path} has two columns named {min(repeated)}.")
    header_cells = [name.strip() for name in header[1]]
    for number, values in rows:
        values = [value.strip() for value in values] + [""] * (len(columns) - len(values))
        row = Row(table_path, number, {column: value for column, value in zip(columns, values, strict=False) if column})
        if any(values[len(columns) :]):
            raise row.create_error("it has more cells than the header. Quote any text that contains the separator.")
        if any(values) and values != header_cells:  # Concatenated tables repeat the header.
            yield row


def _parse_label(text: str) -> int | None:
    if (label := _LABELS.get(normalize_text(text).lower())) is not None:
        return label
    value = parse_number(text)  # A spreadsheet may format 1 as 1.00, 1,0 or 1E+00.
    return int(value) if value in (1, 0, UNKNOWN) else None


def _locate_columns(cells: Sequence[str], required_columns: Sequence[str]) -> list[int]:
    """Return the indices of `required_columns` in `cells`, or an empty list if one is missing."""
    known_columns = "|".join(required_columns).split("|")
    names = [normalize_column_name(cell, known_columns) for cell in cells]
    if not all(set(column.split("|")) & set(names) for column in required_columns):
        return []
    return [index for index, name in enumerate(names) if name in known_columns]


def _read_cells(table_path: Path, required_columns: Sequence[str]) -> NumberedRows:
    """Yield nothing if no header has `required_columns`."""
    read = _read_spreadsheet if table_path.suffix.lower() in SPREADSHEET_SUFFIXES else _read_csv
    try:
        yield from read(table_path, required_columns)
    except UnicodeDecodeError as error:
        raise DataError(f'{table_path} is not UTF-8 text. Save it as "CSV UTF-8" or .xlsx.') from error
    except (OSError, CalamineError) as error:
        raise DataError(f"{table_path} cannot be read: {error}") from error


def _read_spreadsheet(table_path: Path, required_columns: Sequence[str]) -> NumberedRows:
    tables: dict[str, NumberedRows] = {}
    with CalamineWorkbook.from_path(table_path) as workbook:
        for name in workbook.sheet_names:
            rows = _read_sheet(workbook, name, has_merged_cells=table_path.suffix.lower() != ".ods")
            for index, cells in enumerate(rows[:MAX_HEADER_ROW]):
                if _locate_columns(cells, required_columns):
                    tables.setdefault(name, enumerate(rows[index:], start=index + 1))
    if len(tables) > 1:
        raise DataError(f"{table_path} has such a table on each of the sheets {', '.join(tables)}. Keep only one.")
    for numbered_rows in tables.values():
        yield from numbered_rows


def _read_sheet(workbook: CalamineWorkbook, name: str, has_merged_cells: bool) -> list[list[str]]:
    """Return the cells as text. A cell that is merged over several rows, such as a patient id, applies to each."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
    values = sheet.to_python(skip_empty_area=False)
    rows = [[f"{value:.15g}" if isinstance(value, float) else str(value) for value in row] for row in values]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merged_cells else ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _read_csv(table_path: Path, required_columns: Sequence[str]) -> NumberedRows:
    if not (header := _find_csv_header(table_path, required_columns)):
        return
    skipped_count, separator, column_indices = header
    with table_path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(islice(file, skipped_count, None), delimiter=separator, skipinitialspace=True)
        number = skipped_count + 1
        try:
            for cells in reader:
                is_multiline = skipped_count + reader.line_num > number
                if is_multiline and any(_contains_row(cell, separator, column_indices) for cell in cells):
                    raise csv.Error("the following rows are inside one cell")
                yield number, cells
                number = skipped_count + reader.line_num + 1
        except csv.Error as error:
            raise DataError(f'{table_path}, row {number}: a quotation mark (") is not closed: {error}.') from error


def _find_csv_header(table_path: Path, required_columns: Sequence[str]) -> tuple[int, str, list[int]] | None:
    """Return the header's line index, the separator and the indices of `required_columns`."""
    with table_path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        for index, line in enumerate(islice(iter(partial(file.readline, MAX_HEADER_LENGTH), ""), MAX_HEADER_ROW)):
            for separator in SEPARATORS:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                if column_indices := _locate_columns(cells, required_columns):
                    return index, separator, column_indices
    return None


def _contains_row(cell: str, separator: str, column_indices: Sequence[int]) -> bool:
    """Return whether a later line of `cell` has a label in a required column, which a multi-line note would not."""
    lines = (line.split(separator) for line in cell.splitlines()[1:])
    return any(
        len(values) > max(column_indices) and _parse_label(values[index].strip(' "')) in (0, 1)
        for values in lines
        for index in column_indices
    )
