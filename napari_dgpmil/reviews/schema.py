"""The review file's JSON schema. Its keys are fixed here, independently of the attribute names of `Review`."""

import json
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt

from napari_dgpmil.detection.lesions import LesionClassification
from napari_dgpmil.detection.mask import MAX_LABEL, MaskJson, SparseMask
from napari_dgpmil.models import SUBTYPES

from .review import Review, Segmentation

FORMAT_VERSION = 2


class NewerVersionError(ValueError):
    """A file's format_version is above FORMAT_VERSION."""


def _validate_subtype(name: str) -> str:
    if name not in SUBTYPES:
        raise ValueError(f"{name!r} is not one of {', '.join(SUBTYPES)}")
    return name


type _BinaryLabel = Literal[0, 1]
type _LesionLabel = Annotated[int, Field(ge=1, le=MAX_LABEL)]
type _Subtype = Annotated[str, AfterValidator(_validate_subtype)]


class _ClassificationRecord(BaseModel):
    subtype: _Subtype | None
    additional_subtypes: tuple[_Subtype, ...]
    probability: float | None


class _SegmentationRecord(BaseModel):
    mask: MaskJson
    model_lesions: dict[_LesionLabel, _ClassificationRecord]
    subtypes: dict[_LesionLabel, _Subtype]
    rejected_lesions: dict[_LesionLabel, MaskJson]
    confirmed_slices: list[NonNegativeInt]


class _ReviewRecord(BaseModel):
    """Version 1 lacks the last four keys, and its `patient` is not salted."""

    format_version: Literal[1, 2]
    scan_id: str
    scan_label: _BinaryLabel | None
    slices: dict[NonNegativeInt, _BinaryLabel]
    path: str
    series: str | None
    picture_window: str | None
    patient: str
    reader: str = ""
    comment: str = ""
    segmentation: _SegmentationRecord | None = None
    legacy_scan_id: str | None = None


def serialize_review(review: Review) -> bytes:
    """Return `review` as the content of a file in the current format version."""
    record = _ReviewRecord(
        format_version=2,
        scan_id=review.scan_id,
        scan_label=review.scan_label,  # type: ignore[arg-type]
        slices=review.slice_marks,  # type: ignore[arg-type]
        path=review.path,
        series=review.series,
        picture_window=review.picture_window,
        patient=review.patient,
        reader=review.reader,
        comment=review.comment,
        segmentation=_serialize_segmentation(review.segmentation) if review.segmentation else None,
        legacy_scan_id=review.legacy_scan_id,
    )
    return json.dumps(record.model_dump()).encode()


def parse_review(content: bytes, salt_patient_key: Callable[[str], str]) -> Review:
    """Read the file `content` of any version, migrating a version 1 hash with `salt_patient_key`.

    Raises NewerVersionError, or ValueError for invalid content.
    """
    values = json.loads(content)
    if (
        isinstance(values, dict)
        and isinstance(version := values.get("format_version"), int)
        and version > FORMAT_VERSION
    ):
        raise NewerVersionError
    record = _ReviewRecord.model_validate(values)
    return Review(
        scan_id=record.scan_id,
        scan_label=record.scan_label,
        slice_marks=record.slices,
        path=record.path,
        series=record.series,
        picture_window=record.picture_window,
        patient=salt_patient_key(record.patient) if record.format_version == 1 else record.patient,
        reader=record.reader,
        comment=record.comment,
        segmentation=_parse_segmentation(record.segmentation) if record.segmentation else None,
        legacy_scan_id=record.legacy_scan_id,
    )


def _serialize_segmentation(segmentation: Segmentation) -> _SegmentationRecord:
    return _SegmentationRecord(
        mask=segmentation.mask.to_json(),
        model_lesions={
            label: _ClassificationRecord(subtype=subtype, additional_subtypes=additional, probability=probability)
            for label, (subtype, additional, probability) in segmentation.classifications.items()
        },
        subtypes=dict(segmentation.subtypes),
        rejected_lesions={label: mask.to_json() for label, mask in segmentation.rejected.items()},
        confirmed_slices=sorted(segmentation.confirmed_slices),
    )


def _parse_segmentation(record: _SegmentationRecord) -> Segmentation:
    return Segmentation(
        mask=SparseMask.from_json(record.mask),
        classifications={
            label: LesionClassification(lesion.subtype, lesion.additional_subtypes, lesion.probability)
            for label, lesion in record.model_lesions.items()
        },
        subtypes=record.subtypes,
        rejected={label: SparseMask.from_json(mask) for label, mask in record.rejected_lesions.items()},
        confirmed_slices=frozenset(record.confirmed_slices),
    )
