"""Options, console output and error handling that the commands of `dicom-ai` and `dicom-ai-scp` share."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from dicom_ai import __version__
from dicom_ai.errors import DicomAiError, OptionError
from dicom_ai.labels.options import LabelOptions
from dicom_ai.settings.options import DEFAULT_MODEL, Device, Precision

# Markup is disabled so that user input, such as a path with brackets, is printed literally.
# Standard output is very wide so that table rows are never wrapped, and names and hashes never truncated.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, width=10_000)
error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

MODEL_HELP = "An installed model's name, or a bundle's folder."
PRECISION_HELP = "fp32 reproduces the published code; fast agrees with it within 0.02."
DEVICE_HELP = "auto takes a GPU if there is one."

PathsArgument = Annotated[
    list[Path], typer.Argument(metavar="PATH", exists=True, help="Image files, or directories to search for them.")
]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
ModelOption = Annotated[str, typer.Option("--model", help=MODEL_HELP)]
ModelsOption = Annotated[
    list[str] | None, typer.Option("--model", help=f"{MODEL_HELP} Repeat it for several. Default: {DEFAULT_MODEL}.")
]
PrecisionOption = Annotated[Precision, typer.Option("--precision", help=PRECISION_HELP)]
DeviceOption = Annotated[Device, typer.Option("--device", help=DEVICE_HELP)]
SettingsOption = Annotated[
    Path | None,
    typer.Option(
        "--settings", exists=True, dir_okay=False, help="The settings file. Default: settings.toml in DICOM_AI_HOME."
    ),
]
ImagesOption = Annotated[
    Path | None,
    typer.Option(
        "--images",
        exists=True,
        dir_okay=False,
        help="A table of each file's side, view and patient, for PNG and JPEG files or stripped headers.",
    ),
]
ClusterOption = Annotated[
    str | None, typer.Option("--cluster", metavar="ADDRESS", help="Share the work out on this Dask scheduler.")
]


def _validate_csv_path(path: Path) -> Path:
    if path.suffix.lower().startswith(".xls"):
        raise typer.BadParameter(f"{path} is a workbook name, but scores are written as CSV. End the name in .csv.")
    return path


ScoresOutputOption = Annotated[
    Path,
    typer.Option(
        "--output", dir_okay=False, callback=_validate_csv_path, help="The CSV file to write, with a row per study."
    ),
]


LABELS_HELP = "CSV or xlsx: a row per exam, breast, image or lesion. Repeatable."
LabelsOption = Annotated[list[Path] | None, typer.Option("--labels", exists=True, dir_okay=False, help=LABELS_HELP)]


def _define_column_option(flag: str, help_text: str) -> Any:
    return Annotated[str | None, typer.Option(flag, metavar="COLUMN", help=help_text)]


def _define_list_option(flag: str, metavar: str, help_text: str) -> Any:
    return Annotated[list[str] | None, typer.Option(flag, metavar=metavar, help=f"{help_text} Repeatable.")]


def _define_flag_option(flag: str, help_text: str) -> Any:
    return Annotated[bool, typer.Option(flag, help=help_text)]


_LABEL_OPTIONS = {  # keyed by the field of LabelOptions, in the order of `--help`
    "label": _define_column_option("--label", "The column that marks cancer."),
    "patient": _define_column_option("--patient", "The column of patient ids."),
    "side": _define_column_option("--side", "The column that names the breast."),
    "study": _define_column_option("--study", "The column that names the exam."),
    "exam_date": _define_column_option("--exam-date", "The column of the exams' dates."),
    "diagnosis_date": _define_column_option("--diagnosis-date", "The column of the dates of diagnosis."),
    "sheet": _define_list_option("--sheet", "NAME", "Read only this sheet of the labels, not every visible one."),
    "details": _define_list_option(
        "--details", "NAME", "A sheet or file among the labels that only describes the exams."
    ),
    "encoding": Annotated[str, typer.Option(metavar="NAME", help="Of labels in CSV, such as cp1252 or utf-16.")],
    "label_values": Annotated[
        list[str] | None,
        typer.Option(
            "--label-value",
            metavar="VALUES=MEANING",
            help="What the table's own labels mean, as in 0,1=malignant. "
            "Meanings: malignant, benign, normal, negative, unknown. Repeatable.",
        ),
    ],
    "terms": Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A table of your pathology terms: columns term and meaning."),
    ],
    "other_breast_normal": _define_flag_option(
        "--other-breast-normal", "Where one breast has a row, the other is normal."
    ),
    "unlisted_exams_normal": _define_flag_option("--unlisted-exams-normal", "An exam with no row is normal."),
    "unlisted_normal": _define_flag_option(
        "--unlisted-normal", "Both of these: the table lists every finding and little else."
    ),
    "outcome_months": Annotated[
        int, typer.Option(help="A cancer counts if it was diagnosed this soon after the exam.")
    ],
    "ignore_diagnosis_dates": _define_flag_option(
        "--ignore-diagnosis-dates", "Put each cancer on the exam that its row names."
    ),
    "screen_detected_days": Annotated[
        int | None, typer.Option(help="Unless the table says, a cancer diagnosed this soon was found by the screen.")
    ],
    "follow_up_months": Annotated[int, typer.Option(help="Leave out negatives that were followed for less than this.")],
    "follow_up_until": Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="The date up to which the labels hold every cancer.")
    ],
    "exclude": _define_list_option(
        "--exclude", "RULE", "Leave out exams by any column, as in implants=yes or 'age<50'."
    ),
    "one_exam_each": _define_flag_option("--one-exam-each", "Keep each patient's last exam, or her last with cancer."),
}


def add_label_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate `command`, replacing its `label_options` parameter with one CLI option per field of LabelOptions."""
    defaults = {field.name: None if field.default == () else field.default for field in fields(LabelOptions)}

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        label_arguments = {name: arguments.pop(name) for name in defaults}
        overrides: dict[str, Any] = {name: value for name, value in label_arguments.items() if value is not None}
        overrides |= {name: tuple(value) for name, value in overrides.items() if isinstance(value, list)}
        command(**arguments, label_options=LabelOptions(**overrides))

    parameters = [value for name, value in inspect.signature(command).parameters.items() if name != "label_options"]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=option)
        for name, option in _LABEL_OPTIONS.items()
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def create_app(summary: str) -> typer.Typer:
    """Return a top-level typer application with `summary` as its help text and a `--version` option."""
    app = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"]},
    )

    def show_version(is_requested: bool) -> None:
        if is_requested:
            console.print(f"dicom-ai {__version__}")
            raise typer.Exit

    @app.callback()
    def accept_global_options(
        version: Annotated[
            bool, typer.Option("--version", callback=show_version, is_eager=True, help="Show the version.")
        ] = False,
    ) -> None:
        pass

    return app


def run_app(app: typer.Typer) -> None:
    """Run `app`. Exit with 0 on success, 1 after printing an expected error, and 2 on a usage error."""
    try:
        app()
    except (DicomAiError, OSError) as error:
        error_console.print(f"Error: {format_error(error)}")
        sys.exit(2 if isinstance(error, OptionError) else 1)


def format_error(error: DicomAiError | OSError) -> str:
    """Return the message that a command prints for `error`."""
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}."
    return replace_keywords_with_flags(str(error))


def replace_keywords_with_flags(message: str) -> str:
    """Return `message` with each Python keyword in backticks replaced by the corresponding CLI flag."""
    return re.sub(r"`([a-z][a-z0-9_]*)`", lambda keyword: f"--{keyword[1].replace('_', '-')}", message)


def create_progress_bar() -> Progress:
    """Return a progress bar that shows the item count and the remaining time on standard error."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=error_console,
    )


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` under the headings `columns`, one line per row and without borders."""
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console.print(table)
