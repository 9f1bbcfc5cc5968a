"""A report: each scan's files as its result arrives, and the tables and report.html at the end."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from itertools import chain

from napari_dgpmil.detection import Status
from napari_dgpmil.files import write_atomically
from napari_dgpmil.progress import ProgressCallback
from napari_dgpmil.reports import tables
from napari_dgpmil.reports.page import encode_page
from napari_dgpmil.reports.schema import Record, encode_records
from napari_dgpmil.reports.summary import build_summary_section

from .engine import run_batch
from .items import BatchItem
from .journal import JournalEntry, ResumeError
from .options import BatchOptions
from .report_directory import INCOMPLETE_TABLE_NAME, PAGE_NAME, ReportDirectory
from .scan_output import ScanOutput

PAGE_TITLE = "ICH detection"
MAX_EMBEDDED_SCAN_COUNT = 100  # In a larger batch each scan has its own page, and report.html links to it.


class ReportWriter:
    """Writes one report. INCOMPLETE_TABLE_NAME exists from the first scan until the last file is written."""

    def __init__(self, directory: ReportDirectory) -> None:
        self._directory, self._journal = directory, directory.journal

    def write_batch(
        self,
        items: Sequence[BatchItem],
        options: BatchOptions,
        executor: Executor | None = None,
        progress_callback: ProgressCallback | None = None,
    ) -> Generator[Record]:
        """Run the `items` that the journal lacks, yield the record of every item in order, and finish the report.

        The arguments are those of `run_batch`.
        """
        self._require_journaled_scans(items)
        pending = {item.key: item for item in items if not self._reuse_entry(item)}
        columns = tables.get_scan_columns(options.include_identifiers)
        embed_sections = len(items) <= MAX_EMBEDDED_SCAN_COUNT
        with (
            closing(run_batch(list(pending.values()), options, executor, progress_callback)) as outputs,
            (self._directory.path / INCOMPLETE_TABLE_NAME).open("wb", buffering=0) as incomplete_table,
        ):
            incomplete_table.writelines(tables.encode_csv(columns, ()))
            for item in items:
                if item.key in pending:
                    self.add_output(item.key, item.export_id, next(outputs), embed_sections)
                record = self._journal.read_entry(item.key).record
                incomplete_table.write(tables.encode_csv_row(map(tables.build_scan_row(record).get, columns)))
                yield record
        self.finish([item.key for item in items], options.include_identifiers)

    def add_output(self, key: str, export_id: str, output: ScanOutput, embed_section: bool = True) -> None:
        """Write the files of `output` with the prefix `export_id`, then journal its record under `key`.

        Its HTML section goes into report.html if `embed_section`, and otherwise into a page of its own.
        """
        files = dict(output.files)
        if output.section and not embed_section:
            files[PAGE_NAME] = b"".join(encode_page(PAGE_TITLE, [output.section]))
        names = [f"{export_id}-{suffix}" for suffix in files]
        journaled_names = self._journal.read_entry(key).record["files"] if key in self._journal.offsets else []
        for name, content in zip(names, files.values(), strict=True):
            # The user may have edited a journaled file. Any other was left by a kill before the scan was journaled.
            if not (name in journaled_names and (self._directory.path / name).exists()):
                write_atomically(self._directory.path / name, content)
        record = {**output.record, "id": export_id, "files": names}
        section = output.section._replace(anchor=export_id) if output.section and embed_section else None
        self._journal.append_entry(key, JournalEntry(record, section))

    def finish(self, keys: Sequence[str], include_identifiers: bool = False) -> None:
        """Write the tables and report.html for the journaled scans with `keys`, in that order."""

        def read_records() -> Iterator[Record]:
            return (self._journal.read_entry(key).record for key in keys)

        def encode_table(columns: Sequence[str], build_rows: Callable[[Record], list[Record]]) -> Iterator[bytes]:
            rows = chain.from_iterable(map(build_rows, read_records()))
            return tables.encode_csv(columns, (map(row.get, columns) for row in rows))

        sections = (section for key in keys if (section := self._journal.read_entry(key).section))
        summary = build_summary_section(keys, lambda key: self._journal.read_entry(key).record)
        scan_columns = tables.get_scan_columns(include_identifiers)
        contents = (
            encode_table(tables.SLICE_COLUMNS, tables.build_slice_rows),
            encode_table(tables.LESION_COLUMNS, tables.build_lesion_rows),
            encode_records(read_records()),
            encode_table(scan_columns, lambda record: [tables.build_scan_row(record)]),
            encode_page(PAGE_TITLE, chain([summary], sections)),
        )
        self._directory.write_final_files(contents)

    def _require_journaled_scans(self, items: Sequence[BatchItem]) -> None:
        """Raise ResumeError if finishing the report with `items` would drop the row of an assessed scan."""
        keys = {item.key for item in items}
        for key in self._journal.offsets:
            if key not in keys and (record := self._journal.read_entry(key).record)["status"] != Status.NOT_ASSESSED:
                raise ResumeError(
                    f"The report in {self._directory.path} includes {record['source']}: {record['scan']}, which is not "
                    "in the given paths. Repeat its paths, or choose another directory."
                )

    def _reuse_entry(self, item: BatchItem) -> bool:
        """Return whether the journal has a result for the current files of `item`, and all of its exports exist."""
        if item.key not in self._journal.offsets:
            return False
        record, section = self._journal.read_entry(item.key)
        if record["id"] != item.export_id or record["status"] == Status.NOT_ASSESSED:
            return False
        if record["source"] != item.source:  # The same path, typed in another way.
            self._journal.append_entry(item.key, JournalEntry({**record, "source": item.source}, section))
        return all((self._directory.path / name).exists() for name in record["files"])
