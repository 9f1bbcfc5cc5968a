"""A model as torch modules: built from its spec, and converted back to an immutable Model."""

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..model import Model
from ..outputs import EncoderOutput
from ..spec import ModelSpec, ModuleConfig
from .stages import PredictionStage

if TYPE_CHECKING:
    from .dgpmil import DGPMIL
    from .vgpmil import VGPMIL

# A config's "kind" -> module and class. A model file can name only these. Every GP has `build_predictor`.
MODULE_REGISTRY = {
    "convnext": ("attention_cnn", "ConvNeXtAttention"),
    "six-layer": ("paper_networks", "SixLayerCNN"),
    "resnet-strong": ("paper_networks", "StrongLearner"),
    "resnet-weak": ("paper_networks", "WeakLearner"),
    "pca": ("gp_input", "GPInputTransform"),
    "dgpmil": ("dgpmil", "DGPMIL"),
    "vgpmil": ("vgpmil", "VGPMIL"),
}


def build_module(config: ModuleConfig, **overrides: object) -> Any:
    """Create the module of `config`, with `overrides` of its arguments. Only an override can request a download."""
    arguments = {name: value for name, value in config.items() if name != "pretrained"} | overrides
    module_name, class_name = MODULE_REGISTRY[str(arguments.pop("kind"))]
    return getattr(importlib.import_module(f".{module_name}", __package__), class_name)(**arguments)


class TorchModel(nn.Module):
    """The encoder, the GP input transform and the GP of `spec`, newly initialized. Each may be None."""

    encoder: Any
    gp_input: Any
    gp: Any

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.encoder, self.gp_input, self.gp = (
            build_module(config) if config else None for config in (spec.encoder, spec.gp_input, spec.gp)
        )

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return the modules of `model` with its weights, on the CPU in evaluation mode."""
        torch_model = cls(model.spec)
        torch_model.load_state_dict({name: torch.tensor(weight) for name, weight in model.weights.items()})
        return torch_model.eval()

    def build_prediction_stage(self) -> PredictionStage:
        """Return the prediction stage for the GP's current parameters."""
        return PredictionStage(self.encoder, self.gp_input, self.gp and self.gp.build_predictor())

    @torch.no_grad()
    def compute_gp_inputs(self, encoder_output: EncoderOutput, positions_mm: np.ndarray) -> np.ndarray:
        """Return the GP's (slabs, input_dim) inputs for `encoder_output`, the slabs of one scan at `positions_mm`."""
        if self.gp_input is None:
            return encoder_output.features
        inputs = {name: torch.tensor(array) for name, array in encoder_output.get_scan_inputs(positions_mm).items()}
        del inputs["attention_logits"]
        return self.gp_input(**inputs).numpy()

    def to_model(
        self,
        spec: ModelSpec,
        extras: Mapping[str, np.ndarray] | None = None,
        *,
        encoder_source: Model | None = None,
    ) -> Model:
        """Move the modules to the CPU, and return an immutable copy with its ONNX graphs.

        Args:
            spec: Describes these modules.
            extras: See `Model.extras`.
            encoder_source: A model with the same encoder weights, whose encoder and decoder graphs are reused.
        """
        from .onnx_export import export_encoder_graphs, export_prediction_graph  # Slow to import.

        self.cpu().eval()
        graphs: dict[str, bytes] = {}
        if preprocessing := spec.preprocessing:
            graphs |= encoder_source.graphs if encoder_source else export_encoder_graphs(self.encoder, preprocessing)
            graphs["head"] = export_prediction_graph(self.build_prediction_stage(), preprocessing)
        weights = {name: _to_compact_array(weight) for name, weight in self.state_dict().items()}
        return Model(spec, weights, graphs, dict(extras or {}))


@torch.no_grad()
def predict_probabilities(gp: DGPMIL | VGPMIL, inputs: np.ndarray) -> np.ndarray:
    """Return the (slices,) probabilities that `gp`, on the CPU, gives for (slices, input_dim) float32 `inputs`."""
    predictor = gp.build_predictor()
    return torch.cat([predictor(batch)[0] for batch in torch.tensor(inputs).split(64)]).numpy()


def _to_compact_array(weight: Tensor) -> np.ndarray:
    """Copy `weight`, in float16 where that is exact."""
    is_exact = weight.dtype == torch.float32 and torch.equal(weight.half().float(), weight)
    return (weight.half() if is_exact else weight).numpy().copy()
