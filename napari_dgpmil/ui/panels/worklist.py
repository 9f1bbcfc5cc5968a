"""The worklist: a directory of scans, listed by urgency as the batch engine assesses them."""

from collections import Counter
from contextlib import closing
from pathlib import Path

from napari.layers import Image
from qtpy.QtCore import QEvent, Qt, QTimer, Signal
from qtpy.QtWidgets import QCheckBox, QDockWidget, QLineEdit, QWidget

from napari_dgpmil.batch import (
    BatchItem,
    FollowUpPair,
    WorklistEntry,
    assess_worklist,
    export_worklist,
    find_follow_up_pairs,
    format_tally,
    list_scans,
)
from napari_dgpmil.scans import ScanType

from ..controls import (
    SMALL_TEXT_STYLE,
    ComboBox,
    TableView,
    TaskBar,
    create_button,
    create_column,
    create_label,
    create_row,
)
from ..layers import ScanOrigin
from ..tasks import Task
from ..workspace import Workspace
from .follow_up import ScanVolume
from .worklist_model import CHANGE_COLUMN, COLUMNS, FILTERS, VERDICT_COLUMN, WorklistModel, WorklistRow

REARRANGE_INTERVAL_MS = 300
MIN_WIDTH, DEFAULT_HEIGHT = 410, 400  # pixels
FILTER_WIDTHS = {"verdict": 112, "volume": 88, "review": 112}


class Worklist(QWidget):
    """Docks itself in the viewer of `workspace` on `open_directory`. A chosen scan replaces the previous one."""

    changed = Signal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace, self._directory = workspace, Path()
        self._settings = workspace.settings  # of the current run
        self._dock: QDockWidget | None = None
        self._layer: Image | None = None  # The next scan replaces it, so that memory stays flat.
        self._opened_rows: list[WorklistRow] = []  # the previous and the current one
        self._error_message = ""
        self._timer = QTimer(self, singleShot=True, interval=REARRANGE_INTERVAL_MS, timeout=self._refresh)
        self.model, self.task_bar = WorklistModel(), TaskBar("Stop")
        self.table = TableView("Worklist", self.model, [column.width for column in COLUMNS])
        self.status_label = create_label(style=SMALL_TEXT_STYLE)
        self.resume_button = create_button("Resume", self._start_batch)
        self.raster_checkbox = QCheckBox("PNG and JPEG images show a brain window", focusPolicy=Qt.FocusPolicy.TabFocus)
        self.raster_checkbox.toggled.connect(self._start_batch)
        self._set_up_table()
        parts = (self.status_label, self.task_bar, self.resume_button, self.raster_checkbox, self._create_filters())
        create_column(*parts, self.table, stretch=self.table, parent=self).setMinimumWidth(MIN_WIDTH)
        self.task_bar.changed.connect(self._refresh)
        workspace.changed.connect(self._follow_workspace)

    def open_directory(self, directory: Path) -> None:
        """List and assess the scans in `directory`."""
        if self._dock is None or self.parent() is None:
            self._dock = self._workspace.viewer.window.add_dock_widget(self, name="Worklist", area="left", tabify=True)
            self._dock.parent().resizeDocks([self._dock], [DEFAULT_HEIGHT], Qt.Orientation.Vertical)
        self._dock.show()
        self._dock.raise_()
        self._directory = directory.resolve()
        self.raster_checkbox.setChecked(False)  # The window is stated for one directory.
        self._start_batch()

    def undock(self) -> None:
        """Close the dock, which stops the batch."""
        if self.parent() is not None:
            self._workspace.viewer.window.remove_dock_widget(self._dock)

    def export(self, parent_directory: Path, tables_only: bool = False) -> None:
        """Export every row, whatever the filters, into a new subdirectory of `parent_directory`."""
        items, get_options = [row.item for row in self.model.rows], self._workspace.capture_options()
        self._workspace.start_export(
            lambda task: export_worklist(items, get_options(), parent_directory, task.progress_callback, tables_only)
        )

    def list_follow_up_scans(self) -> list[ScanVolume]:
        """Return the previously opened scan, and those that are paired with the current one."""
        rows = self._opened_rows[:-1]
        for current in self._opened_rows[-1:]:
            rows += [row for row in self.model.rows if row.baseline is current or row is current.baseline]
        return [
            ScanVolume(row.item.reference, row.name, row.entry is not None, row.volume_ml, row.coverage) for row in rows
        ]

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ParentChange and self.parent() is None:
            self.task_bar.cancel()
        return super().event(event)

    def _set_up_table(self) -> None:
        table = self.table
        table.sortByColumn(VERDICT_COLUMN, Qt.SortOrder.AscendingOrder)
        table.setSortingEnabled(True)
        table.row_chosen.connect(lambda position: self._open_row(self.model.visible_rows[position]))

    def _create_filters(self) -> QWidget:
        self.name_edit = QLineEdit(placeholderText="Name", accessibleName="Filter by name")
        self.name_edit.textChanged.connect(self._apply_filters)
        self.name_edit.returnPressed.connect(self.table.setFocus)
        self.filter_boxes = {name: ComboBox(f"Filter by {name}") for name in FILTERS}
        for name, box in self.filter_boxes.items():
            box.set_items(list(FILTERS[name]), 0)
            box.setFixedWidth(FILTER_WIDTHS[name])
            box.currentIndexChanged.connect(self._apply_filters)
        filters = create_row(self.name_edit, *self.filter_boxes.values(), stretch=self.name_edit)
        filters.setStyleSheet(f"QWidget {{ {SMALL_TEXT_STYLE} }}")
        return filters

    def _apply_filters(self) -> None:
        text = self.name_edit.text().strip().casefold()
        predicates = [FILTERS[name][box.currentText()] for name, box in self.filter_boxes.items()]
        self.model.is_included = lambda row: text in row.name.casefold() and all(matches(row) for matches in predicates)
        self._refresh()

    def _start_batch(self) -> None:
        directory, picture_window = self._directory, "brain" if self.raster_checkbox.isChecked() else None
        self._settings, get_options = self._workspace.settings, self._workspace.capture_options()
        self._error_message = ""
        self._set_items([], [])

        def run_batch(task: Task) -> None:
            items = list_scans([directory], picture_window, task.progress_callback)
            task.post(self._set_items, items, find_follow_up_pairs(items))
            with closing(assess_worklist(items, get_options(), task.progress_callback)) as entries:
                for entry in entries:
                    task.post(self._set_entry, entry)

        self.task_bar.start("Assessing", run_batch, lambda _: None, self._show_error)

    def _set_items(self, items: list[BatchItem], pairs: list[FollowUpPair]) -> None:
        self._opened_rows = []
        self.model.set_items(items, pairs)
        self.table.setColumnHidden(CHANGE_COLUMN, not pairs)
        has_raster_images = any(item.reference.scan_type is ScanType.RASTER for item in items)
        self.raster_checkbox.setVisible(has_raster_images or self.raster_checkbox.isChecked())
        self._refresh()

    def _set_entry(self, entry: WorklistEntry) -> None:
        self.model.set_entry(entry)
        if not self._timer.isActive():
            self._timer.start()

    def _show_error(self, message: str) -> None:
        self._error_message = message
        self._refresh()

    def _refresh(self) -> None:
        self._copy_review()
        self.model.rearrange()
        rows, visible_count = self.model.rows, len(self.model.visible_rows)
        counts = Counter(row.entry.tally_label if row.entry else "waiting" for row in rows)
        status = [f"{self._directory.name}:", format_tally(counts) if rows else "", self._error_message]
        status.append(f"{visible_count:,} shown." if visible_count < len(rows) else "")
        self.status_label.setText(" ".join(filter(None, status)))
        self.resume_button.setVisible(self.task_bar.task is None and ("waiting" in counts or not rows))
        self.changed.emit()

    def _open_row(self, row: WorklistRow) -> None:
        layers, state = self._workspace.viewer.layers, self._workspace.state
        if state and state.layer is self._layer and self._opened_rows[-1:] == [row]:
            return

        def replace_layer(layer: Image) -> None:
            if self._layer in layers:
                layers.remove(self._layer)
            self._layer = layer

        self._opened_rows = [*self._opened_rows[-1:], row]
        self._workspace.open_assessed(ScanOrigin(self._directory, row.item.reference), replace_layer)

    def _follow_workspace(self) -> None:
        if self.parent() is not None and self._workspace.settings != self._settings:
            self._start_batch()
        elif self._copy_review():
            self._refresh()

    def _copy_review(self) -> bool:
        """Copy the active scan's review to every row with the same voxels, and return whether one changed."""
        editor = self._workspace.editor
        return editor is not None and self.model.update_review(editor.review, editor.result)
