"""The runtime state of a node, which is not in its database. This module has no heavy imports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scp.network.listener import RejectedConnection
    from scp.workers.drift_monitor import MonitoredUnit
    from scp.workers.process import InstalledModel


class HealthIssueKind(Enum):
    """The kind of a health issue, which selects the remediation steps."""

    DISK_FULL = auto()
    MODEL_LOADING = auto()
    MODEL_FAILED = auto()
    ERROR = auto()  # an exception in one of the node's threads


@dataclass(frozen=True)
class HealthIssue:
    """A fault of the node itself. `message` is one line of the /healthz response."""

    kind: HealthIssueKind
    message: str


@dataclass(frozen=True)
class NodeHealth:
    """A snapshot of a running node. The counters start at zero when the node starts."""

    models: Sequence[InstalledModel]
    port: int
    issues: tuple[HealthIssue, ...]  # empty if the node is healthy
    workers_ready: int
    workers_replaced: int
    free_bytes: int
    object_counts: Mapping[str, int]  # received objects, by outcome
    rejection_counts: Mapping[str, int]  # rejected connections, by cause
    recent_rejections: Sequence[RejectedConnection]  # newest first
    sending_since: Mapping[str, float]  # the start time of the delivery in progress, by destination name
    units: tuple[MonitoredUnit, ...] = ()  # the mammography units in use, evaluated on all stored results
    late_study_count: int = 0  # stored studies that arrived late, and are excluded from that evaluation
