"""Typed query results.

A `…Row` mirrors the columns of a table, which schema.py documents, and is for the workflow. A `…Record` combines
several tables, and is also for the commands and the status page.
"""

import json
import sqlite3
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from reports.settings import ResultKind, ResultReference
from scp.database.schema import EventKind, Outcome, Redo, Stage, WithdrawalCause


@dataclass(frozen=True)
class StudyRow:
    """A row of `studies`."""

    id: int
    uid: str
    sender: str
    study_date: str
    first_at: float
    known_at: float
    last_at: float
    round: int
    revision: int
    priority: int
    start_at: float
    due_at: float
    quiet: bool  # whether the quiet period has ended
    look_up_at: float | None  # the time of the next PACS query
    awaits_pacs: bool
    asked_revision: int | None  # `revision` at the last PACS query
    discarded: str | None
    stage: Stage
    outcome: Outcome | None
    reason: str | None
    cause: str | None
    finished_at: float | None
    analysis_s: float | None


@dataclass(frozen=True)
class ImageRow:
    """A row of `images`, with the image's spool file and latest pixel digest."""

    id: int
    study: int
    round: int
    sender: str
    sop_uid: str
    patient_id: str = field(repr=False)
    view: str | None
    mammography: bool
    decisive: bool  # whether the image can change a result
    label: str  # a hash of the patient, view and presentation attributes
    checksum: str
    digest: str | None
    file_name: str  # empty if the spool has no file for the image
    file_checksum: str  # empty if `file_name` is empty
    damaged: bool

    @property
    def is_file_available(self) -> bool:
        """Whether the spool has a file for the image that is not known to be damaged."""
        return bool(self.file_name) and not self.damaged


@dataclass(frozen=True)
class WithdrawalRow:
    """A row of `withdrawals`, with the label of the withdrawn image."""

    sop_uid: str
    cause: WithdrawalCause
    label: str | None  # None if a rejection note arrived before its image


@dataclass(frozen=True)
class TaskRow:
    """A row of `tasks`."""

    study: int
    model: str
    stage: Stage
    redo: Redo
    attempts: int
    reason: str | None
    cause: str | None
    held: str | None = field(repr=False)


@dataclass(frozen=True)
class FileRow:
    """A row of `files`."""

    name: str
    checksum: str
    image: int | None
    model: str | None
    analysis: int | None
    answers: str | None  # JSON: the result kinds that a result file satisfies


@dataclass(frozen=True)
class VisibilityRow:
    """A row of `visibility`."""

    model: str
    at: float
    shown: bool
    released: bool
    reason: str


@dataclass(frozen=True)
class ResultRow:
    """A row of `results`, with the version of its analysis."""

    kind: ResultKind
    version: int
    answers: str  # JSON: the result kinds that the object satisfies
    sop_class_uid: str
    series_instance_uid: str
    sop_uid: str

    @property
    def reference(self) -> ResultReference:
        """The reference by which other DICOM objects cite the result."""
        return ResultReference(self.kind, self.version, self.sop_class_uid, self.series_instance_uid, self.sop_uid)


@dataclass(frozen=True)
class DeliveryRow:
    """A row of `deliveries`."""

    id: int
    study: int
    analysis: int
    model: str
    destination: str
    rejection: bool
    stage: str  # delivering, delivered, failed or cancelled
    at: float
    begun: bool  # whether an attempt has started, so that the destination may have some of the objects
    attempts: int
    reason: str | None
    cause: str | None


@dataclass(frozen=True)
class DestinationRow:
    """A row of `destinations`. The defaults describe a destination with no delivery attempt."""

    tried_at: float | None = None
    delivered_at: float | None = None
    failing_since: float | None = None
    paused_until: float = 0
    reason: str | None = None
    cause: str | None = None


@dataclass(frozen=True)
class LossRow:
    """A row of `losses`."""

    at: float
    first_version: int


class Validity(StrEnum):
    """Whether an analysis is still valid."""

    CURRENT = "current"
    REPLACED = "replaced"
    WITHDRAWN = "withdrawn"  # it was about the wrong patient, or computed from images that were withdrawn


class StudyGroup(StrEnum):
    """The category in which users see a study: its stage, or its outcome once it has finished."""

    WAITING = "waiting"
    ANALYSING = "analysing"
    HELD = "held"
    DELIVERING = "delivering"
    DELIVERED = "delivered"  # scored from all four views, and delivered to every destination
    SILENT = "silent"  # scored from all four views, and not sent
    PARTIAL = "partial"
    NOT_ANALYSED = "not analysed"
    NO_USABLE_IMAGE = "no usable image"
    WITHDRAWN = "withdrawn"
    PASSED_OVER = "passed over"
    FAILED = "failed"
    IGNORED = "ignored"


def get_study_group(stage: Stage, outcome: Outcome | None) -> StudyGroup:
    """Return the group of a study with this `stage` and `outcome`. Only a full score counts as delivered."""
    if stage not in (Stage.DELIVERED, Stage.RECORDED):
        return StudyGroup(stage)
    if outcome is Outcome.SCORED:
        return StudyGroup.DELIVERED if stage is Stage.DELIVERED else StudyGroup.SILENT
    return StudyGroup(outcome or Outcome.NOT_ANALYSED)


@dataclass(frozen=True)
class AnalysisRecord:
    """One version of one model's result for a study."""

    id: int  # increases with each recorded analysis, so it can serve as a cursor
    study_id: int
    model: str
    version: int
    analysed_at: float
    outcome: Outcome
    validity: Validity
    retraction_reason: str | None
    shown: bool  # whether it was queued for a destination; if not, its scores must not reach a reader
    delivered_at: float | None  # when the first destination received it
    threshold: float | None
    software: str  # the release of dicom-ai
    row: dict[str, Any] = field(repr=False)  # the row of the score table
    input_hash: str | None  # of the study's images at the time; None if unknown
    used_image_ids: tuple[int, ...]  # the model's input
    replaced_image_ids: tuple[int, ...]  # an earlier set of images, which the used ones replaced
    identity: bytes | None = field(repr=False)  # the encoded DICOM attributes of the patient and the study

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Self:
        """Return the analysis in `row`, which has the columns that `AnalysisTables` selects."""
        validity = Validity.REPLACED if row["has_later_version"] else Validity.CURRENT
        return cls(
            id=row["id"],
            study_id=row["study"],
            model=row["model"],
            version=row["version"],
            analysed_at=row["at"],
            outcome=Outcome(row["outcome"]),
            validity=Validity.WITHDRAWN if row["retraction_reason"] else validity,
            retraction_reason=row["retraction_reason"],
            shown=bool(row["shown"]),
            delivered_at=row["delivered_at"],
            threshold=row["threshold"],
            software=row["software"],
            row=json.loads(row["row"]),
            input_hash=row["basis"],
            used_image_ids=tuple(json.loads(row["used"])),
            replaced_image_ids=tuple(json.loads(row["replaced"])),
            identity=row["identity"],
        )

    @property
    def is_current(self) -> bool:
        """Whether this is the model's valid analysis of the study, and neither an earlier version nor a withdrawal."""
        return self.validity is Validity.CURRENT and self.outcome is not Outcome.WITHDRAWN

    @property
    def has_known_patient(self) -> bool:
        """Whether results can be addressed to a patient. It is false for a study that contains two patients."""
        return self.identity is not None or any(self.patient_and_accession)

    @property
    def is_current_result(self) -> bool:
        """Whether the analysis is current and no rule skipped the study."""
        return self.is_current and self.outcome is not Outcome.PASSED_OVER

    @property
    def patient_id(self) -> str:
        """The patient id. It is empty if the images had none or the patient was uncertain."""
        return str(self.row.get("patient_id", ""))

    @property
    def patient_and_accession(self) -> tuple[str, str]:
        """The patient id and accession number under which a destination stores the results."""
        return self.patient_id, self.row.get("accession_number", "")


@dataclass(frozen=True)
class StudyRecord:
    """The current status of a study."""

    id: int  # shown to users as "#12"
    uid: str
    stage: Stage
    outcome: Outcome | None  # None until a model has finished with the study
    reason: str | None  # why it failed or is waiting, or else why it has no full score
    cause: str | None  # of a failure: a `Cause`, or a cause that a destination reported
    sender: str
    first_at: float
    last_at: float  # when its last image arrived
    finished_at: float | None
    waiting_for: str | None  # such as "the views L-CC and R-CC", "the PACS" or "a worker"
    waiting_until: float | None  # when that wait times out
    analysis_s: float | None
    analyses: tuple[AnalysisRecord, ...]  # the latest of each model, shown ones first

    @property
    def turnaround_s(self) -> float | None:
        """The time from the last image to the last delivery, or None if the study is not delivered."""
        return self.finished_at - self.last_at if self.finished_at and self.stage is Stage.DELIVERED else None

    @property
    def scores(self) -> dict[str, Any]:
        """The score row of the first current analysis, or an empty dict."""
        return next((analysis.row for analysis in self.analyses if analysis.is_current), {})


@dataclass(frozen=True)
class ImageRecord:
    """A received object. It identifies the patient, so it must not reach the log or the status page."""

    id: int
    sop_uid: str
    view: str | None
    sender: str
    patient_id: str
    accession_number: str
    withdrawal_cause: str | None
    in_spool: bool


@dataclass(frozen=True)
class DeliveryRecord:
    """The delivery of one version's results, or of their rejection note, to one destination."""

    destination: str
    model: str
    version: int
    rejection: bool
    stage: str  # delivering, delivered, failed or cancelled
    attempts: int
    tried_at: float | None
    next_at: float | None  # None unless the delivery is pending; may be in the past
    reason: str | None
    cause: str | None
    comment: str | None  # the destination's message, which may name the patient: not for the log or the page


@dataclass(frozen=True)
class DestinationRecord:
    """A destination's backlog and health."""

    name: str
    waiting: int
    delivered: int
    failed: int
    tried_at: float | None
    last_error: str | None  # None if the last attempt succeeded
    cause: str | None
    delivered_at: float | None  # the time of the last successful delivery
    failing_since: float | None  # the time of the first failed attempt since then
    next_at: float | None  # None if no delivery is pending; may be in the past


@dataclass(frozen=True)
class SenderRecord:
    """The number of studies with each outcome from one sender."""

    ae_title: str
    last_at: float
    outcomes: dict[Outcome | None, int]


@dataclass(frozen=True)
class RefusalRecord:
    """An object whose C-STORE was answered with a failure status, so that its sender still has it."""

    id: int
    at: float
    sender: str
    status: int
    reason: str
    study_uid: str  # empty if it could not be read


@dataclass(frozen=True)
class Event:
    """An entry in a history. Its message contains no patient details and no score."""

    at: float
    kind: EventKind
    message: str


@dataclass(frozen=True)
class UnitAlarm:
    """A mammography unit whose scores have shifted, or else whose images have just changed."""

    unit: str  # with its software version, and the model's name if the node runs several
    shifted: bool
    input_changes: str = ""
