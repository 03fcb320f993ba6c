"""The commands that transfer studies to or from a peer: `send`, `pull` and `catch-up`."""

import time
from collections import Counter
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dicom_ai.cli.common import PathsArgument, SettingsOption, console, create_progress_bar, error_console
from dicom_ai.errors import DicomAiError
from scp.cli.common import DataDirOverride, load_node_settings, open_node_state, raise_as_usage_error
from scp.errors import DeliveryError, RejectedError, UnreachableError

if TYPE_CHECKING:
    from scp.settings import NodeSettings, Pacs

_DATE_FORMATS = ["%Y-%m-%d", "%Y%m%d"]
_DESTINATION_HELP = "A destination's name in the settings, AE@HOST:PORT, a DICOMweb URL, or ./FOLDER."


def send_studies(
    paths: PathsArgument,
    to: Annotated[str | None, typer.Option(help=f"{_DESTINATION_HELP} Default: the node on this machine.")] = None,
    ae_title: Annotated[str | None, typer.Option(help="The AE title to send as. Default: the node's.")] = None,
    settings: SettingsOption = None,
) -> None:
    """Send DICOM files, a study at a time."""
    from dicom_ai.mammogram.find import find_studies
    from scp import logs
    from scp.delivery import send_files

    logs.silence_library_logs()
    node_settings = load_node_settings(settings)
    with raise_as_usage_error():
        destination = node_settings.resolve_destination(to)
        calling_ae_title = node_settings.override_options(ae_title=ae_title).ae_title
    studies = find_studies(paths)
    failure_count = 0
    with create_progress_bar() as progress_bar:
        for study in progress_bar.track(studies, description="Sending"):
            try:
                send_files(study.files, destination, calling_ae_title)
            except RejectedError as error:  # a rejected study does not stop the others
                error_console.print(f"The study of {study.files[0]}: {error.format_with_comment()}")
                failure_count += 1
            except DeliveryError as error:
                raise DicomAiError(f"Cannot send to {destination.address}: {error.format_with_comment()}") from error
    if failure_count:
        raise DicomAiError(f"{failure_count} of {len(studies)} studies were not sent in full to {destination.address}.")
    if destination.hl7:
        console.print(f"Studies whose reports were sent to {destination.address}: {len(studies):,}")
    else:
        console.print(f"Files sent to {destination.address}: {sum(len(study.files) for study in studies):,}")


def pull_studies(
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder to fill. Studies in it are kept.")],
    accessions: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A list or table of accession numbers.")
    ] = None,
    since: Annotated[datetime | None, typer.Option(formats=_DATE_FORMATS, help="The first study date.")] = None,
    until: Annotated[
        datetime | None, typer.Option(formats=_DATE_FORMATS, help="The last study date. Default: today.")
    ] = None,
    modality: Annotated[str, typer.Option(help="With --since: what the studies must hold.")] = "MG",
    pacs: Annotated[str | None, typer.Option(metavar="AE@HOST:PORT", help="Default: [pacs] in the settings.")] = None,
    move_port: Annotated[int | None, typer.Option(help="Use C-MOVE to this port, in place of C-GET.")] = None,
    pause_s: Annotated[float, typer.Option(min=0, help="Seconds between studies, to spare the PACS.")] = 1,
    forward_to: Annotated[
        str | None, typer.Option(metavar="AE@HOST:PORT", help="Also send each study to a node, which returns results.")
    ] = None,
    settings: SettingsOption = None,
) -> None:
    """Fetch past studies from a PACS into a folder, for an audit. Run it again to go on where it stopped."""
    if bool(accessions) == bool(since) or (until and not since):
        raise typer.BadParameter("Give either --accessions, or --since with or without --until.")
    from scp import logs
    from scp.delivery import send_files
    from scp.network.query import build_date_queries, format_truncation_message, query_studies, read_accession_queries
    from scp.network.retrieve import StudyDownloader

    logs.configure_logging()
    node_settings = load_node_settings(settings)
    with raise_as_usage_error():
        source_pacs = _resolve_pacs(pacs, move_port, node_settings)
        forward_destination = node_settings.resolve_destination(forward_to) if forward_to else None
        last_date = until.date() if until else date.today()
        date_queries = build_date_queries(since.date(), last_date, modality.upper()) if since else []
    queries = read_accession_queries(accessions) if accessions else date_queries

    def forward_files(paths: list[Path]) -> None:
        if forward_destination and paths:
            send_files(paths, forward_destination, source_pacs.own_ae_title)

    downloader = StudyDownloader(source_pacs, node_settings, output)
    counts = Counter({"fetched": 0, "already there": 0, "failed": 0})
    with downloader.open_session(), create_progress_bar() as progress_bar:
        for query in progress_bar.track(queries, description="Pulling days" if since else "Pulling studies"):
            matches = query_studies(source_pacs, query)
            if not matches.is_complete:
                error_console.print(format_truncation_message(query))
                counts["truncated responses"] += 1
            elif accessions and not matches.uids:
                error_console.print(f"The PACS has no study with the accession number {query['AccessionNumber']}.")
                counts["not found"] += 1
            for study_uid in matches.uids:
                if downloader.get_study_directory(study_uid).exists():
                    counts["already there"] += 1
                    continue
                time.sleep(pause_s if counts["fetched"] or counts["failed"] else 0)
                try:
                    downloader.download_study(study_uid, forward_files)
                    counts["fetched"] += 1
                except UnreachableError:
                    raise
                except DicomAiError as error:
                    error_console.print(f"Study {study_uid!r}: {error}")
                    counts["failed"] += 1
    console.print(f"Studies in {output}: " + ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()))
    if counts["failed"]:
        raise DicomAiError("Not every study could be fetched. Run the same command to retry the failed ones.")
    if counts["truncated responses"]:
        raise DicomAiError("The PACS did not list every study, so some are missing.")


def _resolve_pacs(address: str | None, move_port: int | None, settings: NodeSettings) -> Pacs:
    """Return `settings.pacs`, overridden by `address` and `move_port` where they are set."""
    from scp.settings import parse_peer_address

    keys = dict(settings.pacs or {}) | (parse_peer_address(address) if address else {})
    if not keys:
        raise DicomAiError("Name the PACS with --pacs AE@HOST:PORT, or under [pacs] in the settings.")
    pacs = settings.override_options(pacs=keys | ({"move_port": move_port} if move_port else {})).pacs
    assert pacs
    return pacs


def queue_missed_studies(
    since: Annotated[
        datetime | None,
        typer.Option(
            formats=_DATE_FORMATS, help="The first study date. Default: the day before the node last stopped."
        ),
    ] = None,
    data_dir: DataDirOverride = None,
    settings: SettingsOption = None,
) -> None:
    """Fetch from the PACS what the node missed while it was down."""
    from scp import logs
    from scp.network.query import query_studies_since
    from scp.workflow.commands import get_last_arrival_before_downtime, record_command
    from scp.workflow.receiving import PacsSync

    logs.silence_library_logs()
    with open_node_state(settings, data_dir) as state:
        if not (pacs := state.settings.pacs):
            raise DicomAiError("Name the PACS under [pacs] in the settings, and restart the node.")
        since = since or datetime.fromtimestamp(get_last_arrival_before_downtime(state)) - timedelta(days=1)
        if since.date() > date.today():
            raise typer.BadParameter(f"{since:%Y-%m-%d} is in the future.", param_hint="--since")
        study_uids = query_studies_since(pacs, since)
        new_count = PacsSync(state).schedule_studies(study_uids, pacs.ae_title)
        with state.transaction():
            record_command(state, None, f"catch-up since {since:%Y-%m-%d}")
    console.print(
        f"Mammography studies in the PACS since {since:%Y-%m-%d}: {len(study_uids):,}, of which {new_count:,} are new."
    )
    console.print("The running node now retrieves the missing images. Run 'dicom-ai-scp status' to see its progress.")
