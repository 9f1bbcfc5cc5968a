"""The CPU's fast path for a ConvNeXt: a simplified network, with int8 matrix products in its backbone.

Activations are quantized dynamically, for each slab. Static scales would save about 3% of the time, but they
would clip activations on scans unlike the calibration images.
"""

import copy

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from timm.layers.activations import GELU
from torch import Tensor, nn

from .attention_cnn import ConvNeXtAttention
from .mask_decoder import to_channels_first, to_channels_last

# Weights have 7 bits. Without VNNI, x86 adds pairs of uint8 × int8 products in int16, which 8 bits can saturate.
MAX_QUANTIZED_WEIGHT = 63
CONTRIB_DOMAIN = "com.microsoft"  # ONNX Runtime's own operators


class PatchLinear(nn.Module):
    """The 2×2, stride 2 `convolution` as a matrix product, which can be quantized."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(to_channels_last(convolution.weight).flatten(1)), convolution.bias

    def forward(self, x: Tensor) -> Tensor:
        channel_count, row_count, column_count = (int(length) for length in x.shape[1:])
        patches = to_channels_last(x).reshape(-1, 2, column_count // 2, 2 * channel_count).transpose(1, 2)
        patches = patches.reshape(-1, row_count // 2, column_count // 2, 4 * channel_count)
        return to_channels_first(nn.functional.linear(patches, self.weight, self.bias))


@torch.no_grad()
def simplify_convnext(encoder: ConvNeXtAttention) -> ConvNeXtAttention:
    """Return a faster copy of `encoder`. Its only approximation is GELU by tanh, whose error is below 0.0005."""
    encoder = copy.deepcopy(encoder)
    for stage in encoder.backbone.stages[1:]:
        stage.downsample[1] = PatchLinear(stage.downsample[1])
    for block in encoder.blocks:
        if isinstance(block.mlp.act, GELU | nn.GELU):
            block.mlp.act = nn.GELU("tanh")
        if block.gamma is not None:
            block.mlp.fc2.weight *= block.gamma[:, None]
            block.mlp.fc2.bias *= block.gamma
            block.gamma = None
    return encoder


def quantize_backbone(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace each linear layer of the backbone's stages in `model` with one int8 operator, in place."""
    graph = model.graph
    initializers = {initializer.name: initializer for initializer in graph.initializer}
    consumers = {name: node for node in graph.node for name in node.input}
    for node in [node for node in graph.node if node.op_type == "MatMul" and "/stages." in node.name]:
        activation_name, weight_name = node.input
        weight = numpy_helper.to_array(initializers[weight_name])  # (inputs, outputs)
        scale = np.abs(weight).max(axis=0).clip(min=1e-12) / MAX_QUANTIZED_WEIGHT
        quantized_weight = np.rint(weight / scale).astype(np.int8)
        initializers[weight_name].CopyFrom(numpy_helper.from_array(quantized_weight, weight_name))
        graph.initializer.append(numpy_helper.from_array(scale, scale_name := f"{weight_name}_scale"))
        addition = consumers[node.output[0]]
        (bias_name,) = set(addition.input) - set(node.output)
        inputs = [activation_name, weight_name, scale_name, "", bias_name]  # The zero point is absent.
        addition.CopyFrom(helper.make_node("DynamicQuantizeMatMul", inputs, addition.output, domain=CONTRIB_DOMAIN))
        graph.node.remove(node)
    model.opset_import.append(helper.make_opsetid(CONTRIB_DOMAIN, 1))
    return model
