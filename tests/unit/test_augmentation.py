import numpy as np
import pytest
import torch

from napari_dgpmil.detection.preprocessing import preprocess_scan
from napari_dgpmil_training.transforms.augmentation import augment_acquisition, augment_geometry
from napari_dgpmil_training.transforms.extra_axial import add_extra_axial_hemorrhage


@pytest.fixture(scope="module")
def brain_image(negative_scan, model):
    pixels = preprocess_scan(negative_scan, model.spec.preprocessing).pixels
    return pixels[len(pixels) // 2, 0] / np.float32(255)


@pytest.mark.parametrize("seed", range(3))
def test_masks_are_deformed_with_their_images(seed):
    torch.manual_seed(seed)
    squares = torch.zeros(8, 1, 128, 128)
    squares[..., 32:64, 72:96] = 1
    images, masks = augment_geometry(squares, squares)
    assert (torch.nn.functional.avg_pool2d(images, 2) - masks).abs().max() < 0.15
    assert len({mask.numpy().tobytes() for mask in masks}) == len(masks)


@pytest.mark.parametrize("seed", range(3))
def test_acquisition_changes_soft_tissue_but_not_air_or_bone(seed):
    torch.manual_seed(seed)
    images = torch.zeros(16, 3, 96, 96)
    images[..., 32:64], images[..., 64:] = 0.4, 1
    augmented = augment_acquisition(images)
    assert (augmented[..., :24] == 0).all() and (augmented[..., 72:] == 1).all()
    assert augmented[..., 40:56].mean(dim=(1, 2, 3)).std() > 0.02


@pytest.mark.parametrize("seed", range(6))
def test_synthetic_hemorrhage_is_hyperdense_and_leaves_the_skull_unchanged(brain_image, seed):
    image, mask = add_extra_axial_hemorrhage(brain_image, np.random.default_rng(seed))
    is_bone = brain_image == 1
    assert image[mask > 0.9].mean() > brain_image[mask > 0.9].mean() + 0.08
    assert not mask[is_bone].any() and image[is_bone].min() > 0.97


def test_no_hemorrhage_is_added_without_a_skull(brain_image):
    assert add_extra_axial_hemorrhage(np.where(brain_image > 0.8, 0, brain_image), np.random.default_rng(0)) is None
