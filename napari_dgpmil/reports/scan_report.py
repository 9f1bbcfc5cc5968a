"""One scan's section of the HTML report: its verdict, lesions, chart and key slices."""

from collections.abc import Sequence

from napari_dgpmil.detection import (
    Lesion,
    Result,
    format_interval,
    format_probability,
    format_slice_range,
    format_subtypes,
    format_volume,
    grad_cam,
)
from napari_dgpmil.detection.display import MIN_HEAT_FRACTION
from napari_dgpmil.detection.figures import create_slice_image, encode_image_uri, render_slice
from napari_dgpmil.detection.result import EDITED_NOTE
from napari_dgpmil.detection.validation import validate_scan
from napari_dgpmil.reviews import Review
from napari_dgpmil.scans import Scan

from .page import Section
from .text import format_finding, format_notes, format_verdict

MAX_KEY_SLICE_COUNT = 4
LESION_HEADER = ("Lesion", "Volume", "Side", "Subtype", "Slices", "Diameter", "Mean HU", "Probability")


def build_scan_section(
    title: str, scan: Scan | None, result: Result, review: Review | None = None, notes: Sequence[str] = ()
) -> Section:
    """Return the section of `result`, which already has any `review` applied.

    Args:
        title: The heading.
        scan: Provides the key slices; None leaves them out.
        result: The result to show.
        review: Provides the reader's label, name and comment.
        notes: Further paragraphs.
    """
    verdict, *details = format_summary(result)
    findings = [f"{format_finding(f)}: {format_interval(*result.slices[f.peak][1:4])}" for f in result.sorted_findings]
    paragraphs = [verdict, *_format_review(review), *findings, *details, *notes]
    table = [LESION_HEADER, *map(_format_lesion_row, result.lesions)] if result.lesions else []
    images = [encode_image_uri(result.render_chart(), "png")] if result.slices else []
    if scan:
        scan = validate_scan(scan).scan  # Orientation letters must not show a contradicted orientation.
        images += [_encode_key_slice(scan, result, index) for index in _select_key_slices(result)]
    return Section(title, paragraphs, table, images)


def format_summary(result: Result) -> list[str]:
    """Return the verdict of `result`, then its volume, subtypes, cautions and model, one line each."""
    lines = [format_verdict(result)]
    if result.lesions or result.is_edited:
        count = len(result.lesions)
        lines.append(f"{count} lesion{'s' * (count != 1)}, {format_volume(result.volume_ml)} in total.")
    lines += [EDITED_NOTE] * result.is_edited
    lines += [f"Subtypes: {', '.join(result.subtypes)}."] * bool(result.subtypes)
    if result.findings and (probabilities := result.subtype_probabilities):
        names = sorted(probabilities, key=lambda name: -probabilities[name])
        values = (f"{name} {format_probability(probabilities[name])}" for name in names)
        lines.append(f"The model's subtype probabilities: {', '.join(values)}.")
    threshold = f", threshold {result.threshold:.3g}" if result.threshold else ""
    return [*lines, *format_notes(result), f"Model: {result.model}{threshold}"]


def _encode_key_slice(scan: Scan, result: Result, index: int) -> str:
    """Return slice `index` of `scan` as an image URI, with the lesions of `result` outlined.

    Without a mask, the Grad-CAM peak of a flagged slice is outlined instead.
    """
    caption, labels = result.format_slice_caption(index), None
    if result.sparse_mask:
        labels = result.sparse_mask.get_plane(index)
    elif result.activation_maps and result.slices[index].flagged:
        caption, labels = f"{caption}, Grad-CAM", grad_cam(scan, result, index) > MIN_HEAT_FRACTION
    return encode_image_uri(render_slice(create_slice_image(scan, index), caption, labels), "jpeg")


def _select_key_slices(result: Result) -> list[int]:
    """Prefer the largest lesions, then the most probable findings that have no lesion."""
    indices = [lesion.peak for lesion in result.lesions]
    indices += [
        finding.peak
        for finding in result.sorted_findings
        if not any(lesion.first <= finding.last and finding.first <= lesion.last for lesion in result.lesions)
    ]
    if not indices and result.key_slice_index is not None:
        return [result.key_slice_index]
    return sorted(list(dict.fromkeys(indices))[:MAX_KEY_SLICE_COUNT])


def _format_review(review: Review | None) -> list[str]:
    if review is None or review.is_empty:
        return []
    label = {1: "ICH", 0: "no ICH", None: "no scan label"}[review.label]
    heading = f"Review by {review.reader}" if review.reader else "Reader's review"
    return [f"{heading}: {label}.", *[f"Comment: {review.comment}"] * bool(review.comment)]


def _format_lesion_row(lesion: Lesion) -> list[str]:
    return [
        str(lesion.label),
        format_volume(lesion.volume_ml),
        lesion.side or "",
        format_subtypes(lesion),
        format_slice_range(lesion.first, lesion.last),
        "" if lesion.diameter_mm is None else f"{lesion.diameter_mm:.0f} mm",
        "" if lesion.mean_hu is None else f"{lesion.mean_hu:.0f}",
        "drawn" if lesion.probability is None else format_probability(lesion.probability),
    ]
