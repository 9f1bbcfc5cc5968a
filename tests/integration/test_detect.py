"""`detect` with the bundled model on the phantom, and a result's notebook forms."""

import pickle
from concurrent.futures import CancelledError
from dataclasses import replace

import numpy as np
import pytest

from napari_dgpmil import detect, load_scan
from napari_dgpmil.detection import Result, Status, compute_heat_map, format_lesion, grad_cam
from napari_dgpmil.scans import ScanError
from support.lesions import compute_voxel_positions, draw_ellipsoid
from support.phantom import select_slices


@pytest.fixture(scope="module")
def clot_region(positive_scan):
    positions = compute_voxel_positions(positive_scan.geometry, positive_scan.hu.shape[1:])
    return draw_ellipsoid(positions, (30, -3, 70), (14, 22, 19))


def test_the_clot_of_the_phantom_is_outlined_and_measured(positive_result, clot_region):
    lesion, mask = positive_result.lesions[0], positive_result.mask == 1
    assert (positive_result.verdict, lesion.side, lesion.subtype) == ("ICH suspected", "left", "intraparenchymal")
    assert 2 * (mask & clot_region).sum() / (mask.sum() + clot_region.sum()) > 0.8
    assert lesion.volume_ml == pytest.approx(mask.sum() * 0.5 * 0.5 * 5 / 1000)


def test_the_heat_map_is_on_the_clot_and_only_on_flagged_slices(positive_scan, positive_result, clot_region):
    is_drawn = compute_heat_map(positive_scan, positive_result).any(axis=(1, 2))
    assert is_drawn.tolist() == [row.flagged for row in positive_result.slices]
    row, column = np.argwhere(grad_cam(positive_scan, positive_result, 14) > 0.5).mean(axis=0).astype(int)
    assert clot_region[14, row, column]


def test_a_path_gives_the_same_result_as_its_scan_every_time(short_directory, model):
    result = detect(short_directory, model)
    assert result == detect(str(short_directory), model) == detect(load_scan(short_directory), model)
    assert result.coverage == "20 mm" and any("coverage" in caution for caution in result.cautions)


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ((np.zeros((2, 8, 8)),), TypeError, "scan_from_array"),
        ((None,), TypeError, "NoneType"),
        (("head", "model.safetensors"), TypeError, "load_model"),
        (("no such path",), ScanError, "no such path"),
    ],
)
def test_a_wrong_argument_gets_an_error_that_says_what_to_pass(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        detect(*arguments)


@pytest.mark.parametrize("cancelled_count", [0, 2])
def test_cancelling_gives_no_result(positive_scan, model, cancelled_count):
    def cancel(completed_count, total_count):
        if completed_count >= cancelled_count:
            raise CancelledError

    with pytest.raises(CancelledError):
        detect(select_slices(positive_scan, slice(12, 16)), model, progress_callback=cancel)


def test_a_pickled_result_holds_no_dense_mask(positive_result):
    dense_size = positive_result.mask.nbytes
    content = pickle.dumps(positive_result)
    assert len(content) < dense_size / 10 and pickle.loads(content) == positive_result


def test_a_notebook_shows_the_chart_and_the_key_slice_with_escaped_text(positive_result):
    page = replace(positive_result, scan="<b>head</b>")._repr_html_()
    assert "ICH suspected" in page and format_lesion(positive_result.lesions[0]) in page
    assert page.count('src="data:image/') == 2 and "&lt;b&gt;head" in page and "<b>" not in page
    assert "Not assessed: A reason." in Result("head", Status.NOT_ASSESSED, "model", "A reason.")._repr_html_()


def test_a_result_converts_to_dataframes(positive_result):
    slices, lesions, scan = (positive_result.to_dataframe(table) for table in ("slices", "lesions", "scan"))
    assert slices.flagged.tolist() == [row.flagged for row in positive_result.slices]
    assert lesions.volume_ml.sum() == pytest.approx(scan.volume_ml.item()) and scan.status.item() == "ich_suspected"
    empty = Result("head", Status.NOT_ASSESSED, "model").to_dataframe("findings")
    assert empty.empty and list(empty) == ["first", "last", "peak", "probability", "subtype"]
    with pytest.raises(ValueError, match="one of slices, lesions, findings, scan"):
        positive_result.to_dataframe("lesion")
