"""The recognized column names of users' tables, and the detection of columns that can identify a person.

Each tuple lists alternative names in order of precedence.
"""

import re
from collections.abc import Iterable

from dicom_ai.tables.cells import normalize_name

STUDY = ("study_instance_uid", "study_uid", "study_id", "exam_id", "study", "exam", "visit_id", "visit")
ACCESSION = ("accession_number", "accession", "accession_no", "acc", "acc_no", "acc_anon")
PATIENT = ("patient_id", "client_id", "subject_id", "patient", "client", "subject", "mrn", "empi_anon", "ID1")
DATE = ("study_date", "exam_date", "screening_date", "screen_date", "mammogram_date", "date_of_exam", "study_date_anon")
SIDE = ("side", "laterality", "image_laterality", "breast_side", "breast", "LeftRight", "left or right breast")
AGE = ("age", "patient_age", "age_years", "age_at_study")
UNIT = ("unit", "station_name", "station", "device_serial_number", "scanner", "machine_id")
SOFTWARE_VERSION = ("software_version", "software_versions")

FILE = ("path", "file_path", "image_path", "dicom_path", "file", "file_name", "image_file_path")
IMAGE = ("image_id", "image", "sop_instance_uid")
VIEW = ("view", "view_position", "projection", "image_view")
IMPLANT = ("implant", "implants")

SCORE = ("score", "probability", "prediction", "malignant_pred", "malignant")
LABEL = ("label", "cancer", "malignant", "pathology", "classification", "outcome", "diagnosis", "path_severity")
DIAGNOSIS_DATE = (
    "diagnosis_date",
    "date_of_diagnosis",
    "date_diagnosed",
    "dx_date",
    "cancer_date",
    "incidence_date",
    "pathology_date",
    "biopsy_date",
    "procdate_anon",
)
FOLLOW_UP_DATE = ("follow_up_date", "last_follow_up", "last_follow_up_date", "followed_until", "censor_date")
DETECTION = ("detection", "detection_mode", "mode_of_detection", "method_of_detection")
INTERVAL_CANCER = ("interval_cancer", "interval")
SCREEN_DETECTED = ("screen_detected",)
RECALL = ("recall", "recalled")

LESION = ("lesion_id", "finding_id", "abnormality id", "numfind")
LESION_SIDE = ("bside", "biopsy_side", "cancer_side", "lesion_side")
DOMINANT = ("dominant", "dominant_lesion", "index_lesion")
INVASIVE = ("invasive", "invasiveness")
SUBTYPE = ("subtype", "cancer_type")
FINDING = ("finding", "dominant_finding", "abnormality", "abnormality type", "lesion_type")
SIZE = ("size_mm", "lesion_size_mm", "tumour_size_mm", "tumor_size_mm", "size", "lesion_size", "tumour_size")
LESION_ATTRIBUTES = (INVASIVE, SUBTYPE, FINDING, SIZE)

_ID_COLUMNS = frozenset(map(normalize_name, (*STUDY, *ACCESSION, *PATIENT, *DATE, *IMAGE, "id")))
# This is matched against normalized names. It deliberately excludes a clinic's name and the age at first birth.
_PERSONAL_COLUMN_PATTERN = re.compile(
    r"""
    (patients?|clients?|pat|pt|womans?)?(
        (full|first|last|given|family|middle|maiden|birth|sur|fore|vor|nach|f|l)?names? | initials | nom | pr[eé]nom
        | nombre | apellidos? | cognome | born | birth | birthday | yob | birthyear | yearofbirth
        | (home|street|postal|e?mail)?address\d? | street | postcode | postalcode | zip | zipcode
        | e?mail | (tele|mobile|home|cell)?phone(number|no)? | mobile
        | ssn | (nhs|medicare|hospital|insurance|socialsecurity|national)(number|no|id)
    )
    | .*(birthdate|birthdt|dateofbirth|geburtsdatum|geboortedatum|naissance|nacimiento|nascita).*
    | (patients?|clients?|pat|pt)?dob.{0,10}
    """,
    re.VERBOSE,
)
_DATE_PATTERN = re.compile(
    r"(19|20)\d\d([-/.]?)[01]\d\2[0-3]\d\b|[0-3]?\d[-/. ]([0-3]?\d|[a-z]{3,9})[-/. ](19|20)\d\d\b", re.I
)


def is_personal_column(column: str) -> bool:
    """Return whether the name `column` indicates IDs, personal names, birth dates or contact details."""
    name = normalize_name(column)
    return name in _ID_COLUMNS or _PERSONAL_COLUMN_PATTERN.fullmatch(name) is not None


def is_mostly_dates(values: Iterable[str]) -> bool:
    """Return whether most of the distinct `values` are dates, which may be birth dates under an unrecognized name."""
    is_date = [_DATE_PATTERN.match(value) is not None for value in values]
    return 2 * sum(is_date) > len(is_date)


def is_identifying_column(column: str, cells: Iterable[str]) -> bool:
    """Return whether `column` could identify a person, by its name or its `cells`. Shareable output must omit it."""
    return is_personal_column(column) or is_mostly_dates(set(cells) - {""})
