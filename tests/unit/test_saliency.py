"""h-Shap and Grad-CAM."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from napari_dgpmil.detection import hshap, saliency
from napari_dgpmil.detection.hshap import (
    compute_pixel_shapley_values,
    compute_shapley_values,
    compute_slice_shapley_values,
    generate_cycle_shifts,
)
from napari_dgpmil.inference import create_backend
from napari_dgpmil.models.nn.paper_networks import StrongLearner


@given(st.lists(st.floats(-1, 1), min_size=16, max_size=16))
def test_shapley_values_sum_to_the_gain_of_the_full_coalition(values):
    assert compute_shapley_values(np.array(values)).sum() == pytest.approx(values[-1] - values[0], abs=1e-9)


@given(st.integers(2, 40), st.data())
def test_hshap_finds_exactly_the_positive_slices(slice_count, data):
    positives = data.draw(st.sets(st.integers(0, slice_count - 1), min_size=1))
    scores = compute_slice_shapley_values(lambda indices: float(not positives.isdisjoint(indices)), slice_count)
    assert set(np.flatnonzero(scores)) == positives and scores.sum() == pytest.approx(1)


def test_hshap_finds_the_positive_pixel_under_cycle_spinning():
    image = np.zeros((1, 64, 64), np.uint8)
    image[0, 20, 45] = 1
    values = compute_pixel_shapley_values(
        lambda images: images.max(axis=(1, 2, 3)).astype(float), image, 0 * image, generate_cycle_shifts(64)
    )
    assert values[20, 45] == pytest.approx(1) and values.sum() == pytest.approx(64)
    assert not values[:, :37].any() and (values < 0.999).sum() > 64 * 64 - 5


def test_hshap_maps_the_requested_slice_onto_the_scan(positive_scan, model, monkeypatch):
    def predict_blood_fraction(_, images):
        return ((images[:, 0, ::4, ::4] > 195) & (images[:, 0, ::4, ::4] < 235)).mean(axis=(1, 2))

    monkeypatch.setattr(saliency, "predict_slice_probabilities", predict_blood_fraction)
    previews = []
    values = hshap(positive_scan, model, 14, preview_callback=previews.append)
    assert values.shape == positive_scan.hu.shape[1:] and 55 < positive_scan.hu[14].flat[values.argmax()] < 90
    errors = [np.abs(preview - values).sum() for preview in previews]
    assert 0 < errors[-1] < errors[0] / 2


def test_the_baseline_image_of_hshap_is_negative(model):
    backend = create_backend(model)
    baseline = saliency.select_baseline_image(backend, model.extras["mean_image"])
    assert saliency.predict_slice_probabilities(backend, baseline[None]) < 0.05


def test_the_activation_map_is_grad_cam():
    network, activations = StrongLearner().eval(), []
    network.backbone.layer4.register_forward_hook(lambda _, __, output: activations.append(output))
    output = network(torch.rand(1, 1, 96, 96))
    (gradient,) = torch.autograd.grad(output.logits.sum(), activations)
    expected = (gradient.sum(dim=(2, 3), keepdim=True) * activations[0]).sum(dim=1)
    torch.testing.assert_close(output.activation_map, expected, atol=1e-4, rtol=1e-3)
