"""Evidence directly above bone is discounted, and no other."""

import numpy as np
import pytest

from napari_dgpmil.detection.partial_volume import discount_partial_volume
from napari_dgpmil.inference import EncoderOutput

BOXES = np.float32([[0, 0, 320, 320]] * 3)
SPOT = np.s_[96:160, 96:160]


def compute_logit_changes(pixels, boxes=BOXES, step_mm=5):
    """Return each slab's change in logit, when all evidence is in the middle of SPOT."""
    maps = np.full((3, 20, 20), -20, np.float32)
    maps[:, 7:9, 7:9] = 5
    output = EncoderOutput(np.zeros((3, 1)), np.zeros((3, 6)), np.zeros(3), maps)
    return discount_partial_volume(output, pixels, boxes, step_mm * np.arange(3), 3.0).logits[:, 0]


def create_pixels(*spot_levels):
    pixels = np.full((3, 1, 320, 320), 110, np.uint8)
    for image, level in zip(pixels, spot_levels, strict=True):
        image[0][SPOT] = level
    return pixels


@pytest.mark.parametrize(
    ("spot_levels", "expected"),
    [((255, 190, 110), [0, -3, 0]), ((110, 190, 255), [0, 0, 0]), ((190, 190, 190), [0, 0, 0])],
    ids=["above bone", "below bone", "blood on three slabs"],
)
def test_only_bright_tissue_above_bone_is_discounted(spot_levels, expected):
    assert compute_logit_changes(create_pixels(*spot_levels)) == pytest.approx(expected, abs=0.05)


def test_bone_beyond_a_gap_does_not_count():
    assert not compute_logit_changes(create_pixels(255, 190, 110), step_mm=15).any()


def test_slabs_are_aligned_by_their_crop_boxes():
    pixels, boxes = create_pixels(110, 190, 110), BOXES.copy()
    boxes[0] = [-200, 40, 640, 640]
    pixels[0, 0, 148:180, 28:60] = 255
    assert compute_logit_changes(pixels, boxes)[1] == pytest.approx(-3, abs=0.1)
    assert compute_logit_changes(pixels)[1] == 0


def test_a_lesion_elsewhere_on_the_slab_keeps_its_logit():
    pixels = create_pixels(110, 190, 110)
    pixels[:2, 0, 200:260, 200:260] = np.uint8([255, 190])[:, None, None]
    assert compute_logit_changes(pixels)[1] == pytest.approx(0, abs=0.01)
