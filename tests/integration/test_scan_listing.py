"""find_scans lists every scan and every file that could be one, and nothing else."""

from concurrent.futures import CancelledError
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from napari_dgpmil.scans import ScanError, ScanType, encode_nifti, find_scans, load_scan
from support.phantom import (
    build_datasets,
    build_nifti_image,
    format_decimals,
    select_slices,
    write_dicom_series,
    write_nifti,
)
from support.scan_forms import FORMS, downsample_scan, save_datasets, store_pixels, write_raster_images, write_tar


@pytest.fixture(scope="module")
def scan(positive_scan):
    return downsample_scan(select_slices(positive_scan, slice(8, 20)), 4)


def get_slice_counts(path):
    references = find_scans(path)
    assert [reference.error_message for reference in references] == [None] * len(references)
    return sorted(reference.slice_count for reference in references)


def build_second_pass(scan, offset_mm, indices=slice(None)):
    """Return datasets of the same series as `build_datasets(scan)`, moved along z and with other pixels."""
    datasets = build_datasets(scan)[indices]
    for dataset in datasets:
        dataset.ImagePositionPatient = format_decimals(np.add(dataset.ImagePositionPatient, [0, 0, offset_mm]))
        store_pixels(dataset, dataset.pixel_array + 1)
    return datasets


def test_each_patient_of_a_mixed_cohort_has_a_reference(scan, tmp_path):
    cohort = tmp_path / "cohort"
    write_dicom_series(scan, cohort / "1")
    write_raster_images(scan, cohort / "2", "{}.jpg")
    write_dicom_series(scan, cohort / "3", "ID-3", Modality="MR", SOPClassUID=uid.MRImageStorage)
    write_dicom_series(select_slices(scan, [0]), cohort / "4", "ID-4", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_tar(replace(scan, hu=scan.hu + 1), tmp_path).rename(cohort / "5.tar.gz")
    FORMS["nrrd"](scan, cohort).rename(cohort / "6.nrrd")
    (cohort / "7.7z").write_bytes(b"7z\xbc\xaf\x27\x1c" + bytes(99))
    (cohort / "8.img").write_bytes(scan.hu.tobytes())
    (cohort / "9").mkdir()
    (cohort / "9" / "IM0001").write_bytes(bytes(5000))
    (cohort / "10.nii.gz").write_text("version https://git-lfs.github.com/spec/v1")
    (cohort / "11").symlink_to(tmp_path / "unmounted")
    write_raster_images(select_slices(scan, [0]), cohort, "12.png")
    (cohort / "labels.csv").write_text("path,label")
    expected = [
        (ScanType.DICOM, ""),
        (ScanType.RASTER, "--picture-window brain"),
        (ScanType.NOT_CT, "modality MR"),
        (ScanType.NOT_CT, "scout"),
        (ScanType.DICOM, ""),
        (ScanType.VOLUME, ""),
        (ScanType.UNSUPPORTED, "not supported"),
        (ScanType.UNSUPPORTED, "header file is missing"),
        (ScanType.UNREADABLE, "9/IM0001"),
        (ScanType.UNREADABLE, "not NIfTI"),
        (ScanType.UNREADABLE, "No such file"),
        (ScanType.RASTER, "--picture-window brain"),
    ]
    for number, (reference, (scan_type, cause)) in enumerate(zip(find_scans(cohort), expected, strict=True), start=1):
        assert reference.name.startswith(str(number)) and reference.scan_type is scan_type
        assert cause in reference.error_message if cause else reference.error_message is None


def test_load_scan_selects_the_only_ct_scan(scan, tmp_path):
    write_dicom_series(scan, tmp_path / "ct")
    write_dicom_series(scan, tmp_path / "mr", Modality="MR", SOPClassUID=uid.MRImageStorage)
    write_raster_images(scan, tmp_path / "jpeg", "{}.jpg")
    assert len(find_scans(tmp_path)) == 3 and load_scan(tmp_path).name == "ct: Series 2"
    write_nifti(scan, tmp_path / "copy.nii")
    with pytest.raises(ScanError, match=r"holds 4 scans(.|\n)*0: copy\.nii"):
        load_scan(tmp_path)
    assert load_scan(tmp_path, series=0).name == load_scan(tmp_path, series="copy.nii").name == "copy.nii"


def test_exports_are_not_scans_under_any_name(short_directory, tmp_path, dgpmil):
    dgpmil("detect", short_directory, "--report", tmp_path / "report")
    paths = sorted((tmp_path / "report").glob("*-*"))
    assert {"heat-map.nii.gz", "report.dcm"} <= {path.name.partition("-")[2] for path in paths}
    for index, path in enumerate(paths):
        path.rename(path.with_name(f"{index}{''.join(path.suffixes)}"))
    with pytest.raises(ScanError, match=r"no CT slices, only: .*heat maps"):
        find_scans(tmp_path / "report")


def test_masks_are_not_scans(scan, tmp_path):
    write_nifti(scan, tmp_path / "head.nii")
    labels, affine = np.digitize(scan.hu.T, [0, 50, 200]), build_nifti_image(scan).affine
    for name, voxels in {
        "a.nii.gz": labels.astype(np.uint8) * 85,
        "b.hdr": labels.astype(np.float32),
        "c.nii": np.zeros_like(labels, np.uint8),
        "d_seg.nii": np.zeros_like(labels, np.int16),
        "0a1b-heat-map.nii.gz": scan.hu.T.clip(0, 255).astype(np.uint8),  # as version 0.1 wrote it
    }.items():
        nibabel.save(nibabel.Nifti1Image(voxels, affine), tmp_path / name)
    (tmp_path / "e.nii.gz").write_bytes(encode_nifti(scan, np.random.default_rng(0).random(scan.hu.shape)))
    FORMS["nhdr"](replace(scan, hu=labels.T), tmp_path)
    assert [reference.name for reference in find_scans(tmp_path)] == ["head.nii"]


@pytest.mark.parametrize("limits", [(0, 80), (0, 0), (-1000, -1000)])
def test_clipped_and_blank_volumes_are_not_taken_for_masks(scan, tmp_path, limits):
    write_nifti(replace(scan, hu=scan.hu.clip(*limits)), tmp_path / "head.nii")
    assert get_slice_counts(tmp_path) == [12]


def test_a_raster_mask_needs_both_the_name_and_the_content(scan, tmp_path):
    write_raster_images(scan, tmp_path, "label_1_slice_{}.jpg")
    Image.fromarray((scan.hu[6] > 60).astype(np.uint8) * 255).save(tmp_path / "7_Seg.jpg")
    Image.new("L", scan.hu.shape[1:]).save(tmp_path / "vertex.jpg")
    slice_names = load_scan(tmp_path, "brain").slice_names
    assert len(slice_names) == 13 and "7_Seg.jpg" not in slice_names


def test_previews_named_like_a_scan_are_not_listed(scan, tmp_path):
    write_nifti(scan, tmp_path / "head.nii.gz")
    write_raster_images(select_slices(scan, [0]), tmp_path, "head.png")
    write_raster_images(scan, write_dicom_series(scan, tmp_path / "dicom"), "{:03}.jpg")
    assert get_slice_counts(tmp_path) == [12, 12]


def test_link_loops_hide_nothing(scan, tmp_path):
    write_dicom_series(scan, tmp_path / "patient")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "patient" / "099.dcm").symlink_to("099.dcm")
    (tmp_path / "patient" / "parent").symlink_to(tmp_path)
    assert get_slice_counts(tmp_path) == [12]


def test_an_empty_file_in_a_flat_directory_rejects_only_the_scan_with_a_gap(scan, tmp_path):
    for number in range(3):
        save_datasets(build_datasets(scan, f"ID-{number}", SeriesNumber=number), tmp_path, f"ID_{number}a{{}}.dcm")
    (tmp_path / "ID_1a5.dcm").write_bytes(b"")
    first, second, third = find_scans(tmp_path)
    assert "ID_1a5.dcm" in second.error_message
    assert "ID_1a5.dcm" in first.load().cautions[0] and third.error_message is None
    (tmp_path / "ID_1a5.dcm").rename(tmp_path / "ID_ff0.dcm")
    save_datasets(build_datasets(scan, "ID-1", SeriesNumber=1), tmp_path, "ID_1a{}.dcm")
    assert [reference.scan_type for reference in find_scans(tmp_path)] == [*[ScanType.DICOM] * 3, ScanType.UNREADABLE]


@pytest.mark.parametrize("attributes", [{}, {"SeriesNumber": None}, {"PatientID": ""}])
def test_slices_with_a_series_uid_each_are_joined(scan, tmp_path, attributes):
    datasets = build_datasets(scan, **attributes)
    for index, dataset in enumerate(datasets):
        dataset.StudyInstanceUID, dataset.SeriesInstanceUID = f"1.2.{index}", f"1.3.{index}"
    save_datasets(datasets, tmp_path / "backup")
    loaded = load_scan(save_datasets(datasets, tmp_path))
    assert loaded.content_id == scan.content_id and "SeriesInstanceUID" in loaded.cautions[0]
    assert "SeriesInstanceUID" not in loaded.identifiers
    del datasets[-1].RescaleIntercept
    with pytest.raises(ScanError, match=r"011\.dcm: RescaleIntercept"):
        load_scan(save_datasets(datasets, tmp_path / "corrupt"))


@pytest.mark.parametrize("keyword", ["PatientID", "StudyDate", "ImagePositionPatient"])
def test_unrelated_single_slices_stay_apart(scan, tmp_path, keyword):
    datasets = build_datasets(select_slices(scan, slice(4)))
    for index, dataset in enumerate(datasets):
        values = {"PatientID": f"P{index}", "StudyDate": f"2024010{index + 1}"}
        dataset.update({keyword: values.get(keyword, [index % 2 * 9, 0, 5 * index])})
        dataset.SeriesInstanceUID = f"1.3.{index}"
    assert get_slice_counts(save_datasets(datasets, tmp_path)) == [1] * 4


@pytest.mark.parametrize("offset_mm", [0, 2.5, 60])
@pytest.mark.parametrize("series_uid", ["", "1.2.3"])
def test_two_studies_are_never_merged(scan, tmp_path, offset_mm, series_uid):
    datasets = build_datasets(scan) + build_second_pass(scan, offset_mm)
    for index, dataset in enumerate(datasets):
        dataset.StudyInstanceUID, dataset.SeriesInstanceUID = f"1.2.{index // 12}", series_uid
    assert get_slice_counts(save_datasets(datasets, tmp_path)) == [12, 12]


@pytest.mark.parametrize("offset_mm", [0, 2.5])
@pytest.mark.parametrize("keyword", ["AcquisitionNumber", "InstanceNumber", "StudyTime", "ConvolutionKernel"])
def test_two_passes_are_split_by_an_attribute(scan, tmp_path, offset_mm, keyword):
    second_pass = build_second_pass(scan, offset_mm)
    for index, dataset in enumerate(second_pass):
        dataset.update({keyword: str(13 + index) if keyword == "InstanceNumber" else "13"})
    save_datasets(build_datasets(scan) + second_pass, tmp_path)
    assert get_slice_counts(tmp_path) == [12, 12]
    assert scan.content_id in {reference.load().content_id for reference in find_scans(tmp_path)}


@pytest.mark.parametrize(
    ("offset_mm", "indices", "thickness_mm"),
    [(2, slice(None), 5), (1, slice(None), None), (22, slice(6, None), 5), (17.5, slice(4, None), 5)],
)
def test_two_passes_are_split_by_their_positions(scan, tmp_path, offset_mm, indices, thickness_mm):
    datasets = build_datasets(scan) + build_second_pass(scan, offset_mm, indices)
    for dataset in datasets:
        dataset.SliceThickness = thickness_mm
        del dataset.AcquisitionNumber, dataset.InstanceNumber
    references = find_scans(save_datasets(datasets, tmp_path))
    assert len(references) == 2 and scan.content_id in {reference.load().content_id for reference in references}


def test_passes_that_nothing_tells_apart_are_rejected(scan, tmp_path):
    with pytest.raises(ScanError, match=r"000\.dcm and 012\.dcm have the same position"):
        load_scan(save_datasets(build_datasets(scan) + build_second_pass(scan, 0), tmp_path))


@pytest.mark.parametrize(
    ("steps_mm", "thickness_mm"),
    [
        ([2.5] * 11, 5),  # overlapping reconstruction
        ([1, 1, 1, 2, 1, 1, 2, 1, 1, 1, 1], 3),  # the same with missing slices
        ([2.5] * 6 + [5] * 5, None),  # thinner slices through the posterior fossa
        ([4.2] * 5 + [1.1] + [7] * 5, 4),  # a short step between two blocks
        ([0.6, 0.7] * 5 + [0.6], 1.25),  # rounded positions
    ],
)
def test_one_pass_with_uneven_steps_is_not_split(scan, tmp_path, steps_mm, thickness_mm):
    geometry = replace(
        scan.geometry, origins_mm=np.outer(np.cumsum([0, *steps_mm]), [0, 0, 1]), thickness_mm=thickness_mm
    )
    assert get_slice_counts(write_dicom_series(replace(scan, geometry=geometry), tmp_path)) == [12]


def test_series_with_equal_uids_in_two_directories_stay_apart(scan, tmp_path):
    save_datasets(build_datasets(scan), tmp_path / "a")
    save_datasets(build_second_pass(scan, 0), tmp_path / "b")
    assert [reference.name for reference in find_scans(tmp_path)] == ["a: Series 2", "b: Series 2"]


@pytest.mark.parametrize("form", ["tar_gz", "nifti", "compress_jpeg_2000"])
def test_the_progress_callback_can_cancel_listing_and_loading(scan, tmp_path, form):
    def cancel(completed_count, total_count):
        raise CancelledError

    path = FORMS[form](scan, tmp_path)
    with pytest.raises(CancelledError):
        find_scans(path, progress_callback=cancel)
    with pytest.raises(CancelledError):
        find_scans(path)[0].load(cancel)
    calls = []
    find_scans(path)[0].load(lambda *counts: calls.append(counts))
    assert calls == sorted(calls) and calls[-1] == (12, 12)
