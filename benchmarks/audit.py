"""Benchmarks of the audit and of joining labels to scores, with generators of simulated input tables."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.coverage import simulate_cohort
from benchmarks.harness import BenchmarkRunner, Measurement, register_case
from dicom_ai.audit.data.cohort import load_cohort
from dicom_ai.audit.options import AuditOptions
from dicom_ai.audit.statistics import roc
from dicom_ai.labels.options import LabelOptions
from dicom_ai.tables.writing import write_csv

LABEL_OPTIONS = LabelOptions(
    unlisted_normal=True, exclude=("implants",), follow_up_months=12, follow_up_until="2023-06-30"
)


@register_case("audit")
def measure_audit(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time one AUC interval against a scikit-learn loop, and complete audits of a simulated site."""
    from sklearn.metrics import roc_auc_score

    generator = np.random.default_rng(0)
    patients = np.arange(1440).reshape(720, 2)
    labels = generator.random(1440) < 0.04
    scores = generator.normal(labels)
    yield runner.time_call(
        "one interval, 720 patients", lambda: roc.estimate_auc(scores, labels, np.arange(1440) // 2).low
    )

    def bootstrap_with_sklearn() -> None:
        for _ in range(10_000):
            sample_indices = patients[generator.integers(720, size=720)].ravel()
            roc_auc_score(labels[sample_indices], scores[sample_indices])

    yield runner.time_call("the same in a scikit-learn loop", bootstrap_with_sklearn, repeats=1)
    for exam_count in (2_000, 20_000, 200_000):
        directory = runner.work_directory / f"audit-{exam_count}"
        scores_path, labels_path = write_simulated_site(directory, exam_count, prevalence=0.02)
        arguments = (scores_path, "--labels", labels_path, "--by", "clinic", "--output", directory / "audit")
        yield runner.time_command(
            f"audit, {exam_count:,} exams, 20 clinics", "dicom-ai", "audit", *arguments, repeats=1
        )
    reads_path = runner.work_directory / "reads.csv"
    simulate_cohort(generator, 1_400, 149_000).to_csv(reads_path, index=False)
    reader_options = ("--first-reader", "first", "--second-reader", "second", "--arbitration", "third")
    output_directory = runner.work_directory / "reads"
    arguments = (reads_path, "--score=a", "--score=b", *reader_options, "--by=clinic", "--output", output_directory)
    yield runner.time_command(
        "audit, 200,000 exams, two models with readers", "dicom-ai", "audit", *arguments, repeats=1
    )


def write_simulated_site(
    directory: Path,
    exam_count: int,
    prevalence: float,
    model: str = "nyu2",
    model_hash: str = "0",
    first_patient: int = 0,
) -> tuple[Path, Path]:
    """Write simulated scores and labels for `exam_count` exams to `directory`, and return the two paths.

    The scores have the format of `dicom-ai score`, and the labels have one row per breast. `prevalence` is the
    fraction of breasts with a benign finding, and half as many are malignant. Patient numbers start at
    `first_patient`, and some patients have two exams.
    """
    generator = np.random.default_rng(first_patient)
    patients = np.arange(exam_count) * 4 // 5 + first_patient
    findings = generator.choice(3, (exam_count, 2), p=(1 - 1.5 * prevalence, prevalence, prevalence / 2))
    patient_effect = generator.normal(-3, 0.5, patients[-1] + 1)[patients, None]
    logit_shifts = {"benign": 1.0 * (findings == 1), "malignant": 1.8 * (findings == 2)}
    breast_scores = {
        kind: 1 / (1 + np.exp(-generator.normal(patient_effect + shift))) for kind, shift in logit_shifts.items()
    }
    score_rows, label_rows = [], []
    for exam_index, (age, device, clinic, size_mm, lesion_type) in enumerate(
        generator.integers((42, 0, 1, 4, 0), (75, 4, 21, 35, 6), (exam_count, 5))
    ):
        identity = {
            "study_instance_uid": f"2.25.{first_patient}.{exam_index}",
            "patient_id": f"PHANTOM-{patients[exam_index]:06d}",
        }
        row = identity | {"reason": "The study has no usable image." if exam_index % 50 == 49 else "", "age": age}
        row |= {"model": model, "model_hash": model_hash, "notice": "Model: simulated scores."}
        row |= {"manufacturer": f"Maker {'AB'[device // 2]}", "device": f"Unit {device + 1}"}
        for kind, score_pairs in breast_scores.items():
            left, right = (np.nan, np.nan) if row["reason"] else score_pairs[exam_index].round(6).tolist()
            row |= {f"left_{kind}": left, f"right_{kind}": right, kind: max(left, right)}
        score_rows.append(row)
        for side, finding in zip("LR", findings[exam_index], strict=True):
            label = identity | {"side": side, "outcome": ("normal", "benign", "malignant")[finding], "clinic": clinic}
            label["finding"] = ("mass", "mass", "calcification")[lesion_type % 3] if finding else ""
            label["subtype"], label["size_mm"] = (
                ("invasive" if lesion_type else "in situ", size_mm) if finding == 2 else ("", "")
            )
            label_rows.append(label)
    directory.mkdir(parents=True, exist_ok=True)
    write_csv(directory / "scores.csv", list(score_rows[0]), score_rows)
    write_csv(directory / "labels.csv", list(label_rows[0]), label_rows)
    return directory / "scores.csv", directory / "labels.csv"


@register_case("labels")
def measure_labels(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time joining a screening programme's tables (two screening rounds and a cancer registry) to its scores."""
    for exam_count, as_workbook in ((20_000, True), (20_000, False), (200_000, False)):
        scores_path, label_paths = write_simulated_programme(
            runner.work_directory / f"programme-{exam_count}", exam_count, as_workbook
        )
        options = replace(LABEL_OPTIONS, details=("Screens" if as_workbook else "screens.csv",))
        join_tables = partial(load_cohort, [scores_path], label_paths, AuditOptions(), options)
        yield runner.time_call(
            f"read and join {exam_count:,} exams, {'a workbook' if as_workbook else 'CSV'}", join_tables, repeats=1
        )


def write_simulated_programme(directory: Path, exam_count: int, as_workbook: bool) -> tuple[Path, list[Path]]:
    """Write simulated scores and label tables for `exam_count` exams to `directory`, and return their paths.

    Each patient has two exams, and a third of the cancers are interval cancers. With `as_workbook`, the label tables
    are sheets of one Excel file instead of CSV files.
    """
    generator = np.random.default_rng(0)
    patients = np.arange(exam_count) // 2
    days = generator.integers(365, size=exam_count // 2)[patients] + 730 * (np.arange(exam_count) % 2)
    screens = pd.DataFrame(
        {
            "patient_id": [f"PHANTOM-{patient:06d}" for patient in patients],
            "accession_number": [f"A{exam:07d}" for exam in range(exam_count)],
            "study_date": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
        }
    )
    cancer_count = exam_count // 100
    cancer_patients = generator.choice(exam_count // 2, cancer_count, replace=False)
    cancer_indices = 2 * cancer_patients + generator.integers(2, size=cancer_count)
    is_screen_detected = generator.random(cancer_count) < 2 / 3
    is_left = generator.random(cancer_count) < 0.5
    delay_days = np.where(
        is_screen_detected, generator.integers(7, 60, cancer_count), generator.integers(90, 700, cancer_count)
    )
    registry = screens.loc[cancer_indices, ["patient_id"]].assign(
        side=np.where(is_left, "L", "R"),
        cancer=1,
        diagnosis_date=screens.loc[cancer_indices, "study_date"] + pd.to_timedelta(delay_days, "D"),
        size_mm=generator.integers(4, 35, cancer_count),
    )
    logits = generator.normal(-3, 1, (exam_count, 2))
    logits[cancer_indices, np.where(is_left, 0, 1)] += np.where(is_screen_detected, 2.5, 0.8)
    scores = (1 / (1 + np.exp(-logits))).round(6)

    directory.mkdir(parents=True, exist_ok=True)
    screens.assign(left_score=scores[:, 0], right_score=scores[:, 1]).to_csv(directory / "scores.csv", index=False)
    recall = generator.random(exam_count) < 0.04
    recall[cancer_indices] = is_screen_detected
    screens = screens.assign(recall=recall, implants=generator.random(exam_count) < 0.01)
    if not as_workbook:
        screens.to_csv(directory / "screens.csv", index=False)
        registry.to_csv(directory / "registry.csv", index=False)
        return directory / "scores.csv", [directory / "screens.csv", directory / "registry.csv"]
    with pd.ExcelWriter(directory / "programme.xlsx") as writer:
        screens.to_excel(writer, sheet_name="Screens", index=False)
        registry.to_excel(writer, sheet_name="Cancers", index=False)
    return directory / "scores.csv", [directory / "programme.xlsx"]
