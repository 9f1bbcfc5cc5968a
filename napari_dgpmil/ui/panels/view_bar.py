"""The choice of plane and window."""

from functools import partial

import numpy as np

from ..controls import ComboBox, create_row
from ..keys import Shortcut
from ..layer_import import is_eight_bit
from ..layer_state import LayerState
from ..layers import get_window_limits
from ..view.planes import Plane
from ..view.scan_view import ScanView
from ..workspace import Workspace
from .base import Panel

WINDOW_SHORTCUTS = {"brain": Shortcut.BRAIN, "subdural": Shortcut.SUBDURAL, "bone": Shortcut.BONE}


class ViewBar(Panel):
    """A button for each plane, and the list of windows."""

    def __init__(self, workspace: Workspace, view: ScanView) -> None:
        super().__init__(workspace, view)
        self.plane_buttons = {
            plane: self._create_toggle(plane, partial(view.set_plane, plane), Shortcut[plane.name]) for plane in Plane
        }
        self.window_box = ComboBox("Window")
        self.window_box.setPlaceholderText("Custom")
        for name, shortcut in WINDOW_SHORTCUTS.items():
            self.window_box.addItem(f"{name.capitalize()} ({shortcut.key})", name)
            self.shortcuts[shortcut] = partial(self.set_window, name)
        self.window_box.activated.connect(lambda: self.set_window(self.window_box.currentData()))
        create_row(*self.plane_buttons.values(), self.window_box, stretch=self.window_box, parent=self)

    def set_window(self, name: str) -> None:
        """Show the active scan in the window `name`."""
        if (state := self._workspace.state) and not is_eight_bit(state.layer):
            state.layer.contrast_limits = _get_limits(state, name)

    def refresh(self) -> None:
        state = self._workspace.state
        for plane, button in self.plane_buttons.items():
            button.setEnabled(self._view.has_planes)
            button.setChecked(self._view.has_planes and plane is self._view.plane)
        self.window_box.setEnabled(state is not None and not is_eight_bit(state.layer))
        matches = [
            not state or np.allclose(state.layer.contrast_limits, _get_limits(state, name)) for name in WINDOW_SHORTCUTS
        ]
        self.window_box.setCurrentIndex(matches.index(True) if any(matches) else -1)


def _get_limits(state: LayerState, name: str) -> tuple[float, float]:
    return get_window_limits(name, state.scan.picture_window if state.scan else None)
