"""The reader's labels for the scan and its slices, and the reader's name and comment."""

from dataclasses import replace
from functools import partial

from qtpy.QtWidgets import QLineEdit, QPlainTextEdit

from napari_dgpmil.reviews import ReviewEditor

from ..controls import create_column, create_row
from ..keys import Shortcut
from ..view.planes import Plane
from ..view.scan_view import ScanView
from ..workspace import Workspace
from .base import Panel


class ReviewBar(Panel):
    """Choosing a label again removes it."""

    def __init__(self, workspace: Workspace, view: ScanView) -> None:
        super().__init__(workspace, view)
        self._slice_labels: dict[int, int] = {}
        self.mark_button = self._create_toggle("Mark slice", self._mark_slice, Shortcut.MARK)
        self.bleed_button = self._create_toggle("Bleed", partial(self._label_scan, 1), Shortcut.BLEED)
        self.no_bleed_button = self._create_toggle("No bleed", partial(self._label_scan, 0), Shortcut.NO_BLEED)
        self.undo_button = self._create_button("Undo", partial(workspace.edit, ReviewEditor.undo), Shortcut.UNDO)
        create_row(self.mark_button, self.bleed_button, self.no_bleed_button, self.undo_button, parent=self)

    def refresh(self) -> None:
        editor = self._workspace.editor
        self._slice_labels = editor.review.slices if editor else {}
        self.setEnabled(editor is not None)
        self.mark_button.setEnabled(self._view.plane is Plane.AXIAL)
        self.bleed_button.setChecked(editor is not None and editor.review.label == 1)
        self.no_bleed_button.setChecked(editor is not None and editor.review.label == 0)
        self.undo_button.setEnabled(editor is not None and editor.can_undo)

    def show_slice(self, index: int) -> None:
        self.mark_button.setChecked(self._view.plane is Plane.AXIAL and self._slice_labels.get(index) == 1)

    def _mark_slice(self) -> None:
        index = self._view.get_voxel()[0]
        self._workspace.edit_review(
            lambda review: review.with_slices([index], None if review.slices.get(index) == 1 else 1)
        )

    def _label_scan(self, label: int) -> None:
        self._workspace.edit_review(
            lambda review: review.with_scan_label(None if review.scan_label == label else label)
        )


class NotesPanel(Panel):
    """The reader's name, which is recorded with each edit from then on, and a comment, which is saved as typed."""

    def __init__(self, workspace: Workspace, view: ScanView) -> None:
        super().__init__(workspace, view)
        self.reader_edit = QLineEdit(accessibleName="Reader")
        self.reader_edit.textEdited.connect(self._set_reader)
        self.reader_edit.returnPressed.connect(self.reader_edit.clearFocus)
        self.comment_edit = QPlainTextEdit(placeholderText="Comment on this scan", accessibleName="Comment")
        self.comment_edit.setTabChangesFocus(True)
        self.comment_edit.setMinimumHeight(40)
        self.comment_edit.textChanged.connect(self._save_comment)
        create_column(self.reader_edit, self.comment_edit, stretch=self.comment_edit, parent=self)

    def refresh(self) -> None:
        editor = self._workspace.editor
        reader, comment = (editor.review.reader, editor.review.comment) if editor else ("", "")
        self.reader_edit.setPlaceholderText(f"Reviewed by {reader}" if reader else "Your name (optional)")
        self.comment_edit.setEnabled(editor is not None)
        if comment != self.comment_edit.toPlainText() and not (editor and self.comment_edit.hasFocus()):
            self.comment_edit.blockSignals(True)
            self.comment_edit.setPlainText(comment)
            self.comment_edit.blockSignals(False)

    def _set_reader(self, name: str) -> None:
        self._workspace.reader_name = name.strip()
        if (editor := self._workspace.editor) and not editor.review.is_empty:
            self._save_fields(reader=name.strip())

    def _save_comment(self) -> None:
        self._save_fields(comment=self.comment_edit.toPlainText())

    def _save_fields(self, **fields: str) -> None:
        self._workspace.edit(lambda editor: editor.edit_review(partial(replace, **fields), undoable=False))
