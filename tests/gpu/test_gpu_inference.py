from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from napari_dgpmil import detect, load_model
from napari_dgpmil.detection.preprocessing import preprocess_scan
from napari_dgpmil.inference import TORCH_CPU, create_backend, select_device
from napari_dgpmil.inference.torch_backend import TorchBackend
from support.small_models import VERSION_1_CONVNEXT_PATH

GPU = select_device()
pytestmark = pytest.mark.skipif(GPU == "cpu", reason="needs a CUDA or MPS GPU")


@pytest.fixture(scope="module")
def pixels(positive_scan, model):
    return preprocess_scan(positive_scan, model.spec.preprocessing).pixels


def get_intervals(result):
    return np.array([(row.probability, row.low, row.high) for row in result.slices])


@pytest.mark.parametrize("scan_fixture", ["positive_scan", "negative_scan"])
def test_the_gpu_gives_the_float32_result(scan_fixture, model, request):
    scan = request.getfixturevalue(scan_fixture)
    actual, expected = (detect(scan, model, device) for device in ("auto", TORCH_CPU))
    assert (actual.device, actual.status, actual.cautions) == (GPU, expected.status, expected.cautions)
    np.testing.assert_allclose(get_intervals(actual), get_intervals(expected), atol=0.01)
    assert actual.volume_ml == pytest.approx(expected.volume_ml, rel=0.02)


def test_the_gpu_is_deterministic_across_threads(positive_scan, model):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: detect(positive_scan, model, GPU), range(4)))
    assert len({result.slices for result in results}) == 1


def test_a_version_1_model_runs_on_the_gpu(positive_scan):
    model = load_model(VERSION_1_CONVNEXT_PATH)
    actual, expected = (detect(positive_scan, model, device) for device in (GPU, TORCH_CPU))
    assert actual.device == GPU and actual.mask is None
    np.testing.assert_allclose(get_intervals(actual), get_intervals(expected), atol=0.01)


def test_more_slabs_than_one_batch_keep_their_order(pixels, model):
    backend = create_backend(model, GPU)
    logits = backend.encode(np.tile(pixels, (5, 1, 1, 1))).logits
    np.testing.assert_allclose(logits, np.tile(backend.encode(pixels).logits, (5, 1)), atol=0.05)


@pytest.mark.skipif(GPU != "cuda", reason="needs CUDA's memory limit")
def test_a_memory_limit_reduces_the_batch_size(pixels, model):
    backend = TorchBackend.from_model(model, GPU)
    expected = backend.encode(pixels)
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 150e6
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.get_device_properties(0).total_memory)
    try:
        actual = backend.encode(np.tile(pixels, (3, 1, 1, 1)))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "batch size was reduced" in actual.cautions[0]
    np.testing.assert_allclose(actual.logits[: len(pixels)], expected.logits, atol=0.05)
