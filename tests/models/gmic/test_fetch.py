import cv2
import numpy as np
import pytest
import torch

from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.common.crop import crop_breast
from dicom_ai.models.common.window_input import extract_window
from dicom_ai.models.common.windows import select_window
from dicom_ai.models.download import compute_blob_id
from dicom_ai.models.gmic import checkpoints, model, published
from dicom_ai.models.gmic.config import GmicConfig
from dicom_ai.models.gmic.model import load_ensemble
from dicom_ai.models.manifest import Origin
from tests.commands import run_dicom_ai
from tests.models.gmic.standins import create_random_ensemble
from tests.models.mirror import serve_mirror

NARROW_CONFIG = GmicConfig(tower_width=1, patch_width=4)
PUBLISHED_KEYS = {
    "shortcut_bn": "downsample.1",
    "downsample.weight": "downsample.0.weight",
    "shortcut": "downsample.0",
    "tower": "ds_net",
    "patch_network": "dn_resnet",
    "heads.saliency": "left_postprocess_net.gn_conv_last",
    "heads.attention_gate": "mil_attn_U",
    "heads.attention_value": "mil_attn_V",
    "heads.attention_weight": "mil_attn_w",
    "heads.local": "classifier_linear",
    "heads.fusion": "fusion_dnn",
}


def to_published_key(key):
    for name, published_name in PUBLISHED_KEYS.items():
        key = key.replace(name, published_name)
    return key


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A directory laid out as GMIC's repository, and the narrow networks that it holds."""
    monkeypatch.setattr(checkpoints, "GmicConfig", lambda: NARROW_CONFIG)
    ensemble = create_random_ensemble(NARROW_CONFIG)
    (tmp_path / "models").mkdir()
    for member, path in zip(ensemble.members, published.MEMBER_FILES, strict=True):
        state = {to_published_key(key): value for key, value in member.state_dict().items()}
        state["shared_rep_filter.weight"] = torch.ones(16, 16, 4, 4)
        torch.save(state, tmp_path / path)
    return tmp_path, ensemble


def test_import_detects_the_family_and_keeps_all_weights(files, capsys):
    directory, ensemble = files
    assert "unverified weights" in run_dicom_ai(capsys, "models", "import", directory, "--name", "mine").text
    torch.testing.assert_close(load_ensemble(find_bundle("mine")).state_dict(), ensemble.state_dict(), rtol=0, atol=0)
    assert "another blob id" in run_dicom_ai(capsys, "models", "import", directory, "--name", "gmic").text
    (directory / published.MEMBER_FILES[3]).unlink()
    assert "lacks sample_model_4.p" in run_dicom_ai(capsys, "models", "import", directory, "--name", "other").text


@torch.no_grad()
def test_fetch_installs_gmic_and_verify_compares_the_mean_of_all_members(files, capsys, monkeypatch):
    directory, ensemble = files
    (directory / "sample_data" / "images").mkdir(parents=True)
    generator, scores = np.random.default_rng(0), []
    for view in View:
        image = np.pad(generator.integers(1, 2**16, (900, 700), np.uint16), (0, 60))
        cv2.imwrite(
            str(directory / published.get_sample_path(0, view)), image[:, :: 1 if view.side is Side.LEFT else -1]
        )
        crop = crop_breast(image, view, NARROW_CONFIG.geometry)
        window = extract_window(crop, None, select_window(crop, NARROW_CONFIG.geometry, None)).to_array()
        logits = torch.cat([member(torch.from_numpy(window)[None]).fusion_logits for member in ensemble.members])
        scores.append(logits.sigmoid().mean(dim=0).tolist())
    for path in published.BLOB_IDS:
        if (directory / path).exists():
            monkeypatch.setitem(published.BLOB_IDS, path, compute_blob_id((directory / path).read_bytes()))
    monkeypatch.setattr(model, "SAMPLE_SCORES", [scores])

    with serve_mirror(directory) as server:
        monkeypatch.setenv("DICOM_AI_GMIC_SOURCE", server.address)
        assert "Shen et al." in run_dicom_ai(capsys, "models", "fetch", "gmic").text
        assert find_bundle("gmic").manifest.origin is Origin.NYU
        result = run_dicom_ai(capsys, "models", "verify", "gmic")
    assert (result.code, result.text.count("ok    ")) == (0, 8)
    scores[1][1] += 0.002
    result = run_dicom_ai(capsys, "models", "verify", "gmic", "--samples", directory)
    assert (result.code, result.text.count("FAILED")) == (1, 1)
    assert "No model named 'gmic2'" in run_dicom_ai(capsys, "models", "fetch", "gmic2").text
