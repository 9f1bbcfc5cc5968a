"""`dgpmil train`: data and a recipe to one model file."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from napari_dgpmil.files import require_new_paths
from napari_dgpmil.models import Model, load_model
from napari_dgpmil.models.nn.torch_model import TorchModel
from napari_dgpmil.models.spec import ModelSpec
from napari_dgpmil.training_protocol import MIN_INFORMATIVE_CLASS_SIZE

from ..data.cache import cache_records
from ..data.features import read_feature_table
from ..data.records import DataError, ScanRecord, require_both_classes
from ..data.sources import is_feature_table, read_records
from ..data.splits import require_enough_patients, split_holdout
from ..engine.synthetic_bags import ensure_bags
from ..evaluation.predictions import predict_scans
from ..evaluation.summaries import summarize_scans
from ..monitor import console, emit_event, log_message
from ..run_config import RunConfig, is_main_process
from .adapt import adapt
from .bundled.config import BundledConfig
from .configs import AdaptConfig, GPConfig, NetworkConfig, get_recipe, get_typed_recipe
from .paper_gp import train_paper_gp
from .paper_networks import (
    VALIDATION_FRACTION,
    add_gp,
    extract_feature_bags,
    select_preprocessing,
    train_network_model,
)
from .result import Comparison, TrainingResult, write_split
from .settings import Settings

MAX_COMPARED_SCAN_COUNT = 400


def train(
    data_paths: Sequence[Path],
    output_path: Path,
    recipe_name: str,
    settings: Settings,
    run: RunConfig,
    picture_window: str | None = None,
    base_path: Path | None = None,
) -> None:
    """Train a model, and save it with its split.

    Args:
        data_paths: Data sets, label tables or review directories, or one feature table.
        output_path: The new model file.
        recipe_name: A key of RECIPES.
        settings: From `parse_settings`.
        run: The hardware, the directories and the seed.
        picture_window: The window that PNG or JPEG images were saved in.
        base_path: The model that `adapt` starts from, and that any new model is compared with.
    """
    split_path, name = output_path.with_suffix(".split.csv"), output_path.stem
    require_new_paths(output_path, split_path)
    config = get_recipe(recipe_name, settings)
    base = load_model(base_path) if base_path else None
    if any(map(is_feature_table, data_paths)):
        if len(data_paths) > 1 or not isinstance(config, GPConfig):
            raise DataError("A feature table must be the only data, with the recipe vgpmil or dgpmil2 to dgpmil4.")
        result = TrainingResult(_train_on_features(data_paths[0], config, run, name), {})
    elif isinstance(config, AdaptConfig):
        base = base or load_model()
        result = adapt(read_records(data_paths, picture_window), base, config, run, name)
    elif isinstance(config, BundledConfig):
        from .bundled.recipe import train_bundled  # Imports timm, which is slow.

        result = train_bundled(read_records(data_paths, picture_window), config, run, name)
    else:
        result = _train_paper_recipe(read_records(data_paths, picture_window), recipe_name, settings, run)
    if not is_main_process():
        return
    result.model.save(output_path)
    log_message(f"Saved {output_path}")
    if result.split:
        write_split(split_path, result.split)
        if comparison := result.comparison or (base and _compare_on_held_out_scans(base, result, run.device)):
            _report_comparison(comparison)


def _compare_on_held_out_scans(base: Model, result: TrainingResult, device: str) -> Comparison:
    records = [record for record, split_name in result.split.items() if split_name in ("test", "validation")]
    records = records[:: len(records) // (MAX_COMPARED_SCAN_COUNT + 1) + 1]
    return {model.label: predict_scans(records, model, device).scans for model in (base, result.model)}


def _report_comparison(comparison: Comparison) -> None:
    table = pd.DataFrame({label: summarize_scans(scans) for label, scans in comparison.items()})
    labels, caution = next(iter(comparison.values())).label, ""
    positive_count, negative_count = (labels == 1).sum(), (labels == 0).sum()
    if min(positive_count, negative_count) < MIN_INFORMATIVE_CLASS_SIZE:
        caution = (
            f"With {positive_count} positive and {negative_count} negative scans, this comparison is too small to "
            f"tell a real difference from chance. It needs at least {MIN_INFORMATIVE_CLASS_SIZE} of each."
        )
    console.print(f"On held-out scans:\n{table.to_string()}\n{caution}".rstrip(), soft_wrap=True)
    emit_event(comparison=table.to_dict("split"), caution=caution)


def _train_on_features(table_path: Path, config: GPConfig, run: RunConfig, name: str) -> Model:
    bags = read_feature_table(table_path)
    require_both_classes(bags.bag_labels.tolist(), str(table_path))
    gp, gp_config = train_paper_gp(bags, config, run)
    attribution = f"The feature table {table_path.name}."
    spec = ModelSpec(name, None, None, gp_config, attribution=attribution, metadata=config.model_dump())
    torch_model = TorchModel(spec)
    torch_model.gp = gp
    return torch_model.to_model(spec)


def _train_paper_recipe(records: Sequence[ScanRecord], name: str, settings: Settings, run: RunConfig) -> TrainingResult:
    config = get_recipe(name, settings)
    network_name = "att-cnn" if isinstance(config, GPConfig) else name
    network_config = get_typed_recipe(NetworkConfig, network_name, settings)
    require_enough_patients(records)
    scans = cache_records(records, select_preprocessing(network_config, records), run.cache_directory)
    split = split_holdout([scan.record for scan in scans], "validation", VALIDATION_FRACTION, run.seed)
    train_scans, validation_scans = (
        [scan for scan in scans if split[scan.record] == split_name] for split_name in ("train", "validation")
    )
    model = train_network_model(network_name, train_scans, validation_scans, network_config, run)
    if isinstance(config, GPConfig):
        bags = extract_feature_bags(model, ensure_bags(train_scans, run.seed), run.device)
        model = add_gp(name, model, bags, config, run)
    return TrainingResult(model, split)
