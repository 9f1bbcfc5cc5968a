"""`dgpmil detect`: a batch with terminal output."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from napari_dgpmil.detection import Status
from napari_dgpmil.inference import select_command_device
from napari_dgpmil.reports.console import format_result, replace_control_characters
from napari_dgpmil.reports.schema import parse_result
from napari_dgpmil.reports.text import format_tally, format_tally_label

from .engine import run_batch
from .items import list_scans
from .options import BatchOptions, get_version
from .report_directory import PAGE_NAME, ReportDirectory
from .report_writer import ReportWriter
from .terminal_progress import show_progress


def run_detect_command(
    paths: Sequence[str],
    options: BatchOptions,
    *,
    picture_window: str | None = None,
    as_json: bool = False,
    report_directory: Path | None = None,
    resume: bool = False,
    job_count: int = 1,
) -> bool:
    """Print each result to stdout, and the progress and tally to stderr. Return whether every scan was assessed.

    Args:
        paths: Files or directories, as the user typed them.
        options: Applied to every scan.
        picture_window: The window that PNG or JPEG images were saved in.
        as_json: Print one JSON object for each scan.
        report_directory: Receives the report, if given.
        resume: Continue the report in `report_directory`.
        job_count: The number of worker processes; 1 works in this process.
    """
    tally, all_assessed = Counter[str](), True
    with ExitStack() as cleanup:
        directory = executor = None
        if report_directory:
            directory = ReportDirectory(report_directory, _get_report_settings(options), resume=resume)
            cleanup.callback(directory.close)
        with show_progress("Reading headers") as progress_callback:
            items = list_scans(paths, picture_window, progress_callback)
        options = replace(options, device=select_command_device(options.device, len(items)))
        if min(job_count, len(items)) > 1:
            from .process_pool import IsolatedProcessPool

            executor = cleanup.enter_context(IsolatedProcessPool(min(job_count, len(items))))
        progress_callback = cleanup.enter_context(show_progress("Assessing scans"))
        if directory:
            cleanup.enter_context(_suggest_resume_on_interrupt(directory.path))
            records = ReportWriter(directory).write_batch(items, options, executor, progress_callback)
        else:
            records = (output.record for output in run_batch(items, options, executor, progress_callback))
        for record in cleanup.enter_context(closing(records)):
            result = parse_result(record)
            tally[format_tally_label(result)] += 1
            all_assessed &= result.status is not Status.NOT_ASSESSED
            print(json.dumps(record) if as_json else format_result(record["source"], result), flush=True)
            for note in record["skipped"]:
                print(replace_control_characters(note), file=sys.stderr)
    if report_directory:
        print(f"Wrote {report_directory / PAGE_NAME}", file=sys.stderr)
    print(format_tally(tally), file=sys.stderr)
    return all_assessed


def _get_report_settings(options: BatchOptions) -> dict[str, object]:
    """Return what a resumed report must share with its first run, by the names that error messages use."""
    return {
        "napari-dgpmil": get_version(),
        "--model": options.get_model().label,
        "--threshold": options.threshold or "default",
        "--identifiers": options.include_identifiers,
        "--reviews": options.include_reviews,
        "--tables-only": not options.include_files,
    }


@contextmanager
def _suggest_resume_on_interrupt(report_directory: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt, OSError:
        print(f"The report in {report_directory} is incomplete. Add --resume to continue it.", file=sys.stderr)
        raise
