"""The start-up of `dgpmil detect`, which takes about as long as inference on one scan."""

import gc
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .models import Model

# pydicom imports these if present: to download its test files, and for codecs that only the decoder workers run.
UNUSED_OPTIONAL_MODULES = ("requests", "tqdm", "gdcm", "pylibjpeg", "libjpeg", "openjpeg", "PIL")


def prepare_detection(model_path: Path | None, device: str) -> Model:
    """Load the model in `model_path` and start its backend on one thread, while this one imports the libraries.

    An unusable model or `device` raises here, before the command has written anything.
    """
    with _accelerate_imports(), ThreadPoolExecutor(1) as executor:
        from .inference import create_backend
        from .models import load_model

        def start_model() -> Model:
            model = load_model(model_path)
            create_backend(model, "cpu")  # Hashing the file and creating the session both release the GIL.
            return model

        future = executor.submit(start_model)
        import_module(".scans.dicom.index", __package__)  # pydicom
        import_module(".batch.command", __package__)
        model = future.result()
    if device != "auto":
        create_backend(model, device)
    return model


@contextmanager
def _accelerate_imports() -> Iterator[None]:
    """In a new process, hide UNUSED_OPTIONAL_MODULES, and exclude what is imported from garbage collection."""
    if "numpy" in sys.modules:
        yield
        return
    hidden_names = [name for name in UNUSED_OPTIONAL_MODULES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden_names))  # type: ignore[arg-type]  # None makes the import fail.
    gc.disable()
    try:
        yield
    finally:
        for name in hidden_names:
            del sys.modules[name]
        gc.freeze()
        gc.enable()
