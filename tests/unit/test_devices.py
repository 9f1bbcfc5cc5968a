import math
import os
import shutil
import sys
from concurrent.futures import CancelledError
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from napari_dgpmil import detect, load_model
from napari_dgpmil.detection import pipeline
from napari_dgpmil.inference import (
    THREADS_VARIABLE,
    DeviceError,
    create_backend,
    devices,
    factory,
    get_thread_count,
    list_devices,
    select_command_device,
    select_device,
)
from napari_dgpmil.inference.torch_backend import TorchBackend
from napari_dgpmil.models.nn.stages import EncoderStage, PredictionStage
from napari_dgpmil.scans import ScanError
from support.small_models import VERSION_1_CONVNEXT_PATH, create_pixels, create_positions_mm

NO_KERNEL_MESSAGE = "CUDA error: no kernel image is available for execution on the device"
SIMULATED_GPU = "cpu:0"  # a torch device with a name other than "cpu"


@pytest.fixture
def small_model():
    return load_model(VERSION_1_CONVNEXT_PATH)


@pytest.fixture
def nvidia_driver(monkeypatch):
    monkeypatch.setattr(devices.platform, "system", lambda: "Linux")
    monkeypatch.setattr(shutil, "which", lambda name: name)


@pytest.fixture
def gpu_without_kernels(nvidia_driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", create_failing_function(RuntimeError(f"{NO_KERNEL_MESSAGE}\nSearch for it.")))


@pytest.fixture
def simulated_gpu(monkeypatch):
    monkeypatch.setattr(factory, "find_gpu", lambda device: SIMULATED_GPU)


def create_failing_function(error):
    def raise_error(*arguments, **options):
        raise error

    return raise_error


def predict_scan(model, device, progress_callback=None):
    backend = create_backend(model, device)
    return backend.predict(backend.encode(create_pixels(4), progress_callback), create_positions_mm(4))


def assert_fell_back(model, device, cause):
    prediction = predict_scan(model, device)
    (caution,) = prediction.cautions
    assert prediction.device == "cpu" and cause in caution and "CPU was used" in caution and "\n" not in caution
    assert prediction.scan_probability == pytest.approx(predict_scan(model, "cpu").scan_probability, abs=0.01)


def test_a_working_gpu_is_used_without_a_caution(simulated_gpu, small_model):
    prediction = predict_scan(small_model, "auto")
    assert (prediction.device, prediction.cautions) == (SIMULATED_GPU, ())


def test_a_gpu_without_kernels_falls_back_only_under_auto(gpu_without_kernels, small_model, caplog):
    assert_fell_back(small_model, "auto", NO_KERNEL_MESSAGE)
    assert select_device("auto") == "cpu" and NO_KERNEL_MESSAGE in caplog.text
    assert list_devices() == ("auto", "cpu")
    for select in (select_device, lambda device: create_backend(small_model, device)):
        with pytest.raises(DeviceError, match=NO_KERNEL_MESSAGE):
            select("cuda")


def test_a_broken_torch_installation_falls_back(nvidia_driver, small_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_fell_back(small_model, "auto", "torch")


def test_an_absent_gpu_is_an_error_only_if_it_is_named(nvidia_driver, small_model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert predict_scan(small_model, "auto").cautions == ()
    for device, cause in (("cuda", "finds none"), ("tpu", "Unknown device")):
        with pytest.raises(DeviceError, match=cause):
            create_backend(small_model, device)


@pytest.mark.parametrize(
    "step", [(TorchBackend, "from_model"), (EncoderStage, "forward"), (PredictionStage, "forward")]
)
@pytest.mark.parametrize("error_type", [RuntimeError, TypeError])
def test_a_failure_at_any_step_falls_back_only_under_auto(simulated_gpu, small_model, monkeypatch, step, error_type):
    monkeypatch.setattr(*step, create_failing_function(error_type("cuDNN failed")))
    assert_fell_back(small_model, "auto", "cuDNN failed")
    with pytest.raises(DeviceError, match="cuDNN failed"):
        predict_scan(small_model, "cuda")


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_out_of_memory_halves_the_batch_and_then_falls_back(simulated_gpu, small_model, monkeypatch, device):
    def forward_within_limit(stage, pixels):
        if len(pixels) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(stage, pixels)

    forward, expected = EncoderStage.forward, predict_scan(small_model, device)
    monkeypatch.setattr(EncoderStage, "forward", forward_within_limit)
    max_batch_size = 3
    prediction = predict_scan(small_model, device)
    assert prediction.device == SIMULATED_GPU and "reduced to 2" in prediction.cautions[0]
    assert prediction.slice_probabilities == pytest.approx(expected.slice_probabilities, abs=1e-4)
    max_batch_size = 0
    assert_fell_back(small_model, device, "out of memory")
    max_batch_size = 4
    assert predict_scan(small_model, device).cautions == ()


def test_detect_uploads_each_slice_once_and_no_crop(simulated_gpu, model, positive_scan, monkeypatch):
    def record_upload(array, *arguments, **options):
        shapes.append(np.shape(array))
        return create_tensor(array, *arguments, **options)

    create_backend(model := replace(model), "cuda")  # A copy, since backends are cached for each model.
    create_tensor, shapes = torch.tensor, []
    monkeypatch.setattr(torch, "tensor", record_upload)
    result = detect(positive_scan, model, "cuda")
    slab_count = len(result.activation_maps.boxes)
    assert result.device == SIMULATED_GPU
    assert [shape for shape in shapes if math.prod(shape) > 1e5] == [positive_scan.hu.shape[1:]] * slab_count


@pytest.mark.parametrize(
    ("device", "message"), [("auto", "cuDNN failed"), ("cuda", "CUDA out of memory")], ids=["error", "memory"]
)
def test_a_failure_in_preprocessing_falls_back(simulated_gpu, small_model, positive_scan, monkeypatch, device, message):
    monkeypatch.setattr(torch.nn.functional, "grid_sample", create_failing_function(RuntimeError(message)))
    result, expected = (detect(positive_scan, small_model, name) for name in (device, "cpu"))
    assert (result.device, result.slices) == ("cpu", expected.slices)
    (caution,) = (caution for caution in result.cautions if caution not in expected.cautions)
    assert message in caution


def test_an_unsuitable_scan_is_not_a_gpu_failure(simulated_gpu, small_model, positive_scan, monkeypatch):
    monkeypatch.setattr(pipeline, "preprocess_scan", create_failing_function(ScanError("Wrong windows.")))
    assert detect(positive_scan, small_model, "cuda").reason == "Wrong windows."


def test_cancellation_is_not_a_gpu_failure(simulated_gpu, small_model):
    with pytest.raises(CancelledError):
        predict_scan(small_model, "cuda", create_failing_function(CancelledError()))


def test_a_command_starts_a_gpu_only_for_many_scans_or_on_request(monkeypatch):
    monkeypatch.setenv(THREADS_VARIABLE, "2")
    selected = [select_command_device(*arguments) for arguments in (("auto", 1), ("auto", 200), ("cuda", 1))]
    assert selected == ["cpu", "auto", "cuda"]


@pytest.mark.parametrize(
    ("variable", "usable_count", "core_count", "expected"),
    [("", 2, 64, 2), ("", 16, 8, 8), ("", 4, None, 4), ("3", 16, 8, 3)],
)
def test_the_thread_count_respects_affinity_and_its_variable(monkeypatch, variable, usable_count, core_count, expected):
    monkeypatch.setenv(THREADS_VARIABLE, variable)
    monkeypatch.setattr(os, "process_cpu_count", lambda: usable_count)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: core_count)
    assert get_thread_count() == expected


@pytest.mark.parametrize("variable", ["0", "-1", "two"])
def test_an_invalid_thread_count_is_refused(monkeypatch, variable):
    monkeypatch.setenv(THREADS_VARIABLE, variable)
    with pytest.raises(DeviceError, match=THREADS_VARIABLE):
        get_thread_count()
