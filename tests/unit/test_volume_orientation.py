"""A missing, default or contradicted affine is replaced from the anatomy, and then names no side."""

import gzip
from itertools import permutations

import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy import ndimage

from napari_dgpmil.scans import ScanError, encode_nifti, load_scan, scan_from_array, to_scan
from support.phantom import LPS_TO_RAS, build_nifti_image, select_slices, write_dicom_series
from support.scan_forms import FORMS, build_simpleitk_image, downsample_scan, run_command, tilt_scan


@pytest.fixture(scope="module")
def scan(positive_scan):
    """(28, 224, 224) in voxels of 5 × 1 × 1 mm."""
    return downsample_scan(positive_scan, 2)


def load_voxels(voxels, affine, directory, image_class=nibabel.Nifti1Image, name="head.nii"):
    image_class(voxels.astype(np.int16), affine).to_filename(directory / name)
    return load_scan(directory / name)


def assert_upright(actual, expected):
    """The sides cannot be recovered from the anatomy, so a mirror image is upright too."""
    assert np.array_equal(actual.hu, expected.hu) or np.array_equal(actual.hu[:, :, ::-1], expected.hu)


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize(
    ("affine", "defect"), [(np.eye(4), "identity affine"), (LPS_TO_RAS, "identity affine"), (None, "no orientation")]
)
def test_a_default_affine_gives_an_upright_scan_without_measurements(scan, tmp_path, order, affine, defect):
    stored = scan.hu.transpose(order)
    loaded = load_voxels(stored, affine, tmp_path)
    assert_upright(loaded, scan)
    assert not loaded.geometry.oriented and not loaded.is_calibrated and defect in loaded.cautions[0]
    assert loaded.geometry.spacing_mm == pytest.approx((1, 1), abs=0.1)
    exported = nibabel.Nifti1Image.from_bytes(gzip.decompress(encode_nifti(loaded, loaded.hu > 60)))
    np.testing.assert_array_equal(exported.dataobj, stored > 60)


@pytest.mark.parametrize(
    ("change", "is_calibrated"),
    [
        (lambda voxels: voxels[:, ::-1], True),
        (lambda voxels: voxels[::-1, ::-1], True),
        (lambda voxels: voxels[:, :, ::-1], True),
        (lambda voxels: voxels.transpose(1, 0, 2), True),
        (lambda voxels: voxels.T, False),
    ],
    ids=["posterior first", "rotated", "superior first", "transposed", "slices first"],
)
def test_an_affine_that_contradicts_the_anatomy_is_unknown(scan, tmp_path, change, is_calibrated):
    loaded = load_voxels(change(scan.hu.T), build_nifti_image(scan).affine, tmp_path)
    assert_upright(loaded, scan)
    assert not loaded.geometry.oriented and loaded.is_calibrated == is_calibrated
    assert "contradicts the anatomy" in loaded.cautions[0]


@pytest.mark.parametrize("indices", [slice(None), slice(10), slice(9, 19), slice(16, None)])
@pytest.mark.parametrize("window", [(-1024, 3071), (0, 100)])
def test_a_correct_affine_is_kept_for_any_part_of_the_head(scan, tmp_path, indices, window):
    part = select_slices(scan, indices)
    loaded = load_voxels(part.hu.T.clip(*window), build_nifti_image(part).affine, tmp_path)
    np.testing.assert_array_equal(loaded.hu, part.hu.clip(*window))
    assert loaded.geometry.oriented and loaded.is_calibrated and loaded.cautions == ()


def test_unit_spacing_is_trusted_only_if_the_head_fits_and_the_affine_is_not_the_identity(scan, tmp_path):
    voxels = np.repeat(scan.hu, 5, axis=0).T
    loaded = load_voxels(voxels, LPS_TO_RAS, tmp_path)
    assert loaded.geometry.oriented and loaded.is_calibrated and loaded.cautions == ()
    loaded = load_voxels(voxels, np.eye(4), tmp_path)
    assert not loaded.geometry.oriented and not loaded.is_calibrated and loaded.geometry.spacing_mm == (1, 1)


def test_analyze_keeps_its_voxel_size_and_names_no_side(scan, tmp_path):
    loaded = load_voxels(scan.hu.T, build_nifti_image(scan).affine, tmp_path, nibabel.AnalyzeImage, "head.hdr")
    assert_upright(loaded, scan)
    assert loaded.is_calibrated and not loaded.geometry.oriented
    assert (*np.diff(loaded.geometry.positions_mm[:2]), *loaded.geometry.spacing_mm) == (5, 1, 1)


def test_a_default_affine_with_no_clear_slice_axis_is_rejected(tmp_path):
    ellipsoid = np.linalg.norm(np.indices((70, 80, 90)).T / [35, 40, 45] - 1, axis=-1) < 0.9
    with pytest.raises(ScanError, match=r"identity affine.*which axis"):
        load_voxels(np.where(ellipsoid, 30, -1000), np.eye(4), tmp_path)


def test_coronal_slices_with_a_default_affine_are_rejected(scan, tmp_path):
    coronal_slices = ndimage.zoom(scan.hu[:, ::6], (8, 1, 1), order=0).transpose(2, 0, 1)
    with pytest.raises(ScanError, match=r"identity affine.*not axial"):
        load_voxels(coronal_slices, np.eye(4), tmp_path)


def test_the_tilted_sform_of_dcm2niix_gives_the_dicom_geometry(scan, tmp_path):
    tilted = tilt_scan(select_slices(scan, slice(10, 14)), -15)
    directory = write_dicom_series(tilted, tmp_path / "dicom", GantryDetectorTilt=15)
    run_command("dcm2niix", "-z", "n", "-f", "head", "-o", tmp_path, directory)
    loaded, stated = load_scan(tmp_path / "head.nii"), nibabel.load(tmp_path / "head.nii")
    assert loaded.content_id == tilted.content_id
    np.testing.assert_allclose(loaded.geometry.spacing_mm, (1, 1), atol=1e-3)
    np.testing.assert_allclose(loaded.geometry.axes, tilted.geometry.axes, atol=1e-3)
    np.testing.assert_allclose(loaded.geometry.origins_mm, tilted.geometry.origins_mm, atol=0.05)
    exported = nibabel.Nifti1Image.from_bytes(gzip.decompress(encode_nifti(loaded, loaded.hu > 60)))
    np.testing.assert_allclose(
        [exported.get_sform(), exported.get_qform()], [stated.get_sform(), stated.get_qform()], atol=1e-4
    )


def test_a_qform_with_other_sides_than_the_sform_gives_a_caution(scan):
    image = build_nifti_image(scan)
    image.header.set_qform(np.diag([-1, 1, 1, 1]) @ image.affine, 1)
    loaded = to_scan(image)
    assert loaded.content_id == scan.content_id and "disagree about left and right" in loaded.cautions[0]


@pytest.mark.parametrize("source", ["nibabel", "nibabel file", "mgh", "simpleitk"])
def test_an_image_object_gives_the_scan_of_its_file(scan, tmp_path, source):
    tilted = tilt_scan(select_slices(scan, slice(10, 14)), 10)
    image = build_nifti_image(tilted)
    loaded = to_scan(
        {
            "nibabel": lambda: image.as_reoriented([[2, -1], [1, -1], [0, 1]]),
            "nibabel file": lambda: nibabel.load(FORMS["nifti_2_gzip"](tilted, tmp_path)),
            "mgh": lambda: nibabel.MGHImage(image.dataobj, image.affine),
            "simpleitk": lambda: build_simpleitk_image(tilted),
        }[source]()
    )
    assert loaded.content_id == tilted.content_id and loaded.geometry.oriented and not loaded.hu.flags.writeable
    np.testing.assert_allclose(loaded.geometry.origins_mm, tilted.geometry.origins_mm, atol=1e-3)


def test_a_simpleitk_image_from_a_bare_array_has_no_measurements(scan):
    loaded = to_scan(SimpleITK.GetImageFromArray(scan.hu))
    assert loaded.content_id == scan.content_id and not loaded.is_calibrated and not loaded.geometry.oriented


@pytest.mark.parametrize("source", [np.zeros((2, 8, 8)), None, ["head"], 3])
def test_another_type_is_told_what_to_pass(source):
    with pytest.raises(TypeError, match="scan_from_array"):
        to_scan(source)


def test_an_array_is_copied_and_names_sides_only_on_request(scan):
    hu = scan.hu.copy()
    loaded = scan_from_array(hu, spacing_mm=(5, 1, 1))
    hu[:] = 0
    assert loaded.content_id == scan.content_id and loaded.cautions == ()
    assert loaded.is_calibrated and not loaded.geometry.oriented
    np.testing.assert_allclose(loaded.geometry.positions_mm, scan.geometry.positions_mm)
    assert scan_from_array(scan.hu, (5, 1, 1), oriented=True).geometry.oriented
    assert scan_from_array(scan.hu[14].tolist()).hu.shape == (1, 224, 224)


def test_an_array_that_is_not_upright_keeps_its_axes_with_a_caution(scan):
    loaded = scan_from_array(scan.hu[:, ::-1], (5, 1, 1), oriented=True)
    np.testing.assert_array_equal(loaded.hu, scan.hu[:, ::-1])
    assert not loaded.geometry.oriented and "face in row 0" in loaded.cautions[0]


@pytest.mark.parametrize(
    ("change", "spacing_mm", "cause"),
    [
        (lambda hu: hu.T, None, "transpose it"),
        (lambda hu: np.repeat(hu, 5, axis=0).T, (1, 1, 1), "transpose it"),
        (lambda hu: hu[None], None, r"shape is \(1, 28"),
        (lambda hu: hu[:0], None, "invalid"),
        (lambda hu: np.where(hu > 1000, np.nan, hu), None, "NaN"),
        (lambda hu: hu.clip(0, 255).astype(np.uint8), None, "picture_window"),
        (lambda hu: hu, (1, 1, 5), "in the order"),
        (lambda hu: hu, (1, 1), "three distances"),
        (lambda hu: hu, (0, 1, 1), "outside the range"),
        (lambda hu: np.broadcast_to(hu[0, 0, 0], (9000, 512, 512)), None, "exceeds the limit"),
    ],
)
def test_a_bad_array_names_its_cause(scan, change, spacing_mm, cause):
    with pytest.raises(ScanError, match=cause):
        scan_from_array(change(scan.hu), spacing_mm)


@pytest.mark.parametrize("hu", ["head/", None, np.zeros((2, 8, 8), bool), np.zeros((2, 8, 8), complex)])
def test_values_that_are_not_real_numbers_are_a_type_error(hu):
    with pytest.raises(TypeError, match="real numbers"):
        scan_from_array(hu)
