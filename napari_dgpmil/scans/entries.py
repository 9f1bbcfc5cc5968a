"""Files on disk and inside archives."""

import errno
import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from . import limits
from .archives import open_archive
from .scan import ScanError
from .streams import decompress_stream

IGNORED_NAMES = ("__MACOSX", ".git", "System Volume Information")
OFFICE_DOCUMENT_ENTRIES = ("[Content_Types].xml", "META-INF/manifest.xml")  # Office Open XML, OpenDocument


class FileEntry(NamedTuple):
    """A file on disk or inside an archive."""

    root: str  # absolute directory, shared by all entries of one search
    relative_path: str  # of the file on disk, from `root`, with forward slashes
    entry_names: tuple[str, ...] = ()  # one name for each level of archive

    def __str__(self) -> str:
        # File name bytes that are not valid UTF-8 could not be printed or saved.
        return "/".join((self.relative_path, *self.entry_names)).encode(errors="replace").decode()

    @property
    def path(self) -> Path:
        """The file on disk: the outermost archive, for an entry of one."""
        return Path(self.root, self.relative_path)

    @property
    def directory(self) -> str:
        return str(self).rpartition("/")[0]

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    def get_size(self) -> int:
        """Return the size in bytes, before any gzip, bzip2, xz or Zstandard decompression."""
        if self.entry_names:
            return open_archive(self.path, self.entry_names[:-1]).get_entry_size(self.entry_names[-1])
        return self.path.stat().st_size

    @contextmanager
    def open(self, max_bytes: int | None = None) -> Iterator[IO[bytes]]:
        """Open the file, decompressing it up to `max_bytes` (default: MAX_BUFFERED_BYTES) if it is compressed."""
        with (
            open_archive(self.path, self.entry_names[:-1]).open_entry(self.entry_names[-1])
            if self.entry_names
            else open(os.path.join(self.root, self.relative_path), "rb")  # noqa: PTH118, PTH123 (pathlib is slower)
        ) as stream:
            yield decompress_stream(stream, max_bytes or limits.MAX_BUFFERED_BYTES)

    def list_archive(self, check_cancelled: Callable[[], None]) -> list[FileEntry]:
        """Return the entries of this archive, sorted by name. `check_cancelled` may raise."""
        names = open_archive(self.path, self.entry_names).read_index(check_cancelled)
        if any(name in names for name in OFFICE_DOCUMENT_ENTRIES):
            return []
        included = (name for name in sorted(names) if not any(map(_is_ignored, name.split("/"))))
        return [self._replace(entry_names=(*self.entry_names, name)) for name in included]

    def resolve_data_file(self, name: str) -> FileEntry:
        """Return the file `name` that this detached header refers to. It must lie under the header's directory."""
        relative_name = posixpath.normpath(name.replace("\\", "/"))
        outside_error = ScanError(f"its data file {name} is outside the header's directory")
        if PureWindowsPath(relative_name).anchor or relative_name.split("/")[0] == "..":
            raise outside_error
        *parents, own_path = self.relative_path, *self.entry_names
        data_path = posixpath.join(posixpath.dirname(own_path), relative_name)
        if parents:
            return self._replace(entry_names=(*parents[1:], data_path))
        entry = self._replace(relative_path=data_path)
        if not entry.path.resolve().is_relative_to(self.path.parent.resolve()):  # through a symbolic link
            raise outside_error
        return entry

    def exists(self) -> bool:
        """Return whether the entry is a regular file on disk or in its archive."""
        if self.entry_names:
            return self.entry_names[-1] in open_archive(self.path, self.entry_names[:-1]).read_index()
        return self.path.is_file()


def walk_files(path: Path) -> Iterator[FileEntry]:
    """Yield the file `path`, or every file under it in sorted order. A DICOMDIR selects its directory."""
    path = path.absolute()
    if not path.is_dir() and path.name.upper() != "DICOMDIR":
        yield FileEntry(str(path.parent), path.name)
        return
    root = str(path if path.is_dir() else path.parent)
    pending, visited = [""], set()
    while pending:
        directory = pending.pop()
        real_path = Path(root, directory).resolve()
        if real_path in visited:  # reached again through a symbolic link
            continue
        visited.add(real_path)
        try:
            with os.scandir(real_path) as listing:
                children = sorted(filter(_is_listed, listing), key=lambda child: child.name)
        except OSError:
            yield FileEntry(root, directory.rstrip("/") or ".")  # Opening it fails too, and is reported.
            continue
        subdirectories = {child.name for child in children if os.path.isdir(child)}  # noqa: PTH112 (never raises)
        yield from (FileEntry(root, directory + child.name) for child in children if child.name not in subdirectories)
        pending += [f"{directory}{name}/" for name in sorted(subdirectories, reverse=True)]


def _is_listed(child: os.DirEntry[str]) -> bool:
    """Exclude pipes and devices, which would block, and link loops. A broken link may be a lost slice."""
    if _is_ignored(child.name):
        return False
    try:
        if child.is_file() or child.is_dir():
            return True
        child.stat()
    except OSError as error:
        return error.errno != errno.ELOOP
    return False


def _is_ignored(name: str) -> bool:
    return name in IGNORED_NAMES or name.startswith("._")
