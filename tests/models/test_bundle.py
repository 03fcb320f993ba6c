import json
import shutil
from pathlib import Path

import pytest
import torch

from dicom_ai import analyse, score
from dicom_ai.errors import DicomAiError
from dicom_ai.models.bundle import find_bundle, get_models_directory
from dicom_ai.models.common import devices, fast_backbone
from dicom_ai.models.installing import import_model
from dicom_ai.models.nyu import model
from dicom_ai.models.nyu.config import NyuConfig
from dicom_ai.models.nyu.model import load_networks
from dicom_ai.models.protocol import ImportRequest
from dicom_ai.phantom import make_study
from dicom_ai.settings.options import Precision
from tests.models.nyu.standins import replace_architecture, write_random_bundle


@pytest.fixture
def bundle_copy(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "nyu2"))


def edit_manifest(directory, change):
    manifest = json.loads((directory / "manifest.json").read_text())
    change(manifest)
    (directory / "manifest.json").write_text(json.dumps(manifest))


def test_find_bundle_suggests_fetch_and_ignores_local_directory_with_published_name(bundle_copy, monkeypatch):
    monkeypatch.chdir(bundle_copy.parent)
    with pytest.raises(DicomAiError, match="dicom-ai models fetch"):
        find_bundle("nyu2")


def test_find_bundle_distinguishes_installed_name_from_path(bundle_copy, monkeypatch):
    installed = shutil.copytree(bundle_copy, get_models_directory() / "local")
    local_directory = bundle_copy.rename(bundle_copy.with_name("local"))
    monkeypatch.chdir(local_directory.parent)
    assert find_bundle("local").directory == installed
    assert {find_bundle(spelling).directory.resolve() for spelling in ("./local", "local/", Path("local"))} == {
        local_directory
    }


def test_loading_fails_when_geometry_was_changed(bundle_copy):
    edit_manifest(bundle_copy, lambda manifest: manifest["design"]["geometry"].update(stride=5))
    with pytest.raises(DicomAiError, match="damaged"):
        load_networks(find_bundle(bundle_copy))


def test_find_bundle_asks_for_upgrade_when_format_is_newer(bundle_copy):
    edit_manifest(bundle_copy, lambda manifest: manifest.update(format_version=4, new_field=1))
    with pytest.raises(DicomAiError, match="later release"):
        find_bundle(bundle_copy)


def test_import_model_rejects_existing_bundle(bundle_copy):
    with pytest.raises(DicomAiError, match="is a bundle already"):
        import_model(ImportRequest(bundle_copy, "theirs"))


def test_format_1_bundle_loads_manifest_and_weights():
    bundle = find_bundle(Path(__file__).parents[1] / "formats" / "bundle-1")
    manifest, networks = bundle.manifest, load_networks(bundle)
    assert (manifest.name, manifest.parent.name, NyuConfig.from_manifest(manifest).geometry.patch) == (
        "sample",
        "phantom",
        32,
    )
    assert (manifest.operating_point.threshold, manifest.seen[0].use) == (0.25, "trained")
    image = torch.arange(3 * 64 * 64).sin().view(1, 3, 64, 64)
    assert networks.towers.cc(image).sum().item() == pytest.approx(5.439817, rel=1e-4)
    assert networks.patch(image[:, :1]).sum().item() == pytest.approx(-0.039263, rel=1e-4)


@pytest.mark.parametrize(("error", "arithmetic"), [(0, "bfloat16"), (3, "fp32")])
def test_fast_path_is_checked_once_and_disabled_when_it_disagrees(tiny_model, tmp_path, monkeypatch, error, arithmetic):
    bundle = write_random_bundle(tmp_path, config=replace_architecture(tower_width=16))
    if not devices.has_bfloat16(torch.device("cpu")):
        monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    block = fast_backbone._FastBlock.__call__
    monkeypatch.setattr(
        fast_backbone._FastBlock, "__call__", lambda self, x: block(self, x) + error * (x.dtype is torch.bfloat16)
    )
    assert bundle.load(Precision.FAST, "cpu").arithmetic == arithmetic
    monkeypatch.delattr(model, "_compare_precisions")
    assert bundle.load(Precision.FAST, "cpu").arithmetic == arithmetic


def test_analyse_reuses_model_loaded_by_score(bundle_copy):
    datasets = make_study(0).datasets
    (row,) = score(datasets, bundle_copy)
    (bundle_copy / "weights.safetensors").unlink()
    (analysis,) = analyse(datasets, bundle_copy)
    assert round(analysis.score.malignant, 6) == row["malignant"]
