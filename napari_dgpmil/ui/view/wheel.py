"""The mouse wheel as in a CT viewer: it scrolls slices, and zooms with Ctrl. napari does the reverse."""

from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtGui import QWheelEvent

from ..workspace import Workspace

NOTCH_ANGLE = 120  # Qt's units for one notch of a wheel


class NotchCounter:
    """Accumulates wheel events, since a touchpad sends fractions of a notch."""

    def __init__(self) -> None:
        self._angle = 0

    def count_notches(self, event: QWheelEvent) -> int:
        """Return the number of whole notches that `event` completes; positive away from the user."""
        self._angle += event.angleDelta().y()
        notch_count = int(self._angle / NOTCH_ANGLE)
        self._angle -= NOTCH_ANGLE * notch_count
        return notch_count


class WheelFilter(QObject):
    """An event filter for the canvas of `workspace`. It acts while a scan is shown in a 2-D plane."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace, self._counter = workspace, NotchCounter()

    def eventFilter(self, canvas: QObject, event: QEvent) -> bool:
        if not isinstance(event, QWheelEvent) or self._workspace.state is None:
            return False
        dims = self._workspace.viewer.dims
        if event.modifiers() == Qt.KeyboardModifier.ControlModifier:
            event.setModifiers(Qt.KeyboardModifier.NoModifier)  # napari then zooms around the pointer.
        elif event.modifiers() == Qt.KeyboardModifier.NoModifier and dims.not_displayed and dims.ndisplay == 2:
            axis = dims.not_displayed[-1]
            dims.set_current_step(axis, dims.current_step[axis] + self._counter.count_notches(event))
            return True
        return False
