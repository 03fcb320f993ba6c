"""Compares the scores of GMIC's real first member on a real cancer with those of the published code."""

import json

import numpy as np
import pytest
import safetensors.torch

import dicom_ai
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.bundle import write_bundle
from dicom_ai.models.common.checkpoints import Checkpoint, serialize_weights
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.models.common.crop import crop_breast
from dicom_ai.models.gmic.checkpoints import load_member
from dicom_ai.models.gmic.config import GmicConfig
from dicom_ai.models.gmic.engine import GmicEngine
from dicom_ai.models.gmic.networks import Ensemble
from dicom_ai.models.manifest import Manifest, Origin
from dicom_ai.phantom.scanner import StudyMetadata, build_dataset, build_identity_presentation
from dicom_ai.settings.options import Precision
from tests.models.reference import read_facing_right, read_reference_images

CONFIG = GmicConfig(top_shares=(0.02,))
TOLERANCES = {Precision.FP32: 0.0002, Precision.FAST: 0.02}


@pytest.fixture(scope="module")
def ensemble(shared):
    ensemble = Ensemble(CONFIG)
    tensors = safetensors.torch.load_file(shared / "real" / "gmic_member_1.safetensors")
    load_member(ensemble.members[0], Checkpoint("gmic_member_1.safetensors", tensors, is_published=True))
    return ensemble


@pytest.fixture(scope="module")
def published_scores(shared):
    scores = json.loads((shared / "gmic" / "published.json").read_text())["scores_of_model_1"]
    return {name: (score["benign"], score["malignant"]) for name, score in scores.items()}


@pytest.fixture(scope="module")
def cancer_image(shared):
    return read_facing_right(shared / "real" / "1_R-CC.png", View.R_CC)


@pytest.mark.parametrize("precision", Precision)
def test_engine_gives_the_published_scores(shared, ensemble, published_scores, cancer_image, precision):
    images = [
        (f"0_{view}", view, image) for view, image in zip(View, read_reference_images(shared)["original"], strict=True)
    ]
    images.append(("1_R-CC", View.R_CC, cancer_image))
    crops = [crop_breast(image, view, CONFIG.geometry) for _, view, image in images]
    scores = [member.scores for (member,) in GmicEngine(ensemble, CONFIG, precision, "auto").run_members(crops)]
    expected = [published_scores[name] for name, _, _ in images]
    np.testing.assert_allclose(scores, expected, rtol=0, atol=TOLERANCES[precision])


def test_cancer_in_a_dicom_image_keeps_its_score_and_side(ensemble, published_scores, cancer_image, tmp_path):
    fields = {"name": "member-1", "origin": Origin.UNVERIFIED, "licence": "AGPL-3.0", "input": NYU_INPUT_NEEDS}
    manifest = Manifest(family="gmic", design=CONFIG.to_dict(), **fields)
    write_bundle(tmp_path / "model", manifest, serialize_weights(ensemble))
    visit = StudyMetadata("NYU 1", "NYU^Sample1", "NYU-1", "NYU sample exam", manufacturer="")
    dataset = build_dataset(
        visit, View.R_CC, np.ascontiguousarray(cancer_image[:, ::-1]), 0.07, build_identity_presentation(16)
    )
    (analysis,) = dicom_ai.analyse([dataset], tmp_path / "model", precision="fp32")
    assert list(analysis.breasts) == [Side.RIGHT]
    assert (analysis.score.benign, analysis.score.malignant) == pytest.approx(published_scores["1_R-CC"], abs=0.001)
