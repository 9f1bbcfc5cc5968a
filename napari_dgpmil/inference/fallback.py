"""Runs on the CPU when a GPU fails."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace

import numpy as np

from napari_dgpmil.errors import UserError
from napari_dgpmil.models.outputs import EncoderOutput, Prediction
from napari_dgpmil.progress import ProgressCallback

from .backend import Backend
from .devices import DeviceError, create_device_error, format_fallback_caution, is_out_of_memory


@dataclass(frozen=True)
class FallbackBackend:
    """The `Backend` that tries a GPU first, and repeats a failed call on the CPU with a caution."""

    gpu_backend: Backend | DeviceError  # the error, if the GPU did not start
    cpu_backend: Backend
    requires_gpu: bool  # if so, only a lack of memory falls back, and any other failure raises DeviceError

    @property
    def device(self) -> str:
        return "cpu" if isinstance(self.gpu_backend, DeviceError) else self.gpu_backend.device

    def upload(self, array: np.ndarray) -> np.ndarray:
        """Return `array` itself, which either device can encode. `call_with_fallback` preprocesses on the GPU."""
        return array

    def encode(
        self, pixels: np.ndarray, progress_callback: ProgressCallback | None = None, *, with_masks: bool = True
    ) -> EncoderOutput:
        return self._compute_output(lambda backend: backend.encode(pixels, progress_callback, with_masks=with_masks))

    def predict(self, encoder_output: EncoderOutput, positions_mm: np.ndarray) -> Prediction:
        if encoder_output.device == self.cpu_backend.device:
            return self.cpu_backend.predict(encoder_output, positions_mm)  # `encode` has given the caution.
        return self._compute_output(lambda backend: backend.predict(encoder_output, positions_mm))

    def _compute_output[Output: (EncoderOutput, Prediction)](self, call: Callable[[Backend], Output]) -> Output:
        if not isinstance(self.gpu_backend, DeviceError):
            return call_with_fallback(self, call)
        output: Output = call(self.cpu_backend)
        return replace(output, cautions=(*output.cautions, format_fallback_caution(self.gpu_backend)))


def call_with_fallback[Output](backend: Backend, call: Callable[[Backend], Output]) -> Output:
    """Return `call` of `backend`. If its GPU fails, repeat the whole call with a CPU backend that gives a caution.

    Unlike the fallback of a single method, this lets `call` keep data on the GPU between its steps.
    """
    if not isinstance(backend, FallbackBackend) or isinstance(backend.gpu_backend, DeviceError):
        return call(backend)
    try:
        return call(backend.gpu_backend)
    except CancelledError, UserError:
        raise
    except Exception as error:  # Drivers and torch builds fail with many types.
        failure = create_device_error(backend.device, error)
        if backend.requires_gpu and not is_out_of_memory(error):
            raise failure from error
    return call(replace(backend, gpu_backend=failure))
