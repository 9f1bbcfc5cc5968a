"""Write the phantom, or any Scan with geometry, as DICOM and NIfTI files."""

from dataclasses import replace

import nibabel
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


def select_slices(scan, indices):
    return replace(
        scan, hu=scan.hu[indices], geometry=replace(scan.geometry, origins_mm=scan.geometry.origins_mm[indices])
    )


def build_datasets(scan, patient_id="ID-1", **attributes):
    """Return one conformant CT dataset for each slice. The UIDs depend on `patient_id` and `attributes` alone."""

    def generate_uid(name):
        return uid.generate_uid(entropy_srcs=[patient_id, repr(attributes), str(name)])

    geometry, datasets = scan.geometry, []
    for index, hu in enumerate(scan.hu):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.set_pixel_data(np.rint(hu).astype(np.int16), "MONOCHROME2", 16, generate_instance_uid=False)
        dataset.update({
            "SOPClassUID": uid.CTImageStorage, "SOPInstanceUID": generate_uid(index), "Modality": "CT",
            "StudyInstanceUID": generate_uid("study"), "SeriesInstanceUID": generate_uid("series"),
            "FrameOfReferenceUID": generate_uid("frame"), "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
            "PatientID": patient_id, "PatientName": "Secret^Name", "PatientBirthDate": "", "PatientSex": "",
            "StudyDate": "20240101", "StudyTime": "120000", "StudyID": "1", "AccessionNumber": "",
            "ReferringPhysicianName": "", "Manufacturer": "Phantom", "PatientPosition": "HFS",
            "PositionReferenceIndicator": "", "SeriesNumber": 2, "InstanceNumber": index + 1, "AcquisitionNumber": 1,
            "BodyPartExamined": "HEAD", "KVP": 120, "RescaleSlope": 1, "RescaleIntercept": 0,
            "SliceThickness": geometry.thickness_mm, "PixelSpacing": format_decimals(geometry.spacing_mm),
            "ImagePositionPatient": format_decimals(geometry.origins_mm[index]),
            "ImageOrientationPatient": format_decimals(geometry.axes[::-1].ravel()),
            **attributes,
        })  # fmt: skip
        datasets.append(dataset)
    return datasets


def format_decimals(values):
    return [f"{value:.6f}" for value in values]


def write_datasets(datasets, output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    for index, dataset in enumerate(datasets):
        dataset.save_as(output_directory / f"{index:03}.dcm", enforce_file_format=True)
    return output_directory


def write_dicom_series(scan, output_directory, patient_id="ID-1", **attributes):
    return write_datasets(build_datasets(scan, patient_id, **attributes), output_directory)


def build_nifti_image(scan):
    """Return int16 voxels in (column, row, slice) order with their RAS affine. Slices must be evenly spaced."""
    geometry, affine = scan.geometry, np.eye(4)
    row_step, column_step = geometry.axes * np.array(geometry.spacing_mm)[:, None]
    slice_step = geometry.origins_mm[1] - geometry.origins_mm[0]
    affine[:3] = np.stack([column_step, row_step, slice_step, geometry.origins_mm[0]], axis=1)
    return nibabel.Nifti1Image(np.rint(scan.hu.T).astype(np.int16), LPS_TO_RAS @ affine)


def write_nifti(scan, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    build_nifti_image(scan).to_filename(path)
    return path
