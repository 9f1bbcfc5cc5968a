"""Input validation: whether a scan is a non-contrast head CT, from its header and its pixels."""

from dataclasses import dataclass

import numpy as np

from napari_dgpmil.scans import Scan

from .anatomy import Anatomy, measure_anatomy
from .coverage import compute_coverage, compute_extent_mm, format_slice_name
from .defects import find_scrambled_slices
from .head_geometry import discard_contradicted_geometry, is_non_axial
from .intensity import MIN_BODY_CM2, get_intensity_cautions, get_intensity_rejection_reason
from .series import find_other_body_part_keyword, get_header_cautions, get_header_rejection_reason
from .thumbnails import get_spacing_mm
from .tissues import MAX_HEAD_WIDTH_MM, find_enclosed_air

MIN_FIELD_OF_VIEW_MM = 70.0
MAX_EXTENT_WITHOUT_BRAIN_MM = 40.0  # a shorter stack may show only the vertex or the skull base
MAX_SINUS_CM2 = 70.0
MIN_SOFT_TISSUE_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class Validation:
    """Whether a scan can be assessed, and which limits apply to its verdict."""

    scan: Scan  # the input, without any geometry that its anatomy contradicts; use it for volumes and sides
    rejection_reason: str | None  # if set, the scan is not assessed
    cautions: tuple[str, ...]  # includes Scan.cautions
    coverage: str | None  # such as "40 mm" or "3 slices", if part of the brain is not imaged
    inconclusive_reason: str | None  # if set, a negative result is reported as not assessed
    slice_mask: np.ndarray  # (slices,) bool: True for the slices that may contribute to the verdict


def validate_scan(scan: Scan) -> Validation:
    """Check that `scan` is a non-contrast head CT, and measure how much of the brain it covers."""
    if reason := get_header_rejection_reason(scan.header):
        return _reject_scan(scan, reason)
    anatomy = measure_anatomy(scan)
    if reason := get_intensity_rejection_reason(scan, anatomy) or _get_anatomy_rejection_reason(scan, anatomy):
        return _reject_scan(scan, reason)
    if anatomy.brain and (corrected := discard_contradicted_geometry(scan, anatomy, anatomy.brain)) is not scan:
        return validate_scan(corrected)

    coverage = compute_coverage(scan, anatomy)
    if (is_scrambled := find_scrambled_slices(scan)).any():
        name = format_slice_name(scan, int(is_scrambled.argmax()))
        coverage.add_limitation(
            f"{name[0].upper()}{name[1:]} seems damaged: much of it is noise far below the density of air.",
            is_inconclusive=True,
        )
    return Validation(
        scan,
        rejection_reason=None,
        cautions=(
            *scan.cautions,
            *get_header_cautions(scan.header),
            *get_intensity_cautions(scan, anatomy),
            *coverage.cautions,
        ),
        coverage=coverage.extent if coverage.is_partial else None,
        inconclusive_reason=coverage.inconclusive_reason,
        slice_mask=coverage.slice_mask,
    )


def _reject_scan(scan: Scan, reason: str) -> Validation:
    return Validation(scan, reason, scan.cautions, None, None, np.zeros(len(scan.hu), bool))


def _get_anatomy_rejection_reason(scan: Scan, anatomy: Anatomy) -> str | None:
    height_mm, width_mm = get_spacing_mm(scan) * scan.hu.shape[1:]
    if min(height_mm, width_mm) < MIN_FIELD_OF_VIEW_MM:
        return (
            f"The slices measure {width_mm:.0f} × {height_mm:.0f} mm, too small for an axial head. The pixel "
            "spacing, the affine or the axis order may be wrong."
        )
    if anatomy.brain is None:
        return _explain_missing_brain(scan, anatomy)
    if is_non_axial(anatomy, anatomy.brain):
        return "The slices are coronal or sagittal, not axial. The affine or the axis order may be wrong."
    return None


def _explain_missing_brain(scan: Scan, anatomy: Anatomy) -> str | None:
    """Return None if `scan` could be the vertex or the skull base of a head."""
    tissues, thumbnails = anatomy.tissues, anatomy.thumbnails
    if keyword := find_other_body_part_keyword(scan.header):  # Not earlier: trauma studies often mislabel the head.
        return f"This is not a head: {keyword} is {scan.header[keyword]}, and no slice shows brain."
    if not anatomy.value_range.is_clipped and tissues.tissue_cm2.max() > MIN_BODY_CM2:
        soft_cm2 = thumbnails.compute_areas_cm2(tissues.soft)
        if soft_cm2.sum() < MIN_SOFT_TISSUE_FRACTION * tissues.tissue_cm2.sum():
            return "This is not a head CT: it shows almost no soft tissue. It may be a scout, a map or an empty skull."
    if scan.is_calibrated and (width_mm := np.median(tissues.body_width_mm)) > MAX_HEAD_WIDTH_MM:
        return f"This is not a head: the body is {width_mm:.0f} mm wide, and no slice shows brain."
    is_long = compute_extent_mm(scan, ~anatomy.is_constant) >= MAX_EXTENT_WITHOUT_BRAIN_MM
    if is_long or thumbnails.compute_areas_cm2(find_enclosed_air(thumbnails, tissues)).max() > MAX_SINUS_CM2:
        return "No slice shows brain inside a skull. This may be another part of the body, or an empty skull."
    return None
