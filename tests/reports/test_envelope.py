"""Tests of the results' patient identity, series attributes, UIDs and references to replaced results."""

import os
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from io import BytesIO

import pytest
from pydicom import dcmread

from dicom_ai.mammogram.views import Side
from dicom_ai.models.prediction import Score
from reports import build
from reports.settings import ResultKind, ResultSettings
from reports.sources import is_own_result
from tests.reports.analyses import (
    ANALYSED_AT,
    CALIBRATED_MODEL,
    EVIDENCE_ONLY_MODEL,
    MODEL,
    MODEL_WITHOUT_MAPS,
    ONE_IMAGE_CALIBRATED_MODEL,
    analyse_images,
    analyse_phantom,
    analyse_refused_exam,
    create_phantom,
    edit_headers,
    encode_file,
    replace_scores,
)
from tests.reports.validators import save_results

ALL_KINDS = list(ResultKind)
build_results = partial(build.build_results, analysed_at=ANALYSED_AT)


def write_and_read(datasets):
    return [dcmread(BytesIO(encode_file(dataset))) for dataset in datasets]


def build_received_results(sources):
    return write_and_read(result.dataset for result in build_results(analyse_images(sources), ALL_KINDS))


@pytest.mark.parametrize(
    ("character_set", "name", "expected_character_set"),
    [
        ("ISO_IR 100", "Phantôm-Ærø^Zoë", "ISO_IR 100"),
        ("ISO 2022 IR 100", "Phantôm-Ærø^Zoë", "ISO_IR 100"),
        ("ISO_IR 144", "Фантом^Один", "ISO_IR 144"),
        ("GB18030", "Phantom^Yi=模型^一", "GB18030"),
        ("ISO_IR 192", "شبح^واحد", "ISO_IR 192"),
        (["", "ISO 2022 IR 87"], "Mihon^Ichi=見本^一", ["", "ISO 2022 IR 87"]),
        (["", "ISO 2022 IR 149"], "Mohyeong^Il=모형^일", ["", "ISO 2022 IR 149"]),
        ("ISO_IR 192", "Phantom^01", None),
    ],
)
@pytest.mark.parametrize("from_files", [True, False])
def test_names_are_preserved_in_any_character_set(character_set, name, expected_character_set, from_files):
    sources = edit_headers(
        create_phantom(), SpecificCharacterSet=character_set, PatientName=name, StudyDescription=name
    )[:1]
    stored = write_and_read(sources)
    for result in build_received_results(stored if from_files else sources):
        assert (result.PatientName, result.StudyDescription) == (name, name)
        assert result.get("SpecificCharacterSet") == expected_character_set


@pytest.mark.filterwarnings("ignore:Unknown encoding")
def test_unknown_character_set_becomes_utf8():
    sources = write_and_read(
        edit_headers(create_phantom(), SpecificCharacterSet="KLINGON", PatientName="Phantôm^01")[:1]
    )
    assert {(result.SpecificCharacterSet, str(result.PatientName)) for result in build_received_results(sources)} == {
        ("ISO_IR 192", "Phantôm^01")
    }


def test_name_bytes_are_preserved_when_character_set_is_undeclared():
    name = "Фантом^Один".encode("cp1251") + b" "
    for result in build_results(
        analyse_images(write_and_read(edit_headers(create_phantom(), PatientName=name)[:1])), ALL_KINDS
    ):
        assert name in encode_file(result.dataset)
        assert "SpecificCharacterSet" not in result.dataset


def test_identity_is_copied_and_series_are_new():
    identity = {
        "PatientID": "007/a b",
        "IssuerOfPatientID": "SITE",
        "PatientBirthDate": "19640312",
        "PatientSex": "F",
        "AccessionNumber": "A 1",
        "StudyID": "12",
        "StudyDate": "20260105",
        "StudyTime": "093000.25",
        "StudyDescription": "Screening",
        "ReferringPhysicianName": "Phantom^Referrer",
    }
    sources = edit_headers(create_phantom(), **identity)
    results = build_received_results(sources)
    for result in results:
        assert {keyword: result.get(keyword) for keyword in identity} == identity
        assert result.StudyInstanceUID == sources[0].StudyInstanceUID
        assert is_own_result(result)
        assert result.SeriesNumber >= 9000
        assert not any(part in result.SeriesDescription.upper() for part in ("CC", "MLO", "LEFT", "RIGHT"))
    assert len({result.SeriesInstanceUID for result in (*results, *sources)}) == len(ALL_KINDS) + 4
    assert len({result.SOPInstanceUID for result in results}) == len(results) == 15
    assert not any(map(is_own_result, sources))


@pytest.mark.parametrize(("stored", "expected"), [("00000000", ""), ("1964.03.12", "19640312"), ("19641312", "")])
def test_dates_are_normalised_or_empty(stored, expected):
    assert {
        result.PatientBirthDate
        for result in build_received_results(edit_headers(create_phantom(), PatientBirthDate=stored)[:1])
    } == {expected}


def test_build_results_returns_nothing_when_patient_is_uncertain():
    first, second, *_ = create_phantom().datasets
    second.PatientID = "another"
    assert build_results(analyse_images([first, second]), ALL_KINDS) == []


@pytest.mark.parametrize(
    "create_analysis",
    [analyse_refused_exam, lambda: analyse_phantom(MODEL_WITHOUT_MAPS), lambda: analyse_phantom(EVIDENCE_ONLY_MODEL)],
)
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_requested_kind_is_satisfied(create_analysis, kind):
    results = build_results(create_analysis(), [kind])
    assert results and all(kind in result.satisfied_kinds for result in results)


def test_results_are_identical_across_processes_and_time_zones(results, tmp_path):
    code = (
        "import sys, pathlib; from tests.reports import analyses as a, validators as v; "
        "from reports.settings import ResultKind;"
        "results = a.build_results(a.analyse_phantom(a.CALIBRATED_MODEL), list(ResultKind), analysed_at=a.ANALYSED_AT);"
        "v.save_results(results, pathlib.Path(sys.argv[1]))"
    )
    environment = os.environ | {"TZ": "UTC-14", "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code, tmp_path / "again"], check=True, env=environment)
    for path in save_results(results, tmp_path / "first"):
        assert path.read_bytes() == (tmp_path / "again" / path.name).read_bytes()


def test_uids_are_independent_of_arrival_order_and_requested_kinds():
    extras = [
        edit_headers(create_phantom(), PresentationIntentType="FOR PROCESSING", SOPInstanceUID=f"1.2.{index}")[index]
        for index in (0, 1)
    ]
    sources = [*create_phantom().datasets, *extras]
    references = [result.reference for result in build_results(analyse_images(sources), ALL_KINDS)]
    reversed_analysis = analyse_images(sources[::-1])
    assert [result.reference for kind in ALL_KINDS for result in build_results(reversed_analysis, [kind])] == references


def test_uids_differ_when_content_differs(analysis, results):
    other_calibration = analysis.calibration.model_copy(update={"threshold": 0.9})
    variants = [
        results,
        build_results(analysis, ALL_KINDS, ResultSettings(first_series_number=500)),
        build_results(analysis, ALL_KINDS, analysed_at=datetime(2027, 3, 5)),
        build_results(analysis, ALL_KINDS, replaces=[result.reference for result in results]),
        *(
            build_results(replace(analysis, **change), ALL_KINDS)
            for change in (
                {"compute_precision": "bf16"},
                {"outcome": replace(analysis.outcome, breasts=dict.fromkeys(Side, Score(benign=0.5, malignant=0.5)))},
                {"calibration": None},
                {"model": replace(analysis.model, model_hash="c0ffee42" + "0" * 56)},
                {"calibration": other_calibration},
            )
        ),
    ]
    references = [result.reference for variant in variants for result in variant]
    assert len({reference.sop_instance_uid for reference in references}) == len(references)
    assert len({reference.series_instance_uid for reference in references}) == len(variants) * len(ALL_KINDS)


def test_uid_changes_when_only_pixels_change(analysis, results, monkeypatch):
    """A release that draws differently must not reuse the UIDs of results that an earlier release sent."""
    monkeypatch.setattr("reports.images.drawing.MARK_COLOUR", (0, 255, 0))
    redrawn = build_results(analysis, [ResultKind.OVERLAY, ResultKind.SUMMARY])
    assert {result.reference for result in redrawn}.isdisjoint(result.reference for result in results)


def test_later_results_reference_replaced_results(analysis):
    first = build_results(analyse_images(create_phantom().datasets[:3]), ALL_KINDS)
    second = build_results(analysis, ALL_KINDS, replaces=[result.reference for result in first])
    third = build_results(analyse_refused_exam(), ALL_KINDS, replaces=[result.reference for result in first + second])
    for version, later, earlier in (2, second, first), (3, third, first + second):
        for result in later:
            dataset, replaced = (
                result.dataset,
                [earlier_result.dataset for earlier_result in earlier if earlier_result.kind is result.kind],
            )
            assert f" v{version}" in dataset.SeriesDescription
            assert dataset.SeriesNumber > max(earlier_result.dataset.SeriesNumber for earlier_result in earlier)
            if dataset.Modality == "SR":
                series = dataset.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
                referenced_uids = [item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for item in series]
                assert referenced_uids == [earlier_result.SOPInstanceUID for earlier_result in replaced]
            else:
                referenced_uids = {item.SeriesInstanceUID for item in dataset.RelatedSeriesSequence}
                assert referenced_uids == {earlier_result.SeriesInstanceUID for earlier_result in replaced}


def test_results_have_time_of_analysis(results):
    for result in (result.dataset for result in results):
        keyword_prefix = "PresentationCreation" if result.Modality == "PR" else "Content"
        for event in "Series", keyword_prefix:
            assert (result.get(f"{event}Date"), result.get(f"{event}Time")) == ("20270304", "050607")
        assert result.StudyDate == "20240115"
    before = datetime.now()
    [now] = build.build_results(analyse_refused_exam(), [ResultKind.REPORT])
    content_timestamp = now.dataset.ContentDate + now.dataset.ContentTime
    assert f"{before:%Y%m%d%H%M%S}" <= content_timestamp <= f"{datetime.now():%Y%m%d%H%M%S}"


@pytest.mark.parametrize(("offset", "time"), [("-0500", "20270303 203000"), ("+0930", "20270304 110000")])
def test_content_time_uses_source_utc_offset(offset, time):
    analysis = analyse_images(edit_headers(create_phantom(), TimezoneOffsetFromUTC=offset)[:1])
    [result] = build_results(analysis, [ResultKind.REPORT], analysed_at=datetime(2027, 3, 4, 1, 30, tzinfo=UTC))
    assert f"{result.dataset.ContentDate} {result.dataset.ContentTime}" == time


def build_series_description(analysis, **options):
    return build_results(analysis, [ResultKind.REPORT], **options)[0].dataset.SeriesDescription


@pytest.mark.parametrize(
    ("model", "views", "score", "expected"),
    [
        (MODEL, slice(4), 0.9, "made-up"),
        (CALIBRATED_MODEL, slice(4), 0.9, "ABOVE threshold, made-up"),
        (CALIBRATED_MODEL, slice(4), 0.1, "below threshold, made-up"),
        (MODEL, slice(1, 4, 2), 0.0, "PARTIAL, one breast only, made-up"),
        (ONE_IMAGE_CALIBRATED_MODEL, slice(1, 4, 2), 0.0, "PARTIAL, one breast only, made-up"),
        (ONE_IMAGE_CALIBRATED_MODEL, slice(1, 4, 2), 0.9, "ABOVE, one breast only, made-up"),
        (ONE_IMAGE_CALIBRATED_MODEL, slice(3), 0.0, "PARTIAL, view missing, made-up"),
    ],
)
def test_series_description_contains_verdict_and_model(model, views, score, expected):
    analysis = replace_scores(analyse_images(create_phantom().datasets[views], model=model), score, score)
    assert build_series_description(analysis) == f"AI report: {expected} (research only)"


def test_series_description_truncates_only_model_name():
    one_breast = replace_scores(analyse_images(create_phantom().datasets[1::2]), right=0)
    names = [f"retrained-on-all-screening-of-the-year-{year}" for year in (2025, 2026)]
    first, second = (
        build_series_description(replace(one_breast, model=replace(one_breast.model, name=name)), version=101)
        for name in names
    )
    assert first != second and len(first) == 64
    assert first.startswith("AI report v101: PARTIAL, one breast only, retra") and first.endswith("(research)")


@pytest.mark.parametrize("change", [{"name": "another"}, {"model_hash": "0" * 64}])
def test_series_differ_between_models(analysis, results, change):
    other = build_results(replace(analysis, model=replace(analysis.model, **change)), ALL_KINDS)
    for keyword in "SeriesInstanceUID", "SeriesNumber":
        first_values, second_values = (
            {result.dataset[keyword].value for result in model_results} for model_results in (results, other)
        )
        assert len(first_values | second_values) == 2 * len(ALL_KINDS)
