"""Exclusive access to a report's directory, and the rules for which of its files may be replaced."""

import hashlib
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path

from napari_dgpmil.files import OutputExistsError, open_atomically, remove_temporary_files, require_new_paths

from .items import ID_LENGTH
from .journal import Journal

PAGE_NAME = "report.html"
FINAL_FILE_NAMES = ("slices.csv", "lesions.csv", "results.json", "scans.csv", PAGE_NAME)  # in the order of writing
INCOMPLETE_TABLE_NAME = "scans.incomplete.csv"
JOURNAL_NAME, LOCK_NAME = ".dgpmil-journal.jsonl", ".dgpmil-journal.lock"
SCAN_FILE_PATTERNS = [f"{'[0-9a-f]' * ID_LENGTH}-*{suffix}" for suffix in (".nii.gz", ".dcm", ".html")]


class ReportDirectory:
    """Locked until `close`. Opening it fails if a report would replace a file of another run or of the user."""

    def __init__(self, path: Path, settings: dict[str, object] | None = None, *, resume: bool = False) -> None:
        """Lock `path` and open its journal. Raises OutputExistsError or ResumeError, and then changes nothing.

        Args:
            path: Created if necessary. It may hold unrelated files.
            settings: JSON values that determine the results, by their name in error messages. Without them, the
                report cannot be resumed, and its journal is deleted.
            resume: Continue the report in `path`, if there is one. Its `settings` must be equal.
        """
        from filelock import FileLock, Timeout  # Slow to import.

        self.path = path
        journal_path, lock_path = path / JOURNAL_NAME, path / LOCK_NAME
        path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as cleanup:
            try:
                (lock := FileLock(lock_path)).acquire(timeout=0)
            except Timeout:
                raise OutputExistsError(f"Another run is writing a report to {path}.") from None
            cleanup.callback(_remove_file, lock_path)
            cleanup.callback(lock.release)
            existing_path = self._find_report_file()
            if existing_path is None:
                journal_path.unlink(missing_ok=True)  # The user has deleted the visible files of a report.
            elif not journal_path.exists():
                require_new_paths(existing_path)
            elif not resume:
                raise OutputExistsError(
                    f"{path} already holds a report, which is never overwritten. "
                    "Choose another directory, or add --resume to continue that report."
                )
            if settings is None:
                cleanup.callback(_remove_file, journal_path)
            self.journal = cleanup.enter_context(closing(Journal(journal_path, settings or {})))
            for name in FINAL_FILE_NAMES:
                self._require_unmodified(path / name)
            if existing_path:
                remove_temporary_files(path)
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def write_final_files(self, contents: Iterable[Iterable[bytes]]) -> None:
        """Write the chunks in `contents` to each of FINAL_FILE_NAMES, then remove INCOMPLETE_TABLE_NAME."""
        (self.path / INCOMPLETE_TABLE_NAME).touch()
        for name, chunks in zip(FINAL_FILE_NAMES, contents, strict=True):
            digest = hashlib.sha256()
            with open_atomically(self.path / name, overwrite=True) as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
                self._require_unmodified(self.path / name)
                # Before the rename, so that a resumed run always recognizes the file as its own.
                self.journal.append_file_digest(digest.hexdigest())
        _remove_file(self.path / INCOMPLETE_TABLE_NAME)

    def _find_report_file(self) -> Path | None:
        """Return an existing path that a report could also write, if any."""
        paths = chain(
            (self.path / name for name in (INCOMPLETE_TABLE_NAME, *FINAL_FILE_NAMES)),
            *map(self.path.glob, SCAN_FILE_PATTERNS),
        )
        return next((path for path in paths if path.exists(follow_symlinks=False)), None)

    def _require_unmodified(self, path: Path) -> None:
        """Raise OutputExistsError if `path` exists with content that this report did not write."""
        with suppress(FileNotFoundError), path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() not in self.journal.file_digests:
                raise OutputExistsError(
                    f"{path} was edited or written by another program, and is never overwritten. "
                    "Move it, then repeat the command with --resume."
                )


def _remove_file(path: Path) -> None:
    with suppress(OSError):  # On Windows, another program may hold it open.
        path.unlink()
