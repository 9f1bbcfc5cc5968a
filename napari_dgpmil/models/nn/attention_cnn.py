"""The interface of every slice encoder, and the bundled ConvNeXt."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..spec import SUBTYPES, ModelError
from .mask_decoder import MaskDecoder, to_channels_first, to_channels_last, upsample_features

PATCH_BIAS = -4.0  # fixed, so that `activation_map` is positive where a patch's odds exceed e⁻⁴
PRETRAINED_MLP_RATIO = 4


class NetworkOutput(NamedTuple):
    """An encoder's differentiable outputs. The first four are as in `EncoderOutput`."""

    features: Tensor
    logits: Tensor
    attention_logits: Tensor
    activation_map: Tensor
    patch_logits: Tensor | None = None  # (slices, size / 16, size / 16, 6), with PATCH_BIAS
    mask_logits: Tensor | None = None  # (slices, size / 2, size / 2)
    decoder_inputs: tuple[Tensor, ...] = ()


class AttentionCNN(nn.Module):
    """Encodes slices independently, and pools a bag of them into one logit (Ilse et al. 2018, Eq. 7)."""

    classifier: nn.Linear  # pooled features -> the bag's logit

    def __init__(self) -> None:
        super().__init__()
        self.decoder: MaskDecoder | None = None

    def forward(self, images: Tensor) -> NetworkOutput:
        """Run `encode` and, if there is one, the mask decoder on every slice of `images`."""
        output = self.encode(images)
        return output._replace(mask_logits=self.decoder(*output.decoder_inputs)) if self.decoder else output

    def encode(self, images: Tensor) -> NetworkOutput:
        """Compute all outputs except `mask_logits`. `images` is (slices, windows, size, size), from 0 to 1."""
        raise NotImplementedError

    def normalize_attention(self, attention_logits: Tensor) -> Tensor:
        """Return the (slices,) attention weights of one bag, which sum to 1."""
        return attention_logits.softmax(dim=0)

    def compute_bag_logit(self, features: Tensor, logits: Tensor, attention_logits: Tensor) -> Tensor:
        """Return the scalar hemorrhage logit of one bag, from the outputs of `encode`."""
        return self.classifier(self.normalize_attention(attention_logits) @ features)[0]

    def compute_slice_probabilities(self, features: Tensor, logits: Tensor, attention_logits: Tensor) -> Tensor:
        """Return the (slices,) probabilities of one bag without a GP, from the outputs of `encode`."""
        return logits[:, 0].sigmoid()


class ConvNeXtAttention(AttentionCNN):
    """A ConvNeXt that classifies each 16-pixel patch, so that pooling does not dilute a small lesion.

    Args:
        backbone: The name of a ConvNeXt in timm.
        window_count: The number of input channels. The first is a brain window.
        hidden_dim: The number of features of each patch.
        mlp_ratio: The hidden units of each backbone block, per channel. Pretrained backbones have 4.
        drop_path_rate: The rate of stochastic depth.
        has_decoder: Whether to predict masks.
        pretrained: Whether to download the backbone's ImageNet weights.
    """

    def __init__(
        self,
        backbone: str,
        window_count: int,
        hidden_dim: int = 128,
        mlp_ratio: int = PRETRAINED_MLP_RATIO,
        drop_path_rate: float = 0.0,
        has_decoder: bool = False,
        pretrained: bool = False,
    ) -> None:
        import timm  # Slow to import.

        super().__init__()
        if not timm.is_model(backbone):  # A name such as "hf-hub:…" in a model file must not start a download.
            raise ModelError(f"{backbone} is not one of timm's own backbones.")
        channel_count = window_count + 1
        # conv_mlp=False holds the same weights in linear layers, which train 1.4× faster on a CPU.
        self.backbone: Any = timm.create_model(
            backbone, in_chans=channel_count, num_classes=0, conv_mlp=False, drop_path_rate=drop_path_rate
        )
        if pretrained:
            weights = timm.create_model(backbone, pretrained=True, in_chans=1, num_classes=0).state_dict()
            weights["stem.0.weight"] = weights["stem.0.weight"].repeat(1, channel_count, 1, 1) / channel_count
            state = self.backbone.state_dict()
            self.backbone.load_state_dict({name: weights[name].view_as(state[name]) for name in state})
        for block in self.blocks if mlp_ratio != PRETRAINED_MLP_RATIO else ():
            dim = block.mlp.fc1.in_features
            block.mlp.fc1, block.mlp.fc2 = nn.Linear(dim, mlp_ratio * dim), nn.Linear(mlp_ratio * dim, dim)
        *decoder_dims, fine_dim, coarse_dim = (stage["num_chs"] for stage in cast(Any, self.backbone).feature_info)
        feature_dim = hidden_dim + coarse_dim
        self.fine = nn.Sequential(nn.LayerNorm(fine_dim), nn.Linear(fine_dim, hidden_dim))
        self.coarse_norm = nn.LayerNorm(coarse_dim)
        self.coarse = nn.Linear(coarse_dim, hidden_dim)
        self.patch_classifier = nn.Linear(hidden_dim, 1 + len(SUBTYPES), bias=False)
        self.scorer = nn.Sequential(nn.Linear(feature_dim, 50), nn.Tanh(), nn.Linear(50, 1, bias=False))
        self.classifier = nn.Linear(feature_dim, 1)
        if has_decoder:
            self.decoder = MaskDecoder(decoder_dims[0], decoder_dims[1], hidden_dim)

    @property
    def blocks(self) -> list[Any]:
        """The residual blocks of the backbone, in order."""
        return [block for stage in self.backbone.stages for block in stage.blocks]

    def encode(self, images: Tensor) -> NetworkOutput:
        x = torch.cat([(images - 0.45) / 0.225, compute_tissue_contrast(images[:, :1])], dim=1)
        x = self.backbone.stem(x.contiguous(memory_format=torch.channels_last))
        stride4, stride8, stride16, stride32 = (to_channels_last(x := stage(x)) for stage in self.backbone.stages)
        stride32 = self.coarse_norm(stride32)
        context = to_channels_last(upsample_features(to_channels_first(self.coarse(stride32))))
        hidden = functional.gelu(self.fine(stride16) + context)  # (slices, rows, columns, hidden_dim)
        activations = self.patch_classifier(hidden).float()
        patch_logits = activations + PATCH_BIAS
        flat_logits = patch_logits.flatten(1, 2)
        lesion_features = (flat_logits[..., :1].softmax(dim=1) * hidden.flatten(1, 2)).sum(dim=1)
        features = torch.cat([lesion_features, stride32.mean(dim=(1, 2))], dim=1)
        logits = flat_logits.logsumexp(dim=1)
        attention_logits = self.scorer(features)[:, 0] + 0.5 * logits[:, 0].detach()
        decoder_inputs = (stride4, stride8, hidden) if self.decoder else ()
        return NetworkOutput(
            features, logits, attention_logits, activations[..., 0], patch_logits, None, decoder_inputs
        )


def compute_tissue_contrast(images: Tensor) -> Tensor:
    """Subtract each slice's mean soft-tissue level, and set saturated pixels (air, bone) to zero.

    The contrast of blood against brain is small beside that of bone against air, and the level of brain varies by
    scanner. This channel removes both effects. `images` is (slices, 1, size, size) from 0 to 1, in a brain window.
    """
    weights = ((0.3 - (images - 0.45).abs()) * 10).clamp(0, 1)
    level = ((weights * images).sum(dim=(2, 3), keepdim=True) + 0.45) / (weights.sum(dim=(2, 3), keepdim=True) + 1)
    unsaturated = ((0.5 - (images - 0.5).abs()) * 12).clamp(0, 1)
    return (images - level) * unsaturated * 10
