"""The segmentation decoder of the ConvNeXt encoder."""

from torch import Tensor, nn
from torch.nn import functional


class MaskDecoder(nn.Module):
    """A feature pyramid from stride 16 to stride 4, then a pixel shuffle to stride 2.

    Args:
        stride4_dim, stride8_dim, stride16_dim: The channel counts of the three inputs.
        hidden_dim: The channel count of the pyramid.
    """

    def __init__(self, stride4_dim: int, stride8_dim: int, stride16_dim: int, hidden_dim: int = 48) -> None:
        super().__init__()
        self.lateral16 = nn.Linear(stride16_dim, hidden_dim)
        self.lateral8 = nn.Sequential(nn.LayerNorm(stride8_dim), nn.Linear(stride8_dim, hidden_dim))
        self.lateral4 = nn.Sequential(nn.LayerNorm(stride4_dim), nn.Linear(stride4_dim, hidden_dim))
        self.conv8 = nn.Conv2d(hidden_dim, hidden_dim, 3, padding=1)
        self.conv4 = nn.Conv2d(hidden_dim, 32, 3, padding=1)
        self.output = nn.Conv2d(32, 4, 3, padding=1)
        nn.init.constant_(self.output.get_parameter("bias"), -5.0)  # Lesion pixels are rare.

    def forward(self, stride4: Tensor, stride8: Tensor, stride16: Tensor) -> Tensor:
        """Return (slices, size / 2, size / 2) logits. Each input is (slices, rows, columns, channels)."""
        x = upsample_features(to_channels_first(self.lateral16(stride16))) + to_channels_first(self.lateral8(stride8))
        x = upsample_features(self.conv8(functional.gelu(x))) + to_channels_first(self.lateral4(stride4))
        x = functional.gelu(self.conv4(functional.gelu(x)))
        return functional.pixel_shuffle(self.output(x), 2)[:, 0].float()


def to_channels_first(x: Tensor) -> Tensor:
    """View (slices, rows, columns, channels) as (slices, channels, rows, columns)."""
    return x.permute(0, 3, 1, 2)


def to_channels_last(x: Tensor) -> Tensor:
    """Invert `to_channels_first`."""
    return x.permute(0, 2, 3, 1)


def upsample_features(x: Tensor) -> Tensor:
    """Double the rows and columns of the channels-first `x`."""
    return functional.interpolate(x, scale_factor=2.0, mode="bilinear")
