"""The encoder's outputs on the scans that fit the GP, reduced to what that fit needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import logit

from napari_dgpmil.inference import Backend
from napari_dgpmil.models.outputs import EncoderOutput

from ...data.cache import CachedScan
from ...monitor import track_progress

MASK_THRESHOLDS = np.array([0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7])


class ValidationScan(NamedTuple):
    scan: CachedScan
    output: EncoderOutput  # without the masks and the subtype maps
    dice_scores: np.ndarray | None  # at each of MASK_THRESHOLDS; None unless a lesion is annotated


def encode_validation_scans(backend: Backend, scans: Sequence[CachedScan]) -> list[ValidationScan]:
    """Run `backend`'s encoder and decoder on each of `scans`."""
    encoded_scans = []
    for scan in track_progress(scans, "Encoding the validation scans"):
        output = backend.encode(np.array(scan.read_pixels()))
        assert output.mask_logits is not None
        dice_scores = _compute_dice_scores(scan, output.mask_logits)
        encoded_scans.append(ValidationScan(scan, replace(output, mask_logits=None, subtype_maps=None), dice_scores))
    return encoded_scans


def _compute_dice_scores(scan: CachedScan, mask_logits: np.ndarray) -> np.ndarray | None:
    expected = scan.read_masks()[scan.mask_annotated] > 127
    if not expected.any():
        return None
    logits = np.stack([cv2.resize(plane, expected.shape[1:]) for plane in mask_logits[scan.mask_annotated]])
    masks = (logits > threshold for threshold in logit(MASK_THRESHOLDS))
    return np.array([2 * (mask & expected).sum() / (mask.sum() + expected.sum()) for mask in masks])
