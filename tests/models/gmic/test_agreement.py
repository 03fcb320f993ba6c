"""Compares each step with the output of GMIC's published code on real images."""

import json

import numpy as np
import pytest
import torch

from dicom_ai.mammogram.views import View
from dicom_ai.models.common.crop import crop_breast
from dicom_ai.models.gmic import published
from dicom_ai.models.gmic.config import GmicConfig
from dicom_ai.models.gmic.engine import GmicEngine
from dicom_ai.models.gmic.model import load_ensemble
from dicom_ai.models.installing import import_model
from dicom_ai.models.manifest import Origin
from dicom_ai.models.protocol import ImportRequest
from dicom_ai.settings.options import Precision
from tests.models.gmic.standins import get_full_size_checkpoints
from tests.models.reference import get_stored_box, read_reference_images

CONFIG = GmicConfig()
EXPECTED = {"original": "expected.json", "large": "expected_large.json"}


@pytest.fixture(scope="module")
def ensemble(shared, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DICOM_AI_HOME", str(tmp_path_factory.mktemp("home")))
        bundle = import_model(ImportRequest(get_full_size_checkpoints(), "standin")).bundle
    assert (bundle.manifest.family, bundle.manifest.origin) == ("gmic", Origin.UNVERIFIED)
    return load_ensemble(bundle)


def test_published_constants_equal_the_reference(shared):
    reference = json.loads((shared / "gmic" / "published.json").read_text())
    assert (reference["commit"], reference["git_blob_sha1"]) == (published.REPOSITORY.commit, published.BLOB_IDS)
    scores = {
        f"{n}_{view}": pair
        for n, exam in enumerate(published.SAMPLE_SCORES)
        for view, pair in zip(View, exam, strict=True)
    }
    assert scores == {name: (pair["benign"], pair["malignant"]) for name, pair in reference["five_members"].items()}


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("name", EXPECTED)
def test_engine_agrees_with_published_code_on_standin_weights(shared, ensemble, name, precision):
    images, expected = read_reference_images(shared)[name], json.loads((shared / "gmic" / EXPECTED[name]).read_text())
    crops = [crop_breast(image, view, CONFIG.geometry) for image, view in zip(images, View, strict=True)]
    results = GmicEngine(ensemble, CONFIG, precision, "auto").run_members(crops)
    for image, crop, members in zip(images, crops, results, strict=True):
        reference = expected[crop.view]
        assert (get_stored_box(crop, image.shape[1]), list(crop.centre)) == (reference["crop"], reference["centre"])
        assert [list(map(list, member.corners)) for member in members] == [m["patches"] for m in reference["members"]]
        scores = torch.stack([member.scores for member in members])
        if precision is Precision.FP32:
            np.testing.assert_allclose(scores, [(m["benign"], m["malignant"]) for m in reference["members"]], 0, 0.001)
        np.testing.assert_allclose(scores.mean(dim=0), (reference["benign"], reference["malignant"]), 0, 0.02)
        if name == "original":
            maps = np.load(shared / "gmic" / "saliency.npz")[crop.view]
            np.testing.assert_allclose(torch.stack([member.saliency for member in members]), maps, 0, 0.001)
