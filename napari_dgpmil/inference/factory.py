"""Creates the backend for a model and a device, once."""

import threading
from weakref import WeakKeyDictionary

from napari_dgpmil.models import Model, ModelError

from .backend import Backend
from .devices import DeviceError, create_device_error, find_gpu, is_out_of_memory
from .fallback import FallbackBackend
from .onnx_backend import OnnxBackend

# The torch backend on the CPU. In float32 it is the reference for the fast paths; in float16 it computes as CUDA does.
TORCH_CPU, TORCH_CPU_FLOAT16 = "torch-cpu", "torch-cpu-float16"

_backends: WeakKeyDictionary[Model, dict[str, Backend]] = WeakKeyDictionary()
_lock = threading.RLock()


def create_backend(model: Model, device: str = "auto") -> Backend:
    """Return the backend that runs `model` on `device`, one of DEVICES or a TORCH_CPU name.

    It lives as long as `model`. Under "auto", any failure of a GPU falls back to the CPU. A named GPU raises
    DeviceError, unless it lacks memory.
    """
    if model.spec.preprocessing is None:
        raise ModelError(f"The model {model.label} was fitted to a feature table, so it cannot read scans.")
    with _lock:
        backends = _backends.setdefault(model, {})
        if device not in backends:
            backends[device] = _start_backend(model, device)
        return backends[device]


def _start_backend(model: Model, device: str) -> Backend:
    if device == "cpu":
        return OnnxBackend(model)
    if device in (TORCH_CPU, TORCH_CPU_FLOAT16):
        return _start_torch_backend(model, "cpu", half_precision=device == TORCH_CPU_FLOAT16)
    requires_gpu, cpu_backend = device != "auto", create_backend(model, "cpu")
    try:
        gpu = find_gpu(device)
        return FallbackBackend(_start_torch_backend(model, gpu), cpu_backend, requires_gpu) if gpu else cpu_backend
    except DeviceError as error:
        if requires_gpu and not is_out_of_memory(error):
            raise
        # A new error, since the traceback of the raised one would keep `model` alive.
        return FallbackBackend(DeviceError(str(error)), cpu_backend, requires_gpu)


def _start_torch_backend(model: Model, device: str, half_precision: bool | None = None) -> Backend:
    try:
        from .torch_backend import TorchBackend

        return TorchBackend.from_model(model, device, half_precision)
    except Exception as error:  # Drivers and torch builds fail with many types.
        raise create_device_error(device, error) from error
