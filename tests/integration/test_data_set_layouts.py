"""RSNA, CQ500 and CT-ICH in their published layouts, and saved reviews, all built from the phantom."""

import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from PIL import Image

from napari_dgpmil import find_scans
from napari_dgpmil.detection import SparseMask
from napari_dgpmil.models import SUBTYPES
from napari_dgpmil.reviews import ReviewStore
from napari_dgpmil.reviews.review import Segmentation
from napari_dgpmil.scans import ScanError
from napari_dgpmil_training.data.records import LABEL_NAMES, LesionBox
from napari_dgpmil_training.data.sources import read_records
from support.phantom import build_datasets, build_nifti_image, select_slices, write_datasets, write_dicom_series
from support.training_data import write_image, write_table


@pytest.fixture
def scan(positive_scan):
    return select_slices(positive_scan, slice(12, 15))


@pytest.fixture
def mask(scan):
    mask = np.zeros(scan.hu.shape, np.uint8)
    mask[0, 200:240, 280:304] = 1
    return mask


def write_ct_ich_table(path, positive_slice_number):
    patients, numbers = np.repeat([49, 50], 3), np.tile([1, 2, 3], 2)
    is_positive = (patients == 49) & (numbers == positive_slice_number)
    subtypes = {name.title(): 1 * is_positive * (name == "epidural") for name in SUBTYPES}
    write_table(path, PatientNumber=patients, SliceNumber=numbers, No_Hemorrhage=1 - is_positive, **subtypes)


def test_rsna_labels_follow_the_slice_positions(scan, tmp_path, capsys):
    (directory := tmp_path / "stage_2_train").mkdir()
    for patient in "ab":
        for index, dataset in enumerate(build_datasets(scan, patient)):
            dataset.save_as(directory / f"ID_{patient}{9 - index}.dcm", enforce_file_format=True)
    ids = [f"ID_{stem}_{name}" for stem in ("a9", "a8", "a7", "b9", "b8", "b7", "b7", "c1") for name in LABEL_NAMES]
    write_table(tmp_path / "stage_2_train.csv", ID=ids, Label=[int(i in ("ID_a9_any", "ID_a9_subdural")) for i in ids])
    negative, positive = sorted(read_records([tmp_path], None), key=lambda record: record.label)
    assert positive.load().slice_labels.tolist() == [[1, 0, 0, 0, 0, 1], [0] * 6, [0] * 6]
    assert negative.patient != positive.patient
    log = capsys.readouterr().err
    assert "repeats 6 rows" in log and "no readable file, such as ID_c1" in log


def test_cq500_gives_the_plain_series_the_majority_label_and_boxes(scan, tmp_path):
    root, datasets = tmp_path / "cq500", build_datasets(scan, "1")
    write_datasets(datasets, root / "CQ500CT1 CQ500CT1/plain")
    write_dicom_series(scan, root / "CQ500CT1 CQ500CT1/a", "1", SeriesDescription="POST CONTRAST")
    shutil.make_archive(root / "CQ500-CT-2", "zip", write_dicom_series(scan, tmp_path / "unzipped", "2"))
    (root / "CQ500-CT-3").mkdir()
    reads = {"R1:ICH": [1, 1, 1], "R2:ICH": [1, 0, 1], "R3:ICH": [0, 0, 1]}
    write_table(root / "reads.csv", name=[f"CQ500-CT-{number}" for number in (1, 2, 3)], **reads)
    box = str({"x": 280.4, "y": 210, "width": 40, "height": 90})
    uids = [datasets[1].SOPInstanceUID]
    write_table(root / "1_Initial_Manual_Labeling.csv", SOPInstanceUID=uids, data=box, labelName="Chronic")
    boxed, zipped, unreadable = records = read_records([root], None)
    assert [record.label for record in records] == [1, 0, 1]
    annotated = boxed.load()
    assert annotated.mask is None and annotated.boxes == [LesionBox(1, slice(210, 300), slice(280, 320))]
    assert annotated.slice_labels[1].tolist() == [1, 0, 0, 0, 0, 1] and zipped.load().slice_labels is None
    with pytest.raises(ScanError, match="empty"):
        unreadable.load()


def test_ct_ich_images(scan, mask, tmp_path):
    for patient in ("049", "050"):
        for number, hu in enumerate(scan.hu, start=1):
            write_image(hu, tmp_path / f"Patients_CT/{patient}/brain/{number}.jpg")
            write_image(hu / 10, tmp_path / f"Patients_CT/{patient}/bone/{number}.jpg")
    Image.fromarray(mask[0] * 255).save(tmp_path / "Patients_CT/049/brain/1_HGE_Seg.jpg")
    write_ct_ich_table(tmp_path / "hemorrhage_diagnosis.csv", 1)
    positive, negative = read_records([tmp_path], None)
    assert (positive.label, negative.label, positive.is_raster_image) == (1, 0, True)
    assert positive.load().slice_labels[:, :2].tolist() == [[1, 1], [0, 0], [0, 0]]
    np.testing.assert_array_equal(positive.load().mask, mask)


@pytest.mark.parametrize(("direction", "slice_number"), [(1, 1), (-1, 3)])
def test_ct_ich_volumes_in_either_slice_order(scan, mask, tmp_path, direction, slice_number):
    for name, values in (("ct_scans/049", scan.hu), ("ct_scans/050", scan.hu), ("masks/049", mask * 255.0)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image = build_nifti_image(replace(scan, hu=values)).as_reoriented(np.array([[0, 1], [1, 1], [2, direction]]))
        nibabel.save(image, tmp_path / f"{name}.nii")
    write_ct_ich_table(tmp_path / "hemorrhage_diagnosis_raw_ct.csv", slice_number)
    annotated = read_records([tmp_path], None)[0].load()
    assert annotated.slice_labels[:, 0].tolist() == [1, 0, 0]
    np.testing.assert_array_equal(annotated.mask, mask)


def test_reviews_give_labels_and_edited_masks(cohort_directory, mask, tmp_path, capsys):
    store = ReviewStore(tmp_path / "reviews")

    def save_review(name, **fields):
        (reference,) = find_scans(cohort_directory / name)
        fields = {"path": str(cohort_directory / name), "series": reference.name, "patient": "salted", **fields}
        store.update_review(scan_id := reference.load().content_id, lambda review: replace(review, **fields))
        return f"{fields['series']} {scan_id[:8]}"

    segmentation = Segmentation(SparseMask.from_array(mask), subtypes={1: "subdural"})
    edited = save_review("positive-0", slice_marks={1: 1}, segmentation=segmentation)
    renamed = save_review("negative-0", scan_label=0, series="an earlier name")
    replaced = save_review("negative-1", scan_label=0, path=str(cohort_directory / "negative-2"))
    moved = save_review("negative-2", scan_label=0, path=str(tmp_path / "absent"))
    unlabeled = save_review("negative-3", slice_marks={0: 0})
    (store.directory / "damaged.review.json").write_text("{")
    records = {record.name: record for record in read_records([store.directory], None)}

    annotated = records[edited].load()
    labels, mask_annotated = annotated.resolve_labels(records[edited].label)
    np.testing.assert_array_equal(annotated.mask, mask)
    assert labels[:, [0, 5]].tolist() == [[1, 1], [1, -1], [0, 0]] and mask_annotated.tolist() == [True, False, True]
    assert records[edited].patient == find_scans(cohort_directory / "positive-0")[0].patient_key
    assert records[renamed].load().mask is None
    for name in (replaced, moved):
        with pytest.raises(ScanError, match="current location"):
            records[name].load()
    log = capsys.readouterr().err
    assert len(records) == 4 and unlabeled in log and "damaged.review.json" in log
