"""A result as plain text, for the terminal, the widget and the reports."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from napari_dgpmil.detection import (
    Finding,
    Result,
    Status,
    format_interval,
    format_slice_range,
)

UNCERTAIN_NOTE = "Uncertain: the interval includes the threshold."
GROUPS = ("ICH suspected", "Uncertain", "Not assessed", "No ICH found")  # in order of urgency
STATUS_NAMES = {
    Status.ICH_SUSPECTED: "ICH suspected",
    Status.NO_ICH_FOUND: "No ICH found",
    Status.NOT_ASSESSED: "Not assessed",
}


def get_urgency_group(result: Result) -> str:
    """Return one of GROUPS. A negative result with partial coverage does not exclude ICH, so it is "Uncertain"."""
    is_partial_negative = result.status is Status.NO_ICH_FOUND and result.coverage
    return "Uncertain" if result.uncertain or is_partial_negative else STATUS_NAMES[result.status]


def format_title(source: str, result: Result) -> str:
    """Return the input path `source` and the name of the scan within it."""
    return source if source == result.scan else f"{source}: {result.scan}"


def format_finding(finding: Finding) -> str:
    """Return the slice range of `finding`, numbered from 1, and its subtype."""
    slice_range = f"Slice{'s' * (finding.first != finding.last)} {format_slice_range(finding.first, finding.last)}"
    return f"{slice_range}, likely {finding.subtype}" if finding.subtype else slice_range


def format_verdict(result: Result) -> str:
    """Return the verdict with its probability and interval, or with the reason that there is none."""
    if result.probability is None or result.low is None or result.high is None:
        return f"{result.verdict}: {result.reason}"
    return f"{result.verdict}  {format_interval(result.probability, result.low, result.high)}"


def format_notes(result: Result) -> list[str]:
    """Return the lines that qualify the verdict: uncertainty and grouped cautions."""
    cautions = [f"Caution: {caution}" for caution in group_cautions(result.cautions)]
    return [UNCERTAIN_NOTE] * result.uncertain + cautions


def group_cautions(cautions: Iterable[str]) -> list[str]:
    """Drop duplicates, and join the cautions that share the text before a colon or that differ only in numbers."""
    groups = defaultdict[str, list[str]](list)
    for caution in dict.fromkeys(cautions):
        topic, separator, detail = caution.partition(": ")
        group = groups[topic if separator else re.sub(r"\d[\d.,]*", "#", caution)]
        group.append(detail if group and separator else caution)
    return ["; ".join([*(text.removesuffix(".") for text in group[:-1]), group[-1]]) for group in groups.values()]


def format_tally_label(result: Result) -> str:
    """Return the category under which `format_tally` counts `result`."""
    label = STATUS_NAMES[result.status]
    if result.uncertain:
        return f"{label} (Uncertain)"
    return f"{label} (partial coverage)" if get_urgency_group(result) == "Uncertain" else label


def format_tally(label_counts: Counter[str]) -> str:
    """Return, for example, "3 scans: 2 ICH suspected, 1 Not assessed." from counts of `format_tally_label`."""
    counts = ", ".join(f"{count:,} {label}" for label, count in sorted(label_counts.items()))
    return f"{format_count(label_counts.total(), 'scan')}: {counts}."


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
