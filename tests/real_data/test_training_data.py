"""The readers on the public data sets."""

from collections import Counter

import numpy as np
from PIL import Image

from napari_dgpmil.models import WINDOWS
from napari_dgpmil.models.spec import PreprocessingConfig
from napari_dgpmil_training.data.cache import cache_records
from napari_dgpmil_training.data.sources import read_records


def test_ct_ich_masks_lie_on_the_positive_slices(data_directory):
    records = read_records([data_directory / "ct-ich"], None)
    assert Counter(record.label for record in records) == {1: 28, 0: 33}
    annotated = records[0].load()
    assert annotated.mask.any() and (annotated.mask.any(axis=(1, 2)) == annotated.slice_labels[:, 0]).all()


def test_rsna_series_has_its_slice_labels(data_directory):
    scans = [record.load() for record in read_records([data_directory / "rsna"], None) if record.label]
    longest = max(scans, key=lambda annotated: len(annotated.scan.hu))
    assert (len(longest.slice_labels), longest.slice_labels[:, 0].sum()) == (36, 11)


def test_teknofest_slices_and_masks_reach_the_cache_unchanged(data_directory, tmp_path):
    directory = data_directory / "teknofest-slices"
    records = read_records([directory], "brain")
    assert Counter(record.split for record in records) == {"train": 3192, "validation": 370, "test": 420}
    config = PreprocessingConfig((WINDOWS["brain"],), 320, crop_head=True, slab_mm=5.0)
    scans = cache_records(records[::200], config, tmp_path)
    assert len(scans) == 20
    for scan in scans:
        np.testing.assert_array_equal(scan.read_pixels()[0, 0], Image.open(directory / scan.record.name).convert("L"))
        mask = Image.open(directory / scan.record.columns["mask_path"]).convert("L") if scan.record.label else 0
        np.testing.assert_array_equal(scan.read_masks()[0], mask)
        assert scan.mask_annotated.all()
