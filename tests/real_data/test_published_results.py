"""Results of the papers that their authors' tables reproduce."""

import pandas as pd
import pytest


def test_delong_gives_the_published_p_values(data_directory, dgpmil, tmp_path):
    dgpmil("reproduce", "delong", data_directory / "features/teneggi-exam-scores.csv", "--out", tmp_path)
    p_values = pd.read_csv(tmp_path / "figures.csv").query("measure == 'DeLong p'").set_index("data")["mean"]
    assert p_values.to_dict() == pytest.approx({"rsna": 0.636, "cq500": 0.032, "ct-ich": 0.147}, abs=5e-4)


def test_vgpmil_reaches_the_published_auc_on_cq500(data_directory, dgpmil, tmp_path):
    settings = "--set=runs=1", "--set=gps=vgpmil", "--set=iterations=20"
    dgpmil("reproduce", "features", data_directory / "features", "--out", tmp_path, *settings)
    (row,) = pd.read_csv(tmp_path / "figures.csv").query("measure == 'AUC-ROC'").itertuples()
    assert row.mean > row.published - 0.02
