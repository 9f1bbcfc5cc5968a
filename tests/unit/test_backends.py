"""The torch backend runs here on the CPU, so the code that a GPU runs is tested against the ONNX backend."""

import gc
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from napari_dgpmil import load_model
from napari_dgpmil.inference import TORCH_CPU, create_backend, onnx_backend, torch_backend
from napari_dgpmil.inference.torch_backend import TorchBackend
from napari_dgpmil.models import WINDOWS
from napari_dgpmil.models.nn.gp_layer import SparseLayer
from napari_dgpmil.models.nn.quantization import simplify_convnext
from napari_dgpmil.models.nn.torch_model import TorchModel
from napari_dgpmil.models.outputs import EMPTY_MASK_LOGIT
from napari_dgpmil.models.spec import ModelSpec, PreprocessingConfig
from support.small_models import VERSION_1_CONVNEXT_PATH, create_decoder_model, create_pixels, create_positions_mm

both_backends = pytest.mark.parametrize("device", ["cpu", TORCH_CPU])


@pytest.fixture(scope="module")
def decoder_model():
    return create_decoder_model()


def assert_close_outputs(actual, expected, tolerance):
    """Compare every array, within `tolerance` times its largest magnitude or 1."""
    for name, values in vars(expected).items():
        if isinstance(values, np.ndarray):
            atol = tolerance * max(1, np.abs(values).max())
            np.testing.assert_allclose(getattr(actual, name), values, atol=atol, err_msg=name, strict=True)
        else:
            assert getattr(actual, name) == values


def assert_backends_agree(model, pixels):
    backends = create_backend(model, "cpu"), create_backend(model, TORCH_CPU)
    actual, expected = (backend.encode(pixels) for backend in backends)
    assert_close_outputs(actual, expected, 0.05)
    assert_close_outputs(*(backend.predict(expected, create_positions_mm(len(pixels))) for backend in backends), 1e-3)


@pytest.mark.parametrize("slab_count", [1, 2, 5])
def test_the_backends_agree_on_every_output(decoder_model, slab_count):
    assert_backends_agree(decoder_model, create_pixels(slab_count))


@pytest.mark.parametrize(
    ("encoder", "gp"),
    [
        ({"kind": "six-layer", "window_count": 1, "image_size": 190}, None),
        (
            {"kind": "six-layer", "window_count": 1, "image_size": 190},
            {"kind": "vgpmil", "input_dim": 8, "inducing_point_count": 4},
        ),
        ({"kind": "resnet-weak"}, None),
    ],
)
def test_the_backends_agree_on_the_papers_models(encoder, gp):
    torch.manual_seed(0)
    spec = ModelSpec("paper", PreprocessingConfig((WINDOWS["brain"],), 190), encoder, gp)
    assert_backends_agree(TorchModel(spec).to_model(spec), create_pixels(image_size=190))


@both_backends
def test_the_decoder_runs_only_on_slabs_that_pass_the_gate(decoder_model, device, monkeypatch):
    backend, pixels = create_backend(decoder_model, device), create_pixels(4)
    with torch.no_grad():
        ungated = TorchModel.from_model(decoder_model).encoder(torch.tensor(pixels) / 255)
    gate = ungated.logits[:, 0].quantile(0.5).item()
    for module in (onnx_backend, torch_backend):
        monkeypatch.setattr(module, "MASK_GATE_LOGIT", gate)
    output, passes = backend.encode(pixels), (ungated.logits[:, 0] >= gate).numpy()
    assert passes.sum() == 2 and output.mask_logits.shape == (4, 32, 32)
    np.testing.assert_allclose(output.mask_logits[passes], ungated.mask_logits[passes], atol=0.3)
    assert (output.mask_logits[~passes] == EMPTY_MASK_LOGIT).all()
    assert backend.encode(pixels, with_masks=False).mask_logits is None


@both_backends
def test_a_slabs_output_does_not_depend_on_its_batch_or_on_other_threads(decoder_model, device):
    backend, pixels = create_backend(decoder_model, device), create_pixels(6)
    with ThreadPoolExecutor(3) as pool:
        separate_logits = [output.logits[0] for output in pool.map(backend.encode, pixels[:, None])]
    np.testing.assert_allclose(separate_logits, backend.encode(pixels).logits, atol=1e-4)


@both_backends
def test_progress_reaches_the_slab_count_and_can_cancel(decoder_model, device):
    def cancel(completed_count, total_count):
        raise CancelledError

    backend, reports = create_backend(decoder_model, device), []
    backend.encode(create_pixels(6), lambda *counts: reports.append(counts))
    assert len(reports) > 1 and reports[-1] == (6, 6)
    with pytest.raises(CancelledError):
        backend.encode(create_pixels(6), cancel)


def test_the_gp_inputs_for_fine_tuning_are_those_of_inference(decoder_model):
    backend, torch_model = create_backend(decoder_model, "cpu"), TorchModel.from_model(decoder_model)
    output, positions_mm = backend.encode(create_pixels()), create_positions_mm()
    probabilities, _ = torch_model.gp.build_predictor()(
        torch.tensor(torch_model.compute_gp_inputs(output, positions_mm))
    )
    np.testing.assert_allclose(probabilities, backend.predict(output, positions_mm).slice_probabilities, atol=1e-3)


def test_the_prediction_stage_moves_to_another_device_whole(decoder_model):
    backend = create_backend(decoder_model, "cpu")
    inputs = backend.encode(create_pixels()).get_scan_inputs(create_positions_mm())
    stage = TorchModel.from_model(decoder_model).build_prediction_stage().to("meta")
    outputs = stage(**{name: torch.tensor(array).to("meta") for name, array in inputs.items()})
    assert {tensor.device.type for tensor in outputs.values()} == {"meta"}


def test_half_precision_agrees_with_float32(decoder_model):
    actual, expected = (
        TorchBackend.from_model(decoder_model, "cpu", half_precision).encode(create_pixels())
        for half_precision in (True, False)
    )
    assert_close_outputs(actual, expected, 0.01)
    assert (actual.logits != expected.logits).any()


def test_a_batch_that_overflows_float16_is_repeated_in_float32(decoder_model):
    weights = dict(decoder_model.weights)
    weights["encoder.backbone.stem.0.weight"] = weights["encoder.backbone.stem.0.weight"].astype(np.float32) * 1e7
    actual, expected = (
        TorchBackend.from_model(replace(decoder_model, weights=weights), "cpu", half_precision).encode(create_pixels())
        for half_precision in (True, False)
    )
    assert actual.is_finite
    assert_close_outputs(actual, expected, 0)


@torch.no_grad()
def test_the_simplified_convnext_computes_the_same_function(decoder_model):
    encoder, images = TorchModel.from_model(decoder_model).encoder, torch.tensor(create_pixels()) / 255
    torch.testing.assert_close(simplify_convnext(encoder)(images), encoder(images), atol=5e-3, rtol=1e-3)


def test_int8_weights_cannot_saturate_a_cpu_without_vnni(decoder_model):
    initializers = onnx.load_from_string(decoder_model.graphs["encoder"]).graph.initializer
    weights = [onnx.numpy_helper.to_array(item) for item in initializers if item.data_type == onnx.TensorProto.INT8]
    assert weights and 2 * 255 * max(np.abs(weight.astype(int)).max() for weight in weights) < 2**15


@both_backends
def test_a_backend_is_created_once_and_released_with_its_model(device):
    model = load_model(VERSION_1_CONVNEXT_PATH)
    backend_reference = weakref.ref(create_backend(model, device))
    assert create_backend(model, device) is backend_reference()
    del model
    gc.collect()
    assert backend_reference() is None


def test_gpytorchs_private_attributes_hold_its_public_variational_distribution():
    torch.manual_seed(0)
    layer = SparseLayer(2, 3, 4, linear_mean=True)
    for parameter in layer.variational_strategy.parameters():
        torch.nn.init.normal_(parameter)
    (mean, root), expected = layer.whitened_moments, layer.variational_strategy.variational_distribution
    torch.testing.assert_close((mean, root @ root.mT), (expected.mean, expected.covariance_matrix))
