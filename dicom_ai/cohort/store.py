"""The files of a cohort directory: its settings, exams, exclusions, patient splits and withdrawals."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, JsonValue, model_validator

from dicom_ai.cohort.members import MEMBER_COLUMNS, Exclusion, Member, Split, parse_split
from dicom_ai.cohort.migration import migrate_exclusions, migrate_settings
from dicom_ai.errors import DicomAiError
from dicom_ai.io.config import read_json, write_json
from dicom_ai.labels.truth import FindingKind, GroundTruth
from dicom_ai.models.bundle import Bundle
from dicom_ai.models.manifest import merge_reading_settings
from dicom_ai.models.protocol import TrainableFamily
from dicom_ai.plurals import pluralize
from dicom_ai.settings.options import Precision
from dicom_ai.settings.reading import ReadingSettings
from dicom_ai.tables.cells import normalize_id, parse_boolean
from dicom_ai.tables.reading import read_table
from dicom_ai.tables.table import Table
from dicom_ai.tables.writing import write_csv

SETTINGS_FILE = "cohort.json"
EXAMS_FILE = "exams.csv"
PATIENTS_FILE = "clients.csv"
EXCLUSIONS_FILE = "excluded.csv"
WITHDRAWALS_FILE = "withdrawn.csv"

_EXAM_SCOPE, _PATIENT_SCOPE = "exam", "patient"


class ModelInput(BaseModel):
    """The properties of a model that determine the content of a prepared exam."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    geometry: dict[str, JsonValue]
    image_sizes: dict[str, JsonValue]
    patch_classifier: str | None  # a hash of its weights
    unwindowed_makers: tuple[str, ...]  # the manufacturers whose images are read without a window

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> ModelInput:
        """Return the input properties of `bundle`. Raise a `DicomAiError` if its model cannot be retrained."""
        family, manifest = bundle.family, bundle.manifest
        if not isinstance(family, TrainableFamily):
            raise DicomAiError(f"The model {manifest.name} cannot be retrained, so it cannot use a cohort.")
        preparation = family.preparation(manifest, bundle.weights_path)
        input_fields = manifest.input.get_preprocessing_fields()
        return cls.model_validate(
            {
                "geometry": preparation.geometry,
                "unwindowed_makers": input_fields.pop("unwindowed_makers"),
                "image_sizes": input_fields,
                "patch_classifier": preparation.patch_classifier,
            }
        )


class CohortSettings(BaseModel):
    """The content of `cohort.json`: the settings that must stay the same when exams are added."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: Literal[2] = 2
    model: str  # the name of the model of the first build
    input: ModelInput
    reading: dict[str, JsonValue]
    precision: Precision
    seed: int
    controls: int | None

    @model_validator(mode="before")
    @classmethod
    def _migrate_content(cls, content: Any) -> Any:
        return migrate_settings(content) if isinstance(content, dict) else content

    def find_differences(self, other: CohortSettings) -> list[str]:
        """Return the names of the settings with which `other` would prepare or select exams differently."""
        values, other_values = (
            {**dict(settings.input), **settings.model_dump(exclude={"model", "input"})} for settings in (self, other)
        )
        return [key.replace("_", " ") for key in values if values[key] != other_values[key]]


@dataclass(frozen=True, eq=False)
class Cohort:
    """Prepared exams with their labels and splits."""

    directory: Path
    settings: CohortSettings
    members: Sequence[Member]

    @property
    def reading(self) -> ReadingSettings:
        """The device settings with which the cohort's images were read."""
        return ReadingSettings.model_validate(self.settings.reading)

    def get_split(self, split: Split) -> list[Member]:
        """Return the exams in `split`."""
        return [member for member in self.members if member.split is split]

    def require_both_classes(self, split: Split) -> list[Member]:
        """Return the exams in `split`. Raise a `DicomAiError` unless it has exams both with and without cancer."""
        members = self.get_split(split)
        cancer_count = sum(member.malignant.anywhere for member in members)
        if cancer_count in (0, len(members)):
            raise DicomAiError(
                f"The {split} split has {pluralize(cancer_count, 'exam')} with cancer and "
                f"{len(members) - cancer_count} without. It needs both: add exams to the cohort."
            )
        return members

    def has_heatmaps_of(self, bundle: Bundle) -> bool:
        """Return whether the exams were prepared with the patch classifier of `bundle`."""
        return ModelInput.from_bundle(bundle).patch_classifier == self.settings.input.patch_classifier

    def check_compatibility(self, bundle: Bundle, *, heatmaps: bool = True) -> None:
        """Raise a `DicomAiError` if `bundle` would prepare the exams differently.

        If `heatmaps` is false, only the crops must be the same.
        """
        model_input = ModelInput.from_bundle(bundle)
        if not heatmaps:
            model_input = model_input.model_copy(update={"patch_classifier": None})
        differences = [
            key for key, value in model_input if value is not None and value != getattr(self.settings.input, key)
        ]
        if merge_reading_settings(bundle.manifest, self.reading).devices != tuple(dict.fromkeys(self.reading.devices)):
            differences.append("device_settings")
        if differences:
            raise DicomAiError(
                f"The cohort in {self.directory} was prepared for {self.settings.model}, and {bundle.manifest.name} "
                f"differs in its {' and '.join(differences).replace('_', ' ')}. Build a cohort with that model."
            )


@dataclass(frozen=True)
class WithdrawnExam:
    """The only data that is kept of a withdrawn exam: enough to count it and to prevent its being added again."""

    exam_hash: str
    patient_hash: str
    scope: str  # "exam", or "patient" if the withdrawal also covers her future exams


class Withdrawals:
    """The withdrawals that a cohort has recorded."""

    def __init__(self, exams: Sequence[WithdrawnExam]) -> None:
        self.exams = exams
        self._exam_hashes = {exam.exam_hash for exam in exams}
        self._patient_hashes = {exam.patient_hash for exam in exams if exam.scope == _PATIENT_SCOPE}

    def remove_from[Exam: Member | Exclusion](self, exams: Iterable[Exam]) -> list[Exam]:
        """Return `exams` without those that were withdrawn, individually or with their patient."""
        return [
            exam
            for exam in exams
            if hash_id(exam.study_instance_uid) not in self._exam_hashes
            and hash_id(exam.patient_id) not in self._patient_hashes
        ]


def open_cohort(directory: Path) -> Cohort:
    """Return the cohort in `directory`. Raise a `DicomAiError` if it is unfinished or an exam's split was edited."""
    settings = read_settings(directory)
    if settings is None:
        raise DicomAiError(f"{directory} holds no cohort. Make one with 'dicom-ai cohort build'.")
    if not (directory / EXAMS_FILE).exists():
        raise DicomAiError(f"The cohort in {directory} is not finished. Run 'dicom-ai cohort build' again.")
    members = read_members(directory)
    patient_splits = read_patient_splits(directory)
    if moved_count := sum(patient_splits.get(member.patient) is not member.split for member in members):
        raise DicomAiError(
            f"In {directory / EXAMS_FILE}, {pluralize(moved_count, 'exam is', 'exams are')} not in the split that "
            f"{PATIENTS_FILE} gives the patient."
        )
    return Cohort(directory, settings, members)


@contextmanager
def lock_cohort(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it. Two concurrent builds could assign one patient to two splits."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    existing = [name for name in (EXAMS_FILE, EXCLUSIONS_FILE, "prepared", "features") if (directory / name).exists()]
    if existing and not (directory / SETTINGS_FILE).exists():
        raise DicomAiError(
            f"{directory} is not a cohort, and its {existing[0]} would be overwritten. Choose another directory."
        )
    try:
        with FileLock(directory / ".lock", blocking=False):
            yield
    except Timeout:
        raise DicomAiError(f"Another command is changing the cohort in {directory}.") from None


def read_settings(directory: Path) -> CohortSettings | None:
    """Return the settings of the cohort in `directory`, or None if there is no cohort yet."""
    path = directory / SETTINGS_FILE
    return read_json(path, CohortSettings) if path.exists() else None


def write_settings(directory: Path, settings: CohortSettings) -> None:
    """Write `settings` to `directory`. Call this before changing other files, since it records their format version."""
    write_json(directory / SETTINGS_FILE, settings)


def read_members(directory: Path) -> list[Member]:
    """Return the exams of the last completed build in `directory`."""
    if not (directory / EXAMS_FILE).exists():
        return []
    table = read_table(directory / EXAMS_FILE)
    uids, patient_ids, prepared_files = _get_columns(table, "study_instance_uid", "patient_id", "prepared_file")
    benign, malignant = _parse_ground_truths(table, "benign"), _parse_ground_truths(table, "malignant")
    detail_columns = {name: cells for name, cells in table.columns.items() if name not in MEMBER_COLUMNS}
    return [
        Member(
            study_instance_uid=uids[row],
            patient_id=patient_ids[row],
            split=split,
            benign=benign[row],
            malignant=malignant[row],
            prepared_file=prepared_files[row],
            details={name: cells[row] for name, cells in detail_columns.items()},
        )
        for row, split in enumerate(table.parse_column(table.require_column("split"), parse_split))
    ]


def write_members(directory: Path, members: Sequence[Member]) -> None:
    """Write `members` to `directory`, as a table that `dicom-ai audit --labels` can read."""
    detail_names = dict.fromkeys(name for member in members for name in member.details)
    rows = ({**member.details, **dict(zip(MEMBER_COLUMNS, member.to_row(), strict=True))} for member in members)
    write_csv(directory / EXAMS_FILE, [*MEMBER_COLUMNS, *detail_names], rows)


def read_exclusions(directory: Path) -> list[Exclusion]:
    """Return the studies that any build in `directory` has excluded."""
    if not (directory / EXCLUSIONS_FILE).exists():
        return []
    table = migrate_exclusions(read_table(directory / EXCLUSIONS_FILE))
    text_columns = _get_columns(table, "study_instance_uid", "patient_id", "reason")
    return list(map(Exclusion, *text_columns, table.parse_column("cancer", parse_boolean), strict=True))


def write_exclusions(directory: Path, exclusions: Iterable[Exclusion]) -> None:
    """Replace the list of excluded studies in `directory` with `exclusions`."""
    rows = (vars(exam) | {"cancer": None if exam.cancer is None else int(exam.cancer)} for exam in exclusions)
    write_csv(directory / EXCLUSIONS_FILE, _get_field_names(Exclusion), rows)


def read_patient_splits(directory: Path) -> dict[str, Split]:
    """Return the split of every current or former patient in `directory`, so that a returning one keeps her split."""
    if not (directory / PATIENTS_FILE).exists():
        return {}
    table = read_table(directory / PATIENTS_FILE)
    patients = table.parse_column(table.require_column("client"), normalize_id)
    return dict(zip(patients, table.parse_column(table.require_column("split"), parse_split), strict=True))


def write_patient_splits(directory: Path, patient_splits: Mapping[str, Split]) -> None:
    """Replace the list of patients in `directory` with `patient_splits`."""
    rows = ({"client": patient, "split": split} for patient, split in sorted(patient_splits.items()))
    write_csv(directory / PATIENTS_FILE, ["client", "split"], rows)


def read_withdrawals(directory: Path) -> Withdrawals:
    """Return the withdrawals that the cohort in `directory` has recorded."""
    if not (directory / WITHDRAWALS_FILE).exists():
        return Withdrawals([])
    columns = _get_columns(read_table(directory / WITHDRAWALS_FILE), *_get_field_names(WithdrawnExam))
    return Withdrawals(list(map(WithdrawnExam, *columns, strict=True)))


def withdraw_from_cohort(directory: Path, patients: Collection[str] = (), studies: Collection[str] = ()) -> int:
    """Permanently delete `patients` (IDs) and `studies` (UIDs) from the cohort in `directory`; return the exam count.

    Later builds do not add them again. Use this when a patient withdraws her consent.
    """
    settings = open_cohort(directory).settings
    with lock_cohort(directory):
        members, exclusions = read_members(directory), read_exclusions(directory)
        exams: list[Member | Exclusion] = [*members, *exclusions]
        previous = read_withdrawals(directory).exams
        hash_pairs = [(exam.exam_hash, exam.patient_hash) for exam in previous]
        hash_pairs += [(hash_id(exam.study_instance_uid), hash_id(exam.patient_id)) for exam in exams]
        _check_ids_exist("patient", patients, {patient_hash for _, patient_hash in hash_pairs})
        _check_ids_exist("study", studies, {exam_hash for exam_hash, _ in hash_pairs})

        patient_hashes, exam_hashes = set(map(hash_id, patients)), set(map(hash_id, studies))
        requested = [
            WithdrawnExam(exam_hash, patient_hash, _PATIENT_SCOPE if patient_hash in patient_hashes else _EXAM_SCOPE)
            for exam_hash, patient_hash in dict(hash_pairs).items()
            if patient_hash in patient_hashes or exam_hash in exam_hashes
        ]
        # If an exam is withdrawn twice, the patient scope takes precedence.
        ordered = sorted([*previous, *requested], key=lambda exam: exam.scope == _PATIENT_SCOPE)
        withdrawals = Withdrawals(list({exam.exam_hash: exam for exam in ordered}.values()))

        write_settings(directory, settings)
        # Record the withdrawals before deleting, so that a retry or a rebuild completes an interrupted run.
        write_csv(directory / WITHDRAWALS_FILE, _get_field_names(WithdrawnExam), map(asdict, withdrawals.exams))
        members = withdrawals.remove_from(members)
        write_members(directory, members)
        write_exclusions(directory, withdrawals.remove_from(exclusions))
        splits = read_patient_splits(directory).items()
        write_patient_splits(
            directory, {patient: split for patient, split in splits if hash_id(patient) not in patient_hashes}
        )
        delete_unused_files(directory, members)
    return len(requested)


def delete_unused_files(directory: Path, members: Iterable[Member]) -> None:
    """Delete the prepared files and cached features in `directory` that belong to none of `members`."""
    stems = {Path(member.prepared_file).stem for member in members}
    for pattern in ("prepared/*/*", "features/*/*/*"):
        for path in directory.glob(pattern):
            if path.stem not in stems and path.is_file():
                path.unlink()


def hash_id(identifier: str) -> str:
    """Return the hash that represents `identifier` in the record of withdrawals."""
    return hashlib.sha256(normalize_id(identifier).encode(errors="replace")).hexdigest()


def _check_ids_exist(kind: str, identifiers: Iterable[str], known_hashes: set[str]) -> None:
    known_hashes = known_hashes - {hash_id("")}
    for identifier in identifiers:
        if hash_id(identifier) not in known_hashes:
            raise DicomAiError(f"The cohort has no {kind} '{identifier}'. Nothing was withdrawn.")


def _get_field_names(row_type: type[Exclusion | WithdrawnExam]) -> list[str]:
    return [field.name for field in fields(row_type)]


def _get_columns(table: Table, *names: str) -> list[Sequence[str]]:
    return [table.columns[table.require_column(name)] for name in names]


def _parse_ground_truths(table: Table, finding: FindingKind) -> list[GroundTruth]:
    names = (f"left_{finding}", f"right_{finding}", finding)
    columns = [table.parse_column(table.require_column(name), parse_boolean) for name in names]
    return [GroundTruth(left, right, anywhere=bool(exam)) for left, right, exam in zip(*columns, strict=True)]
