"""The networks of López-Pérez 2022 and Teneggi 2024."""

from itertools import pairwise
from typing import Any

import torch
from entmax import sparsemax
from torch import Tensor, nn

from .attention_cnn import AttentionCNN, NetworkOutput


class SixLayerCNN(AttentionCNN):
    """López-Pérez 2022's Att-CNN.

    Args:
        window_count: The number of input channels.
        image_size: The input's side in pixels, at least 190.
        feature_dim: The number of features of each slice.
        use_attention: False gives the paper's mean-pooling baseline.
    """

    def __init__(self, window_count: int, image_size: int, feature_dim: int = 8, use_attention: bool = True) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for block, (inputs, outputs) in enumerate(pairwise([window_count, 16, 32, 32, 32, 32, 32]), start=1):
            convolution = nn.Conv2d(inputs, outputs, 5, padding=2) if block == 1 else nn.Conv2d(inputs, outputs, 3)
            norm = nn.BatchNorm2d(outputs, eps=1e-3, momentum=0.01)
            layers += [convolution, nn.ReLU(), norm, nn.MaxPool2d(2), nn.Dropout(0.3 * (block in (2, 5, 6)))]
            image_size = (image_size if block == 1 else image_size - 2) // 2
        self.use_attention, self.blocks = use_attention, nn.Sequential(*layers)
        self.embed = nn.Linear(32 * image_size**2, feature_dim)
        self.scorer = nn.Sequential(nn.Linear(feature_dim, 50, bias=False), nn.Tanh(), nn.Linear(50, 1, bias=False))
        self.classifier = nn.Linear(feature_dim, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def encode(self, images: Tensor) -> NetworkOutput:
        maps = self.blocks(images.contiguous(memory_format=torch.channels_last))
        features = self.embed(maps.flatten(1))
        attention_logits = self.scorer(features)[:, 0] * float(self.use_attention)
        # Every layer after `maps` is linear, so Grad-CAM's gradients are these weights.
        gradients = (self.classifier.weight @ self.embed.weight).view(32, -1).mean(dim=1)
        return NetworkOutput(
            features, self.classifier(features), attention_logits, maps.permute(0, 2, 3, 1) @ gradients
        )

    def compute_slice_probabilities(self, features: Tensor, logits: Tensor, attention_logits: Tensor) -> Tensor:
        """The result is over 0.5 where the scan is positive and the min-max-scaled attention is over 0.5."""
        if not self.use_attention:
            return super().compute_slice_probabilities(features, logits, attention_logits)
        attention, scan_probability = (
            self.normalize_attention(attention_logits),
            self.compute_bag_logit(features, logits, attention_logits).sigmoid(),
        )
        scaled = (attention - attention.min() + 1e-12) / (attention.max() - attention.min() + 1e-12)
        return torch.where(scan_probability >= 0.5, scaled, scaled * scan_probability)


class StrongLearner(AttentionCNN):
    """Teneggi 2024's ResNet-18 trained on slice labels. A scan's logit is the maximum over its slices."""

    mean: Tensor
    scale: Tensor

    def __init__(self, pretrained: bool = False) -> None:
        import timm  # Slow to import.

        super().__init__()
        self.backbone: Any = timm.create_model("resnet18.tv_in1k", pretrained=pretrained, num_classes=0)
        for name in ("conv1", "layer1", "layer2"):
            self.backbone.get_submodule(name).requires_grad_(False)
        self.embed, self.dropout, self.classifier = nn.Linear(512, 128), nn.Dropout(0.5), nn.Linear(128, 1)
        nn.init.kaiming_normal_(self.embed.weight)
        nn.init.zeros_(self.embed.bias)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))  # ImageNet's
        self.register_buffer("scale", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def encode(self, images: Tensor) -> NetworkOutput:
        image = ((images - self.mean) / self.scale).contiguous(memory_format=torch.channels_last)
        maps = self.backbone.forward_features(image)
        features = self.dropout(self.embed(maps.mean(dim=(2, 3))))
        logits = self.classifier(features)
        # Every layer after `maps` is linear, so Grad-CAM's gradients are these weights.
        activation_map = maps.permute(0, 2, 3, 1) @ (self.classifier.weight @ self.embed.weight)[0]
        return NetworkOutput(features, logits, self.compute_attention_logits(features, logits), activation_map)

    def compute_attention_logits(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits[:, 0]

    def compute_bag_logit(self, features: Tensor, logits: Tensor, attention_logits: Tensor) -> Tensor:
        return logits.max()


class WeakLearner(StrongLearner):
    """The same network trained on scan labels, through sparsemax attention."""

    def __init__(self, pretrained: bool = False) -> None:
        super().__init__(pretrained)
        self.scorer = nn.Sequential(nn.Linear(128, 64), nn.Dropout(0.25), nn.Tanh(), nn.Linear(64, 1))

    def compute_attention_logits(self, features: Tensor, logits: Tensor) -> Tensor:
        return self.scorer(features)[:, 0]

    def normalize_attention(self, attention_logits: Tensor) -> Tensor:
        return sparsemax(attention_logits.float(), dim=0)

    def compute_bag_logit(self, features: Tensor, logits: Tensor, attention_logits: Tensor) -> Tensor:
        return AttentionCNN.compute_bag_logit(self, features, logits, attention_logits)
