"""Files, arrays and in-memory images to Scan, and masks back to the input's grid."""

from .arrays import ScanInput, scan_from_array, to_scan
from .find import find_scans, is_scan_path, load_scan
from .geometry import Gap, find_gaps
from .masks import encode_nifti, load_mask
from .reference import ScanReference, ScanType
from .scan import AIR_HU, NOMINAL_FIELD_OF_VIEW_MM, PICTURE_WINDOWS, Geometry, LegacyKey, Scan, ScanError
from .sources import DicomSlice, DicomSource, Reorientation, VolumeSource

__all__ = [
    "AIR_HU",
    "NOMINAL_FIELD_OF_VIEW_MM",
    "PICTURE_WINDOWS",
    "DicomSlice",
    "DicomSource",
    "Gap",
    "Geometry",
    "LegacyKey",
    "Reorientation",
    "Scan",
    "ScanError",
    "ScanInput",
    "ScanReference",
    "ScanType",
    "VolumeSource",
    "encode_nifti",
    "find_gaps",
    "find_scans",
    "is_scan_path",
    "load_mask",
    "load_scan",
    "scan_from_array",
    "to_scan",
]
