"""A model's configuration: everything except its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from napari_dgpmil.errors import UserError

SUBTYPES = ("epidural", "intraparenchymal", "intraventricular", "subarachnoid", "subdural")

# "kind", a key of nn.torch_model.MODULE_REGISTRY, and the keyword arguments of that class.
type ModuleConfig = Mapping[str, Any]


class ModelError(UserError):
    """A model file cannot be used. The message names the file and the cause."""


@dataclass(frozen=True)
class Window:
    """Maps center ± width/2, in Hounsfield units, onto 0..255."""

    name: str
    center: float
    width: float


WINDOWS = {
    window.name: window
    for window in (
        Window("brain", 40.0, 80.0),
        Window("subdural", 80.0, 200.0),
        Window("bone", 600.0, 2800.0),
        Window("soft tissue", 40.0, 380.0),
    )
}


@dataclass(frozen=True)
class PreprocessingConfig:
    """How a scan becomes an encoder's input, in training and in inference."""

    windows: tuple[Window, ...]  # one channel each
    image_size: int  # pixels along each side
    crop_head: bool = False  # crop to a square around the head
    slab_mm: float | None = None  # thinner slices are averaged into slabs of about this thickness
    crop_skull: bool = False  # with `crop_head`: a sub-pixel box around the skull, not around all tissue
    max_noise_hu: float | None = None  # noisier scans are smoothed to this standard deviation
    undo_upsampling: bool = False  # a stack interpolated from thicker slices is reduced to those slices


@dataclass(frozen=True)
class ModelSpec:
    """What is needed to rebuild a model's torch modules and to interpret their outputs."""

    name: str
    preprocessing: PreprocessingConfig | None  # None: fitted to a feature table, so it cannot read scans
    encoder: ModuleConfig | None
    gp: ModuleConfig | None  # None: the encoder's own logits decide
    gp_input: ModuleConfig | None = None  # None: the GP takes the encoder's features unchanged
    threshold: float = 0.5  # on the probability of a whole scan
    slice_threshold: float = 0.5  # on the probability of a single slice
    mask_threshold: float = 0.5  # on the sigmoid of the mask logits
    bone_discount: float = 0.0  # lowers the logit of a patch that lies wholly above bone in the slab below
    subtype_calibration: tuple[tuple[float, float], ...] = ()  # (slope, offset) of each SUBTYPES logit, or empty
    presets: Mapping[str, float] = field(default_factory=dict)  # name -> scan threshold
    attribution: str = ""  # the training data and its license terms
    metadata: Mapping[str, Any] = field(default_factory=dict)  # recipe settings and other JSON values
