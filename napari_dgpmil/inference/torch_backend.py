"""The torch backend, for CUDA, Apple's MPS and training. It also runs on the CPU."""

import copy
from typing import Self

import numpy as np
import torch

from napari_dgpmil.models import Model
from napari_dgpmil.models.nn.attention_cnn import AttentionCNN
from napari_dgpmil.models.nn.stages import DECODER_INPUTS, DecoderStage, EncoderStage, NamedTensors, PredictionStage
from napari_dgpmil.models.nn.torch_model import TorchModel
from napari_dgpmil.models.outputs import EMPTY_MASK_LOGIT, MASK_GATE_LOGIT, EncoderOutput, Prediction
from napari_dgpmil.progress import ProgressCallback, report_progress

from .devices import is_out_of_memory
from .image_ops import Image
from .torch_image_ops import download

CPU_BATCH_SIZE, GPU_BATCH_SIZE = 4, 64
MIN_HALF_PRECISION_CAPABILITY = (7, 0)  # Older NVIDIA GPUs have no tensor cores, and are slower in float16.


class TorchBackend:
    """The `Backend` that runs torch modules. Out of memory, it halves the batch size and gives a caution.

    Args:
        encoder: It is moved to `device` and put in evaluation mode, not copied.
        device: A torch device name.
        prediction_stage: By default, the encoder predicts without a GP.
        half_precision: Whether to run the encoder and the decoder in float16; by default, where that is faster.
    """

    def __init__(
        self,
        encoder: AttentionCNN,
        device: str,
        prediction_stage: PredictionStage | None = None,
        half_precision: bool | None = None,
    ) -> None:
        self.device, self._device_type = device, torch.device(device).type
        if half_precision is None:
            half_precision = (
                self._device_type == "cuda"
                and torch.cuda.get_device_capability(device) >= MIN_HALF_PRECISION_CAPABILITY
            )
        self._half_precision = half_precision
        prediction_stage = prediction_stage or PredictionStage(encoder)
        self._prediction_device = device
        if self._device_type == "mps":  # It has no float64, which VGPMIL needs.
            prediction_stage, self._prediction_device = copy.deepcopy(prediction_stage), "cpu"
        self._prediction_stage = prediction_stage.to(self._prediction_device)
        self._encoder_stage = EncoderStage(encoder).to(device).eval()
        self._decoder_stage = encoder.decoder and DecoderStage(encoder.decoder)

    @classmethod
    def from_model(cls, model: Model, device: str, half_precision: bool | None = None) -> Self:
        """Create the backend that runs `model`, with the other parameters as in the constructor."""
        torch_model = TorchModel.from_model(model)
        encoder = torch_model.encoder.to(memory_format=torch.channels_last)
        return cls(encoder, device, torch_model.build_prediction_stage(), half_precision)

    def upload(self, array: np.ndarray) -> Image:
        # Preprocessing runs in several threads, which MPS does not support.
        return array if self._device_type == "mps" else _convert_to_tensor(array, self.device)

    @torch.no_grad()
    def encode(
        self, pixels: Image, progress_callback: ProgressCallback | None = None, *, with_masks: bool = True
    ) -> EncoderOutput:
        batch_size = min(len(pixels), CPU_BATCH_SIZE if self._device_type == "cpu" else GPU_BATCH_SIZE)
        batches: list[dict[str, np.ndarray]] = []
        cautions: tuple[str, ...] = ()
        start = 0
        while start < len(pixels):
            try:
                batch = _convert_to_tensor(pixels[start : start + batch_size], self.device)
                batches.append(_download_tensors(self._encode_batch(batch, with_masks, self._half_precision)))
            except RuntimeError as error:
                if batch_size == 1 or not is_out_of_memory(error):
                    raise
                batch_size //= 2
                cautions = (f"The GPU ran short of memory, so the batch size was reduced to {batch_size}.",)
            else:
                start += len(batch)
                report_progress(progress_callback, start, len(pixels))
        return EncoderOutput.concatenate(batches, self.device, cautions)

    @torch.no_grad()
    def predict(self, encoder_output: EncoderOutput, positions_mm: np.ndarray) -> Prediction:
        arrays = encoder_output.get_scan_inputs(positions_mm)
        inputs = {name: _convert_to_tensor(array, self._prediction_device) for name, array in arrays.items()}
        outputs = _download_tensors(self._prediction_stage(**inputs))
        return Prediction(**outputs, device=self.device, cautions=encoder_output.cautions)

    def _encode_batch(self, pixels: torch.Tensor, with_masks: bool, half_precision: bool) -> NamedTensors:
        with torch.autocast(self._device_type, torch.float16, enabled=half_precision):
            outputs = self._encoder_stage(pixels)
            decoder_inputs = [outputs.pop(name) for name in DECODER_INPUTS if name in outputs]
            if with_masks and self._decoder_stage:
                outputs["mask_logits"] = torch.full_like(pixels[:, 0, ::2, ::2], EMPTY_MASK_LOGIT, dtype=torch.float32)
                if len(indices := (outputs["logits"][:, 0] >= MASK_GATE_LOGIT).nonzero()[:, 0]):
                    decoded = self._decoder_stage(*(maps[indices] for maps in decoder_inputs))
                    outputs["mask_logits"][indices] = decoded["mask_logits"]
        if half_precision and not torch.stack([values.sum() for values in outputs.values()]).isfinite().all():
            return self._encode_batch(pixels, with_masks, half_precision=False)  # float16 overflowed.
        return outputs


def _convert_to_tensor(image: Image, device: str) -> torch.Tensor:
    if isinstance(image, torch.Tensor):
        return image
    # `as_tensor` would warn of a read-only array, and neither accepts the negative strides of a flipped one.
    return torch.tensor(np.ascontiguousarray(image), device=device)


def _download_tensors(tensors: NamedTensors) -> dict[str, np.ndarray]:
    return {name: download(tensor) for name, tensor in tensors.items()}
