"""The settings of the bundled recipe. The defaults are those of the shipped weights."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from ..settings import Config

BAG_SIZE = 4  # slices in each of the bags that train the attention
ENCODER_STRIDE = 32  # pixels


class BundledConfig(Config):
    """Train the encoder, prune it, train it again, and fit DGPMIL to the validation split."""

    backbone: str = "convnext_pico.d1_in1k"
    pretrained: bool = True
    image_size: Annotated[PositiveInt, Field(alias="size", multiple_of=ENCODER_STRIDE)] = 320  # pixels
    batch_size: Annotated[PositiveInt, Field(alias="batch", multiple_of=BAG_SIZE)] = 16  # slices
    step_count: Annotated[PositiveInt, Field(alias="steps")] = 1100  # first stage: all layers
    learning_rate: Annotated[PositiveFloat, Field(alias="rate")] = 2e-4  # first and coarse stage
    coarse_step_count: Annotated[PositiveInt, Field(alias="coarse_steps")] = 650  # at four fifths of `size`
    fine_step_count: Annotated[PositiveInt, Field(alias="fine_steps")] = 700
    fine_learning_rate: Annotated[PositiveFloat, Field(alias="fine_rate")] = 2e-4
    mlp_ratio: Annotated[int, Field(ge=1, le=4)] = 2  # hidden units per channel that pruning keeps, of 4
    pruned_learning_rate: Annotated[PositiveFloat, Field(alias="pruned_rate")] = 2.5e-4
    pruned_coarse_step_count: Annotated[PositiveInt, Field(alias="pruned_coarse_steps")] = 1950
    pruned_fine_step_count: Annotated[PositiveInt, Field(alias="pruned_fine_steps")] = 3050
    # Of the negative slices, the fraction on which to try a synthetic epidural or subdural hemorrhage.
    synthetic_fraction: Annotated[float, Field(alias="drawn_positive", ge=0, le=1)] = 0.18
    fold_count: Annotated[int, Field(alias="folds", ge=2)] = 3  # of the cross-validation that calibrates the GP
    gp_epoch_count: Annotated[PositiveInt, Field(alias="gp_epochs")] = 30
    gp_learning_rate: Annotated[PositiveFloat, Field(alias="gp_rate")] = 0.01
