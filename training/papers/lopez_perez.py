"""López-Pérez 2022: Att-CNN and GPs from scans, or the GPs alone from the authors' feature tables."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from napari_dgpmil.inference.torch_backend import TorchBackend
from napari_dgpmil.models.nn.torch_model import TorchModel

from ..data.features import read_feature_table
from ..data.records import ScanRecord
from ..data.splits import split_by_patient
from ..engine.encoding import build_bags, encode_scans, get_scan_scores, get_slice_scores
from ..engine.synthetic_bags import ensure_bags
from ..recipes.configs import GPConfig, NetworkConfig
from ..recipes.paper_gp import train_paper_gp
from ..recipes.paper_networks import add_gp, extract_feature_bags, select_preprocessing, train_network_model
from .study import DataSplits, Measurement, Study, measure_classifier, measure_gp


def run_on_features(directory: Path, gp_names: Sequence[str], study: Study) -> Iterator[Measurement]:
    """Train `gp_names` on each RSNA test table in `directory`, and test on CQ500. No training table is public."""

    def measure(name: str, run_index: int) -> Iterator[Measurement]:
        train, test = (
            read_feature_table(directory / f"{data}-8d-run{run_index}.csv") for data in ("rsna-test", "cq500")
        )
        gp, _ = train_paper_gp(train, configs[name], study.get_run(run_index))
        return measure_gp(name, gp, {"cq500": test})

    configs = {name: study.get_recipe(GPConfig, name) for name in gp_names}
    for run_index in range(study.design.run_count):
        for name, config in configs.items():
            yield from study.measure_once((name, config, run_index), partial(measure, name, run_index))


def run_on_scans(data_sets: Sequence[Sequence[ScanRecord]], study: Study) -> Iterator[Measurement]:
    """Train on a sample of the first of `data_sets`. Test on another sample of it, and on each other set."""
    design, (records, *test_sets) = study.design, data_sets
    gp_names = {"mean-cnn": [], "att-cnn": [*design.gps, *design.ablation_names]}
    for feature_dim in design.feature_dims:
        gp_names[f"att-cnn features={feature_dim}"] = [f"{name} features={feature_dim}" for name in design.gps]
    experiments = [
        (name, study.get_recipe(NetworkConfig, name), {gp: study.get_recipe(GPConfig, gp) for gp in gps})
        for name, gps in gp_names.items()
    ]
    preprocessing = select_preprocessing(study.get_recipe(NetworkConfig, "att-cnn"), [*chain(*data_sets)])
    sample_size = design.train_scan_count + design.test_scan_count
    names = split_by_patient(
        records, {"used": sample_size, "unused": max(len(records) - sample_size, 0)}, study.run.seed
    )
    sample = [record for record, name in zip(records, names, strict=True) if name == "used"]
    splits = study.split_data([sample, *test_sets], preprocessing, design.test_scan_count / sample_size)
    for run_index in range(design.run_count):
        for experiment in experiments:
            key_parts = experiment, run_index, design.train_scan_count, design.test_scan_count
            yield from study.measure_once(key_parts, partial(_measure_network, *experiment, splits, study, run_index))


def _measure_network(
    name: str, config: NetworkConfig, gps: Mapping[str, GPConfig], splits: DataSplits, study: Study, run_index: int
) -> Iterator[Measurement]:
    run, test_bags = study.get_run(run_index), {}
    model = train_network_model(name, splits.train, splits.validation, config, run)
    study.save_model(model, f"{name} run{run_index}")
    for data, scans in splits.tests.items():
        encoded_scans = encode_scans(TorchBackend.from_model(model, run.device), scans)
        test_bags[data] = build_bags(scans, [encoded.encoder_output.features for encoded in encoded_scans])
        yield from measure_classifier(name, data, "slices", *get_slice_scores(encoded_scans))
        yield from measure_classifier(name, data, "scans", *get_scan_scores(encoded_scans))
    if not gps:
        return
    bags = extract_feature_bags(model, ensure_bags([*splits.train, *splits.validation], run.seed), run.device)
    for gp_name, gp_config in gps.items():
        gp_model = add_gp(gp_name, model, bags, gp_config, run)
        study.save_model(gp_model, f"{gp_name} run{run_index}")
        yield from measure_gp(gp_name, TorchModel.from_model(gp_model).gp, test_bags)
