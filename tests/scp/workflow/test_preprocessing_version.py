"""A node whose record has analyses with an earlier preprocessing version."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from dicom_ai.inference.writer import build_score_row
from dicom_ai.models.bundle import find_bundle, update_manifest
from dicom_ai.models.manifest import OperatingPoint
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION
from dicom_ai.tables.reading import read_table
from scp.workers.drift_monitor import NodeDriftMonitor, collect_alarms
from scp.workers.process import find_installed_models
from scp.workflow.commands import export_scores
from tests.monitor.simulation import simulate_scores
from tests.scp.harness import add_finished_study, run_command
from tests.scp.workflow.local_node import LocalNode, create_exam

FORMATS = Path(__file__).parents[2] / "formats"


def export_versions(local_node, output):
    export_scores(local_node.database, output, all_versions=True)
    return list(map(int, read_table(output).columns["preprocessing_version"]))


@pytest.mark.parametrize(("sample", "expected_version"), [("node-1-calibrated", "1"), ("node-2", "2")])
def test_export_infers_version_of_stored_analyses(sample, expected_version, tmp_path):
    data_dir = shutil.copytree(FORMATS / sample, tmp_path / "node")
    run_command("export", "--data-dir", data_dir, "--output", tmp_path / "scores.csv")
    assert read_table(tmp_path / "scores.csv").columns["preprocessing_version"] == [expected_version] * 4


@pytest.mark.parametrize("is_version_stored", [False, True])
def test_retry_after_upgrade_creates_no_version_and_withdrawal_retains_version(
    local_node, monkeypatch, tmp_path, is_version_stored
):
    def build_old_row(analysis):
        row = build_score_row(analysis)
        del row["preprocessing_version"]
        return row | ({"preprocessing_version": 2} if is_version_stored else {})

    with monkeypatch.context() as patch:
        patch.setattr("scp.workers.process.build_score_row", build_old_row)
        local_node.process_images(images := create_exam())
    local_node.operator.retry_studies(["#1"])
    local_node.run_until_idle()
    assert len(local_node.list_versions(images)) == len(local_node.read_delivered(images)) == 1

    local_node.operator.withdraw_objects(["#1"])
    local_node.process_images(create_exam())
    assert export_versions(local_node, tmp_path / "scores.csv") == [2, 2, PREPROCESSING_VERSION]


@pytest.fixture
def calibrated_node(tiny_model, tmp_path):
    """A node whose model has the threshold 0.25, for complete exams."""
    percentiles = tuple(np.percentile(simulate_scores(0, 2000), range(101)))
    point = OperatingPoint(
        threshold=0.25, sensitivity=0.9, specificity=0.9, exams=2000, cancers=20, percentiles=percentiles
    )
    bundle = find_bundle(shutil.copytree(tiny_model, tmp_path / "model"))
    update_manifest(bundle, bundle.manifest.model_copy(update={"operating_point": point}))
    with closing(LocalNode(tmp_path / "node", bundle.directory)) as local_node:
        yield local_node


@pytest.mark.parametrize(("old_threshold", "expected_alarm_count"), [(0.25, 1), (0.5, 0)])
def test_drift_monitor_tests_earlier_version_only_against_calibration_that_was_applied_to_it(
    calibrated_node, old_threshold, expected_alarm_count
):
    old_row = calibrated_node.process_images(create_exam()).scores.copy()
    del old_row["preprocessing_version"]
    database, settings = calibrated_node.database, calibrated_node.state.settings
    with database.transaction():
        for score in simulate_scores(1, 300, 1.5):
            row = old_row | {"malignant": score}
            add_finished_study(database, calibrated_node.clock.now, row, threshold=old_threshold)
    monitor = NodeDriftMonitor(calibrated_node.records, find_installed_models(settings), settings)
    monitor.run_once()
    assert len(monitor.units) == 1 and len(collect_alarms(monitor.units)) == expected_alarm_count


def test_node_records_threshold_of_partial_exam_that_calibration_does_not_cover(calibrated_node):
    (analysis,) = calibrated_node.process_images(create_exam()[:3]).analyses
    assert (analysis.row["method"], analysis.threshold) == ("one-image", 0.25)
