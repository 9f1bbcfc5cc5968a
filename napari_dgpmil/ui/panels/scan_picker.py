"""The list of open scans, followed by the other series of the active scan's path."""

from ..controls import ComboBox, create_row
from ..layer_state import LayerState
from ..layers import ScanOrigin
from ..view.scan_view import ScanView
from ..workspace import Workspace
from .base import Panel

MAX_SERIES_COUNT = 500  # A longer list belongs in the worklist.


class ScanPicker(Panel):
    """Activates an open scan, or opens another series."""

    def __init__(self, workspace: Workspace, view: ScanView) -> None:
        super().__init__(workspace, view)
        self._choices: list[LayerState | ScanOrigin] = []
        self.box = ComboBox("Scan")
        self.box.currentIndexChanged.connect(self._choose)
        create_row(self.box, parent=self)

    def refresh(self) -> None:
        states, state, preview = list(self._workspace.states.values()), self._workspace.state, self._workspace.preview
        opened = {other.loaded.origin.reference for other in states if other.loaded and other.loaded.origin}
        origins = state.loaded.origin.list_alternatives() if state and state.loaded and state.loaded.origin else []
        self._choices = [*states, *(origin for origin in origins[:MAX_SERIES_COUNT] if origin.reference not in opened)]
        self.box.setPlaceholderText(preview.name if preview else "No scan is open")
        self.box.set_items(list(map(_format_choice, self._choices)), states.index(state) if state else -1)

    def _choose(self, index: int) -> None:
        choice = self._choices[index]
        if isinstance(choice, LayerState):
            self._workspace.viewer.layers.selection.active = choice.layer
        else:
            self._workspace.open_origin(choice)


def _format_choice(choice: LayerState | ScanOrigin) -> str:
    if isinstance(choice, ScanOrigin):
        return f"Open {choice.reference.name}, {_format_slice_count(choice.reference.slice_count)}"
    return choice.layer.name + (f", {_format_slice_count(len(choice.scan.hu))}" if choice.scan else "")


def _format_slice_count(slice_count: int) -> str:
    return f"{slice_count} slice{'s' * (slice_count != 1)}"
