"""Time each mask edit, with its measurement and its save, on 300 thin slices that hold two large lesions.

Usage: python benchmarks/mask_editing.py
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from napari_dgpmil.detection import grow_region
from napari_dgpmil.reviews import ReviewEditor, ReviewStore
from napari_dgpmil.scans import Scan
from napari_dgpmil_samples import create_phantom

SLICE_COUNT = 300
CLOT_SEED = (155, 218, 284)


def create_thin_scan() -> Scan:
    """Return the phantom with each slice repeated, at a step of about 0.5 mm."""
    phantom = create_phantom()
    assert phantom.geometry
    origins_mm = np.linspace(phantom.geometry.origins_mm[0], phantom.geometry.origins_mm[-1], SLICE_COUNT)
    hu = phantom.hu[np.linspace(0, len(phantom.hu) - 1, SLICE_COUNT).round().astype(int)]
    return replace(phantom, hu=hu, geometry=replace(phantom.geometry, origins_mm=origins_mm, thickness_mm=0.5))


def draw_subdural_hematoma(editor: ReviewEditor) -> None:
    """Draw a crescent of about 130 mL on 200 slices."""
    for index in range(60, 260):
        cv2.ellipse(editor.mask[index], (224, 224), (110 + index % 7, 150), 0, 120, 240, 1, thickness=18)
    editor.commit_mask(range(60, 260))


def paint_box(editor: ReviewEditor, slices: range, rows: slice, columns: slice, label: int) -> None:
    editor.mask[slices.start : slices.stop, rows, columns] = label
    editor.commit_mask(slices)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        scan = create_thin_scan()
        editor = ReviewEditor(scan, None, store=ReviewStore(Path(directory)))
        draw_subdural_hematoma(editor)
        edits: dict[str, Callable[[], None]] = {
            "Add a grown 20 mL clot on 75 slices": partial(editor.add_region, grow_region(scan, CLOT_SEED)),
            "Axial brush stroke": partial(paint_box, editor, range(150, 151), np.s_[200:220], np.s_[100:160], 1),
            "Axial eraser stroke": partial(paint_box, editor, range(151, 152), np.s_[200:220], np.s_[90:160], 0),
            "Coronal stroke over 100 slices": partial(paint_box, editor, range(99, 199), np.s_[224], np.s_[99:140], 1),
            "Change a subtype": partial(editor.set_lesion_subtype, 1, "subdural"),
            "Reject the subdural hematoma": partial(editor.reject_lesion, 1),
            "Undo the rejection": editor.undo,
        }
        print("| Edit | Wall time, ms | CPU time, ms |\n|---|---|---|")
        for name, apply_edit in edits.items():
            start = np.array([time.perf_counter(), time.process_time()])
            apply_edit()
            wall_ms, cpu_ms = 1000 * ([time.perf_counter(), time.process_time()] - start)
            print(f"| {name} | {wall_ms:.0f} | {cpu_ms:.0f} |")
        print(f"Total volume: {editor.volume_ml:.0f} mL")


if __name__ == "__main__":
    main()
