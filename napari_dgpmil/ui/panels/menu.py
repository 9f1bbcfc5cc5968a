"""The ☰ menu, and the windows that it opens."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtCore import Qt
from qtpy.QtGui import QAction
from qtpy.QtWidgets import QFileDialog, QMenu, QMessageBox, QToolButton, QWidget

from napari_dgpmil.files import get_user_directory
from napari_dgpmil.inference import list_devices
from napari_dgpmil.reviews import ReviewEditor

from ..controls import add_action
from ..keys import Shortcut
from ..workspace import Workspace, get_models_directory
from .worklist import Worklist

if TYPE_CHECKING:
    from .retrain import RetrainDialog

DEVICE_NAMES = {"auto": "Automatic", "cpu": "CPU", "cuda": "GPU (CUDA)", "mps": "GPU (MPS)"}
ABOUT = """napari-dgpmil {version}
Finds and measures intracranial haemorrhage on non-contrast head CT. For research use only; not a medical device.

Model: {model}
Training data: {attribution}

Reviews and retrained models are kept in {directory}."""


class MainMenu(QToolButton):
    """Opens scans and `worklist`, chooses the model and the device of `workspace`, and exports."""

    def __init__(self, workspace: Workspace, worklist: Worklist, parent: QWidget) -> None:
        super().__init__(parent, text="☰", accessibleName="Menu", focusPolicy=Qt.FocusPolicy.TabFocus)
        self._workspace, self._worklist = workspace, worklist
        self._devices: tuple[str, ...] = ()  # empty until they have been listed
        self.retrain_dialog: RetrainDialog | None = None
        self.setStyleSheet("QToolButton { font-size: 16px; padding: 0 6px } ::menu-indicator { image: none }")
        self.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        self.setMenu(menu := QMenu(self))
        self._add_open_actions(menu)
        menu.addSeparator()
        self.model_menu, self.device_menu = menu.addMenu("Model"), menu.addMenu("Device")
        self.model_menu.aboutToShow.connect(self._list_models)
        self.device_menu.aboutToShow.connect(self._list_devices)
        add_action(menu, "Retrain…", self.open_retrain_dialog)
        self._reset_action = add_action(
            menu, "Revert to the model's mask", partial(workspace.edit, ReviewEditor.reset_mask)
        )
        menu.addSeparator()
        self._add_export_actions(menu)
        menu.addSeparator()
        add_action(menu, "Keys", self._show_keys)
        add_action(menu, "About", self._show_about)

    def refresh(self) -> None:
        """Enable the actions that apply."""
        state, editor, is_idle = self._workspace.state, self._workspace.editor, not self._workspace.export_bar.task
        self._reset_action.setEnabled(bool(editor and editor.review.segmentation))
        self._export_scan_action.setEnabled(bool(is_idle and state and state.result))
        for action in self._export_worklist_actions:
            action.setEnabled(is_idle and bool(self._worklist.model.rows))

    def open_retrain_dialog(self) -> None:
        """Show the Retrain dialog."""
        from .retrain import RetrainDialog  # pyqtgraph is slow to import.

        if self.retrain_dialog is None:
            self.retrain_dialog = RetrainDialog(self._workspace, self)
        self.retrain_dialog.show()
        self.retrain_dialog.raise_()

    def _add_open_actions(self, menu: QMenu) -> None:
        open_path = self._workspace.open_path
        add_action(menu, "Open scan…", self._choose_scan_file)
        self._add_directory_action(menu, "Open scan directory…", open_path)
        self._add_directory_action(menu, "Open pictures in a brain window…", lambda path: open_path(path, "brain"))
        self._add_directory_action(menu, "Open folder of scans…", self._worklist.open_directory)

    def _add_export_actions(self, menu: QMenu) -> None:
        export = self._worklist.export
        self._export_scan_action = self._add_directory_action(menu, "Export this scan…", self._workspace.export_scan)
        self._export_worklist_actions = (
            self._add_directory_action(menu, "Export the worklist…", export),
            self._add_directory_action(menu, "Export the worklist's tables…", partial(export, tables_only=True)),
        )
        add_action(menu, "Add patient identifiers to the tables", self._toggle_identifiers, is_checked=False)

    def _add_directory_action(self, menu: QMenu, text: str, use_directory: Callable[[Path], None]) -> QAction:
        def choose_directory() -> None:
            if directory := QFileDialog.getExistingDirectory(self, text.removesuffix("…")):
                use_directory(Path(directory))

        return add_action(menu, text, choose_directory)

    def _choose_scan_file(self) -> None:
        if path := QFileDialog.getOpenFileName(self, "Open scan: a volume, an archive or any slice of a series")[0]:
            self._workspace.open_file(Path(path))

    def _toggle_identifiers(self) -> None:
        self._workspace.include_identifiers = not self._workspace.include_identifiers

    def _list_models(self) -> None:
        self.model_menu.clear()
        current = self._workspace.model_path
        for path in dict.fromkeys([None, *sorted(get_models_directory().glob("*.safetensors")), current]):
            name = path.stem if path else "Bundled model"
            add_action(self.model_menu, name, partial(self._workspace.select_model, path), path == current)
        self.model_menu.addSeparator()
        add_action(self.model_menu, "Other file…", self._choose_model_file)

    def _choose_model_file(self) -> None:
        if path := QFileDialog.getOpenFileName(self, "Model", filter="Models (*.safetensors);;All files (*)")[0]:
            self._workspace.select_model(Path(path))

    def _list_devices(self) -> None:
        """The GPUs follow from a worker, since listing them may import torch."""

        def store_devices(devices: tuple[str, ...]) -> None:
            self._devices = devices
            self._list_devices()

        self.device_menu.clear()
        for device in self._devices or ("auto", "cpu"):
            select = partial(self._workspace.select_device, device)
            add_action(self.device_menu, DEVICE_NAMES[device], select, device == self._workspace.device)
        if not self._devices:
            self.device_menu.addAction("Looking for a GPU…").setEnabled(False)
            self._workspace.start_background_task("devices", lambda _: list_devices(), store_devices)
        elif self._devices[-1] == "cpu":
            self.device_menu.addAction("No usable GPU").setEnabled(False)

    def _show_keys(self) -> None:
        lines = [f"{shortcut.key}\t{shortcut.description}" for shortcut in Shortcut]
        self._show_text("Keys", "\n".join([*lines, "Wheel\tScroll slices; with Ctrl, zoom"]))

    def _show_about(self) -> None:
        model = self._workspace.model
        label, attribution = (model.label, model.spec.attribution) if model else ("none", "none")
        fields = {"model": label, "attribution": attribution, "directory": get_user_directory()}
        self._show_text("About napari-dgpmil", ABOUT.format(version=version("napari-dgpmil"), **fields))

    def _show_text(self, title: str, text: str) -> None:
        QMessageBox(self, windowTitle=title, textFormat=Qt.TextFormat.PlainText, text=text).open()
