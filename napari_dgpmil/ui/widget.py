"""The "ICH detection" dock widget, which composes the workspace, the view and the panels."""

from collections.abc import Callable
from functools import partial

import napari
from qtpy.QtCore import QEvent, Qt
from qtpy.QtWidgets import QTabWidget, QWidget

from .controls import SMALL_TEXT_STYLE, create_column, create_label, create_row
from .napari_internals import unwrap_viewer
from .panels.base import Panel
from .panels.detect_bar import DetectBar
from .panels.findings import FindingsPanel
from .panels.follow_up import FollowUpPanel
from .panels.lesions import LesionsPanel
from .panels.menu import DEVICE_NAMES, MainMenu
from .panels.review import NotesPanel, ReviewBar
from .panels.scan_picker import ScanPicker
from .panels.slices import SlicesPanel
from .panels.verdict import VerdictPanel
from .panels.view_bar import ViewBar
from .panels.worklist import Worklist
from .viewer_link import ViewerLink
from .workspace import Workspace

MIN_WIDTH, TABS_HEIGHT = 345, 158  # pixels; the whole widget fits a screen of 1366×768
DISCLAIMER = "Research use only. Not a medical device."


class DetectionWidget(QWidget):
    """Detects, measures and reviews the scans that are open in `napari_viewer`."""

    def __init__(self, napari_viewer: napari.viewer.Viewer) -> None:
        super().__init__()
        self.workspace = workspace = Workspace(unwrap_viewer(napari_viewer))
        self.link = ViewerLink(workspace)
        self.view = view = self.link.view
        self.worklist = Worklist(workspace)
        self.menu = MainMenu(workspace, self.worklist, self)
        self.picker, self.view_bar = ScanPicker(workspace, view), ViewBar(workspace, view)
        self.detect_bar, self.verdict = DetectBar(workspace, view), VerdictPanel(workspace, view)
        self.slices, self.review_bar = SlicesPanel(workspace, view), ReviewBar(workspace, view)
        self.lesions, self.findings = LesionsPanel(workspace, view, self.link.tools), FindingsPanel(workspace, view)
        self.follow_up = FollowUpPanel(workspace, view, self.worklist.list_follow_up_scans)
        self.notes, self.footer_label = NotesPanel(workspace, view), create_label(style=SMALL_TEXT_STYLE)
        self._lay_out()
        self._panels: list[Panel] = self.findChildren(Panel)
        self.link.refreshed.connect(self._refresh)
        self.link.slice_changed.connect(self._show_slice)
        self.link.tools.volume_previewed.connect(self.verdict.preview_volume)
        self.worklist.changed.connect(self.follow_up.refresh)
        self.worklist.changed.connect(self.menu.refresh)
        workspace.assessed.connect(self.lesions.go_to_most_probable)
        self.destroyed.connect(lambda: workspace.cancel_background_tasks())
        self._attach()

    def event(self, event: QEvent) -> bool:
        # Closing a dock takes the widget's parent away, and sends it no close event.
        if event.type() in (QEvent.Type.ParentChange, QEvent.Type.Close):
            is_docked = event.type() == QEvent.Type.ParentChange and self.parent() is not None
            if is_docked and not self.link.is_attached:
                self._attach()
            elif self.link.is_attached and not is_docked:
                self._detach()
        return super().event(event)

    def _lay_out(self) -> None:
        self.tabs = QTabWidget(focusPolicy=Qt.FocusPolicy.TabFocus, styleSheet="QTabBar::tab { padding: 3px 8px }")
        self.tabs.setFixedHeight(TABS_HEIGHT)
        pages = {"Lesions": self.lesions, "Findings": self.findings, "Follow-up": self.follow_up, "Notes": self.notes}
        for title, panel in pages.items():
            panel.setContentsMargins(3, 3, 3, 3)
            self.tabs.addTab(panel, title)
        header = create_row(self.picker, self.menu, stretch=self.picker)
        parts = (header, self.view_bar, self.detect_bar, self.verdict, self.slices, self.tabs, self.review_bar)
        create_column(*parts, self.footer_label, stretch=self.slices, parent=self)
        self.setContentsMargins(6, 4, 6, 2)
        self.setMinimumWidth(MIN_WIDTH)

    def _attach(self) -> None:
        shortcuts = {shortcut.key: action for panel in self._panels for shortcut, action in panel.shortcuts.items()}
        self.link.attach({key: partial(self._run_shortcut, action) for key, action in shortcuts.items()})
        self.workspace.select_model(self.workspace.model_path)

    def _detach(self) -> None:
        """Stop all work except an export, and leave the viewer as it was."""
        self.link.detach()
        self.workspace.cancel_tasks()
        self.worklist.undock()
        if self.menu.retrain_dialog:
            self.menu.retrain_dialog.close()

    def _run_shortcut(self, action: Callable[[], object]) -> None:
        self.link.flush()  # A key may follow another before the panels have shown its effect.
        action()

    def _refresh(self) -> None:
        for panel in self._panels:
            panel.refresh()
        self.menu.refresh()
        self.footer_label.setText("\n".join(filter(None, [self._format_model(), DISCLAIMER])))

    def _show_slice(self) -> None:
        index = self.view.get_voxel()[0]
        for panel in self._panels:
            panel.show_slice(index)

    def _format_model(self) -> str:
        """Return the model and device of the result, and the windows that the current model sees."""
        model, result, sentences = self.workspace.model, self.workspace.result, []
        if result and result.device:
            sentences.append(f"Assessed by {result.model} on the {DEVICE_NAMES[result.device]}.")
        if model and model.spec.preprocessing:
            windows = [window.name for window in model.spec.preprocessing.windows]
            subject = "It" if sentences and result and result.model == model.label else f"The model {model.label}"
            sentences.append(f"{subject} sees the {', '.join(windows)} window{'s' * (len(windows) > 1)}.")
        return " ".join(sentences)
