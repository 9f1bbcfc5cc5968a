"""What the panels have in common."""

from collections.abc import Callable

from qtpy.QtWidgets import QPushButton, QWidget

from ..controls import create_button, create_toggle
from ..keys import Shortcut
from ..view.scan_view import ScanView
from ..workspace import Workspace


class Panel(QWidget):
    """A part of the widget that acts on `workspace` and `view`."""

    def __init__(self, workspace: Workspace, view: ScanView) -> None:
        super().__init__()
        self._workspace, self._view = workspace, view
        self.shortcuts: dict[Shortcut, Callable[[], object]] = {}

    def refresh(self) -> None:
        """Show the state of the workspace."""

    def show_slice(self, index: int) -> None:
        """Follow the view to slice `index`. This runs on every scroll step."""

    def _create_button(self, text: str, on_click: Callable[[], object], shortcut: Shortcut) -> QPushButton:
        return self._bind(create_button(text, on_click, shortcut.tooltip), shortcut)

    def _create_toggle(self, text: str, on_click: Callable[[], object], shortcut: Shortcut) -> QPushButton:
        toggle = create_toggle(text, on_click, shortcut.tooltip)
        toggle.clicked.connect(self._workspace.changed)  # The state decides what is checked, not the click.
        return self._bind(toggle, shortcut)

    def _bind(self, button: QPushButton, shortcut: Shortcut) -> QPushButton:
        self.shortcuts[shortcut] = button.click
        return button
