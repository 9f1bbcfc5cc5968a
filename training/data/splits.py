"""Seeded splits by patient."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from napari_dgpmil.training_protocol import MIN_PATIENTS_PER_CLASS

from .records import SPLIT_NAMES, DataError, ScanRecord, require_both_classes


def split_by_patient(records: Sequence[ScanRecord], fractions: Mapping[str, float], seed: int = 0) -> list[str]:
    """Return each record's split name, stratified by source and class. `ScanRecord.split` is ignored.

    Args:
        records: Their order does not affect the result.
        fractions: Split name to relative number of patients.
        seed: Selects the permutation of the patients.
    """
    records_by_patient, strata = defaultdict(list), defaultdict(list)
    for record in records:
        records_by_patient[record.patient].append(record)
    for patient, group in records_by_patient.items():
        strata[min(record.source for record in group), max(record.label for record in group)].append(patient)
    split_names, edges = list(fractions), np.cumsum(list(fractions.values())) / sum(fractions.values())
    splits = {}
    for patients in strata.values():
        patients.sort(key=lambda patient: hashlib.sha256(f"{seed}:{patient}".encode()).digest())
        for rank, patient in enumerate(patients):
            splits[patient] = split_names[np.searchsorted(edges, (rank + 0.5) / len(patients))]
    return [splits[record.patient] for record in records]


def assign_splits(
    records: Sequence[ScanRecord], fractions: Mapping[str, float], seed: int = 0
) -> dict[ScanRecord, str]:
    """Keep the splits that `records` declare, and divide the other patients as `split_by_patient` does."""
    splits = get_declared_splits(records)
    undeclared = [record for record in records if record.patient not in splits]
    patients = (record.patient for record in undeclared)
    splits.update(zip(patients, split_by_patient(undeclared, fractions, seed), strict=True))
    return {record: splits[record.patient] for record in records}


def split_holdout(records: Sequence[ScanRecord], split_name: str, fraction: float, seed: int) -> dict[ScanRecord, str]:
    """Return each record's split name, with both classes in "train" and in the held-out split.

    Declared splits are kept, except that `split_name` is drawn from "train" if no record declares it.

    Args:
        records: The scans to divide.
        split_name: The held-out split, "validation" or "test".
        fraction: Of the undeclared patients to hold out; raised to one patient of the rarer class if necessary.
        seed: As in `split_by_patient`.
    """
    splits = get_declared_splits(records)
    is_declared = split_name in splits.values()
    if not is_declared:
        splits = {patient: name for patient, name in splits.items() if name != "train"}
    undeclared = [replace(record, source="") for record in records if record.patient not in splits]
    if not is_declared:
        require_enough_patients(undeclared)
        fraction = max(fraction, 0.51 / min(_count_patients(undeclared)))
    names = split_by_patient(undeclared, {"train": 1 - fraction, split_name: fraction}, seed)
    splits.update(zip((record.patient for record in undeclared), names, strict=True))
    for name in ("train", split_name):
        labels = [record.label for record in records if splits[record.patient] == name]
        require_both_classes(labels, f"The {name} split")
    return {record: splits[record.patient] for record in records}


def require_enough_patients(records: Sequence[ScanRecord]) -> None:
    """Raise DataError unless `records` have enough patients of each class to train on some and hold out others."""
    negative_count, positive_count = _count_patients(records)
    if min(negative_count, positive_count) < MIN_PATIENTS_PER_CLASS:
        raise DataError(
            f"Training needs at least {MIN_PATIENTS_PER_CLASS} patients of each class, so that some can be held out. "
            f"There are {positive_count} positive and {negative_count} negative patients."
        )


def _count_patients(records: Sequence[ScanRecord]) -> tuple[int, int]:
    """Return the numbers of negative and positive patients. One positive scan makes a patient positive."""
    positive_count = len({record.patient for record in records if record.label})
    return len({record.patient for record in records}) - positive_count, positive_count


def get_declared_splits(records: Sequence[ScanRecord]) -> dict[str, str]:
    """Return the split of each patient for whom `records` declare one. Test overrides validation, and both train."""
    return {record.patient: name for name in SPLIT_NAMES for record in records if record.split == name}
