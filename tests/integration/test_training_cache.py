"""From records to the cache: pixels, masks, exclusions and copies."""

from dataclasses import replace

import cv2
import nibabel
import numpy as np
import pytest
from PIL import Image

from napari_dgpmil.models import WINDOWS
from napari_dgpmil.models.spec import PreprocessingConfig
from napari_dgpmil.scans import ScanError, encode_nifti, load_scan
from napari_dgpmil_training.data import cache
from napari_dgpmil_training.data.cache import cache_records, compute_slab_labels
from napari_dgpmil_training.data.duplicates import compute_signature, find_copies
from napari_dgpmil_training.data.records import AnnotatedScan, LesionBox, ScanRecord
from napari_dgpmil_training.data.sources import read_records
from napari_dgpmil_training.data.splits import split_holdout
from support.phantom import select_slices, write_nifti
from support.training_data import write_image, write_table

CONFIG = PreprocessingConfig((WINDOWS["brain"],), 112, slab_mm=5.0)


@pytest.fixture
def scan(positive_scan):
    return select_slices(positive_scan, slice(12, 15))


@pytest.fixture
def negative_record(negative_scan):
    return create_record("negative", 0, AnnotatedScan(select_slices(negative_scan, slice(12, 15))))


def create_record(name, label, annotated, **fields):
    return ScanRecord(name, "test", name, label, name, lambda: annotated, **fields)


def test_slab_is_positive_if_any_slice_is_and_negative_only_if_all_are():
    slice_labels = np.array([[1], [0], [0], [0], [-1], [-1], [1], [1]])
    assert compute_slab_labels(slice_labels, np.array([-1, 0, 0, 1, 1, 2, 2, -1])).tolist() == [[0], [-1], [1]]


def test_masks_boxes_and_missing_annotations_stay_apart(scan, negative_record, tmp_path):
    mask, slice_labels = np.zeros(scan.hu.shape, bool), np.full((3, 6), -1)
    mask[0, 200:240, 100:120], slice_labels[1, 0] = True, 1
    records = [
        create_record("outlined", 1, AnnotatedScan(scan, slice_labels, mask)),
        create_record("boxed", 1, AnnotatedScan(scan, boxes=[LesionBox(2, slice(200, 240), slice(100, 120))])),
        negative_record,
    ]
    outlined, boxed, negative = cache_records(records, CONFIG, tmp_path)
    assert outlined.labels[:, 0].tolist() == [1, 1, 0] and outlined.mask_annotated.tolist() == [True, False, True]
    assert outlined.read_masks()[0, 50:60, 25:30].min() == 255 and outlined.read_masks().sum() == 50 * 255
    assert boxed.lesion_boxes.tolist() == [[2, 50, 25, 60, 30]] and not outlined.lesion_boxes.size
    assert not boxed.mask_annotated.any() and not boxed.read_masks().any()
    assert negative.mask_annotated.all() and negative.read_masks().shape == (3, 112, 112)


def test_cropped_slices_reach_the_cache_pixel_for_pixel(positive_scan, negative_scan, tmp_path):
    scans = {"a.png": positive_scan, "b.png": negative_scan}
    pixels = [write_image(cv2.resize(scan.hu[14], (320, 320)), tmp_path / name) for name, scan in scans.items()]
    Image.fromarray(mask := pixels[0] == pixels[0][160, 200]).save(tmp_path / "outline.png")
    table = write_table(
        tmp_path / "labels.csv", path=list(scans), any=[1, 0], pixel_mm=[0.7, None], mask_path=["outline.png", None]
    )
    config = replace(CONFIG, image_size=320, crop_head=True)
    cached = cache_records(read_records([table], "brain"), config, tmp_path / "cache")
    np.testing.assert_array_equal([scan.read_pixels()[0, 0] for scan in cached], pixels)
    np.testing.assert_array_equal(cached[0].read_masks()[0], mask * 255)


def test_volume_mask_is_aligned_whatever_its_axis_order(cohort_directory, tmp_path):
    scan = load_scan(cohort_directory / "positive-0")
    mask = np.zeros(scan.hu.shape, np.uint8)
    mask[0, 100:110, 300:320] = 2
    (path := tmp_path / "mask.nii.gz").write_bytes(encode_nifti(scan, mask))
    nibabel.load(path).as_reoriented([[1, -1], [2, 1], [0, -1]]).to_filename(tmp_path / "reoriented.nii")
    paths = [cohort_directory / name for name in ("positive-0", "negative-0")]
    for name in ("mask.nii.gz", "reoriented.nii"):
        table = write_table(tmp_path / "scans.csv", path=paths, label=[1, 0], mask_path=[name, None])
        np.testing.assert_array_equal(read_records([table], None)[0].load().mask, mask > 0)


def test_mask_of_another_size_is_named(scan, tmp_path):
    for name in ("a.png", "b.png"):
        write_image(scan.hu[0], tmp_path / name)
    Image.new("L", (8, 8)).save(tmp_path / "outline.png")
    table = write_table(tmp_path / "scans.csv", path=["a.png", "b.png"], label=[1, 0], mask_path="outline.png")
    with pytest.raises(ScanError, match=r"outline.png has shape \(8, 8\)"):
        read_records([table], "brain")[0].load()


def test_unusable_scans_are_excluded_and_counted(scan, negative_record, tmp_path, capsys):
    records = [
        create_record("usable", 1, AnnotatedScan(scan)),
        negative_record,
        create_record("contrast", 1, AnnotatedScan(replace(scan, header={"ContrastBolusAgent": "Omnipaque"}))),
        create_record("contradicted", 0, AnnotatedScan(scan, mask=scan.hu > 60)),
    ]
    assert [scan.record.name for scan in cache_records(records, CONFIG, tmp_path)] == ["usable", "negative"]
    log = capsys.readouterr().err
    assert "Omnipaque" in log and "labelled negative" in log and "Excluded 2 of 4 scans" in log


def test_entries_are_reused_until_the_preprocessing_changes(scan, negative_record, tmp_path):
    records = [create_record("positive", 1, AnnotatedScan(scan)), negative_record]
    first = cache_records(records, CONFIG, tmp_path)
    second = cache_records([replace(record, load=None) for record in records], CONFIG, tmp_path)
    assert [scan.key for scan in first] == [scan.key for scan in second]
    assert cache_records(records, replace(CONFIG, image_size=64), tmp_path)[0].read_pixels().shape == (3, 1, 64, 64)


def test_parallel_workers_write_the_same_entries(cohort_directory, tmp_path, monkeypatch):
    paths = sorted(cohort_directory.iterdir())
    records = read_records([write_table(tmp_path / "scans.csv", path=paths, label=[0] * 4 + [1] * 4)], None)
    serial = cache_records(records, CONFIG, tmp_path / "serial")
    monkeypatch.setattr(cache, "MIN_SCANS_PER_WORKER", 4)
    parallel = cache_records(records, CONFIG, tmp_path / "parallel")
    np.testing.assert_array_equal(*([scan.read_pixels() for scan in scans] for scans in (serial, parallel)))
    assert len({scan.record.patient for scan in parallel}) == 8


def test_copies_in_other_formats_share_a_split(cohort_directory, tmp_path):
    scan = load_scan(cohort_directory / "positive-0")
    for index, hu in enumerate(scan.hu):
        write_image(cv2.resize(hu, (672, 672)), tmp_path / f"images/{index}.jpg")
    paths = [
        write_nifti(scan, tmp_path / "copy.nii.gz"),
        tmp_path / "images",
        *sorted(cohort_directory.iterdir())[::-1],
    ]
    table = write_table(tmp_path / "scans.csv", path=paths, label=[1] * 6 + [0] * 4, patient=range(10))
    records = [scan.record for scan in cache_records(read_records([table], "brain"), CONFIG, tmp_path / "cache")]
    assert [record.patient for record in records] == list("0023406789")
    for seed in range(10):
        splits = split_holdout(records, "test", 0.5, seed)
        assert splits[records[0]] == splits[records[1]] == splits[records[5]]


def test_patient_with_a_copy_in_the_test_split_is_excluded(scan, negative_record, tmp_path, capsys):
    records = [create_record(split, 1, AnnotatedScan(scan), split=split) for split in ("test", "train")]
    other = create_record("other", 1, AnnotatedScan(select_slices(scan, slice(1))), split="train")
    records.append(replace(other, patient="train"))
    cached = cache_records([*records, negative_record], CONFIG, tmp_path)
    assert [scan.record.name for scan in cached] == ["test", "negative"]
    assert "Excluded other from train: its patient also has a scan in test" in capsys.readouterr().err


def test_different_and_empty_scans_are_not_copies(positive_scan, negative_scan, scan):
    empty = replace(scan, hu=np.full_like(scan.hu, -1000))
    assert find_copies([compute_signature(item) for item in (positive_scan, negative_scan, empty, empty)]) == []
    assert find_copies([]) == []
