"""Applying a review to a result, and editing it interactively with undo."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_dgpmil.detection import Lesion, Result, SparseMask
from napari_dgpmil.detection.lesions import LesionMeasurer
from napari_dgpmil.detection.mask import MaskPlane
from napari_dgpmil.detection.validation import validate_scan
from napari_dgpmil.models import SUBTYPES
from napari_dgpmil.scans import Scan, ScanReference

from .mask_edits import reject_labels, replace_planes, restore_label
from .review import Review, ReviewError, Segmentation
from .store import ReviewStore

MAX_UNDO_COUNT = 500


def apply_review(scan: Scan, result: Result, review: Review, measurer: LesionMeasurer | None = None) -> Result:
    """Return `result` with the mask, lesions and volume of `review`. The model's verdict is unchanged.

    `measurer`, a LesionMeasurer of `scan`, makes repeated calls incremental.
    """
    if not review.changes_lesions(result):
        return result
    segmentation = _validate_shape(review, scan).segmentation or Segmentation.from_result(result, scan.hu.shape)
    mask, measurer = review.filter_mask(segmentation.mask), measurer or LesionMeasurer(validate_scan(scan).scan)
    lesions = measurer.measure_lesions(mask, segmentation.get_classifications())
    return replace(
        result, sparse_mask=mask, lesions=lesions, volume_ml=measurer.compute_volume_ml(mask), is_edited=True
    )


def _validate_shape(review: Review, scan: Scan) -> Review:
    if review.segmentation and (shape := review.segmentation.mask.shape) != scan.hu.shape:
        raise ReviewError(f"The mask of review {review.scan_id} has the shape {shape}, not the scan's {scan.hu.shape}.")
    return review


class ReviewEditor:
    """Edits one scan's review. Each edit is saved at once; if saving fails, it raises and changes nothing.

    Attributes:
        mask: The writable uint8 labels, shaped like `scan.hu`. Paint in it, then call `commit_mask`. Every edit
            updates it in place.
        review: The saved review.
        reader: If not empty, each edit records this name in the review.
        lesions, rejected_lesions, volume_ml: The measurements of the saved mask.
        error_message: Why the saved review cannot be read. The editor then shows an empty one, and edits raise.
    """

    def __init__(
        self,
        scan: Scan,
        result: Result | None,
        path: Path | None = None,
        reference: ScanReference | None = None,
        store: ReviewStore | None = None,
    ) -> None:
        """Load the review of `scan` from `store`, and record the scan's location if it has moved.

        Args:
            scan: The scan to review.
            result: The model's unedited result, if there is one.
            path: The path that was searched for the scan, if it came from files.
            reference: The scan's entry in `find_scans(path)`.
            store: By default, the user's.
        """
        self._scan, self._model_result, self._path, self._reference = scan, result, path, reference
        self._store, self._measurer = store or ReviewStore(), LesionMeasurer(validate_scan(scan).scan)
        self._finder, self._model_segmentation = self._measurer.finder, Segmentation.from_result(result, scan.hu.shape)
        self._history: deque[tuple[Review, Review]] = deque(maxlen=MAX_UNDO_COUNT)  # before and after each edit
        self._displayed_mask, self.mask = SparseMask(scan.hu.shape), np.zeros(scan.hu.shape, np.uint8)
        self.review, self.reader = Review(scan.content_id), ""
        self.error_message: str | None = None
        try:
            self.review = _validate_shape(self._store.get_review(scan.content_id, scan.legacy_key), scan)
            if not self.review.is_empty and self.review != self._add_location(self.review):
                self.review = self._store.update_review(scan.content_id, self._add_location, scan.legacy_key)[1]
        except (ReviewError, OSError) as error:
            self.error_message = str(error)
        self._refresh_state()

    @property
    def result(self) -> Result | None:
        """The model's result with the review applied."""
        return self._model_result and apply_review(self._scan, self._model_result, self.review, self._measurer)

    @property
    def can_undo(self) -> bool:
        """Whether this editor has made an edit that is not yet undone."""
        return bool(self._history)

    def edit_review(self, change: Callable[[Review], Review], *, undoable: bool = True) -> None:
        """Apply `change` to the saved review. If `undoable`, it is one step of the undo history."""

        def change_and_sign(review: Review) -> Review:
            changed = change(review)
            return replace(changed, reader=self.reader) if self.reader and changed != review else changed

        before, after = self._save_change(change_and_sign)
        if undoable and after != self._add_location(before):
            self._history.append((before, after))

    def undo(self) -> None:
        """Revert this editor's last edit."""
        if not self._history:
            return
        before, after = self._history.pop()
        try:
            self._save_change(lambda review: review.revert_edit(before, after))
        except OSError:
            self._history.append((before, after))  # The disk may recover, unlike a conflict with another window.
            raise

    def preview_volume_ml(self, slice_indices: Iterable[int]) -> float | None:
        """Return the total volume with the uncommitted changes to `mask` on the slices `slice_indices`."""
        if self.volume_ml is None or (voxel_volumes := self._measurer.voxel_volumes_ml) is None:
            return None
        return self.volume_ml + sum(
            (np.count_nonzero(self.mask[i]) - np.count_nonzero(self._displayed_mask.get_plane(i))) * voxel_volumes[i]
            for i in set(slice_indices)
        )

    def commit_mask(self, slice_indices: Iterable[int]) -> None:
        """Save the changes to `mask` on the slices `slice_indices`.

        Only zero and nonzero matter: the lesions are the connected components, and keep their labels where possible.
        """
        planes, added_indices = {}, set()
        for index in set(map(int, slice_indices)):
            painted, saved = self.mask[index], self._displayed_mask.get_plane(index)
            is_lesion, was_lesion = painted > 0, saved > 0
            if (is_lesion > was_lesion).any():
                added_indices.add(index)
            if index in added_indices or np.count_nonzero(is_lesion) < np.count_nonzero(was_lesion):
                planes[index] = MaskPlane.encode(is_lesion.view(np.uint8))
            painted[:] = saved  # Until the change is saved.
        if planes:
            self.edit_review(lambda review: self._apply_stroke(review, planes, added_indices))

    def add_region(self, region: SparseMask) -> None:
        """Add the nonzero voxels of `region`, such as the output of `grow_region`."""
        for index, plane in region.planes.items():
            self.mask[index][plane.window] |= plane.decode()
        self.commit_mask(region.planes)

    def reject_lesion(self, label: int) -> None:
        """Move the lesion `label` from the mask to `rejected_lesions`."""
        self._edit_segmentation(lambda segmentation: reject_labels(segmentation, self._finder, [label]))

    def restore_lesion(self, label: int) -> None:
        """Move the lesion `label` from `rejected_lesions` back to the mask."""
        self._edit_segmentation(lambda segmentation: restore_label(segmentation, self._finder, label))

    def set_lesion_subtype(self, label: int, subtype: str) -> None:
        """Replace the subtypes of the lesion `label` with `subtype`, one of SUBTYPES."""
        if subtype not in SUBTYPES:
            raise ValueError(f"subtype is {subtype!r}, but must be one of {', '.join(SUBTYPES)}.")
        regions = self._finder.group_regions(self._displayed_mask).get(label, [])
        self._edit_segmentation(
            lambda segmentation: replace(
                segmentation,
                subtypes={**segmentation.subtypes, label: subtype},
                confirmed_slices=segmentation.confirmed_slices.union(region.slice_index for region in regions),
            )
        )

    def reset_mask(self) -> None:
        """Discard the mask and lesion edits, so that the model's lesions apply again."""
        self.edit_review(lambda review: replace(review, segmentation=None))

    def _get_segmentation(self, review: Review) -> Segmentation:
        return review.segmentation or self._model_segmentation

    def _edit_segmentation(self, change: Callable[[Segmentation], Segmentation]) -> None:
        def change_review(review: Review) -> Review:
            segmentation = self._get_segmentation(review)
            changed = change(segmentation)
            return review if changed == segmentation else replace(review, segmentation=changed)

        self.edit_review(change_review)

    def _apply_stroke(self, review: Review, planes: Mapping[int, MaskPlane | None], added: set[int]) -> Review:
        """Drawing on the slices `added` unsets their negative labels, and rejects the lesions of a negative scan."""
        segmentation = self._get_segmentation(review)
        if added and review.scan_label == 0:
            segmentation = reject_labels(segmentation, self._finder, self._finder.group_regions(segmentation.mask))
            review = review.with_scan_label(None)
        review = review.with_slices([index for index in added if review.slice_marks.get(index) == 0], None)
        segmentation = replace(segmentation, confirmed_slices=segmentation.confirmed_slices | added)
        return replace(review, segmentation=replace_planes(segmentation, self._finder, planes))

    def _add_location(self, review: Review) -> Review:
        if self._path is None or self._reference is None:
            return replace(review, series=review.series or self._scan.name)
        return replace(
            review,
            path=str(self._path.absolute()),
            series=self._reference.name,
            picture_window=self._reference.picture_window,
            patient=self._store.salt_patient_key(self._reference.patient_key) or review.patient,
        )

    def _save_change(self, change: Callable[[Review], Review]) -> tuple[Review, Review]:
        before, after = self._store.update_review(
            self.review.scan_id,
            lambda review: self._add_location(change(_validate_shape(review, self._scan))),
            self._scan.legacy_key,
        )
        self.review, self.error_message = after, None
        self._refresh_state()
        return before, after

    def _refresh_state(self) -> None:
        """Update `mask` and the measurements from `review`."""
        segmentation, measurer = self._get_segmentation(self.review), self._measurer
        mask, classifications = self.review.filter_mask(segmentation.mask), segmentation.get_classifications()
        for index in mask.find_changed_slices(self._displayed_mask):
            self.mask[index] = mask.get_plane(index)
        self._displayed_mask = mask
        self.lesions: tuple[Lesion, ...] = measurer.measure_lesions(mask, classifications)
        self.rejected_lesions = tuple(
            lesion
            for voxels in segmentation.rejected.values()
            for lesion in measurer.measure_lesions(voxels, classifications)
        )
        self.volume_ml = measurer.compute_volume_ml(mask)
