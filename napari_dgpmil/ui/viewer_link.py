"""Connects a workspace and its view to the events and keys of the napari viewer."""

from collections.abc import Callable, Iterator, Mapping

from napari.layers import Image, Layer
from napari.utils.events import Event, EventEmitter
from qtpy.QtCore import QObject, QTimer, Signal

from .layers import is_scan_candidate
from .napari_internals import (
    MaskLayer,
    disable_brush_background,
    get_canvas_widget,
    guard_layer_removal,
    set_fast_slicing,
)
from .view.annotations import Annotations
from .view.mask_tools import MaskTools
from .view.overlays import TRANSFORM_ATTRIBUTES
from .view.scan_view import ScanView
from .view.wheel import WheelFilter
from .workspace import Workspace

type Connection = tuple[EventEmitter, Callable[..., None]]


class ViewerLink(QObject):
    """Keeps the canvas in step with `workspace` between `attach` and `detach`."""

    refreshed = Signal()  # The view matches the workspace.
    slice_changed = Signal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace, self._viewer = workspace, workspace.viewer
        self.view = ScanView(workspace)
        self.tools, self.annotations = MaskTools(workspace, self.view), Annotations(workspace, self.view)
        self.is_attached = False
        self._canvas, self._wheel_filter = get_canvas_widget(self._viewer), WheelFilter(workspace)
        self._key_actions: Mapping[str, Callable[[], object]] = {}
        # Refreshing adds and moves layers, which must wait until napari has finished changing its layer list.
        self._refresh_timer = QTimer(self, singleShot=True, interval=0)
        self._refresh_timer.timeout.connect(self._refresh)
        workspace.changed.connect(self._schedule_refresh)
        guard_layer_removal(self._viewer)
        disable_brush_background(self._viewer)

    def attach(self, key_actions: Mapping[str, Callable[[], object]]) -> None:
        """Start following the viewer, and bind each key of `key_actions` to its function."""
        self.is_attached, self._key_actions = True, key_actions
        # These precede napari's own handlers, which would draw every visible layer with the new axes or range.
        for emitter, callback in self._list_early_connections():
            emitter.connect(callback, position="first")
        for emitter, callback in self._list_connections():
            emitter.connect(callback, position="last")
        self._bind_keys(self._viewer.bind_key, True)
        for layer in self._viewer.layers:
            self._connect_layer(layer, True)
        self._canvas.installEventFilter(self._wheel_filter)
        self._workspace.sync_layers()

    def detach(self) -> None:
        """Stop following the viewer, and remove what was added to it."""
        self.is_attached = False
        self._refresh_timer.stop()
        for emitter, callback in (*self._list_early_connections(), *self._list_connections()):
            emitter.disconnect(callback)
        self._bind_keys(self._viewer.bind_key, False)
        for layer in self._viewer.layers:
            self._connect_layer(layer, False)
        self._canvas.removeEventFilter(self._wheel_filter)
        self.view.close()
        self.annotations.refresh()

    def flush(self) -> None:
        """Run a scheduled refresh now."""
        if self._refresh_timer.isActive():
            self._refresh_timer.stop()
            self._refresh()

    def _list_early_connections(self) -> Iterator[Connection]:
        dims_events = self._viewer.dims.events
        yield dims_events.range, self.view.restrict_sliders
        yield dims_events.order, self._on_axes_change
        yield dims_events.ndisplay, self._on_axes_change

    def _list_connections(self) -> Iterator[Connection]:
        viewer, layers = self._viewer, self._viewer.layers
        yield layers.events.inserted, self._on_layer_inserted
        yield layers.events.removed, self._on_layer_removed
        yield layers.events.moved, self._on_layers_change
        yield layers.selection.events.active, self._on_layers_change
        yield viewer.dims.events.point, self._on_slice_change
        yield viewer.cursor.events.position, self.annotations.show_value
        yield viewer.scene.camera.events.orientation, self.annotations.show_letters
        yield viewer.scene.camera.events.angles, self.annotations.show_letters
        yield viewer.events.theme, self._schedule_refresh

    def _list_layer_connections(self, layer: Layer) -> Iterator[Connection]:
        yield layer.events.visible, self.view.on_visibility_change
        if isinstance(layer, MaskLayer):
            yield layer.events.mode, self._schedule_refresh
        else:
            yield layer.events.contrast_limits, self._on_window_change
        if is_scan_candidate(layer):
            yield layer.events.data, self._on_data_change
            yield layer.events.name, self._schedule_refresh
            for name in TRANSFORM_ATTRIBUTES:
                yield layer.events[name], self._schedule_refresh

    def _connect_layer(self, layer: Layer, is_connected: bool) -> None:
        if isinstance(layer, Image | MaskLayer):
            for emitter, callback in self._list_layer_connections(layer):
                (emitter.connect if is_connected else emitter.disconnect)(callback)
            self._bind_keys(layer.bind_key, is_connected)  # The selected layer's keys take precedence.
            set_fast_slicing(self._viewer, layer, is_connected)

    def _bind_keys(self, bind_key: Callable[..., object], is_bound: bool) -> None:
        for key, action in self._key_actions.items():
            bind_key(key, (lambda _, action=action: action()) if is_bound else None, overwrite=True)

    def _schedule_refresh(self) -> None:
        if self.is_attached and not self.view.is_updating:
            self.view.hide_inactive_scan()
            self._refresh_timer.start()

    def _refresh(self) -> None:
        self.view.refresh()
        self.annotations.refresh()
        self.refreshed.emit()
        self.slice_changed.emit()

    def _on_layer_inserted(self, event: Event) -> None:
        self._connect_layer(event.value, True)
        if isinstance(event.value, MaskLayer):
            self.tools.connect_layer(event.value)
        self._on_layers_change()

    def _on_layer_removed(self, event: Event) -> None:
        self._connect_layer(event.value, False)
        self.view.on_layer_removed(event.value)
        self._on_layers_change()

    def _on_layers_change(self) -> None:
        if not self.view.is_updating:
            self._workspace.sync_layers()

    def _on_data_change(self, event: Event) -> None:
        self._workspace.invalidate_layer(event.source)

    def _on_window_change(self, event: Event) -> None:
        if event.source is self.view.reformat.layer and self.view.state and not self.view.is_updating:
            self.view.state.layer.contrast_limits = event.source.contrast_limits  # type: ignore[union-attr]
        self._schedule_refresh()

    def _on_axes_change(self) -> None:
        self.view.suspend()
        self._schedule_refresh()

    def _on_slice_change(self) -> None:
        if not self.view.is_updating:
            self.annotations.show_slice()
            self.slice_changed.emit()
