"""`dicom-ai monitor` and `run_monitor`, on the kinds of table that users have."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from dicom_ai.errors import DicomAiError
from dicom_ai.monitor.run import run_monitor
from tests.commands import run_dicom_ai
from tests.monitor.simulation import simulate_scores

REFERENCE = pd.DataFrame({"score": simulate_scores(0, 1500)})
THRESHOLD = np.quantile(REFERENCE["score"], 0.9)


def create_unit_table(name, values, first_day="2025-01-01", **columns):
    days = pd.Timestamp(first_day) + pd.to_timedelta(np.arange(len(values)) // 20, "D")
    return pd.DataFrame({"unit": name, "study_date": days.strftime("%Y-%m-%d"), "score": values, **columns})


def create_native_table(name, values, **columns):
    """Return a table as dicom-ai writes it, with the scores in `malignant`. `columns` must include `model_hash`."""
    return create_unit_table(name, values, **columns).rename(columns={"score": "malignant"})


def compute_statuses(*tables, **options):
    units = run_monitor(list(tables), **{"reference": REFERENCE, **options}).units
    return dict(zip(units["unit"], units["status"], strict=True))


@pytest.fixture
def monitor_args(tmp_path):
    """Command arguments for a table of three units in random row order. ROOM2 shifts at its 501st exam."""
    shifting = create_unit_table("ROOM2", np.concatenate([simulate_scores(2, 500), simulate_scores(3, 1000, 1)]))
    table = pd.concat(
        [
            create_unit_table("ROOM1", simulate_scores(1, 800)),
            shifting,
            create_unit_table("VAN", simulate_scores(4, 12)),
        ]
    )
    table.insert(0, "patient_id", [f"{i:06d}" for i in range(len(table))])
    table.sample(frac=1, random_state=0).to_csv(tmp_path / "site.csv", index=False)
    REFERENCE.to_csv(tmp_path / "reference.csv", index=False)
    return tmp_path / "site.csv", "--reference", tmp_path / "reference.csv", "--output", tmp_path / "out"


def test_monitor_command_reports_and_aligns_shifted_unit(capsys, monitor_args, tmp_path):
    result = run_dicom_ai(capsys, "monitor", *monitor_args)
    assert result.code == 0
    assert "ROOM2: 1,500 exams\n  Shifted" in result.text
    units = pd.read_csv(tmp_path / "out" / "monitor.csv", index_col="unit")
    assert units["status"].to_dict() == {"ROOM1": "steady", "ROOM2": "shifted", "VAN": "too_few"}
    assert units["exams"].tolist() == [800, 1500, 12]
    assert 500 < units.loc["ROOM2", "alarm_at"] < 620
    fractions = units.loc["ROOM2", ["flagged_reference", "flagged", "flagged_aligned"]].tolist()
    assert fractions == pytest.approx([0.1, 0.39, 0.1], abs=0.03)

    aligned = pd.read_csv(tmp_path / "out" / "aligned.csv", dtype={"patient_id": str})
    pd.testing.assert_frame_equal(
        aligned.drop(columns="aligned"), pd.read_csv(monitor_args[0], dtype={"patient_id": str})
    )
    assert aligned.query("unit == 'VAN'")["aligned"].isna().all()
    for period in ("study_date < '2025-01-25'", "study_date > '2025-01-27'"):  # each period has a separate mapping
        period_scores = aligned.query(f"unit == 'ROOM2' and {period}")["aligned"]
        assert (period_scores >= THRESHOLD).mean() == pytest.approx(0.1, abs=0.015)

    report = (tmp_path / "out" / "report.html").read_text()
    assert "<strong>Shifted: ROOM2.</strong>" in report
    assert report.count("<svg") == 4
    assert run_dicom_ai(capsys, "monitor", *monitor_args).code == 0


def test_monitor_command_overwrites_only_output_of_earlier_run(capsys, monitor_args, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report.html").write_text("an audit")
    assert "would overwrite" in run_dicom_ai(capsys, "monitor", *monitor_args).text
    (tmp_path / "out" / "report.html").unlink()
    run_dicom_ai(capsys, "monitor", *monitor_args)
    assert (
        "would overwrite" in run_dicom_ai(capsys, "monitor", tmp_path / "out" / "aligned.csv", *monitor_args[1:]).text
    )


def test_table_without_unit_column_is_one_unit(tmp_path):
    for name, shift in (("old", 0), ("new", 1)):
        pd.DataFrame({"Score": simulate_scores(1, 400, shift)}).to_csv(tmp_path / f"{name}.csv", index=False)
    actual = compute_statuses(tmp_path / "old.csv", tmp_path / "new.csv", output=tmp_path / "out")
    assert actual == {"old": "steady", "new": "shifted"}
    assert pd.read_csv(tmp_path / "out" / "aligned.csv")["unit"].tolist() == ["old"] * 400 + ["new"] * 400


def test_exams_are_ordered_by_date_or_else_by_row():
    recent, old = (
        create_unit_table("ROOM1", simulate_scores(1, 2000), "2025-01-01"),
        create_unit_table("ROOM1", simulate_scores(2, 300, 2), "2019-01-01"),
    )
    assert compute_statuses(pd.concat([recent, old])) == {"ROOM1": "steady"}
    assert compute_statuses(pd.concat([recent, old]).drop(columns="study_date")) == {"ROOM1": "shifted"}


def test_rows_of_same_exam_are_merged():
    values = simulate_scores(1, 400)
    ids = {"study_instance_uid": [f"2.25.{i}" for i in range(400)]}
    overlapping = [create_unit_table("ROOM1", values, **ids)[:300], create_unit_table("ROOM1", values, **ids)[200:]]
    breasts = [
        create_unit_table("ROOM1", values / divisor, patient_id=range(400), side=side)
        for side, divisor in (("L", 1), ("R", 9))
    ]
    columns = create_unit_table("ROOM1", values).assign(left_score=values / 9).rename(columns={"score": "right_score"})
    expected = run_monitor(create_unit_table("ROOM1", values), reference=REFERENCE).units
    for tables in (overlapping, pd.concat(breasts), columns):
        pd.testing.assert_frame_equal(run_monitor(tables, reference=REFERENCE).units, expected)


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.parametrize("decimals", [6, 1], ids=["distinct", "tied"])
def test_run_monitor_rejects_table_sorted_by_score(ascending, decimals):
    table = create_unit_table("ROOM1", simulate_scores(1, 2000).round(decimals))
    for sorted_table in (
        table.drop(columns="study_date").sort_values("score", ascending=ascending),
        table.sort_values("score", ascending=ascending),
        table.sort_values(["study_date", "score"], ascending=ascending),
    ):
        with pytest.raises(DicomAiError, match="rows of ROOM1 are sorted by score"):
            run_monitor(sorted_table, reference=REFERENCE)


def test_run_monitor_accepts_sorted_scores_when_row_order_has_no_effect():
    table = create_unit_table("ROOM1", simulate_scores(1, 2000))
    assert compute_statuses(table, reference=REFERENCE.sort_values("score")) == {"ROOM1": "steady"}
    daily = table.assign(study_date=pd.date_range("2020-01-01", periods=len(table)).strftime("%Y-%m-%d"))
    assert compute_statuses(daily.sort_values("score")) == {"ROOM1": "steady"}
    assert compute_statuses(table.assign(score=0.05)) == {"ROOM1": "shifted"}


def test_each_model_is_compared_with_its_reference_rows():
    def create_two_model_table(seed, shift):
        first = create_native_table("ROOM1", simulate_scores(seed, 600), model="first", model_hash="a1")
        return pd.concat(
            [
                first,
                create_native_table(
                    "ROOM1", simulate_scores(seed + 1, 600, 2 + shift), model="second", model_hash="b2"
                ),
            ]
        )

    units = run_monitor(create_two_model_table(1, 1), reference=create_two_model_table(10, 0)).units
    assert units[["model", "status"]].to_numpy().tolist() == [["first", "steady"], ["second", "shifted"]]
    only_first = create_two_model_table(10, 0).query("model == 'first'")
    with pytest.raises(DicomAiError, match="no scores from the model second"):
        run_monitor(create_two_model_table(1, 1), reference=only_first)
    assert compute_statuses(create_two_model_table(1, 1), reference=only_first, model="first") == {"ROOM1": "steady"}
    with pytest.raises(DicomAiError, match="several models"):
        run_monitor(create_unit_table("ROOM1", simulate_scores(1, 100)), reference=create_two_model_table(10, 0))


def test_reference_table_from_release_0_1_is_matched_by_weights_hash():
    def create_current_table(seed, model_hash):
        return create_native_table(
            "ROOM1", simulate_scores(seed, 300), model="local", model_hash=model_hash, weights_hash="a"
        )

    legacy_table = create_native_table("ROOM1", simulate_scores(2, 300), model="local", model_hash="a")
    pooled = {"preprocessing_version": [1, 2]}
    assert compute_statuses(create_current_table(1, "ab"), reference=legacy_table, **pooled) == {"ROOM1": "steady"}
    assert compute_statuses(
        create_current_table(1, "ab"), reference=pd.concat([legacy_table, create_current_table(3, "ab")])
    ) == {"ROOM1": "steady"}
    assert compute_statuses(legacy_table, reference=create_current_table(1, "ab"), **pooled) == {"ROOM1": "steady"}
    assert compute_statuses(
        create_current_table(1, "ab"), reference=legacy_table.assign(model="renamed"), **pooled
    ) == {"ROOM1": "steady"}
    with pytest.raises(DicomAiError, match="under the same settings"):
        run_monitor(create_current_table(1, "ab"), reference=create_current_table(3, "ac"))


def test_pooled_rows_of_release_0_1_continue_in_later_rows_and_are_written_unchanged(tmp_path):
    table = create_native_table("ROOM1", simulate_scores(1, 400), model="local", model_hash="ab", weights_hash="a")
    table.loc[:199, ["model_hash", "weights_hash"]] = "a", None
    units = run_monitor(table, tmp_path, reference=REFERENCE, preprocessing_version=[1, 2]).units
    assert units[["model_hash", "exams"]].to_numpy().tolist() == [["ab", 400]]
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "aligned.csv").drop(columns="aligned"), table)


def test_model_without_malignant_score_is_not_monitored_but_keeps_its_rows(tmp_path):
    density_rows = create_native_table(
        "ROOM1", np.full(100, np.nan), model="density", model_hash="b", verdict="not-assessed"
    )
    cancer_rows = create_native_table("ROOM1", simulate_scores(1, 400), model="local", model_hash="a")
    result = run_monitor(pd.concat([density_rows, cancer_rows]), tmp_path, reference=REFERENCE)
    assert result.units[["model", "exams", "not_analysed"]].to_numpy().tolist() == [["local", 400, 0]]
    assert pd.read_csv(tmp_path / "aligned.csv")["aligned"].isna().tolist() == [True] * 100 + [False] * 400


def test_native_table_defaults_to_malignant_column_unless_another_is_named():
    table = create_native_table("ROOM1", simulate_scores(1, 400), model="local", model_hash="a", probability=0.9)
    assert compute_statuses(table) == {"ROOM1": "steady"}
    reference = REFERENCE.rename(columns={"score": "probability"})
    assert compute_statuses(table, score="probability", reference=reference) == {"ROOM1": "shifted"}


def test_alignment_is_skipped_when_either_table_is_enriched():
    enriched = create_unit_table("ROOM1", simulate_scores(1, 1000), cancer=np.arange(1000) % 7 == 0)
    for table, reference in ((enriched, REFERENCE), (REFERENCE, enriched)):
        result = run_monitor(table, reference=reference)
        assert np.isnan(result.aligned).all()
        assert "enriched with cancers (14%)" in result.results[0].alignment_errors[0]


def test_output_escapes_text_but_not_negative_numbers(tmp_path):
    table = create_unit_table('=1+1,"<script>', np.log(simulate_scores(1, 400)), software_version="<b>", note="@x\ny")
    run_monitor(table, tmp_path)
    assert "<script>" not in (tmp_path / "report.html").read_text()
    for name in ("monitor.csv", "aligned.csv"):
        assert set(pd.read_csv(tmp_path / name)["unit"]) == {"'=1+1,\"<script>"}
    aligned = pd.read_csv(tmp_path / "aligned.csv")
    assert set(aligned["note"]) == {"'@x\ny"}
    assert np.corrcoef(aligned["score"], aligned["aligned"])[0, 1] > 0.999


@pytest.mark.parametrize(
    ("table", "reference", "expected_message"),
    [
        (pd.DataFrame({"risk": [0.1]}), None, "no column of scores"),
        (pd.DataFrame({"score": []}), None, "has no rows"),
        (pd.DataFrame({"score": [None], "unit": "A"}), None, "No study in scores has a score"),
        (pd.DataFrame({"score": ["0.1", "high"]}), None, "'high' is not a number"),
        (pd.DataFrame({"score": 0.1, "unit": range(2001)}), None, "over 2,000 units"),
        (REFERENCE, REFERENCE[:20], "fewer than 50 scored exams"),
    ],
)
def test_run_monitor_describes_invalid_table(table, reference, expected_message):
    with pytest.raises(DicomAiError, match=expected_message):
        run_monitor(table, reference=reference)


def test_modules_used_by_node_import_no_heavy_library():
    code = "import sys, dicom_ai.monitor.formatting; assert not {'torch', 'pandas', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_audit_of_aligned_table_reports_raw_and_aligned_scores(capsys, tmp_path):
    cancer = np.arange(1200) % 40 == 0
    shifts = 2.0 * cancer + (np.arange(1200) >= 600)
    units = np.repeat(["ROOM1", "ROOM2", "VAN"], [600, 590, 10])
    table = pd.DataFrame(
        {"patient_id": range(1200), "unit": units, "score": simulate_scores(1, 1200, shifts), "cancer": cancer}
    )
    run_monitor(table, tmp_path, reference=REFERENCE)
    assert (
        run_dicom_ai(capsys, "audit", tmp_path / "aligned.csv", "--output", tmp_path / "a", "--resamples", 100).code
        == 0
    )
    aucs = pd.read_csv(tmp_path / "a" / "auc.csv").pivot(index="stratum", columns="score")
    assert aucs.loc["all", "n"].to_dict() == {"aligned": 1200, "score": 1200}
    room2 = aucs.filter(like="ROOM2", axis=0)["auc"].iloc[0]
    assert room2["aligned"] == pytest.approx(room2["score"])


def test_workbook_sheets_are_units_and_sheets_without_scores_are_skipped(tmp_path):
    with pd.ExcelWriter(tmp_path / "site.xlsx") as workbook:
        pd.DataFrame({"About": ["Exported in May"]}).to_excel(workbook, sheet_name="Notes", index=False)
        for name, shift in (("North", 0), ("South", 3)):
            pd.DataFrame({"score": simulate_scores(1, 80, shift)}).to_excel(workbook, sheet_name=name, index=False)
    assert compute_statuses(tmp_path / "site.xlsx") == {"North": "steady", "South": "shifted"}


def test_run_monitor_accepts_list_of_score_rows():
    rows = [{"unit": "ROOM1", "malignant": index * 37 % 101 / 101} for index in range(120)]
    units = run_monitor(rows, reference=rows).units
    assert units[["unit", "status", "exams"]].to_numpy().tolist() == [["ROOM1", "steady", 120]]


def test_monitor_command_prints_only_notice_of_selected_model(capsys, tmp_path):
    tables = [
        create_native_table("VAN", [0.1], model=name, model_hash=name, notice=f"Model: {name}'s caveat.")
        for name in "ab"
    ]
    pd.concat(tables).to_csv(tmp_path / "scores.csv", index=False)
    text = run_dicom_ai(capsys, "monitor", tmp_path / "scores.csv", "--model", "b", "--output", tmp_path / "out").text
    assert "VAN: 1 exam\n" in text and "1 scored exam is too few" in text
    for output in (text, (tmp_path / "out" / "report.html").read_text().replace("&#39;", "'")):
        assert "b's caveat" in output and "a's caveat" not in output


def test_default_unit_name_replaces_invalid_utf8_in_file_name(tmp_path):
    REFERENCE.to_csv(table := tmp_path / os.fsdecode(b"r\xf6ntgen.csv"), index=False)
    assert run_monitor(table, tmp_path / "out").units["unit"].tolist() == ["r\ufffdntgen"]
