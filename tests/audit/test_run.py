import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.audit import write_simulated_site
from dicom_ai.audit.data.cohort import load_cohort
from dicom_ai.audit.options import AuditOptions
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.options import LabelOptions
from dicom_ai.models.manifest import Origin
from dicom_ai.phantom import make_study
from dicom_ai.tables.reading import read_table

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "formats" / "audit-1"
FOUR_EXAMS = "patient,label,score,site / a,1,0.9,X / b,1,0.4,Y / c,0,0.5,X / d,0,0.1,Y"


def test_audit_matches_r_package_proc_on_reader_study(audit_runner, shared):
    first, second = "AI_DMVCNN_POM", "AI_GMIC_top5_POM"
    arguments = ("--patient", "case_ID", "--score", first, "--score", second, "--reader", "Reader*")
    result = audit_runner(shared / "audit" / "nyu_reader_study.csv", *arguments, resamples=10_000)
    for score, level, expected in [
        (first, "breast", (1440, 61, 0.778754, 0.719316, 0.838192)),
        (first, "exam", (720, 60, 0.719722, 0.654184, 0.785261)),
        (second, "breast", (1440, 61, 0.881156, 0.839434, 0.922879)),
        (second, "exam", (720, 60, 0.839457, 0.791263, 0.887651)),
    ]:
        actual = result.read_numbers(
            "auc_details.csv", "n positives auc delong_low delong_high", score=score, level=level
        )
        assert actual == pytest.approx(expected, abs=1e-6)
    for level, interval, p, point in [
        ("breast", (0.716, 0.834), 0.000459067, (0.918033, 0.432922)),
        ("exam", (0.653, 0.783), 0.000193978, (0.9, 0.396970)),
    ]:
        filters = {"score": first, "level": level}
        assert result.read_numbers("auc.csv", "ci_low ci_high", **filters) == pytest.approx(interval, abs=0.004)
        assert result.read_numbers("comparisons.csv", "delong_p", level=level) == pytest.approx([p], abs=1e-9)
        actual = result.read_numbers(
            "operating_points.csv", "sensitivity specificity", rule="sensitivity at least 90%", **filters
        )
        assert actual == pytest.approx(point, abs=1e-6)
    *readers, mean = result.read_rows("readers.csv", score=first, level="breast")
    aucs = [float(row["reader_auc"]) for row in readers]
    actual = (float(mean["reader_auc"]), min(aucs), max(aucs), float(mean["averaged_auc"]))
    assert actual == pytest.approx((0.7788, 0.7045, 0.8598, 0.8515), abs=5e-5)


def test_stratum_aucs_match_scikit_learn(audit_runner, tmp_path):
    scores, labels = write_simulated_site(tmp_path, 600, prevalence=0.15)
    result = audit_runner(scores, "--labels", labels, "--by", "Clinic", "--compare", "subtype=In Situ vs finding=mass")
    exams, breasts = read_table(scores), read_table(labels)
    columns = {name: np.array(cells) for name, cells in breasts.columns.items()}
    columns |= {name: np.repeat(exams.columns[name], 2) for name in ("age", "device")}
    breast_scores = {
        finding: np.ravel([exams.parse_numbers(f"left_{finding}"), exams.parse_numbers(f"right_{finding}")], "F")
        for finding in ("malignant", "benign")
    }
    cancer, scored = columns["outcome"] == "malignant", ~np.isnan(breast_scores["malignant"])
    for stratum, mask in {
        "all": True,
        "age=under 50": columns["age"].astype(int) < 50,
        "device=Unit 2": columns["device"] == "Unit 2",
        "clinic=12": columns["clinic"] == "12",
        "subtype=in situ": ~cancer | (columns["subtype"] == "in situ"),
        "size_mm=up to 15 mm": ~cancer | (np.array(breasts.parse_numbers("size_mm")) <= 15),
        "finding=mass": ~cancer | (columns["finding"] == "mass"),
        "finding=calcification vs finding=calcification": columns["finding"] == "calcification",
        "subtype=in situ vs finding=mass": np.where(
            cancer, columns["subtype"] == "in situ", columns["finding"] == "mass"
        ),
    }.items():
        rows = mask & scored
        expected = (rows.sum(), cancer[rows].sum(), roc_auc_score(cancer[rows], breast_scores["malignant"][rows]))
        actual = result.read_numbers("auc.csv", "n positives auc", score="malignant", level="breast", stratum=stratum)
        assert actual == pytest.approx(expected, abs=1e-6), stratum
    for finding, values in breast_scores.items():
        truth, exam_scores = (
            (array[scored].reshape(-1, 2).max(axis=1)) for array in (columns["outcome"] == finding, values)
        )
        actual = result.read_numbers("auc.csv", "auc", score=finding, level="exam", stratum="all")
        assert actual == pytest.approx([roc_auc_score(truth, exam_scores)], abs=1e-6)

    too_small = {row["stratum"]: row["too_small"] for row in result.read_rows("auc_details.csv", level="exam")}
    assert (too_small["clinic=12"], too_small["device=Unit 2"]) == ("True", "False")
    assert "Model: simulated scores." in result.console_output
    assert "Model: simulated scores." in result.report
    for path in result.directory.rglob("*.*"):
        assert b"PHANTOM-" not in path.read_bytes()
        assert b"2.25.0." not in path.read_bytes()


def test_flow_counts_every_study_and_label_row(audit_runner, table_writer):
    scores = table_writer(
        "study_instance_uid,patient_id,reason,left_malignant,right_malignant,model,model_hash,notice"
        " / 1,a,,0.9,0.1,nyu2,f,Research use only. Not for diagnosis. / 2,a,,0.2,0.3,nyu2,f, / 3,,,0.2,,nyu2,f,"
        " / 4,c,Implants.,,,nyu2,f, / 5,d,,0.5,0.5,nyu2,f, / 6,e,,0.5,0.5,nyu2,f, / 7,f,,0.5,0.5,nyu2,f,"
    )
    labels = table_writer(
        "study_uid,side,cancer / 1,L,1 / 1,R,0 / 2,,0 / 3,L,0 / 4,R,1 / 6,, / 7,L,0 / 8,L,1 / 9,L,0", "labels.csv"
    )
    result = audit_runner(scores, "--labels", labels)
    assert result.flow == {
        "studies": 7,
        "cancers": 2,
        "not_scored": [{"reason": "Implants.", "studies": 1, "cancers": 1}],
        "left_out": [
            {"reason": "No row in the label table", "studies": 1, "cancers": 0},
            {"reason": "The label is blank or incomplete", "studies": 1, "cancers": 0},
        ],
        "analysed": 4,
        "analysed_cancers": 1,
        "clients": 3,
        "without_patient_id": 1,
        "by_breast_only": 1,
        "label_rows_without_study": 2,
        "cancer_rows_without_study": 1,
        "label_remarks": [
            "Cancers that label no exam, as the row's id is that of none of these exams: 1 (labels.csv, row 9)."
        ],
    }
    assert [(row["level"], row["n"]) for row in result.read_rows("auc.csv")] == [("exam", "3"), ("breast", "6")]
    assert "A further 1 with cancer could not be scored" in result.report
    assert "Model:" not in result.console_output


def test_interval_is_unchanged_when_rows_are_repeated_and_reversed(audit_runner, table_writer):
    generator = np.random.default_rng(0)
    rows = [f"{i},{i % 3 == 0},{generator.normal(i % 3 == 0)}" for i in range(60)]
    once = audit_runner(table_writer(" / ".join(["client,label,score", *rows]))).read_numbers(
        "auc.csv", "n auc ci_low ci_high"
    )
    thrice = audit_runner(table_writer(" / ".join(["client,label,score", *rows[::-1] * 3]))).read_numbers(
        "auc.csv", "n auc ci_low ci_high"
    )
    assert thrice == pytest.approx([180, *once[1:]])


def test_models_in_separate_files_are_compared_on_shared_studies(audit_runner, table_writer):
    other = table_writer("Patient ID;Probability / d;0,3 / c;0,2 / b;0,1 / a;0,9 / e;0,5", "other.csv")
    result = audit_runner(table_writer(FOUR_EXAMS, "ours.csv"), other)
    assert [(row["score"], row["auc"]) for row in result.read_rows("auc.csv")] == [
        ("ours:score", "0.75"),
        ("other:probability", "0.5"),
    ]
    assert result.read_numbers("comparisons.csv", "difference") == [-0.25]
    assert result.flow["not_scored"] == [{"reason": "Scored by only some of the models", "studies": 1, "cancers": 0}]


def test_load_cohort_pools_tables_of_the_selected_model(table_writer):
    header = "study_uid,cancer,malignant,model,model_hash"
    first = table_writer(f"{header} / 1,1,0.9,nyu2,a / 2,0,,nyu2,a / 5,1,0.5,nyu1,b", "first.csv")
    second = table_writer(f"{header} / 1,1,0.9,nyu2,a / 2,0,0.1,nyu2,a / 3,0,0.2,nyu2,a", "second.csv")
    with pytest.raises(DicomAiError, match="To audit one of nyu2, nyu1 alone, name it with `model`"):
        load_cohort([first, second], [], AuditOptions(), LabelOptions())
    flow = load_cohort([first, second], [], AuditOptions(models=("nyu2",)), LabelOptions()).flow
    assert (flow.studies, flow.analysed) == (3, 3)


def test_load_cohort_averages_image_scores_per_breast(table_writer):
    scores = table_writer("patient,image_id,side,label,score / a,1,L,1,0.2 / a,2,L,1,0.6 / a,3,R,0,0.3 / b,4,L,0,0.1")
    (score,) = load_cohort([scores], [], AuditOptions(), LabelOptions()).sheet.scores
    np.testing.assert_allclose(score.values, [[0.4, 0.3, 0.4], [0.1, np.nan, 0.1]])


def test_screening_reader_and_triage_metrics_match_manual_calculation(audit_runner, table_writer):
    scores = table_writer(
        "patient,score / a,0.9 / b,0.7 / c,0.5 / d,0.15 / e,0.8 / f,0.4 / g,0.3 / h,0.2 / i,0.1",
    )
    labels = table_writer(
        "patient,cancer,Dr A,Dr B / a,1,Recall,90 / b,1,no,20 / c,1,yes, / d,1,yes,70"
        " / e,0,no,30 / f,0,No recall,10 / g,0,no, / h,0,no,0 / i,0,yes,0",
        "labels.csv",
    )
    result = audit_runner(scores, "--labels", labels, "--reader", "dr *", "--sensitivity", 0.75, "--prevalence", 0.01)
    columns = "threshold sensitivity specificity recall_rate ppv cancers_per_1000"
    recall = 0.01 * 0.75 + 0.99 * 0.2
    actual = result.read_numbers("operating_points.csv", columns, rule="sensitivity at least 75%")
    assert actual == pytest.approx([0.5, 0.75, 0.8, recall, 0.0075 / recall, 7.5], abs=1e-6)
    assert result.read_numbers("reader_calls.csv", "sensitivity specificity model_sensitivity", reader="Dr A") == [
        0.75,
        0.8,
        0.75,
    ]
    actual = result.read_numbers("readers.csv", "n reader_auc model_auc averaged_auc", reader="Dr B")
    assert actual == pytest.approx([7, 11 / 12, 8 / 12, 10 / 12])
    actual = result.read_numbers("triage.csv", "workload_saved cancers_set_aside", threshold="0.3")
    assert actual == pytest.approx([0.01 * 0.25 + 0.99 * 0.4, 1])
    assert result.read_numbers("reader_triage.csv", "cancers_lost false_recalls_avoided", threshold="0.3") == [1, 1]
    assert sum(int(row["positives"]) for row in result.read_rows("calibration.csv")) == 4


def test_strata_normalize_spellings_and_age_formats(audit_runner, table_writer):
    scores = table_writer(
        "label;score;Age;vendor;size / 1;0,9;049Y;Acme  Ltd;1,5 / 1;0,4;90+;ACME LTD;3"
        " / 0;0,5;50;Other; / 0;0,1;withheld;acme ltd;"
    )
    assert [(row["column"], row["value"]) for row in audit_runner(scores).read_rows("cohort.csv")] == [
        *(("Age", value) for value in ("under 50", "50 or over", "withheld")),
        *(("vendor", value) for value in ("Acme Ltd", "Other")),
        *(("size", value) for value in ("1,5", "3", "not recorded")),  # these may be centimetres
    ]


def test_left_and_right_columns_form_one_reader(audit_runner, table_writer):
    scores = table_writer("label,score,Dr Wright_left,Dr Wright_right / 1,0.9,1,0 / 1,0.4,0,1 / 0,0.5,0,0")
    assert audit_runner(scores, "--reader", "Dr*").read_numbers(
        "reader_calls.csv", "sensitivity", reader="Dr Wright"
    ) == [1]


def test_user_text_is_escaped_in_html_and_csv(audit_runner, table_writer):
    text = FOUR_EXAMS.replace("score", "=$x^$<b>").replace("X", "<script>alert(1)</script>")
    result = audit_runner(table_writer(text), "--score", "=$x^$<b>", "--by", "site")
    assert "<script>" not in result.report
    assert "<b>" not in result.report
    assert {row["score"] for row in result.read_rows("auc.csv")} == {"'=$x^$<b>"}


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (FOUR_EXAMS, ["--score", "pom"], "no column pom. Its columns are: patient, label, score, site"),
        (FOUR_EXAMS, ["--patient", "mrn"], "no column mrn"),
        (FOUR_EXAMS, ["--by", "ward"], "No table has a column ward"),
        (FOUR_EXAMS, ["--by", "Patient"], "identifies patients"),
        (FOUR_EXAMS.replace("0.4,Y", "0.4,Z"), ["--by", "site"], "site has 3 values"),
        (FOUR_EXAMS, ["--compare", "site=X"], "must read"),
        (FOUR_EXAMS, ["--compare", "site=Q vs all"], "site has no value 'Q'"),
        (FOUR_EXAMS, ["--reader", "Dr*"], "No table has a column Dr"),
        (FOUR_EXAMS, ["--sensitivity", "90"], "for 90%, give 0.9"),
        (FOUR_EXAMS, ["--prevalence", "0.7"], "give 0.007"),
        (FOUR_EXAMS.replace("score", "pom"), [], "Name one with `score`"),
        (FOUR_EXAMS.replace("label", "truth"), [], "Give a label table with `labels`"),
        (FOUR_EXAMS.replace(",1,", ",0,"), [], "4 can be analysed, 0 of them with cancer"),
        ("patient,label,score", [], "No study in .* has a score"),
        ("patient,side,label,score / a,L,1,0.9 / a,L,1,0.8", [], "row 3 gives a second, different score"),
        ("case,side,label,score / a,L,1,0.9", [], "Name one with `patient` or `study`"),
        ("patient,label,score,BI-RADS / a,1,0.9,0 / b,0,0.1,1", ["--reader", "birads"], "0 is a recall"),
    ],
)
def test_audit_raises_and_writes_nothing_when_input_is_invalid(
    audit_runner, table_writer, tmp_path, text, arguments, message
):
    with pytest.raises(DicomAiError, match=message):
        audit_runner(table_writer(text), *arguments)
    assert not (tmp_path / "audit").exists()


def test_audit_replaces_only_files_of_previous_audit(audit_runner, table_writer, tmp_path):
    (tmp_path / "audit").mkdir()
    user_file = table_writer(FOUR_EXAMS, "audit/cohort.csv")
    with pytest.raises(DicomAiError, match=r"would overwrite .*cohort\.csv"):
        audit_runner(table_writer(FOUR_EXAMS), "--by", "site")
    user_file = user_file.rename(user_file.with_name("notes.csv"))
    assert audit_runner(table_writer(FOUR_EXAMS), "--by", "site").read_rows("cohort.csv")
    assert not (audit_runner(table_writer(FOUR_EXAMS)).directory / "cohort.csv").exists()
    assert user_file.exists()


def test_audit_output_is_compatible_with_format_1(audit_runner):
    result = audit_runner(FORMAT_1_DIRECTORY / "scores.csv")
    record, sample = (
        json.loads((directory / "audit.json").read_text()) for directory in (result.directory, FORMAT_1_DIRECTORY)
    )
    assert record.keys() >= sample.keys() and record["options"].keys() >= sample["options"].keys()
    assert record["format_version"] == sample["format_version"]
    assert record["flow"].items() >= sample["flow"].items()
    assert record["inputs"][0]["sha256"] == hashlib.sha256((FORMAT_1_DIRECTORY / "scores.csv").read_bytes()).hexdigest()
    actual, expected = (
        read_table(directory / "auc.csv").columns for directory in (result.directory, FORMAT_1_DIRECTORY)
    )
    assert list(actual) == list(expected)
    assert all(actual[column] == expected[column] for column in expected if not column.startswith("ci_"))


def test_audit_reads_output_of_score_command(audit_runner, cli_runner, table_writer, tiny_model, tmp_path):
    for seed in range(3):
        make_study(seed).save(tmp_path / "images" / str(seed))
    cli_runner("score", tmp_path / "images", "--model", tiny_model, "--output", tmp_path / "scores.csv")
    labels = table_writer("patient,cancer / PHANTOM-00,yes / PHANTOM-01,no / PHANTOM-02,no", "labels.csv")
    result = audit_runner(tmp_path / "scores.csv", "--labels", labels, "--model", tiny_model)
    assert result.read_numbers("auc.csv", "n positives", stratum="all") == [3, 1]
    assert (
        result.console_output.count("Model: unverified weights.")
        == result.report.count("Model: unverified weights.")
        == 1
    )


@pytest.mark.parametrize(("origin", "is_disclaimed"), [(Origin.SITE, False), (Origin.PHANTOM, True)])
def test_accuracy_disclaimer_appears_only_for_placeholder_models(audit_runner, table_writer, origin, is_disclaimed):
    rows = [f'{patient},0.{patient},{patient % 2},mine,"{origin.notice}"' for patient in range(4)]
    result = audit_runner(table_writer(" / ".join(["patient_id,malignant,cancer,model,notice", *rows])))
    assert origin.caveat in result.console_output
    assert ("clinical accuracy" in result.console_output) == ("clinical accuracy" in result.report) == is_disclaimed


def test_age_is_banded_when_written_in_full_width_digits(audit_runner, table_writer):
    age_45, age_60 = "４５．５", "６０Ｙ"  # noqa: RUF001
    scores = table_writer(
        f"patient_id,score,cancer,age / a,0.9,1,{age_45} / b,0.1,0,45 / c,0.8,1,{age_60} / d,0.2,0,60"
    )
    assert {row["value"] for row in audit_runner(scores).read_rows("cohort.csv")} == {"under 50", "50 or over"}
