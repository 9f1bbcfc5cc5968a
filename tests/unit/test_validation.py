"""Input validation and coverage, on the phantom."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from napari_dgpmil.detection.validation import validate_scan
from napari_dgpmil.scans import Scan
from support.phantom import select_slices
from support.scan_faults import (
    FAULTS,
    add_body_below,
    assert_outcome,
    build_scan,
    draw_body,
    fill_level,
    get_outcome,
    get_voxel_size_mm,
    scale_voxels,
)


@pytest.fixture(scope="module")
def scan(negative_scan):
    return replace(negative_scan, cautions=())


def test_whole_head_is_complete_and_every_slice_scores(scan):
    validation = validate_scan(scan)
    assert get_outcome(validation) == ("complete", "")
    assert validation.slice_mask.all() and validation.scan is scan


@pytest.mark.parametrize("fault_name", FAULTS)
def test_fault_gives_its_outcome_and_names_its_cause(scan, fault_name):
    assert_outcome(scan, fault_name)


@pytest.mark.parametrize("fill_hu", [-3024, -1024, 0])
def test_padding_does_not_count_as_coverage(scan, fill_hu):
    hu = scan.hu.copy()
    hu[12:] = fill_hu
    padded = validate_scan(replace(scan, hu=hu))
    assert padded.coverage == validate_scan(select_slices(scan, slice(12))).coverage == "60 mm"
    assert np.flatnonzero(padded.slice_mask).tolist() == list(range(12))


def test_noisy_air_above_a_cut_does_not_count_as_coverage(scan):
    hu = scan.hu.copy()
    hu[12:] = np.random.default_rng(0).normal(-1000, 5, hu[12:].shape)
    assert validate_scan(replace(scan, hu=hu)).coverage == "60 mm"


@pytest.mark.parametrize(
    ("missing_indices", "expected_outcome", "expected_coverage"),
    [([14], "partial", "135 mm"), ([8, 14], "partial", "130 mm"), ([8, 14, 20], "inconclusive", "125 mm")],
)
def test_gaps_are_summed(scan, missing_indices, expected_outcome, expected_coverage):
    validation = validate_scan(select_slices(scan, np.delete(np.arange(28), missing_indices)))
    assert (get_outcome(validation)[0], validation.coverage) == (expected_outcome, expected_coverage)


def test_blank_slices_and_gaps_add_up(scan):
    gapped = select_slices(scan, np.delete(np.arange(28), [6, 20]))
    assert get_outcome(validate_scan(fill_level(gapped, 0.5, 0.53, 0)))[0] == "inconclusive"


def test_blank_slice_is_named_by_its_file_and_does_not_score(scan):
    hu = scan.hu.copy()
    hu[13] = 0
    validation = validate_scan(replace(scan, hu=hu, slice_names=tuple(f"{index}.dcm" for index in range(28))))
    assert "slice 14 (13.dcm)" in validation.cautions[0] and validation.coverage == "135 mm"
    assert np.flatnonzero(~validation.slice_mask).tolist() == [13]


def test_nearest_neighbor_resampling_is_not_a_repeated_slice(scan):
    upsampled = build_scan(np.repeat(scan.hu[:, ::2, ::2], 5, axis=0), (1, 1, 1))
    assert get_outcome(validate_scan(upsampled)) == ("complete", "")


def test_scrambled_slice_withholds_a_negative_verdict(scan):
    hu = scan.hu[12:16].copy()
    hu[2, 200:] = np.random.default_rng(0).integers(-(2**15), 2**15, hu[2, 200:].shape)
    validation = validate_scan(replace(select_slices(scan, slice(12, 16)), hu=hu))
    assert validation.inconclusive_reason.startswith("Slice 3 seems damaged")


@pytest.mark.parametrize(
    ("stride", "spacing_mm", "thickness_mm", "expected"),
    [(1, (5, 0.5, 0.5), 20, "20 mm thick"), (6, (5, 3, 3), 5, "3.0 mm wide")],
)
def test_coarse_voxels_withhold_a_negative_verdict(scan, stride, spacing_mm, thickness_mm, expected):
    coarse = build_scan(scan.hu[:, ::stride, ::stride], spacing_mm, thickness_mm)
    assert expected in validate_scan(coarse).inconclusive_reason


@pytest.mark.parametrize("index", [0, 5, 14, 27])
def test_single_slice_is_assessed_as_partial(scan, index):
    validation = validate_scan(select_slices(scan, [index]))
    assert get_outcome(validation)[0] == "partial" and validation.coverage == "5 mm"
    assert "single slice" in validation.cautions[-1]


def test_coverage_without_a_voxel_size_is_in_slices(scan):
    partial = select_slices(scan, slice(10, 14))
    estimated = replace(partial, geometry=replace(partial.geometry, calibrated=False))
    assert validate_scan(estimated).coverage == validate_scan(replace(partial, geometry=None)).coverage == "4 slices"


@pytest.mark.parametrize(
    ("radii_mm", "slice_count", "ring_index", "expected_outcome", "expected_text"),
    [
        ((120, 190), 20, 10, "rejected", "mm wide"),
        ((120, 190), 1, 0, "rejected", "mm wide"),
        ((80, 110), 20, 10, "rejected", "No slice shows brain"),  # a child's torso
        ((60, 60), 20, None, "rejected", "No slice shows brain"),
        ((60, 60), 4, None, "inconclusive", "No slice shows brain"),
    ],
)
def test_verdict_requires_a_head(radii_mm, slice_count, ring_index, expected_outcome, expected_text):
    body = build_scan(draw_body((256, 256), 2, radii_mm, slice_count, ring_index), (5, 2, 2))
    outcome, explanation = get_outcome(validate_scan(body))
    assert outcome == expected_outcome and expected_text in explanation


def test_slice_of_a_small_chest_is_rejected_by_its_lungs():
    hu = draw_body((256, 256), 1, (85, 120), 1)
    hu[:, 75:180, 45:95] = hu[:, 75:180, 165:215] = -850
    assert "No slice shows brain" in validate_scan(build_scan(hu, (5, 1, 1))).rejection_reason


def test_body_part_is_believed_only_without_brain(scan):
    header = {"BodyPartExamined": "NECK"}
    neck = replace(build_scan(draw_body((256, 256), 1, (60, 60), 1), (5, 1, 1)), header=header)
    assert "BodyPartExamined is NECK" in validate_scan(neck).rejection_reason
    assert validate_scan(replace(scan, header=header)).rejection_reason is None


@pytest.mark.parametrize(("radii_mm", "max_overlap"), [((120, 190), 0), ((60, 60), 7)])
def test_slices_below_the_head_do_not_score(scan, radii_mm, max_overlap):
    """The phantom is open at its lowest slice, so a neck of soft tissue is traced for a limited distance."""
    combined, body_slice_count = add_body_below(scan, radii_mm)
    validation = validate_scan(combined)
    assert get_outcome(validation) == ("complete", "")
    assert validation.slice_mask[body_slice_count:].all()
    assert not validation.slice_mask[: body_slice_count - max_overlap].any()


def test_craniectomy_keeps_every_slice(scan):
    hu = scan.hu.copy()
    flap = hu[8:24, 120:330, :150]
    flap[flap > -200] = np.random.default_rng(0).normal(35, 3, np.count_nonzero(flap > -200))
    hu[hu < -900] += np.random.default_rng(1).normal(0, 3, np.count_nonzero(hu < -900))
    validation = validate_scan(replace(scan, hu=hu))
    assert get_outcome(validation) == ("complete", "") and validation.slice_mask.all()


def test_infant_head_keeps_its_geometry(scan):
    assert get_outcome(validate_scan(scale_voxels(scan, 0.6))) == ("complete", "")


def test_contradicted_voxel_size_is_unknown(scan):
    validation = validate_scan(scale_voxels(scan, (1, 2, 2)))
    assert not validation.scan.is_calibrated and validation.slice_mask.all()


@pytest.mark.parametrize("turn_count", [1, 2, 3])
def test_contradicted_orientation_is_unknown(scan, turn_count):
    validation = validate_scan(build_scan(np.rot90(scan.hu, turn_count, (1, 2)), get_voxel_size_mm(scan)))
    assert validation.scan.is_calibrated and not validation.scan.geometry.oriented
    assert "contradicts the anatomy" in validation.cautions[0]


@given(
    hu=arrays(np.float32, st.tuples(*[st.integers(1, 12)] * 3), elements=st.sampled_from([-2e3, -1e3, 0, 30, 900])),
    pixel_mm=st.sampled_from([None, 0.01, 12, 20]),
)
def test_any_array_is_rejected_or_has_a_slice_to_score(hu, pixel_mm):
    validation = validate_scan(build_scan(hu, (5, pixel_mm, pixel_mm)) if pixel_mm else Scan(hu, "test"))
    assert bool(validation.rejection_reason) != validation.slice_mask.any()
