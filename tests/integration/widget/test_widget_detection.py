"""Opening scans, detection and its settings."""

import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
from npe2 import PluginManager
from qtpy.QtCore import QPoint, Qt
from qtpy.QtWidgets import QInputDialog, QLabel

from napari_dgpmil.detection import compute_heat_map
from napari_dgpmil.inference import select_device
from napari_dgpmil.ui.panels.menu import DEVICE_NAMES
from support.phantom import select_slices, write_dicom_series
from support.viewer import LEFT_BUTTON, find_outline_pixels


def test_detection_agrees_with_python_and_steps_through_flagged_slices(driver, positive_directory, positive_result):
    widget, dims = driver.widget, driver.viewer.dims
    layer = driver.open_path(positive_directory)
    assert layer.contrast_limits == [0, 80]
    assert not any("ICH" in label.text() for label in widget.findChildren(QLabel))
    assert driver.detect() == "ICH suspected"
    assert f"on the {DEVICE_NAMES[select_device()]}" in widget.footer_label.text()
    assert driver.workspace.result.volume_ml == pytest.approx(positive_result.volume_ml, rel=0.02)
    assert dims.current_step[0] == driver.workspace.result.lesions[0].peak
    assert widget.minimumSizeHint().height() <= 690  # the dock's height on a screen of 1366×768

    flagged_indices, visited_indices = driver.workspace.state.flagged_indices, []
    dims.set_current_step(0, 0)
    assert not layer.bounding_box.visible and "FLAGGED" not in driver.readout
    for _ in flagged_indices:
        driver.press_keys("k")
        visited_indices.append(index := dims.current_step[0])
        assert widget.slices.chart.current_index == index and layer.bounding_box.visible
        assert f"Slice {index + 1} of 28   FLAGGED" in driver.readout
    assert visited_indices == flagged_indices
    driver.press_keys("j")
    assert dims.current_step[0] == flagged_indices[-2]
    chart = widget.slices.chart
    driver.qtbot.mouseClick(chart, LEFT_BUTTON, pos=QPoint(99, int(chart.get_row_rect(5).center().y())))
    assert dims.current_step[0] == 5
    driver.press_keys("lw")
    widths = [row.high - row.low for row in driver.workspace.result.slices]
    assert widths[dims.current_step[0]] >= sorted(widths)[-5]
    assert layer.contrast_limits == [-20, 180] and widget.link.annotations.value_label.text().startswith("W 200  L 80")


def test_a_negative_scan_shows_no_mask_and_no_attention_value(driver, negative_directory):
    layer = driver.open_path(negative_directory)
    assert driver.detect().endswith("No ICH found")
    driver.press_keys("ho")
    assert driver.visible_layers == [layer] and driver.volume_text == ""
    assert "Probability" in driver.readout and "Attention" not in driver.readout


def test_the_banner_says_uncertain(driver, short_directory):
    driver.open_path(short_directory)
    driver.detect()
    state = driver.workspace.state
    state.result, state.editor = replace(state.result, low=state.result.threshold / 2), None
    driver.workspace.changed.emit()
    driver.wait_until_idle()
    assert driver.verdict == "Uncertain: ICH suspected"


def test_presets_and_a_typed_threshold_are_applied(driver, negative_directory, model, monkeypatch):
    box = driver.widget.detect_bar.threshold_box
    driver.open_path(negative_directory)
    driver.detect()
    box.activated.emit(box.findText("Threshold: specific", Qt.MatchFlag.MatchStartsWith))
    driver.wait_until_idle()
    assert driver.workspace.result.threshold == pytest.approx(model.spec.presets["specific"])
    monkeypatch.setattr(QInputDialog, "getDouble", lambda *_, **__: (0.001, True))
    box.activated.emit(box.findText("Other…"))
    driver.wait_until_idle()
    assert driver.workspace.result.threshold == pytest.approx(0.001) and box.currentText() == "Threshold: 0.001"


def test_the_device_menu_selects_the_device(driver, short_directory, monkeypatch):
    monkeypatch.setattr("napari_dgpmil.ui.panels.menu.list_devices", lambda: ("auto", "cpu", "mps"))
    driver.trigger_action("CPU", menu := driver.widget.menu.device_menu)
    driver.wait_until_idle()
    assert [(action.text(), action.isChecked()) for action in menu.actions()] == [
        ("Automatic", False), ("CPU", True), ("GPU (MPS)", False)
    ]  # fmt: skip
    driver.open_path(short_directory)
    driver.detect()
    assert driver.workspace.capture_options()().device == driver.workspace.result.device == "cpu"


def test_the_heat_map_is_one_key_away_and_hshap_replaces_one_slice(driver, short_directory, monkeypatch):
    driver.open_path(short_directory)
    layers, state = driver.viewer.layers, driver.workspace.state
    driver.detect()
    assert "Heat map" not in layers and layers["Lesions"].contour == 1
    driver.press_keys("h")
    before = layers["Heat map"].data.copy()
    assert np.array_equal(before, compute_heat_map(state.scan, state.result))
    layers["Heat map"].opacity = 0.7
    monkeypatch.setattr("napari_dgpmil.detection.saliency.generate_cycle_shifts", lambda *_, **__: [(0, 0)])
    driver.click_button(driver.widget.slices.hshap_button)
    is_changed = (layers["Heat map"].data != before).any(axis=(1, 2))
    assert np.flatnonzero(is_changed).tolist() == [driver.viewer.dims.current_step[0]]
    assert layers["Heat map"].opacity == 0.7
    driver.press_keys("ho")
    assert driver.visible_layers == [state.layer]
    layers.remove("Lesions")
    driver.press_keys("o")
    assert len(find_outline_pixels(driver.capture_canvas())) > 100


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_hshap_is_previewed_and_named_as_a_preview(driver, qtbot, short_directory, monkeypatch, is_cancelled):
    def compute_after_preview(*_, preview_callback, **__):
        preview_callback(np.ones((8, 8), np.float32))
        is_released.wait(10)
        return np.zeros((8, 8), np.float32)

    is_released = threading.Event()
    monkeypatch.setattr("napari_dgpmil.detection.saliency.compute_pixel_shapley_values", compute_after_preview)
    driver.open_path(short_directory)
    driver.detect()
    driver.widget.slices.hshap_button.click()
    qtbot.waitUntil(lambda: "preview" in driver.notes)
    plane = driver.viewer.layers["Heat map"].data[driver.viewer.dims.current_step[0]]
    assert plane[256, 256] == 255
    if is_cancelled:
        driver.workspace.task_bar.cancel_button.click()
    is_released.set()
    driver.wait_until_idle()
    assert ("preview" in driver.notes, plane.any()) == (is_cancelled, is_cancelled)


def test_cancelling_and_closing_stop_detection_and_restore_the_viewer(driver, short_directory):
    layer = driver.open_path(short_directory)
    driver.workspace.detect()
    driver.workspace.task_bar.cancel_button.click()
    driver.wait_until_idle()
    assert driver.verdict == ""
    driver.detect()
    driver.press_keys("c")
    driver.workspace.detect()
    driver.viewer.window.remove_dock_widget(driver.dock)
    driver.wait_until_idle()
    assert list(driver.viewer.layers) == driver.visible_layers == [layer]
    assert driver.readout == driver.letters == "" and not driver.viewer.keymap and not layer.keymap
    assert driver.viewer.dims.order == (0, 1, 2) and driver.viewer.dims.nsteps[0] == 4


def test_layers_of_other_readers_need_hounsfield_units(driver, positive_scan):
    viewer, hu = driver.viewer, positive_scan.hu[12:16]
    for values, scale in ((hu.astype(np.int16), (5, 0.5, 0.5)), (hu[2], None)):
        viewer.layers.clear()
        viewer.add_image(values, scale=scale)
        driver.wait_until_idle()
        assert driver.detect().endswith("ICH suspected") and "no header" in driver.notes and driver.letters == ""
        assert viewer.layers["Lesions"].data.shape == values.shape
    for values, cause in ((hu + 1024, "Hounsfield"), (hu.T, "axis"), (np.uint8(hu.clip(0, 80) * 3.18), "8-bit")):
        viewer.add_image(values, rgb=False)
        driver.wait_until_idle()
        assert driver.detect() == "Not assessed" and cause in driver.notes
    driver.widget.detect_bar.raster_checkbox.setChecked(True)
    assert driver.detect().endswith("ICH suspected") and "unknown" in driver.volume_text


def test_the_picker_offers_the_other_series_as_plain_text(driver, positive_scan, tmp_path):
    scan = select_slices(positive_scan, slice(12, 15))
    for name, description, kernel in (("a", "Bone", "H70h"), ("b", "<b>Soft</b>", "H30s")):
        write_dicom_series(scan, tmp_path / "study" / name, SeriesDescription=description, ConvolutionKernel=kernel)
    assert "‹b›Soft" in driver.open_path(tmp_path / "study").name
    driver.widget.picker.box.setCurrentIndex(1)
    driver.wait_until_idle()
    assert "Bone" in driver.workspace.state.layer.name
    assert {label.textFormat() for label in driver.widget.findChildren(QLabel)} == {Qt.TextFormat.PlainText}


def test_open_scan_takes_a_slice_without_an_extension_for_its_series(driver, short_directory, tmp_path, choose_path):
    for index, path in enumerate(short_directory.iterdir()):
        shutil.copyfile(path, tmp_path / f"IM{index}")
    choose_path(tmp_path / "IM2")
    driver.trigger_action("Open scan…")
    driver.wait_until_idle()
    assert len(driver.workspace.state.scan.hu) == 4


def test_an_unreadable_scan_gets_a_message_and_no_layer(driver, short_directory, tmp_path, monkeypatch):
    path = min(shutil.copytree(short_directory, tmp_path / "copy").iterdir())
    path.write_bytes(path.read_bytes()[:9000])
    monkeypatch.setattr("napari_dgpmil.ui.reader.show_error", (messages := []).append)
    assert driver.viewer.open(path.parent, plugin="napari-dgpmil") == []
    assert path.name in messages[0] and "truncated" in messages[0]


@pytest.mark.parametrize(
    ("names", "is_claimed"),
    [("a.dcm A.DCM a.ima a.nii a.nii.gz a.nrrd a.mha a.zip", True), ("a.tif a.png a.jpg a.csv a.npy a.hdr", False)],
)
def test_the_reader_claims_only_scan_formats(viewer, names, is_claimed):
    for name in names.split():
        plugin_names = [reader.plugin_name for reader in PluginManager.instance().iter_compatible_readers(name)]
        assert ("napari-dgpmil" in plugin_names) == is_claimed
