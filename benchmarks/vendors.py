"""Measure how much of the AUC lost on an unseen vendor `train --mode head` recovers.

    python -m benchmarks.vendors

The vendors are sampled from a seeded distribution, and every one is reported. Seeds from 100 up were used in
development, with other patients, so they are not an unbiased test.
"""

import os
import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

from dicom_ai.audit.report.text import format_estimate
from dicom_ai.audit.statistics import roc
from dicom_ai.audit.statistics.bootstrap import Estimate
from dicom_ai.cohort import store
from dicom_ai.cohort.build import BuildOptions, build_cohort
from dicom_ai.cohort.members import Split
from dicom_ai.cohort.processing import score_members
from dicom_ai.cohort.store import Cohort
from dicom_ai.models.bundle import PHANTOM_NAME, Bundle, find_bundle
from dicom_ai.phantom import make_study
from dicom_ai.phantom.anatomy import FIELD_MM
from dicom_ai.phantom.cohort import get_labels
from dicom_ai.phantom.scanner import WHITE, Shift
from dicom_ai.training.recipe import Mode, Recipe
from dicom_ai.training.record import Record
from dicom_ai.training.train import train

EXAM_COUNTS = {Split.TRAIN: 100, Split.VALIDATION: 40, Split.TEST: 100}
FIRST_PATIENT = 900_000_000  # outside the range of seeds that the phantom model was trained on
MIN_AUC_LOSS = 0.05  # The model is retrained only for a vendor that lowers its AUC by at least this much.
COLUMNS = (
    "seed | gamma | sharpening | noise | pitch | before | heads only | after | "
    "gain | recovered | batch norm | heat offset"
)


def apply_shift(pixel_array: np.ndarray, shift: Shift, generator: np.random.Generator) -> np.ndarray:
    """Return `pixel_array` with the vendor `shift` applied, drawing the noise from `generator`."""
    image = shift.apply_to(pixel_array.astype(np.float32) / WHITE, generator)
    return np.rint(WHITE * image).astype(np.uint16)


def format_shift(shift: Shift) -> str:
    """Return the gamma, sharpening, noise and pixel pitch of `shift` as Markdown table cells."""
    sharpening = f"{shift.sharpening:.1f} at {shift.detail_mm:.1f} mm"
    return f"{shift.gamma:.2f} | {sharpening} | {shift.noise:.1%} | {FIELD_MM[0] / shift.rows:.2f}"


def build_site_cohort(directory: Path, shift: Shift, exam_counts: dict[Split, int]) -> Cohort:
    """Build or reopen the cohort in `directory`, with `exam_counts` phantoms per split under the vendor `shift`.

    Each split has the same patients for every vendor.
    """
    if (directory / "cohort" / store.EXAMS_FILE).exists():
        return store.open_cohort(directory / "cohort")
    labels = []
    for split_index, split in enumerate(Split):
        for patient in range(start := FIRST_PATIENT + 10_000 * split_index, start + exam_counts.get(split, 0)):
            study, generator = make_study(patient, rows=shift.rows), np.random.default_rng([patient, 1])
            for image in study.datasets:
                image.PixelData = apply_shift(image.pixel_array, shift, generator).tobytes()
            study.save(directory / "images" / str(patient))
            labels.append({"patient_id": study.datasets[0].PatientID, "split": str(split)} | get_labels(study))
    return build_cohort(
        [directory / "images"], pd.DataFrame(labels), directory / "cohort", BuildOptions(PHANTOM_NAME)
    ).cohort


def compute_test_auc(cohort: Cohort, bundle: Bundle) -> Estimate:
    """Return the exam-level AUC of `bundle` on the test split of `cohort`."""
    members = {member.study_instance_uid: member for member in cohort.get_split(Split.TEST)}
    rows = score_members(cohort, list(members.values()), bundle, "cpu")
    scored_members = [members[row["study_instance_uid"]] for row in rows]
    scores = [row["malignant"] for row in rows]
    return roc.estimate_auc(
        scores, [member.malignant.anywhere for member in scored_members], [member.patient for member in scored_members]
    )


def main(
    seeds: Annotated[list[int] | None, typer.Argument(help="Default: 0 to 7.")] = None,
    directory: Annotated[
        Path | None, typer.Option("--folder", help="Directory in which cohorts are cached between runs.")
    ] = None,
) -> None:
    """Print a table of the AUC before and after retraining, with one row for each of `seeds`."""
    parent, recovered_fractions = find_bundle(PHANTOM_NAME), []
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["DICOM_AI_HOME"], directory = temp_directory, directory or Path(temp_directory)
        baseline_auc = compute_test_auc(
            build_site_cohort(directory / "no-shift", Shift(), {Split.TEST: EXAM_COUNTS[Split.TEST]}), parent
        )
        print(f"With no shift: {format_estimate(baseline_auc)}\n")
        print(f"| {COLUMNS} |")
        for seed in seeds or range(8):
            cohort = build_site_cohort(directory / str(seed), shift := Shift.from_seed(seed), EXAM_COUNTS)
            auc_before = compute_test_auc(cohort, parent)
            cells = [seed, format_shift(shift), f"{auc_before.value:.3f}"]
            if (auc_loss := baseline_auc.value - auc_before.value) >= MIN_AUC_LOSS:
                heads_only_bundle = train(cohort, parent, f"heads-{seed}", Recipe(Mode.HEAD, keep_statistics=True))
                bundle = train(cohort, parent, f"vendor-{seed}", Recipe(Mode.HEAD))
                heads_only_auc, auc_after = (
                    compute_test_auc(cohort, heads_only_bundle),
                    compute_test_auc(cohort, bundle),
                )
                recovered_fractions.append((auc_after.value - auc_before.value) / auc_loss)
                cells += [
                    f"{heads_only_auc.value:.3f}",
                    f"{auc_after.value:.3f}",
                    format_estimate(auc_after - auc_before, "+.3f"),
                ]
                settings = Record.of(bundle.manifest).settings
                cells += [
                    f"{recovered_fractions[-1]:.0%}",
                    settings["batch_norm_statistics"],
                    settings.get("heat_offset", ""),
                ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if recovered_fractions:
        median, minimum = statistics.median(recovered_fractions), min(recovered_fractions)
        print(f"\nRecovered AUC: median {median:.0%}, minimum {minimum:.0%}.")


if __name__ == "__main__":
    typer.run(main)
