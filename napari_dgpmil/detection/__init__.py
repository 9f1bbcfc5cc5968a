"""Scan and model to Result: validation, preprocessing, decision, segmentation, volumetry and saliency."""

from .follow_up import VolumeChange, compare_volumes, format_volume_change
from .lesions import Lesion, format_lesion, format_slice_range, format_subtypes, measure_lesions
from .mask import SparseMask
from .pipeline import detect
from .region_growing import grow_region
from .result import ActivationMaps, Finding, Result, SliceResult, Status, format_interval, format_probability
from .saliency import compute_heat_map, grad_cam, hshap
from .thresholds import ThresholdError, resolve_threshold
from .volumetry import compute_voxel_volumes_ml, format_volume

__all__ = [
    "ActivationMaps",
    "Finding",
    "Lesion",
    "Result",
    "SliceResult",
    "SparseMask",
    "Status",
    "ThresholdError",
    "VolumeChange",
    "compare_volumes",
    "compute_heat_map",
    "compute_voxel_volumes_ml",
    "detect",
    "format_interval",
    "format_lesion",
    "format_probability",
    "format_slice_range",
    "format_subtypes",
    "format_volume",
    "format_volume_change",
    "grad_cam",
    "grow_region",
    "hshap",
    "measure_lesions",
    "resolve_threshold",
]
