import json
import pickle
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from napari_dgpmil import load_model
from napari_dgpmil.files import OutputExistsError
from napari_dgpmil.inference import TORCH_CPU, create_backend
from napari_dgpmil.models import BUNDLED_PATH, Model, ModelError, schema
from napari_dgpmil.models.model import _compute_checksum
from napari_dgpmil.models.nn.torch_model import TorchModel, build_module, predict_probabilities
from napari_dgpmil.models.spec import ModelSpec, PreprocessingConfig, Window
from support.small_models import VERSION_1_CONVNEXT_PATH, VERSION_1_VGPMIL_PATH, create_pixels, create_positions_mm


def read_header(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def save_and_load(model, directory):
    model.save(path := directory / "copy.safetensors")
    return load_model(path)


def assert_equal_models(actual, expected):
    assert (actual.spec, actual.graphs, actual.label) == (expected.spec, expected.graphs, expected.label)
    np.testing.assert_equal((actual.weights, actual.extras), (expected.weights, expected.extras))


def test_the_bundled_file_is_small_and_credits_its_training_data():
    assert BUNDLED_PATH.stat().st_size < 40e6
    assert "RSNA" in load_model().spec.attribution


def test_a_version_1_file_keeps_its_label_and_every_field():
    model = load_model(VERSION_1_CONVNEXT_PATH)
    assert model.label == "version-1 (a3d34dee)"
    assert model.spec == ModelSpec(
        "version-1",
        PreprocessingConfig((Window("brain", 40.0, 100.0),), image_size=64, crop_head=True, slab_mm=5.0),
        encoder={"kind": "convnext", "backbone": "test_convnext", "window_count": 1, "hidden_dim": 16},
        gp={
            "kind": "dgpmil", "input_dim": 4, "hidden_dims": [2], "inducing_point_count": 8, "bag_odds": 1e6,
            "linear_output_mean": True, "sample_count": 16,
        },
        gp_input={"kind": "pca", "feature_dim": 80, "component_count": 2},
        threshold=0.4,
        slice_threshold=0.2,
        attribution="Random weights.",
        metadata={"size": 64},
    )  # fmt: skip
    assert set(model.extras) == {"mean_image", "replay_inputs", "replay_labels", "replay_sources"}


@pytest.mark.parametrize("device", ["cpu", TORCH_CPU])
def test_a_version_1_encoder_gives_the_probabilities_of_its_release(device):
    backend = create_backend(load_model(VERSION_1_CONVNEXT_PATH), device)
    encoder_output = backend.encode(create_pixels())
    prediction = backend.predict(encoder_output, create_positions_mm())
    np.testing.assert_allclose(prediction.slice_probabilities, [0.04001, 0.10632, 0.39933], atol=0.01)
    assert encoder_output.mask_logits is None


def test_a_version_1_feature_model_gives_the_probabilities_of_its_release():
    model = load_model(VERSION_1_VGPMIL_PATH)
    probabilities = predict_probabilities(TorchModel.from_model(model).gp, np.eye(2, dtype=np.float32))
    np.testing.assert_allclose(probabilities, [0.9711, 0.9170], atol=1e-4)
    with pytest.raises(ModelError, match="feature table"):
        create_backend(model)


def test_the_version_1_arguments_of_the_six_layer_encoder_build_it():
    stored_spec = json.loads(read_header(VERSION_1_VGPMIL_PATH)["spec"])
    stored_spec["network"] = {"kind": "six-layer", "windows": 3, "size": 190, "features": 5, "attend": False}
    encoder = build_module(schema.decode_spec(json.dumps(stored_spec), 1).encoder)
    assert encoder.eval()(torch.zeros(1, 3, 190, 190)).features.shape == (1, 5) and not encoder.use_attention


@pytest.mark.parametrize("path", [VERSION_1_CONVNEXT_PATH, VERSION_1_VGPMIL_PATH])
def test_a_version_1_file_survives_saving_unchanged_and_modified(path, tmp_path):
    model = load_model(path)
    assert_equal_models(save_and_load(model, tmp_path / "unchanged"), model)
    modified = replace(model, spec=replace(model.spec, presets={"high": 0.1}, subtype_calibration=((1.5, -1.0),) * 5))
    loaded = save_and_load(modified, tmp_path / "modified")
    assert_equal_models(loaded, modified)
    assert loaded.label != model.label and modified.path is None
    assert read_header(loaded.path)["format_version"] == "2"
    assert load_file(loaded.path).keys() == load_file(path).keys()


def test_a_spec_without_a_defaulted_field_is_saved_with_a_valid_checksum(tmp_path):
    header, tensors = read_header(VERSION_1_VGPMIL_PATH), load_file(VERSION_1_VGPMIL_PATH)
    stored_spec = json.loads(header["spec"])
    del stored_spec["slice_threshold"]
    spec_text = json.dumps(stored_spec)
    save_file(tensors, tmp_path / "old", header | {"spec": spec_text, "sha256": _compute_checksum(spec_text, tensors)})
    assert save_and_load(load_model(tmp_path / "old"), tmp_path).spec.slice_threshold == 0.5


@pytest.mark.parametrize(
    ("dataclass", "keys"),
    [(ModelSpec, schema.SPEC_KEYS), (PreprocessingConfig, schema.PREPROCESSING_KEYS), (Window, schema.WINDOW_KEYS)],
)
def test_every_field_has_one_stored_name(dataclass, keys):
    assert sorted(keys.values()) == sorted(field.name for field in fields(dataclass))


def test_a_model_file_is_never_overwritten(tmp_path):
    (path := tmp_path / "model").write_bytes(b"earlier")
    with pytest.raises(OutputExistsError):
        load_model(VERSION_1_VGPMIL_PATH).save(path)
    assert path.read_bytes() == b"earlier"


def test_damaged_foreign_and_newer_files_get_an_error_that_names_the_cause(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    content = VERSION_1_CONVNEXT_PATH.read_bytes()
    (tmp_path / "truncated").write_bytes(content[:-1000])
    (tmp_path / "flipped").write_bytes(content[:-1000] + bytes([content[-1000] ^ 1]) + content[-999:])
    (tmp_path / "pickled").write_bytes(pickle.dumps(Payload()))
    save_file({"weight": np.ones(2)}, tmp_path / "foreign")
    newer_header = read_header(VERSION_1_VGPMIL_PATH) | {"format_version": str(schema.FORMAT_VERSION + 1)}
    save_file(load_file(VERSION_1_VGPMIL_PATH), tmp_path / "newer", newer_header)
    causes = {
        "truncated": "damaged",
        "flipped": "checksum",
        "pickled": "not a napari",
        "foreign": "not a napari",
        "newer": "Upgrade",
        "absent": "cannot be read",
    }
    for name, cause in causes.items():
        with pytest.raises(ModelError, match=f"{name}.*{cause}"):
            load_model(tmp_path / name)
    assert not (tmp_path / "executed").exists()


def test_an_invalid_graph_is_a_model_error():
    model = load_model(VERSION_1_CONVNEXT_PATH)
    with pytest.raises(ModelError, match="graph that cannot be run"):
        create_backend(Model(model.spec, model.weights, {"encoder": b"not ONNX"}, {}), "cpu")
