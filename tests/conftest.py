import os
from pathlib import Path

import pytest
from hypothesis import settings
from typer.testing import CliRunner

from napari_dgpmil import detect, load_model
from napari_dgpmil.cli import app
from napari_dgpmil_samples import create_phantom
from support.phantom import select_slices, write_dicom_series

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test touches the user's own reviews or models."""
    monkeypatch.setenv("DGPMIL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real scans and tables."""
    directory = os.environ.get("DGPMIL_TEST_DATA")
    if not directory:
        pytest.skip("needs real scans: set DGPMIL_TEST_DATA to their directory")
    return Path(directory)


@pytest.fixture(scope="session")
def model():
    return load_model()


@pytest.fixture(scope="session")
def positive_scan():
    """The phantom: (28, 448, 448), with a lesion in the left putamen on slices 11 to 17."""
    return create_phantom()


@pytest.fixture(scope="session")
def negative_scan():
    return create_phantom(has_hemorrhage=False)


@pytest.fixture(scope="session")
def positive_result(positive_scan, model):
    return detect(positive_scan, model)


@pytest.fixture(scope="session")
def positive_directory(positive_scan, tmp_path_factory):
    return write_dicom_series(positive_scan, tmp_path_factory.mktemp("positive"), patient_id="positive")


@pytest.fixture(scope="session")
def negative_directory(negative_scan, tmp_path_factory):
    return write_dicom_series(negative_scan, tmp_path_factory.mktemp("negative"), patient_id="negative")


@pytest.fixture(scope="session")
def short_directory(positive_scan, tmp_path_factory):
    """Four DICOM slices through the lesion."""
    return write_dicom_series(select_slices(positive_scan, slice(12, 16)), tmp_path_factory.mktemp("short"))


@pytest.fixture(scope="session")
def cohort_directory(positive_scan, negative_scan, tmp_path_factory):
    """Eight 3-slice patients in the subdirectories positive-0 to 3 and negative-0 to 3."""
    directory = tmp_path_factory.mktemp("cohort")
    for label, scan in (("positive", positive_scan), ("negative", negative_scan)):
        for index in range(4):
            name = f"{label}-{index}"
            write_dicom_series(select_slices(scan, slice(11 + index, 14 + index)), directory / name, f"ID-{name}")
    return directory


@pytest.fixture(scope="session")
def dgpmil():
    """Runs the command in this process, and checks its exit status."""

    def run_command(*arguments, status=0):
        outcome = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert outcome.exit_code == status, outcome.output
        return outcome

    return run_command
