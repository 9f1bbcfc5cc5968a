"""Time each feature through the widget, the CLI and Python: python benchmarks/interfaces.py DATA [--scans N]

It prints a Markdown table of seconds. The large inputs are generated. Run it on an idle machine with a display.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import napari
from batch import encode_template_series, write_cohort
from loading import write_long_series
from viewer_events import process_events_until_idle

from napari_dgpmil import detect, detect_many, load_model, load_scan
from napari_dgpmil.batch import export_scan
from napari_dgpmil.detection import compute_heat_map, hshap
from napari_dgpmil.ui.view.planes import Plane
from napari_dgpmil.ui.widget import DetectionWidget

USUAL_INPUT = "36 slices"  # h-Shap explains one slice, so it is timed on this input alone.
COHORT_SLICE_COUNT = 4
STROKE_LENGTH = 20  # pixels


class Timings:
    """The cells of the table, by interface and feature, then by input."""

    def __init__(self) -> None:
        self._cells = defaultdict[tuple[str, str], dict[str, str]](dict)

    def time_call[T](self, interface: str, input_name: str, feature: str, function: Callable[[], T]) -> T:
        """Record the seconds that `function()` takes, and return its value."""
        start = time.perf_counter()
        value = function()
        self._cells[interface, feature][input_name] = f"{time.perf_counter() - start:.2f}"
        return value

    def time_action(self, input_name: str, feature: str, action: Callable[[], object]) -> None:
        """Record the seconds until the widget is idle after `action()`, and in parentheses its longest freeze."""
        start = time.perf_counter()
        action()
        freeze_seconds = max(time.perf_counter() - start, process_events_until_idle())
        self._cells["Widget", feature][input_name] = f"{time.perf_counter() - start:.2f} ({freeze_seconds:.2f})"

    def format_table(self) -> str:
        """Return the Markdown table."""
        names = list(dict.fromkeys(name for cells in self._cells.values() for name in cells))
        rows = [["Interface", "Feature", *names], ["---"] * (len(names) + 2)]
        rows += [[*key, *(cells.get(name, "") for name in names)] for key, cells in self._cells.items()]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def paint_stroke(widget: DetectionWidget) -> None:
    """Paint a stroke on the current axial slice, which is saved and measured when it ends."""
    layer, (index, row, column) = widget.view.mask.layer, widget.view.get_voxel()
    assert layer is not None
    with layer.block_history():
        for offset in range(0, STROKE_LENGTH, 5):
            layer.paint((index, row + 3 * STROKE_LENGTH, column + offset), 1)


def time_widget(timings: Timings, inputs: dict[str, Path], cohort: tuple[str, Path], output_directory: Path) -> None:
    """Time the widget on each of `inputs`, and its worklist on the named `cohort`."""
    viewer = napari.Viewer()
    _, widget = viewer.window.add_plugin_dock_widget("napari-dgpmil", "ICH detection")
    workspace, view = widget.workspace, widget.view
    process_events_until_idle()
    for name, path in inputs.items():
        time_action = partial(timings.time_action, name)
        time_action("Open", partial(workspace.open_path, path))
        time_action("Detect", workspace.detect)
        time_action("Heat map", partial(workspace.set_heat_map_visible, True))
        if name == USUAL_INPUT:
            time_action("h-Shap", partial(workspace.explain_slice, view.get_voxel()[0]))
        workspace.set_heat_map_visible(False)
        view.select_mask_layer()
        process_events_until_idle()
        time_action("Brush stroke", partial(paint_stroke, widget))
        time_action("Undo", widget.review_bar.undo_button.click)
        if view.has_planes:
            time_action("Coronal", partial(view.set_plane, Plane.CORONAL))
            time_action("3-D", partial(view.set_plane, Plane.VOLUME))
            view.set_plane(Plane.AXIAL)  # Otherwise the export's time includes a redraw of the volume.
            process_events_until_idle()
        time_action("Export", partial(workspace.export_scan, output_directory))
        viewer.layers.clear()
        process_events_until_idle()
    time_action, worklist = partial(timings.time_action, cohort[0]), widget.worklist
    time_action("Detect", partial(worklist.open_directory, cohort[1]))
    time_action("Worklist from stored results", partial(worklist.open_directory, cohort[1]))
    time_action("Open", partial(worklist.table.row_chosen.emit, 0))
    time_action("Export", partial(worklist.export, output_directory, tables_only=True))
    viewer.close()


def run_detect_command(*arguments: str | Path) -> None:
    """Run `dgpmil detect` with `arguments`."""
    subprocess.run([sys.executable, "-m", "napari_dgpmil", "detect", *arguments], capture_output=True, check=True)


def time_cli(timings: Timings, inputs: dict[str, Path], cohort: tuple[str, Path], output_directory: Path) -> None:
    """Time the command, with its start-up, on each of `inputs` and on the named `cohort`."""
    for name, path in inputs.items():
        timings.time_call("CLI", name, "Open and detect", partial(run_detect_command, path))
        command = partial(run_detect_command, path, "--report", output_directory / name)
        timings.time_call("CLI", name, "Open, detect and export", command)
    command = partial(run_detect_command, cohort[1], "--report", output_directory / cohort[0], "--tables-only")
    timings.time_call("CLI", cohort[0], "Open, detect and export", command)


def time_python(timings: Timings, inputs: dict[str, Path], cohort: tuple[str, Path], output_directory: Path) -> None:
    """Time the Python functions on each of `inputs` and on the named `cohort`."""
    for name, path in inputs.items():
        scan = timings.time_call("Python", name, "Open", partial(load_scan, path))
        result = timings.time_call("Python", name, "Detect", partial(detect, scan))
        timings.time_call("Python", name, "Heat map", partial(compute_heat_map, scan, result))
        if name == USUAL_INPUT:
            timings.time_call("Python", name, "h-Shap", partial(hshap, scan, load_model(), result.findings[0].peak))
        timings.time_call("Python", name, "Export", partial(export_scan, name, scan, result, output_directory))
    timings.time_call("Python", cohort[0], "Detect", partial(detect_many, [cohort[1]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--scans", type=int, default=200, help=f"in the cohort, of {COHORT_SLICE_COUNT} slices each")
    arguments, timings = parser.parse_args(), Timings()
    usual_path = arguments.data_directory / "heads/rsna-bleed"
    with tempfile.TemporaryDirectory() as name:
        long_directory, cohort_directory, output_directory = (Path(name, part) for part in ("long", "cohort", "output"))
        os.environ["DGPMIL_HOME"] = str(Path(name, "home"))
        for directory in (long_directory, cohort_directory, output_directory):
            directory.mkdir()
        write_long_series(usual_path, long_directory)
        write_cohort(encode_template_series(COHORT_SLICE_COUNT), arguments.scans, cohort_directory)
        inputs = {
            "1 slice": arguments.data_directory / "formats/bleed-slice.dcm",
            USUAL_INPUT: usual_path,
            "1,200 slices": long_directory,
        }
        cohort = f"{arguments.scans} scans of {COHORT_SLICE_COUNT} slices", cohort_directory
        for time_interface in (time_widget, time_cli, time_python):
            time_interface(timings, inputs, cohort, output_directory)
    print(timings.format_table())


if __name__ == "__main__":
    main()
