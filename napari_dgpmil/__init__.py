"""Find and measure intracranial haemorrhage on head CT: `detect("head/")`."""

import importlib
import os
from typing import TYPE_CHECKING

# ONNX Runtime reads this when it is imported. Child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from .batch import detect_many
    from .detection import detect
    from .models import load_model
    from .scans import ScanError, find_scans, load_scan, scan_from_array

__all__ = ["ScanError", "detect", "detect_many", "find_scans", "load_model", "load_scan", "scan_from_array"]
_MODULE_NAMES = {"detect": "detection", "detect_many": "batch", "load_model": "models"}  # The rest are in `scans`.


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that napari's start-up and `dgpmil --help` import none of them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULE_NAMES.get(name, 'scans')}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
