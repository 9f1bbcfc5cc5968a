"""The findings, which are runs of flagged slices, and the reader's decision on each."""

from functools import partial

from napari_dgpmil.detection import Finding, format_probability, format_slice_range
from napari_dgpmil.reports.text import format_finding

from ..controls import create_column, create_row
from ..keys import Shortcut
from ..view.planes import Plane
from ..view.scan_view import ScanView
from ..workspace import Workspace
from .base import Panel
from .text_table import TextRow, TextTable

COLUMNS = {
    "p": ("Peak probability", 38),
    "Slices": ("Slice range", 60),
    "Subtype": ("The likeliest subtype", None),
    "Review": ("Your decision", 80),
}
DECISION_TEXTS = {None: "", 1: "✓ accepted", 0: "✗ rejected"}


class FindingsPanel(Panel):
    """The findings by descending probability. The buttons act on the one in view."""

    def __init__(self, workspace: Workspace, view: ScanView) -> None:
        super().__init__(workspace, view)
        self._findings: list[Finding] = []
        self._decisions: list[int | None] = []  # for each finding, the label that all its slices have
        self._row_index: int | None = None  # of the finding in view
        self.table = TextTable("Findings", COLUMNS)
        self.table.row_chosen.connect(lambda row_index: view.go_to_slice(self._findings[row_index].peak))
        self.accept_button = self._create_toggle("✓ Accept", partial(self._decide, 1), Shortcut.ACCEPT)
        self.reject_button = self._create_toggle("✗ Reject", partial(self._decide, 0), Shortcut.REJECT)
        create_column(self.table, create_row(self.accept_button, self.reject_button), stretch=self.table, parent=self)

    def refresh(self) -> None:
        result, review = self._workspace.result, self._workspace.state and self._workspace.state.review
        self._findings, self._decisions = result.sorted_findings if result else [], []
        labels = review.slice_marks if review else {}
        for finding in self._findings:
            distinct_labels = {labels.get(index) for index in _get_indices(finding)}
            decision = distinct_labels.pop() if len(distinct_labels) == 1 else None
            self._decisions.append(0 if review and review.scan_label == 0 else decision)
        self.table.set_rows(list(map(_format_row, self._findings, self._decisions, strict=True)))

    def show_slice(self, index: int) -> None:
        rows = (row for row, finding in enumerate(self._findings) if index in _get_indices(finding))
        self._row_index = next(rows, None) if self._workspace.editor and self._view.plane is Plane.AXIAL else None
        self.table.set_current_row(self._row_index)
        for button, label in ((self.accept_button, 1), (self.reject_button, 0)):
            button.setEnabled(self._row_index is not None)
            button.setChecked(self._row_index is not None and self._decisions[self._row_index] == label)

    def _decide(self, label: int) -> None:
        """Give the slices of the finding in view `label`, or unmark them if they have it."""
        if (row_index := self._row_index) is not None:
            indices, mark = (
                _get_indices(self._findings[row_index]),
                None if self._decisions[row_index] == label else label,
            )
            self._workspace.edit_review(lambda review: review.with_slices(indices, mark))


def _get_indices(finding: Finding) -> range:
    return range(finding.first, finding.last + 1)


def _format_row(finding: Finding, decision: int | None) -> TextRow:
    slice_range = format_slice_range(finding.first, finding.last)
    cells = format_probability(finding.probability), slice_range, finding.subtype or "", DECISION_TEXTS[decision]
    return TextRow(cells, format_finding(finding))
