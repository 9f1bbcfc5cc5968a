"""Metrics, confidence intervals and paired tests, against worked cases and reference implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm
from sklearn.metrics import average_precision_score, roc_auc_score

from napari_dgpmil_training.evaluation.metrics import (
    compute_auc,
    compute_average_precision,
    compute_calibration_error,
    compute_roc_threshold,
)
from napari_dgpmil_training.evaluation.statistics import (
    Estimate,
    compare_aucs,
    compute_auc_interval,
    compute_bootstrap_interval,
    compute_clustered_proportion,
    compute_delong_test,
    compute_icc,
    compute_mcnemar_test,
    compute_predictive_values,
    compute_proportion_interval,
)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 5))))
def test_areas_match_scikit_learn_with_ties(rows):
    labels, scores = np.array([(0, 2), (1, 3), *rows]).T
    assert compute_auc(labels, scores) == pytest.approx(roc_auc_score(labels, scores))
    assert compute_average_precision(labels, scores) == pytest.approx(average_precision_score(labels, scores))


def test_calibration_error_and_thresholds_match_a_worked_case():
    labels, scores = np.array([0, 0, 0, 1, 0, 1, 1]), np.array([0.05, 0.05, 0.25, 0.25, 0.55, 0.65, 0.95])
    assert compute_calibration_error(labels, scores) == pytest.approx((0.1 + 0.5 + 0.55 + 0.35 + 0.05) / 7)
    assert compute_roc_threshold(labels, scores, "youden") == compute_roc_threshold(labels, scores, "distance") == 0.65


@given(st.lists(st.booleans(), min_size=1, max_size=40))
def test_proportion_of_independent_rows_has_the_exact_interval(successes):
    expected = (np.mean(successes), *binomtest(sum(successes), len(successes)).proportion_ci(method="exact"))
    assert compute_proportion_interval(sum(successes), len(successes)) == pytest.approx(expected)
    assert compute_clustered_proportion(np.array(successes), np.arange(len(successes))) == pytest.approx(expected)


@pytest.mark.parametrize("successes", [[True, True], [True, False, True, True]])
def test_repeating_a_patients_rows_does_not_narrow_the_interval(successes):
    estimate = compute_clustered_proportion(np.repeat(successes, 30), np.repeat(np.arange(len(successes)), 30))
    assert estimate == pytest.approx(compute_proportion_interval(sum(successes), len(successes)))


def test_predictive_values_follow_bayes_rule():
    ppv, npv = compute_predictive_values(Estimate(0.9, 0.8, 1.0), Estimate(0.8, 0.7, 0.9), prevalence=0.1)
    assert ppv == pytest.approx((9 / 27, 8 / 35, 10 / 19)) and npv == pytest.approx((72 / 73, 63 / 65, 1))


def test_bootstrap_gives_no_interval_without_width_or_patients():
    values = np.arange(20.0)
    assert np.isnan(compute_bootstrap_interval(lambda rows: 1.0, np.arange(20))[1:]).all()
    assert np.isnan(compute_bootstrap_interval(lambda rows: values[rows].mean(), np.arange(20) % 2)[1:]).all()
    estimate = compute_bootstrap_interval(lambda rows: values[rows].mean(), np.arange(20))
    assert estimate == pytest.approx(9.5 + np.array([0, -1.96, 1.96]) * values.std() / 20**0.5, abs=0.3)


def test_perfect_auc_has_an_interval_that_narrows_with_patients_only():
    def compute_lower_limit(row_count, patient_count):
        labels = np.arange(row_count) % 2
        return compute_auc_interval(labels, labels, np.arange(row_count) % patient_count, resample_count=50).low

    assert compute_lower_limit(4, 4) == compute_lower_limit(100, 4) < 0.5 < compute_lower_limit(100, 100) < 0.99


def test_auc_interval_covers_the_true_value():
    rng, labels, true_auc = np.random.default_rng(0), np.arange(24) % 2, 0.95
    shift = norm.ppf(true_auc) * 2**0.5
    estimates = [compute_auc_interval(labels, rng.normal(shift * labels), resample_count=20) for _ in range(100)]
    assert np.mean([low <= true_auc <= high for _, low, high in estimates]) >= 0.93


def test_delong_matches_the_pairwise_definition():
    rng, labels = np.random.default_rng(0), np.arange(60) % 3 // 2
    first, second = rng.normal(labels).round(1), rng.normal(2 * labels).round(1)
    gains = np.subtract(*(np.sign(s[labels == 1, None] - s[labels == 0]) / 2 for s in (second, first)))
    z_score = gains.mean() / np.sqrt(sum(m.var(ddof=1) / len(m) for m in (gains.mean(axis=0), gains.mean(axis=1))))
    comparison = compare_aucs(labels, first, second)
    assert (comparison.difference.value, comparison.p_value) == pytest.approx((gains.mean(), 2 * norm.sf(z_score)))
    assert compute_delong_test(labels, first, second) == pytest.approx(norm.sf(z_score))
    assert np.isnan(compare_aucs(labels, first, first).p_value)


def test_mcnemar_counts_only_discordant_pairs():
    first = np.arange(20) < 15
    assert compute_mcnemar_test(first, np.arange(20) < 10) == pytest.approx(2 / 2**5)
    assert compute_mcnemar_test(first, first) == 1


def test_icc_matches_a_worked_case_and_penalizes_bias():
    first, second = np.array([1, 3, 4, 6, 8]), np.array([2, 2, 4, 7, 9])
    values = np.column_stack([first, second])
    residuals = values - values.mean(axis=0) - values.mean(axis=1, keepdims=True) + values.mean()
    ms_rows, ms_columns, ms_error = 2 * values.mean(axis=1).var(ddof=1), 0.4, (residuals**2).sum() / 4
    value, low, high = compute_icc(first, second)
    assert value == pytest.approx((ms_rows - ms_error) / (ms_rows + ms_error + 2 * (ms_columns - ms_error) / 5))
    assert 0.5 < low < value < high < 1
    assert compute_icc(first, second + 5).value < 0.5
