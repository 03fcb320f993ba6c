"""`DriftMonitor`, which receives score rows one at a time."""

from datetime import date, timedelta

import numpy as np
import pandas as pd

from dicom_ai.monitor.exams import Reference
from dicom_ai.monitor.run import run_monitor
from dicom_ai.monitor.verdict import DriftMonitor
from tests.monitor.simulation import simulate_scores

TODAY = date(2026, 6, 1)


def create_rows(unit, values, days_ago=0, version="1.0"):
    day = "" if days_ago is None else str(TODAY - timedelta(days_ago))
    return [{"unit": unit, "software_version": version, "study_date": day, "malignant": value} for value in values]


def create_monitor(*row_groups):
    monitor = DriftMonitor(Reference({}))
    for study_id, row in enumerate((row for rows in row_groups for row in rows), 1):
        monitor.add_study(study_id, row, TODAY)
    return monitor


def get_statuses_in_use(monitor):
    return {
        (verdict.unit, verdict.software_version): verdict.status
        for verdict in monitor.compute_verdicts()
        if monitor.is_in_use(verdict)
    }


def test_drift_monitor_matches_run_monitor():
    table = [
        *create_rows("ROOM1", simulate_scores(1, 300), 9),
        *create_rows("ROOM2", [*simulate_scores(2, 1300), None], 8),
        *create_rows("ROOM1", simulate_scores(3, 200, 1), 7, "2.0"),
        *create_rows("ROOM2", simulate_scores(4, 200, -1), 6),
        *create_rows("ROOM2", simulate_scores(5, 50), 8),
    ]
    incremental = [
        (v.unit, v.software_version, v.status, v.alarm_at, v.flagged_fraction)
        for v in create_monitor(table).compute_verdicts()
    ]
    batch = [result.verdict for result in run_monitor(pd.DataFrame(table)).results]
    assert incremental == [(v.unit, v.software_version, v.status, v.alarm_at, v.flagged_fraction) for v in batch]
    assert [status for _, _, status, *_ in incremental] == ["steady", "shifted", "shifted"]


def test_drift_monitor_excludes_late_studies():
    priors = [
        *create_rows("ROOM1", simulate_scores(2, 300, 3), 700, "0.9"),
        *create_rows("ELSEWHERE", simulate_scores(3, 5), 31),
    ]
    monitor = create_monitor(create_rows("ROOM1", simulate_scores(1, 300)), priors)
    assert get_statuses_in_use(monitor) == {("ROOM1", "1.0"): "steady"}
    assert len(monitor.late_study_ids) == 305


def test_future_or_missing_date_does_not_make_other_studies_late():
    monitor = create_monitor(
        create_rows("VAN", [0.1], None),
        create_rows("VAN", [0.1], -4000),
        create_rows("ROOM1", simulate_scores(1, 120), 1),
    )
    assert get_statuses_in_use(monitor)["ROOM1", "1.0"] == "steady"


def test_drift_monitor_keeps_only_latest_row_of_each_study():
    monitor = create_monitor(create_rows("ROOM1", [0.1, 0.2], 100), create_rows("ROOM1", [0.3]))
    monitor.compute_verdicts()
    monitor.add_study(1, create_rows("ROOM1", [0.9], 100)[0], TODAY)
    monitor.remove_study(2)
    np.testing.assert_array_equal(monitor.compute_verdicts()[0].exams.scores, [0.9, 0.3])
    monitor.remove_study(1), monitor.remove_study(3)
    assert monitor.compute_verdicts() == []


def test_is_in_use_excludes_rolled_back_version_and_idle_unit():
    before = [*create_rows("GONE", simulate_scores(4, 5), 200), *create_rows("ROOM1", simulate_scores(1, 300), 5)]
    update = create_rows("ROOM1", simulate_scores(2, 100, 3), 4, "2.0")
    assert get_statuses_in_use(create_monitor(before, update)) == {("ROOM1", "2.0"): "shifted"}
    assert get_statuses_in_use(create_monitor(before, update, create_rows("ROOM1", simulate_scores(3, 50)))) == {
        ("ROOM1", "1.0"): "steady"
    }
