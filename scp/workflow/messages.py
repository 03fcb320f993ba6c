"""The messages between the node and its worker processes.

The node sends a worker a `Job`, and the worker answers with a `StudyInspection`. The node then sends a `Task` for each
model that has work to do, and the worker answers each with a `TaskResult`. The images are therefore decoded once, and
the node knows which model was running if the worker crashes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from reports.settings import ResultKind, ResultReference
from scp.database.rows import AnalysisRecord
from scp.database.schema import Cause, Outcome, Redo


@dataclass(frozen=True)
class InputFile:
    """The spool file of one of a study's objects."""

    image_id: int
    path: Path
    checksum: str
    round: int  # the arrival round; a quiet period separates two rounds


@dataclass(frozen=True)
class Job:
    """A request to read a study."""

    study_id: int
    revision: int
    inputs: tuple[InputFile, ...]
    models: tuple[str, ...]
    abort_reason: str | None = None  # if set, no pixels are read, and the results say "not analysed" with this reason


@dataclass(frozen=True)
class StudyAttributes:
    """The attributes of a study that rules can match. Unknown attributes are empty."""

    patient_id: str = ""
    sex: str = ""
    age_years: int | None = None
    study_date: date | None = None
    description: str = ""
    stations: frozenset[str] = frozenset()
    senders: frozenset[str] = frozenset()
    first_received_date: date | None = None


@dataclass(frozen=True)
class StudyInspection:
    """What a worker found when it read a study."""

    damaged_ids: tuple[int, ...] = ()  # images whose files are missing or fail their checksum
    digests: Mapping[int, str] = field(default_factory=dict)  # of the decoded pixels, by image id
    relabelled_ids: tuple[int, ...] = ()  # images whose pixels have arrived again under a newer label
    attributes: StudyAttributes = field(default_factory=StudyAttributes)
    whole_view_ids: tuple[int, ...] = ()  # the selected, usable images that are not tiles
    synthetic_ids: tuple[int, ...] = ()  # the selected images that are synthetic 2D


@dataclass(frozen=True)
class Failure:
    """The reason why a study needs the operator."""

    cause: Cause
    reason: str


@dataclass(frozen=True)
class ShiftedUnit:
    """A mammography unit and software version whose scores have shifted."""

    unit: str
    software_version: str
    aligned: bool  # whether the shift is in the aligned scores; a new alignment has not been evaluated yet


@dataclass(frozen=True)
class Task:
    """A request to run one model on the study of the last `Job`."""

    model: str
    version: int
    analysed_at: float
    input_hash: str
    shown: bool
    redo: Redo = Redo.NOTHING
    kinds: tuple[ResultKind, ...] = ()
    sent_results: tuple[ResultReference, ...] = ()  # this model's objects that a destination may have received
    current_analysis: AnalysisRecord | None = None  # reproduced exactly if the new analysis equals it
    current_uids: frozenset[str] = frozenset()  # the result objects of `current_analysis`, sent or not
    analysis_to_withdraw: AnalysisRecord | None = None  # was sent, and must be withdrawn if nothing replaces it
    refusal: str | None = None  # if set, the model is not run
    outcome: Outcome | None = None  # the outcome of `refusal`, if it is not "not analysed"
    failure: Failure | None = None
    shifted_units: frozenset[ShiftedUnit] = frozenset()


@dataclass(frozen=True)
class ResultFile:
    """An encoded DICOM object that reports an analysis."""

    reference: ResultReference
    kinds: frozenset[ResultKind]  # the requested result kinds that this object satisfies
    content: bytes


@dataclass(frozen=True)
class TaskResult:
    """A worker's answer to a `Task`."""

    outcome: Outcome
    row: Mapping[str, Any]  # the row of the score table
    files: tuple[ResultFile, ...] = ()
    identity: bytes | None = None  # the encoded patient and study attributes; None if the patient is uncertain
    used_image_ids: tuple[int, ...] = ()  # the model's input
    replaced_image_ids: tuple[int, ...] = ()  # an earlier set of images, which the used ones replaced
    threshold: float | None = None
    is_repeat: bool = False  # whether it reproduces the task's `current_analysis`
    duration_s: float = 0
    failure: Failure | None = None
