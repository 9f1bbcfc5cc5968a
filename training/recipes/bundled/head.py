"""Fit the bundled DGPMIL, its calibration and its thresholds to scans that the encoder has not seen."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression

from napari_dgpmil.models.nn.dgpmil import DGPMIL
from napari_dgpmil.models.nn.gp_input import LOGIT_COLUMN_COUNT
from napari_dgpmil.models.nn.torch_model import TorchModel
from napari_dgpmil.models.spec import ModelSpec

from ...data.features import Bags
from ...data.records import UNKNOWN
from ...data.splits import split_by_patient
from ...engine.encoding import build_bags
from ...engine.gp_fit import GPSchedule, fit_dgpmil, freeze_prior
from ...run_config import RunConfig
from .calibration import (
    apply_calibration,
    compute_presets,
    compute_sample_weights,
    fit_calibration,
    fit_subtype_calibration,
    select_mask_threshold,
    select_threshold,
)
from .config import BundledConfig
from .validation_set import ValidationScan

COMPONENT_COUNT = 22
GP_CONFIG = {
    "kind": "dgpmil",
    "input_dim": LOGIT_COLUMN_COUNT + COMPONENT_COUNT,
    "hidden_dims": [2],
    "inducing_point_count": 64,
    "bag_odds": 1e6,
    "linear_output_mean": True,
    "sample_count": 128,
}
# The prior variances are fixed: the ELBO would shrink them to fit the training sources, and the intervals would then
# stay narrow on other sources.
HIDDEN_PRIOR_VARIANCE, OUTPUT_PRIOR_VARIANCE = 0.15, 0.03
PROBIT_PER_LOGIT = 0.55
MIN_SCAN_SPECIFICITY = 0.9  # On a few dozen scans, the cost alone is nearly flat over a wide range of thresholds.
MAX_REPLAY_SLICE_COUNT = 6000


def fit_head(
    model: TorchModel, spec: ModelSpec, scans: Sequence[ValidationScan], config: BundledConfig, run: RunConfig
) -> tuple[ModelSpec, dict[str, np.ndarray]]:
    """Fit the GP input transform and the GP of `model` to `scans`, in place.

    Return `spec` with the thresholds and the subtype calibration, and the replay buffer that `adapt` trains on.
    """
    pca = PCA(COMPONENT_COUNT, random_state=0).fit(np.concatenate([scan.output.features for scan in scans]))
    model.gp_input.center.copy_(torch.from_numpy(pca.mean_))
    model.gp_input.components.copy_(torch.from_numpy(pca.components_.T))
    inputs = [model.compute_gp_inputs(output, scan.positions_mm) for scan, output, _ in scans]
    records = [scan.record for scan, *_ in scans]
    all_labels = np.concatenate([scan.labels for scan, *_ in scans])
    bags = build_bags([scan for scan, *_ in scans], inputs)
    scan_indices = bags.bag_indices

    is_labeled = bags.slice_labels != UNKNOWN
    features, labels = bags.features[is_labeled], bags.slice_labels[is_labeled]
    sources = np.unique([record.source for record in records], return_inverse=True)[1][scan_indices][is_labeled]
    weights = compute_sample_weights(labels, sources)
    schedule = GPSchedule(config.gp_epoch_count, config.gp_learning_rate, refine=True)

    def fit_gp(gp: DGPMIL, rows: np.ndarray, name: str) -> DGPMIL:
        _initialize_gp(gp, features[rows], labels[rows], weights[rows], run.seed)
        slices = Bags(features[rows], np.arange(rows.sum()), labels[rows], labels[rows])
        fit_dgpmil(gp, slices, schedule, name, run, weights[rows])
        return gp

    # The calibration and the thresholds come from out-of-fold predictions.
    fold_fractions = dict.fromkeys(map(str, range(config.fold_count)), 1.0)
    folds = np.array(split_by_patient(records, fold_fractions, run.seed))[scan_indices]
    mean, variance = moments = np.zeros((2, model.gp.sample_count, len(folds)))
    for fold in np.unique(folds):
        gp = fit_gp(copy.deepcopy(model.gp), folds[is_labeled] != fold, "DGPMIL for calibration")
        moments[..., folds == fold] = _compute_latent_moments(gp, bags.features[folds == fold])
    fit_gp(model.gp, np.ones(len(labels), bool), "DGPMIL")
    calibration = fit_calibration(mean[:, is_labeled], variance[:, is_labeled], labels, weights)
    model.gp.calibration.copy_(torch.from_numpy(calibration))

    probabilities = apply_calibration(calibration, mean, variance)
    is_whole_scan = np.bincount(scan_indices) > 1
    scan_scores = bags.compute_bag_scores(probabilities)[is_whole_scan]
    threshold = select_threshold(scan_scores, bags.bag_labels[is_whole_scan], min_specificity=MIN_SCAN_SPECIFICITY)
    subtype_logits = np.concatenate([scan.output.logits[:, 1:] for scan in scans])
    spec = replace(
        spec,
        threshold=threshold,
        slice_threshold=min(threshold, select_threshold(probabilities[is_labeled], labels, weights)),
        presets=compute_presets(threshold),
        mask_threshold=select_mask_threshold(scans),
        subtype_calibration=fit_subtype_calibration(subtype_logits[is_labeled], all_labels[is_labeled, 1:], weights),
    )
    rows = np.random.default_rng(run.seed).permutation(len(labels))[:MAX_REPLAY_SLICE_COUNT]
    return spec, {"replay_inputs": features[rows], "replay_labels": labels[rows], "replay_sources": sources[rows]}


@torch.no_grad()
def _initialize_gp(gp: DGPMIL, inputs: np.ndarray, labels: np.ndarray, weights: np.ndarray, seed: int) -> None:
    """Set the prior mean to a logistic regression on the encoder's logits, so that the GP learns only corrections."""
    hidden_layer, output_layer = gp.sparse_layers
    mean, scale = inputs.mean(axis=0), inputs.std(axis=0) + 1e-6
    gp.input_mean.copy_(torch.from_numpy(mean))
    gp.input_scale.copy_(torch.from_numpy(scale))
    standardized = (inputs - mean) / scale
    regression = LogisticRegression().fit(standardized[:, :LOGIT_COLUMN_COUNT], labels, weights)
    coefficients = regression.coef_[0].clip(min=1e-3)

    hidden_points = hidden_layer.variational_strategy.inducing_points
    centers = KMeans(min(len(inputs), hidden_points.shape[1]), random_state=seed).fit(standardized).cluster_centers_
    hidden_points[:, : len(centers)] = torch.from_numpy(centers)
    hidden_layer.mean_module.weights.zero_()[:LOGIT_COLUMN_COUNT, 0] = torch.from_numpy(
        coefficients / coefficients.sum()
    )
    hidden_layer.mean_module.bias.zero_()
    hidden_layer.covar_module.base_kernel.lengthscale = 0.8 * inputs.shape[1] ** 0.5
    hidden_layer.covar_module.outputscale = HIDDEN_PRIOR_VARIANCE

    output_points = output_layer.variational_strategy.inducing_points  # spread over the hidden layer's range
    output_points.mul_(0.3).add_(torch.linspace(-1.5, 3.5, output_points.shape[1])[:, None])
    output_layer.mean_module.weights.fill_(PROBIT_PER_LOGIT * coefficients.sum() / hidden_layer.output_dims)
    output_layer.mean_module.bias.fill_(PROBIT_PER_LOGIT * regression.intercept_.item())
    output_layer.covar_module.base_kernel.lengthscale = 2.0
    output_layer.covar_module.outputscale = OUTPUT_PRIOR_VARIANCE
    freeze_prior(gp)


@torch.no_grad()
def _compute_latent_moments(gp: DGPMIL, inputs: np.ndarray) -> np.ndarray:
    """Return the latent mean and variance, stacked as (2, samples, slices)."""
    predictor, batches = gp.build_predictor(), torch.from_numpy(inputs).split(256)
    return torch.cat([torch.stack(predictor.compute_latent_moments(batch)) for batch in batches], dim=2).numpy()
