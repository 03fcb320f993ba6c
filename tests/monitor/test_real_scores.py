"""The results in docs/monitoring.md, on the scores that Roschewitz et al. published. Run with -s to print them."""

import numpy as np
import pandas as pd
import pytest

from dicom_ai.monitor.alignment import fit_alignment
from dicom_ai.monitor.exams import ReferenceSample, ReferenceSource
from tests.monitor.simulation import compute_verdict, create_exams, create_reference

SEEDS = range(200)
THRESHOLD = 0.6836  # gives A a specificity of 0.90


@pytest.fixture
def tables(shared):
    return {name: pd.read_csv(shared / "drift" / f"{name}.csv") for name in ("A", "A_after_update", "B")}


def split_scores_in_half(tables, generator):
    return np.array_split(generator.permutation(tables["A"]["score"]), 2)


@pytest.mark.parametrize("name", ["A_after_update", "B"])
def test_changed_scanner_raises_alarm_within_150_exams(tables, name):
    alarm_positions = []
    for generator in map(np.random.default_rng, SEEDS):
        reference_scores, _ = split_scores_in_half(tables, generator)
        alarm_positions.append(
            compute_verdict(
                create_exams(generator.permutation(tables[name]["score"])), create_reference(reference_scores)
            ).alarm_at
        )
    print(f"{name}: median, 95th percentile and latest alarm {np.percentile(alarm_positions, [50, 95, 100])}")
    assert np.mean(np.array(alarm_positions) <= 150) >= 0.95


def test_unchanged_scanner_rarely_raises_alarm_in_10000_exams(tables):
    alarm_count = 0
    for generator in map(np.random.default_rng, SEEDS):
        reference_scores, held_out_scores = split_scores_in_half(tables, generator)
        alarm_count += bool(
            compute_verdict(
                create_exams(generator.choice(held_out_scores, 10_000)), create_reference(reference_scores)
            ).alarms
        )
    print(f"{alarm_count} false alarms in {len(SEEDS)} streams")
    assert alarm_count / len(SEEDS) < 0.05


@pytest.mark.parametrize("name", ["A_after_update", "B"])
def test_alignment_on_1000_exams_restores_specificity_on_held_out_exams(tables, name):
    scores, cancer = tables[name]["score"].to_numpy(), tables[name]["cancer"].to_numpy(bool)
    metrics = []
    for generator in map(np.random.default_rng, SEEDS):
        reference_scores, _ = split_scores_in_half(tables, generator)
        fit_indices, test_indices = np.split(generator.permutation(len(scores)), [1000])
        alignment = fit_alignment(
            name,
            "",
            create_exams(scores[fit_indices]),
            ReferenceSample.from_values(ReferenceSource.TABLE, reference_scores),
            0,
        )
        flagged = alignment.apply(scores[test_indices]) >= THRESHOLD
        metrics.append((1 - flagged[~cancer[test_indices]].mean(), flagged[cancer[test_indices]].mean()))
    print(f"{name}: specificity and sensitivity {np.mean(metrics, axis=0)}, SD {np.std(metrics, axis=0)}")
    assert np.mean(metrics, axis=0)[0] == pytest.approx(0.9, abs=0.02)
