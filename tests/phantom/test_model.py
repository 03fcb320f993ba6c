"""The packaged phantom model on held-out phantoms, and the command that trains it."""

import itertools
import os

import numpy as np
import pytest

from dicom_ai.analyser import Analyser
from dicom_ai.analyser.marks import mark_images
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.views import Side
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.manifest import Origin, find_seen_patients
from dicom_ai.models.method import Method
from dicom_ai.models.nyu.config import NyuConfig
from dicom_ai.phantom import Finding, Kind, make_study
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC, TRAINED_VENDORS
from dicom_ai.settings.reading import ReadingSettings
from dicom_ai.training.phantom import ARCHITECTURE, GEOMETRY
from tests.commands import run_dicom_ai

FINDINGS = [Finding(*fields) for fields in itertools.product(Side, Kind, (True, False))]


@pytest.fixture(scope="module")
def analyser():
    return Analyser("phantom", reading=ReadingSettings())


def test_bundle_is_small_and_matches_training_configuration():
    bundle = find_bundle("phantom")
    manifest = bundle.manifest
    assert sum(path.stat().st_size for path in bundle.directory.iterdir()) < 3_000_000
    config = NyuConfig.from_manifest(manifest)
    assert (config.geometry, config.architecture, manifest.input) == (GEOMETRY, ARCHITECTURE, PHANTOM_INPUT_SPEC)
    assert manifest.origin is Origin.PHANTOM


@pytest.mark.parametrize(("seed", "case"), list(enumerate(itertools.product(FINDINGS, TRAINED_VENDORS))))
def test_marks_and_scores_locate_malignant_lesion(analyser, seed, case):
    finding, vendor = case
    study = make_study(seed, vendor=vendor, findings=[finding], rows=(416, 832)[seed % 2])
    assert not any(find_seen_patients(seen, [study.datasets[0].PatientID]) for seen in analyser.manifest.seen)
    analysis = analyser.analyse(build_study(study.datasets))

    lesions = {lesion.view: lesion for lesion in study.lesions}
    for marked in mark_images(analysis):
        lesion = lesions.get(marked.image.view)
        if lesion and lesion.malignant:
            assert np.linalg.norm(np.subtract(marked.marks[0].centre, lesion.centre)) < 1.5 * lesion.radius
        else:
            assert not marked.marks
    for side, score in analysis.breasts.items():
        assert (score.malignant > 0.5) == (side is finding.side and finding.malignant)


def test_mimics_raise_heatmap_but_not_overlay_in_normal_breast(analyser):
    images = [
        marked
        for seed in range(60, 64)
        for marked in mark_images(analyser.analyse(build_study(make_study(seed, findings=()).datasets)))
    ]
    assert np.median([marked.prediction.heat.cells.max() for marked in images]) > 0.3
    assert np.median([marked.colour.cells.max() for marked in images]) < 0.01
    without_mimics = analyser.analyse(build_study(make_study(60, findings=(), mimics=False).datasets))
    assert max(prediction.heat.cells.max() for prediction in without_mimics.images) < 0.1


@pytest.mark.parametrize("side", Side)
def test_one_image_method_identifies_side_of_lesion(analyser, side):
    study = make_study(50, findings=[Finding(side, Kind.MASS, malignant=True)], mimics=False)
    analysis = analyser.analyse(build_study(study.datasets[:2]))
    assert analysis.method is Method.ONE_IMAGE
    assert {breast_side for breast_side, score in analysis.breasts.items() if score.malignant > 0.5} == {side}


@pytest.mark.parametrize("side", Side)
def test_one_image_method_identifies_side_despite_mimics(analyser, side):
    for seed in range(50, 60):
        study = make_study(seed, findings=[Finding(side, Kind.MASS, malignant=True)])
        scores = {
            breast_side: score.malignant
            for breast_side, score in analyser.analyse(build_study(study.datasets[:2])).breasts.items()
        }
        assert scores.pop(side) > 0.1 > max(scores.values())


def test_train_command_writes_usable_bundle_without_touching_home(tmp_path, capsys, home):
    outcome = run_dicom_ai(capsys, "phantom", "train", "--output", tmp_path, "--exams", 30, "--epochs", 1)
    assert outcome.code == 0, outcome.text
    assert os.environ["DICOM_AI_HOME"] == str(home) and not any(home.iterdir())

    analysis = Analyser(tmp_path).analyse(build_study(make_study(1, findings=FINDINGS[:1], mimics=False).datasets))
    assert analysis.model.origin is Origin.PHANTOM and find_bundle(tmp_path).manifest.parent is None
    assert find_bundle(tmp_path).manifest.training["settings"]["scratch"]
    left, right = (prediction.heat.cells.max() for prediction in analysis.images[:2])
    assert left > 0.5 > right
