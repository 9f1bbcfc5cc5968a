"""The verdict, with its probability, volume and cautions."""

from qtpy.QtCore import Qt
from qtpy.QtGui import QResizeEvent
from qtpy.QtWidgets import QScrollArea

from napari_dgpmil.detection import Result, Status, format_interval, format_volume
from napari_dgpmil.detection.display import FLAGGED_COLOR
from napari_dgpmil.reports.text import format_notes

from ..controls import SMALL_TEXT_STYLE, create_column, create_label, set_optional_text
from ..view.scan_view import ScanView
from ..workspace import Workspace
from .base import Panel

BANNER_STYLE = "font: bold 15px; padding: 3px; border-radius: 3px; color: white; background: "
UNCERTAIN_COLOR, NEGATIVE_COLOR, NOT_ASSESSED_COLOR = "#946200", "#2b5876", "#5c636a"
MAX_NOTES_HEIGHT = 72  # five lines; more scroll
HINT = "Open a head CT with ☰ > Open scan, or a sample with File > Open Sample."


class VerdictPanel(Panel):
    """Shows no verdict before there is a result."""

    def __init__(self, workspace: Workspace, view: ScanView) -> None:
        super().__init__(workspace, view)
        self.banner, self.probability_label = create_label(), create_label()
        self.probability_label.setToolTip("The scan's probability, with its 90% interval")
        self.volume_label = create_label(style="font-weight: bold")
        self.notes_label = create_label(style=SMALL_TEXT_STYLE)
        self.notes_label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.notes_label.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.notes_label.setAlignment(Qt.AlignmentFlag.AlignTop)
        self._notes_area = QScrollArea(widgetResizable=True, focusPolicy=Qt.FocusPolicy.NoFocus)
        self._notes_area.setFrameShape(QScrollArea.Shape.NoFrame)
        self._notes_area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self._notes_area.setWidget(self.notes_label)
        create_column(self.banner, self.probability_label, self.volume_label, self._notes_area, parent=self)

    def refresh(self) -> None:
        workspace, result, editor = self._workspace, self._workspace.result, self._workspace.editor
        set_optional_text(self.banner, _format_banner(result) if result else "")
        if result and self.banner.styleSheet() != (style := BANNER_STYLE + _get_banner_color(result)):
            self.banner.setStyleSheet(style)
        set_optional_text(self.probability_label, _format_probability(result) if result else "")
        measured = editor or result
        has_lesions = measured is not None and bool(measured.lesions or (editor and editor.review.segmentation))
        set_optional_text(
            self.volume_label, self._format_volume(measured.volume_ml) if measured and has_lesions else ""
        )
        notes = [workspace.message, editor.error_message if editor else ""]
        if result:
            notes += [result.reason, *format_notes(result)]
        elif workspace.state is None and workspace.preview is None:
            notes.append(HINT)
        self.notes_label.setText("\n".join(filter(None, notes)))
        self._notes_area.setVisible(any(notes))
        self._fit_notes()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._fit_notes()

    def preview_volume(self, volume_ml: float | None) -> None:
        """Show `volume_ml` during a stroke."""
        set_optional_text(self.volume_label, self._format_volume(volume_ml, is_edited=True))

    def _fit_notes(self) -> None:
        height = self.notes_label.heightForWidth(self.width())
        policy = (
            Qt.ScrollBarPolicy.ScrollBarAlwaysOn if height > MAX_NOTES_HEIGHT else Qt.ScrollBarPolicy.ScrollBarAlwaysOff
        )
        self._notes_area.setVerticalScrollBarPolicy(policy)
        self._notes_area.setFixedHeight(min(max(height, 0), MAX_NOTES_HEIGHT))

    def _format_volume(self, volume_ml: float | None, is_edited: bool = False) -> str:
        editor = self._workspace.editor
        is_edited = is_edited or bool(editor and editor.review.segmentation)
        volume = "unknown: the scan has no voxel size" if volume_ml is None else format_volume(volume_ml)
        return f"Volume {volume}{', edited' * is_edited}"


def _format_banner(result: Result) -> str:
    return f"Uncertain: {result.verdict}" if result.uncertain else result.verdict


def _get_banner_color(result: Result) -> str:
    if result.status is Status.ICH_SUSPECTED:
        return FLAGGED_COLOR
    if result.status is Status.NOT_ASSESSED:
        return NOT_ASSESSED_COLOR
    return UNCERTAIN_COLOR if result.uncertain or result.coverage else NEGATIVE_COLOR


def _format_probability(result: Result) -> str:
    if result.probability is None or result.low is None or result.high is None:
        return ""
    interval = format_interval(result.probability, result.low, result.high)
    return f"Probability {interval}, threshold {result.threshold:.2f}"
