"""Small models with random weights, for tests of the model file and of the backends."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_dgpmil import load_model

# Both files were written by napari-dgpmil 0.1.0, in format version 1.
FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
VERSION_1_CONVNEXT_PATH = FIXTURE_DIRECTORY / "model-v1-convnext.safetensors"
VERSION_1_VGPMIL_PATH = FIXTURE_DIRECTORY / "model-v1-vgpmil.safetensors"


def create_pixels(slab_count=3, image_size=64, window_count=1):
    """Return stripes of a different frequency in each slab."""
    ramp = np.arange(image_size**2).reshape(1, 1, image_size, image_size)
    frequencies = 2 ** np.arange(1, slab_count + 1)[:, None, None, None] - 1
    return (ramp * frequencies // 16 % 256).astype(np.uint8).repeat(window_count, axis=1)


def create_positions_mm(slab_count=3):
    return 5 * np.arange(slab_count, dtype=np.float32)


def create_decoder_model():
    """Return the version 1 ConvNeXt with a random mask decoder."""
    import torch

    from napari_dgpmil.models.nn.torch_model import TorchModel

    base = load_model(VERSION_1_CONVNEXT_PATH)
    spec = replace(base.spec, encoder={**base.spec.encoder, "has_decoder": True})
    torch.manual_seed(0)
    torch_model = TorchModel(spec)
    torch_model.load_state_dict(TorchModel.from_model(base).state_dict(), strict=False)
    torch.nn.init.normal_(torch_model.encoder.decoder.output.weight)
    return torch_model.to_model(spec, base.extras)
