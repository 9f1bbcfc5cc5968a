"""The recipe list and `--set`."""

import pytest

from napari_dgpmil.training_protocol import RECIPE_DESCRIPTIONS
from napari_dgpmil_training.data.records import DataError
from napari_dgpmil_training.papers.study import Design
from napari_dgpmil_training.recipes.configs import RECIPES, get_recipe, parse_settings

RELEASED_KEYS = {
    "adapt": "gp_epochs gp_rate held_out",
    "weak": "epochs rate optimiser weight_decay rate_decay size slices_per_step scans_per_step focal_alpha augment "
    "features attend pretrained passes patience",
    "dgpmil2": "layers width inducing gp_epochs gp_rate iterations standardise",
}
RELEASED_DESIGN_KEYS = (
    "runs gps ablations feature_widths train_scans test_scans budgets most_repeats threshold_rule saliency_slices "
    "spin_angles spin_radii"
)


def test_every_listed_recipe_has_a_config():
    assert list(RECIPES) == list(RECIPE_DESCRIPTIONS)


def test_the_released_keys_are_kept():
    assert {name: " ".join(RECIPES[name].model_dump()) for name in RELEASED_KEYS} == RELEASED_KEYS
    assert " ".join(Design().model_dump()) == RELEASED_DESIGN_KEYS


def test_a_scoped_key_overrides_a_plain_key_for_one_recipe():
    settings = parse_settings(["weak.rate = 1e-2", "rate=0.5", "augment=FALSE"])
    weak, strong = get_recipe("weak", settings), get_recipe("strong", settings)
    assert (weak.learning_rate, strong.learning_rate) == (0.01, 0.5)
    assert (weak.augment, weak.kind, weak.optimizer) == (False, "resnet-weak", "sgd")


def test_design_lists_are_separated_by_commas():
    design = Design().apply_settings(
        parse_settings(["budgets=12, 24", "feature_widths=", "ablations=width=10"], Design())
    )
    assert (design.budgets, design.feature_dims, design.ablation_names) == ((12, 24), (), ["dgpmil2 width=10"])


@pytest.mark.parametrize(
    "pair", ["epochs=0", "epochs=1.5", "rate=nan", "rate=-1", "optimiser=lbfgs", "augment=2", "size="]
)
def test_an_invalid_value_is_named(pair):
    with pytest.raises(DataError, match=f"Invalid setting {pair}:"):
        get_recipe("weak", parse_settings([pair]))


@pytest.mark.parametrize("key", ["epoch", "kind", "learning_rate", "waek.rate", "adapt.rate"])
def test_an_unknown_key_is_named(key):
    with pytest.raises(DataError, match=f"no setting {key}\\."):
        parse_settings([f"{key}=1"])
