"""The table of lesions, and the tools that edit them."""

from functools import partial

from qtpy.QtWidgets import QMenu

from napari_dgpmil.detection import Lesion, format_lesion, format_probability, format_slice_range, format_volume
from napari_dgpmil.models import SUBTYPES
from napari_dgpmil.reviews import ReviewEditor

from ..controls import add_action, create_button, create_column, create_row
from ..keys import Shortcut
from ..view.mask_tools import MaskTools, Tool
from ..view.scan_view import ScanView
from ..workspace import Workspace
from .base import Panel
from .text_table import TextRow, TextTable

COLUMNS = {
    "mL": ("Volume", 42),
    "Side": ("The patient's side", 54),
    "Type": ("Subtype", None),
    "Slices": ("Slice range", 56),
    "mm": ("Largest axial diameter", 30),
    "HU": ("Mean attenuation", 28),
    "p": ("The model's probability; none for a lesion that you drew", 38),
}
SUBTYPE_ABBREVIATIONS = {
    "epidural": "EDH",
    "intraparenchymal": "IPH",
    "intraventricular": "IVH",
    "subarachnoid": "SAH",
    "subdural": "SDH",
}


class LesionsPanel(Panel):
    """A click on a row goes to that lesion, and the buttons act on it. Rejected lesions come last, struck out."""

    def __init__(self, workspace: Workspace, view: ScanView, tools: MaskTools) -> None:
        super().__init__(workspace, view)
        self._tools = tools
        self._editor: ReviewEditor | None = None
        self._lesions: tuple[Lesion, ...] = ()  # by row
        self._selected_label: int | None = None
        self.table = TextTable("Lesions", COLUMNS)
        self.table.row_chosen.connect(self._go_to_lesion)
        self.tool_buttons = {
            tool: self._create_toggle(tool, partial(tools.toggle_tool, tool), Shortcut[tool.name]) for tool in Tool
        }
        self.subtype_button = create_button("Subtype", lambda: None, "Change the selected lesion's subtype")
        self.subtype_button.setMenu(menu := QMenu(self))
        for subtype in SUBTYPES:
            add_action(
                menu, f"{subtype.capitalize()} ({SUBTYPE_ABBREVIATIONS[subtype]})", partial(self._set_subtype, subtype)
            )
        self.reject_button = create_button("Reject", self._toggle_rejection, "Reject or restore the selected lesion")
        buttons = create_row(*self.tool_buttons.values(), self.subtype_button, self.reject_button)
        create_column(self.table, buttons, stretch=self.table, parent=self)

    def go_to_most_probable(self) -> None:
        """Go to the largest lesion of the most probable finding, or else to that finding's peak."""
        if (result := self._workspace.result) and result.findings:
            finding = result.sorted_findings[0]
            self._view.refresh()
            for lesion in result.lesions:
                if finding.first <= lesion.peak <= finding.last:
                    self._view.go_to_voxel(lesion.center)
                    return
            self._view.go_to_slice(finding.peak)

    def refresh(self) -> None:
        editor = self._workspace.editor
        lesions, rejected = (editor.lesions, editor.rejected_lesions) if editor else ((), ())
        self._lesions = (*lesions, *rejected)
        labels = [lesion.label for lesion in self._lesions]
        if editor is not self._editor or self._selected_label not in labels:
            self._editor, self._selected_label = editor, labels[0] if len(labels) == 1 else None
        self.table.set_rows([_format_row(lesion, lesion in rejected) for lesion in self._lesions])
        self.table.set_current_row(None if self._selected_label is None else labels.index(self._selected_label))
        for tool, button in self.tool_buttons.items():
            button.setEnabled(editor is not None)
            button.setChecked(tool is self._tools.tool)
        self.reject_button.setEnabled(self._selected_label is not None)
        self.reject_button.setText("Restore" if self._is_rejected else "Reject")
        self.subtype_button.setEnabled(self._selected_label is not None and not self._is_rejected)

    @property
    def _is_rejected(self) -> bool:
        rejected = self._editor.rejected_lesions if self._editor else ()
        return any(lesion.label == self._selected_label for lesion in rejected)

    def _go_to_lesion(self, row_index: int) -> None:
        lesion = self._lesions[row_index]
        self._selected_label = lesion.label
        self._view.go_to_voxel(lesion.center)
        self.refresh()

    def _set_subtype(self, subtype: str) -> None:
        if (label := self._selected_label) is not None:
            self._workspace.edit(lambda editor: editor.set_lesion_subtype(label, subtype))

    def _toggle_rejection(self) -> None:
        if (label := self._selected_label) is not None:
            change = ReviewEditor.restore_lesion if self._is_rejected else ReviewEditor.reject_lesion
            self._workspace.edit(lambda editor: change(editor, label))


def _format_row(lesion: Lesion, is_rejected: bool) -> TextRow:
    cells = (
        "" if lesion.volume_ml is None else format_volume(lesion.volume_ml).removesuffix(" mL"),
        lesion.side or "",
        "+".join(SUBTYPE_ABBREVIATIONS[name] for name in (lesion.subtype, *lesion.additional_subtypes) if name),
        format_slice_range(lesion.first, lesion.last),
        *("" if value is None else f"{value:.0f}" for value in (lesion.diameter_mm, lesion.mean_hu)),
        "" if lesion.probability is None else format_probability(lesion.probability),
    )
    return TextRow(cells, format_lesion(lesion) + " (rejected)" * is_rejected, is_rejected)
