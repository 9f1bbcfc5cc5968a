"""Deep Gaussian processes for multiple instance learning (López-Pérez 2022).

`features` is (slices, input_dim), `q` is each slice's q(y = 1), and `mean` and `variance` are (samples, slices).
"""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from gpytorch.models.deep_gps import DeepGP
from gpytorch.utils.quadrature import GaussHermiteQuadrature1D
from torch import Tensor, nn
from torch.distributions import Normal

from .gp_layer import Posterior, SparseLayer, compute_marginal_mean, compute_marginals
from .local_correction import LocalCorrection
from .mil import compute_bag_maxima

MAX_EXACT_TAIL = 9.0  # standard deviations; beyond it, ln Φ is extrapolated as a parabola, within 0.3%


class DGPMIL(DeepGP):
    """Maps slice features to a latent f with p(y = 1 | f) = Φ(f).

    Args:
        input_dim: The number of features.
        hidden_dims: The width of each hidden layer.
        inducing_point_count: For each output of each layer.
        bag_odds: The paper's H: the odds that a bag's label is the maximum of its slices' labels.
        linear_output_mean: Whether the last layer has a linear prior mean, as hidden layers do, or a constant one.
        sample_count: The number of quasi-random samples in a prediction.
        correction_point_count: The size of the LocalCorrection that predictions add to f; 0 for none.
    """

    input_mean: Tensor
    input_scale: Tensor
    calibration: Tensor

    def __init__(
        self,
        input_dim: int,
        hidden_dims: Sequence[int],
        inducing_point_count: int,
        bag_odds: float = 100.0,
        linear_output_mean: bool = False,
        sample_count: int = 64,
        correction_point_count: int = 0,
    ) -> None:
        super().__init__()
        self.log_bag_odds, self.sample_count = math.log(bag_odds), sample_count
        self.layers = nn.ModuleList(
            SparseLayer(*dims, inducing_point_count, linear_mean=linear_output_mean or depth < len(hidden_dims))
            for depth, dims in enumerate(pairwise([input_dim, *hidden_dims, 1]))
        )
        self.correction = LocalCorrection(input_dim, correction_point_count) if correction_point_count else None
        self.quadrature = GaussHermiteQuadrature1D(20)
        self.register_buffer("input_mean", torch.zeros(input_dim))
        self.register_buffer("input_scale", torch.ones(input_dim))
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))  # predictions use Φ(a·f + b)

    @property
    def sparse_layers(self) -> list[SparseLayer]:
        return cast(list[SparseLayer], list(self.layers))

    def sample_latent(self, features: Tensor, sample_count: int) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of f for `sample_count` random samples of the hidden layers."""
        posteriors = [layer.compute_posterior() for layer in self.sparse_layers]
        return _propagate_samples(posteriors, self._standardize(features), self._sample_noise(features, sample_count))

    @torch.no_grad()
    def compute_latent_mean(self, features: Tensor, sample_count: int) -> Tensor:
        """Return the (slices,) E[f] over `sample_count` samples, in bounded memory."""
        *hidden, last = (layer.compute_posterior() for layer in self.sparse_layers)
        batches = self._standardize(features).split(2048)
        samples = (_sample_hidden(hidden, batch, self._sample_noise(batch, sample_count)) for batch in batches)
        return torch.cat([compute_marginal_mean(last, x.flatten(0, 1)).view(len(x), -1).mean(dim=0) for x in samples])

    def compute_expected_log_likelihood(self, mean: Tensor, variance: Tensor, q: Tensor) -> Tensor:
        """Return the (slices,) ℓ = q·E[ln Φ(f)] + (1 − q)·E[ln Φ(−f)], averaged over the samples."""
        latent = Normal(mean, variance.sqrt(), validate_args=False)
        return self.quadrature(lambda f: _MixedLogCdf.apply(f, q), latent).mean(dim=0)

    def compute_log_odds(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the (slices,) E[ln Φ(f) − ln Φ(−f)]: the exact term where the paper's label update has E[f]."""
        positive, negative = (
            self.compute_expected_log_likelihood(mean, variance, torch.full_like(mean, q)) for q in (1.0, 0.0)
        )
        return positive - negative

    def compute_kl_divergence(self) -> Tensor:
        """Return the KL divergence of q(u) from its prior, summed over the layers."""
        return torch.stack([layer.compute_kl_divergence() for layer in self.sparse_layers]).sum()

    def compute_loss(
        self, features: Tensor, q: Tensor, slice_count: float, sample_count: int = 10, weights: Tensor | float = 1.0
    ) -> Tensor:
        """Return the negative ELBO per slice for fixed `q`, from a minibatch of a data set of `slice_count` slices."""
        log_likelihood = self.compute_expected_log_likelihood(*self.sample_latent(features, sample_count), q)
        return self.compute_kl_divergence() / slice_count - (weights * log_likelihood).mean()

    def compute_elbo(
        self, features: Tensor, q: Tensor, bags: Tensor, bag_labels: Tensor, sample_count: int = 10
    ) -> Tensor:
        """Return the ELBO up to a constant (Eq. 16), with E[max y] approximated by max q, as in the paper."""
        agreement = (2 * bag_labels - 1) * compute_bag_maxima(q, bags, len(bag_labels))
        entropy = torch.special.entr(q) + torch.special.entr(1 - q)
        loss = self.compute_loss(features, q, len(q), sample_count)
        return self.log_bag_odds * agreement.sum() + entropy.sum() - len(q) * loss

    def build_predictor(self) -> Predictor:
        """Return a deterministic snapshot of the current parameters."""
        return Predictor(self)

    def _standardize(self, features: Tensor) -> Tensor:
        return (features - self.input_mean) / self.input_scale

    def _sample_noise(self, features: Tensor, sample_count: int) -> list[Tensor]:
        shapes = [(sample_count, len(features), layer.output_dims) for layer in self.sparse_layers[:-1]]
        return [torch.randn(shape, device=features.device) for shape in shapes]


class Predictor(nn.Module):
    """The fitted `gp` with fixed factorizations and noise, so that it is deterministic and exportable.

    All slices share the quasi-random noise. So a slice's output does not depend on the rest of the batch, and the
    maximum of a sample over a scan does not grow with the number of similar slices.
    """

    @torch.no_grad()
    def __init__(self, gp: DGPMIL) -> None:
        super().__init__()
        self.posteriors = nn.ModuleList(
            nn.ParameterList(map(_copy_constant, layer.compute_posterior())) for layer in gp.sparse_layers
        )
        self.output_dims = [layer.output_dims for layer in gp.sparse_layers]
        uniform = torch.quasirandom.SobolEngine(sum(self.output_dims), scramble=True, seed=0).draw(gp.sample_count)
        self.noise = _copy_constant(torch.special.ndtri(uniform.clamp(1e-4, 1 - 1e-4)).to(gp.input_mean.device))
        self.input_mean, self.input_scale = _copy_constant(gp.input_mean), _copy_constant(gp.input_scale)
        self.correction = copy.deepcopy(gp.correction)
        self.slope, self.offset = gp.calibration.tolist()

    def compute_latent_moments(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of the uncalibrated f."""
        posteriors = [Posterior(*tensors) for tensors in self.posteriors]  # type: ignore[misc]
        noises = self.noise[:, None].split(self.output_dims, dim=-1)[:-1]
        inputs = (features - self.input_mean) / self.input_scale
        mean, variance = _propagate_samples(posteriors, inputs, noises)
        return mean + self.correction(inputs) if self.correction else mean, variance

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return each slice's probability E[Φ(f)], (slices,), and posterior samples of Φ(f), (samples, slices)."""
        mean, variance = self.compute_latent_moments(features)
        mean, variance = self.slope * mean + self.offset, self.slope**2 * variance
        samples = _compute_normal_cdf(mean + variance.sqrt() * self.noise[:, -1:])
        return _compute_normal_cdf(mean / (1 + variance).sqrt()).mean(dim=0), samples


def _copy_constant(tensor: Tensor) -> nn.Parameter:
    """As a parameter, the copy follows its module to another device."""
    return nn.Parameter(tensor.detach().clone(), requires_grad=False)


def _propagate_samples(layers: Sequence[Posterior], x: Tensor, noises: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the last layer's mean and variance."""
    mean, variance = _compute_sample_marginals(layers[-1], _sample_hidden(layers[:-1], x, noises))
    return mean[..., 0], variance[..., 0]


def _sample_hidden(layers: Sequence[Posterior], x: Tensor, noises: Sequence[Tensor]) -> Tensor:
    """Return (samples, slices, dim) after `layers`, given standard normal `noises` of (samples, slices or 1, dim)."""
    x = x[None]
    for layer, noise in zip(layers, noises, strict=True):
        mean, variance = _compute_sample_marginals(layer, x)
        x = mean + variance.sqrt() * noise
    return x


def _compute_sample_marginals(layer: Posterior, x: Tensor) -> list[Tensor]:
    moments = compute_marginals(layer, x.flatten(0, 1))
    return [moment.reshape(x.shape[0], -1, len(layer.prior_variance)) for moment in moments]


def _compute_normal_cdf(x: Tensor) -> Tensor:
    return 0.5 * (1 + torch.erf(x / math.sqrt(2)))


class _MixedLogCdf(torch.autograd.Function):
    """q·ln Φ(f) + (1 − q)·ln Φ(−f). Both terms come from one tail, several times faster than by `log_ndtr`."""

    @staticmethod
    def forward(ctx: Any, f: Tensor, q: Tensor) -> Tensor:
        magnitude = f.abs()
        clamped = magnitude.clamp(max=MAX_EXACT_TAIL)
        tail = torch.erfc(clamped / math.sqrt(2)).mul_(0.5)
        density = (clamped * clamped).mul_(-0.5).exp_().div_(math.sqrt(2 * math.pi))
        hazard, excess = density / tail, magnitude.sub_(clamped)
        sign = f.new_ones(()).copysign(f)
        tail_weight = sign * (0.5 - q) + 0.5  # the weight of the label that f makes unlikely
        slope = density.div_(1 - tail).lerp_(-hazard - excess, tail_weight)
        ctx.save_for_backward(slope.mul_(sign))
        return torch.log1p(-tail).lerp_(tail.log().sub_(excess * (hazard + 0.5 * excess)), tail_weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] * ctx.saved_tensors[0], None
