"""Input validation on real scans."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from napari_dgpmil import load_scan
from napari_dgpmil.detection.validation import validate_scan
from support.scan_faults import (
    FAULTS,
    add_body_below,
    assert_outcome,
    get_outcome,
    keep_slices,
    scale_voxels,
    select_level,
)

HEAD_NAMES = ("rsna-bleed", "cq500-ct0-5mm", "cq500-ct3-thin", "ge-tilted")


@pytest.fixture(scope="module")
def heads(data_directory):
    return {name: load_scan(data_directory / "heads" / name) for name in HEAD_NAMES}


@pytest.mark.parametrize("name", HEAD_NAMES)
def test_whole_head_is_complete(heads, name):
    validation = validate_scan(heads[name])
    assert get_outcome(validation) == ("complete", "") and validation.scan is heads[name]
    assert validation.slice_mask[select_level(heads[name], -0.05, 1.05)].all()


@pytest.mark.parametrize("name", ["rsna-bleed", "ge-tilted"])
@pytest.mark.parametrize("fault_name", FAULTS)
def test_fault_gives_its_outcome_and_names_its_cause(heads, name, fault_name):
    assert_outcome(heads[name], fault_name)


@pytest.mark.parametrize("radii_mm", [(60, 60), (120, 190)])
def test_slices_below_the_head_do_not_score(heads, radii_mm):
    combined, body_slice_count = add_body_below(heads["rsna-bleed"], radii_mm)
    validation = validate_scan(combined)
    assert get_outcome(validation) == ("complete", "")
    assert not validation.slice_mask[:body_slice_count].any() and validation.slice_mask[body_slice_count:-2].all()


def test_slice_step_that_is_too_small_is_unknown(heads):
    assert not validate_scan(scale_voxels(heads["rsna-bleed"], (0.4, 1, 1))).scan.is_calibrated


def test_upside_down_stack_has_no_sides_and_keeps_its_brain(heads):
    scan = heads["rsna-bleed"]
    validation = validate_scan(replace(scan, hu=scan.hu[::-1]))
    assert not validation.scan.geometry.oriented and validation.slice_mask[2:].all()


def test_ct_ich_scans_are_complete_and_keep_every_positive_slice(data_directory):
    table = pd.read_csv(data_directory / "ct-ich/hemorrhage_diagnosis.csv")
    for patient, rows in table.groupby("PatientNumber"):
        directory = data_directory / f"ct-ich/Patients_CT/{patient:03}/brain"
        scan = load_scan(directory, "brain")
        validation = validate_scan(scan)
        positive_names = [f"{number}.jpg" for number in rows.SliceNumber[rows.No_Hemorrhage == 0]]
        assert get_outcome(validation)[0] == "complete", patient
        assert validation.slice_mask[np.isin(scan.slice_names, positive_names)].all(), patient


@pytest.mark.parametrize(
    ("pattern", "step"), [("rsna-slices/images/*", 20), ("teknofest-slices/images/*", 20), ("rsna/stage_2_train/*", 1)]
)
def test_under_one_percent_of_single_slices_are_refused(data_directory, pattern, step):
    scans = (load_scan(path, "brain") for path in sorted(data_directory.glob(pattern))[::step])
    assert np.mean([get_outcome(validate_scan(scan))[0] != "partial" for scan in scans]) < 0.01


def test_every_slice_of_a_head_and_its_vertex_are_assessed(heads):
    scan = heads["rsna-bleed"]
    assert {get_outcome(validate_scan(keep_slices(scan, [index])))[0] for index in range(36)} == {"partial"}
    vertex = validate_scan(keep_slices(scan, slice(32, 36)))
    assert (get_outcome(vertex)[0], vertex.coverage) == ("partial", "20 mm")


@pytest.mark.parametrize(
    "name", ["mr", "ultrasound.dcm", "philips-extras", "enhanced-ct.dcm", "syntaxes/RLELossless.dcm"]
)
def test_other_modalities_and_body_parts_are_not_assessed(data_directory, dgpmil, name):
    output = dgpmil("detect", data_directory / "formats" / name, "--json", status=1).stdout
    rows = list(map(json.loads, output.splitlines()))
    assert rows and all(row["status"] == "not_assessed" and row["reason"] for row in rows)
