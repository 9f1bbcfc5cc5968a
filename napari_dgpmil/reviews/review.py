"""A reader's labels and mask edits for one scan, as immutable values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from napari_dgpmil.detection import Result, SparseMask
from napari_dgpmil.detection.lesions import LesionClassification
from napari_dgpmil.errors import UserError
from napari_dgpmil.scans import LegacyKey


class ReviewError(UserError):
    """A review cannot be read or changed. Its file is left unchanged."""


@dataclass(frozen=True)
class Segmentation:
    """The reader's own copy of the lesions. It replaces the model's, so it survives a change of model or threshold."""

    mask: SparseMask
    classifications: Mapping[int, LesionClassification] = field(default_factory=dict)  # the model's, by label
    subtypes: Mapping[int, str] = field(default_factory=dict)  # the reader's, by label
    rejected: Mapping[int, SparseMask] = field(default_factory=dict)  # the voxels removed from `mask`, by label
    confirmed_slices: frozenset[int] = frozenset()  # where the reader added voxels or chose a lesion's subtype

    @classmethod
    def from_result(cls, result: Result | None, shape: tuple[int, ...]) -> Segmentation:
        """Copy the lesions of `result`. Without a mask, return an empty segmentation of `shape`."""
        if result is None or result.sparse_mask is None:
            return cls(SparseMask(shape))
        classifications = {
            lesion.label: LesionClassification(lesion.subtype, lesion.additional_subtypes, lesion.probability)
            for lesion in result.lesions
        }
        return cls(result.sparse_mask, classifications)

    def get_classifications(self) -> dict[int, LesionClassification]:
        """Return the classification of each label, with the reader's subtype in place of the model's subtypes."""
        classifications = dict(self.classifications)
        for label, subtype in self.subtypes.items():
            probability = classifications.get(label, LesionClassification()).probability
            classifications[label] = LesionClassification(subtype, (), probability)
        return classifications


@dataclass(frozen=True)
class Review:
    """Labels are 1 for hemorrhage and 0 for none."""

    scan_id: str  # Scan.content_id
    scan_label: int | None = None  # as the reader set it; see `label`
    slice_marks: Mapping[int, int] = field(default_factory=dict)  # by slice index, as the reader set them; see `slices`
    # The last known location of the scan, from which training reads it.
    path: str = ""
    series: str | None = None
    picture_window: str | None = None
    patient: str = ""  # a salted hash, which keeps a patient's scans on one side of a split
    reader: str = ""
    comment: str = ""
    segmentation: Segmentation | None = None  # None until the mask or a lesion is edited
    legacy_scan_id: str | None = None  # the `scan_id` of the review that this one was migrated from and supersedes

    @property
    def slices(self) -> dict[int, int]:
        """The label of each slice that the reader marked or drew on. A `scan_label` of 0 overrides them."""
        edits = self.segmentation
        drawn = dict.fromkeys(edits.confirmed_slices.intersection(edits.mask.planes) if edits else (), 1)
        return {
            index: 0 if self.scan_label == 0 else mark for index, mark in sorted({**drawn, **self.slice_marks}.items())
        }

    @property
    def label(self) -> int | None:
        """The scan's label. Rejections alone do not make it 0, since the reader may not have seen every slice."""
        return 1 if 1 in self.slices.values() else self.scan_label

    @property
    def mask(self) -> SparseMask | None:
        """The edited mask, without what the reader rejected; None if it was never edited."""
        return self.filter_mask(self.segmentation.mask) if self.segmentation else None

    @property
    def lesion_subtypes(self) -> Mapping[int, str]:
        """The subtypes that the reader chose, by label."""
        return self.segmentation.subtypes if self.segmentation else {}

    @property
    def is_empty(self) -> bool:
        """Whether the review has no label, mask edit or comment."""
        return self.scan_label is None and not (self.slice_marks or self.comment or self.segmentation)

    def filter_mask(self, mask: SparseMask) -> SparseMask:
        """Return `mask` without the slices that are labelled negative, which are all if the scan is."""
        return mask.without_slices(i for i in mask.planes if self.scan_label == 0 or self.slice_marks.get(i) == 0)

    def changes_lesions(self, result: Result) -> bool:
        """Return whether `apply_review` changes the mask or the lesions of `result`. It needs no pixels."""
        mask = result.sparse_mask
        return self.segmentation is not None or (mask is not None and self.filter_mask(mask) != mask)

    def with_slices(self, indices: Iterable[int], label: int | None) -> Review:
        """Mark the slices `indices` with `label`, or unmark them with None. A positive mark unsets a negative scan."""
        marks = {**self.slice_marks, **dict.fromkeys(indices, label)}
        return replace(
            self,
            slice_marks={index: mark for index, mark in marks.items() if mark is not None},
            scan_label=None if label == 1 and self.scan_label == 0 else self.scan_label,
        )

    def with_scan_label(self, label: int | None) -> Review:
        """Set the scan's `label`. The slice marks and the mask are kept, and apply again once it is not 0."""
        return replace(self, scan_label=label)

    def migrate_to(self, scan_id: str, legacy_key: LegacyKey) -> Review:
        """Return this review, which is stored under `legacy_key`, for the current voxels and `scan_id` of its scan.

        If the slice axis has changed, the slice marks are reduced to the scan's label.
        """
        marks, indices = self.slices, legacy_key.slice_indices
        return replace(
            self,
            scan_id=scan_id,
            legacy_scan_id=self.scan_id,
            scan_label=self.scan_label if indices else self.label,
            slice_marks={new: marks[old] for old, new in enumerate(indices) if old in marks},
            segmentation=None,  # Version 1 has none, and a later one lies on the legacy voxel grid.
        )

    def revert_edit(self, before: Review, after: Review) -> Review:
        """Revert only what changed from `before` to `after`, and keep what another process has changed since."""
        if before.segmentation != after.segmentation != self.segmentation:
            raise ReviewError("The mask has since been edited in another window, so this edit cannot be undone.")
        indices = {index for index, _ in before.slice_marks.items() ^ after.slice_marks.items()}
        marks = {index: mark for index, mark in self.slice_marks.items() if index not in indices}
        marks |= {index: mark for index, mark in before.slice_marks.items() if index in indices}
        names = ("scan_label", "comment", "segmentation")
        reverted = {name: getattr(before, name) for name in names if getattr(before, name) != getattr(after, name)}
        return replace(self, slice_marks=marks, **reverted)
