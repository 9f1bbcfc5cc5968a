"""The result of detection on one scan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from .figures import SliceImage, encode_image_uri, render_chart, render_notebook_html, render_slice
from .lesions import Lesion, format_lesion
from .mask import SparseMask
from .subtypes import MIN_NAMED_PROBABILITY, MIN_SUPPORTED_PROBABILITY

if TYPE_CHECKING:
    from pandas import DataFrame

EDITED_NOTE = "The mask was edited by a reader. The verdict and the probabilities are the model's."
SCAN_COLUMNS = (
    "scan", "status", "verdict", "uncertain", "probability", "low", "high", "threshold", "volume_ml", "coverage",
    "reason", "cautions", "model",
)  # fmt: skip


class Status(StrEnum):
    ICH_SUSPECTED = "ich_suspected"
    NO_ICH_FOUND = "no_ich_found"
    NOT_ASSESSED = "not_assessed"


class SliceResult(NamedTuple):
    index: int  # type: ignore[assignment]  # from 0, inferior to superior; displayed as index + 1
    probability: float
    low: float  # with `high`, the central 90% credible interval
    high: float
    attention: float  # sums to 1 over the scan
    flagged: bool


class Finding(NamedTuple):
    """A contiguous range of flagged slices."""

    first: int  # slice indices, inclusive
    last: int
    peak: int
    probability: float  # at the peak
    subtype: str | None  # the most probable; None from a model without subtypes


@dataclass(frozen=True, eq=False)
class ActivationMaps:
    """The encoder's coarse maps, from which the heat map is computed."""

    values: np.ndarray  # (slabs, rows, columns), as in EncoderOutput.activation_map
    boxes: np.ndarray  # (slabs, 4), as in PreprocessedScan
    slab_indices: np.ndarray  # (slices,) index into the slabs; -1 for a slice that was not encoded


@dataclass(frozen=True)
class Result:
    """A verdict with its probabilities and lesions. A scan that is not assessed has a `reason` instead."""

    scan: str  # Scan.name
    status: Status
    model: str  # Model.label
    reason: str | None = None
    cautions: tuple[str, ...] = ()
    probability: float | None = None
    low: float | None = None  # with `high`, the central 90% credible interval
    high: float | None = None
    threshold: float | None = None  # as applied to `probability`, and to the slices of a positive scan
    slices: tuple[SliceResult, ...] = ()
    findings: tuple[Finding, ...] = ()  # in slice order
    coverage: str | None = None  # such as "40 mm", if only part of the head was imaged
    device: str | None = None
    subtype_probabilities: Mapping[str, float] = field(default_factory=dict, hash=False)  # for the whole scan
    lesions: tuple[Lesion, ...] = ()  # largest first
    volume_ml: float | None = None  # of all lesions; None without a mask or a voxel size
    is_edited: bool = False  # whether the mask and the lesions include a reader's edits
    sparse_mask: SparseMask | None = field(default=None, hash=False, repr=False)
    activation_maps: ActivationMaps | None = field(default=None, compare=False, repr=False)
    key_image: SliceImage | None = field(default=None, compare=False, repr=False)  # for display in a notebook

    def __getstate__(self) -> dict[str, object]:
        """Leave the cached dense mask out of a pickle."""
        return {name: value for name, value in vars(self).items() if name != "mask"}

    @cached_property
    def mask(self) -> np.ndarray | None:
        """Read-only uint8 lesion labels, shaped like `scan.hu`. None without a decoder, or if not assessed."""
        if self.sparse_mask is None:
            return None
        labels = self.sparse_mask.to_array()
        labels.flags.writeable = False
        return labels

    @property
    def verdict(self) -> str:
        """`status` as displayed text."""
        if self.status is Status.NO_ICH_FOUND:
            return f"No ICH found in the {self.coverage} imaged" if self.coverage else "No ICH found"
        return "ICH suspected" if self.status is Status.ICH_SUSPECTED else "Not assessed"

    @property
    def uncertain(self) -> bool:
        """Whether the scan's interval contains the threshold."""
        if self.low is None or self.high is None or self.threshold is None:
            return False
        return self.low < self.threshold <= self.high

    @property
    def sorted_findings(self) -> list[Finding]:
        """The findings by descending probability."""
        return sorted(self.findings, key=lambda finding: -finding.probability)

    @property
    def subtypes(self) -> tuple[str, ...]:
        """The subtypes to name for the scan, that of the largest lesion first."""
        names = [name for lesion in self.lesions for name in (lesion.subtype, *lesion.additional_subtypes)]
        if self.status is Status.ICH_SUSPECTED and not self.is_edited:
            first, *others = names or [finding.subtype for finding in self.sorted_findings] or [None]
            thresholds = dict.fromkeys(others, MIN_SUPPORTED_PROBABILITY)
            names = [first] + [
                name
                for name, probability in sorted(self.subtype_probabilities.items(), key=lambda item: -item[1])
                if probability >= thresholds.get(name, MIN_NAMED_PROBABILITY)
            ]
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def key_slice_index(self) -> int | None:
        """The peak slice of the largest lesion, or else the most probable slice; None if there is neither."""
        if self.lesions:
            return self.lesions[0].peak
        return max(self.slices, key=lambda row: row.probability).index if self.slices else None

    def to_dataframe(self, table: Literal["slices", "lesions", "findings", "scan"] = "slices") -> DataFrame:
        """Return a row for each of the slices, lesions or findings, or one row for the scan, as `table` selects."""
        import pandas as pd

        tables = {
            "slices": (self.slices, SliceResult._fields),
            "lesions": (self.lesions, Lesion._fields),
            "findings": (self.findings, Finding._fields),
            "scan": ([[getattr(self, name) for name in SCAN_COLUMNS]], SCAN_COLUMNS),
        }
        if table not in tables:
            raise ValueError(f"table is {table!r}, but must be one of {', '.join(tables)}.")
        rows, columns = tables[table]
        return pd.DataFrame(list(rows), columns=columns)

    def render_chart(self) -> bytes:
        """Return a PNG image of the slice probabilities of an assessed scan."""
        return render_chart(np.array(self.slices), self.threshold or 0)

    def format_slice_caption(self, index: int) -> str:
        """Return the number of slice `index`, from 1, and its probability if it has one."""
        probability = f": {format_probability(self.slices[index].probability)}" if self.slices else ""
        return f"Slice {index + 1}{probability}"

    def _repr_html_(self) -> str:
        """Show the verdict, the chart and the key slice in a notebook."""
        if self.probability is None or self.low is None or self.high is None:
            return render_notebook_html(f"{self.verdict}: {self.reason}", [self.scan, *self.cautions], [])
        interval = format_interval(self.probability, self.low, self.high)
        heading = f"{self.verdict}{' (Uncertain)' * self.uncertain} {interval}"
        lines = [self.scan, *map(format_lesion, self.lesions), *[EDITED_NOTE] * self.is_edited, *self.cautions]
        images = [encode_image_uri(self.render_chart(), "png")]
        if image := self.key_image:
            labels = self.sparse_mask and self.sparse_mask.get_plane(image.slice_index)
            caption = self.format_slice_caption(image.slice_index)
            images.append(encode_image_uri(render_slice(image, caption, labels), "jpeg"))
        return render_notebook_html(heading, [*lines, f"{self.model}. Research use only."], images)


def format_probability(probability: float) -> str:
    """Return `probability` to two decimals, between "<0.01" and "0.99", so that nothing is shown as certain."""
    return f"{min(probability, 0.99):.2f}" if probability >= 0.005 else "<0.01"


def format_interval(probability: float, low: float, high: float) -> str:
    """Return `probability` with its interval from `low` to `high`, such as "0.97 (0.91–0.99)"."""
    return f"{format_probability(probability)} ({format_probability(low)}–{format_probability(high)})"


def find_contiguous_ranges(flagged: np.ndarray) -> list[tuple[int, int]]:
    """Return the first and last index of each run of True in the 1-D array `flagged`."""
    edges = np.flatnonzero(np.diff(np.r_[0, flagged, 0]))
    return [(int(first), int(stop) - 1) for first, stop in edges.reshape(-1, 2)]
