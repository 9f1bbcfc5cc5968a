"""The Detect ICH button, with the threshold that it applies."""

from qtpy.QtWidgets import QCheckBox, QInputDialog

from ..controls import ComboBox, create_column, create_row
from ..keys import Shortcut
from ..layer_import import is_eight_bit
from ..view.scan_view import ScanView
from ..workspace import Workspace
from .base import Panel

MIN_THRESHOLD, THRESHOLD_DECIMALS = 0.001, 3


class DetectBar(Panel):
    """While a scan is being opened or assessed, the workspace's progress bar takes the place of the button."""

    def __init__(self, workspace: Workspace, view: ScanView) -> None:
        super().__init__(workspace, view)
        self._thresholds: list[float | str | None] = []  # of each item but the last, as in Workspace.threshold
        self.raster_checkbox = QCheckBox("This 8-bit layer shows a brain window")
        self.detect_button = self._create_button("Detect ICH", self._detect, Shortcut.DETECT)
        self.detect_button.setStyleSheet("QPushButton { font-weight: bold; padding: 5px }")
        self.threshold_box = ComboBox("Threshold: a lower one raises sensitivity and lowers specificity")
        self.threshold_box.setMinimumWidth(212)
        self.threshold_box.activated.connect(self._choose_threshold)
        self._controls = create_row(self.detect_button, self.threshold_box, stretch=self.detect_button)
        self._controls.setFixedHeight(28)
        workspace.task_bar.setFixedHeight(28)
        create_column(self.raster_checkbox, self._controls, workspace.task_bar, workspace.export_bar, parent=self)

    def refresh(self) -> None:
        workspace, state = self._workspace, self._workspace.state
        self.raster_checkbox.setVisible(state is not None and state.loaded is None and is_eight_bit(state.layer))
        self._controls.setVisible(workspace.task_bar.task is None)
        self.detect_button.setEnabled(state is not None and workspace.task_bar.task is None)
        self.threshold_box.setEnabled(workspace.model is not None)
        if workspace.model:
            spec = workspace.model.spec
            items: dict[float | str | None, str] = {None: f"Threshold: default ({spec.threshold:.2f})"}
            items |= {name: f"Threshold: {name} ({value:.2f})" for name, value in spec.presets.items()}
            items.setdefault(workspace.threshold, f"Threshold: {workspace.threshold}")
            self._thresholds = list(items)
            self.threshold_box.set_items([*items.values(), "Other…"], self._thresholds.index(workspace.threshold))

    def _detect(self) -> None:
        is_stated = not self.raster_checkbox.isHidden() and self.raster_checkbox.isChecked()
        self._workspace.detect("brain" if is_stated else None)

    def _choose_threshold(self, index: int) -> None:
        if index < len(self._thresholds):
            self._workspace.select_threshold(self._thresholds[index])
            return
        current = self._workspace.threshold
        value, is_accepted = QInputDialog.getDouble(
            self, "Threshold", "ICH is suspected from this scan probability:",
            current if isinstance(current, float) else 0.5, MIN_THRESHOLD, 1 - MIN_THRESHOLD, THRESHOLD_DECIMALS,
            step=0.05,
        )  # fmt: skip
        if is_accepted:
            self._workspace.select_threshold(value)
        self.refresh()
