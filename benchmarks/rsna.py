"""Train a small GMIC from scratch on real mammograms with the project's commands, and audit it against baselines.

    python -m benchmarks.rsna IMAGE_DIRECTORY TRAIN_CSV OUTPUT_DIRECTORY TASK

IMAGE_DIRECTORY holds 640 × 640 images of RSNA's 2023 screening challenge, named patient_image, and TRAIN_CSV is that
challenge's table. They are licensed for non-commercial use, so keep them and anything derived from them out of this
project. Run the task `cancer` first, because the other tasks reuse its DICOM files and its split.
"""

import os
import subprocess
import time
from enum import StrEnum
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import typer
from pydicom import Dataset, FileMetaDataset, uid

from dicom_ai import run_audit
from dicom_ai.mammogram.headers.uids import derive_study_uid
from dicom_ai.mammogram.needs import InputNeeds
from dicom_ai.models.common.config import CropGeometry
from dicom_ai.models.gmic.config import GmicConfig

INVERTED_MACHINES = (29, 210)
INPUT_SPEC = InputNeeds(max_rows=640, working_rows=640, min_rows=640)
GMIC_CONFIG = GmicConfig(
    geometry=CropGeometry((640, 512), (640, 512), erosion=19, crop_margin=10, jitter=19),
    top_shares=(0.05,),
    patch_width=16,
    patches=3,
    patch_cells=2,
)
TRAIN_OPTIONS = ("--scratch", "--epochs", 14, "--effective-batch", 12, "--batch-size", 12, "--learning-rate", 3e-4)
HELD_OUT_SPLITS = ("validation", "test")
BREAST_KEY = ["patient_id", "laterality"]


class Task(StrEnum):
    """The labels that the model is trained on."""

    CANCER = "cancer"
    SHUFFLED = "shuffled"  # trained on permuted labels and tested on the true labels
    DENSITY = "density"  # C and D against A and B, a positive control for the training loop


def main(image_directory: Path, train_csv: Path, output_directory: Path, task: Task) -> None:
    """Build a cohort for `task` in `output_directory`, train on it, and print the held-out AUCs."""
    start_time, task_directory = time.monotonic(), output_directory / task
    task_directory.mkdir(parents=True, exist_ok=True)
    os.environ["DICOM_AI_HOME"] = str(task_directory / "home")
    files = pd.DataFrame({"file": sorted(image_directory.rglob("*.jpg"))})
    files["image_id"] = [int(file.name.split("_")[1]) for file in files.file]
    table = pd.read_csv(train_csv).merge(files.drop_duplicates("image_id"))
    if task is Task.CANCER:
        for row in table.itertuples():
            write_dicom(row, output_directory / "images")
        labels = train_csv  # unmodified
    else:
        labels = task_directory / "labels.csv"
        build_task_labels(table, read_splits(output_directory), task).to_csv(labels, index=False)

    cohort = task_directory / "cohort"
    run_command(
        "cohort",
        "build",
        output_directory / "images",
        "--labels",
        labels,
        "--model",
        write_untrained_bundle(task_directory),
        "--output",
        cohort,
    )
    if not (task_directory / "home" / "models" / task).exists():
        run_command("train", cohort, "--from", write_untrained_bundle(task_directory), "--name", task, *TRAIN_OPTIONS)
    for split in HELD_OUT_SPLITS:
        run_command(
            "cohort", "score", cohort, "--model", task, "--split", split, "--output", task_directory / f"{split}.csv"
        )
    test_labels = labels if task is Task.DENSITY else train_csv
    run_command("audit", task_directory / "test.csv", "--labels", test_labels, "--output", task_directory / "audit")
    print(f"{task}: {time.monotonic() - start_time:.0f} s")

    breasts = aggregate_by_breast(table, task).merge(read_splits(output_directory))
    breasts = breasts.assign(**compute_baselines(table, breasts, task))
    trained_tasks = [Task.CANCER, Task.SHUFFLED] if task is Task.SHUFFLED else [task]
    for split in HELD_OUT_SPLITS:
        scored_breasts = breasts
        for name in trained_tasks:
            scored_breasts = scored_breasts.merge(
                read_breast_scores(output_directory / name / f"{split}.csv", f"{name}_model")
            )
        columns = [*(f"{name}_model" for name in trained_tasks), "by_age", "thumbnails"]
        audit = run_audit(scored_breasts[[*BREAST_KEY, "cancer", *columns]].dropna(), score=columns)
        for result in (audit.auc, audit.tables["comparisons"]):
            print(split, result[result.level == "breast"].to_string(index=False), sep="\n")


def run_command(*arguments: object) -> None:
    """Run `dicom-ai` with `arguments`, and raise if it fails."""
    subprocess.run(["dicom-ai", *map(str, arguments)], check=True)


def write_dicom(row: Any, output_directory: Path) -> None:
    """Write the image of the table row `row` as a DICOM file under `output_directory`.

    Like RSNA's own files, it has no orientation, pixel spacing or manufacturer.
    """
    pixels = cv2.imread(str(row.file), cv2.IMREAD_GRAYSCALE)
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    image.SOPClassUID, image.Modality = uid.DigitalMammographyXRayImageStorageForPresentation, "MG"
    image.SOPInstanceUID, image.StudyInstanceUID = (
        derive_study_uid("image", row.image_id),
        derive_study_uid(row.patient_id),
    )
    image.SeriesInstanceUID, image.PatientID = derive_study_uid("series", row.image_id), str(row.patient_id)
    image.ImageLaterality, image.ViewPosition = row.laterality, row.view
    photometric_interpretation = "MONOCHROME1" if row.machine_id in INVERTED_MACHINES else "MONOCHROME2"
    image.set_pixel_data(pixels, photometric_interpretation, 8, generate_instance_uid=False)
    (output_directory / image.PatientID).mkdir(parents=True, exist_ok=True)
    image.save_as(output_directory / image.PatientID / f"{row.image_id}.dcm", enforce_file_format=True)


def write_untrained_bundle(output_directory: Path) -> Path:
    """Write a randomly initialised bundle under `output_directory`, and return its path.

    The bundle defines the architecture for `train --scratch`.
    """
    import torch

    from dicom_ai.models.bundle import write_bundle
    from dicom_ai.models.common.checkpoints import serialize_weights
    from dicom_ai.models.gmic.networks import Ensemble
    from dicom_ai.models.manifest import Manifest, Origin

    torch.manual_seed(0)
    manifest = Manifest(
        name="small",
        family="gmic",
        origin=Origin.SITE,
        licence="non-commercial",
        design=GMIC_CONFIG.to_dict(),
        input=INPUT_SPEC,
    )
    return write_bundle(output_directory / "small", manifest, serialize_weights(Ensemble(GMIC_CONFIG))).directory


def read_splits(output_directory: Path) -> pd.DataFrame:
    """Return each patient's split in the `cancer` task's cohort under `output_directory`."""
    return pd.read_csv(output_directory / Task.CANCER / "cohort" / "exams.csv")[["patient_id", "split"]]


def aggregate_by_breast(table: pd.DataFrame, task: Task) -> pd.DataFrame:
    """Return one row per breast of `table`, with the true label for `task` in the column `cancer`."""
    if task is Task.DENSITY:
        table = table.dropna(subset="density").assign(cancer=lambda rows: rows.density.isin(["C", "D"]).astype(int))
    return table.groupby(BREAST_KEY, as_index=False)[["cancer", "age"]].max()


def build_task_labels(table: pd.DataFrame, splits: pd.DataFrame, task: Task) -> pd.DataFrame:
    """Return the training labels for `task`. The shuffled task permutes them within the train and validation splits."""
    breasts = aggregate_by_breast(table, task).merge(splits)
    if task is Task.SHUFFLED:
        generator = np.random.default_rng(0)
        for split in ("train", "validation"):
            breasts.loc[breasts.split == split, "cancer"] = generator.permutation(
                breasts.cancer[breasts.split == split]
            )
    return breasts


def read_breast_scores(scores_path: Path, column_name: str) -> pd.DataFrame:
    """Return one row per breast of the table at `scores_path`, with its malignancy score in `column_name`."""
    rows = pd.read_csv(scores_path).rename(columns={"left_malignant": "L", "right_malignant": "R"})
    return rows[["patient_id", "L", "R"]].melt("patient_id", var_name="laterality", value_name=column_name)


def compute_baselines(table: pd.DataFrame, breasts: pd.DataFrame, task: Task) -> dict[str, np.ndarray]:
    """Return two baseline scores for each row of `breasts`.

    One is age alone. The other is a logistic regression on the breast's mean 16 × 16 image, fitted to the train split.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    def read_thumbnail(row: Any) -> np.ndarray:
        thumbnail = cv2.resize(cv2.imread(str(row.file), 0), (16, 16), interpolation=cv2.INTER_AREA) / 255
        thumbnail = 1 - thumbnail if row.machine_id in INVERTED_MACHINES else thumbnail
        return (thumbnail if thumbnail[:, :8].sum() > thumbnail[:, 8:].sum() else thumbnail[:, ::-1]).ravel()

    mean_thumbnails = {
        key: np.mean(list(map(read_thumbnail, rows.itertuples())), axis=0) for key, rows in table.groupby(BREAST_KEY)
    }
    features = np.array([mean_thumbnails[key] for key in zip(breasts.patient_id, breasts.laterality, strict=True)])
    is_train = (breasts.split == "train").to_numpy()
    search = GridSearchCV(LogisticRegression(max_iter=500), {"C": np.logspace(-3, 2, 6)}, scoring="roc_auc")
    classifier = search.fit(features[is_train], breasts.cancer[is_train])
    age = breasts.age.fillna(breasts.age.median())
    by_age = 100 - age if task is Task.DENSITY else age  # Breast density decreases with age.
    return {"by_age": by_age, "thumbnails": classifier.predict_proba(features)[:, 1]}


if __name__ == "__main__":
    typer.run(main)
