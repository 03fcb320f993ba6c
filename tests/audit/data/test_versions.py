"""Audits of scores that have several preprocessing versions."""

import numpy as np
import pandas as pd
import pytest

from dicom_ai import DicomAiError, run_audit
from tests.commands import run_dicom_ai


def create_scores(version, exam_count=20, model="nyu2"):
    """Return labelled scores. Those of version 1 have an AUC of 0, and the others an AUC of 1."""
    cancer = np.arange(exam_count) % 2
    ids = [f"{version}-{index}" for index in range(exam_count)]
    model_columns = {"model": model, "model_hash": model, "weights_hash": model, "preprocessing_version": version}
    scores = 0.6 - 0.2 * cancer if version == 1 else 0.1 + 0.8 * cancer
    return pd.DataFrame({"study_uid": ids, "patient_id": ids, "cancer": cancer, "malignant": scores, **model_columns})


def test_audit_command_names_versions_and_option_when_one_model_has_several(capsys, tmp_path):
    pd.concat([create_scores(1, 10), create_scores(3)]).to_csv(tmp_path / "scores.csv", index=False)
    result = run_dicom_ai(capsys, "audit", tmp_path / "scores.csv", "--output", tmp_path / "audit")
    message = " ".join(result.text.split())
    assert result.code == 1 and not (tmp_path / "audit").exists()
    assert "nyu2 have preprocessing versions 1 and 3 (10 rows, 20 rows)" in message
    assert "--preprocessing-version" in message


def test_audit_selects_one_version_and_reports_omitted_rows():
    audit = run_audit([create_scores(1, 10), create_scores(3)], preprocessing_version=3, resamples=100)
    assert audit.auc[["n", "auc"]].iloc[0].tolist() == [20, 1]
    assert "Not used: the scores of nyu2 with preprocessing version 1 (10 rows)." in audit.summary
    assert audit.record["models"][0]["preprocessing_versions"] == [3]


def test_audit_reports_pooled_versions(audit_runner, tmp_path):
    pd.concat(map(create_scores, (1, 2, 3))).to_csv(tmp_path / "scores.csv", index=False)
    output = audit_runner(tmp_path / "scores.csv", "--preprocessing-version", 2, "--preprocessing-version", 3)
    assert output.flow["analysed"] == 40
    assert "pool preprocessing versions 2 and 3 (20 rows, 20 rows)" in output.report


def test_audit_compares_models_that_each_have_one_version():
    other_scores = create_scores(3, model="gmic").assign(preprocessing_version=2)
    audit = run_audit([create_scores(3), other_scores], resamples=100)
    assert [model["preprocessing_versions"] for model in audit.record["models"]] == [[3], [2]]


def test_selection_retains_scores_of_another_program():
    other_scores = create_scores(3)[["study_uid", "patient_id", "cancer", "malignant"]]
    audit = run_audit([create_scores(1), create_scores(3), other_scores], preprocessing_version=3, resamples=100)
    assert audit.auc.query("stratum == 'all'")["n"].tolist() == [20, 20]


def test_audit_rejects_version_that_no_row_has():
    with pytest.raises(DicomAiError, match="is 4, but these scores have preprocessing version 3"):
        run_audit(create_scores(3), preprocessing_version=4)
