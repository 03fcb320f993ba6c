"""Status summaries of studies and destinations, for the page and `status`. This module has no heavy imports."""

import time
from dataclasses import dataclass
from enum import StrEnum

from dicom_ai.plurals import pluralize
from scp.database.queries import format_time
from scp.database.rows import AnalysisRecord, DestinationRecord, StudyGroup, StudyRecord, get_study_group
from scp.database.schema import Outcome, Stage
from scp.errors import PeerCause

STALL_THRESHOLD_S = 10  # a destination is shown as not answering once a delivery takes longer than this
NOT_ASSESSED_LABEL = "not assessed"  # replaces the malignant score of a model that has no such output

_NOT_ASSESSED_VERDICT = "not-assessed"  # VerdictStatus.NOT_ASSESSED, whose module imports NumPy and pydicom
_NOT_ASSESSED_NOTICE = "Malignancy was not assessed. This does not mean that the study is normal."


class Severity(StrEnum):
    """The severity of a status. The values are CSS classes in the page's style sheet, and metric labels."""

    GOOD = "good"
    NEUTRAL = "neutral"
    WARNING = "warning"
    BAD = "bad"


@dataclass(frozen=True)
class Summary:
    """A status as a short `title`, with an explanation in `detail`."""

    title: str
    severity: Severity
    detail: str = ""


_GROUP_SUMMARIES = {
    StudyGroup.WAITING: Summary("Waiting", Severity.NEUTRAL),
    StudyGroup.ANALYSING: Summary("Being analysed", Severity.NEUTRAL),
    StudyGroup.HELD: Summary("Analysed, and held", Severity.NEUTRAL),
    StudyGroup.DELIVERING: Summary("Not yet delivered", Severity.NEUTRAL),
    StudyGroup.DELIVERED: Summary("Scored and delivered", Severity.GOOD),
    StudyGroup.SILENT: Summary("Scored silently", Severity.NEUTRAL, "Its results are on record, and are sent nowhere."),
    StudyGroup.PARTIAL: Summary(
        "Only partly analysed", Severity.WARNING, "It was scored from fewer than the four views."
    ),
    StudyGroup.NOT_ANALYSED: Summary("Not analysed", Severity.WARNING),
    StudyGroup.NO_USABLE_IMAGE: Summary("No usable image", Severity.WARNING),
    StudyGroup.WITHDRAWN: Summary("Result withdrawn", Severity.WARNING),
    StudyGroup.PASSED_OVER: Summary("Passed over", Severity.NEUTRAL),
    StudyGroup.FAILED: Summary("Failed", Severity.BAD),
    StudyGroup.IGNORED: Summary("Ignored", Severity.NEUTRAL),
}
# These replace the entries above for a study whose results have other outputs, but no malignant score.
_NOT_ASSESSED_SUMMARIES = {
    StudyGroup.DELIVERED: Summary("Delivered, with no malignant score", Severity.NEUTRAL, _NOT_ASSESSED_NOTICE),
    StudyGroup.SILENT: Summary("Analysed silently, with no malignant score", Severity.NEUTRAL, _NOT_ASSESSED_NOTICE),
    StudyGroup.PARTIAL: Summary(
        "Only partly analysed", Severity.WARNING, f"It has fewer than the four views. {_NOT_ASSESSED_NOTICE}"
    ),
}


def get_group_severity(group: StudyGroup) -> Severity:
    """Return the severity of the studies in `group`. Only a fully scored and delivered study is good."""
    return _GROUP_SUMMARIES[group].severity


def summarize_study(study: StudyRecord) -> Summary:
    """Return the status of `study`, with the reason for its result or for the lack of one."""
    group = get_study_group(study.stage, study.outcome)
    group_summary = _GROUP_SUMMARIES[group]
    if _has_only_other_outputs(study):
        group_summary = _NOT_ASSESSED_SUMMARIES.get(group, group_summary)
    sentences = [group_summary.detail, format_reason(study)]
    if study.waiting_for:
        deadline = f" until {format_time(study.waiting_until)}, and then goes on" if study.waiting_until else ""
        sentences.insert(0, f"It waits for {study.waiting_for}{deadline}.")
    if study.stage is Stage.RECORDED and study.outcome not in (Outcome.SCORED, Outcome.PASSED_OVER):
        sentences.append("Nothing was sent.")
    is_delivery_delayed = study.stage is Stage.DELIVERING and study.reason
    severity = Severity.WARNING if is_delivery_delayed else group_summary.severity
    return Summary(group_summary.title, severity, " ".join(filter(None, sentences)))


def is_not_assessed(analysis: AnalysisRecord) -> bool:
    """Return whether the model of `analysis` analysed the exam for other outputs, and has no malignant score."""
    return analysis.row.get("verdict") == _NOT_ASSESSED_VERDICT


def _has_only_other_outputs(study: StudyRecord) -> bool:
    """Return whether the results of `study` have outputs, but no malignant score.

    If any result is shown, the silent ones are ignored, because no reader has received their scores.
    """
    current_analyses = [analysis for analysis in study.analyses if analysis.is_current_result]
    analyses = [analysis for analysis in current_analyses if analysis.shown] or current_analyses
    has_malignant_score = any(isinstance(analysis.row.get("malignant"), float | int) for analysis in analyses)
    return any(map(is_not_assessed, analyses)) and not has_malignant_score


def format_reason(study: StudyRecord) -> str:
    """Return the stored reason of `study` as a sentence, without its outcome prefix."""
    reason = (study.reason or "").removeprefix(f"{Outcome.NOT_ANALYSED}: ").removeprefix(f"{study.outcome}: ")
    return format_sentence(reason)


def get_stall_start(destination: DestinationRecord, sending_since: float | None) -> float | None:
    """Return the time since which deliveries to `destination` have been failing or hanging, or None if they are not.

    `sending_since` is the start time of the delivery in progress, if there is one.
    """
    if destination.waiting and destination.failing_since:
        return destination.failing_since
    return sending_since if sending_since and time.time() - sending_since > STALL_THRESHOLD_S else None


def summarize_destination(destination: DestinationRecord, sending_since: float | None) -> Summary:
    """Return the status of `destination`, which is bad if it is stalled. See `get_stall_start` for `sending_since`."""
    last_error = format_sentence(destination.last_error or "")
    if stall_start := get_stall_start(destination, sending_since):
        backlog = f"{pluralize(destination.waiting, 'result waits', 'results wait')}, and nothing is lost."
        if not destination.failing_since:
            return Summary(f"Not answering since {format_time(stall_start)}", Severity.BAD, backlog)
        state = "Down" if destination.cause in (PeerCause.UNREACHABLE, None) else "Taking no results"
        retry_at = destination.next_at or 0
        retry = f"The next try is at {format_time(retry_at)}." if retry_at > time.time() else "The next try is due now."
        return Summary(f"{state} since {format_time(stall_start)}", Severity.BAD, f"{last_error} {backlog} {retry}")
    if last_error:
        return Summary(f"Last try failed at {format_time(destination.tried_at)}", Severity.WARNING, last_error)
    if destination.waiting:
        return Summary("Sending", Severity.NEUTRAL)
    if destination.delivered_at:
        return Summary("Up to date", Severity.GOOD)
    return Summary("Nothing sent yet", Severity.NEUTRAL)


def format_sentence(text: str) -> str:
    """Return `text` with a full stop, capitalised unless it starts with an identifier such as "pacs:"."""
    if not text:
        return ""
    starts_with_identifier = not text.split()[0].isalpha()
    return (text if starts_with_identifier else text[0].upper() + text[1:]).rstrip(".") + "."


def format_duration(seconds: float) -> str:
    """Return `seconds` in seconds, minutes or hours, whichever is the most readable."""
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def format_time_zone() -> str:
    """Return the local time zone, in which all times are displayed, such as "CET (UTC+01:00)"."""
    name, offset = time.strftime("%Z"), time.strftime("%z")
    return name if name == "UTC" else f"{name} (UTC{offset[:3]}:{offset[3:]})"
