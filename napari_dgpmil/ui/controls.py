"""Qt building blocks. None keeps the keyboard focus after a click, so that the viewer's keys go on working."""

import html
from collections.abc import Callable, Iterable, Sequence

from qtpy.QtCore import QAbstractItemModel, Qt, Signal
from qtpy.QtGui import QAction, QKeyEvent, QMouseEvent
from qtpy.QtWidgets import (
    QBoxLayout,
    QComboBox,
    QHBoxLayout,
    QHeaderView,
    QLabel,
    QMenu,
    QProgressBar,
    QPushButton,
    QTableView,
    QVBoxLayout,
    QWidget,
)

from .tasks import Task

SMALL_TEXT_STYLE = "font-size: 11px"
CHECKED_STYLE = "QPushButton:checked { background: #1864ab; color: white; text-decoration: underline }"
TABLE_ROW_HEIGHT, POPUP_MARGIN = 20, 24  # pixels
ROW_KEYS = {Qt.Key.Key_Up, Qt.Key.Key_Down, Qt.Key.Key_PageUp, Qt.Key.Key_PageDown}


def create_label(text: str = "", style: str = "") -> QLabel:
    """Return a label with the style sheet `style`. It shows `text` as plain text, since headers end up in labels."""
    label = QLabel(text)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(True)
    label.setMinimumWidth(1)  # A long path must not widen the dock.
    label.setStyleSheet(style)
    return label


def set_optional_text(label: QLabel, text: str) -> None:
    """Set the `text` of `label`, and hide it if that is empty."""
    label.setText(text)
    label.setVisible(bool(text))


def format_tooltip(*lines: str) -> str:
    """Return a tooltip that shows `lines` as plain text."""
    return f"<p>{'<br>'.join(map(html.escape, lines))}</p>"


def create_button(text: str, on_click: Callable[[], object], tooltip: str = "") -> QPushButton:
    """Return a button with `text` and `tooltip` that calls `on_click()`."""
    button = QPushButton(text)
    button.setToolTip(tooltip)
    button.setAutoDefault(False)
    button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    button.clicked.connect(lambda: on_click())
    return button


def create_toggle(text: str, on_click: Callable[[], object], tooltip: str) -> QPushButton:
    """Return a checkable `create_button(text, on_click, tooltip)`. Its owner sets its state."""
    button = create_button(text, on_click, tooltip)
    button.setCheckable(True)
    button.setStyleSheet(CHECKED_STYLE)
    return button


def add_action(menu: QMenu, text: str, on_trigger: Callable[[], object], is_checked: bool | None = None) -> QAction:
    """Add an action with the plain `text` to `menu`. It calls `on_trigger()`, and is checkable given `is_checked`."""
    action = menu.addAction(text.replace("&", "&&"))
    action.triggered.connect(lambda: on_trigger())
    action.setCheckable(is_checked is not None)
    action.setChecked(bool(is_checked))
    return action


def create_row(*widgets: QWidget, stretch: QWidget | None = None, parent: QWidget | None = None) -> QWidget:
    """Lay `widgets` out horizontally in `parent` or a new widget, and return that. `stretch` takes the free space."""
    return _fill_layout(QHBoxLayout(), widgets, stretch, parent or QWidget())


def create_column(*widgets: QWidget, stretch: QWidget | None = None, parent: QWidget | None = None) -> QWidget:
    """Lay `widgets` out vertically in `parent` or a new widget, and return that. `stretch` takes the free space."""
    return _fill_layout(QVBoxLayout(), widgets, stretch, parent or QWidget())


def _fill_layout(layout: QBoxLayout, widgets: Sequence[QWidget], stretch: QWidget | None, parent: QWidget) -> QWidget:
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    parent.setLayout(layout)
    for widget in widgets:
        layout.addWidget(widget, int(widget is stretch))
    return parent


class ComboBox(QComboBox):
    """A drop-down list with the accessible name and tooltip `description`. Long items do not widen it."""

    def __init__(self, description: str) -> None:
        super().__init__()
        self.setAccessibleName(description)
        self.setToolTip(description)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(6)

    def set_items(self, texts: list[str], current_index: int) -> None:
        """Show the items `texts` and select `current_index`, without emitting a signal."""
        self.blockSignals(True)
        if texts != [self.itemText(index) for index in range(self.count())]:
            self.clear()
            self.addItems(texts)
            self.view().setMinimumWidth(self.view().sizeHintForColumn(0) + POPUP_MARGIN)
        self.setCurrentIndex(current_index)
        self.blockSignals(False)


class TableView(QTableView):
    """A compact, read-only view of `model`, with the accessible name `name`.

    `column_widths` are in pixels; a column with None takes the free width.
    """

    row_chosen = Signal(int)  # by a click or a key, and not by the program

    def __init__(self, name: str, model: QAbstractItemModel, column_widths: Iterable[int | None]) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setEditTriggers(QTableView.EditTrigger.NoEditTriggers)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.setTabKeyNavigation(False)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setStyleSheet(f"QTableView, QHeaderView {{ {SMALL_TEXT_STYLE} }} QHeaderView::section {{ padding: 2px }}")
        self.setModel(model)
        for index, width in enumerate(column_widths):
            if width is None:
                self.horizontalHeader().setSectionResizeMode(index, QHeaderView.ResizeMode.Stretch)
            else:
                self.setColumnWidth(index, width)
        self.horizontalHeader().setHighlightSections(False)
        self.horizontalHeader().setMinimumSectionSize(24)
        self.horizontalHeader().setDefaultAlignment(Qt.AlignmentFlag.AlignLeft)
        self.verticalHeader().hide()
        self.verticalHeader().setMinimumSectionSize(TABLE_ROW_HEIGHT)
        self.verticalHeader().setDefaultSectionSize(TABLE_ROW_HEIGHT)
        self.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.pressed.connect(lambda index: self.row_chosen.emit(index.row()))

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Pass every key that does not change the row on to the viewer. Qt would search the table for it."""
        previous_row = self.currentIndex().row()
        if event.key() in ROW_KEYS:
            super().keyPressEvent(event)
        event.setAccepted(event.key() in ROW_KEYS)
        if self.currentIndex().row() != previous_row:
            self.row_chosen.emit(self.currentIndex().row())

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        """Ignore a drag, which would move the selection away from the chosen row."""


class TaskBar(QWidget):
    """A progress bar for one task at a time, with a button `cancel_text`. It is hidden while there is no task."""

    changed = Signal()

    def __init__(self, cancel_text: str = "Cancel") -> None:
        super().__init__()
        self.task: Task | None = None
        self._bar, self.cancel_button = QProgressBar(), create_button(cancel_text, self.cancel)
        create_row(self._bar, self.cancel_button, stretch=self._bar, parent=self).hide()

    def start[T](
        self, title: str, work: Callable[[Task], T], on_success: Callable[[T], None], on_error: Callable[[str], None]
    ) -> None:
        """Replace the current task with `Task(work, on_success, on_error)`, shown as `title`."""

        def finish_with[Outcome](callback: Callable[[Outcome], None]) -> Callable[[Outcome], None]:
            def finish(outcome: Outcome) -> None:
                self.cancel()
                callback(outcome)

            return finish

        if self.task:
            self.task.cancel()
        self._bar.setFormat(f"{title} %p%")
        self._show_progress(0, 1)
        self.task = Task(work, finish_with(on_success), finish_with(on_error), self._show_progress)
        self.destroyed.connect(self.task.cancel)
        self.show()
        self.changed.emit()

    def cancel(self) -> None:
        """Cancel the current task, if any."""
        if self.task:
            self.task.cancel()
            self.task = None
            self.hide()
            self.changed.emit()

    def _show_progress(self, completed_count: int, total_count: int) -> None:
        self._bar.setRange(0, max(total_count, 1))
        self._bar.setValue(completed_count)
