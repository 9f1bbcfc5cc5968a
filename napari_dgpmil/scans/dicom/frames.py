"""The values of a DICOM header that sorting and loading need, so that each header is parsed once."""

import hashlib
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from .. import limits
from ..entries import FileEntry
from ..geometry import MAX_COORDINATE_MM, check_pixel_spacing
from ..scan import ScanError
from .attributes import PIXEL_KEYWORDS, Attributes, Header

CONTRAST_KEYWORDS = ("ContrastBolusAgent", "ContrastBolusRoute", "ContrastBolusVolume")
HEADER_KEYWORDS = (
    *("SOPClassUID", "Modality", "ImageType", "RescaleType", "SeriesDescription", "ProtocolName", "BodyPartExamined"),
    *("Manufacturer", "ManufacturerModelName", "ConvolutionKernel", "SliceThickness"),
    *CONTRAST_KEYWORDS,
    *("ContrastBolusStartTime", "ContrastBolusStopTime", "ContrastBolusTotalDose", "ContrastFlowRate"),
    *("ContrastFlowDuration", "ContrastBolusIngredient", "ContrastBolusIngredientConcentration"),
)
GEOMETRY_KEYWORDS = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
DEFAULT_GEOMETRY = ((0.0, 0.0, 0.0), (1.0, 0.0, 0.0, 0.0, 1.0, 0.0), (1.0, 1.0))  # for a lone slice without them
MAX_THICKNESS_MM = 50.0


class Series(NamedTuple):
    """What the files of one series share."""

    key: str  # SeriesInstanceUID as opaque text; without one, the directory, number and description
    patient_key: str
    number: str
    description: str
    has_uid: bool

    def format_name(self, directory: str) -> str:
        """Return the name of a scan of this series in `directory`. It holds no identifier."""
        number = self.number or (_hash_identifier(self.key)[:8] if self.has_uid else "")
        return " ".join(filter(None, (directory and f"{directory}:", "Series", number, self.description)))


class Identifiers(NamedTuple):
    """The keys of `Scan.identifiers`."""

    PatientID: str
    StudyDate: str
    StudyTime: str
    AccessionNumber: str
    StudyInstanceUID: str
    SeriesInstanceUID: str


class Plane(NamedTuple):
    """What the slices of one stack share, up to rounding."""

    shape: tuple[int, int]
    orientation: tuple[float, ...]  # ImageOrientationPatient
    spacing_mm: tuple[float, ...]

    @property
    def axes(self) -> np.ndarray:
        """(2, 3) unit vectors of increasing row and column, as stored."""
        axes = np.reshape(self.orientation, (2, 3))[::-1]
        return axes / np.linalg.norm(axes, axis=1, keepdims=True)


class PixelFormat(NamedTuple):
    transfer_syntax: str
    is_implicit_vr: bool  # as found, which in some files contradicts the transfer syntax
    keyword: str  # of the pixel data element
    frame_count: int
    bits_allocated: int
    bits_stored: int
    is_signed: bool
    is_lossy: bool  # LossyImageCompression
    has_functional_groups: bool
    padding: tuple[int, ...]  # the ends of the range of stored values outside the field of view; may be empty


class DicomFile(NamedTuple):
    entry: FileEntry
    header_size: int  # in bytes: the offset of the pixel data element
    header_checksum: int
    pixel_format: PixelFormat


class Frame(NamedTuple):
    """One slice of a file. Equal tuples and strings are shared between frames."""

    file: DicomFile
    frame_index: int
    plane: Plane
    origin_mm: tuple[float, ...]
    missing_keywords: tuple[str, ...]  # of GEOMETRY_KEYWORDS; `plane` and `origin_mm` hold defaults for these
    thickness_mm: float | None
    rescale: tuple[float, float]  # slope, intercept
    acquisition: str
    instance_number: str
    header_values: tuple[str, ...]  # of HEADER_KEYWORDS
    identifiers: Identifiers

    def __str__(self) -> str:
        return f"{self.file.entry} frame {self.frame_index + 1}" if self.frame_index else str(self.file.entry)


class Interner:
    """Returns one shared object for equal values, which keeps the index of a million files small."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Hashable] = {}

    def __call__[Value: Hashable](self, value: Value) -> Value:
        return cast(Value, self._values.setdefault(value, value))


def build_series(header: Header, directory: str) -> Series:
    """Return the series of the file in `directory` that has `header`."""
    series_uid, patient_id = header.get_string("SeriesInstanceUID"), header.get_string("PatientID")
    number, description = header.get_string("SeriesNumber"), header.get_string("SeriesDescription")
    key = series_uid or f"{directory}/{number} {description}"
    return Series(key, patient_id and _hash_identifier(patient_id), number, description, bool(series_uid))


def build_frames(entry: FileEntry, header: Header, intern: Interner) -> Iterator[Frame]:
    """Yield the frames of the file `entry`, which has `header`, sharing equal values through `intern`."""
    shape, pixel_format = (header.get_integer("Rows"), header.get_integer("Columns")), _get_pixel_format(header)
    limits.check_scan_shape(frame_count := pixel_format.frame_count, *shape)
    if frame_count > 1 and len(header.get_items("PerFrameFunctionalGroupsSequence")) != frame_count:
        raise ScanError(f"PerFrameFunctionalGroupsSequence does not give a position for each of {frame_count} frames")
    header_size = header.stream.tell()
    header.stream.seek(0)
    file = DicomFile(entry, header_size, zlib.crc32(header.stream.read(header_size)), intern(pixel_format))
    for frame_index in range(frame_count):
        frame = header.select_frame(frame_index)
        missing_keywords = tuple(keyword for keyword in GEOMETRY_KEYWORDS if not frame.has_value(keyword))
        origin_mm, orientation, spacing_mm = (
            default if keyword in missing_keywords else frame.get_floats(keyword, len(default))
            for keyword, default in zip(GEOMETRY_KEYWORDS, DEFAULT_GEOMETRY, strict=True)
        )
        if max(map(abs, origin_mm)) > MAX_COORDINATE_MM:
            raise ScanError(f"ImagePositionPatient {origin_mm} exceeds the limit of {MAX_COORDINATE_MM:g} mm")
        yield Frame(
            file,
            frame_index,
            _build_plane(shape, orientation, spacing_mm),
            origin_mm,
            missing_keywords,
            intern(_get_thickness_mm(frame)),
            intern(_get_rescale(frame)),
            intern(frame.get_string("FrameAcquisitionNumber") or frame.get_string("AcquisitionNumber")),
            intern(frame.get_string("InstanceNumber")),
            intern(get_header_values(frame)),
            intern(get_identifiers(frame)),
        )


def get_header_values(attributes: Attributes) -> tuple[str, ...]:
    """Return the values of HEADER_KEYWORDS in `attributes`, with the coded contrast agent of an enhanced image."""
    values = {keyword: attributes.get_string(keyword) for keyword in HEADER_KEYWORDS}
    values["ImageType"] = attributes.get_string("FrameType") or values["ImageType"]
    if attributes.get_string("ContrastBolusAgentAdministered") != "NO":
        for agent in attributes.get_items("ContrastBolusAgentSequence"):
            route = next(iter(agent.get_items("ContrastBolusAdministrationRouteSequence")), Attributes([]))
            coded = (
                agent.get_string("CodeMeaning"),
                route.get_string("CodeMeaning"),
                agent.get_string("ContrastBolusVolume"),
            )
            values |= {keyword: values[keyword] or text for keyword, text in zip(CONTRAST_KEYWORDS, coded, strict=True)}
    return tuple(values.values())


def get_identifiers(attributes: Attributes) -> Identifiers:
    """Return the identifying values in `attributes`."""
    return Identifiers(*map(attributes.get_string, Identifiers._fields))


def get_directories(frames: list[Frame]) -> set[str]:
    """Return the directories that hold the files of `frames`."""
    return {frame.file.entry.directory for frame in frames}


def merge_headers(rows: Iterable[tuple[str, ...]]) -> dict[str, str]:
    """Return the most common non-empty value of each attribute in `rows`, so that one slice's contrast is kept."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row, frame_count in Counter(rows).items():
        for keyword, value in zip(HEADER_KEYWORDS, row, strict=True):
            if value:
                counts[keyword][value] += frame_count
    return {keyword: values.most_common(1)[0][0] for keyword, values in counts.items()}


def merge_identifiers(rows: Iterable[Identifiers]) -> dict[str, str]:
    """Return the identifiers that have exactly one non-empty value in `rows`."""
    columns = (set(column) - {""} for column in zip(*set(rows), strict=True))
    return {key: values.pop() for key, values in zip(Identifiers._fields, columns, strict=True) if len(values) == 1}


def _hash_identifier(identifier: str) -> str:
    return hashlib.sha256(identifier.encode()).hexdigest()[:16]


def _get_pixel_format(header: Header) -> PixelFormat:
    if (sample_count := header.get_integer("SamplesPerPixel", default=1)) != 1:
        raise ScanError(f"SamplesPerPixel is {sample_count}; colour images are not supported")
    bits_allocated, is_signed = header.get_integer("BitsAllocated"), header.get_value("PixelRepresentation") == 1
    ends = (header.get_value(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit"))
    # Some scanners write a negative padding value as an unsigned number. Implicit VR leaves it as bytes.
    numbers = (int.from_bytes(end, "little") if isinstance(end, bytes) and end else end for end in ends)
    padding = tuple(
        (end + 2**15) % 2**16 - 2**15 if is_signed else end % 2**16 for end in numbers if isinstance(end, int)
    )
    return PixelFormat(
        str(header.transfer_syntax),
        header.is_implicit_vr,
        PIXEL_KEYWORDS[header.pixel_tag or 0],
        header.get_integer("NumberOfFrames", default=1) or 1,
        bits_allocated,
        header.get_integer("BitsStored", default=bits_allocated),
        is_signed,
        header.get_value("LossyImageCompression") == "01",
        "PerFrameFunctionalGroupsSequence" in header,
        padding,
    )


@lru_cache(64)
def _build_plane(shape: tuple[int, int], orientation: tuple[float, ...], spacing_mm: tuple[float, ...]) -> Plane:
    axes = np.reshape(orientation, (2, 3))
    if np.abs(axes).max() > 2 or np.abs(axes @ axes.T - np.eye(2)).max() >= 0.03:
        raise ScanError(f"ImageOrientationPatient {orientation} is not two perpendicular unit vectors")
    check_pixel_spacing(spacing_mm, "PixelSpacing")
    return Plane(shape, orientation, spacing_mm)


def _get_thickness_mm(frame: Attributes) -> float | None:
    try:
        (thickness_mm,) = frame.get_floats("SliceThickness", 1)
    except ScanError:
        return None
    return thickness_mm if 0 < thickness_mm <= MAX_THICKNESS_MM else None


def _get_rescale(frame: Attributes) -> tuple[float, float]:
    (slope,), (intercept,) = frame.get_floats("RescaleSlope", 1), frame.get_floats("RescaleIntercept", 1)
    if slope == 0:
        raise ScanError("RescaleSlope is 0")
    return slope, intercept
