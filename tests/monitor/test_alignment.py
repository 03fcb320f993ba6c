"""Alignment: the quantile mapping, its storage in a bundle, and its effect on results."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import dicom_ai as api
from dicom_ai.analyser.analysis import ALIGNED_NOTE
from dicom_ai.inference.writer import build_score_row
from dicom_ai.models.alignment import Alignment
from dicom_ai.models.bundle import PHANTOM_DIRECTORY, find_bundle, update_manifest
from dicom_ai.models.manifest import ModelRef, OperatingPoint
from dicom_ai.phantom import make_study
from dicom_ai.settings.reading import ReadingSettings
from tests.commands import run_dicom_ai
from tests.monitor.simulation import simulate_scores

REFERENCE_SCORES = simulate_scores(0, 5000)


@pytest.mark.parametrize("seed", range(5))
def test_alignment_preserves_auc_and_restores_reference_quantiles(seed):
    alignment = Alignment.fit("ROOM1", "", simulate_scores(seed + 1, 1000, 1.5), REFERENCE_SCORES)
    later, cancer = np.append(simulate_scores(20, 4000, 1.5), simulate_scores(21, 200, 4.5)), np.arange(4200) >= 4000
    aligned = alignment.apply(later)
    assert roc_auc_score(cancer, aligned) == pytest.approx(roc_auc_score(cancer, later), abs=1e-12)
    assert np.mean(aligned[~cancer] >= np.quantile(REFERENCE_SCORES, 0.9)) == pytest.approx(0.1, abs=0.03)
    assert alignment.apply([0, 1]).tolist() == [0, 1]


def test_alignment_maps_tied_scores_to_mid_rank():
    alignment = Alignment.fit("ROOM1", "", np.repeat([0, 0.5], [800, 200]), np.linspace(0, 1, 1001))
    assert alignment.apply([0, 0.5]) == pytest.approx([0.4, 0.9], abs=0.005)


@pytest.fixture
def model(tmp_path):
    bundle = find_bundle(shutil.copytree(PHANTOM_DIRECTORY, tmp_path / "local"))
    percentiles = tuple(np.percentile(REFERENCE_SCORES, range(101)))
    point = OperatingPoint(
        threshold=percentiles[90], sensitivity=0.8, specificity=0.9, exams=5000, cancers=40, percentiles=percentiles
    )
    return update_manifest(bundle, bundle.manifest.model_copy(update={"operating_point": point}))


def write_score_table(model, directory, values, **columns):
    model_columns = {"model": model.manifest.name, "model_hash": model.manifest.weights_hash}
    table_columns = {"unit": "ROOM2", "software_version": "2.0", "malignant": values, **model_columns, **columns}
    pd.DataFrame(table_columns).to_csv(directory / "scores.csv", index=False)
    return directory / "scores.csv"


def analyse_study(model, station, version):
    images = make_study(1, rows=416).datasets
    for image in images:
        image.StationName, image.SoftwareVersions = station, version
    return next(api.analyse(images, model.directory))


def test_stored_alignment_changes_verdict_and_rank_only_for_its_unit_and_version(capsys, model, tmp_path):
    before = analyse_study(model, "ROOM2", "2.0")
    raw = before.score.malignant
    assert build_score_row(before)["verdict"] == "below"
    lowered = (
        simulate_scores(1, 1000) * raw / np.quantile(REFERENCE_SCORES, 0.96)
    )  # this exam is at the unit's 96th percentile
    result = run_dicom_ai(
        capsys,
        "models",
        "align",
        model.directory,
        write_score_table(model, tmp_path, np.append(REFERENCE_SCORES, lowered)),
    )
    assert "ROOM2, software 2.0 is now aligned" in result.text
    (stored,) = find_bundle(model.directory).manifest.operating_point.alignments
    assert stored.exams == pytest.approx(1000, abs=10)  # the exams since the shift, whose index is estimated

    after = analyse_study(model, "ROOM2", "2.0")
    assert (build_score_row(after)["verdict"], build_score_row(after)["rank"]) == ("above", 10)
    assert ALIGNED_NOTE in after.notes
    assert build_score_row(after)["malignant"] == build_score_row(before)["malignant"]
    assert np.mean(build_score_row(after)["aligned"] > REFERENCE_SCORES) == pytest.approx(0.96, abs=0.015)
    for other in (analyse_study(model, "ROOM1", "2.0"), analyse_study(model, "ROOM2", "2.1")):
        assert build_score_row(other)["verdict"] == "below"
        assert build_score_row(other)["aligned"] is None

    assert run_dicom_ai(capsys, "models", "align", model.directory, "--unit", "ROOM2", "--remove").code == 0
    assert find_bundle(model.directory).manifest == model.manifest


@pytest.mark.parametrize(
    ("values", "columns", "expected_message"),
    [
        (np.sort(simulate_scores(1, 1000)), {}, "rows of ROOM2, software 2.0 are sorted by score"),
        (simulate_scores(1, 299), {}, "299 scored exams are too few"),
        (
            np.append(simulate_scores(1, 900), simulate_scores(2, 100, 9)),
            {},
            "since its scores shifted at exam 901: 100 scored exams",
        ),
        (simulate_scores(1, 1000), {"outcome": ["malignant", *["normal"] * 4] * 200}, "enriched with cancers (20%)"),
        (simulate_scores(1, 1000), {"unit": ["A", "B"] * 500}, "Choose one --unit"),
        (simulate_scores(1, 1000), {"model_hash": "0" * 64}, "None of these scores is from the model"),
    ],
)
def test_align_command_rejects_unsuitable_scores(capsys, model, tmp_path, values, columns, expected_message):
    result = run_dicom_ai(
        capsys, "models", "align", model.directory, write_score_table(model, tmp_path, values, **columns)
    )
    assert result.code == 1
    assert expected_message in result.text
    assert find_bundle(model.directory).manifest == model.manifest


def test_run_monitor_defaults_to_calibration_and_does_not_modify_bundle(model, tmp_path):
    (unit,) = api.run_monitor(
        write_score_table(model, tmp_path, simulate_scores(1, 400, 1)), model=model.directory
    ).units.itertuples()
    assert (unit.status, unit.reference) == ("shifted", "calibration")
    assert unit.threshold == model.manifest.operating_point.threshold
    assert unit.flagged_reference == pytest.approx(0.1)
    assert find_bundle(model.directory).manifest == model.manifest


@pytest.mark.parametrize(
    ("table_settings", "is_calibration_used"),
    [("same", True), ("other", False), ("release 0.1", True), ("no hashes", True)],
)
def test_calibration_is_used_unless_table_states_other_device_settings(
    capsys, model, tmp_path, table_settings, is_calibration_used
):
    calibrated, other = (
        ModelRef.from_manifest(model.manifest, ReadingSettings(devices=[{"station": "ROOM2", "window": window}]))
        for window in (1, 2)
    )
    point = model.manifest.operating_point.model_copy(update={"scored_by": calibrated})
    update_manifest(model, model.manifest.model_copy(update={"operating_point": point}))
    hash_columns = {
        "same": {"model_hash": calibrated.model_hash, "weights_hash": calibrated.weights_hash},
        "other": {"model_hash": other.model_hash, "weights_hash": other.weights_hash},
        "release 0.1": {"model_hash": calibrated.weights_hash},
        "no hashes": {"model_hash": ""},
    }[table_settings]
    table_path = write_score_table(model, tmp_path, simulate_scores(1, 400), **hash_columns)
    (unit,) = api.run_monitor(table_path, model=model.directory).units.itertuples()
    assert unit.reference == ("calibration" if is_calibration_used else "first_exams")
    if hash_columns["model_hash"]:
        text = run_dicom_ai(capsys, "models", "align", model.directory, table_path).text
        assert ("is now aligned" if is_calibration_used else "other device settings") in text


def test_align_command_detects_enriched_cohort_from_label_table(capsys, model, tmp_path):
    table_path = write_score_table(
        model, tmp_path, simulate_scores(1, 1000), accession_number=[f"A{i}" for i in range(1000)]
    )
    for cancer_count, expected_code in ((200, 1), (7, 0)):
        labels = pd.DataFrame({"accession": [f"A{i}" for i in range(1000)], "cancer": np.arange(1000) < cancer_count})
        labels.to_csv(tmp_path / "labels.csv", index=False)
        result = run_dicom_ai(
            capsys, "models", "align", model.directory, table_path, "--labels", tmp_path / "labels.csv"
        )
        assert (result.code, "enriched with cancers (20%)" in result.text) == (expected_code, bool(expected_code))


def test_run_monitor_ignores_scores_that_threshold_does_not_cover(model, tmp_path):
    one_image = np.arange(1000) % 3 == 0
    values = np.where(one_image, simulate_scores(2, 1000, 3), simulate_scores(1, 1000))
    table_path = write_score_table(model, tmp_path, values, method=np.where(one_image, "one-image", "four-view"))
    result = api.run_monitor(table_path, model=model.directory)
    assert result.units[["status", "exams", "not_analysed"]].to_numpy().tolist() == [["steady", 1000, 0]]
    np.testing.assert_array_equal(np.isnan(result.aligned), one_image)


@pytest.mark.parametrize("is_new_version_first", [False, True])
def test_align_uses_highest_preprocessing_version_unless_versions_are_pooled(
    capsys, model, tmp_path, is_new_version_first
):
    def run_align(new_exam_count, *options):
        versions = sorted([2] * 600 + [3] * new_exam_count, reverse=is_new_version_first)
        scores = write_score_table(model, tmp_path, simulate_scores(1, len(versions)), preprocessing_version=versions)
        return " ".join(run_dicom_ai(capsys, "models", "align", model.directory, scores, *options).text.split())

    message = run_align(100)
    assert "100 scored exams are too few" in message and "To add those with preprocessing version 2" in message
    assert not find_bundle(model.directory).manifest.operating_point.alignments
    assert "from 400 exams with preprocessing version 3." in run_align(400)
    message = run_align(100, "--preprocessing-version", 2, "--preprocessing-version", 3)
    assert "from 700 exams with preprocessing versions 2 and 3." in message
