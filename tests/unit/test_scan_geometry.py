"""Slice order, sides and positions survive every way of storing a scan, and come back in its exports."""

import gzip
from dataclasses import replace
from itertools import permutations, product

import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from napari_dgpmil.scans import Geometry, Scan, ScanError, encode_nifti, find_gaps, load_mask, load_scan
from support.phantom import build_datasets, build_nifti_image, write_dicom_series, write_nifti
from support.scan_forms import FORMS, build_clean_scan, reorient_dataset, save_datasets

MARKER_INDEX, MARKER_HU = (1, 30, 90), 9000  # anterior, on the patient's left


@pytest.fixture(scope="module")
def marked_scan(positive_scan):
    scan = build_clean_scan(positive_scan)
    scan.hu[MARKER_INDEX] = MARKER_HU
    return scan


def build_geometry(steps_mm, axes=((0, 1, 0), (1, 0, 0)), **fields):
    origins_mm = np.outer(np.cumsum([0, *steps_mm]), [0, 0, 1]) + np.array([-4, 7, -30])
    return Geometry(origins_mm, np.array(axes, float), (0.5, 0.7), **fields)


def decode_nifti(content):
    return nibabel.Nifti1Image.from_bytes(gzip.decompress(content))


def compute_centroid_lps(image):
    return nibabel.affines.apply_affine(image.affine, np.argwhere(image.dataobj).mean(axis=0)) * [-1, -1, 1]


def compute_position_lps(scan, index):
    geometry = scan.geometry
    return geometry.origins_mm[index[0]] + (np.array(index[1:]) * geometry.spacing_mm) @ geometry.axes


@given(
    steps_mm=st.lists(st.floats(1, 9), min_size=1, max_size=2),
    angles=st.tuples(*[st.floats(-25, 25)] * 3),
    storage=st.tuples(*[st.booleans()] * 3),
    rng=st.randoms(),
)
def test_any_dicom_storage_gives_the_same_scan_and_inverts(tmp_path_factory, steps_mm, angles, storage, rng):
    geometry = build_geometry(steps_mm, Rotation.from_euler("xyz", angles, degrees=True).apply(np.eye(3)[[1, 0]]))
    hu = np.arange(len(geometry.origins_mm) * 48, dtype=np.float32).reshape(-1, 6, 8) + 1
    datasets = build_datasets(Scan(hu, "", geometry))
    for dataset in datasets:
        reorient_dataset(dataset, *storage)
    directory = save_datasets(rng.sample(datasets, len(datasets)), tmp_path_factory.mktemp("stored"))
    scan = load_scan(directory)
    np.testing.assert_array_equal(scan.hu, hu)
    np.testing.assert_allclose(scan.geometry.origins_mm, geometry.origins_mm, atol=1e-3)
    np.testing.assert_allclose(scan.geometry.axes, geometry.axes, atol=1e-4)
    assert scan.geometry.spacing_mm == (0.5, 0.7)
    np.testing.assert_array_equal(scan.source.reorientation.invert(hu), [dataset.pixel_array for dataset in datasets])


def test_all_48_nifti_axis_orders_keep_a_marker_on_its_side(marked_scan, tmp_path):
    reference_scan = load_scan(write_dicom_series(marked_scan, tmp_path / "dicom"))
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        stored = build_nifti_image(marked_scan).as_reoriented(np.c_[order, signs])
        stored.to_filename(tmp_path / "head.nii")
        scan = load_scan(tmp_path / "head.nii")
        np.testing.assert_array_equal(scan.hu, marked_scan.hu)
        (tmp_path / "mask.nii.gz").write_bytes(content := encode_nifti(scan, scan.hu == MARKER_HU))
        np.testing.assert_array_equal(decode_nifti(content).dataobj, np.equal(stored.dataobj, MARKER_HU))
        np.testing.assert_allclose(decode_nifti(content).affine, stored.affine, atol=1e-4)
        np.testing.assert_array_equal(load_mask(tmp_path / "mask.nii.gz", reference_scan), scan.hu == MARKER_HU)


@pytest.mark.parametrize("form", ["store_prone", "store_feet_first", "store_decubitus", "enhanced", "nrrd", "mha"])
def test_an_exported_marker_lies_at_its_position_on_the_stored_grid(marked_scan, tmp_path, form):
    scan = load_scan(FORMS[form](marked_scan, tmp_path))
    mask = scan.hu == MARKER_HU
    (tmp_path / "mask.nii.gz").write_bytes(content := encode_nifti(scan, mask, "edited"))
    image = decode_nifti(content)
    np.testing.assert_allclose(compute_centroid_lps(image), compute_position_lps(marked_scan, MARKER_INDEX), atol=0.01)
    assert image.header["descrip"] == b"edited" and image.header["sform_code"] == image.header["qform_code"] == 1
    np.testing.assert_array_equal(load_mask(tmp_path / "mask.nii.gz", scan), mask)
    if form.startswith("store_"):
        stored = pydicom.dcmread(tmp_path / "edited" / "001.dcm").pixel_array
        np.testing.assert_array_equal(image.dataobj[:, :, 1].T, stored == MARKER_HU)


@pytest.mark.parametrize("slice_index", range(4))
def test_uneven_tilted_slices_are_exported_at_their_positions(marked_scan, tmp_path, slice_index):
    origins_mm = marked_scan.geometry.origins_mm[0] + np.outer([0, 4, 5.1, 10], [0, 0, 1])
    scan = replace(marked_scan, geometry=replace(marked_scan.geometry, origins_mm=origins_mm))
    mask = np.zeros(scan.hu.shape, np.uint8)
    mask[slice_index, 30, 90] = 3
    (tmp_path / "mask.nii.gz").write_bytes(content := encode_nifti(scan, mask))
    expected = compute_position_lps(scan, (slice_index, 30, 90))
    np.testing.assert_allclose(compute_centroid_lps(decode_nifti(content)), expected, atol=1.2)
    np.testing.assert_array_equal(load_mask(tmp_path / "mask.nii.gz", scan), mask)


def test_a_scan_without_geometry_exports_no_orientation(marked_scan, tmp_path):
    scan, mask = Scan(marked_scan.hu, ""), marked_scan.hu == MARKER_HU
    (tmp_path / "mask.nii.gz").write_bytes(content := encode_nifti(scan, mask))
    header = decode_nifti(content).header
    assert header["sform_code"] == header["qform_code"] == 0 and header.get_xyzt_units()[0] == "unknown"
    np.testing.assert_array_equal(load_mask(tmp_path / "mask.nii.gz", scan), mask)


@pytest.mark.parametrize("change", ["shape", "origin", "spacing"])
def test_a_mask_on_another_grid_is_rejected(marked_scan, tmp_path, change):
    geometry = marked_scan.geometry
    other_scan = {
        "shape": replace(marked_scan, hu=marked_scan.hu[:, 1:]),
        "origin": replace(
            marked_scan, geometry=replace(geometry, origins_mm=geometry.origins_mm + np.array([0, 0, 5]))
        ),
        "spacing": replace(marked_scan, geometry=replace(geometry, spacing_mm=(1, 1))),
    }[change]
    with pytest.raises(ScanError, match="is not that of the scan"):
        load_mask(write_nifti(other_scan, tmp_path / "mask.nii"), marked_scan)


@pytest.mark.parametrize(
    ("plane", "axes"), [("coronal", [(0, 0, -1), (1, 0, 0)]), ("sagittal", [(0, 0, -1), (0, 1, 0)])]
)
def test_other_planes_are_rejected_by_name(marked_scan, tmp_path, plane, axes):
    scan = replace(marked_scan, geometry=Geometry(np.outer(range(4), 5 * np.cross(*axes)), np.array(axes), (2, 2)))
    for path in (write_dicom_series(scan, tmp_path / "dicom"), write_nifti(scan, tmp_path / "head.nii")):
        with pytest.raises(ScanError, match=f"slices are {plane}"):
            load_scan(path)


@pytest.mark.parametrize(
    ("steps_mm", "thickness_mm", "expected"),
    [
        ([5, 5, 5, 15, 5, 5], None, [(3, 10)]),
        ([2.5, 2.5, 2.5, 5, 5, 5], None, []),
        ([1.25] * 4, 0.625, []),
        ([10, 10], 0.625, [(0, 9.38), (1, 9.38)]),
    ],
)
def test_gaps_are_found(steps_mm, thickness_mm, expected):
    assert find_gaps(build_geometry(steps_mm, thickness_mm=thickness_mm)) == expected
