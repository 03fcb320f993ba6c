"""Task planning: silent and shown models, rules, and versions."""

from datetime import date, datetime

import pytest

from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram import read
from scp.database.schema import Stage
from scp.settings import Rule
from scp.workers import process
from scp.workflow import SECONDS_PER_DAY
from scp.workflow.messages import StudyAttributes
from scp.workflow.planning import find_matching_rule
from tests.reports.analyses import join_text_values
from tests.scp.workflow.local_node import copy_images, create_exam, retake_exam

SILENT, SHOWN = {"tiny": True}, {"tiny": False}


def test_silent_study_stays_silent_until_released(local_node):
    local_node.restart_node(SILENT)
    images = create_exam()
    assert local_node.process_images(images[:3]).stage is Stage.RECORDED
    local_node.restart_node(SHOWN | {"renamed": False})
    local_node.process_images(images)
    local_node.operator.retry_studies([images[0].AccessionNumber])
    local_node.run_until_idle()
    local_node.process_images(merged := copy_images(images, StudyInstanceUID="2.25.5", PatientID="MERGED"))
    assert not local_node.archive.exists()

    first = local_node.get_study(merged).analyses
    assert local_node.operator.release_studies(local_node.operator.find_silent_studies("tiny"), "tiny") == (1, 0)
    local_node.run_until_idle()
    assert (len(local_node.read_delivered(merged)), local_node.read_delivered(images)) == (1, [])
    assert {
        analysis.model: (analysis.shown, analysis.version) for analysis in local_node.get_study(merged).analyses
    } == {
        "tiny": (True, 1),
        "renamed": (False, 1),
    }
    assert {analysis.model: analysis.row for analysis in local_node.get_study(merged).analyses} == {
        analysis.model: analysis.row for analysis in first
    }


@pytest.mark.parametrize("phases", [(SILENT, SHOWN), (SHOWN, SILENT)])
@pytest.mark.parametrize("analysed", [False, True])
def test_study_is_silent_when_phase_changes_during_processing(local_node, phases, analysed):
    local_node.restart_node(phases[0])
    local_node.send_images(create_exam())
    local_node.advance_clock(1)
    if analysed:
        list(local_node.iter_steps())
        assert local_node.latest_study.stage is Stage.HELD
    local_node.restart_node(phases[1])
    local_node.run_until_idle()
    assert (local_node.latest_study.outcome, local_node.archive.exists()) == ("scored", False)


def test_sent_result_is_corrected_when_model_has_become_silent(local_node):
    local_node.process_images(images := create_exam())
    local_node.restart_node(SILENT)
    local_node.process_images(retake_exam(images, datetime(2024, 1, 15, 11)))
    assert len(local_node.read_delivered(images)) == 2


def test_retired_model_result_is_withdrawn_when_study_changes(local_node):
    local_node.process_images(images := create_exam())
    local_node.restart_node({"newer": False})
    local_node.process_images(retake_exam(images, datetime(2024, 1, 15, 11)))
    assert {analysis.model: analysis.outcome for analysis in local_node.get_study(images).analyses} == {
        "tiny": "withdrawn",
        "newer": "scored",
    }
    assert len(local_node.read_delivered(images)) == 3


def test_silent_score_is_not_counted_as_delivered_when_other_result_is_withdrawn(local_node):
    local_node.process_images(images := create_exam())
    local_node.restart_node({"newer": True})
    local_node.process_images(retake_exam(images, datetime(2024, 1, 15, 11)))
    assert {group: count for group, count in local_node.records.count_by_group().items() if count} == {"silent": 1}


def test_late_exam_is_silent_when_dated_in_silent_phase(local_node):
    local_node.restart_node(SILENT)
    missed = create_exam(datetime.fromtimestamp(local_node.clock.now + SECONDS_PER_DAY))
    local_node.advance_clock(3 * SECONDS_PER_DAY)
    local_node.restart_node(SHOWN)
    assert local_node.process_images(missed).stage is Stage.RECORDED
    assert local_node.process_images(create_exam(datetime.fromtimestamp(local_node.clock.now))).stage is Stage.DELIVERED


@pytest.mark.parametrize("first_version", ["silent", "passed over", "never tried"])
def test_first_sent_result_references_no_predecessor(local_node, first_version):
    images = create_exam()
    if first_version == "silent":
        local_node.restart_node(SILENT)
        local_node.process_images(images[:3])
        local_node.operator.release_studies([local_node.process_images(images)], "tiny")
    elif first_version == "passed over":
        local_node.restart_node(rules=[{"name": "all", "action": "pass-over"}])
        local_node.process_images(images)
        local_node.restart_node()
        local_node.operator.retry_studies(["#1"])
    else:
        local_node.send_images(images[:3])
        local_node.advance_clock(300)
        next(_ for _ in local_node.iter_steps() if local_node.latest_study.stage is Stage.HELD)
        local_node.advance_clock(1)
        local_node.send_images(images[3:])
    local_node.run_until_idle()
    local_node.operator.retry_studies(["#1"])  # this recreates the same object
    local_node.run_until_idle()
    (first,) = local_node.read_delivered(images)
    assert (len(local_node.list_versions(images)), first.SeriesDescription) == (2, "AI report: tiny (research only)")
    assert "PredecessorDocumentsSequence" not in first and "replaces" not in join_text_values(first)
    local_node.process_images(retake_exam(images, datetime(2024, 1, 15, 11)))
    second = local_node.read_delivered(images)[1]
    (replaced,) = second.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    assert (second.SeriesDescription[:13], replaced.SeriesInstanceUID) == ("AI report v3:", first.SeriesInstanceUID)


def test_images_are_decoded_once_for_all_models(local_node, monkeypatch):
    decode_calls, decode = [], read.decode_pixels
    monkeypatch.setattr(read, "decode_pixels", lambda *arguments: decode_calls.append(1) or decode(*arguments))
    local_node.restart_node({"tiny": False, "second": True, "third": True})
    assert (len(local_node.process_images(create_exam()).analyses), len(decode_calls)) == (3, 4)


STUDY = StudyAttributes(
    "00123", "F", 55, date(2024, 1, 1), "MG Screening [bilateral]", {"ROOM 1"}, {"PACS"}, date(2024, 1, 31)
)


@pytest.mark.parametrize(
    ("matching", "other"),
    [
        ({"senders": ["A", "PACS"]}, {"senders": ["A"]}),
        ({"stations": ["room *"]}, {"stations": ["room"]}),
        ({"descriptions": ["*screening [bilateral]"]}, {"descriptions": ["*diagnostic*", "M."]}),
        ({"older_than_days": 29}, {"older_than_days": 30}),
        ({"age_under": 56}, {"age_under": 55}),
        ({"age_over": 54}, {"age_over": 55}),
        ({"sex": "F", "age_over": 40}, {"sex": "M", "age_over": 40}),
        ({"models": ["tiny"], "sex": "F"}, {"models": ["rival"]}),
    ],
)
def test_find_matching_rule_returns_first_rule_whose_conditions_all_match(matching, other):
    rules = [
        Rule(name=str(index), action="silent", **overrides) for index, overrides in enumerate([other, matching, {}])
    ]
    assert find_matching_rule(rules, "tiny", STUDY).name == "1"
    assert find_matching_rule(rules[1:], "tiny", StudyAttributes()).name == "2"


@pytest.mark.parametrize(
    "listing", ["123\n77\n", "77\r\n\r\n00123\r\n", "Opted out\n123", "Opt-outs\n\nName;MRN\nA;123.0\nB;77\n", "123"]
)
def test_patient_list_is_read_in_common_file_layouts(tmp_path, listing):
    rules = [Rule(name="opted out", action="pass-over", patients=tmp_path / "list.csv")]
    for unrelated_listing in ("", "patient_id\n", "patient_id\n1234\n"):
        (tmp_path / "list.csv").write_text(unrelated_listing)
        assert find_matching_rule(rules, "tiny", STUDY) is None
    (tmp_path / "list.csv").write_text(listing, encoding="utf-8-sig")
    assert find_matching_rule(rules, "tiny", STUDY)


def test_matching_rule_is_recorded_and_analysis_stops_while_patient_list_is_missing(local_node, tmp_path):
    opted_out_images, diagnostic, screening = create_exam(), create_exam(StudyDescription="Diagnostic"), create_exam()
    opted_out = {"name": "opted out", "action": "pass-over", "patients": tmp_path / "list.csv"}
    local_node.restart_node(rules=[opted_out, {"name": "not screening", "action": "silent", "descriptions": ["diag*"]}])
    local_node.send_images(opted_out_images + diagnostic + screening)
    with pytest.raises(DicomAiError, match="cannot read the list"):
        local_node.run_until_idle()
    (tmp_path / "list.csv").write_text(opted_out_images[0].PatientID)
    local_node.restart_node(rules=local_node.state.settings.rules)
    local_node.run_until_idle()
    assert (
        local_node.get_study(opted_out_images).reason,
        local_node.get_study(opted_out_images).scores["malignant"],
    ) == ('passed over by the rule "opted out"', None)
    assert 'silent: the rule "not screening"' in str(
        local_node.records.get_study_history(local_node.get_study(diagnostic).id)
    )
    assert [len(local_node.read_delivered(images)) for images in (opted_out_images, diagnostic, screening)] == [0, 0, 1]


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_sex_rule_accepts_same_spellings_as_results(local_node):
    local_node.restart_node(
        rules=[{"name": "women", "action": "analyse", "sex": "F"}, {"name": "rest", "action": "pass-over"}]
    )
    outcomes = [local_node.process_images(create_exam(PatientSex=sex)).outcome for sex in ("W", "FEMALE", "MALE")]
    assert outcomes == ["scored", "scored", "passed over"]


def test_merged_exam_is_not_prior_when_merged_months_later(local_node):
    local_node.restart_node(rules=[{"name": "priors", "action": "pass-over", "older_than_days": 30}])
    local_node.process_images(images := create_exam(datetime.fromtimestamp(local_node.clock.now)))
    local_node.advance_clock(90 * SECONDS_PER_DAY)
    assert (
        local_node.process_images(copy_images(images, StudyInstanceUID="2.25.5", PatientID="MERGED")).stage
        is Stage.DELIVERED
    )


@pytest.mark.parametrize(("new_cells", "expected_count"), [({"density": "B"}, 1), ({"malignant": 2.0}, 2)])
def test_retry_creates_new_version_only_when_stored_column_changes(local_node, monkeypatch, new_cells, expected_count):
    local_node.process_images(images := create_exam())
    build_original_row = process.build_score_row
    monkeypatch.setattr(process, "build_score_row", lambda analysis: build_original_row(analysis) | new_cells)
    local_node.operator.retry_studies(["#1"])
    local_node.run_until_idle()
    assert local_node.get_study(images).stage is Stage.DELIVERED
    assert len(local_node.list_versions(images)) == len(local_node.read_delivered(images)) == expected_count
