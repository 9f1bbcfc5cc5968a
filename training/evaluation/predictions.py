"""A model's predictions on labelled data, computed by `detect`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from napari_dgpmil.detection import Result, SliceResult, Status, compute_voxel_volumes_ml, detect, resolve_threshold
from napari_dgpmil.models import SUBTYPES, Model
from napari_dgpmil.scans import Scan, ScanError

from ..data.duplicates import EMPTY_SIGNATURE, compute_signature, merge_patients
from ..data.features import read_feature_table
from ..data.records import DataError, ScanRecord, require_both_classes
from ..monitor import track_progress
from .metrics import compute_dice

VERDICTS = {status: Result("", status, "").verdict for status in Status}
RESULT_COLUMNS = (
    "probability", "low", "high", "status", "reason", "cautions", "verdict", "uncertain", "threshold", "volume_ml",
)  # fmt: skip
MASK_COLUMNS = ("true_volume_ml", "voxel_count", "true_voxel_count", "dice")
SCAN_COLUMNS = ("scan", "label", *RESULT_COLUMNS, *MASK_COLUMNS, "patient")
SLICE_COLUMNS = ("scan", "label", *SUBTYPES, *SliceResult._fields, "uncertain", "patient")


class Predictions(NamedTuple):
    """`patient` is equal for copies of one scan. `uncertain` describes the scan's verdict in both tables."""

    scans: pd.DataFrame  # SCAN_COLUMNS, one row for each record in order; no probability if it was not assessed
    slices: pd.DataFrame  # SLICE_COLUMNS, for the assessed scans; labels may be UNKNOWN


class LabeledResult(NamedTuple):
    result: Result
    scan: Scan | None = None  # None if it cannot be read
    slice_labels: np.ndarray | None = None  # (slices, 6), from `AnnotatedScan.resolve_labels`
    true_mask: np.ndarray | None = None  # shaped like `scan.hu`, only if a lesion is outlined
    mask_annotated: np.ndarray | None = None  # (slices,) bool


class RecordDetector:
    """Runs `detect` on records. `model`, `device` and `threshold` are as in `detect`."""

    def __init__(self, model: Model, device: str = "auto", threshold: float | str | None = None) -> None:
        self.model, self.device, self.threshold = model, device, threshold
        self._model_without_crop: Model | None = None

    def detect(self, record: ScanRecord) -> LabeledResult:
        """Load and assess `record`. A scan that cannot be read, or whose mask is unusable, is not assessed."""
        try:
            annotated = record.load()
            slice_labels, mask_annotated = annotated.resolve_labels(record.label)
        except ScanError as error:
            return LabeledResult(Result(record.name, Status.NOT_ASSESSED, self.model.label, str(error)))
        result = detect(annotated.scan, self._select_model(record), self.device, threshold=self.threshold)
        true_mask = annotated.mask if annotated.mask is not None and annotated.mask.any() else None
        return LabeledResult(result, annotated.scan, slice_labels, true_mask, mask_annotated)

    def _select_model(self, record: ScanRecord) -> Model:
        spec = self.model.spec
        if not (record.is_cropped and spec.preprocessing and spec.preprocessing.crop_head):
            return self.model
        if self._model_without_crop is None:
            preprocessing = replace(spec.preprocessing, crop_head=False)
            self._model_without_crop = replace(self.model, spec=replace(spec, preprocessing=preprocessing))
        return self._model_without_crop


def predict_scans(
    records: Sequence[ScanRecord], model: Model, device: str = "auto", threshold: float | str | None = None
) -> Predictions:
    """Assess `records` one at a time. `model`, `device` and `threshold` are as in `detect`."""
    detector, scan_rows, slice_rows, signatures = RecordDetector(model, device, threshold), [], [], []
    for index, record in enumerate(track_progress(records, f"Assessing with {model.spec.name}")):
        labeled = detector.detect(record)
        result = labeled.result
        values = {name: getattr(result, name) for name in RESULT_COLUMNS} | _compare_masks(labeled)
        values |= {"status": result.status.value, "cautions": " ".join(result.cautions)}
        scan_rows.append({"scan": record.name, "label": record.label, **values})
        signatures.append(compute_signature(labeled.scan) if labeled.scan and result.slices else EMPTY_SIGNATURE)
        if labeled.slice_labels is not None and result.slices:
            for row, labels in zip(result.slices, labeled.slice_labels.tolist(), strict=True):
                slice_rows.append((record.name, *labels, *row, result.uncertain, index))
    patients = pd.Series(merge_patients([record.patient for record in records], signatures))
    scans, slices = pd.DataFrame(scan_rows, columns=SCAN_COLUMNS), pd.DataFrame(slice_rows, columns=SLICE_COLUMNS)
    scans = scans.astype(dict.fromkeys(["probability", "low", "high", "threshold", "volume_ml"], float))
    return Predictions(scans.assign(patient=patients), slices.assign(patient=slices.patient.map(patients)))


def predict_features(table_path: Path, model: Model, threshold: float | str | None = None) -> Predictions:
    """Apply a `model` that was fitted to a feature table to the one at `table_path`. `threshold` is as in `detect`."""
    from napari_dgpmil.models.nn.torch_model import TorchModel, predict_probabilities  # Scans need no torch.

    bags, spec = read_feature_table(table_path), model.spec
    require_both_classes(bags.bag_labels.tolist(), str(table_path))
    if not spec.gp or spec.gp_input or spec.gp["input_dim"] != bags.features.shape[1]:
        raise DataError(f"{model.label} was not fitted to features like those in {table_path}. Pass --model.")
    threshold = resolve_threshold(threshold, spec)
    probabilities = predict_probabilities(TorchModel.from_model(model).gp, bags.features)
    scores, names = bags.compute_bag_scores(probabilities), np.array(bags.bag_names)
    status = np.where(scores >= threshold, Status.ICH_SUSPECTED.value, Status.NO_ICH_FOUND.value)
    scans = {"scan": names, "label": bags.bag_labels, "probability": scores, "status": status, "threshold": threshold}
    scans["verdict"] = [VERDICTS[value] for value in status]
    slices = {"scan": names[bags.bag_indices], "label": bags.slice_labels, "probability": probabilities}
    slices["flagged"] = probabilities >= threshold
    return Predictions(
        *(
            pd.DataFrame({**values, "uncertain": False, "patient": values["scan"]}).reindex(columns=columns)
            for values, columns in ((scans, SCAN_COLUMNS), (slices, SLICE_COLUMNS))
        )
    )


def _compare_masks(labeled: LabeledResult) -> dict[str, float | None]:
    """Return MASK_COLUMNS. Dice covers the annotated slices; volumes need all slices annotated."""
    result, scan, _, true_mask, mask_annotated = labeled
    if scan is None or true_mask is None or mask_annotated is None or result.mask is None:
        return {}
    mask = result.mask > 0
    dice = compute_dice(mask[mask_annotated], true_mask[mask_annotated])
    if not mask_annotated.all():
        return {"dice": dice}
    voxel_volumes_ml = None if result.volume_ml is None else compute_voxel_volumes_ml(scan)
    true_volume_ml = None if voxel_volumes_ml is None else float(voxel_volumes_ml @ true_mask.sum(axis=(1, 2)))
    return dict(zip(MASK_COLUMNS, (true_volume_ml, int(mask.sum()), int(true_mask.sum()), dice), strict=True))
