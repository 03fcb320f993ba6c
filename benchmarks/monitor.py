"""Benchmarks of the drift monitor on up to a million scores."""

from collections.abc import Iterator
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import BenchmarkRunner, Measurement, register_case
from dicom_ai.mammogram.summary import INPUT_COLUMNS
from dicom_ai.monitor.exams import Reference
from dicom_ai.monitor.verdict import DriftMonitor
from dicom_ai.outputs import STANDARD_COLUMNS
from dicom_ai.tables.writing import write_columns


@register_case("monitor")
def measure_monitor(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time `dicom-ai monitor` on minimal tables and on tables with every column that `dicom-ai score` writes."""
    for all_columns in (False, True):
        reference = write_simulated_scores(runner.work_directory / "reference.csv", 2000, all_columns, seed=0)
        for exam_count in (10_000, 100_000, 1_000_000):
            table = write_simulated_scores(runner.work_directory / "monitored.csv", exam_count, all_columns, seed=1)
            label = f"monitor, {exam_count:,} {'full rows' if all_columns else 'minimal rows'}, 20 units"
            arguments = (table, "--reference", reference, "--output", runner.work_directory / "monitor")
            yield runner.time_command(label, "dicom-ai", "monitor", *arguments, repeats=1)


@register_case("watch")
def measure_watch(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time the node's incremental monitor on five units, each with its own first exams as the reference."""
    generator = np.random.default_rng(0)
    for study_count in (10_000, 100_000, 1_000_000):
        monitor = DriftMonitor(Reference({}))
        signal_values = generator.random((1000, 5)).tolist()
        row_pool = [dict(zip(("malignant", *INPUT_COLUMNS), values, strict=True)) for values in signal_values]

        def add_studies(start: int, stop: int, monitor: DriftMonitor = monitor, row_pool: list = row_pool) -> None:
            for study_id, row_index in enumerate(generator.integers(len(row_pool), size=stop - start), start):
                row = row_pool[row_index] | {"unit": f"ROOM{study_id % 5}", "study_date": "2025-01-01"}
                monitor.add_study(study_id, row, date(2025, 1, 1))
            monitor.compute_verdicts()

        yield runner.time_call(f"watch, adding {study_count:,} rows", partial(add_studies, 0, study_count), repeats=1)
        yield runner.time_call(
            f"watch, one more study after {study_count:,}", partial(add_studies, study_count, study_count + 1)
        )


def write_simulated_scores(path: Path, exam_count: int, all_columns: bool, seed: int) -> Path:
    """Write `exam_count` scores from 20 units over five years to `path`, and return `path`.

    Unless `seed` is 0, which gives the reference, the first unit's scores rise halfway through.
    """
    generator = np.random.default_rng(seed)
    units = generator.integers(20, size=exam_count)
    is_shifted = (units == 0) & (np.arange(exam_count) > exam_count / 2) & (seed != 0)
    days = [str(date(2020, 1, 1) + timedelta(day)) for day in range(1826)]

    def sample_scores(shift: object = 0) -> list[str]:
        return [f"{score:.6f}" for score in 1 / (1 + np.exp(3 - generator.normal(size=exam_count) - shift))]

    columns = {
        "patient_id": [f"PHANTOM-{index:07d}" for index in range(exam_count)],
        "study_date": [days[index * len(days) // exam_count] for index in range(exam_count)],
        "unit": [f"ROOM{unit + 1}" for unit in units],
        "malignant": sample_scores(is_shifted),
    }
    if all_columns:
        constant_cells = {"status": "scored", "method": "four-view", "model": "simulated", "manufacturer": "Maker"}
        constant_cells |= {
            "model_hash": "0" * 64,
            "weights_hash": "0" * 64,
            "device": "Maker Unit",
            "software_version": "1.2",
        }
        constant_cells |= {"age": "57", "synthetic_2d": "no", "notice": "Research use only. Not for diagnosis."}
        columns |= {name: [cell] * exam_count for name, cell in constant_cells.items()}
        columns["study_instance_uid"] = [f"2.25.{10**37 + index}" for index in range(exam_count)]
        columns["accession_number"] = [f"A{index:09d}" for index in range(exam_count)]
        for name in ("left_benign", "right_benign", "left_malignant", "right_malignant", "benign"):
            columns[name] = sample_scores()
        for name in INPUT_COLUMNS:
            columns[name] = [f"{value:.5f}" for value in generator.normal(0.4, 0.05, exam_count)]
        columns = {name: columns.get(name, [""] * exam_count) for name in STANDARD_COLUMNS} | columns
    write_columns(path, columns)
    return path
