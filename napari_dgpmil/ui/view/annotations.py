"""The text over the canvas: the slice's values, the orientation letters, and the HU and window readout."""

import numpy as np
from napari.layers import Image
from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtGui import QCursor
from qtpy.QtWidgets import QLabel

from napari_dgpmil.detection import format_interval
from napari_dgpmil.detection.display import FLAGGED_COLOR, get_orientation_letters

from ..controls import create_label
from ..layer_state import LayerState
from ..napari_internals import get_canvas_widget
from ..workspace import Workspace
from .planes import Plane, get_edge_letters
from .scan_view import ScanView

LABEL_STYLE = "color: #e9ecef; background: black; border-radius: 3px; padding: 2px;"  # opaque, to cover the frame
MARGIN = 4  # screen pixels
LETTER_ANCHORS = ((0, 0.5), (1, 0.5), (0.5, 0), (0.5, 1))  # left, right, top, bottom


class Annotations(QObject):
    """Qt labels on the canvas of `view`. napari's own text overlays slow down scrolling."""

    def __init__(self, workspace: Workspace, view: ScanView) -> None:
        super().__init__()
        self._viewer, self._view = workspace.viewer, view
        self._canvas = get_canvas_widget(self._viewer)
        self._anchors: dict[QLabel, tuple[float, float]] = {}  # fractions of the canvas's width and height
        self._framed_layer: Image | None = None
        self.slice_label = self._create_label((0, 0), "font-size: 13px")
        self.value_label = self._create_label((0, 1), "font-size: 13px")
        self.letter_labels = [
            self._create_label(anchor, "font: bold 15px; color: #ffe066") for anchor in LETTER_ANCHORS
        ]
        self._canvas.installEventFilter(self)

    def refresh(self) -> None:
        """Update every label."""
        self.show_letters()
        self.show_slice()
        self.show_value()

    def show_slice(self) -> None:
        """Update the slice's number and values, and frame it if it is flagged."""
        state, view, dims = self._get_state(), self._view, self._viewer.dims
        lines, is_flagged = [], False
        if state and state.scan and view.plane is Plane.AXIAL:
            index, slice_count = view.get_voxel()[0], len(state.scan.hu)
            if 0 <= index < slice_count:
                is_flagged = bool(state.result and state.result.slices and state.result.slices[index].flagged)
                lines = [
                    f"Slice {index + 1} of {slice_count}{'   FLAGGED' * is_flagged}",
                    *_format_values(state, index),
                ]
        elif state and view.plane in (Plane.CORONAL, Plane.SAGITTAL):
            axis = dims.not_displayed[-1]
            lines = [f"{view.plane} {dims.current_step[axis] + 1} of {dims.nsteps[axis]}"]
        self._set_text(self.slice_label, "\n".join(lines))
        self._set_frame(view.image_layer if is_flagged else None)

    def show_value(self) -> None:
        """Update the window, and the HU under the pointer."""
        state, layer, text = self._get_state(), self._view.image_layer, ""
        if state and state.scan and layer is not None and self._view.plane is not Plane.VOLUME:
            low, high = layer.contrast_limits
            text = f"W {high - low:.0f}  L {(high + low) / 2:.0f}"
            if self._canvas.underMouse():
                # napari's own cursor position is stale after a change of plane, until the pointer moves.
                pointer = self._canvas.mapFromGlobal(QCursor.pos())
                voxel = self._view.get_voxel(tuple(self._viewer.canvas_to_world((pointer.y(), pointer.x()))))
                if all(0 <= index < size for index, size in zip(voxel, state.scan.hu.shape, strict=True)):
                    # A raster image's values are only nominal, and clipped to its window.
                    text += f"   {'≈ ' * bool(state.scan.picture_window)}{state.scan.hu[voxel]:.0f} HU"
        self._set_text(self.value_label, text)

    def show_letters(self) -> None:
        """Update the orientation letters. There are none if the sides are unknown."""
        state, layer, letters = self._get_state(), self._view.image_layer, ""
        if state and state.scan and layer is not None and get_orientation_letters(state.scan) and _is_upright(layer):
            letters = get_edge_letters(self._viewer, self._view.plane)
        for index, label in enumerate(self.letter_labels):
            self._set_text(label, letters[index : index + 1])

    def eventFilter(self, canvas: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            for label in self._anchors:
                self._position_label(label)
        elif event.type() == QEvent.Type.Leave:
            self.show_value()
        return False

    def _get_state(self) -> LayerState | None:
        layer = self._view.image_layer
        return self._view.state if layer is not None and layer.visible else None

    def _create_label(self, anchor: tuple[float, float], style: str) -> QLabel:
        label = create_label(style=LABEL_STYLE + style)
        label.setParent(self._canvas)
        label.setWordWrap(False)
        label.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        label.hide()
        self._anchors[label] = anchor
        return label

    def _set_text(self, label: QLabel, text: str) -> None:
        if text != label.text():
            label.setText(text)
            label.setVisible(bool(text))
            label.adjustSize()
            self._position_label(label)

    def _position_label(self, label: QLabel) -> None:
        (x, y), free_size = self._anchors[label], self._canvas.size() - label.size()
        free_width, free_height = free_size.width() - 2 * MARGIN, free_size.height() - 2 * MARGIN
        label.move(MARGIN + round(x * free_width), MARGIN + round(y * free_height))

    def _set_frame(self, layer: Image | None) -> None:
        if layer is not self._framed_layer:
            if self._framed_layer is not None:
                self._framed_layer.bounding_box.visible = False
            if layer is not None:
                layer.bounding_box.update({"line_color": FLAGGED_COLOR, "line_thickness": 3, "points": False})
                layer.bounding_box.visible = True
            self._framed_layer = layer


def _format_values(state: LayerState, index: int) -> list[str]:
    lines = []
    if state.result and state.result.slices:
        row = state.result.slices[index]
        lines.append(f"Probability {format_interval(row.probability, row.low, row.high)}")
        if state.result.findings:  # Attention sums to 1, so it is high somewhere on every negative scan too.
            lines.append(f"Attention {row.attention:.2f}")
    if (label := state.slice_labels.get(index)) is not None:
        lines.append(f"Your review: {'bleed' if label else 'no bleed'}")
    return lines


def _is_upright(layer: Image) -> bool:
    """Return whether the user has left `layer` unrotated, unmirrored and unsheared."""
    matrix = layer.affine.linear_matrix @ layer.rotate * layer.scale
    return np.allclose(matrix, np.diag(np.abs(np.diag(matrix)))) and not layer.shear.any()
