"""Random access to the entries of ZIP and tar archives. No entry is extracted under its own name."""

import os
import tarfile
import zipfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import IO

from . import limits
from .scan import ScanError
from .streams import CHUNK_BYTES, ReadRange, Spool, create_range_stream, decompress_stream

ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
DEFLATE64_METHOD = 9


class Archive:
    """The index of one archive. It is thread-safe and holds no handle on the archive's file."""

    def __init__(self, read_range: ReadRange, size: int, is_zip: bool) -> None:
        self._read_range = read_range
        self._zip_file = zipfile.ZipFile(create_range_stream(read_range, size)) if is_zip else None
        self._index: dict[str, zipfile.ZipInfo | tarfile.TarInfo] | None = None

    def read_index(
        self, check_cancelled: Callable[[], None] = lambda: None
    ) -> dict[str, zipfile.ZipInfo | tarfile.TarInfo]:
        """Return entry name -> metadata, for regular files and links. `check_cancelled` may raise."""
        if self._index is None:
            items = _list_zip_entries(self._zip_file) if self._zip_file else self._list_tar_entries(check_cancelled)
            if len(dict(items)) < len(items):
                raise ScanError("the archive has several entries with the same name; extract it first")
            self._index = dict(items)
        return self._index

    def get_entry_size(self, name: str) -> int:
        """Return the size in bytes of the entry `name`."""
        info = self._get_info(name)
        return info.file_size if isinstance(info, zipfile.ZipInfo) else info.size

    def open_entry(self, name: str) -> IO[bytes]:
        """Open the entry `name` for reading."""
        info = self._get_info(name)
        if isinstance(info, zipfile.ZipInfo) and self._zip_file:
            return self._zip_file.open(info)
        if isinstance(info, tarfile.TarInfo) and info.isfile() and (stream := self._open_tar().extractfile(info)):
            return stream
        raise ScanError("the archive entry is a symbolic link; extract the archive first")

    def _get_info(self, name: str) -> zipfile.ZipInfo | tarfile.TarInfo:
        index = self.read_index()
        if name not in index:
            raise ScanError(f"the archive has no entry {name}")
        info = index[name]
        return index.get(info.linkname, info) if isinstance(info, tarfile.TarInfo) and info.islnk() else info

    def _open_tar(self) -> tarfile.TarFile:
        return tarfile.TarFile(fileobj=create_range_stream(self._read_range))

    def _list_tar_entries(self, check_cancelled: Callable[[], None]) -> list[tuple[str, tarfile.TarInfo]]:
        tar_file, items, byte_count = self._open_tar(), [], 0
        for entry_count, info in enumerate(tar_file, start=1):
            check_cancelled()
            byte_count += info.size
            limits.check_byte_count(byte_count, limits.MAX_ARCHIVE_BYTES)
            if entry_count > limits.MAX_FILE_COUNT:
                raise ScanError(f"the archive exceeds the limit of {limits.MAX_FILE_COUNT:,} entries")
            if info.isfile() or info.islnk() or info.issym():
                items.append((info.name, info))
        # tarfile stops silently at a truncated or corrupt header. Reading to the end also verifies the checksum.
        if not self._read_range(tar_file.offset, CHUNK_BYTES).startswith(bytes(tarfile.BLOCKSIZE)):
            raise ScanError("the tar archive is truncated or corrupt: its end-of-archive marker is missing")
        return items


def open_archive(path: Path, entry_names: tuple[str, ...]) -> Archive:
    """Return the archive at `path`, or the nested one that `entry_names` leads to.

    Recent archives are cached: reading the index, or decompressing a tar, once for each scan would be quadratic.
    """
    status = path.stat()
    # A forked process must not share a spool's file offset with its parent.
    return _open_archive(path, entry_names, status.st_size, (status.st_mtime_ns, status.st_ctime_ns, os.getpid()))


@lru_cache(maxsize=4)
def _open_archive(path: Path, entry_names: tuple[str, ...], size: int, _cache_key: tuple[int, ...]) -> Archive:
    read_range: ReadRange = partial(_read_file_range, path)
    max_bytes = limits.MAX_BUFFERED_BYTES if entry_names else limits.MAX_ARCHIVE_BYTES
    if entry_names:
        if len(entry_names) >= limits.MAX_ARCHIVE_DEPTH:
            raise ScanError(f"it exceeds the limit of {limits.MAX_ARCHIVE_DEPTH} nested archives; extract it first")
        parent = open_archive(path, entry_names[:-1])
        size = parent.get_entry_size(entry_names[-1])
        limits.check_byte_count(size, max_bytes)
        read_range = Spool(parent.open_entry(entry_names[-1])).read_range
    stream = create_range_stream(read_range)
    if (decompressed := decompress_stream(stream, max_bytes)) is not stream:
        return Archive(Spool(decompressed).read_range, size, is_zip=False)
    name = (path.name, *entry_names)[-1]
    return Archive(read_range, size, is_zip=read_range(0, 4) in ZIP_MAGIC or name.lower().endswith(".zip"))


def _read_file_range(path: Path, offset: int, byte_count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(byte_count)


def _list_zip_entries(zip_file: zipfile.ZipFile) -> list[tuple[str, zipfile.ZipInfo]]:
    infos = [info for info in zip_file.infolist() if not info.is_dir()]
    limits.check_byte_count(sum(info.file_size for info in infos), limits.MAX_ARCHIVE_BYTES)
    if any(info.flag_bits & 1 for info in infos):
        raise ScanError("the ZIP archive is encrypted and needs a password; extract it first")
    if any(info.compress_type == DEFLATE64_METHOD for info in infos):
        raise ScanError("the ZIP archive uses Deflate64 compression, which is not supported; extract it first")
    return [(info.filename, info) for info in infos]
