"""Processing studies in a running node."""

import errno
import stat
import time
from copy import deepcopy

import pytest
from pydicom import dcmread, uid

from dicom_ai.errors import DicomAiError
from scp.database.schema import Stage
from scp.node import Node
from scp.workflow.queue import AnalysisQueue
from tests.peers import wait_until
from tests.scp.harness import (
    Archive,
    create_node_settings,
    create_stub_node,
    fail_model_loading,
    find_study_record,
    load_with_three_gpus,
    request_page,
    store_datasets,
    wait_until_finished,
)


@pytest.fixture(scope="module")
def archive():
    with Archive() as instance:
        yield instance


@pytest.fixture(scope="module")
def node(tiny_model, tmp_path_factory, archive):
    overrides = {
        "destinations": [archive.to_destination()],
        "quiet_s": 1,
        "incomplete_quiet_s": 2,
        "limits": {"attempts": 2},
    }
    with create_stub_node(tiny_model, tmp_path_factory.mktemp("node"), **overrides) as instance:
        yield instance


def copy_as_sop_class(source, sop_class, **attributes):
    dataset = deepcopy(source)
    dataset.update({"SOPClassUID": sop_class, "SOPInstanceUID": uid.generate_uid()} | attributes)
    return dataset


def list_reports(archive, study):
    return [result for result in archive.get_study_results(study) if result.Modality == "SR"]


def test_node_delivers_interleaved_studies_once_when_images_are_duplicated(node, archive, new_study):
    first, second = new_study(), new_study()
    for image in [image for pair in zip(first, second, strict=True) for image in pair] + first[:2]:
        assert store_datasets(node.port, [image]) == [0]
    for study in (first, second):
        record = wait_until_finished(node.records, study)
        assert (record.stage, record.sender, record.scores["method"]) == (Stage.DELIVERED, "SCANNER", "four-view")
        assert record.turnaround_s >= node.settings.quiet_s
        assert [(result.Modality, result.PatientID) for result in archive.get_study_results(study)] == [
            ("OT", study[0].PatientID),
            ("SR", study[0].PatientID),
        ]
    assert store_datasets(node.port, first) == [0] * 4
    assert find_study_record(node.records, first).stage is Stage.DELIVERED


def test_late_view_creates_results_that_reference_their_predecessors(node, archive, new_study):
    study = new_study()
    store_datasets(node.port, study[:3])
    record = wait_until_finished(node.records, study)
    assert record.scores["method"] == "one-image"
    assert record.turnaround_s >= node.settings.incomplete_quiet_s
    store_datasets(node.port, study[3:])
    assert wait_until_finished(node.records, study).scores["method"] == "four-view"
    old, new = list_reports(archive, study)
    (predecessor,) = new.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    assert predecessor.ReferencedSOPInstanceUID == old.SOPInstanceUID != new.SOPInstanceUID


def test_resent_image_creates_no_result_when_only_private_tags_differ(node, archive, new_study):
    study = new_study()
    store_datasets(node.port, study)
    wait_until_finished(node.records, study)
    study[0].private_block(0x0029, "An archive", create=True).add_new(1, "LO", "stamp")
    store_datasets(node.port, study[:1])
    assert wait_until_finished(node.records, study).stage is Stage.DELIVERED
    assert len(archive.get_study_results(study)) == 2


def test_own_results_and_late_dose_report_leave_study_unchanged(node, archive, new_study):
    study = new_study()
    store_datasets(node.port, study)
    before = wait_until_finished(node.records, study)
    dose = copy_as_sop_class(study[0], uid.XRayRadiationDoseSRStorage, Modality="SR")
    assert store_datasets(node.port, [*archive.get_study_results(study), dose]) == [0, 0, 0]
    assert find_study_record(node.records, study) == before


def test_unusable_objects_are_stored_without_pixels_and_noted_in_result(node, new_study):
    study = new_study()
    tomosynthesis = copy_as_sop_class(study[0], uid.BreastTomosynthesisImageStorage, PixelData=bytes(5 << 20))
    private = copy_as_sop_class(study[0], "1.3.12.2.1107.5.9.1")
    assert store_datasets(node.port, [tomosynthesis, private, *study]) == [0] * 6
    record = wait_until_finished(node.records, study)
    assert record.scores["method"] == "four-view"
    assert "tomosynthesis" in record.scores["notes"]
    spool = {dcmread(path).SOPInstanceUID: path for path in (node.settings.data_dir / "spool").glob("*.dcm")}
    assert spool[tomosynthesis.SOPInstanceUID].stat().st_size < 10_000


def test_unanalysable_study_gets_result_with_reason(node, archive, new_study):
    implants, raw = new_study(BreastImplantPresent="YES"), new_study(PresentationIntentType="FOR PROCESSING")
    other_modality = new_study(SOPClassUID=uid.CTImageStorage, Modality="CT")
    assert store_datasets(node.port, implants + raw + other_modality) == [0] * 12
    for study, cause in ((implants, "implants"), (raw, "For Processing")):
        record = wait_until_finished(node.records, study)
        assert record.stage is Stage.DELIVERED
        assert record.reason.startswith("not analysed") and cause in record.reason
        assert cause in list_reports(archive, study)[0].to_json()
    assert wait_until_finished(node.records, other_modality).stage is Stage.IGNORED
    assert not archive.get_study_results(other_modality)


def test_study_with_two_patients_fails_until_corrected(node, archive, new_study):
    study = new_study()
    mistaken = deepcopy(study[3])
    mistaken.PatientID = "PHANTOM-OTHER"
    store_datasets(node.port, [*study[:3], mistaken])
    record = wait_until_finished(node.records, study)
    assert record.stage is Stage.FAILED
    assert "more than one patient" in record.reason
    assert not archive.get_study_results(study)
    store_datasets(node.port, study[3:])
    assert wait_until_finished(node.records, study).stage is Stage.DELIVERED


@pytest.mark.parametrize(("fault", "cause"), [("crash", "ended with code -9"), ("raise", "ValueError at")])
def test_study_is_set_aside_when_it_repeatedly_crashes_worker(node, archive, new_study, caplog, fault, cause):
    failing_study, valid_study = new_study(StudyDescription=fault), new_study()
    store_datasets(node.port, failing_study + valid_study)
    assert wait_until_finished(node.records, valid_study).stage is Stage.DELIVERED
    record = wait_until_finished(node.records, failing_study)
    assert record.stage is Stage.FAILED
    assert "set aside after 2 attempts" in record.reason and cause in record.reason
    assert "set aside" in wait_until(lambda: list_reports(archive, failing_study))[0].to_json()
    assert cause in caplog.text
    assert "Phantom" not in caplog.text + record.reason


def test_data_directory_is_private_and_rejects_second_node(node):
    assert stat.S_IMODE(node.settings.data_dir.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in node.settings.data_dir.glob("state.sqlite*")} == {0o600}
    with pytest.raises(DicomAiError, match="Another node is using"), Node(node.settings):
        pass


def test_hung_worker_is_replaced_without_blocking_receiving(tiny_model, tmp_path, new_study):
    failing_study, valid_study = new_study(StudyDescription="hang"), new_study()
    with create_stub_node(tiny_model, tmp_path, limits={"analysis_s": 6, "attempts": 1}) as node:
        store_datasets(node.port, failing_study)
        wait_until(lambda: find_study_record(node.records, failing_study).stage is Stage.ANALYSING)
        assert store_datasets(node.port, valid_study) == [0] * 4
        assert "took over 6 s" in wait_until_finished(node.records, failing_study).reason
        assert wait_until_finished(node.records, valid_study).stage is Stage.DELIVERED
    assert len(list((tmp_path / "node" / "results" / valid_study[0].StudyInstanceUID).glob("*.dcm"))) == 2


def test_node_starts_one_worker_per_gpu(tiny_model, tmp_path):
    with Node(create_node_settings(tiny_model, tmp_path), load_with_three_gpus) as node:
        wait_until(lambda: node.get_health().workers_ready == 3)
    assert sorted(path.name for path in tmp_path.glob("loaded*")) == [
        f"loaded on {device}" for device in ("auto", "cuda:1", "cuda:2")
    ]


def test_node_stops_when_its_only_model_fails_to_load(tiny_model, tmp_path):
    with Node(create_node_settings(tiny_model, tmp_path), fail_model_loading) as node:
        assert request_page(node.status_port, "/healthz")[0] == 503
        with pytest.raises(DicomAiError, match="Cannot load the model: there is no GPU"):
            node.wait_for_stop(120)


def test_node_rejects_data_directory_with_unrelated_files(tiny_model, tmp_path):
    (tmp_path / "spool").mkdir()
    (tmp_path / "spool" / "letter.txt").touch()
    with (
        pytest.raises(DicomAiError, match="directory of its own"),
        create_stub_node(tiny_model, tmp_path, data_dir=tmp_path),
    ):
        pass
    assert (tmp_path / "spool" / "letter.txt").exists()


def test_destinations_filter_kinds_and_senders_and_do_not_block_each_other(tiny_model, tmp_path, new_study):
    down, study = Archive(), new_study()
    with Archive() as up, Archive() as filtered:
        destinations = [
            down.to_destination("down"),
            up.to_destination("up", kinds=["cad"]),
            filtered.to_destination("filtered", senders=["OTHER"]),
        ]
        overrides = {"destinations": destinations, "keep_days": 0}
        with create_stub_node(tiny_model, tmp_path, **overrides) as node:
            store_datasets(node.port, study)
            wait_until(lambda: node.records.list_destinations(["up"])[0].delivered)
            assert "down: cannot connect" in wait_until(lambda: find_study_record(node.records, study).reason)
            time.sleep(1.5)  # long enough for images to be deleted, if they were due
        spool = tmp_path / "node" / "spool"
        assert len(list(spool.iterdir())) == 4 + 3
        with down, create_stub_node(tiny_model, tmp_path, **overrides) as node:
            assert wait_until_finished(node.records, study).stage is Stage.DELIVERED
            wait_until(lambda: not list(spool.iterdir()))
    assert [result.SOPClassUID for result in up.received] == [uid.MammographyCADSRStorage]
    assert [result.SOPClassUID for result in down.received] == [
        uid.SecondaryCaptureImageStorage,
        uid.ComprehensiveSRStorage,
    ]
    assert not filtered.received


def test_result_is_kept_in_memory_when_disk_is_full(tiny_model, tmp_path, new_study, monkeypatch):
    hold_result, attempted_results = AnalysisQueue.hold_result, []

    def hold_on_third_attempt(queue, job, task, result):
        attempted_results.append(result)
        if len(attempted_results) < 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        hold_result(queue, job, task, result)

    monkeypatch.setattr(AnalysisQueue, "hold_result", hold_on_third_attempt)
    monkeypatch.setattr("scp.node._ERROR_BACKOFF_S", 0.05)
    with create_stub_node(tiny_model, tmp_path, quiet_s=0) as node:
        store_datasets(node.port, study := new_study())
        assert wait_until_finished(node.records, study).stage is Stage.DELIVERED
    assert attempted_results[0] is attempted_results[1] is attempted_results[2]
