"""The user data directory, and atomic file output that does not overwrite the user's files."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs

from .errors import UserError


class OutputExistsError(UserError):
    """An output path exists, and the command did not write it."""


def get_user_directory() -> Path:
    """Return the directory of reviews, stored results and retrained models. DGPMIL_HOME overrides it."""
    return Path(os.environ.get("DGPMIL_HOME") or platformdirs.user_data_path("napari-dgpmil"))


def require_new_paths(*paths: Path) -> None:
    """Raise OutputExistsError if any of `paths` exists. Call it before long work, so that a command fails early."""
    for path in paths:
        if path.exists(follow_symlinks=False):
            raise OutputExistsError(f"{path} exists, and is never overwritten. Choose another output path.")


@contextmanager
def open_atomically(path: Path, *, overwrite: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file in the directory of `path`, and rename it to `path` if the block succeeds.

    Args:
        path: The output file. Its parent directories are created.
        overwrite: Replace an existing file instead of raising OutputExistsError.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            require_new_paths(path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Delete what `open_atomically` left in `directory` when its process was killed."""
    for path in directory.glob(f".{'[0-9a-f]' * 32}.part"):
        path.unlink(missing_ok=True)


def write_new_file(path: Path, content: bytes) -> None:
    """Atomically create `path` with `content`. Raises OutputExistsError if `path` exists."""
    with open_atomically(path) as file:
        file.write(content)


def write_atomically(path: Path, content: bytes) -> None:
    """Atomically create or replace `path` with `content`. Only for the product's own stores, caches and checkpoints."""
    with open_atomically(path, overwrite=True) as file:
        file.write(content)
