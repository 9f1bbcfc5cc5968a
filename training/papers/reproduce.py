"""`dgpmil reproduce`: run an experiment, and report its metrics beside the published ones."""

from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from napari_dgpmil.reports.page import Section, encode_figure_uri, write_page
from napari_dgpmil.reports.tables import write_csv

from ..data.records import DataError, fingerprint_files
from ..data.sources import read_records
from ..evaluation.sections import format_table_rows
from ..monitor import log_message
from ..recipes.configs import parse_settings
from ..recipes.result import write_split
from ..run_config import RunConfig, is_main_process
from . import lopez_perez, teneggi
from .mnist import run_on_mnist
from .published import KEY_COLUMNS, get_published_metrics
from .study import Design, Measurement, Study

SCAN_EXPERIMENTS = {"lopez-perez": lopez_perez.run_on_scans, "teneggi": teneggi.run_on_scans}


def reproduce(
    experiment: str,
    data_paths: Sequence[Path],
    output_directory: Path,
    setting_pairs: Sequence[str],
    run: RunConfig,
    picture_window: str | None = None,
) -> None:
    """Run `experiment` and write its report.

    Args:
        experiment: A key of SCAN_EXPERIMENTS, or "features", "ablations", "mnist" or "delong".
        data_paths: The training data, then any test sets.
        output_directory: Receives the models and the report. An earlier report in it is kept.
        setting_pairs: "KEY=VALUE" for a recipe or for the Design.
        run: The hardware, the directories and the seed.
        picture_window: The window that PNG or JPEG images were saved in.
    """
    settings, path = parse_settings(setting_pairs, Design()), data_paths[0]
    design = Design().apply_settings(settings)
    if experiment in SCAN_EXPERIMENTS:
        data_sets = [read_records([path], picture_window) for path in data_paths]
        fingerprints = [[(record.fingerprint, record.label) for record in records] for records in data_sets]
        study = Study(output_directory, design, settings, run.extend_key(fingerprints))
        measurements = SCAN_EXPERIMENTS[experiment](data_sets, study)
    else:
        if len(data_paths) > 1:
            raise DataError(f"The experiment {experiment} takes one path, not {len(data_paths)}.")
        fingerprint = fingerprint_files(sorted(path.glob("*-8d-run*.csv")) if path.is_dir() else [path])
        study = Study(output_directory, design, settings, run.extend_key(fingerprint))
        measurements = {
            "features": lopez_perez.run_on_features(path, design.gps, study),
            "ablations": lopez_perez.run_on_features(path, design.ablation_names, study),
            "mnist": run_on_mnist(path, study),
            "delong": teneggi.run_on_scores(path),
        }[experiment]
    table = summarize_measurements(measurements)
    if is_main_process():
        _write_report(experiment, table, study)


def summarize_measurements(measurements: Iterable[Measurement]) -> pd.DataFrame:
    """Return the mean, standard deviation and run count of `measurements` by KEY_COLUMNS, with the published value."""
    values = pd.DataFrame(list(measurements), columns=Measurement._fields).groupby(KEY_COLUMNS, sort=False).value
    table = values.agg(mean="mean", sd="std", runs="count").reset_index()
    return table.merge(get_published_metrics(), how="left", on=KEY_COLUMNS)


def _find_unused_paths(directory: Path, *names: str) -> list[Path]:
    """Return `names` in `directory`, with the suffix -2, -3, ... on all of them if one exists."""
    suffixes = (f"-{number}." if number > 1 else "." for number in count(1))
    candidates = ([directory / name.replace(".", suffix) for name in names] for suffix in suffixes)
    return next(paths for paths in candidates if not any(path.exists(follow_symlinks=False) for path in paths))


def _write_report(experiment: str, table: pd.DataFrame, study: Study) -> None:
    split_path, table_path, page_path = _find_unused_paths(
        study.output_directory, "split.csv", "figures.csv", "report.html"
    )
    if study.split:
        write_split(split_path, study.split)
    write_csv(table_path, list(table), table.astype(object).where(table.notna(), None).to_numpy().tolist())
    rounded = table.round(4).astype(object).fillna("")
    changes = ", ".join(f"{key}={value}" for key, value in study.settings.items()) or "none"
    sections = [Section("Settings", [f"Changed from the paper's: {changes}. Published values use the full data sets."])]
    for data, rows in rounded.groupby("data", sort=False):
        sections.append(Section(str(data), table=format_table_rows(rows.drop(columns="data"))))
    if (budget_rows := table[table.model.str.contains("labels=")]).size:
        sections.append(Section("Label efficiency", images=[encode_figure_uri(_plot_label_efficiency(budget_rows))]))
    write_page(page_path, f"Reproduction: {experiment}", sections)
    log_message(rounded[table.published.notna()].to_string(index=False))
    log_message(f"Wrote {page_path}")


def _plot_label_efficiency(rows: pd.DataFrame) -> Figure:
    rows = rows.assign(learner=rows.model.str.split().str[0], labels=rows.model.str.split("=").str[1].astype(int))
    figure = Figure((10, 4), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2), ("AUC-ROC", "F1"), strict=True):
        for names, curve in rows[rows.measure == metric].groupby(["learner", "data", "level"]):
            axes.errorbar(curve.labels, curve["mean"], curve.sd.fillna(0), marker="o", label=", ".join(names))
            axes.legend(fontsize="small")
        axes.set(xscale="log", xlabel="Labels", ylabel=metric, ylim=(0, 1))
    return figure
