"""Standard output that survives redirection under any code page."""

import codecs
import io
import sys

ERROR_HANDLER_NAME = "dgpmil-transliterate"
ASCII_EQUIVALENTS = str.maketrans({"–": "-", "−": "-", "×": "x", "≥": ">=", "≤": "<=", "±": "+/-", "…": "..."})


def configure_output_streams() -> None:
    """Make stdout and stderr transliterate or escape what their encoding lacks, instead of raising."""
    codecs.register_error(ERROR_HANDLER_NAME, _transliterate_characters)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=ERROR_HANDLER_NAME)


def _transliterate_characters(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    text = error.object[error.start : error.end].translate(ASCII_EQUIVALENTS)
    return text.encode("ascii", "backslashreplace").decode(), error.end
