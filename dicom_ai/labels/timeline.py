"""Linking of label rows to exams by date: outcome windows, exams after a diagnosis, and the duration of follow-up."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dicom_ai.arrays import BoolArray, DateArray
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.matching import NO_EXAM, NO_PATIENT, LabelRows, map_distinct, to_mask
from dicom_ai.plurals import pluralize
from dicom_ai.tables import names

MAX_EXAMS_PER_PATIENT = 500
_MAX_ROWS_IN_WARNING = 5

AFTER_DIAGNOSIS = "After the patient's diagnosis of cancer"
CANCER_WITHOUT_DATE = "The patient's cancer has no date of diagnosis"
EXAM_WITHOUT_DATE = "The patient had cancer, and this exam has no date"
CANCER_WITHOUT_EXAM = "The patient has a cancer whose row matches none of her exams"
AMBIGUOUS_PATIENT_ID = "A patient with cancer has this id but for leading zeros, and may be the same"


@dataclass(frozen=True, eq=False)
class Timeline:
    """The links between label rows and the exams to which they apply.

    Columns of `links`:
        row_id, exam: The linked row and exam.
        is_direct: The row was matched to this exam by ID.
        is_from_other_exam: The row refers to another exam, but its finding is in this exam's outcome window.
        in_window: The row's finding, if it has one, counts for this exam.
        days_to_diagnosis: The days from the exam to the diagnosis, or NaN.
    """

    links: pd.DataFrame
    exclusions: dict[str, BoolArray]  # a mask of exams for each reason
    is_cancer_after_window: BoolArray  # per row: its cancer follows the outcome window of one of the patient's exams


def build_timeline(rows: LabelRows) -> Timeline:
    """Return the links between `rows` and exams.

    A dated finding applies to every exam of the patient whose outcome window contains it, whichever exam its row
    refers to.
    """
    frame = rows.frame
    has_date = frame["diagnosis_date"].notna()
    undated_links = frame.loc[(frame["exam"] != NO_EXAM) & ~has_date, ["exam"]].rename_axis("row_id").reset_index()
    undated_links = undated_links.assign(
        is_direct=True, is_from_other_exam=False, in_window=True, days_to_diagnosis=np.nan
    )

    pairs = _pair_with_patient_exams(rows, has_date | frame["is_patient_level"] | frame["cancer"])
    pairs = pairs[pairs["diagnosis_date"].notna() | ~pairs["is_direct"]]  # the other pairs are in `undated_links`
    is_ambiguous = _find_ambiguous_patient_ids(rows, pairs)
    has_ambiguous_id = to_mask(pairs.loc[is_ambiguous & pairs["cancer"], "exam"], len(rows.exams))
    pairs = pairs[~is_ambiguous]
    if pairs.empty:
        return Timeline(undated_links, {AMBIGUOUS_PATIENT_ID: has_ambiguous_id}, np.zeros(len(frame), bool))

    pairs = _compare_dates(rows, pairs)
    links = pd.concat([undated_links, _select_links(pairs)], ignore_index=True)
    late_row_ids = pairs.loc[pairs["cancer"] & pairs["has_date"] & pairs["after_window"], "row_id"]
    return Timeline(links, _find_exclusions(rows, pairs, links, has_ambiguous_id), to_mask(late_row_ids, len(frame)))


def find_short_follow_up(rows: LabelRows) -> BoolArray:
    """Return a mask of the exams with less follow-up than `rows.options.follow_up_months`.

    Follow-up ends on the date in the table's follow-up column, or else on `follow_up_until`. It always extends to the
    patient's last exam or diagnosis.
    """
    options, frame = rows.options, rows.frame
    if np.isnat(rows.exam_dates).all():
        raise DicomAiError("`follow_up_months` needs the exams' dates. Give the studies or the labels a study_date.")

    def get_latest_per_exam(row_dates: DateArray) -> pd.Series[Any]:
        latest_by_patient = pd.Series(row_dates).groupby(frame["patient"]).max()
        return latest_by_patient.reindex(rows.exam_patients).reset_index(drop=True)

    follow_up_dates = get_latest_per_exam(rows.parse_dates(names.FOLLOW_UP_DATE))
    if options.follow_up_until:
        follow_up_dates = follow_up_dates.fillna(pd.Timestamp(options.follow_up_until))
    end_dates = [
        follow_up_dates,
        pd.Series(rows.exam_dates).groupby(rows.exam_patients).transform("max"),
        get_latest_per_exam(rows.row_exam_dates),
        get_latest_per_exam(frame["diagnosis_date"].to_numpy()),
    ]
    required_dates = pd.Series(rows.exam_dates) + pd.DateOffset(months=options.follow_up_months)
    is_complete = pd.concat([dates >= required_dates for dates in end_dates], axis="columns").any(axis="columns")
    return (~is_complete).to_numpy()


def describe_timeline(rows: LabelRows, timeline: Timeline) -> Iterator[str]:
    """Yield warnings on how `timeline` used the dates in `rows`, and on each cancer that labels no exam.

    The warnings contain no IDs, so that a shareable report can show them.
    """
    frame, links, window = rows.frame, timeline.links, pluralize(rows.options.outcome_months, "month")
    is_dated_cancer = (frame["cancer"] & frame["diagnosis_date"].notna()).to_numpy()
    if is_dated_cancer.any():
        yield f"An exam has cancer if that was diagnosed within {window} after it (see `outcome_months`)."
    unchecked_links = links[is_dated_cancer[links["row_id"]] & links["in_window"] & links["days_to_diagnosis"].isna()]
    if len(unchecked_links):
        listing = _format_rows(rows, unchecked_links["row_id"])
        yield f"Cancers that count whatever their date, as the exam has none: {listing}."

    is_unused = frame["cancer"].to_numpy() & ~np.isin(frame.index, links["row_id"][links["in_window"]])
    has_no_patient, has_no_exam = (frame["patient"] == NO_PATIENT).to_numpy(), (frame["exam"] == NO_EXAM).to_numpy()
    is_cohort_table = np.array([bool(table.find_column("prepared_file")) for table in rows.tables])
    is_cohort_row = is_cohort_table[frame["table"].to_numpy(int)]
    mask_by_cause = {
        "they are in a part of the cohort that was not scored": is_cohort_row & has_no_exam,
        "the id differs from an exam's only in its letters": _find_digit_matches(rows, is_unused & has_no_patient),
        "the patient is not among these exams": has_no_patient & (frame["patient_id"] != "").to_numpy(),
        "the row's id is that of none of these exams": has_no_patient,
        f"the diagnosis came over {window} after the exam": timeline.is_cancer_after_window,
        "the diagnosis came before the exam, or the exam has no date": is_dated_cancer,
        "the row has neither an exam nor a date of diagnosis": frame["is_patient_level"].to_numpy(),
        "the patient's exams have other ids or dates than the row": has_no_exam,
    }
    for cause, mask in mask_by_cause.items():
        if (is_unused & mask).any():
            yield f"Cancers that label no exam, as {cause}: {_format_rows(rows, frame.index[is_unused & mask])}."
            is_unused = is_unused & ~mask


def _pair_with_patient_exams(rows: LabelRows, row_mask: pd.Series[bool]) -> pd.DataFrame:
    """Return a pair for each row in `row_mask` and each exam of that row's patient."""
    selected_rows = rows.frame[row_mask & (rows.frame["patient"] != NO_PATIENT)].rename(columns={"exam": "row_exam"})
    exceeds_limit = np.bincount(rows.exam_patients)[selected_rows["patient"]] > MAX_EXAMS_PER_PATIENT
    if exceeds_limit.any():
        row_id = selected_rows.index[exceeds_limit][0]
        raise DicomAiError(
            f"{rows.describe_row(row_id)}: over {MAX_EXAMS_PER_PATIENT} exams have this patient's id. "
            "If several patients share it, leave it blank, or name another column with `patient`."
        )
    exams = pd.DataFrame({"patient": rows.exam_patients, "exam": np.arange(len(rows.exams))})
    pairs = selected_rows.rename_axis("row_id").reset_index().merge(exams, on="patient")
    return pairs.assign(is_direct=pairs["exam"] == pairs["row_exam"])


def _find_ambiguous_patient_ids(rows: LabelRows, pairs: pd.DataFrame) -> BoolArray:
    """Return a mask of the `pairs` whose patient IDs are equal only after normalization, such as 7 and 007."""
    row_exams = pairs["row_exam"].to_numpy()
    table_ids = np.where(row_exams == NO_EXAM, pairs["patient_id"], rows.patient_ids[row_exams])
    exam_ids = rows.patient_ids[pairs["exam"]]
    is_different: BoolArray = map_distinct(str.casefold, table_ids) != map_distinct(str.casefold, exam_ids)
    return is_different


def _compare_dates(rows: LabelRows, pairs: pd.DataFrame) -> pd.DataFrame:
    """Return `pairs` with columns that say whether the finding precedes the exam or follows its outcome window."""
    has_date, is_patient_level = pairs["diagnosis_date"].notna(), pairs["is_patient_level"]
    if (has_date & is_patient_level).any() and np.isnat(rows.exam_dates).all():
        row_id = pairs.loc[has_date & is_patient_level, "row_id"].iloc[0]
        raise DicomAiError(
            f"{rows.describe_row(row_id)} has a date of diagnosis, but the studies have no dates. Give them a column "
            "study_date or, if each cancer is known to belong to the patient's exam, use `ignore_diagnosis_dates`."
        )

    finding_dates = pairs["diagnosis_date"]
    if (pairs["cancer"] & ~has_date & ~is_patient_level).any():
        # For an undated cancer, the date of its row's exam is the only known bound.
        row_exams = pairs["row_exam"].to_numpy()
        bounds = np.where(row_exams == NO_EXAM, rows.row_exam_dates[pairs["row_id"]], rows.exam_dates[row_exams])
        finding_dates = finding_dates.fillna(pd.Series(bounds, pairs.index))
    exam_dates = pd.Series(rows.exam_dates[pairs["exam"]], pairs.index)
    return pairs.assign(
        has_date=has_date,
        is_comparable=finding_dates.notna() & exam_dates.notna(),
        before_exam=finding_dates < exam_dates,
        after_window=finding_dates > exam_dates + pd.DateOffset(months=rows.options.outcome_months),
        days_to_diagnosis=(pairs["diagnosis_date"] - exam_dates).dt.days,
    )


def _select_links(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the `pairs` whose row applies to the exam, with the columns of `Timeline.links`."""
    is_direct, is_patient_level, has_date = pairs["is_direct"], pairs["is_patient_level"], pairs["has_date"]
    is_diagnosed_in_window = has_date & pairs["is_comparable"] & ~pairs["before_exam"] & ~pairs["after_window"]
    is_direct_without_dates = is_direct & ~pairs["is_comparable"]
    is_patient_description = is_patient_level & ~has_date & ~pairs["cancer"]
    in_window = is_diagnosed_in_window | is_direct_without_dates | is_patient_description
    # A registry diagnosis after the window implies that there was no diagnosis within it.
    is_diagnosed_later = is_patient_level & has_date & pairs["after_window"]

    links = pairs[["row_id", "exam", "is_direct"]].assign(
        is_from_other_exam=~is_direct & ~is_patient_level,
        in_window=in_window,
        days_to_diagnosis=pairs["days_to_diagnosis"],
    )
    return links[in_window | is_direct | is_diagnosed_later]


def _find_exclusions(
    rows: LabelRows, pairs: pd.DataFrame, links: pd.DataFrame, has_ambiguous_id: BoolArray
) -> dict[str, BoolArray]:
    """Return masks, by reason, of the exams that follow a diagnosis or whose label a cancer makes uncertain."""
    exam_count = len(rows.exams)

    def to_exam_mask(pair_mask: pd.Series[bool]) -> BoolArray:
        return to_mask(pairs.loc[pair_mask, "exam"], exam_count)

    window_links = links[links["in_window"]]
    has_cancer = to_mask(window_links["exam"][rows.frame["cancer"].to_numpy()[window_links["row_id"]]], exam_count)
    has_direct_row = to_mask(links["exam"][links["is_direct"]], exam_count)
    is_dated_cancer, is_undated_cancer = pairs["cancer"] & pairs["has_date"], pairs["cancer"] & ~pairs["has_date"]

    is_after_diagnosis = to_exam_mask(is_dated_cancer & pairs["before_exam"])
    if not rows.options.ignore_diagnosis_dates:
        is_after_diagnosis |= to_exam_mask(is_undated_cancer & pairs["before_exam"]) & ~has_cancer
    is_unmatched_cancer = is_undated_cancer & ~pairs["is_patient_level"] & (pairs["row_exam"] == NO_EXAM)
    return {
        AFTER_DIAGNOSIS: is_after_diagnosis,
        CANCER_WITHOUT_DATE: to_exam_mask(is_undated_cancer & pairs["is_patient_level"]),
        EXAM_WITHOUT_DATE: to_exam_mask(is_dated_cancer & ~pairs["is_comparable"]) & ~has_cancer,
        CANCER_WITHOUT_EXAM: to_exam_mask(is_unmatched_cancer & ~pairs["after_window"]) & ~has_cancer & ~has_direct_row,
        AMBIGUOUS_PATIENT_ID: has_ambiguous_id & ~has_cancer,
    }


def _find_digit_matches(rows: LabelRows, row_mask: BoolArray) -> BoolArray:
    """Return a mask of the rows in `row_mask` whose ID has the digits of an exam's ID, such as P123 and 123."""

    def extract_digits(identifier: str) -> str:
        return re.sub(r"\D", "", identifier).lstrip("0")

    is_match = np.zeros(len(row_mask), bool)
    if row_mask.any():
        exam_digits = set(map(extract_digits, {*rows.patient_ids, *rows.exams.accessions})) - {""}
        is_match[row_mask] = [extract_digits(identifier) in exam_digits for identifier in rows.frame["id"][row_mask]]
    return is_match


def _format_rows(rows: LabelRows, row_ids: pd.Series[int] | pd.Index[int]) -> str:
    """Return the number of distinct `row_ids`, and the locations of the first few."""
    selected_rows = rows.frame.iloc[np.unique(row_ids)]
    locations = []
    for table_index, row_indices in selected_rows.head(_MAX_ROWS_IN_WARNING).groupby("table")["row"]:
        table = rows.tables[int(str(table_index))]
        row_numbers = ", ".join(str(table.row_numbers[index]) for index in row_indices)
        locations.append(f"{table.short_name}, {'rows' if len(row_indices) > 1 else 'row'} {row_numbers}")
    suffix = " and more" if len(selected_rows) > _MAX_ROWS_IN_WARNING else ""
    return f"{len(selected_rows):,} ({'; '.join(locations)}{suffix})"
