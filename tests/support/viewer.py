"""Drive the widget in a real viewer with mouse and key events."""

import numpy as np
from qtpy.QtCore import QEvent, QPoint, QPointF, Qt
from qtpy.QtGui import QMouseEvent, QWheelEvent
from qtpy.QtWidgets import QApplication

from napari_dgpmil.ui.napari_internals import get_canvas_widget
from napari_dgpmil.ui.tasks import running_tasks

TIMEOUT_MS = 300_000
LEFT_BUTTON, NO_BUTTON, NO_MODIFIER = Qt.MouseButton.LeftButton, Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier


class WidgetDriver:
    def __init__(self, qtbot, viewer):
        self.qtbot, self.viewer, self.canvas = qtbot, viewer, get_canvas_widget(viewer)
        self.dock, self.widget = viewer.window.add_plugin_dock_widget("napari-dgpmil", "ICH detection")
        self.workspace, self.view, self.worklist = self.widget.workspace, self.widget.view, self.widget.worklist
        self.wait_until_idle()

    @property
    def verdict(self):
        return self.widget.verdict.banner.text()

    @property
    def notes(self):
        return self.widget.verdict.notes_label.text()

    @property
    def volume_text(self):
        return self.widget.verdict.volume_label.text()

    @property
    def readout(self):
        return self.widget.link.annotations.slice_label.text()

    @property
    def letters(self):
        return "".join(label.text() for label in self.widget.link.annotations.letter_labels)

    @property
    def visible_layers(self):
        return [layer for layer in self.viewer.layers if layer.visible]

    def wait_until(self, condition):
        self.qtbot.waitUntil(lambda: bool(condition()), timeout=TIMEOUT_MS)

    def wait_until_idle(self):
        for _ in range(2):  # A refresh may start another task.
            self.wait_until(lambda: not running_tasks)
            self.widget.link.flush()

    def open_path(self, path):
        (layer,) = self.viewer.open(path, plugin="napari-dgpmil")
        self.wait_until_idle()
        return layer

    def detect(self):
        self.click_button(self.widget.detect_bar.detect_button)
        return self.verdict

    def click_button(self, button):
        assert button.isVisible() and button.isEnabled()
        self.qtbot.mouseClick(button, LEFT_BUTTON)
        self.wait_until_idle()

    def click_row(self, table, row_index):
        center = table.visualRect(table.model().index(row_index, 0)).center()
        self.qtbot.mouseClick(table.viewport(), LEFT_BUTTON, pos=center)

    def click_worklist_scan(self, name):
        (row_index,) = (i for i, row in enumerate(self.worklist.model.visible_rows) if row.name.startswith(name))
        self.click_row(self.worklist.table, row_index)

    def open_worklist(self, directory):
        self.worklist.open_directory(directory)
        self.wait_until_idle()

    def read_worklist(self):
        """Return the visible rows' cells."""
        model = self.worklist.model
        return [
            [model.index(row, column).data() for column in range(model.columnCount())]
            for row in range(model.rowCount())
        ]

    def press_keys(self, keys, target=None):
        """Press each letter of `keys` on `target` or the canvas. A capital is pressed with Shift."""
        for key in keys:
            modifier = Qt.KeyboardModifier.ShiftModifier if key.isupper() else NO_MODIFIER
            self.qtbot.keyClick(target or self.canvas, key, modifier)
        self.wait_until_idle()

    def trigger_action(self, text, menu=None):
        menu = menu or self.widget.menu.menu()
        menu.aboutToShow.emit()
        (action,) = (action for action in menu.actions() if action.text().startswith(text))
        assert action.isEnabled()
        action.trigger()

    def turn_wheel(self, angle, modifier=NO_MODIFIER):
        center, phase = QPointF(self.canvas.rect().center()), Qt.ScrollPhase.NoScrollPhase
        event = QWheelEvent(center, center, QPoint(), QPoint(0, angle), NO_BUTTON, modifier, phase, False)
        QApplication.sendEvent(self.canvas, event)

    def map_to_canvas(self, voxel):
        view, camera = self.view, self.viewer.scene.camera
        world = view.image_layer.data_to_world(view.grid.map_from_scan(voxel) if view.grid else voxel)
        down, right = (np.take(world, self.viewer.dims.displayed) - camera.center[-2:]) * camera.zoom
        down *= 1 if camera.orientation2d[0] == "down" else -1
        return QPointF(self.canvas.width() / 2 + right, self.canvas.height() / 2 + down)

    def drag_mouse(self, *voxels):
        """Drag through the scan's `voxels`, and return the volume text from before the button is released."""
        event_types = [QEvent.Type.MouseButtonPress, *[QEvent.Type.MouseMove] * (len(voxels) - 1)]
        for event_type, voxel in zip(event_types, voxels, strict=True):
            self._send_mouse_event(event_type, voxel, LEFT_BUTTON)
        volume_text = self.volume_text
        self._send_mouse_event(QEvent.Type.MouseButtonRelease, voxels[-1], NO_BUTTON)
        self.wait_until_idle()
        return volume_text

    def capture_canvas(self):
        """Return (height, width, 3) RGB values."""
        return self.viewer.screenshot(flash=False)[..., :3].astype(int)

    def _send_mouse_event(self, event_type, voxel, buttons):
        point, button = self.map_to_canvas(voxel), NO_BUTTON if event_type == QEvent.Type.MouseMove else LEFT_BUTTON
        QApplication.sendEvent(self.canvas, QMouseEvent(event_type, point, point, button, buttons, NO_MODIFIER))
        self.qtbot.wait(30)  # napari throttles mouse moves.


def find_outline_pixels(image):
    """Return the (row, column) of each pixel of `image` that has the color of a lesion."""
    return np.argwhere((image[..., 0] > 2 * image[..., 1]) & (image[..., 0] > 120) & (image[..., 2] > 25))
