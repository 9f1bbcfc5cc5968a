"""What the canvas shows."""

from dataclasses import replace

import numpy as np
import pytest
from qtpy.QtCore import Qt

from napari_dgpmil.ui.layers import LoadedScan, get_layer_options
from napari_dgpmil.ui.napari_internals import get_sliders
from napari_dgpmil.ui.view.planes import Plane
from support.phantom import select_slices
from support.scan_forms import FORMS
from support.viewer import find_outline_pixels


def add_scan(driver, scan):
    layer = driver.viewer.add_image(scan.hu, **get_layer_options(LoadedScan(scan)))
    driver.wait_until_idle()
    return layer


def test_only_the_active_scan_is_shown_and_the_slider_spans_it(driver, positive_directory, negative_scan):
    viewer = driver.viewer
    first = driver.open_path(positive_directory)
    driver.detect()
    points, peak_index = viewer.add_points(ndim=3), viewer.dims.current_step[0]
    second = add_scan(driver, select_slices(negative_scan, slice(10, 13)))
    viewer.dims.set_current_step(0, 14)
    assert driver.visible_layers == [second] and viewer.dims.nsteps[0] == 3
    assert (driver.verdict, driver.readout) == ("", "Slice 3 of 3")
    viewer.layers["Lesions"].visible = True
    driver.wait_until_idle()
    assert not viewer.layers["Lesions"].data.any()

    first.visible = True
    driver.wait_until_idle()
    assert set(driver.visible_layers) == {first, points, viewer.layers["Lesions"]}
    assert (driver.verdict, viewer.dims.nsteps[0], viewer.dims.current_step[0]) == ("ICH suspected", 28, peak_index)
    first.data = first.data + 1
    driver.wait_until_idle()
    assert driver.verdict == "" and not viewer.layers["Lesions"].visible
    viewer.layers.remove(first)
    driver.wait_until_idle()
    assert driver.visible_layers == [second]
    viewer.layers.clear()
    driver.wait_until_idle()
    assert not driver.widget.detect_bar.detect_button.isEnabled() and driver.readout == ""


def test_the_wheel_scrolls_and_the_slider_agrees_with_the_text(driver, positive_directory):
    dims, camera = driver.viewer.dims, driver.viewer.scene.camera
    driver.open_path(positive_directory)
    zoom, slider = camera.zoom, get_sliders(driver.viewer)[0]
    for angle in (120, 60, 60, -120):
        driver.turn_wheel(angle)
    assert (dims.current_step[0], camera.zoom) == (15, zoom)
    assert (driver.readout, slider.curslice_label.text(), slider.totslice_label.text()) == (
        "Slice 16 of 28",
        "16",
        "28",
    )
    driver.canvas.grabFramebuffer()
    driver.turn_wheel(120, Qt.KeyboardModifier.ControlModifier)
    driver.canvas.grabFramebuffer()  # napari reads the camera when it draws.
    assert dims.current_step[0] == 15 and camera.zoom > zoom
    slider.curslice_label.setText("28")
    slider.curslice_label.editingFinished.emit()
    assert driver.readout == "Slice 28 of 28"


def test_a_marker_is_on_the_right_side_in_every_plane(driver, negative_scan, tmp_path):
    """The marker is superior, anterior and on the patient's left."""
    marker = (19, 150, 300)
    driver.open_path(FORMS["store_prone"](negative_scan, tmp_path))
    driver.workspace.editor.mask[18:21, 140:160, 290:310] = 1
    driver.workspace.edit(lambda editor: editor.commit_mask(range(18, 21)))
    driver.view.go_to_voxel(marker)
    for key, letters in zip("xctst", ("RLAP", "RLSI", "RLSI", "APSI", "RLSI"), strict=True):
        driver.press_keys(key)
        image = driver.capture_canvas()
        row, column = find_outline_pixels(image).mean(axis=0) / image.shape[:2]
        assert (driver.letters, row < 0.5, column > 0.5) == (letters, True, key != "s")
    assert 20 < np.percentile(image, 95) < 160  # The skull is visible, and faint.
    driver.press_keys("x")
    assert driver.view.get_voxel() == pytest.approx(marker, abs=2)
    driver.viewer.scene.camera.orientation2d = ("down", "left")
    assert driver.letters == "LRAP"


def test_a_sphere_is_round_with_tilt_and_uneven_steps(driver, negative_scan):
    heights_mm = np.r_[0:50:2.0, 50:101:5.0]
    origins_mm = np.outer(heights_mm, [0, np.tan(np.radians(20)), 1])
    geometry = replace(negative_scan.geometry, origins_mm=origins_mm, spacing_mm=(1.0, 1.0), thickness_mm=None)
    _, rows, columns = np.indices((len(heights_mm), 140, 140))
    offsets_mm = heights_mm[:, None, None] - 50, rows + origins_mm[:, 1, None, None] - 85, columns - 70
    distances_mm = np.sqrt(sum(offset**2 for offset in offsets_mm))
    add_scan(driver, replace(negative_scan, hu=np.float32(40 + 20 * (40 - distances_mm)), geometry=geometry))
    driver.view.go_to_voxel((25, 67, 70))
    for key in "cs":
        driver.press_keys(key)
        covariance = np.cov(np.argwhere(driver.capture_canvas().min(axis=2) > 127).T)
        minor, major = np.sqrt(np.linalg.eigvalsh(covariance))
        assert minor / major > 0.97


def test_naparis_own_axis_buttons_select_a_plane(driver, short_directory):
    dims, layer = driver.viewer.dims, driver.open_path(short_directory)
    for expected_plane in (Plane.SAGITTAL, Plane.CORONAL):
        dims.roll()
        driver.wait_until_idle()
        assert (driver.view.plane, driver.letters[2:]) == (expected_plane, "SI")
    driver.viewer.layers.remove("Reformat")
    driver.wait_until_idle()
    assert (driver.view.plane, driver.visible_layers) == (Plane.AXIAL, [layer])
    dims.ndisplay = 3
    driver.wait_until_idle()
    assert [layer.name for layer in driver.visible_layers] == ["Skull"]


def test_the_outline_follows_a_moved_layer_and_leaves_empty_slices(driver, positive_directory):
    layer = driver.open_path(positive_directory)
    driver.detect()
    layer.rotate, layer.translate, layer.affine = 30, (7, -20, 40), np.diag([2.0, 1, 1, 1])
    driver.wait_until_idle()
    assert driver.viewer.layers["Lesions"].data_to_world((3, 9, 5)) == pytest.approx(layer.data_to_world((3, 9, 5)))
    assert driver.letters == ""
    for index, has_outline in ((2, False), (14, True), (25, False)):
        driver.viewer.dims.set_point(0, layer.data_to_world((index, 0, 0))[0])
        assert f"Slice {index + 1} of 28" in driver.readout
        assert (len(find_outline_pixels(driver.capture_canvas())) > 0) == has_outline
