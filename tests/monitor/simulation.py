"""Simulated scores with known shifts."""

import numpy as np

from dicom_ai.monitor.exams import Exams, Reference, ReferenceSample, ReferenceSource, Signal
from dicom_ai.monitor.verdict import compute_unit_verdicts


def simulate_scores(seed, count, shift=0.0):
    """Return `count` logit-normal scores from `seed`, which are skewed like real ones.

    `shift` is in standard deviations of the logit: 0.75 raises a flagged fraction of 10% to 30%.
    """
    return np.round(1 / (1 + np.exp(3 - shift - np.random.default_rng(seed).normal(size=count))), 6)


def create_exams(*score_arrays, aligned=None, **input_statistics):
    """Return undated exams with the concatenated `score_arrays`, their `aligned` scores and `input_statistics`."""
    scores = np.concatenate(score_arrays)
    return Exams(
        days=np.zeros(len(scores), int),
        is_analysed=~np.isnan(scores),
        is_one_image=np.zeros(len(scores), bool),
        scores=scores,
        aligned_scores=np.full(len(scores), np.nan) if aligned is None else aligned,
        input_statistics={Signal[name.upper()]: values for name, values in input_statistics.items()},
        has_known_cancer=np.zeros(len(scores), bool),
    )


def create_reference(scores, **fields):
    """Return a reference with the sample `scores` and the other `fields`."""
    return Reference({Signal.SCORE: ReferenceSample.from_values(ReferenceSource.TABLE, scores)}, **fields)


def compute_verdict(exams, reference=None):
    """Return the verdict of a unit with `exams`, against `reference` or else against its first exams."""
    (verdict,) = compute_unit_verdicts("ROOM1", {"": exams}, reference or Reference({}))
    return verdict
