"""The brush, the eraser and region growing, which edit the active scan's mask through its review."""

from collections.abc import Iterator
from enum import StrEnum

import numpy as np
from napari.utils.events import Event
from qtpy.QtCore import QObject, Signal

from napari_dgpmil.detection import SparseMask, grow_region

from ..napari_internals import MaskLayer
from ..workspace import Workspace
from .reformat import Voxel
from .scan_view import ScanView

MAX_CLICK_DISTANCE = 4  # screen pixels; a longer drag pans the view


class Tool(StrEnum):
    BRUSH = "Brush"
    ERASER = "Eraser"
    GROW = "Grow"


LAYER_MODES = {Tool.BRUSH: "paint", Tool.ERASER: "erase", Tool.GROW: "pan_zoom"}


class MaskTools(QObject):
    """The tools on the mask layer of `view`. napari's own fill and polygon tools are saved in the same way."""

    volume_previewed = Signal(object)  # the total volume in mL, or None, during a stroke

    def __init__(self, workspace: Workspace, view: ScanView) -> None:
        super().__init__()
        self._workspace, self._view, self._layers = workspace, view, workspace.viewer.layers
        self._is_growing = False
        self._changes_ml: dict[int, float] = {}  # the change in volume on each slice of the current stroke

    @property
    def tool(self) -> Tool | None:
        """The tool that a click on the canvas applies."""
        layer = self._view.mask.layer
        if layer is None or not (layer.visible and layer.editable and layer is self._layers.selection.active):
            return None
        tool = next((tool for tool, mode in LAYER_MODES.items() if mode == layer.mode), None)
        return None if tool is Tool.GROW and not self._is_growing else tool

    def toggle_tool(self, tool: Tool | None) -> None:
        """Select `tool`, or deselect it if it is the current one or None."""
        tool = None if tool is self.tool else tool
        self._is_growing = tool is Tool.GROW
        if tool and (layer := self._view.select_mask_layer()) is not None:
            layer.mode = LAYER_MODES[tool]
            layer.cursor = "cross" if self._is_growing else layer.cursor
        elif state := self._workspace.state:
            if (layer := self._view.mask.layer) is not None:
                layer.mode, layer.cursor = "pan_zoom", "standard"
            self._layers.selection.active = state.layer
        self._workspace.changed.emit()

    def connect_layer(self, layer: MaskLayer) -> None:
        """Follow the edits of `layer`, which the view has just created."""
        layer.events.edit.connect(self._preview_stroke)
        layer.events.edit_finished.connect(self._commit_stroke)
        layer.events.undo.connect(self._undo)
        layer.events.data.connect(self._import_data)
        layer.mouse_drag_callbacks.append(self._grow_on_click)

    def _preview_stroke(self, event: Event) -> None:
        view = self._view
        if view.state is None or (editor := view.state.editor) is None:
            return
        indices = view.grid.slice_indices[event.indices].tolist() if view.grid else event.indices
        for index in set(indices if event.source.ndim == 3 else [0]):
            self._changes_ml[index] = (editor.preview_volume_ml([index]) or 0) - (editor.volume_ml or 0)
        volume_ml = editor.volume_ml
        self.volume_previewed.emit(None if volume_ml is None else max(volume_ml + sum(self._changes_ml.values()), 0))

    def _commit_stroke(self) -> None:
        indices, self._changes_ml = list(self._changes_ml), {}
        if indices:
            self._workspace.edit(lambda editor: editor.commit_mask(indices), self._view.state)

    def _undo(self) -> None:
        self._workspace.edit(lambda editor: editor.undo())

    def _import_data(self, event: Event) -> None:
        """Take an array that a script assigned to the layer as an edit."""
        view = self._view
        if not view.is_updating and view.state and (editor := view.state.editor):
            if np.shape(event.value) == editor.mask.shape:
                editor.mask[:] = event.value
                self._workspace.edit(lambda editor: editor.commit_mask(range(len(editor.mask))), view.state)
            self._workspace.changed.emit()

    def _grow_on_click(self, layer: MaskLayer, event: Event) -> Iterator[None]:
        if self.tool is not Tool.GROW or event.button != 1:
            return
        start, voxel = np.array(event.pos), self._view.get_voxel(tuple(event.position))
        yield
        while event.type == "mouse_move":
            yield
        if np.abs(event.pos - start).max() <= MAX_CLICK_DISTANCE:
            self._grow_lesion(voxel)

    def _grow_lesion(self, seed: Voxel) -> None:
        workspace, state = self._workspace, self._view.state

        def add_region(region: SparseMask) -> None:
            workspace.edit(lambda editor: editor.add_region(region), state)

        if state and (scan := state.scan):
            workspace.start_background_task(f"grow {seed}", lambda _: grow_region(scan, seed), add_region)
