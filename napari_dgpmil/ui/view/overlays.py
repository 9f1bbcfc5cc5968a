"""The layers that the widget adds to the active scan. Each is created once and refilled, which is far quicker."""

from collections.abc import Callable

import numpy as np
from napari import Viewer
from napari.layers import Image, Labels
from napari.utils import Colormap, DirectLabelColormap
from napari.utils.transforms import Affine

from napari_dgpmil.detection.display import MIN_HEAT_FRACTION

from ..layers import OVERLAY_KEY
from ..napari_internals import MaskLayer
from .reformat import ReformattedVolume

TRANSFORM_ATTRIBUTES = ("scale", "translate", "rotate", "shear", "affine")
LESION_COLOR = "#ff5c33"
HEAT_COLORMAP = Colormap(
    [(1, 0.85, 0, 0), (1, 0.85, 0, 0), (1, 0.85, 0, 0.55), (1, 0.1, 0, 1)],
    controls=[0, MIN_HEAT_FRACTION - 0.1, MIN_HEAT_FRACTION, 1],
    name="ICH evidence",
)
SKULL_LIMITS_HU = (200, 1000)

type LayerData = np.ndarray | ReformattedVolume
type Transform = dict[str, np.ndarray | Affine]  # by TRANSFORM_ATTRIBUTES


def get_transform(layer: Image) -> Transform:
    """Return the settings that align another layer with `layer`."""
    return {name: getattr(layer, name) for name in TRANSFORM_ATTRIBUTES}


def create_scaling(scale: np.ndarray) -> Transform:
    """Return the settings of a 3-D layer with the voxel size `scale` and no other transform."""
    return dict(zip(TRANSFORM_ATTRIBUTES, (scale, np.zeros(3), np.eye(3), np.zeros(3), Affine(ndim=3)), strict=True))


def create_mask_layer(data: np.ndarray) -> MaskLayer:
    """Return the layer of lesion labels for `data`."""
    colormap = DirectLabelColormap(color_dict={0: "transparent", 1: LESION_COLOR, None: LESION_COLOR})
    layer = MaskLayer(data, name="Lesions", colormap=colormap, opacity=1, blending="translucent_no_depth")
    layer.contour, layer.iso_gradient_mode = 1, "smooth"
    return layer


def create_heat_layer(data: np.ndarray) -> Image:
    """Return the layer of the uint8 heat map `data`."""
    return Image(
        data, name="Heat map", rgb=False, colormap=HEAT_COLORMAP, contrast_limits=(0, 255), opacity=0.4,
        blending="translucent_no_depth", interpolation2d="linear",
    )  # fmt: skip


def create_reformat_layer(data: np.ndarray) -> Image:
    """Return the layer that shows `data`, in HU, in place of the scan in the coronal and sagittal planes."""
    return Image(data, name="Reformat", rgb=False, contrast_limits=(-1024, 3071), interpolation2d="linear")


def create_skull_layer(data: np.ndarray) -> Image:
    """Return the layer that shows the bone of `data`, in HU, in place of the scan in 3-D."""
    return Image(
        data, name="Skull", rgb=False, contrast_limits=SKULL_LIMITS_HU, rendering="iso", iso_threshold=300,
        opacity=0.35, blending="translucent_no_depth",
    )  # fmt: skip


class Overlay[LayerType: Image | Labels]:
    """One layer of `viewer`, which `create_layer(data)` creates when it is first shown."""

    def __init__(self, viewer: Viewer, create_layer: Callable[[np.ndarray], LayerType]) -> None:
        self._layers, self._create_layer = viewer.layers, create_layer
        self.layer: LayerType | None = None
        self.data: LayerData | None = None  # None while the layer holds a placeholder

    def show(self, data: LayerData, transform: Transform, is_visible: bool = True) -> LayerType:
        """Fill the layer with `data`, apply `transform`, and return the layer."""
        layer = self.layer
        if layer is None or layer not in self._layers or layer.ndim != data.ndim:
            self.remove()
            layer = self.layer = self._create_layer(np.zeros((1,) * data.ndim, data.dtype))
            layer.metadata[OVERLAY_KEY], layer.visible = True, False
            selection = list(self._layers.selection)
            self._layers.append(layer)
            self._layers.selection = selection
        for name, value in transform.items():
            if not np.array_equal(value, getattr(layer, name)):
                setattr(layer, name, value)
        if data is not layer.data:
            self.data = layer.data = data
        if layer.visible != is_visible:
            layer.visible = is_visible
        layer.refresh()  # The data may have been edited, and napari keeps a hidden layer's previous extent.
        return layer

    def clear(self) -> None:
        """Hide the layer and drop its data, so that making it visible cannot show them over another scan."""
        if self.layer is not None and self.data is not None:
            self.data, self.layer.visible = None, False
            self.layer.data = np.zeros((1,) * self.layer.ndim, self.layer.dtype)

    def remove(self) -> None:
        """Remove the layer from the viewer."""
        layer, self.layer, self.data = self.layer, None, None
        if layer is not None and layer in self._layers:
            self._layers.remove(layer)
