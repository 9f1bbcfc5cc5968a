"""Predictions reduced to estimates and to tables of text."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from natsort import natsorted

from napari_dgpmil.detection import Status

from ..data.tables import parse_number
from .metrics import compute_auc, compute_average_precision, compute_calibration_error
from .predictions import VERDICTS
from .statistics import (
    Z_SCORE,
    Estimate,
    compare_aucs,
    compute_auc_interval,
    compute_bootstrap_interval,
    compute_clustered_proportion,
    compute_icc,
    compute_mcnemar_test,
    compute_predictive_values,
)

MAX_DISTINCT_NUMBERS = 10  # a numeric column with more distinct values is grouped into quartiles
NOT_AVAILABLE = "n/a"


def select_assessed(scans: pd.DataFrame) -> pd.DataFrame:
    """Return the assessed rows of `Predictions.scans`, with the verdict in a bool column `flagged` as slices have."""
    return scans.assign(flagged=scans.status == Status.ICH_SUSPECTED)[scans.status != Status.NOT_ASSESSED]


def compute_operating_point(rows: pd.DataFrame, prevalence: float | None = None) -> dict[str, Estimate]:
    """Return sensitivity, specificity, PPV and NPV.

    Args:
        rows: Scans or slices, with the columns label, flagged and patient.
        prevalence: For PPV and NPV; None uses that of `rows`.
    """
    is_positive, is_flagged = rows.label.to_numpy() == 1, rows.flagged.to_numpy(bool)
    is_correct, patients = is_positive == is_flagged, pd.factorize(rows.patient)[0]
    sensitivity, specificity, ppv, npv = (
        compute_clustered_proportion(is_correct[selection], patients[selection])
        for selection in (is_positive, ~is_positive, is_flagged, ~is_flagged)
    )
    if prevalence is not None:
        ppv, npv = compute_predictive_values(sensitivity, specificity, prevalence)
    return {"Sensitivity": sensitivity, "Specificity": specificity, "PPV": ppv, "NPV": npv}


def compute_metrics(rows: pd.DataFrame, prevalence: float | None = None) -> dict[str, Estimate]:
    """Return `compute_operating_point(rows, prevalence)` and the metrics of the column probability."""
    labels, scores, patients = rows.label.to_numpy(int), rows.probability.to_numpy(float), rows.patient.to_numpy(str)
    return {
        "AUC-ROC": compute_auc_interval(labels, scores, patients),
        "AUC-PR": compute_bootstrap_interval(lambda i: compute_average_precision(labels[i], scores[i]), patients),
        **compute_operating_point(rows, prevalence),
        "Calibration error": compute_bootstrap_interval(
            lambda i: compute_calibration_error(labels[i], scores[i]), patients
        ),
    }


def select_volumes(scans: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, str]:
    """Return the true and predicted lesion volumes and their unit: mL, or voxels if a scan has no voxel size."""
    outlined = scans.dropna(subset="true_voxel_count")
    if outlined.true_volume_ml.notna().all():
        return outlined.true_volume_ml.to_numpy(float), outlined.volume_ml.to_numpy(float), "mL"
    return outlined.true_voxel_count.to_numpy(float), outlined.voxel_count.to_numpy(float), "voxels"


def compute_mask_metrics(scans: pd.DataFrame) -> dict[str, Estimate]:
    """Return Dice and volume agreement over the `scans` with an outlined lesion; nothing if there are none."""
    outlined = scans.dropna(subset="dice")
    if outlined.empty:
        return {}
    dice = outlined.dice.to_numpy(float)
    metrics = {"Mean Dice": compute_bootstrap_interval(lambda i: dice[i].mean(), outlined.patient.to_numpy(str))}
    true_volumes, volumes, unit = select_volumes(scans)
    if len(differences := volumes - true_volumes) > 1:
        patients, margin = scans.patient[scans.true_voxel_count.notna()], Z_SCORE * differences.std(ddof=1)
        metrics |= {
            "Volume ICC": compute_icc(true_volumes, volumes),
            f"Volume bias ({unit})": compute_bootstrap_interval(
                lambda i: differences[i].mean(), patients.to_numpy(str)
            ),
            f"Lower limit of agreement ({unit})": Estimate(differences.mean() - margin),
            f"Upper limit of agreement ({unit})": Estimate(differences.mean() + margin),
        }
    return metrics


def format_estimate(estimate: Estimate) -> str:
    """Return text such as "0.900 (0.555–0.997)", without the parts that are NaN."""
    if np.isnan(estimate.value):
        return NOT_AVAILABLE
    value, low, high = (f"{number:z,.{3 if np.nanmax(np.abs(estimate)) < 100 else 0}f}" for number in estimate)
    if np.isnan([estimate.low, estimate.high]).any():
        return value
    return f"{value} ({low} to {high})" if estimate.low < 0 else f"{value} ({low}–{high})"


def build_metric_table(metrics: Mapping[str, Estimate]) -> pd.DataFrame:
    """Return a row of text for each of `metrics`."""
    return pd.DataFrame({"Metric": list(metrics), "Value (95% CI)": map(format_estimate, metrics.values())})


def build_confusion_table(scans: pd.DataFrame) -> pd.DataFrame:
    """Return the 2×2 table of `scans`, with the uncertain verdicts in each cell and a column for those not assessed."""
    rows = []
    for label, name in ((1, "Positive"), (0, "Negative")):
        cells = {"Label": name}
        for status, verdict in VERDICTS.items():
            uncertain = scans.uncertain[(scans.label == label) & (scans.status == status)]
            cells[verdict] = f"{len(uncertain):,}" + (f" ({uncertain.sum():,} Uncertain)" if uncertain.any() else "")
        rows.append(cells)
    return pd.DataFrame(rows)


def build_threshold_table(
    scans: pd.DataFrame, thresholds: Mapping[float, str], prevalence: float | None
) -> pd.DataFrame:
    """Return the operating points of `scans` at `thresholds` (value -> name), with PPV and NPV at `prevalence`."""
    assessed, rows = select_assessed(scans), []
    for threshold, name in sorted(thresholds.items()):
        table = assessed.assign(flagged=assessed.probability >= threshold)
        error_labels = table.label[table.flagged != table.label.astype(bool)]
        rows.append({
            "Threshold": f"{threshold:.4g} ({name})" if name else f"{threshold:g}",
            **{key: format_estimate(value) for key, value in compute_operating_point(table, prevalence).items()},
            "FN": (error_labels == 1).sum(),
            "FP": (error_labels == 0).sum(),
            "Uncertain": ((table.low < threshold) & (threshold <= table.high)).sum(),
        })  # fmt: skip
    return pd.DataFrame(rows)


def build_group_table(scans: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """Return the results of `scans` for each distinct text in `values`, or for each quartile of a measurement."""
    numbers, rows = values[values != ""].map(parse_number), []
    groups = values.astype(pd.CategoricalDtype(natsorted(set(values))))
    if numbers.notna().all() and numbers.nunique() > MAX_DISTINCT_NUMBERS:
        quartiles = numbers.groupby(pd.qcut(numbers, 4, duplicates="drop"))
        names = quartiles.transform("min").map("{:g} to ".format) + quartiles.transform("max").map("{:g}".format)
        order = ["", *names[numbers.sort_values().index].unique()]
        groups = names.reindex(values.index, fill_value="").astype(pd.CategoricalDtype(order))
    for value, group in scans.groupby(groups):
        assessed = select_assessed(group)
        metrics = compute_operating_point(assessed)
        auc = compute_auc_interval(assessed.label, assessed.probability, assessed.patient.to_numpy(str))
        rows.append({
            values.name: value or "(empty)",
            "Scans": len(group),
            "Positive": group.label.sum(),
            "Not assessed": len(group) - len(assessed),
            "Uncertain": group.uncertain.sum(),
            "Sensitivity": format_estimate(metrics["Sensitivity"]),
            "Specificity": format_estimate(metrics["Specificity"]),
            "AUC-ROC": format_estimate(auc),
        })  # fmt: skip
        if scans.dice.notna().any():
            rows[-1]["Mean Dice"] = format_estimate(Estimate(group.dice.astype(float).mean()))
    return pd.DataFrame(rows)


def build_paired_table(baseline_scans: pd.DataFrame, scans: pd.DataFrame) -> pd.DataFrame:
    """Return paired tests of two models' `Predictions.scans`, on the scans that both assessed."""
    first, second = select_assessed(baseline_scans).align(select_assessed(scans), join="inner", axis=0)
    labels, patients = first.label.to_numpy(int), first.patient.to_numpy(str)
    scores = [table.probability.to_numpy(float) for table in (first, second)]
    comparison = compare_aucs(labels, *scores)
    old, new = (compute_auc_interval(labels, values, patients) for values in scores)
    rows = [("AUC-ROC", old, new, comparison.difference, comparison.p_value, "DeLong")]
    for name, label in (("Sensitivity", 1), ("Specificity", 0)):
        old, new = (compute_operating_point(table)[name] for table in (first, second))
        p_value = compute_mcnemar_test(*(table.flagged[labels == label].to_numpy(bool) for table in (first, second)))
        rows.append((name, old, new, Estimate(new.value - old.value), p_value, "McNemar"))
    return pd.DataFrame(
        [
            (name, *map(format_estimate, estimates), NOT_AVAILABLE if np.isnan(p_value) else f"{p_value:.2g}", test)
            for name, *estimates, p_value, test in rows
        ],
        columns=["Metric", "Baseline", "Model", "Difference", "p", "Test"],
    )


def summarize_scans(scans: pd.DataFrame) -> dict[str, str]:
    """Return a short summary from the columns label, probability, status and optionally uncertain of `scans`."""
    assessed = select_assessed(scans)
    positive, negative = (scans.status[scans.label == label] for label in (1, 0))
    brier_score = ((assessed.probability - assessed.label) ** 2).mean()
    return {
        "Sensitivity": f"{(positive == Status.ICH_SUSPECTED).sum()} of {len(positive)}",
        "Specificity": f"{(negative == Status.NO_ICH_FOUND).sum()} of {len(negative)}",
        **({"Uncertain": str(scans.uncertain.sum())} if "uncertain" in scans else {}),
        "Not assessed": str(len(scans) - len(assessed)),
        "Scan AUC": format_estimate(Estimate(compute_auc(assessed.label, assessed.probability))),
        "Brier score (lower is better)": format_estimate(Estimate(brier_score)),
    }
