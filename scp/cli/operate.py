"""The commands that modify or back up a node's database. All except `restore` work while the node is running."""

from pathlib import Path
from typing import Annotated

import typer

from dicom_ai.cli.common import SettingsOption, console
from dicom_ai.errors import DicomAiError
from scp.cli.common import STUDY_HELP, DataDirOverride, load_node_settings, open_node_state, replace_unprintable

StudiesArgument = Annotated[list[str], typer.Argument(metavar="STUDY", help=STUDY_HELP)]
OptionalStudiesArgument = Annotated[list[str] | None, typer.Argument(metavar="STUDY", help=STUDY_HELP)]


def retry_studies(
    studies: OptionalStudiesArgument = None, data_dir: DataDirOverride = None, settings: SettingsOption = None
) -> None:
    """Analyse and deliver studies again. With none named, all that failed. Waiting deliveries are tried at once."""
    from scp.workflow.commands import OperatorCommands

    with open_node_state(settings, data_dir) as state:
        console.print(f"Studies put back in the queue: {OperatorCommands(state).retry_studies(studies or ())}")


def discard_studies(
    studies: StudiesArgument, data_dir: DataDirOverride = None, settings: SettingsOption = None
) -> None:
    """Give up on failed studies. The node's copy of their images is deleted."""
    from scp.workflow.commands import OperatorCommands

    with open_node_state(settings, data_dir) as state:
        console.print(f"Studies discarded: {OperatorCommands(state).discard_studies(studies)}")


def withdraw_objects(
    names: Annotated[
        list[str], typer.Argument(metavar="IMAGE_OR_STUDY", help=f"An image's SOP Instance UID. Or: {STUDY_HELP}")
    ],
    data_dir: DataDirOverride = None,
    settings: SettingsOption = None,
) -> None:
    """Withdraw images, or all of a study's, for good. Its results are made again without them, or withdrawn."""
    from scp.workflow.commands import OperatorCommands

    with open_node_state(settings, data_dir) as state:
        for study_id, object_count in OperatorCommands(state).withdraw_objects(names).items():
            console.print(f"Objects withdrawn from study {study_id}: {object_count}")
    console.print("The running node now corrects or withdraws the results at their destinations.")


def release_results(
    studies: OptionalStudiesArgument = None,
    release_all: Annotated[bool, typer.Option("--all", help="Release every silent result.")] = False,
    model: Annotated[
        str | None, typer.Option(help="Release this model's results. Default: those of the models that are now shown.")
    ] = None,
    data_dir: DataDirOverride = None,
    settings: SettingsOption = None,
) -> None:
    """Send results that were silent. Nothing else ever does."""
    if bool(studies) == release_all:
        raise typer.BadParameter("Name the studies, or give --all.")
    from scp.database.queries import RecordReader
    from scp.workflow.commands import OperatorCommands, resolve_studies

    with open_node_state(settings, data_dir) as state:
        operator = OperatorCommands(state)
        selected_studies = [study for name in studies or () for study in resolve_studies(RecordReader(state.db), name)]
        released_count, unavailable_count = operator.release_studies(
            selected_studies or operator.find_silent_studies(model), model
        )
        model_names = operator.select_models_to_release(model)
    console.print(f"Studies released: {released_count:,}, with the results of {', '.join(model_names)}")
    if unavailable_count:
        raise DicomAiError(
            f"Studies that stay silent, because their images have been deleted: {unavailable_count:,}. "
            "Send them again and repeat this command, or set [pacs] so that the node can retrieve them."
        )


def erase_patient(
    name: Annotated[str, typer.Argument(metavar="PATIENT", help=f"A patient id. Or one of her studies: {STUDY_HELP}")],
    is_confirmed: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    data_dir: DataDirOverride = None,
    settings: SettingsOption = None,
) -> None:
    """Remove all that the node holds of a patient. It cannot be undone."""
    from scp.workflow.erasure import erase_patient_data, resolve_patient

    with open_node_state(settings, data_dir) as state:
        patient_id, study_ids = resolve_patient(state.db, name)
        if not is_confirmed:
            typer.confirm(f"Erase {_describe_erasure(patient_id, study_ids)}?", abort=True)
        study_ids = erase_patient_data(state, patient_id, study_ids)
    console.print(f"Erased {_describe_erasure(patient_id, study_ids)}.")
    console.print("The patient's data is not erased from backups, exported tables or destinations.")


def _describe_erasure(patient_id: str, study_ids: list[int]) -> str:
    patient = replace_unprintable(patient_id) or "with no id"
    return f"the patient {patient} from the studies numbered {', '.join(map(str, study_ids))}"


def write_backup(
    output: Annotated[Path, typer.Option(file_okay=False, help="A new folder for the backup.")],
    data_dir: DataDirOverride = None,
    settings: SettingsOption = None,
) -> None:
    """Copy the record, with the images and results in the spool."""
    from scp.database.backup import create_backup
    from scp.workflow.commands import record_command

    with open_node_state(settings, data_dir) as state:
        file_count = create_backup(state.db, output)
        with state.transaction():
            record_command(state, None, "backup")
    console.print(f"Wrote {output}, with the database and {file_count:,} files. It contains patient details.")


def restore_backup(
    source: Annotated[Path, typer.Argument(metavar="BACKUP", exists=True, file_okay=False, help="What backup wrote.")],
    data_dir: DataDirOverride = None,
    settings: SettingsOption = None,
) -> None:
    """Put a backup into the data folder. The node must be stopped, and the folder have no record."""
    from scp.database.backup import restore_from_backup
    from scp.workflow.commands import record_command

    restore_from_backup(source, load_node_settings(settings, data_dir=data_dir).data_dir)
    with open_node_state(settings, data_dir) as state, state.transaction():
        record_command(state, None, "restore")
    console.print(
        "Restored. Repeat each erase, withdraw and release made since the backup, start the node, and run catch-up."
    )
