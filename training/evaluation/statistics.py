"""95% confidence intervals and paired tests. Where given, `patients` is each row's patient id."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import brentq

from .metrics import compute_auc

QUANTILES = (0.025, 0.975)
Z_SCORE = float(stats.norm.ppf(QUANTILES[1]))
RESAMPLE_COUNT = 1000
MIN_BOOTSTRAP_PATIENTS = 5


class Estimate(NamedTuple):
    """A value and its 95% confidence interval. NaN stands for what the data cannot estimate."""

    value: float
    low: float = np.nan
    high: float = np.nan


class AucComparison(NamedTuple):
    difference: Estimate  # second minus first
    z_score: float  # NaN if the difference has no variance

    @property
    def p_value(self) -> float:
        """Two-sided."""
        return float(2 * stats.norm.sf(abs(self.z_score)))


def compute_proportion_interval(success_count: float, total_count: float) -> Estimate:
    """Return `success_count` / `total_count` with its exact (Clopper-Pearson) interval."""
    if not total_count:
        return Estimate(np.nan)
    failure_count = total_count - success_count
    low = stats.beta.ppf(QUANTILES[0], success_count, failure_count + 1) if success_count else 0
    high = stats.beta.ppf(QUANTILES[1], success_count + 1, failure_count) if failure_count else 1
    return Estimate(float(success_count / total_count), float(low), float(high))


def compute_clustered_proportion(successes: np.ndarray, patients: np.ndarray) -> Estimate:
    """Return the mean of bool `successes`, with the exact interval at the effective sample size.

    This is Korn and Graubard's method. With one row for each patient it equals `compute_proportion_interval`.
    """
    if not len(successes):
        return Estimate(np.nan)
    proportion = float(np.mean(successes))
    residuals = np.bincount(np.unique(patients, return_inverse=True)[1], successes - proportion)
    variance = np.sum(residuals**2) / len(successes) ** 2
    effective_count: float = len(residuals)
    if not np.allclose(residuals, 0):
        effective_count = min(len(successes), proportion * (1 - proportion) / variance)
    return compute_proportion_interval(proportion * effective_count, effective_count)._replace(value=proportion)


def compute_predictive_values(
    sensitivity: Estimate, specificity: Estimate, prevalence: float
) -> tuple[Estimate, Estimate]:
    """Return PPV and NPV at `prevalence` by Bayes' rule. Each limit takes both inputs at that same limit."""
    true_positives, true_negatives = np.array(sensitivity) * prevalence, np.array(specificity) * (1 - prevalence)
    false_negatives, false_positives = prevalence - true_positives, 1 - prevalence - true_negatives
    with np.errstate(invalid="ignore"):
        ppv = true_positives / (true_positives + false_positives)
        npv = true_negatives / (true_negatives + false_negatives)
    return Estimate(*ppv.tolist()), Estimate(*npv.tolist())


def compute_bootstrap_interval(
    metric: Callable[[np.ndarray], float], patients: np.ndarray, resample_count: int = RESAMPLE_COUNT
) -> Estimate:
    """Return `metric` of all rows, with a percentile interval from resampling patients.

    There is no interval if there are too few patients, or if it would have no width.

    Args:
        metric: Takes row indices, and may return NaN for a sample on which it is undefined.
        patients: (rows,) ids.
        resample_count: The number of bootstrap samples.
    """
    unique_patients, patient_indices = np.unique(patients, return_inverse=True)
    patient_count, rows, rng = len(unique_patients), np.arange(len(patients)), np.random.default_rng(0)
    value = float(metric(rows))
    if patient_count < MIN_BOOTSTRAP_PATIENTS or np.isnan(value):
        return Estimate(value)
    draws = (rng.integers(patient_count, size=patient_count) for _ in range(resample_count))
    samples = (np.repeat(rows, np.bincount(draw, minlength=patient_count)[patient_indices]) for draw in draws)
    with np.errstate(all="ignore"):
        low, high = np.nanquantile([metric(sample) for sample in samples], QUANTILES).tolist()
    return Estimate(value) if np.isclose(low, high) else Estimate(value, low, high)


def compute_auc_interval(
    labels: np.ndarray, scores: np.ndarray, patients: np.ndarray | None = None, resample_count: int = RESAMPLE_COUNT
) -> Estimate:
    """Return the AUC with the union of the bootstrap interval and Newcombe's score interval.

    The bootstrap accounts for patients with several rows. The score interval keeps its width near an AUC of 1.
    """
    labels, scores = np.asarray(labels), np.asarray(scores)
    patients = np.arange(len(labels)) if patients is None else np.asarray(patients)
    auc, low, high = compute_bootstrap_interval(
        lambda rows: compute_auc(labels[rows], scores[rows]), patients, resample_count
    )
    if np.isnan(auc):
        return Estimate(auc)
    units = patients if np.isnan(low) else np.arange(len(labels))  # Without a bootstrap, only patients count.
    class_counts = [len(np.unique(units[labels == label])) for label in (0, 1)]
    score_low = _compute_auc_lower_limit(auc, *class_counts)
    score_high = 1 - _compute_auc_lower_limit(1 - auc, *class_counts)
    return Estimate(auc, float(np.fmin(low, score_low)), float(np.fmax(high, score_high)))


def compare_aucs(labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> AucComparison:
    """Compare the scores `first` and `second` of the same independent rows by DeLong's test."""
    difference = compute_auc(labels, second) - compute_auc(labels, first)
    variance = 0.0
    for is_member in (labels == 1, labels == 0):
        if is_member.sum() < 2:
            return AucComparison(Estimate(difference), np.nan)
        # The number of rows of the other class below each row, with ties counted as a half.
        first_counts, second_counts = (
            stats.rankdata(scores)[is_member] - stats.rankdata(scores[is_member]) for scores in (first, second)
        )
        variance += np.var((second_counts - first_counts) / (~is_member).sum(), ddof=1) / is_member.sum()
    if np.isclose(standard_error := float(np.sqrt(variance)), 0):
        return AucComparison(Estimate(difference), np.nan)
    margin = Z_SCORE * standard_error
    return AucComparison(Estimate(difference, difference - margin, difference + margin), difference / standard_error)


def compute_delong_test(labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Return the one-sided p-value for `second` having the larger AUC, as in Teneggi 2024."""
    return float(stats.norm.sf(compare_aucs(labels, first, second).z_score))


def compute_mcnemar_test(first: np.ndarray, second: np.ndarray) -> float:
    """Return the exact two-sided p-value for equal rates of the paired bool outcomes `first` and `second`."""
    discordant_count = int(np.sum(first != second))
    return float(stats.binomtest(int(np.sum(first & ~second)), discordant_count).pvalue) if discordant_count else 1.0


def compute_icc(first: np.ndarray, second: np.ndarray) -> Estimate:
    """Return the intraclass correlation ICC(A,1) of paired measurements: two-way, absolute agreement, single rater."""
    values = np.column_stack([first, second]).astype(float)
    n = len(values)
    if n < 3 or not values.var():
        return Estimate(np.nan)
    # Mean squares of the two-way analysis of variance, and McGraw and Wong's F interval, for two raters.
    ms_rows, ms_columns = 2 * values.mean(axis=1).var(ddof=1), n * values.mean(axis=0).var(ddof=1)
    ms_error = np.diff(values).var(ddof=1) / 2
    icc = float((ms_rows - ms_error) / (ms_rows + ms_error + 2 * (ms_columns - ms_error) / n))
    if np.isclose(icc, 1, rtol=0, atol=1e-12):
        return Estimate(icc)
    ratio = 2 * icc / (n * (1 - icc))
    column_term, error_term = ratio * ms_columns, (1 + ratio * (n - 1)) * ms_error
    degrees = (column_term + error_term) ** 2 / (column_term**2 + error_term**2 / (n - 1))
    f_values = stats.f.ppf(QUANTILES[::-1], n - 1, degrees)
    limits = n * (ms_rows - f_values * ms_error) / (f_values * (2 * ms_columns + (n - 2) * ms_error) + n * ms_rows)
    return Estimate(icc, *limits.tolist())


def _compute_auc_lower_limit(auc: float, negative_count: int, positive_count: int) -> float:
    """Solve for the AUC that lies Z_SCORE of its own standard errors (Hanley and McNeil) below `auc`."""

    def compute_excess(theta: float) -> float:
        inflation = 1 + ((negative_count + positive_count) / 2 - 1) * ((1 - theta) / (2 - theta) + theta / (1 + theta))
        return auc - theta - Z_SCORE * np.sqrt(theta * (1 - theta) * inflation / (negative_count * positive_count))

    return float(brentq(compute_excess, 0, min(auc, 1 - 1e-12))) if auc else 0.0
