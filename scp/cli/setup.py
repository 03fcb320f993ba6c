"""The commands for setting up a node: `demo`, `init` and `check`."""

import shutil
import stat
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dicom_ai.cli.common import (
    DeviceOption,
    ModelOption,
    PrecisionOption,
    SettingsOption,
    console,
    error_console,
    format_error,
    print_table,
)
from dicom_ai.errors import DicomAiError
from dicom_ai.io.files import get_home_directory, write_atomic
from dicom_ai.settings.options import Device, Precision
from scp.cli.common import DataDirOverride, ModelOverride, load_node_settings

if TYPE_CHECKING:
    from dicom_ai.inference.writer import ScoreRow
    from scp.settings import NodeModel, NodeSettings

type _Check = Callable[[], object]  # raises on failure; a string that it returns is printed

_SIDES = ("left", "right")
_VERDICT_LABELS = {  # by the value of VerdictStatus
    "above": "ABOVE threshold",
    "below": "below threshold",
    "no-threshold": "no site threshold",
    "partial": "PARTIAL EXAM",
    "not-analysed": "NOT ANALYSED",
    "not-assessed": "MALIGNANCY NOT ASSESSED",
}


def show_demo(
    model: ModelOption = "phantom",
    output: Annotated[Path, typer.Option(file_okay=False, help="Where to leave the results.")] = Path("demo_results"),
    samples: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="A folder with NYU's sample pictures, in place of a download."),
    ] = None,
    precision: PrecisionOption = Precision.FAST,
    device: DeviceOption = Device.AUTO,
) -> None:
    """Send sample studies through a node, all on this machine.

    The results go to a stand-in archive. A phantom model gets three phantoms; any other gets NYU's sample exam 1.
    """
    from scp.demo import run_demo

    with error_console.status("Sending the samples to a node on loopback, and waiting for its results"):
        rows_by_directory = run_demo(model, output, precision, device, samples)
    print_table(
        ["study", *(f"{side}\nmalignant" for side in _SIDES), "verdict"],
        (
            [directory.name, *(_format_side_score(row, side) for side in _SIDES), _format_verdict(row)]
            for directory, row in rows_by_directory.items()
        ),
    )
    directory, row = next(iter(rows_by_directory.items()))
    console.print(f"\n{row['notice']}")
    console.print(
        f"The images, results and PNG previews are in {directory.parent}. Start with {directory / 'summary.png'}"
    )


def _format_side_score(row: ScoreRow, side: str) -> str:
    if row["verdict"] == "not-assessed":
        return "not assessed"
    score = row[f"{side}_malignant"]
    return "not analysed" if score is None else f"{score:.3f}"


def _format_verdict(row: ScoreRow) -> str:
    label = _VERDICT_LABELS[str(row["verdict"])]
    return f"{label}, rank {row['rank']} of 10" if row["rank"] else label


def write_settings_template(
    settings: Annotated[
        Path | None, typer.Option(dir_okay=False, help="The file to write. Default: settings.toml in DICOM_AI_HOME.")
    ] = None,
) -> None:
    """Write a settings file with a comment on each key."""
    path = settings or get_home_directory() / "settings.toml"
    if path.exists():
        raise DicomAiError(f"{path} exists already. Edit it, or name another file with --settings.")
    # The file is readable by its owner only, because it may later contain passwords.
    write_atomic(path, (files("scp") / "templates" / "settings.toml").read_bytes())
    console.print(f"Wrote {path}. Edit it, and then run 'dicom-ai-scp check'.")


def run_checks(model: ModelOverride = None, data_dir: DataDirOverride = None, settings: SettingsOption = None) -> None:
    """Test the settings, models, rules, disk and destinations. Nothing is stored in a destination."""
    from scp import logs

    logs.silence_library_logs()
    node_settings = load_node_settings(settings, model=model, data_dir=data_dir)
    checks = (
        _build_local_checks(node_settings)
        | _build_permission_checks(node_settings, settings or get_home_directory() / "settings.toml")
        | _build_network_checks(node_settings)
    )
    failure_count = 0
    for name, run_check in checks.items():
        try:
            detail = run_check()
            console.print(f"ok      {name}: {detail}" if isinstance(detail, str) else f"ok      {name}")
        except (DicomAiError, OSError) as error:
            console.print(f"FAILED  {name}: {format_error(error)}")
            failure_count += 1
    if failure_count:
        raise DicomAiError(f"{failure_count} of {len(checks)} checks failed.")


def _build_local_checks(settings: NodeSettings) -> dict[str, _Check]:
    checks: dict[str, _Check] = {
        **{f"model {entry.model}": partial(_check_model, settings, entry) for entry in settings.models},
        f"data directory {settings.data_dir}": partial(_check_disk, settings),
    }
    if settings.rules or settings.other_models:
        checks["model names and rules"] = partial(_check_rule_models, settings)
    return checks


def _build_permission_checks(settings: NodeSettings, settings_path: Path) -> dict[str, _Check]:
    """Return checks that other users can neither read a secret or a patient list, nor modify the settings."""
    has_inline_secret = any(secret.text for secret in settings.secret_sources)
    checks_by_path = {settings_path: _check_file_private if has_inline_secret else _check_file_write_protected}
    checks_by_path |= dict.fromkeys(settings.private_files, _check_file_private)
    return {f"permissions of {path}": partial(check, path) for path, check in checks_by_path.items() if path.exists()}


def _build_network_checks(settings: NodeSettings) -> dict[str, _Check]:
    from scp.delivery import probe_destination
    from scp.delivery.cstore import probe_peer
    from scp.network.associations import STUDY_ROOT_FIND, STUDY_ROOT_GET, STUDY_ROOT_MOVE, create_server_ssl_context

    checks: dict[str, _Check] = {}
    if settings.tls:
        checks["TLS files"] = partial(create_server_ssl_context, settings.tls)
    for destination in settings.destinations:
        checks[f"destination {destination.name}"] = partial(probe_destination, destination, settings.ae_title)
    if pacs := settings.pacs:
        service_classes = [STUDY_ROOT_FIND, STUDY_ROOT_MOVE if pacs.move_port else STUDY_ROOT_GET]
        checks[f"pulling from {pacs}"] = partial(probe_peer, pacs, pacs.own_ae_title, service_classes)
    return checks


def _check_model(settings: NodeSettings, entry: NodeModel) -> str:
    from dicom_ai.models.bundle import find_bundle
    from scp.workers.process import load_model

    caveat = find_bundle(entry.model).manifest.origin.caveat
    analyser, _ = load_model(settings.model_copy(update={"model": entry.model}), settings.device)
    detail = f"loads; its compute precision is {analyser.model.arithmetic}" + (f" ({caveat})" if caveat else "")
    return f"{detail}; it is silent" if entry.silent else detail


def _check_rule_models(settings: NodeSettings) -> None:
    from scp.workers.process import find_installed_models
    from scp.workflow.planning import validate_rules

    validate_rules(settings.rules, [model.name for model in find_installed_models(settings)])


def _check_disk(settings: NodeSettings) -> str:
    from scp.database.connection import prepare_data_directory

    prepare_data_directory(settings.data_dir)
    tempfile.TemporaryFile(dir=settings.data_dir).close()
    free_mb = shutil.disk_usage(settings.data_dir).free >> 20
    if free_mb < settings.limits.free_disk_mb:
        raise DicomAiError(f"{free_mb:,} MB is free, and limits.free_disk_mb is {settings.limits.free_disk_mb:,}")
    return f"{free_mb / 1024:,.1f} GB free"


def _check_file_private(path: Path) -> None:
    """Raise if `path` is world-readable or world-writable."""
    if path.stat().st_mode & (stat.S_IROTH | stat.S_IWOTH):
        raise DicomAiError(f"other users can read or change it. Run: chmod o-rw {path}")


def _check_file_write_protected(path: Path) -> None:
    """Raise if `path` is world-writable."""
    if path.stat().st_mode & stat.S_IWOTH:
        raise DicomAiError(f"other users can change it. Run: chmod o-w {path}")
