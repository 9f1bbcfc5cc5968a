"""Teneggi 2024: strong and weak learners compared by scan, by section and by pixel."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from napari_dgpmil.inference import Backend, create_backend
from napari_dgpmil.inference.torch_backend import TorchBackend

from ..data.cache import CachedScan
from ..data.records import UNKNOWN, ScanRecord
from ..data.splits import split_by_patient
from ..data.tables import read_rows
from ..engine.batches import list_labeled_slices
from ..engine.encoding import EncodedScan, compute_mean_image, encode_scans, get_scan_scores, get_slice_scores
from ..engine.synthetic_bags import ensure_bags
from ..evaluation.metrics import compute_auc, compute_roc_threshold
from ..evaluation.statistics import compute_delong_test
from ..recipes.configs import NetworkConfig
from ..recipes.paper_networks import select_preprocessing, train_network, train_network_model
from .saliency import build_box_masks, measure_saliency
from .sections import MIN_SECTION_LENGTHS, compute_section_metrics, compute_slice_scores, find_section_peaks
from .study import DataSplits, Measurement, Study, measure_classifier

SECTION_METHODS = {"strong": ("probability",), "weak": ("attention", "h-Shap")}  # by learner
TEST_FRACTION = 0.2
REPEAT_COUNTS = {252: 20, 520: 15, 1000: 10, 10_000: 6, math.inf: 1}  # by the largest label budget they apply to
BUDGET_VALIDATION_SCAN_COUNT, BUDGET_SECTION_MARGIN = 1000, 4


def run_on_scores(table_path: Path) -> Iterator[Measurement]:
    """Compare the learners' scan scores in `table_path`, which has the columns dataset, label, strong and weak."""
    data_sets = defaultdict(list)
    for row in read_rows(table_path, ("dataset", "label", "strong", "weak")):
        values = row.get_label("label"), row.get_number("strong"), row.get_number("weak")
        data_sets[row.get_text("dataset").lower().replace("ctich", "ct-ich")].append(values)
    for data, rows in data_sets.items():
        labels, strong, weak = np.array(rows).T
        yield Measurement("strong", data, "scans", "AUC-ROC", compute_auc(labels, strong))
        yield Measurement("weak", data, "scans", "AUC-ROC", compute_auc(labels, weak))
        yield Measurement("weak > strong", data, "scans", "DeLong p", compute_delong_test(labels, strong, weak))


def run_on_scans(data_sets: Sequence[Sequence[ScanRecord]], study: Study) -> Iterator[Measurement]:
    """Train on the first of `data_sets`. Test on TEST_FRACTION of it, and on each other set.

    The paper selects its epoch and its thresholds on the scans that it reports. Here a validation split does.
    """
    design, configs = study.design, {name: study.get_recipe(NetworkConfig, name) for name in SECTION_METHODS}
    splits = study.split_data(data_sets, select_preprocessing(configs["weak"], data_sets[0]), TEST_FRACTION)
    key_parts = configs, design.model_dump(exclude={"budgets", "max_repeat_count"})
    yield from study.measure_once(key_parts, partial(_measure_with_all_labels, configs, splits, study))

    sizes = {
        "used": BUDGET_VALIDATION_SCAN_COUNT,
        "unused": max(len(splits.validation) - BUDGET_VALIDATION_SCAN_COUNT, 0),
    }
    names = split_by_patient([scan.record for scan in splits.validation], sizes, study.run.seed)
    validation = [scan for scan, name in zip(splits.validation, names, strict=True) if name == "used"]
    splits = splits._replace(validation=validation)
    for budget in design.budgets:
        repeat_count = next(count for max_budget, count in REPEAT_COUNTS.items() if budget <= max_budget)
        for name in SECTION_METHODS:
            config = study.get_recipe(NetworkConfig, name, passes="16" if budget <= 1000 else "1", patience="4")
            for run_index in range(min(design.max_repeat_count, repeat_count)):
                measure = partial(_measure_with_budget, name, config, budget, splits, study, run_index)
                yield from study.measure_once((config, budget, run_index, design.threshold_rule), measure)


class _Learner:
    """The trained "strong" or "weak" learner in `backend`, with thresholds from `validation_scans`."""

    def __init__(self, name: str, backend: Backend, validation_scans: Sequence[CachedScan], study: Study) -> None:
        self.name, self.backend = name, backend
        encoded_scans = encode_scans(backend, ensure_bags(validation_scans, study.run.seed))
        self.scan_threshold = compute_roc_threshold(*get_scan_scores(encoded_scans), study.design.threshold_rule)
        self.slice_threshold = compute_roc_threshold(*get_slice_scores(encoded_scans), study.design.threshold_rule)

    def measure_sections(
        self, model: str, data: str, encoded_scans: Sequence[EncodedScan], margin: int = 0
    ) -> Iterator[Measurement]:
        """Yield the section metrics of those `encoded_scans` that have a label for every slice."""
        encoded_scans = [encoded for encoded in encoded_scans if (encoded.scan.labels[:, 0] != UNKNOWN).all()]
        labels = [encoded.scan.labels for encoded in encoded_scans]
        for method in SECTION_METHODS[self.name]:
            peaks = [self._find_peaks(encoded, method) for encoded in encoded_scans]
            for metric, value in compute_section_metrics(labels, peaks, margin).items():
                yield Measurement(model, data, f"sections by {method}", metric, value)

    def select_slices(self, encoded: EncodedScan) -> np.ndarray:
        """Return (slices,) bool: the slices of `encoded` for which this learner would show a saliency map."""
        if self.name == "strong":
            return encoded.prediction.slice_probabilities >= self.scan_threshold
        scores = compute_slice_scores(self.backend, encoded, "h-Shap", leaf_size=1)
        return (scores >= 1 / len(scores)) & (encoded.prediction.scan_probability >= self.scan_threshold)

    def _find_peaks(self, encoded: EncodedScan, method: str) -> list[int]:
        if encoded.prediction.scan_probability < self.scan_threshold:
            return []
        scores = compute_slice_scores(self.backend, encoded, method)
        threshold = self.slice_threshold if method == "probability" else 1 / len(scores)
        return find_section_peaks(scores, threshold, MIN_SECTION_LENGTHS[method])


def _measure_with_all_labels(
    configs: Mapping[str, NetworkConfig], splits: DataSplits, study: Study
) -> Iterator[Measurement]:
    models, learners, device = {}, {}, study.run.device
    for name, config in configs.items():
        models[name] = train_network_model(name, splits.train, splits.validation, config, study.run)
        study.save_model(models[name], name)
        learners[name] = _Learner(name, TorchBackend.from_model(models[name], device), splits.validation, study)
    for data, scans in splits.tests.items():
        encoded = {name: encode_scans(learner.backend, scans) for name, learner in learners.items()}
        scores = {name: get_scan_scores(encoded[name]) for name in learners}
        p_value = compute_delong_test(*scores["strong"], scores["weak"][1])
        yield Measurement("weak > strong", data, "scans", "DeLong p", p_value)
        yield from measure_classifier("strong", data, "slices", *get_slice_scores(encoded["strong"]))
        for name, learner in learners.items():
            yield from measure_classifier(name, data, "scans", *scores[name], learner.scan_threshold)
            yield from learner.measure_sections(name, data, encoded[name])

        annotated, selected = [], []  # scan index and slab index
        for index, scan in enumerate(scans):
            if (has_boxes := build_box_masks(scan).any(axis=(1, 2))).any():
                flags = [learner.select_slices(encoded[name][index]) for name, learner in learners.items()]
                annotated += [(index, slab) for slab in np.flatnonzero(has_boxes).tolist()]
                selected += [(index, slab) for slab in np.flatnonzero(has_boxes & np.all(flags, axis=0)).tolist()]
        if not selected:  # Reported under another name, since the paper scores only what both learners select.
            data, selected = f"{data}, every positive slice", annotated
        for name in models if selected else ():
            stride = math.ceil(len(selected) / study.design.max_saliency_slice_count)
            slabs = [(encoded[name][index], slab) for index, slab in selected[::stride]]
            baseline = compute_mean_image(scans)
            yield from measure_saliency(name, data, create_backend(models[name], device), slabs, baseline, study.design)


def sample_label_budget(labels: np.ndarray, budget: int, rng: np.random.Generator) -> np.ndarray | None:
    """Return the indices of `budget` of `labels`, or None if there are fewer.

    As in the paper's code, the positive fraction is the odds, not the prevalence. It is capped so that a balanced
    data set still gives both classes.
    """
    positives, negatives = np.flatnonzero(labels == 1), np.flatnonzero(labels == 0)
    positive_count = max(1, int(budget * min(len(positives) / len(negatives), 0.7)))
    if positive_count > len(positives) or budget - positive_count > len(negatives):
        return rng.permutation(len(labels))[:budget] if budget <= len(labels) else None
    samples = (positives, positive_count), (negatives, budget - positive_count)
    return np.concatenate([rng.choice(indices, count, replace=False) for indices, count in samples])


def _measure_with_budget(
    name: str, config: NetworkConfig, budget: int, splits: DataSplits, study: Study, run_index: int
) -> Iterator[Measurement]:
    run, model = study.get_run(run_index), f"{name} labels={budget}"
    slices, bags = list_labeled_slices(splits.train), ensure_bags(splits.train, run.seed)
    labels = slices[:, 2] if name == "strong" else np.array([scan.record.label for scan in bags])
    if (indices := sample_label_budget(labels, budget, np.random.default_rng([run.seed, budget]))) is None:
        return
    if name == "strong":
        torch_model, _ = train_network(model, splits.train, splits.validation, config, run, slices[indices])
    else:
        torch_model, _ = train_network(model, [bags[index] for index in indices], splits.validation, config, run)
    learner = _Learner(name, TorchBackend(torch_model.encoder, run.device), splits.validation, study)
    for data, scans in splits.tests.items():
        encoded_scans = encode_scans(learner.backend, scans)
        yield Measurement(model, data, "scans", "AUC-ROC", compute_auc(*get_scan_scores(encoded_scans)))
        measurements = learner.measure_sections(model, data, encoded_scans, BUDGET_SECTION_MARGIN)
        yield from (measurement for measurement in measurements if measurement.measure == "F1")
