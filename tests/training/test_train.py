import itertools
import os
import resource
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dicom_ai.audit.statistics.roc import compute_auc
from dicom_ai.cohort.build import BuildOptions, build_cohort
from dicom_ai.cohort.members import Split
from dicom_ai.cohort.processing import score_members
from dicom_ai.cohort.store import open_cohort
from dicom_ai.errors import DicomAiError
from dicom_ai.inference import score
from dicom_ai.labels.truth import GroundTruth
from dicom_ai.models.bundle import find_bundle, write_bundle
from dicom_ai.models.manifest import OperatingPoint, find_seen_patients, hash_patients
from dicom_ai.models.nyu.config import NyuConfig, OneImageForm
from dicom_ai.models.nyu.engine import NyuEngine
from dicom_ai.models.nyu.model import load_networks
from dicom_ai.training import evaluation, loop
from dicom_ai.training.loader import Loader
from dicom_ai.training.nyu import batch_norm, heads, trainer
from dicom_ai.training.nyu.features import FeatureExtractor
from dicom_ai.training.recipe import Mode, Recipe
from dicom_ai.training.record import Record
from dicom_ai.training.train import train
from tests.cohort.sites import QUIET_PROGRESS
from tests.commands import run_dicom_ai
from tests.models.nyu.standins import create_random_networks, replace_architecture, write_random_bundle

HEAD_RECIPE = Recipe(Mode.HEAD, keep_statistics=True)


def create_variant(parent, directory, **architecture):
    """Return a random bundle in `directory` with another `architecture` and the patch classifier of `parent`."""
    config = replace_architecture(**architecture)
    networks = create_random_networks(config.architecture)
    networks.patch = load_networks(parent).patch
    return write_random_bundle(directory, config=config, networks=networks)


def load_weights(bundle, name_fragment=""):
    return {
        name: value
        for name, value in load_file(bundle.directory / "weights.safetensors").items()
        if name_fragment in name
    }


def has_equal_weights(first, second, name_fragment):
    first, second = load_weights(first, name_fragment), load_weights(second, name_fragment)
    assert first
    return all(torch.equal(value, second[name]) for name, value in first.items())


def test_train_command_installs_bundle_whose_scores_match_model_card(cohort, site, parent, tmp_path, capsys):
    for member in cohort.get_split(Split.TEST):
        (cohort.directory / member.prepared_file).unlink()
    parent = create_variant(parent, tmp_path / "parent", one_image=OneImageForm.SEPARATE_BACKBONES)
    point = OperatingPoint(threshold=0.5, sensitivity=0.9, specificity=0.5, exams=9, cancers=3, percentiles=(0, 1))
    seen = (hash_patients("trained", ["PHANTOM-08"]), hash_patients("calibrated", ["elsewhere"]))
    manifest = parent.manifest.model_copy(update={"operating_point": point, "seen": seen})
    parent = write_bundle(parent.directory, manifest, parent.read_weights())

    args = ["train", cohort.directory, "--from", parent.directory, "--name", "local", "--epochs", 3]
    result = run_dicom_ai(capsys, *args, "--effective-batch", 4)
    bundle = find_bundle("local")
    manifest, record = bundle.manifest, Record.of(bundle.manifest)
    assert record.history.train_loss[-1] < record.history.train_loss[0]
    assert has_equal_weights(parent, bundle, "patch.") and not has_equal_weights(bundle, parent, "towers.cc.first_conv")
    assert NyuConfig.from_manifest(manifest).architecture.one_image is OneImageForm.SHARED_BACKBONES
    assert not load_weights(bundle, "one_image_towers")

    assert (manifest.parent.weights_hash, manifest.operating_point) == (parent.manifest.weights_hash, None)
    patient_ids = [member.patient_id for member in cohort.members]
    assert [(entry.use, find_seen_patients(entry, patient_ids)) for entry in manifest.seen] == [
        ("trained", {"PHANTOM-08"}),
        ("trained", {f"PHANTOM-0{i}" for i in range(8)}),
        ("tuned", {"PHANTOM-08", "PHANTOM-09"}),
    ]
    for path in bundle.directory.iterdir():
        assert b"phantom-0" not in path.read_bytes().lower()
        assert not any(member.study_instance_uid.encode() in path.read_bytes() for member in cohort.members)

    validation_paths = sorted(site.glob("images/[89]-*"))
    for model, recorded_auc in (("local", record.four_view.retrained), (parent.directory, record.four_view.parent)):
        assert recorded_auc.value == compute_auc(
            [row["malignant"] for row in score(validation_paths, model)], [False, True]
        )
    assert score(list(validation_paths[0].iterdir())[:3], "local")[0]["method"] == "one-image"
    card = (bundle.directory / "MODEL_CARD.md").read_text()
    assert record.four_view.verdict in card and record.four_view.verdict in result.text
    assert "unverified weights" in card and "trained or tuned on 1 of the validation patients" in card
    assert (bundle.directory / "curves.png").read_bytes().startswith(b"\x89PNG")
    events = EventAccumulator(str(cohort.directory / "runs" / "local")).Reload()
    logged = [event.value for event in events.Scalars("epoch/validation_loss")]
    assert logged == pytest.approx(record.history.validation_loss)


def test_train_gives_identical_weights_when_repeatedly_interrupted(cohort, parent, monkeypatch):
    recipe = Recipe(epochs=2, effective_batch=4, batch_size=4)
    uninterrupted = train(cohort, parent, "uninterrupted", recipe, QUIET_PROGRESS)
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_S", 0)
    call_counter, collate = itertools.count(1), Loader._collate_batch

    def interrupt_every_second_call(*args):
        """Interrupt in the middle of an epoch, during validation, and directly after an epoch."""
        if next(call_counter) % 2 == 0:
            raise KeyboardInterrupt
        return collate(*args)

    monkeypatch.setattr(Loader, "_collate_batch", interrupt_every_second_call)
    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            train(cohort, parent, "interrupted", recipe, QUIET_PROGRESS)
    with pytest.raises(DicomAiError, match="unfinished run named interrupted has a different parent, recipe"):
        train(cohort, parent, "interrupted", replace(recipe, seed=1), QUIET_PROGRESS)
    with pytest.raises(DicomAiError, match="began with batches of at least 3 exams"):
        train(cohort, parent, "interrupted", replace(recipe, batch_size=1), QUIET_PROGRESS)
    resumed = train(cohort, parent, "interrupted", recipe, QUIET_PROGRESS)
    assert resumed.manifest.weights_hash == uninterrupted.manifest.weights_hash
    assert Record.of(resumed.manifest) == Record.of(uninterrupted.manifest)
    assert not has_equal_weights(uninterrupted, parent, "towers.cc.final_bn.running_mean")
    assert not list(cohort.directory.glob("runs/*/*.pt"))


def test_train_decays_learning_rate_on_plateau_and_keeps_best_epoch(cohort, parent, monkeypatch):
    losses, snapshots = iter([3, 2, 2, 2.5, 1, 4, 4, 4, 4]), []

    def get_next_loss(run, progress):
        snapshots.append(run.model.CC.head.fc1.bias.detach().clone())
        return next(losses)

    monkeypatch.setattr(loop.TrainingRun, "compute_validation_loss", get_next_loss)
    train_members = [
        next(member for member in cohort.get_split(Split.TRAIN) if member.malignant.anywhere is has_cancer)
        for has_cancer in (True, False)
    ]
    small_cohort = replace(cohort, members=[*train_members, *cohort.get_split(Split.VALIDATION)])
    bundle = train(
        small_cohort,
        parent,
        "local",
        Recipe(patience=4, learning_rate=7.6e-4, least_learning_rate=1e-5),
        QUIET_PROGRESS,
    )
    assert Record.of(bundle.manifest).history.learning_rate == pytest.approx([7.6e-4] * 4 + [7.6e-5] * 3 + [1e-5] * 2)
    assert torch.equal(load_weights(bundle)["heads.cc.fc1.bias"], snapshots[4])


def test_small_batches_freeze_batch_norm_and_accumulate_equal_gradients(cohort, parent):
    batch_1_bundle, batch_2_bundle = (
        train(cohort, parent, f"b{size}", Recipe(epochs=2, batch_size=size), QUIET_PROGRESS) for size in (1, 2)
    )
    assert has_equal_weights(batch_1_bundle, parent, "running_") and not has_equal_weights(
        batch_1_bundle, parent, "towers.cc.final_bn.weight"
    )
    histories = [Record.of(bundle.manifest).history for bundle in (batch_1_bundle, batch_2_bundle)]
    assert histories[0].learning_rate[0] == 1e-5
    assert histories[0].validation_loss == pytest.approx(histories[1].validation_loss, rel=1e-4)


def test_scratch_keeps_only_patch_classifier_and_initializes_batch_norm(cohort, parent):
    bundle = train(cohort, parent, "local", Recipe(scratch=True, epochs=1, batch_size=1), QUIET_PROGRESS)
    assert has_equal_weights(bundle, parent, "patch.")
    new_weights, parent_weights = (
        load_weights(model)["towers.cc.first_conv.weight"].flatten() for model in (bundle, parent)
    )
    assert abs(np.corrcoef(new_weights, parent_weights)[0, 1]) < 0.2
    assert (load_weights(bundle)["towers.cc.final_bn.running_var"] != 1).all()


@pytest.mark.parametrize("form", OneImageForm)
def test_head_mode_refits_four_view_and_one_image_heads_on_cached_features(cohort, parent, form, tmp_path, monkeypatch):
    parent = create_variant(parent, tmp_path / "parent", one_image=form)
    bundle = train(cohort, parent, "first", HEAD_RECIPE, QUIET_PROGRESS)
    assert has_equal_weights(parent, bundle, "towers.") and not has_equal_weights(
        parent, bundle, "heads.cc.output_layer"
    )
    assert load_weights(bundle, "one_image_heads")
    assert (Record.of(bundle.manifest).one_image.parent is None) == (form is OneImageForm.NONE)
    if form is not OneImageForm.NONE:
        assert not has_equal_weights(parent, bundle, "one_image_heads.lcc.output_layer")
    monkeypatch.delattr(NyuEngine, "compute_features")
    assert (
        train(cohort, parent, "second", HEAD_RECIPE, QUIET_PROGRESS).manifest.weights_hash
        == bundle.manifest.weights_hash
    )


def test_head_mode_keeps_checkpoint_of_unfinished_run_with_same_name(cohort, parent):
    checkpoint = cohort.directory / "runs" / "local" / "checkpoint.pt"
    checkpoint.parent.mkdir(parents=True)
    checkpoint.write_text("days of training")
    train(cohort, parent, "local", HEAD_RECIPE)
    assert checkpoint.read_text() == "days of training"


def test_benign_targets_are_parent_scores_when_benign_labels_are_missing(cohort, parent, monkeypatch):
    unlabelled = replace(cohort, members=[replace(member, benign=GroundTruth()) for member in cohort.members])
    fit_calls, fit = [], trainer.fit_heads
    monkeypatch.setattr(
        trainer, "fit_heads", lambda layers, *datasets: fit_calls.append(datasets) or fit(layers, *datasets)
    )
    bundle = train(unlabelled, parent, "local", HEAD_RECIPE, QUIET_PROGRESS)
    train_set = fit_calls[0][0]
    expected = heads.compute_breast_scores(load_networks(parent).heads, train_set.features)[:, 0]
    torch.testing.assert_close(train_set.targets.breast_labels[:, 0], expected)
    assert "trained to follow the parent's" in (bundle.directory / "MODEL_CARD.md").read_text()


def test_train_rejects_invalid_arguments_before_creating_run(cohort, parent):
    with pytest.raises(DicomAiError, match="reserved for the published model"):
        train(cohort, parent, "nyu2", Recipe(), QUIET_PROGRESS)
    with pytest.raises(DicomAiError, match="cannot be a model's name"):
        train(cohort, parent, "../elsewhere", Recipe(), QUIET_PROGRESS)
    with pytest.raises(DicomAiError, match="train split has 0 exams with cancer and 4 without"):
        controls = [member for member in cohort.members if not member.malignant.anywhere]
        train(replace(cohort, members=controls), parent, "local", Recipe(), QUIET_PROGRESS)
    with pytest.raises(DicomAiError, match="cannot start from `scratch`"):
        Recipe(Mode.HEAD, scratch=True)
    assert not (cohort.directory / "runs").exists()


def test_retrained_model_scores_with_device_settings_of_cohort(site, parent, tmp_path):
    settings = tmp_path / "settings.toml"
    settings.write_text('[[devices]]\nmanufacturer = "Phantom"\nworking_rows = 320\n')
    options = BuildOptions(str(parent.directory), settings=settings)
    cohort = build_cohort(
        [site / "images"], site / "cohort-labels.csv", tmp_path / "cohort", options, QUIET_PROGRESS
    ).cohort
    bundle = train(cohort, parent, "local", HEAD_RECIPE)
    stripped_manifest = bundle.manifest.model_copy(update={"devices": ()})
    stripped = write_bundle(tmp_path / "stripped", stripped_manifest, bundle.read_weights())

    study = sorted(site.glob("images/8-*"))
    (row,), (stripped_row,) = (score(study, model) for model in ("local", stripped.directory))
    member = next(member for member in cohort.members if member.patient_id == "PHANTOM-08")
    (cohort_row,) = score_members(cohort, [member], bundle, "cpu")
    assert (row["malignant"], row["model_hash"]) == (cohort_row["malignant"], cohort_row["model_hash"])
    assert row["malignant"] != stripped_row["malignant"] and row["model_hash"] != stripped_row["model_hash"]


@pytest.mark.parametrize(("aucs", "expected_statistics"), [([0.7, 0.8], "the site's"), ([0.8, 0.8], "the parent's")])
def test_head_mode_selects_batch_norm_statistics_by_validation_auc(
    cohort, site, parent, aucs, expected_statistics, tmp_path, monkeypatch
):
    parent = create_variant(parent, tmp_path / "parent", one_image=OneImageForm.SEPARATE_BACKBONES)
    mock_aucs, compared_scores, compare = iter(aucs), [], evaluation.compare_aucs
    monkeypatch.setattr(trainer.Candidate, "compute_validation_auc", lambda *_: next(mock_aucs))
    monkeypatch.setattr(batch_norm, "HEATMAP_OFFSETS", (0, -2, -4))
    monkeypatch.setattr(
        FeatureExtractor, "compute_cancer_auc", lambda extractor, *_, **__: 0.9 if extractor.heatmaps.offset else 0.6
    )
    monkeypatch.setattr(trainer, "MAX_ADAPTATION_EXAMS", 4)
    monkeypatch.setattr(
        evaluation, "compare_aucs", lambda members, scores: compared_scores.append(scores) or compare(members, scores)
    )
    bundle = train(cohort, parent, "local", Recipe(Mode.HEAD))
    settings, is_unchanged = Record.of(bundle.manifest).settings, expected_statistics == "the parent's"
    assert (settings["batch_norm_statistics"], settings["train_exams_used"]) == (
        expected_statistics,
        8 if is_unchanged else 4,
    )
    assert settings.get("heat_offset") == (None if is_unchanged else -2)
    assert has_equal_weights(parent, bundle, "patch.classifier.bias") is is_unchanged
    assert ("patch classifier is unchanged" in (bundle.directory / "MODEL_CARD.md").read_text()) is is_unchanged
    for layer in ("patch.norm0", "towers.mlo.final_bn", "one_image_towers.cc.final_bn"):
        assert has_equal_weights(parent, bundle, f"{layer}.running_var") is is_unchanged and has_equal_weights(
            parent, bundle, f"{layer}.weight"
        )
    is_estimated = [value > 0 for value in load_weights(bundle, "num_batches_tracked").values()]
    assert all(is_estimated) if not is_unchanged else not any(is_estimated)

    # The cohort's stored heatmaps are the parent's, and neither evaluation nor scoring may use them after adaptation.
    validation = cohort.get_split(Split.VALIDATION)
    from_files = {row["study_instance_uid"]: row for row in score(sorted(site.glob("images/[89]-*")), "local")}
    from_cohort = {row["study_instance_uid"]: row for row in score_members(cohort, validation, bundle, "cpu")}
    for member, expected_scores in zip(validation, compared_scores[0].retrained[:, 1].tolist(), strict=True):
        for rows in (from_files, from_cohort):
            row = rows[member.study_instance_uid]
            assert [row["left_malignant"], row["right_malignant"]] == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.parametrize(("recipe", "expected_suffix"), [(HEAD_RECIPE, ".npy"), (Recipe(epochs=1), "checkpoint.pt")])
def test_train_names_file_when_write_fails(cohort, parent, recipe, expected_suffix):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500 if expected_suffix == ".npy" else 20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as error:
            train(cohort, parent, "local", recipe)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.filename.endswith(expected_suffix)


def test_train_reports_cohort_path_that_is_not_utf8(cohort, parent):
    directory = cohort.directory.rename(cohort.directory.with_name(os.fsdecode(b"M\xfcller")))
    with pytest.raises(DicomAiError, match="its name is not UTF-8"):
        train(open_cohort(directory), parent, "local", Recipe(epochs=1))
