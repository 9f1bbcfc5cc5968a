"""A result's chart and outlined slices as image files, for notebooks and reports."""

import base64
import html
import io
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from napari_dgpmil.models import WINDOWS
from napari_dgpmil.scans import Scan

from .crops import apply_window
from .display import ATTENTION_COLOR, FLAGGED_COLOR, NEGATIVE_COLOR, get_orientation_letters
from .thumbnails import get_spacing_mm

SLICE_IMAGE_SIZE = 440  # pixels along the longer side
OUTLINE_BGR, TEXT_BGR = (0, 140, 255), (120, 230, 255)


class SliceImage(NamedTuple):
    """One slice in the brain window, with square pixels."""

    slice_index: int
    pixels: np.ndarray  # (height, width) uint8
    orientation_letters: str  # as from `get_orientation_letters`


def create_slice_image(scan: Scan, index: int) -> SliceImage:
    """Window and resize slice `index` of `scan`."""
    extent_mm = np.array(scan.hu.shape[1:]) * get_spacing_mm(scan)
    height, width = np.maximum(np.rint(extent_mm * SLICE_IMAGE_SIZE / extent_mm.max()), 1).astype(int).tolist()
    pixels = cv2.resize(apply_window(scan.hu[index], WINDOWS["brain"]), (width, height))
    return SliceImage(index, pixels, get_orientation_letters(scan))


def render_slice(image: SliceImage, caption: str, labels: np.ndarray | None) -> bytes:
    """Return `image` as JPEG, with `caption` and the outlines of `labels`, which are numbered unless it is boolean."""
    canvas, (height, width) = cv2.cvtColor(image.pixels, cv2.COLOR_GRAY2BGR), image.pixels.shape
    edge_positions = (4, height // 2), (width - 16, height // 2), (width // 2 - 5, 16), (width // 2 - 5, height - 6)
    texts = [(caption, (4, 16)), *zip(image.orientation_letters, edge_positions, strict=False)]
    if labels is not None:
        for label in np.unique(labels[labels > 0]):
            # Dilated, so that the outline lies beside the blood.
            is_lesion = cv2.resize((labels == label) * np.uint8(255), (width, height), interpolation=cv2.INTER_AREA)
            is_lesion = cv2.dilate(is_lesion, np.ones((3, 3), np.uint8))
            outlines = cv2.findContours(is_lesion, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
            cv2.drawContours(canvas, outlines, -1, OUTLINE_BGR, 1, cv2.LINE_AA)
            left, top, box_width, _ = cv2.boundingRect(max(outlines, key=cv2.contourArea))
            texts += [(str(label), (left + box_width, top))] * (labels.dtype != bool)
    for text, position in texts:
        for color, (right, down) in (((0, 0, 0), (1, 1)), (TEXT_BGR, (0, 0))):  # A shadow keeps it legible on bone.
            origin = (position[0] + right, position[1] + down)
            cv2.putText(canvas, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.5, color, 1, cv2.LINE_AA)
    return cv2.imencode(".jpg", canvas)[1].tobytes()


def render_chart(slices: np.ndarray, threshold: float) -> bytes:
    """Return a PNG chart of `slices`, which is (slices, 6) in the field order of `SliceResult`, and `threshold`."""
    from matplotlib.figure import Figure  # Slow to import, and unused by `detect` without a report.

    index, probability, low, high, attention, flagged = slices.T
    edges, figure = np.r_[index, len(index)] + 0.5, Figure((10.5, 2.8))
    axes = figure.add_axes((0.06, 0.18, 0.77, 0.78))
    axes.stairs(probability * (1 - flagged), edges, fill=True, color=NEGATIVE_COLOR, label="Probability")
    axes.stairs(probability * flagged, edges, fill=True, facecolor=FLAGGED_COLOR, hatch="//", label="Flagged")
    axes.vlines(index + 1, low, high, color="black", linewidth=min(1, 60 / len(index)), label="90% interval")
    if flagged.any():  # Attention sums to 1 on a negative scan too, where its peak means nothing.
        axes.plot(index + 1, attention, ".-", color=ATTENTION_COLOR, linewidth=0.8, label="Attention")
    axes.axhline(threshold, color="grey", linestyle="--", label="Threshold")
    axes.set(xlabel="Slice, inferior to superior", xlim=edges[[0, -1]], ylim=(0, 1.02))
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(file := io.BytesIO(), format="png", dpi=90)
    return file.getvalue()


def encode_image_uri(content: bytes, image_format: str) -> str:
    """Return the image file `content` as a data URI. `image_format` is "png" or "jpeg"."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def render_notebook_html(heading: str, lines: Sequence[str], image_uris: Sequence[str]) -> str:
    """Return an HTML fragment of the escaped `heading` and `lines`, and of the images at `image_uris`."""
    tags = "".join(f'<img src="{uri}" style="max-width:100%">' for uri in image_uris)
    # The classes keep MathJax from typesetting header text between dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><h3>{html.escape(heading)}</h3>'
        f"<p>{'<br>'.join(map(html.escape, lines))}</p>{tags}</div>"
    )
