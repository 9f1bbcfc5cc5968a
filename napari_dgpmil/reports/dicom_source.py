"""What the DICOM exports share: references to the source images, their patient and study, and coded concepts."""

import io
import warnings
from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from napari_dgpmil.detection import Lesion
from napari_dgpmil.errors import UserError
from napari_dgpmil.scans import DicomSource, Scan

if TYPE_CHECKING:  # pydicom and highdicom are slow to import, so functions import them.
    from highdicom.sr import CodedConcept
    from pydicom import Dataset

PRODUCT = "napari-dgpmil"
UTF8_CHARACTER_SET = "ISO_IR 192"
UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
# Type 2 attributes, which must be present but may be empty.
REQUIRED_KEYWORDS = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate",
    "StudyTime", "ReferringPhysicianName",
)  # fmt: skip
OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "StudyDescription", "PatientAge")
# A PACS matches by these, so they are copied even if they are not conformant.
MATCHING_KEYWORDS = ("PatientID", "PatientName", "IssuerOfPatientID", "AccessionNumber")
# Subtype -> SNOMED CT code and meaning. None stands for an unknown subtype.
HEMORRHAGE_CODES = {
    None: ("1386000", "Intracranial hemorrhage"),
    "epidural": ("82999001", "Epidural intracranial hemorrhage"),
    "intraparenchymal": ("274100004", "Cerebral hemorrhage"),
    "intraventricular": ("23276006", "Ventricular hemorrhage"),
    "subarachnoid": ("21454007", "Subarachnoid intracranial hemorrhage"),
    "subdural": ("35486000", "Subdural intracranial hemorrhage"),
}


class DicomExportError(UserError):
    """A DICOM file cannot be built for a scan. The message is a clause that gives the cause."""


def encode_document(scan: Scan, build_document: Callable[[DicomSource], Dataset]) -> bytes:
    """Return the file content of `build_document(scan.source)`, in UTF-8. Raises DicomExportError."""
    if not isinstance(scan.source, DicomSource):
        raise DicomExportError("the scan was not read from DICOM files.")
    with warnings.catch_warnings(action="ignore"):  # pydicom warns of every nonconformant value in the source.
        for image in scan.source.slices:
            for keyword in UID_KEYWORDS:
                if not is_valid_uid(image.header.get(keyword)):
                    raise DicomExportError(
                        f"its {keyword} is missing or is not a valid UID, so a PACS could not match it."
                    )
        try:
            document = build_document(scan.source)
            document.SpecificCharacterSet = UTF8_CHARACTER_SET
            document.save_as(file := io.BytesIO(), enforce_file_format=True)
        except DicomExportError:
            raise
        except (ValueError, TypeError, AttributeError) as error:
            # The library's message is left out, because it can quote the patient's name.
            raise DicomExportError(f"its attributes break the standard ({type(error).__name__}).") from error
    return file.getvalue()


def is_valid_uid(value: object) -> bool:
    """Return whether `value` is a pydicom UID with conformant syntax."""
    return getattr(value, "is_valid", False)


def create_evidence(header: Dataset) -> Dataset:
    """Return the UIDs, the patient and the study of `header`, decoded from its character set.

    A nonconformant value, such as an anonymizer's "XXXX" for a date, is left empty.
    """
    from pydicom import Dataset

    evidence = Dataset()
    values = {keyword: header.get(keyword) for keyword in UID_KEYWORDS} | dict.fromkeys(REQUIRED_KEYWORDS)
    evidence.update(values)  # type: ignore[arg-type]
    for keyword in (*REQUIRED_KEYWORDS, *OPTIONAL_KEYWORDS):
        if (value := header.get(keyword)) and (keyword in MATCHING_KEYWORDS or _is_conformant(keyword, value)):
            setattr(evidence, keyword, str(value))
    return evidence


def create_series_arguments(series_number: int, description: str, is_edited: bool) -> dict[str, Any]:
    """Return the highdicom constructor arguments for the only instance of a new series."""
    from highdicom import UID

    return {
        "series_instance_uid": UID(),
        "series_number": series_number,
        "sop_instance_uid": UID(),
        "instance_number": 1,
        "manufacturer": PRODUCT,
        "software_versions": version(PRODUCT),
        "series_description": f"{description}{', edited' * is_edited} (research use only)",
    }


def create_hemorrhage_code(subtype: str | None) -> CodedConcept:
    """Return the SNOMED CT concept for `subtype`."""
    from highdicom.sr import CodedConcept

    value, meaning = HEMORRHAGE_CODES[subtype]
    return CodedConcept(value, "SCT", meaning)


def format_tracking_id(lesion: Lesion) -> str:
    """Return the name that links `lesion` in the Structured Report to its segment."""
    return f"Lesion {lesion.label}"


def _is_conformant(keyword: str, value: object) -> bool:
    from pydicom import config, datadict, valuerep

    if keyword == "PatientSex":
        return value in ("M", "F", "O")
    try:
        valuerep.validate_value(datadict.dictionary_VR(keyword), str(value), config.RAISE)
    except ValueError:
        return False
    return isinstance(value, str | valuerep.PersonName)  # Not several values.
