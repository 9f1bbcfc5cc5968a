"""Shows the active scan, and nothing of any other, in one plane."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary, ref

import numpy as np
from napari.layers import Image, Layer
from napari.utils.events import Event
from napari.utils.transforms import Affine

from napari_dgpmil.scans import AIR_HU

from ..layer_state import LayerState
from ..layers import OVERLAY_KEY, is_scan_candidate
from ..napari_internals import MaskLayer, get_data_to_world, set_first_slider_number
from ..workspace import Workspace
from . import overlays
from .overlays import LayerData, Overlay
from .planes import Plane, get_viewer_plane, set_viewer_plane
from .reformat import ReformatGrid, ReformattedVolume, Voxel

VOLUME_VOXEL_MM = 1.5  # of the 3-D view


class ScanView:
    """The layers, sliders and camera of the viewer of `workspace`.

    The axial plane shows the scan's own layer. The other planes show a resampled one in its place.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._viewer = workspace, workspace.viewer
        self.state: LayerState | None = None  # of the scan that is shown
        self.plane = Plane.AXIAL
        self.grid: ReformatGrid | None = None  # None in the axial plane
        self.image_layer: Image | None = None  # the scan's layer or its substitute
        self.is_updating = False  # Viewer events are then the view's own, not the user's.
        self.reformat = Overlay(self._viewer, overlays.create_reformat_layer)
        self.skull = Overlay(self._viewer, overlays.create_skull_layer)
        self.heat_map = Overlay(self._viewer, overlays.create_heat_layer)
        self.mask = Overlay(self._viewer, overlays.create_mask_layer)
        self._overlays = (self.reformat, self.skull, self.heat_map, self.mask)  # bottom to top
        self._world_to_data = Affine()  # of `image_layer`, whose own method rebuilds it on every call
        self._original_orientation = self._viewer.scene.camera.orientation
        self._volumes: dict[object, np.ndarray] = {}  # by overlay: the array that it shows
        self._owners: WeakKeyDictionary[Layer, ref[Image]] = (
            WeakKeyDictionary()
        )  # the user's hidden layers, to their scan

    @property
    def has_planes(self) -> bool:
        """Whether the shown scan has the two slices that a reformat needs."""
        return bool(self.state and self.state.scan and len(self.state.scan.hu) > 1 and self._viewer.dims.ndim == 3)

    def get_voxel(self, position: tuple[float, ...] | None = None) -> Voxel:
        """Return the scan's voxel at the world `position`, by default the sliders'. It may lie outside the scan."""
        if self.image_layer is None:
            return 0, 0, 0
        position = (0, *(position or self._viewer.dims.point))[-self.image_layer.ndim :]
        point = np.rint(self._world_to_data(position)).astype(int)
        if self.grid:
            return self.grid.map_to_scan(point * self._stride)
        index, row, column = [0, *point.tolist()][-3:]
        return index, row, column

    def go_to_voxel(self, voxel: Voxel) -> None:
        """Move the sliders to the scan's `voxel`, so that each plane passes through it."""
        if (layer := self.image_layer) is not None:
            point = np.divide(self.grid.map_from_scan(voxel), self._stride) if self.grid else voxel
            position = layer.data_to_world(point)
            self._viewer.dims.point = (*self._viewer.dims.point[: -len(position)], *position)

    def go_to_slice(self, index: int) -> None:
        """Show the acquired slice `index`."""
        self.set_plane(Plane.AXIAL)
        self.go_to_voxel((index, *self.get_voxel()[1:]))

    def set_plane(self, plane: Plane) -> None:
        """Show `plane`, through the current voxel."""
        self.refresh()
        if plane is not self.plane and self.has_planes:
            with self._updating():
                self._show_scan(self.state, plane)
            self._workspace.changed.emit()
            self.refresh()

    def refresh(self) -> None:
        """Match the workspace and napari's own axis buttons. This changes the layer list, so no event of it may."""
        with self._updating():
            state = self._workspace.state
            if state is not self.state:
                self._show_scan(state, Plane.AXIAL)
            elif state and self._is_suspended:
                self._show_scan(state, get_viewer_plane(self._viewer) if self.has_planes else Plane.AXIAL)
            elif self.image_layer is not None:  # The user may have moved or rotated it.
                self._world_to_data = get_data_to_world(self.image_layer).inverse
            if self._workspace.states:
                self._show_overlays()
            else:
                self._remove_overlays()
            set_first_slider_number(self._viewer, 1)

    def select_mask_layer(self) -> MaskLayer | None:
        """Show and select the mask layer in a 2-D plane, even if it is empty. Return it, or None without a scan."""
        self.set_plane(Plane.AXIAL if self.plane is Plane.VOLUME else self.plane)
        if self.state is None or self.state.editor is None:
            return None
        with self._updating():
            self.state.is_outline_visible = True
            self._show_overlay(self.mask, self.state.editor.mask, True)
        self._viewer.layers.selection.active = self.mask.layer
        return self.mask.layer

    def suspend(self) -> None:
        """Hide the scan at once, before napari draws it with other axes. `refresh` shows it again."""
        if self.is_updating or self.state is None or self._is_suspended:
            return
        with self._updating():
            self._save_position()
            self._hide_scan()

    def hide_inactive_scan(self) -> None:
        """Hide the shown scan at once if another has become active, so that no frame mixes two patients."""
        if self._workspace.state is not self.state:
            self.suspend()

    def close(self) -> None:
        """Remove the overlays, and restore napari's own sliders, background and camera."""
        with self._updating():
            self._show_scan(self._workspace.state, Plane.AXIAL)
            self.state = self.image_layer = None
            self._remove_overlays()
            set_first_slider_number(self._viewer, 0)
            self._viewer.canvas.background_color_override = None
            self._viewer.scene.camera.orientation = self._original_orientation
            extent = self._viewer.layers.extent
            self._viewer.dims.range = tuple(zip(*extent.world, extent.step, strict=True))

    def restrict_sliders(self) -> None:
        """Make the sliders span the shown scan. napari resets them to span every layer, hidden or not."""
        dims, layer = self._viewer.dims, self.image_layer
        if self._workspace.preview:
            dims.range = ((0, 0, 1),) * dims.ndim
        elif layer is not None and layer.ndim <= dims.ndim:
            # napari truncates (stop - start) / step, so a rounding error would lose the last slice.
            extent = layer.extent
            ranges = zip(extent.world[0], extent.world[1] + 1e-4 * extent.step, extent.step, strict=True)
            dims.range = (*[(0, 0, 1)] * (dims.ndim - layer.ndim), *ranges)

    def on_visibility_change(self, event: Event) -> None:
        """Follow the user's click on the visibility icon of the layer `event.source`."""
        layer, state = event.source, self.state
        if self.is_updating:
            return
        if is_scan_candidate(layer) and layer.visible and layer is not self.image_layer:
            self._viewer.layers.selection.active = layer
            self.suspend()
        elif state and layer is self.mask.layer:
            state.is_outline_visible = layer.visible  # type: ignore[union-attr]
        elif state and layer is self.heat_map.layer:
            self._workspace.set_heat_map_visible(layer.visible)  # type: ignore[union-attr]
        self._workspace.changed.emit()

    def on_layer_removed(self, layer: Layer) -> None:
        """Follow the user's deletion of `layer`. A deleted overlay stays off, and a deleted reformat ends its plane."""
        if self.is_updating or (state := self.state) is None:
            return
        if layer is self.mask.layer:
            state.is_outline_visible = False
        elif layer is self.heat_map.layer:
            state.is_heat_map_visible = False
        elif layer is self.image_layer and layer is not state.layer:
            self.suspend()
            set_viewer_plane(self._viewer, Plane.AXIAL)

    @property
    def _is_suspended(self) -> bool:
        return self.image_layer is None

    @property
    def _stride(self) -> np.ndarray:
        """(3,) the number of grid voxels in one voxel of `image_layer`."""
        if self.grid and self.plane is Plane.VOLUME:
            return np.rint(np.divide(VOLUME_VOXEL_MM, self.grid.scale)).clip(min=1).astype(int)
        return np.ones(3, int)

    @contextmanager
    def _updating(self) -> Iterator[None]:
        was_updating, self.is_updating = self.is_updating, True
        try:
            yield
        finally:
            self.is_updating = was_updating

    def _save_position(self) -> None:
        if self.state and not self._is_suspended:
            self.state.voxel = self.get_voxel()

    def _hide_scan(self) -> None:
        self.image_layer = None
        self._volumes.clear()
        for overlay in self._overlays:
            overlay.clear()
        if self.state and self.state.layer.visible:
            self.state.layer.visible = False

    def _show_scan(self, state: LayerState | None, plane: Plane) -> None:
        self._save_position()
        self._hide_scan()
        self._switch_user_layers(state)
        self.state, self.plane, self.grid = state, plane, None
        set_viewer_plane(self._viewer, plane)
        if state is None:
            self.restrict_sliders()
            return
        self._viewer.canvas.background_color_override = "black"
        if plane is Plane.AXIAL or state.scan is None:
            state.layer.visible, self.image_layer = True, state.layer
        else:
            self.grid = ReformatGrid(state.scan)
            overlay = self.skull if plane is Plane.VOLUME else self.reformat
            self.image_layer = overlay.show(self._resample(state.scan.hu, AIR_HU), self._get_transform())
        self._world_to_data = get_data_to_world(self.image_layer).inverse
        self.restrict_sliders()
        self.go_to_voxel(state.voxel or tuple(np.r_[1, state.layer.level_shapes[0][: state.layer.ndim]][-3:] // 2))
        self._viewer.fit_to_view(layers=[self.image_layer])

    def _switch_user_layers(self, state: LayerState | None) -> None:
        """Hide every other scan. The user's own labels, points and shapes stay with the scan that they were over."""
        for layer in self._viewer.layers:
            if is_scan_candidate(layer):
                if layer.visible:
                    layer.visible = False
            elif OVERLAY_KEY not in layer.metadata and state is not self.state:
                if layer.visible and self.state:
                    self._owners[layer], layer.visible = ref(self.state.layer), False
                elif state and self._owners.get(layer) == ref(state.layer):
                    layer.visible = True
                    del self._owners[layer]

    def _show_overlays(self) -> None:
        if (state := self.state) is None:
            return
        editor, is_volume = state.editor, self.plane is Plane.VOLUME
        if self.image_layer is self.reformat.layer and self.image_layer is not None:
            self.image_layer.contrast_limits = state.layer.contrast_limits
        has_heat_map = state.is_heat_map_visible and not is_volume
        self._show_overlay(self.heat_map, state.heat_map if has_heat_map else None, True)
        has_mask = editor and (editor.lesions or self.mask.layer in self._viewer.layers.selection)
        self._show_overlay(self.mask, editor.mask if editor and has_mask else None, state.is_outline_visible)
        if self.mask.layer is not None:
            self.mask.layer.editable = not is_volume
        layers = self._viewer.layers
        ordered = [state.layer, *(overlay.layer for overlay in self._overlays if overlay.data is not None)]
        if ordered != [layer for layer in layers if layer in ordered]:
            for layer in ordered[1:]:
                layers.move(layers.index(layer), len(layers))

    def _show_overlay(self, overlay: Overlay, volume: np.ndarray | None, is_visible: bool) -> None:
        if volume is None or not (is_visible or overlay.layer in self._viewer.layers):
            overlay.clear()
            return
        # A 2-D plane reads through to `volume`; the 3-D view holds a copy.
        is_current = self._volumes.get(overlay) is volume and self.plane is not Plane.VOLUME
        data = overlay.data if is_current and overlay.data is not None else self._resample(volume)
        self._volumes[overlay] = volume
        overlay.show(data, self._get_transform(), is_visible)

    def _remove_overlays(self) -> None:
        for overlay in self._overlays:
            overlay.remove()

    def _resample(self, volume: np.ndarray, fill_value: float = 0) -> LayerData:
        if self.grid is None:
            return volume[0] if self.state and self.state.layer.ndim == 2 else volume
        reformatted = ReformattedVolume(volume, self.grid, fill_value)
        if self.plane is Plane.VOLUME:
            return reformatted[tuple(slice(None, None, stride) for stride in self._stride)]
        return reformatted

    def _get_transform(self) -> overlays.Transform:
        assert self.state
        if self.grid:
            return overlays.create_scaling(self._stride * self.grid.scale)
        return overlays.get_transform(self.state.layer)
