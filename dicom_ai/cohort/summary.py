"""Descriptions of a cohort for a publication: the participant flow, patient characteristics and test sets."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from dicom_ai.cohort.members import (
    MATCHING_AGE_COLUMN,
    MEMBER_COLUMNS,
    UNMATCHED_CONTROL_REASON,
    Member,
    Split,
    find_most_severe_exams,
    list_patients,
)
from dicom_ai.cohort.prepared import read_exam_attributes
from dicom_ai.cohort.selection import compute_target_ages, count_additional_controls, match_ages
from dicom_ai.cohort.store import Cohort, hash_id, read_exclusions, read_withdrawals
from dicom_ai.tables import names
from dicom_ai.tables.cells import parse_age

_WITHDRAWN_REASON = "withdrawn"


@dataclass(frozen=True)
class FlowCounts:
    """The counts in one box of a flow diagram."""

    patients: int
    exams: int
    cancers: int  # exams that are known to have cancer


@dataclass(frozen=True)
class CohortFlow:
    """The flow from all studies to the splits. `exclusions` and `splits` add up to `total`.

    A patient counts in her split or, if all her exams were excluded, under the last reason that applies to one.
    """

    total: FlowCounts
    exclusions: Mapping[str, FlowCounts]  # by reason, in display order
    splits: Mapping[Split, FlowCounts]  # only the splits that have exams


def compute_cohort_flow(cohort: Cohort) -> CohortFlow:
    """Return the flow of `cohort` over all its builds. A study without a patient ID counts as one patient."""
    exams_by_reason: defaultdict[str, list[tuple[str, bool]]] = defaultdict(list)  # (patient hash, has cancer)
    for exclusion in read_exclusions(cohort.directory):
        patient_hash = hash_id(exclusion.patient_id or exclusion.study_instance_uid)
        exams_by_reason[exclusion.reason].append((patient_hash, bool(exclusion.cancer)))
    for exam in read_withdrawals(cohort.directory).exams:
        exams_by_reason[_WITHDRAWN_REASON].append((exam.patient_hash, False))
    reasons = sorted(
        exams_by_reason, key=lambda reason: (reason == UNMATCHED_CONTROL_REASON, -len(exams_by_reason[reason]), reason)
    )
    splits = [split for split in Split if cohort.get_split(split)]
    groups = [exams_by_reason[reason] for reason in reasons]
    for split in splits:
        groups.append([(hash_id(member.patient_id), member.malignant.anywhere) for member in cohort.get_split(split)])

    last_group_by_patient = {patient: index for index, group in enumerate(groups) for patient, _ in group}
    patient_counts = Counter(last_group_by_patient.values())
    group_counts = [
        FlowCounts(patient_counts[index], len(group), sum(has_cancer for _, has_cancer in group))
        for index, group in enumerate(groups)
    ]
    return CohortFlow(
        total=FlowCounts(
            patients=len(last_group_by_patient),
            exams=sum(counts.exams for counts in group_counts),
            cancers=sum(counts.cancers for counts in group_counts),
        ),
        exclusions=dict(zip(reasons, group_counts[: len(reasons)], strict=True)),
        splits=dict(zip(splits, group_counts[len(reasons) :], strict=True)),
    )


def build_patient_table(cohort: Cohort) -> pd.DataFrame:
    """Return a row without IDs for each patient of `cohort`, taken from her most severe exam.

    The age comes from the label table, or else from the images.
    """
    exam_counts = Counter(member.patient for member in cohort.members)
    rows = []
    for patient_id, exam in find_most_severe_exams(cohort.members).items():
        attributes = read_exam_attributes(cohort.directory / exam.prepared_file) or {}
        age = parse_age(exam.get_detail(MATCHING_AGE_COLUMN, *names.AGE)) or parse_age(attributes.get("age", ""))
        manufacturer = attributes.get("manufacturer") or exam.get_detail("manufacturer", "vendor")
        rows.append((str(exam.split), str(exam.outcome), exam.finding, manufacturer, age, exam_counts[patient_id]))
    columns = ["split", "outcome", "finding", "manufacturer", "age", "exams"]
    return pd.DataFrame(rows, columns=columns).astype({"age": float, "exams": int})


def select_low_prevalence_test_set(cohort: Cohort, prevalence: float | None = None) -> list[Member]:
    """Return the test split of `cohort`, with enough of the reserve to reach `prevalence`, or all of it for None."""
    test_members, reserve_members = cohort.get_split(Split.TEST), cohort.get_split(Split.RESERVE)
    if prevalence is None:
        return [*test_members, *reserve_members]
    test_patients, reserve_patients = list_patients(test_members), list_patients(reserve_members)
    control_count = count_additional_controls(test_patients, prevalence)
    target_ages = compute_target_ages(test_patients, control_count)
    matched_ids = match_ages(target_ages, reserve_patients, (), cohort.settings.seed)
    # A reserve from the label table may have no ages, so unmatched patients fill the remainder.
    ordered = sorted(reserve_patients, key=lambda patient: (patient.id not in matched_ids, hash_id(patient.id)))
    selected_ids = {patient.id for patient in ordered[:control_count]}
    return [*test_members, *(member for member in reserve_members if member.patient in selected_ids)]


def build_label_table(members: Sequence[Member]) -> pd.DataFrame:
    """Return `members` as a label table for an audit. It contains their IDs, but no other identifying column."""
    details = pd.DataFrame([member.details for member in members]).fillna("")
    safe_columns = [name for name in details.columns if not names.is_identifying_column(name, details[name])]
    labels = pd.DataFrame([member.to_row() for member in members], columns=MEMBER_COLUMNS, dtype=object)
    return labels.drop(columns="prepared_file").join(details[safe_columns])
