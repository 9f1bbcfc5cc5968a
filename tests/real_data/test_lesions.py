"""Verdicts, lesions and DICOM exports on real scans."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from napari_dgpmil import detect, load_scan
from napari_dgpmil.detection import grad_cam, grow_region
from napari_dgpmil.detection.midline import find_midline
from napari_dgpmil.reports.segmentation import build_segmentation
from napari_dgpmil.reports.structured_report import build_structured_report
from support.dicom_exports import assert_conformant, query_orthanc, requires_dciodvfy, requires_orthanc
from support.lesions import create_result


@pytest.fixture(scope="module")
def rsna_scan(data_directory):
    return load_scan(data_directory / "heads/rsna-bleed")


@pytest.fixture(scope="module")
def rsna_result(rsna_scan, model):
    return detect(rsna_scan, model)


def test_a_hemorrhage_is_found_on_its_labelled_slices(data_directory, rsna_scan, rsna_result):
    truth = pd.read_csv(data_directory / "rsna/stage_2_train.csv").drop_duplicates().set_index("ID").Label
    labels = np.array([truth[name.replace(".dcm", "_any")] for name in rsna_scan.slice_names])
    slices = rsna_result.to_dataframe()
    assert rsna_result.verdict == "ICH suspected" and roc_auc_score(labels, slices.probability) >= 0.9
    assert slices.probability.between(slices.low, slices.high).all() and labels[rsna_result.sorted_findings[0].peak]
    row, column = divmod(grad_cam(rsna_scan, rsna_result, 21).argmax(), 512)
    assert 200 < row < 310 and 275 < column < 325  # around the dense blood beside the midline


def test_the_side_and_both_subtypes_are_named_on_a_turned_off_center_head(rsna_result):
    lesion = rsna_result.lesions[0]
    assert np.nonzero(rsna_result.mask == lesion.label)[2].mean() > 256  # The image's center would say "left".
    assert lesion.side == "right" and {"intraparenchymal", "intraventricular"} <= set(rsna_result.subtypes)


def test_the_midline_follows_the_falx(rsna_scan):
    midline = find_midline(rsna_scan)
    for index, *pixel in ((20, 157, 356), (23, 407, 262), (26, 331, 300)):  # model-labelled falx calcifications
        assert abs(midline.normal @ np.multiply(pixel, rsna_scan.geometry.spacing_mm) - midline.offsets_mm[index]) < 6


def test_region_growing_stays_in_the_hematoma(rsna_scan, rsna_result):
    mask = grow_region(rsna_scan, (20, 225, 308)).to_array() > 0
    assert mask.sum() > 1000 and (rsna_result.mask[mask] > 0).mean() > 0.9


def test_a_thin_negative_scan_has_a_result_for_each_acquired_slice(data_directory, model):
    result = detect(data_directory / "heads/cq500-ct3-thin", model)
    assert (result.verdict, len(result.slices), result.findings, result.volume_ml) == ("No ICH found", 120, (), 0)


@requires_dciodvfy
@requires_orthanc
@pytest.mark.parametrize("name", ["formats/bleed-slice.dcm", "heads/ge-tilted"])
def test_exports_from_real_headers_are_conformant_and_join_their_study(data_directory, tmp_path, name):
    scan, path = load_scan(data_directory / name), data_directory / name
    mask = np.zeros(scan.hu.shape, np.uint8)
    mask[len(mask) // 2 :, 200:260, 300:340] = 1
    result = create_result(scan, mask)
    (seg_path := tmp_path / "seg.dcm").write_bytes(segmentation := build_segmentation(scan, result))
    (report_path := tmp_path / "report.dcm").write_bytes(build_structured_report(scan, result, segmentation))
    assert_conformant(seg_path, "Segmentation")
    assert_conformant(report_path, "ComprehensiveSR")
    source_path = path if path.is_file() else path / scan.slice_names[0]
    uploads, _ = query_orthanc([source_path, seg_path, report_path], [], tmp_path / "orthanc")
    assert len({upload["ParentStudy"] for upload in uploads}) == 1
