"""Corrections made in a real Orthanc, as an administrator makes them."""

import json
import urllib.request
from contextlib import contextmanager
from datetime import datetime, timedelta
from io import BytesIO

import pytest
from pydicom import dcmread
from pydicom.uid import generate_uid

from dicom_ai.mammogram.headers.eligibility import read_rejection
from dicom_ai.settings.reading import load_settings
from dicom_ai.tables.reading import read_table
from scp.database.schema import Stage
from scp.node import Node
from scp.settings import Destination, NodeSettings
from tests.mammogram.images import UPRIGHT_ORIENTATIONS, make_rejection_note
from tests.peers import find_free_port, run_orthanc, wait_until
from tests.scp.harness import copy_bundle, create_node_settings, run_command, store_datasets
from tests.scp.workflow.local_node import (
    copy_images,
    create_exam,
    load_pixel_model,
    retake_exam,
    score_offline,
    select_scores,
)

EARLIER, LATER = datetime(2024, 1, 15, 8), datetime(2024, 1, 15, 10)


class Pacs:
    def __init__(self, server, port):
        self.server, self.node_port = server, port
        self.address = {"ae_title": "PACS", "host": "127.0.0.1", "port": server.dicom_port}

    def post_json(self, path, body):
        return self.server.request_json(path, json.dumps(body).encode())

    def add_instances(self, images):
        """Store `images`, and return their Orthanc ids."""
        ids = []
        for image in images:
            content = BytesIO()
            image.save_as(content, enforce_file_format=True)
            ids.append(self.server.request_json("/instances", content.getvalue())["ID"])
        return ids

    def delete_instances(self, ids):
        for instance_id in ids:
            urllib.request.urlopen(
                urllib.request.Request(f"{self.server.url}/instances/{instance_id}", method="DELETE")
            ).close()

    def forward_to_node(self, ids):
        self.post_json("/modalities/ai/store", ids)

    def find_study_ids(self, study_uid):
        return self.post_json("/tools/find", {"Level": "Study", "Query": {"StudyInstanceUID": study_uid}})

    def read_objects(self, study_uid, modality):
        instance_ids = self.post_json("/tools/find", {"Level": "Instance", "Query": {"StudyInstanceUID": study_uid}})
        stored = (
            dcmread(BytesIO(self.server.request_bytes(f"/instances/{instance_id}/file")))
            for instance_id in instance_ids
        )
        return [dataset for dataset in stored if dataset.Modality == modality]

    def read_active_reports(self, study_uid):
        """Return the reports of the study `study_uid` that no rejection note names."""
        rejected = {old for note in self.read_objects(study_uid, "KO") for old in read_rejection(note).instance_uids}
        return [report for report in self.read_objects(study_uid, "SR") if report.SOPInstanceUID not in rejected]


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    port = find_free_port()
    modalities = {"ai": ["DICOM_AI", "127.0.0.1", port], "pull": ["DICOM_AI_PULL", "127.0.0.1", 1]}
    with run_orthanc(tmp_path_factory.mktemp("orthanc"), DicomModalities=modalities) as server:
        yield Pacs(server, port)


@contextmanager
def run_node(pacs, model, directory, /, **overrides):
    destination = Destination(name="pacs", kinds=["report"], rejection_notes=True, **pacs.address)
    overrides = {
        "port": pacs.node_port,
        "destinations": [destination],
        "quiet_s": 1,
        "incomplete_quiet_s": 1.5,
    } | overrides
    with Node(create_node_settings(model, directory, **overrides), load_pixel_model) as node:
        yield node


def forward_and_wait(pacs, node, ids):
    pacs.forward_to_node(ids)
    node.wait_until_idle(300)


def assert_matches_pacs(pacs, node, study_uid):
    """Assert that the node's scores are those of the images in `pacs`, and that `pacs` has one active report."""
    (study,) = node.records.find_studies(study_uid)
    notes = [note for note in pacs.read_objects(study_uid, "KO") if note.get("Manufacturer") != "dicom-ai"]
    expected = score_offline(pacs.read_objects(study_uid, "MG") + notes, load_pixel_model(node.settings)[0])
    assert (study.stage, select_scores(study.scores)) == (Stage.DELIVERED, expected)
    assert expected["status"] == "scored"
    (report,) = pacs.read_active_reports(study_uid)
    assert report.PatientID == expected["patient_id"]
    return study


class TestWithoutPacsQueries:
    @pytest.fixture(scope="class")
    @classmethod
    def node(cls, pacs, tiny_model, tmp_path_factory):
        with run_node(pacs, tiny_model, tmp_path_factory.mktemp("node")) as running_node:
            yield running_node

    def test_result_is_replaced_when_other_patients_views_are_replaced(self, pacs, node):
        misfiled_images = create_exam()
        forward_and_wait(pacs, node, ids := pacs.add_instances(misfiled_images))
        pacs.delete_instances(ids)
        forward_and_wait(pacs, node, pacs.add_instances(retake_exam(misfiled_images, LATER)))
        assert_matches_pacs(pacs, node, misfiled_images[0].StudyInstanceUID)
        (report,) = pacs.read_active_reports(misfiled_images[0].StudyInstanceUID)
        cited = {element.value for element in report.iterall() if element.keyword == "ReferencedSOPInstanceUID"}
        assert cited.isdisjoint(image.SOPInstanceUID for image in misfiled_images)

    def test_result_is_replaced_when_sides_are_corrected_under_new_uids(self, pacs, node):
        images = create_exam()
        forward_and_wait(pacs, node, ids := pacs.add_instances(images))
        corrected = []
        for name, image in zip(ids, images, strict=True):
            side = "R" if image.ImageLaterality == "L" else "L"
            labels = {
                "ImageLaterality": side,
                "PatientOrientation": "\\".join(UPRIGHT_ORIENTATIONS[f"{side}-{image.ViewPosition}"]),
            }
            modified = pacs.server.request_bytes(f"/instances/{name}/modify", json.dumps({"Replace": labels}).encode())
            corrected.append(pacs.server.request_json("/instances", modified)["ID"])
        pacs.delete_instances(ids)
        forward_and_wait(pacs, node, corrected)
        assert assert_matches_pacs(pacs, node, images[0].StudyInstanceUID).analyses[0].version == 2

    @pytest.mark.parametrize("note_first", [False, True])
    def test_result_is_partial_when_rejection_note_arrives(self, pacs, node, note_first):
        images = create_exam()
        note = make_rejection_note(images[1], title="113001", SeriesInstanceUID=generate_uid())
        for objects in ([note], images) if note_first else (images, [note]):
            forward_and_wait(pacs, node, pacs.add_instances(objects))
        assert assert_matches_pacs(pacs, node, images[0].StudyInstanceUID).outcome == "partial"

    def test_result_moves_when_patient_is_merged_under_new_uids(self, pacs, node):
        images = create_exam()
        old_uid = images[0].StudyInstanceUID
        forward_and_wait(pacs, node, pacs.add_instances(images))
        change = {"Replace": {"PatientID": "MERGED", "PatientName": "Merged^Patient"}, "Force": True}
        patient = pacs.server.request_json(f"/studies/{pacs.find_study_ids(old_uid)[0]}")["ParentPatient"]
        merged_patient = pacs.post_json(f"/patients/{patient}/modify", change)["ID"]
        (merged,) = pacs.server.request_json(f"/patients/{merged_patient}")["Studies"]
        forward_and_wait(pacs, node, [merged])
        new_uid = pacs.server.request_json(f"/studies/{merged}")["MainDicomTags"]["StudyInstanceUID"]
        (old,), (new,) = node.records.find_studies(old_uid), node.records.find_studies(new_uid)
        assert select_scores(new.scores) == score_offline(
            pacs.read_objects(new_uid, "MG"), load_pixel_model(node.settings)[0]
        )
        assert (new.scores["patient_id"], old.scores, old.outcome) == ("MERGED", {}, "withdrawn")
        (withdrawal,) = pacs.read_active_reports(old_uid)
        assert "moved to another study" in withdrawal.to_json()


class TestWithPacsQueries:
    @pytest.fixture(scope="class")
    @classmethod
    def node(cls, pacs, tiny_model, tmp_path_factory):
        with run_node(
            pacs, tiny_model, tmp_path_factory.mktemp("node"), pacs=pacs.address, keep_days=0
        ) as running_node:
            yield running_node

    def test_pacs_listing_selects_set_when_headers_mislead(self, pacs, node):
        misfiled_images = create_exam()
        ids, correct_ids = (
            pacs.add_instances(misfiled_images),
            pacs.add_instances(retake_exam(misfiled_images, EARLIER)),
        )
        pacs.delete_instances(ids)
        store_datasets(node.port, misfiled_images)
        forward_and_wait(pacs, node, correct_ids)
        assert_matches_pacs(pacs, node, misfiled_images[0].StudyInstanceUID)

    def test_view_is_dropped_when_relabelled_as_non_standard(self, pacs, node):
        images = create_exam()
        forward_and_wait(pacs, node, ids := pacs.add_instances(images))
        pacs.delete_instances(ids[:1])
        pacs.forward_to_node(pacs.add_instances(copy_images(images[:1], ViewPosition="XCCL")))
        wait_until(lambda: node.records.find_studies(images[0].StudyInstanceUID)[0].outcome == "partial")
        node.wait_until_idle(300)
        assert_matches_pacs(pacs, node, images[0].StudyInstanceUID)

    def test_missing_view_is_fetched(self, pacs, node):
        images = create_exam()
        forward_and_wait(pacs, node, pacs.add_instances(images)[:3])
        assert assert_matches_pacs(pacs, node, images[0].StudyInstanceUID).analyses[0].version == 1

    def test_expired_views_are_fetched_when_one_view_is_repeated(self, pacs, node):
        images = create_exam()
        forward_and_wait(pacs, node, pacs.add_instances(images))
        (study,) = node.records.find_studies(images[0].StudyInstanceUID)
        wait_until(lambda: not any(image.in_spool for image in node.records.list_images(study.id)))
        forward_and_wait(pacs, node, pacs.add_instances(retake_exam(images, datetime(2024, 1, 25, 9))[:1]))
        assert assert_matches_pacs(pacs, node, images[0].StudyInstanceUID).analyses[0].version == 2

    def test_tile_is_kept_when_pacs_has_not_received_it_yet(self, pacs, node):
        images = create_exam()
        tile = retake_exam(images, datetime(2024, 1, 15, 9, 4))[:1]
        pacs.add_instances(images[:2])
        store_datasets(node.port, images + tile)
        node.wait_until_idle(300)
        (study,) = node.records.find_studies(images[0].StudyInstanceUID)
        assert len(study.analyses[0].used_image_ids) == 5

    def test_catch_up_fetches_missed_studies_once(self, pacs, node, home):
        seen, missed = create_exam(datetime.now()), create_exam(datetime.now())
        forward_and_wait(pacs, node, pacs.add_instances(seen))
        pacs.add_instances(missed)
        address = "".join(f"{key} = {json.dumps(value)}\n" for key, value in pacs.address.items())
        (home / "settings.toml").write_text(f'data_dir = "{node.settings.data_dir}"\n[pacs]\n{address}')
        assert ": 2, of which 1 are new" in run_command("catch-up")
        node.wait_until_idle(300)
        for images in (seen, missed):
            assert assert_matches_pacs(pacs, node, images[0].StudyInstanceUID).analyses[0].version == 1


def test_prospective_study_sends_only_shown_phase_and_exports_every_score(pacs, tiny_model, tmp_path, home):
    run_command("init")
    rules = load_settings(None, NodeSettings).rules
    overrides = {"other_models": [{"model": str(copy_bundle(tiny_model, tmp_path, "rival"))}], "rules": rules}
    yesterday = datetime.now() - timedelta(days=1)
    silent, prior, shown = create_exam(yesterday), create_exam(yesterday - timedelta(days=730)), create_exam(yesterday)
    with run_node(pacs, tiny_model, tmp_path, silent=True, **overrides) as node:
        forward_and_wait(pacs, node, pacs.add_instances(silent))
    with run_node(pacs, tiny_model, tmp_path, **overrides) as node:
        forward_and_wait(pacs, node, pacs.add_instances(shown) + pacs.add_instances(prior) + pacs.add_instances(silent))
        pacs.forward_to_node(pacs.add_instances(retake_exam(silent, datetime.now())[:1]))
    with run_node(pacs, tiny_model, tmp_path, **overrides) as node:
        forward_and_wait(pacs, node, pacs.add_instances(prior) + pacs.find_study_ids(shown[0].StudyInstanceUID))
        assert node.records.find_studies(prior[0].AccessionNumber)[0].reason == 'passed over by the rule "priors"'
    assert [len(pacs.read_objects(images[0].StudyInstanceUID, "SR")) for images in (silent, prior, shown)] == [0, 0, 1]
    assert "rival" not in pacs.read_objects(shown[0].StudyInstanceUID, "SR")[0].to_json()

    run_command("export", "--data-dir", tmp_path / "node", "--output", tmp_path / "scores.csv")
    table = read_table(tmp_path / "scores.csv")
    rows = zip(*(table.columns[name] for name in ("patient_id", "model", "version", "status", "shown")), strict=True)
    assert sorted(rows) == [
        (silent[0].PatientID, "rival", "2", "scored", "no"),
        (silent[0].PatientID, "tiny", "2", "scored", "no"),
        (shown[0].PatientID, "rival", "1", "scored", "no"),
        (shown[0].PatientID, "tiny", "1", "scored", "yes"),
    ]
