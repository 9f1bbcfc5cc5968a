"""Every use of a private napari API. tests/integration/widget/test_internals.py fails if napari changes one."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from napari import Viewer
from napari.components import Dims
from napari.layers import Image, Labels
from napari.utils.events import Event
from napari.utils.transforms import Affine

if TYPE_CHECKING:
    from napari._qt.widgets.qt_dims_slider import QtDimSliderWidget
    from qtpy.QtWidgets import QOpenGLWidget


def unwrap_viewer(viewer: Viewer) -> Viewer:
    """Return the viewer behind napari's plugin proxy, which wraps each layer anew and slows every access."""
    return getattr(viewer, "__wrapped__", viewer)


def get_canvas_widget(viewer: Viewer) -> QOpenGLWidget:
    """Return the Qt widget on which `viewer` draws its layers."""
    return viewer.window._qt_viewer.canvas.native


def guard_layer_removal(viewer: Viewer) -> None:
    """Make the canvas's OpenGL context current before each layer leaves `viewer`, even after the widget has closed.

    napari frees a layer's OpenGL objects in whichever context is current. If that is Qt's own, the next draw crashes.
    """
    canvas = get_canvas_widget(viewer)
    viewer.layers.events.removing.connect(lambda _: canvas.makeCurrent())


def disable_brush_background(viewer: Viewer) -> None:
    """Turn off the background box of the brush cursor of `viewer`, which napari leaves on the scan as a dark square."""
    viewer.canvas.overlays._brush_circle.box = False


def get_data_to_world(layer: Image) -> Affine:
    """Return the transform from the array indices of `layer` to world coordinates."""
    return layer._data_to_world


def get_sliders(viewer: Viewer) -> list[QtDimSliderWidget]:
    """Return the slider of each axis of `viewer`. napari recreates them when `dims.ndim` changes."""
    return viewer.window._qt_viewer.dims.slider_widgets


def set_first_slider_number(viewer: Viewer, first_number: int) -> None:
    """Make the sliders of `viewer` show and accept slice numbers that start at `first_number`. napari's is 0."""

    def show_number(slider: QtDimSliderWidget) -> None:
        slider.curslice_label.setText(str(viewer.dims.current_step[slider.axis] + first_number))
        slider.totslice_label.setText(str(viewer.dims.nsteps[slider.axis] - 1 + first_number))

    def go_to_number(slider: QtDimSliderWidget) -> None:
        if slider.axis < viewer.dims.ndim:
            viewer.dims.set_current_step(slider.axis, int(slider.curslice_label.text()) - first_number)
            show_number(slider)
            slider.qt_dims.setFocus()

    for slider in get_sliders(viewer):
        slider._update_slice_labels = partial(show_number, slider)
        slider.curslice_label.editingFinished.disconnect()
        slider.curslice_label.editingFinished.connect(partial(go_to_number, slider))
        show_number(slider)


def set_fast_slicing(viewer: Viewer, layer: Image | Labels, is_enabled: bool) -> None:
    """Skip, if `is_enabled`, what `viewer` repeats for `layer` on every slice although only the pixels change.

    That is its extent, its transform, its thumbnail, its row in the layer list, and drawing a mask's empty slices.
    """

    def show_slice(dims: Dims, force: bool = False) -> None:
        if force or layer.multiscale or list(dims.displayed) != layer._slice_input.displayed:
            type(layer)._slice_dims(layer, dims, force)
            return
        # Slicing replaces the identity tile transform with another, which empties the cache of composed transforms.
        composed_transforms = dict(layer._transforms._cache_dict)
        if layer._slicing_state.set_slice_input_from_dims(dims, force):
            layer._transforms._cache_dict.update(composed_transforms)
            visual = viewer.window._qt_viewer.canvas.layer_to_visual[layer]
            if isinstance(layer, Labels) and layer.mode == "pan_zoom" and not layer._slice.image.view.any():
                visual.node.visible = False  # until the next upload
            else:
                visual._on_matrix_change = lambda: None
                with layer.events.blocker():  # The layer list listens to the group, and the visual to its member.
                    layer._refresh_sync(data_displayed=True)
                del visual._on_matrix_change

    if is_enabled:
        layer._slice_dims = show_slice
    else:
        vars(layer).pop("_slice_dims", None)


class MaskLayer(Labels):
    """A Labels layer that reports its edits, leaves undo to the review, and computes outlines quickly.

    Its additional events are `edit`, after each write, with the `indices` written along the first axis;
    `edit_finished`, at the end of a stroke; and `undo`.
    """

    _type_string = "labels"  # napari selects icons and writers by this, and defaults to the class name.

    def __init__(self, data: np.ndarray, **options: Any) -> None:
        super().__init__(data, **options)
        self.events.add(edit=Event, edit_finished=Event, undo=Event)

    def undo(self) -> None:
        self.events.undo()

    def _accumulate_updated_slice(self, updated_slice: tuple[slice, ...]) -> None:
        super()._accumulate_updated_slice(updated_slice)
        self.events.edit(indices=range(self.data.shape[0])[updated_slice[0]])
        if not self._block_history:
            self.events.edit_finished()

    def _commit_staged_history(self) -> None:
        self._staged_history: list[object] = []
        self.events.edit_finished()

    def _abort_stroke(self) -> None:
        super()._abort_stroke()
        self.events.edit_finished()

    def _raw_to_displayed(self, raw: np.ndarray, data_slice: tuple[slice, ...] | None = None) -> np.ndarray:
        """Compute the outline within the bounding box of the labels; napari filters the whole slice."""
        if raw.ndim != 2:
            return raw  # napari would warn that 3-D has no outline. A uint8 label is its own texture value.
        if data_slice is not None or not self.contour:
            return super()._raw_to_displayed(raw, data_slice)
        displayed = np.zeros_like(raw)
        rows, columns = np.flatnonzero(raw.max(axis=1)), np.flatnonzero(raw.max(axis=0))
        if len(rows):
            box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            displayed[box] = super()._raw_to_displayed(raw, box)
        return displayed
