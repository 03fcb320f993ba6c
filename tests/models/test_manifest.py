"""Model hashes, and the rule for when a threshold applies."""

import json
from pathlib import Path

import pytest

from dicom_ai import analyse, score
from dicom_ai.analyser import SETTINGS_MISMATCH_NOTE
from dicom_ai.mammogram import read
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.models.manifest import Manifest, ModelRef, OperatingPoint
from dicom_ai.models.method import Method
from dicom_ai.phantom import Vendor, make_study
from dicom_ai.settings.reading import DeviceSettings, ReadingSettings
from dicom_ai.tables.reading import read_table
from tests.commands import run_dicom_ai
from tests.models.gmic.standins import write_random_gmic_bundle
from tests.models.nyu.standins import write_random_bundle

DEVICE = DeviceSettings(manufacturer="Phantom", working_rows=380)


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site.toml").write_text('[[devices]]\nmanufacturer = "Phantom"\nworking_rows = 380\n')
    return tmp_path / "site.toml"


def test_model_hash_equals_weights_hash_for_nyu_input(tmp_path):
    manifest = write_random_bundle(tmp_path, input=NYU_INPUT_NEEDS).manifest
    assert ModelRef.from_manifest(manifest, ReadingSettings()).model_hash == manifest.weights_hash


def test_model_uses_device_settings_from_training(tmp_path, site):
    datasets = make_study(0, vendor=Vendor.TABLE).datasets
    plain, trained = (
        write_random_bundle(tmp_path / "a").directory,
        write_random_bundle(tmp_path / "b", devices=(DEVICE,)).directory,
    )
    (by_default,), (by_site,), (by_bundle,) = (
        score(datasets, plain),
        score(datasets, plain, settings=site),
        score(datasets, trained),
    )
    assert by_bundle == by_site
    assert by_default["malignant"] != by_site["malignant"] and by_default["model_hash"] != by_site["model_hash"]


def test_threshold_applies_only_under_calibration_settings(tmp_path, site):
    datasets = make_study(0).datasets
    (row,) = score(datasets, write_random_bundle(tmp_path / "a").directory)
    scored_by = ModelRef(model_hash=row["model_hash"], weights_hash=row["weights_hash"])
    point = OperatingPoint(
        threshold=0.1, sensitivity=0.9, specificity=0.6, exams=99, cancers=20, percentiles=(0, 1), scored_by=scored_by
    )
    calibrated = write_random_bundle(tmp_path / "b", operating_point=point).directory
    (same,), (other,) = analyse(datasets, calibrated), analyse(datasets, calibrated, settings=site)
    assert (same.operating_point, other.operating_point) == (point, None)
    assert SETTINGS_MISMATCH_NOTE in other.notes and SETTINGS_MISMATCH_NOTE not in same.notes


def test_benign_columns_are_none_when_benign_score_is_untrained(tmp_path):
    (row,) = score(make_study(0).datasets, write_random_bundle(tmp_path, benign=False).directory)
    assert (row["benign"], row["left_benign"], row["right_benign"]) == (None, None, None) and row["malignant"]


def test_multiple_models_share_decoding_and_keep_their_scores(tmp_path, capsys, monkeypatch):
    make_study(0).save(images := tmp_path / "images")
    models = ["phantom", write_random_gmic_bundle(tmp_path / "gmic", devices=(DEVICE,)).directory]
    separate_scores = [score(images, model)[0]["malignant"] for model in models]
    decoded, decode = [], read.decode_pixels
    monkeypatch.setattr(read, "decode_pixels", lambda *arguments: decoded.append(1) or decode(*arguments))
    outcome = run_dicom_ai(
        capsys, "score", images, *(f"--model={model}" for model in models), "--output", tmp_path / "s.csv"
    )
    assert outcome.text.count("Scored 1 of 1") == 2 and len(decoded) == 4
    table = read_table(tmp_path / "s.csv")
    assert (table.columns["model"], list(table.parse_numbers("malignant"))) == (
        ["phantom", "tiny-gmic"],
        separate_scores,
    )


def test_cached_model_is_reloaded_when_threshold_changes(tmp_path):
    datasets, verdicts = make_study(0).datasets, []
    for threshold in (None, 0, 1):
        point_fields = {"sensitivity": 0.9, "specificity": 0.6, "exams": 99, "cancers": 20, "percentiles": (0, 1)}
        point = None if threshold is None else OperatingPoint(threshold=threshold, **point_fields)
        verdicts.append(score(datasets, write_random_bundle(tmp_path, operating_point=point).directory)[0]["verdict"])
    assert verdicts == ["no-threshold", "above", "below"]


def test_threshold_applies_to_later_weights_only_under_calibration_settings(tmp_path):
    """Adding the one-image network changes the weights hash of a calibrated bundle."""
    manifest, no_devices, devices = (
        write_random_bundle(tmp_path).manifest,
        ReadingSettings(),
        ReadingSettings(devices=[DEVICE]),
    )
    earlier_manifest = manifest.model_copy(update={"weights_hash": "0" * 64})
    point_fields = {"threshold": 0.1, "sensitivity": 0.9, "specificity": 0.6, "exams": 99, "cancers": 20}
    point = OperatingPoint(
        **point_fields, percentiles=(0, 1), scored_by=ModelRef.from_manifest(earlier_manifest, no_devices)
    )
    manifest = manifest.model_copy(update={"operating_point": point})
    model, model_with_devices = (ModelRef.from_manifest(manifest, site) for site in (no_devices, devices))
    assert manifest.get_operating_point(model, Method.FOUR_VIEW) == point
    assert manifest.get_operating_point(model, Method.ONE_IMAGE) is None
    assert manifest.get_operating_point(model_with_devices) is None
    assert manifest.get_operating_point(model_with_devices, site=devices) is None


def test_manifest_without_declared_outputs_is_stored_unchanged():
    stored = (Path(__file__).parents[1] / "formats" / "bundle-2" / "manifest.json").read_text()
    assert Manifest.model_validate_json(stored).model_dump(mode="json") == json.loads(stored)
