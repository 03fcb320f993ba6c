"""The tables that `score` and the node write, as the audit reads them."""

import numpy as np
import pandas as pd
import pytest

from dicom_ai.audit.data.cohort import load_cohort
from dicom_ai.audit.options import AuditOptions
from dicom_ai.audit.run import run_audit
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.options import LabelOptions
from dicom_ai.models.manifest import ModelRef
from tests.inference.tissue_model import install_tissue_model

LABELS = pd.DataFrame({"study_uid": ["1", "2", "3"], "side": "L", "outcome": ["malignant", "benign", "normal"]})


def make_score_table(model, model_hash, **columns):
    ids = {"study_instance_uid": ["1", "2", "3"], "model": model, "model_hash": model_hash}
    return pd.DataFrame(ids | {"malignant": [0.9, 0.2, 0.1]} | columns)


def make_tissue_table(bundle, **columns):
    weights_hash = bundle.manifest.weights_hash
    coverage = {"left_coverage": [0.1, 0.5, 0.9], "right_coverage": [0.2, 0.6, 0.8]}
    return make_score_table("tissue", "cc", weights_hash=weights_hash, **coverage, **columns)


def load_scores(*tables, **options):
    return load_cohort([pd.concat(tables)], [LABELS], AuditOptions(**options), LabelOptions(other_breast_normal=True))


def test_load_cohort_reads_several_models_when_one_lacks_benign_score():
    nyu = make_score_table("nyu2", "aa", weights_hash="a", benign=[0.1, 0.8, 0.2], method="four-view")
    cohort = load_scores(nyu, make_score_table("gmic", "bb", weights_hash="b", benign=None, method="per-image"))
    assert cohort.flow.analysed == 3
    assert [[score.name for score in cases.scores] for cases in cohort.cases] == [
        ["nyu2:malignant", "gmic:malignant"],
        ["nyu2:benign"],
    ]


def test_same_weights_are_separate_models_when_settings_differ():
    cohort = load_scores(
        make_score_table("nyu2", "aa", weights_hash="a"),
        make_score_table("nyu2", "ab", weights_hash="a", malignant=[0.1, 0.2, 0.3]),
    )
    assert [score.title for score in cohort.cases[0].scores] == ["nyu2 aa", "nyu2 ab"]


@pytest.mark.parametrize("in_one_export", [False, True])
def test_rows_without_weights_hash_join_model_with_same_weights(in_one_export):
    tables = [make_score_table("nyu2", "a")[:1], make_score_table("nyu2", "ab", weights_hash="a")[1:]]
    tables = [pd.concat(tables)] if in_one_export else tables
    cohort = load_cohort(
        tables, [LABELS], AuditOptions(preprocessing_versions=(1, 2)), LabelOptions(other_breast_normal=True)
    )
    assert cohort.flow.analysed == 3
    assert [score.model for score in cohort.sheet.scores] == [ModelRef("nyu2", model_hash="ab", weights_hash="a")]


def test_rows_without_weights_hash_stay_separate_when_two_models_match():
    cohort = load_scores(
        make_score_table("nyu2", "a"),
        make_score_table("nyu2", "ab", weights_hash="a"),
        make_score_table("nyu2", "ac", weights_hash="a"),
    )
    assert [score.model.model_hash for score in cohort.sheet.scores] == ["a", "ab", "ac"]


def test_load_cohort_raises_when_settings_change_between_rows():
    with pytest.raises(DicomAiError, match="nyu2 aa, nyu2 ab differ in their weights or device settings"):
        load_scores(
            make_score_table("nyu2", "aa", weights_hash="a")[:1], make_score_table("nyu2", "ab", weights_hash="a")[1:]
        )


def test_unmatched_cancers_are_attributed_to_unscored_splits():
    labels = pd.DataFrame({"study_uid": list("1234"), "cancer": [1, 0, 0, 1], "prepared_file": list("abcd")})
    warnings = load_cohort(
        [make_score_table("nyu2", "aa")], [labels], AuditOptions(), LabelOptions()
    ).flow.label_remarks
    assert any("in a part of the cohort that was not scored: 1" in warning for warning in warnings)


def test_aligned_score_falls_back_to_raw_score():
    assert len(load_scores(make_score_table("nyu2", "aa", aligned=None)).sheet.scores) == 1
    _, aligned = load_scores(make_score_table("nyu2", "aa", aligned=[None, 0.5, None])).sheet.scores
    assert (aligned.title, aligned.aligned) == ("nyu2, aligned", True)
    np.testing.assert_array_equal(aligned.values[:, 2], [0.9, 0.5, 0.1])


@pytest.mark.parametrize("column", ["ensemble", "aligned"])
def test_score_option_selects_added_or_aligned_column_of_native_table(column):
    table = make_score_table("nyu2", "aa", **{column: [0.3, 0.6, 0.4]})
    (score,) = load_scores(table, scores=(column,)).sheet.scores
    assert (score.name, score.finding) == (column, "malignant")
    np.testing.assert_array_equal(score.values[:, 2], [0.3, 0.6, 0.4])


@pytest.mark.parametrize("is_installed", [True, False])
def test_declared_output_is_never_audited_as_malignancy(monkeypatch, tmp_path, is_installed):
    bundle = install_tissue_model(monkeypatch, tmp_path / "weights", has_malignant_score=True)
    models = () if is_installed else (str(bundle.directory.rename(tmp_path / "moved")),)
    table = make_tissue_table(bundle)
    assert [score.name for score in load_scores(table, models=models).sheet.scores] == ["malignant"]
    for column in ("coverage", "Left coverage"):
        with pytest.raises(DicomAiError, match=f"`score` is '{column}'.*only its malignant columns"):
            load_scores(table, models=models, scores=(column,))


def test_load_cohort_ignores_model_without_malignant_score(monkeypatch, tmp_path):
    tissue = make_tissue_table(install_tissue_model(monkeypatch, tmp_path), malignant=None, verdict="not-assessed")
    cohort = load_scores(make_score_table("nyu2", "aa"), tissue)
    assert ([score.title for score in cohort.sheet.scores], cohort.flow.analysed) == (["nyu2"], 3)
    assert not cohort.bundles
    with pytest.raises(DicomAiError, match="has a score for cancer"):
        load_scores(tissue)


def test_run_audit_treats_records_and_float32_scores_like_csv():
    frame = pd.DataFrame({"patient_id": range(40), "score": [0.7, 0.1] * 20, "cancer": [1, 0] * 20})
    for scores in (frame.astype({"score": "float32"}), frame.to_dict("records")):
        points = run_audit(scores, threshold=0.7, resamples=100).tables["operating_points"]
        assert points["sensitivity"].tolist() == [1, 1, 1]
    with pytest.raises(DicomAiError, match="not a Series"):
        run_audit(frame, labels=frame["cancer"])
