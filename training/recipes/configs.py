"""The config of every recipe. `--set KEY=VALUE` changes a field; its key is its alias, or else its name."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from napari_dgpmil.models.spec import WINDOWS, Window

from ..data.records import DataError
from .bundled.config import BundledConfig
from .settings import Config, Settings

BRAIN = (WINDOWS["brain"],)
THREE_WINDOWS = (*BRAIN, WINDOWS["subdural"], WINDOWS["soft tissue"])


class AdaptConfig(Config):
    """Fine-tune a model's DGPMIL on the user's scans."""

    gp_epoch_count: Annotated[PositiveInt, Field(alias="gp_epochs")] = 50  # full-batch steps
    gp_learning_rate: Annotated[PositiveFloat, Field(alias="gp_rate")] = 0.15
    test_fraction: Annotated[float, Field(alias="held_out", ge=0, lt=1)] = 0.25  # of patients, in each fold

    @property
    def fold_count(self) -> int:
        """Of the cross-validation: from 2 to 10."""
        return round(1 / min(max(self.test_fraction, 0.1), 0.5))


class NetworkConfig(Config):
    """A paper's CNN. The defaults are those of López-Pérez 2022's Att-CNN."""

    kind: Annotated[str, Field(exclude=True)] = "six-layer"  # a key of MODULE_REGISTRY
    windows: Annotated[tuple[Window, ...], Field(exclude=True)] = THREE_WINDOWS
    epoch_count: Annotated[PositiveInt, Field(alias="epochs")] = 100
    learning_rate: Annotated[PositiveFloat, Field(alias="rate")] = 5e-4
    optimizer: Annotated[Literal["adam", "sgd"], Field(alias="optimiser")] = "adam"
    weight_decay: NonNegativeFloat = 0.0
    learning_rate_decay: Annotated[PositiveFloat, Field(alias="rate_decay")] = 1.0  # factor, every three epochs
    image_size: Annotated[int, Field(alias="size", ge=32)] = 512  # pixels
    slices_per_step: NonNegativeInt = 0  # 0 trains on whole scans
    scans_per_step: PositiveInt = 16  # batches whose gradients are accumulated
    focal_alpha: NonNegativeFloat = 0.0  # 0 selects plain cross-entropy
    augment: bool = False
    feature_dim: Annotated[PositiveInt, Field(alias="features")] = 8  # six-layer network only
    use_attention: Annotated[bool, Field(alias="attend")] = True  # six-layer network only
    pretrained: bool = True  # ResNet only
    passes_per_epoch: Annotated[PositiveInt, Field(alias="passes")] = 1
    early_stopping_epoch_count: Annotated[PositiveInt, Field(alias="patience")] = 1000


class GPConfig(Config):
    """A paper's GP, fitted to a feature table or to the features of a new Att-CNN."""

    layer_count: Annotated[PositiveInt, Field(alias="layers")] = 2  # 1 selects VGPMIL
    hidden_dim: Annotated[PositiveInt, Field(alias="width")] = 3
    inducing_point_count: Annotated[int, Field(alias="inducing", ge=2)] = 200
    gp_epoch_count: Annotated[PositiveInt, Field(alias="gp_epochs")] = 30
    gp_learning_rate: Annotated[PositiveFloat, Field(alias="gp_rate")] = 0.001
    iteration_count: Annotated[PositiveInt, Field(alias="iterations")] = 200  # VGPMIL only
    standardize: Annotated[bool, Field(alias="standardise")] = True


_RESNET = NetworkConfig(windows=BRAIN, epoch_count=15, learning_rate_decay=0.3, scans_per_step=1, augment=True)
_STRONG = {"kind": "resnet-strong", "learning_rate": 1e-5, "weight_decay": 1e-7, "slices_per_step": 4}
_WEAK = {"kind": "resnet-weak", "learning_rate": 1e-3, "weight_decay": 1e-4, "optimizer": "sgd"}
RECIPES: dict[str, Config] = {  # has the keys of training_protocol.RECIPE_DESCRIPTIONS
    "adapt": AdaptConfig(),
    "bundled": BundledConfig(),
    "att-cnn": NetworkConfig(),
    "mean-cnn": NetworkConfig(use_attention=False),
    "vgpmil": GPConfig(layer_count=1),
    **{f"dgpmil{layer_count}": GPConfig(layer_count=layer_count) for layer_count in (2, 3, 4)},
    "strong": _RESNET.model_copy(update=_STRONG | {"focal_alpha": 0.86}),
    "weak": _RESNET.model_copy(update=_WEAK | {"focal_alpha": 0.6}),
}


def parse_settings(pairs: Sequence[str], *extra_configs: Config) -> dict[str, str]:
    """Parse "KEY=VALUE" `pairs`. A key belongs to a recipe or to one of `extra_configs`, or is "RECIPE.KEY"."""
    settings = {key.strip(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs)}
    keys = {key for config in (*RECIPES.values(), *extra_configs) for key in config.model_dump()}
    scoped_keys = {f"{name}.{key}" for name, config in RECIPES.items() for key in config.model_dump()}
    if unknown_keys := settings.keys() - keys - scoped_keys:
        raise DataError(f"There is no setting {min(unknown_keys)}. Choose from {', '.join(sorted(keys))}.")
    return settings


def get_typed_recipe[C: Config](config_type: type[C], name: str, settings: Settings) -> C:
    """Return `get_recipe(name, settings)`. Raise DataError unless it is a `config_type`."""
    if not isinstance(config := get_recipe(name, settings), config_type):
        names = ", ".join(name for name, config in RECIPES.items() if isinstance(config, config_type))
        raise DataError(f"The recipe {name} cannot be used here. Choose from {names}.")
    return config


def get_recipe(name: str, settings: Settings) -> Config:
    """Return the config of the recipe `name` with `settings` applied. "weak.rate" overrides "rate" for weak."""
    if name not in RECIPES:
        raise DataError(f"There is no recipe {name}. Choose from {', '.join(RECIPES)}.")
    scoped = {key.removeprefix(f"{name}."): value for key, value in settings.items() if key.startswith(f"{name}.")}
    return RECIPES[name].apply_settings({**settings, **scoped})
