"""CT-ICH (Hssayeni et al.) in PhysioNet's layout: JPEG images in version 1.0.0, NIfTI in version 1.3."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import nibabel
import numpy as np

from napari_dgpmil.models import SUBTYPES
from napari_dgpmil.scans import ScanError, ScanReference, find_scans

from .masks import read_mask, read_mask_image
from .records import AnnotatedScan, DataError, ScanRecord, fingerprint_files
from .tables import read_rows

SOURCE = "ct-ich"
TABLE_PATTERN = "hemorrhage_diagnosis*.csv"
ATTRIBUTION = "CT-ICH (Hssayeni et al., PhysioNet), labelled by two radiologists; version 1.0.0 is CC BY 4.0."
MASK_SUFFIX = "_HGE_Seg.jpg"
type SliceLabels = dict[int, list[int]]  # slice number -> labels in LABEL_NAMES order


def read_ct_ich(table_path: Path) -> list[ScanRecord]:
    """Return a record for each patient in `table_path`, whose directory holds the scans."""
    patients: dict[int, SliceLabels] = defaultdict(dict)
    for row in read_rows(table_path, ("patient_number", "slice_number", "no_hemorrhage", *SUBTYPES)):
        patient, slice_number = row.get_number("patient_number"), row.get_number("slice_number")
        if not (patient.is_integer() and slice_number.is_integer()):
            raise row.create_error("patient_number and slice_number must be integers.")
        patients[int(patient)][int(slice_number)] = [1 - row.get_label("no_hemorrhage"), *map(row.get_label, SUBTYPES)]
    return [_build_record(table_path, f"{patient:03}", labels) for patient, labels in patients.items()]


def _build_record(table_path: Path, name: str, slice_labels: SliceLabels) -> ScanRecord:
    root = table_path.parent
    image_directory = root / "Patients_CT" / name / "brain"
    volume_path = next((root / "ct_scans").glob(f"{name}.nii*"), None)
    try:
        reference = find_scans(volume_path or image_directory, "brain")[0]
    except ScanError as error:
        raise DataError(f"{table_path} lists patient {name}: {error}") from error
    mask_paths = sorted(
        (root / "masks").glob(f"{name}.nii*") if volume_path else image_directory.glob(f"*{MASK_SUFFIX}")
    )
    return ScanRecord(
        name,
        SOURCE,
        patient=f"{SOURCE}/{name}",
        label=max(labels[0] for labels in slice_labels.values()),
        fingerprint=f"{reference.fingerprint}{slice_labels}{fingerprint_files(mask_paths)}",
        load=partial(_load_volume if volume_path else _load_images, reference, slice_labels, mask_paths),
        is_raster_image=not volume_path,
    )


def _load_images(reference: ScanReference, slice_labels: SliceLabels, mask_paths: list[Path]) -> AnnotatedScan:
    scan = reference.load()
    labels_by_stem = {str(number): labels for number, labels in slice_labels.items()}
    stems = [Path(name).stem for name in scan.slice_names]
    if unlisted := set(stems) - labels_by_stem.keys():
        raise ScanError(f"The table of labels does not list slice {min(unlisted)} of {reference.files[0].parent}.")
    mask = np.zeros(scan.hu.shape, bool)
    for path in mask_paths:
        if (stem := path.name.removesuffix(MASK_SUFFIX)) in stems:
            mask[stems.index(stem)] = read_mask_image(path, scan)
    return AnnotatedScan(scan, np.array([labels_by_stem[stem] for stem in stems]), mask)


def _load_volume(reference: ScanReference, slice_labels: SliceLabels, mask_paths: list[Path]) -> AnnotatedScan:
    scan, path = reference.load(), reference.files[0]
    if len(slice_labels) != len(scan.hu):
        raise ScanError(f"{path} has {len(scan.hu)} slices, but the table of labels lists {len(slice_labels)}.")
    labels = np.array([slice_labels[number] for number in sorted(slice_labels)])
    # The table numbers slices in stored order, and a Scan runs from foot to head.
    if nibabel.aff2axcodes(nibabel.load(path).affine)[2] == "I":  # type: ignore[attr-defined]
        labels = labels[::-1]
    return AnnotatedScan(scan, labels, read_mask(mask_paths[0], scan) if mask_paths else None)
