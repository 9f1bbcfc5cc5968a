"""What every experiment shares: its settings, its data splits, and stored measurements for resuming."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt

from napari_dgpmil.files import write_atomically
from napari_dgpmil.models import Model
from napari_dgpmil.models.nn.dgpmil import DGPMIL
from napari_dgpmil.models.nn.torch_model import predict_probabilities
from napari_dgpmil.models.nn.vgpmil import VGPMIL
from napari_dgpmil.models.spec import PreprocessingConfig

from ..data.cache import CachedScan, cache_records
from ..data.features import Bags
from ..data.records import SPLIT_NAMES, UNKNOWN, ScanRecord
from ..data.splits import split_holdout
from ..engine.synthetic_bags import ensure_bags
from ..evaluation.metrics import compute_classification_metrics
from ..recipes.configs import get_typed_recipe
from ..recipes.paper_networks import VALIDATION_FRACTION
from ..recipes.settings import Config, Settings
from ..run_config import RunConfig, is_main_process

type CommaList[T] = Annotated[
    tuple[T, ...], BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value)
]


class Measurement(NamedTuple):
    model: str
    data: str
    level: str  # such as "scans" or "slices"
    measure: str
    value: float


class Design(Config):
    """The size of an experiment. The defaults are the papers'. `--set` takes lists separated by commas."""

    run_count: Annotated[PositiveInt, Field(alias="runs")] = 5
    gps: CommaList[str] = ("vgpmil", "dgpmil2", "dgpmil3", "dgpmil4")
    ablations: CommaList[str] = ("inducing=10", "inducing=50", "inducing=500", "width=10", "width=50")
    feature_dims: Annotated[CommaList[PositiveInt], Field(alias="feature_widths")] = (32, 128)
    train_scan_count: Annotated[PositiveInt, Field(alias="train_scans")] = 1000  # López-Pérez's sample of RSNA
    test_scan_count: Annotated[PositiveInt, Field(alias="test_scans")] = 150
    budgets: CommaList[PositiveInt] = (12, 24, 40, 52, 64, 80, 100, 152, 200, 252, 520, 796, 1000, 10_000, 17_000)
    max_repeat_count: Annotated[int, Field(alias="most_repeats", ge=0)] = 20  # of each label budget
    threshold_rule: Literal["distance", "youden"] = "distance"
    max_saliency_slice_count: Annotated[PositiveInt, Field(alias="saliency_slices")] = 1_000_000  # per data set
    shift_angle_count: Annotated[PositiveInt, Field(alias="spin_angles")] = 11  # of h-Shap's cycle spinning
    shift_radius_count: Annotated[PositiveInt, Field(alias="spin_radii")] = 3

    @property
    def ablation_names(self) -> list[str]:
        return [f"dgpmil2 {setting}" for setting in self.ablations]


class DataSplits(NamedTuple):
    train: Sequence[CachedScan]
    validation: Sequence[CachedScan]
    tests: Mapping[str, Sequence[CachedScan]]  # by data set


@dataclass(frozen=True)
class Study:
    """One invocation of `dgpmil reproduce`."""

    output_directory: Path
    design: Design
    settings: Settings
    run: RunConfig  # its key identifies the data
    split: dict[ScanRecord, str] = field(default_factory=dict)  # filled by `split_data`

    def get_recipe[C: Config](self, config_type: type[C], name: str, **defaults: str) -> C:
        """Return a recipe's config. A `name` such as "dgpmil2 width=10" overrides `--set`, and that `defaults`."""
        recipe_name, *pairs = name.split()
        overrides = {f"{recipe_name}.{key}": value for key, _, value in (pair.partition("=") for pair in pairs)}
        return get_typed_recipe(config_type, recipe_name, {**defaults, **self.settings, **overrides})

    def get_run(self, run_index: int) -> RunConfig:
        """Return the RunConfig of repetition `run_index`, which has its own seed."""
        return replace(self.run, seed=self.run.seed + run_index)

    def split_data(
        self, data_sets: Sequence[Sequence[ScanRecord]], preprocessing: PreprocessingConfig, test_fraction: float
    ) -> DataSplits:
        """Cache `data_sets` with `preprocessing`. Hold out `test_fraction` of the first, and all of the others."""
        scans, *test_sets = (cache_records(records, preprocessing, self.run.cache_directory) for records in data_sets)
        self.split.update(split_holdout([scan.record for scan in scans], "test", test_fraction, self.run.seed))
        remaining = [scan.record for scan in scans if self.split[scan.record] != "test"]
        self.split.update(split_holdout(remaining, "validation", VALIDATION_FRACTION, self.run.seed))
        train, validation, test = ([scan for scan in scans if self.split[scan.record] == name] for name in SPLIT_NAMES)
        tests = {
            " + ".join(sorted({scan.record.source for scan in test_scans})): ensure_bags(test_scans, self.run.seed)
            for test_scans in (test, *test_sets)
        }
        return DataSplits(train, validation, tests)

    def measure_once(self, key_parts: object, measure: Callable[[], Iterable[Measurement]]) -> list[Measurement]:
        """Return the result of `measure`, or the stored result of a call with the same data and `key_parts`."""
        path = self.run.work_directory / "measurements" / f"{self.run.extend_key(key_parts).key}.json"
        if path.exists():
            return [Measurement(*values) for values in json.loads(path.read_bytes())]
        measurements = list(measure())
        if is_main_process():
            write_atomically(path, json.dumps(measurements, default=float).encode())
        return measurements

    def save_model(self, model: Model, name: str) -> None:
        """Save `model` under `name` and its checksum, unless an interrupted run already did."""
        path = self.output_directory / "models" / f"{name.replace(' ', '-')}-{model.checksum[:8]}.safetensors"
        if is_main_process() and not path.exists():
            model.save(path)


def measure_classifier(
    model: str, data: str, level: str, labels: np.ndarray, scores: np.ndarray, threshold: float = 0.5
) -> Iterator[Measurement]:
    """Yield the classification metrics of `scores` at `threshold`, on the known `labels`."""
    labels, scores = labels[labels != UNKNOWN], scores[labels != UNKNOWN]
    if len(set(labels)) >= (1 if level == "scans" else 2):
        for metric, value in compute_classification_metrics(labels, scores, scores >= threshold).items():
            yield Measurement(model, data, level, metric, value)


def measure_gp(name: str, gp: DGPMIL | VGPMIL, tests: Mapping[str, Bags]) -> Iterator[Measurement]:
    """Yield the slice and scan metrics of `gp`, named `name`, on each data set in `tests`."""
    for data, bags in tests.items():
        probabilities = predict_probabilities(gp, bags.features)
        yield from measure_classifier(name, data, "slices", bags.slice_labels, probabilities)
        yield from measure_classifier(name, data, "scans", bags.bag_labels, bags.compute_bag_scores(probabilities))
