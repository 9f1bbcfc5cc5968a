"""Discount of the evidence that lies directly above bone.

A slab that grazes the orbital roof or the petrous ridge averages bone and brain to the density of blood. The encoder
sees one slab, so it cannot tell that from a hemorrhage; the slab below can. Bone in the slab above is not counted,
since blood over the convexity lies under it.
"""

from dataclasses import replace

import cv2
import numpy as np

from napari_dgpmil.inference import EncoderOutput
from napari_dgpmil.inference.image_ops import Image, download

from .coverage import MAX_THICKNESS_MM
from .crops import crop_and_resize
from .parallel import map_in_threads
from .tissues import NEIGHBORHOOD

# Gray levels of the brain window, about 0.4 HU each.
MIN_BONE_LEVEL, BRAIN_LEVEL_RANGE = 245, (60, 180)
EXCESS_RANGE = (15, 75)  # above the level of brain: the range over which a pixel's weight rises
MIN_PATCH_WEIGHT = 0.5  # in the denominator, so that a patch with few bright pixels has no overlap


def compute_bone_overlap(
    pixels: np.ndarray, boxes: np.ndarray, positions_mm: np.ndarray, map_shape: tuple[int, ...]
) -> np.ndarray:
    """Return (slabs, *`map_shape`): the fraction of each patch's bright tissue that has bone in the slab below.

    `pixels`, `boxes` and `positions_mm` are as in `PreprocessedScan`, with a brain window as the first channel.
    """
    size = pixels.shape[-1]

    def pool_patches(image: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(cv2.resize(np.float32(image), map_shape, interpolation=cv2.INTER_AREA), (3, 3), 0.5)

    def compute_slab_overlap(index: int) -> np.ndarray:
        image, sample = pixels[index, 0], pixels[index, 0, ::4, ::4]
        brain = sample[(sample > BRAIN_LEVEL_RANGE[0]) & (sample < BRAIN_LEVEL_RANGE[1])]
        if not (index and brain.size and positions_mm[index] - positions_mm[index - 1] <= MAX_THICKNESS_MM):
            return np.zeros(map_shape, np.float32)
        low, high = (int(np.median(brain)) + excess for excess in EXCESS_RANGE)
        weights = (image.clip(low, high) - low) * (cv2.dilate(image, NEIGHBORHOOD) < MIN_BONE_LEVEL)
        box = (boxes[index] - np.r_[boxes[index - 1, :2], 0, 0]) * np.tile(size / boxes[index - 1, 2:], 2)
        is_above_bone = crop_and_resize(pixels[index - 1, 0], box, size) >= MIN_BONE_LEVEL
        return pool_patches(weights * is_above_bone) / (pool_patches(weights) + MIN_PATCH_WEIGHT)

    return np.stack(list(map_in_threads(compute_slab_overlap, range(len(pixels)))))


def discount_partial_volume(
    output: EncoderOutput, pixels: Image, boxes: np.ndarray, positions_mm: np.ndarray, discount: float
) -> EncoderOutput:
    """Return `output` with each patch logit lowered by `discount` times its `compute_bone_overlap`."""
    if not discount:
        return output
    maps = output.activation_map
    discounted = maps - discount * compute_bone_overlap(download(pixels), boxes, positions_mm, maps.shape[1:])
    before, after = (np.logaddexp.reduce(values.reshape(len(maps), -1), axis=1) for values in (maps, discounted))
    return replace(output, activation_map=discounted, logits=output.logits + (after - before)[:, None])
