"""Interpretation of free text in headers: placeholder values, and descriptions of procedures other than screening."""

import re
import unicodedata
from enum import StrEnum

from pydicom import Dataset

from dicom_ai.mammogram.headers.attributes import get_term, get_text


class Procedure(StrEnum):
    """A procedure that does not produce a screening view. Each value is the exclusion reason of its images."""

    SPECIMEN = "specimen image"
    BIOPSY = "biopsy image"
    CONTRAST = "contrast-enhanced image"
    MAGNIFICATION = "modified view: magnification"
    SPOT = "modified view: spot compression"


# Values that anonymisers and operators write in place of an empty value.
_PLACEHOLDER_PATTERN = re.compile(
    r".*\b(ANON|PSEUDONYM|DE ?IDENT|DE ?ID\b|REMOVED|REDACTED|DELETED|CLEARED|MASKED|REPLACED|DUMMY|PLACEHOLDER).*"
    r"|NO|NONE|N ?A|NIL|NULL|EMPTY|BLANK|UNK|UNKNOWN|UNSPECIFIED|NO (VALUE|DATA)|NOT (APPLICABLE|AVAILABLE|SPECIFIED)"
    r"|[X0 ]+"
)
_NEGATION = r"(?:NO|NON|NOT|WITHOUT|W O|WO|OHNE|KEINE?|SANS|SENZA|SEM|ZONDER|GEEN|UTAN)"
_NO_AGENT_PATTERN = re.compile(rf"N|{_NEGATION}( ?(IV )?[CK]ONTRAST.*)?")

# Abbreviations are often concatenated with each other, a unit or a view, as in "7.5CM SPTMAG" and "LCCSPOT".
_AFFIXES = r"(?:[CM]M|[LR]?(?:CC|MLO)|SPO?T|MAG)*"
# Each pattern matches whole words of a description from `_get_description`.
_PROCEDURE_TERMS = {
    Procedure.SPECIMEN: (
        r"SPECIM[AE]N\w*|SPCMN?|\w*PRAE?PARAT\w*|PREPARAA?T|(PIECE|PEZZO|PIEZA|PECA) (OPERAT|QUIR|CIR)\w*"
    ),
    Procedure.BIOPSY: (
        r"\w*BIOPS\w*|BX|VABB?|E?STEREO\w*|(PRE|POST) ?FIRE|(NEEDLE|WIRE|SEED|OPEN|PERF) ?LOC(ALI[SZ]ATION)?"
    ),
    Procedure.CONTRAST: r"CE[SD]?M|CONTRAST ENHANCED|RECOMBINED",
    # The last term is the ACR's label, such as RMCC, if it is the whole description.
    Procedure.MAGNIFICATION: (
        rf"{_AFFIXES}MAG(N|S|NIF\w*)?{_AFFIXES}|(VERGROE?SSER|VERGROTING|AGRANDI|INGRANDI|FORSTOR)\w*|^[LR] ?M(CC|MLO)$"
    ),
    Procedure.SPOT: rf"{_AFFIXES}SPO?T(S|COMP\w*)?{_AFFIXES}|CONED?|FOCAL COMP\w*|ZIELAUFN\w*|^[LR] ?S(CC|MLO)$",
}
_PROCEDURE_PATTERNS = {
    procedure: re.compile(rf"\b(?P<negation>{_NEGATION} ?)?(?:{terms})\b")
    for procedure, terms in _PROCEDURE_TERMS.items()
}
_SCREENING_PATTERN = re.compile(r"\b(SCREEN|SCRN?\b|DEPISTAGE|CRIBADO|RASTRE)")
_DIAGNOSTIC_PATTERN = re.compile(r"\bDIAG")
_HISTORY_PATTERN = re.compile(r"\b(HISTORY|HIST|HX|H O|PRIOR|PREVIOUS|S P|STATUS POST|Z N|ANTECEDENT\w*|SCAR|PROVEN)\b")
_MULTIPLE_STEPS_PATTERN = re.compile(r"[+&]|COMBO|\b(WITH|AND|OR)\b|\bW/", re.IGNORECASE)

_IMAGE_KEYWORDS = (
    *("ViewPosition", "BodyPartExamined", "SeriesDescription"),
    *("PaddleDescription", "AcquisitionDeviceProcessingDescription"),
)
_STUDY_KEYWORDS = ("StudyDescription", "PerformedProcedureStepDescription", "RequestedProcedureDescription")
_MAX_DESCRIPTION_LENGTH = 256  # bounds the matching time; a valid LO value has at most 64 characters


def get_informative_term(header: Dataset, keyword: str) -> str:
    """Return the normalized attribute `keyword` of `header`, or "" if it is a placeholder such as ANONYMIZED."""
    term = get_term(header, keyword)
    return "" if _PLACEHOLDER_PATTERN.fullmatch(term) else term


def has_contrast_agent(header: Dataset) -> bool:
    """Return whether `header` records a contrast agent.

    An anonymiser overwrites ContrastBolusAgent whether or not it was empty, so the dose decides for a dummy value.
    Some anonymisers write the patient's pseudonym into every attribute.
    """
    agent = get_term(header, "ContrastBolusAgent")
    if not agent or _NO_AGENT_PATTERN.fullmatch(agent):
        return False
    pseudonyms = get_term(header, "PatientID"), get_term(header, "PatientName")
    is_hash = re.fullmatch(r"[0-9A-F ]{16,}", agent)
    if get_informative_term(header, "ContrastBolusAgent") and agent not in pseudonyms and not is_hash:
        return True
    doses = get_text(header, "ContrastBolusVolume") + get_text(header, "ContrastBolusTotalDose")
    return bool(re.search("[1-9]", doses) or get_informative_term(header, "ContrastBolusIngredient"))


def find_image_procedure(header: Dataset) -> Procedure | None:
    """Return the procedure that produced the image according to the descriptions in `header`, or None if none does.

    A study's description does not apply to each image: a study with spot views or a biopsy has standard views too.
    The exception is a study of a specimen alone.
    """
    procedures = [procedure for keyword in _IMAGE_KEYWORDS for procedure in _find_procedures(header, keyword)]
    is_study_protocol = get_term(header, "ProtocolName") in (get_term(header, keyword) for keyword in _STUDY_KEYWORDS)
    if not is_study_protocol and _describes_one_procedure(header, "ProtocolName"):
        procedures += _find_procedures(header, "ProtocolName")
    if _describes_one_procedure(header, "StudyDescription") and (
        _find_procedures(header, "StudyDescription") == [Procedure.SPECIMEN]
    ):
        procedures.append(Procedure.SPECIMEN)
    return next(iter(procedures), None)


def find_study_procedures(header: Dataset) -> set[Procedure]:
    """Return the procedures that `header` names for the study as a whole, which may not apply to this image."""
    return {
        procedure for keyword in (*_STUDY_KEYWORDS, "ProtocolName") for procedure in _find_procedures(header, keyword)
    }


def _find_procedures(header: Dataset, keyword: str) -> list[Procedure]:
    """Return the procedures in the attribute `keyword` of `header`, except negated ones and past biopsies."""
    description = _get_description(header, keyword)
    is_biopsy_past = _SCREENING_PATTERN.search(description) or _HISTORY_PATTERN.search(description)
    return [
        procedure
        for procedure, pattern in _PROCEDURE_PATTERNS.items()
        if any(not match["negation"] for match in pattern.finditer(description))
        and not (procedure is Procedure.BIOPSY and is_biopsy_past)
    ]


def _describes_one_procedure(header: Dataset, keyword: str) -> bool:
    """Return False if the attribute `keyword` of `header` names several steps, or an exam with standard views."""
    description = _get_description(header, keyword)
    return not (
        _MULTIPLE_STEPS_PATTERN.search(get_text(header, keyword))
        or _SCREENING_PATTERN.search(description)
        or _DIAGNOSTIC_PATTERN.search(description)
    )


def _get_description(header: Dataset, keyword: str) -> str:
    """Return the words of the attribute `keyword` of `header` in upper case, unaccented and apart from digits."""
    decomposed = unicodedata.normalize("NFKD", get_term(header, keyword)[:_MAX_DESCRIPTION_LENGTH])
    letters = "".join(character for character in decomposed if not unicodedata.combining(character))
    return " ".join(re.findall(r"\d+|[^\d ]+", letters))
