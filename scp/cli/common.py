"""The options that several commands share, and loading the settings and the database that they select."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dicom_ai.cli.common import DEVICE_HELP, MODEL_HELP, PRECISION_HELP, format_error
from dicom_ai.errors import DicomAiError
from dicom_ai.settings.options import DEFAULT_MODEL, Device, Precision
from reports.settings import DEFAULT_KINDS, ResultKind

if TYPE_CHECKING:
    from scp.settings import NodeSettings
    from scp.workflow import State

STUDY_HELP = "An accession number, a patient id, a UID, or a study's number on the node, as '#12'."
_DEFAULT_HELP = "Default: as in the settings, or else"

# Each of these options overrides a key of the settings file.
ModelOverride = Annotated[str | None, typer.Option("--model", help=f"{MODEL_HELP} {_DEFAULT_HELP} {DEFAULT_MODEL}.")]
PrecisionOverride = Annotated[
    Precision | None, typer.Option("--precision", help=f"{PRECISION_HELP} {_DEFAULT_HELP} fast.")
]
DeviceOverride = Annotated[Device | None, typer.Option("--device", help=f"{DEVICE_HELP} {_DEFAULT_HELP} auto.")]
DataDirOverride = Annotated[
    Path | None,
    typer.Option("--data-dir", file_okay=False, help=f"The node's folder. {_DEFAULT_HELP} node in DICOM_AI_HOME."),
]
ResultsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--results",
        metavar="KIND,...",
        help="Any of overlay, summary, report, cad, presentation-state and heatmaps. Default: the first three.",
    ),
]


def parse_result_kinds(results: list[str] | None) -> tuple[ResultKind, ...]:
    """Return the kinds named in `results`, separated by commas or spaces, or the default kinds if there are none."""
    names = ",".join(results or ()).lower().replace(",", " ").split()
    if unknown_names := [name for name in names if name not in tuple(ResultKind)]:
        message = f"'{unknown_names[0]}' is not one of {', '.join(ResultKind)}."
        raise typer.BadParameter(message, param_hint="--results")
    return tuple(map(ResultKind, names)) or DEFAULT_KINDS


def load_node_settings(settings_path: Path | None, **options: Any) -> NodeSettings:
    """Return the settings from `settings_path`, overridden by those `options` that are set."""
    from dicom_ai.settings.reading import load_settings
    from scp.settings import NodeSettings

    node_settings = load_settings(settings_path, NodeSettings)
    with raise_as_usage_error():
        return node_settings.override_options(**options)


@contextmanager
def open_node_state(settings_path: Path | None, data_dir: Path | None) -> Iterator[State]:
    """Open the database of the node that `settings_path` and `data_dir` select, and yield its state."""
    from scp.database import Database
    from scp.database.connection import translate_database_errors
    from scp.workflow import State

    node_settings = load_node_settings(settings_path, data_dir=data_dir)
    with closing(Database(node_settings.data_dir)) as database, translate_database_errors(node_settings.data_dir):
        yield State(database, node_settings)


def format_node_options(settings_path: Path | None, data_dir: Path | None) -> list[str]:
    """Return the arguments that pass `settings_path` and `data_dir`, as absolute paths, to another command."""
    paths = {"--settings": settings_path, "--data-dir": data_dir}
    return [argument for option, path in paths.items() if path for argument in (option, str(path.absolute()))]


@contextmanager
def raise_as_usage_error() -> Iterator[None]:
    """Convert a DicomAiError to a usage error, so that a bad option value exits with 2 whichever code detects it."""
    try:
        yield
    except DicomAiError as error:
        raise typer.BadParameter(format_error(error)) from error


def replace_unprintable(text: str) -> str:
    """Return `text` with "?" for each unprintable character, so that a header value cannot control the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
