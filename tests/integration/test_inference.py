import os
import subprocess
import sys

import numpy as np
import pytest

from napari_dgpmil import detect, load_model
from napari_dgpmil.inference import TORCH_CPU, TORCH_CPU_FLOAT16
from support.phantom import select_slices
from support.small_models import VERSION_1_CONVNEXT_PATH

# Stops at the first import of ONNX Runtime, so that a regression cannot send telemetry from this test.
TELEMETRY_SCRIPT = """
import os, sys

def exit_at_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(exit_at_import)
from napari_dgpmil.inference.onnx_backend import OnnxStage
OnnxStage(b"")
"""
DETECTION_SCRIPT = """
import sys
from napari_dgpmil import detect
print(detect(sys.argv[1], device="cpu").status, "torch" in sys.modules)
"""


def run_script(script, *arguments, **variables):
    command, environment = [sys.executable, "-c", script, *arguments], os.environ | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.split()


def test_telemetry_is_off_before_onnx_runtime_loads():
    assert run_script(TELEMETRY_SCRIPT, ORT_DISABLE_TELEMETRY="0") == ["1"]


def test_cpu_detection_imports_no_torch_and_stores_no_device_id(short_directory, tmp_path):
    directories = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"), str(tmp_path))
    assert run_script(DETECTION_SCRIPT, short_directory, **directories) == ["ich_suspected", "False"]
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_the_torch_backend_gives_the_result_of_the_onnx_backend(positive_scan, model):
    scan = select_slices(positive_scan, slice(9, 15))
    actual, expected = (detect(scan, model, device) for device in (TORCH_CPU, "cpu"))
    assert actual.status == expected.status == "ich_suspected"
    np.testing.assert_allclose(
        *([row.probability for row in result.slices] for result in (actual, expected)), atol=0.05
    )
    assert actual.volume_ml == pytest.approx(expected.volume_ml, rel=0.05)


def test_half_precision_gives_the_float32_result(positive_scan, model):
    scan = select_slices(positive_scan, slice(13, 16))
    actual, expected = (detect(scan, model, device) for device in (TORCH_CPU_FLOAT16, TORCH_CPU))
    assert 0 < abs(actual.probability - expected.probability) < 0.002
    assert actual.volume_ml == pytest.approx(expected.volume_ml, rel=0.01)


@pytest.mark.parametrize("device", ["cpu", TORCH_CPU])
def test_a_version_1_model_detects_without_a_mask(short_directory, device):
    result = detect(short_directory, load_model(VERSION_1_CONVNEXT_PATH), device)
    assert len(result.slices) == 4 and result.mask is None and result.volume_ml is None
