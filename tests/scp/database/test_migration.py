"""Opening data directories that earlier releases wrote."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from pydicom import dcmread

from dicom_ai.errors import DicomAiError
from dicom_ai.tables.reading import read_table
from scp import disk
from scp.database import Database
from scp.database.schema import Stage
from scp.settings import Destination
from tests.mammogram.images import make_rejection_note
from tests.scp.harness import Archive, create_stub_node, open_records, run_command, store_datasets
from tests.scp.workflow.driver import WorkflowDriver
from tests.scp.workflow.local_node import (
    LocalNode,
)

FORMATS = Path(__file__).parents[2] / "formats"


@pytest.fixture
def data_dir(tmp_path):
    """The data directory of a node of release 0.1.0 that was stopped with five studies.

    Study 1 was delivered in two versions, and its images had expired. Study 2 had reached "copies" but not "pacs".
    Study 3 had failed because it contains two patients. Study 4 was analysed and held. Study 5 had two views.
    """
    return shutil.copytree(FORMATS / "node-1-under-way" / "node", tmp_path / "node")


def read_images(name):
    return list(map(dcmread, sorted((FORMATS / "node-1-under-way" / "images").glob(f"{name}-*"))))


def test_migrated_node_finishes_pending_work_without_loss_or_duplicates(data_dir, tmp_path):
    (waiting,) = [
        dataset for dataset in map(dcmread, data_dir.glob("spool/*")) if dataset.StudyInstanceUID == "2.25.102"
    ][:1]
    existing_uids = {
        dataset.SOPInstanceUID for dataset in map(dcmread, data_dir.glob("spool/*")) if dataset.Modality == "SR"
    }
    with Archive() as pacs:
        copies = Destination(name="copies", folder=tmp_path / "copies", kinds=["report"])
        destinations = [pacs.to_destination("pacs", kinds=["report"]), copies]
        with create_stub_node("phantom", tmp_path, destinations=destinations) as node:
            assert store_datasets(node.port, read_images("waiting") + read_images("delivered")) == [0] * 6
            node.wait_until_idle(300)
            stages = [study.stage for study in sorted(node.records.list_studies(), key=lambda study: study.id)]
            assert stages == [Stage.DELIVERED, Stage.DELIVERED, Stage.FAILED, Stage.DELIVERED, Stage.DELIVERED]
            assert sorted(result.StudyInstanceUID for result in pacs.received) == ["2.25.102", "2.25.103", "2.25.104"]
            assert pacs.get_study_results([waiting])[0].SOPInstanceUID in existing_uids
            assert sorted(path.parent.name for path in copies.folder.glob("*/*")) == ["2.25.103", "2.25.104"]
            assert [analysis.version for analysis in node.records.list_analyses(1)] == [1, 2]

            run_command("withdraw", "2.25.1050", "PHANTOM-01", "--data-dir", data_dir)
            node.wait_until_idle(300)
            assert [node.records.get_study(study_id).outcome for study_id in (1, 3)] == ["withdrawn", "partial"]
    (withdrawal,) = pacs.get_study_results(read_images("delivered"))
    assert withdrawal.PatientID == "PHANTOM-01" and "v3" in withdrawal.SeriesDescription
    assert len(withdrawal.PredecessorDocumentsSequence[0].ReferencedSeriesSequence) == 2
    assert not (data_dir / "unclaimed").exists()


@pytest.mark.parametrize("is_resent", [False, True])
def test_rejection_note_withdraws_migrated_result_when_its_images_expired(data_dir, is_resent):
    with closing(LocalNode(data_dir, "phantom", models={"phantom": False})) as local_node:
        local_node.send_images(
            read_images("delivered") * is_resent + [make_rejection_note(read_images("delivered")[0])]
        )
        assert local_node.records.get_study(1).outcome == "withdrawn"


def test_commands_migrate_database_unless_node_is_running(data_dir, tmp_path):
    with disk.lock_directory(data_dir, "node"):
        assert "Stop it first" in run_command("status", "--data-dir", data_dir)
    run_command("export", "--data-dir", data_dir, "--output", tmp_path / "scores.csv")
    table = read_table(tmp_path / "scores.csv")
    assert table.columns["patient_id"] == ["PHANTOM-01", "PHANTOM-02", ""]
    assert table.columns["malignant"] == ["0.4", "0.4", ""]
    assert table.columns["verdict"] == ["", "no-threshold", "not-analysed"]  # the first one's report is gone
    assert "overwritten by an earlier release" in run_command("find", "101", "--data-dir", data_dir)


@pytest.mark.parametrize("damaged", [False, True])
def test_migration_reads_verdict_and_threshold_from_stored_report(tmp_path, damaged):
    """The spool is empty, and the last study's report was deleted from `results`. The third had three views."""
    data_dir = shutil.copytree(FORMATS / "node-1-calibrated", tmp_path / "node")
    expected = [
        ("0.712346", "above", "0.383192"),
        ("0.2", "below", "0.383192"),
        ("0.2", "partial", "0.383192"),
        ("0.6", "", ""),
    ]
    if damaged:
        os.truncate(next(data_dir.glob("results/2.25.201/*")), 3000)
        expected[1] = ("0.2", "", "")
    run_command("export", "--data-dir", data_dir, "--output", tmp_path / "scores.csv")
    columns = read_table(tmp_path / "scores.csv").columns
    assert list(zip(columns["malignant"], columns["verdict"], columns["threshold"], strict=True)) == expected


def test_failed_migration_leaves_format_1_unchanged(data_dir, monkeypatch):
    def dump_database():
        with closing(sqlite3.connect(data_dir / "state.sqlite")) as connection:
            return list(connection.iterdump()), connection.execute("PRAGMA user_version").fetchone()

    def raise_disk_full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    before = dump_database()
    with monkeypatch.context() as patch, pytest.raises(DicomAiError, match="disk is full"):
        patch.setattr("scp.database.migration._discard_unrecorded_results", raise_disk_full)
        Database(data_dir)
    assert dump_database() == before
    with open_records(data_dir) as records:
        assert len(records.list_studies()) == 5


def test_format_2_opens_with_its_pending_work_and_visibility(tmp_path):
    """One study was delivered, one rejected and withdrawn, and one waits for "pacs". The model "rival" was silent."""
    data_dir = shutil.copytree(FORMATS / "node-2", tmp_path / "node")
    with closing(LocalNode(data_dir, "phantom", models={"phantom": False, "rival": False})) as local_node:
        local_node.process_images(read_images("delivered"))
        studies = sorted(local_node.records.list_studies(), key=lambda study: study.id)
        assert [study.outcome for study in studies] == ["scored", "withdrawn", "scored"]
        assert [(analysis.model, analysis.shown) for analysis in studies[2].analyses] == [
            ("phantom", True),
            ("rival", False),
        ]
        assert [path.parent.name for path in local_node.archive.glob("*/*")] == ["2.25.103"]


def test_database_opens_format_1_and_rejects_format_3(tmp_path):
    data_dir = shutil.copytree(FORMATS / "node-1", tmp_path / "node")
    with closing(WorkflowDriver(data_dir)) as driver:
        waiting, delivered = driver.records.list_studies()
        assert (waiting.stage, delivered.stage) == (Stage.DELIVERING, Stage.DELIVERED)
        assert delivered.scores["patient_id"] == "PHANTOM-01"
        assert [path.read_bytes()[128:132] for path in driver.claim_delivery().files] == [b"DICM"]
    with closing(sqlite3.connect(data_dir / "state.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 3")
    with pytest.raises(DicomAiError, match="has format 3"):
        Database(data_dir)
