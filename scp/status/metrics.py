"""The node's Prometheus metrics."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from scp.database.queries import RecordReader
from scp.database.rows import DestinationRecord
from scp.status.alerts import Alert
from scp.status.health import NodeHealth
from scp.status.summaries import Severity, get_stall_start, summarize_destination

_PREFIX = "dicom_ai_"
_ALERT_SEVERITIES = (Severity.BAD, Severity.WARNING)


@dataclass(frozen=True)
class MetricsCollector(Collector):
    """The metrics for one scrape."""

    records: RecordReader
    destinations: Sequence[DestinationRecord]
    alerts: Sequence[Alert]
    health: NodeHealth

    def collect(self) -> Iterator[Metric]:
        """Yield every metric family."""
        yield from self._collect_node_metrics()
        yield from self._collect_study_metrics()
        yield from self._collect_destination_metrics()
        yield self._collect_sender_metric()
        yield self._collect_unit_metric()

    def _collect_node_metrics(self) -> Iterator[Metric]:
        health = self.health
        alert_counts = [(level, sum(alert.severity is level for alert in self.alerts)) for level in _ALERT_SEVERITIES]
        yield _create_gauges("troubles", "What the status page lists under its headline.", "level", alert_counts)
        yield _create_gauge("healthy", "1 if /healthz answers 200.", not health.issues)
        yield _create_gauge("disk_free_bytes", "Free space for the data folder.", health.free_bytes)
        yield _create_gauge("workers_ready", "Workers with the model loaded.", health.workers_ready)
        yield CounterMetricFamily(
            f"{_PREFIX}workers_replaced", "Workers that died, hung or failed.", health.workers_replaced
        )
        yield _create_counters("objects", "Objects received.", "outcome", health.object_counts.items())
        yield _create_counters(
            "callers_turned_away", "Connections and associations refused.", "cause", health.rejection_counts.items()
        )

    def _collect_study_metrics(self) -> Iterator[Metric]:
        study_counts = self.records.count_by_group().items()
        yield _create_gauges("studies", "Studies on record. Only full scores are delivered.", "stage", study_counts)
        yield _create_gauge("longest_wait_seconds", "How far analysis is behind.", self.records.get_longest_wait_s())

    def _collect_destination_metrics(self) -> Iterator[Metric]:
        backlogs, error_flags, downtimes_s = [], [], []
        for destination in self.destinations:
            name, sending_since = destination.name, self.health.sending_since.get(destination.name)
            stall_start = get_stall_start(destination, sending_since)
            backlogs.append((name, destination.waiting))
            error_flags.append((name, summarize_destination(destination, sending_since).severity in _ALERT_SEVERITIES))
            downtimes_s.append((name, max(0, time.time() - stall_start) if stall_start else 0))
        label = "destination"
        yield _create_gauges("deliveries_waiting", "Results that have yet to reach it.", label, backlogs)
        yield _create_gauges("destination_trouble", "1 if the last try failed, or this one hangs.", label, error_flags)
        yield _create_gauges("destination_down_seconds", "How long it has kept results waiting.", label, downtimes_s)

    def _collect_sender_metric(self) -> Metric:
        family = GaugeMetricFamily(f"{_PREFIX}sender_studies", "Studies analysed.", labels=["sender", "outcome"])
        for sender in self.records.list_senders():
            for outcome, study_count in sender.outcomes.items():
                if outcome:
                    family.add_metric([sender.ae_title, outcome], study_count)
        return family

    def _collect_unit_metric(self) -> Metric:
        """Return the shift flag of each unit. A unit with too few exams to evaluate has the value 0."""
        labels = ["unit", "software_version", "model"]
        family = GaugeMetricFamily(f"{_PREFIX}unit_shifted", "1 while the monitor's alarm stands.", labels=labels)
        for unit in self.health.units:
            family.add_metric([unit.verdict.unit, unit.verdict.software_version, unit.model], unit.is_shifted)
        return family


def _create_gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, help_text, value)


def _create_gauges(name: str, help_text: str, label: str, samples: Iterable[tuple[str, float]]) -> Metric:
    return _add_samples(GaugeMetricFamily(_PREFIX + name, help_text, labels=[label]), samples)


def _create_counters(name: str, help_text: str, label: str, samples: Iterable[tuple[str, float]]) -> Metric:
    return _add_samples(CounterMetricFamily(_PREFIX + name, help_text, labels=[label]), samples)


def _add_samples(family: GaugeMetricFamily | CounterMetricFamily, samples: Iterable[tuple[str, float]]) -> Metric:
    for label_value, value in samples:
        family.add_metric([label_value], value)
    return family
