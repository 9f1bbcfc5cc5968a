"""The papers' losses, sampling and evaluation rules."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from napari_dgpmil_training.data.cache import CachedScan
from napari_dgpmil_training.data.records import ScanRecord
from napari_dgpmil_training.engine.batches import SliceBatches, list_labeled_slices
from napari_dgpmil_training.engine.losses import compute_focal_loss
from napari_dgpmil_training.engine.module import BatchIndex
from napari_dgpmil_training.engine.synthetic_bags import BAG_SIZE, ensure_bags
from napari_dgpmil_training.papers.mnist import build_mnist_bags
from napari_dgpmil_training.papers.saliency import build_box_masks, compute_saliency_dice
from napari_dgpmil_training.papers.sections import compute_section_metrics, find_section_peaks, match_sections
from napari_dgpmil_training.papers.teneggi import sample_label_budget
from napari_dgpmil_training.transforms.paper_augmentation import augment_slice


@pytest.fixture
def single_slices(tmp_path):
    """40 cached scans of one slice each, from two sources. A slice's pixels all equal its index."""
    scans = []
    for index in range(40):
        label, path = index % 2, tmp_path / str(index)
        np.save(path.with_suffix(".pixels.npy"), np.full((1, 1, 4, 4), index, np.uint8))
        record = ScanRecord(str(index), "ab"[index // 20], str(index), label, "", None)
        arrays = np.full((1, 6), label), np.zeros(1), np.zeros((1, 4)), np.zeros(1, bool), np.zeros((0, 5)), np.zeros(1)
        scans.append(CachedScan(record, path, *arrays))
    return scans


def test_a_synthetic_bag_has_one_source_and_the_maximum_of_its_labels(single_slices):
    bags = ensure_bags(single_slices, seed=0)
    assert [bag.record.label for bag in bags] == [1] * 2 + [0] * 3
    for bag in bags:
        indices = bag.read_pixels()[:, 0, 0, 0]
        assert len(indices) == BAG_SIZE and len(set(indices // 20)) == 1
        assert (indices % 2 == bag.labels[:, 0]).all() and bag.labels.max() == bag.record.label
    assert ensure_bags(bags, seed=0) is bags


def test_an_epoch_has_every_slice_once_with_its_label(single_slices):
    batches = SliceBatches(single_slices, 0, None, list_labeled_slices(single_slices), batch_size=12)
    images, labels = map(
        np.concatenate, zip(*(batches[BatchIndex(1, step)] for step in range(len(batches))), strict=True)
    )
    indices = np.rint(255 * images[:, 0, 0, 0])
    assert sorted(indices) == list(range(40)) and (indices % 2 == labels).all()


def test_augmentation_depends_on_the_generator_alone():
    image = np.random.default_rng(0).random((32, 32), np.float32)
    first, second = ([augment_slice(image, np.random.default_rng(seed)) for seed in range(20)] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert np.isfinite(first).all() and len({output.tobytes() for output in first}) == 20


def test_a_section_is_detected_only_if_it_contains_the_peak_of_a_long_enough_range():
    peaks = find_section_peaks(np.array([0.6, 0.9, 0.1, 0.9, 0.1, 0.6, 0.6, 0.8]), threshold=0.5, min_length=2)
    labels = np.array([0, 1, 0, 0, 0, 1, 1, 0])
    assert peaks == [1, 7]
    assert match_sections(labels, peaks) == ([True, False], 1)
    assert match_sections(labels, peaks, margin=1) == ([True, True], 0)
    assert compute_section_metrics([np.outer(labels, [1, 0, 0, 0, 0, 0])], [peaks], 0) == {"recall": 0.5, "F1": 0.5}


def test_saliency_is_scored_against_the_boxes_of_masks_and_annotations():
    masks = np.zeros((2, 8, 8), np.uint8)
    masks[0, [0, 1, 2, 3], [0, 1, 2, 3]] = 255
    box_masks = build_box_masks(SimpleNamespace(read_masks=lambda: masks, lesion_boxes=[(1, 0, 0, 4, 8)]))
    assert box_masks.sum(axis=(1, 2)).tolist() == [16, 32]
    assert compute_saliency_dice(box_masks[0] - 0.5, box_masks[1]) == pytest.approx(2 * 16 / 48)


def test_a_label_budget_has_positives_in_proportion_to_their_odds():
    labels, rng = np.r_[np.ones(200, int), np.zeros(800, int)], np.random.default_rng(0)
    indices = sample_label_budget(labels, 100, rng)
    assert len(set(indices)) == 100 and labels[indices].sum() == 25
    assert sample_label_budget(labels, 1001, rng) is None


def test_the_focal_loss_changes_its_exponent_at_a_probability_of_one_fifth():
    loss = compute_focal_loss(torch.tensor([0.1, 0.7]).logit(), torch.tensor([1.0, 1.0]), alpha=0.5)
    assert loss.item() == pytest.approx(-0.25 * (0.9**5 * np.log(0.1) + 0.3**3 * np.log(0.7)))


def test_mnist_bags_are_positive_when_they_contain_a_one():
    digits = np.random.default_rng(0).integers(10, size=3000)
    bags = build_mnist_bags(digits[:, None], digits, np.random.default_rng(0))
    one_counts = np.bincount(bags.bag_indices, digits == 1)
    assert ((one_counts > 0) == bags.bag_labels).all() and one_counts.max() <= 9 and 0.3 < bags.bag_labels.mean() < 0.6
