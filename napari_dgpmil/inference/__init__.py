"""Running a model on a device. Importing this package imports neither torch nor ONNX Runtime."""

from napari_dgpmil.models.outputs import EncoderOutput, Prediction

from .backend import Backend
from .devices import (
    DEVICES,
    THREADS_VARIABLE,
    DeviceError,
    get_thread_count,
    list_devices,
    select_command_device,
    select_device,
)
from .factory import TORCH_CPU, TORCH_CPU_FLOAT16, create_backend
from .fallback import call_with_fallback

__all__ = [
    "DEVICES",
    "THREADS_VARIABLE",
    "TORCH_CPU",
    "TORCH_CPU_FLOAT16",
    "Backend",
    "DeviceError",
    "EncoderOutput",
    "Prediction",
    "call_with_fallback",
    "create_backend",
    "get_thread_count",
    "list_devices",
    "select_command_device",
    "select_device",
]
