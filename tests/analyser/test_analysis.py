from dataclasses import replace

import numpy as np
import pytest

from dicom_ai.analyser.analysis import VerdictStatus, compute_verdict
from dicom_ai.analyser.marks import mark_images
from dicom_ai.inference.writer import build_score_row
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.alignment import Alignment
from tests.reports.analyses import (
    CALIBRATED_MODEL,
    MODEL,
    ONE_IMAGE_CALIBRATED_MODEL,
    OPERATING_POINT,
    analyse_images,
    analyse_refused_exam,
    create_phantom,
    replace_scores,
)


@pytest.fixture(scope="module")
def complete_analysis():
    return analyse_images(create_phantom().datasets, model=CALIBRATED_MODEL)


@pytest.mark.parametrize(
    ("score", "status", "rank"),
    [
        (0.0, VerdictStatus.BELOW, 1),
        (0.3999, VerdictStatus.BELOW, 7),
        (0.3999999, VerdictStatus.ABOVE, 7),  # rounded to 0.4 in a score table, and so in the audit
        (0.4, VerdictStatus.ABOVE, 7),
        (0.82, VerdictStatus.ABOVE, 10),
        (1.0, VerdictStatus.ABOVE, 10),
    ],
)
def test_verdict_ranks_higher_breast_against_threshold(complete_analysis, score, status, rank):
    analysis = replace_scores(complete_analysis, left=score / 2, right=score)
    verdict = compute_verdict(analysis)
    assert (verdict.status, verdict.ranking.rank, verdict.score) == (status, rank, score)
    assert verdict.side is Side.RIGHT or score == 0
    assert (build_score_row(analysis)["verdict"], build_score_row(analysis)["rank"]) == (status, rank)


@pytest.mark.parametrize("tied", [0, 350])
def test_ranks_are_deciles_and_ties_take_lowest_rank(complete_analysis, tied):
    scores = np.sort(np.random.default_rng(0).beta(0.5, 5, 1000).round(6))
    scores[:tied] = 0
    point = OPERATING_POINT.model_copy(
        update={"percentiles": tuple(np.percentile(scores, range(101), method="inverted_cdf"))}
    )
    ranks = [
        compute_verdict(replace(replace_scores(complete_analysis, score, 0), calibration=point)).ranking.rank
        for score in scores
    ]
    assert np.bincount(ranks)[1:].tolist() == ([350, 0, 0, 50] if tied else [100] * 4) + [100] * 6


def test_verdict_has_score_and_side_when_there_is_no_threshold(complete_analysis):
    verdict = compute_verdict(replace(replace_scores(complete_analysis, 0.7, 0.2), calibration=None))
    assert (verdict.status, verdict.score, verdict.side) == (VerdictStatus.NO_THRESHOLD, 0.7, Side.LEFT)
    assert verdict.ranking is None and not verdict.is_partial


@pytest.mark.parametrize(
    ("view_indices", "views", "breast"),
    [((1, 3), (View.L_CC, View.L_MLO), Side.LEFT), ((0, 1, 2), (View.R_MLO,), None)],
)
def test_partial_exam_can_be_above_but_never_below(view_indices, views, breast):
    partial = analyse_images(
        [create_phantom().datasets[index] for index in view_indices], model=ONE_IMAGE_CALIBRATED_MODEL
    )
    low, high = (compute_verdict(replace_scores(partial, score, score)) for score in (0.0, 0.9))
    assert (low.status, low.ranking) == (VerdictStatus.PARTIAL, None)
    assert (high.status, high.ranking.rank) == (VerdictStatus.ABOVE, 10)
    for verdict in low, high:
        assert (verdict.missing_views, verdict.missing_breast) == (views, breast)


@pytest.mark.parametrize("view_indices", [(0, 1, 2), (0, 2), (0,), (0, 1, 2, 3)])
def test_threshold_from_other_scale_flags_and_marks_but_never_clears_or_ranks(view_indices):
    is_complete = len(view_indices) == 4
    analysis = analyse_images([create_phantom().datasets[index] for index in view_indices])
    unit, version = analysis.unit
    # This alignment is for the other scale, and would move a score of 0.4 below the threshold.
    alignment = Alignment(unit=unit, software_version=version, exams=500, raw=(0, 1), aligned=(0, 0.25))
    point = OPERATING_POINT.model_copy(
        update={"covers_one_image": is_complete, "covers_complete": not is_complete, "alignments": (alignment,)}
    )
    unflagged_status = VerdictStatus.NO_THRESHOLD if is_complete else VerdictStatus.PARTIAL
    for score, status in (0.0, unflagged_status), (0.399, unflagged_status), (0.4, VerdictStatus.ABOVE):
        scored = replace(replace_scores(analysis, left=score, right=0.0), calibration=point)
        row = build_score_row(scored)
        assert (row["verdict"], row["malignant"], row["rank"], row["aligned"]) == (status, score, None, None)
        assert f"set on {'partial' if is_complete else 'complete'} exams, which are scored on another" in row["notes"]
        marked_sides = {image.image.view.side for image in mark_images(scored) if image.marks}
        assert marked_sides == ({Side.LEFT} if status is VerdictStatus.ABOVE else set())


@pytest.mark.parametrize("model", [MODEL, ONE_IMAGE_CALIBRATED_MODEL])
def test_scale_note_is_omitted_when_threshold_is_absent_or_covers_exam(model):
    assert "another scale" not in " ".join(analyse_images(create_phantom().datasets[:3], model=model).notes)


def test_verdict_has_no_score_when_exam_is_refused():
    verdict = compute_verdict(analyse_refused_exam())
    assert (verdict.status, verdict.score, verdict.is_partial) == (VerdictStatus.NOT_ANALYSED, None, False)
