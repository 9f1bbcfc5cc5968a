"""The change in hemorrhage volume between two scans of one patient."""

from typing import NamedTuple, Protocol

from napari_dgpmil.errors import UserError

from .volumetry import format_volume

EXPANSION_ML, EXPANSION_PERCENT = 6.0, 33.0  # an increase of either is hematoma expansion
MIN_RELIABLE_VOLUME_ML = 1.0


class VolumeMeasurement(Protocol):
    """The attributes of a `Result` that a comparison reads."""

    @property
    def volume_ml(self) -> float | None: ...

    @property
    def coverage(self) -> str | None: ...


class VolumeChange(NamedTuple):
    baseline_ml: float
    follow_up_ml: float
    change_ml: float
    change_percent: float | None  # None if the baseline volume is zero
    is_expansion: bool  # an increase of at least 6 mL or 33%; any increase from zero counts
    cautions: tuple[str, ...]


def compare_volumes(baseline: VolumeMeasurement, follow_up: VolumeMeasurement) -> VolumeChange:
    """Compare the total volumes of the results `baseline` and `follow_up`. Raises UserError if either has none."""
    volumes, cautions = [], []
    for name, result in (("baseline", baseline), ("follow-up", follow_up)):
        if result.volume_ml is None:
            raise UserError(
                f"The {name} scan has no volume: it was not assessed, its voxel size is unknown, "
                "or the model has no mask decoder."
            )
        volumes.append(result.volume_ml)
        if result.coverage:
            cautions.append(f"The {name} scan covers only {result.coverage}, so its volume may be incomplete.")
    baseline_ml, follow_up_ml = volumes
    change_ml = round(follow_up_ml - baseline_ml, 6)  # Rounded, so that 8.2 - 2.2 meets the 6 mL criterion.
    percent = round(100 * change_ml / baseline_ml, 6) if baseline_ml else None
    is_expansion = change_ml >= EXPANSION_ML or (change_ml > 0 if percent is None else percent >= EXPANSION_PERCENT)
    if is_expansion and change_ml < MIN_RELIABLE_VOLUME_ML:
        cautions.append(f"A change below {MIN_RELIABLE_VOLUME_ML:g} mL may be a difference in the outlines alone.")
    return VolumeChange(baseline_ml, follow_up_ml, change_ml, percent, is_expansion, tuple(cautions))


def format_volume_change(change: VolumeChange) -> str:
    """Return `change` as text, such as "10.0 mL → 17.0 mL: +7.0 mL (+70%). Meets the expansion criterion ..."."""
    percent = "" if change.change_percent is None else f" ({change.change_percent:+z.0f}%)"
    return (
        f"{format_volume(change.baseline_ml)} → {format_volume(change.follow_up_ml)}: {change.change_ml:+z.1f} mL"
        f"{percent}. {'Meets' if change.is_expansion else 'Does not meet'} the expansion criterion "
        f"({EXPANSION_ML:g} mL or {EXPANSION_PERCENT:g}%)."
    )
