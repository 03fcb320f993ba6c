"""Drift monitoring of the mammography units. Its state is derived from the database, so it survives a restart."""

import json
import logging
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import date

from dicom_ai.io.files import write_atomic
from dicom_ai.models.alignment import get_unit_and_version
from dicom_ai.models.manifest import ModelRef, get_site_calibration
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION, PREPROCESSING_VERSION_COLUMN
from dicom_ai.monitor import formatting
from dicom_ai.monitor.exams import Reference
from dicom_ai.monitor.verdict import DriftMonitor, UnitStatus, UnitVerdict
from dicom_ai.outputs import MALIGNANT
from scp.database import migrated_rows
from scp.database.connection import UNIT_ALARMS_FILE
from scp.database.queries import RecordReader, load_unit_alarms
from scp.database.rows import AnalysisRecord, UnitAlarm, Validity
from scp.database.schema import Outcome
from scp.settings import NodeSettings
from scp.workers.process import InstalledModel
from scp.workflow.messages import ShiftedUnit

log = logging.getLogger(__name__)

_MAX_LOGGED_NAME_LENGTH = 160


@dataclass(frozen=True)
class MonitoredUnit:
    """The drift verdict for one unit and software version, from one model's scores."""

    model: str
    verdict: UnitVerdict
    in_use: bool
    is_only_model: bool

    @property
    def name(self) -> str:
        """The unit and its software version."""
        return formatting.format_unit_name(self.verdict.unit, self.verdict.software_version)

    @property
    def title(self) -> str:
        """The name, followed by the model's name if the node runs several models."""
        return self.name if self.is_only_model else f"{self.name} (model {self.model})"

    @property
    def is_shifted(self) -> bool:
        """Whether the scores have shifted, so that the threshold may not apply."""
        return self.verdict.status is UnitStatus.SHIFTED

    @property
    def alarm(self) -> UnitAlarm | None:
        """The alarm to show to the operator, or None."""
        if self.is_shifted:
            return UnitAlarm(self.title, shifted=True)
        if self.verdict.has_recent_input_change and self.verdict.first_aligned_index is None:
            return UnitAlarm(
                self.title, shifted=False, input_changes=", ".join(formatting.describe_input_changes(self.verdict))
            )
        return None


def collect_alarms(units: Sequence[MonitoredUnit]) -> list[UnitAlarm]:
    """Return the alarms of those `units` that are in use."""
    return [alarm for unit in units if unit.in_use and (alarm := unit.alarm)]


class NodeDriftMonitor:
    """Monitors the malignant scores of those `models` that have one.

    One thread calls `run_once`. Any thread may read `units` and `late_study_count`.
    """

    def __init__(self, records: RecordReader, models: Sequence[InstalledModel], settings: NodeSettings) -> None:
        self._records, self._data_dir = records, settings.data_dir
        self._model_hashes = {
            model.name: ModelRef.from_manifest(model.manifest, settings).model_hash for model in models
        }
        self._monitors = {
            model.name: DriftMonitor(Reference.from_calibration(get_site_calibration(model.manifest, settings)))
            for model in models
            if MALIGNANT in model.manifest.output_specs
        }
        self._last_analysis_id = 0
        self._initialized = threading.Event()  # set once the analyses from before the start have been read
        self._seen_units: set[tuple[str, str]] = set()  # pairs of unit and software version
        self.units: tuple[MonitoredUnit, ...] = ()
        self.late_study_count = 0

    def run_once(self) -> None:
        """Read the analyses recorded since the last call, and update the verdicts and the cached alarms."""
        try:
            self._read_new_analyses()
            self._update_verdicts()
        finally:
            self._initialized.set()  # also after an error, which must not block analyses
        alarms = collect_alarms(self.units)
        if alarms != load_unit_alarms(self._data_dir):
            write_atomic(self._data_dir / UNIT_ALARMS_FILE, json.dumps(list(map(asdict, alarms))).encode())

    def get_shifted_units(self, model: str) -> frozenset[ShiftedUnit]:
        """Return the units whose results from `model` need a threshold warning. Waits for the first `run_once`."""
        self._initialized.wait()
        verdicts = (unit.verdict for unit in self.units if unit.model == model and unit.is_shifted)
        return frozenset(
            ShiftedUnit(verdict.unit, verdict.software_version, verdict.first_aligned_index is not None)
            for verdict in verdicts
        )

    def _read_new_analyses(self) -> None:
        for analysis in self._records.iter_analyses(after=self._last_analysis_id):
            self._last_analysis_id = analysis.id
            if analysis.model in self._monitors:
                self._process_analysis(analysis)
        # Retracting a silent result sends no withdrawal, and so records no later analysis.
        for study_id, model in self._records.find_withdrawn_results():
            if model in self._monitors:
                self._monitors[model].remove_study(study_id)

    def _update_verdicts(self) -> None:
        previously_shifted = {(unit.model, unit.name) for unit in self.units if unit.is_shifted}
        self.units = tuple(
            MonitoredUnit(model, verdict, monitor.is_in_use(verdict), is_only_model=len(self._model_hashes) == 1)
            for model, monitor in self._monitors.items()
            for verdict in monitor.compute_verdicts()
        )
        self.late_study_count = max((len(monitor.late_study_ids) for monitor in self._monitors.values()), default=0)
        for unit in self.units:
            if unit.in_use and unit.is_shifted != ((unit.model, unit.name) in previously_shifted):
                level, name = logging.WARNING if unit.is_shifted else logging.INFO, unit.name[:_MAX_LOGGED_NAME_LENGTH]
                log.log(level, "Unit %r, by %s. %s", name, unit.model, formatting.format_headline(unit.verdict))

    def _process_analysis(self, analysis: AnalysisRecord) -> None:
        monitor, version = self._monitors[analysis.model], migrated_rows.get_preprocessing_version(analysis)
        row = analysis.row | {PREPROCESSING_VERSION_COLUMN: version}
        is_result = analysis.outcome not in (Outcome.WITHDRAWN, Outcome.PASSED_OVER)
        # Scores from other weights or device settings are on another scale.
        has_same_model = row.get("model_hash") == self._model_hashes[analysis.model]
        # An earlier preprocessing version is tested only against the calibration that was applied to its scores. A
        # later calibration may be on the new version's scores, and would raise a false alarm.
        has_same_calibration = row.get("malignant") is None or analysis.threshold == monitor.reference.threshold
        has_valid_reference = version == PREPROCESSING_VERSION or has_same_calibration
        is_comparable = has_same_model and has_valid_reference and migrated_rows.has_unit_column(row)
        if not (is_result and is_comparable) or analysis.validity is Validity.WITHDRAWN:
            monitor.remove_study(analysis.study_id)
        elif monitor.add_study(analysis.study_id, row, date.fromtimestamp(analysis.analysed_at)):
            self._log_if_new_unit(analysis.study_id, *get_unit_and_version(row))

    def _log_if_new_unit(self, study_id: int, unit: str, version: str) -> None:
        if self._initialized.is_set() and (unit, version) not in self._seen_units:
            subject = "software version" if any(unit == seen_unit for seen_unit, _ in self._seen_units) else "unit"
            name = formatting.format_unit_name(unit, version)[:_MAX_LOGGED_NAME_LENGTH]
            log.info("Study %d is the first from a new %s: %r", study_id, subject, name)
        self._seen_units.add((unit, version))
