import base64
import io
import re
import stat

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dicom_ai
from dicom_ai.analyser.marks import mark_images
from dicom_ai.audit.report.review import MARK_COLOUR, draw_marked_image
from dicom_ai.audit.run import run_audit
from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.views import Side
from dicom_ai.phantom import make_study
from dicom_ai.phantom.spec import Finding, Kind


def make_cancer_study(seed, side):
    return make_study(seed, findings=[Finding(side, Kind.MASS, True)])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The image directory and labels of four exams. The first two are mislabelled: a cancer and a normal exam."""
    directory = tmp_path_factory.mktemp("images")
    studies = (
        make_cancer_study(1, Side.LEFT),
        make_study(2, findings=[]),
        make_cancer_study(3, Side.RIGHT),
        make_study(4, findings=[]),
    )
    for index, study in enumerate(studies):
        study.save(directory / str(index))
    ids = [study.datasets[0].PatientID for study in studies]
    labels = pd.DataFrame({"patient": ids, "left_cancer": 0, "right_cancer": [0, 1, 1, 0], "finding": "<b>mass"})
    return directory, labels


def read_exam_sections(directory):
    return (directory / "review.html").read_text().split('<div class="exam">')[1:]


def has_mark(encoded):
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))), int)
    return bool((pixels[..., 0] - pixels[..., 2] > 150).any())


def test_review_shows_largest_errors_with_images_marks_and_labels(site, cli_runner, tmp_path):
    images, labels = site
    labels.to_csv(tmp_path / "labels.csv", index=False)
    cli_runner("score", images, "--model", "phantom", "--output", tmp_path / "scores.csv")
    review = tmp_path / "review"
    options = (
        "--labels",
        tmp_path / "labels.csv",
        "--threshold",
        0.5,
        "--resamples",
        100,
        "--output",
        tmp_path / "audit",
    )
    cli_runner("audit", tmp_path / "scores.csv", *options, "--review", review, "--review-images", images)

    exams = pd.read_csv(review / "exams.csv", keep_default_na=False)
    assert list(exams["patient_id"]) == list(labels["patient"])
    assert list(exams["malignant_error"]) == ["false alarm", "miss", "", ""]
    assert list(exams["right_cancer"]) == [0, 1, 1, 0]
    false_negative, false_positive = read_exam_sections(review)
    assert labels["patient"][1] in false_negative and labels["patient"][0] in false_positive
    assert re.findall(r'class="cancer">\s*<img alt="(.*?)"', false_negative) == ["R-CC", "R-MLO"]
    assert "&lt;b&gt;mass" in false_negative
    for section, marked in ((false_negative, []), (false_positive, ["L-CC", "L-MLO"])):
        jpegs = re.findall(r'alt="(.*?)" src="data:image/jpeg;base64,(.*?)"', section)
        assert [view for view, _ in jpegs] == ["R-CC", "L-CC", "R-MLO", "L-MLO"]
        assert [view for view, encoded in jpegs if has_mark(encoded)] == marked
    assert {stat.S_IMODE(path.stat().st_mode) for path in (review, *review.iterdir())} == {0o700, 0o600}
    assert not any(b"PHANTOM-" in path.read_bytes() for path in (tmp_path / "audit").rglob("*.*"))


@pytest.mark.parametrize("side", Side)
def test_marked_image_has_ring_around_lesion_and_standard_orientation(side):
    study = make_cancer_study(1, side)
    (analysis,) = dicom_ai.analyse(study.datasets, model="phantom")
    (marked,) = (item for item in mark_images(analysis, 0.5) if item.name == f"{side}-CC")
    (lesion,) = (item for item in study.lesions if item.view is marked.image.view)
    marked.image.display[:] = np.minimum(marked.image.display, 100)
    row, column = map(int, lesion.centre)
    marked.image.display[row - 1 : row + 2, column - 1 : column + 2] = 255

    pixels = np.asarray(draw_marked_image(marked.image, marked.marks[:1]))
    ring, spot = np.argwhere((pixels == MARK_COLOUR).all(axis=2)), np.argwhere((pixels > 200).all(axis=2)).mean(axis=0)
    assert (ring.min(axis=0) < spot).all() and (spot < ring.max(axis=0)).all()
    at_left_edge, at_right_edge = pixels[:, 5].mean(), pixels[:, -5].mean()
    assert (at_left_edge > at_right_edge) == (side is Side.LEFT)


def test_review_omits_images_and_marks_when_study_or_score_differs(site, tmp_path):
    images, labels = site
    scores = pd.DataFrame(dicom_ai.score(images, model="phantom"))
    scores.loc[0, "study_instance_uid"] = "2.25.1"
    scores.loc[3, ["left_malignant", "malignant"]] = 0.6
    run_audit(scores, labels=labels, threshold=0.5, resamples=100, review=tmp_path, review_images=images)
    _, other_study, other_score = read_exam_sections(tmp_path)
    assert "No one study" in other_study and "<img" not in other_study
    assert "these files now score" in other_score and other_score.count("<img") == 4


def test_review_shows_images_without_marks_for_external_scores(site, tmp_path):
    images, labels = site
    table = labels.assign(score=[0.9, 0.1, 0.8, 0.2])
    run_audit(table, threshold=0.5, resamples=100, review=tmp_path, review_images=images)
    for section in read_exam_sections(tmp_path):
        assert section.count("<img") == 4 and "There are no marks" in section


def test_review_lists_largest_errors_first_without_images(tmp_path):
    table = pd.DataFrame({"patient": list("abcdef"), "cancer": [1, 1, 1, 0, 0, 0], "score": [3, 1, 2, 7, 9, 4]})
    run_audit(table, threshold=5, resamples=100, review=tmp_path, review_count=2)
    assert [re.search("<code>(.)<", section)[1] for section in read_exam_sections(tmp_path)] == list("bced")


def test_review_rejects_directory_inside_output_or_with_other_files(tmp_path):
    with pytest.raises(DicomAiError, match="a directory outside `output`"):
        run_audit("scores.csv", tmp_path, review=tmp_path / "private")
    (tmp_path / "exams.csv").write_text("a cohort's")
    with pytest.raises(DicomAiError, match=r"would overwrite .*exams\.csv"):
        run_audit("scores.csv", review=tmp_path)
