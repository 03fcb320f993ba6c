"""The conversion of a Measurement Report to ORU^R01 messages (HL7 v2.5.1 7.3.1) for a reading worklist.

docs/conformance.md lists the fields of the message.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum
from hashlib import sha256

import hl7
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from dicom_ai import RESEARCH_ONLY
from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.headers.attributes import get_text
from dicom_ai.mammogram.views import Side
from reports import codes as result_codes
from reports.codes import SCHEME
from reports.sources import MANUFACTURER, get_date_or_time, get_patient_sex, get_study_timezone

type _Field = str | tuple[str, ...]  # the text of a field, or its components

_APPLICATION = "DICOM_AI"
_REFILED_NOTE = "This result is withdrawn: the study is now filed under another patient id or accession number."
_NULL = '""'  # tells the receiver to delete its value, whereas an empty field tells it to keep the value
_DELIMITERS = re.compile(r"[|^~\\&]")
_ESCAPER = hl7.parse("MSH|^~\\&|")  # the library can only escape through a parsed message

_SERVICE = Code("ai-result", SCHEME, "AI mammography result (research only)")
_VERDICT = Code("verdict", SCHEME, "AI verdict")
_LEFT_SCORE = Code("left-malignant", SCHEME, "Left breast malignant score")
_RIGHT_SCORE = Code("right-malignant", SCHEME, "Right breast malignant score")
_STUDY = Code("113014", "DCM", "DICOM Study")


class WorklistVerdict(Enum):
    """The coded verdict that a worklist shows for an exam. Only BELOW may be read as reassuring."""

    ABOVE = result_codes.ABOVE
    BELOW = result_codes.BELOW
    NO_THRESHOLD = Code("no-threshold", SCHEME, "Scored, and no site threshold applies")
    PARTIAL = result_codes.PARTIAL
    NOT_ANALYSED = result_codes.NOT_ANALYSED
    NOT_ASSESSED = result_codes.NOT_ASSESSED
    WITHDRAWN = result_codes.WITHDRAWN


@dataclass(frozen=True)
class Measurements:
    """The numeric values of a message. A value that does not apply is None."""

    score: float | None = None
    aligned_score: float | None = None  # the score that is compared with the threshold if the unit is aligned
    rank: float | None = None
    percentile: float | None = None
    threshold: float | None = None
    left_score: float | None = None
    right_score: float | None = None


@dataclass(frozen=True)
class OutputObservation:
    """One further score or category of the model, for the exam, a breast or an image."""

    name: Code
    value_type: str  # OBX-2: NM for a score, CE for a category
    target_name: str  # such as "Left breast" or "L-CC"; empty for the exam
    value: float | Code | None


@dataclass(frozen=True)
class WorklistContent:
    """The part of a report that a message contains."""

    algorithm: str
    verdict: WorklistVerdict
    measurements: Measurements
    notes: tuple[str, ...]
    outputs: tuple[OutputObservation, ...] = ()


@dataclass(frozen=True)
class Routing:
    """The names by which an interface engine routes a message."""

    sending_facility: str = ""
    receiving_application: str = ""
    receiving_facility: str = ""


@dataclass(frozen=True)
class Message:
    """One result, filed under one patient and accession number."""

    report: Dataset
    header: Dataset  # supplies the patient and study under which the result is filed
    content: WorklistContent
    is_correction: bool

    @property
    def status(self) -> str:
        """OBR-25 (table 0123): C for a correction, and R for an unverified result.

        F would mean that a person has verified the result, and a RIS might then treat the exam as reported.
        """
        return "C" if self.is_correction else "R"

    @property
    def control_id(self) -> str:
        """MSH-10. It is the same for every attempt, so that a receiver can detect a duplicate."""
        return _compute_short_hash(self.report.SOPInstanceUID, *_get_filing_key(self.header), self.content.verdict.name)


@dataclass(frozen=True)
class DeliveryHistory:
    """The headers under which a worklist may have received one model's results for a study."""

    active_headers: Sequence[Dataset] = ()  # of results that the worklist may still show
    all_headers: Sequence[Dataset] = ()  # including those of results that have been withdrawn


def drop_replaced_reports(reports: Sequence[Dataset]) -> list[Dataset]:
    """Return the `reports` that no other one replaces. A worklist keeps the last that it receives, however old."""
    replaced_uids = {
        predecessor.ReferencedSOPInstanceUID
        for report in reports
        for study in report.get("PredecessorDocumentsSequence", ())
        for series in study.ReferencedSeriesSequence
        for predecessor in series.ReferencedSOPSequence
    }
    return [report for report in reports if report.SOPInstanceUID not in replaced_uids]


def build_messages(report: Dataset, history: DeliveryHistory | None = None) -> list[Message]:
    """Return the messages that update a worklist with `report`, in the order in which to send them.

    Without `history`, the message is a correction if the report has predecessors.

    Raises:
        DicomAiError: If the report has scores but does not state the number of analysed views.
    """
    content, filing_key = _read_content(report), _get_filing_key(report)
    if history is None:
        history = DeliveryHistory(all_headers=[report] if "PredecessorDocumentsSequence" in report else [])
    headers_by_key = {_get_filing_key(header): header for header in history.active_headers}
    outdated_headers = [header for key, header in headers_by_key.items() if key != filing_key]
    if content.verdict is WorklistVerdict.WITHDRAWN:
        return [Message(report, header, content, is_correction=True) for header in (*outdated_headers, report)]
    empty_outputs = tuple(replace(output, value=None) for output in content.outputs)
    withdrawal = WorklistContent(
        content.algorithm, WorklistVerdict.WITHDRAWN, Measurements(), (_REFILED_NOTE,), empty_outputs
    )
    withdrawals = [Message(report, header, withdrawal, is_correction=True) for header in outdated_headers]
    # A result that follows a withdrawal under the same patient is also a correction.
    is_correction = any(_get_filing_key(header) == filing_key for header in history.all_headers)
    return [*withdrawals, Message(report, report, content, is_correction)]


def read_verdict(report: Dataset) -> WorklistVerdict:
    """Return the verdict that `report` states."""
    if _has_name(report, result_codes.WITHDRAWN):
        return WorklistVerdict.WITHDRAWN
    if _has_code_item(report, result_codes.VERDICT_STATUS, result_codes.PARTIAL):
        return WorklistVerdict.PARTIAL
    if _has_code_item(report, result_codes.VERDICT_STATUS, result_codes.NOT_ASSESSED):
        return WorklistVerdict.NOT_ASSESSED
    if _find_number(report, result_codes.EXAM_MALIGNANT_SCORE) is None:
        return WorklistVerdict.NOT_ANALYSED
    if _has_code_item(report, result_codes.VERDICT_STATUS, result_codes.ABOVE):
        return WorklistVerdict.ABOVE
    if _has_code_item(report, result_codes.VERDICT_STATUS, result_codes.BELOW):
        return WorklistVerdict.BELOW
    return WorklistVerdict.NO_THRESHOLD


def read_measurements(report: Dataset) -> Measurements:
    """Return all the measurements in `report`, even if its exam is partial."""
    return Measurements(
        score=_find_number(report, result_codes.EXAM_MALIGNANT_SCORE),
        aligned_score=_find_number(report, result_codes.ALIGNED_SCORE),
        rank=_find_number(report, result_codes.RANK),
        percentile=_find_number(report, result_codes.PERCENTILE),
        threshold=_find_number(report, result_codes.THRESHOLD),
        left_score=_find_breast_score(report, Side.LEFT),
        right_score=_find_breast_score(report, Side.RIGHT),
    )


def _read_content(report: Dataset) -> WorklistContent:
    has_scores = _find_number(report, result_codes.MALIGNANT_SCORE) is not None
    if has_scores and _find_number(report, result_codes.VIEWS_ANALYSED) is None:
        raise DicomAiError("The report is from an earlier release, and does not say if the exam was whole.")
    verdict = read_verdict(report)
    containers = _find_items(report, result_codes.QUALITATIVE_EVALUATIONS)
    evaluations = [item for container in containers for item in _iterate_descendants(container)]
    return WorklistContent(
        algorithm=next(_find_items(report, codes.DCM.AlgorithmName)).TextValue,
        verdict=verdict,
        # A low score from an unflagged partial exam would sort it among the normal exams.
        measurements=Measurements() if verdict is WorklistVerdict.PARTIAL else read_measurements(report),
        notes=tuple(
            item.TextValue
            for item in evaluations
            if "TextValue" in item and not _has_name(item, result_codes.PRESENTATION)
        ),
        outputs=tuple(
            _read_output(item)
            for container in _find_items(report, result_codes.FURTHER_OUTPUTS)
            for item in container.ContentSequence
        ),
    )


def _read_output(item: Dataset) -> OutputObservation:
    """Return the observation in `item`, which is a NUM or CODE item from `reports.further_outputs`."""
    name = _read_code(item.ConceptNameCodeSequence)
    target_name = next((child.TextValue for child in _find_items(item, codes.DCM.TrackingIdentifier)), "")
    if item.ValueType == "NUM":
        score = next((float(value.NumericValue) for value in item.MeasuredValueSequence), None)
        return OutputObservation(name, "NM", target_name, score)
    is_unknown = _contains_code(item.ConceptCodeSequence, codes.DCM.ValueUnknown)
    return OutputObservation(name, "CE", target_name, None if is_unknown else _read_code(item.ConceptCodeSequence))


def _read_code(sequence: list[Dataset]) -> Code:
    return Code(sequence[0].CodeValue, sequence[0].CodingSchemeDesignator, sequence[0].CodeMeaning)


def _find_breast_score(report: Dataset, side: Side) -> float | None:
    for group in _find_items(report, codes.DCM.MeasurementGroup):
        score = _find_number(group, result_codes.MALIGNANT_SCORE)
        if score is not None and _has_code_item(group, codes.SCT.Laterality, result_codes.LATERALITY[side]):
            return score
    return None


def _find_number(parent: Dataset, name: Code) -> float | None:
    return next((float(item.MeasuredValueSequence[0].NumericValue) for item in _find_items(parent, name)), None)


def _has_code_item(parent: Dataset, name: Code, value: Code) -> bool:
    return any(_contains_code(item.get("ConceptCodeSequence"), value) for item in _find_items(parent, name))


def _find_items(parent: Dataset, name: Code) -> Iterator[Dataset]:
    return (item for item in _iterate_descendants(parent) if _has_name(item, name))


def _has_name(item: Dataset, name: Code) -> bool:
    return _contains_code(item.get("ConceptNameCodeSequence"), name)


def _contains_code(sequence: list[Dataset] | None, code: Code) -> bool:
    sequence_codes = [(item.get("CodeValue"), item.CodingSchemeDesignator) for item in sequence or ()]
    return (code.value, code.scheme_designator) in sequence_codes


def _iterate_descendants(parent: Dataset) -> Iterator[Dataset]:
    """Yield the items below `parent`, except the further outputs, whose codes may equal those of other items."""
    for item in parent.get("ContentSequence", ()):
        yield item
        if not _has_name(item, result_codes.FURTHER_OUTPUTS):
            yield from _iterate_descendants(item)


def encode_message(message: Message, routing: Routing, sent_at: datetime) -> str:
    """Return `message` as HL7 text, with `routing` and `sent_at` in its MSH segment."""
    notes = dict.fromkeys([RESEARCH_ONLY, *message.content.notes])
    segments = [
        _encode_pid_segment(message.header),
        _encode_obr_segment(message),
        *(_encode_segment("NTE", {1: str(set_id), 2: "L", 3: note}) for set_id, note in enumerate(notes, 1)),
        *_encode_obx_segments(message),
    ]
    msh_fields: dict[int, _Field] = {
        3: _APPLICATION,
        4: routing.sending_facility,
        5: routing.receiving_application,
        6: routing.receiving_facility,
        7: f"{sent_at:%Y%m%d%H%M%S%z}",
        9: ("ORU", "R01", "ORU_R01"),
        10: message.control_id,
        11: "P",
        12: "2.5.1",
    }
    if not all(segment.isascii() for segment in [*segments, _encode_segment("MSH", msh_fields)]):
        msh_fields[18] = "UNICODE UTF-8"
    # The delimiters themselves are MSH-1 and MSH-2.
    msh_segment = _encode_segment("MSH|^~\\&", {position - 2: field for position, field in msh_fields.items()})
    return "".join(f"{segment}\r" for segment in [msh_segment, *segments])


def _encode_pid_segment(header: Dataset) -> str:
    component_groups = get_text(header, "PatientName").split("=")  # alphabetic, ideographic and phonetic
    name = next(filter(None, component_groups), "")
    # DICOM puts the prefix before the suffix, and HL7 puts it after.
    family_name, given_name, middle_name, prefix, suffix, *_ = name.split("^") + [""] * 4
    # PID-5 is required, so without a name it contains only the name type "unspecified".
    name_type = "" if family_name or given_name else "U"
    return _encode_segment(
        "PID",
        {
            1: "1",
            3: (get_text(header, "PatientID"), "", "", get_text(header, "IssuerOfPatientID")),
            5: (family_name, given_name, middle_name, suffix, prefix, "", name_type),
            7: get_date_or_time(header, "PatientBirthDate"),
            8: get_patient_sex(header),
        },
    )


def _encode_obr_segment(message: Message) -> str:
    """Return the OBR segment. A private filler number and service code distinguish it from the radiologist's report."""
    header = message.header
    return _encode_segment(
        "OBR",
        {
            1: "1",
            3: (_compute_short_hash(*_get_filing_key(header), message.content.algorithm), _APPLICATION),
            4: _to_coded_field(_SERVICE),
            7: _format_timestamp(header, "Study"),
            18: get_text(header, "AccessionNumber"),
            22: _format_timestamp(message.report, "Content"),
            24: "RAD",
            25: message.status,
        },
    )


def _encode_obx_segments(message: Message) -> list[str]:
    """Return every observation, even those without a value, so that a correction overwrites all earlier values."""
    content, measurements = message.content, message.content.measurements
    values = {
        result_codes.EXAM_MALIGNANT_SCORE: measurements.score,
        result_codes.RANK: measurements.rank,
        result_codes.PERCENTILE: measurements.percentile,
        result_codes.THRESHOLD: measurements.threshold,
        result_codes.ALIGNED_SCORE: measurements.aligned_score,
        _LEFT_SCORE: measurements.left_score,
        _RIGHT_SCORE: measurements.right_score,
    }
    verdict = _to_coded_field(content.verdict.value)
    observations: list[dict[int, _Field]] = [
        {2: "CE", 3: _to_coded_field(_VERDICT), 5: verdict, 8: _get_abnormal_flag(message), 11: message.status},
        *({2: "NM", 3: _to_coded_field(name), **_build_value_fields(message, value)} for name, value in values.items()),
        {2: "ST", 3: _to_coded_field(_STUDY), 5: message.header.StudyInstanceUID, 11: message.status},
    ]
    model_name = content.algorithm.removeprefix(f"{MANUFACTURER} ")
    observations += [
        {
            2: output.value_type,
            3: _to_coded_field(output.name),
            4: f"{model_name} {output.target_name}".rstrip(),  # distinguishes observations that have the same code
            **_build_value_fields(message, output.value),
        }
        for output in content.outputs
    ]
    return [
        _encode_segment("OBX", {1: str(set_id), 4: model_name, **fields})
        for set_id, fields in enumerate(observations, 1)
    ]


def _get_abnormal_flag(message: Message) -> str:
    """Return OBX-8. It is never N, because no score shows that an exam is normal."""
    if message.content.verdict is WorklistVerdict.ABOVE:
        return "A"
    return _NULL if message.is_correction else ""


def _build_value_fields(message: Message, value: float | Code | None) -> dict[int, _Field]:
    """Return OBX-5 and its status, OBX-11 (table 0085), for `value`."""
    if isinstance(value, Code):
        return {5: _to_coded_field(value), 11: message.status}
    if value is not None:
        return {5: f"{value:.6f}".rstrip("0").rstrip("."), 11: message.status}
    if message.content.verdict is WorklistVerdict.WITHDRAWN:
        return {5: _NULL, 11: "W"}  # the earlier value was wrong
    if message.is_correction:
        return {5: _NULL, 11: "D"}  # delete the earlier value
    return {11: "X"}  # there is no result


def _to_coded_field(code: Code) -> _Field:
    return code.value, code.meaning, code.scheme_designator


def _encode_segment(name: str, fields: dict[int, _Field]) -> str:
    """Return the segment `name`. The keys of `fields` are positions that count from 1."""
    encoded_fields = (_encode_field(fields.get(position, "")) for position in range(1, max(fields) + 1))
    return "|".join([name, *encoded_fields]).rstrip("|")


def _encode_field(field: _Field) -> str:
    return "^".join(map(_escape_text, [field] if isinstance(field, str) else field)).rstrip("^")


def _escape_text(value: str) -> str:
    """Escape the delimiters in `value`. Control characters would end a segment or a frame, so they become spaces."""
    printable = "".join(character if character.isprintable() else " " for character in value).strip()
    return _DELIMITERS.sub(lambda match: _ESCAPER.escape(match[0]), printable)


def _format_timestamp(header: Dataset, keyword_prefix: str) -> str:
    """Return a date and time of `header` with its UTC offset. Without an offset, that of MSH-7 applies."""
    date = get_date_or_time(header, f"{keyword_prefix}Date")
    time_of_day = get_date_or_time(header, f"{keyword_prefix}Time")[:6]
    if not date or not time_of_day:
        return date
    timezone = get_study_timezone(header)
    return date + time_of_day + (f"{datetime.now(timezone):%z}" if timezone else "")


def _get_filing_key(header: Dataset) -> tuple[str, ...]:
    """Return all the identifiers in `header` under which a receiver may file a result."""
    keywords = ("PatientID", "IssuerOfPatientID", "AccessionNumber", "StudyInstanceUID")
    return tuple(get_text(header, keyword) for keyword in keywords)


def _compute_short_hash(*parts: str) -> str:
    return sha256(ascii(list(map(str, parts))).encode()).hexdigest()[:20].upper()
