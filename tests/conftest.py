from pathlib import Path

import pytest

from tests.peers import skip_missing_dependency

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A temporary `DICOM_AI_HOME`, which isolates every test from the user's models and settings."""
    directory = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("DICOM_AI_HOME", str(directory))
    return directory


@pytest.fixture(scope="session")
def shared():
    """The directory of non-redistributable reference data beside the checkout."""
    if not (SHARED / "exams").is_dir():
        skip_missing_dependency("the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a bundle with random weights and the phantom geometry."""
    from tests.models.nyu.standins import write_random_bundle

    return write_random_bundle(tmp_path_factory.mktemp("tiny")).directory
