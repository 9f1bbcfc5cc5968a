"""Preprocessing with tensors gives the pixels of OpenCV: on the CPU, and on a GPU where there is one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import interpolate

from napari_dgpmil.detection.clipping import BLACK_HU, ValueRange
from napari_dgpmil.detection.crops import crop_and_resize
from napari_dgpmil.detection.preprocessing import preprocess_scan
from napari_dgpmil.inference import THREADS_VARIABLE, image_ops, select_device
from napari_dgpmil.inference.torch_backend import TorchBackend
from napari_dgpmil.models import WINDOWS
from support.scan_faults import build_scan, convert_to_raster, map_values

DEVICES = ["cpu", *{select_device()} & {"cuda"}]
lengths = st.integers(1, 40)


@pytest.fixture(scope="module", params=DEVICES)
def upload(request, model):
    return TorchBackend.from_model(model, request.param).upload


@pytest.fixture
def strict_devices(monkeypatch):
    """As on a GPU, a tensor neither converts to an array implicitly nor mixes with one on the default device."""
    monkeypatch.setenv(THREADS_VARIABLE, "1")  # The default device is thread-local.
    monkeypatch.setattr(torch.Tensor, "__array__", lambda *_, **__: pytest.fail("NumPy received a tensor."))
    with torch.device("meta"):
        yield


def add_noise(hu, sigma_hu):
    return hu + np.random.default_rng(0).normal(0, sigma_hu, hu.shape)


def create_thin_scan(scan):
    return build_scan(add_noise(np.repeat(scan.hu[11:17, ::2, ::2], 4, axis=0), 6), (1.25, 1, 1))


def create_upsampled_scan(scan, order, step_mm):
    spline = interpolate.make_interp_spline(np.arange(12) * 5, scan.hu[8:20, ::2, ::2], order)
    return build_scan(spline(np.arange(0.4, 55, step_mm)), (step_mm, 1, 1))


SCAN_VARIANTS = {
    "thick": lambda scan: scan,
    "flipped view": lambda scan: replace(scan, hu=scan.hu[:, :, ::-1]),
    "thin": create_thin_scan,
    "thin and clipped": lambda scan: map_values(create_thin_scan(scan), lambda hu: hu.clip(0, 100)),
    "noisy": lambda scan: map_values(scan, lambda hu: add_noise(hu, 20)),
    "noisy and clipped": lambda scan: map_values(scan, lambda hu: add_noise(hu, 20).clip(0, 80)),
    "anisotropic": lambda scan: build_scan(add_noise(scan.hu[10:18, ::2], 20), (5, 1, 0.5)),
    "linear upsampling": lambda scan: create_upsampled_scan(scan, 1, 0.96),
    "cubic upsampling": lambda scan: create_upsampled_scan(scan, 3, 0.96),
    "coarse upsampling": lambda scan: create_upsampled_scan(scan, 1, 2.7),
    "raster": lambda scan: convert_to_raster(scan, 40, 100),
}
CONFIG_VARIANTS = {
    "tissue box": {"crop_skull": False},
    "whole slice": {"crop_head": False},
    "small": {"image_size": 96},
    "three windows": {"windows": tuple(WINDOWS.values())[:3]},
}


def assert_same_pixels(scan, config, upload):
    original_hu, expected = scan.hu.copy(), preprocess_scan(scan, config)
    actual = preprocess_scan(scan, config, upload=upload)
    assert isinstance(actual.pixels, torch.Tensor) and np.array_equal(scan.hu, original_hu)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
    pixels = image_ops.download(actual.pixels)
    assert pixels.dtype == np.uint8 and pixels.shape == expected.pixels.shape
    errors = np.abs(pixels.astype(int) - expected.pixels)  # gray levels
    assert (errors > 1).mean() < 1e-4 and errors.mean() < 0.1


@pytest.mark.parametrize("variant", SCAN_VARIANTS)
def test_tensors_give_the_same_crops_of_every_kind_of_scan(variant, positive_scan, model, upload, strict_devices):
    assert_same_pixels(SCAN_VARIANTS[variant](positive_scan), model.spec.preprocessing, upload)


@pytest.mark.parametrize("variant", CONFIG_VARIANTS)
def test_tensors_give_the_same_crops_under_every_config(variant, positive_scan, model, upload, strict_devices):
    assert_same_pixels(positive_scan, replace(model.spec.preprocessing, **CONFIG_VARIANTS[variant]), upload)


@given(
    shape=st.tuples(lengths, lengths),
    corner=st.tuples(st.integers(-10, 30), st.integers(-10, 30)),
    extent=st.tuples(lengths, lengths),
    fraction=st.sampled_from([0, 0.3]),
    size=lengths,
)
def test_any_box_gives_the_same_crop(upload, shape, corner, extent, fraction, size):
    image, box = np.random.default_rng(0).integers(0, 256, shape, np.uint8), np.r_[corner, extent] + fraction
    actual = image_ops.download(crop_and_resize(upload(image), box, size))
    np.testing.assert_allclose(actual.astype(int), crop_and_resize(image, box, size), atol=2)


@given(shape=st.tuples(lengths, lengths), radii=st.tuples(st.integers(0, 6), st.integers(0, 6)))
def test_filters_agree_at_the_borders(upload, shape, radii):
    rng = np.random.default_rng(0)
    image, kernels = rng.random(shape, np.float32), [rng.random(2 * radius + 1, np.float32) for radius in radii]
    actual = image_ops.download(image_ops.filter_separable(upload(image), *kernels))
    np.testing.assert_allclose(actual, image_ops.filter_separable(image, *kernels), rtol=1e-4)
    mask = image > 0.15
    assert np.array_equal(image_ops.download(image_ops.remove_specks(upload(mask))), image_ops.remove_specks(mask))


def test_a_mean_at_the_floor_stays_saturated_after_division_by_a_reciprocal():
    counts = np.arange(2, 26, dtype=np.float32)
    means = 15 * counts * (1 / counts)
    assert (means > 15).any()
    assert (ValueRange(15.0, 100.0, True, True).replace_saturated_values(means) == BLACK_HU).all()
