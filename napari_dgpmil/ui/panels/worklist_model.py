"""The rows of the worklist, filtered and sorted. Qt's proxy model would call into Python for every comparison."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt
from qtpy.QtGui import QFont

from napari_dgpmil.batch import GROUPS, BatchItem, FollowUpPair, WorklistEntry
from napari_dgpmil.detection import Result, VolumeChange, compare_volumes, format_probability, format_volume_change
from napari_dgpmil.reviews import Review

from ..controls import format_tooltip

SUSPECTED, UNCERTAIN, WAITING = *GROUPS[:2], "Waiting"
REVIEW_TEXTS = {None: "", 1: "bleed", 0: "no bleed"}
ROOT = QModelIndex()


@dataclass(eq=False)
class WorklistRow:
    """One scan. Its entry is None until it has been assessed."""

    item: BatchItem
    entry: WorklistEntry | None = None
    baseline: WorklistRow | None = None  # the patient's previous study

    @property
    def name(self) -> str:
        return self.item.reference.name

    @property
    def group(self) -> str:
        return self.entry.group if self.entry else WAITING

    @property
    def verdict(self) -> str:
        """The group, with the side of the threshold if that is "Uncertain"."""
        if self.group != UNCERTAIN:
            return self.group
        return f"{UNCERTAIN}: {'ICH' if self.is_suspected else 'no ICH'}"

    @property
    def is_suspected(self) -> bool:
        return self.entry is not None and self.entry.verdict == SUSPECTED

    @property
    def urgency(self) -> tuple[int, float]:
        """The default sort key: by group, then by descending probability."""
        return (*GROUPS, WAITING).index(self.group), -(self.probability or 0)

    @property
    def probability(self) -> float | None:
        return self.entry.probability if self.entry else None

    @property
    def volume_ml(self) -> float | None:
        return self.entry.volume_ml if self.entry else None

    @property
    def coverage(self) -> str | None:
        return self.entry.coverage if self.entry else None

    @property
    def change(self) -> VolumeChange | None:
        if self.baseline is None or None in (self.baseline.volume_ml, self.volume_ml):
            return None
        return compare_volumes(self.baseline, self)

    @property
    def review(self) -> str:
        if self.entry is None:
            return ""
        return (
            "error"
            if self.entry.review_error
            else REVIEW_TEXTS[self.entry.review_label] or "edited" * self.entry.is_edited
        )


class Column(NamedTuple):
    heading: str
    tooltip: str
    width: int | None  # pixels; None takes the free width
    format_cell: Callable[[WorklistRow], str]
    get_sort_key: Callable[[WorklistRow], tuple[float | str, ...]]  # a first click sorts by it, ascending


def _sort_descending(value: float | None) -> tuple[float]:
    return (inf if value is None else -value,)


COLUMNS = (
    Column("Scan", "Directory and series", None, lambda row: row.name, lambda _: ()),  # listed in natural order
    Column("Verdict", "Sorts by urgency", 106, lambda row: row.verdict, lambda row: row.urgency),
    Column(
        "p", "The scan's probability", 40,
        lambda row: "" if row.probability is None else format_probability(row.probability),
        lambda row: _sort_descending(row.probability),
    ),
    Column(
        "mL", "Total lesion volume, with your edits", 38,
        lambda row: "" if row.volume_ml is None else f"{row.volume_ml:.1f}",
        lambda row: _sort_descending(row.volume_ml),
    ),
    Column(
        "Δ mL", "Change since the patient's previous study; ▲ marks expansion", 48,
        lambda row: f"{change.change_ml:+z.1f}{'▲' * change.is_expansion}" if (change := row.change) else "",
        lambda row: _sort_descending(change.change_ml if (change := row.change) else None),
    ),
    Column("Review", "Your label", 56, lambda row: row.review, lambda row: (not row.review, row.review)),
)  # fmt: skip
VERDICT_COLUMN, CHANGE_COLUMN = 1, 4

type RowPredicate = Callable[[WorklistRow], bool]


def _create_group_filter(group: str) -> RowPredicate:
    """A scan that is suspected but uncertain matches both groups."""
    return lambda row: row.group == group or (group == SUSPECTED and row.is_suspected)


def _create_volume_filter(min_volume_ml: float) -> RowPredicate:
    return lambda row: (row.volume_ml or 0) >= min_volume_ml


FILTERS: dict[str, dict[str, RowPredicate]] = {
    "verdict": {"Any verdict": lambda _: True, **{group: _create_group_filter(group) for group in GROUPS}},
    "volume": {
        "Any mL": lambda _: True,
        **{f"≥ {volume_ml} mL": _create_volume_filter(volume_ml) for volume_ml in (1, 5, 10, 30, 60)},
        "Expansion": lambda row: bool(row.change and row.change.is_expansion),
    },
    "review": {
        "Any review": lambda _: True,
        "Not reviewed": lambda row: not row.review,
        "Reviewed": lambda row: bool(row.review),
        "Bleed": lambda row: row.review == REVIEW_TEXTS[1],
        "No bleed": lambda row: row.review == REVIEW_TEXTS[0],
    },
}


class WorklistModel(QAbstractTableModel):
    """`rows` is in the order of the batch; `visible_rows` follows the filter and the sort order on `rearrange`."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[WorklistRow] = []
        self.visible_rows: list[WorklistRow] = []
        self.is_included: RowPredicate = lambda _: True
        self._rows_by_content: defaultdict[str | None, list[WorklistRow]] = defaultdict(list)
        self._sort_column, self._is_reversed = VERDICT_COLUMN, False

    def set_items(self, items: Sequence[BatchItem], pairs: Sequence[FollowUpPair]) -> None:
        """Replace the rows with one for each of `items`, linked by `pairs`."""
        self.beginResetModel()
        self.rows, self.visible_rows = list(map(WorklistRow, items)), []
        self._rows_by_content.clear()
        for pair in pairs:
            self.rows[pair.follow_up_index].baseline = self.rows[pair.baseline_index]
        self.endResetModel()

    def set_entry(self, entry: WorklistEntry) -> None:
        """Store `entry` in its row."""
        self.rows[entry.index].entry = entry
        self._rows_by_content[entry.content_id].append(self.rows[entry.index])

    def update_review(self, review: Review, result: Result | None) -> bool:
        """Show `review`, and the volume of the reviewed `result`, in its rows. Return whether any changed."""
        is_changed = False
        for row in self._rows_by_content.get(review.scan_id, ()):
            assert row.entry
            entry = row.entry._replace(review_label=review.label)
            if result and (result.is_edited or entry.is_edited):
                entry = entry._replace(volume_ml=result.volume_ml, is_edited=result.is_edited)
            is_changed, row.entry = is_changed or entry != row.entry, entry
        return is_changed

    def rearrange(self) -> None:
        """Filter and sort the rows. The selection stays on its scan."""
        self.layoutAboutToBeChanged.emit()
        old_rows, old_indices = self.visible_rows, self.persistentIndexList()
        self.visible_rows = sorted(filter(self.is_included, self.rows), key=COLUMNS[self._sort_column].get_sort_key)
        if self._is_reversed:
            self.visible_rows.reverse()
        positions = {row: position for position, row in enumerate(self.visible_rows)}
        new_indices = [self.index(positions.get(old_rows[index.row()], -1), index.column()) for index in old_indices]
        self.changePersistentIndexList(old_indices, new_indices)
        self.layoutChanged.emit()

    def sort(self, column: int, order: Qt.SortOrder = Qt.SortOrder.AscendingOrder) -> None:
        self._sort_column, self._is_reversed = column, order == Qt.SortOrder.DescendingOrder
        self.rearrange()

    def rowCount(self, parent: QModelIndex = ROOT) -> int:
        return 0 if parent.isValid() else len(self.visible_rows)

    def columnCount(self, parent: QModelIndex = ROOT) -> int:
        return 0 if parent.isValid() else len(COLUMNS)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole) -> object:
        if orientation != Qt.Orientation.Horizontal:
            return None
        column = COLUMNS[section]
        return {Qt.ItemDataRole.DisplayRole: column.heading, Qt.ItemDataRole.ToolTipRole: column.tooltip}.get(role)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> object:
        row = self.visible_rows[index.row()]
        if role == Qt.ItemDataRole.DisplayRole:
            return COLUMNS[index.column()].format_cell(row)
        if role == Qt.ItemDataRole.FontRole and index.column() == VERDICT_COLUMN and row.is_suspected:
            font = QFont()
            font.setBold(True)
            return font
        if role == Qt.ItemDataRole.ToolTipRole:
            lines = [row.name, *(row.entry.lines if row.entry else ())]
            if row.baseline and row.change:
                lines.append(f"Since {row.baseline.name}: {format_volume_change(row.change)}")
            return format_tooltip(*lines)
        return None
