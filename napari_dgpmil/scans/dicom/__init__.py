"""DICOM files to scans."""

import sys

# pydicom imports gdcm, which imports Python 2's `dl` and fails if any directory on sys.path has that name.
if "gdcm" not in sys.modules:
    _previous_module = sys.modules.get("dl")
    sys.modules["dl"] = None  # type: ignore[assignment]
    try:
        import pydicom  # noqa: F401
    finally:
        del sys.modules["dl"]
        if _previous_module:
            sys.modules["dl"] = _previous_module
