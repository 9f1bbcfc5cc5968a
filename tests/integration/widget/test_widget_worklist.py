"""The worklist, follow-up, retraining and exit."""

import shutil
import subprocess
import sys
import threading
from dataclasses import replace

import psutil
import pytest
from qtpy.QtCore import Qt

from napari_dgpmil.batch import BatchItem, WorklistEntry, export_worklist
from napari_dgpmil.reviews import ReviewStore
from napari_dgpmil.scans import ScanReference, load_scan
from support.phantom import select_slices, write_dicom_series
from support.reports import read_table
from support.scan_forms import write_raster_images

NAME, VERDICT, PROBABILITY, VOLUME, CHANGE, REVIEW = range(6)


@pytest.fixture
def pair_directory(cohort_directory, tmp_path):
    for name in ("negative-0", "positive-1"):
        shutil.copytree(cohort_directory / name, tmp_path / "scans" / name)
    return tmp_path / "scans"


def test_every_input_has_a_row_and_a_bad_review_stops_nothing(driver, pair_directory, positive_scan, home, choose_path):
    (pair_directory / "empty.nii.gz").write_bytes(b"")
    write_raster_images(select_slices(positive_scan, slice(13, 16)), pair_directory / "png")
    (home / "reviews").mkdir(parents=True)
    (home / "reviews" / f"{load_scan(pair_directory / 'negative-0').content_id}.review.json").write_text("{")
    positive_layer = driver.open_path(pair_directory / "positive-1")
    driver.detect()
    choose_path(pair_directory)
    driver.trigger_action("Open folder of scans")
    driver.wait_until_idle()
    assert [(row[NAME][:3], row[VERDICT], row[REVIEW]) for row in driver.read_worklist()] == [
        ("pos", "ICH suspected", ""),
        ("neg", "Uncertain: no ICH", "error"),
        ("emp", "Not assessed", ""),
        ("png", "Not assessed", ""),
    ]
    assert "4 scans: 1 ICH suspected" in driver.worklist.status_label.text()
    driver.click_worklist_scan("empty")
    driver.wait_until_idle()
    assert (driver.verdict, driver.visible_layers) == ("Not assessed", []) and "empty.nii.gz" in driver.notes
    driver.worklist.raster_checkbox.click()
    driver.wait_until_idle()
    driver.click_worklist_scan("png")
    driver.wait_until_idle()
    assert driver.verdict.endswith("ICH suspected") and not positive_layer.visible


def test_a_click_shows_the_stored_result_before_the_pixels_and_keys_follow(driver, pair_directory, monkeypatch):
    driver.open_worklist(pair_directory)
    table = driver.worklist.table
    monkeypatch.setattr("napari_dgpmil.ui.workspace.detect", None)  # Calling it would fail.
    driver.click_worklist_scan("negative")
    driver.wait_until_idle()
    may_load, load = threading.Event(), ScanReference.load
    monkeypatch.setattr(ScanReference, "load", lambda *arguments: may_load.wait(60) and load(*arguments))
    driver.qtbot.keyClick(table, Qt.Key.Key_Up)
    driver.wait_until(lambda: driver.verdict == "ICH suspected")
    driver.qtbot.keyClick(table, "n")  # It must label neither scan.
    assert driver.visible_layers == [] and ReviewStore().list_reviews().reviews == []
    may_load.set()
    driver.wait_until_idle()
    driver.press_keys("b", table)
    assert [row[REVIEW] for row in driver.read_worklist()] == ["bleed", ""] and len(driver.workspace.states) == 1
    assert table.currentIndex().row() == 0 and driver.viewer.layers["Lesions"].visible


def test_reviews_are_matched_by_content_and_not_by_path(driver, pair_directory, cohort_directory):
    driver.open_path(cohort_directory / "negative-0")
    driver.press_keys("n")
    driver.open_path(pair_directory / "positive-1")
    driver.press_keys("b")
    shutil.copytree(cohort_directory / "positive-2", pair_directory / "positive-1", dirs_exist_ok=True)
    driver.viewer.layers.clear()
    driver.open_worklist(pair_directory)
    assert [row[REVIEW] for row in driver.read_worklist()] == ["", "no bleed"]


def test_no_click_cancels_an_export(driver, pair_directory, tmp_path, choose_path, monkeypatch):
    driver.open_worklist(pair_directory)
    may_export = threading.Event()
    monkeypatch.setattr(
        "napari_dgpmil.ui.panels.worklist.export_worklist",
        lambda *arguments: may_export.wait(60) and export_worklist(*arguments),
    )
    choose_path(tmp_path)
    driver.trigger_action("Add patient identifiers")
    driver.trigger_action("Export the worklist's tables")
    driver.click_worklist_scan("positive")
    driver.wait_until(lambda: driver.workspace.state)
    driver.workspace.detect()
    driver.viewer.window.remove_dock_widget(driver.dock)
    may_export.set()
    driver.wait_until_idle()
    rows = read_table(next(tmp_path.glob("ich-export-*/scans.csv")))
    assert len(rows) == 2 and "ID-negative-0" in rows.iloc[0].tolist()


def test_ten_thousand_rows_are_filtered_and_sorted_and_keep_their_selection(driver, tmp_path):
    driver.open_worklist(tmp_path)
    worklist, model, row_count = driver.worklist, driver.worklist.model, 10_000
    model.set_items([BatchItem("", ScanReference(f"scan-{i}", 1, ()), "", "") for i in range(row_count)], [])
    template = WorklistEntry(**dict.fromkeys(WorklistEntry._fields))._replace(lines=(), is_edited=False)
    for index in range(row_count):
        verdict = "ICH suspected" if index % 4 == 0 else "No ICH found"
        model.set_entry(
            template._replace(
                index=index, group="Uncertain" if index % 8 == 0 else verdict, verdict=verdict, tally_label=verdict,
                volume_ml=index / 100, review_label=1 if index % 5 == 0 else None,
            )
        )  # fmt: skip
    worklist.table.sortByColumn(VOLUME, Qt.SortOrder.AscendingOrder)
    assert model.rowCount() == row_count and model.index(0, NAME).data() == "scan-9999"
    worklist.table.selectRow(19)
    for name, text in (("verdict", "ICH suspected"), ("review", "Reviewed"), ("volume", "≥ 60 mL")):
        worklist.filter_boxes[name].setCurrentText(text)
    assert [row.name for row in model.visible_rows] == [f"scan-{index}" for index in range(9980, 5999, -20)]
    assert worklist.table.currentIndex().row() == 0 and "200 shown" in worklist.status_label.text()
    worklist.name_edit.setText("SCAN-60")
    assert model.rowCount() == 5


def test_follow_up_pairs_studies_and_follows_an_edit(driver, positive_scan, negative_scan, tmp_path, short_directory):
    baseline_hu = positive_scan.hu.copy()
    baseline_hu[14:] = negative_scan.hu[14:]
    for name, hu, date in (("b-first", baseline_hu, "20240101"), ("a-second", positive_scan.hu, "20240102")):
        scan = select_slices(replace(positive_scan, hu=hu), slice(10, 19))
        write_dicom_series(scan, tmp_path / "scans" / name, "ID-7", StudyDate=date)
    driver.open_worklist(tmp_path / "scans")
    second_ml, first_ml = (row.volume_ml for row in driver.worklist.model.rows)
    assert sorted(row[CHANGE] for row in driver.read_worklist()) == ["", f"+{second_ml - first_ml:.1f}▲"]
    driver.click_worklist_scan("a-second")
    driver.wait_until_idle()
    panel = driver.widget.follow_up
    assert panel.change_label.text().startswith(f"{first_ml:.1f} mL → {second_ml:.1f} mL")
    assert "Meets the expansion criterion" in panel.change_label.text()
    driver.press_keys("n")
    assert "→ 0.0 mL" in panel.change_label.text() and "Does not meet" in panel.change_label.text()
    assert sorted(row[CHANGE] for row in driver.read_worklist()) == ["", f"-{first_ml:.1f}"]

    driver.open_path(short_directory)
    panel.boxes[0].setCurrentIndex(0)
    assert "has no result yet" in panel.change_label.text()
    driver.detect()
    assert "The patient IDs differ" in panel.change_label.text()


def test_from_reviews_to_a_new_model_and_back(driver, cohort_directory, home):
    driver.trigger_action("Retrain")
    dialog = driver.widget.menu.retrain_dialog
    driver.click_button(dialog.start_button)
    assert "no reviews" in dialog.status_label.text() and "at least 2" in dialog.reviews_label.text()
    dialog.close()
    driver.open_worklist(cohort_directory)
    for name in sorted(path.name for path in cohort_directory.iterdir()):
        driver.click_worklist_scan(name)
        driver.wait_until_idle()
        driver.press_keys("b" if name.startswith("positive") else "n")
    driver.worklist.undock()

    driver.trigger_action("Retrain")
    driver.click_button(dialog.start_button)
    assert "8 (4 with a bleed, 4 without)" in dialog.reviews_label.text() and "too small" in dialog.reviews_label.text()
    child = psutil.Process(dialog.training.process.processId())
    driver.click_button(dialog.cancel_button)
    assert not child.is_running()
    driver.click_button(dialog.start_button)
    driver.wait_until(lambda: dialog.training is None)
    assert dialog.table.columnCount() == 2 and dialog.caution_label.isVisible(), dialog.status_label.text()
    driver.click_button(dialog.switch_button)
    driver.detect()
    assert "adapt-1" in driver.widget.footer_label.text() and (home / "models/adapt-1.safetensors").exists()
    driver.trigger_action("Bundled model", driver.widget.menu.model_menu)
    driver.wait_until_idle()
    assert driver.workspace.model_path is None


def test_training_outlives_a_deleted_layer_but_not_the_widget(driver, short_directory, cohort_directory):
    driver.open_path(short_directory)
    driver.trigger_action("Retrain")
    dialog = driver.widget.menu.retrain_dialog
    dialog.source_box.value, dialog.path_edit.value = dialog.source_box.choices[2], cohort_directory
    dialog.start()
    child = psutil.Process(dialog.training.process.processId())
    driver.viewer.layers.clear()
    assert child.is_running()
    driver.viewer.window.remove_dock_widget(driver.dock)
    assert not child.is_running()


def test_an_edit_survives_a_kill_and_a_normal_exit_during_detection_is_clean(short_directory):
    script = """if True:
        import os, sys, time
        from pathlib import Path
        from qtpy.QtWidgets import QApplication
        from napari_dgpmil.ui.launch import open_viewer
        viewer = open_viewer(Path(sys.argv[1]))
        (widget,) = viewer.window.dock_widgets.values()
        while widget.workspace.editor is None:
            QApplication.processEvents()
            time.sleep(0.01)
        layer = widget.view.select_mask_layer()
        print(layer.data[1, 300, 130], flush=True)
        layer.paint((1, 300, 130), 1)
        widget.workspace.detect()
        os._exit(9) if sys.argv[2] == "kill" else viewer.close()
    """
    for ending, expected in (("kill", (9, "0\n")), ("close", (0, "1\n"))):
        command = [sys.executable, "-c", script, short_directory, ending]
        process = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert (process.returncode, process.stdout) == expected and "Traceback" not in process.stderr, process.stderr
