"""The commands that read a node's database, whether or not the node is running: `status`, `find` and `export`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from dicom_ai.cli.common import ScoresOutputOption, SettingsOption, console, print_table
from scp.cli.common import STUDY_HELP, DataDirOverride, format_node_options, open_node_state, replace_unprintable

if TYPE_CHECKING:
    from scp.database.queries import RecordReader
    from scp.database.rows import AnalysisRecord, DeliveryRecord, ImageRecord, StudyRecord
    from scp.status.alerts import Alert

_STUDY_ROW_FORMAT = "{:>7}  {:<19}  {:<19}  {:<16}  {}"
_NODE_EVENT_COUNT = 200


def print_status(
    limit: Annotated[int, typer.Option(min=0, max=10**6, help="How many recent and failed studies to list.")] = 10,
    data_dir: DataDirOverride = None,
    settings: SettingsOption = None,
) -> None:
    """Show what needs attention. Also shows the status page's link, the queue, the destinations and studies."""
    from scp.database.queries import RecordReader, load_unit_alarms
    from scp.database.schema import Stage
    from scp.disk import is_directory_locked
    from scp.status.alerts import RemediationGuide, collect_alerts
    from scp.status.server import read_page_url
    from scp.status.summaries import format_time_zone, summarize_destination

    with open_node_state(settings, data_dir) as state:
        records, node_settings = RecordReader(state.db), state.settings
        run_state = "running" if is_directory_locked(node_settings.data_dir) else "not running"
        console.print(f"The node in {node_settings.data_dir} is {run_state}. Times are in {format_time_zone()}.")
        if url := read_page_url(node_settings.data_dir):
            console.print(f"Status page: {url}")
        study_counts = [f"{count:,} {group}" for group, count in records.count_by_group().items() if count]
        console.print(f"Studies: {', '.join(study_counts) or 'none'}")
        destinations = records.list_destinations([destination.name for destination in node_settings.destinations])
        for destination in destinations:
            console.print(
                f"To {destination.name}: {destination.waiting:,} waiting, {destination.delivered:,} delivered, "
                f"{destination.failed:,} failed. {summarize_destination(destination, None).title}."
            )
        guide = RemediationGuide(format_node_options(settings, data_dir))
        for alert in collect_alerts(records, destinations, load_unit_alarms(node_settings.data_dir), guide):
            _print_alert(alert)
        for title, stage in (("Recent", None), ("Failed", Stage.FAILED)):
            if studies := records.list_studies(limit, stage):
                console.print(f"\n{title} studies")
                _print_study_list(studies)


def _print_alert(alert: Alert) -> None:
    console.print(f"\n{alert.title} {alert.detail}")
    for step in alert.steps:
        console.print(f"  {step.instruction}" + (f"\n      {step.command}" if step.command else ""))


def _print_study_list(studies: Sequence[StudyRecord]) -> None:
    from scp.database.queries import format_time
    from scp.status.summaries import summarize_study

    lines = [_STUDY_ROW_FORMAT.format("study", "last image", "delivered", "from", "result")]
    for study in studies:
        summary = summarize_study(study)
        delivery_time = format_time(study.finished_at) if study.turnaround_s is not None else ""
        cells = (f"#{study.id}", format_time(study.last_at), delivery_time, study.sender, summary.title)
        lines.append(_STUDY_ROW_FORMAT.format(*cells))
        lines += [f"{'':9}{detail}" for detail in (study.uid, summary.detail) if detail]
    console.print("\n".join(lines))


def print_history(
    name: Annotated[str | None, typer.Argument(metavar="STUDY", help=STUDY_HELP)] = None,
    data_dir: DataDirOverride = None,
    settings: SettingsOption = None,
) -> None:
    """Show a study's images, results and whole history. With none named, show the node's own history."""
    from scp.database.queries import RecordReader, format_time
    from scp.workflow.commands import resolve_studies

    with open_node_state(settings, data_dir) as state:
        records = RecordReader(state.db)
        if name is None:
            events = records.get_node_history(_NODE_EVENT_COUNT)
            print_table(["time", "event"], ([format_time(event.at), event.message] for event in reversed(events)))
        else:
            for study in resolve_studies(records, name):
                _print_study_details(records, study)


def _print_study_details(records: RecordReader, study: StudyRecord) -> None:
    from scp.database.queries import format_time

    console.print(f"Study {study.id}: {study.uid}")
    console.print(f"It is {study.stage}" + (f": {study.reason}" if study.reason else "."))
    if study.waiting_for:
        deadline = f", until {format_time(study.waiting_until)}" if study.waiting_until else ""
        console.print(f"It waits for {study.waiting_for}{deadline}.")
    tables: list[list[dict[str, str]]] = [
        list(map(_format_image_row, records.list_images(study.id))),
        list(map(_format_analysis_row, records.list_analyses(study.id))),
        list(map(_format_delivery_row, records.list_deliveries(study.id))),
        [{"time": format_time(event.at), "event": event.message} for event in records.get_study_history(study.id)],
    ]
    for rows in filter(None, tables):
        console.print()
        print_table(list(rows[0]), (list(map(replace_unprintable, row.values())) for row in rows))
    console.print()


def _format_image_row(image: ImageRecord) -> dict[str, str]:
    location = "in the spool" if image.in_spool else "not in the spool"
    return {
        "view": image.view or "",
        "object": image.sop_uid,
        "patient id": image.patient_id,
        "accession": image.accession_number,
        "now": f"withdrawn: {image.withdrawal_cause}" if image.withdrawal_cause else location,
    }


def _format_analysis_row(analysis: AnalysisRecord) -> dict[str, str]:
    return {
        "result": f"{analysis.model} v{analysis.version}",
        "patient id": analysis.patient_id,
        "outcome": analysis.outcome,
        "malignant": _format_score(analysis),
        "now": analysis.validity,
    }


def _format_score(analysis: AnalysisRecord) -> str:
    """Return the malignant score of `analysis`, or a placeholder if it has none or the score must not be displayed.

    The score of a silent result would unblind the study, and a partial exam's low score would be falsely reassuring.
    """
    from scp.database.schema import Outcome
    from scp.status.summaries import NOT_ASSESSED_LABEL, is_not_assessed

    if is_not_assessed(analysis):
        return NOT_ASSESSED_LABEL
    score = analysis.row.get("malignant")
    if score is None:
        return ""
    if not analysis.shown:
        return "not shown"
    if analysis.outcome is Outcome.PARTIAL and analysis.row.get("verdict") != "above":
        return "none for the exam"
    return f"{score:.3f}"


def _format_delivery_row(delivery: DeliveryRecord) -> dict[str, str]:
    return {
        "destination": delivery.destination,
        "of": f"{delivery.model} v{delivery.version}" + (", rejection note" if delivery.rejection else ""),
        "stage": delivery.stage,
        "tries": str(delivery.attempts),
        "trouble": ". It said: ".join(filter(None, [delivery.reason, delivery.comment])),
    }


def write_export(
    output: ScoresOutputOption,
    all_versions: Annotated[
        bool, typer.Option("--all-versions", help="Also the results that were replaced, withdrawn or passed over.")
    ] = False,
    data_dir: DataDirOverride = None,
    settings: SettingsOption = None,
) -> None:
    """Write each study's latest scores, ready for an audit. Every model is there, silent ones included."""
    from scp.workflow.commands import export_scores, record_command

    with open_node_state(settings, data_dir) as state:
        row_count = export_scores(state.db, output, all_versions=all_versions)
        with state.transaction():
            record_command(state, None, f"export, which wrote {row_count:,} rows")
    console.print(f"Wrote {output}")
