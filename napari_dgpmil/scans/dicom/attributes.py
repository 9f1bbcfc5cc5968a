"""Parse DICOM headers and read their attributes, including those of multi-frame functional groups."""

import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from math import isfinite
from typing import IO, BinaryIO, cast

from pydicom import Dataset, uid
from pydicom.charset import convert_encodings, default_encoding
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataelem import DataElement, RawDataElement, convert_raw_data_element
from pydicom.filereader import data_element_generator, read_partial
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag

from .. import limits
from ..errors import suppress_parser_warnings
from ..scan import ScanError
from ..streams import CHUNK_BYTES, inflate_stream

PIXEL_KEYWORDS = {0x7FE00008: "FloatPixelData", 0x7FE00009: "DoubleFloatPixelData", 0x7FE00010: "PixelData"}
FUNCTIONAL_GROUPS = {  # attribute -> the sequence that holds it in a multi-frame image (PS3.3 C.7.6.16)
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "RescaleType": "PixelValueTransformationSequence",
    "FrameType": "CTImageFrameTypeSequence",
    "ConvolutionKernel": "CTReconstructionSequence",
    "FrameAcquisitionNumber": "FrameContentSequence",
    "ContrastBolusAgentAdministered": "ContrastBolusUsageSequence",
}
TEXT_VRS = (None, "DS", "UN", "UT", "LO", "SH", "ST", "LT", "CS")
MAX_VALUE_LENGTH = 256  # in bytes; every attribute that is read here is shorter in a conformant file

DEFAULT_ENCODINGS = (default_encoding,)

type Element = DataElement | RawDataElement
type StopCondition = Callable[[BaseTag, str | None, int], bool]

get_tag = cache(tag_for_keyword)


class Attributes:
    """Read access to a dataset. Parsed values are cached across files, since the slices of a series repeat most."""

    def __init__(self, elements: Iterable[Element], encodings: tuple[str, ...] = DEFAULT_ENCODINGS) -> None:
        """`encodings` are the Python codecs of the text, unless `elements` have a SpecificCharacterSet."""
        self._elements = {int(element.tag): element for element in elements}
        self._encodings = encodings
        if character_set := self.get_string("SpecificCharacterSet"):
            self._encodings = tuple(convert_encodings(character_set.split("\\")))

    def __contains__(self, keyword: str) -> bool:
        return get_tag(keyword) in self._elements

    def has_value(self, keyword: str) -> bool:
        """Return whether the attribute `keyword` is present and not empty. Its value may be malformed."""
        element = self._elements.get(get_tag(keyword) or 0)
        if isinstance(element, RawDataElement):
            return bool(element.value and element.value.strip(b" "))
        return element is not None and not element.is_empty

    def get_value(self, keyword: str) -> object:
        """Return the value of the attribute `keyword`, or None."""
        element = self._elements.get(get_tag(keyword) or 0)
        if element is None:
            return None
        if not isinstance(element, RawDataElement):
            return tuple(element.value) if isinstance(element.value, MultiValue) else element.value
        value = element.value and element.value[:MAX_VALUE_LENGTH]
        is_implicit, is_little_endian = element.is_implicit_VR, element.is_little_endian
        return _parse_value(int(element.tag), element.VR, value, is_implicit, is_little_endian, self._encodings)

    def get_items(self, keyword: str, indices: slice = slice(None)) -> list[Attributes]:
        """Return the items of the sequence `keyword` that `indices` selects."""
        element = self._elements.get(tag := get_tag(keyword) or 0)
        if isinstance(element, RawDataElement):
            element = self._elements[tag] = convert_raw_data_element(element, encoding=list(self._encodings))
        items = [] if element is None else (element.value or [])[indices]
        return [Attributes(item.elements(), self._encodings) for item in items]

    def get_string(self, keyword: str) -> str:
        """Return the attribute `keyword` as one printable line, with multiple values joined by a backslash."""
        value = self.get_value(keyword)
        if value is None:
            return ""
        text = "\\".join(str(part).strip() for part in value) if type(value) is tuple else str(value).strip()
        return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)

    def get_floats(self, keyword: str, count: int) -> tuple[float, ...]:
        """Return the `count` finite values of the attribute `keyword`. Raises ScanError if it has any other value."""
        try:
            value = self.get_value(keyword)
            floats = tuple(map(float, value if isinstance(value, tuple) else [value]))  # type: ignore[arg-type]
        except TypeError, ValueError:
            floats = ()
        if len(floats) != count or not all(map(isfinite, floats)):
            raise ScanError(f"{keyword} is missing or malformed")
        return floats

    def get_integer(self, keyword: str, default: int | None = None) -> int:
        """Return the attribute `keyword`, or `default` if it is empty. Raises ScanError without either."""
        if default is not None and not self.has_value(keyword):
            return default
        return int(self.get_floats(keyword, 1)[0])

    def select_frame(self, frame_index: int) -> Attributes:
        """Return the attributes of one frame: its functional groups, then the shared ones, then the image's."""
        groups = [
            *self.get_items("SharedFunctionalGroupsSequence", slice(1)),
            *self.get_items("PerFrameFunctionalGroupsSequence", slice(frame_index, frame_index + 1)),
        ]
        overrides = [
            item._elements[get_tag(keyword) or 0]
            for group in groups
            for keyword, sequence_keyword in FUNCTIONAL_GROUPS.items()
            for item in group.get_items(sequence_keyword, slice(1))
            if item.has_value(keyword)
        ]
        return Attributes([*self._elements.values(), *overrides], self._encodings) if overrides else self


class Header(Attributes):
    """Everything in a DICOM file before the pixel data.

    It uses pydicom's element parser directly: building Dataset objects would triple the time.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        """Parse `stream`, with or without a preamble and file meta information."""
        self.pixel_tag: int | None = None  # None if no pixel data follows
        self.file_meta, self.stream = open_dataset(stream)  # `stream` ends up at the pixel data element.
        self.transfer_syntax = self.file_meta.get_string("TransferSyntaxUID")
        start = self.stream.tell()
        first_element = self.stream.read(6)
        self.stream.seek(start)
        # Some files contradict their transfer syntax, and others state none.
        self.is_implicit_vr = not re.fullmatch(rb"[A-Z]{2}", first_element[4:])
        if not self.transfer_syntax:
            self.transfer_syntax = uid.ImplicitVRLittleEndian if self.is_implicit_vr else uid.ExplicitVRLittleEndian
            if not self.is_implicit_vr and int.from_bytes(first_element[:2], "little") >= 0x0400:
                self.transfer_syntax = uid.ExplicitVRBigEndian
        is_little_endian = self.transfer_syntax != uid.ExplicitVRBigEndian
        super().__init__(parse_elements(self.stream, self.is_implicit_vr, is_little_endian, self._is_header_end))

    def _is_header_end(self, tag: BaseTag, _vr: str | None, length: int) -> bool:
        if tag >> 16 == 0x7FE0 and int(tag) in PIXEL_KEYWORDS:
            self.pixel_tag = int(tag)
            return True
        return not (tag or length)  # the start of a run of zeros


def parse_elements(
    stream: IO[bytes], is_implicit_vr: bool, is_little_endian: bool, stop_when: StopCondition | None = None
) -> Iterator[Element]:
    """Yield the elements of `stream` in that encoding, until `stop_when(tag, vr, length)` is true."""
    return data_element_generator(cast(BinaryIO, stream), is_implicit_vr, is_little_endian, stop_when)


def open_dataset(stream: IO[bytes]) -> tuple[Attributes, IO[bytes]]:
    """Return the file meta information of `stream`, and a stream at the start of its dataset, inflated if needed."""
    if stream.read(132)[128:] != b"DICM":
        stream.seek(0)
    file_meta = Attributes(parse_elements(stream, False, True, lambda tag, *_: tag >> 16 != 2))
    if file_meta.get_string("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return file_meta, stream
    inflater, inflated = inflate_stream(stream, -zlib.MAX_WBITS), io.BytesIO()
    while chunk := inflater.read(CHUNK_BYTES):
        limits.check_byte_count(inflated.tell() + len(chunk), limits.MAX_BUFFERED_BYTES)
        inflated.write(chunk)
    inflated.seek(0)
    return file_meta, inflated


class LazyDataset:
    """Parses `header_bytes` on the first call. Only exports need a whole dataset, and parsing is slow."""

    def __init__(self, header_bytes: bytes) -> None:
        self._header_bytes = header_bytes
        self._dataset: Dataset | None = None

    def __call__(self) -> Dataset:
        if self._dataset is None:
            with suppress_parser_warnings():
                dataset = read_partial(io.BytesIO(self._header_bytes), force=True)
                for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
                    dataset.get(keyword)  # pydicom validates, and warns, on the first access.
                for keyword in FUNCTIONAL_GROUPS:
                    if isinstance(element := dataset.get_item(keyword), RawDataElement):
                        dataset[element.tag] = _normalize_decimal_string(element)
            self._dataset = dataset
        return self._dataset


def _normalize_decimal_string(element: RawDataElement) -> RawDataElement:
    """Accept decimal commas, and a text VR, in an attribute whose VR is DS."""
    if element.value and element.VR in TEXT_VRS and dictionary_VR(element.tag) == "DS":
        return element._replace(VR="DS", value=element.value.replace(b",", b"."))
    return element


@lru_cache(1024)
def _parse_value(
    tag: int, vr: str | None, value: bytes | None, is_implicit: bool, is_little_endian: bool, encodings: tuple[str, ...]
) -> object:
    if value and (vr or dictionary_VR(tag)) == "UI":  # opaque text; pydicom would validate it, which is slow
        return value.decode(default_encoding).rstrip("\0 ")
    element = RawDataElement(BaseTag(tag), vr, len(value or b""), value, 0, is_implicit, is_little_endian)
    parsed = convert_raw_data_element(_normalize_decimal_string(element), encoding=list(encodings)).value
    return tuple(parsed) if isinstance(parsed, MultiValue | list) else parsed
