"""A model that declares outputs other than malignancy, in the node."""

import csv
from datetime import datetime

import pytest

from dicom_ai.analyser import Analyser
from dicom_ai.errors import DicomAiError
from dicom_ai.outputs import STANDARD_COLUMNS
from scp.database.schema import Outcome, Stage
from scp.workers.drift_monitor import NodeDriftMonitor
from scp.workers.process import find_installed_models
from scp.workflow.commands import export_scores
from tests.inference.tissue_model import TISSUE_COLUMNS, install_tissue_model
from tests.scp.workflow.local_node import create_exam, retake_exam

NODE_COLUMNS = ("analysed_at", "version", "threshold", "shown", "delivered_at")


@pytest.fixture
def tissue_model(monkeypatch, tmp_path):
    """The bundle directory of a model that has no malignant score."""
    return install_tissue_model(monkeypatch, tmp_path / "tissue").directory


def restart_with_model(local_node, bundle_directory, **overrides):
    """Restart `local_node` with the real model in `bundle_directory` as its only model."""
    analyser = Analyser(bundle_directory)
    local_node.restart_node({analyser.manifest.name: False}, model=str(bundle_directory), **overrides)
    local_node.analyser = analyser


def read_export(path):
    with path.open(newline="") as file:
        reader = csv.DictReader(file)
        return tuple(reader.fieldnames), list(reader)


@pytest.mark.parametrize(("view_count", "expected_outcome"), [(4, Outcome.SCORED), (3, Outcome.PARTIAL)])
def test_model_without_malignant_score_counts_as_analysed(local_node, tissue_model, view_count, expected_outcome):
    restart_with_model(local_node, tissue_model)
    study = local_node.process_images(images := create_exam()[:view_count])
    assert (study.stage, study.outcome, study.reason) == (Stage.DELIVERED, expected_outcome, None)
    assert (study.scores["malignant"], study.scores["texture"]) == (None, "coarse")
    (report,) = local_node.read_delivered(images)
    assert "Coarse" in report.to_json()


def test_retry_creates_no_version_when_outputs_are_unchanged(local_node, tissue_model):
    restart_with_model(local_node, tissue_model)
    local_node.process_images(images := create_exam())
    local_node.operator.retry_studies(["#1"])
    local_node.run_until_idle()
    assert len(local_node.list_versions(images)) == len(local_node.read_delivered(images)) == 1


def test_withdrawal_for_retired_model_has_no_outputs_of_running_model(local_node, tissue_model):
    local_node.process_images(images := create_exam())
    restart_with_model(local_node, tissue_model)
    study = local_node.process_images(retake_exam(images, datetime(2024, 1, 15, 11)))
    analyses = {analysis.model: analysis for analysis in study.analyses}
    assert (analyses["tiny"].outcome, analyses["tissue"].outcome) == (Outcome.WITHDRAWN, Outcome.SCORED)
    assert tuple(analyses["tiny"].row) == STANDARD_COLUMNS
    reports = local_node.read_delivered(images)
    assert (len(reports), sum("99TISSUE" in report.to_json() for report in reports)) == (3, 1)


def test_withdrawal_for_running_model_has_empty_output_cells(local_node, tissue_model):
    restart_with_model(local_node, tissue_model)
    local_node.process_images(images := create_exam())
    local_node.operator.withdraw_objects(["#1"])
    local_node.run_until_idle()
    (withdrawal,) = local_node.get_study(images).analyses
    assert (withdrawal.outcome, len(local_node.read_delivered(images))) == (Outcome.WITHDRAWN, 2)
    assert {withdrawal.row[column] for column in TISSUE_COLUMNS} == {None}


def test_export_adds_output_columns_and_replaces_its_earlier_files(local_node, tissue_model, tmp_path):
    output = tmp_path / "scores.csv"
    local_node.process_images(create_exam())
    export_scores(local_node.database, output)
    assert read_export(output)[0] == (*STANDARD_COLUMNS, *NODE_COLUMNS)

    restart_with_model(local_node, tissue_model)
    local_node.process_images(create_exam())
    assert export_scores(local_node.database, output) == 2
    header, rows = read_export(output)
    assert header == (*STANDARD_COLUMNS, *TISSUE_COLUMNS, *NODE_COLUMNS)
    assert [(row["model"], row["texture"], row["texture_coarse"]) for row in rows] == [
        ("tiny", "", ""),
        ("tissue", "coarse", "0.75"),
    ]

    local_node.restart_node()  # retires the tissue model, whose only result is then withdrawn
    local_node.operator.withdraw_objects(["#2"])
    local_node.run_until_idle()
    assert export_scores(local_node.database, output) == 1
    assert read_export(output)[0] == header


def test_export_keeps_file_when_user_added_a_column(local_node, tissue_model, tmp_path):
    output = tmp_path / "scores.csv"
    restart_with_model(local_node, tissue_model)
    local_node.process_images(create_exam())
    export_scores(local_node.database, output)
    header_line, row_line = output.read_text().splitlines()
    output.write_text(content := f"{header_line},biopsy\n{row_line},yes\n")
    with pytest.raises(DicomAiError, match="not a table that this command wrote"):
        export_scores(local_node.database, output)
    assert output.read_text() == content


@pytest.mark.parametrize(("has_malignant_score", "expected_exam_counts"), [(False, []), (True, [1])])
def test_drift_monitor_skips_model_without_malignant_score(
    local_node, monkeypatch, tmp_path, has_malignant_score, expected_exam_counts
):
    bundle = install_tissue_model(monkeypatch, tmp_path / "tissue", has_malignant_score=has_malignant_score)
    restart_with_model(local_node, bundle.directory, data_dir=local_node.database.data_dir)
    local_node.process_images(create_exam())
    settings = local_node.state.settings
    monitor = NodeDriftMonitor(local_node.records, find_installed_models(settings), settings)
    monitor.run_once()
    assert [len(unit.verdict.exams) for unit in monitor.units] == expected_exam_counts
    assert (monitor.late_study_count, monitor.get_shifted_units("tissue")) == (0, frozenset())
