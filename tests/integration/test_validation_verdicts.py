"""The effect of validation on the verdict, from files."""

from dataclasses import replace

import numpy as np
import pytest

from napari_dgpmil import detect
from support.phantom import select_slices, write_dicom_series, write_nifti
from support.scan_faults import add_body_below, fill_level, map_values, scale_voxels

LESION_SLICES = slice(12, 16)


def test_padded_scan_is_negative_only_where_it_was_imaged(negative_scan, model, tmp_path):
    hu = np.full_like(negative_scan.hu, -1024)
    hu[LESION_SLICES] = negative_scan.hu[LESION_SLICES]
    result = detect(write_nifti(replace(negative_scan, hu=hu), tmp_path / "ct.nii"), model, threshold=0.5)
    assert result.verdict == "No ICH found in the 20 mm imaged"
    assert [row.index for row in result.slices if row.probability > 0] == [12, 13, 14, 15]


def test_gap_withholds_a_negative_verdict_but_not_a_positive_one(negative_scan, positive_scan, model, tmp_path):
    negative, positive = (
        detect(write_dicom_series(select_slices(scan, [6, 7, 13, 14]), tmp_path / name), model, threshold=0.5)
        for name, scan in (("negative", negative_scan), ("positive", positive_scan))
    )
    assert negative.verdict == "Not assessed" and "25 mm between slices 2 and 3" in negative.reason
    assert positive.verdict == "ICH suspected" and negative.reason in positive.cautions


def test_blanked_lesion_is_not_a_negative_scan(positive_scan, model):
    result = detect(fill_level(select_slices(positive_scan, slice(8, 21)), 0.1, 0.9, 0), model, threshold=0.5)
    assert result.verdict == "Not assessed" and "blank" in result.reason


def test_clipped_volume_is_assessed_with_a_caution(positive_scan, model, tmp_path):
    clipped = map_values(select_slices(positive_scan, LESION_SLICES), lambda hu: hu.clip(0, 100))
    result = detect(write_nifti(clipped, tmp_path / "ct.nii"), model)
    assert result.verdict == "ICH suspected" and "0 to 100 HU" in result.cautions[0]


def test_contradicted_pixel_spacing_gives_no_volume_and_no_side(positive_scan, model, tmp_path):
    enlarged = scale_voxels(select_slices(positive_scan, LESION_SLICES), (1, 2, 2))
    result = detect(write_nifti(enlarged, tmp_path / "ct.nii"), model)
    assert (result.verdict, result.volume_ml, result.lesions[0].side) == ("ICH suspected", None, None)


def test_torso_below_the_head_does_not_score(negative_scan, model):
    combined, body_slice_count = add_body_below(negative_scan, (120, 190), length_mm=50)
    result = detect(combined, model, threshold=1e-6)
    assert [row.probability > 0 for row in result.slices] == [False] * body_slice_count + [True] * 28


@pytest.mark.parametrize(
    ("attributes", "expected_verdict"),
    [
        ({"ContrastBolusAgent": "C-"}, "ICH suspected"),
        ({"ContrastBolusAgent": "", "ContrastBolusVolume": 0, "ContrastBolusTotalDose": 0}, "ICH suspected"),
        ({"ContrastBolusAgent": "", "ContrastBolusVolume": 80, "ContrastBolusRoute": "IV"}, "Not assessed"),
        ({"SpecificCharacterSet": "ISO_IR 192", "SeriesDescription": "Голова с контрастом"}, "Not assessed"),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_SPECIFIC"]}, "Not assessed"),
        ({"RescaleType": "MGML"}, "Not assessed"),
    ],
)
def test_dicom_header_reaches_validation(positive_scan, model, tmp_path, attributes, expected_verdict):
    directory = write_dicom_series(select_slices(positive_scan, [13, 14]), tmp_path, **attributes)
    assert detect(directory, model).verdict == expected_verdict
