"""Cohorts whose exams an earlier release prepared."""

import shutil
from pathlib import Path

import pytest

from dicom_ai.cohort.processing import count_preprocessing_versions, score_members
from dicom_ai.cohort.store import open_cohort
from dicom_ai.errors import DicomAiError
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION
from dicom_ai.phantom import make_study
from tests.cohort.sites import add_study, build_from_rows, read_all_bytes

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def old_cohort(tmp_path):
    """A cohort that release 0.2.0 built with the phantom model, from the study of `save_original_study`."""
    return open_cohort(shutil.copytree(FORMATS / "cohort-2-preprocessing-2", tmp_path / "cohort"))


def save_original_study(directory):
    study = make_study(100, findings=[], breast_size=0.3, rows=416)
    study.save(directory)
    return {"study_instance_uid": study.datasets[0].StudyInstanceUID, "left_malignant": 0, "right_malignant": 0}


def score_versions(cohort):
    return sorted(
        row["preprocessing_version"] for row in score_members(cohort, cohort.members, find_bundle("phantom"), "cpu")
    )


@pytest.mark.parametrize(
    ("sample", "expected_version"),
    [("cohort-1", 1), ("cohort-2", 1), ("cohort-2-preprocessing-2", 2), ("cohort-2-preprocessing-3", 3)],
)
def test_stored_exam_has_version_of_release_that_prepared_it(sample, expected_version):
    """The sample "cohort-2" is "cohort-1" after release 0.2 rebuilt it, which did not prepare its exam again."""
    cohort = open_cohort(FORMATS / sample)
    assert count_preprocessing_versions(cohort.directory, cohort.members) == {expected_version: 1}


def test_score_members_reports_version_that_prepared_exam(old_cohort):
    assert score_versions(old_cohort) == [2]


def test_build_adds_exams_to_older_cohort_only_when_mixing_is_allowed(old_cohort, tmp_path):
    rows = [add_study(tmp_path / "images", 1)]
    original_content = read_all_bytes(old_cohort.directory)
    with pytest.raises(DicomAiError, match=r"has 1 exam with preprocessing version 2, .*`allow_mixed_preprocessing`"):
        build_from_rows(tmp_path / "images", rows, old_cohort.directory, "phantom")
    assert read_all_bytes(old_cohort.directory) == original_content
    result = build_from_rows(tmp_path / "images", rows, old_cohort.directory, "phantom", allow_mixed_preprocessing=True)
    assert score_versions(result.cohort) == [2, PREPROCESSING_VERSION]


def test_build_prepares_older_exam_again_and_deletes_its_cached_features(old_cohort, tmp_path):
    (old_member,) = old_cohort.members
    feature_path = old_cohort.directory / "features" / "key" / Path(old_member.prepared_file).relative_to("prepared")
    feature_path.parent.mkdir(parents=True)
    feature_path.touch()
    rows = [save_original_study(tmp_path / "images" / "original"), add_study(tmp_path / "images", 1)]
    rows[0] |= {"left_benign": 0, "right_benign": 0}
    cohort = build_from_rows(tmp_path / "images", rows, old_cohort.directory, "phantom").cohort
    assert score_versions(cohort) == [PREPROCESSING_VERSION] * 2
    assert {member.patient: member.split for member in cohort.members}[old_member.patient] is old_member.split
    assert not feature_path.exists() and not (cohort.directory / old_member.prepared_file).exists()
