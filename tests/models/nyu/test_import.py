import json
from pathlib import Path

import pytest
import torch

from dicom_ai.mammogram.views import View
from dicom_ai.models.bundle import find_bundle, get_models_directory
from dicom_ai.models.download import compute_blob_id
from dicom_ai.models.manifest import Origin
from dicom_ai.models.nyu import published
from dicom_ai.models.nyu.config import NyuConfig, OneImageForm
from dicom_ai.models.nyu.model import load_networks
from tests.commands import run_dicom_ai

FOUR_VIEW = published.NYU2.four_view


class TouchOnUnpickle:
    """An object that creates a file when it is unpickled without restrictions."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def edit_checkpoint(path, change):
    content = torch.load(path)
    change(content)
    torch.save(content, path)


def test_blob_id_equals_gits():
    assert compute_blob_id(b"") == "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"


def test_published_constants_equal_the_reference(shared):
    reference = json.loads((shared / "nyu" / "published.json").read_text())
    assert (reference["commit"], reference["git_blob_sha1"]) == (published.REPOSITORY.commit, published.BLOB_IDS)
    for files in (published.NYU1, published.NYU2):
        assert list(map(list, files.sample_scores)) == reference[files.name]
        assert list(files.one_image_scores) == list(reference["single_0_L_CC"][files.name].values())


@pytest.mark.parametrize(("source", "flags"), [("nyu2", []), ("nyu1", ["--image-only"])])
def test_import_keeps_all_weights_and_marks_them_unverified(repository, capsys, source, flags):
    directory, sources = repository
    assert "unverified weights" in run_dicom_ai(capsys, "models", "import", directory, "--name", "mine", *flags).text
    bundle = find_bundle("mine")
    assert bundle.manifest.origin is Origin.UNVERIFIED
    torch.testing.assert_close(load_networks(bundle).state_dict(), sources[source].state_dict(), rtol=0, atol=0)
    assert "mine" in run_dicom_ai(capsys, "models", "list").text
    assert "already" in run_dicom_ai(capsys, "models", "import", directory, "--name", "mine", *flags).text


@pytest.mark.parametrize("name", ["nyu2", "nyu1", "NYU2", "phantom", "../up", ".hidden"])
def test_import_rejects_a_reserved_or_unsafe_name(repository, capsys, name):
    assert run_dicom_ai(capsys, "models", "import", repository[0], "--name", name).code == 1
    assert not get_models_directory().exists()


def test_the_one_image_form_is_optional(repository, capsys):
    (repository[0] / published.NYU2.one_image).unlink()
    run_dicom_ai(capsys, "models", "import", repository[0] / "models", "--name", "mine")
    assert NyuConfig.from_manifest(find_bundle("mine").manifest).architecture.one_image is OneImageForm.NONE


def test_only_a_published_file_is_unpickled_without_restrictions(repository, publish, capsys, tmp_path):
    directory, marker = repository[0], tmp_path / "unpickled"
    edit_checkpoint(directory / FOUR_VIEW, lambda content: content.update(optimiser=TouchOnUnpickle(marker)))
    assert "more than tensors" in run_dicom_ai(capsys, "models", "import", directory, "--name", "mine").text
    assert not marker.exists()
    publish(directory)
    assert "Affero" in run_dicom_ai(capsys, "models", "import", directory, "--name", "nyu2").text
    assert marker.exists()
    assert find_bundle("nyu2").manifest.origin is Origin.NYU


def test_legacy_checkpoint_is_refused_with_a_conversion_that_works(repository, capsys, monkeypatch):
    directory = repository[0] / "models"
    path = repository[0] / FOUR_VIEW
    torch.save(torch.load(path), path, _use_new_zipfile_serialization=False)
    result = run_dicom_ai(capsys, "models", "import", directory, "--name", "mine")
    assert result.code == 1 and "before PyTorch 1.6" in result.text and "damaged" not in result.text
    monkeypatch.chdir(directory)
    exec(result.text[result.text.index("torch.save(") :])
    assert run_dicom_ai(capsys, "models", "import", directory, "--name", "mine").code == 0


def test_published_legacy_checkpoint_with_gpu_tensors_loads_without_a_gpu(repository, publish, capsys):
    path = repository[0] / FOUR_VIEW
    torch.save(torch.load(path), path, _use_new_zipfile_serialization=False)
    assert b"X\x03\x00\x00\x00cpu" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"))
    publish(repository[0])
    assert run_dicom_ai(capsys, "models", "import", repository[0], "--name", "nyu2").code == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("fc1_cc.bias"), "lacks 1 of"),
        (lambda state: state.update(extra=torch.ones(1)), "does not: extra"),
        (lambda state: state.update({"fc1_cc.bias": torch.ones(3)}), "has shape (3,)"),
        (lambda state: state["fc1_cc.bias"].fill_(torch.nan), "not finite"),
        (lambda state: state.update({"four_view_resnet.l_cc.final_bn.bias": torch.ones(16)}), "other copy"),
        (lambda state: state.update(note="text"), "state dict"),
    ],
)
def test_import_rejects_a_mismatched_checkpoint(repository, capsys, change, cause):
    edit_checkpoint(repository[0] / FOUR_VIEW, lambda content: change(content["model"]))
    result = run_dicom_ai(capsys, "models", "import", repository[0], "--name", "mine")
    assert result.code == 1
    assert cause in result.text


@pytest.mark.parametrize("length", [0, 10, 5000, -100])
def test_import_names_a_truncated_file(repository, capsys, length):
    path = repository[0] / FOUR_VIEW
    path.write_bytes(path.read_bytes()[:length])
    result = run_dicom_ai(capsys, "models", "import", repository[0], "--name", "mine")
    assert result.code == 1
    assert path.name in result.text


def test_import_detects_nyu1_when_it_is_the_only_model(repository, capsys):
    (repository[0] / FOUR_VIEW).unlink()
    assert run_dicom_ai(capsys, "models", "import", repository[0], "--name", "mine").code == 0
    assert not NyuConfig.from_manifest(find_bundle("mine").manifest).architecture.heatmaps


def test_one_image_output_layers_of_four_rows_give_the_same_scores(repository, capsys):
    directory, sources = repository

    def keep_four_rows(content):
        content["model"].update({key: value[:4] for key, value in content["model"].items() if "output_layer" in key})

    edit_checkpoint(directory / published.NYU2.one_image, keep_four_rows)
    assert "Warning" not in run_dicom_ai(capsys, "models", "import", directory, "--name", "mine").text
    features = torch.randn(5, 16)
    for view in View:
        actual = load_networks(find_bundle("mine")).one_image_heads(features, view)
        torch.testing.assert_close(actual, sources["nyu2"].one_image_heads(features, view))


@pytest.mark.parametrize("name", ["mine", "nyu2"])
def test_invalid_optional_file_leaves_a_model_for_complete_exams(repository, publish, capsys, name):
    publish(repository[0])
    (repository[0] / published.NYU2.one_image).write_bytes(b"cut off")
    result = run_dicom_ai(capsys, "models", "import", repository[0], "--name", name)
    assert result.code == 0
    assert "no one-image form" in result.text and "ImageHeatmaps__ModeImage_weights.p" in result.text
    bundle = find_bundle(name)
    assert bundle.manifest.origin is Origin.NYU
    assert load_networks(bundle).one_image_heads is None


def test_import_reports_a_directory_with_no_model(tmp_path, capsys):
    assert "holds no model" in run_dicom_ai(capsys, "models", "import", tmp_path, "--name", "mine").text
