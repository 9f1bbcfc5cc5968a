"""The Retrain dialog: choose data and a recipe, watch the loss, then choose between the two models."""

from collections import Counter
from itertools import count
from pathlib import Path
from typing import Any

import pyqtgraph
from magicgui.widgets import CheckBox, ComboBox, Container, FileEdit
from napari.utils.theme import get_theme
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QDialog, QHeaderView, QPlainTextEdit, QProgressBar, QTableWidget, QTableWidgetItem, QWidget

from napari_dgpmil.detection.display import FLAGGED_COLOR
from napari_dgpmil.models import BUNDLED_PATH
from napari_dgpmil.reviews import ReviewStore
from napari_dgpmil.training_protocol import MIN_INFORMATIVE_CLASS_SIZE, MIN_PATIENTS_PER_CLASS, RECIPE_DESCRIPTIONS

from ..controls import create_button, create_column, create_label, create_row, set_optional_text
from ..workspace import Workspace, get_models_directory
from .training_process import TrainingProcess

REVIEWS, TABLE, DIRECTORY = "My saved reviews", "A table of scans and labels", "An RSNA, CQ500 or CT-ICH directory"
MAX_PLOTTED_POINT_COUNT = 4000


class LossPlot(pyqtgraph.PlotWidget):
    """The training loss of the current stage."""

    def __init__(self) -> None:
        super().__init__(labels={"left": "Loss", "bottom": "Step"}, enableMenu=False)
        self._stage = ""
        self.points: list[tuple[int, float]] = []  # step and loss
        self._axes = [self.getAxis("left"), self.getAxis("bottom")]
        self._curve = self.plot(pen=pyqtgraph.mkPen(FLAGGED_COLOR, width=1))
        self.setMouseEnabled(False, False)
        for axis in self._axes:
            axis.setSIPrefixEnableRanges(())

    def apply_theme(self, name: str) -> None:
        """Use the colors of the napari theme `name`."""
        theme = get_theme(name)
        self.setBackground(theme.background.as_hex())
        for axis in self._axes:
            axis.setPen(theme.text.as_hex())
            axis.setTextPen(theme.text.as_hex())

    def clear_points(self) -> None:
        """Remove the curve."""
        self._stage, self.points = "", []
        self._curve.setData([], [])

    def add_point(self, stage: str, step: int, loss: float) -> None:
        """Plot `loss` at `step`. Another `stage`, or an earlier step, starts a new curve."""
        if stage != self._stage or step <= self.points[-1][0]:
            self._stage, self.points = stage, []
        if len(self.points) > MAX_PLOTTED_POINT_COUNT:
            self.points = self.points[::2]
        self.points.append((step, loss))
        self._curve.setData(*zip(*self.points, strict=True))


class RetrainDialog(QDialog):
    """Trains in a child process, starting from the model of `workspace`, so that the viewer stays usable."""

    def __init__(self, workspace: Workspace, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Retrain")
        self._workspace, self._output_path = workspace, Path()
        self.training: TrainingProcess | None = None
        self.source_box = ComboBox(label="Data", choices=[REVIEWS, TABLE, DIRECTORY])
        self.source_box.changed.connect(self._show_source)
        self.path_edit = FileEdit(label="Path")
        self.raster_checkbox = CheckBox(text="The scans are PNG or JPEG images in a brain window")
        recipes = [(f"{name}: {description}", name) for name, description in RECIPE_DESCRIPTIONS.items()]
        self.recipe_box = ComboBox(label="Recipe", choices=recipes)
        self._form = Container(widgets=[self.source_box, self.path_edit, self.raster_checkbox, self.recipe_box])
        self.reviews_label, self.status_label = create_label(), create_label()
        self.start_button, self.cancel_button = create_button("Start", self.start), create_button("Cancel", self.cancel)
        self._bar, self.plot, self.log = QProgressBar(), LossPlot(), QPlainTextEdit(readOnly=True, maximumHeight=64)
        self._progress = create_row(self._bar, self.cancel_button, stretch=self._bar)
        self._comparison = self._create_comparison()
        parts = (self._form.native, self.reviews_label, self.start_button, self._progress, self.plot, self.log)
        create_column(*parts, self.status_label, self._comparison, stretch=self.plot, parent=self)
        self.setContentsMargins(10, 4, 10, 10)
        self.resize(580, 620)
        self._show_source()
        self._show_status("")

    def start(self) -> None:
        """Start training on the chosen data."""
        uses_reviews = self.source_box.value == REVIEWS
        data_path = ReviewStore().directory if uses_reviews else Path(str(self.path_edit.value))
        if uses_reviews and not data_path.exists():
            self._show_status("There are no reviews yet. Label some scans with Bleed or No bleed first.")
            return
        if data_path == Path():
            self._show_status("Choose the path of the data first.")
            return
        # A cancelled run left no model, so it gets the same name again and resumes.
        paths = (get_models_directory() / f"{self.recipe_box.value}-{number}.safetensors" for number in count(1))
        self._output_path = next(path for path in paths if not path.exists())
        arguments = [data_path.absolute(), "--out", self._output_path, "--recipe", self.recipe_box.value]
        arguments += ["--model", self._workspace.model_path or BUNDLED_PATH, "--device", self._workspace.device]
        if self.raster_checkbox.value and not uses_reviews:
            arguments += ["--picture-window", "brain"]
        self.training = TrainingProcess(list(map(str, arguments)), self)
        self.training.event_received.connect(self._show_event)
        self.training.finished.connect(self._finish)
        self.plot.clear_points()
        self.log.clear()
        self.table.setColumnCount(0)
        self._bar.setRange(0, 0)
        self._show_status("Starting…")

    def cancel(self) -> None:
        """Stop training, if it is running."""
        if self.training:
            self.training.cancel()
            self.training = None
            self._show_status("Cancelled. Start again to resume from the last checkpoint.")

    def done(self, result: int) -> None:
        self.cancel()
        super().done(result)

    def showEvent(self, event: QShowEvent) -> None:
        self.plot.apply_theme(self._workspace.viewer.theme)
        self.count_reviews()

    def count_reviews(self) -> None:
        """Update the number of saved reviews, in the background."""
        self._workspace.start_background_task(
            "review count", lambda _: _summarize_reviews(), self.reviews_label.setText
        )

    def _create_comparison(self) -> QWidget:
        self.table = QTableWidget(minimumHeight=170, editTriggers=QTableWidget.EditTrigger.NoEditTriggers)
        self.table.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.table.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.caution_label = create_label(style="font-weight: bold")
        self.keep_button = create_button("Keep the current model", self.close)
        self.switch_button = create_button("Use the new model", self._switch_model)
        return create_column(self.caution_label, self.table, create_row(self.keep_button, self.switch_button))

    def _show_source(self) -> None:
        uses_reviews = self.source_box.value == REVIEWS
        self.reviews_label.setVisible(uses_reviews)
        self.path_edit.visible = self.raster_checkbox.visible = not uses_reviews
        self.path_edit.mode = "d" if self.source_box.value == DIRECTORY else "r"

    def _show_status(self, status: str, has_comparison: bool = False) -> None:
        is_running = self.training is not None
        self.status_label.setText(status)
        self._form.enabled = not is_running
        self.start_button.setVisible(not is_running)
        self._progress.setVisible(is_running)
        self._comparison.setVisible(has_comparison)
        self.log.setVisible(bool(self.log.toPlainText()))

    def _show_event(self, event: dict[str, Any]) -> None:
        if "message" in event:
            self.log.appendPlainText(event["message"])
            self.log.show()
        elif "comparison" in event:
            self._show_comparison(**event["comparison"])
            set_optional_text(self.caution_label, event["caution"])
        else:
            self._show_progress(**event)

    def _show_progress(
        self, stage: str, completed_count: int, total_count: int, remaining_seconds: float, loss: float | None
    ) -> None:
        self._bar.setRange(0, total_count)
        self._bar.setValue(completed_count)
        minutes, seconds = divmod(round(remaining_seconds), 60)
        self.status_label.setText(f"{stage}: {f'{minutes} min' if minutes else f'{seconds} s'} left")
        if loss is not None:
            self.plot.add_point(stage, completed_count, loss)

    def _show_comparison(self, index: list[str], columns: list[str], data: list[list[str]]) -> None:
        self.table.setRowCount(len(index))
        self.table.setColumnCount(2)
        self.table.setVerticalHeaderLabels(index)
        self.table.setHorizontalHeaderLabels([f"Current\n{columns[0]}", f"New\n{columns[1]}"])
        for row, cells in enumerate(data):
            for column, text in enumerate(cells):
                self.table.setItem(row, column, QTableWidgetItem(text))

    def _finish(self, error_message: str) -> None:
        self.training = None
        self._show_status(error_message or "Both models on held-out scans:", not error_message)

    def _switch_model(self) -> None:
        self._workspace.select_model(self._output_path)
        self.close()


def _summarize_reviews() -> str:
    reviews, error_messages = ReviewStore().list_reviews()
    labels = Counter(review.label for review in reviews)
    mask_count = sum(review.segmentation is not None for review in reviews)
    sentences = [
        f"Labelled reviews: {labels[0] + labels[1]:,} ({labels[1]:,} with a bleed, {labels[0]:,} without).",
        f"Edited masks: {mask_count:,}.",
    ]
    if error_messages:
        sentences.append(f"Unreadable review files: {len(error_messages):,}.")
    if (class_size := min(labels[0], labels[1])) < MIN_PATIENTS_PER_CLASS:
        sentences.append(f"Training needs at least {MIN_PATIENTS_PER_CLASS} patients of each kind.")
    elif class_size < MIN_INFORMATIVE_CLASS_SIZE:
        sentences.append(
            f"With fewer than {MIN_INFORMATIVE_CLASS_SIZE} of each kind, the comparison of the two models "
            "is too small to show which is better."
        )
    return " ".join(sentences)
