"""The default recipe: adapt a model's DGPMIL, calibration and thresholds to one site. The encoder is unchanged."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from napari_dgpmil.detection import Status
from napari_dgpmil.inference import create_backend
from napari_dgpmil.models import Model
from napari_dgpmil.models.nn.dgpmil import DGPMIL
from napari_dgpmil.models.nn.torch_model import TorchModel
from napari_dgpmil.models.spec import ModelSpec

from ..data.cache import CachedScan, cache_records
from ..data.features import Bags
from ..data.records import UNKNOWN, DataError, ScanRecord
from ..data.splits import assign_splits, require_enough_patients
from ..engine.adaptation import Adapter
from ..engine.calibration import compute_thresholds
from ..engine.encoding import build_bags, discount_scan
from ..engine.gp_fit import GPSchedule
from ..engine.latents import LatentBags
from ..monitor import log_message, track_progress
from ..run_config import RunConfig
from .configs import AdaptConfig
from .label_checks import require_plausible_labels
from .result import TrainingResult

REPLAY_NAMES = ("replay_inputs", "replay_labels", "replay_sources")  # keys of Model.extras
MAX_NEW_REPLAY_COUNT = 2000  # slices that one adaptation adds to the replay buffer


def adapt(records: Sequence[ScanRecord], base: Model, config: AdaptConfig, run: RunConfig, name: str) -> TrainingResult:
    """Return `base` adapted to `records` as the model `name`, with a cross-validated comparison of the two.

    Every scan is trained on, unless its table declares it "validation" or "test"; those then give the comparison.
    """
    if not (base.spec.preprocessing and all(key in base.extras for key in REPLAY_NAMES)):
        raise DataError(f"adapt needs the bundled model or one made from it; {base.label} is neither.")
    require_enough_patients(records)
    scans = cache_records(records, base.spec.preprocessing, run.cache_directory)
    split = assign_splits([scan.record for scan in scans], {"train": 1})
    scans = [scan for scan in scans if split[scan.record] == "train"]
    records = [scan.record for scan in scans]
    require_enough_patients(records)

    torch_model = TorchModel.from_model(base)
    bags = compute_gp_input_bags(base, torch_model, scans, run.device)
    site = LatentBags.from_gp(torch_model.gp, bags)
    require_plausible_labels(records, site)
    adapter = create_adapter(base, torch_model.gp, config, run.seed).select_replay_weight(site)
    adaptation = adapter.fit_adaptation(records, site)

    metadata = config.model_dump() | {"adapted_from": base.label, "scan_count": len(records)}
    spec = replace(adaptation.update_gp(torch_model.gp), name=name, metadata=metadata)
    model = torch_model.to_model(spec, _extend_replay_buffer(base, bags, run.seed), encoder_source=base)
    log_message(
        f"Adapted to {len(records)} scans. Threshold: {base.spec.threshold:.2f} before, {spec.threshold:.2f} now."
    )
    if len(records) < len(split):
        return TrainingResult(model, split)
    tables = {base.label: tabulate_scans(base.spec, site), model.label: _cross_validate(adapter, records, site)}
    return TrainingResult(model, split, tables)


def compute_gp_input_bags(model: Model, torch_model: TorchModel, scans: Sequence[CachedScan], device: str) -> Bags:
    """Encode `scans` with `model` on `device`, and return the inputs of the GP of its `torch_model`."""
    backend, inputs = create_backend(model, device), []
    for scan in track_progress(scans, "Encoding scans"):
        output = discount_scan(scan, backend.encode(scan.read_pixels(), with_masks=False), model.spec.bone_discount)
        inputs.append(torch_model.compute_gp_inputs(output, scan.positions_mm))
    return build_bags(scans, inputs)


def create_adapter(base: Model, gp: DGPMIL, config: AdaptConfig, seed: int) -> Adapter:
    """Return the Adapter of `config` for `base`, whose GP is `gp`. `seed` selects the folds."""
    inputs, labels, sources = (base.extras[name] for name in REPLAY_NAMES)
    replay = LatentBags.from_gp(gp, Bags(inputs, np.arange(len(labels)), labels, labels, tuple(map(str, sources))))
    return Adapter(
        base.spec, replay, GPSchedule(config.gp_epoch_count, config.gp_learning_rate), config.fold_count, seed
    )


def _extend_replay_buffer(base: Model, bags: Bags, seed: int) -> dict[str, np.ndarray]:
    """Return the extras of `base` with labeled slices of `bags` as a new source, which later adaptations preserve."""
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(bags.slice_labels != UNKNOWN))[:MAX_NEW_REPLAY_COUNT]
    additions = (
        bags.features[rows],
        bags.slice_labels[rows],
        np.full(len(rows), base.extras["replay_sources"].max() + 1),
    )
    return dict(base.extras) | {
        name: np.concatenate([base.extras[name], values.astype(base.extras[name].dtype)])
        for name, values in zip(REPLAY_NAMES, additions, strict=True)
    }


def _cross_validate(adapter: Adapter, records: Sequence[ScanRecord], site: LatentBags) -> pd.DataFrame:
    """Predict each scan by a whole adaptation, thresholds included, to the folds without it."""
    tables = []
    for is_held_out in track_progress(adapter.split_into_folds(records), "Cross-validating"):
        train_records = [records[index] for index in np.flatnonzero(~is_held_out)]
        adaptation = adapter.fit_adaptation(train_records, site.select_bags(~is_held_out))
        tables.append(tabulate_scans(adaptation.spec, adaptation.adjust_predictions(site.select_bags(is_held_out))))
    return pd.concat(tables, ignore_index=True)


def tabulate_scans(spec: ModelSpec, site: LatentBags) -> pd.DataFrame:
    """Return the label, probability, status and uncertain flag of each scan of `site`, at the thresholds of `spec`."""
    probabilities, thresholds = site.scan_probabilities, compute_thresholds(spec, site)
    low, high = (site.compute_bag_scores(ndtr(site.mean + ndtri(q) * np.sqrt(site.variance))) for q in (0.05, 0.95))
    return pd.DataFrame({
        "label": site.bag_labels,
        "probability": probabilities,
        "status": np.where(probabilities >= thresholds, Status.ICH_SUSPECTED.value, Status.NO_ICH_FOUND.value),
        "uncertain": (low < thresholds) & (thresholds <= high),
    })  # fmt: skip
