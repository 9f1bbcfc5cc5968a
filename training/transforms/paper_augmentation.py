"""Teneggi 2024's augmentation of one windowed slice."""

import cv2
import numpy as np
from numpy.random import Generator


def augment_slice(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Apply a flip, two affine warps and one artifact, sampled from `rng`, to a (size, size) `image` from 0 to 1."""
    if rng.random() < 0.5:
        image = np.flip(image, tuple(np.flatnonzero(rng.random(2) < 0.5))).copy()
    center = (len(image) - 1) / 2
    for scale_ranges in ((0.1, 0.05), (0.05, 0.1)):
        matrix: np.ndarray = cv2.getRotationMatrix2D((center, center), rng.uniform(10, 20), 1)
        matrix[:, :2] *= 1 + rng.uniform(-1, 1, 2) * scale_ranges
        matrix[:, 2] += center - matrix @ [center, center, 1] + rng.uniform(1, 2, 2)
        image = cv2.warpAffine(image, matrix, image.shape)
    add_artifact = (_add_noise, _add_bias_field, _add_anisotropy, _adjust_gamma, _add_ghosting)[rng.integers(5)]
    return add_artifact(image, rng).astype(np.float32)


def _add_noise(image: np.ndarray, rng: Generator) -> np.ndarray:
    return image + rng.normal(0, rng.uniform(0, 0.4), image.shape)


def _add_bias_field(image: np.ndarray, rng: Generator) -> np.ndarray:
    powers, coordinates = np.arange(4), np.linspace(-1, 1, len(image))
    coefficients = rng.uniform(-0.5, 0.5, (4, 4)) * (powers[:, None] + powers <= 3)
    return image * np.exp(np.polynomial.polynomial.polygrid2d(coordinates, coordinates, coefficients))


def _add_anisotropy(image: np.ndarray, rng: Generator) -> np.ndarray:
    downsampled_shape = list(image.shape)
    downsampled_shape[rng.integers(2)] = round(len(image) / rng.uniform(4, 7))
    return cv2.resize(cv2.resize(image, downsampled_shape, interpolation=cv2.INTER_NEAREST), image.shape)


def _adjust_gamma(image: np.ndarray, rng: Generator) -> np.ndarray:
    return image.clip(min=0) ** np.exp(rng.uniform(-0.12, 0.12))


def _add_ghosting(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Attenuating every n-th line of the spectrum, except the center, gives n ghosts along that axis."""
    axis, ghost_count = int(rng.integers(2)), int(rng.integers(3, 6))
    spectrum = np.fft.rfft(image, axis=axis)
    np.moveaxis(spectrum, axis, 0)[ghost_count::ghost_count] *= 1 - rng.uniform(0, 0.7)
    return np.fft.irfft(spectrum, len(image), axis=axis)
