"""The bundled recipe: the train split fits the encoder, and the validation split fits everything else."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from napari_dgpmil.inference import create_backend
from napari_dgpmil.models import WINDOWS, Model
from napari_dgpmil.models.nn.attention_cnn import ConvNeXtAttention
from napari_dgpmil.models.nn.torch_model import TorchModel
from napari_dgpmil.models.spec import ModelSpec, PreprocessingConfig, Window
from napari_dgpmil.scans import PICTURE_WINDOWS

from ...data.cache import CachedScan, cache_records
from ...data.records import DataError, ScanRecord
from ...data.sources import get_attribution
from ...data.splits import assign_splits
from ...engine.encoding import compute_mean_image, discount_scan
from ...run_config import RunConfig
from ..result import TrainingResult
from .calibration import select_bone_discount
from .config import BundledConfig
from .encoder import train_encoder
from .head import COMPONENT_COUNT, GP_CONFIG, fit_head
from .validation_set import ValidationScan, encode_validation_scans

BRAIN_WINDOW = Window("brain", *PICTURE_WINDOWS["brain"])
SPLIT_FRACTIONS = {"train": 0.76, "validation": 0.12, "test": 0.12}  # for data without a split column
EXTERNAL_SOURCE = "ct-ich"  # never trains the encoder beside other sources, as in the papers
MAX_VALIDATION_SCAN_COUNT = 2000  # bounds the memory of the GP's inputs
HEAD_SETTINGS = {"fold_count", "gp_epoch_count", "gp_learning_rate"}


def train_bundled(records: Sequence[ScanRecord], config: BundledConfig, run: RunConfig, name: str) -> TrainingResult:
    """Train a model called `name` on `records`, with the settings of `config` and the hardware of `run`."""
    preprocessing = select_preprocessing(records, config)
    scans = cache_records(records, preprocessing, run.cache_directory)
    split = split_records([scan.record for scan in scans], run.seed)
    train_scans, validation_scans = (
        [scan for scan in scans if split[scan.record] == split_name] for split_name in ("train", "validation")
    )
    validation_scans = validation_scans[:: len(validation_scans) // MAX_VALIDATION_SCAN_COUNT + 1]
    _check_validation_scans(validation_scans, config.fold_count)

    encoder_config = {
        "kind": "convnext",
        "backbone": config.backbone,
        "window_count": len(preprocessing.windows),
        "mlp_ratio": config.mlp_ratio,
        "has_decoder": True,
    }
    encoder_run = run.extend_key([scan.key for scan in train_scans], config.model_dump(exclude=HEAD_SETTINGS))
    encoder = train_encoder(train_scans, encoder_config, config, encoder_run)
    spec = ModelSpec(
        name, preprocessing, encoder_config, None, attribution=get_attribution(records), metadata=config.model_dump()
    )
    encoder_model = _export_encoder(encoder, spec, train_scans)
    encoded_scans = encode_validation_scans(create_backend(encoder_model, run.device), validation_scans)
    return TrainingResult(add_gp(encoder_model, encoded_scans, config, run), split)


def select_preprocessing(records: Sequence[ScanRecord], config: BundledConfig) -> PreprocessingConfig:
    """Use the brain window alone if any of `records` is a raster image, and three windows otherwise."""
    has_raster_images = any(record.is_raster_image for record in records)
    windows = (BRAIN_WINDOW,) if has_raster_images else (BRAIN_WINDOW, WINDOWS["subdural"], WINDOWS["bone"])
    return PreprocessingConfig(
        windows, config.image_size, crop_head=True, slab_mm=5.0, crop_skull=True, max_noise_hu=5.0, undo_upsampling=True
    )


def split_records(records: Sequence[ScanRecord], seed: int) -> dict[ScanRecord, str]:
    """Return each record's split: the declared one, "validation" for EXTERNAL_SOURCE, or else one drawn by `seed`."""
    internal = [record for record in records if record.source != EXTERNAL_SOURCE] or records
    return dict.fromkeys(records, "validation") | assign_splits(internal, SPLIT_FRACTIONS, seed)


def add_gp(encoder_model: Model, scans: Sequence[ValidationScan], config: BundledConfig, run: RunConfig) -> Model:
    """Return the encoder of `encoder_model` with a new GP, calibration and thresholds, all fitted to `scans`."""
    gp_input = {"kind": "pca", "feature_dim": scans[0].output.features.shape[1], "component_count": COMPONENT_COUNT}
    discount = select_bone_discount(scans)
    scans = [encoded._replace(output=discount_scan(encoded.scan, encoded.output, discount)) for encoded in scans]
    spec = replace(encoder_model.spec, gp=GP_CONFIG, gp_input=gp_input, bone_discount=discount)
    torch.manual_seed(run.seed)
    model = TorchModel(spec)
    model.encoder = TorchModel.from_model(encoder_model).encoder
    spec, replay_buffer = fit_head(model, spec, scans, config, run)
    return model.to_model(spec, {**encoder_model.extras, **replay_buffer}, encoder_source=encoder_model)


def _export_encoder(encoder: ConvNeXtAttention, spec: ModelSpec, train_scans: Sequence[CachedScan]) -> Model:
    model = TorchModel(spec)
    model.encoder.load_state_dict(encoder.state_dict())
    model.half().float()  # Weights that are exact in float16 are stored in half the space.
    return model.to_model(spec, {"mean_image": compute_mean_image(train_scans)})


def _check_validation_scans(scans: Sequence[CachedScan], fold_count: int) -> None:
    patient_count = min(
        len({scan.record.patient for scan in scans if scan.record.label == label and label in scan.labels[:, 0]})
        for label in (0, 1)
    )
    slab_count = sum(len(scan.labels) for scan in scans)
    if patient_count < fold_count or slab_count < COMPONENT_COUNT:
        raise DataError(
            f"The bundled recipe needs {fold_count} validation patients of each class with slice labels, and "
            f"{COMPONENT_COUNT} validation slices. There are {patient_count} and {slab_count}. Use the adapt recipe."
        )
