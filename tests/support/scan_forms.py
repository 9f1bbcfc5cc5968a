"""Write a scan in each form that users have, without the code under test.

`FORMS[name](scan, output_directory)` returns a path that holds one scan with the voxels and geometry of `scan`.
A form that needs dcmtk skips the test without it.
"""

import bz2
import copy
import gzip
import random
import shutil
import subprocess
import tarfile
import zipfile
from dataclasses import replace
from functools import partial

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
from PIL import Image
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from scipy.spatial.transform import Rotation

from .phantom import LPS_TO_RAS, build_datasets, build_nifti_image, format_decimals, select_slices, write_dicom_series

FORMS = {}


def downsample_scan(scan, factor):
    spacing_mm = tuple(factor * value for value in scan.geometry.spacing_mm)
    return replace(scan, hu=scan.hu[:, ::factor, ::factor], geometry=replace(scan.geometry, spacing_mm=spacing_mm))


def tilt_scan(scan, degrees):
    """Tilt the gantry: the slices rotate about x while the table still moves along z."""
    axes = Rotation.from_euler("x", degrees, degrees=True).apply(scan.geometry.axes)
    return replace(scan, geometry=replace(scan.geometry, axes=axes))


def build_clean_scan(phantom):
    """Return four tilted 112 × 108 slices with -1024 in the first rows, as outside a field of view."""
    scan = tilt_scan(downsample_scan(select_slices(phantom, slice(12, 16)), 4), -12)
    hu = scan.hu[:, :, :108].copy()
    hu[:, :3] = -1024
    return replace(scan, hu=hu)


def save_datasets(datasets, output_directory, name_format="{:03}.dcm", **options):
    output_directory.mkdir(parents=True, exist_ok=True)
    for index, dataset in enumerate(datasets):
        dataset.save_as(output_directory / name_format.format(index), **options or {"enforce_file_format": True})
    return output_directory


def store_pixels(dataset, stored, slope=1, intercept=0, bit_count=16):
    dataset.set_pixel_data(np.ascontiguousarray(stored), "MONOCHROME2", bit_count, generate_instance_uid=False)
    dataset.RescaleSlope, dataset.RescaleIntercept = slope, intercept


def reorient_dataset(dataset, transpose, flip_rows, flip_columns):
    """Store the same anatomy with other image axes."""
    image, origin = dataset.pixel_array, np.array(dataset.ImagePositionPatient, float)
    axes = np.array(dataset.ImageOrientationPatient, float).reshape(2, 3)[::-1].copy()
    spacing = np.array(dataset.PixelSpacing, float)
    for axis in np.flatnonzero([flip_rows, flip_columns]):
        origin += axes[axis] * spacing[axis] * (image.shape[axis] - 1)
        image, axes[axis] = np.flip(image, axis), -axes[axis]
    if transpose:
        image, axes, spacing = image.T, axes[::-1], spacing[::-1]
    store_pixels(dataset, image)
    dataset.ImagePositionPatient, dataset.PixelSpacing = format_decimals(origin), format_decimals(spacing)
    dataset.ImageOrientationPatient = format_decimals(axes[::-1].ravel())


def build_simpleitk_image(scan):
    affine = LPS_TO_RAS @ build_nifti_image(scan).affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image = SimpleITK.GetImageFromArray(scan.hu.astype(np.int16))
    image.SetSpacing(spacing)
    image.SetOrigin(affine[:3, 3])
    image.SetDirection((affine[:3, :3] / spacing).ravel())
    return image


def write_raster_images(scan, output_directory, name_format="{}.png"):
    output_directory.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(scan.hu, start=1):
        gray = np.rint((image + 10).clip(0, 100) * 2.55).astype(np.uint8)
        Image.fromarray(gray).save(output_directory / name_format.format(number))
    return output_directory


def run_command(*command, cwd=None):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    subprocess.run(command, check=True, capture_output=True, cwd=cwd)


def register_form(write):
    FORMS[write.__name__.removeprefix("write_")] = write
    return write


def register_edit(edit):
    """Register a form that calls `edit(dataset, index)` on each slice."""

    def write(scan, output_directory):
        datasets = build_datasets(scan)
        for index, dataset in enumerate(datasets):
            edit(dataset, index)
        return save_datasets(datasets, output_directory / "edited")

    FORMS[edit.__name__] = write
    return edit


@register_form
def write_zip(scan, output_directory):
    with zipfile.ZipFile(output_directory / "scan.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("readme.txt", "Exported images")
        for path in write_dicom_series(scan, output_directory / "source").iterdir():
            archive.write(path, f"export/images/{path.name}")
            archive.writestr(f"__MACOSX/export/images/._{path.name}", b"\0\5\26\7")
    return output_directory / "scan.zip"


def write_tar(scan, output_directory, suffix="gz"):
    path = output_directory / f"scan.tar.{suffix}".rstrip(".")
    with tarfile.open(path, f"w:{suffix}") as archive:
        archive.add(write_dicom_series(scan, output_directory / "source"), "./scans/2")
    return path


def write_nested_archive(write_inner, scan, output_directory):
    with zipfile.ZipFile(output_directory / "outer.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(inner_path := write_inner(scan, output_directory), inner_path.name)
    return output_directory / "outer.zip"


def write_compressed_slices(compress, suffix, scan, output_directory):
    for path in list(write_dicom_series(scan, output_directory).iterdir()):
        path.with_suffix(suffix).write_bytes(compress(path.read_bytes()))
        path.unlink()
    return output_directory


FORMS |= {f"tar_{suffix}": partial(write_tar, suffix=suffix) for suffix in ("", "gz", "bz2", "xz", "zst")}
FORMS["zip_in_zip"] = partial(write_nested_archive, write_zip)
FORMS["tar_gz_in_zip"] = partial(write_nested_archive, write_tar)
FORMS["gzip_slices"] = partial(write_compressed_slices, gzip.compress, ".dcm.gz")
FORMS["bzip2_slices"] = partial(write_compressed_slices, bz2.compress, ".bz2")


@register_form
def write_hospital_disc(scan, output_directory):
    save_datasets(build_datasets(scan), output_directory / "DICOM" / "ST0" / "SE0", "IM{}")
    run_command("dcmmkdir", "+r", "+I", "DICOM", cwd=output_directory)
    (output_directory / "AUTORUN.INF").write_text("[autorun]")
    (output_directory / "VIEWER").mkdir()
    Image.new("RGB", (32, 32), "red").save(output_directory / "VIEWER" / "icon.png")
    return output_directory / "DICOMDIR"


@register_form
def write_scout_and_dose_report(scan, output_directory):
    scout, dose_report = build_datasets(scan)[:2]  # The scout is in the same series, as on some scanners.
    scout.ImageType, scout.ImageOrientationPatient = ["ORIGINAL", "PRIMARY", "LOCALIZER"], [0, 1, 0, 0, 0, -1]
    dose_report.ImageType, dose_report.SeriesInstanceUID = ["DERIVED", "SECONDARY", "SCREEN SAVE"], "1.2.3"
    save_datasets([scout], write_dicom_series(scan, output_directory / "series"), "scout")
    save_datasets([dose_report], output_directory / "dose")
    return output_directory


@register_form
def write_unrelated_files(scan, output_directory):
    contents = {".DS_Store": b"\0\0\0\1Bud1", "notes.txt": b"head", "LOCK": b"", "x.bin": b"\10\0ab" * 99}
    for name, content in contents.items():
        (output_directory / name).write_bytes(content)
    write_raster_images(select_slices(scan, [0]), output_directory, "preview.jpg")
    return write_dicom_series(scan, output_directory)


@register_form
def write_copied_files(scan, output_directory):
    for path in sorted(write_dicom_series(scan, output_directory).iterdir())[::2]:
        shutil.copyfile(path, output_directory / f"Copy of {path.name}")
    write_dicom_series(scan, output_directory / "backup")
    return output_directory


@register_form
def write_shuffled_non_ascii_names(scan, output_directory):
    datasets = build_datasets(scan, SpecificCharacterSet="ISO_IR 192", PatientName="Müller^山田")
    random.Random(0).shuffle(datasets)
    for number, dataset in enumerate(datasets):
        dataset.InstanceNumber = number
    return save_datasets(datasets, output_directory / "Schädel 頭部", "срез {}")


@register_form
def write_directory_per_slice(scan, output_directory):
    for index, dataset in enumerate(build_datasets(scan)):
        save_datasets([dataset], output_directory / str(index))
    return output_directory


@register_form
def write_no_preamble(scan, output_directory):
    datasets = build_datasets(scan)
    for dataset in datasets:
        del dataset.file_meta
    return save_datasets(datasets, output_directory, "{}", implicit_vr=True, little_endian=True)


@register_form
def write_implicit_vr_declared_explicit(scan, output_directory):
    return save_datasets(
        build_datasets(scan), output_directory, implicit_vr=True, little_endian=True, force_encoding=True
    )


def build_functional_groups(**sequences):
    groups = Dataset()
    for keyword, values in sequences.items():
        item = Dataset()
        item.update(values)
        setattr(groups, keyword, [item])
    return groups


@register_form
def write_enhanced(scan, output_directory):
    datasets = build_datasets(scan)[::-1]
    image = copy.deepcopy(datasets[0])
    image.SOPClassUID = uid.EnhancedCTImageStorage
    stored = np.stack([dataset.pixel_array + 1024 + index for index, dataset in enumerate(datasets)])
    store_pixels(image, stored.astype(np.uint16))
    image.SharedFunctionalGroupsSequence = [
        build_functional_groups(
            PlaneOrientationSequence={"ImageOrientationPatient": image.ImageOrientationPatient},
            CTImageFrameTypeSequence={"FrameType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]},
        )
    ]
    image.PerFrameFunctionalGroupsSequence = [
        build_functional_groups(
            PlanePositionSequence={"ImagePositionPatient": dataset.ImagePositionPatient},
            PixelMeasuresSequence={"PixelSpacing": dataset.PixelSpacing, "SliceThickness": dataset.SliceThickness},
            PixelValueTransformationSequence={"RescaleSlope": 1, "RescaleIntercept": -1024 - index},
        )
        for index, dataset in enumerate(datasets)
    ]
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "RescaleIntercept"):
        delattr(image, keyword)
    return save_datasets([image], output_directory / "enhanced") / "000.dcm"


@register_form
def write_enhanced_jpeg_lossless(scan, output_directory):
    path = output_directory / "enhanced.dcm"
    run_command("dcmcjpeg", "+fs", "2", write_enhanced(scan, output_directory), path)  # several fragments a frame
    return path


@register_edit
def remove_uids(dataset, index):
    del dataset.SeriesInstanceUID, dataset.StudyInstanceUID, dataset.InstanceNumber


@register_edit
def randomize_study_uid(dataset, index):
    dataset.StudyInstanceUID = f"1.2.3.{index}"


@register_edit
def store_feet_first(dataset, index):
    reorient_dataset(dataset, False, False, True)
    dataset.PatientPosition = "FFS"


@register_edit
def store_prone(dataset, index):
    reorient_dataset(dataset, False, True, True)
    dataset.PatientPosition = "HFP"


@register_edit
def store_decubitus(dataset, index):
    reorient_dataset(dataset, True, True, False)
    dataset.PatientPosition = "HFDR"


@register_edit
def vary_rescale(dataset, index):
    store_pixels(dataset, 2 * (dataset.pixel_array - index), 0.5, index)


@register_edit
def set_monochrome1(dataset, index):
    dataset.PhotometricInterpretation = "MONOCHROME1"


@register_edit
def set_bright_padding(dataset, index):
    hu = dataset.pixel_array
    store_pixels(dataset, np.where(hu == -1024, 30000 + np.arange(hu.shape[1]) % 9, hu).astype(np.int16))
    dataset.add_new("PixelPaddingValue", "SS", 30008)
    dataset.add_new("PixelPaddingRangeLimit", "SS", 30000)


@register_edit
def set_padding_in_implicit_vr(dataset, index):
    store_pixels(dataset, np.where(dataset.pixel_array == -1024, -2000, dataset.pixel_array).astype(np.int16))
    dataset.add_new("PixelPaddingValue", "SS", -2000)
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian


@register_edit
def set_unused_high_bits(dataset, index):
    store_pixels(dataset, (dataset.pixel_array + 1024).astype(np.uint16) | 0x8000, intercept=-1024)
    dataset.BitsStored, dataset.HighBit = 12, 11


@register_edit
def vary_rounding_and_acquisition_number(dataset, index):
    dataset.AcquisitionNumber = index // 2
    dataset.ImageOrientationPatient = [round(float(value), 4 + index % 3) for value in dataset.ImageOrientationPatient]


@register_edit
def use_decimal_commas(dataset, index):
    dataset.RescaleSlope, dataset.SliceThickness = "1.0", "5.0"
    for keyword in (
        "PixelSpacing",
        "ImagePositionPatient",
        "ImageOrientationPatient",
        "RescaleSlope",
        "SliceThickness",
    ):
        text = "\\".join(map(str, np.atleast_1d(np.array(dataset[keyword].value, object)))).replace(".", ",")
        value = text.encode() + b" " * (len(text) % 2)
        dataset[keyword] = RawDataElement(Tag(keyword), "DS", len(value), value, 0, False, True)
    dataset.set_original_encoding(False, True, "iso8859")  # pydicom then writes raw elements unparsed.


@register_edit
def store_pixel_spacing_as_text(dataset, index):
    dataset.add_new("PixelSpacing", "UT", "\\".join(map(str, dataset.PixelSpacing)))


@register_edit
def compress_jpeg_2000(dataset, index):
    dataset.compress(uid.JPEG2000Lossless, generate_instance_uid=False)


def write_with_dcmtk(command, scan, output_directory):
    (encoded_directory := output_directory / "encoded").mkdir()
    for path in write_dicom_series(scan, output_directory / "source").iterdir():
        run_command(*command.split(), path, encoded_directory / path.name)
    return encoded_directory


FORMS["big_endian_without_file_meta"] = partial(write_with_dcmtk, "dcmconv +tb -F")
FORMS["implicit_vr"] = partial(write_with_dcmtk, "dcmconv +ti")
FORMS["big_endian"] = partial(write_with_dcmtk, "dcmconv +tb")
FORMS["deflated"] = partial(write_with_dcmtk, "dcmconv +td")
FORMS["rle"] = partial(write_with_dcmtk, "dcmcrle")
FORMS["jpeg_lossless"] = partial(write_with_dcmtk, "dcmcjpeg +e1")
FORMS["jpeg_lossless_process_14"] = partial(write_with_dcmtk, "dcmcjpeg +el")
FORMS["jpeg_ls"] = partial(write_with_dcmtk, "dcmcjpls")


def write_with_nibabel(image_class, name, scan, output_directory):
    image = build_nifti_image(scan)
    image_class(np.asarray(image.dataobj), image.affine).to_filename(output_directory / name)
    return output_directory / name


def write_with_simpleitk(name, is_compressed, scan, output_directory):
    SimpleITK.WriteImage(build_simpleitk_image(scan), output_directory / name, is_compressed)
    return output_directory / name


FORMS["nifti"] = partial(write_with_nibabel, nibabel.Nifti1Image, "head.nii")
FORMS["nifti_2_gzip"] = partial(write_with_nibabel, nibabel.Nifti2Image, "head.nii.gz")
FORMS["nifti_pair"] = partial(write_with_nibabel, nibabel.Nifti1Pair, "head.hdr")
FORMS["nifti_pair_data_file"] = partial(write_with_nibabel, nibabel.Nifti1Pair, "head.img")
FORMS["nifti_2_pair_gzip"] = partial(write_with_nibabel, nibabel.Nifti2Pair, "head.hdr.gz")
for suffix in ("nrrd", "nhdr", "mha", "mhd"):
    FORMS[suffix] = partial(write_with_simpleitk, f"head.{suffix}", False)
    FORMS[f"{suffix}_compressed"] = partial(write_with_simpleitk, f"head.{suffix}", True)


@register_form
def write_nifti_with_slices_first(scan, output_directory):
    build_nifti_image(scan).as_reoriented([[2, -1], [1, 1], [0, -1]]).to_filename(output_directory / "head.nii.gz")
    return output_directory


@register_form
def write_nifti_with_rescale(scan, output_directory):
    image = nibabel.Nifti1Image((2 * (scan.hu.T + 1024)).astype(np.uint16), build_nifti_image(scan).affine)
    image.header.set_slope_inter(0.5, -1024)
    image.to_filename(output_directory / "head.nii")
    return output_directory


@register_form
def write_big_endian_ras_nrrd(scan, output_directory):
    affine = build_nifti_image(scan).affine
    header = {"space": "RAS", "space directions": affine[:3, :3].T, "space origin": affine[:3, 3], "encoding": "bzip2"}
    nrrd.write(str(output_directory / "head.nrrd"), scan.hu.T.astype(">f4"), header)
    return output_directory


@register_form
def write_detached_header_in_tar(scan, output_directory):
    (source_directory := output_directory / "source").mkdir()
    FORMS["mhd"](scan, source_directory)
    with tarfile.open(output_directory / "volumes.tgz", "w:gz") as archive:
        archive.add(source_directory, "patient")
    return output_directory / "volumes.tgz"
