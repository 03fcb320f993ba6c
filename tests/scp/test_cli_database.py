"""The commands that use the node's database: find, release, withdraw, export, erase, backup and restore."""

import getpass
import stat
import subprocess
import threading
from datetime import datetime

import pytest

from dicom_ai.audit.run import run_audit
from dicom_ai.errors import DicomAiError
from dicom_ai.tables.reading import read_table
from scp.database.queries import RecordReader
from scp.database.schema import Stage
from scp.settings import Destination
from scp.workflow import SECONDS_PER_DAY
from tests.mammogram.images import make_rejection_note
from tests.scp.harness import COMMAND, copy_bundle, create_stub_node, open_records, run_command, store_datasets
from tests.scp.workflow.local_node import copy_images, create_exam, retake_exam, score_offline, select_scores


@pytest.fixture
def cli(local_node):
    """A function that runs a command on the test database and returns its output."""
    return lambda *arguments: run_command(*arguments, "--data-dir", local_node.database.data_dir)


def test_find_accepts_every_past_identifier_and_prints_the_history(local_node, cli):
    local_node.process_images(mislabelled := create_exam(), sender="ROOM1")
    local_node.process_images(copy_images(mislabelled, PatientID="RIGHT\x1b[2J", AccessionNumber="0001"))
    cli("retry", "0001")
    result_uid = local_node.read_delivered(mislabelled)[0].SOPInstanceUID
    keywords = ("PatientID", "AccessionNumber", "StudyInstanceUID", "SOPInstanceUID")
    for name in (*map(mislabelled[0].get, keywords), result_uid, " 0001 ", "#1"):
        assert [study.id for study in local_node.records.find_studies(name)] == [1]
    assert not any(map(local_node.records.find_studies, ["", "01", "%", "' OR 1 --", "9" * 40, "\udcff", "²"]))
    output = cli("find", mislabelled[0].AccessionNumber)
    for expected_text in ("from ROOM1", "Delivered tiny v1 to pacs", "Withdrew the result tiny v1", "RIGHT?[2J"):
        assert expected_text in output
    assert f"{getpass.getuser()} ran retry" in output and "Started dicom-ai" in cli("find")
    assert not any(mislabelled[0].PatientID in event.message for event in local_node.records.get_study_history(1))


def test_find_hides_a_silent_score_until_it_is_released(local_node, cli):
    local_node.restart_node({"tiny": True})
    score = local_node.process_images(create_exam()).scores["malignant"]
    assert f"{score:.3f}" not in cli("find", "#1")
    assert "shows no model" in cli("release", "#1")
    assert "released: 1" in cli("release", "#1", "--model", "tiny")
    local_node.run_until_idle()
    assert f"{score:.3f}" in cli("find", "#1")


@pytest.mark.parametrize("selector", ["#1", "--all"])
def test_release_skips_a_model_that_is_still_silent(local_node, cli, selector):
    local_node.restart_node({"tiny": True, "rival": True})
    local_node.process_images(images := create_exam())
    local_node.restart_node({"tiny": False, "rival": True})
    assert "released: 1, with the results of tiny\n" in cli("release", selector)
    local_node.run_until_idle()
    assert [result.SeriesDescription for result in local_node.read_delivered(images)] == [
        "AI report: tiny (research only)"
    ]


def test_find_hides_the_score_of_a_partial_exam(local_node, cli):
    score = local_node.process_images(create_exam()[:2]).scores["malignant"]
    output = cli("find", "#1")
    assert f"{score:.3f}" not in output and "none for the exam" in " ".join(output.split())


def test_commands_reject_an_ambiguous_identifier(local_node, cli):
    first, second = create_exam(PatientID="P"), create_exam(PatientID="P", AccessionNumber="1")
    local_node.process_images(first + second)
    assert "'#1'" in cli("withdraw", "P")
    assert local_node.records.count_by_stage()[Stage.DELIVERED] == 2
    assert "queue: 2" in cli("retry", "P")


def test_commands_do_not_treat_an_unknown_accession_number_as_a_study_id(local_node, cli):
    local_node.restart_node({"tiny": True})
    original_record = local_node.process_images(unrelated_images := create_exam())
    for arguments in (["find"], ["release"], ["withdraw"], ["erase", "--yes"]):
        output = cli(*arguments, original_record.id)
        assert "The node has no" in output and "'#12'" in output
    local_node.run_until_idle()
    assert local_node.get_study(unrelated_images) == original_record


def test_withdraw_is_permanent_and_removes_the_result_from_the_export(local_node, cli, tmp_path):
    partly_withdrawn, fully_withdrawn = create_exam(), create_exam()
    local_node.process_images(partly_withdrawn + fully_withdrawn)
    cli("withdraw", partly_withdrawn[0].SOPInstanceUID, fully_withdrawn[0].AccessionNumber)
    cli("export", "--output", tmp_path / "scores.csv")
    assert (tmp_path / "scores.csv").read_text().count("\n") == 1
    local_node.process_images(partly_withdrawn + fully_withdrawn)
    assert select_scores(local_node.get_study(partly_withdrawn).scores) == score_offline(
        partly_withdrawn[1:], local_node.analyser
    )
    assert local_node.list_versions(fully_withdrawn) == [(1, "scored", "withdrawn"), (2, "withdrawn", "current")]


def test_export_writes_all_versions_and_never_overwrites_a_more_complete_table(local_node, cli, tmp_path):
    images, other_images = create_exam(), create_exam()
    latest_path, all_versions_path = tmp_path / "latest.csv", tmp_path / "all_versions.csv"
    local_node.process_images(images[:3] + other_images)
    cli("export", "--output", latest_path)
    local_node.process_images(images)
    assert "Wrote" in cli("export", "--output", latest_path)
    assert "Wrote" in cli("export", "--output", all_versions_path, "--all-versions")
    assert read_table(latest_path).columns["version"] == ["1", "2"]
    table = read_table(all_versions_path)
    assert table.columns["standing"] == ["replaced", "current", "current"]
    assert table.columns["verdict"] == ["partial", "no-threshold", "no-threshold"]
    assert datetime.fromisoformat(table.columns["analysed_at"][0]).timestamp() == pytest.approx(1.8e9, abs=400)
    assert "has every version" in cli("export", "--output", all_versions_path)
    cli("erase", other_images[0].PatientID, "--yes")
    assert "rows that the record lacks (1)" in cli("export", "--output", latest_path)
    assert (len(read_table(latest_path)), len(read_table(all_versions_path))) == (2, 3)


def test_export_reads_one_snapshot_when_a_result_is_replaced_concurrently(local_node, cli, tmp_path, monkeypatch):
    local_node.process_images((images := create_exam())[:3])
    iter_analyses = RecordReader.iter_analyses

    def yield_and_send_late_view(records):
        for analysis in iter_analyses(records):
            yield analysis
            local_node.process_images(images)

    monkeypatch.setattr(RecordReader, "iter_analyses", yield_and_send_late_view)
    cli("export", "--output", tmp_path / "scores.csv")
    assert (read_table(tmp_path / "scores.csv").columns["version"], len(local_node.list_versions(images))) == (["1"], 2)


def test_export_is_valid_audit_input_for_comparing_models(local_node, cli, tmp_path, tiny_model):
    local_node.restart_node({"tiny": True, "rival": True})
    studies = [create_exam() for _ in range(6)]
    local_node.process_images([image for images in studies for image in images])
    cli("export", "--output", tmp_path / "scores.csv")
    labels = "".join(f"{images[0].AccessionNumber},{index % 2}\n" for index, images in enumerate(studies))
    (tmp_path / "labels.csv").write_text(f"accession_number,cancer\n{labels}")
    bundles = [copy_bundle(tiny_model, tmp_path, name) for name in local_node.models]
    audit = run_audit(tmp_path / "scores.csv", labels=tmp_path / "labels.csv", model=bundles)
    assert {"rival:malignant", "tiny:malignant"} <= set(audit.auc["score"])


def test_erase_removes_all_data_of_the_patient_and_keeps_other_patients(local_node, cli):
    directory = local_node.database.data_dir
    local_node.restart_node(
        destinations=[Destination(name="results", folder=directory / "results", rejection_notes=True)]
    )
    patient_attributes = {"PatientID": "ERASED-77", "PatientName": "Erasable^Erica"}
    old_exam, new_exam, mislabelled_exam, other_exam = (
        create_exam(**patient_attributes),
        create_exam(**patient_attributes),
        create_exam(**patient_attributes),
        create_exam(),
    )
    local_node.process_images(old_exam)
    local_node.advance_clock(30 * SECONDS_PER_DAY)
    local_node.process_images(new_exam + mislabelled_exam + other_exam)
    local_node.process_images([make_rejection_note(new_exam[0]), make_rejection_note(mislabelled_exam[0])])
    local_node.process_images(
        corrected := copy_images(mislabelled_exam[1:], PatientID="RIGHT", PatientName="Right^Patient")
    )
    expected_scores = [local_node.get_study(images).scores for images in (corrected, other_exam)]
    assert "Aborted" in cli("erase", old_exam[0].AccessionNumber) and len(local_node.records.list_studies()) == 4
    assert "Erased the patient ERASED-77" in cli("erase", old_exam[0].AccessionNumber, "--yes")
    identifiers = [
        "ERASED-77",
        "Erasable",
        old_exam[0].AccessionNumber,
        old_exam[0].StudyInstanceUID,
        new_exam[1].SOPInstanceUID,
    ]
    for path in filter(lambda path: path.is_file(), directory.rglob("*")):
        assert [
            identifier
            for identifier in identifiers
            if identifier.encode() in path.read_bytes() or identifier in str(path)
        ] == [], path
    local_node.run_until_idle()
    assert [local_node.get_study(images).scores for images in (corrected, other_exam)] == expected_scores
    assert "ran erase" in cli("find")


def test_erase_removes_a_misfiled_exam_once_its_result_is_withdrawn(local_node, cli):
    directory = local_node.database.data_dir
    local_node.restart_node(destinations=[Destination(name="results", folder=directory / "results")])
    misfiled_exam, correct_exam, mixed_exam = (
        create_exam(PatientID="OTHER"),
        create_exam(PatientID="OTHER"),
        create_exam(PatientID="OTHER"),
    )
    local_node.process_images(misfiled_exam + correct_exam + mixed_exam)
    local_node.send_images(copy_images(misfiled_exam, StudyInstanceUID="2.25.5", PatientID="HERS"))
    local_node.send_images(copy_images(mixed_exam[:1], StudyInstanceUID="2.25.6", PatientID="HERS"))
    local_node.advance_clock(300)
    next(_ for _ in local_node.iter_steps() if local_node.get_study(misfiled_exam).analyses[0].retraction_reason)
    assert "has yet to be withdrawn" in cli("erase", "HERS", "--yes")
    local_node.restart_node(destinations=local_node.state.settings.destinations)
    local_node.run_until_idle()
    assert "from the studies numbered 1, 4, 5" in cli("erase", "HERS", "--yes")
    assert {study.uid for study in local_node.records.list_studies()} == {
        images[0].StudyInstanceUID for images in (correct_exam, mixed_exam)
    }
    identifiers = [misfiled_exam[0].StudyInstanceUID.encode(), misfiled_exam[0].SOPInstanceUID.encode()]
    assert not any(
        identifier in path.read_bytes() for path in directory.rglob("*") if path.is_file() for identifier in identifiers
    )


def test_backup_is_consistent_and_private_when_images_arrive_concurrently(tiny_model, tmp_path):
    backup, studies = tmp_path / "backup", [create_exam() for _ in range(5)]
    with create_stub_node(tiny_model, tmp_path, quiet_s=60) as node:
        store_datasets(node.port, studies[0])
        sender = threading.Thread(target=lambda: [store_datasets(node.port, images) for images in studies[1:]])
        sender.start()
        assert "Wrote" in run_command("backup", "--output", backup, "--data-dir", tmp_path / "node")
        sender.join()
        assert "is not empty" in run_command("backup", "--output", backup, "--data-dir", tmp_path / "node")
        assert "Another node is using" in run_command("restore", backup, "--data-dir", tmp_path / "node")
    assert "never overwritten" in run_command("restore", backup, "--data-dir", tmp_path / "node")
    assert "Restored" in run_command("restore", backup, "--data-dir", tmp_path / "new")
    assert sorted(path.name for path in backup.iterdir()) == ["spool", "state.sqlite"]
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in (backup, *backup.rglob("*")))
    with open_records(tmp_path / "new") as records:
        image_count = sum(len(records.list_images(study.id)) for study in records.list_studies())
    assert 4 <= image_count == len(list((tmp_path / "new" / "spool").iterdir()))


@pytest.mark.parametrize("offset", [0, 3 * 4096])
def test_node_suggests_a_restore_and_deletes_nothing_when_the_database_is_corrupt(
    local_node, tiny_model, tmp_path, offset
):
    local_node.send_images(create_exam())
    local_node.close()
    with local_node.database.path.open("rb+") as file:
        file.seek(offset)
        file.write(b"\xff" * 8192)
    with pytest.raises(DicomAiError, match=r"state.sqlite.*restore a backup"), create_stub_node(tiny_model, tmp_path):
        pass
    assert len(local_node.spool_contents) == 4


def test_serve_reports_a_full_disk_at_startup(tiny_model, tmp_path):
    serve_command = [*COMMAND, "serve", "--model", tiny_model, "--data-dir", tmp_path / "node"]
    process = subprocess.run(
        ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", *serve_command], capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 1
    assert process.stderr.startswith("Error: Cannot use") and "has free space" in process.stderr


def test_node_records_a_refusal_and_recreates_a_deleted_spool(tiny_model, tmp_path):
    with create_stub_node(tiny_model, tmp_path, quiet_s=60, limits={"images_per_study": 4}) as node:
        (tmp_path / "node" / "spool").rmdir()
        images = create_exam()
        fifth_image = retake_exam(images, datetime(2024, 1, 15, 10))[0]
        assert store_datasets(node.port, [*images, fifth_image]) == [0, 0, 0, 0, 0xA700]
        (refusal,) = node.records.list_refusals()
        assert (refusal.sender, refusal.study_uid) == ("SCANNER", images[0].StudyInstanceUID)
        assert "which is the limit" in node.records.get_study_history(1)[-1].message
