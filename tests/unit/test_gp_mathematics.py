"""The Gaussian processes, against enumeration, numerical integration and gpytorch."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression

from napari_dgpmil.models.nn.dgpmil import DGPMIL
from napari_dgpmil.models.nn.gp_layer import JITTER, SparseLayer, compute_marginal_mean, compute_marginals
from napari_dgpmil.models.nn.mil import update_labels
from napari_dgpmil.models.nn.torch_model import predict_probabilities
from napari_dgpmil_training.data.features import Bags
from napari_dgpmil_training.evaluation.metrics import compute_auc
from napari_dgpmil_training.recipes.configs import GPConfig
from napari_dgpmil_training.recipes.paper_gp import train_paper_gp
from napari_dgpmil_training.run_config import RunConfig

H = 100.0


def enumerate_bag_log_likelihood(q, label):
    """Return the expected log-likelihood of `label`, summed over every labeling of one bag."""
    return sum(
        math.prod(p if y else 1 - p for p, y in zip(q, ys, strict=True))
        * math.log((H if max(ys) == label else 1) / (H + 1))
        for ys in product((0, 1), repeat=len(q))
    )


def perturb_parameters(module):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return module


# The paper takes E[max y] as max q. That is exact with at most one other slice uncertain, as here.
@given(
    uncertain_q=st.floats(0, 1),
    own_q=st.floats(0, 1),
    certain_qs=st.lists(st.sampled_from([0.0, 1.0]), max_size=3),
    mean=st.floats(-4, 4),
    label=st.sampled_from([0, 1]),
)
def test_label_update_matches_enumeration(uncertain_q, own_q, certain_qs, mean, label):
    others = [uncertain_q, *certain_qs]
    log_odds = enumerate_bag_log_likelihood([1, *others], label) - enumerate_bag_log_likelihood([0, *others], label)
    q = torch.tensor([own_q, *others, 0.9])  # The last slice is a bag of one.
    bags = torch.tensor([0] * (len(q) - 1) + [1])
    updated_q = update_labels(torch.full_like(q, mean), q, bags, torch.tensor([label, 0.0]), math.log(H))
    assert updated_q[0].item() == pytest.approx(1 / (1 + math.exp(-mean - log_odds)), abs=1e-5)
    assert updated_q[-1].item() == pytest.approx(1 / (1 + H * math.exp(-mean)), abs=1e-5)


@torch.no_grad()
def test_elbo_matches_enumeration():
    gp, x = perturb_parameters(DGPMIL(2, [], 5, H)), torch.randn(5, 2)
    q, bags, labels = [0.7, 0.0, 0.2, 1.0, 0.4], [0, 0, 1, 2, 2], [1, 0, 1]
    layer = gp.sparse_layers[0]
    latent = layer.variational_strategy(x)
    grid = np.linspace(-9, 9, 4001)[:, None]
    f, weights = latent.mean.numpy() + latent.stddev.numpy() * grid, norm.pdf(grid) / norm.pdf(grid).sum()
    log_likelihood = {y: (weights * norm.logcdf(f if y else -f)).sum(axis=0) for y in (0, 1)}
    expected = 0.0
    for ys in product((0, 1), repeat=5):
        if probability := math.prod(p if y else 1 - p for p, y in zip(q, ys, strict=True)):
            maxima = [max(y for y, b in zip(ys, bags, strict=True) if b == bag) for bag in range(3)]
            joint = sum(log_likelihood[y][n] for n, y in enumerate(ys))
            joint += sum(
                math.log((H if maximum == t else 1) / (H + 1)) for maximum, t in zip(maxima, labels, strict=True)
            )
            expected += probability * (joint - math.log(probability))
    whitened_mean, (root,) = layer.whitened_moments
    kl = 0.5 * ((root**2).sum() + (whitened_mean**2).sum() - 5) - root.diagonal().abs().log().sum()
    constant = labels.count(0) * math.log(H) - 3 * math.log(H + 1)
    bound = gp.compute_elbo(x, torch.tensor(q), torch.tensor(bags), torch.tensor(labels))
    assert bound.item() + constant == pytest.approx(expected - kl.item(), abs=2e-3)


def test_a_layer_matches_gpytorchs_moments_and_gradients():
    layer, x = perturb_parameters(SparseLayer(4, 3, 30, linear_mean=True)), torch.randn(20, 4)
    reference = layer.variational_strategy(x.expand(3, -1, -1))
    pairs = compute_marginals(layer.compute_posterior(), x), (reference.mean.T, reference.variance.T)
    torch.testing.assert_close(*pairs, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        compute_marginal_mean(layer.compute_posterior(), x), reference.mean.T, atol=1e-3, rtol=1e-3
    )
    torch.testing.assert_close(layer.compute_kl_divergence(), layer.variational_strategy.kl_divergence().sum())
    gradients = [torch.autograd.grad((mean * variance).sum(), list(layer.parameters())) for mean, variance in pairs]
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-2)


def test_dense_inducing_points_cost_no_accuracy():
    layer, x = perturb_parameters(SparseLayer(3, 1, 200, linear_mean=False)), torch.randn(200, 3)
    layer.covar_module.base_kernel.lengthscale = 4.0
    actual = compute_marginals(layer.compute_posterior(), x)
    layer.variational_strategy.jitter_val = JITTER
    exact = layer.double().variational_strategy(x.double()[None])
    torch.testing.assert_close(actual, (exact.mean.T.float(), exact.variance.T.float()), atol=1e-3, rtol=2e-3)


@given(st.floats(-60, 60), st.floats(0, 1))
def test_the_likelihood_and_its_gradient_hold_far_into_the_tails(mean, q):
    f = torch.tensor([[mean]], requires_grad=True)
    actual = DGPMIL(1, [], 2).compute_expected_log_likelihood(f, torch.full_like(f, 1e-12), torch.tensor([q]))
    exact = q * torch.special.log_ndtr(f.double()) + (1 - q) * torch.special.log_ndtr(-f.double())
    pairs = [(value.item(), torch.autograd.grad(value, f)[0].item()) for value in (actual, exact)]
    assert pairs[0] == pytest.approx(pairs[1], rel=3e-3, abs=2e-4)


@pytest.mark.parametrize(
    "config", [GPConfig(inducing=32, gp_epochs=60, gp_rate=0.004), GPConfig(layers=1, inducing=32, iterations=40)]
)
def test_slice_labels_are_recovered_from_bag_labels_where_no_line_separates_them(tmp_path, config):
    rng = np.random.default_rng(0)
    labels = (rng.random(1500) < 0.15).astype(int)
    angle, radius = rng.uniform(0, 2 * np.pi, 1500), np.where(labels, 0.4, 2.0) + rng.normal(0, 0.2, 1500)
    x = (radius * [np.cos(angle), np.sin(angle)]).T.astype(np.float32)  # a disc inside a ring
    bags = Bags(x[:1000], np.arange(1000) // 5, labels[:1000].reshape(-1, 5).max(axis=1), np.full(1000, -1))
    gp, _ = train_paper_gp(bags, config, RunConfig(tmp_path))
    assert compute_auc(labels, LogisticRegression().fit(x, labels).decision_function(x)) < 0.65
    assert compute_auc(labels[1000:], predict_probabilities(gp, x[1000:])) > 0.99
    if config.layer_count > 1:  # VGPMIL ranks well, but its fixed kernel is too smooth for a threshold of 0.5.
        assert ((predict_probabilities(gp, x[1000:]) > 0.5) == labels[1000:]).mean() > 0.97
        # The posterior standard deviation grows away from the data.
        near, far = gp.build_predictor()(torch.tensor([[0.0, 2.0], [30.0, -40.0]]))[1].std(dim=0)
        assert far > 2 * near
