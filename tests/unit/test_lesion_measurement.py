"""Volume, side, diameter and connectivity of lesions, against analytic values."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

from napari_dgpmil.detection import (
    SparseMask,
    compare_volumes,
    compute_voxel_volumes_ml,
    format_lesion,
    format_volume,
    format_volume_change,
    grow_region,
    measure_lesions,
)
from napari_dgpmil.errors import UserError
from napari_dgpmil.scans import Scan
from support.lesions import BLOOD_HU, BRAIN_HU, compute_voxel_positions, create_geometry, create_head, draw_ellipsoid
from support.phantom import select_slices

EVEN_HEIGHTS_MM = np.arange(-31, 32, 5)
UNEVEN_HEIGHTS_MM = -30 + np.cumsum([0, 2.5, 2.5, 2.5, 2.5, 2.5, 1.1, 4.2, 4.2, 7, 7, 7, 7, 7, 7])


def create_uniform_scan(heights_mm, shape=(64, 64), **options):
    hu = np.full((len(heights_mm), *shape), BRAIN_HU, np.float32)
    return Scan(hu, "uniform", create_geometry(heights_mm, shape=shape, **options))


@pytest.mark.parametrize("spacing_mm", [(0.5, 0.5), (0.45, 0.9)])
@pytest.mark.parametrize("tilt_degrees", [0, 18.5, -30])
@pytest.mark.parametrize(
    "heights_mm",
    [EVEN_HEIGHTS_MM, UNEVEN_HEIGHTS_MM, np.arange(-30, 30, 1.25), np.delete(EVEN_HEIGHTS_MM, 6)],
    ids=["even", "uneven", "thin", "missing slice"],
)
def test_volume_is_within_3_percent_of_the_analytic_volume(heights_mm, tilt_degrees, spacing_mm):
    scan = create_uniform_scan(heights_mm, (150, 90), tilt_degrees=tilt_degrees, spacing_mm=spacing_mm)
    radii_mm = (16, 22, 21)
    mask = draw_ellipsoid(compute_voxel_positions(scan.geometry, (150, 90)), (2, -1, 0.7), radii_mm)
    (lesion,) = measure_lesions(scan, mask)
    assert lesion.volume_ml == pytest.approx(4 / 3 * np.pi * np.prod(radii_mm) / 1000, rel=0.03)
    assert lesion.diameter_mm == pytest.approx(44, abs=2)
    assert mask[lesion.center]


def test_a_lesion_on_the_phantom_has_all_measurements(positive_scan):
    positions = compute_voxel_positions(positive_scan.geometry, positive_scan.hu.shape[1:])
    mask = draw_ellipsoid(positions, (30, -3, 70), (10, 16, 14))
    (lesion,) = measure_lesions(positive_scan, mask)
    assert (lesion.label, lesion.side, lesion.first, lesion.last, lesion.peak) == (1, "left", 12, 16, 14)
    assert lesion.volume_ml == pytest.approx(9.38, rel=0.03)
    assert lesion.mean_hu == pytest.approx(positive_scan.hu[mask].mean(), abs=0.01)
    assert format_lesion(lesion) == f"Lesion 1: {lesion.volume_ml:.1f} mL, left, slices 13–17"


def test_a_wide_gap_adds_no_volume_and_separates_lesions():
    scan = create_uniform_scan([0, 5, 65, 70])
    assert compute_voxel_volumes_ml(scan) * 1000 == pytest.approx([5, 7.5, 7.5, 5])
    assert len(measure_lesions(scan, np.ones(scan.hu.shape, bool))) == 2


@pytest.mark.parametrize(("thickness_mm", "expected_ml"), [(4.0, 0.4), (None, None)])
def test_a_single_slice_uses_its_thickness(thickness_mm, expected_ml):
    mask = np.zeros((1, 64, 64), bool)
    mask[0, :10, :10] = True
    (lesion,) = measure_lesions(create_uniform_scan([0], thickness_mm=thickness_mm), mask)
    assert lesion.volume_ml == pytest.approx(expected_ml)


def test_unknown_geometry_gives_no_invented_measurement():
    scan, positions = create_head()
    mask = draw_ellipsoid(positions, (30, 0, 0), (10, 10, 10))
    (raster,) = measure_lesions(replace(scan, geometry=None, picture_window="brain"), mask)
    assert (raster.volume_ml, raster.diameter_mm, raster.side, raster.mean_hu) == (None,) * 4
    (estimated,) = measure_lesions(replace(scan, geometry=replace(scan.geometry, calibrated=False)), mask)
    assert (estimated.volume_ml, estimated.diameter_mm) == (None, None)
    (unoriented,) = measure_lesions(replace(scan, geometry=replace(scan.geometry, oriented=False)), mask)
    assert unoriented.side is None and unoriented.volume_ml > 0


@pytest.mark.parametrize(
    "pose",
    [
        {},
        {"offset_mm": (28, -10, 0)},
        {"turn_degrees": 25, "offset_mm": (-25, 5, 0), "tilt_degrees": 15},
        {"turn_degrees": -40},
        {"lean_degrees": 15, "turn_degrees": 10},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("center_mm", "radii_mm", "expected_side"),
    [
        ((12, -50, 5), (7, 7, 7), "left"),
        ((-12, 50, 5), (7, 7, 7), "right"),
        ((-13, 0, 42), (7, 7, 7), "right"),
        ((0, -30, 0), (9, 12, 12), "midline"),
        ((0, 0, 0), (45, 10, 10), "bilateral"),
    ],
)
def test_the_side_comes_from_the_midline_of_the_head(pose, center_mm, radii_mm, expected_side):
    scan, positions = create_head(**pose)
    (lesion,) = measure_lesions(scan, draw_ellipsoid(positions, center_mm, radii_mm))
    assert lesion.side == expected_side


def test_a_lesion_within_the_error_of_the_midline_gets_no_side():
    scan, positions = create_head()
    assert measure_lesions(scan, draw_ellipsoid(positions, (3, -30, 0), (1.5, 12, 12)))[0].side == "midline"


def test_a_craniectomy_and_a_head_holder_do_not_change_the_side():
    scan, positions = create_head(turn_degrees=15)
    x, y, z = np.moveaxis(positions, -1, 0)
    scan.hu[(scan.hu > 500) & (x > 0) & (np.hypot(y, z) < 40)] = 40
    scan.hu[:, 40:120, 3:5] = 400
    mask = draw_ellipsoid(positions, (12, 0, 0), (6, 6, 6)) + 2 * draw_ellipsoid(positions, (-12, 40, 0), (6, 6, 6))
    assert {lesion.label: lesion.side for lesion in measure_lesions(scan, mask)} == {1: "left", 2: "right"}


def test_a_contradicted_voxel_size_gives_no_volume(positive_scan):
    scan = replace(positive_scan, geometry=replace(positive_scan.geometry, spacing_mm=(1.0, 1.0)))
    assert measure_lesions(scan, grow_region(positive_scan, (14, 218, 284)).to_array())[0].volume_ml is None


def test_separate_contusions_on_the_same_slices_are_separate_lesions():
    scan, positions = create_head()
    mask = draw_ellipsoid(positions, (20, -50, 0), (8, 8, 8)) | draw_ellipsoid(positions, (-20, -50, 0), (12, 12, 12))
    assert [(lesion.label, lesion.side) for lesion in measure_lesions(scan, mask)] == [(1, "right"), (2, "left")]


def test_a_thin_oblique_layer_is_one_lesion():
    mask = np.zeros((5, 64, 64), bool)
    for index in range(5):
        mask[index, 10:50, 10 + 3 * index : 12 + 3 * index] = True
    assert len(measure_lesions(create_uniform_scan(np.arange(5) * 5), mask)) == 1


@given(arrays(bool, (5, 8, 8), elements=st.booleans(), fill=st.just(False)))
def test_lesions_of_thin_slices_are_the_26_connected_components(mask):
    labels, _ = ndimage.label(mask, np.ones((3, 3, 3)))
    volumes = [lesion.volume_ml * 1000 for lesion in measure_lesions(create_uniform_scan(np.arange(5), (8, 8)), mask)]
    assert volumes == pytest.approx(sorted(np.bincount(labels.ravel())[1:], reverse=True))


def test_more_than_255_components_lose_no_volume():
    mask = np.zeros((2, 64, 64), bool)
    mask[0, ::3, ::3] = True
    lesions = measure_lesions(create_uniform_scan([0, 1]), mask)
    assert len(lesions) == 255 and sum(lesion.volume_ml for lesion in lesions) == pytest.approx(mask.sum() / 1000)


@pytest.mark.parametrize(
    ("mask", "message"), [(np.zeros((2, 8, 8)), "shape"), (np.full((2, 64, 64), 0.5), "integers from 0 to 255")]
)
def test_an_invalid_mask_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        measure_lesions(create_uniform_scan([0, 5]), mask)


@given(arrays(np.uint8, (3, 6, 7), fill=st.just(0)))
def test_a_sparse_mask_survives_json(labels):
    mask = SparseMask.from_json(json.loads(json.dumps(SparseMask.from_array(labels).to_json())))
    np.testing.assert_array_equal(mask.to_array(), labels)
    assert mask.slice_indices == np.flatnonzero(labels.any(axis=(1, 2))).tolist()


@pytest.mark.parametrize("picture_window", [None, "brain"])
def test_region_growing_fills_the_clot_of_the_phantom(positive_scan, picture_window):
    scan = replace(positive_scan, hu=positive_scan.hu.clip(-10, 90), picture_window="brain")
    scan = scan if picture_window else positive_scan
    positions = compute_voxel_positions(scan.geometry, scan.hu.shape[1:])
    expected = draw_ellipsoid(positions, (30, -3, 70), (18, 27, 23)) & (scan.hu > 50)
    mask = grow_region(scan, (14, 218, 284)).to_array() > 0
    assert 2 * (mask & expected).sum() / (mask.sum() + expected.sum()) > 0.93


def test_region_growing_does_not_follow_the_skull():
    scan = create_uniform_scan(np.arange(5) * 5, (160, 160), spacing_mm=(0.5, 0.5))
    scan.hu[:, :, 140:], scan.hu[:, :, 139] = 1000, 80  # The partial volume at the skull is as dense as blood.
    scan.hu[1:3, 60:100, 124:140] = BLOOD_HU
    mask = grow_region(scan, (1, 80, 130)).to_array()
    assert mask[1:3, 62:98, 126:137].all() and mask.sum() <= 2 * 42 * 17


def test_region_growing_is_bounded():
    scan = create_uniform_scan(np.arange(30) * 5, (200, 200))
    scan.hu[:, :190], scan.hu[:, 190:] = BLOOD_HU, 1000
    assert grow_region(scan, (0, 0, 100)).to_array().sum() == 11 * 51 * 101


@pytest.mark.parametrize(
    ("seed", "message"),
    [((2, 224, 150), "reads"), ((2, 0, 0), "reads -"), ((2, 448, 0), "outside"), ((-1, 218, 284), "outside")],
)
def test_a_seed_outside_blood_is_refused(positive_scan, seed, message):
    with pytest.raises(UserError, match=message):
        grow_region(select_slices(positive_scan, slice(12, 16)), seed)


def create_measurement(volume_ml, coverage=None):
    return SimpleNamespace(volume_ml=volume_ml, coverage=coverage)


@pytest.mark.parametrize(
    ("baseline_ml", "follow_up_ml", "expected_text", "is_expansion"),
    [
        (50, 56, "+6.0 mL (+12%). Meets", True),
        (50, 55.9, "+5.9 mL (+12%). Does not meet", False),
        (10, 13.3, "+3.3 mL (+33%). Meets", True),
        (10, 13.2, "+3.2 mL (+32%). Does not meet", False),
        (20, 5, "-15.0 mL (-75%). Does not meet", False),
        (0, 2, "+2.0 mL. Meets", True),
        (0, 0, "+0.0 mL. Does not meet", False),
    ],
)
def test_the_expansion_criterion(baseline_ml, follow_up_ml, expected_text, is_expansion):
    change = compare_volumes(create_measurement(baseline_ml), create_measurement(follow_up_ml))
    assert change.is_expansion == is_expansion and not change.cautions
    assert expected_text in format_volume_change(change)


def test_an_unreliable_comparison_has_cautions_and_an_impossible_one_is_refused():
    partial, small = compare_volumes(create_measurement(0.2, "40 mm"), create_measurement(0.4)).cautions
    assert "baseline scan covers only 40 mm" in partial and "below 1 mL" in small
    with pytest.raises(UserError, match="follow-up scan has no volume"):
        compare_volumes(create_measurement(3), create_measurement(None))


def test_a_small_volume_is_not_shown_as_zero():
    assert list(map(format_volume, (0, 0.01, 12.34))) == ["0.0 mL", "<0.1 mL", "12.3 mL"]
