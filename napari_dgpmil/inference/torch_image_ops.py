"""Importing this module registers the torch implementations of `image_ops`. They run on the device of their input."""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from . import image_ops


@image_ops.download.register
def download(image: Tensor) -> np.ndarray:
    return image.cpu().numpy()


@image_ops.get_namespace.register
def get_namespace(image: Tensor) -> ModuleType:
    return torch


@image_ops.convert_to_uint8.register
def convert_to_uint8(image: Tensor, gain: float, offset: float) -> Tensor:
    return (image * gain + offset).clamp_(0, 255).round_().byte()


@image_ops.filter_separable.register
def filter_separable(image: Tensor, row_kernel: np.ndarray, column_kernel: np.ndarray) -> Tensor:
    for dim, kernel in enumerate((row_kernel, column_kernel)):
        indices = np.pad(np.arange(image.shape[dim]), len(kernel) // 2, mode="reflect")
        padded = image.index_select(dim, torch.tensor(indices, device=image.device))
        # Not a convolution, which cuDNN runs in TF32: that rounds bone to 1 HU.
        image = (padded.unfold(dim, len(kernel), 1) * image.new_tensor(kernel)).sum(dim=2)
    return image


@image_ops.remove_specks.register
def remove_specks(mask: Tensor) -> Tensor:
    is_eroded = functional.max_pool2d((~mask)[None].float(), 3, 1, 1) == 0
    return functional.max_pool2d(is_eroded.float(), 3, 1, 1)[0] > 0


@image_ops.resize_bilinear.register
def resize_bilinear(image: Tensor, shape: tuple[int, ...]) -> Tensor:
    return _restore_dtype(functional.interpolate(image[None, None].float(), shape, mode="bilinear")[0, 0], image)


@image_ops.resize_by_area.register
def resize_by_area(image: Tensor, shape: tuple[int, ...]) -> Tensor:
    def compute_weights(length: int, count: int) -> Tensor:
        """Return (count, length): the fraction of each output pixel that each input pixel covers."""
        edges = torch.linspace(0, length, count + 1, device=image.device)
        return (edges[:, None] - torch.arange(length, device=image.device)).clamp_(0, 1).diff(dim=0) * (count / length)

    row_weights, column_weights = (compute_weights(image.shape[dim], shape[dim]) for dim in (0, 1))
    return _restore_dtype(row_weights @ image.float() @ column_weights.T, image)


@image_ops.sample_grid.register
def sample_grid(image: Tensor, origin: np.ndarray, step: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    # `grid_sample` puts the outer edges of the image at -1 and 1.
    first, last = (2 * np.array([origin, origin + step * np.subtract(shape, 1)]) + 1) / tuple(image.shape) - 1
    rows, columns = (torch.linspace(first[dim], last[dim], shape[dim], device=image.device) for dim in (0, 1))
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2)
    sampled = functional.grid_sample(image[None, None].float(), grid[None], align_corners=False)
    return _restore_dtype(sampled[0, 0], image)


def _restore_dtype(values: Tensor, original: Tensor) -> Tensor:
    return (values if original.is_floating_point() else values.round()).to(original.dtype)
