"""What a result takes from its source images: the patient and study attributes, and references to the images.

Source headers can be sparse or malformed, so values are validated or filled in here.
"""

import re
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Self

from pydicom import Dataset
from pydicom.charset import python_encoding
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.uid import RE_VALID_UID, DigitalMammographyXRayImageStorageForPresentation
from pydicom.valuerep import DA, TM

from dicom_ai.analyser.analysis import Analysis
from dicom_ai.arrays import Float64Array
from dicom_ai.mammogram.headers.attributes import get_term, get_text, get_text_values
from dicom_ai.mammogram.headers.parsing import StoredText, restore_stored_bytes
from dicom_ai.mammogram.headers.uids import derive_result_uid
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.tables.cells import parse_age
from reports.settings import ResultReference

MANUFACTURER = "dicom-ai"

# Type 2 in the Patient and General Study modules: every result has these attributes, even if they are empty.
REQUIRED_KEYWORDS = (
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)
OPTIONAL_KEYWORDS = (
    "IssuerOfPatientID",
    "IssuerOfPatientIDQualifiersSequence",
    "TypeOfPatientID",
    "OtherPatientIDsSequence",
    "OtherPatientNames",
    "PatientBirthTime",
    "PatientAge",
    "PatientIdentityRemoved",
    "DeidentificationMethod",
    "DeidentificationMethodCodeSequence",
    "IssuerOfAccessionNumberSequence",
    "StudyDescription",
    "ProcedureCodeSequence",
    "TimezoneOffsetFromUTC",
)
# Some sources spell the word out, and German ones write W.
_SEX_CODES = {"F": "F", "FEMALE": "F", "W": "F", "M": "M", "MALE": "M", "O": "O", "OTHER": "O"}


@dataclass(frozen=True, order=True)
class Instance:
    """The three UIDs by which one object refers to another.

    Its `repr` is hashed into tracking UIDs and the UIDs of rejection notes, so renaming the class changes those UIDs.
    """

    sop_class_uid: str
    series_instance_uid: str
    sop_instance_uid: str

    @classmethod
    def from_header(cls, header: Dataset, pixel_digest: str = "") -> Self:
        """Return the UIDs of `header`. Research exports can lack them, so missing ones derive from `pixel_digest`."""
        instance_uid = get_text(header, "SOPInstanceUID") or derive_result_uid(pixel_digest)
        return cls(
            get_text(header, "SOPClassUID") or DigitalMammographyXRayImageStorageForPresentation,
            get_text(header, "SeriesInstanceUID") or derive_result_uid("series of", instance_uid),
            instance_uid,
        )

    @classmethod
    def from_image(cls, image: Mammogram) -> Self:
        """Return the UIDs of the decoded `image`."""
        return cls.from_header(image.header, image.digest)

    @classmethod
    def from_reference(cls, reference: ResultReference) -> Self:
        """Return the UIDs of the earlier result `reference`."""
        return cls(reference.sop_class_uid, reference.series_instance_uid, reference.sop_instance_uid)

    def to_dataset(self) -> Dataset:
        """Return the SOP Instance Reference Macro (PS3.3 table 10-11)."""
        return create_dataset(ReferencedSOPClassUID=self.sop_class_uid, ReferencedSOPInstanceUID=self.sop_instance_uid)


def create_dataset(**attributes: object) -> Dataset:
    """Return a data set with `attributes`, which are given by their DICOM keywords."""
    dataset = Dataset()
    dataset.update(attributes)  # type: ignore[arg-type]  # pydicom accepts keywords, but its annotation has only tags
    return dataset


def encode_dataset(dataset: Dataset) -> bytes:
    """Return `dataset` in Explicit VR Little Endian, without file meta information."""
    buffer = DicomBytesIO()
    buffer.is_little_endian, buffer.is_implicit_VR = True, False
    write_dataset(buffer, dataset)
    return buffer.getvalue()


def is_own_result(header: Dataset) -> bool:
    """Return whether dicom-ai created `header`. A PACS may send a result back, and it must not become a source."""
    return bool(header.get("Manufacturer") == MANUFACTURER and header.get("Modality") in ("OT", "SR", "PR", "KO"))


def has_valid_uids(header: Dataset) -> bool:
    """Return whether `header` has all three UIDs of a reference, and they are valid."""
    uids = (get_text(header, keyword) for keyword in ("SOPClassUID", "SeriesInstanceUID", "SOPInstanceUID"))
    return all(RE_VALID_UID.match(uid) for uid in uids)


def list_study_images(analysis: Analysis) -> list[Instance]:
    """Return the usable images of `analysis`, followed by the excluded images that are not superseded."""
    excluded_headers = [
        image.header for image in analysis.exam.left_out if "Rows" in image.header and not image.superseded
    ]
    excluded_images = sorted(Instance.from_header(header) for header in excluded_headers if has_valid_uids(header))
    return [*map(Instance.from_image, analysis.exam.images), *excluded_images]


def create_series_references(instances: Iterable[Instance], keyword: str) -> list[Dataset]:
    """Return a Referenced Series Sequence whose items list their `instances` in the sequence named `keyword`."""
    references_by_series: dict[str, list[Dataset]] = {}
    for instance in dict.fromkeys(instances):
        references_by_series.setdefault(instance.series_instance_uid, []).append(instance.to_dataset())
    return [
        create_dataset(SeriesInstanceUID=series_uid, **{keyword: references})
        for series_uid, references in references_by_series.items()
    ]


def create_study_references(study_instance_uid: str, instances: Iterable[Instance]) -> list[Dataset]:
    """Return the Hierarchical SOP Instance Reference Macro (PS3.3 table C.17-3) for `instances` of one study."""
    series = create_series_references(instances, "ReferencedSOPSequence")
    return [create_dataset(StudyInstanceUID=study_instance_uid, ReferencedSeriesSequence=series)]


def to_column_row(points: Float64Array) -> Float64Array:
    """Return the (row, column) `points` as (column, row), the order of DICOM's spatial coordinates and graphics."""
    return points[:, ::-1]


def get_patient_orientation(header: Dataset) -> list[str]:
    """Return the directions of the rows and columns in `header`, or an empty list unless both are valid."""
    directions = [direction.upper() for direction in get_text_values(header, "PatientOrientation")]
    is_valid = len(directions) == 2 and all(re.fullmatch("[APRLHF]{1,3}", direction) for direction in directions)
    return directions if is_valid else []


def get_patient_sex(header: Dataset) -> str:
    """Return the sex in `header` as F, M or O, or an empty string if it is not recognised."""
    return _SEX_CODES.get(get_term(header, "PatientSex"), "")


def get_date_or_time(header: Dataset, keyword: str) -> str:
    """Return the DA or TM attribute `keyword` of `header`, without the separators that old equipment writes.

    The result is empty if the value is absent or invalid, such as 00000000.
    """
    is_date = keyword.endswith("Date")
    value = str(header.get(keyword) or "").strip().translate(str.maketrans("", "", ".-/" if is_date else ":"))
    try:
        (DA if is_date else TM)(value)
    except ValueError:
        return ""
    return value


def get_study_timezone(header: Dataset) -> tzinfo | None:
    """Return the UTC offset that applies to every time in `header` (PS3.3 C.12.1.1.8), or None if it has none."""
    try:
        return datetime.strptime(str(header.get("TimezoneOffsetFromUTC")).strip(), "%z").tzinfo
    except ValueError:
        return None


def to_study_timezone(timestamp: datetime, header: Dataset) -> datetime:
    """Return `timestamp` at the UTC offset of `header`, which a result copies and must therefore use."""
    timezone = get_study_timezone(header)
    return timestamp.astimezone(timezone) if timezone else timestamp


def copy_identity(source: Dataset) -> Dataset:
    """Return the patient and study attributes of `source` in its character set, with valid dates, sex and age."""
    identity = create_dataset(**dict.fromkeys(REQUIRED_KEYWORDS))
    for keyword in REQUIRED_KEYWORDS + OPTIONAL_KEYWORDS:
        if keyword not in source or source[keyword].is_empty:
            continue
        if source[keyword].VR in ("DA", "TM"):
            setattr(identity, keyword, get_date_or_time(source, keyword))
        elif keyword == "PatientSex":
            identity.PatientSex = get_patient_sex(source)
        elif keyword == "PatientAge":
            identity.PatientAge = _normalise_age(get_text(source, keyword))
        else:
            identity.add(deepcopy(source[keyword]))
    _preserve_encoding(identity, get_text_values(source, "SpecificCharacterSet"))
    return identity


def _normalise_age(age: str) -> str:
    """Return `age` as an Age String (PS3.5 6.2), such as 054Y for 54, or an empty string if it is invalid."""
    if re.fullmatch(r"[0-9]{3}[DWMY]", age):
        return age
    years = parse_age(age)
    return f"{years:03}Y" if years else ""


def _preserve_encoding(identity: Dataset, character_sets: list[str]) -> None:
    """Keep the source's character set and bytes, because archives match names by bytes and some do not know UTF-8."""
    elements = (element for element in identity.iterall() if element.VR != "SQ")
    if all(str(element.value).isascii() and not isinstance(element, StoredText) for element in elements):
        return
    # A single character set needs no code extensions (PS3.3 C.12.1.1.2).
    if len(character_sets) == 1 and (name := character_sets[0].replace("ISO 2022 IR", "ISO_IR")) in python_encoding:
        character_sets = [name]
    if all(character_set in python_encoding for character_set in character_sets):
        restore_stored_bytes(identity)
        if character_sets:
            identity.SpecificCharacterSet = character_sets
        return
    identity.SpecificCharacterSet = "ISO_IR 192"  # an unknown character set can make a receiver fail
    for element in identity.iterall():
        if element.VR == "PN" and element.VM:  # otherwise pydicom would write the name's cached original bytes
            element.value = list(map(str, element.value)) if element.VM > 1 else str(element.value)
