"""One sparse Gaussian process layer. No other module uses a private attribute of gpytorch."""

from typing import Any, NamedTuple

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean, LinearMean
from gpytorch.models.deep_gps import DeepGPLayer
from gpytorch.variational import CholeskyVariationalDistribution, VariationalStrategy
from torch import Tensor
from torch.nn import functional

JITTER = 1e-4  # gpytorch's own for float32


class Posterior(NamedTuple):
    """Everything about a layer that does not depend on its input. M counts inducing points."""

    lengthscale: Tensor  # (outputs, 1, inputs)
    points: Tensor  # (outputs, inputs + 2, M), laid out so that one product gives the kernel's exponent
    gram: Tensor  # (outputs, M, M) k(Z, Z); it takes the gradient in place of `whitening`
    whitening: Tensor  # (outputs, M, M) L⁻ᵀ, where LLᵀ = k(Z, Z)
    root: Tensor  # (outputs, M, M) of the whitened q(u)'s covariance
    whitened_mean: Tensor  # (outputs, M)
    prior_variance: Tensor  # (outputs,)
    slope: Tensor  # (inputs, 1) of the mean function, which the outputs share
    offset: Tensor  # (1,)


class SparseLayer(DeepGPLayer):
    """Each output has its own inducing points and scaled RBF kernel (López-Pérez 2022).

    The prior mean is linear if `linear_mean` is set, and constant otherwise.
    """

    def __init__(self, input_dim: int, output_dim: int, inducing_point_count: int, linear_mean: bool) -> None:
        batch = torch.Size([output_dim])
        distribution = CholeskyVariationalDistribution(inducing_point_count, batch_shape=batch)
        strategy = VariationalStrategy(self, torch.randn(output_dim, inducing_point_count, input_dim), distribution)
        strategy.variational_params_initialized.fill_(1)  # q(u) starts at the whitened prior.
        super().__init__(strategy, input_dim, output_dim)
        self.mean_module = LinearMean(input_dim) if linear_mean else ConstantMean()
        self.covar_module = ScaleKernel(RBFKernel(ard_num_dims=input_dim, batch_shape=batch), batch_shape=batch)

    @property
    def whitened_moments(self) -> tuple[Tensor, Tensor]:
        """The mean, (outputs, M), and the covariance's Cholesky factor, (outputs, M, M), of the whitened q(u)."""
        distribution = self.variational_strategy._variational_distribution
        return distribution.variational_mean, distribution.chol_variational_covar.tril()

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def compute_kl_divergence(self) -> Tensor:
        """Return the KL divergence of q(u) from the whitened prior, a standard normal."""
        mean, root = self.whitened_moments
        log_determinant = root.diagonal(dim1=1, dim2=2).square().log().sum()
        return 0.5 * ((root * root).sum() + (mean * mean).sum() - mean.numel() - log_determinant)

    def compute_posterior(self) -> Posterior:
        """Factorize k(Z, Z). Only this step needs float64; the computation for each sample does not."""
        strategy, kernel, mean = self.variational_strategy, self.covar_module, self.mean_module
        lengthscale, variance = kernel.base_kernel.lengthscale, kernel.outputscale
        scaled = (strategy.inducing_points / lengthscale).double()
        points = _augment_points(scaled, variance.log()[:, None, None])
        gram = (_augment_inputs(scaled) @ points).exp()
        identity = torch.eye(gram.shape[1], device=gram.device)
        factor = torch.linalg.cholesky(gram.detach() + JITTER * identity)
        inverse = torch.linalg.solve_triangular(factor, identity.double(), upper=False)
        whitened_mean, root = self.whitened_moments
        is_linear = isinstance(mean, LinearMean)
        return Posterior(
            lengthscale,
            points.float(),
            gram.float(),
            _flush_subnormals(inverse.mT.float()),
            root,
            whitened_mean,
            variance + JITTER,
            mean.weights if is_linear else variance.new_zeros(self.input_dims, 1),
            mean.bias if is_linear else mean.constant[None],
        )


def compute_marginals(layer: Posterior, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance, each (points, outputs), of q(f) at `x`, which is (points, inputs).

    They equal those of gpytorch's VariationalStrategy, without a factorization for each sample.
    """
    tensors = layer.points, layer.gram, layer.whitening, layer.root, layer.whitened_mean
    mean, variance = _Condition.apply(_augment_inputs(x / layer.lengthscale), *tensors)
    return mean.T + x @ layer.slope + layer.offset, (layer.prior_variance + variance.T).clamp(min=1e-6)


class _Condition(torch.autograd.Function):
    """What q(u) adds to the prior mean and variance, each (outputs, points).

    The gradient is explicit, since it then needs one product the size of the batch where autograd
    needs four, and none in float64.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, points: Tensor, gram: Tensor, whitening: Tensor, root: Tensor, mean: Tensor
    ) -> tuple[Tensor, Tensor]:
        # This part is exported to ONNX, which supports `transpose` but not `mT`.
        update = _flush_subnormals(root @ root.transpose(1, 2) - torch.eye(root.shape[1], device=root.device))
        kernel = _compute_kernel(inputs, points)
        weights = kernel @ whitening  # (outputs, points, M)
        terms = (weights @ (update @ whitening.transpose(1, 2))).mul_(kernel)  # They sum to the variance.
        ctx.save_for_backward(inputs, points, whitening, root, mean[:, None], update, kernel, weights, terms)
        return (mean[:, None] @ weights.transpose(1, 2))[:, 0], terms.sum(dim=2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, points, whitening, root, mean, update, kernel, weights, terms = ctx.saved_tensors
        grad_mean, grad_variance = gradients[0][:, None], 2 * gradients[1][:, None]
        # The exponent's gradient is terms·grad_variance + kernel·grad_mean·coefficients; it is never formed.
        coefficients = mean @ whitening.mT
        grad_inputs = points @ terms.mT * grad_variance + (points * coefficients) @ kernel.mT * grad_mean
        grad_points = (inputs.mT * grad_variance) @ terms + (inputs.mT * grad_mean) @ kernel * coefficients
        weighted = torch.mul(weights, grad_variance.mT, out=terms)  # A new allocation would be slower.
        grad_whitened_mean, grad_update = grad_mean @ weights, _flush_subnormals(weights.mT @ weighted)  # doubled
        # Through the Cholesky factor (Murray 2016, arXiv:1602.07527).
        lower = (update @ grad_update).addcmul_(mean.mT, grad_whitened_mean).tril_()
        lower.diagonal(dim1=1, dim2=2).mul_(0.5)
        grad_gram = -(whitening @ lower @ whitening.mT)
        return grad_inputs.mT, grad_points, grad_gram, None, grad_update @ root, grad_whitened_mean[:, 0]


def compute_marginal_mean(layer: Posterior, x: Tensor) -> Tensor:
    """Return only the mean of `compute_marginals`, at a fraction of its cost and without gradients."""
    coefficients = layer.whitened_mean[:, None] @ layer.whitening.mT
    batches = _augment_inputs(x / layer.lengthscale).split(1024, dim=1)  # These stay in cache.
    correction = torch.cat([coefficients @ _compute_kernel(batch, layer.points).mT for batch in batches], dim=2)
    return correction[:, 0].T + x @ layer.slope + layer.offset


def _compute_kernel(inputs: Tensor, points: Tensor) -> Tensor:
    return (inputs @ points).clamp_(min=-25).exp_()  # The floor keeps products from being subnormal.


def _augment_inputs(x: Tensor) -> Tensor:
    """With `_augment_points`, makes the kernel's logarithm, ln σ² − ‖x − z‖²/2, one matrix product."""
    half_norm = -0.5 * (x * x).sum(dim=-1, keepdim=True)
    return torch.cat([x, half_norm, torch.ones_like(half_norm)], dim=-1)


def _augment_points(z: Tensor, log_variance: Tensor) -> Tensor:
    offset = log_variance - 0.5 * (z * z).sum(dim=-1, keepdim=True)
    return torch.cat([z, torch.ones_like(offset), offset], dim=-1).mT


def _flush_subnormals(matrix: Tensor) -> Tensor:
    """Zero the entries whose products would be subnormal, which a CPU computes many times slower."""
    return functional.hardshrink(matrix, 1e-12)
