"""`dgpmil view`."""

from pathlib import Path

import napari


def open_viewer(path: Path | None, picture_window: str | None = None) -> napari.Viewer:
    """Return a viewer with the widget, on the scan at `path` or else the phantom. See `find_scans(picture_window)`."""
    viewer = napari.Viewer(title="napari-dgpmil")
    _, widget = viewer.window.add_plugin_dock_widget("napari-dgpmil", "ICH detection")
    if path is None:
        viewer.open_sample("napari-dgpmil", "phantom")
    else:
        widget.workspace.open_path(path, picture_window)
    return viewer


def launch(path: Path | None, picture_window: str | None = None) -> None:
    """Run `open_viewer(path, picture_window)` until its window is closed."""
    viewer = open_viewer(path, picture_window)  # noqa: F841 - keeps the window alive
    napari.run()
