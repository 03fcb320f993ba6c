"""Collections of phantom studies: cohorts with label tables, for audits and retraining, and the sample studies."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, cycle
from pathlib import Path

import numpy as np

from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.views import Side
from dicom_ai.phantom.spec import Finding, Kind, Vendor
from dicom_ai.phantom.study import PhantomStudy, make_study
from dicom_ai.tables.writing import write_csv

IMAGES_DIRECTORY, LABELS_FILE, SHUFFLED_LABELS_FILE = "images", "labels.csv", "shuffled_labels.csv"

_PATIENTS_PER_SEED = 1_000_000

SAMPLE_ROWS = 715  # the largest image height at which three uncompressed studies are under 10 MB

_SAMPLES = {
    "left_cancer": (1, Vendor.WINDOW, [Finding(Side.LEFT, Kind.MASS, malignant=True)]),
    "right_cancer_left_benign": (
        2,
        Vendor.SIGMOID,
        [Finding(Side.RIGHT, Kind.CALCIFICATIONS, malignant=True), Finding(Side.LEFT, Kind.MASS, malignant=False)],
    ),
    "normal": (3, Vendor.TABLE, []),
}


def draw_studies(
    seed: int, vendors: Sequence[Vendor], rows: Sequence[int], mimics: bool = True
) -> Iterator[PhantomStudy]:
    """Yield studies indefinitely, cycling through `vendors` and `rows`. Each `seed` has its own range of patients."""
    for patient_seed, vendor, row_count in zip(count((seed + 1) * _PATIENTS_PER_SEED), cycle(vendors), cycle(rows)):
        yield make_study(patient_seed, vendor=vendor, rows=row_count, mimics=mimics)


def write_cohort(directory: Path, studies: Iterable[PhantomStudy]) -> None:
    """Write `studies` and their label table to `directory`, with a shuffled table as a negative control."""
    if directory.exists() and any(directory.iterdir()):
        raise DicomAiError(
            f"The directory {directory} is not empty. Choose a new one, so that no older file is included."
        )
    patient_ids, labels = [], []
    for study in studies:
        patient_ids.append(str(study.datasets[0].PatientID))
        labels.append(get_labels(study))
        study.save(directory / IMAGES_DIRECTORY / patient_ids[-1])
    shuffled = [labels[index] for index in np.random.default_rng(0).permutation(len(labels))]
    for name, table_labels in ((LABELS_FILE, labels), (SHUFFLED_LABELS_FILE, shuffled)):
        rows = (
            {"patient_id": patient_id} | study_labels
            for patient_id, study_labels in zip(patient_ids, table_labels, strict=True)
        )
        write_csv(directory / name, ["patient_id", *labels[0]], rows)


def get_labels(study: PhantomStudy) -> dict[str, object]:
    """Return the labels of `study`: 1 or 0 for each outcome and side, and the kind of its most severe finding."""
    present_findings = {(finding.side, finding.malignant) for finding in study.findings}
    labels: dict[str, object] = {
        f"{side.name.lower()}_{name}": int((side, malignant) in present_findings)
        for name, malignant in (("malignant", True), ("benign", False))
        for side in Side
    }
    most_severe = max(study.findings, key=lambda finding: finding.malignant, default=None)
    return labels | {"finding": most_severe.kind if most_severe else "none"}


def draw_samples() -> dict[str, PhantomStudy]:
    """Return the sample studies by name. The demo generates them at run time, so that it needs no files."""
    return {
        name: make_study(seed, vendor=vendor, findings=findings, rows=SAMPLE_ROWS)
        for name, (seed, vendor, findings) in _SAMPLES.items()
    }
