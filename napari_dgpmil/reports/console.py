"""A result as the text output of `dgpmil detect`."""

from napari_dgpmil.detection import Result, format_interval, format_lesion

from .scan_report import format_summary
from .text import format_count, format_finding, format_title


def format_result(source: str, result: Result) -> str:
    """Return the summary, lesions, findings and flagged slices of `result`, under the input path `source`."""
    *summary, model_line = format_summary(result)
    lines = [*summary, *map(format_lesion, result.lesions), *map(format_finding, result.sorted_findings)]
    if result.findings:
        lines.append(f"{'Slice':>7}  {'Probability (90%)':<20}  Attention")
        lines += [
            f"{row.index + 1:>7}  {format_interval(row.probability, row.low, row.high):<20}  {row.attention:.2f}"
            for row in result.slices
            if row.flagged
        ]
    if result.slices:
        lines.append(f"{format_count(len(result.slices), 'slice')} assessed. {model_line}. Research use only.")
    return "\n  ".join(map(replace_control_characters, [format_title(source, result), *lines]))


def replace_control_characters(text: str) -> str:
    """Replace the characters with which header text or a file name could control a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
