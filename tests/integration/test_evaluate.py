"""`dgpmil evaluate`, from a label table to the report."""

import html
import re

import cv2
import numpy as np
import pandas as pd
import pytest

from napari_dgpmil import detect, load_scan
from napari_dgpmil.detection import pipeline
from napari_dgpmil.models.spec import ModelSpec
from napari_dgpmil.scans import encode_nifti
from napari_dgpmil_training.data.sources import read_records
from napari_dgpmil_training.evaluation.predictions import predict_scans
from support.phantom import write_dicom_series
from support.training_data import write_image, write_table

NAMES = ["positive-0", "positive-1", "positive-2", "negative-0", "negative-1"]


@pytest.fixture
def table_path(cohort_directory, tmp_path):
    paths = [cohort_directory / name for name in NAMES]
    return write_table(tmp_path / "scans.csv", path=paths, label=[1, 1, 1, 0, 0], split=["train", *["test"] * 4])


def read_sections(output_directory):
    """Return the HTML of each section of the report, by title."""
    page = (output_directory / "report.html").read_text("utf-8")
    return {html.unescape(title): body for title, body in re.findall(r"<h2>(.*?)</h2>(.*?)</section>", page, re.S)}


def test_report_accounts_for_every_scan(cohort_directory, dgpmil, model, tmp_path):
    scans = [load_scan(cohort_directory / name) for name in NAMES]
    probabilities = [detect(scan, model).probability for scan in scans]
    threshold = (min(probabilities[:3]) + max(probabilities[3:])) / 2
    results = [detect(scan, model, threshold=threshold) for scan in scans]
    mask = results[0].mask.copy()
    (tmp_path / "mask.nii.gz").write_bytes(encode_nifti(scans[0], mask))
    contrast_directory = write_dicom_series(scans[0], tmp_path / "contrast", ContrastBolusAgent="Omnipaque")
    table_path = write_table(
        tmp_path / "scans.csv",
        path=[*(cohort_directory / name for name in NAMES), contrast_directory],
        label=[1, 1, 0, 1, 0, 1],  # Two wrong labels make one error of each kind.
        mask_path=["mask.nii.gz", *[None] * 5],
        Site=["<b>A</b>"] * 3 + ["=B"] * 3,
    )
    options = f"--threshold={threshold}", "--prevalence=0.1", "--by=site"
    options += "--model", model.path, "--compare", model.path
    log = dgpmil("evaluate", table_path, "--out", output_directory := tmp_path / "report", *options).stderr

    table = pd.read_csv(output_directory / "scans.csv")
    assert list(table)[:8] == ["scan", "label", "probability", "low", "high", "status", "reason", "cautions"]
    assert table.probability[:5].tolist() == table.baseline_probability[:5].tolist() == pytest.approx(probabilities)
    assert table.uncertain[:5].tolist() == [result.uncertain for result in results] and "patient" not in table
    assert (table.dice[0], table.true_volume_ml[0]) == pytest.approx((1, results[0].volume_ml))
    assert table.status[5] == "not_assessed" and table.site[5] == "'=B"
    assert len(pd.read_csv(output_directory / "slices.csv")) == 15
    metrics = pd.read_csv(output_directory / "metrics.csv", index_col=["level", "metric"]).value
    assert metrics["scans"][["Sensitivity", "Specificity", "PPV"]].tolist() == pytest.approx([2 / 3, 1 / 2, 4 / 31])

    sections = read_sections(output_directory)
    assert f"Threshold: {threshold:.3f}." in sections["Verdicts"] and "1 not assessed" in log
    assert "prevalence of 10.0%" in sections["Scans"] and "data:image/png" in sections["Scans"]
    assert "negative-0" in sections["False negatives"] and sections["False negatives"].count("data:image/jpeg") == 1
    assert "positive-2" in sections["False positives"] and "Omnipaque" in sections["Not assessed"]
    assert "&lt;b&gt;A" in sections["By site"] and "DeLong" in sections["Comparison"]


def test_split_is_selected_or_reported_separately(table_path, dgpmil, tmp_path):
    dgpmil("evaluate", table_path, "--out", tmp_path / "test", "--split=test")
    assert len(pd.read_csv(tmp_path / "test/scans.csv")) == 4
    dgpmil("evaluate", table_path, "--out", tmp_path / "all")
    assert "By split" in read_sections(tmp_path / "all")


def test_report_is_written_when_no_scan_can_be_assessed(dgpmil, tmp_path):
    for name in ("a.nii", "b.nii"):
        (tmp_path / name).write_bytes(b"truncated")
    table_path = write_table(tmp_path / "a.csv", path=["a.nii", "b.nii"], label=[1, 0])
    dgpmil("evaluate", table_path, "--out", tmp_path / "report", "--by=label", "--compare=bundled")
    assert "2 not assessed" in read_sections(tmp_path / "report")["Verdicts"]


@pytest.mark.parametrize("name", ["scans.csv", "slices.csv", "metrics.csv", "report.html"])
def test_no_file_is_replaced(table_path, dgpmil, name):
    table_path = table_path.rename(table_path.with_name(name))
    content = table_path.read_bytes()
    assert "never overwritten" in dgpmil("evaluate", table_path, "--out", table_path.parent, status=2).stderr
    assert table_path.read_bytes() == content and list(table_path.parent.iterdir()) == [table_path]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--prevalence=14", "between 0 and 1"),
        ("--threshold=1.5", "must be a probability"),
        ("--by=scanner", "Available: path, label, split"),
        ("--split=validation", "No scan has the value"),
    ],
)
def test_bad_option_is_refused_before_any_output(table_path, dgpmil, tmp_path, option, cause):
    assert cause in dgpmil("evaluate", table_path, "--out", tmp_path / "report", option, status=2).stderr
    assert not (tmp_path / "report").exists()


def test_cropped_slices_reach_the_model_pixel_for_pixel(positive_scan, model, tmp_path, monkeypatch):
    size, preprocess_scan, inputs = model.spec.preprocessing.image_size, pipeline.preprocess_scan, []
    pixels = [write_image(cv2.resize(positive_scan.hu[14], (size, size)), tmp_path / f"{name}.png") for name in "ab"]
    table_path = write_table(tmp_path / "a.csv", path=["a.png", "b.png"], label=[1, 0], pixel_mm=[0.7, None])

    def record_input(*args, **kwargs):
        inputs.append(preprocess_scan(*args, **kwargs))
        return inputs[-1]

    monkeypatch.setattr(pipeline, "preprocess_scan", record_input)
    scans = predict_scans(read_records([table_path], "brain"), model).scans
    np.testing.assert_array_equal([item.pixels[0, 0] for item in inputs], pixels)
    assert scans.patient.nunique() == 1  # They are copies.


def test_feature_table_is_evaluated_by_a_matching_model_only(dgpmil, tmp_path):
    from napari_dgpmil.models.nn.torch_model import TorchModel

    spec = ModelSpec(
        "features", None, None, {"kind": "dgpmil", "input_dim": 1, "hidden_dims": [], "inducing_point_count": 4}
    )
    TorchModel(spec).to_model(spec).save(model_path := tmp_path / "gp.safetensors")
    columns = {
        "feature_0": range(4),
        "bag_name": list("aabb"),
        "bag_label": [1, 1, 0, 0],
        "instance_label": [1, 0, 0, 0],
    }
    table_path = write_table(tmp_path / "features.csv", **columns)
    assert "not fitted to features" in dgpmil("evaluate", table_path, "--out", tmp_path / "a", status=2).stderr
    dgpmil("evaluate", table_path, "--out", tmp_path / "b", "--model", model_path, "--threshold=0.001")
    scans, slices = (pd.read_csv(tmp_path / "b" / name) for name in ("scans.csv", "slices.csv"))
    assert scans.probability.tolist() == pytest.approx(slices.groupby("scan").probability.max().tolist())
    assert set(scans.verdict) == {"ICH suspected"} and "1 scan." in read_sections(tmp_path / "b")["False positives"]
