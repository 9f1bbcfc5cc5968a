"""A model and its file: safetensors with a JSON header. Loading a file executes no code from it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from os import PathLike
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from napari_dgpmil.files import write_new_file

from .schema import FORMAT, FORMAT_VERSION, decode_spec, decode_tensor_name, encode_spec, encode_tensor_name
from .spec import ModelError, ModelSpec

BUNDLED_PATH = Path(__file__).with_name("bundled.safetensors")


@dataclass(frozen=True, eq=False)
class Model:
    """An immutable model. Nothing here needs torch."""

    spec: ModelSpec
    weights: Mapping[str, np.ndarray]  # the state dict of a TorchModel
    graphs: Mapping[str, bytes]  # "encoder", "head" and optionally "decoder": ONNX, exported from the weights
    extras: Mapping[str, np.ndarray]  # "mean_image" for h-Shap; "replay_inputs", "_labels" and "_sources" for `adapt`

    @property
    def checksum(self) -> str:
        """The SHA-256 of the spec and the tensors, in hexadecimal."""
        return self._header["sha256"]

    @property
    def label(self) -> str:
        """Identifies the model in every result."""
        return f"{self.spec.name} ({self.checksum[:8]})"

    @cached_property
    def path(self) -> Path | None:
        """The absolute path of the file that `load_model` read; None for any other model."""
        return None

    @property
    def has_decoder(self) -> bool:
        """Whether the model predicts masks."""
        return "decoder" in self.graphs

    def save(self, path: str | PathLike[str]) -> None:
        """Write a new file at `path`. Raise OutputExistsError if it exists."""
        write_new_file(Path(path), save(self._collect_tensors(), self._header))

    @cached_property
    def _header(self) -> dict[str, str]:
        """The file's metadata. A loaded model keeps its file's, so that a copy has the same checksum and label."""
        spec_text = encode_spec(self.spec)
        checksum = _compute_checksum(spec_text, self._collect_tensors())
        return {"format": FORMAT, "format_version": str(FORMAT_VERSION), "spec": spec_text, "sha256": checksum}

    def _collect_tensors(self) -> dict[str, np.ndarray]:
        graphs = {name: np.frombuffer(graph, np.uint8) for name, graph in self.graphs.items()}
        groups = {"weights": self.weights, "graphs": graphs, "extras": self.extras}
        return {
            encode_tensor_name(f"{group}/{name}"): np.asarray(array, order="C")
            for group, arrays in groups.items()
            for name, array in arrays.items()
        }


def load_model(path: str | PathLike[str] | None = None) -> Model:
    """Load the model file at `path`, or the bundled model if `path` is None. Raise ModelError for a bad file."""
    if path is None:
        return _load_bundled_model()
    try:
        return _read_model_file(Path(path))
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error}") from error
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is damaged or is not a napari-dgpmil model: {error}") from error


@cache
def _load_bundled_model() -> Model:
    return load_model(BUNDLED_PATH)


def _read_model_file(path: Path) -> Model:
    with safe_open(path, "numpy") as file:
        header = file.metadata() or {}
        if header.get("format") != FORMAT:
            raise ModelError(f"{path} is a safetensors file, but not a napari-dgpmil model.")
        if (format_version := int(header["format_version"])) > FORMAT_VERSION:
            raise ModelError(f"{path} was saved by a newer napari-dgpmil. Upgrade to open it.")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
    if _compute_checksum(header["spec"], tensors) != header["sha256"]:
        raise ModelError(f"{path} is damaged: its contents do not match its checksum.")
    groups: dict[str, dict[str, np.ndarray]] = {"weights": {}, "graphs": {}, "extras": {}}
    for stored_name, array in tensors.items():
        group, name = decode_tensor_name(stored_name).split("/", 1)
        array.flags.writeable = False
        groups[group][name] = array
    graphs = {name: graph.tobytes() for name, graph in groups["graphs"].items()}
    model = Model(decode_spec(header["spec"], format_version), groups["weights"], graphs, groups["extras"])
    vars(model).update(_header=header, path=path.absolute())
    return model


def _compute_checksum(spec_text: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(spec_text.encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()
