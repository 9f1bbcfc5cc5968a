"""Decide from a DICOM header whether a file holds CT slices."""

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from pydicom import uid

from .attributes import Header

CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
SCOUT_TYPES = ("LOCALIZER", "SCOUT", "SURVIEW", "TOPOGRAM")
SCREEN_CAPTURE_TYPES = ("SCREEN SAVE", "DOSE_INFO", "DOSE REPORT", "PATIENT_INFO", "CT_SOM5 PROT")
DERIVED_MODALITIES = ("SEG", "RTDOSE", "SR", "PR", "KO")
SCREEN_CAPTURES = "dose reports or screen captures"


class SkipCategory(Enum):
    NOT_AN_IMAGE = auto()  # never listed: reports, segmentations, directories
    AUXILIARY = auto()  # listed unless it accompanies a CT scan
    OTHER_SCAN = auto()  # always listed


class SkipReason(NamedTuple):
    """Why a file holds no CT slices."""

    description: str  # completes "The series holds no CT slices, only ..."
    category: SkipCategory
    has_ct_class: bool = False  # Within a CT series, such a file is a slice with a corrupt header.


class _StorageClass(NamedTuple):
    name: str  # empty unless it is a standard SOP class
    is_ct: bool
    is_private: bool


def classify_file(header: Header) -> SkipReason | None:
    """Return why the file of `header` is skipped, or None if it should hold CT slices."""
    modality, image_type = header.get_string("Modality"), header.get_string("ImageType").upper()
    storage = _describe_class(
        header.get_string("SOPClassUID") or header.file_meta.get_string("MediaStorageSOPClassUID")
    )
    if any(word in image_type for word in SCOUT_TYPES):
        return SkipReason("scout (localizer) images", SkipCategory.AUXILIARY)
    if any(word in image_type for word in SCREEN_CAPTURE_TYPES):
        return SkipReason(SCREEN_CAPTURES, SkipCategory.AUXILIARY)
    is_private_object = storage.is_private and "SeriesInstanceUID" in header and "Rows" not in header
    is_non_image_class = storage.name and "Image" not in storage.name and (not header.pixel_tag or modality != "US")
    if is_non_image_class or (is_private_object and not header.pixel_tag) or modality in DERIVED_MODALITIES:
        return SkipReason("DICOM reports, segmentations or directories", SkipCategory.NOT_AN_IMAGE, storage.is_ct)
    if len(modality) > 1 and modality != "CT" and (header.pixel_tag or not storage.is_ct):
        description = f"images of modality {modality}{' (ultrasound)' if modality == 'US' else ''}, not CT"
        return SkipReason(description, SkipCategory.OTHER_SCAN, storage.is_ct)
    if not header.pixel_tag:
        return None
    if storage.name and not storage.is_ct and not modality and "Secondary Capture" not in storage.name:
        return SkipReason(f"{storage.name} files, not CT", SkipCategory.OTHER_SCAN)
    return _classify_pixels(header, storage, image_type)


def _classify_pixels(header: Header, storage: _StorageClass, image_type: str) -> SkipReason | None:
    frame, bit_count = header.select_frame(0), header.get_string("BitsAllocated")
    has_position = frame.has_value("ImagePositionPatient") or frame.has_value("ImageOrientationPatient")
    if (photometric := header.get_string("PhotometricInterpretation")).startswith(("RGB", "YBR", "PALETTE")):
        description = f"{bit_count}-bit colour images (PhotometricInterpretation {photometric})"
        return SkipReason(description, SkipCategory.AUXILIARY, storage.is_ct)
    if bit_count == "8" and frame.get_value("RescaleSlope") in (None, "", 1):
        description = f"8-bit windowed pixels without Hounsfield units ({storage.name or 'no SOP class'})"
        return SkipReason(description, SkipCategory.AUXILIARY, storage.is_ct)
    is_capture = (storage.name and not storage.is_ct) or "SECONDARY" in image_type
    if is_capture and not has_position and not (frame.has_value("PixelSpacing") and "RescaleIntercept" in frame):
        return SkipReason(f"{SCREEN_CAPTURES} without ImagePositionPatient", SkipCategory.AUXILIARY, storage.is_ct)
    return None


@lru_cache(64)
def _describe_class(class_uid: str) -> _StorageClass:
    sop_class = uid.UID(class_uid)
    name = sop_class.name.removesuffix(" Storage") if sop_class.type == "SOP Class" else ""
    return _StorageClass(name, sop_class in CT_CLASSES, bool(class_uid) and sop_class.is_private)
