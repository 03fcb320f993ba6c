"""The exams and patients of a cohort. `--help` imports this module, so it must not import large libraries."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from dicom_ai.labels.truth import GroundTruth
from dicom_ai.tables import names
from dicom_ai.tables.cells import normalize_id, normalize_name

MATCHING_AGE_COLUMN = "matching_age"  # the age by which controls were matched
UNMATCHED_CONTROL_REASON = "not needed as an age-matched control"
MEMBER_COLUMNS = (
    "study_instance_uid",
    "patient_id",
    "split",
    *("left_benign", "right_benign", "benign"),
    *("left_malignant", "right_malignant", "malignant"),
    "prepared_file",
)


class Split(StrEnum):
    """A partition of a cohort. All exams of a patient are in the same split."""

    TRAIN = "train"
    VALIDATION = "validation"
    TEST = "test"
    RESERVE = "reserve"  # additional controls, which extend the test split to a low-prevalence test set


class OutcomeClass(StrEnum):
    """The most severe finding of an exam or a patient."""

    MALIGNANT = "malignant"
    BENIGN = "benign"
    CONTROL = "control"

    @property
    def rank(self) -> int:
        """The position in order of severity, with 0 for the most severe."""
        return list(OutcomeClass).index(self)


_SPLIT_BY_NAME = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("validation", "validate", "valid", "val", "tuning"), Split.VALIDATION),
    **dict.fromkeys(("test", "testing"), Split.TEST),
    "reserve": Split.RESERVE,
}


@dataclass(frozen=True)
class Member:
    """An exam in a cohort."""

    study_instance_uid: str
    patient_id: str
    split: Split
    benign: GroundTruth
    malignant: GroundTruth
    prepared_file: str  # relative to the cohort directory
    details: Mapping[str, str]  # the label table's other columns

    @property
    def patient(self) -> str:
        """The normalized patient ID."""
        return normalize_id(self.patient_id)

    @property
    def outcome(self) -> OutcomeClass:
        """The exam's most severe finding."""
        if self.malignant.anywhere:
            return OutcomeClass.MALIGNANT
        return OutcomeClass.BENIGN if self.benign.anywhere else OutcomeClass.CONTROL

    @property
    def finding(self) -> str:
        """The finding type from the label table, such as "mass", or an empty string."""
        suffix_matches = (name for name in self.details if normalize_name(name).endswith("finding"))
        return self.get_detail(*names.FINDING, *suffix_matches)

    def get_detail(self, *column_names: str) -> str:
        """Return the first non-empty value of `column_names` in `details`, or an empty string."""
        cells = {normalize_name(name): cell for name, cell in self.details.items()}
        return next((cell for name in column_names if (cell := cells.get(normalize_name(name)))), "")

    def to_row(self) -> list[object]:
        """Return the values of `MEMBER_COLUMNS`."""
        benign = self.benign.left, self.benign.right, self.benign.get_exam_label()
        malignant = self.malignant.left, self.malignant.right, self.malignant.get_exam_label()
        flags = [None if label is None else int(label) for label in (*benign, *malignant)]
        return [self.study_instance_uid, self.patient_id, self.split, *flags, self.prepared_file]


@dataclass(frozen=True)
class Exclusion:
    """A study that was found but excluded from the cohort."""

    study_instance_uid: str
    patient_id: str
    reason: str
    cancer: bool | None = None


@dataclass(frozen=True)
class Patient:
    """The attributes of a patient that control matching and split assignment use."""

    id: str
    outcome: OutcomeClass
    finding: str = ""  # the finding type from the label table, such as "mass"
    age_years: int | None = None


@dataclass(frozen=True)
class SplitCounts:
    """The size of a split. Model manifests store these fields."""

    clients: int  # patients
    exams: int
    malignant: int  # exams with cancer
    benign: int  # exams with a benign finding and no cancer

    @classmethod
    def from_members(cls, members: Sequence[Member]) -> SplitCounts:
        """Return the counts of `members`."""
        outcomes, patients = Counter(member.outcome for member in members), {member.patient for member in members}
        return cls(len(patients), len(members), outcomes[OutcomeClass.MALIGNANT], outcomes[OutcomeClass.BENIGN])


def parse_split(cell: str) -> Split:
    """Return the split that `cell` names, in any common spelling. Raise a `ValueError` for any other value."""
    if normalize_name(cell) not in _SPLIT_BY_NAME:
        raise ValueError("is not a split. Write train, validation, test or reserve")
    return _SPLIT_BY_NAME[normalize_name(cell)]


def find_most_severe_exams(members: Iterable[Member]) -> dict[str, Member]:
    """Return, for each patient in `members`, the first of her exams with the most severe outcome."""
    exams_by_patient = defaultdict(list)
    for member in members:
        exams_by_patient[member.patient].append(member)
    return {patient: min(exams, key=lambda exam: exam.outcome.rank) for patient, exams in exams_by_patient.items()}


def list_patients(members: Iterable[Member]) -> list[Patient]:
    """Return the patients of `members`, each described by her most severe exam."""
    patients = []
    for patient_id, exam in find_most_severe_exams(members).items():
        age = exam.details.get(MATCHING_AGE_COLUMN)
        patients.append(Patient(patient_id, exam.outcome, normalize_name(exam.finding), int(age) if age else None))
    return patients


def hash_members(members: Iterable[Member]) -> str:
    """Return a hash of the IDs, labels, splits and prepared files of `members`."""
    return hashlib.sha256(json.dumps([member.to_row() for member in members]).encode()).hexdigest()
