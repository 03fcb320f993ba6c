"""Tests that the outputs of a model from another package reach the score table, the reports and HL7."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from hl7apy.parser import parse_message
from pydicom.sr.codedict import codes

from dicom_ai import Side, analyse, score
from dicom_ai.models.prediction import CategoryValue, OutputValue, Refusal
from dicom_ai.outputs import Category, DicomCode, OutputSpec
from dicom_ai.phantom import make_study
from reports import codes as result_codes
from reports.build import build_results
from reports.findings import NOT_NORMAL_NOTICE, summarise_analysis
from reports.further_outputs import describe_outputs
from reports.images import summary
from reports.images.drawing import render_text
from reports.settings import ResultKind
from reports.worklist import DeliveryHistory, Routing, WorklistVerdict, build_messages, encode_message, read_verdict
from tests.inference.tissue_model import install_tissue_model
from tests.reports.analyses import (
    ANALYSED_AT,
    analyse_partial_exam,
    build_datasets,
    iterate_content_items,
    join_text_values,
    replace_outcome,
)
from tests.reports.validators import find_errors, find_template_errors, save_results

IMAGE_CATEGORY = OutputSpec(
    name="sharpness",
    kind="category",
    level="image",
    code=DicomCode(value="sharpness", scheme_designator="99OTHER", meaning="Blur | motion"),
    categories=[
        Category(name=name, code=DicomCode(value=name, scheme_designator="99OTHER", meaning=f"{name} ^ & ~"))
        for name in ("sharp", "blurred")
    ],
)


@pytest.fixture
def tissue_analysis(request, monkeypatch, tmp_path):
    """The plugin's analysis of the right breast alone. An indirect parameter of True adds a malignant score."""
    install_tissue_model(monkeypatch, tmp_path / "weights", has_malignant_score=getattr(request, "param", False))
    [analysis] = analyse(make_study(0).datasets[1::2], "tissue")
    return analysis


def add_output(analysis, spec, value, target):
    model = replace(analysis.model, outputs=(*analysis.model.outputs, spec))
    outputs = (*analysis.outcome.outputs, OutputValue(spec.name, value, target))
    return replace(replace_outcome(analysis, outputs=outputs), model=model)


def add_image_category(analysis):
    value = CategoryValue({"sharp": 0.9, "blurred": 0.1})
    return add_output(analysis, IMAGE_CATEGORY, value, analysis.exam.images[0])


def find_items(parent, code_value):
    return [
        item
        for item in iterate_content_items(parent)
        if any(code.CodeValue == code_value for code in item.get("ConceptNameCodeSequence", ()))
    ]


def parse_observations(message):
    """Return OBX-2, OBX-5 and OBX-11 by code and sub-ID, once hl7apy has validated `message`."""
    parsed_message = parse_message(encode_message(message, Routing(), ANALYSED_AT))
    parsed_message.validate()
    groups = parsed_message.oru_r01_patient_result.oru_r01_order_observation.oru_r01_observation
    return {
        (obx.obx_3.ce_1.value, obx.obx_4.value): tuple(
            field.value if field else "" for field in (obx.obx_2, obx.obx_5, obx.obx_11)
        )
        for obx in (group.obx for group in groups)
    }


@pytest.mark.parametrize(("has_malignant_score", "expected_verdict"), [(False, "not-assessed"), (True, "no-threshold")])
def test_plugin_outputs_reach_table_report_and_hl7(monkeypatch, tmp_path, has_malignant_score, expected_verdict):
    install_tissue_model(monkeypatch, tmp_path, has_malignant_score=has_malignant_score)
    datasets = make_study(0).datasets
    [row], [analysis] = score(datasets, "tissue"), analyse(datasets, "tissue")
    assert (row["verdict"], row["texture"]) == (expected_verdict, "coarse")
    assert row["left_coverage"] != row["right_coverage"]

    [report] = build_datasets(analysis, ResultKind.REPORT)
    [texture] = find_items(report, "texture")
    assert (texture.ValueType, texture.ConceptCodeSequence[0].CodeValue) == ("CODE", "coarse")
    coverages = {
        find_items(item, codes.SCT.Laterality.value)[0].ConceptCodeSequence[0].CodeMeaning: float(
            item.MeasuredValueSequence[0].NumericValue
        )
        for item in find_items(report, "coverage")
    }
    assert coverages == pytest.approx({"Left": row["left_coverage"], "Right": row["right_coverage"]}, abs=1e-6)
    assert [item.CodingSchemeDesignator for item in report.CodingSchemeIdentificationSequence] == [
        "99DICOMAI",
        "99TISSUE",
    ]

    [observations] = map(parse_observations, build_messages(report))
    assert observations["verdict", "tissue"][1].startswith(f"{expected_verdict}^")
    assert observations["texture", "tissue"] == ("CE", "coarse^Coarse^99TISSUE", "R")
    for side_name, coverage in coverages.items():
        value_type, value, status = observations["coverage", f"tissue {side_name} breast"]
        assert (value_type, float(value), status) == ("NM", coverage, "R")


def test_image_output_names_its_image_and_escapes_hl7_delimiters(tissue_analysis):
    image = tissue_analysis.exam.images[0]
    [report] = build_datasets(add_image_category(tissue_analysis), ResultKind.REPORT)
    [item] = [item for item in find_items(report, "sharpness") if item.ConceptCodeSequence[0].CodeValue == "sharp"]
    [source] = find_items(item, codes.SCT.Source.value)
    assert source.ReferencedSOPSequence[0].ReferencedSOPInstanceUID == image.header.SOPInstanceUID
    [observations] = map(parse_observations, build_messages(report))
    assert observations["sharpness", f"tissue {image.view}"] == ("CE", r"sharp^sharp \S\ \T\ \R\^99OTHER", "R")
    assert observations["sharpness", "tissue L-CC"] == ("CE", "", "X")


def test_detections_have_coordinates_like_every_group_that_ohif_draws(tissue_analysis):
    [report] = build_datasets(tissue_analysis, ResultKind.REPORT)
    outlines = [
        [list(item.GraphicData) for item in iterate_content_items(group) if item.ValueType == "SCOORD"]
        for group in find_items(report, codes.DCM.MeasurementGroup.value)
    ]
    assert len(outlines[0]) == 1
    assert outlines[1:] == [[[10, 10, 20, 10, 20, 20, 10, 20, 10, 10]]] * 2
    assert [item.MeasuredValueSequence[0].NumericValue for item in find_items(report, "detection-score")] == [0.5] * 2


def test_correction_and_withdrawals_delete_earlier_output_values(tissue_analysis):
    [report] = build_datasets(tissue_analysis, ResultKind.REPORT)
    old_header = deepcopy(report)
    old_header.PatientID = "another"
    history = DeliveryHistory([old_header], [old_header, report])
    refiling, correction = map(parse_observations, build_messages(report, history))
    assert correction["coverage", "tissue Left breast"] == ("NM", '""', "D")
    assert correction["texture", "tissue"] == ("CE", "coarse^Coarse^99TISSUE", "C")

    refusal = replace(tissue_analysis, outcome=Refusal(tissue_analysis.exam, "wrong patient"))
    [withdrawal_report] = build_datasets(refusal, ResultKind.REPORT, withdrawn=True)
    [withdrawal] = map(parse_observations, build_messages(withdrawal_report))
    for observations in refiling, withdrawal:
        assert observations["texture", "tissue"] == ("CE", '""', "W")
        assert observations["coverage", "tissue Right breast"] == ("NM", '""', "W")


def test_output_with_code_of_exam_score_does_not_change_verdict():
    analysis = analyse_partial_exam()
    code = DicomCode(value=result_codes.EXAM_MALIGNANT_SCORE.value, scheme_designator="99DICOMAI", meaning="Other")
    spec = OutputSpec(name="other", kind="score", level="breast", code=code)
    analysis = add_output(analysis, spec, np.float32(0.25), Side.RIGHT)
    [report] = build_datasets(replace(analysis, outcome=Refusal(analysis.exam, "no image")), ResultKind.REPORT)
    assert read_verdict(report) is WorklistVerdict.NOT_ANALYSED
    assert describe_outputs(analysis) == ["Other: right 0.250, left not analysed"]


@pytest.mark.parametrize("tissue_analysis", [False, True], indirect=True)
def test_summary_has_one_line_for_each_exam_or_breast_output(tissue_analysis, monkeypatch):
    texts = []
    monkeypatch.setattr(summary, "render_text", lambda text, *args: texts.append(text) or render_text(text, *args))
    build_results(add_image_category(tissue_analysis), [ResultKind.SUMMARY])
    [coverage] = [value for spec, _, value in tissue_analysis.iter_outputs() if spec.name == "coverage"]
    assert [text for text in texts if text.startswith(("Texture", "Coverage", "Blur"))] == [
        "Texture: Coarse",
        f"Coverage: right {coverage:.3f}, left not analysed",
    ]


def test_no_result_is_reassuring_when_malignancy_is_not_assessed(tissue_analysis):
    datasets = {result.kind: result.dataset for result in build_results(tissue_analysis, list(ResultKind))}
    assert set(datasets) == {ResultKind.SUMMARY, ResultKind.REPORT, ResultKind.CAD}
    assert all(": not assessed, " in dataset.SeriesDescription for dataset in datasets.values())
    report, cad_report = datasets[ResultKind.REPORT], datasets[ResultKind.CAD]
    for text in join_text_values(report), join_text_values(cad_report), summarise_analysis(tissue_analysis):
        assert "MALIGNANCY NOT ASSESSED" in text and NOT_NORMAL_NOTICE in text and "L-CC was never received." in text
    [cad_summary] = find_items(cad_report, codes.DCM.CADProcessingAndFindingsSummary.value)
    assert cad_summary.ConceptCodeSequence[0].CodeValue == codes.DCM.NoAlgorithmsSucceededWithoutFindings.value
    [message] = build_messages(report)
    assert message.content.verdict is WorklistVerdict.NOT_ASSESSED
    assert NOT_NORMAL_NOTICE in message.content.notes[0]
    assert parse_observations(message)["exam-malignant", "tissue"] == ("NM", "", "X")


@pytest.mark.parametrize("tissue_analysis", [False, True], indirect=True)
def test_results_with_further_outputs_are_valid(tissue_analysis, tmp_path):
    results = build_results(add_image_category(tissue_analysis), list(ResultKind))
    summary_path, *report_paths = save_results(results, tmp_path)
    assert find_errors("dciodvfy", summary_path) == []
    for path in report_paths:
        assert find_errors("dciodvfy", path) + find_errors("dsrdump", path) == []


@pytest.mark.parametrize(("kind", "template"), [(ResultKind.REPORT, 1500), (ResultKind.CAD, 4000)])
def test_reports_with_further_outputs_follow_their_templates(tissue_analysis, kind, template, tmp_path):
    [path] = save_results(build_results(add_image_category(tissue_analysis), [kind]), tmp_path)
    assert find_template_errors(path, template) == []
