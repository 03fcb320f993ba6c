import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, chi2_contingency

from benchmarks.coverage import compute_coverage
from dicom_ai.audit.report.text import format_threshold
from dicom_ai.audit.run import run_audit
from dicom_ai.audit.statistics.bootstrap import MAX_CLUSTERS, Bootstrap
from dicom_ai.audit.statistics.roc import estimate_auc


def simulate_cohort(cancers, non_cancers, seed=0, **columns):
    cancer = np.arange(cancers + non_cancers) < cancers
    scores = np.random.default_rng(seed).normal(1.5 * cancer)
    return pd.DataFrame({"patient": range(len(cancer)), "cancer": cancer, "score": scores, **columns})


def get_row(table, **filters):
    (row,) = table.query(" and ".join(f"{name} == {value!r}" for name, value in filters.items())).itertuples()
    return row


def test_every_interval_type_has_nominal_coverage():
    coverage_rates = compute_coverage(cancer_count=40, control_count=200, trial_count=60, resamples=200)
    assert coverage_rates.min() >= 0.85, coverage_rates  # at 95%, P(fewer than 51 of 60) = 1 / 1,400
    assert coverage_rates.mean() >= 0.95


def test_recall_rate_interval_matches_binomial_interval_of_controls():
    points = run_audit(simulate_cohort(28, 126), resamples=1000).tables["operating_points"]
    actual = get_row(points, rule="specificity at least 90%")
    exact = binomtest(round(126 * (1 - actual.specificity)), 126).proportion_ci()
    assert (actual.specificity_ci_low, actual.specificity_ci_high) == pytest.approx(
        (1 - exact.high, 1 - exact.low), abs=0.01
    )
    assert (actual.recall_rate_ci_low, actual.recall_rate_ci_high) == pytest.approx(tuple(exact), abs=0.01)


def test_intervals_have_nonzero_width_when_small_sample_separates_perfectly():
    table = simulate_cohort(12, 100).assign(score=lambda table: table["cancer"] + table["patient"] / 1000)
    audit = run_audit(table, resamples=200)
    assert (audit.auc["auc"][0], audit.auc["ci_high"][0]) == (1, 1)
    assert 0.75 < audit.auc["ci_low"][0] < 0.95
    actual = audit.tables["operating_points"].iloc[0]
    assert actual["ppv"] == 1 and actual["ppv_ci_low"] < 0.2


def test_clustered_bootstrap_matches_patient_level_standard_error():
    patients = 4 * MAX_CLUSTERS
    successes = np.repeat(np.arange(patients) < patients // 4, 2)  # in order, and each patient twice
    proportion = Bootstrap(patients, 2000).add_proportion(
        successes, np.ones_like(successes), np.arange(2 * patients) // 2
    )
    assert proportion.standard_error == pytest.approx(np.sqrt(0.25 * 0.75 / patients), rel=0.06)


@pytest.mark.parametrize("seed", range(5))
def test_formatted_threshold_flags_same_scores_as_exact_threshold(seed):
    generator = np.random.default_rng(seed)
    scores = np.concatenate([generator.random(100), 0.5 + generator.random(50) / 1e6, generator.normal(0, 1e5, 50)])
    for value in scores:
        assert ((scores >= float(format_threshold(value, scores))) == (scores >= value)).all()
    assert format_threshold(0.123456, np.array([0.1])) == "0.1234"


def test_published_aucs_are_compared_at_matching_level():
    table = simulate_cohort(30, 170).assign(patient=np.arange(200) % 100, side=["L"] * 100 + ["R"] * 100)
    audit = run_audit(table, resamples=500)
    published = audit.tables["published"]
    assert set(published[published["published"].str.endswith("at NYU")]["level"]) == {"breast"}
    assert set(published[published["published"].str.contains("Condon")]["level"]) == {"exam"}
    local_auc, actual = get_row(audit.auc, level="breast"), get_row(published, published="NYU2 at NYU")
    assert actual.difference == pytest.approx(local_auc.auc - 0.886, abs=1e-6)
    assert actual.difference_ci_low < local_auc.ci_low - 0.886


def test_exam_is_in_stratum_when_either_breast_has_value():
    """As in RSNA's train.csv, which has a row for each image."""
    women = [(1, 1, 0)] * 4 + [(0, 1, 0)] * 5 + [(0, 1, 1)] + [(0, 0, 0)] * 10
    rows = [
        (woman, side, image, cancer * (side == "L"), left if side == "L" else right, woman / 100)
        for woman, (cancer, left, right) in enumerate(women)
        for side in "LR"
        for image in (f"{woman}{side}1", f"{woman}{side}2")
    ]
    table = pd.DataFrame(rows, columns=["patient_id", "laterality", "image_id", "cancer", "biopsy", "score"])
    aucs = run_audit(table, compare="all vs biopsy=1", resamples=100).auc
    assert get_row(aucs, level="exam", stratum="all vs biopsy=1").n == 4 + 6
    assert get_row(aucs, level="breast", stratum="all vs biopsy=1").n == 4 + 7


def test_strata_split_multiple_values_and_merge_spellings():
    clinics = ["Z\u00fcrich", "Zu\u0308rich", "ZÜRICH + Bern", "Bern"] * 5
    counts = run_audit(simulate_cohort(8, 12, clinic=clinics), by="clinic", resamples=100).tables["cohort"]
    assert counts[["with_cancer", "without_cancer"]].to_numpy().tolist() == [[4, 6], [6, 9]]


def test_subgroup_accuracies_and_equality_tests_use_custom_bands():
    generator = np.random.default_rng(1)
    table = simulate_cohort(200, 1800, age=generator.integers(45, 75, 2000), unit=generator.choice(["A", "B"], 2000))
    table = table.assign(software_version="1.2", synthetic_2d=generator.choice(["yes", "no"], 2000))
    table["score"] += 0.3 * (table["unit"] == "B")
    audit = run_audit(table, bands="age=50,60", threshold=1, resamples=1000)
    groups, tests = audit.tables["subgroups"], audit.tables["subgroup_tests"]
    assert list(groups["stratum"]) == [
        *("all", "age=under 50", "age=50 to under 60", "age=60 or over"),
        *("unit=A", "unit=B", "synthetic_2d=no", "synthetic_2d=yes"),
    ]
    assert "software_version" in set(audit.tables["cohort"]["column"])
    band = table.query("50 <= age < 60")
    flagged = (band["score"] >= 1).groupby(band["cancer"]).mean()
    actual = get_row(groups, stratum="age=50 to under 60")
    assert (actual.sensitivity, actual.specificity) == pytest.approx((flagged[True], 1 - flagged[False]), abs=1e-6)

    non_cancers = table[~table["cancer"]]
    pearson = chi2_contingency(
        pd.crosstab(non_cancers["synthetic_2d"], non_cancers["score"] >= 1), correction=False
    ).pvalue
    assert get_row(tests, column="synthetic_2d").specificity_p == pytest.approx(pearson, abs=0.03)
    assert get_row(tests, column="unit").specificity_p < 0.001 < get_row(tests, column="unit").auc_p
    assert "differed by unit in specificity" in audit.summary
    assert "differed by age" not in audit.summary


def test_difference_interval_exceeds_percentiles_when_cancers_are_few():
    table = simulate_cohort(8, 100)
    other = np.random.default_rng(1).normal(table["score"])
    first, second = (
        estimate_auc(scores, table["cancer"], table["patient"], 1000) for scores in (table["score"], other)
    )
    actual = first - second
    assert actual.low < np.nanquantile(actual.values, 0.025) and actual.high > np.nanquantile(actual.values, 0.975)
