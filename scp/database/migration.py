"""Conversion of the database from format 1 to format 2.

Format 1 stored each study's latest score row, a reference to every result object, and the files until they expired.
migrated_rows.py has the rules for the rows that the conversion cannot complete.
"""

import json
import sqlite3
import time
from contextlib import suppress
from datetime import date
from typing import Any

from pydicom import Dataset, dcmread

from dicom_ai.analyser.analysis import VerdictStatus
from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.headers.parsing import read_header, translate_parse_errors
from reports.sources import copy_identity, encode_dataset, is_own_result
from reports.worklist import WorklistVerdict, read_measurements, read_verdict
from scp import disk
from scp.database.connection import Connection
from scp.database.rows import AnalysisRecord
from scp.database.schema import SCHEMA, UNRECORDED_STAGES, Cause, EventKind, Outcome, Stage
from scp.network.store_handler import parse_received_object
from scp.settings import RESULTS_DIRECTORY_NAME

_OLD_TABLES = ("deliveries", "files", "studies")
_OLD_INDEXES = ("studies_by_stage", "studies_by_arrival", "deliveries_by_stage", "deliveries_by_try")
_RELEASE = "0.1.0"
_QUIET_S = 60  # format 1 did not store quiet periods, so a longer gap between two images starts a new round
_UNKNOWN_MODEL = "unknown"
_CAUSES_BY_PREFIX = {
    "its earlier images": Cause.IMAGES_MISSING,
    "set aside": Cause.SET_ASIDE,
    "no destination": Cause.NO_DESTINATION,
}


def migrate_format_1(db: Connection) -> None:
    """Convert `db` to format 2 inside the caller's transaction, without changing any spool file.

    A study with no recorded result is analysed again, which is safe because none of its results had been sent.
    """
    for index in _OLD_INDEXES:
        db.execute(f"DROP INDEX {index}")
    for table in _OLD_TABLES:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    db.execute_script(SCHEMA)
    registered_names = set(db.fetch_column("SELECT name FROM old_files WHERE role != 'held'"))
    for study_id in db.fetch_column("SELECT id FROM old_studies ORDER BY id"):
        _migrate_study(db, db.fetch_all("SELECT * FROM old_studies WHERE id = ?", study_id)[0])
    _discard_unrecorded_results(db, registered_names)
    db.execute(
        "INSERT INTO destinations (name, tried_at, reason) "
        "SELECT destination, max(tried_at), reason FROM old_deliveries GROUP BY destination"
    )
    db.execute(
        "UPDATE destinations SET failing_since = CASE WHEN reason IS NOT NULL THEN tried_at END, delivered_at = "
        "(SELECT max(tried_at) FROM old_deliveries WHERE destination = name AND stage = 'delivered')"
    )
    for table in _OLD_TABLES:
        db.execute(f"DROP TABLE old_{table}")
    db.insert_row("events", at=time.time(), kind=EventKind.NODE, words="Brought the record from format 1 to format 2")


def _migrate_study(db: Connection, old_study: sqlite3.Row) -> None:
    study_id, row = old_study["id"], json.loads(old_study["scores"] or "{}")
    is_unrecorded = old_study["stage"] in UNRECORDED_STAGES
    reason = old_study["reason"] or ""
    discarded = reason.removeprefix("discarded (").removesuffix(")") if reason.startswith("discarded") else None
    outcome = _infer_outcome(row) if row else None
    unscored_reason = f"not analysed: {row['reason']}" if row.get("reason") and not is_unrecorded else None
    db.insert_row(
        "studies",
        id=study_id,
        uid=old_study["uid"],
        sender=old_study["sender"],
        study_date=row.get("study_date", ""),
        known_at=old_study["first_at"],
        stage=Stage.WAITING if is_unrecorded else old_study["stage"],
        quiet=not is_unrecorded,
        outcome=outcome,
        reason=reason or unscored_reason,
        cause=_infer_cause(old_study["failure"]) if old_study["failure"] else None,
        discarded=discarded,
        **{
            name: old_study[name] for name in ("first_at", "last_at", "start_at", "due_at", "finished_at", "analysis_s")
        },
    )
    files = db.fetch_all("SELECT * FROM old_files WHERE study = ? ORDER BY rowid", study_id)
    view_ids = _migrate_images(db, old_study, row, [file for file in files if file["role"] == "input"])
    db.execute(
        "UPDATE studies SET round = ifnull((SELECT max(round) FROM images WHERE study = ?1), 0) WHERE id = ?1", study_id
    )
    model = row.get("model", _UNKNOWN_MODEL)
    if row:
        db.insert_row(
            "visibility", study=study_id, model=model, at=old_study["first_at"], shown=True, reason="it was in state 1"
        )
        analysis_id = _migrate_analyses(
            db, old_study, row, view_ids, [file for file in files if file["role"] == "result"]
        )
        for delivery in db.fetch_all("SELECT * FROM old_deliveries WHERE study = ?", study_id):
            columns = {
                name: delivery[name] for name in ("destination", "stage", "attempts", "next_at", "tried_at", "reason")
            }
            db.insert_row(
                "deliveries",
                study=study_id,
                analysis=analysis_id,
                model=model,
                at=old_study["last_at"],
                begun=True,
                **columns,
            )
            if delivery["stage"] == Stage.DELIVERED:
                message = f"Delivered {model} to {delivery['destination']}"
                db.insert_row(
                    "events", study=study_id, at=delivery["tried_at"], kind=EventKind.DELIVERED, words=message
                )
    if old_study["stage"] == Stage.FAILED and old_study["failure"]:
        db.insert_row(
            "tasks",
            study=study_id,
            model=model,
            stage=Stage.FAILED,
            reason=old_study["failure"],
            cause=_infer_cause(old_study["failure"]),
        )
    elif is_unrecorded and row:  # the node adds a task for any other model when it starts
        db.insert_row("tasks", study=study_id, model=model, stage=Stage.WAITING)


def _migrate_images(db: Connection, old_study: sqlite3.Row, row: dict[str, str], files: list[sqlite3.Row]) -> list[int]:
    """Insert the study's images, and return the ids of its views, including placeholders."""
    shared_columns = {"study": old_study["id"], "round": 1, "at": old_study["first_at"]}
    identifiers = {"patient_id": row.get("patient_id", ""), "accession_number": row.get("accession_number", "")}
    fallback_columns = {"label": "", "mammography": old_study["mammography"], **identifiers}
    view_ids = []
    for view in json.loads(old_study["deleted_views"]) if old_study["history"] != "[]" else ():
        placeholder = {"sender": old_study["sender"], "sop_uid": "", "view": view, "decisive": True, "checksum": ""}
        view_ids.append(db.insert_row("images", **shared_columns, **fallback_columns, **placeholder))
    last_written_at = old_study["first_at"]
    for file in files:
        path = db.spool / file["name"]
        columns = fallback_columns | {"view": file["view"], "decisive": bool(file["view"])}
        with suppress(UnusableImageError):
            arrival = parse_received_object(path, read_header(path), file["sender"], None)
            columns |= {
                "label": arrival.header_hash,
                "mammography": arrival.is_mammography,
                "decisive": arrival.affects_result,
                "patient_id": arrival.patient_id,
                "accession_number": arrival.accession_number,
            }
            written_at = path.stat().st_mtime
            if written_at - last_written_at > _QUIET_S:
                shared_columns["round"] += 1
            shared_columns["at"], last_written_at = min(written_at, old_study["last_at"]), written_at
            if arrival.study_date and not row:
                priority = min(date.today(), date.fromisoformat(arrival.study_date)).toordinal()
                db.execute(
                    "UPDATE studies SET study_date = ?, priority = ? WHERE id = ?",
                    arrival.study_date,
                    priority,
                    old_study["id"],
                )
        checksum = disk.compute_checksum(path) or "lost"
        image_id = db.insert_row(
            "images", **shared_columns, **columns, sender=file["sender"], sop_uid=file["sop_uid"], checksum=checksum
        )
        db.insert_row("files", name=file["name"], study=old_study["id"], image=image_id, checksum=checksum)
        view_ids += [image_id] if file["view"] else []
    return view_ids


def _migrate_analyses(
    db: Connection, old_study: sqlite3.Row, row: dict[str, str], view_ids: list[int], files: list[sqlite3.Row]
) -> int:
    """Insert an analysis for each known version, and return the id of the last, the only one with a score row."""
    references = json.loads(old_study["history"])
    kinds_by_uid = {file["sop_uid"]: file["answers"] for file in files}
    versions = sorted({reference["version"] for reference in references}) or [1]
    if references and not row["patient_id"] and not row["accession_number"] and not files:
        versions.append(versions[-1] + 1)  # the row belongs to a later analysis with no known patient
    latest_references = [reference for reference in references if reference["version"] == versions[-1]]
    verdict, threshold = _read_verdict_and_threshold(
        row, _read_stored_report(db, old_study["uid"], latest_references, files)
    )
    is_finished = old_study["stage"] not in UNRECORDED_STAGES and not old_study["failure"]
    for version in versions:
        if version == versions[-1]:
            version_columns = {
                "at": old_study["last_at"],
                "used": json.dumps(view_ids),
                "identity": _read_identity(db, files),
                "threshold": threshold,
                "row": json.dumps(row | {"verdict": verdict}),
            }
        else:
            version_columns = {"at": old_study["first_at"], "used": "[]", "row": "{}"}
        analysis_id = db.insert_row(
            "analyses",
            study=old_study["id"],
            model=row["model"],
            version=version,
            outcome=_infer_outcome(row),
            patient_id=row["patient_id"],
            accession_number=row["accession_number"],
            software=_RELEASE,
            basis=None if is_finished else "",
            **version_columns,
        )
        for reference in (reference for reference in references if reference["version"] == version):
            sop_uid = reference["sop_instance_uid"]
            db.insert_row(
                "results",
                analysis=analysis_id,
                sop_uid=sop_uid,
                answers=kinds_by_uid.get(sop_uid, json.dumps([reference["kind"]])),
                **{name: reference[name] for name in ("kind", "sop_class_uid", "series_instance_uid")},
            )
    for file in files:
        checksum = disk.compute_checksum(db.spool / file["name"]) or "lost"
        columns = {"model": row["model"], "analysis": analysis_id, "answers": file["answers"], "checksum": checksum}
        db.insert_row("files", name=file["name"], study=old_study["id"], **columns)
    return analysis_id


def _read_stored_report(
    db: Connection, study_uid: str, references: list[dict[str, str]], files: list[sqlite3.Row]
) -> Dataset | None:
    """Return the report among `references`, if it is still in the spool or in the node's results directory."""
    for sop_uid in (reference["sop_instance_uid"] for reference in references if reference["kind"] == "report"):
        spool_paths = [db.spool / file["name"] for file in files if file["sop_uid"] == sop_uid]
        results_path = (
            db.data_dir / RESULTS_DIRECTORY_NAME / disk.to_safe_name(study_uid) / f"{disk.to_safe_name(sop_uid)}.dcm"
        )
        for path in (*spool_paths, results_path):
            with suppress(UnusableImageError), translate_parse_errors():
                return dcmread(path)
    return None


def _read_verdict_and_threshold(row: dict[str, Any], report: Dataset | None) -> tuple[str, float | None]:
    """Return the verdict and threshold, which format 1 stored only in `report`.

    Without the report they are left empty, because the model's threshold may have changed.
    """
    if row["status"] != "scored":
        return VerdictStatus.NOT_ANALYSED, None
    with suppress(UnusableImageError), translate_parse_errors():
        if report is None or (measurements := read_measurements(report)).score != row["malignant"]:
            return "", None
        if read_verdict(report) is WorklistVerdict.ABOVE:
            return VerdictStatus.ABOVE, measurements.threshold
        if _infer_outcome(row) is Outcome.PARTIAL:  # a format 1 report could say "below" for a partial exam
            return VerdictStatus.PARTIAL, measurements.threshold
        if measurements.threshold is None:
            return VerdictStatus.NO_THRESHOLD, None
        return VerdictStatus.BELOW, measurements.threshold
    return "", None


def _read_identity(db: Connection, results: list[sqlite3.Row]) -> bytes | None:
    for file in results:
        with suppress(UnusableImageError):
            return encode_dataset(copy_identity(read_header(db.spool / file["name"])))
    return None


def _discard_unrecorded_results(db: Connection, registered_names: set[str]) -> None:
    """Mark held or unrecorded result files for deletion. Unregistered images stay, for recovery to ingest."""
    for path in db.spool.glob("*.dcm"):
        if path.name not in registered_names:
            header = Dataset()
            with suppress(UnusableImageError):
                header = read_header(path)
            if is_own_result(header):
                db.insert_row("trash", name=path.name)


def _infer_outcome(row: dict[str, str]) -> Outcome:
    if row["status"] == "scored":
        return Outcome.SCORED if row["method"] == "four-view" else Outcome.PARTIAL
    return Outcome.NO_USABLE_IMAGE if row["reason"].startswith("no usable image") else Outcome.NOT_ANALYSED


def _infer_cause(failure: str) -> Cause:
    return next(
        (cause for prefix, cause in _CAUSES_BY_PREFIX.items() if failure.startswith(prefix)), Cause.UNCERTAIN_PATIENT
    )


def build_minimal_header(analysis: AnalysisRecord) -> Dataset:
    """Return the patient id, accession number and date of a migrated `analysis` that has no stored identity."""
    header = Dataset()
    header.PatientID, header.AccessionNumber = analysis.patient_and_accession
    header.StudyDate = analysis.row["study_date"].replace("-", "")
    return header
