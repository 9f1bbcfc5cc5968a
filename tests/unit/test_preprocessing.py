"""Slabs, denoising and crops: copies of one scan must give the encoder nearly the same pixels."""

from concurrent.futures import CancelledError
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import interpolate, ndimage

from napari_dgpmil.detection.anatomy import measure_anatomy
from napari_dgpmil.detection.crops import crop_and_resize, invert_crop_and_resize
from napari_dgpmil.detection.preprocessing import preprocess_scan
from napari_dgpmil.detection.slabs import compute_slab_edges, group_slices
from napari_dgpmil.detection.upsampling import find_acquired_slices
from napari_dgpmil.detection.validation import validate_scan
from napari_dgpmil.inference import THREADS_VARIABLE
from napari_dgpmil.models.spec import PreprocessingConfig, Window
from napari_dgpmil.scans import ScanError
from support.phantom import select_slices
from support.scan_faults import add_arms, build_scan, convert_to_raster, map_values

VERSION_1 = PreprocessingConfig((Window("brain", 40, 100),), 320, crop_head=True, slab_mm=5.0)
CONFIG = replace(VERSION_1, crop_skull=True, max_noise_hu=5.0, undo_upsampling=True)
HU_PER_GRAY_LEVEL = 100 / 255
steps_mm = st.lists(st.floats(0.3, 12), max_size=60)


@pytest.fixture(scope="module")
def scan(positive_scan):
    return select_slices(positive_scan, slice(12, 16))


@pytest.fixture(scope="module")
def thin_scan(positive_scan):
    """40 slices of 1.25 mm with independent noise."""
    hu = np.repeat(positive_scan.hu[9:19, ::2, ::2], 4, axis=0)
    return build_scan(hu + np.random.default_rng(0).normal(0, 6, hu.shape), (1.25, 1, 1))


def preprocess_validated(scan, config=CONFIG):
    return preprocess_scan(scan, config, slice_mask=validate_scan(scan).slice_mask)


def measure_brain_error_hu(scan, copy, config=CONFIG):
    """Return the mean absolute difference in the central half of the crops."""
    original, changed = (preprocess_scan(item, config).pixels[..., 80:240, 80:240] for item in (scan, copy))
    return np.abs(original.astype(float) - changed).mean() * HU_PER_GRAY_LEVEL


@given(steps_mm)
def test_slabs_hold_every_slice_once_and_stay_thin(steps):
    positions_mm = np.cumsum([0, *steps])
    edges = compute_slab_edges(positions_mm, 5.0)
    assert edges[0] == 0 and edges[-1] == len(positions_mm) and (np.diff(edges) > 0).all()
    assert (positions_mm[edges[1:-1] - 1] - positions_mm[edges[:-2]] < 5.6).all()


@given(steps_mm, st.randoms(use_true_random=False))
def test_exactly_the_masked_slices_have_a_slab(steps, random):
    positions_mm = np.cumsum([0, *steps])
    is_source, slice_mask = (np.array([True] + [random.random() < 0.6 for _ in steps]) for _ in range(2))
    slabs, slab_of_slice = group_slices(positions_mm, 5.0, is_source, slice_mask)
    assert np.array_equal(slab_of_slice >= 0, slice_mask)
    assert set(slab_of_slice[slice_mask]) == set(range(len(slabs)))
    assert all(index in slabs[slab_of_slice[index]] for index in np.flatnonzero(is_source & slice_mask))


@given(
    top=st.integers(-30, 20),
    left=st.integers(-30, 20),
    side=st.integers(100, 160),
    fraction=st.sampled_from([0, 0.3, 0.75]),
)
def test_inverting_a_crop_restores_the_position(top, left, side, fraction):
    image, box = np.zeros((120, 100), np.float32), np.array([top, left, side, side]) + fraction
    image[40:46, 60:66] = 1
    restored = invert_crop_and_resize(crop_and_resize(image, box, 64), box, image.shape)
    centroid = np.average(np.argwhere(restored), axis=0, weights=restored[restored != 0])
    np.testing.assert_allclose(centroid, [42.5, 62.5], atol=0.3)


def test_inverted_crop_is_zero_outside_its_box():
    restored = invert_crop_and_resize(np.ones((8, 8), np.float32), np.array([-5.2, 10.1, 30, 30]), (60, 50))
    assert np.array_equal(np.argwhere(restored)[[0, -1]], [[0, 10], [24, 39]]) and restored.sum() == 25 * 30


def test_version_1_crop_is_a_whole_pixel_box_around_the_head(scan):
    boxes = preprocess_scan(scan, VERSION_1).boxes
    assert not (boxes % 1).any()
    np.testing.assert_allclose(preprocess_scan(scan, CONFIG).boxes, boxes, atol=16)  # The encoder sees a similar scale.


def test_box_follows_a_sub_pixel_shift(scan):
    shift = np.array([[1, 0, 7.5], [0, 1, -3.25]])
    shifted = map_values(scan, lambda hu: [cv2.warpAffine(image, shift, (448, 448), borderValue=-1000) for image in hu])
    offsets = preprocess_scan(shifted, CONFIG).boxes - preprocess_scan(scan, CONFIG).boxes
    np.testing.assert_allclose(offsets.mean(axis=0), [-3.25, 7.5, 0, 0], atol=1)


@pytest.mark.parametrize("distance_mm", [118, 135])
@pytest.mark.parametrize("indices", [slice(None), [1], [14]])
def test_arms_do_not_move_the_box(positive_scan, distance_mm, indices):
    head = select_slices(positive_scan, indices)
    boxes = preprocess_scan(add_arms(head, distance_mm), CONFIG).boxes - (0, 140, 0, 0)
    np.testing.assert_allclose(boxes, preprocess_scan(head, CONFIG).boxes, atol=5)


def test_box_keeps_brain_that_bulges_through_a_craniectomy(scan):
    hu = scan.hu.copy()
    rows, columns = np.indices(hu.shape[1:]) - 224
    hu[:, (np.hypot(rows / 150, columns / 175) < 1) & (columns < -60)] = 30
    left_edges = preprocess_scan(replace(scan, hu=hu), CONFIG).boxes[:, 1]
    assert (left_edges < 224 - 172).all()


def test_ordinary_noise_is_not_smoothed(scan):
    unsmoothed = preprocess_scan(scan, replace(CONFIG, max_noise_hu=None))
    assert np.array_equal(preprocess_scan(scan, CONFIG).pixels, unsmoothed.pixels)


def test_added_noise_is_mostly_removed(scan):
    noisy = map_values(scan, lambda hu: hu + np.random.default_rng(0).normal(0, 20, hu.shape))
    unsmoothed_error_hu = measure_brain_error_hu(scan, noisy, replace(CONFIG, max_noise_hu=None))
    assert measure_brain_error_hu(scan, noisy) < 0.6 * unsmoothed_error_hu


@pytest.mark.parametrize("is_raster", [False, True])
def test_noise_in_a_windowed_scan_is_removed_and_its_bone_stays_sharp(scan, is_raster):
    noisy = map_values(scan, lambda hu: hu + np.random.default_rng(0).normal(0, 20, hu.shape))
    noisy = convert_to_raster(noisy, 40, 100) if is_raster else map_values(noisy, lambda hu: hu.clip(0, 100))
    config = replace(CONFIG, crop_head=False, image_size=448)
    unsmoothed_error_hu = measure_brain_error_hu(scan, noisy, replace(config, max_noise_hu=None))
    assert measure_brain_error_hu(scan, noisy, config) < 0.6 * unsmoothed_error_hu
    is_bone = ndimage.binary_opening(scan.hu > 300, np.ones((1, 3, 3)))
    assert (preprocess_scan(noisy, config).pixels[:, 0][is_bone] == 255).all()


def test_masked_slab_equals_the_same_slab_of_the_whole_scan(scan):
    noisy = map_values(scan, lambda hu: hu + np.random.default_rng(0).normal(0, 20, hu.shape))
    masked = preprocess_scan(noisy, CONFIG, slice_mask=np.arange(4) == 3)
    assert np.array_equal(masked.pixels, preprocess_scan(noisy, CONFIG).pixels[3:])


def test_dark_rim_of_a_sharp_kernel_is_removed(scan):
    sharp = map_values(scan, lambda hu: [3 * image - 2 * cv2.GaussianBlur(image, (0, 0), 1.2) for image in hu])

    masks = preprocess_scan(scan, replace(CONFIG, crop_head=False)).pixels[:, 0] < 255
    is_intracranial = np.array([labels == labels[160, 160] for labels, _ in map(ndimage.label, masks)])

    def count_black_pixels(max_noise_hu):
        pixels = preprocess_scan(sharp, replace(CONFIG, crop_head=False, max_noise_hu=max_noise_hu)).pixels[:, 0]
        return np.count_nonzero(pixels[is_intracranial] == 0)

    assert count_black_pixels(CONFIG.max_noise_hu) < 0.25 * count_black_pixels(None)


@pytest.mark.parametrize(("low_hu", "high_hu"), [(0, 100), (0, 80), (-100, 200)])
def test_clipped_volume_has_black_air_and_white_bone(scan, low_hu, high_hu):
    config = replace(CONFIG, crop_head=False)
    clipped = preprocess_scan(map_values(scan, lambda hu: hu.clip(low_hu, high_hu)), config).pixels
    assert np.abs(clipped.astype(float) - preprocess_scan(scan, config).pixels).mean() < 1


def test_clipped_bone_does_not_average_to_the_density_of_blood(negative_scan):
    thin = build_scan(negative_scan.hu[4:8], (1.25, 0.5, 0.5))  # The skull base differs between these slices.
    config = replace(CONFIG, crop_head=False, max_noise_hu=None, undo_upsampling=False)
    is_bone = preprocess_scan(thin, config).pixels == 255
    clipped = preprocess_scan(map_values(thin, lambda hu: hu.clip(0, 100)), config).pixels
    assert (clipped[is_bone] == 255).mean() > 0.85


@pytest.mark.parametrize("order", [0, 1])
def test_acquired_slices_are_recovered_from_an_upsampled_stack(positive_scan, order):
    acquired = build_scan(positive_scan.hu[8:20, ::2, ::2], (5, 1, 1))
    spline = interpolate.make_interp_spline(np.arange(12) * 5, acquired.hu, order)
    config = replace(CONFIG, crop_head=False)
    upsampled = preprocess_scan(build_scan(np.rint(spline(np.arange(60 - 4 * order))), (1, 1, 1)), config)
    assert np.array_equal(upsampled.pixels, preprocess_scan(acquired, config).pixels)
    assert np.bincount(upsampled.slab_of_slice)[1:-1].tolist() == [5] * 10


@pytest.mark.parametrize("order", [1, 3])
def test_acquired_slices_are_recovered_from_a_grid_that_misses_them(positive_scan, order):
    acquired = build_scan(positive_scan.hu[4:24, ::2, ::2], (5, 1, 1))
    spline = interpolate.make_interp_spline(np.arange(20) * 5, acquired.hu, order)
    upsampled = build_scan(np.rint(spline(np.linspace(0, 95, 100))), (95 / 99, 1, 1))
    config = replace(CONFIG, crop_head=False, image_size=224)
    actual, expected = (preprocess_scan(scan, config) for scan in (upsampled, acquired))
    rows = np.abs(actual.positions_mm - expected.positions_mm[3:-3, None]).argmin(axis=1)
    errors_hu = np.abs(actual.pixels[rows].astype(float) - expected.pixels[3:-3]) * HU_PER_GRAY_LEVEL
    assert np.quantile(errors_hu, 0.999, axis=(1, 2, 3)).mean() < 10  # over 20 HU on the nearest grid slices


def test_an_independent_slice_between_interpolated_ones_is_kept(negative_scan):
    spline = interpolate.make_interp_spline(np.arange(12) * 5, negative_scan.hu[8:20, ::2, ::2], 3)
    hu = np.rint(spline(np.arange(56)))
    hu[27] = negative_scan.hu[14, 1::2, 1::2]  # has its own noise
    scan = build_scan(hu, (1, 1, 1))
    assert find_acquired_slices(scan, measure_anatomy(scan).brain)[27]


def test_identical_thin_slices_are_one_acquired_slice(positive_scan):
    repeated = build_scan(np.repeat(positive_scan.hu[14:15, ::2, ::2], 12, axis=0), (1, 1, 1))
    assert len(preprocess_scan(repeated, CONFIG).pixels) == 1


def test_interpolated_bone_leaves_no_haze_in_the_slab_above(negative_scan):
    """As after dcm2niix's equalization, the acquired slices do not lie on the new grid."""
    hu = negative_scan.hu[8:20, ::2, ::2].copy()
    hu[:6, 50:70, 80:100] = 300
    spline = interpolate.make_interp_spline(np.arange(12) * 4, hu, 1)
    upsampled = build_scan(spline(np.arange(0.4, 44, 2.7)), (2.7, 1, 1))

    def count_hazy_slabs(undo_upsampling):
        config = replace(CONFIG, crop_head=False, image_size=224, undo_upsampling=undo_upsampling)
        gray_levels = preprocess_scan(upsampled, config).pixels[:, 0, 55:65, 85:95].mean(axis=(1, 2))
        return np.count_nonzero((gray_levels > 150) & (gray_levels < 255))

    assert (count_hazy_slabs(False), count_hazy_slabs(True)) == (1, 0)


def test_every_acquired_thin_slice_contributes(thin_scan):
    averaged = preprocess_scan(thin_scan, replace(CONFIG, undo_upsampling=False))
    assert np.array_equal(preprocess_scan(thin_scan, CONFIG).pixels, averaged.pixels)


def test_padding_does_not_shift_the_slabs(thin_scan):
    padded = build_scan(np.pad(thin_scan.hu, ((3, 2), (0, 0), (0, 0)), constant_values=-1024), (1.25, 1, 1))
    config = replace(CONFIG, max_noise_hu=None)
    result, expected = preprocess_validated(padded, config), preprocess_validated(thin_scan, config)
    assert result.slab_of_slice.tolist() == [-1] * 3 + expected.slab_of_slice.tolist() + [-1] * 2
    np.testing.assert_allclose(result.boxes, expected.boxes, atol=0.5)


@pytest.mark.parametrize("rows", [slice(None), slice(110, None)])
def test_damaged_thin_slice_does_not_darken_its_slab(thin_scan, rows):
    hu = thin_scan.hu.copy()
    hu[21, rows] = -1024
    brightness = preprocess_validated(replace(thin_scan, hu=hu)).pixels[5, 0, 170:240, 100:220].mean()
    assert brightness == pytest.approx(preprocess_validated(thin_scan).pixels[5, 0, 170:240, 100:220].mean(), abs=3)


def test_raster_images_cannot_supply_other_windows(scan):
    config = replace(CONFIG, windows=(Window("brain", 40, 80), Window("bone", 600, 2800)))
    with pytest.raises(ScanError, match="brain, bone windows"):
        preprocess_scan(convert_to_raster(scan, 40, 100), config)


def test_thread_count_does_not_change_the_pixels(positive_scan, monkeypatch):
    outputs = []
    for thread_count in ("1", "3"):
        monkeypatch.setenv(THREADS_VARIABLE, thread_count)
        outputs.append(preprocess_scan(replace(positive_scan), CONFIG).pixels)
    assert np.array_equal(*outputs)


def test_progress_callback_can_cancel(positive_scan):
    def cancel(completed_count, total_count):
        raise CancelledError

    with pytest.raises(CancelledError):
        preprocess_scan(positive_scan, CONFIG, cancel)
