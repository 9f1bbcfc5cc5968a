"""A small table of text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qtpy.QtGui import QStandardItem, QStandardItemModel

from ..controls import TableView, format_tooltip


class TextRow(NamedTuple):
    cells: tuple[str, ...]
    tooltip: str
    is_struck_out: bool = False


class TextTable(TableView):
    """The table `name`. `columns` maps each heading to its tooltip and its width, as in TableView."""

    def __init__(self, name: str, columns: Mapping[str, tuple[str, int | None]]) -> None:
        model = QStandardItemModel()
        for column, (heading, (tooltip, _)) in enumerate(columns.items()):
            model.setHorizontalHeaderItem(column, item := QStandardItem(heading))
            item.setToolTip(tooltip)
        super().__init__(name, model, [width for _, width in columns.values()])
        self._model = model
        self.rows: Sequence[TextRow] = ()
        self.setMinimumHeight(60)

    def set_rows(self, rows: Sequence[TextRow]) -> None:
        """Show `rows`. If they differ from the current ones, the selection is cleared."""
        if rows == self.rows:
            return
        self.rows = rows
        self._model.setRowCount(0)
        for row in rows:
            items = list(map(QStandardItem, row.cells))
            for item in items:
                item.setToolTip(format_tooltip(row.tooltip))
                if row.is_struck_out:
                    font = self.font()
                    font.setStrikeOut(True)
                    item.setFont(font)
            self._model.appendRow(items)

    def set_current_row(self, row_index: int | None) -> None:
        """Select the row `row_index`, or none, without emitting `row_chosen`."""
        if row_index is None:
            self.selectionModel().clear()
        elif row_index != self.currentIndex().row():
            self.setCurrentIndex(self._model.index(row_index, 0))
