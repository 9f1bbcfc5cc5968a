"""Adapt a DGPMIL's predictions to one site: a local correction, a recalibration and new thresholds.

`site` holds the base model's predictions for the labeled scans, and `records` describes them, in the same order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from napari_dgpmil.models.nn.dgpmil import DGPMIL
from napari_dgpmil.models.nn.local_correction import LocalCorrection
from napari_dgpmil.models.spec import ModelSpec

from ..data.records import DataError, ScanRecord
from ..data.splits import split_by_patient
from ..monitor import ProgressReporter
from .calibration import calibrate_thresholds, compute_thresholds, fit_calibration, select_thresholds
from .correction_fit import fit_correction
from .gp_fit import GPSchedule
from .latents import LatentBags

MAX_AUC_LOSS = 0.003  # on the replay buffer and on each source in it; leaves a margin to 0.005 on other data
REPLAY_WEIGHTS = (10.0, 40.0, 160.0, 640.0, 2560.0, 10240.0)  # see `fit_correction`


class Adaptation(NamedTuple):
    correction: LocalCorrection
    calibration: tuple[float, float]  # slope and offset of the corrected latent
    spec: ModelSpec  # with the new thresholds

    def adjust_predictions(self, bags: LatentBags) -> LatentBags:
        """Return the adapted model's predictions, given the base model's in `bags`."""
        return bags.add_correction(self.correction).calibrate(*self.calibration)

    def update_gp(self, gp: DGPMIL) -> ModelSpec:
        """Add the correction and the calibration to those of the base model's `gp`, in place. Return its new spec."""
        state = self.correction.state_dict() | {"coefficients": self.correction.coefficients / gp.calibration[0]}
        if gp.correction:
            state = {name: torch.cat([values, state[name]]) for name, values in gp.correction.state_dict().items()}
        point_count, input_dim = state["points"].shape
        gp.correction = LocalCorrection(input_dim, point_count)
        gp.correction.load_state_dict(state)
        slope, offset = self.calibration
        gp.calibration.mul_(slope).add_(torch.tensor([0, offset]))
        return replace(self.spec, gp={**(self.spec.gp or {}), "correction_point_count": point_count})


@dataclass(frozen=True)
class Adapter:
    """The settings that every fit of one adaptation shares."""

    spec: ModelSpec  # of the base model
    replay: LatentBags  # one slice per bag; `bag_names` holds each slice's source
    schedule: GPSchedule
    fold_count: int
    seed: int
    replay_weight: float = REPLAY_WEIGHTS[0]

    def select_replay_weight(self, site: LatentBags) -> Self:
        """Return a copy with the least of REPLAY_WEIGHTS at which a fit to `site` loses at most MAX_AUC_LOSS."""
        sources = np.array(self.replay.bag_names)
        replays = [self.replay.select_bags(sources == source) for source in np.unique(sources)]
        replays = [replay for replay in (self.replay, *replays) if len(set(replay.slice_labels)) == 2]
        for weight in REPLAY_WEIGHTS:
            with ProgressReporter("Fitting the correction", self.schedule.epoch_count) as reporter:
                correction = fit_correction(site, self.replay, weight, self.schedule, reporter)
            if all(_compute_auc(old) - _compute_auc(old.add_correction(correction)) <= MAX_AUC_LOSS for old in replays):
                return replace(self, replay_weight=weight)
        raise DataError(f"Every fit to these labels costs over {MAX_AUC_LOSS} AUC on the model's own data. Check them.")

    def fit_adaptation(self, records: Sequence[ScanRecord], site: LatentBags) -> Adaptation:
        """Fit the correction to all of `site`, and the calibration and thresholds to out-of-fold predictions."""
        mean = site.mean.copy()
        for is_held_out in self.split_into_folds(records):
            correction = self._fit_correction(site.select_bags(~is_held_out))
            mean[is_held_out[site.bag_indices]] = site.select_bags(is_held_out).add_correction(correction).mean
        out_of_fold = replace(site, mean=mean)
        calibration = fit_calibration(out_of_fold)
        spec = calibrate_thresholds(self.spec, out_of_fold, *calibration)
        detected_count = int(site.bag_labels[site.scan_probabilities >= compute_thresholds(self.spec, site)].sum())
        spec = select_thresholds(spec, out_of_fold.calibrate(*calibration), detected_count)
        return Adaptation(self._fit_correction(site), calibration, spec)

    def split_into_folds(self, records: Sequence[ScanRecord]) -> list[np.ndarray]:
        """Return a (records,) bool mask of each non-empty fold. Folds are by patient, and stratified by class."""
        fractions = {str(fold_index): 1.0 for fold_index in range(self.fold_count)}
        folds = np.array(split_by_patient([replace(record, source="") for record in records], fractions, self.seed))
        return [folds == fold for fold in np.unique(folds)]

    def _fit_correction(self, site: LatentBags) -> LocalCorrection:
        return fit_correction(site, self.replay, self.replay_weight, self.schedule)


def _compute_auc(bags: LatentBags) -> float:
    return float(roc_auc_score(bags.slice_labels, bags.probits))
