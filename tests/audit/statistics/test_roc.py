import numpy as np
import pytest
from scipy.special import ndtr
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score, roc_curve

from dicom_ai.audit.statistics.bootstrap import Bootstrap
from dicom_ai.audit.statistics.roc import (
    RocCurve,
    add_aucs,
    add_target_accuracies,
    compute_auc,
    compute_delong_interval,
    compute_delong_p_value,
    estimate_auc,
)


def generate_tied_cases(seed):
    generator = np.random.default_rng(seed)
    n = generator.integers(4, 80)
    labels = np.append([True, False], generator.random(n - 2) < generator.uniform(0.1, 0.9))
    patients = np.unique(generator.integers(n // 2, size=n), return_inverse=True)[1]
    return generator.normal(labels).round(seed % 3), labels, patients


@pytest.mark.parametrize("seed", range(20))
def test_resampled_aucs_and_targets_match_scikit_learn(seed):
    scores, labels, patients = generate_tied_cases(seed)
    patient_count = patients.max() + 1
    bootstrap = Bootstrap(patient_count, resamples=10, seed=seed)
    subgroup = labels & (np.arange(len(labels)) % 2 == 0)
    estimates = [
        *add_aucs(bootstrap, scores, patients, [labels, subgroup], ~labels),
        *add_target_accuracies(bootstrap, scores, patients, labels, 0.8, 0.75),
    ]
    generator = np.random.default_rng(seed)
    draws = [range(patient_count), *(generator.integers(patient_count, size=patient_count) for _ in range(10))]
    for draw, actual in zip(draws, np.transpose([estimate.values for estimate in estimates]), strict=True):
        rows = np.concatenate([np.flatnonzero(patients == patient) for patient in draw])
        if len(set(labels[rows])) == 1:
            assert np.isnan(actual).all()
            continue
        subgroup_rows = rows[(subgroup | ~labels)[rows]]
        false_positive_rate, true_positive_rate, _ = roc_curve(labels[rows], scores[rows], drop_intermediate=False)
        expected = [
            roc_auc_score(labels[rows], scores[rows]),
            roc_auc_score(labels[subgroup_rows], scores[subgroup_rows]) if subgroup[subgroup_rows].any() else np.nan,
            1 - false_positive_rate[true_positive_rate >= 0.8].min(),
            true_positive_rate[false_positive_rate <= 0.25].max(),
        ]
        assert actual == pytest.approx(expected, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("seed", range(20))
def test_auc_and_target_thresholds_match_scikit_learn(seed):
    scores, labels, _ = generate_tied_cases(seed)
    curve = RocCurve.from_scores(scores, labels)
    false_positive_rate, true_positive_rate, thresholds = roc_curve(labels, scores, drop_intermediate=False)
    assert compute_auc(scores, labels) == pytest.approx(roc_auc_score(labels, scores))
    assert (
        curve.find_threshold_for_sensitivity(0.8)
        == thresholds[false_positive_rate == false_positive_rate[true_positive_rate >= 0.8].min()].min()
    )
    assert (
        curve.find_threshold_for_specificity(0.75)
        == thresholds[true_positive_rate == true_positive_rate[false_positive_rate <= 0.25].max()].max()
    )


def test_delong_interval_and_p_value_match_definition():
    a, labels, _ = generate_tied_cases(1)
    b = np.random.default_rng(0).normal(a)

    def compare_pairs(scores):
        return (np.sign(scores[labels, None] - scores[~labels]) + 1) / 2

    def compute_standard_error(table):
        return np.sqrt(sum(means.var(ddof=1) / len(means) for means in (table.mean(0), table.mean(1))))

    assert compute_delong_interval(a, labels, ~labels) == pytest.approx(
        compare_pairs(a).mean() + compute_standard_error(compare_pairs(a)) * np.array([-1.959964, 1.959964])
    )
    paired = compare_pairs(a) - compare_pairs(b)
    assert compute_delong_p_value(a, b, labels) == pytest.approx(
        2 * ndtr(-abs(paired.mean()) / compute_standard_error(paired))
    )


def test_auc_difference_is_zero_when_scores_have_same_ranking():
    scores, labels, patients = generate_tied_cases(2)
    first, second = (estimate_auc(values, labels, patients, resamples=200) for values in (scores, np.exp(scores)))
    difference = first - second
    assert (difference.value, difference.low, difference.high, difference.p) == (0, 0, 0, 1)


def test_proportion_has_binomial_interval_when_no_case_succeeds():
    proportion = Bootstrap(60, resamples=200).add_proportion(np.zeros(60, bool), np.ones(60, bool), np.arange(60))
    assert (proportion.value, proportion.low, proportion.high) == pytest.approx((0, 0, 1 - 0.025 ** (1 / 60)))


def test_auc_interval_has_nominal_coverage_when_cases_are_correlated():
    """Most of a score's variance is between patients, and a cancer is present at each of the patient's visits."""
    generator = np.random.default_rng(0)
    true_auc, trials = ndtr(1.2 / np.sqrt(2)), 1000
    covered = covered_by_delong = 0
    for trial in range(trials):
        patients = np.repeat(np.arange(300), 2 * generator.integers(1, 4, 300))
        breasts = 2 * patients + np.arange(len(patients)) % 2
        labels = (generator.random(600) < 0.15)[breasts]
        effects = generator.normal(size=300)[patients] * 0.5**0.5 + generator.normal(size=600)[breasts] * 0.3**0.5
        scores = generator.normal(1.2 * labels + effects, 0.2**0.5)
        estimate = estimate_auc(scores, labels, patients, resamples=1000, seed=trial)
        covered += estimate.low <= true_auc <= estimate.high
        low, high = compute_delong_interval(scores, labels, ~labels)
        covered_by_delong += low <= true_auc <= high
    print(f"Covered: {covered / trials:.1%}; by DeLong's interval: {covered_by_delong / trials:.1%}")
    assert 0.93 <= covered / trials <= 0.97
    assert covered_by_delong / trials < 0.9


@pytest.mark.parametrize("seed", range(5))
def test_roc_and_precision_curves_match_scikit_learn(seed):
    generator = np.random.default_rng(seed)
    positive = np.arange(60) % 3 == 0
    scores = generator.normal(positive).round(seed)
    curve = RocCurve.from_scores(scores, positive)
    false_rate, sensitivity, thresholds = roc_curve(positive, scores, drop_intermediate=False)
    np.testing.assert_array_equal(curve.thresholds, thresholds)
    np.testing.assert_allclose([curve.sensitivity, 1 - curve.specificity], [sensitivity, false_rate], atol=1e-12)
    np.testing.assert_allclose(curve.precision[:0:-1], precision_recall_curve(positive, scores)[0][:-1])
    assert curve.average_precision == pytest.approx(average_precision_score(positive, scores))
