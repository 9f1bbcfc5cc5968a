"""The widget's model: the open scans, which one is active, and the actions on it. It draws nothing."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from napari import Viewer
from napari.layers import Image
from napari.utils.notifications import show_info
from qtpy.QtCore import QObject, Signal

from napari_dgpmil.batch import BatchOptions, ExportSummary, export_scan, load_stored_result
from napari_dgpmil.detection import Result, Status, compute_heat_map, detect, hshap
from napari_dgpmil.errors import UserError
from napari_dgpmil.files import get_user_directory
from napari_dgpmil.models import Model, load_model
from napari_dgpmil.progress import ProgressCallback
from napari_dgpmil.reviews import Review, ReviewEditor, ReviewStore
from napari_dgpmil.scans import ScanError

from .controls import TaskBar
from .layer_import import import_layer
from .layer_state import LayerState, create_editor
from .layers import LoadedScan, ScanOrigin, escape_markup, get_layer_options, get_loaded_scan, is_scan_candidate
from .tasks import Task, running_tasks


class Preview(NamedTuple):
    """A worklist scan that has been chosen but has no layer: it is being read, or cannot be."""

    name: str
    result: Result | None = None


class Assessment(NamedTuple):
    """What a detection task returns. A scan that cannot be read has a result alone."""

    result: Result
    loaded: LoadedScan | None = None
    editor: ReviewEditor | None = None


class Workspace(QObject):
    """The state of the widget in `viewer`."""

    changed = Signal()
    assessed = Signal()  # The active scan has a new result.

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self.viewer = viewer
        # An export has its own bar, so that opening or assessing a scan never cancels it.
        self.task_bar, self.export_bar = TaskBar(), TaskBar()
        self.states: dict[Image, LayerState] = {}
        self.state: LayerState | None = None  # of the active scan; None while there is a preview
        self.preview: Preview | None = None
        self.model: Model | None = None  # None until it has been read
        self.model_path: Path | None = None  # None for the bundled model
        self.device = "auto"
        self.threshold: float | str | None = None  # a probability, a preset, or None for the model's default
        self.include_identifiers = False
        self.reader_name = ""
        self.message = ""  # about the last action
        self._task_state: LayerState | None = None  # the scan that `task_bar` is working on
        self._background_tasks: dict[str, Task] = {}  # by purpose
        self.task_bar.changed.connect(self.changed)
        self.export_bar.changed.connect(self.changed)

    @property
    def result(self) -> Result | None:
        """The result to show, with the review applied."""
        return self.state.reviewed_result if self.state else self.preview.result if self.preview else None

    @property
    def editor(self) -> ReviewEditor | None:
        return self.state.editor if self.state else None

    @property
    def settings(self) -> tuple[Path | None, float | str | None]:
        """The settings that change a result."""
        return self.model_path, self.threshold

    def capture_options(self) -> Callable[[], BatchOptions]:
        """Return a function that gives the current settings to a worker, reading the model there if necessary."""
        model, path, options = self.model, self.model_path, (self.device, self.threshold, self.include_identifiers)
        return lambda: BatchOptions(model or load_model(path), *options)

    def show_message(self, message: str) -> None:
        """Show `message` until the next action."""
        self.message = message
        self.changed.emit()

    def cancel_tasks(self) -> None:
        """Cancel every task except an export."""
        self.task_bar.cancel()
        self.cancel_background_tasks()

    def cancel_background_tasks(self) -> None:
        """Cancel the tasks that have no progress bar."""
        for task in self._background_tasks.values():
            task.cancel()

    def start_background_task[T](
        self, purpose: str, work: Callable[[Task], T], on_success: Callable[[T], None]
    ) -> None:
        """Run `work` without a progress bar, then `on_success`, in place of any earlier task with this `purpose`."""
        if previous := self._background_tasks.get(purpose):
            previous.cancel()
        self._background_tasks = {key: task for key, task in self._background_tasks.items() if task in running_tasks}
        self._background_tasks[purpose] = Task(work, on_success, self.show_message)

    def sync_layers(self) -> None:
        """Match the viewer's layers and selection. Selecting a layer that is no scan keeps the active one."""
        layers = list(filter(is_scan_candidate, self.viewer.layers))
        self.states = {layer: self.states.get(layer) or LayerState(layer, get_loaded_scan(layer)) for layer in layers}
        if self._task_state and self._task_state not in self.states.values():
            self._task_state = None
            self.task_bar.cancel()
        candidates = [self.viewer.layers.selection.active]
        if self.preview is None:
            candidates += [self.state and self.state.layer, *layers[-1:]]
        state = next((self.states[layer] for layer in candidates if layer in self.states), None)
        if state is not self.state:
            self.state, self.message = state, ""
            if state:
                self.preview = None
                self._load_review(state)
        self.changed.emit()

    def invalidate_layer(self, layer: Image) -> None:
        """Drop the result and review of `layer`, whose data was replaced."""
        self.states.pop(layer, None)
        self.sync_layers()

    def select_model(self, path: Path | None) -> None:
        """Read the model at `path`, or the bundled one, and use it from then on with its default threshold."""

        def use_model(model: Model) -> None:
            if path != self.model_path:
                self.threshold = None
            self.model_path, self.model = path, model
            self.changed.emit()

        self.start_background_task("model", lambda _: load_model(path), use_model)

    def select_threshold(self, threshold: float | str | None) -> None:
        """Use `threshold` from now on, and apply it to the active scan if that has been assessed."""
        self.threshold = threshold
        if self.state and self.state.result and self.state.result.slices:
            self.detect()
        self.changed.emit()

    def select_device(self, device: str) -> None:
        """Run detection, h-Shap and training on `device` from now on."""
        self.device = device

    def open_file(self, path: Path) -> None:
        """Open the scan in the file `path`, or the whole series if the file is one slice of it."""
        self._open(lambda callback: ScanOrigin.find_containing(path, callback).load(callback))

    def open_path(self, path: Path, picture_window: str | None = None) -> None:
        """Open the preferred scan of `path`. Raster images need the `picture_window` that they show."""
        self._open(lambda callback: ScanOrigin.find_preferred(path, picture_window, callback).load(callback))

    def open_origin(self, origin: ScanOrigin) -> None:
        """Open the scan `origin`."""
        self._open(origin.load)

    def open_assessed(self, origin: ScanOrigin, on_open: Callable[[Image], None]) -> None:
        """Open the scan `origin` with its stored result, or else a new one, and call `on_open(layer)`.

        No scan is active meanwhile, so that neither the result nor a review key can apply to another patient.
        """
        get_options = self.capture_options()

        def show_preview(result: Result | None) -> None:
            if self.preview:
                self.preview = Preview(origin.name, result)
                self.changed.emit()

        def assess(task: Task) -> Assessment:
            options = get_options()
            task.post(show_preview, stored_result := load_stored_result(origin.reference, None, options))
            return _assess(origin.load, origin.reference.name, options, task.progress_callback, stored_result)

        def show(assessment: Assessment) -> None:
            if assessment.loaded is None:
                show_preview(assessment.result)
                return
            state = self._add_layer(assessment.loaded)
            self._set_result(state, assessment)
            on_open(state.layer)

        self.preview = Preview(origin.name)
        self.viewer.layers.selection.clear()
        self.sync_layers()
        self._start_task("Opening", None, assess, show)

    def detect(self, picture_window: str | None = None) -> None:
        """Assess the active scan. An 8-bit layer of another reader needs the `picture_window` that it shows."""
        if (state := self.state) is None:
            return
        get_options, loaded, name = self.capture_options(), state.loaded, state.layer.name
        load = (lambda _: loaded) if loaded else partial(import_layer, state.layer, picture_window)

        def show(assessment: Assessment) -> None:
            # Files that were read again may be in another order than the layer, so they get their own.
            if loaded is None and assessment.loaded and assessment.loaded.origin:
                self._set_result(self._add_layer(assessment.loaded), assessment)
            else:
                self._set_result(state, assessment)

        self._start_task(
            "Detecting", state, lambda task: _assess(load, name, get_options(), task.progress_callback), show
        )

    def set_heat_map_visible(self, is_visible: bool) -> None:
        """Show or hide the heat map of the active scan, computing it when `is_visible` is first true."""
        if not ((state := self.state) and (scan := state.scan) and (result := state.result)):
            return

        def store(heat_map: np.ndarray) -> None:
            if state.result is result and state.heat_map is None:
                state.heat_map = heat_map
                self.changed.emit()

        state.is_heat_map_visible = is_visible
        if is_visible and state.heat_map is None and result.findings:
            self.start_background_task(f"heat map {id(state)}", lambda _: compute_heat_map(scan, result), store)
        self.changed.emit()

    def explain_slice(self, index: int) -> None:
        """Replace the heat map of slice `index` of the active scan with h-Shap's, previewing it meanwhile."""
        if not ((state := self.state) and (scan := state.scan) and (result := state.result) and result.slices):
            return
        if (model := self.model) is None or result.model != model.label:
            self.show_message("The model has changed. Detect again first.")
            return
        device, previous = self.device, state.heat_map

        def explain(task: Task) -> np.ndarray:
            task.post(show_heat_map, compute_heat_map(scan, result) if previous is None else previous)
            show_preview = partial(task.post, partial(show_saliency, "a coarse preview of h-Shap"))
            return hshap(scan, model, index, device, task.progress_callback, preview_callback=show_preview)

        def show_heat_map(heat_map: np.ndarray) -> None:
            state.heat_map, state.is_heat_map_visible = heat_map, True
            self.changed.emit()

        def show_saliency(description: str, saliency: np.ndarray) -> None:
            assert state.heat_map is not None  # Only a new result resets it, and detection cancels this task.
            state.heat_map[index] = np.rint(255 * saliency)
            if state is self.state:
                self.show_message(f"Slice {index + 1} now shows {description}.")

        self._start_task("h-Shap", state, explain, partial(show_saliency, "h-Shap"))

    def edit(self, apply_edit: Callable[[ReviewEditor], object], state: LayerState | None = None) -> None:
        """Call `apply_edit` on the editor of `state`, by default the active scan, and show any error."""
        if (state := state or self.state) is None or (editor := state.editor) is None:
            return
        editor.reader = self.reader_name
        try:
            apply_edit(editor)
        except OSError as error:
            self.show_message(f"The review was not saved: {error}")
        except UserError as error:
            self.show_message(str(error))
        else:
            self.show_message("")

    def edit_review(self, change: Callable[[Review], Review]) -> None:
        """Save `change` to the review of the active scan, as one step of the undo history."""
        self.edit(lambda editor: editor.edit_review(change))

    def export_scan(self, parent_directory: Path) -> None:
        """Export the active scan into a new subdirectory of `parent_directory`."""
        if (state := self.state) and (result := state.result):
            origin = state.loaded.origin if state.loaded else None
            source = str(origin.path) if origin else result.scan
            export = partial(export_scan, source, state.scan, result, parent_directory, state.review, state.heat_map)
            include_identifiers = self.include_identifiers
            self.start_export(lambda _: export(include_identifiers=include_identifiers))

    def start_export(self, export: Callable[[Task], ExportSummary]) -> None:
        """Run `export`, unless another is running. Its outcome is a notification too: the dock may be closed."""

        def report(message: str) -> None:
            self.show_message(message)
            show_info(escape_markup(message))

        def report_summary(summary: ExportSummary) -> None:
            report("\n".join([f"Exported to {summary.directory}.", *summary.notes]))

        if self.export_bar.task:
            self.show_message("Another export is running. Wait for it, or cancel it.")
        else:
            self.export_bar.start("Exporting", export, report_summary, lambda error: report(f"Export failed: {error}"))

    def _open(self, load: Callable[[ProgressCallback], LoadedScan]) -> None:
        def show(loaded: LoadedScan) -> None:
            self._add_layer(loaded)

        self._start_task("Opening", None, lambda task: load(task.progress_callback), show)

    def _add_layer(self, loaded: LoadedScan) -> LayerState:
        self.viewer.dims.ndisplay = 2  # napari would upload the whole volume.
        layer = self.viewer.add_image(loaded.scan.hu, **get_layer_options(loaded))
        self.sync_layers()
        return self.states[layer]

    def _set_result(self, state: LayerState, assessment: Assessment) -> None:
        result, loaded, editor = assessment
        if loaded and editor and state.editor and state.editor.review != editor.review:
            editor = create_editor(loaded, result)  # The review was edited during detection.
        state.loaded, state.result, state.editor, state.heat_map = loaded, result, editor, None
        state.is_outline_visible = True
        if state is self.state:
            # The heat map is the only localization that a model without a mask decoder gives.
            self.set_heat_map_visible(state.is_heat_map_visible or result.sparse_mask is None)
            self.assessed.emit()
        self.changed.emit()

    def _start_task[T](
        self, title: str, state: LayerState | None, work: Callable[[Task], T], on_success: Callable[[T], None]
    ) -> None:
        self._task_state, self.message = state, ""
        self.task_bar.start(title, work, on_success, self.show_message)

    def _load_review(self, state: LayerState) -> None:
        """Read the review of `state`, or read it again if it was edited in another layer or viewer."""
        if (loaded := state.loaded) is None:
            return
        editor, review, result = state.editor, state.review, state.result

        def load(_: Task) -> ReviewEditor:
            if editor and review == ReviewStore().get_review(loaded.scan.content_id, loaded.scan.legacy_key):
                return editor
            return create_editor(loaded, result)

        def show(new_editor: ReviewEditor) -> None:
            if state.editor is editor and state.review is review:  # Otherwise the current one is newer.
                state.editor = new_editor
                self.changed.emit()

        self.start_background_task("review", load, show)


def get_models_directory() -> Path:
    """Return the directory of the models that the Retrain dialog writes and the menu lists."""
    return get_user_directory() / "models"


def _assess(
    load: Callable[[ProgressCallback], LoadedScan],
    name: str,
    options: BatchOptions,
    progress_callback: ProgressCallback,
    stored_result: Result | None = None,
) -> Assessment:
    model = options.get_model()
    try:
        loaded = load(progress_callback)
    except ScanError as error:
        return Assessment(Result(name, Status.NOT_ASSESSED, model.label, str(error)))
    result = stored_result or detect(
        loaded.scan, model, options.device, threshold=options.threshold, progress_callback=progress_callback
    )
    return Assessment(result, loaded, create_editor(loaded, result))
