"""Declared outputs, from a plugin's manifest to the score table."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from dicom_ai import DicomAiError, Side, analyse, score
from dicom_ai.analyser import NO_OUTPUT_REASON, Analyser
from dicom_ai.analyser.analysis import VerdictStatus, compute_verdict
from dicom_ai.inference.writer import check_replaceable, is_row_unchanged
from dicom_ai.mammogram.find import build_study
from dicom_ai.models.bundle import compute_weights_hash, export_bundle, find_bundle
from dicom_ai.models.manifest import Manifest
from dicom_ai.models.prediction import Box, CategoryValue, Detection, ImageMap, OutputValue
from dicom_ai.outputs import BENIGN, STANDARD_COLUMNS
from dicom_ai.phantom import make_study
from dicom_ai.tables.reading import read_table
from tests.commands import run_dicom_ai
from tests.inference.tissue_model import TISSUE_COLUMNS, install_tissue_model

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def bundle(monkeypatch, tmp_path):
    return install_tissue_model(monkeypatch, tmp_path / "weights")


def test_score_reports_model_without_malignancy_as_scored_but_not_assessed(bundle):
    (row,) = score(make_study(0).datasets[1::2], "tissue")
    assert tuple(row) == (*STANDARD_COLUMNS, *TISSUE_COLUMNS)
    assert (row["status"], row["verdict"], row["malignant"], row["rank"]) == ("scored", "not-assessed", None, None)
    assert (row["texture"], row["texture_smooth"], row["texture_coarse"]) == ("coarse", 0.25, 0.75)
    assert row["left_coverage"] is None and 0 < row["right_coverage"] < 1


def test_verdict_is_inconclusive_when_model_has_no_malignant_output(bundle):
    (analysis,) = analyse(make_study(0).datasets, "tissue")
    verdict = compute_verdict(analysis)
    assert analysis.is_analysed and analysis.reason is None and analysis.score is None
    assert verdict.status is VerdictStatus.NOT_ASSESSED and verdict.is_inconclusive


def test_iter_outputs_follows_declaration_order(monkeypatch, tmp_path):
    install_tissue_model(monkeypatch, tmp_path, has_malignant_score=True)
    (analysis,) = analyse(make_study(0).datasets, "tissue")
    assert [(spec.name, target) for spec, target, _ in analysis.iter_outputs()] == [
        *(("malignant", side) for side in Side),
        ("texture", None),
        *(("coverage", side) for side in Side),
        *((name, image) for name in ("mask", "regions") for image in analysis.exam.images),
    ]
    assert compute_verdict(analysis).status is VerdictStatus.NO_THRESHOLD


def test_score_command_adds_output_columns_and_replaces_its_own_tables(bundle, tmp_path, capsys):
    make_study(0).save(images := tmp_path / "images")
    output = tmp_path / "scores.csv"
    command = ("score", images, "--output", output, "--model", "phantom")
    assert run_dicom_ai(capsys, *command).code == 0
    assert run_dicom_ai(capsys, *command, "--model", "tissue").text.count("Scored 1 of 1") == 2
    columns = read_table(output).columns
    assert tuple(columns) == (*STANDARD_COLUMNS, *TISSUE_COLUMNS)
    assert (columns["texture"], columns["malignant"][1]) == (["", "coarse"], "")
    assert run_dicom_ai(capsys, *command).code == 0
    assert tuple(read_table(output).columns) == STANDARD_COLUMNS


def test_check_replaceable_rejects_user_column_with_name_of_another_models_output(bundle, tmp_path):
    row = ["phantom" if column == "model" else "" for column in STANDARD_COLUMNS]
    (output := tmp_path / "scores.csv").write_text(f"{','.join(STANDARD_COLUMNS)},texture\n{','.join(row)},smooth\n")
    with pytest.raises(DicomAiError, match="not a table that this command wrote"):
        check_replaceable(output, [Analyser("tissue").model_ref])


def test_is_row_unchanged_ignores_only_new_columns():
    assert is_row_unchanged({"malignant": 0.5}, {"malignant": 0.5, "texture": "coarse"})
    assert not is_row_unchanged({"malignant": 0.5}, {"malignant": 0.6})
    assert not is_row_unchanged({"malignant": 0.5, "texture": None}, {"malignant": 0.5})


@pytest.mark.parametrize(
    ("make_outputs", "expected_reason"),
    [
        (lambda image: [], NO_OUTPUT_REASON),
        (lambda image: [OutputValue("other", 0.5)], "not declared"),
        (lambda image: [OutputValue("coverage", 0.5)], "does not describe an analysed breast"),
        (lambda image: [OutputValue("coverage", float("nan"), Side.LEFT)], "not a valid score"),
        (lambda image: [OutputValue("coverage", 0.5, Side.LEFT)] * 2, "two values"),
        (lambda image: [OutputValue("texture", CategoryValue({"smooth": 1}))], "not a valid category"),
        (lambda image: [OutputValue("texture", CategoryValue({"smooth": 1, "coarse": 1}))], "not a valid category"),
        (lambda image: [OutputValue("mask", ImageMap(np.ones((2, 2)), (2, 2)), image)], "not a valid map"),
        (lambda image: [OutputValue("regions", (Detection(Box(-1, 5, 0, 5), 1),), image)], "not a valid detections"),
    ],
)
def test_analyser_refuses_outputs_that_violate_declaration(bundle, make_outputs, expected_reason):
    analyser = Analyser("tissue")
    predict = analyser.model.predict
    analyser.model.predict = lambda exam: replace(predict(exam), outputs=tuple(make_outputs(exam.images[0])))
    analysis = analyser.analyse(build_study(make_study(0).datasets))
    assert expected_reason in analysis.reason and not list(analysis.iter_outputs())


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"name": "age"}, "reserved"),
        ({"name": "cancer"}, "reserved"),
        ({"name": "malignant"}, "reserved"),
        ({"name": "malignant_left"}, "reserved"),
        ({"name": "texture_smooth", "level": "exam"}, "used twice"),
        ({"kind": "category"}, "two or more distinct categories"),
        ({"kind": "map"}, "needs level=image"),
        (BENIGN.model_dump(), "requires the output 'malignant'"),
    ],
)
def test_manifest_rejects_invalid_declaration(bundle, changes, expected_message):
    fields = bundle.manifest.model_dump(mode="json")
    fields["outputs"][1] |= changes
    with pytest.raises(ValidationError, match=expected_message):
        Manifest(**fields)


def test_weights_hash_covers_declared_outputs(bundle):
    manifest = bundle.manifest.model_copy(update={"outputs": bundle.manifest.outputs[1:]})
    assert compute_weights_hash(bundle.read_weights(), manifest) != bundle.manifest.weights_hash


def test_format_3_sample_loads_and_is_exported_unchanged(bundle, tmp_path):
    sample = find_bundle(FORMATS / "bundle-3")
    exported = export_bundle(sample, tmp_path / "exported")  # which verifies the weights hash
    stored, rewritten = (json.loads((copy.directory / "manifest.json").read_text()) for copy in (sample, exported))
    assert stored["format_version"] == 3 and rewritten.items() >= stored.items()
    assert sample.manifest.outputs == bundle.manifest.outputs
