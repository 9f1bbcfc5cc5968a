"""Classification of a series by its header, and selection of one series from a study."""

import re
from collections.abc import Iterable, Mapping

from napari_dgpmil.scans import ScanReference, ScanType

from .contrast import find_ambiguous_contrast_keyword, find_contrast_keyword

MIN_HEAD_SLICE_COUNT = 12

_PROJECTION_OR_MAP = r"PERFUSION|RCB[FV]|\b(CB[FV]|MTT|TTP|TMAX|M(IN)?IP|MAX IP|VRT)\b|LOCALIZER"
# Multi-energy image types and units: PS3.3 C.8.2.1.1.1 and C.11.1.1.2. VMI is in Hounsfield units, so it is accepted.
_DERIVED_PATTERNS = {
    "ImageType": rf"{_PROJECTION_OR_MAP}|\bMAT (SPECIFIC|REMOVED|FRACTIONAL|MODIFIED|VALUE)|EFF ATOMIC|ELECTRON DENS"
    r"|\b(VNC|VUE|IOD|IODINE|GSI MD)\b",
    "RescaleType": r"MGML|G/(ML|CM|CC)|Z EFF|^(EDW?|HU MOD|PCT)$",
    "SeriesDescription": r"\b(VNC|VUE|M(IN)?IP)\b|VIRTUAL (NON|UNENH)|IODINE ?(MAP|DENSITY|NO WATER|\(WATER)|\bZ.?EFF",
}
_OTHER_BODY_PART = re.compile(r"CHEST|THORAX|LUNG|ABD|PELVI|NECK|SPINE|EXTREMITY|KNEE|\bHIP\b|SHOULDER", re.I)
_HEAD = re.compile(r"HEAD|BRAIN|SKULL|CRANI", re.I)
_SHARP_KERNEL = re.compile(r"BONE|EDGE|LUNG|SHARP|\b[HBJU][rc]?[6-9]\d|\bFC(3[01]|8[01])\b|^(Y[A-F]|D)$", re.I)


def get_header_rejection_reason(header: Mapping[str, str]) -> str | None:
    """Return why `header` does not describe plain, non-contrast CT slices, or None."""
    for keyword, pattern in _DERIVED_PATTERNS.items():
        if re.search(pattern, _get_words(header, keyword), re.I):
            return f"{keyword} is {header[keyword]}: a material map, perfusion map or projection, not plain CT slices."
    if contrast_keyword := find_contrast_keyword(header):
        return (
            f"Contrast was given ({contrast_keyword} is {header[contrast_keyword]}), and contrast has the density "
            "of blood. Use the non-contrast series."
        )
    return None


def get_header_cautions(header: Mapping[str, str]) -> list[str]:
    """Return the cautions for a series that `get_header_rejection_reason(header)` accepts."""
    cautions = []
    if is_bone_series(header):
        cautions.append("This is a bone-kernel series, whose noise can hide hemorrhage. Prefer the soft-tissue series.")
    if keyword := find_ambiguous_contrast_keyword(header):
        cautions.append(f"{keyword} is {header[keyword]}. Check that this is the non-contrast series.")
    return cautions


def is_bone_series(header: Mapping[str, str]) -> bool:
    """Return whether `header` names a sharp reconstruction kernel."""
    is_described = re.search(r"\bbone\b", _get_words(header, "SeriesDescription"), re.I)
    return bool(is_described or _SHARP_KERNEL.search(header.get("ConvolutionKernel", "")))


def find_other_body_part_keyword(header: Mapping[str, str]) -> str | None:
    """Return the keyword of an attribute in `header` that names a body part other than the head, or None."""
    for keyword in ("BodyPartExamined", "SeriesDescription"):
        if _OTHER_BODY_PART.search(text := _get_words(header, keyword)) and not _HEAD.search(text):
            return keyword
    return None


def select_preferred_scan(references: Iterable[ScanReference]) -> ScanReference:
    """Return the best of `references` for detection: a whole, non-contrast, soft-kernel head in thick slices."""
    return min(references, key=_rank_series)


def _rank_series(reference: ScanReference) -> tuple[int, ...]:
    header, is_short = reference.header, reference.slice_count < MIN_HEAD_SLICE_COUNT
    return (
        reference.scan_type not in (ScanType.DICOM, ScanType.VOLUME),
        is_short,
        bool(get_header_rejection_reason(header)),
        bool(find_other_body_part_keyword(header)),
        is_bone_series(header),
        bool(reference.error_message),  # after the kind of series, so that a damaged head series is reported
        bool(find_ambiguous_contrast_keyword(header)),
        -reference.slice_count if is_short else reference.slice_count,
    )


def _get_words(header: Mapping[str, str], keyword: str) -> str:
    return header.get(keyword, "").replace("_", " ")
