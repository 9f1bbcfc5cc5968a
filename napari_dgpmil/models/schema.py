"""The model file's stored names and their migrations.

Stored names never change. To rename something in Python, change or add the right side of an entry here.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from .spec import ModelSpec, PreprocessingConfig, Window

FORMAT, FORMAT_VERSION = "napari-dgpmil model", 2

type JsonObject = dict[str, Any]

# Each table maps a stored name to its Python name.
SPEC_KEYS = {
    "name": "name",
    "preparation": "preprocessing",
    "network": "encoder",
    "gp": "gp",
    "summary": "gp_input",
    "threshold": "threshold",
    "slice_threshold": "slice_threshold",
    "mask_threshold": "mask_threshold",
    "bone_discount": "bone_discount",
    "subtype_calibration": "subtype_calibration",
    "presets": "presets",
    "credit": "attribution",
    "notes": "metadata",
}
PREPROCESSING_KEYS = {
    "windows": "windows",
    "size": "image_size",
    "crop_head": "crop_head",
    "slab_mm": "slab_mm",
    "crop_skull": "crop_skull",
    "max_noise_hu": "max_noise_hu",
    "undo_upsampling": "undo_upsampling",
}
WINDOW_KEYS = {"name": "name", "centre": "center", "width": "width"}
# Constructor arguments, tensors and graph inputs and outputs that are not listed have the same name in both.
MODULE_ARGUMENTS = {
    "windows": "window_count",
    "size": "image_size",
    "width": "hidden_dim",
    "drop_path": "drop_path_rate",
    "attend": "use_attention",
    "features": "feature_dim",
    "components": "component_count",
    "inputs": "input_dim",
    "hidden": "hidden_dims",
    "inducing": "inducing_point_count",
    "h": "bag_odds",
    "linear_last": "linear_output_mean",
    "draws": "sample_count",
}
TENSOR_PREFIXES = {  # The first match applies.
    "weights/network.cells.": "weights/encoder.patch_classifier.",
    "weights/network.": "weights/encoder.",
    "weights/summary.centre": "weights/gp_input.center",
    "weights/summary.": "weights/gp_input.",
    "weights/gp.points": "weights/gp.inducing_points",
    "weights/gp.normal_draws": "weights/gp.normal_quantiles",
    "extras/memory_": "extras/replay_",
}
GRAPH_VALUES = {
    "scores": "attention_logits",
    "evidence": "activation_map",
    "probability": "slice_probabilities",
    "draws": "slice_samples",
    "scan_probability": "scan_probabilities",
    "scan_draws": "scan_samples",
}


def encode_spec(spec: ModelSpec) -> str:
    """Return `spec` as JSON in the current format version."""
    fields = asdict(spec)
    if preprocessing := fields["preprocessing"]:
        preprocessing["windows"] = [
            _rename_keys(window, invert_names(WINDOW_KEYS)) for window in preprocessing["windows"]
        ]
        fields["preprocessing"] = _rename_keys(preprocessing, invert_names(PREPROCESSING_KEYS))
    return json.dumps(
        _rename_keys(_rename_module_arguments(fields, invert_names(MODULE_ARGUMENTS)), invert_names(SPEC_KEYS))
    )


def decode_spec(text: str, format_version: int) -> ModelSpec:
    """Parse the JSON `text` of a file of `format_version`. A key that is absent takes its default."""
    stored = json.loads(text)
    if format_version == 1:
        stored = _migrate_from_version_1(stored)
    fields = _rename_module_arguments(_rename_keys(stored, SPEC_KEYS), MODULE_ARGUMENTS)
    if fields["preprocessing"]:
        preprocessing = _rename_keys(fields["preprocessing"], PREPROCESSING_KEYS)
        windows = tuple(Window(**_rename_keys(window, WINDOW_KEYS)) for window in preprocessing.pop("windows"))
        fields["preprocessing"] = PreprocessingConfig(windows, **preprocessing)
    fields["subtype_calibration"] = tuple(map(tuple, fields.get("subtype_calibration", ())))
    return ModelSpec(**fields)


def encode_tensor_name(name: str) -> str:
    """Return the stored name of the tensor "group/name"."""
    return _replace_prefix(name, invert_names(TENSOR_PREFIXES))


def decode_tensor_name(stored_name: str) -> str:
    """Invert `encode_tensor_name`."""
    return _replace_prefix(stored_name, TENSOR_PREFIXES)


def invert_names(names: Mapping[str, str]) -> dict[str, str]:
    """Swap the keys and values of `names`."""
    return {value: key for key, value in names.items()}


def _migrate_from_version_1(stored: JsonObject) -> JsonObject:
    """Version 1 had one kind of GP input transform, and did not name it."""
    return {**stored, "summary": stored.get("summary") and {"kind": "pca", **stored["summary"]}}


def _rename_module_arguments(fields: JsonObject, names: Mapping[str, str]) -> JsonObject:
    return fields | {key: _rename_keys(fields[key], names) for key in ("encoder", "gp", "gp_input") if fields.get(key)}


def _rename_keys(values: JsonObject, names: Mapping[str, str]) -> JsonObject:
    return {names.get(key, key): value for key, value in dict(values).items()}


def _replace_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)
