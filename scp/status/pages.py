"""Rendering the status pages. No page contains patient details or the score of a study."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup
from prometheus_client import generate_latest

from dicom_ai import RESEARCH_ONLY, __version__
from dicom_ai.monitor import formatting
from dicom_ai.monitor.formatting import CHART_LEGEND, render_charts
from dicom_ai.monitor.verdict import UnitStatus
from scp.database.queries import RecordReader, describe_outcome, format_time
from scp.database.rows import DestinationRecord, StudyGroup, StudyRecord
from scp.database.schema import Outcome, Stage
from scp.settings import NodeSettings
from scp.status import summaries
from scp.status.alerts import Alert, RemediationGuide, collect_alerts, summarize_alerts
from scp.status.health import NodeHealth
from scp.status.metrics import MetricsCollector
from scp.status.summaries import Severity
from scp.workers.drift_monitor import MonitoredUnit, collect_alarms

PAGE_SIZE = 50
_OVERVIEW_STUDY_COUNT = 10

# The units appear on the page in this order.
_UNIT_SEVERITIES = {
    UnitStatus.SHIFTED: Severity.WARNING,
    UnitStatus.STEADY: Severity.GOOD,
    UnitStatus.TOO_FEW: Severity.NEUTRAL,
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("scp.status"), autoescape=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.filters |= {
    "format_count": "{:,}".format,
    "format_duration": summaries.format_duration,
    "format_outcome": describe_outcome,
    "format_sentence": summaries.format_sentence,
    "format_time": format_time,
    "get_group_severity": summaries.get_group_severity,
    "is_not_assessed": summaries.is_not_assessed,
    "summarize_study": summaries.summarize_study,
}


@dataclass(frozen=True)
class _UnitSection:
    """The drift status of one mammography unit, as the overview shows it."""

    title: str
    exam_count: int
    severity: Severity
    headline: str
    details: Sequence[str]
    charts: Sequence[Markup]


@dataclass(frozen=True)
class PageRenderer:
    """Renders complete pages from the current contents of the database, with no caching."""

    settings: NodeSettings
    records: RecordReader
    get_health: Callable[[], NodeHealth]
    guide: RemediationGuide
    access_key: str = field(repr=False)  # the first segment of every page's path

    def render_overview(self) -> str:
        """Return the page with the alerts, the newest studies, the peers and the mammography units."""
        health, destinations = self.get_health(), self._get_destinations()
        alerts = self._collect_alerts(destinations, health)
        return self._render_template(
            "overview.html",
            headline=summarize_alerts(alerts),
            alerts=alerts,
            study_counts=self.records.count_by_group(),
            studies=self.records.list_studies(_OVERVIEW_STUDY_COUNT),
            destinations=[
                (destination, summaries.summarize_destination(destination, health.sending_since.get(destination.name)))
                for destination in destinations
            ],
            addresses={destination.name: destination.address for destination in self.settings.effective_destinations},
            senders=self.records.list_senders(),
            sender_outcomes=(Outcome.SCORED, Outcome.PARTIAL, Outcome.NOT_ANALYSED, Outcome.NO_USABLE_IMAGE),
            health=health,
            longest_wait_s=self.records.get_longest_wait_s(),
            units=_build_unit_sections(health.units),
            chart_legend=CHART_LEGEND,
        )

    def render_study_list(self, group: StudyGroup | None, sender: str | None, after: int | None) -> str:
        """Return one page of the studies in `group` from `sender`, newest first, following the study id `after`."""
        studies = self.records.list_studies(PAGE_SIZE + 1, group=group, sender=sender, after=after)
        next_page_url = None
        if len(studies) > PAGE_SIZE:
            query = {"show": group or "", "sender": sender or "", "after": studies[PAGE_SIZE - 1].id}
            next_page_url = f"studies?{urlencode(query)}"
        return self._render_template(
            "studies.html",
            studies=studies[:PAGE_SIZE],
            next_page_url=next_page_url,
            groups=list(StudyGroup),
            selected_group=group,
            senders=[sender_record.ae_title for sender_record in self.records.list_senders()],
            selected_sender=sender,
        )

    def search_studies(self, identifier: str) -> StudyRecord | str:
        """Return the study if `identifier` matches exactly one, and otherwise the page of search results.

        The page does not repeat `identifier`, which may be a patient id.
        """
        identifier = identifier.strip()
        studies = self.records.find_studies(identifier, PAGE_SIZE + 1)
        reassigned_studies = [study for study in studies if self._is_former_identifier(identifier, study)]
        if len(studies) == 1 and not reassigned_studies:
            return studies[0]
        return self._render_template(
            "search_results.html",
            studies=studies[:PAGE_SIZE],
            is_truncated=len(studies) > PAGE_SIZE,
            reassigned_studies=reassigned_studies,
        )

    def render_study(self, study: StudyRecord) -> str:
        """Return the page of `study`, with its results, deliveries and history."""
        images, deliveries = self.records.list_images(study.id), self.records.list_deliveries(study.id)
        delayed = [delivery for delivery in deliveries if delivery.stage == Stage.DELIVERING and delivery.reason]
        steps = self.guide.get_study_steps(study, images)
        if delayed and not steps:
            steps = self.guide.get_destination_steps(delayed[0].cause)
        return self._render_template(
            "study.html",
            study=study,
            images=images,
            steps=steps,
            analyses=self.records.list_analyses(study.id),
            deliveries=deliveries,
            history=self.records.get_study_history(study.id),
        )

    def render_refusals(self, after: int | None) -> str:
        """Return one page of refused objects, following the refusal id `after`, and the rejected connections."""
        refusals = self.records.list_refusals(PAGE_SIZE + 1, after=after)
        return self._render_template(
            "refusals.html",
            refusals=refusals[:PAGE_SIZE],
            next_page_url=f"refusals?after={refusals[PAGE_SIZE - 1].id}" if len(refusals) > PAGE_SIZE else None,
            rejections=self.get_health().recent_rejections,
        )

    def render_not_found(self) -> str:
        """Return the page for an unknown path."""
        return self._render_template("not_found.html")

    def render_metrics(self) -> str:
        """Return the metrics in the Prometheus text format."""
        health, destinations = self.get_health(), self._get_destinations()
        collector = MetricsCollector(self.records, destinations, self._collect_alerts(destinations, health), health)
        return generate_latest(collector).decode()

    def _is_former_identifier(self, identifier: str, study: StudyRecord) -> bool:
        """Return whether `study` once had `identifier`, but its result belongs to another patient or order."""
        analyses, images = self.records.list_analyses(study.id), self.records.list_images(study.id)
        current_ids = {
            value for analysis in analyses if analysis.is_current for value in analysis.patient_and_accession
        } - {""}
        is_in_result = any(identifier in analysis.patient_and_accession for analysis in analyses)
        is_in_image = any(identifier in (image.patient_id, image.accession_number) for image in images)
        return bool(current_ids) and identifier not in current_ids and (is_in_result or is_in_image)

    def _get_destinations(self) -> list[DestinationRecord]:
        return self.records.list_destinations(
            [destination.name for destination in self.settings.effective_destinations]
        )

    def _collect_alerts(self, destinations: list[DestinationRecord], health: NodeHealth) -> list[Alert]:
        unit_alarms = collect_alarms(health.units)
        return collect_alerts(self.records, destinations, unit_alarms, self.guide, health.issues, health.sending_since)

    def _render_template(self, template_name: str, **context: Any) -> str:
        return _TEMPLATES.get_template(template_name).render(
            ae_title=self.settings.ae_title,
            access_key=self.access_key,
            now=time.time(),
            time_zone=summaries.format_time_zone(),
            notice=RESEARCH_ONLY,
            version=__version__,
            **context,
        )


def _build_unit_sections(units: Sequence[MonitoredUnit]) -> list[_UnitSection]:
    """Return a section for each of `units`, with the shifted units first and those with too few exams last."""
    sections = []
    for unit in sorted(units, key=lambda unit: list(_UNIT_SEVERITIES).index(unit.verdict.status)):
        verdict = unit.verdict
        details = [] if verdict.status is UnitStatus.TOO_FEW else formatting.format_details(verdict)
        severity, headline = _UNIT_SEVERITIES[verdict.status], formatting.format_headline(verdict)
        sections.append(
            _UnitSection(unit.title, len(verdict.exams), severity, headline, details, render_charts(verdict))
        )
    return sections
