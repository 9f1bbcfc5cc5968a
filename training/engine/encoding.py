"""Run a backend on cached scans."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from napari_dgpmil.detection.partial_volume import discount_partial_volume
from napari_dgpmil.inference import Backend
from napari_dgpmil.models.outputs import EncoderOutput, Prediction

from ..data.cache import CachedScan
from ..data.features import Bags
from ..data.records import UNKNOWN
from ..monitor import track_progress
from .synthetic_bags import SyntheticBag

MAX_MEAN_IMAGE_SCAN_COUNT = 500


class EncodedScan(NamedTuple):
    scan: CachedScan
    encoder_output: EncoderOutput
    prediction: Prediction


def encode_scans(backend: Backend, scans: Sequence[CachedScan]) -> list[EncodedScan]:
    """Encode and predict each of `scans` with `backend`, and keep all outputs in memory."""
    encoded_scans = []
    member_outputs: dict[str, dict[str, np.ndarray]] = {}  # by key; synthetic bags share their members
    for scan in track_progress(scans, "Encoding scans"):
        if isinstance(scan, SyntheticBag):
            for member in scan.members:
                if member.key not in member_outputs:
                    member_outputs[member.key] = backend.encode(member.read_pixels()).arrays
            output = EncoderOutput.concatenate([member_outputs[member.key] for member in scan.members], backend.device)
        else:
            output = backend.encode(scan.read_pixels())
        encoded_scans.append(EncodedScan(scan, output, backend.predict(output, scan.positions_mm)))
    return encoded_scans


def discount_scan(scan: CachedScan, output: EncoderOutput, bone_discount: float) -> EncoderOutput:
    """Return the encoder's `output` for `scan` as `detect` gives it to the GP of a model with `bone_discount`."""
    return discount_partial_volume(output, scan.read_pixels(), scan.crop_boxes, scan.positions_mm, bone_discount)


def get_scan_scores(encoded_scans: Sequence[EncodedScan]) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and the probabilities of `encoded_scans`, each (scans,)."""
    labels = [encoded.scan.record.label for encoded in encoded_scans]
    return np.array(labels), np.array([encoded.prediction.scan_probability for encoded in encoded_scans])


def get_slice_scores(encoded_scans: Sequence[EncodedScan]) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and the probabilities of the labeled slabs of `encoded_scans`, each (slabs,)."""
    labels = np.concatenate([encoded.scan.labels[:, 0] for encoded in encoded_scans])
    scores = np.concatenate([encoded.prediction.slice_probabilities for encoded in encoded_scans])
    return labels[labels != UNKNOWN], scores[labels != UNKNOWN]


def build_bags(scans: Sequence[CachedScan], features: Sequence[np.ndarray]) -> Bags:
    """Return one bag for each of `scans`, whose (slabs, dim) GP inputs are in `features`."""
    return Bags(
        np.concatenate(features),
        np.repeat(np.arange(len(scans)), [len(scan.labels) for scan in scans]),
        np.array([scan.record.label for scan in scans]),
        np.concatenate([scan.labels[:, 0] for scan in scans]),
    )


def compute_mean_image(scans: Sequence[CachedScan]) -> np.ndarray:
    """Return h-Shap's baseline image: the (windows, size, size) uint8 mean slab of a sample of `scans`."""
    sample = scans[:: len(scans) // MAX_MEAN_IMAGE_SCAN_COUNT + 1]
    total = sum(scan.read_pixels().sum(axis=0, dtype=np.float64) for scan in sample)
    return np.rint(total / sum(len(scan.labels) for scan in sample)).astype(np.uint8)
