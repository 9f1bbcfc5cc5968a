"""The three stages of inference. The torch backend runs these modules, and the ONNX backend their exported graphs.

Inputs and outputs are matched by name, with each other and with the fields of `EncoderOutput` and `Prediction`.
"""

from torch import Tensor, nn

from .attention_cnn import AttentionCNN
from .mask_decoder import MaskDecoder, to_channels_first

DECODER_INPUTS = ("stride4", "stride8", "stride16")

type NamedTensors = dict[str, Tensor]


class EncoderStage(nn.Module):
    """Runs `encoder` on preprocessed uint8 pixels, without its decoder."""

    def __init__(self, encoder: AttentionCNN) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, pixels: Tensor) -> NamedTensors:
        output = self.encoder.encode(pixels.float() / 255)
        outputs = {
            "features": output.features.float(),
            "logits": output.logits.float(),
            "attention_logits": output.attention_logits.float(),
            "activation_map": output.activation_map.float(),
            **dict(zip(DECODER_INPUTS, output.decoder_inputs, strict=False)),
        }
        if output.patch_logits is not None:
            outputs["subtype_maps"] = to_channels_first(output.patch_logits[..., 1:])
        return outputs


class DecoderStage(nn.Module):
    """Runs `decoder` on the feature maps of the encoder stage."""

    def __init__(self, decoder: MaskDecoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, stride4: Tensor, stride8: Tensor, stride16: Tensor) -> NamedTensors:
        return {"mask_logits": self.decoder(stride4, stride8, stride16)}


class PredictionStage(nn.Module):
    """Computes the probabilities of one scan from its encoded slabs.

    Args:
        encoder: Pools the slabs, and gives the probabilities if `predictor` is None.
        gp_input: Transforms the encoder's outputs for `predictor`. If None, that takes the features.
        predictor: The result of a GP's `build_predictor`.
    """

    def __init__(
        self, encoder: AttentionCNN, gp_input: nn.Module | None = None, predictor: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.encoder, self.gp_input, self.predictor = encoder, gp_input, predictor

    def forward(self, features: Tensor, logits: Tensor, attention_logits: Tensor, positions_mm: Tensor) -> NamedTensors:
        if self.predictor is None:
            probabilities = self.encoder.compute_slice_probabilities(features, logits, attention_logits)
            scan_probabilities = self.encoder.compute_bag_logit(features, logits, attention_logits).sigmoid()[None]
            samples, scan_samples = probabilities[None], scan_probabilities.clone()
        else:
            inputs = self.gp_input(features, logits, positions_mm) if self.gp_input else features
            probabilities, samples = self.predictor(inputs)
            scan_probabilities, scan_samples = probabilities.amax(dim=0, keepdim=True), samples.amax(dim=1)
        return {
            "slice_probabilities": probabilities,
            "slice_samples": samples,
            "attention": self.encoder.normalize_attention(attention_logits),
            "scan_probabilities": scan_probabilities,
            "scan_samples": scan_samples,
        }
