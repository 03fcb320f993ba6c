import shutil

import pytest

from dicom_ai.cohort.store import open_cohort
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.bundle import find_bundle
from dicom_ai.phantom import Finding, Kind, make_study
from dicom_ai.phantom.study import get_view
from tests.cohort.sites import add_study, build_from_rows, cohort, site  # noqa: F401
from tests.models.gmic.standins import write_random_gmic_bundle
from tests.models.tiles import create_tile

# By patient index. Patients 1, 5, 9... have a cancer on the left, and patients 3, 7, 11... on the right.
MISSING_VIEWS = {0: ["L-CC"], 1: ["R-CC", "R-MLO"], 3: ["L-CC", "L-MLO", "R-MLO"], 9: ["R-CC", "R-MLO"], 10: ["R-MLO"]}

# By patient index, the number of images of L-CC, R-CC, L-MLO and R-MLO. An odd index has a cancer on the left.
IMAGE_COUNTS = [(1, 1, 1, 1), (3, 1, 2, 1), (1, 1, 1, 1), (2, 3, 1, 1), (2, 2, 1, 3), (3, 2, 1, 1), (1, 1, 1, 1)]
TILED_TRAIN_COUNT = 4


@pytest.fixture
def parent(tiny_model):
    """The NYU bundle for which the `cohort` fixture was prepared."""
    return find_bundle(tiny_model)


@pytest.fixture(scope="session")
def gmic(tmp_path_factory):
    return write_random_gmic_bundle(tmp_path_factory.mktemp("gmic"))


@pytest.fixture(scope="session")
def gmic_site(tmp_path_factory, gmic):
    """A directory with 8 training and 4 validation exams, of which 5 lack views. There are no benign labels."""
    directory = tmp_path_factory.mktemp("gmic-site")
    rows = [add_study(directory / "images", index, split="train" if index < 8 else "validation") for index in range(12)]
    for index, views in MISSING_VIEWS.items():
        for view in views:
            next(directory.glob(f"images/{index}-*/{view}.dcm")).unlink()
    for row in rows:
        del row["left_benign"], row["right_benign"]
    rows[1]["right_malignant"] = ""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DICOM_AI_HOME", str(directory / "home"))
        build_from_rows(directory / "images", rows, directory / "cohort", gmic.directory)
    return directory


@pytest.fixture
def gmic_cohort(gmic_site, tmp_path):
    return open_cohort(shutil.copytree(gmic_site / "cohort", tmp_path / "gmic-cohort"))


def save_tiled_study(directory, index):
    """Save the study of `IMAGE_COUNTS[index]` and return its label row. Only a view's last image has the cancer."""
    has_cancer = index % 2
    study = make_study(index, findings=[Finding(Side.LEFT, Kind.MASS, malignant=True)] * has_cancer)
    normal_studies = [make_study(100 * tile_index + index, findings=[]) for tile_index in (1, 2)]
    directory.mkdir(parents=True)
    for original in study.datasets:
        view = get_view(original)
        sources = [*normal_studies[: IMAGE_COUNTS[index][list(View).index(view)] - 1], study]
        tiles = [create_tile(original, source, minute) for minute, source in enumerate(sources)]
        for tile_index, tile in enumerate(tiles if len(tiles) > 1 else [original]):
            tile.save_as(directory / f"{view}-{tile_index}.dcm", enforce_file_format=True)
    labels = {"left_malignant": has_cancer, "right_malignant": 0, "left_benign": 0, "right_benign": int(index == 3)}
    split = "train" if index < TILED_TRAIN_COUNT else "validation"
    return {"study_instance_uid": study.datasets[0].StudyInstanceUID, **labels, "split": split}


@pytest.fixture(scope="session")
def tiled_site(tmp_path_factory, gmic):
    """A directory with the cohorts `nyu` and `gmic` of the exams in `IMAGE_COUNTS`."""
    directory = tmp_path_factory.mktemp("tiled-site")
    rows = [save_tiled_study(directory / "images" / str(index), index) for index in range(len(IMAGE_COUNTS))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DICOM_AI_HOME", str(directory / "home"))
        for family, model in (("nyu", "phantom"), ("gmic", gmic.directory)):
            build_from_rows(directory / "images", rows, directory / family, model)
    return directory


@pytest.fixture(params=["nyu", "gmic"])
def tiled_parent(request, gmic):
    """The phantom model, which detects the phantoms' cancers, or a random GMIC."""
    return gmic if request.param == "gmic" else find_bundle("phantom")


@pytest.fixture
def tiled_cohort(tiled_site, tiled_parent, tmp_path):
    return open_cohort(shutil.copytree(tiled_site / tiled_parent.manifest.family, tmp_path / "tiled-cohort"))
