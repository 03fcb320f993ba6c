import random
from collections import Counter

import pytest

from dicom_ai.cohort.members import OutcomeClass, Patient, Split
from dicom_ai.cohort.selection import MAX_AGE_GAP_YEARS, SPLIT_PERCENTAGES, assign_splits, match_controls


def draw_patients(seed, count):
    generator = random.Random(seed)
    outcomes = generator.choices(list(OutcomeClass), [1, 1, 8], k=count)
    return [
        Patient(
            f"c{index}",
            outcome,
            "" if outcome is OutcomeClass.CONTROL else generator.choice(["mass", "calcifications", "distortion"]),
            round(generator.gauss(55 if outcome is OutcomeClass.CONTROL else 60, 6)),
        )
        for index, outcome in enumerate(outcomes)
    ]


def compute_max_deviation(patients, splits):
    counts = Counter(splits[patient.id] for patient in patients)
    return max(abs(counts[split] - len(patients) * percentage / 100) for split, percentage in SPLIT_PERCENTAGES.items())


@pytest.mark.parametrize("seed", range(10))
def test_assign_splits_stratifies_outcomes_and_findings_70_15_15(seed):
    patients = draw_patients(seed, 30 + 100 * seed)
    splits = assign_splits(patients, {}, seed)
    for outcome in OutcomeClass:
        group = [patient for patient in patients if patient.outcome is outcome]
        assert compute_max_deviation(group, splits) < 1
        for finding in {patient.finding for patient in group}:
            assert compute_max_deviation([patient for patient in group if patient.finding == finding], splits) < 2


@pytest.mark.parametrize("seed", range(5))
def test_assign_splits_keeps_assignments_and_proportions_when_cohort_grows(seed):
    patients, splits = draw_patients(seed, 80), {}
    for count in range(1, len(patients) + 1):
        extended_splits = assign_splits(patients[:count], splits, seed)
        assert splits.items() < extended_splits.items()
        splits = extended_splits
    assert all(
        compute_max_deviation([patient for patient in patients if patient.outcome is outcome], splits) < 1
        for outcome in OutcomeClass
    )


def test_assign_splits_depends_on_seed_not_on_order():
    patients = draw_patients(0, 200)
    assert assign_splits(patients, {}, 1) == assign_splits(patients[::-1], {}, 1) != assign_splits(patients, {}, 2)


def test_assign_splits_keeps_split_of_removed_patient():
    assert assign_splits([], {"gone": Split.TEST}, 0) == {"gone": Split.TEST}


@pytest.mark.parametrize("seed", range(5))
def test_match_controls_follows_ratio_and_case_ages(seed):
    patients = draw_patients(seed, 3000)
    control_ids = match_controls(patients, set(), 2, seed)
    case_ages = [patient.age_years for patient in patients if patient.outcome is OutcomeClass.MALIGNANT]
    controls = [patient for patient in patients if patient.id in control_ids]
    assert {patient.outcome for patient in controls} == {OutcomeClass.CONTROL}
    assert 0.98 * 2 * len(case_ages) <= len(controls) <= 2 * len(case_ages)
    assert sum(patient.age_years for patient in controls) / len(controls) == pytest.approx(
        sum(case_ages) / len(case_ages), abs=0.5
    )
    assert match_controls(patients, control_ids, 2, seed) == control_ids
    assert (
        match_controls(patients, previous_ids := match_controls(patients[:900], set(), 2, seed), 2, seed)
        >= previous_ids
    )


def test_match_controls_skips_distant_and_unknown_ages():
    patients = [
        Patient("case", OutcomeClass.MALIGNANT, age_years=60),
        Patient("ageless case", OutcomeClass.MALIGNANT),
        Patient("near", OutcomeClass.CONTROL, age_years=60 - MAX_AGE_GAP_YEARS),
        Patient("far", OutcomeClass.CONTROL, age_years=61 + MAX_AGE_GAP_YEARS),
        Patient("ageless", OutcomeClass.CONTROL),
    ]
    assert match_controls(patients, set(), 3, 0) == {"near"}
