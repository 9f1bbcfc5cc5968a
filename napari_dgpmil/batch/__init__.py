"""Resumable detection and export of many scans, for the CLI, `detect_many` and the worklist."""

from napari_dgpmil.reports.text import GROUPS, format_tally

from .dataframe import detect_many
from .exports import ExportSummary, export_scan, export_worklist
from .follow_up import FollowUpPair, find_follow_up_pairs
from .items import BatchItem, list_scans
from .options import BatchOptions
from .result_store import load_stored_result
from .worklist import WorklistEntry, assess_worklist

__all__ = [
    "GROUPS",
    "BatchItem",
    "BatchOptions",
    "ExportSummary",
    "FollowUpPair",
    "WorklistEntry",
    "assess_worklist",
    "detect_many",
    "export_scan",
    "export_worklist",
    "find_follow_up_pairs",
    "format_tally",
    "list_scans",
    "load_stored_result",
]
