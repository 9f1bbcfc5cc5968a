"""`dgpmil reproduce` on the phantom and on synthetic tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from napari_dgpmil import detect, load_model, load_scan
from napari_dgpmil.inference import TORCH_CPU
from napari_dgpmil_training.evaluation.metrics import compute_auc
from support.phantom import write_nifti
from support.training import create_feature_bags, format_settings, write_cohort_table, write_feature_table


def read_metrics(output_directory, name="figures.csv"):
    assert "published" in (output_directory / "report.html").read_text("utf-8")
    return pd.read_csv(output_directory / name).set_index(["model", "data", "level", "measure"]).sort_index()


@pytest.fixture
def table_paths(cohort_directory, tmp_path):
    """A training table named rsna, and a test table named cq500 with a mask on the middle slices."""
    slice_labels, mask_paths = ["0 0 0"] * 4 + ["1 1 1"] * 4, []
    for directory in sorted(cohort_directory.glob("positive*")):
        scan = load_scan(directory)
        mask = np.zeros_like(scan.hu)
        mask[1, 200:260, 240:300] = 1
        mask_paths.append(write_nifti(replace(scan, hu=mask), tmp_path / f"{directory.name}-mask.nii.gz"))
    return (
        write_cohort_table(cohort_directory, tmp_path / "rsna.csv", slice_labels=slice_labels),
        write_cohort_table(
            cohort_directory, tmp_path / "cq500.csv", slice_labels=slice_labels, mask_path=[""] * 4 + mask_paths
        ),
    )


def test_lopez_perez_runs_from_scans_to_a_report(table_paths, short_directory, dgpmil, tmp_path):
    settings = format_settings(runs=1, epochs=1, size=192, gp_epochs=1, inducing=6, iterations=3, gps="vgpmil")
    settings += format_settings(feature_widths="", ablations="width=10")
    dgpmil("reproduce", "lopez-perez", *table_paths, "--out", output_directory := tmp_path / "out", *settings)
    table = read_metrics(output_directory)
    assert table.loc["vgpmil", "cq500", "scans", "AUC-ROC"].published == 0.906
    names = {"att-cnn", "mean-cnn", "vgpmil", "dgpmil2 width=10"}
    assert set(table.xs(("rsna", "slices", "kappa"), level=[1, 2, 3])["mean"].dropna().index) == names
    assert set(pd.read_csv(output_directory / "split.csv").part) == {"train", "validation", "test"}
    models = [load_model(path) for path in (output_directory / "models").iterdir()]
    assert {model.spec.name for model in models} == names
    assert [len(detect(short_directory, model).slices) for model in models] == [4] * len(names)


def test_three_window_recipes_refuse_raster_images(positive_scan, dgpmil, tmp_path):
    for index in range(4):
        pixels = (2.55 * (positive_scan.hu[12 + index] + 10)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    pd.DataFrame({"path": [f"{index}.png" for index in range(4)], "label": [0, 0, 1, 1]}).to_csv(
        tmp_path / "a.csv", index=False
    )
    arguments = tmp_path / "a.csv", "--picture-window=brain", "--out", tmp_path / "out"
    assert "only the brain window" in dgpmil("reproduce", "lopez-perez", *arguments, status=2).stderr


def test_teneggi_reports_the_auc_of_the_saved_models(table_paths, cohort_directory, dgpmil, tmp_path):
    settings = format_settings(pretrained=False, epochs=1, size=64, budgets=4, most_repeats=1, passes=1)
    settings += format_settings(spin_angles=1, spin_radii=1, saliency_slices=1)
    dgpmil("reproduce", "teneggi", *table_paths, "--out", output_directory := tmp_path / "out", *settings)
    table, cohort = read_metrics(output_directory)["mean"], pd.read_csv(table_paths[1])
    for name in ("strong", "weak"):
        model = load_model(*(output_directory / "models").glob(f"{name}-*"))
        scores = [detect(path, model, TORCH_CPU).probability for path in cohort.path]
        assert table[name, "cq500", "scans", "AUC-ROC"] == pytest.approx(compute_auc(cohort.label, scores))
        assert not np.isnan(table[f"{name} labels=4", "cq500", "scans", "AUC-ROC"])
        assert table[name].xs(("h-Shap", "slices"), level=[1, 2]).tolist() == [1]
    assert ("weak", "rsna", "sections by h-Shap", "F1") in table.index


def test_a_second_run_reuses_the_measurements_and_keeps_the_first_report(dgpmil, tmp_path, monkeypatch):
    for seed, name in enumerate(("rsna-test", "cq500")):
        write_feature_table(create_feature_bags(40, seed), tmp_path / f"{name}-8d-run0.csv")
    arguments = (
        "reproduce",
        "features",
        tmp_path,
        "--out",
        tmp_path,
        *format_settings(runs=1, gps="vgpmil", inducing=20),
    )
    dgpmil(*arguments)
    (tmp_path / "report.html").write_text("published, with the user's notes")
    monkeypatch.delattr("napari_dgpmil_training.papers.lopez_perez.train_paper_gp")
    dgpmil(*arguments)
    assert "notes" in (tmp_path / "report.html").read_text() and (tmp_path / "report-2.html").exists()
    pd.testing.assert_frame_equal(read_metrics(tmp_path), read_metrics(tmp_path, "figures-2.csv"))
    assert read_metrics(tmp_path)["mean"]["vgpmil", "cq500", "scans", "AUC-ROC"] > 0.9


def test_mnist_learns_a_digit_from_bag_labels(dgpmil, tmp_path):
    rng = np.random.default_rng(0)
    digits = rng.integers(10, size=1200)
    images = (rng.integers(100, size=(1200, 28, 28)) + 150 * (digits == 1)[:, None, None]).astype(np.uint8)
    np.savez(
        tmp_path / "mnist.npz", x_train=images[:600], y_train=digits[:600], x_test=images[600:], y_test=digits[600:]
    )
    settings = format_settings(gps="vgpmil", inducing=20, iterations=20, standardise=False)
    dgpmil("reproduce", "mnist", tmp_path / "mnist.npz", "--out", tmp_path, *settings)
    assert read_metrics(tmp_path)["mean"]["vgpmil", "mnist PCA", "slices", "AUC-ROC"] > 0.95
