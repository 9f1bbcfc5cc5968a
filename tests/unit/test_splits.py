"""Splits by patient, and bags of features."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_dgpmil_training.data.features import Bags, read_feature_table
from napari_dgpmil_training.data.records import DataError, ScanRecord
from napari_dgpmil_training.data.splits import assign_splits, split_by_patient, split_holdout

FRACTIONS = {"train": 3, "test": 1}


def create_record(name, label, patient=None, split=None, source="site"):
    return ScanRecord(str(name), source, str(name if patient is None else patient), label, "", None, split=split)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 12), st.sampled_from("ab")), min_size=1), st.integers(0, 9))
def test_no_patient_is_divided_and_order_is_irrelevant(rows, seed):
    records = [create_record(i, label, patient, source=source) for i, (label, patient, source) in enumerate(rows)]
    splits = split_by_patient(records, FRACTIONS, seed)
    patients = [record.patient for record in records]
    assert len(set(zip(patients, splits, strict=True))) == len(set(patients))
    assert split_by_patient(records[::-1], FRACTIONS, seed) == splits[::-1]


def test_classes_are_stratified():
    records = [create_record(index, int(index < 8)) for index in range(48)]
    splits = split_by_patient(records, FRACTIONS)
    assert Counter(record.label for record, name in zip(records, splits, strict=True) if name == "test") == {
        1: 2,
        0: 10,
    }


def test_declared_splits_are_kept_and_extend_to_the_patient():
    declared = [create_record("a", 1, split="validation"), create_record("b", 0, patient="a")]
    splits = assign_splits([*declared, *(create_record(index, 0) for index in range(8))], FRACTIONS)
    assert [splits[record] for record in declared] == ["validation"] * 2
    assert Counter(splits.values()) == {"validation": 2, "train": 6, "test": 2}


def test_holdout_uses_the_declared_split_or_draws_it_from_train():
    records = [create_record(index, index % 2, split="test" if index < 4 else "train") for index in range(12)]
    assert list(split_holdout(records, "test", 0.5, seed=0).values()) == [record.split for record in records]
    assert Counter(split_holdout(records, "validation", 0.25, 0).values()) == {"test": 4, "train": 6, "validation": 2}


def test_holdout_has_both_classes_or_is_refused():
    records = [create_record(index, int(index < 2)) for index in range(30)]
    splits = split_holdout(records, "test", 0.1, seed=0)
    assert {splits[record] for record in records[:2]} == {"train", "test"}
    with pytest.raises(DataError, match="1 positive and 28 negative"):
        split_holdout(records[1:], "test", 0.1, seed=0)
    with pytest.raises(DataError, match="test split contains only negative"):
        split_holdout([*records, create_record("a", 0, split="test")], "test", 0, seed=0)


def test_labeled_slices_become_bags_of_one():
    # Bags: negative; positive with a known positive slice; positive with only a known negative slice.
    bag_indices, slice_labels = np.array([0, 0, 1, 1, 2, 2, 2]), np.array([-1, -1, 1, -1, 0, -1, -1])
    bags = Bags(np.arange(7)[:, None], bag_indices, np.array([0, 1, 1]), slice_labels).separate_labeled_slices()
    members = {tuple(bags.features[bags.bag_indices == i, 0]): label for i, label in enumerate(bags.bag_labels)}
    assert members == {(0,): 0, (1,): 0, (2,): 1, (4,): 0, (5, 6): 1}


def test_feature_table_is_read_with_decimal_commas(tmp_path):
    path = tmp_path / "features.csv"
    path.write_text("Feature0;feature_1;bag name;bag_label;instance_label\n0,5;1;a;1;-1\n2;3;b;0;\n4;5e-1;a;1;1\n")
    bags = read_feature_table(path)
    assert bags.features.tolist() == [[0.5, 1], [2, 3], [4, 0.5]] and bags.slice_labels.tolist() == [-1, -1, 1]
    assert bags.bag_names == ("a", "b") and bags.compute_bag_scores(np.array([0.2, 0.1, 0.7])).tolist() == [0.7, 0.1]
