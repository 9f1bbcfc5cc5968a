"""Train either paper's CNN, and a GP on its features."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from napari_dgpmil.inference.torch_backend import TorchBackend
from napari_dgpmil.models import Model
from napari_dgpmil.models.nn.torch_model import TorchModel, build_module
from napari_dgpmil.models.spec import ModelSpec, PreprocessingConfig

from ..data.cache import CachedScan
from ..data.features import Bags
from ..data.records import DataError, ScanRecord
from ..data.sources import get_attribution
from ..engine.batches import Augmentation, ScanBatches, SliceBatches, list_labeled_slices
from ..engine.encoding import build_bags, compute_mean_image, encode_scans, get_scan_scores, get_slice_scores
from ..engine.synthetic_bags import ensure_bags
from ..engine.trainer import fit
from ..evaluation.metrics import compute_roc_threshold
from ..run_config import RunConfig
from ..transforms.paper_augmentation import augment_slice
from .configs import GPConfig, NetworkConfig
from .paper_gp import train_paper_gp
from .paper_module import NetworkModule

VALIDATION_FRACTION = 0.2  # of patients
MIN_SIX_LAYER_IMAGE_SIZE = 190


def select_preprocessing(config: NetworkConfig, records: Sequence[ScanRecord]) -> PreprocessingConfig:
    """Return the preprocessing of `config`. The papers do not crop, unless some of `records` are already cropped."""
    if len(config.windows) > 1 and (names := [record.name for record in records if record.is_raster_image]):
        raise DataError(
            f"This recipe uses {len(config.windows)} windows, but {names[0]} is PNG or JPEG images, which hold only "
            "the brain window. Use DICOM or NIfTI, which hold Hounsfield units."
        )
    if config.kind == "six-layer" and config.image_size < MIN_SIX_LAYER_IMAGE_SIZE:
        raise DataError(
            f"size={config.image_size}, but the six-layer network needs {MIN_SIX_LAYER_IMAGE_SIZE} or more."
        )
    return PreprocessingConfig(config.windows, config.image_size, any(record.is_cropped for record in records))


def train_network(
    name: str,
    train_scans: Sequence[CachedScan],
    validation_scans: Sequence[CachedScan],
    config: NetworkConfig,
    run: RunConfig,
    slices: np.ndarray | None = None,
) -> tuple[TorchModel, ModelSpec]:
    """Train the network of `config`, and return its best epoch with its spec.

    Args:
        name: Names the model and its checkpoints.
        train_scans: Single slices are sampled into bags if `config` trains on whole scans.
        validation_scans: Select the epoch.
        config: The architecture and the optimization.
        run: The hardware, the directories and the seed.
        slices: Restricts training to these rows of `list_labeled_slices(train_scans)`.
    """

    def create_batches(
        scans: Sequence[CachedScan], augmentation: Augmentation | None = None, slices: np.ndarray | None = None
    ) -> ScanBatches:
        if not config.slices_per_step:
            return ScanBatches(ensure_bags(scans, run.seed), run.seed, augmentation)
        if not (labeled_slices := list_labeled_slices(scans))[:, 2].any():
            raise DataError(f"The recipe {name} needs positive slice labels in the train and validation splits.")
        slices = labeled_slices if slices is None else slices
        return SliceBatches(scans, run.seed, augmentation, slices, config.slices_per_step)

    encoder_config: dict[str, object] = {"kind": config.kind}
    if config.kind == "six-layer":
        encoder_config |= {name: getattr(config, name) for name in ("image_size", "feature_dim", "use_attention")}
        encoder_config["window_count"] = len(config.windows)
    records = [scan.record for scan in train_scans]
    spec = ModelSpec(name, select_preprocessing(config, records), encoder_config, gp=None)
    batches = create_batches(train_scans, augment_slice if config.augment else None, slices)
    torch.manual_seed(run.seed)
    torch_model = TorchModel(spec)
    if config.pretrained and config.kind != "six-layer":
        torch_model.encoder = build_module(encoder_config, pretrained=True)
    scan_keys = [[scan.key for scan in scans] for scans in (train_scans, validation_scans)]
    fit(
        NetworkModule(name, torch_model.encoder, batches, create_batches(validation_scans), config),
        run.extend_key(config, scan_keys, None if slices is None else slices.tobytes()),
    )
    return torch_model, replace(spec, attribution=get_attribution(records), metadata=config.model_dump())


def train_network_model(
    name: str,
    train_scans: Sequence[CachedScan],
    validation_scans: Sequence[CachedScan],
    config: NetworkConfig,
    run: RunConfig,
) -> Model:
    """Export `train_network`'s result. Teneggi's learners get thresholds from `validation_scans`; the rest use 0.5."""
    torch_model, spec = train_network(name, train_scans, validation_scans, config, run)
    if config.focal_alpha:
        encoded = encode_scans(TorchBackend(torch_model.encoder, run.device), ensure_bags(validation_scans, run.seed))
        threshold = compute_roc_threshold(*get_scan_scores(encoded))
        slice_threshold = compute_roc_threshold(*get_slice_scores(encoded)) if config.slices_per_step else threshold
        spec = replace(spec, threshold=threshold, slice_threshold=min(slice_threshold, threshold))
    return torch_model.to_model(spec, {"mean_image": compute_mean_image(train_scans)})


def extract_feature_bags(model: Model, scans: Sequence[CachedScan], device: str) -> Bags:
    """Return the features that the encoder of `model`, run on `device`, computes for `scans`."""
    encoded_scans = encode_scans(TorchBackend.from_model(model, device), scans)
    return build_bags(scans, [encoded.encoder_output.features for encoded in encoded_scans])


def add_gp(name: str, model: Model, bags: Bags, config: GPConfig, run: RunConfig) -> Model:
    """Return `model`, renamed to `name`, with the GP of `config` fitted to the scan labels of its features `bags`."""
    torch_model = TorchModel.from_model(model)
    torch_model.gp, gp_config = train_paper_gp(bags, config, run)
    spec = replace(model.spec, name=name, gp=gp_config, metadata={**model.spec.metadata, **config.model_dump()})
    return torch_model.to_model(spec, model.extras, encoder_source=model)
