import re
from dataclasses import replace
from io import BytesIO

import highdicom as hd
import pytest
from pydicom.sr.codedict import codes

from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.manifest import Origin
from dicom_ai.models.prediction import Score
from reports import codes as result_codes
from reports.build import build_results
from reports.findings import summarise_analysis
from reports.settings import ResultKind, ResultSettings
from tests.mammogram.images import make_rejection_note
from tests.reports.analyses import (
    CALIBRATED_MODEL,
    MODEL,
    MODEL_WITHOUT_MAPS,
    ONE_IMAGE_CALIBRATED_MODEL,
    analyse_images,
    analyse_partial_exam,
    analyse_phantom,
    analyse_refused_exam,
    build_datasets,
    create_phantom,
    edit_headers,
    encode_file,
    iterate_content_items,
    join_text_values,
    replace_outcome,
    replace_scores,
)

REPORT_KINDS = [ResultKind.REPORT, ResultKind.CAD]


def read_measurements(analysis):
    """Return the measurements in the report of `analysis` by group and name, as highdicom reads them."""
    [report] = build_datasets(analysis, ResultKind.REPORT)
    return {
        group.tracking_identifier: {item.name.meaning: item.value for item in group.get_measurements()}
        for group in hd.sr.srread(BytesIO(encode_file(report))).content.get_image_measurement_groups()
    }


def find_code_values(document, name):
    return [
        item.ConceptCodeSequence[0].CodeValue
        for item in iterate_content_items(document)
        if item.get("ValueType") == "CODE" and item.ConceptNameCodeSequence[0].CodeValue == name.value
    ]


def test_report_contains_breast_and_exam_scores():
    groups = read_measurements(analyse_phantom())
    exam = {"Standard views analysed": 4, "Exam malignant score": 0.8214, "Exam benign finding score": 0.61}
    assert groups.pop("Exam") == exam
    assert groups.pop("Left breast") == {"Malignant score": 0.8214, "Benign finding score": 0.125}
    assert groups.pop("Right breast") == {"Malignant score": 0.0372, "Benign finding score": 0.61}
    assert {name: set(measurements) for name, measurements in groups.items()} == {
        name: {"Depth from chest wall"} for name in ("Mark 1", "Mark 2")
    }


def test_reports_omit_benign_score_when_model_has_none(analysis):
    for kind in REPORT_KINDS:
        assert "benign" not in str(build_datasets(replace_scores(analysis, 0.9, 0.1), kind)[0]).lower()


@pytest.mark.parametrize("kind", [*REPORT_KINDS, ResultKind.PRESENTATION_STATE])
def test_results_contain_no_lesion_size(analysis, kind):
    for document in build_datasets(analysis, kind):
        texts = [str(element.value) for element in document.iterall() if element.VR in ("UT", "ST", "LO", "SH")]
        assert not any(re.search(r"\b[mc]m\b|axis|diameter", text, re.I) for text in texts)


@pytest.mark.parametrize("model", [MODEL, CALIBRATED_MODEL, ONE_IMAGE_CALIBRATED_MODEL])
def test_reports_never_say_below_when_exam_is_partial(model):
    analysis = analyse_partial_exam(model)
    [report], [cad] = (build_datasets(analysis, kind) for kind in REPORT_KINDS)
    assert read_measurements(analysis) == {
        "Exam": {"Standard views analysed": 2},
        "Right breast": {"Malignant score": 0.0372, "Benign finding score": 0.61},
    }
    assert find_code_values(report, result_codes.VERDICT_STATUS) == ["partial"]
    assert find_code_values(cad, codes.DCM.CADProcessingAndFindingsSummary) == [
        "111243"
    ]  # not all algorithms succeeded
    for report_text in join_text_values(report), join_text_values(cad), summarise_analysis(analysis):
        for expected in "PARTIAL EXAM", "Left breast NOT ANALYSED", "does not mean that the study is normal":
            assert expected in report_text
        assert "L-MLO was never received." in report_text and "L-CC came but was not usable: " in report_text
    for result in build_results(analysis, list(ResultKind)):
        assert "PARTIAL, one breast only" in result.dataset.SeriesDescription
        assert "below" not in str(result.dataset).lower()


def test_report_says_above_and_partial_when_partial_exam_is_flagged():
    analysis = replace_scores(analyse_partial_exam(ONE_IMAGE_CALIBRATED_MODEL), right=0.9)
    [report] = build_datasets(analysis, ResultKind.REPORT)
    assert find_code_values(report, result_codes.VERDICT_STATUS) == ["above"]
    assert summarise_analysis(analysis).startswith(
        "ABOVE threshold, rank 10 of 10. PARTIAL EXAM: Left breast NOT ANALYSED."
    )


@pytest.mark.parametrize(
    ("score", "threshold", "expected"),
    [
        (0.39996, 0.4, "Below threshold, rank 7 of 10. Malignant score 0.39996. Site threshold 0.4."),
        (
            0.0043,
            0.00421,
            "ABOVE threshold, rank 1 of 10. Malignant score 0.0043, left breast. Site threshold 0.00421.",
        ),
        (0.5, 0.000012, "ABOVE threshold, rank 8 of 10. Malignant score 0.500, left breast. Site threshold 0.000012."),
    ],
)
def test_rounded_scores_agree_with_verdict(analysis, score, threshold, expected):
    point = analysis.calibration.model_copy(update={"threshold": threshold})
    assert summarise_analysis(replace(replace_scores(analysis, score, 0), calibration=point)) == expected


@pytest.mark.parametrize(
    ("model", "score", "marking_level", "expected"),
    [
        (CALIBRATED_MODEL, 0.0004, None, "Below threshold, rank 1 of 10. Malignant score 0.000. Site threshold 0.4."),
        (MODEL, 0.0004, None, "Malignant score 0.000."),
        (MODEL, 0.1, None, "Malignant score 0.100. Highest in the right breast."),
        (MODEL, 0.1, 0.5, "Malignant score 0.100."),
    ],
)
def test_headline_names_side_only_when_breast_reaches_marking_level(model, score, marking_level, expected):
    analysis = replace_scores(analyse_phantom(model), left=0.0001, right=score)
    assert summarise_analysis(analysis, marking_level=marking_level) == expected
    for kind in REPORT_KINDS:
        [document] = build_datasets(analysis, kind, settings=ResultSettings(marking_level=marking_level))
        assert expected in join_text_values(document)
        assert (" right breast" in join_text_values(document)) == (" right breast" in expected)


@pytest.mark.parametrize(
    ("create_analysis", "expected"),
    [
        (analyse_phantom, r"Malignant score 0.821. Highest in the left breast. Marked in L-\w+, L-\w+."),
        (lambda: replace_scores(analyse_phantom(), 0.002, 0.001), "Malignant score 0.002."),
        (
            analyse_partial_exam,
            "PARTIAL EXAM. Left breast NOT ANALYSED. Right breast: .* This does not mean .* normal.",
        ),
        (analyse_refused_exam, "NOT ANALYSED. This does not mean that the study is normal."),
    ],
)
def test_report_starts_with_one_line_impression(create_analysis, expected):
    [report] = build_datasets(create_analysis(), ResultKind.REPORT)
    language, impression, *_ = report.ContentSequence
    assert (language.RelationshipType, impression.RelationshipType) == ("HAS CONCEPT MOD", "CONTAINS")
    [name] = impression.ConceptNameCodeSequence
    assert (name.CodeValue, name.CodingSchemeDesignator) == ("121073", "DCM")
    warnings = "Research use only. Not for diagnosis. Demonstration model, trained on phantoms."
    assert re.fullmatch(f"{expected} {warnings}", impression.TextValue)


def test_exam_label_has_five_lines_when_headline_has_one():
    analysis = replace_scores(analyse_phantom(replace(MODEL, origin=Origin.NYU)), 0.002, 0.001)
    [report] = build_datasets(analysis, ResultKind.REPORT)
    exam_group = next(item for item in iterate_content_items(report) if join_text_values(item).startswith("Exam\n"))
    assert len(join_text_values(exam_group).splitlines()) == 1 + 5


def test_repeated_view_has_separate_marks():
    analysis = analyse_images(
        [
            *create_phantom().datasets,
            edit_headers(create_phantom(findings=()), StudyInstanceUID=create_phantom().datasets[0].StudyInstanceUID)[
                0
            ],
        ]
    )
    report_text = join_text_values(build_datasets(analysis, ResultKind.REPORT)[0])
    assert sorted(re.findall(r"Mark \d: (.*),", report_text)) == ["L-CC #1", "L-CC #2", "L-MLO"]


def test_marks_agree_across_result_kinds():
    analysis = replace_scores(analyse_images(create_phantom().datasets, model=CALIBRATED_MODEL), 0.5, 0.9)
    report, cad = (
        re.findall(r"Mark (\d): (\S+), middle third", join_text_values(build_datasets(analysis, kind)[0]))
        for kind in REPORT_KINDS
    )
    states = build_datasets(analysis, ResultKind.PRESENTATION_STATE)
    labels = [state.GraphicAnnotationSequence[0].TextObjectSequence[1].UnformattedTextValue for state in states]
    assert report == cad
    assert [(f"AI {mark_number}", view) for mark_number, view in report] == sorted(zip(labels, View, strict=True))
    assert [view[0] for _, view in report] == list("RRLL")


def test_marking_level_setting_changes_mark_count():
    analysis = analyse_images(create_phantom().datasets)
    counts = [
        join_text_values(
            build_datasets(analysis, ResultKind.CAD, settings=ResultSettings(marking_level=level))[0]
        ).count(" third")
        for level in (0.01, None, 0.9)
    ]
    assert counts == [4, 2, 0]


@pytest.mark.parametrize(
    ("score", "verdict_code", "percentile"),
    [(0.0, "below", 0), (0.3999, "below", 63), (0.4, "above", 63), (1, "above", 100)],
)
def test_operating_point_determines_verdict_and_percentile(analysis, score, verdict_code, percentile):
    analysis = replace_outcome(analysis, breasts=dict.fromkeys(Side, Score(benign=0.1, malignant=score)))
    exam = read_measurements(analysis)["Exam"]
    assert (exam["Site threshold"], exam["Percentile at this site"]) == (0.4, percentile)
    assert find_code_values(build_datasets(analysis, ResultKind.REPORT)[0], result_codes.VERDICT_STATUS) == [
        verdict_code
    ]


@pytest.mark.parametrize("covers_one_image", [False, True])
def test_reports_flag_partial_exam_and_rank_it_only_on_calibrated_scale(analysis, covers_one_image):
    point = analysis.calibration.model_copy(update={"covers_one_image": covers_one_image})
    incomplete = analyse_images(create_phantom().datasets[:3], model=replace(MODEL, point=point))
    [report] = build_datasets(incomplete, ResultKind.REPORT)
    assert find_code_values(report, result_codes.VERDICT_STATUS) == ["above"]
    measurements = read_measurements(incomplete)["Exam"]
    assert (measurements["Exam malignant score"], measurements["Site threshold"]) == (0.8214, 0.4)
    assert ("Rank at this site" in measurements) == ("Percentile at this site" in measurements) == covers_one_image
    for document in report, *build_datasets(incomplete, ResultKind.CAD):
        assert ("cannot clear or rank" in join_text_values(document)) != covers_one_image


def test_cad_marks_require_presentation(analysis):
    assert find_code_values(build_datasets(analysis, ResultKind.CAD)[0], codes.DCM.RenderingIntent) == ["111150"] * 4


@pytest.mark.parametrize("kind", REPORT_KINDS)
@pytest.mark.parametrize("create_analysis", [analyse_phantom, analyse_refused_exam])
def test_reports_identify_model_and_omit_threshold_by_default(kind, create_analysis):
    [document] = build_datasets(create_analysis(), kind)
    assert (document.VerificationFlag, document.ContentQualification) == ("UNVERIFIED", "RESEARCH")
    for expected in "Research use only", "trained on phantoms", "Made by a machine", "made-up", MODEL.hash:
        assert expected in join_text_values(document)
    assert "probab" not in str(document).lower()
    assert "threshold" not in str(document)


@pytest.mark.parametrize("kind", REPORT_KINDS)
def test_reports_give_reason_and_no_score_when_not_analysed(kind):
    [document] = build_datasets(analyse_refused_exam(), kind)
    assert "Breast implants" in join_text_values(document)
    assert "does not mean that the study is normal" in join_text_values(document)
    assert "not analysed" in document.SeriesDescription
    assert not any(item.get("ValueType") == "NUM" for item in iterate_content_items(document))


@pytest.mark.parametrize(
    ("create_analysis", "outcome", "detections"),
    [
        (analyse_phantom, "111242", codes.DCM.Succeeded),
        (lambda: analyse_phantom(findings=()), "111241", codes.DCM.Succeeded),
        (lambda: analyse_phantom(MODEL_WITHOUT_MAPS), "111241", codes.DCM.NotAttempted),
        (lambda: analyse_phantom(replace(CALIBRATED_MODEL, maps=())), "111242", codes.DCM.NotAttempted),
        (analyse_refused_exam, "111245", codes.DCM.Failed),
    ],
)
def test_cad_report_distinguishes_no_findings_from_not_attempted(create_analysis, outcome, detections):
    [document] = build_datasets(create_analysis(), ResultKind.CAD)
    assert find_code_values(document, codes.DCM.CADProcessingAndFindingsSummary) == [outcome]
    assert find_code_values(document, codes.DCM.SummaryOfDetections) == [detections.value]


def test_report_lists_excluded_images_and_presentation():
    raw = edit_headers(create_phantom(), PresentationIntentType="FOR PROCESSING", SOPInstanceUID="1.2.3")[0]
    analysis = analyse_images([*create_phantom().datasets, raw])
    [report] = build_datasets(analysis, ResultKind.REPORT)
    assert f"{analysis.exam.left_out[0].reason} (1.2.3)" in join_text_values(report)
    assert f"R-MLO: {analysis.exam.images[3].presentation}" in join_text_values(report)
    series = report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
    assert sum(len(item.ReferencedSOPSequence) for item in series) == 5


def test_results_do_not_reference_rejected_image():
    sources = create_phantom().datasets
    analysis = analyse_images([*sources, make_rejection_note(sources[0])])
    assert [image.superseded for image in analysis.exam.left_out if image.view] == [True]
    for result in build_results(analysis, list(ResultKind)):
        assert sources[0].SOPInstanceUID.encode() not in encode_file(result.dataset)


def test_cad_report_names_unanalysed_breast():
    [document] = build_datasets(analyse_images(create_phantom().datasets[::2]), ResultKind.CAD)
    assert any("Right breast: not analysed." in text.value for text in document.iterall() if text.VR == "UT")


def test_withdrawals_never_say_not_analysed():
    results = build_results(analyse_refused_exam(), list(ResultKind), version=2, withdrawn=True)
    assert all("result WITHDRAWN" in result.dataset.SeriesDescription for result in results)
    _, report, cad = (result.dataset for result in results)
    assert report.ConceptNameCodeSequence[0].CodeValue == "withdrawn" and "RESULT WITHDRAWN" in join_text_values(cad)
    assert "not analysed" not in (join_text_values(report) + join_text_values(cad)).lower()
