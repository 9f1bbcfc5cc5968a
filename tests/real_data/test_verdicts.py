"""The bundled model's verdicts on real heads."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from napari_dgpmil import detect, load_scan
from support.scan_faults import keep_slices


@pytest.fixture(scope="module")
def positive_head(data_directory):
    return load_scan(data_directory / "heads/rsna-bleed")


def test_hemorrhage_is_found_on_the_labeled_slices(data_directory, positive_head, model):
    table = pd.read_csv(data_directory / "rsna/stage_2_train.csv").drop_duplicates().set_index("ID").Label
    labels = np.array([table[name.replace(".dcm", "_any")] for name in positive_head.slice_names])
    result = detect(positive_head, model)
    assert result.verdict == "ICH suspected"
    assert roc_auc_score(labels, [row.probability for row in result.slices]) >= 0.9
    assert labels[max(result.findings, key=lambda finding: finding.probability).peak] == 1


def test_negative_thin_scan_is_reported_on_its_acquired_slices(data_directory, model):
    result = detect(data_directory / "heads/cq500-ct3-thin", model)
    assert (result.verdict, len(result.slices), result.findings) == ("No ICH found", 120, ())


def test_vertex_alone_is_negative_only_where_it_was_imaged(positive_head, model):
    assert detect(keep_slices(positive_head, slice(32, 36)), model).verdict == "No ICH found in the 20 mm imaged"


def test_evidence_above_bone_in_a_negative_scan_is_discounted(data_directory, model):
    scan = load_scan(data_directory / "ct-ich/Patients_CT/119/brain", picture_window="brain")
    undiscounted = replace(model, spec=replace(model.spec, bone_discount=0.0))
    assert (detect(scan, model).verdict, detect(scan, undiscounted).verdict) == ("No ICH found", "ICH suspected")
