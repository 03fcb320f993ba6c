"""Selection of a cohort's exams: eligibility, age matching of controls, and assignment to splits.

Matching and assignment are incremental: they only add to the results of earlier builds.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from dicom_ai.cohort.members import (
    MATCHING_AGE_COLUMN,
    MEMBER_COLUMNS,
    Exclusion,
    Member,
    OutcomeClass,
    Patient,
    Split,
    list_patients,
    parse_split,
)
from dicom_ai.cohort.processing import ExamPreparer
from dicom_ai.errors import DicomAiError, UnusableImageError
from dicom_ai.labels.exclusions import select_first_reasons
from dicom_ai.labels.findings import DETECTION_COLUMN, TIE_SEPARATOR
from dicom_ai.labels.parsing import COLUMN_OPTIONS, find_sided_columns
from dicom_ai.labels.reading import Labels
from dicom_ai.labels.truth import EXAM, GroundTruth
from dicom_ai.mammogram.find import Study
from dicom_ai.mammogram.headers.attributes import get_age_years
from dicom_ai.mammogram.headers.eligibility import get_declared_side
from dicom_ai.mammogram.headers.parsing import read_header
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION
from dicom_ai.tables import names
from dicom_ai.tables.cells import is_blank, normalize_name, parse_age

SPLIT_PERCENTAGES = {Split.TRAIN: 70, Split.VALIDATION: 15, Split.TEST: 15}
MAX_AGE_GAP_YEARS = 5

_HASHED_PREFIX_BYTES = 16384


# Candidates


def find_candidates(
    studies: Sequence[Study], labels: Labels, split_column: str | None, include_ages: bool
) -> tuple[list[Member], list[Exclusion]]:
    """Return the `studies` that are eligible by their headers and `labels`, and an exclusion for each other one.

    A candidate's split comes from `split_column`. If that is None, it is `train` until `assign_splits` replaces it.
    `include_ages` adds the ages for control matching to the candidates' details.
    """
    splits = _parse_exam_splits(labels, split_column) if split_column else [Split.TRAIN] * len(studies)
    details = {name: labels.get_values(name)[:, EXAM].tolist() for name in _find_detail_columns(labels, split_column)}
    if include_ages:
        details[MATCHING_AGE_COLUMN] = _read_ages(studies, labels)
    malignant, benign = labels.malignant.to_ground_truths(), labels.benign.to_ground_truths()

    is_unlabelled = ~np.array(list(map(_is_labelled, studies, malignant, strict=True)), bool)
    mask_by_reason = {
        **labels.exclusions,
        "not in the label table": is_unlabelled & ~labels.is_listed,
        "no label for one breast or both": is_unlabelled,
        **labels.follow_up_exclusions,
        "no patient id, or more than one": labels.patient_ids == "",
        "no split in the label table": np.array([split is None for split in splits], bool),
    }
    reasons = select_first_reasons(mask_by_reason, len(studies))

    candidates, exclusions = [], []
    for index, (study, patient_id, split) in enumerate(zip(studies, labels.patient_ids, splits, strict=True)):
        uid, reason = study.study_instance_uid, reasons[index]
        if reason or split is None:
            has_cancer = malignant[index].get_exam_label()
            exclusions.append(Exclusion(uid, patient_id, reason[0].lower() + reason[1:], has_cancer))
        else:
            exam_details = {name: values[index] for name, values in details.items()}
            path = _compute_prepared_path(study)
            candidates.append(Member(uid, patient_id, split, benign[index], malignant[index], path, exam_details))
    return candidates, exclusions


def _is_labelled(study: Study, truth: GroundTruth) -> bool:
    """Return whether `truth` labels the exam. One breast suffices if only it was imaged, as after a mastectomy."""
    if truth.get_exam_label() is not None:
        return True
    if truth.left is None and truth.right is None:
        return False
    sides = set()
    for file, row in zip_longest(study.files, study.rows):
        with suppress(UnusableImageError):
            table_side = row.side if row else None
            sides.add(table_side or get_declared_side(read_header(file)))
    imaged_sides = [side for side in sides if side]  # an object without a side, such as a dose report, is no input
    return bool(imaged_sides) and all(truth.get_breast_label(side) is False for side in imaged_sides)


def _parse_exam_splits(labels: Labels, split_column: str) -> list[Split | None]:
    exam_splits: list[Split | None] = [None] * len(labels.is_listed)
    for linked in labels.linked_tables:
        table = linked.table
        if column := table.find_column(split_column):
            row_splits = table.parse_column(column, lambda cell: None if is_blank(cell) else parse_split(cell))
            for row, exam in zip(linked.row_indices.tolist(), linked.exam_indices.tolist(), strict=True):
                exam_splits[exam] = exam_splits[exam] or row_splits[row]
                if row_splits[row] not in (None, exam_splits[exam]):
                    raise DicomAiError(f"{table.describe_row(row)}: this exam is in more than one split.")
    return exam_splits


def _find_detail_columns(labels: Labels, split_column: str | None) -> list[str]:
    """Return the columns that an audit can stratify by: all except labels, IDs, dates and identifying columns."""
    options = labels.rows.options
    reserved_names = (
        *MEMBER_COLUMNS,
        *(*names.STUDY, *names.ACCESSION, *names.PATIENT, *names.LESION, *names.SIDE, *names.LESION_SIDE),
        *(*names.DATE, *names.DIAGNOSIS_DATE, *names.FOLLOW_UP_DATE),
        *(getattr(options, option) for option in COLUMN_OPTIONS),
        split_column,
    )
    column_by_name: dict[str, str] = {}
    identifying_names: set[str] = set()
    for table in labels.tables:
        reserved_columns = {table.find_column(name) for name in reserved_names if name}
        for name in filter(None, (*names.LABEL, "benign", options.label)):
            reserved_columns |= set(find_sided_columns(table, name).values())
        for column, cells in table.columns.items():
            if column not in reserved_columns:
                column_by_name[normalize_name(column)] = column
            if names.is_identifying_column(column, cells):
                identifying_names.add(normalize_name(column))
    if labels.find_column(DETECTION_COLUMN):
        column_by_name[DETECTION_COLUMN] = DETECTION_COLUMN
    return [column for name, column in column_by_name.items() if name not in identifying_names]


def _read_ages(studies: Sequence[Study], labels: Labels) -> list[str]:
    """Return each study's age in whole years, from the tables or else from the image headers."""
    column = labels.find_column(*names.AGE)
    cells = labels.get_values(column)[:, EXAM] if column else [""] * len(studies)

    def read_age(study: Study, cell: str) -> int | None:
        for years in (*map(parse_age, cell.split(TIE_SEPARATOR)), *(row.age_years for row in study.rows if row)):
            if years:
                return years
        for file in study.files:
            with suppress(UnusableImageError):
                return get_age_years(read_header(file, ("PatientAge", "PatientBirthDate", "StudyDate")))
        return None

    return [str(read_age(study, cell) or "") for study, cell in zip(studies, cells, strict=True)]


def _compute_prepared_path(study: Study) -> str:
    """Hash the files' sizes and first bytes, so that correcting a header changes the path but moving files does not."""
    signatures = []
    for path, row in zip_longest(study.files, study.rows):
        with suppress(OSError), path.open("rb") as file:
            prefix_hash = hashlib.sha256(file.read(_HASHED_PREFIX_BYTES)).hexdigest()
            signatures.append(f"{prefix_hash} {path.stat().st_size} {row}")
    digest = hashlib.sha256(ascii([study.study_instance_uid, *sorted(signatures)]).encode()).hexdigest()
    # With the version in the name, a new version prepares the exam again, and cannot reuse its cached features.
    return f"prepared/{digest[:2]}/{digest[2:32]}-v{PREPROCESSING_VERSION}.safetensors"


# Members


class MemberSelector:
    """Selects members from the candidates. It prepares only the selected controls, and replaces unusable ones."""

    def __init__(
        self, candidates: Sequence[Member], preparer: ExamPreparer, seed: int, date_ranks: Mapping[str, int] | None
    ) -> None:
        """Pass `date_ranks`, the chronological rank of each study UID, to select only one exam per patient."""
        self._candidates, self._preparer, self._seed, self._date_ranks = candidates, preparer, seed, date_ranks
        # Outcomes come from all candidates, so that a patient whose cancer exam is unusable does not become a control.
        self._patients = list_patients(candidates)

    def select_members(
        self, control_ratio: int | None, previous_ids: Collection[str], reserve_ids: Collection[str]
    ) -> list[Member]:
        """Return the exams of all cases, and of `control_ratio` controls per cancer (all controls if it is None).

        The patients in `previous_ids` and `reserve_ids` stay in the cohort.
        """
        while True:
            members = self._list_usable_candidates()
            if control_ratio is not None:
                patients = [patient for patient in self._get_patients(members) if patient.id not in reserve_ids]
                case_ids = {patient.id for patient in patients if patient.outcome is not OutcomeClass.CONTROL}
                if not self._preparer.prepare_members([member for member in members if member.patient in case_ids]):
                    continue
                control_ids = match_controls(patients, previous_ids, control_ratio, self._seed)
                selected_ids = {*case_ids, *reserve_ids, *control_ids}
                members = [member for member in members if member.patient in selected_ids]
            if self._preparer.prepare_members(members):
                return members
            previous_ids = {*previous_ids, *(member.patient for member in members)}

    def select_reserve(
        self, members: Sequence[Member], assigned_ids: Collection[str], prevalence: float
    ) -> list[Member]:
        """Return new controls, not in `assigned_ids`, that lower the test split of `members` to `prevalence`."""
        test_patients = list_patients(member for member in members if member.split is Split.TEST)
        target_ages = compute_target_ages(test_patients, count_additional_controls(test_patients, prevalence))
        reserve_ids = {member.patient for member in members if member.split is Split.RESERVE}
        selected_ids: set[str] = set()
        while True:
            available = [
                member
                for member in self._list_usable_candidates()
                if member.patient in reserve_ids or member.patient not in assigned_ids
            ]
            patients = self._get_patients(available)
            selected_ids = match_ages(target_ages, patients, reserve_ids | selected_ids, self._seed)
            new_ids = selected_ids - reserve_ids
            new_members = [member for member in available if member.patient in new_ids]
            if self._preparer.prepare_members(new_members):
                return [replace(member, split=Split.RESERVE) for member in new_members]

    def _list_usable_candidates(self) -> list[Member]:
        usable, date_ranks = self._preparer.filter_usable(self._candidates), self._date_ranks
        if date_ranks is None:
            return usable

        def get_priority(member: Member) -> tuple[int, int]:
            """Prefer the most severe exam, then the latest. A member from an earlier build counts as the latest."""
            return -member.outcome.rank, date_ranks.get(member.study_instance_uid, len(date_ranks))

        best_by_patient = {member.patient: member for member in sorted(usable, key=get_priority)}
        return [member for member in usable if best_by_patient[member.patient] is member]

    def _get_patients(self, members: Iterable[Member]) -> list[Patient]:
        patient_ids = {member.patient for member in members}
        return [patient for patient in self._patients if patient.id in patient_ids]


def count_missing_controls(members: Sequence[Member], control_ratio: int | None) -> int:
    """Return how many controls `members` lack for `control_ratio` controls per cancer, ignoring the reserve."""
    patients = list_patients(member for member in members if member.split is not Split.RESERVE)
    counts = Counter(patient.outcome for patient in patients)
    return max((control_ratio or 0) * counts[OutcomeClass.MALIGNANT] - counts[OutcomeClass.CONTROL], 0)


# Splits and age matching


def assign_splits(patients: Sequence[Patient], fixed_splits: Mapping[str, Split], seed: int) -> dict[str, Split]:
    """Return `fixed_splits`, extended with a split for each of the other `patients`.

    Each patient goes to the split with the largest deficit of her outcome. Patients are shuffled with `seed` and then
    grouped by finding type, which stratifies the finding types too.
    """
    splits = dict(fixed_splits)
    counts_by_outcome: defaultdict[OutcomeClass, Counter[Split]] = defaultdict(Counter)
    for patient in patients:
        if patient.id in fixed_splits:
            counts_by_outcome[patient.outcome][fixed_splits[patient.id]] += 1
    patient_by_id = {patient.id: patient for patient in patients}
    shuffled_patients = [patient_by_id[patient_id] for patient_id in _shuffle_ids(patient_by_id, seed)]
    for patient in sorted(shuffled_patients, key=lambda patient: patient.finding):
        if patient.id not in fixed_splits:
            counts = counts_by_outcome[patient.outcome]
            deficits = {
                split: percentage * (counts.total() + 1) - 100 * counts[split]
                for split, percentage in SPLIT_PERCENTAGES.items()
            }
            splits[patient.id] = max(deficits, key=deficits.__getitem__)
            counts[splits[patient.id]] += 1
    return splits


def match_controls(patients: Sequence[Patient], fixed_ids: Collection[str], ratio: int, seed: int) -> set[str]:
    """Return the IDs of `ratio` age-matched controls per cancer in `patients`, including all those in `fixed_ids`."""
    return match_ages(compute_target_ages(patients, ratio * _count_cancers(patients)), patients, fixed_ids, seed)


def count_additional_controls(patients: Sequence[Patient], prevalence: float) -> int:
    """Return how many controls must be added to `patients` to lower their cancer prevalence to `prevalence`."""
    return max(round(_count_cancers(patients) / prevalence) - len(patients), 0)


def compute_target_ages(patients: Sequence[Patient], count: int) -> Counter[int | None]:
    """Return `count` ages, taken at evenly spaced quantiles of the ages of the `patients` with cancer."""
    cancer_ages = (patient.age_years for patient in patients if patient.outcome is OutcomeClass.MALIGNANT)
    ages = sorted(cancer_ages, key=lambda age: age or 0)
    return Counter(ages[(2 * index + 1) * len(ages) // (2 * count)] for index in range(count))


def match_ages(
    target_ages: Counter[int | None], patients: Sequence[Patient], fixed_ids: Collection[str], seed: int
) -> set[str]:
    """Return the IDs of the controls in `patients` that are in `fixed_ids` or match the remaining `target_ages`."""
    unmatched_counts = target_ages.copy()
    ages = sorted(age for age in unmatched_counts if age is not None)
    age_by_control = {patient.id: patient.age_years for patient in patients if patient.outcome is OutcomeClass.CONTROL}
    selected_ids = {control_id for control_id in age_by_control if control_id in fixed_ids}
    for use_fixed in (True, False):
        controls_by_age = defaultdict(list)
        for control_id in _shuffle_ids(age_by_control, seed):
            if (control_id in fixed_ids) is use_fixed:
                controls_by_age[age_by_control[control_id]].append(control_id)
        # Smaller gaps are matched first, so that no case takes a control that is a closer match for another case.
        for gap in sorted(range(-MAX_AGE_GAP_YEARS, MAX_AGE_GAP_YEARS + 1), key=abs):
            for age in ages:
                while unmatched_counts[age] and controls_by_age[age + gap]:
                    selected_ids.add(controls_by_age[age + gap].pop())
                    unmatched_counts[age] -= 1
    return selected_ids


def _count_cancers(patients: Iterable[Patient]) -> int:
    return sum(patient.outcome is OutcomeClass.MALIGNANT for patient in patients)


def _shuffle_ids(patient_ids: Iterable[str], seed: int) -> list[str]:
    """Sort by a seeded hash, so that the relative order depends on neither the input order nor the other IDs."""
    return sorted(patient_ids, key=lambda patient_id: hashlib.sha256(f"{seed}:{patient_id}".encode()).digest())
