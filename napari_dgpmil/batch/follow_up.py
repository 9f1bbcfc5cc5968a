"""Pair each scan with the same patient's previous study."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, time, timedelta
from itertools import pairwise
from typing import NamedTuple

from napari_dgpmil.detection.series import select_preferred_scan
from napari_dgpmil.scans import ScanReference

from .items import BatchItem


class FollowUpPair(NamedTuple):
    baseline_index: int  # in the items
    follow_up_index: int
    interval: timedelta  # between the two studies


def find_follow_up_pairs(items: Sequence[BatchItem]) -> list[FollowUpPair]:
    """Pair every scan in `items` with the preferred series of the patient's previous study.

    A scan that cannot be loaded, or that lacks a PatientID or a valid StudyDate, is in no pair.
    """
    studies = defaultdict[str, dict[datetime, dict[ScanReference, int]]](dict)  # patient -> time -> series -> index
    for index, (_, reference, *_) in enumerate(items):
        if reference.patient_key and not reference.error_message and (study_time := parse_study_time(reference)):
            studies[reference.patient_key].setdefault(study_time, {})[reference] = index
    pairs = []
    for series_by_time in studies.values():
        for baseline_time, follow_up_time in pairwise(sorted(series_by_time)):
            baseline_series = series_by_time[baseline_time]
            baseline_index = baseline_series[select_preferred_scan(list(baseline_series))]
            interval = follow_up_time - baseline_time
            pairs += [
                FollowUpPair(baseline_index, index, interval) for index in series_by_time[follow_up_time].values()
            ]
    return pairs


def parse_study_time(reference: ScanReference) -> datetime | None:
    """Return the StudyDate and StudyTime of `reference`, or None if invalid. A missing StudyTime is midnight."""
    from pydicom.valuerep import DA, TM  # Slow to import.

    try:
        study_date = DA(reference.identifiers.get("StudyDate", ""))
        study_time = TM(reference.identifiers.get("StudyTime", "").replace(":", "")) or time()
    except ValueError:
        return None
    return datetime.combine(study_date, study_time) if study_date else None
