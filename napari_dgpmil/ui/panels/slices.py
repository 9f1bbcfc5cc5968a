"""The slice chart, with the buttons that step through it and those that select the overlays."""

from functools import partial

from ..controls import SMALL_TEXT_STYLE, create_button, create_column, create_label, create_row
from ..keys import Shortcut
from ..view.planes import Plane
from ..view.scan_view import ScanView
from ..workspace import Workspace
from .base import Panel
from .chart import SliceChart

LEAST_CERTAIN_COUNT = 5


class SlicesPanel(Panel):
    """Navigation by the model's slice results."""

    def __init__(self, workspace: Workspace, view: ScanView) -> None:
        super().__init__(workspace, view)
        self._flagged_indices: list[int] = []
        self.chart = SliceChart()
        self.chart.slice_selected.connect(view.go_to_slice)
        self.previous_button = self._create_button("◀ Previous", partial(self._step, -1), Shortcut.PREVIOUS)
        self.next_button = self._create_button("Next ▶", partial(self._step, 1), Shortcut.NEXT)
        self.position_label = create_label(style=SMALL_TEXT_STYLE + "; qproperty-alignment: AlignCenter")
        self.position_label.setWordWrap(False)
        self.least_certain_button = self._create_button(
            "Least certain", self._go_to_least_certain, Shortcut.LEAST_CERTAIN
        )
        self.outline_button = self._create_toggle("Outline", self._toggle_outline, Shortcut.OUTLINE)
        self.heat_map_button = self._create_toggle("Heat map", self._toggle_heat_map, Shortcut.HEAT_MAP)
        self.hshap_button = create_button("h-Shap", self._explain_slice, "A second, slower heat map of this slice")
        self._buttons = create_column(
            create_row(self.previous_button, self.position_label, self.next_button, stretch=self.position_label),
            create_row(self.least_certain_button, self.outline_button, self.heat_map_button, self.hshap_button),
        )
        create_column(self.chart, self._buttons, stretch=self.chart, parent=self)

    def refresh(self) -> None:
        workspace, state = self._workspace, self._workspace.state
        result = state.result if state else workspace.result
        self._flagged_indices = state.flagged_indices if state else []
        self.chart.show_result(result, state.slice_labels if state else {}, workspace.viewer.theme)
        self._buttons.setVisible(state is not None or result is not None)
        self._buttons.setEnabled(state is not None)
        is_assessed = bool(state and result and result.slices)
        self.previous_button.setEnabled(bool(self._flagged_indices))
        self.next_button.setEnabled(bool(self._flagged_indices))
        self.least_certain_button.setEnabled(is_assessed)
        self.outline_button.setEnabled(bool(state and state.editor and state.editor.lesions))
        self.outline_button.setChecked(bool(state and state.is_outline_visible and self.outline_button.isEnabled()))
        self.heat_map_button.setEnabled(bool(self._flagged_indices or (state and state.heat_map is not None)))
        self.heat_map_button.setChecked(bool(state and state.is_heat_map_visible and self.heat_map_button.isEnabled()))
        self.hshap_button.setEnabled(is_assessed and self._view.plane is Plane.AXIAL and not workspace.task_bar.task)

    def show_slice(self, index: int) -> None:
        self.chart.show_slice(index if self._workspace.state else -1)
        flagged = self._flagged_indices
        position = f"{flagged.index(index) + 1} of " if index in flagged else ""
        self.position_label.setText(f"{position}{len(flagged)} flagged" if self.chart.result else "")

    def _step(self, direction: int) -> None:
        """Go to the next flagged slice in `direction`, which is 1 towards the vertex, and wrap around."""
        current, flagged = self._view.get_voxel()[0], self._flagged_indices[::direction]
        self._view.go_to_slice(next((index for index in flagged if (index - current) * direction > 0), flagged[0]))

    def _go_to_least_certain(self) -> None:
        if state := self._workspace.state:
            current, indices = self._view.get_voxel()[0], state.least_certain_indices[:LEAST_CERTAIN_COUNT]
            self._view.go_to_slice(indices[(indices.index(current) + 1) % len(indices) if current in indices else 0])

    def _toggle_outline(self) -> None:
        if state := self._workspace.state:
            state.is_outline_visible = not state.is_outline_visible

    def _toggle_heat_map(self) -> None:
        if state := self._workspace.state:
            self._workspace.set_heat_map_visible(not state.is_heat_map_visible)

    def _explain_slice(self) -> None:
        self._workspace.explain_slice(self._view.get_voxel()[0])
