"""The script that decodes frames for decoder_pool.py. It imports only the codec in use, so it starts quickly.

A request is a pickled tuple. A response is its length in 8 bytes, negative for an error message, followed by
its bytes. The script ends when its standard input closes, so it never outlives its parent.
"""

import faulthandler
import io
import os
import pickle
import struct
import sys
from collections.abc import Callable
from typing import cast

JPEG_LS_FRAME_MARKER = b"\xff\xf7"  # SOF55: length, precision, rows, columns, component count


def decode_jpeg(
    codestream: bytes, syntax: str, rows: int, columns: int, bits_allocated: int, bits_stored: int, is_signed: int
) -> bytes:
    """Decode a JPEG or JPEG-LS `codestream` in the transfer syntax `syntax`; the rest describe its pixels."""
    sys.modules["dl"] = None  # type: ignore[assignment]  # See this package's __init__.py.
    import gdcm

    fragment = gdcm.Fragment()
    fragment.SetByteStringValue(codestream)
    sequence = gdcm.SequenceOfFragments.New()
    sequence.AddFragment(fragment)
    element = gdcm.DataElement(gdcm.Tag(0x7FE0, 0x0010))
    element.SetValue(sequence.__ref__())
    image = gdcm.Image()
    image.SetNumberOfDimensions(2)
    image.SetDimensions((columns, rows, 1))
    image.SetPixelFormat(gdcm.PixelFormat(1, bits_allocated, bits_stored, bits_stored - 1, is_signed))
    image.SetPhotometricInterpretation(gdcm.PhotometricInterpretation(gdcm.PhotometricInterpretation.MONOCHROME2))
    image.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(syntax)))
    image.SetDataElement(element)
    pixels = image.GetBuffer()
    if pixels is None:
        raise ValueError("the JPEG codestream cannot be decoded")
    return pixels.encode("utf-8", "surrogateescape")  # GDCM returns bytes as str.


def decode_jpeg_ls(codestream: bytes, syntax: str, rows: int, columns: int, *pixel_format: int) -> bytes:
    """Decode a JPEG-LS `codestream`; the parameters are those of `decode_jpeg`."""
    check_shape(struct.unpack_from(">HHB", codestream, codestream.index(JPEG_LS_FRAME_MARKER) + 5), rows, columns)
    return decode_jpeg(codestream, syntax, rows, columns, *pixel_format)


def decode_jpeg_2000(codestream: bytes, _syntax: str, rows: int, columns: int, *_: int) -> bytes:
    """Decode a JPEG 2000 `codestream` of `rows` × `columns` pixels."""
    import openjpeg

    parameters = openjpeg.get_parameters(codestream)
    check_shape((parameters["rows"], parameters["columns"], parameters["samples_per_pixel"]), rows, columns)
    return openjpeg.decode(codestream, reshape=False).tobytes()


def check_shape(shape: tuple[object, ...], rows: int, columns: int) -> None:
    """Raise ValueError unless `shape` is (`rows`, `columns`, 1); a decoder allocates whatever a codestream claims."""
    if shape != (rows, columns, 1):
        raise ValueError(f"the codestream has shape {shape}, but the header states {rows} × {columns}")


DECODERS: dict[str, Callable[..., bytes]] = {
    "jpeg": decode_jpeg,
    "jpeg_ls": decode_jpeg_ls,
    "jpeg_2000": decode_jpeg_2000,
}


def serve_requests(timeout_seconds: float) -> None:
    """Respond to requests until the standard input closes. Exit if one takes longer than `timeout_seconds`."""
    requests, responses = cast(io.BufferedReader, sys.stdin.buffer), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library's output must not mix with the responses.
    while requests.peek(1):
        codec, *arguments = pickle.load(requests)
        faulthandler.dump_traceback_later(timeout_seconds, exit=True)  # This also fires inside native code.
        try:
            response, sign = DECODERS[codec](*arguments), 1
        except Exception as error:
            response, sign = (str(error) or type(error).__name__).encode(errors="replace"), -1
        faulthandler.cancel_dump_traceback_later()
        responses.write((sign * len(response)).to_bytes(8, signed=True) + response)
        responses.flush()


if __name__ == "__main__":
    serve_requests(float(sys.argv[1]))
