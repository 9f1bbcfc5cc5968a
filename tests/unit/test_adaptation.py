"""Adaptation of a small DGPMIL whose latent is its first input."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import ndtr

from napari_dgpmil.models.nn.dgpmil import DGPMIL
from napari_dgpmil.models.nn.torch_model import build_module, predict_probabilities
from napari_dgpmil.models.spec import ModelSpec
from napari_dgpmil_training.data.features import Bags
from napari_dgpmil_training.data.records import UNKNOWN, DataError, ScanRecord
from napari_dgpmil_training.engine.adaptation import MAX_AUC_LOSS, REPLAY_WEIGHTS, Adapter
from napari_dgpmil_training.engine.calibration import MIN_POSITIVE_COUNT, compute_thresholds, select_thresholds
from napari_dgpmil_training.engine.gp_fit import GPSchedule
from napari_dgpmil_training.engine.latents import LatentBags
from napari_dgpmil_training.evaluation.metrics import compute_auc
from napari_dgpmil_training.recipes.label_checks import require_plausible_labels

GP_CONFIG = {"kind": "dgpmil", "input_dim": 6, "hidden_dims": [], "inducing_point_count": 4, "linear_output_mean": True}
SPEC = ModelSpec("base", None, None, GP_CONFIG, presets={"sensitive": 0.3, "balanced": 0.5})
SLICE_COUNT = 5  # of each scan


@torch.no_grad()
def create_gp():
    gp: DGPMIL = build_module(GP_CONFIG)
    (layer,) = gp.sparse_layers
    layer.mean_module.weights.copy_(torch.eye(6, 1) / 0.8)
    layer.mean_module.bias.fill_(-0.25)
    layer.covar_module.outputscale = 0.2
    gp.calibration.copy_(torch.tensor([0.8, 0.2]))
    return gp


def create_bags(scan_count, latent_shift=0.0, seed=0):
    """Every second scan is positive on its first slice. Latents are about −2 or 2, plus `latent_shift`."""
    rng, slice_count = np.random.default_rng(seed), SLICE_COUNT * scan_count
    labels = (np.arange(slice_count) % (2 * SLICE_COUNT) == 0).astype(int)
    features = rng.normal(size=(slice_count, 6)).astype(np.float32)
    features[:, 0] = 4 * labels - 2 + 0.4 * features[:, 0] + latent_shift
    return Bags(features, np.arange(slice_count) // SLICE_COUNT, labels[::SLICE_COUNT], labels)


def create_records(bags, source="site"):
    return [ScanRecord(str(index), source, str(index), label, "", None) for index, label in enumerate(bags.bag_labels)]


def predict(bags):
    return LatentBags.from_gp(create_gp(), bags)


def count_errors(spec, site):
    return ((site.scan_probabilities >= compute_thresholds(spec, site)) != site.bag_labels).sum()


@pytest.fixture(scope="module")
def adapter():
    bags = create_bags(200, seed=9)
    bags.features[:, 0] += np.random.default_rng(9).normal(0, 1.2, len(bags.features))
    labels = bags.slice_labels
    replay = predict(Bags(bags.features, np.arange(len(labels)), labels, labels, ("old",) * len(labels)))
    return Adapter(SPEC, replay, GPSchedule(40, 0.2), fold_count=3, seed=0)


def fit_adaptation(adapter, bags):
    return adapter.select_replay_weight(site := predict(bags)).fit_adaptation(create_records(bags), site)


@pytest.mark.parametrize("latent_shift", [1.8, -2.2])
def test_a_shifted_site_loses_most_of_its_errors_in_either_direction(adapter, latent_shift):
    bags = create_bags(30, latent_shift)
    bags = replace(bags, slice_labels=np.where(bags.bag_labels[bags.bag_indices] == 1, UNKNOWN, 0))
    adaptation, test = fit_adaptation(adapter, bags), predict(create_bags(200, latent_shift, seed=1))
    adapted = adaptation.adjust_predictions(test)
    assert count_errors(SPEC, test) > 50 and count_errors(adaptation.spec, adapted) < 10
    before, after = (np.mean((site.scan_probabilities - test.bag_labels) ** 2) for site in (test, adapted))
    assert after < before / 2
    assert adaptation.spec.presets["sensitive"] < adaptation.spec.presets["balanced"] == adaptation.spec.threshold


@pytest.mark.parametrize(("row", "latent"), [(SLICE_COUNT, 0.5), (0, -0.8)], ids=["false positive", "false negative"])
def test_a_corrected_error_changes_the_model_near_it_only(adapter, row, latent):
    bags = create_bags(30)
    bags.features[row] = latent, 3, 3, 0, 0, 0
    adaptation, site = fit_adaptation(adapter, bags), predict(bags)
    assert count_errors(SPEC, site) == 1 and count_errors(adaptation.spec, adaptation.adjust_predictions(site)) == 0
    near, far = adaptation.correction(torch.tensor([[latent, 3.2, 2.8, 0.2, 0, 0], [latent, -3, -3, 0, 0, 0]]))
    assert near * latent < 0 and abs(near) > 0.6 and abs(far) < 0.2


def test_an_invisible_lesion_among_normal_slices_does_not_raise_other_negative_scans(adapter):
    bags = create_bags(30)
    bags.features[:: 4 * SLICE_COUNT, 0] = -2  # half of the positive slices
    adaptation, test = fit_adaptation(adapter, bags), predict(create_bags(200, seed=1))
    changes = (test.add_correction(adaptation.correction).mean - test.mean)[test.slice_labels == 0]
    assert np.quantile(changes, 0.95) < 0.1


def test_the_adapted_gp_computes_what_was_validated_after_each_of_two_adaptations(adapter):
    gp, test = create_gp(), create_bags(20, seed=3)
    for latent_shift in (1.5, -1.5):
        bags = create_bags(12, latent_shift)
        adaptation = adapter.fit_adaptation(create_records(bags), LatentBags.from_gp(gp, bags))
        expected = ndtr(adaptation.adjust_predictions(LatentBags.from_gp(gp, test)).probits)
        restored = build_module(adaptation.update_gp(gp).gp)
        restored.load_state_dict(gp.state_dict())
        np.testing.assert_allclose(predict_probabilities(restored, test.features), expected, atol=1e-3)


def test_labels_that_contradict_the_replay_buffer_get_less_weight(adapter):
    bags = create_bags(200)
    features = bags.features[(bags.slice_labels == 0) & (np.abs(bags.features[:, 1]) > 1)]
    labels = (features[:, 1] > 0).astype(int)  # A whole region of normal slices is labeled positive.
    site, replay = predict(Bags(features, np.arange(len(labels)), labels, labels)), adapter.replay
    guarded = adapter.select_replay_weight(site)
    adapted = guarded.fit_adaptation(create_records(site), site).adjust_predictions(replay)
    assert guarded.replay_weight > REPLAY_WEIGHTS[0]
    before, after = (compute_auc(replay.slice_labels, bags.probits) for bags in (replay, adapted))
    assert before - after <= MAX_AUC_LOSS


def test_the_threshold_stays_below_a_subtle_positive_that_the_base_model_detects():
    bags = create_bags(30, latent_shift=2.5)
    bags.features[:SLICE_COUNT, 0] = 0.3  # a positive scan below every negative one
    site = predict(bags)
    assert select_thresholds(SPEC, site, base_detected_count=15).threshold <= site.scan_probabilities[0]
    assert select_thresholds(SPEC, site, base_detected_count=14).threshold > site.scan_probabilities[0]


def test_the_threshold_does_not_rise_on_few_positives():
    few, enough = (predict(create_bags(2 * count, 2.5)) for count in (MIN_POSITIVE_COUNT - 1, MIN_POSITIVE_COUNT))
    assert select_thresholds(SPEC, few, 0).threshold == pytest.approx(0.5)
    assert select_thresholds(SPEC, enough, 0).threshold > 0.9


def test_the_smallest_data_set_can_be_cross_validated(adapter):
    bags = create_bags(2)  # what remains of 2 patients of each class, without a fold
    adaptation = adapter.fit_adaptation(create_records(bags), site := predict(bags))
    assert count_errors(adaptation.spec, adaptation.adjust_predictions(site)) == 0


def test_inverted_labels_are_refused_for_all_scans_for_one_source_and_for_slices():
    bags = create_bags(60)
    records = create_records(bags, "good")[:40] + create_records(bags, "bad")[40:]
    require_plausible_labels(records, predict(bags))
    unlabeled = np.full(len(bags.features), UNKNOWN)
    reversed_slices = bags.slice_labels.reshape(-1, SLICE_COUNT)[:, ::-1].ravel()
    for message, changes in {
        "The labels look inverted": {"bag_labels": 1 - bags.bag_labels, "slice_labels": unlabeled},
        "scan labels of bad": {"bag_labels": bags.bag_labels ^ (np.arange(60) >= 40), "slice_labels": unlabeled},
        "slice labels": {"slice_labels": reversed_slices},
    }.items():
        with pytest.raises(DataError, match=message):
            require_plausible_labels(records, predict(replace(bags, **changes)))
