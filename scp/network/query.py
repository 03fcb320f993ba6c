"""Querying a PACS with C-FIND in the Study Root model. Every failure raises DicomAiError."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from pathlib import Path

from pydicom import Dataset
from pynetdicom import build_context, build_role
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext

from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.headers.attributes import get_term, get_text
from dicom_ai.tables import names
from dicom_ai.tables.cells import is_blank
from dicom_ai.tables.reading import read_table
from scp.errors import PeerCause, UnreachableError
from scp.network.associations import (
    STUDY_ROOT_FIND,
    STUDY_ROOT_GET,
    STUDY_ROOT_MOVE,
    format_class_names,
    open_association,
)
from scp.settings import Pacs

type Query = dict[str, str]  # attribute values by keyword

VIEW_MODALITIES = ("MG", "CR", "DX", "")  # of series that may contain a view
REJECTION_NOTE_MODALITIES = ("KO",)

_PENDING_STATUSES = (0xFF00, 0xFF01)
_SECONDS_PER_DAY = 86400
_RESULT_LIMIT_MULTIPLE = 50  # an archive that truncates a response without an error does so at a multiple of this


@dataclass(frozen=True)
class StudyMatches:
    """The Study Instance UIDs that match a query, and whether the list is complete."""

    uids: list[str]
    is_complete: bool


@dataclass
class _FindResponse:
    matches: list[Dataset] = field(default_factory=list)
    status: int = 0

    @property
    def is_truncated(self) -> bool:
        """Whether matches are missing. Orthanc signals this with FE00, and others with A7xx or a private status."""
        is_cancelled, is_out_of_resources = self.status == 0xFE00, 0xA700 <= self.status <= 0xA7FF
        has_failed_after_matches = self.status != 0 and bool(self.matches)
        return is_cancelled or is_out_of_resources or has_failed_after_matches

    def to_error(self) -> DicomAiError:
        return DicomAiError(f"the PACS did not answer a query in full (status {self.status:04X})")


def read_accession_queries(path: Path) -> list[Query]:
    """Return one query for each accession number in `path`, which is a plain list or a table with such a column."""
    table = read_table(path)
    first_column, *other_columns = table.columns
    if not other_columns and any(map(str.isdigit, first_column)):
        accessions = [first_column, *table.columns[first_column]]
    else:
        accessions = list(table.columns[table.require_column(*names.ACCESSION)])
    for accession in accessions:
        if set(accession) & set("*?\\") or not accession.isascii():  # PS3.4 C.2.2.2: it would match other patients
            raise DicomAiError(
                f"{path}: '{accession}' cannot be an accession number, which is ASCII without *, ? or \\."
            )
    if all(map(is_blank, accessions)):
        raise DicomAiError(f"{path} contains no accession numbers.")
    return [{"AccessionNumber": accession} for accession in dict.fromkeys(accessions) if not is_blank(accession)]


def build_date_queries(first_date: date, last_date: date, modality: str) -> list[Query]:
    """Return one query for `modality` for each day from `first_date` to `last_date`, inclusive.

    A query covers only one day, because archives truncate long responses, some of them without an error.
    """
    if last_date < first_date:
        raise DicomAiError(f"The date range ends ({last_date}) before it begins ({first_date}).")
    study_dates = (first_date + timedelta(days=offset) for offset in range((last_date - first_date).days + 1))
    return [{"StudyDate": f"{study_date:%Y%m%d}", "ModalitiesInStudy": modality} for study_date in study_dates]


def build_identifier(level: str, query: Query) -> Dataset:
    """Return the identifier of a C-FIND, C-GET or C-MOVE request for `query` at the Query/Retrieve `level`."""
    identifier = Dataset()
    identifier.QueryRetrieveLevel = level
    for keyword, value in query.items():
        setattr(identifier, keyword, value)
    return identifier


@contextmanager
def connect_to_pacs(pacs: Pacs, extra_contexts: Sequence[PresentationContext] = ()) -> Iterator[Association]:
    """Yield an association with `pacs` for C-FIND and `extra_contexts`, with the SCP role for storage classes."""
    service_classes = {STUDY_ROOT_FIND, STUDY_ROOT_GET, STUDY_ROOT_MOVE}
    sop_classes = {context.abstract_syntax for context in extra_contexts if context.abstract_syntax}
    roles = [build_role(sop_class, scp_role=True) for sop_class in sop_classes - service_classes]
    contexts = [build_context(STUDY_ROOT_FIND), *extra_contexts]
    with open_association(pacs, pacs.own_ae_title, contexts, ext_neg=roles) as association:
        rejected_services = [
            context for context in association.rejected_contexts if context.abstract_syntax in service_classes
        ]
        if rejected_services:
            message = f"{pacs} does not offer {format_class_names(rejected_services)}"
            raise UnreachableError(message, PeerCause.WRONG_SERVICE)
        yield association


def query_studies(pacs: Pacs, query: Query) -> StudyMatches:
    """Return the studies in `pacs` that match `query`.

    The matches are checked against `query`, because an archive may ignore a key or match it loosely.
    """
    with connect_to_pacs(pacs) as association:
        matches, is_complete = _query_time_range(association, query, 0, _SECONDS_PER_DAY)
    exact_matches = [match for match in matches if all(_matches_key(match, *key) for key in query.items())]
    return StudyMatches(_get_unique_uids(exact_matches, "StudyInstanceUID"), is_complete)


def query_studies_since(pacs: Pacs, since: datetime, modality: str = "MG") -> list[str]:
    """Return the UIDs of the `modality` studies in `pacs` from the date of `since` until today, oldest day first.

    Whole days are queried, because a study reaches the PACS some time after its Study Time, and clocks differ.
    """
    study_uids: list[str] = []
    for query in build_date_queries(since.date(), max(since.date(), date.today()), modality):
        matches = query_studies(pacs, query)
        if not matches.is_complete:
            raise DicomAiError(format_truncation_message(query))
        study_uids += matches.uids
    return study_uids


def query_series(association: Association, study_uid: str, modalities: Collection[str]) -> list[str]:
    """Return the UIDs of the series of `study_uid` whose modality is in `modalities`.

    The filter keeps a retrieval from transferring ultrasound, MRI and reports.
    """
    query = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": "", "Modality": ""}
    matches = _find_all_matches(association, "SERIES", query)
    return _get_unique_uids(
        [match for match in matches if get_term(match, "Modality") in modalities], "SeriesInstanceUID"
    )


def query_image_uids(pacs: Pacs, study_uid: str) -> set[str]:
    """Return the SOP Instance UIDs that `pacs` has in those series of `study_uid` that may contain a view.

    The set is empty if the PACS does not have the study, which the scanner may not have sent yet. A truncated response
    raises DicomAiError.
    """
    sop_uids: set[str] = set()
    with connect_to_pacs(pacs) as association:
        for series_uid in query_series(association, study_uid, VIEW_MODALITIES):
            query = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid, "SOPInstanceUID": ""}
            sop_uids.update(_get_unique_uids(_find_all_matches(association, "IMAGE", query), "SOPInstanceUID"))
    return sop_uids


def format_truncation_message(query: Query) -> str:
    """Return the message that tells the user that the response to `query` is incomplete."""
    subject = query.get("StudyDate") or "an accession number"
    return (
        f"The PACS truncated its response for {subject}, and queries by time of day did not return the rest. "
        "Raise its limit on the number of query results."
    )


def _matches_key(match: Dataset, keyword: str, value: str) -> bool:
    if keyword == "ModalitiesInStudy":  # an optional key, which an archive need not return
        return not get_term(match, keyword) or value in get_term(match, keyword).split()
    return get_text(match, keyword).casefold() == value.casefold()


def _query_time_range(association: Association, query: Query, start_s: int, end_s: int) -> tuple[list[Dataset], bool]:
    """Return the matches from `start_s` to `end_s` after midnight, and whether they are complete.

    A range whose response may be truncated is bisected.
    """
    range_query = query | {"StudyInstanceUID": "", "StudyTime": _format_time_range(start_s, end_s)}
    response = _send_find(association, "STUDY", range_query)
    if response.status and not response.is_truncated:
        raise response.to_error()
    is_at_likely_limit = len(response.matches) > 0 and len(response.matches) % _RESULT_LIMIT_MULTIPLE == 0
    if not response.is_truncated and not is_at_likely_limit:
        return response.matches, True
    if not _can_bisect_range(response.matches, start_s, end_s):
        if not response.matches:
            raise response.to_error()
        return response.matches, not response.is_truncated
    # The halves overlap by one second, so that no time with fractional seconds falls between them.
    middle_s = (start_s + end_s) // 2
    early_matches, is_early_complete = _query_time_range(association, query, start_s, middle_s)
    late_matches, is_late_complete = _query_time_range(association, query, middle_s, end_s)
    bisected_matches = early_matches + late_matches
    # A study that is in neither half has no Study Time, and the truncation may have hidden more such studies.
    bisected_uids = set(_get_unique_uids(bisected_matches, "StudyInstanceUID"))
    is_covered = bisected_uids.issuperset(_get_unique_uids(response.matches, "StudyInstanceUID"))
    is_complete = not response.is_truncated or (is_early_complete and is_late_complete and is_covered)
    return bisected_matches + response.matches, is_complete


def _can_bisect_range(matches: list[Dataset], start_s: int, end_s: int) -> bool:
    """Return False for a range of one second, and if the archive ignores Study Time or has none for `matches`."""
    if end_s - start_s <= 1:
        return False
    if (start_s, end_s) == (0, _SECONDS_PER_DAY) or not matches:
        return True
    hours = [int(hour) for match in matches if (hour := get_text(match, "StudyTime")[:2]).isdecimal()]
    return bool(hours) and all(start_s // 3600 <= hour <= end_s // 3600 for hour in hours)


def _format_time_range(start_s: int, end_s: int) -> str:
    """Return a time range (PS3.4 C.2.2.2.5) that is open-ended at the start and the end of the day."""
    start = _format_time(start_s) if start_s > 0 else ""
    end = _format_time(end_s) if end_s < _SECONDS_PER_DAY else ""
    return f"{start}-{end}" if start or end else ""


def _format_time(seconds: int) -> str:
    return f"{seconds // 3600:02}{seconds // 60 % 60:02}{seconds % 60:02}"


def _get_unique_uids(matches: list[Dataset], keyword: str) -> list[str]:
    return list(dict.fromkeys(filter(None, (get_text(match, keyword) for match in matches))))


def _find_all_matches(association: Association, level: str, query: Query) -> list[Dataset]:
    response = _send_find(association, level, query)
    if response.status:
        raise response.to_error()
    return response.matches


def _send_find(association: Association, level: str, query: Query) -> _FindResponse:
    if not association.is_established:
        raise UnreachableError("the PACS broke off the association")
    response = _FindResponse()
    for status, match in association.send_c_find(build_identifier(level, query), STUDY_ROOT_FIND):
        if "Status" not in status:
            raise UnreachableError("the PACS broke off a query; it may not allow queries from this AE title")
        if status.Status not in _PENDING_STATUSES:
            response.status = status.Status
        elif match is None:
            raise DicomAiError("the PACS answered a query with a match that cannot be read")
        else:
            response.matches.append(match)
    return response
