"""The report's tables, from predictions whose right values are known."""

import numpy as np
import pandas as pd
import pytest

from napari_dgpmil_training.evaluation.predictions import SCAN_COLUMNS
from napari_dgpmil_training.evaluation.summaries import (
    build_confusion_table,
    build_group_table,
    build_paired_table,
    build_threshold_table,
    compute_mask_metrics,
    compute_operating_point,
    format_estimate,
    select_assessed,
)


def create_scans(labels, probabilities, **columns):
    probabilities = np.array(probabilities, float)
    status = np.select([probabilities >= 0.5, probabilities < 0.5], ["ich_suspected", "no_ich_found"], "not_assessed")
    values = {"label": labels, "probability": probabilities, "low": probabilities - 0.15, "high": probabilities + 0.15}
    values |= {"status": status, "uncertain": abs(probabilities - 0.5) < 0.15, "patient": range(len(labels))}
    return pd.DataFrame(values | columns).reindex(columns=SCAN_COLUMNS)


@pytest.fixture
def scans():
    return create_scans([1, 1, 1, 1, 0, 0, 0, 0], [0.9, 0.8, 0.4, np.nan, 0.7, 0.3, 0.2, 0.1])


def test_confusion_table_accounts_for_every_scan(scans):
    assert build_confusion_table(scans).to_numpy().tolist() == [
        ["Positive", "2", "1 (1 Uncertain)", "1"],
        ["Negative", "1", "3", "0"],
    ]


def test_operating_point_at_the_sample_and_at_a_stated_prevalence(scans):
    def compute_values(prevalence):
        return [estimate.value for estimate in compute_operating_point(select_assessed(scans), prevalence).values()]

    assert compute_values(None) == pytest.approx([2 / 3, 3 / 4, 2 / 3, 3 / 4])
    assert compute_values(0.5) == pytest.approx([2 / 3, 3 / 4, 8 / 11, 9 / 13])


def test_two_of_two_has_a_wide_interval(scans):
    metrics = compute_operating_point(select_assessed(scans[:2]))
    assert format_estimate(metrics["Sensitivity"]) == "1.000 (0.158–1.000)"
    assert format_estimate(metrics["Specificity"]) == "n/a"


def test_threshold_table_counts_errors(scans):
    table = build_threshold_table(scans, {0.75: "", 0.3: "sensitive"}, None)
    assert table[["Threshold", "FN", "FP"]].to_numpy().tolist() == [["0.3 (sensitive)", 0, 2], ["0.75", 1, 0]]


def test_group_table_keeps_empty_values_and_single_class_groups(scans):
    table = build_group_table(scans, pd.Series(["a10", "a10", "a9", "", "a9", "a9", "a9", "a9"], name="site"))
    assert table[["site", "Scans", "Not assessed"]].to_numpy().tolist() == [
        ["(empty)", 1, 1],
        ["a9", 5, 0],
        ["a10", 2, 0],
    ]
    assert table["AUC-ROC"].str[:5].tolist() == ["n/a", "0.750", "n/a"]


def test_measurements_are_grouped_into_quartiles():
    ages = pd.Series([*map(str, range(16, 0, -1)), ""], name="age")
    table = build_group_table(create_scans([1] * 17, [0.9] * 17), ages)
    assert dict(zip(table.age, table.Scans, strict=True)) == {
        "(empty)": 1, "1 to 4": 4, "5 to 8": 4, "9 to 12": 4, "13 to 16": 4,
    }  # fmt: skip


def test_paired_table_uses_the_scans_that_both_models_assessed(scans):
    baseline = create_scans(scans.label, [0.2, 0.8, 0.4, 0.9, np.nan, 0.3, 0.6, 0.1])
    auc, sensitivity, _ = build_paired_table(baseline, scans).to_dict("records")
    assert (auc["Baseline"][:5], auc["Model"][:5], auc["Difference"][:5]) == ("0.667", "1.000", "0.333")
    assert (sensitivity["Difference"], sensitivity["p"]) == ("0.333", "1")


def test_mask_metrics_count_a_miss_as_zero_and_fall_back_to_voxels():
    columns = {
        "dice": [0.9, 0.6, 0, np.nan],
        "voxel_count": [100, 40, 0, np.nan],
        "true_voxel_count": [90, 60, 20, None],
    }
    metrics = compute_mask_metrics(create_scans([1, 1, 1, 0], [0.9, 0.9, 0.1, 0.1], **columns))
    assert (metrics["Mean Dice"].value, metrics["Volume bias (voxels)"].value) == pytest.approx((0.5, -10))
