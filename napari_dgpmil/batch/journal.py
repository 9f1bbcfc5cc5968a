"""The append-only file from which a report is resumed and its tables are built."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from napari_dgpmil.errors import UserError
from napari_dgpmil.reports.page import Section
from napari_dgpmil.reports.schema import Record

JOURNAL_VERSION = 1


class ResumeError(UserError):
    """A report cannot be resumed. Its files are unchanged."""


class JournalEntry(NamedTuple):
    record: Record
    section: Section | None  # only if report.html embeds it


class Journal:
    """JSON lines: the settings, then a line for each finished scan and for each table that was written.

    Only offsets are held in memory. A later line for the same scan supersedes an earlier one.
    """

    def __init__(self, path: Path, settings: Mapping[str, object]) -> None:
        """Open or create `path`. Raises ResumeError if it was written with other `settings`."""
        self.offsets: dict[str, int] = {}  # BatchItem.key -> byte offset of its line
        self.file_digests: set[str] = set()  # SHA-256 of each table and page that this report has written
        settings = {"journal version": JOURNAL_VERSION, **settings}
        self._file = path.open("a+b")
        try:
            self._index_lines(settings, path.parent)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def read_entry(self, key: str) -> JournalEntry:
        """Return the latest entry of the scan with `key`."""
        self._file.seek(self.offsets[key])
        line = json.loads(self._file.readline())
        return JournalEntry(line["record"], line["section"] and Section(**line["section"]))

    def append_entry(self, key: str, entry: JournalEntry) -> None:
        """Record `entry` as the result of the scan with `key`."""
        section = entry.section and entry.section._asdict()
        self.offsets[key] = self._append_line({"key": key, "record": entry.record, "section": section})

    def append_file_digest(self, digest: str) -> None:
        """Record that this report wrote a file whose SHA-256 is `digest`."""
        self._append_line({"sha256": digest})
        self.file_digests.add(digest)

    def _append_line(self, line: Mapping[str, object]) -> int:
        offset = self._file.seek(0, 2)
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        return offset

    def _index_lines(self, settings: Mapping[str, object], directory: Path) -> None:
        lines = self._read_lines()
        _, saved_settings = next(lines, (0, None))
        if saved_settings is None:
            self._append_line(settings)
            return
        for name, value in settings.items():
            if saved_settings.get(name) != value:
                raise ResumeError(
                    f"The report in {directory} was started with {name} {saved_settings.get(name)}, not {value}. "
                    "Repeat its options, or choose another directory."
                )
        for offset, line in lines:
            if "key" in line:
                self.offsets[line["key"]] = offset
            else:
                self.file_digests.add(line["sha256"])

    def _read_lines(self) -> Iterator[tuple[int, Record]]:
        """Yield each line with its offset. A line that a kill or a full disk cut short is removed."""
        offset = self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):
                self._file.truncate(offset)
                return
            try:
                content = json.loads(line)
            except ValueError:
                raise ResumeError(f"{self._file.name} is corrupt at byte {offset}. Choose another directory.") from None
            yield offset, content
            offset += len(line)
