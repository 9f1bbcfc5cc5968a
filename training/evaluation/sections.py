"""The sections of the evaluation report."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from napari_dgpmil.detection import Status, format_interval, format_probability
from napari_dgpmil.detection.figures import create_slice_image, encode_image_uri, render_slice
from napari_dgpmil.reports.page import Section, encode_figure_uri

from ..data.records import ScanRecord
from .plots import plot_classification, plot_volume_agreement
from .predictions import RecordDetector
from .statistics import Estimate
from .summaries import (
    build_confusion_table,
    build_metric_table,
    build_paired_table,
    build_threshold_table,
    select_assessed,
    select_volumes,
)

THRESHOLD_GRID = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)
MAX_LISTED_SCANS = 100  # in a table of the report; scans.csv has them all
MAX_KEY_SLICES = 12  # for each kind of error


def format_table_rows(table: pd.DataFrame) -> list[list[str]]:
    """Return the header and then the rows of `table`, as text."""
    return [list(map(str, row)) for row in (table.columns, *table.to_numpy())]


def build_verdict_section(scans: pd.DataFrame, description: Sequence[str]) -> Section:
    """Return the 2×2 table of `scans` below the paragraphs in `description` and the threshold that was applied."""
    assessed = select_assessed(scans)
    paragraphs = [
        *description,
        f"{len(scans):,} scans of {scans.patient.nunique():,} patients; {len(scans) - len(assessed):,} not assessed.",
    ]
    if thresholds := sorted({f"{threshold:.3f}" for threshold in assessed.threshold}):
        span = thresholds[0] if len(thresholds) == 1 else f"{thresholds[0]} to {thresholds[-1]}, by scan length"
        paragraphs.append(f"Threshold: {span}.")
    return Section("Verdicts", paragraphs, format_table_rows(build_confusion_table(scans)))


def build_metric_section(
    title: str, rows: pd.DataFrame, metrics: Mapping[str, Estimate], prevalence: float | None
) -> Section:
    """Return `metrics` and the curves of `rows`, which are as in `compute_metrics(rows, prevalence)`."""
    labels, images = rows.label.to_numpy(int), []
    paragraph = (
        f"{labels.sum():,} of {len(rows):,} labelled and assessed {title.lower()} are positive. "
        f"PPV and NPV are for a prevalence of {labels.mean() if prevalence is None else prevalence:.1%}."
    )
    if len(set(labels)) == 2:
        figure = plot_classification(labels, rows.probability.to_numpy(float), rows.flagged.to_numpy(bool))
        images.append(encode_figure_uri(figure))
    return Section(title, [paragraph], format_table_rows(build_metric_table(metrics)), images)


def build_threshold_section(scans: pd.DataFrame, presets: Mapping[str, float], prevalence: float | None) -> Section:
    """Return the operating points of `scans` over THRESHOLD_GRID and the model's `presets`."""
    thresholds = dict.fromkeys(THRESHOLD_GRID, "") | {value: name for name, value in presets.items()}
    if len(applied := select_assessed(scans).threshold.unique()) == 1:
        thresholds[applied[0]] = thresholds.get(applied[0]) or "applied"
    paragraph = (
        "Each row applies one threshold to every assessed scan; a preset shows its value for a whole head. FN and FP "
        "count false negatives and false positives, and PPV and NPV use the prevalence stated above. A threshold "
        "chosen from this table is fitted to these scans, so validate it on other patients."
    )
    return Section("Thresholds", [paragraph], format_table_rows(build_threshold_table(scans, thresholds, prevalence)))


def build_mask_section(scans: pd.DataFrame, metrics: Mapping[str, Estimate]) -> Section:
    """Return `metrics`, from `compute_mask_metrics(scans)`, with the plots of volume agreement."""
    true_volumes, volumes, unit = select_volumes(scans)
    paragraph = (
        f"{scans.dice.count():,} assessed scans have an outlined lesion, and {len(volumes):,} are annotated on every "
        "slice, as volumes require. A missed lesion has a Dice and a volume of 0."
    )
    images = [encode_figure_uri(plot_volume_agreement(true_volumes, volumes, unit))] if len(volumes) > 1 else []
    return Section("Masks", [paragraph], format_table_rows(build_metric_table(metrics)), images)


def build_comparison_section(baseline_scans: pd.DataFrame, scans: pd.DataFrame, baseline_label: str) -> Section:
    """Return the paired tests of `scans` against `baseline_scans`, which come from the model `baseline_label`."""
    is_assessed = (baseline_scans.status != Status.NOT_ASSESSED) & (scans.status != Status.NOT_ASSESSED)
    paragraphs = [
        f"Baseline: {baseline_label}, at its own default threshold. Both models assessed {is_assessed.sum():,} of "
        f"{len(scans):,} scans. Uncertain verdicts: {baseline_scans.uncertain.sum():,} by the baseline, "
        f"{scans.uncertain.sum():,} by the model. The tests are paired and two-sided."
    ]
    if scans.patient[is_assessed].duplicated().any():
        paragraphs.append("Some patients have several scans. The tests treat them as independent, which understates p.")
    return Section("Comparison", paragraphs, format_table_rows(build_paired_table(baseline_scans, scans)))


def build_error_section(
    scans: pd.DataFrame, label: int, records: Sequence[ScanRecord], detector: RecordDetector
) -> Section:
    """Return the misclassified scans with `label`, most confident first, and their key slices.

    Args:
        scans: `Predictions.scans`.
        label: 1 for the false negatives, 0 for the false positives.
        records: Those of `scans`, or empty for a feature table, which has no images.
        detector: Assesses the first MAX_KEY_SLICES errors again, so that no pixels need to be kept in memory.
    """
    assessed = select_assessed(scans)
    errors = assessed[(assessed.label == label) & (assessed.flagged != bool(label))]
    errors = errors.sort_values("probability", ascending=bool(label), kind="stable")
    table = [["#", "Scan", "Verdict", "Probability (90% interval)" if records else "Probability"]]
    for number, row in enumerate(errors[:MAX_LISTED_SCANS].itertuples(), start=1):
        verdict = row.verdict + " (Uncertain)" * row.uncertain
        probability = (
            format_interval(row.probability, row.low, row.high) if records else format_probability(row.probability)
        )
        table.append([str(number), row.scan, verdict, probability])
    indices = errors.index[: MAX_KEY_SLICES if records else 0]
    images = [_encode_error(detector, records[index], f"#{number}") for number, index in enumerate(indices, start=1)]
    title = "False negatives" if label else "False positives"
    paragraphs = [_describe_list(len(errors))]
    if images:
        outline = "the annotated lesion, if there is a mask" if label else "the model's lesions"
        paragraphs.append(f"Key slices of the first {len(images)}, with their probability. Outlines show {outline}.")
    return Section(title, paragraphs, table if len(errors) else [], list(filter(None, images)))


def build_not_assessed_section(scans: pd.DataFrame) -> Section:
    """Return the reason for each of `scans` that was not assessed."""
    table = scans.loc[scans.status == Status.NOT_ASSESSED, ["scan", "label", "reason"]].rename(columns=str.title)
    paragraphs = [_describe_list(len(table)), "No metric includes them, so a missed hemorrhage may be among them."]
    return Section("Not assessed", paragraphs, format_table_rows(table[:MAX_LISTED_SCANS]))


def _describe_list(scan_count: int) -> str:
    note = f" The first {MAX_LISTED_SCANS} are listed; scans.csv has all." if scan_count > MAX_LISTED_SCANS else ""
    return f"{scan_count:,} scan{'s' * (scan_count != 1)}.{note}"


def _encode_error(detector: RecordDetector, record: ScanRecord, title: str) -> str | None:
    """Render the slice with the largest outline, else the most probable one, preferring slices labelled positive."""
    result, scan, slice_labels, true_mask, _ = detector.detect(record)
    if scan is None or slice_labels is None or not result.slices:
        return None
    areas = np.zeros(len(scan.hu)) if true_mask is None else true_mask.sum(axis=(1, 2))
    key_slice = max(result.slices, key=lambda row: (areas[row.index], slice_labels[row.index, 0] == 1, row.probability))
    index, mask = key_slice.index, result.mask if true_mask is None else true_mask.view(np.uint8)
    caption = f"{title}, slice {index + 1}: {format_probability(key_slice.probability)}"
    image = render_slice(create_slice_image(scan, index), caption, None if mask is None else mask[index])
    return encode_image_uri(image, "jpeg")
