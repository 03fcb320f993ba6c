"""A screening programme's label files, tested end to end through the audit's cohort."""

import random
from datetime import date, timedelta

import openpyxl
import pandas as pd
import pytest

from dicom_ai.audit.data.cohort import load_cohort
from dicom_ai.audit.options import AuditOptions
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.options import LabelOptions
from dicom_ai.labels.truth import EXAM, LEFT

PATIENTS = [f"W{index:02}" for index in range(12)]
CANCER_PATIENTS = PATIENTS[::3]
HEADER = ["patient_id", "side", "cancer"]
CANCER_ROWS = [[patient, "L", 1] for patient in CANCER_PATIENTS]


def create_scores(*dates):
    """Return an exam per patient on each of `dates`. Its accession number is her ID and the round, as in W03-1."""
    exams = [(patient, f"{patient}-{index}", day) for index, day in enumerate(dates, 1) for patient in PATIENTS]
    frame = pd.DataFrame(exams, columns=["patient_id", "accession_number", "study_date"])
    return frame.assign(left_malignant=frame.index / 100, right_malignant=0.05)


ONE_ROUND, TWO_ROUNDS = create_scores("2020-03-15"), create_scores("2020-03-15", "2022-03-01")


def parse_frame(text):
    header, *rows = (line.split(",") for line in text.split(" / "))
    return pd.DataFrame(rows, columns=header)


def load_labelled_cohort(*labels, exams=ONE_ROUND, **options):
    labels = [parse_frame(source) if isinstance(source, str) else source for source in labels]
    return load_cohort([exams], labels, AuditOptions(), LabelOptions(**options))


def count_cases(cohort):
    """Return the numbers of cancers, exams and breasts."""
    by_exam, by_breast = cohort.cancer_cases
    assert by_exam.positive.sum() == by_breast.positive.sum()
    return int(by_exam.positive.sum()), len(by_exam.positive), len(by_breast.positive)


def get_cancer_exams(cohort):
    return set(cohort.exams.query("cancer == 1 and left_out == ''")["accession_number"])


def get_exclusions(cohort):
    return dict(cohort.exams.query("left_out != ''")[["accession_number", "left_out"]].to_numpy())


def get_exam_values(cohort, column, slot=EXAM):
    values = cohort.find_column(column)[1][:, slot]
    return {exam: value for exam, value in zip(cohort.exams["accession_number"], values, strict=True) if value}


def join_warnings(cohort):
    return " ".join(cohort.flow.list_warnings())


def save_workbook(directory, edit=lambda workbook: None, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    edit(workbook)
    workbook.save(directory / "book.xlsx")
    return directory / "book.xlsx"


def test_label_files_are_combined(tmp_path):
    pd.DataFrame(CANCER_ROWS[:2], columns=HEADER).to_csv(tmp_path / "first.csv", index=False)
    second = pd.DataFrame(CANCER_ROWS[2:], columns=["MRN", "Laterality", "Outcome"]).set_index("MRN")
    options = LabelOptions(unlisted_normal=True)
    cohort = load_cohort([ONE_ROUND], [str(tmp_path / "first.csv"), second], AuditOptions(), options)
    assert count_cases(cohort) == (4, 12, 24)


def test_visible_sheets_are_read_or_reported(tmp_path):
    later_rows = [["Patient ID", "Side", "Cancer", "note"], *CANCER_ROWS[2:]]
    workbook = save_workbook(
        tmp_path, Y2020=[HEADER, *CANCER_ROWS[:2]], Notes=[["Checked in March"]], Empty=[], Y2021=later_rows
    )
    cohort = load_labelled_cohort(workbook, unlisted_normal=True)
    assert count_cases(cohort) == (4, 12, 24)
    assert "sheet 'Notes' has no known column of ids or labels" in join_warnings(cohort)
    assert count_cases(load_labelled_cohort(workbook, unlisted_normal=True, sheet=("y2021",))) == (2, 12, 24)
    with pytest.raises(DicomAiError, match=r"no sheet 'Y2019'. Their sheets are: Y2020, Notes"):
        load_labelled_cohort(workbook, sheet=("Y2019",))


def test_sheet_without_label_column_requires_details_option(tmp_path):
    clinics = [["patient_id", "clinic"], *([patient, "North"] for patient in PATIENTS)]
    workbook = save_workbook(
        tmp_path, Cancers=[[*HEADER, "diagnosis_date"], [*CANCER_ROWS[0], "2020-04-01"]], Women=clinics
    )
    with pytest.raises(DicomAiError, match=r"sheet 'Women' has no column of labels.*`details`"):
        load_labelled_cohort(workbook, unlisted_normal=True)
    cohort = load_labelled_cohort(workbook, exams=TWO_ROUNDS, unlisted_normal=True, details=("Women",))
    assert (count_cases(cohort), len(get_exam_values(cohort, "clinic"))) == ((1, 23, 46), 24)


def test_hidden_sheet_is_reported_and_skipped(tmp_path):
    def hide_draft(workbook):
        workbook["draft"].sheet_state, workbook.active = "hidden", 1

    cohort = load_labelled_cohort(
        save_workbook(tmp_path, hide_draft, draft=[HEADER, ["W01", "L", 1]], final=[HEADER, *CANCER_ROWS]),
        unlisted_normal=True,
    )
    assert count_cases(cohort) == (4, 12, 24)
    assert "hidden sheet 'draft'" in join_warnings(cohort)


def test_merged_id_cell_applies_to_both_rows(tmp_path):
    def merge_id_cells(workbook):
        for row in range(2, 26, 2):
            workbook.active.merge_cells(f"A{row}:A{row + 1}")

    breasts = [
        [patient, side, int(patient in CANCER_PATIENTS and side == "L")] for patient in PATIENTS for side in "RL"
    ]
    assert count_cases(load_labelled_cohort(save_workbook(tmp_path, merge_id_cells, breasts=[HEADER, *breasts]))) == (
        4,
        12,
        24,
    )
    with pytest.raises(DicomAiError, match="row 1 has a cancer, but no id"):  # the same sheet, saved as CSV
        load_labelled_cohort("patient_id,side,cancer / W00,R,0 / ,L,1", unlisted_normal=True)


def test_score_workbook_is_rejected_when_another_sheet_has_labels(tmp_path):
    workbook = save_workbook(
        tmp_path, scores=[["patient", "score", "label"], ["a", 1, 1], ["b", 0, 0]], late=[HEADER, ["b", "L", 1]]
    )
    with pytest.raises(DicomAiError, match="sheet 'late' has labels but no scores"):
        load_labelled_cohort(exams=workbook)


def test_encoding_option_decodes_non_utf8_labels(tmp_path):
    path = tmp_path / "labels.csv"
    for encoding in ("cp1252", "utf-16"):
        path.write_bytes("patient;cancer;clinic\nW00;1;Zürich\nW01;0;#DIV/0!\n".encode(encoding))
        with pytest.raises(DicomAiError, match="give its `encoding`"):
            load_labelled_cohort(path)
        assert get_exam_values(load_labelled_cohort(path, encoding=encoding), "clinic") == {"W00-1": "Zürich"}
    with pytest.raises(DicomAiError, match="'ansi-ish' is not an `encoding`"):
        load_labelled_cohort(path, encoding="ansi-ish")


REGISTRY = (
    "patient_id,side,cancer,diagnosis_date,size_mm / W00,L,1,2020-04-20,8 / W01,L,1,2022-04-05,30"
    " / W02,R,1,2016-09-30, / W03,L,1,2021-03-15, / W04,L,1,2021-03-16,"
    " / W05,L,1,, / W06,L,1,2020-03-15, / X,L,1,2020-05-05,"
)


def test_cancer_labels_exams_in_outcome_window():
    cohort = load_labelled_cohort(REGISTRY, exams=TWO_ROUNDS, unlisted_normal=True)
    assert get_cancer_exams(cohort) == {"W00-1", "W01-2", "W03-1", "W06-1"}
    after_diagnosis = dict.fromkeys(
        ("W00-2", "W02-1", "W02-2", "W03-2", "W04-2", "W06-2"), "After the patient's diagnosis of cancer"
    )
    assert get_exclusions(cohort) == after_diagnosis | dict.fromkeys(
        ("W05-1", "W05-2"), "The patient's cancer has no date of diagnosis"
    )
    assert count_cases(cohort) == (4, 16, 32)
    assert get_exam_values(cohort, "size_mm") == {"W00-1": "8", "W01-2": "30"}
    for cause in ("is not among these exams: 1", "over 12 months after the exam: 1", "came before the exam"):
        assert cause in join_warnings(cohort)
    longer = load_labelled_cohort(REGISTRY, exams=TWO_ROUNDS, unlisted_normal=True, outcome_months=27)
    assert get_cancer_exams(longer) == get_cancer_exams(cohort) | {"W01-1", "W04-1"}


@pytest.mark.parametrize("seed", range(5))
def test_outcome_windows_match_day_count_in_any_row_order(seed):
    generator = random.Random(seed)

    def draw_date():
        return date(2021, 1, 1) + timedelta(generator.randrange(700))  # no leap day, so a year has 365

    exams = [(f"P{generator.randrange(40)}", f"A{index}", draw_date(), generator.random()) for index in range(120)]
    registry = [(f"P{generator.randrange(45)}", 1, draw_date()) for _ in range(30)]
    generator.shuffle(exams)
    cohort = load_labelled_cohort(
        pd.DataFrame(registry, columns=["patient", "cancer", "dx_date"]),
        exams=pd.DataFrame(exams, columns=["patient", "accession", "study_date", "score"]),
        unlisted_normal=True,
    )
    gaps = {
        exam: [(diagnosed - examined).days for other, _, diagnosed in registry if other == patient]
        for patient, exam, examined, _ in exams
    }
    assert set(get_exclusions(cohort)) == {exam for exam, days in gaps.items() if any(gap < 0 for gap in days)}
    assert get_cancer_exams(cohort) == {exam for exam, days in gaps.items() if days and 0 <= min(days) <= 365}


def test_diagnosis_date_applies_when_row_names_an_exam():
    rows = "accession,cancer,diagnosis_date / W00-1,1,2022-04-05 / W00-2,0, / W01-1,1,2020-04-01 / W02-1,0,none"
    assert get_cancer_exams(load_labelled_cohort(rows, exams=TWO_ROUNDS)) == {"W00-2", "W01-1"}
    assert get_cancer_exams(load_labelled_cohort(rows, exams=TWO_ROUNDS, ignore_diagnosis_dates=True)) == {
        "W00-1",
        "W01-1",
    }


def test_table_exam_date_overrides_shifted_image_date():
    rows = "accession,exam_date,cancer,diagnosis_date / W00-1,2015-01-10,1,2015-02-01 / W01-1,2015-01-10,0,"
    assert get_cancer_exams(load_labelled_cohort(rows)) == {"W00-1"}


def test_exams_are_excluded_after_undated_or_near_unmatched_cancer():
    rows = "patient,exam_date,side,cancer / W00,2020-03-15,L,1 / W01,2022-03-22,L,1"
    cohort = load_labelled_cohort(rows, exams=TWO_ROUNDS, unlisted_normal=True)
    assert get_exclusions(cohort) == {
        "W00-2": "After the patient's diagnosis of cancer",
        "W01-2": "The patient has a cancer whose row matches none of her exams",
    }
    assert "other ids or dates than the row: 1 (labels, row 1)" in join_warnings(cohort)


def test_id_with_different_prefix_is_reported():
    assert "only in its letters: 1" in join_warnings(
        load_labelled_cohort("patient,cancer / W00,1 / MRN03,1", unlisted_normal=True)
    )


def test_cancer_does_not_transfer_to_ambiguous_patient_id():
    exams = ONE_ROUND.replace({"patient_id": {"W00": "7", "W01": "007"}})
    cohort = load_labelled_cohort("patient,cancer,dx_date / 7,1,2020-04-01", exams=exams, unlisted_normal=True)
    assert (get_cancer_exams(cohort), set(get_exclusions(cohort))) == ({"W00-1"}, {"W01-1"})


def test_cancer_in_unscored_breast_is_reported():
    exams = ONE_ROUND.assign(left_malignant=[None, *[0.5] * 11])
    assert "with no score, analysed with the other breast's: 1" in join_warnings(
        load_labelled_cohort(pd.DataFrame(CANCER_ROWS, columns=HEADER), exams=exams, unlisted_normal=True)
    )


SCREENS = "accession,outcome,recall / W00-1,normal,no / W01-1,normal,yes / W02-1,normal,no / W03-1,normal,no"


def test_interval_cancer_overrides_normal_screen_and_has_own_detection_mode():
    registry = "patient,side,cancer,diagnosis_date / W00,L,1,2020-12-01 / W01,R,1,2020-04-01"
    cohort = load_labelled_cohort(SCREENS, registry)
    assert count_cases(cohort) == (2, 4, 8)
    expected = {"W00-1": "interval", "W01-1": "screen-detected"}
    assert get_exam_values(cohort, "detection") == expected
    assert load_labelled_cohort(registry, unlisted_normal=True).find_column("detection") is None
    assert (
        get_exam_values(load_labelled_cohort(registry, unlisted_normal=True, screen_detected_days=90), "detection")
        == expected
    )


def test_detection_is_later_exam_when_next_round_finds_cancer():
    registry = (
        "patient,cancer,diagnosis_date,Detection mode / W00,1,2022-03-20,Screen / W01,1,2021-01-01,Interval cancer"
    )
    cohort = load_labelled_cohort(registry, exams=TWO_ROUNDS, unlisted_normal=True, outcome_months=27)
    assert get_exam_values(cohort, "detection") == {
        "W00-1": "later exam",
        "W00-2": "screen-detected",
        "W01-1": "interval",
    }


def test_negative_exams_are_excluded_when_follow_up_is_short():
    registry = "patient,cancer,diagnosis_date,last_follow_up / W00,1,2022-04-01, / W01,0,,2022-06-01"
    options = {"exams": TWO_ROUNDS, "unlisted_normal": True, "follow_up_months": 12}
    assert set(get_exclusions(load_labelled_cohort(registry, **options))) == {
        f"{patient}-2" for patient in PATIENTS[1:]
    }
    complete = load_labelled_cohort(registry, follow_up_until="2023-03-01", **options)
    assert get_exclusions(complete) == {"W01-2": "No cancer, but followed for under 12 months"}


def test_one_exam_each_keeps_cancer_or_latest_usable_exam():
    exams = TWO_ROUNDS.copy()
    exams.loc[exams["accession_number"] == "W01-2", ["left_malignant", "right_malignant"]] = None
    cohort = load_labelled_cohort(
        "accession,side,cancer / W00-1,L,1", exams=exams, unlisted_normal=True, one_exam_each=True
    )
    analysed_exams = set(cohort.exams.query("left_out == ''")["accession_number"])
    assert analysed_exams == {"W00-1", "W01-1", *(f"{patient}-2" for patient in PATIENTS[2:])}


EPISODES = "patient,side,outcome,Implants,symptoms,age / " + " / ".join(
    ["W00,L,malignant,N,,61", "W03,L,malignant,Y,,55", "W01,R,benign,N,lump,90+", "W02,,normal,N,none,44"]
    + [f"{patient},,normal,N,none,60" for patient in PATIENTS[4:]]
)


def test_other_breast_is_normal_when_side_only_locates_finding():
    assert count_cases(load_labelled_cohort(EPISODES)) == (2, 12, 24)


def test_exclusions_are_counted_with_their_cancers():
    rules = ("implants", "Symptoms!=none", "age<50", "study_date>2021-01-01")
    flow = load_labelled_cohort(EPISODES, exclude=rules).flow
    assert [(step.reason, step.studies, step.cancers) for step in flow.left_out] == [
        ("Excluded: Implants = yes", 1, 1),
        ("Excluded: symptoms != none", 1, 0),
        ("Excluded: age < 50", 1, 0),
    ]


def test_unlisted_breast_and_exam_options_are_independent():
    registry = "patient,side,outcome / W00,L,malignant / W01,R,benign"
    assert count_cases(load_labelled_cohort(registry, other_breast_normal=True)) == (1, 2, 4)
    assert count_cases(load_labelled_cohort(registry, unlisted_exams_normal=True)) == (1, 11, 22)
    assert count_cases(load_labelled_cohort(registry, unlisted_normal=True)) == (1, 12, 24)


def test_unlisted_normal_is_rejected_when_table_was_filtered():
    filtered = parse_frame(EPISODES).query("Implants == 'N'")
    with pytest.raises(DicomAiError, match=r"lists 9 exams with no finding. So the 1 exam that it lacks"):
        load_labelled_cohort(filtered, unlisted_normal=True)
    assert get_exclusions(load_labelled_cohort(filtered, other_breast_normal=True)) == {
        "W03-1": "No row in the label table"
    }


@pytest.mark.parametrize("options", [{}, {"label": "path_severity", "label_values": ("0,1=malignant", "2,3,4=benign")}])
def test_embed_table_labels_both_breasts(options):
    rows = "W00,W00-1,1,B,L,0 / W01,W01-1,1,L,L,1 / W02,W02-1,1,R,R,5 / W03,W03-1,1,,, / W04,W04-1,1,R,,"
    cohort = load_labelled_cohort(f"empi_anon,acc_anon,numfind,side,bside,path_severity / {rows}", **options)
    assert count_cases(cohort) == (2, 5, 10)


def test_terms_file_maps_values_and_dominant_lesion_describes_exam(tmp_path):
    terms = tmp_path / "terms.csv"
    terms.write_text("term,meaning,subtype\nDCIS,malignant,in situ\n*carcinoma,malignant,invasive\nFA,benign,\n")
    lesions = (
        "patient,side,pathology,size_mm,finding / W00,L,dcis,40,calcification / W00,R,Ductal carcinoma,9,mass"
        " / W00,R,Lobular carcinoma,12,distortion / W00,L,FA,50,mass / W01,L,FA,5,mass / W02,,normal,,"
    )
    for rows in (parse_frame(lesions), parse_frame(lesions)[::-1]):
        cohort = load_labelled_cohort(rows, terms=terms)
        dominant = [get_exam_values(cohort, column)["W00-1"] for column in ("subtype", "size_mm", "finding")]
        assert dominant == ["invasive", "12", "distortion"]
        assert get_exam_values(cohort, "finding", LEFT)["W00-1"] == "calcification"
    with pytest.raises(DicomAiError, match="'LCIS' is not a known label, nor is 'ADH'"):
        load_labelled_cohort("patient,pathology / W00,DCIS / W01,LCIS / W02,ADH", terms=terms)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ("patient,cancer,Dx Dt / W00,1,20/04/2022", {}, "column Dx Dt holds dates. Say what they are"),
        (REGISTRY, {"exams": ONE_ROUND.drop(columns="study_date")}, "the studies have no dates"),
        ("patient,cancer,dx_date / W00,1,01/04/2020", {}, "day or the month first"),
        ("patient,cancer,dx_date / W00,1,2020-04-01 / W-01,1,2020-04-01", {}, "'W-01' matches no study, but 'W01'"),
        ("accession,side,cancer / W00-1,R,0 / W\uff10\uff10-1,L,1", {}, "matches no study, but 'W00-1'"),
        ("patient,cancer,interval_cancer / W00,1,1 / W01,0,1", {}, "row 1: interval_cancer says yes, but no label"),
        (EPISODES, {"exclude": ("implant=yes",)}, "No table has a column implant"),
        (EPISODES, {"exclude": ("symptoms=lumps",)}, "that column holds: lump, none"),
        (EPISODES, {"exclude": ("symptoms",)}, "that column holds: lump, none"),
        (EPISODES, {"exclude": ("patient=W01",)}, "shown in the report"),
        (EPISODES, {"diagnosis_date": "found_on"}, "no column found_on"),
        ("patient,cancer,dx_date / W00,1,2019-01-01", {"unlisted_normal": True}, "0 of them with cancer.*came before"),
    ],
)
def test_labels_are_rejected_when_they_could_be_wrong(labels, options, message):
    with pytest.raises(DicomAiError, match=message):
        load_labelled_cohort(labels, **options)


def test_interval_column_is_ignored_when_it_contains_years():
    screens = "accession,cancer,recall,interval / W00-1,1,yes,1 / W01-1,1,yes,{0} / W02-1,0,no,{0}"
    assert set(get_exam_values(load_labelled_cohort(screens.format(2)), "detection").values()) == {"screen-detected"}
    assert get_exam_values(load_labelled_cohort(screens.format(0)), "detection") == {
        "W00-1": "interval",
        "W01-1": "screen-detected",
    }


def test_follow_up_reports_no_cancers_when_registry_is_empty():
    with pytest.raises(DicomAiError, match="0 of them with cancer"):
        load_labelled_cohort(
            "patient,side,cancer,diagnosis_date", exams=TWO_ROUNDS, unlisted_normal=True, follow_up_months=12
        )
