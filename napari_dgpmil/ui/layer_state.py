"""What the widget knows about one scan layer."""

from dataclasses import dataclass

import numpy as np
from napari.layers import Image

from napari_dgpmil.detection import Result
from napari_dgpmil.reviews import Review, ReviewEditor
from napari_dgpmil.scans import Scan

from .layers import LoadedScan


@dataclass(eq=False)
class LayerState:
    """A layer with its scan, result, review and display settings."""

    layer: Image
    loaded: LoadedScan | None  # None for another reader's layer, until detection has imported it
    result: Result | None = None  # the model's; `editor.result` has the review applied
    editor: ReviewEditor | None = None  # None until the review has been read
    heat_map: np.ndarray | None = None  # (slices, rows, columns) uint8; None until it is first shown
    is_heat_map_visible: bool = False
    is_outline_visible: bool = True
    voxel: tuple[int, int, int] | None = None  # the position to restore when the scan is shown again

    @property
    def scan(self) -> Scan | None:
        return self.loaded.scan if self.loaded else None

    @property
    def review(self) -> Review | None:
        return self.editor.review if self.editor else None

    @property
    def reviewed_result(self) -> Result | None:
        return self.editor.result if self.editor else self.result

    @property
    def slice_labels(self) -> dict[int, int]:
        return self.review.slices if self.review else {}

    @property
    def flagged_indices(self) -> list[int]:
        return [row.index for row in self.result.slices if row.flagged] if self.result else []

    @property
    def least_certain_indices(self) -> list[int]:
        """Slice indices, widest interval first. The thin slices of one slab, which share an interval, count once."""
        rows = {(row.probability, row.low, row.high): row for row in (self.result.slices if self.result else ())}
        return [row.index for row in sorted(rows.values(), key=lambda row: row.low - row.high)]


def create_editor(loaded: LoadedScan, result: Result | None) -> ReviewEditor:
    """Read the review of `loaded` and apply it to `result`. This hashes the voxels, so call it on a worker."""
    if loaded.origin is None:
        return ReviewEditor(loaded.scan, result)
    return ReviewEditor(loaded.scan, result, loaded.origin.path, loaded.origin.reference)
