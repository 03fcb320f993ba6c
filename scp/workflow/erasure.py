"""Erasing a patient, which is the only operation that deletes from the append-only tables."""

import shutil
from collections.abc import Collection
from contextlib import suppress

from dicom_ai.errors import DicomAiError, UnusableImageError
from dicom_ai.mammogram.headers.attributes import get_text
from dicom_ai.mammogram.headers.parsing import read_header
from scp import disk
from scp.database import Database
from scp.database.connection import UNCLAIMED_DIRECTORY
from scp.database.queries import RecordReader
from scp.database.schema import FINISHED_STAGES, WithdrawalCause
from scp.settings import RESULTS_DIRECTORY_NAME
from scp.workflow import State
from scp.workflow.commands import record_command
from scp.workflow.scheduling import enqueue_study, get_patient_ids, update_stage
from scp.workflow.withdrawal import withdraw_images


def resolve_patient(db: Database, identifier: str) -> tuple[str, list[int]]:
    """Return the patient id that `identifier` refers to, and the ids of all studies that have ever had it."""
    identifier = identifier.strip()
    study_ids = [study.id for study in RecordReader(db).find_studies(identifier)]
    if not study_ids:
        raise DicomAiError(f"The node has no patient or study {identifier}. A study's number is given as '#12'.")
    if patient_study_ids := db.erasure.find_patient_studies(identifier):
        return identifier, patient_study_ids
    patient_ids = {patient_id for study_id in study_ids for patient_id in db.erasure.list_patient_ids(study_id)} - {""}
    if len(patient_ids) > 1:
        raise DicomAiError(f"{identifier} has been under {len(patient_ids)} patient ids. Name the one to erase.")
    if not patient_ids:
        return "", study_ids
    patient_id = patient_ids.pop()
    return patient_id, db.erasure.find_patient_studies(patient_id)


def erase_patient_data(state: State, patient_id: str, study_ids: list[int]) -> list[int]:
    """Erase `patient_id` from the database, the spool and the results directory, and return the affected study ids.

    A study in `study_ids` that now belongs to another patient is kept, without the images and analyses that have
    `patient_id`. A study that contained only this patient's pixels under another patient id is erased too.
    Opens its own transaction.
    """
    db = state.db
    with state.transaction(), db.erasure.allow_deletion():
        study_uids = [db.studies.get_row(study_id).uid for study_id in study_ids]
        owned_ids = [study_id for study_id in study_ids if _has_only_patient(db, study_id, patient_id)]
        misfiled_ids = _find_misfiled_studies(db, owned_ids)
        misfiled_uids = [db.studies.get_row(study_id).uid for study_id in misfiled_ids]
        _require_finished(db, misfiled_ids)
        affected_ids = sorted({*study_ids, *misfiled_ids})
        for study_id in affected_ids:
            if study_id in owned_ids or study_id in misfiled_ids:
                state.trash_files(db.files.list_for_study(study_id))
                db.erasure.delete_study(db.studies.get_row(study_id))
            else:
                _erase_from_study(state, study_id, patient_id)
        record_command(state, None, f"erase, for studies {', '.join(map(str, affected_ids))}")
    for study_uid in misfiled_uids:
        with suppress(FileNotFoundError):
            shutil.rmtree(db.data_dir / RESULTS_DIRECTORY_NAME / disk.to_safe_name(study_uid))
    _delete_patient_files(db, patient_id, study_uids)
    if not db.erasure.purge_deleted_data():
        raise DicomAiError(
            "The patient is erased, but another program is reading the database, so its write-ahead log still has old "
            "pages. End that program and restart the node, which empties the log."
        )
    return affected_ids


def _has_only_patient(db: Database, study_id: int, patient_id: str) -> bool:
    """Return whether the study has no patient other than `patient_id`.

    The current analyses take precedence over the images, because an image may be misfiled.
    """
    analyses = db.analyses.list_for_study(study_id)
    analysed_patient_ids = {analysis.patient_id for analysis in analyses if analysis.is_current} - {""}
    return (analysed_patient_ids or get_patient_ids(db.images.list_current(study_id))) <= {patient_id}


def _find_misfiled_studies(db: Database, owned_ids: Collection[int]) -> list[int]:
    """Return the studies whose views all moved to `owned_ids`, as when an archive corrects a patient under new UIDs."""
    digests = db.erasure.list_unmoved_digests(owned_ids)
    source_ids = db.erasure.find_move_sources(digests) - set(owned_ids)
    return [study_id for study_id in sorted(source_ids) if db.erasure.list_view_digests(study_id) <= digests]


def _require_finished(db: Database, misfiled_ids: Collection[int]) -> None:
    """Refuse to erase a misfiled study before its withdrawal is delivered: its result would stay at the destination."""
    for study_id in misfiled_ids:
        if db.studies.get_row(study_id).stage not in FINISHED_STAGES:
            raise DicomAiError(
                f"The patient's images were in study {study_id}, whose result has yet to be withdrawn from another "
                "patient's file. Nothing is erased. Try again when that study has finished, or discard it if it has "
                "failed."
            )


def _erase_from_study(state: State, study_id: int, patient_id: str) -> None:
    db = state.db
    patient_images = [image for image in db.images.list_current(study_id) if image.patient_id == patient_id]
    withdraw_images(state, study_id, patient_images, WithdrawalCause.OPERATOR)
    state.trash_files(db.erasure.list_patient_files(study_id, patient_id))
    db.erasure.delete_patient_rows(study_id, patient_id)
    has_current_analysis = any(analysis.is_current for analysis in db.analyses.list_for_study(study_id))
    if not has_current_analysis or db.tasks.list_for_study(study_id):
        enqueue_study(state, study_id, changed=True, immediately=True)
    update_stage(state, study_id)


def _delete_patient_files(db: Database, patient_id: str, study_uids: Collection[str]) -> None:
    result_directories = [
        db.data_dir / RESULTS_DIRECTORY_NAME / disk.to_safe_name(study_uid) for study_uid in study_uids
    ]
    for directory in (*result_directories, db.data_dir / UNCLAIMED_DIRECTORY):
        for path in directory.glob("*.dcm"):
            with suppress(UnusableImageError):
                header = read_header(path, ["PatientID", "StudyInstanceUID"])
                has_patient_id = get_text(header, "PatientID") == patient_id
                has_study_uid = get_text(header, "StudyInstanceUID") in study_uids  # decides if `patient_id` is empty
                if has_patient_id and (patient_id or has_study_uid):
                    path.unlink()
        with suppress(OSError):  # it may still contain another patient's files
            directory.rmdir()
