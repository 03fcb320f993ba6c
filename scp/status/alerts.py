"""The conditions that need an operator, and the remediation steps for each. This module has no heavy imports.

The status page, the `status` command and the metrics all report the same alerts.
"""

import shlex
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

from dicom_ai.plurals import pluralize
from scp.database.queries import RecordReader, format_time
from scp.database.rows import DestinationRecord, ImageRecord, StudyGroup, StudyRecord, UnitAlarm
from scp.database.schema import Cause, Outcome, Stage
from scp.errors import PeerCause
from scp.status.health import HealthIssue, HealthIssueKind
from scp.status.summaries import Severity, Summary, format_duration, format_reason, summarize_destination
from scp.workflow import SECONDS_PER_DAY

BACKLOG_THRESHOLD_S = 15 * 60
MIN_CONSECUTIVE_UNSCORED = 3  # a single unscored study, such as one with implants, is normal
_RECENT_STUDY_COUNT = 200  # the number of newest studies that are searched for consecutive unscored ones


@dataclass(frozen=True)
class RemediationStep:
    """An instruction for the operator, and the command that completes it, if there is one."""

    instruction: str
    command: str = ""


@dataclass(frozen=True)
class Alert:
    """A condition that needs an operator, with its remediation steps and a link to the page with details."""

    title: str
    severity: Severity
    detail: str
    steps: Sequence[RemediationStep]
    link: str = ""  # relative to the overview page


SEND_FOR_PRESENTATION = RemediationStep(
    "The model reads only processed 2D screening views. Have the scanner or PACS send the For Presentation images: "
    "a study is analysed as soon as they come."
)
SEND_ALL_VIEWS = RemediationStep(
    "Each study's own page says what it lacks. If those are views, have the scanner or PACS send all four: "
    "a study is analysed again as soon as they come."
)
SEND_REFUSED_AGAIN = RemediationStep(
    "The sender still has them. Mend the cause, or make room or change the limit, and have them sent again."
)
ASK_ABOUT_UNIT = RemediationStep(
    "Ask whether its software, its processing or its patients have changed. "
    "The researcher's guide in the manual says what to do then."
)
CLEAR_BACKLOG = RemediationStep(
    "Nothing is lost, and the queue drains by itself once fewer studies come. If it keeps growing, have old studies "
    "sent outside screening hours, run fewer models, or give the node more cores or a GPU."
)

_HEALTH_ISSUE_INSTRUCTIONS = {
    HealthIssueKind.DISK_FULL: (
        "Make room on the disk, or lower keep_days or limits.free_disk_mb and restart the node. Delete nothing in the "
        "data folder by hand. Then have the refused studies sent again. To see the free space, run"
    ),
    HealthIssueKind.MODEL_LOADING: "Studies wait meanwhile, and none is lost. If this lasts for minutes, run",
    HealthIssueKind.MODEL_FAILED: (
        "Its studies wait, and none is lost. Mend the cause, or take the model out of the settings, and restart the "
        "node. To try loading it, run"
    ),
    HealthIssueKind.ERROR: (
        "The node keeps trying, and goes on by itself once the cause is mended. To test its disk and settings, run"
    ),
}

# The instruction that precedes `retry`, for each failure cause that a retry can resolve.
_RETRY_INSTRUCTIONS: dict[str | None, str] = {
    Cause.SET_ASIDE: "Give the worker more memory or a higher limits.analysis_s, restart the node, and run",
    Cause.NO_DESTINATION: "Add the sender to a destination's senders in the settings, restart the node, and run",
    Cause.DESTINATION_GONE: "To send the results to the destinations that the settings now have, run",
    Cause.RESULTS_MISSING: "To make the results again, run",
    PeerCause.KIND_NOT_ACCEPTED: (
        "Have the destination accept that, or take it out of the destination's kinds and restart the node. Then run"
    ),
    PeerCause.OBJECT_REFUSED: "Once the cause has been mended at the destination, run",
}
_DESTINATION_INSTRUCTIONS: dict[str | None, str] = {
    PeerCause.NOT_ALLOWED: "Have it let this node in, or correct its AE title, password or token in the settings.",
    PeerCause.WRONG_SERVICE: "Correct its address in the settings, or have the proxy in between let this node through.",
    PeerCause.BUSY: "If this lasts, see its own log and free space.",
}
_UNREACHABLE_INSTRUCTION = "Start it, or correct its address or certificates in the settings."


@dataclass(frozen=True)
class RemediationGuide:
    """Builds remediation steps. Each command ends with `cli_options`, which select this node, so it runs as printed."""

    cli_options: Sequence[str] = ()

    @property
    def status_command(self) -> str:
        """The command that prints the status page's URL."""
        return self._format_command("status")

    def get_health_steps(self, kind: HealthIssueKind) -> list[RemediationStep]:
        """Return the steps for a health issue of this `kind`."""
        return [self._create_step(_HEALTH_ISSUE_INSTRUCTIONS[kind], "check")]

    def get_destination_steps(self, cause: str | None) -> list[RemediationStep]:
        """Return the steps for a destination whose deliveries fail with the transient `cause`."""
        instruction = _DESTINATION_INSTRUCTIONS.get(cause, _UNREACHABLE_INSTRUCTION)
        return [
            RemediationStep(f"{instruction} Changed settings need a restart."),
            self._create_step("Delivery then goes on by itself. To test the connection, run", "check"),
        ]

    def get_failure_steps(self, cause: str | None) -> list[RemediationStep]:
        """Return the steps for several studies that failed with the same `cause`."""
        if cause in _RETRY_INSTRUCTIONS:
            return [self._create_step(_RETRY_INSTRUCTIONS[cause], "retry")]
        return [RemediationStep("Each study's own page says what to do.")]

    def get_study_steps(self, study: StudyRecord, images: Sequence[ImageRecord]) -> list[RemediationStep]:
        """Return the steps for `study`, whose objects are `images`. The list is empty if no action is needed."""
        if study.stage is not Stage.FAILED:
            return [SEND_FOR_PRESENTATION] if study.outcome is Outcome.NO_USABLE_IMAGE else []
        study_name = f"#{study.id}"
        steps = []
        if study.cause == PeerCause.OBJECT_REFUSED:
            instruction = "For the destination's own words, which may name the patient, run"
            steps.append(self._create_step(instruction, "find", study_name))
        if study.cause in _RETRY_INSTRUCTIONS:
            steps.append(self._create_step(_RETRY_INSTRUCTIONS[study.cause], "retry", study_name))
        elif study.cause == Cause.UNCERTAIN_PATIENT:
            steps += self._get_patient_conflict_steps(
                study_name, [image for image in images if not image.withdrawal_cause]
            )
        else:
            instruction = "Have the PACS or scanner send the whole study again. It then goes on by itself."
            steps.append(RemediationStep(instruction))
        instruction = "Or give up on the study, and delete its images here, with"
        return [*steps, self._create_step(instruction, "discard", study_name)]

    def _get_patient_conflict_steps(self, study_name: str, images: Sequence[ImageRecord]) -> list[RemediationStep]:
        images_by_patient: dict[str, list[ImageRecord]] = defaultdict(list)
        for image in images:
            if image.patient_id:
                images_by_patient[image.patient_id].append(image)
        correction = "Correct that in the PACS, and send the study again. It then goes on by itself."
        if len(images_by_patient) < 2:
            conflict = "The patient id is the same throughout, but the name, birth date or issuer differs."
            return [RemediationStep(f"{conflict} {correction}")]
        steps = [
            RemediationStep(f"The patient id differs between its images. {correction}"),
            self._create_step("To see the ids, run", "find", study_name),
        ]
        for patient_images in images_by_patient.values():
            views = ", ".join(dict.fromkeys(image.view or "other objects" for image in patient_images))
            instruction = f"One id is on {views}. If that is the wrong patient, you can instead run"
            steps.append(self._create_step(instruction, "withdraw", *(image.sop_uid for image in patient_images)))
        return steps

    def _create_step(self, instruction: str, *arguments: str) -> RemediationStep:
        return RemediationStep(instruction, self._format_command(*arguments))

    def _format_command(self, *arguments: str) -> str:
        return shlex.join(["dicom-ai-scp", *arguments, *self.cli_options])


def collect_alerts(
    records: RecordReader,
    destinations: Sequence[DestinationRecord],
    unit_alarms: Sequence[UnitAlarm],
    guide: RemediationGuide,
    health_issues: Sequence[HealthIssue] = (),
    sending_since: Mapping[str, float] | None = None,
) -> list[Alert]:
    """Return the alerts for `records`, `destinations` and `unit_alarms`, most severe first, with steps from `guide`.

    Only a running node can supply `health_issues` and `sending_since`, which has the start time of each destination's
    delivery in progress.
    """
    return [
        *(Alert(issue.message, Severity.BAD, "", guide.get_health_steps(issue.kind)) for issue in health_issues),
        *_find_destination_alerts(destinations, sending_since or {}, guide),
        *_find_failure_alerts(records, guide),
        *_find_scanner_alerts(records),
        *_find_refusal_alerts(records),
        *_find_backlog_alerts(records),
        *map(_create_unit_alert, unit_alarms),
    ]


def summarize_alerts(alerts: Sequence[Alert]) -> Summary:
    """Return the page's headline for `alerts`, which are sorted by severity. It is good only if there are none."""
    if not alerts:
        return Summary("All is well", Severity.GOOD)
    return Summary(pluralize(len(alerts), "thing needs attention", "things need attention"), alerts[0].severity)


def _find_destination_alerts(
    destinations: Sequence[DestinationRecord], sending_since: Mapping[str, float], guide: RemediationGuide
) -> Iterator[Alert]:
    for destination in destinations:
        summary = summarize_destination(destination, sending_since.get(destination.name))
        if summary.severity is Severity.BAD:
            title = f"Destination {destination.name}: {summary.title}."
            yield Alert(title, Severity.BAD, summary.detail, guide.get_destination_steps(destination.cause))


def _find_failure_alerts(records: RecordReader, guide: RemediationGuide) -> Iterator[Alert]:
    for study_count, newest_study in records.summarize_failures():
        title, reason = pluralize(study_count, "study has failed.", "studies have failed."), format_reason(newest_study)
        if study_count == 1:
            detail, link = reason, f"studies/{newest_study.id}"
            steps = guide.get_study_steps(newest_study, records.list_images(newest_study.id))
        else:
            detail, link = f"The latest is #{newest_study.id}. {reason}", f"studies?show={StudyGroup.FAILED}"
            steps = guide.get_failure_steps(newest_study.cause)
        yield Alert(title, Severity.BAD, detail, steps, link)


def _find_scanner_alerts(records: RecordReader) -> Iterator[Alert]:
    """Yield an alert for each scanner whose latest studies were not scored.

    A scanner is identified by sender and device, because one PACS forwards the studies of many scanners.
    """
    studies_by_scanner: dict[tuple[str, str], list[StudyRecord]] = defaultdict(list)
    for study in records.list_studies(_RECENT_STUDY_COUNT):
        is_analysis_attempted = study.outcome not in (None, Outcome.PASSED_OVER, Outcome.WITHDRAWN)
        if is_analysis_attempted and not study.cause and study.last_at > time.time() - 7 * SECONDS_PER_DAY:
            studies_by_scanner[study.sender, study.scores.get("device", "")].append(study)
    for (sender, device), studies in studies_by_scanner.items():
        latest_studies = studies[:MIN_CONSECUTIVE_UNSCORED]
        outcomes = {study.outcome for study in latest_studies}
        scanner, link = f"{sender} ({device})" if device else sender, f"studies?{urlencode({'sender': sender})}"
        detail = f"The latest is #{latest_studies[0].id}. {format_reason(latest_studies[0])}"
        if outcomes == {Outcome.NO_USABLE_IMAGE}:
            yield Alert(f"{scanner} sends no usable image.", Severity.WARNING, detail, [SEND_FOR_PRESENTATION], link)
        elif Outcome.SCORED not in outcomes and len(latest_studies) == MIN_CONSECUTIVE_UNSCORED:
            title = f"None of the last {MIN_CONSECUTIVE_UNSCORED} studies from {scanner} was analysed in full."
            yield Alert(title, Severity.WARNING, detail, [SEND_ALL_VIEWS], link)


def _find_refusal_alerts(records: RecordReader) -> Iterator[Alert]:
    for refusal in records.list_refusals(1):
        if refusal.at > time.time() - SECONDS_PER_DAY:
            detail = f"The latest, from {refusal.sender} at {format_time(refusal.at)}: {refusal.reason}."
            title = "Objects were refused in the last 24 hours."
            yield Alert(title, Severity.WARNING, detail, [SEND_REFUSED_AGAIN], "refusals")


def _find_backlog_alerts(records: RecordReader) -> Iterator[Alert]:
    if (wait_s := records.get_longest_wait_s()) > BACKLOG_THRESHOLD_S:
        title = f"Analysis is {format_duration(wait_s)} behind."
        yield Alert(title, Severity.WARNING, "", [CLEAR_BACKLOG], f"studies?show={StudyGroup.WAITING}")


def _create_unit_alert(alarm: UnitAlarm) -> Alert:
    if alarm.shifted:
        title, detail = f"{alarm.unit} has shifted, so the threshold may not hold.", ""
    else:
        title = f"The images of {alarm.unit} have changed."
        detail = f"They show {alarm.input_changes}. Its scores have raised no alarm so far."
    return Alert(title, Severity.WARNING, detail, [ASK_ABOUT_UNIT], "#units")
