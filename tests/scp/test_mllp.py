"""Results sent as HL7 messages, and parsed by an independent library's receiver."""

import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from pydicom import dcmread

from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.views import Side
from dicom_ai.models.alignment import Alignment
from reports.build import build_results
from reports.rejection import build_rejection_note
from reports.settings import ResultKind, ResultReference
from scp.delivery import probe_destination, send_files
from scp.errors import DeliveryError, RejectedError, UnreachableError
from scp.network.associations import create_server_ssl_context
from scp.settings import Destination, NodeSettings
from tests.peers import wait_until
from tests.reports.analyses import (
    ANALYSED_AT,
    CALIBRATED_MODEL,
    MODEL,
    OPERATING_POINT,
    analyse_images,
    analyse_refused_exam,
    create_phantom,
    edit_headers,
    replace_outcome,
)
from tests.scp.harness import create_stub_node, find_study_record, store_datasets, wait_until_finished
from tests.scp.status_client import run_command_line
from tests.scp.workflow.local_node import copy_images, create_exam, retake_exam
from tests.scp.worklist import Worklist

HIGH_THRESHOLD_MODEL = replace(CALIBRATED_MODEL, point=OPERATING_POINT.model_copy(update={"threshold": 0.9}))


@pytest.fixture(scope="module")
def study():
    return create_phantom()


@pytest.fixture(scope="module")
def flagged_analysis(study):
    return analyse_images(study.datasets, model=CALIBRATED_MODEL)


@pytest.fixture
def report_factory(tmp_path):
    def save_report(analysis, **options):
        (result,) = build_results(analysis, [ResultKind.REPORT], **options)
        result.dataset.save_as(path := tmp_path / result.dataset.SOPInstanceUID, enforce_file_format=True)
        return path

    return save_report


def send_to_worklist(*paths):
    with Worklist() as worklist:
        for path in paths:
            send_files([path], worklist.to_destination())
    return worklist.results


def test_message_contains_the_identifiers_scores_and_flag_of_a_flagged_exam(study, flagged_analysis, report_factory):
    first, repeat = send_to_worklist(*[report_factory(flagged_analysis)] * 2)
    source = study.datasets[0]
    assert (first.pid.pid_3.cx_1.value, first.obr.obr_18.value) == (source.PatientID, source.AccessionNumber)
    assert (first.obr.obr_25.value, first.verdict, first.obx["verdict"].obx_8.value) == ("R", "above", "A")
    assert first.numeric_values == {
        "exam-malignant": ("0.8214", "R"),
        "rank": ("10", "R"),
        "aligned": ("", "X"),
        "percentile": ("90", "R"),
        "threshold": ("0.4", "R"),
        "left-malignant": ("0.8214", "R"),
        "right-malignant": ("0.0372", "R"),
    }
    assert first.obx["113014"].obx_5.value == source.StudyInstanceUID
    assert "Research use only" in first.notes and "phantom" in first.notes.lower()
    assert (first.msh.msh_5.value, first.msh.msh_10.value) == ("RIS", repeat.msh.msh_10.value)


def test_message_contains_the_aligned_score_when_the_unit_is_aligned(flagged_analysis, report_factory):
    unit, version = flagged_analysis.unit
    alignment = Alignment(unit=unit, software_version=version, exams=500, raw=(0, 1), aligned=(0, 0.25))
    (result,) = send_to_worklist(
        report_factory(
            replace(flagged_analysis, calibration=OPERATING_POINT.model_copy(update={"alignments": (alignment,)}))
        )
    )
    values = [result.numeric_values[name][0] for name in ("exam-malignant", "aligned", "threshold", "rank")]
    assert (result.verdict, values) == ("below", ["0.8214", "0.20535", "0.4", "5"])


def test_message_assigns_each_score_to_its_breast(flagged_analysis, report_factory):
    swapped = {Side.LEFT: flagged_analysis.breasts[Side.RIGHT], Side.RIGHT: flagged_analysis.breasts[Side.LEFT]}
    (result,) = send_to_worklist(report_factory(replace_outcome(flagged_analysis, breasts=swapped)))
    assert (result.numeric_values["left-malignant"][0], result.numeric_values["right-malignant"][0]) == (
        "0.0372",
        "0.8214",
    )


@pytest.mark.parametrize(
    ("views", "model", "verdict", "score"),
    [
        (slice(4), HIGH_THRESHOLD_MODEL, "below", "0.8214"),
        (slice(4), MODEL, "no-threshold", "0.8214"),
        (slice(3), HIGH_THRESHOLD_MODEL, "partial", ""),
        (slice(1), MODEL, "partial", ""),
    ],
)
def test_message_has_an_exam_score_only_when_the_exam_is_complete(study, report_factory, views, model, verdict, score):
    (result,) = send_to_worklist(report_factory(analyse_images(study.datasets[views], model=model)))
    assert (result.verdict, result.numeric_values["exam-malignant"][0]) == (verdict, score)
    assert not result.obx["verdict"].obx_8


def test_send_fails_when_the_report_lacks_its_view_count(flagged_analysis, report_factory):
    path = report_factory(flagged_analysis)
    path.write_bytes(path.read_bytes().replace(b"views ", b"other "))
    with pytest.raises(DicomAiError, match="earlier release"):
        send_to_worklist(path)


def test_correction_deletes_the_obsolete_values(flagged_analysis, report_factory):
    earlier = [result.reference for result in build_results(flagged_analysis, [ResultKind.REPORT])]
    first, second = send_to_worklist(
        report_factory(flagged_analysis),
        report_factory(replace(analyse_refused_exam(), calibration=OPERATING_POINT), replaces=earlier),
    )
    assert (second.obr.obr_25.value, second.verdict) == ("C", "not-analysed")
    assert second.numeric_values == dict.fromkeys(first.numeric_values, ('""', "D"))
    abnormal_flags = [message.obx["verdict"].obx_8.value for message in (first, second)]
    assert abnormal_flags == ["A", '""']  # HL7's null value deletes the flag, and an empty field would keep it
    assert second.obr.obr_3.value == first.obr.obr_3.value and second.msh.msh_10.value != first.msh.msh_10.value
    assert "does not mean that the study is normal" in second.notes


def test_send_selects_the_latest_of_several_versions(flagged_analysis, report_factory):
    (earlier,) = build_results(flagged_analysis, [ResultKind.REPORT], analysed_at=ANALYSED_AT)
    first = report_factory(flagged_analysis, analysed_at=ANALYSED_AT)
    second = report_factory(analyse_refused_exam(), replaces=[earlier.reference])
    with Worklist() as worklist:
        send_files([second, first], worklist.to_destination())
    assert [result.verdict for result in worklist.results] == ["not-analysed"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_message_escapes_delimiters_in_header_text(study, report_factory):
    special_attributes = {
        "PatientID": "A|B^C~D&E",
        "AccessionNumber": "1\rOBX|9\x1c\r",
        "PatientName": "Zoë|^Ann^B^Dr^Jr=見本",
    }
    (result,) = send_to_worklist(
        report_factory(analyse_images(edit_headers(study, SpecificCharacterSet="ISO_IR 192", **special_attributes)))
    )
    assert result.pid.pid_3.cx_1.value == r"A\F\B\S\C\R\D\T\E"
    assert result.pid.pid_5.value == r"Zoë\F\^Ann^B^Jr^Dr"
    assert (result.obr.obr_18.value, len(result.obx)) == (r"1 OBX\F\9", 9)
    assert result.msh.msh_18.value == "UNICODE UTF-8"


def test_message_uses_the_time_zone_of_the_study(study, report_factory):
    images = edit_headers(study, StudyDate="20240115", StudyTime="090000.5", TimezoneOffsetFromUTC="+0930")
    noon = datetime(2024, 1, 15, 12, tzinfo=UTC)
    (result,) = send_to_worklist(path := report_factory(analyse_images(images), analysed_at=noon))
    assert (result.obr.obr_7.value, result.obr.obr_22.value) == ("20240115090000+0930", "20240115213000+0930")
    report = dcmread(path)
    reference = ResultReference(
        ResultKind.REPORT, 1, report.SOPClassUID, report.SeriesInstanceUID, report.SOPInstanceUID
    )
    note = build_rejection_note(report, [reference], noon.timestamp(), for_safety=True)
    assert (note.ContentTime, note.TimezoneOffsetFromUTC) == ("213000", "+0930")


def test_send_requires_a_patient_id_but_no_patient_name(study, report_factory):
    (result,) = send_to_worklist(report_factory(analyse_images(edit_headers(study, PatientName=None))))
    assert result.pid.pid_5.value == "^^^^^^U"
    with pytest.raises(RejectedError, match="no patient id"):
        send_to_worklist(report_factory(analyse_images(edit_headers(study, PatientID=None))))


def test_send_succeeds_only_when_the_acknowledgement_matches(flagged_analysis, report_factory):
    path = report_factory(flagged_analysis)
    expected_errors = {
        "MSA|CA|{id}": None,
        "\rMSA|AA|{id}\r": None,
        "\n\r\nMSA|AA|{id}\r\n": None,
        "MSA|AA|another": DeliveryError,
        "MSA|AA": DeliveryError,
        "MSA|AR|{id}|Database down": DeliveryError,
        "ERR|": DeliveryError,
        "": UnreachableError,
        "MSA|AR|{id}\rERR|||203^Unsupported version id^HL70357|E": RejectedError,
        "MSA|AE|{id}|No order for 4711": RejectedError,
    }
    with Worklist() as worklist:
        for worklist.acknowledgement, expected in expected_errors.items():
            error = None
            try:
                send_files([path], worklist.to_destination())
            except DeliveryError as raised:
                error = raised
            assert (error and type(error)) is expected, worklist.acknowledgement
    assert error.comment == "No order for 4711" and "4711" not in str(error)
    with pytest.raises(UnreachableError, match="cannot connect"):
        probe_destination(worklist.to_destination(), "DICOM_AI")


def test_send_verifies_the_receiver_over_tls(flagged_analysis, report_factory, tls_factory):
    with Worklist(create_server_ssl_context(tls_factory("peer"))) as worklist:
        with pytest.raises(UnreachableError, match="TLS"):
            send_files(
                [report_factory(flagged_analysis)], worklist.to_destination(tls=tls_factory("node", trusted="stranger"))
            )
        send_files([report_factory(flagged_analysis)], worklist.to_destination(tls=tls_factory("node")))
    assert len(worklist.results) == 1


def test_override_kinds_keeps_the_report_for_an_hl7_destination(tmp_path):
    settings = NodeSettings(destinations=[Worklist().to_destination(), Destination(name="copies", folder=tmp_path)])
    assert [destination.kinds for destination in settings.override_kinds((ResultKind.CAD,)).effective_destinations] == [
        ("report",),
        ("cad",),
    ]


def test_mllp_module_imports_neither_torch_nor_pandas():
    script = "import sys, scp.delivery.mllp; assert not {'torch', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_node_retries_corrects_and_withdraws_worklist_results(tiny_model, tmp_path, new_study):
    worklist, study = Worklist(), new_study(PatientID="FIRST")

    def pop_new_messages():
        wait_until_finished(node.records, study)
        summaries = [
            (message.pid.pid_3.cx_1.value, message.obr.obr_25.value, message.verdict) for message in worklist.results
        ]
        last_messages.append(worklist.results[-1])
        worklist.raw_messages.clear()
        return summaries

    last_messages = []
    with create_stub_node(tiny_model, tmp_path, destinations=[worklist.to_destination()], incomplete_quiet_s=1) as node:
        store_datasets(node.port, study[:2])
        wait_until(lambda: "cannot connect" in (find_study_record(node.records, study).reason or ""))
        store_datasets(node.port, study[2:3])  # so that version 1 is never sent
        with worklist:
            assert pop_new_messages()[-1][::2] == ("FIRST", "partial")
            store_datasets(node.port, study[3:])
            assert pop_new_messages() == [("FIRST", "C", "no-threshold")]
            for image in study:
                image.PatientID = "SECOND"
            store_datasets(node.port, study)
            assert pop_new_messages() == [("FIRST", "C", "withdrawn"), ("SECOND", "R", "no-threshold")]
            run_command_line(f"dicom-ai-scp withdraw SECOND --data-dir {node.settings.data_dir}")
            assert pop_new_messages() == [("SECOND", "C", "withdrawn")]
    assert last_messages[-1].numeric_values == dict.fromkeys(last_messages[-2].numeric_values, ('""', "W"))
    assert last_messages[-1].obr.obr_3.value == last_messages[-2].obr.obr_3.value != last_messages[-3].obr.obr_3.value


def test_result_is_sent_as_a_correction_when_it_follows_a_withdrawal(local_node):
    images = create_exam(PatientID="FIRST")
    with Worklist() as worklist:
        local_node.restart_node(destinations=[worklist.to_destination()])
        for patient_id in ("FIRST", "SECOND", "FIRST"):
            local_node.process_images(copy_images(images, PatientID=patient_id))
        local_node.operator.withdraw_objects(["#1"])
        local_node.run_until_idle()
        local_node.process_images(retake_exam(images, datetime(2024, 1, 15, 11)))
    assert [
        (message.pid.pid_3.cx_1.value, message.obr.obr_25.value, message.verdict) for message in worklist.results
    ] == [
        ("FIRST", "R", "no-threshold"),
        ("FIRST", "C", "withdrawn"),
        ("SECOND", "R", "no-threshold"),
        ("SECOND", "C", "withdrawn"),
        ("FIRST", "C", "no-threshold"),
        ("FIRST", "C", "withdrawn"),
        ("FIRST", "C", "no-threshold"),
    ]


def test_node_sends_no_message_when_the_model_is_silent(local_node):
    with Worklist() as worklist:
        local_node.restart_node({"tiny": True}, destinations=[worklist.to_destination()])
        images = create_exam()
        assert local_node.process_images(images).outcome == "scored"
        for name, outcome in ((images[0].SOPInstanceUID, "partial"), ("#1", "withdrawn")):
            local_node.operator.withdraw_objects([name])
            local_node.run_until_idle()
            assert local_node.get_study(images).outcome == outcome
    assert not worklist.raw_messages
