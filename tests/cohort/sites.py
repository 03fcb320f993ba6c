"""Fixtures: the images and labels of a small site, and a cohort built from them."""

import shutil

import pytest
from rich.console import Console
from rich.progress import Progress

from dicom_ai.cohort.build import BuildOptions, build_cohort
from dicom_ai.cohort.store import open_cohort
from dicom_ai.mammogram.views import Side
from dicom_ai.phantom import Finding, Kind, make_study
from dicom_ai.tables.writing import write_csv

QUIET_PROGRESS = Progress(disable=True, console=Console(quiet=True))


def add_study(images, seed, cancer=None, edit=None, **columns):
    """Save a phantom study under `images` and return its label row. By default, an odd `seed` has cancer."""
    cancer = bool(seed % 2) if cancer is None else cancer
    side = Side.LEFT if seed % 4 == 1 else Side.RIGHT
    study = make_study(seed, findings=[Finding(side, Kind.MASS, malignant=True)] * cancer)
    for dataset in study.datasets if edit else ():
        edit(dataset)
    uid = study.datasets[0].StudyInstanceUID
    study.save(images / f"{seed}-{uid[-6:]}")
    labels = {f"{breast.name.lower()}_malignant": int(cancer and breast is side) for breast in Side}
    return {"study_instance_uid": uid, **labels, "left_benign": 0, "right_benign": 0, **columns}


def write_labels(path, rows):
    write_csv(path, list(rows[0]), rows)
    return path


def read_all_bytes(directory):
    """Return the concatenated content of all files under `directory`, in lower case."""
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file()).lower()


def build_from_rows(images, rows, directory, model, **options):
    labels = write_labels(directory.with_name(f"{directory.name}-labels.csv"), rows)
    return build_cohort([images], labels, directory, BuildOptions(str(model), **options), QUIET_PROGRESS)


@pytest.fixture(scope="session")
def site(tmp_path_factory, tiny_model):
    """A directory with `images`, `cohort-labels.csv` and `cohort`: 8 exams to train on, 2 to validate and 4 to test."""
    directory = tmp_path_factory.mktemp("site")
    splits = ["train"] * 8 + ["validation"] * 2 + ["test"] * 4
    rows = [add_study(directory / "images", seed, split=split) for seed, split in enumerate(splits)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DICOM_AI_HOME", str(directory / "home"))
        build_from_rows(directory / "images", rows, directory / "cohort", tiny_model)
    return directory


@pytest.fixture
def cohort(site, tmp_path):
    """A copy of the site's cohort that a test may change."""
    return open_cohort(shutil.copytree(site / "cohort", tmp_path / "cohort"))
