"""The model card's metrics: python benchmarks/model_card.py DATA WORK_DIRECTORY [--model FILE] [--baseline FILE]

Predictions come from `detect`. CT-ICH is cross-validated: for each fold of its patients, the GP, the calibration and
all thresholds are fitted again without that fold. The encoder never trains on CT-ICH.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.ndimage import binary_dilation

from napari_dgpmil import load_model
from napari_dgpmil.detection import Status
from napari_dgpmil.detection.slabs import NOMINAL_STEP_MM
from napari_dgpmil.inference import create_backend
from napari_dgpmil.models import SUBTYPES, Model
from napari_dgpmil_training.data.cache import cache_records
from napari_dgpmil_training.data.records import LABEL_NAMES, ScanRecord
from napari_dgpmil_training.data.sources import read_records
from napari_dgpmil_training.data.splits import split_by_patient
from napari_dgpmil_training.engine.encoding import discount_scan
from napari_dgpmil_training.evaluation.metrics import compute_calibration_error
from napari_dgpmil_training.evaluation.predictions import Predictions, predict_scans
from napari_dgpmil_training.evaluation.statistics import (
    Estimate,
    compute_auc_interval,
    compute_bootstrap_interval,
    compute_clustered_proportion,
    compute_icc,
)
from napari_dgpmil_training.recipes.bundled.calibration import PREVALENCE
from napari_dgpmil_training.recipes.bundled.config import BundledConfig
from napari_dgpmil_training.recipes.bundled.recipe import EXTERNAL_SOURCE, add_gp, split_records
from napari_dgpmil_training.recipes.bundled.validation_set import ValidationScan, encode_validation_scans
from napari_dgpmil_training.run_config import RunConfig

FOLD_COUNT = 3
AREA_BINS_MM2 = (0, 100, 500, np.inf)


def print_estimate(name: str, estimate: Estimate, suffix: str = "") -> None:
    print(f"  {name}: {estimate.value:.3f} ({estimate.low:.3f}–{estimate.high:.3f}){suffix}", flush=True)


def print_proportion(name: str, table: pd.DataFrame, successes: pd.Series) -> None:
    values = successes[table.index].to_numpy(bool)
    estimate = compute_clustered_proportion(values, table.patient.to_numpy(str))
    print_estimate(name, estimate, f", {values.sum()} of {len(values)}")


def print_slice_metrics(slices: pd.DataFrame) -> None:
    labels, probabilities, patients = (
        slices.label.to_numpy(),
        slices.probability.to_numpy(),
        slices.patient.to_numpy(str),
    )
    print_estimate("Slice AUC", compute_auc_interval(labels, probabilities, patients), f", n = {len(slices)}")
    calibration_error = compute_bootstrap_interval(
        lambda rows: compute_calibration_error(labels[rows], probabilities[rows], PREVALENCE), patients
    )
    print_estimate("Calibration error", calibration_error)
    errors = slices[(probabilities >= 0.5) != labels]
    for name, values in (
        ("width", slices.high - slices.low),
        ("p(1 − p)", slices.probability * (1 - slices.probability)),
    ):
        print_proportion(f"Errors in the top fifth by {name}", errors, values >= values.quantile(0.8))
    for subtype in SUBTYPES:
        if (slices[subtype] == 1).any():
            print_proportion(f"Slice sensitivity, {subtype}", slices[slices[subtype] == 1], slices.flagged)


def print_operating_point(name: str, scans: pd.DataFrame, is_flagged: pd.Series) -> None:
    print_proportion(f"Sensitivity, {name}", scans[scans.label == 1], is_flagged)
    print_proportion(f"Specificity, {name}", scans[scans.label == 0], ~is_flagged & scans.probability.notna())


def print_metrics(title: str, predictions: Predictions) -> None:
    """Print the metrics that apply to single slices and to whole scans alike."""
    scans, slices = predictions
    print(f"{title}: {len(scans)} inputs, {scans.probability.isna().sum()} not assessed")
    print_slice_metrics(slices)
    is_flagged = scans.status == Status.ICH_SUSPECTED
    print_operating_point("default threshold", scans, is_flagged)
    print_proportion("Misses marked uncertain", scans[(scans.label == 1) & ~is_flagged], scans.uncertain)
    if scans.dice.notna().any():
        positives = scans[scans.label == 1]
        dice = positives.dice.fillna(0).to_numpy(float)
        print_estimate(
            "Dice", compute_bootstrap_interval(lambda rows: dice[rows].mean(), positives.patient.to_numpy(str))
        )


def report_test_splits(records: Sequence[ScanRecord], model: Model) -> None:
    for source in sorted({record.source for record in records}):
        source_records = [record for record in records if record.source == source]
        predictions = predict_scans(source_records, model)
        print_metrics(f"{model.label} on {source}", predictions)
        if (scans := predictions.scans).true_voxel_count.notna().any():
            areas_mm2 = scans.true_voxel_count * [float(record.columns["pixel_mm"]) ** 2 for record in source_records]
            for area_range, group in scans.groupby(pd.cut(areas_mm2, AREA_BINS_MM2)):
                print_proportion(f"Sensitivity, {area_range} mm²", group, scans.status == Status.ICH_SUSPECTED)


def report_subtypes(scans: Sequence[ValidationScan]) -> None:
    """Print the AUC of each subtype's logit against all other slices."""
    print("Subtypes on the RSNA test splits")
    labels, logits = np.concatenate([s.scan.labels for s in scans]), np.concatenate([s.output.logits for s in scans])
    patients = np.array([s.scan.record.patient for s in scans])
    for index, name in enumerate(LABEL_NAMES):
        print_estimate(f"AUC, {name}", compute_auc_interval(labels[:, index], logits[:, index], patients))


def predict_single_slice_lesion(model: Model, encoded: ValidationScan) -> float:
    """Return the probability of the slab with the most blood, without the other positive slabs and their neighbors."""
    areas = encoded.scan.read_masks().sum(axis=(1, 2))
    rows = np.flatnonzero(~binary_dilation(areas > 0) | (np.arange(len(areas)) == areas.argmax()))
    output = discount_scan(encoded.scan, encoded.output, model.spec.bone_discount)
    arrays = {name: array[rows] for name, array in output.arrays.items()}
    prediction = create_backend(model).predict(replace(output, **arrays), NOMINAL_STEP_MM * np.arange(len(rows)))
    return prediction.slice_probabilities[areas[rows].argmax()]


def cross_validate(model: Model, validation_scans: Sequence[ValidationScan], run: RunConfig) -> Predictions:
    """Predict CT-ICH. The scan table gains a verdict for each preset, and one for a lesion cut to a single slice."""
    external = [encoded for encoded in validation_scans if encoded.scan.record.source == EXTERNAL_SOURCE]
    fractions = dict.fromkeys(map(str, range(FOLD_COUNT)), 1.0)
    folds, tables = split_by_patient([encoded.scan.record for encoded in external], fractions, seed=1), []
    for fold in fractions:
        held_out = [encoded for encoded, name in zip(external, folds, strict=True) if name == fold]
        records = [encoded.scan.record for encoded in held_out]
        fold_model = add_gp(model, [s for s in validation_scans if s.scan.record not in records], BundledConfig(), run)
        scans, slices = predict_scans(records, fold_model)
        for name, threshold in fold_model.spec.presets.items():
            scans[name] = scans.probability >= threshold
        scans["single_slice"] = [predict_single_slice_lesion(fold_model, s) for s in held_out] >= scans.threshold
        tables.append((scans, slices))
    return Predictions(*(pd.concat(parts, ignore_index=True) for parts in zip(*tables, strict=True)))


def report_ct_ich(predictions: Predictions, presets: Sequence[str]) -> None:
    print_metrics("CT-ICH, cross-validated", predictions)
    scans, slices = predictions
    assessed, positives = scans.dropna(subset="probability"), scans[scans.label == 1]
    is_flagged = scans.status == Status.ICH_SUSPECTED
    print_estimate("Scan AUC", compute_auc_interval(assessed.label.to_numpy(), assessed.probability.to_numpy()))
    for name in presets:
        print_operating_point(name, scans, scans[name])
    print_estimate("Volume ICC", compute_icc(positives.true_voxel_count, positives.voxel_count))
    print_proportion("Sensitivity, lesion cut to one slice", positives, scans.single_slice)
    for size, group in positives.groupby(pd.qcut(positives.true_voxel_count, 3, ["small", "medium", "large"])):
        print_proportion(f"Sensitivity, {size} third", group, is_flagged)
    for subtype in SUBTYPES:
        group = scans[scans.scan.isin(slices.scan[slices[subtype] == 1])]
        print_proportion(f"Scan sensitivity, {subtype}", group, is_flagged)


def encode_records(records: Sequence[ScanRecord], model: Model, run: RunConfig) -> list[ValidationScan]:
    assert model.spec.preprocessing
    scans = cache_records(records, model.spec.preprocessing, run.cache_directory)
    return encode_validation_scans(create_backend(model), scans)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--model", type=Path, help="the bundled model by default")
    parser.add_argument("--baseline", type=Path, help="another model to report on the test splits")
    arguments = parser.parse_args()
    paths = [arguments.data_directory / name for name in ("rsna-slices", "teknofest-slices", "ct-ich")]
    split = split_records(read_records(paths, "brain"), seed=0)
    test_records, validation_records = ([r for r in split if split[r] == name] for name in ("test", "validation"))
    model, run = load_model(arguments.model), RunConfig(arguments.work_directory)
    report_test_splits(test_records, model)
    report_subtypes(encode_records([r for r in test_records if r.source.startswith("rsna")], model, run))
    report_ct_ich(cross_validate(model, encode_records(validation_records, model, run), run), list(model.spec.presets))
    if arguments.baseline:
        report_test_splits(test_records, load_model(arguments.baseline))


if __name__ == "__main__":
    main()
