"""The choice of a device and of a thread count."""

import logging
import os
import platform
import shutil

import psutil

from napari_dgpmil.errors import UserError

DEVICES = ("auto", "cpu", "cuda", "mps")
THREADS_VARIABLE = "DGPMIL_THREADS"
# Importing torch and starting a GPU takes about as long as each CPU thread needs for this many scans.
GPU_STARTUP_SCANS_PER_THREAD = 3

logger = logging.getLogger(__name__)


class DeviceError(UserError):
    """The requested device is absent or does not work."""


def select_device(device: str = "auto") -> str:
    """Resolve `device`, one of DEVICES, to "cpu" or to a GPU that runs torch.

    Raise DeviceError if a named GPU does not. Under "auto", log a warning and return "cpu".
    """
    try:
        return find_gpu(device) or "cpu"
    except DeviceError as error:
        if device != "auto":
            raise
        logger.warning(format_fallback_caution(error))
        return "cpu"


def select_command_device(device: str, scan_count: int) -> str:
    """Return `device`, or "cpu" in place of "auto" if the CPU finishes `scan_count` scans before a GPU starts."""
    return "cpu" if device == "auto" and scan_count <= GPU_STARTUP_SCANS_PER_THREAD * get_thread_count() else device


def list_devices() -> tuple[str, ...]:
    """Return the members of DEVICES that work on this machine. It may import torch."""
    return tuple(dict.fromkeys(("auto", "cpu", select_device())))


def find_gpu(device: str) -> str | None:
    """Return the GPU that `device` selects, or None for the CPU. Raise DeviceError if the GPU cannot run a kernel.

    Under "auto", torch is imported only on Apple silicon or with an NVIDIA driver.
    """
    if device not in DEVICES:
        raise DeviceError(f"Unknown device {device!r}. Choose from {', '.join(DEVICES)}.")
    is_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    if device == "cpu" or (device == "auto" and not is_apple_silicon and not shutil.which("nvidia-smi")):
        return None
    gpu = device if device != "auto" else "mps" if is_apple_silicon else "cuda"
    try:
        import torch

        if torch.cuda.is_available() if gpu == "cuda" else torch.backends.mps.is_available():
            torch.ones(
                1, device=gpu
            ).exp().item()  # `is_available` is also true of a GPU that torch has no kernels for.
            return gpu
    except Exception as error:  # Drivers and torch builds fail with many types.
        raise create_device_error(gpu, error) from error
    if device != "auto":
        raise DeviceError(f"The device {device} was requested, but PyTorch finds none on this machine.")
    return None


def create_device_error(gpu: str, cause: Exception) -> DeviceError:
    """Describe the failure of `gpu` by the first line of `cause`."""
    first_line = str(cause).strip().partition("\n")[0].rstrip(".")
    return DeviceError(f"The device {gpu} failed ({first_line or type(cause).__name__}).")


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a lack of GPU memory. MPS, cuBLAS and cuDNN have no exception type for it."""
    return "out of memory" in str(error) or "ALLOC_FAILED" in str(error)


def format_fallback_caution(error: DeviceError) -> str:
    """Return the caution of a result that the CPU computed after `error`."""
    return f"{error} The CPU was used instead."


def get_thread_count() -> int:
    """Return DGPMIL_THREADS if it is set, or else the number of physical cores that this process may use."""
    value = os.environ.get(THREADS_VARIABLE, "").strip()
    if not value:
        usable_cpu_count = os.process_cpu_count() or 1
        return min(usable_cpu_count, psutil.cpu_count(logical=False) or usable_cpu_count)
    if not value.isdecimal() or int(value) < 1:
        raise DeviceError(f"{THREADS_VARIABLE} is {value!r}, but must be a positive integer.")
    return int(value)
