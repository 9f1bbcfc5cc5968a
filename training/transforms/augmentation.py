"""Batch augmentation on the training device. Images are (slices, windows, size, size) floats from 0 to 1.

In the brain window, a step of 0.01 is 1 HU.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

BONE_LEVEL, AIR_LEVEL, BRAIN_LEVEL = 0.97, 0.02, 0.42
MAX_NOISE_GRAIN = 6  # pixels; a soft kernel, and the smoothing in preprocessing, leave coarse noise


def augment_geometry(images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Flip, rotate (by any angle for 6% of slices), zoom, stretch, shift and elastically deform each slice.

    Return the images, and `masks`, (slices, 1, size, size) from 0 to 1, deformed alike at half the size.
    """
    rows, columns = _get_pixel_coordinates(images)
    angle = math.radians(15) * torch.randn_like(images[:, :1, :1, :1])
    angle += _sample_bernoulli(images, 0.06) * _sample_uniform(images, -math.pi, math.pi)
    zoom = _sample_uniform(images, -0.18, 0.2).exp()
    columns = columns * _sample_uniform(images, 0.87, 1.13) * (2 * _sample_bernoulli(images, 0.5) - 1)
    rotated = columns * angle.cos() - rows * angle.sin(), columns * angle.sin() + rows * angle.cos()
    grid = torch.cat([zoom * axis + _sample_uniform(images, -0.07, 0.07) for axis in rotated], dim=1)
    for control_point_count, max_displacement in ((5, 0.04), (14, 0.012)):
        grid += _sample_smooth_noise(images, control_point_count, 2) * _sample_uniform(images, 0, max_displacement)
    grid = grid.permute(0, 2, 3, 1)
    images = functional.grid_sample(images, grid, "bicubic", align_corners=False).clamp(0, 1)
    return images, functional.avg_pool2d(functional.grid_sample(masks, grid, align_corners=False), 2)


def augment_acquisition(images: Tensor) -> Tensor:
    """Simulate another scanner and pipeline: partial volume, window, kernel, dose, streaks and resampling."""
    images = _reduce_resolution(_augment_intensity(_add_bone_partial_volume(images)))
    return (images * 255).round() / 255


def _add_bone_partial_volume(images: Tensor) -> Tensor:
    """Brighten tissue beside bone in 15% of slices, as thick or interpolated slices do."""
    bone = functional.avg_pool2d(functional.avg_pool2d((images > BONE_LEVEL).float(), 4), 3, 1, 1)
    halo = functional.interpolate(bone, images.shape[-1], mode="bilinear") * _sample_smooth_noise(images, 6).clamp(
        0, 1.5
    )
    strength = _sample_uniform(images, 0, 0.6) * _sample_bernoulli(images, 0.15)
    return (images + halo * strength * (images / 0.1).clamp(max=1)).clamp(0, 1)


def _augment_intensity(images: Tensor) -> Tensor:
    """Window center and width, shading, sharpening, streaks, and noise of up to 7 HU (18 HU in 12% of slices)."""
    size = images.shape[-1]
    shading = _sample_smooth_noise(images, 4) * _sample_uniform(images, 0, 0.025)
    level = BRAIN_LEVEL + _sample_uniform(images, -0.11, 0.11) + shading
    noise_sigma = _sample_uniform(images, 0, 0.07) * _sample_bernoulli(images, 0.5)
    noise_sigma = noise_sigma.lerp(_sample_uniform(images, 0.07, 0.18), _sample_bernoulli(images, 0.12))
    noise = _sample_smooth_noise(images, round(size / MAX_NOISE_GRAIN ** float(torch.rand(()))))
    detail = images - functional.avg_pool2d(images, 3, 1, 1)
    augmented = (
        (images - BRAIN_LEVEL) * _sample_uniform(images, -0.35, 0.35).exp()
        + level
        + noise * noise_sigma / noise.std()
        + detail * _sample_uniform(images, -1, 2.5) * _sample_bernoulli(images, 0.5)
        + _sample_streaks(images) * _sample_bernoulli(images, 0.15)
    )
    # Air and bone are saturated in every brain window, so they keep their values.
    unsaturated = torch.minimum(images / 0.1, (1 - images) / 0.1).clamp(0, 1)
    return images.lerp(augmented, unsaturated).clamp(0, 1)


def _reduce_resolution(images: Tensor) -> Tensor:
    """Downsample and upsample 30% of slices. Half of them are blurred before windowing, where bone and air spread."""
    size = images.shape[-1]
    bone, air = (
        functional.avg_pool2d(mask.float(), 3, 1, 1) ** 3 for mask in (images > BONE_LEVEL, images < AIR_LEVEL)
    )
    unclipped = images + (bone - 0.5 * air) * _sample_uniform(images, 0, 5) * _sample_bernoulli(images, 0.5)
    low_size = int(torch.randint(size * 2 // 5, size * 4 // 5, ()))
    downsampled = functional.interpolate(unclipped, low_size, mode="bilinear", antialias=True)
    blurred = functional.interpolate(downsampled, size, mode="bilinear").clamp(0, 1)
    return images.lerp(blurred, _sample_bernoulli(images, 0.3))


def _sample_streaks(images: Tensor) -> Tensor:
    """Radial streak artifacts from one random point."""
    rows, columns = (axis - _sample_uniform(images, -1.5, 1.5) for axis in _get_pixel_coordinates(images))
    angle = torch.atan2(rows, columns)[:, 0] / math.pi
    profile = torch.randn(len(images), 1, 1, 400, device=images.device)
    rays = functional.grid_sample(profile, torch.stack([angle, 0 * angle], dim=-1), align_corners=True)
    return rays * _sample_uniform(images, 0, 0.09) * _sample_smooth_noise(images, 4).clamp(0, 1)


def _get_pixel_coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return pixel centers from -1 to 1, shaped (size, 1) and (size,)."""
    size = images.shape[-1]
    centers = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=images.device)
    return centers[:, None], centers


def _sample_smooth_noise(images: Tensor, control_point_count: int, channel_count: int = 1) -> Tensor:
    coarse = torch.randn(len(images), channel_count, control_point_count, control_point_count, device=images.device)
    return functional.interpolate(coarse, images.shape[2:], mode="bilinear", align_corners=True)


def _sample_uniform(images: Tensor, low: float, high: float) -> Tensor:
    return images.new_empty(len(images), 1, 1, 1).uniform_(low, high)


def _sample_bernoulli(images: Tensor, probability: float) -> Tensor:
    return images.new_empty(len(images), 1, 1, 1).bernoulli_(probability)
