import shutil
from pathlib import Path

import pytest

from dicom_ai import DicomAiError, run_audit, score
from dicom_ai.models.bundle import find_bundle, install_bundle, update_manifest
from dicom_ai.models.manifest import Origin, find_seen_patients, hash_patients
from dicom_ai.phantom import make_study


def test_find_seen_patients_matches_ids_reformatted_by_spreadsheet():
    seen = hash_patients("trained", ["00123", "Ab7", "456"])
    assert find_seen_patients(seen, ["123", "AB7", "456.0", "4560", "1230"]) == {"123", "AB7", "456.0"}


def test_hash_patients_stores_no_plaintext_id_and_uses_new_salt():
    first, second = (hash_patients("tuned", ["Phantom-01"]) for _ in range(2))
    assert "Phantom-01" not in first.model_dump_json()
    assert first.hashes != second.hashes


@pytest.fixture
def calibrated(tiny_model, tmp_path):
    bundle = find_bundle(shutil.copytree(tiny_model, tmp_path / "model"))
    return update_manifest(bundle, bundle.manifest.model_copy(update={"seen": (hash_patients("calibrated", ["7"]),)}))


def read_world_readable_files(directory):
    return b"".join(file.read_bytes() for file in directory.iterdir() if file.stat().st_mode & 0o044)


def test_world_readable_files_contain_no_salt(calibrated):
    (seen,) = find_bundle(calibrated.directory).manifest.seen
    assert find_seen_patients(seen, ["7", "8"]) == {"7"}
    assert seen.salt.encode() not in read_world_readable_files(calibrated.directory)
    assert b"calibrated" in read_world_readable_files(
        calibrated.directory
    )  # so a node that runs as another user can read it


def test_update_manifest_moves_format_1_salt_to_private_file(tmp_path):
    old = find_bundle(shutil.copytree(Path(__file__).parents[1] / "formats" / "bundle-1", tmp_path / "old"))
    update_manifest(old, old.manifest)
    assert find_bundle(old.directory).manifest == old.manifest
    assert old.manifest.seen[0].salt.encode() not in read_world_readable_files(old.directory)


@pytest.mark.parametrize(
    "damage_file", [Path.unlink, lambda file: file.write_bytes(b"\xff")], ids=["missing", "damaged"]
)
def test_model_scores_but_audit_fails_when_salt_is_unavailable(calibrated, damage_file):
    damage_file(calibrated.directory / calibrated.manifest.seen[0].salt_file)
    (row,) = score(make_study(0).datasets, calibrated.directory)
    assert row["status"] == "scored"
    rows = [row | {"study_instance_uid": str(i), "patient_id": str(i), "cancer": i % 2} for i in range(9)]
    with pytest.raises(DicomAiError, match=r"calibrated-\w+\.salt in its directory"):
        run_audit(rows, model=calibrated.directory)


def test_update_manifest_keeps_unread_salt_and_deletes_unused_salt(calibrated):
    (seen,) = calibrated.manifest.seen
    as_another_user = calibrated.manifest.model_copy(update={"seen": (seen.model_copy(update={"salt": None}),)})
    update_manifest(calibrated, as_another_user)
    assert find_bundle(calibrated.directory).manifest.seen == (seen,)
    update_manifest(calibrated, calibrated.manifest.model_copy(update={"seen": ()}))
    assert not list(calibrated.directory.glob("*.salt"))


def test_reinstalling_published_model_keeps_salts_private(calibrated):
    as_fetched = calibrated.manifest.model_copy(update={"name": "nyu2", "origin": Origin.NYU, "seen": ()})
    first = install_bundle(as_fetched, calibrated.read_weights())
    update_manifest(first, first.manifest.model_copy(update={"seen": calibrated.manifest.seen}))
    install_bundle(as_fetched, calibrated.read_weights())
    (seen,) = find_bundle("nyu2").manifest.seen
    assert find_seen_patients(seen, ["7"]) == {"7"} and seen.salt.encode() not in read_world_readable_files(
        first.directory
    )
