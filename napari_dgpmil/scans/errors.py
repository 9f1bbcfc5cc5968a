"""Convert the exceptions and warnings of parser libraries."""

import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

from .scan import ScanError


@contextmanager
def wrap_read_errors(name: object) -> Iterator[None]:
    """Re-raise any exception except CancelledError as a ScanError whose message starts with `name`."""
    try:
        yield
    except CancelledError:
        raise
    except ScanError as error:
        raise ScanError(f"{name}: {error}.") from None
    except MemoryError:
        raise ScanError(f"{name}: there is not enough memory to read it.") from None
    except Exception as error:  # Parsers raise nearly every exception type on corrupt input.
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        raise ScanError(f"{name}: the file is truncated, corrupt or unreadable ({detail}).") from error


@contextmanager
def suppress_parser_warnings() -> Iterator[None]:
    """Ignore warnings about non-conformant files, such as invalid UIDs. The readers validate what they use."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(pydicom|nibabel|nrrd|PIL)\b")
        yield
