"""Reviews and mask edits, from the click to the export."""

import nibabel
import numpy as np
import pytest

from napari_dgpmil.reviews import ReviewStore
from support.phantom import write_nifti
from support.reports import read_table

EMPTY_REGION = [(14, 300, 130), (14, 300, 170)]  # voxels in the phantom's right hemisphere, which has no lesion


def compute_volume_ml(scan, mask):
    return np.count_nonzero(mask) * np.prod(scan.geometry.spacing_mm) * scan.geometry.thickness_mm / 1000


def test_from_detection_through_an_edit_to_the_exported_volume(driver, positive_directory, tmp_path, choose_path):
    driver.open_path(positive_directory)
    driver.detect()
    state, table = driver.workspace.state, driver.widget.lesions.table
    mask, lesion_count = driver.viewer.layers["Lesions"].data, len(table.rows)
    assert mask.dtype == np.uint8 and "mask" not in vars(state.result)  # one dense copy
    driver.view.go_to_slice(14)
    driver.press_keys("p")
    live_text = driver.drag_mouse(*EMPTY_REGION)
    expected_ml = compute_volume_ml(state.scan, mask)
    assert mask[14, 300, 130:171].all() and expected_ml > state.result.volume_ml + 0.3
    assert live_text == driver.volume_text == f"Volume {expected_ml:.1f} mL, edited"
    assert len(table.rows) == lesion_count + 1 and table.rows[-1].cells[1] == "right"

    driver.widget.tabs.setCurrentWidget(notes := driver.widget.notes)
    driver.qtbot.keyClicks(notes.reader_edit, "Reader 1")
    driver.qtbot.keyClicks(notes.comment_edit, "no change")
    choose_path(tmp_path)
    driver.trigger_action("Export this scan")
    driver.wait_until_idle()
    (directory,) = tmp_path.glob("ich-export-*")
    (row,) = read_table(directory / "scans.csv").to_dict("records")
    assert float(row["volume_ml"]) == pytest.approx(expected_ml, abs=0.01)
    assert (str(row["edited"]).lower(), row["reader"], row["comment"]) == ("true", "Reader 1", "no change")
    assert np.count_nonzero(nibabel.load(next(directory.glob("*-mask.nii.gz"))).dataobj) == np.count_nonzero(mask)


def test_edits_are_saved_at_once_undone_and_restored_by_content(driver, positive_scan, positive_directory, tmp_path):
    driver.open_path(positive_directory)
    driver.detect()
    editor = driver.workspace.editor
    original, (index, row, column) = editor.mask.copy(), editor.lesions[0].center
    driver.press_keys("P")
    driver.drag_mouse((index, row, column), (index, row + 15, column))
    assert not editor.mask[index, row : row + 16, column].any()
    driver.viewer.layers["Lesions"].undo()  # Ctrl+Z
    assert np.array_equal(editor.mask, original)

    driver.view.go_to_voxel(EMPTY_REGION[0])
    driver.press_keys("cp")
    driver.drag_mouse(EMPTY_REGION[0], (17, 300, 130))
    assert editor.mask[14:18, 300, 130].all() and not editor.mask[14:18, 301, 130].any()
    driver.press_keys("e")  # napari's own key for the eraser
    assert driver.workspace.state.layer.contrast_limits[1] > 1000 and driver.viewer.layers["Lesions"].mode == "paint"
    assert np.array_equal(ReviewStore().get_review(positive_scan.content_id).mask.to_array(), editor.mask)

    driver.viewer.layers.clear()
    driver.open_path(write_nifti(positive_scan, tmp_path / "copy.nii"))
    assert np.array_equal(driver.viewer.layers["Lesions"].data, editor.mask) and "edited" in driver.volume_text
    driver.trigger_action("Revert to the model's mask")
    driver.detect()
    assert "edited" not in driver.volume_text


def test_the_table_goes_to_a_lesion_retypes_and_rejects_it_and_a_click_regrows_it(driver, positive_directory):
    driver.open_path(positive_directory)
    driver.detect()
    panel, editor = driver.widget.lesions, driver.workspace.editor
    lesion = editor.lesions[0]
    driver.view.go_to_slice(0)
    driver.click_row(panel.table, 0)
    assert driver.view.get_voxel() == lesion.center and panel.table.rows[0].cells[1] == "left"
    driver.trigger_action("Subdural", panel.subtype_button.menu())
    driver.wait_until_idle()
    assert panel.table.rows[0].cells[2] == "SDH"
    for expected_label in (0, lesion.label, 0):  # reject, restore, reject
        driver.click_button(panel.reject_button)
        assert editor.mask[lesion.center] == expected_label
    assert panel.table.rows[-1].is_struck_out

    driver.press_keys("g")
    driver.drag_mouse((lesion.peak, 300, 130))
    assert "HU" in driver.notes
    driver.drag_mouse(lesion.center)
    assert editor.lesions[0].volume_ml == pytest.approx(lesion.volume_ml, rel=0.35)


def test_review_keys_label_findings_slices_and_the_scan(driver, short_directory):
    driver.open_path(short_directory)
    driver.detect()
    editor, (finding,) = driver.workspace.editor, driver.workspace.result.findings
    indices = range(finding.first, finding.last + 1)
    driver.press_keys("r")
    assert (editor.review.slices, editor.review.label) == (dict.fromkeys(indices, 0), None)
    assert driver.widget.findings.table.rows[0].cells[-1] == "✗ rejected" and not editor.mask.any()
    driver.press_keys("an")
    assert editor.review.label == 0 and driver.widget.review_bar.no_bleed_button.isChecked()
    driver.press_keys("n")
    assert editor.review.slices == dict.fromkeys(indices, 1) and "Your review: bleed" in driver.readout
    driver.press_keys("m")
    assert len(editor.review.slices) == len(indices) - 1
    driver.press_keys("uuuuu")
    assert ReviewStore().get_review(editor.review.scan_id).is_empty


def test_a_stroke_that_cannot_be_saved_is_reverted_with_a_message(driver, short_directory, home):
    driver.open_path(short_directory)
    home.mkdir(exist_ok=True)
    (home / "reviews").write_text("a file in place of the directory")
    driver.press_keys("p")
    driver.drag_mouse((2, 300, 130))
    assert "not saved" in driver.notes and not driver.viewer.layers["Lesions"].data.any()


def test_naparis_own_tools_and_scripts_are_saved_too(driver, short_directory):
    driver.open_path(short_directory)
    driver.press_keys("p")
    layer, editor = driver.viewer.layers["Lesions"], driver.workspace.editor
    layer.paint_polygon([(1, 200, 200), (1, 200, 209), (1, 209, 209), (1, 209, 200)], 7)
    assert np.count_nonzero(editor.review.mask.to_array()) == 100
    layer.data = np.roll(layer.data, 1, axis=0)
    driver.wait_until_idle()
    assert editor.lesions[0].first == 2 and layer.data is editor.mask
