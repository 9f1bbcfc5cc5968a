import napari
import pytest
from qtpy.QtWidgets import QFileDialog

from support.viewer import WidgetDriver


@pytest.fixture(scope="package")
def viewer(qapp):
    """One viewer for all tests, since opening one takes seconds."""
    viewer = napari.Viewer()
    viewer.window.resize(1366, 768)
    yield viewer
    viewer.close()


@pytest.fixture
def driver(qtbot, viewer):
    """A new widget in an empty viewer."""
    yield (driver := WidgetDriver(qtbot, viewer))
    viewer.layers.clear()
    if driver.widget.parent() is not None:
        viewer.window.remove_dock_widget(driver.dock)
    driver.wait_until_idle()
    driver.widget.deleteLater()


@pytest.fixture
def choose_path(monkeypatch):
    """A function that sets the answer of the next file dialogs."""

    def choose(path):
        monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(path))
        monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_, **__: (str(path), ""))

    return choose
