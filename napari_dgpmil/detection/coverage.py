"""How much of the brain a scan shows. A negative verdict applies only to what was imaged."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from napari_dgpmil.scans import Scan, find_gaps

from .anatomy import Anatomy, Brain
from .clipping import MAX_PURE_AIR_HU
from .slabs import NOMINAL_STEP_MM, compute_slice_positions_mm
from .thumbnails import SAMPLE_STEP_MM, get_spacing_mm
from .tissues import MAX_HEAD_WIDTH_MM, NEIGHBORHOOD

MIN_HEAD_HEIGHT_MM = 75.0
SCORING_MARGIN_MM, SCORING_MARGIN_FRACTION = 15.0, 0.1  # around the brain; the fraction is of its height
EXTENT_MARGIN_MM = 30.0  # slices this near the brain count toward the reported extent
# Past the first limit of each pair the verdict is partial; past the second a negative verdict is withheld.
UNIMAGED_LIMITS_MM = (2.0, 10.0)
CUT_SURFACE_LIMITS_CM2 = (3.0, 15.0)
MAX_THICKNESS_MM, MAX_PIXEL_MM = 10.5, 2.0
MAX_LISTED_GAP_COUNT = 3
MIN_FOSSA_CM2, MAX_VERTEX_SOFT_TISSUE_CM2 = 8.0, 40.0
MIN_STRAY_BRAIN_FRACTION = 0.6


@dataclass(eq=False)
class Coverage:
    """The slices that show the head, and the limits that missing brain puts on the verdict."""

    slice_mask: np.ndarray  # (slices,) bool: the slices that may contribute to the verdict
    extent: str  # such as "40 mm" or "3 slices"
    is_partial: bool = False
    cautions: list[str] = field(default_factory=list)
    inconclusive_reason: str | None = None  # why a negative verdict is withheld

    def add_limitation(self, message: str, *, is_inconclusive: bool = False) -> None:
        """Make the coverage partial, with the caution `message`."""
        self.is_partial = True
        self.cautions.append(message)
        if is_inconclusive:
            self.inconclusive_reason = self.inconclusive_reason or message


def compute_coverage(scan: Scan, anatomy: Anatomy) -> Coverage:
    """Return the coverage of `scan`, whose anatomy is `anatomy`."""
    brain = anatomy.brain
    coverage = _assess_without_brain(scan, anatomy) if brain is None else _assess_brain(scan, anatomy, brain)
    if len(scan.hu) == 1:
        coverage.add_limitation("This is a single slice. It says nothing about the rest of the head.")
    elif message := _check_resolution(scan):
        coverage.add_limitation(message, is_inconclusive=True)
    return coverage


def compute_extent_mm(scan: Scan, slice_mask: np.ndarray) -> float:
    """Return the summed thickness of the slices of `scan` in `slice_mask`. It is nominal without geometry."""
    steps_mm = np.diff(compute_slice_positions_mm(scan))
    for gap in find_gaps(scan.geometry) if scan.geometry else ():
        steps_mm[gap.after_index] -= gap.unimaged_mm
    last_mm = (scan.geometry and scan.geometry.thickness_mm) or (steps_mm[-1] if len(steps_mm) else NOMINAL_STEP_MM)
    return float(np.append(steps_mm, last_mm)[slice_mask].sum())


def _format_extent(scan: Scan, slice_mask: np.ndarray) -> str:
    if scan.geometry and scan.is_calibrated and (len(scan.hu) > 1 or scan.geometry.thickness_mm):
        return f"{max(compute_extent_mm(scan, slice_mask), 1):.0f} mm"
    slice_count = int(slice_mask.sum())
    return f"{slice_count} slice{'s' * (slice_count > 1)}"


def _assess_without_brain(scan: Scan, anatomy: Anatomy) -> Coverage:
    """A short stack may show only the vertex or the skull base."""
    slice_mask = ~anatomy.is_constant | anatomy.is_constant.all()
    coverage = Coverage(slice_mask, _format_extent(scan, slice_mask))
    if len(scan.hu) > 1:
        coverage.add_limitation(f"Partial coverage: the {coverage.extent} imaged leave out part of the brain.")
    if anatomy.tissues.parenchyma_cm2.max() < MIN_FOSSA_CM2:
        is_below_brain = anatomy.thumbnails.compute_areas_cm2(anatomy.tissues.soft).max() > MAX_VERTEX_SOFT_TISSUE_CM2
        coverage.add_limitation("No slice shows brain.", is_inconclusive=is_below_brain and len(scan.hu) > 1)
    return coverage


def _assess_brain(scan: Scan, anatomy: Anatomy, brain: Brain) -> Coverage:
    positions_mm = compute_slice_positions_mm(scan)
    low_mm, high_mm = anatomy.thumbnails.positions_mm[[brain.first, brain.last]]

    def select_slices(below_mm: float, above_mm: float) -> np.ndarray:
        return (positions_mm >= low_mm - below_mm - 0.5) & (positions_mm <= high_mm + above_mm + 0.5)

    is_lost = select_slices(0, 0) & anatomy.is_defective
    is_imaged = select_slices(*np.where(brain.is_cut, SAMPLE_STEP_MM - 1, EXTENT_MARGIN_MM))
    is_imaged &= ~anatomy.is_constant & ~is_lost
    margin_mm = max(SCORING_MARGIN_MM, SCORING_MARGIN_FRACTION * (high_mm - low_mm))
    is_torso = (anatomy.tissues.body_width_mm > MAX_HEAD_WIDTH_MM)[anatomy.thumbnails.sample_of_slice] & (
        positions_mm < low_mm
    )
    coverage = Coverage(
        select_slices(margin_mm, margin_mm) & ~anatomy.is_constant & ~is_torso, _format_extent(scan, is_imaged)
    )

    if len(scan.hu) > 1 and (any(brain.is_cut) or compute_extent_mm(scan, is_imaged) < MIN_HEAD_HEIGHT_MM):
        coverage.add_limitation(f"Partial coverage: the {coverage.extent} imaged leave out part of the brain.")
    _assess_gaps(coverage, scan, select_slices(SAMPLE_STEP_MM, SAMPLE_STEP_MM), is_lost)
    if (cut_cm2 := _measure_cut_surface_cm2(anatomy, brain)) > CUT_SURFACE_LIMITS_CM2[0]:
        coverage.add_limitation(
            "The field of view is cropped: it cuts through the brain.",
            is_inconclusive=cut_cm2 > CUT_SURFACE_LIMITS_CM2[1],
        )
    stray_cm2 = anatomy.tissues.parenchyma_cm2[~coverage.slice_mask[anatomy.thumbnails.slice_indices]].max(initial=0)
    if not scan.is_calibrated and stray_cm2 > MIN_STRAY_BRAIN_FRACTION * brain.areas_cm2.max():
        coverage.slice_mask = ~anatomy.is_constant
        coverage.add_limitation("The slices are not one head in anatomical order.", is_inconclusive=True)
    return coverage


def _assess_gaps(coverage: Coverage, scan: Scan, is_near_brain: np.ndarray, is_lost: np.ndarray) -> None:
    """Sum the missing slices next to `is_near_brain` and the slices in `is_lost`; both are (slices,) bool."""
    gaps = [
        (gap.unimaged_mm, f"{gap.unimaged_mm:.0f} mm between slices {gap.after_index + 1} and {gap.after_index + 2}")
        for gap in (find_gaps(scan.geometry) if scan.geometry else ())
        if is_near_brain[gap.after_index : gap.after_index + 2].any()
    ]
    lost_mm = compute_extent_mm(scan, is_lost)
    unimaged_mm = lost_mm + sum(width_mm for width_mm, _ in gaps)
    is_inconclusive = unimaged_mm > UNIMAGED_LIMITS_MM[1]
    if is_lost.any():
        coverage.add_limitation(
            f"Slices within the brain are blank, repeated or damaged: {np.count_nonzero(is_lost)} in total, "
            f"starting at {format_slice_name(scan, int(is_lost.argmax()))}.",
            is_inconclusive=is_inconclusive,
        )
    if gaps and unimaged_mm > UNIMAGED_LIMITS_MM[0]:
        widest = [text for _, text in sorted(gaps, key=lambda gap: -gap[0])[:MAX_LISTED_GAP_COUNT]]
        remainder = f", and {len(gaps) - len(widest)} more" if len(gaps) > len(widest) else ""
        coverage.add_limitation(
            f"Slices seem to be missing: gaps leave {unimaged_mm - lost_mm:.0f} mm of the head not imaged "
            f"({', '.join(widest)}{remainder}).",
            is_inconclusive=is_inconclusive,
        )


def format_slice_name(scan: Scan, index: int) -> str:
    """Return the 1-based number of slice `index` of `scan`, with its file name if it has one."""
    return f"slice {index + 1}" + (f" ({scan.slice_names[index]})" if scan.slice_names else "")


def _measure_cut_surface_cm2(anatomy: Anatomy, brain: Brain) -> float:
    """Return the area of the brain's surface that borders the image's edge or uniform padding, not bone."""
    thumbnails, kernel = anatomy.thumbnails, np.ones((9, 9), np.uint8)
    lengths_px = np.zeros(len(brain.masks))
    for index in range(brain.first, brain.last + 1):
        hu, mask = thumbnails.hu[index], brain.masks[index].view(np.uint8)
        is_exposed = np.ones(hu.shape, bool)
        is_exposed[1:-1, 1:-1] = False
        if not anatomy.value_range.has_floor:  # In a window, real air is uniform too.
            is_bare = mask > cv2.dilate(anatomy.tissues.bone[index].view(np.uint8), kernel)
            is_air = hu < MAX_PURE_AIR_HU
            if (is_bare & cv2.dilate(is_air.view(np.uint8), kernel)).any():
                is_padding = is_air & (cv2.morphologyEx(hu, cv2.MORPH_GRADIENT, NEIGHBORHOOD) < 0.01)
                is_exposed |= is_bare & cv2.dilate(is_padding.view(np.uint8), kernel).view(bool)
        lengths_px[index] = np.count_nonzero(is_exposed & (mask > cv2.erode(mask, NEIGHBORHOOD, borderValue=0)))
    steps_mm = np.gradient(thumbnails.positions_mm) if len(lengths_px) > 1 else NOMINAL_STEP_MM
    return float(np.sum(lengths_px * steps_mm) * thumbnails.spacing_mm.mean() / 100)


def _check_resolution(scan: Scan) -> str | None:
    thickness_mm = (scan.geometry and scan.geometry.thickness_mm) or 0
    if thickness_mm > MAX_THICKNESS_MM:
        return f"The slices are {thickness_mm:g} mm thick; above {MAX_THICKNESS_MM:g} mm, hemorrhage is averaged away."
    if (pixel_mm := get_spacing_mm(scan).max()) > MAX_PIXEL_MM:
        return f"The pixels are about {pixel_mm:.1f} mm wide; above {MAX_PIXEL_MM:g} mm, hemorrhage is averaged away."
    return None
