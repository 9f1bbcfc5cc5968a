"""The settings that apply to every scan of a batch."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from napari_dgpmil.detection import resolve_threshold
from napari_dgpmil.models import BUNDLED_PATH, Model, ModelError, load_model


class ModelReference(NamedTuple):
    """Identifies a model file to a worker process, which loads it once."""

    path: Path | None  # None is the worker's own bundled model
    checksum: str


@dataclass(frozen=True)
class BatchOptions:
    """`model`, `device` and `threshold` are the arguments of `detect`. An invalid `threshold` raises at once."""

    model: Model | ModelReference
    device: str = "auto"
    threshold: float | str | None = None
    include_identifiers: bool = False  # patient id, study date, accession number and UIDs
    include_reviews: bool = False  # apply the user's saved reviews
    include_files: bool = False  # build each scan's images, NIfTI and DICOM files
    use_result_store: bool = False  # read and write the results in the user data directory

    def __post_init__(self) -> None:
        if isinstance(self.model, Model) and self.threshold is not None:
            resolve_threshold(self.threshold, self.model.spec)

    def get_model(self) -> Model:
        """Return the model, loading it if this process holds only a ModelReference."""
        return self.model if isinstance(self.model, Model) else _load_referenced_model(self.model)

    def detach_model(self) -> BatchOptions:
        """Return options that are cheap to pickle. A model that was not loaded from a file stays attached."""
        if not isinstance(self.model, Model) or self.model.path is None:
            return self
        path = None if self.model.path.resolve() == BUNDLED_PATH.resolve() else self.model.path
        return replace(self, model=ModelReference(path, self.model.checksum))


@cache
def get_version() -> str:
    """Return the installed version of this package."""
    return version("napari-dgpmil")


@lru_cache(maxsize=2)
def _load_referenced_model(reference: ModelReference) -> Model:
    model = load_model(reference.path)
    if model.checksum != reference.checksum:
        raise ModelError(f"The worker's model {model.label} differs from the batch's ({reference.checksum[:8]}).")
    return model
