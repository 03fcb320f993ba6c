"""The lookup of trainers and the outputs of retrained models, with a plugin that registers a family and a trainer."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save

from dicom_ai.errors import DicomAiError
from dicom_ai.models.bundle import find_bundle, write_bundle
from dicom_ai.outputs import BENIGN, MALIGNANT, DicomCode, OutputSpec
from dicom_ai.training import gmic
from dicom_ai.training.recipe import Mode, Recipe
from dicom_ai.training.record import Record
from dicom_ai.training.train import train
from dicom_ai.training.trainers import find_trainer

DENSITY = OutputSpec(
    name="dense_fraction",
    kind="score",
    level="exam",
    code=DicomCode(value="dense", scheme_designator="99TEST", meaning="Dense tissue fraction"),
)


def declare_outputs(bundle, *outputs):
    """Return `bundle`, rewritten with a manifest that declares `outputs`."""
    manifest = bundle.manifest.model_copy(update={"outputs": outputs})
    return write_bundle(bundle.directory, manifest, bundle.read_weights())


@pytest.fixture
def plugin(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "plugin")


@pytest.fixture
def plugin_parent(plugin, cohort, parent, tmp_path):
    """A bundle of the plugin's family whose weights are all zero."""
    config = {"geometry": cohort.settings.input.geometry}
    manifest = parent.manifest.model_copy(update={"name": "probe", "family": "linear_probe", "design": config})
    weights = save({"head.weight": torch.zeros(2, 2), "head.bias": torch.zeros(2)})
    return write_bundle(tmp_path / "probe", manifest, weights)


@pytest.mark.parametrize("mode", Mode)
def test_train_uses_trainer_registered_by_plugin(cohort, plugin_parent, mode):
    train(cohort, plugin_parent, "local", Recipe(mode, epochs=2))

    bundle = find_bundle("local")
    record = Record.of(bundle.manifest)
    assert bundle.manifest.family == "linear_probe"
    assert bundle.manifest.outputs == ()
    assert load(bundle.read_weights())["head.weight"].any()
    assert record.comparison.parent.value == 0.5
    assert "| Retrained | the linear probe |" in (bundle.directory / "MODEL_CARD.md").read_text()
    if mode is Mode.FULL:
        assert record.history.learning_rate == [0.05, 0.05]
        assert record.history.train_loss[1] < record.history.train_loss[0]
    else:
        assert record.history is None and "penalty" in record.settings


@pytest.mark.parametrize("outputs", [(MALIGNANT, DENSITY), (MALIGNANT, BENIGN, DENSITY)])
def test_train_declares_additional_outputs_that_trainer_selects(cohort, plugin_parent, outputs, caplog):
    train(cohort, declare_outputs(plugin_parent, *outputs), "local", Recipe(Mode.HEAD))

    bundle = find_bundle("local")
    assert bundle.manifest.output_specs == outputs
    card = (bundle.directory / "MODEL_CARD.md").read_text()
    assert "| Additional outputs, not validated | dense_fraction |" in card
    assert "Removed outputs" not in card and "will lack" not in caplog.text


def test_train_reports_parent_outputs_that_trainer_omits(cohort, plugin_parent, caplog):
    train(cohort, declare_outputs(plugin_parent, MALIGNANT, BENIGN, DENSITY), "local", Recipe(epochs=1))

    bundle = find_bundle("local")
    assert bundle.manifest.output_specs == (MALIGNANT, BENIGN)
    assert "| Removed outputs | dense_fraction |" in (bundle.directory / "MODEL_CARD.md").read_text()
    assert "local will lack these outputs of probe: dense_fraction" in caplog.text


def test_train_rejects_invalid_outputs_of_trainer_before_creating_run(cohort, plugin_parent, monkeypatch):
    monkeypatch.setattr(type(find_trainer("linear_probe")), "select_additional_outputs", lambda *_: [DENSITY, DENSITY])
    with pytest.raises(DicomAiError, match=r"'linear_probe' selected invalid outputs: .* is used twice"):
        train(cohort, plugin_parent, "local", Recipe(epochs=1))
    assert not (cohort.directory / "runs").exists()


@pytest.mark.parametrize(
    ("outputs", "expected_message"),
    [
        ((MALIGNANT, DENSITY), r"additional outputs \(dense_fraction\) and the trainer of the family 'nyu' does not"),
        ((DENSITY,), r"has no malignant score \(its outputs: dense_fraction\)"),
    ],
)
def test_train_rejects_parent_with_unsupported_outputs_before_creating_run(cohort, parent, outputs, expected_message):
    parent = replace(parent, manifest=parent.manifest.model_copy(update={"outputs": outputs}))
    with pytest.raises(DicomAiError, match=expected_message):
        train(cohort, parent, "local", Recipe(epochs=1))
    assert not (cohort.directory / "runs").exists()


def test_find_trainer_returns_built_in_trainer_when_plugin_registers_same_name(plugin):
    assert find_trainer("gmic") is gmic.TRAINER


def test_find_trainer_names_entry_point_when_import_fails(plugin):
    with pytest.raises(DicomAiError, match="'missing_module' cannot be loaded from linear_probe_missing:TRAINER"):
        find_trainer("missing_module")


def test_train_names_family_when_it_has_no_trainer(cohort, parent):
    onnx_parent = replace(parent, manifest=parent.manifest.model_copy(update={"family": "onnx"}))
    with pytest.raises(DicomAiError, match=r"family 'onnx' cannot be retrained.*dicom_ai\.trainers.*: gmic, nyu\)"):
        train(cohort, onnx_parent, "local", Recipe(Mode.HEAD))
