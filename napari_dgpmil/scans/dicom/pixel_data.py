"""Read the pixel data element of an indexed file, without parsing its header again."""

import hashlib
import zlib
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from pydicom import uid
from pydicom.encaps import generate_frames

from ..errors import wrap_read_errors
from ..scan import ScanError
from .attributes import open_dataset, parse_elements
from .frames import DicomFile, Frame, PixelFormat

UNDEFINED_LENGTH = 0xFFFFFFFF


class PixelData(NamedTuple):
    """The pixel data of one file, as stored."""

    content: bytes
    vr: str | None
    shape: tuple[int, int]
    pixel_format: PixelFormat

    @property
    def frame_bytes(self) -> int:
        """The size of one uncompressed frame."""
        return self.shape[0] * self.shape[1] * self.pixel_format.bits_allocated // 8


def read_pixel_data(frame: Frame) -> tuple[bytes, PixelData]:
    """Return the header bytes and the pixel data of the file of `frame`."""
    file, syntax = frame.file, uid.UID(frame.file.pixel_format.transfer_syntax)
    if not syntax.is_transfer_syntax:
        raise ScanError(f"its transfer syntax, {syntax}, is not supported")
    with file.entry.open() as file_stream:
        stream = open_dataset(file_stream)[1] if syntax.is_deflated else file_stream
        header_bytes = stream.read(file.header_size)
        if zlib.crc32(header_bytes) != file.header_checksum:
            raise ScanError("the file has changed since the scan was listed")
        element = next(parse_elements(stream, file.pixel_format.is_implicit_vr, syntax.is_little_endian), None)
    if element is None or not element.value:
        raise ScanError("the file is truncated or corrupt: its pixel data is incomplete")
    pixel_data = PixelData(element.value, element.VR, frame.plane.shape, file.pixel_format)
    if not syntax.is_encapsulated:
        if getattr(element, "length", None) == UNDEFINED_LENGTH:
            raise ScanError("its pixel data is compressed, but TransferSyntaxUID does not name the compression")
        expected, actual = pixel_data.frame_bytes * file.pixel_format.frame_count, len(element.value)
        if not expected <= actual < expected + max(pixel_data.frame_bytes // frame.plane.shape[0], 256):
            raise ScanError(f"the file is truncated or corrupt: it has {actual:,} bytes of pixels, not {expected:,}")
    return header_bytes, pixel_data


class PixelDigests:
    """Hashes frames without decoding them, to tell copies from different images at the same position."""

    def __init__(self, check_cancelled: Callable[[], None]) -> None:
        self._check_cancelled = check_cancelled
        self._digests: dict[DicomFile, list[bytes]] = {}

    def __call__(self, frame: Frame) -> Hashable:
        if frame.file not in self._digests:
            self._check_cancelled()
            self._digests[frame.file] = []
            with suppress(ScanError), wrap_read_errors(frame):
                self._digests[frame.file] = _hash_frames(read_pixel_data(frame)[1])
        digests = self._digests[frame.file]
        # An unreadable frame equals no other.
        return (digests[frame.frame_index], frame.rescale) if frame.frame_index < len(digests) else frame


def _hash_frames(pixel_data: PixelData) -> list[bytes]:
    content, size, pixel_format = pixel_data.content, pixel_data.frame_bytes, pixel_data.pixel_format
    if uid.UID(pixel_format.transfer_syntax).is_encapsulated:
        frames = generate_frames(content, number_of_frames=pixel_format.frame_count)
    else:
        frames = (content[index * size : (index + 1) * size] for index in range(pixel_format.frame_count))
    return [hashlib.sha256(frame).digest() for frame in frames]
