"""`dgpmil evaluate`: a model's performance on labelled data, as tables and an HTML report."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from napari_dgpmil.detection import resolve_threshold
from napari_dgpmil.files import require_new_paths
from napari_dgpmil.models import Model
from napari_dgpmil.reports.page import Section, write_page
from napari_dgpmil.reports.tables import write_csv

from ..data.records import UNKNOWN, DataError, ScanRecord
from ..data.sources import is_feature_table, read_records
from ..data.tables import normalize_column_name, normalize_text
from ..monitor import log_message
from . import sections
from .predictions import Predictions, RecordDetector, predict_features, predict_scans
from .statistics import Estimate
from .summaries import build_group_table, compute_mask_metrics, compute_metrics, select_assessed

OUTPUT_NAMES = ("scans.csv", "slices.csv", "metrics.csv", "report.html")  # in the order of writing
type Metrics = dict[str, dict[str, Estimate]]  # level ("scans", "slices" or "masks") -> name -> estimate


def evaluate(
    data_path: Path,
    output_directory: Path,
    model: Model,
    device: str = "auto",
    picture_window: str | None = None,
    *,
    threshold: float | str | None = None,
    prevalence: float | None = None,
    group_columns: Sequence[str] = (),
    baseline: Model | None = None,
    split: str | None = None,
) -> None:
    """Assess labelled data, log the main results, and write OUTPUT_NAMES. Existing files are never replaced.

    Args:
        data_path: Anything that `read_records` takes, or a feature table.
        output_directory: Created if missing.
        model: The model to evaluate.
        device: As in `detect`.
        picture_window: As in `detect`.
        threshold: As in `detect`; it applies to `model` only.
        prevalence: The fraction of positive scans at which PPV and NPV are stated; by default, that of the data.
        group_columns: Columns of the label table, each of which gets a table of results by value.
        baseline: A second model for a paired comparison.
        split: Evaluate only the records that declare this split.
    """
    *table_paths, page_path = output_paths = [output_directory / name for name in OUTPUT_NAMES]
    require_new_paths(*output_paths)
    resolve_threshold(threshold, model.spec)
    if prevalence is not None and not 0 < prevalence < 1:
        raise DataError(f"prevalence is {prevalence:g}; expected a fraction between 0 and 1, such as 0.14.")
    records = _select_split([] if is_feature_table(data_path) else read_records([data_path], picture_window), split)
    groups = _select_groups(records, group_columns)
    output_directory.mkdir(parents=True, exist_ok=True)  # An unwritable path fails before the long work.

    def predict(model: Model, threshold: float | str | None = None) -> Predictions:
        if records:
            return predict_scans(records, model, device, threshold)
        return predict_features(data_path, model, threshold)

    scans, slices = predict(model, threshold)
    description = [f"Data: {data_path.resolve().name}{f', {split} split' if split else ''}. Model: {model.label}."]
    metrics, metric_sections = _summarize_predictions(scans, slices, prevalence)
    summary = [sections.build_verdict_section(scans, description), *metric_sections]
    if baseline:
        baseline_scans = predict(baseline).scans
        summary.append(sections.build_comparison_section(baseline_scans, scans, baseline.label))
        scans = scans.join(baseline_scans[["probability", "status", "uncertain"]].add_prefix("baseline_"))
    for column, values in groups.items():
        summary.append(Section(f"By {column}", table=sections.format_table_rows(build_group_table(scans, values))))
    detector = RecordDetector(model, device, threshold)
    details = [
        sections.build_threshold_section(scans, model.spec.presets, prevalence),
        *(sections.build_error_section(scans, label, records, detector) for label in (1, 0)),
    ]
    if scans.probability.isna().any():
        details.append(sections.build_not_assessed_section(scans))

    scans = scans.drop(columns="patient")
    scans = scans.assign(**{column: values for column, values in groups.items() if column not in scans})
    for path, table in zip(
        table_paths, (scans, slices.drop(columns="patient"), _tabulate_metrics(metrics)), strict=True
    ):
        write_csv(path, list(table), table.astype(object).where(table.notna(), None).itertuples(index=False))
    write_page(page_path, "Evaluation", [*summary, *details])
    for section in summary:
        header, *rows = section.table
        table_text = pd.DataFrame(rows, columns=header).to_string(index=False)
        log_message("\n".join(["", section.title, *section.paragraphs, table_text]))
    log_message(f"\nWrote {page_path}")


def _select_split(records: list[ScanRecord], split: str | None) -> list[ScanRecord]:
    selected = [record for record in records if split in (None, record.split)]
    if split and not selected:
        raise DataError(f"No scan has the value {split!r} in a column named split.")
    return selected


def _select_groups(records: Sequence[ScanRecord], group_columns: Sequence[str]) -> dict[str, pd.Series]:
    """Return each record's text in `group_columns`, and in the column split if the records mix several splits."""
    available_columns, groups = list({column: None for record in records for column in record.columns}), {}
    for name in [*group_columns, *["split"] * (len({record.split for record in records}) > 1)]:
        if (column := normalize_column_name(name, available_columns)) not in available_columns:
            raise DataError(f"The data has no column {name!r}. Available: {', '.join(available_columns) or 'none'}.")
        groups[column] = pd.Series([normalize_text(record.columns.get(column, "")) for record in records], name=column)
    return groups


def _summarize_predictions(
    scans: pd.DataFrame, slices: pd.DataFrame, prevalence: float | None
) -> tuple[Metrics, list[Section]]:
    metrics, metric_sections = {}, []
    assessed, labeled_slices = select_assessed(scans), slices[slices.label != UNKNOWN]
    levels = [("scans", assessed, prevalence)] if len(assessed) else []
    if len(slices) > len(assessed) and labeled_slices.label.nunique() == 2:  # Single slices would repeat the scans.
        levels.append(("slices", labeled_slices, None))
    for level, rows, level_prevalence in levels:
        metrics[level] = compute_metrics(rows, level_prevalence)
        metric_sections.append(sections.build_metric_section(level.title(), rows, metrics[level], level_prevalence))
    if mask_metrics := compute_mask_metrics(scans):
        metrics["masks"] = mask_metrics
        metric_sections.append(sections.build_mask_section(scans, mask_metrics))
    return metrics, metric_sections


def _tabulate_metrics(metrics: Mapping[str, Mapping[str, Estimate]]) -> pd.DataFrame:
    rows = [(level, name, *estimate) for level, estimates in metrics.items() for name, estimate in estimates.items()]
    return pd.DataFrame(rows, columns=["level", "metric", *Estimate._fields])
