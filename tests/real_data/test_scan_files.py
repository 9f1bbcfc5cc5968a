"""The reader on real scanners' files."""

import hashlib
import pickle

import nibabel
import numpy as np
import pydicom
import pytest

from napari_dgpmil.scans import ScanError, ScanType, find_gaps, find_scans, load_scan, to_scan
from napari_dgpmil_samples import DOWNLOADS
from napari_dgpmil_samples.downloads import read_registry
from support.scan_forms import downsample_scan, run_command

LOSSLESS_SYNTAXES = [
    "BigEndianExplicit",
    "DeflatedExplicitVRLittleEndian",
    "JPEG2000LosslessOnly",
    "JPEGLSLossless",
    "JPEGProcess14",
    "JPEGProcess14SV1",
    "LittleEndianImplicit",
    "RLELossless",
]
HEADS = {  # name -> slice count, tilt in degrees, content_id computed by commit 191e9af
    "rsna-bleed": (36, 8, "81ebc75a44197d0a33e9f10afc926ae9"),
    "cq500-ct0-5mm": (30, 9, "23329700b0d77ac3e060b46e255835b4"),
    "ge-tilted": (28, 18.5, "8cba9dd6762db47fb4243803ad175088"),
    "cq500-ct3-thin": (120, 18, "0b0afe7b951a7fca53319b37f796ce67"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HEADS)
def test_a_real_head_loads_in_order_and_its_orientation_can_be_recovered(data_directory, name):
    scan, (slice_count, tilt, content_id) = load_scan(data_directory / "heads" / name), HEADS[name]
    assert scan.hu.shape == (slice_count, 512, 512) and scan.content_id == content_id
    assert np.degrees(np.arcsin(-scan.geometry.axes[0, 2])) == pytest.approx(tilt, abs=0.1)
    assert (np.diff(scan.geometry.positions_mm) > 1).all() and find_gaps(scan.geometry) == [] and scan.cautions == ()
    positions = [image.header.ImagePositionPatient for image in scan.source.slices]
    np.testing.assert_allclose(scan.geometry.origins_mm, positions)
    hu = downsample_scan(scan, 2).hu
    for stored in (hu, hu.T, hu[::-1].transpose(1, 2, 0)):
        recovered = to_scan(nibabel.Nifti1Image(stored, np.eye(4))).hu
        assert np.array_equal(recovered, hu) or np.array_equal(recovered[:, :, ::-1], hu)


def test_the_sform_of_dcm2niix_gives_the_dicom_geometry(data_directory, tmp_path):
    directory = data_directory / "heads/cq500-ct0-5mm"
    run_command("dcm2niix", "-z", "n", "-f", "head", "-o", tmp_path, directory)
    scan, expected = load_scan(tmp_path / "head.nii"), load_scan(directory)
    assert scan.content_id == expected.content_id and scan.cautions == ()
    np.testing.assert_allclose(scan.geometry.spacing_mm, expected.geometry.spacing_mm, atol=1e-4)
    np.testing.assert_allclose(scan.geometry.origins_mm, expected.geometry.origins_mm, atol=0.05)


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES)
def test_lossless_syntaxes_hold_equal_pixels(data_directory, syntax):
    scan = load_scan(data_directory / f"formats/syntaxes/{syntax}.dcm")
    expected = pydicom.dcmread(data_directory / "formats/syntaxes/LittleEndianExplicit.dcm").pixel_array - 1024.0
    np.testing.assert_array_equal(scan.hu[0], expected)
    assert scan.cautions == ()


@pytest.mark.parametrize("syntax", ["JPEG2000", "JPEGLSLossy", "JPEGProcess1", "JPEGProcess2_4"])
def test_lossy_syntaxes_load_with_a_caution(data_directory, syntax):
    scan = load_scan(data_directory / f"formats/syntaxes/{syntax}.dcm")
    expected = load_scan(data_directory / "formats/syntaxes/LittleEndianExplicit.dcm").hu
    quantization_hu = scan.source.slices[0].header.RescaleSlope  # 32 in the 8-bit file
    assert np.median(np.abs(scan.hu - expected)[expected > -500]) < max(15, quantization_hu)
    assert "lossy" in scan.cautions[0]


def test_an_unsupported_syntax_is_named(data_directory):
    with pytest.raises(ScanError, match=r"JPEGProcess6_8\.dcm.*JPEG Spectral Selection"):
        load_scan(data_directory / "formats/syntaxes/JPEGProcess6_8.dcm")


def test_an_enhanced_perfusion_map_reports_its_frame_type_and_contrast(data_directory):
    scan = load_scan(data_directory / "formats/enhanced-ct.dcm")
    stored = pydicom.dcmread(data_directory / "formats/enhanced-ct.dcm").pixel_array
    np.testing.assert_array_equal(scan.source.reorientation.invert(scan.hu), stored - 1024.0)
    expected = {
        "ImageType": "DERIVED\\PRIMARY\\PERFUSION\\RCBF",
        "RescaleType": "US",
        "ContrastBolusAgent": "Iohexol",
        "ContrastBolusRoute": "Intravenous route",
        "ContrastBolusVolume": "150",
    }
    assert scan.header.items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("mr", "modality MR"), ("ultrasound.dcm", "ultrasound"), ("philips-extras/S4010", "dose reports")],
)
def test_other_images_are_listed_with_their_cause(data_directory, name, cause):
    (reference,) = find_scans(data_directory / "formats" / name)
    assert reference.scan_type is ScanType.NOT_CT and cause in reference.error_message


def test_the_flat_rsna_directory_is_grouped_by_series(data_directory):
    references = find_scans(directory := data_directory / "rsna/stage_2_train")
    assert sorted(path for reference in references for path in reference.files) == sorted(directory.iterdir())
    assert len({reference.name for reference in references}) == len(references) == 52
    longest = max(references, key=lambda reference: reference.slice_count)
    assert longest.slice_count == 36 and len(pickle.dumps(longest)) < 250 * 36


def test_jpeg_masks_beside_the_slices_are_left_out(data_directory):
    for reference in find_scans(data_directory / "ct-ich/Patients_CT", "brain"):
        assert [path.name for path in reference.files] == [f"{index + 1}.jpg" for index in range(reference.slice_count)]


@pytest.mark.parametrize("name", DOWNLOADS)
def test_the_sample_registry_has_the_hashes_of_the_real_files(data_directory, name):
    paths = (data_directory / "heads" / name).iterdir()
    assert read_registry(name) == {
        f"{name}/{path.name}": f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}" for path in paths
    }
