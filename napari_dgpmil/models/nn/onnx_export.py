"""Exports the stages of inference as the ONNX graphs that the CPU backend runs."""

import inspect
import io
import warnings
from typing import Any

import onnx
import torch
from torch import nn

from ..schema import GRAPH_VALUES, invert_names
from ..spec import PreprocessingConfig
from .attention_cnn import AttentionCNN, ConvNeXtAttention
from .quantization import quantize_backbone, simplify_convnext
from .stages import DecoderStage, EncoderStage, NamedTensors, PredictionStage


@torch.no_grad()
def export_encoder_graphs(encoder: AttentionCNN, preprocessing: PreprocessingConfig) -> dict[str, bytes]:
    """Return the "encoder" graph of `encoder`, for the images of `preprocessing`, and its "decoder" graph if any."""
    values = _create_example_values(encoder, preprocessing)
    if not isinstance(encoder, ConvNeXtAttention):
        return {"encoder": _export_stage(EncoderStage(encoder), values)}
    graph = onnx.load_from_string(_export_stage(EncoderStage(simplify_convnext(encoder)), values))
    graphs = {"encoder": quantize_backbone(graph).SerializeToString()}
    return graphs | {"decoder": _export_stage(DecoderStage(encoder.decoder), values)} if encoder.decoder else graphs


@torch.no_grad()
def export_prediction_graph(stage: PredictionStage, preprocessing: PreprocessingConfig) -> bytes:
    """Return the graph of `stage`, whose encoder takes the images of `preprocessing`."""
    return _export_stage(stage, _create_example_values(stage.encoder, preprocessing))


def _create_example_values(encoder: AttentionCNN, preprocessing: PreprocessingConfig) -> NamedTensors:
    size = preprocessing.image_size
    pixels = torch.zeros(2, len(preprocessing.windows), size, size, dtype=torch.uint8)
    values = {"pixels": pixels, "positions_mm": torch.arange(2.0)}
    return values | EncoderStage(encoder)(pixels)


def _export_stage(stage: nn.Module, values: NamedTensors) -> bytes:
    """Trace `stage` on its arguments among `values`. The first axis of every input stays dynamic."""
    inputs = {name: values[name] for name in inspect.signature(stage.forward).parameters}
    stored_names = invert_names(GRAPH_VALUES)
    input_names, output_names = (
        [stored_names.get(name, name) for name in tensors] for tensors in (inputs, stage.eval()(**inputs))
    )
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter is deprecated, but its replacement is too slow: with torch 2.16, and even without its
        # optimizer, that takes 4 to 5 s for a prediction stage that this exports in 0.1 s.
        torch.onnx.export(
            stage,
            tuple(inputs.values()),
            buffer,
            input_names=input_names,
            output_names=output_names,
            dynamic_axes={name: {0: "slabs"} for name in input_names},
            opset_version=20,
            dynamo=False,
        )
    return buffer.getvalue()
