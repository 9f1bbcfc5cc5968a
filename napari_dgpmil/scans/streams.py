"""Binary stream adapters: decompression, size limits and random access."""

import bz2
import gzip
import io
import lzma
import tempfile
import threading
import weakref
import zlib
from collections.abc import Buffer, Callable
from compression import zstd
from typing import IO, cast

from .limits import check_byte_count

CHUNK_BYTES = 2**20
DECOMPRESSORS = {  # magic number -> stream opener
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")

type ReadRange = Callable[[int, int], bytes]  # (offset, byte_count) -> bytes, fewer at the end of the data


class _RangeReader(io.RawIOBase):
    def __init__(self, read_range: ReadRange, size: int) -> None:
        self._read_range, self._size, self._offset = read_range, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        offset += (0, self._offset, self._size)[whence]
        if offset < 0:
            raise OSError(f"negative file offset {offset}")
        self._offset = offset
        return offset

    def readinto(self, buffer: Buffer, /) -> int:
        view = memoryview(buffer)
        content = self._read_range(self._offset, min(len(view), CHUNK_BYTES))
        view[: len(content)] = content
        self._offset += len(content)
        return len(content)


def create_range_stream(read_range: ReadRange, size: int = 0) -> IO[bytes]:
    """Return a seekable stream over `read_range`. `size` is needed only to seek from the end."""
    return io.BufferedReader(_RangeReader(read_range, size))


def decompress_stream(stream: IO[bytes], max_bytes: int) -> IO[bytes]:
    """Return `stream` decompressed from its current offset, or unchanged if it has no compression magic number.

    Reading past `max_bytes` of decompressed data raises ScanError.
    """
    start = stream.tell()
    magic = stream.read(6)
    stream.seek(start)
    open_decompressor = next((value for key, value in DECOMPRESSORS.items() if magic.startswith(key)), None)
    if open_decompressor is None:
        return stream
    decompressed = cast(Callable[[IO[bytes]], IO[bytes]], open_decompressor)(stream)

    def read_range(offset: int, byte_count: int) -> bytes:
        check_byte_count(offset, max_bytes)
        decompressed.seek(offset)
        content = decompressed.read(byte_count)
        check_byte_count(offset + len(content), max_bytes)
        return content

    return create_range_stream(read_range)


def inflate_stream(stream: IO[bytes], window_bits: int) -> IO[bytes]:
    """Return a sequential stream that inflates `stream`; `window_bits` is as for zlib.decompressobj."""
    inflater = zlib.decompressobj(window_bits)

    def read_range(_offset: int, byte_count: int) -> bytes:
        while not inflater.eof:
            compressed = inflater.unconsumed_tail or stream.read(2**16)
            if (content := inflater.decompress(compressed, byte_count)) or not compressed:
                return content
        return b""

    return create_range_stream(read_range)


class Spool:
    """Thread-safe random access to a sequential stream, copied on demand to an anonymous temporary file."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)

    def read_range(self, offset: int, byte_count: int) -> bytes:
        """Return `byte_count` bytes from `offset`, or fewer at the end of the stream."""
        with self._lock:
            end = self._file.seek(0, io.SEEK_END)
            while end < offset + byte_count and (chunk := self._stream.read(CHUNK_BYTES)):
                end += self._file.write(chunk)
            self._file.seek(offset)
            return self._file.read(byte_count)
