from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from napari_dgpmil import detect, load_model
from napari_dgpmil.models.nn.attention_cnn import ConvNeXtAttention
from napari_dgpmil_training.data.records import ScanRecord
from napari_dgpmil_training.engine.module import BatchIndex
from napari_dgpmil_training.recipes.bundled.batches import SliceBatches
from napari_dgpmil_training.recipes.bundled.calibration import compute_presets, compute_sample_weights, select_threshold
from napari_dgpmil_training.recipes.bundled.config import BundledConfig
from napari_dgpmil_training.recipes.bundled.pruning import prune_mlps
from napari_dgpmil_training.recipes.bundled.recipe import select_preprocessing, split_records

QUICK_SETTINGS = {
    "backbone": "convnext_atto", "pretrained": "false", "size": 64, "batch": 8,
    "steps": 2, "coarse_steps": 1, "fine_steps": 1, "pruned_coarse_steps": 1, "pruned_fine_steps": 1,
    "folds": 2, "gp_epochs": 1,
}  # fmt: skip
RECORDS = [ScanRecord(str(index), "site", str(index), index % 2, "", None) for index in range(40)]


@pytest.fixture(scope="module")
def table_path(positive_scan, negative_scan, tmp_path_factory):
    """48 PNG slices, each rotated by its own angle; half are in the validation split, and positives have masks."""
    directory, rows = tmp_path_factory.mktemp("slices"), []
    for index in range(48):
        label, slice_index, angle = index % 2, 12 + index % 5, 7 * index
        hu = (positive_scan if label else negative_scan).hu[slice_index]
        Image.fromarray(((hu + 10) * 2.55).clip(0, 255).astype(np.uint8)).rotate(angle).save(directory / f"{index}.png")
        mask = label * (positive_scan.hu[slice_index] - negative_scan.hu[slice_index] > 25)
        Image.fromarray(255 * mask.astype(np.uint8)).rotate(angle).save(directory / f"mask-{index}.png")
        rows.append((f"{index}.png", label, f"mask-{index}.png", index, "train" if index < 20 else "validation"))
    pd.DataFrame(rows, columns=["path", "label", "mask_path", "patient", "split"]).to_csv(
        directory / "labels.csv", index=False
    )
    return directory / "labels.csv"


def test_recipe_trains_a_model_with_a_gp_and_a_decoder(table_path, dgpmil, positive_scan, tmp_path):
    settings = [f"--set={key}={value}" for key, value in QUICK_SETTINGS.items()]
    model_path = tmp_path / "new.safetensors"
    dgpmil("train", table_path, "--recipe", "bundled", "--picture-window", "brain", "--out", model_path, *settings)
    model = load_model(model_path)
    result = detect(positive_scan, model)
    assert result.mask.shape == positive_scan.hu.shape and result.low < result.high
    assert model.spec.presets["balanced"] == pytest.approx(model.spec.threshold)
    assert len(model.extras["replay_labels"]) == 28  # only the validation split fits the GP


@pytest.mark.parametrize(("setting", "expected"), [("batch=6", "multiple of 4"), ("size=100", "multiple of 32")])
def test_invalid_settings_are_named(table_path, dgpmil, tmp_path, setting, expected):
    arguments = table_path, "--recipe", "bundled", "--out", tmp_path / "new.safetensors", "--set", setting
    assert expected in dgpmil("train", *arguments, status=2).output


def test_errors_are_sampled_more_often_at_the_same_class_balance():
    def create_scan(label, pixel_value):
        pixels, labels = np.full((1, 1, 4, 4), pixel_value, np.uint8), np.full((1, 6), label)
        readers = {"read_pixels": lambda: pixels, "read_masks": lambda: 0 * pixels[:, 0]}
        return SimpleNamespace(record=RECORDS[0], labels=labels, mask_annotated=[True], **readers)

    scans = [create_scan(label, pixel_value) for pixel_value, label in enumerate([0, 0, 1, 1])]
    batches = SliceBatches(scans, BundledConfig(batch_size=4000, synthetic_fraction=0), seed=0)
    batches.set_probabilities(np.array([0.1, 0.999, 0.9, 0.7]))
    frequencies = np.bincount(batches[BatchIndex(0, 0)].pixels[:, 0, 0, 0]) / 4000
    assert frequencies == pytest.approx([1 / 12, 5 / 12, 1 / 8, 3 / 8], abs=0.02)


@torch.no_grad()
def test_pruning_removes_duplicate_units_without_changing_the_outputs():
    torch.manual_seed(0)
    encoder = ConvNeXtAttention("convnext_atto", 1).eval()
    for block in encoder.blocks:
        block.gamma.fill_(1)
        for parameter in block.mlp.fc1.parameters():
            parameter.copy_(torch.cat([parameter.chunk(2)[0]] * 2))
    images = torch.rand(4, 1, 96, 96)
    expected = encoder(images).features
    prune_mlps(encoder, torch.rand(8, 16, 1, 96, 96), mlp_ratio=2)
    pruned = ConvNeXtAttention("convnext_atto", 1, mlp_ratio=2).eval()
    pruned.load_state_dict(encoder.state_dict())
    torch.testing.assert_close(pruned(images).features, expected, atol=0.02, rtol=0)


def test_ct_ich_never_trains_the_encoder_beside_other_data():
    external = [replace(record, source="ct-ich", patient=f"ct-ich/{record.patient}") for record in RECORDS]
    split = split_records(RECORDS + external, seed=0)
    assert {split[record] for record in external} == {"validation"}
    assert {split[record] for record in RECORDS} == {"train", "validation", "test"}


def test_three_windows_are_used_unless_there_are_raster_images():
    assert len(select_preprocessing(RECORDS, BundledConfig()).windows) == 3
    assert (
        len(select_preprocessing([*RECORDS, replace(RECORDS[0], is_raster_image=True)], BundledConfig()).windows) == 1
    )


def test_sample_weights_equalize_sources_at_the_target_prevalence():
    labels, sources = np.array([1, 1, 1, 0, 1, 0, 0, 0, 0]), np.array([0, 0, 0, 0, 1, 1, 1, 1, 1])
    weights = compute_sample_weights(labels, sources)
    assert np.average(labels, weights=weights) == pytest.approx(0.14)
    assert weights[sources == 0].sum() == pytest.approx(weights[sources == 1].sum())


def test_threshold_separates_the_classes_despite_an_outlier_and_favors_sensitivity():
    scores = np.r_[np.linspace(0.05, 0.2, 10), 0.01, np.linspace(0.8, 0.95, 9)]
    assert 0.3 < select_threshold(scores, np.repeat([0, 1], 10)) < 0.5


def test_threshold_rises_only_as_far_as_the_minimum_specificity_requires():
    labels = np.repeat([0, 1], 1000)
    scores = 1 / (1 + np.exp(-np.random.default_rng(0).normal(4 * labels - 4, 2)))
    specificities = [(scores[:1000] < select_threshold(scores, labels, None, limit)).mean() for limit in (0, 0.5, 0.9)]
    assert specificities[0] == specificities[1] < 0.8 and specificities[2] == pytest.approx(0.9, abs=0.02)


def test_presets_scale_the_odds_of_the_threshold():
    assert compute_presets(0.5) == pytest.approx({"sensitive": 0.25, "balanced": 0.5, "specific": 0.75})
