"""Every form of a scan loads as the clean scan."""

import pickle

import numpy as np
import openjpeg
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from napari_dgpmil.scans import Scan, ScanError, find_scans, is_scan_path, load_scan
from support.phantom import build_datasets, select_slices, write_dicom_series, write_nifti
from support.scan_forms import FORMS, build_clean_scan, save_datasets, store_pixels, write_raster_images

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


@pytest.fixture(scope="module")
def clean_scan(positive_scan):
    return build_clean_scan(positive_scan)


@pytest.mark.parametrize("form", FORMS)
def test_form_loads_as_the_clean_scan(clean_scan, tmp_path, form):
    path = FORMS[form](clean_scan, tmp_path)
    (reference,) = pickle.loads(pickle.dumps(find_scans(path)))
    scan = pickle.loads(pickle.dumps(reference.load()))
    assert is_scan_path(path)
    assert (reference.name, reference.header, reference.slice_count) == (scan.name, scan.header, 4)
    assert scan.hu.dtype == np.float32 and scan.hu.flags.c_contiguous
    np.testing.assert_array_equal(scan.hu, clean_scan.hu)
    np.testing.assert_allclose(scan.geometry.axes, clean_scan.geometry.axes, atol=1e-3)
    np.testing.assert_allclose(scan.geometry.origins_mm, clean_scan.geometry.origins_mm, atol=0.02)
    np.testing.assert_allclose(scan.geometry.spacing_mm, clean_scan.geometry.spacing_mm, atol=1e-4)
    assert scan.cautions == () and scan.geometry.oriented and scan.is_calibrated


@pytest.mark.parametrize("bit_count", [12, 13, 16])
def test_negative_values_in_unsigned_pixels_are_unwrapped(clean_scan, tmp_path, bit_count):
    datasets = build_datasets(clean_scan)
    for dataset in datasets:
        store_pixels(dataset, (dataset.pixel_array.astype(int) % 2**bit_count).astype(np.uint16), bit_count=bit_count)
    scan = load_scan(save_datasets(datasets, tmp_path))
    np.testing.assert_array_equal(scan.hu, clean_scan.hu)
    assert str(2**bit_count) in scan.cautions[0]


@pytest.mark.parametrize("bits_stored", [13, 16])
def test_signed_jpeg_2000_with_an_unsigned_header_keeps_its_sign(clean_scan, tmp_path, bits_stored):
    datasets = build_datasets(clean_scan)
    for dataset in datasets:
        dataset.PixelData = encapsulate([openjpeg.encode(dataset.pixel_array, bits_stored=13)])
        dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
        dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
        dataset.update({"PixelRepresentation": 0, "BitsStored": bits_stored, "HighBit": bits_stored - 1})
    np.testing.assert_array_equal(load_scan(save_datasets(datasets, tmp_path)).hu, clean_scan.hu)


@pytest.mark.parametrize("form", ["use_decimal_commas", "store_pixel_spacing_as_text", "deflated", "no_preamble"])
def test_the_source_header_has_usable_values_and_no_pixels(clean_scan, tmp_path, form):
    header = load_scan(FORMS[form](clean_scan, tmp_path)).source.slices[1].header
    assert list(header.PixelSpacing) == [2, 2] and header.InstanceNumber == 2 and "PixelData" not in header


def test_frames_of_an_enhanced_image_are_numbered_and_share_a_header(clean_scan, tmp_path):
    slices = load_scan(FORMS["enhanced"](clean_scan, tmp_path)).source.slices
    assert [image.frame_number for image in slices] == [4, 3, 2, 1]
    assert slices[0].header is slices[3].header


@pytest.mark.parametrize(
    "keywords",
    [
        ("ImagePositionPatient",),
        ("ImagePositionPatient", "ImageOrientationPatient", "StudyInstanceUID", "SeriesInstanceUID", "Modality"),
        ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"),
    ],
)
def test_a_lone_slice_needs_no_position(clean_scan, tmp_path, keywords):
    (dataset,) = build_datasets(select_slices(clean_scan, [1]), ImageType=["DERIVED", "PRIMARY"])
    for keyword in keywords:
        del dataset[keyword]
    scan = load_scan(save_datasets([dataset], tmp_path))
    np.testing.assert_array_equal(scan.hu, clean_scan.hu[1:2])
    assert "no side is named" in scan.cautions[0]
    assert scan.geometry is None if "PixelSpacing" in keywords else scan.is_calibrated and not scan.geometry.oriented


def test_identifiers_are_kept_apart_from_the_header(clean_scan, tmp_path):
    attributes = {"AccessionNumber": "A77", "ConvolutionKernel": "H31s", "ContrastBolusVolume": 80}
    (reference,) = find_scans(write_dicom_series(clean_scan, tmp_path, "P-42", **attributes))
    scan = reference.load()
    assert scan.identifiers.items() >= {"PatientID": "P-42", "StudyDate": "20240101", "AccessionNumber": "A77"}.items()
    assert scan.header.items() >= {"Manufacturer": "Phantom", "ConvolutionKernel": "H31s"}.items()
    assert float(scan.header["ContrastBolusVolume"]) == 80
    assert not any(text in repr((reference, scan)) for text in ("P-42", "A77", "Secret"))


def test_equal_bytes_are_decoded_in_the_character_set_of_each_file(clean_scan, tmp_path):
    for character_set, description in [("ISO_IR 100", "Äî"), ("ISO_IR 144", "Фю")]:
        attributes = {"SpecificCharacterSet": character_set, "SeriesDescription": description}
        directory = write_dicom_series(clean_scan, tmp_path / character_set, **attributes)
        assert b"\xc4\xee" in (directory / "000.dcm").read_bytes()[:2000]
        assert load_scan(directory).header["SeriesDescription"] == description


def test_raster_images_load_in_natural_order_and_only_with_a_window(positive_scan, tmp_path):
    scan = select_slices(positive_scan, slice(6, 18))
    write_raster_images(scan, tmp_path)
    with pytest.raises(ScanError, match="--picture-window brain"):
        load_scan(tmp_path)
    loaded = load_scan(tmp_path, "brain")
    np.testing.assert_allclose(loaded.hu, scan.hu.clip(-10, 90), atol=0.2)
    assert loaded.geometry is None and is_scan_path(tmp_path, include_raster_images=True) and not is_scan_path(tmp_path)


def test_content_id_and_patient_key_equal_those_of_version_0_1(clean_scan, tmp_path):
    """Stored reviews are keyed by these hashes. The expected values were computed by commit 191e9af."""
    ramp = np.arange(3 * 20 * 24).reshape(3, 20, 24) * 37 % 5000 - 2000
    scan = Scan(ramp.astype(np.float32), "", select_slices(clean_scan, slice(3)).geometry)
    directories = {
        "plain": write_dicom_series(scan, tmp_path / "plain"),
        "rescaled": write_dicom_series(scan, tmp_path / "rescaled", RescaleSlope=0.7, RescaleIntercept=-10.5),
        "prone": write_dicom_series(scan, tmp_path / "prone", ImageOrientationPatient=[-1, 0, 0, 0, -1, 0]),
        "nifti": write_nifti(scan, tmp_path / "head.nii"),
        "raster": write_raster_images(scan, tmp_path / "raster"),
    }
    assert {name: load_scan(path, "brain").content_id for name, path in directories.items()} == {
        "plain": "a8ecdb20f37f0949f8455c46f4a3cfde",
        "rescaled": "43ee0a26f408f586e1b14b82cccbc84d",
        "prone": "71a59a3e825a13d5275fc4c53ada9fe7",
        "nifti": "a8ecdb20f37f0949f8455c46f4a3cfde",
        "raster": "aa2450f3bc9a4ef13986b45629779664",
    }
    assert find_scans(directories["plain"])[0].patient_key == "982c1f66f2b352db"
