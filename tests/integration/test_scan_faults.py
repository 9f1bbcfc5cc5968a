"""Corrupt, unsupported and oversized input is rejected with its cause."""

import gzip
import os
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import replace

import cv2
import nibabel
import numpy as np
import pytest
from pydicom import uid

from napari_dgpmil.scans import ScanError, find_scans, limits, load_scan
from napari_dgpmil.scans.dicom import decoder_pool
from support.phantom import build_datasets, build_nifti_image, select_slices, write_dicom_series, write_nifti
from support.scan_forms import (
    FORMS,
    build_clean_scan,
    downsample_scan,
    save_datasets,
    store_pixels,
    write_raster_images,
    write_tar,
)

NRRD_HEADER = "NRRD0004\ntype: short\ndimension: 3\nsizes: {sizes}\nendian: little\nencoding: raw\ndata file: {name}\n"
METAIMAGE_HEADER = (
    "ObjectType = Image\nNDims = 3\nDimSize = {sizes}\nElementType = MET_SHORT\nElementDataFile = {name}\n"
)
DETACHED_HEADERS = {"head.nhdr": NRRD_HEADER, "head.mhd": METAIMAGE_HEADER}


@pytest.fixture(scope="module")
def scan(positive_scan):
    return build_clean_scan(positive_scan)


@pytest.fixture(scope="module")
def whole_scan(positive_scan):
    return downsample_scan(positive_scan, 4)


def zero_file_tail(path, kept_byte_count):
    content = path.read_bytes()
    path.write_bytes(content[:kept_byte_count].ljust(len(content), b"\0"))


def write_with_intercept(scan, output_directory, intercept):
    datasets = build_datasets(scan)
    for dataset in datasets:
        store_pixels(dataset, dataset.pixel_array - intercept, intercept=intercept)
    return sorted(save_datasets(datasets, output_directory).iterdir())


@pytest.mark.parametrize("form", ["set_monochrome1", "compress_jpeg_2000", "gzip_slices"])
@pytest.mark.parametrize("kept_byte_count", [0, 100, 300, 700, 3000, -40])
def test_a_truncated_slice_is_named(scan, tmp_path, form, kept_byte_count):
    path = min(FORMS[form](scan, tmp_path).iterdir())
    path.write_bytes(path.read_bytes()[:kept_byte_count])
    (reference,) = find_scans(tmp_path)
    with pytest.raises(ScanError, match=path.name):
        reference.load()


@pytest.mark.parametrize("intercept", [0, -1024])
@pytest.mark.parametrize(
    ("indices", "kept_byte_count"),
    [(slice(9, 22), 1500), (slice(12, 13), 15_000), (slice(18, None), 1500), (slice(5), 1500), (slice(14, 15), 500)],
)
def test_the_first_zero_filled_file_is_named(whole_scan, tmp_path, intercept, indices, kept_byte_count):
    paths = write_with_intercept(whole_scan, tmp_path, intercept)[indices]
    for path in paths:
        zero_file_tail(path, kept_byte_count)
    with pytest.raises(ScanError, match=f"^{paths[0].name}"):
        load_scan(tmp_path)


def test_zeros_that_are_air_or_padding_are_accepted(whole_scan, tmp_path):
    hu = np.where(whole_scan.hu < -900, -1024, whole_scan.hu)  # air clipped to the intercept
    hu[20:] = -1024  # a partial scan, padded with air
    for index in range(4):
        hu[index, 3 + 25 * index :] = -1024  # the oblique edge of a reformatted stack
    write_with_intercept(replace(whole_scan, hu=hu), tmp_path / "air", -1024)
    np.testing.assert_array_equal(load_scan(tmp_path / "air").hu, hu)
    for name, values in {"padded": np.pad(whole_scan.hu, [(0, 0), (8, 8), (8, 8)]), "clipped": hu.clip(0, 100)}.items():
        write_with_intercept(replace(whole_scan, hu=values), tmp_path / name, 0)
        np.testing.assert_array_equal(load_scan(tmp_path / name).hu, values)


def test_zero_filled_volumes_and_jpeg_images_are_rejected(whole_scan, tmp_path):
    zero_file_tail(volume_path := write_nifti(whole_scan, tmp_path / "head.nii"), 2**18)
    zero_file_tail(write_raster_images(whole_scan, tmp_path / "jpeg", "{}.jpg") / "9.jpg", 1024)
    with pytest.raises(ScanError, match=r"head\.nii.*zero-filled"):
        load_scan(volume_path)
    with pytest.raises(ScanError, match=r"9\.jpg.*zero-filled"):
        load_scan(tmp_path / "jpeg", "brain")


@pytest.mark.parametrize(
    "form", ["nifti", "nifti_2_gzip", "nrrd", "nrrd_compressed", "mha", "mha_compressed", "tar_gz"]
)
@pytest.mark.parametrize("kept_fraction", [0.001, 0.5, 0.99])
def test_a_truncated_volume_or_archive_is_named(scan, tmp_path, form, kept_fraction):
    path = FORMS[form](scan, tmp_path)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(ScanError, match=f"{path.name}.*truncated"):
        load_scan(path)


def test_a_tar_archive_that_ends_between_entries_is_rejected(scan, tmp_path):
    path = write_tar(scan, tmp_path, suffix="")
    with tarfile.open(path) as archive:
        last_offset = archive.getmembers()[-1].offset
    path.write_bytes(path.read_bytes()[:last_offset])
    with pytest.raises(ScanError, match="end-of-archive"):
        load_scan(path)


@pytest.mark.parametrize("keyword", ["ImagePositionPatient", "PixelSpacing", "RescaleIntercept"])
@pytest.mark.parametrize("indices", [slice(1, 2), slice(None)])
def test_a_missing_attribute_of_a_stack_is_named(scan, tmp_path, keyword, indices):
    datasets = build_datasets(scan)
    for dataset in datasets[indices]:
        del dataset[keyword]
    with pytest.raises(ScanError, match=rf"001\.dcm: {keyword} is missing"):
        load_scan(save_datasets(datasets, tmp_path))


def test_a_slice_whose_header_describes_another_modality_rejects_its_series(scan, tmp_path):
    datasets = build_datasets(scan)
    datasets[3].Modality = "CU"
    with pytest.raises(ScanError, match=r"003\.dcm: it is part of a CT series"):
        load_scan(save_datasets(datasets, tmp_path))


def test_a_file_that_changes_after_listing_is_rejected(scan, tmp_path):
    (reference,) = find_scans(write_dicom_series(scan, tmp_path))
    write_dicom_series(scan, tmp_path, "ID-2")
    with pytest.raises(ScanError, match="changed since"):
        reference.load()


def test_the_fingerprint_changes_when_a_file_is_replaced_with_its_size_and_mtime(scan, tmp_path):
    (reference,) = find_scans(path := write_nifti(scan, tmp_path / "head.nii"))
    fingerprint, status = reference.fingerprint, path.stat()
    assert find_scans(path)[0].fingerprint == fingerprint
    write_nifti(replace(scan, hu=scan.hu + 1), tmp_path / "other.nii").replace(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert reference.fingerprint != fingerprint


def test_nan_voxels_are_rejected(scan, tmp_path):
    voxels = scan.hu.T.copy()
    voxels[5, 5, 2] = np.nan
    nibabel.Nifti1Image(voxels, build_nifti_image(scan).affine).to_filename(tmp_path / "head.nii")
    with pytest.raises(ScanError, match="NaN"):
        load_scan(tmp_path)


def test_windowed_secondary_captures_and_colour_images_name_their_cause(scan, tmp_path):
    gray = scan.hu.clip(0, 255).astype(np.uint8)
    colour = np.repeat(gray[..., None], 3, axis=3).astype(np.uint16) * 257
    for pixels, photometric, cause in [
        (gray, "MONOCHROME2", "8-bit.*Secondary Capture"),
        (colour, "RGB", "16-bit colour"),
    ]:
        datasets = build_datasets(scan, SOPClassUID=uid.SecondaryCaptureImageStorage)
        for dataset, image in zip(datasets, pixels, strict=True):
            dataset.set_pixel_data(image, photometric, 8 * image.itemsize)
        with pytest.raises(ScanError, match=cause):
            load_scan(save_datasets(datasets, tmp_path / photometric))
    for name, image, cause in [
        ("a.png", colour[0], "colour"),
        ("b.tif", colour[0], "colour"),
        ("c.png", colour[0, :, :, 0], "gray"),
    ]:
        cv2.imwrite(tmp_path / name, image)
        with pytest.raises(ScanError, match=f"16-bit or deeper {cause}"):
            load_scan(tmp_path / name, "brain")


def test_a_deflate64_archive_names_its_cause(scan, tmp_path):
    with zipfile.ZipFile(tmp_path / "scan.zip", "w") as archive:
        archive.writestr("000.dcm", b"data")
        archive.infolist()[0].compress_type = 9  # written to the central directory on closing
    with pytest.raises(ScanError, match="Deflate64"):
        load_scan(tmp_path)


@pytest.mark.parametrize("header_name", DETACHED_HEADERS)
@pytest.mark.parametrize("data_name", ["../secret.raw", "data/../../secret.raw", "..\\secret.raw", "link.raw", None])
def test_a_detached_header_reads_nothing_outside_its_directory(scan, tmp_path, header_name, data_name):
    (secret_path := tmp_path / "secret.raw").write_bytes(scan.hu.astype("<i2").tobytes())
    (directory := tmp_path / "patient").mkdir()
    (directory / "link.raw").symlink_to(secret_path)
    header = DETACHED_HEADERS[header_name].format(sizes="108 112 4", name=data_name or secret_path)
    (directory / header_name).write_text(header)
    with pytest.raises(ScanError, match="outside the header's directory"):
        load_scan(directory / header_name)


@pytest.mark.parametrize("header_name", DETACHED_HEADERS)
def test_a_detached_header_reads_a_subdirectory_and_names_a_missing_file(scan, tmp_path, header_name):
    (tmp_path / header_name).write_text(DETACHED_HEADERS[header_name].format(sizes="108 112 4", name="data/ct 1.raw"))
    with pytest.raises(ScanError, match=r"data/ct 1\.raw is missing"):
        load_scan(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "ct 1.raw").write_bytes(scan.hu.astype("<i2").tobytes())
    (reference,) = find_scans(tmp_path)
    assert reference.load().content_id == scan.content_id and len(reference.files) == 2


def test_the_data_file_of_a_pair_may_not_link_outside_its_directory(scan, tmp_path):
    (directory := tmp_path / "patient").mkdir()
    data_path = FORMS["nifti_pair"](scan, directory).with_suffix(".img")
    data_path.symlink_to(data_path.rename(tmp_path / "secret.img"))
    with pytest.raises(ScanError, match="outside the header's directory"):
        load_scan(directory)


def test_an_oversized_header_is_rejected_before_any_pixel_is_read(scan, tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((8000, 8000, 8000))
    (tmp_path / "head.nii").write_bytes(header.binaryblock + bytes(100))
    for header_name, text in DETACHED_HEADERS.items():
        (tmp_path / header_name).write_text(text.format(sizes="8000 8000 8000", name="head.nii"))
    write_dicom_series(select_slices(scan, [0]), tmp_path / "dicom", Rows=60_000, Columns=60_000)
    assert ["exceeds the limit" in reference.error_message for reference in find_scans(tmp_path)] == [True] * 4


@pytest.mark.parametrize(
    ("form", "limit_name", "value"),
    [
        ("zip", "MAX_ARCHIVE_BYTES", 50_000),
        ("tar_gz", "MAX_ARCHIVE_BYTES", 50_000),
        ("tar_gz", "MAX_FILE_COUNT", 3),
        ("set_monochrome1", "MAX_FILE_COUNT", 3),
        ("zip_in_zip", "MAX_ARCHIVE_DEPTH", 1),
        ("zip_in_zip", "MAX_BUFFERED_BYTES", 10_000),
        ("deflated", "MAX_BUFFERED_BYTES", 10_000),
        ("gzip_slices", "MAX_BUFFERED_BYTES", 10_000),
        ("zip", "MAX_FILE_BYTES", 10_000),
        ("mha_compressed", "MAX_FILE_BYTES", 50_000),
        ("nrrd_compressed", "MAX_VOXEL_COUNT", 10_000),
    ],
)
def test_each_limit_is_enforced(scan, tmp_path, monkeypatch, form, limit_name, value):
    path = FORMS[form](scan, tmp_path)
    monkeypatch.setattr(limits, limit_name, value)
    with pytest.raises(ScanError, match="exceeds the limit"):
        load_scan(path)


def test_a_tar_entry_that_declares_too_many_bytes_is_rejected_from_its_header(tmp_path):
    info = tarfile.TarInfo("000.dcm")
    info.size = limits.MAX_ARCHIVE_BYTES + 1
    (tmp_path / "scan.tgz").write_bytes(gzip.compress(info.tobuf()))
    with pytest.raises(ScanError, match="exceeds the limit of 128 GiB"):
        load_scan(tmp_path)


def test_archive_entries_are_never_written_under_their_names(scan, tmp_path, monkeypatch):
    source_paths = list(write_dicom_series(scan, tmp_path / "source").iterdir())
    (directory := tmp_path / "a" / "b").mkdir(parents=True)
    with zipfile.ZipFile(directory / "1.zip", "w") as zip_file, tarfile.open(directory / "2.tgz", "w:gz") as tar_file:
        for path in source_paths:
            zip_file.writestr(f"../{path.name}", path.read_bytes())
            tar_file.add(path, f"../{path.name}")
    monkeypatch.chdir(directory)
    assert load_scan("1.zip").content_id == load_scan("2.tgz").content_id == scan.content_id
    assert sorted(path.name for path in (tmp_path / "a").rglob("*")) == ["1.zip", "2.tgz", "b"]


def test_a_compressed_tar_is_decompressed_once_for_all_of_its_scans(scan, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "cohort.tgz", "w:gz") as archive:
        for number in range(5):
            archive.add(write_dicom_series(scan, tmp_path / str(number), f"ID-{number}"), str(number))
    byte_counts, read = [], gzip.GzipFile.read

    def count_bytes(self, size=-1):
        byte_counts.append(len(content := read(self, size)))
        return content

    monkeypatch.setattr(gzip.GzipFile, "read", count_bytes)
    references = find_scans(tmp_path / "cohort.tgz")
    assert [reference.load().content_id for reference in references[::-1]] == [scan.content_id] * 5
    tar_size = len(gzip.decompress((tmp_path / "cohort.tgz").read_bytes()))
    assert tar_size <= sum(byte_counts) < 1.5 * tar_size


def test_a_decoder_crash_is_an_error_that_names_the_file(scan, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder_pool, "WORKER_COMMAND", (sys.executable, "-c", "import os; os._exit(139)"))
    with pytest.raises(ScanError, match=r"000\.dcm.*crashed"):
        load_scan(FORMS["compress_jpeg_2000"](scan, tmp_path))


def test_jpeg_ls_loads_without_pyjpegls_and_with_a_directory_named_dl(scan, tmp_path):
    path = FORMS["jpeg_ls"](scan, tmp_path)
    (tmp_path / "dl").mkdir()
    for module_name in ("jpeg_ls", "_CharLS"):
        (tmp_path / f"{module_name}.py").write_text("raise ImportError")
    script = (
        "import sys; from napari_dgpmil.scans import load_scan;"
        "assert not {'pydicom', 'nibabel', 'nrrd', 'PIL', 'scipy', 'cv2'} & set(sys.modules);"
        "print(load_scan(sys.argv[1]).content_id); import dl"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    output = subprocess.check_output([sys.executable, "-c", script, path], env=environment, text=True)
    assert output.strip() == scan.content_id
