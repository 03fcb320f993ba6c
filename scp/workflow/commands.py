"""The operator's commands: retry, discard, withdraw, release and export."""

import getpass
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from dicom_ai.errors import DicomAiError
from dicom_ai.tables.writing import write_csv
from scp import disk
from scp.database import Database, migrated_rows
from scp.database.queries import RecordReader
from scp.database.rows import ImageRow, StudyRecord
from scp.database.schema import EventKind, Redo, Stage, WithdrawalCause
from scp.workflow import State
from scp.workflow.export_table import build_export_row, check_overwrite, list_export_columns
from scp.workflow.scheduling import enqueue_study, find_missing_images, set_visibility, update_stage
from scp.workflow.withdrawal import withdraw_images


def resolve_studies(records: RecordReader, identifier: str) -> list[StudyRecord]:
    """Return the studies that `records.find_studies` finds for `identifier`. Raise DicomAiError if there is none."""
    studies = records.find_studies(identifier)
    if not studies:
        raise DicomAiError(
            f"The node has no study {identifier}. Give its accession number, patient id or UID, or its number as '#12'."
        )
    return studies


def record_command(state: State, study_id: int | None, command: str) -> None:
    """Record that the current user ran `command`, which must omit any argument that may identify a patient."""
    try:
        user = getpass.getuser()
    except KeyError, OSError:  # a container's user may have no name
        user = "a user with no name"
    state.add_event(study_id, EventKind.COMMAND, f"{user} ran {command}")


def get_last_arrival_before_downtime(state: State) -> float:
    """Return when the node of `state` last received an image before its downtime, or else when the downtime ended."""
    downtime_end = (
        state.db.events.get_last_start_time() if disk.is_directory_locked(state.db.data_dir) else state.get_time()
    )
    return state.db.studies.get_last_arrival_time(before=downtime_end) or downtime_end


class OperatorCommands:
    """The commands that change studies. Each is one transaction, and is recorded with the name of its user.

    `RecordReader.find_studies` describes the identifiers.
    """

    def __init__(self, state: State) -> None:
        self._state, self._db, self._records = state, state.db, RecordReader(state.db)

    def retry_studies(self, identifiers: Sequence[str]) -> int:
        """Requeue the studies in `identifiers`, or else all failed ones, reset every backoff, and return the count."""
        state, db = self._state, self._db
        with state.transaction():
            studies = self._resolve_all(identifiers) if identifiers else self._records.list_studies(-1, Stage.FAILED)
            for study in studies:
                has_files = bool(db.files.list_for_study(study.id))
                if identifiers and not has_files and study.stage is not Stage.FAILED and not state.settings.pacs:
                    raise DicomAiError(f"The images of study {study.id} have been deleted. Send the study again.")
                record_command(state, study.id, "retry")
                db.files.update_rows({"study": study.id}, damaged=False)  # the files may have been restored
                db.deliveries.requeue_failed(study.id)
                redo = Redo.RESEND if study.stage is Stage.DELIVERED else Redo.ANALYSE
                enqueue_study(state, study.id, changed=True, redo=redo, immediately=True)
            if not studies:
                record_command(state, None, "retry")
            db.deliveries.reset_backoff()
            db.studies.reset_pacs_query_delays()
        return len(studies)

    def discard_studies(self, identifiers: Sequence[str]) -> int:
        """Stop processing the failed studies in `identifiers`, delete their files, and return their count."""
        state, db = self._state, self._db
        with state.transaction():
            studies = self._resolve_all(identifiers)
            for study in studies:
                if study.stage is not Stage.FAILED:
                    raise DicomAiError(f"Study {study.id} is {study.stage}. Only a failed one can be discarded.")
                record_command(state, study.id, "discard")
                db.deliveries.cancel_undelivered(db.deliveries.list_for_study(study.id))
                db.tasks.delete_rows(study.id)
                # The input of a current analysis stays current, so that one resent image cannot replace that analysis.
                current_analyses = [analysis for analysis in study.analyses if analysis.is_current]
                used_ids = {image_id for analysis in current_analyses for image_id in analysis.used_image_ids}
                unused_images = [image for image in db.images.list_current(study.id) if image.id not in used_ids]
                withdraw_images(state, study.id, unused_images, WithdrawalCause.DISCARDED)
                state.trash_files(db.files.list_for_study(study.id))
                db.studies.update_row(study.id, discarded=study.reason or "failed")
                update_stage(state, study.id)
        return len(studies)

    def withdraw_objects(self, identifiers: Sequence[str]) -> dict[int, int]:
        """Permanently withdraw the images or whole studies in `identifiers`, and return the image count by study id."""
        counts: dict[int, int] = {}
        with self._state.transaction():
            for identifier in identifiers:
                study_id, images = self._resolve_images(identifier.strip())
                record_command(self._state, study_id, "withdraw")
                withdraw_images(self._state, study_id, images, WithdrawalCause.OPERATOR)
                enqueue_study(self._state, study_id, changed=True, immediately=True)
                counts[study_id] = counts.get(study_id, 0) + len(images)
        return counts

    def select_models_to_release(self, model: str | None) -> list[str]:
        """Return `model`, or else the shown models. Releasing a silent model unblinds it, so that needs its name."""
        silent_by_model = self._db.models.get_silent_flags()
        model_names = ", ".join(silent_by_model)
        if model and model not in silent_by_model:
            raise DicomAiError(f"The node does not run a model {model}. It has {model_names}.")
        selected_models = [model] if model else [name for name, silent in silent_by_model.items() if not silent]
        if not selected_models:
            raise DicomAiError(f"The node shows no model. Name the one to release with `model`: {model_names}.")
        return selected_models

    def find_silent_studies(self, model: str | None = None) -> list[StudyRecord]:
        """Return the studies with a silent result that `release_studies` would send for `model`."""
        models = self.select_models_to_release(model)
        studies = map(self._records.get_study, self._db.models.list_ever_silent_studies())
        return [study for study in studies if study and self._filter_silent_models(study, models)]

    def release_studies(self, studies: Sequence[StudyRecord], model: str | None = None) -> tuple[int, int]:
        """Send the silent results of `model`, or else of the shown models, for `studies`.

        Return the number of released studies and the number that lack images. Result objects are created from the
        images, so a study whose files are deleted stays silent unless a PACS is configured.
        """
        state, released_count, missing_images_count = self._state, 0, 0
        with state.transaction():
            models = self.select_models_to_release(model)
            for study in studies:
                if not (silent_models := self._filter_silent_models(study, models)):
                    continue
                if find_missing_images(state, study.id) and not state.settings.pacs:
                    missing_images_count += 1
                    continue
                record_command(state, study.id, "release")
                for name in silent_models:
                    set_visibility(state, study.id, name, shown=True, released=True, reason="they were released")
                enqueue_study(state, study.id, changed=False, immediately=self._db.studies.get_row(study.id).quiet)
                released_count += 1
        return released_count, missing_images_count

    def _filter_silent_models(self, study: StudyRecord, models: Sequence[str]) -> list[str]:
        """Return those of `models` whose existing or future result for `study` is silent."""
        models_without_result = {analysis.model for analysis in study.analyses if not analysis.is_current_result}
        silent_models = [name for name, row in self._db.models.get_visibility(study.id).items() if not row.shown]
        return [name for name in silent_models if name in models and name not in models_without_result]

    def _resolve_all(self, identifiers: Collection[str]) -> list[StudyRecord]:
        studies = [study for identifier in identifiers for study in resolve_studies(self._records, identifier)]
        return list({study.id: study for study in studies}.values())

    def _resolve_images(self, identifier: str) -> tuple[int, list[ImageRow]]:
        """Return the one study that `identifier` refers to, and the image with that UID or else all of its images."""
        if images := self._db.images.find_by_uid(identifier):
            if (study_count := len({image.study for image in images})) > 1:
                raise DicomAiError(
                    f"The image {identifier} is in {study_count} studies. Withdraw one of those as a whole."
                )
            return images[0].study, images
        if identifier and self._db.images.has_uid(identifier):
            raise DicomAiError(f"The image {identifier} has been withdrawn already.")
        if self._db.analyses.has_result_uid(identifier):
            raise DicomAiError(f"{identifier} is a result. To withdraw it, name its study or one of its images.")
        studies = resolve_studies(self._records, identifier)
        if len(studies) > 1:
            study_ids = ", ".join(f"'#{study.id}'" for study in studies)
            raise DicomAiError(f"{identifier} fits {len(studies)} studies. Name the one that you mean: {study_ids}.")
        return studies[0].id, self._db.images.list_current(studies[0].id)


def export_scores(database: Database, output: Path, *, all_versions: bool = False) -> int:
    """Write the current result of each study and model, or `all_versions`, to `output`, and return the row count."""
    records, row_count = RecordReader(database), 0

    def iter_rows() -> Iterator[dict[str, Any]]:
        nonlocal row_count
        for analysis in records.iter_analyses():
            if not migrated_rows.is_overwritten(analysis) and (analysis.is_current_result or all_versions):
                row_count += 1
                yield build_export_row(analysis)

    with database.read_transaction():  # otherwise a result that is replaced meanwhile would appear with its successor
        columns = list_export_columns(records, all_versions=all_versions)
        check_overwrite(records, output, columns)
        write_csv(output, columns, iter_rows())
    return row_count
