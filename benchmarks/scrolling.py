"""Scrolling with the chart and the outline, against the bare image layer: python benchmarks/speed.py DATA scrolling

It needs a display.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import napari
from qtpy.QtWidgets import QApplication
from timing import Comparison, compare_timings
from viewer_events import process_events_until_idle

from napari_dgpmil.ui.napari_internals import get_canvas_widget

CANVAS_SIZE = 640  # pixels, in both viewers
ROUND_COUNT = 7


def scroll_slices(viewer: napari.Viewer) -> None:
    """Draw every slice of `viewer` once."""
    for index in range(int(viewer.dims.nsteps[0])):
        viewer.dims.set_current_step(0, index)
        QApplication.processEvents()


def compare(data_directory: Path) -> Iterator[Comparison]:
    """Yield the time for one slice of a scan with a hemorrhage in `data_directory`, with and without the widget."""
    viewers = ours, bare = napari.Viewer(), napari.Viewer()
    _, widget = ours.window.add_plugin_dock_widget("napari-dgpmil", "ICH detection")
    for index, viewer in enumerate(viewers):
        viewer.window.set_geometry(1400 * index, 0, 1366, 768)
        get_canvas_widget(viewer).setFixedSize(CANVAS_SIZE, CANVAS_SIZE)
        (layer,) = viewer.open(data_directory / "heads/rsna-bleed", plugin="napari-dgpmil")
    widget.workspace.detect()
    process_events_until_idle()
    if not ours.layers["Lesions"].visible:
        raise RuntimeError("The scan shows no outline, so the comparison would be too favorable.")
    for viewer in viewers:
        viewer.reset_view()
    scrolls = partial(scroll_slices, ours), partial(scroll_slices, bare)
    yield compare_timings(
        "Scrolling with chart and outline", "The bare image layer", *scrolls, ROUND_COUNT, len(layer.data)
    )
    for viewer in viewers:
        viewer.close()
