"""The change in volume between two scans of a patient."""

from collections.abc import Callable, Hashable
from datetime import datetime
from typing import NamedTuple

from qtpy.QtCore import Qt

from napari_dgpmil.batch.follow_up import parse_study_time
from napari_dgpmil.detection import compare_volumes, format_volume_change
from napari_dgpmil.errors import UserError
from napari_dgpmil.scans import ScanReference

from ..controls import ComboBox, create_column, create_label, create_row
from ..layer_state import LayerState
from ..view.scan_view import ScanView
from ..workspace import Workspace
from .base import Panel

HINT = "Choose two scans of a patient, from those that are open or in the worklist."


class ScanVolume(NamedTuple):
    """A scan that can be compared: an open one, or a row of the worklist."""

    key: Hashable  # the scan's reference, or else its layer
    name: str
    is_assessed: bool
    volume_ml: float | None
    coverage: str | None

    @property
    def patient_key(self) -> str:
        return self.key.patient_key if isinstance(self.key, ScanReference) else ""

    @property
    def study_time(self) -> datetime | None:
        return parse_study_time(self.key) if isinstance(self.key, ScanReference) else None


class FollowUpPanel(Panel):
    """Compares open scans and those of `list_worklist_scans()`. It starts with the active scan's nearest study."""

    def __init__(
        self, workspace: Workspace, view: ScanView, list_worklist_scans: Callable[[], list[ScanVolume]]
    ) -> None:
        super().__init__(workspace, view)
        self._list_worklist_scans = list_worklist_scans
        self._scans: dict[Hashable, ScanVolume] = {}
        self._chosen_keys: list[Hashable] | None = None  # None until the user chooses for the active scan
        self._state: LayerState | None = None
        self.boxes = ComboBox("Baseline"), ComboBox("Follow-up")
        rows = []
        for box in self.boxes:
            box.setPlaceholderText("Choose a scan")
            box.currentIndexChanged.connect(self._choose_scans)
            (label := create_label(box.accessibleName())).setFixedWidth(74)
            rows.append(create_row(label, box, stretch=box))
        self.change_label = create_label(style="font-size: 12px")
        self.change_label.setAlignment(Qt.AlignmentFlag.AlignTop)
        create_column(*rows, self.change_label, stretch=self.change_label, parent=self)

    def refresh(self) -> None:
        state = self._workspace.state
        scans = (*self._list_worklist_scans(), *map(_measure_state, self._workspace.states.values()))
        self._scans = {scan.key: scan for scan in scans}
        if state is not self._state:
            self._state, self._chosen_keys = state, None
        keys, texts = list(self._scans), list(map(_format_scan, self._scans.values()))
        pair = [self._scans.get(key) for key in self._chosen_keys or self._find_default_keys()]
        for box, scan in zip(self.boxes, pair, strict=True):
            box.set_items(texts, keys.index(scan.key) if scan else -1)
        self.change_label.setText(format_comparison(*pair))

    def _find_default_keys(self) -> list[Hashable]:
        """Return the active scan with the patient's previous study, or else the next one."""
        if self._state is None:
            return [None, None]
        active = self._scans[_get_key(self._state)]
        if not (active.patient_key and (active_time := active.study_time)):
            return [None, active.key]
        scans = (scan for scan in self._scans.values() if scan.patient_key == active.patient_key)
        keys_by_time = {time: scan.key for scan in scans if (time := scan.study_time)}
        if earlier_times := [time for time in keys_by_time if time < active_time]:
            return [keys_by_time[max(earlier_times)], active.key]
        later_times = [time for time in keys_by_time if time > active_time]
        return [active.key, keys_by_time[min(later_times)]] if later_times else [None, active.key]

    def _choose_scans(self) -> None:
        keys = [*self._scans, None]  # An index of -1 is no choice.
        self._chosen_keys = [keys[box.currentIndex()] for box in self.boxes]
        self.refresh()


def format_comparison(baseline: ScanVolume | None, follow_up: ScanVolume | None) -> str:
    """Return the change from `baseline` to `follow_up` with its cautions, or why there is none."""
    if baseline is None or follow_up is None or baseline.key is follow_up.key:
        return HINT
    for scan in (baseline, follow_up):
        if not scan.is_assessed:
            return f"{scan.name} has no result yet."
    try:
        change = compare_volumes(baseline, follow_up)
    except UserError as error:
        return str(error)
    cautions = list(change.cautions)
    if baseline.patient_key and follow_up.patient_key and baseline.patient_key != follow_up.patient_key:
        cautions.insert(0, "The patient IDs differ.")
    if baseline.study_time and follow_up.study_time and baseline.study_time > follow_up.study_time:
        cautions.insert(0, "The baseline is the later study.")
    return " ".join([format_volume_change(change), *(f"Caution: {caution}" for caution in cautions)])


def _get_key(state: LayerState) -> Hashable:
    return state.loaded.origin.reference if state.loaded and state.loaded.origin else state.layer


def _measure_state(state: LayerState) -> ScanVolume:
    result = state.reviewed_result
    volume_ml, coverage = (result.volume_ml, result.coverage) if result else (None, None)
    return ScanVolume(_get_key(state), state.layer.name, result is not None, volume_ml, coverage)


def _format_scan(scan: ScanVolume) -> str:
    return f"{scan.study_time:%Y-%m-%d %H:%M}  {scan.name}" if scan.study_time else scan.name
