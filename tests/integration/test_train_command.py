"""`dgpmil train` on the phantom."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest

from napari_dgpmil import detect, load_model, load_scan
from napari_dgpmil.training_protocol import PARENT_PID_VARIABLE
from support.phantom import write_nifti
from support.training import create_feature_bags, format_settings, write_cohort_table, write_feature_table


@pytest.fixture
def table_path(cohort_directory, tmp_path):
    return write_cohort_table(cohort_directory, tmp_path / "scans.csv")


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "new.safetensors"


@pytest.fixture
def feature_arguments(tmp_path, output_path):
    """A quick training command."""
    table_path = write_feature_table(create_feature_bags(40), tmp_path / "features.csv")
    return "train", table_path, "--recipe=dgpmil2", "--out", output_path, *format_settings(inducing=4, gp_epochs=1)


def test_adapt_keeps_the_encoder_and_reports_a_comparison(
    table_path, output_path, dgpmil, model, positive_scan, monkeypatch
):
    monkeypatch.setenv(PARENT_PID_VARIABLE, str(os.getpid()))
    events = map(
        json.loads, dgpmil("train", table_path, "--out", output_path, "--set=gp_epochs=20").stdout.splitlines()
    )
    adapted = load_model(output_path)
    assert adapted.graphs["encoder"] == model.graphs["encoder"] and adapted.graphs["head"] != model.graphs["head"]
    assert adapted.extras["replay_sources"].max() == model.extras["replay_sources"].max() + 1
    result = detect(positive_scan, adapted)
    assert result.verdict == "ICH suspected" and result.model == adapted.label and result.model.startswith("new")
    (event,) = (event for event in events if "comparison" in event)
    assert event["comparison"]["columns"] == [model.label, adapted.label]
    assert "4 positive and 4 negative scans" in event["caution"]
    assert {path.name for path in output_path.parent.glob("new*")} == {"new.safetensors", "new.split.csv"}


def test_adapt_does_not_train_on_a_test_scan_or_its_copy(table_path, output_path, dgpmil, tmp_path):
    table = pd.read_csv(table_path).assign(split=["test", None, None, None, None, None, None, "test"])
    copy_row = {"path": write_nifti(load_scan(table.path[7]), tmp_path / "copy.nii"), "label": 1}
    pd.concat([table, pd.DataFrame([copy_row])]).to_csv(table_path, index=False)
    outcome = dgpmil("train", table_path, "--out", output_path, "--set=gp_epochs=2")
    assert pd.read_csv(tmp_path / "new.split.csv").part.tolist() == ["test", *["train"] * 6, "test", "test"]
    assert "2 positive and 1 negative scans" in outcome.stderr


def test_adapt_refuses_inverted_labels(cohort_directory, tmp_path, output_path, dgpmil):
    table_path = write_cohort_table(cohort_directory, tmp_path / "scans.csv", label=[1] * 4 + [0] * 4)
    assert "labels look inverted" in dgpmil("train", table_path, "--out", output_path, status=2).stderr
    assert not list(tmp_path.glob("new*"))


@pytest.mark.parametrize(("rows", "cause"), [([5, 6, 7], "only positive scans"), ([0, 1, 7], "at least 2 patients")])
def test_too_few_labels_are_refused(table_path, output_path, dgpmil, rows, cause):
    pd.read_csv(table_path).iloc[rows].to_csv(table_path, index=False)
    assert cause in dgpmil("train", table_path, "--out", output_path, status=2).stderr
    assert not list(output_path.parent.glob("new*"))


@pytest.mark.parametrize("name", ["new.safetensors", "new.split.csv", "new.safetensors.work/cache/notes.txt"])
def test_a_file_that_training_did_not_write_is_kept(table_path, output_path, dgpmil, tmp_path, name):
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user data")
    assert "exists" in dgpmil("train", table_path, "--out", output_path, status=2).stderr
    assert path.read_text() == "user data"


def test_an_explicit_work_directory_is_kept_even_at_the_default_path(feature_arguments, dgpmil, tmp_path):
    dgpmil(*feature_arguments, "--work", work_directory := tmp_path / "new.safetensors.work")
    assert list(work_directory.rglob("*.ckpt"))


def test_a_resumed_run_deletes_only_its_own_work_files(feature_arguments, output_path, dgpmil, tmp_path, monkeypatch):
    def fail_to_save(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("napari_dgpmil.models.Model.save", fail_to_save)
        dgpmil(*feature_arguments, status=2)
    work_directory = tmp_path / "new.safetensors.work"
    assert list(work_directory.rglob("*.ckpt"))
    (work_directory / "notes.txt").write_text("user data")
    dgpmil(*feature_arguments)
    assert output_path.exists() and (work_directory / "notes.txt").exists() and not list(work_directory.rglob("*.ckpt"))


def test_a_feature_table_trains_a_model_that_evaluates_but_reads_no_scans(
    dgpmil, tmp_path, output_path, short_directory
):
    train_path, test_path = (
        write_feature_table(create_feature_bags(40, seed), tmp_path / f"{seed}.csv") for seed in (0, 1)
    )
    dgpmil("train", train_path, "--recipe=vgpmil", "--out", output_path, *format_settings(iterations=20, inducing=20))
    dgpmil("evaluate", test_path, "--model", output_path, "--out", tmp_path / "report")
    probabilities = pd.read_csv(tmp_path / "report/scans.csv").groupby("label").probability
    assert probabilities.min()[1] > probabilities.median()[0]
    assert "feature table" in dgpmil("detect", short_directory, "--model", output_path, status=2).stderr


def test_two_processes_train_one_model_under_slurm(table_path, output_path, short_directory):
    settings = format_settings(size=192, epochs=1, scans_per_step=1, gp_epochs=2, inducing=6)
    arguments = ["train", table_path, "--recipe=dgpmil2", "--processes=2", "--device=cpu", "--out", output_path]
    environment = os.environ | {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "train", "SLURM_PROCID": "0"}
    environment[PARENT_PID_VARIABLE] = str(os.getpid())
    command = [sys.executable, "-m", "napari_dgpmil", *arguments, *settings]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0 and process.stderr.count("Saved") == 1, process.stderr
    events = [json.loads(line) for line in process.stdout.splitlines() if "Training att-cnn" in line]
    assert events[0]["completed_count"] == 2  # One step trains on a batch in each process.
    assert len(detect(short_directory, load_model(output_path)).slices) == 4
