"""The join of scores and labels into the cases that are analysed, with a count of every exclusion."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Literal

import numpy as np
import pandas as pd

from dicom_ai import RESEARCH_ONLY
from dicom_ai.arrays import BoolArray, FloatArray, IndexArray
from dicom_ai.audit.data.leakage import find_leaked_studies, select_models
from dicom_ai.audit.data.scores import ScoreColumn, ScoreSheet, Source, pool_scores
from dicom_ai.audit.data.versions import count_rows_by_version, select_preprocessing_versions
from dicom_ai.audit.options import AuditOptions
from dicom_ai.errors import DicomAiError
from dicom_ai.inference.reader import ScoreTable, read_score_tables
from dicom_ai.labels.exclusions import select_first_reasons
from dicom_ai.labels.options import LabelOptions
from dicom_ai.labels.parsing import TextArray, find_label_columns
from dicom_ai.labels.reading import Labels, read_labels
from dicom_ai.labels.truth import BREASTS, EXAM, LEFT, RIGHT, FindingKind
from dicom_ai.models.bundle import Bundle
from dicom_ai.models.manifest import ModelRef, Origin
from dicom_ai.plurals import pluralize
from dicom_ai.tables.reading import TableSource, read_sheets

_MAX_LISTED_REASONS = 8

type Level = Literal["exam", "breast"]

MIN_PATIENTS = 10  # with the finding, and as many without, for a statistic to be interpreted


@dataclass(frozen=True)
class StudyCount:
    """The number of studies at one stage or excluded for one reason, and how many are known to have cancer."""

    reason: str
    studies: int
    cancers: int


@dataclass(frozen=True)
class Flow:
    """The study counts of an audit. Each study is either analysed or counted under exactly one exclusion reason."""

    studies: int
    cancers: int
    not_scored: Sequence[StudyCount]
    left_out: Sequence[StudyCount]  # scored, but excluded
    analysed: int
    analysed_cancers: int
    patients: int
    without_patient_id: int  # analysed, each counted as a separate patient
    by_breast_only: int  # analysed by breast, but with no exam label because one breast is unlabelled
    label_rows_without_study: int
    cancer_rows_without_study: int
    label_remarks: Sequence[str] = ()  # warnings; the field names are the keys of "flow" in audit.json

    def list_warnings(self) -> list[str]:
        """Return warnings about which studies were analysed. They contain no ids."""
        warnings = list(self.label_remarks)
        if self.label_rows_without_study:
            warnings.append(
                f"Label rows that match no study: {self.label_rows_without_study:,}, "
                f"of which {self.cancer_rows_without_study:,} with cancer."
            )
        if self.by_breast_only:
            warnings.append(
                f"Studies analysed by breast only, as one breast has no label: {self.by_breast_only:,} "
                "(see `other_breast_normal`)."
            )
        if self.without_patient_id:
            warnings.append(
                f"Studies with no patient id, each counted as a patient: {self.without_patient_id:,} (see `patient`). "
                "If some are of the same woman, the intervals are too narrow."
            )
        return warnings


def _apply_exclusions(
    studies: BoolArray, exclusion_masks: Mapping[str, BoolArray], cancer: BoolArray
) -> tuple[BoolArray, list[StudyCount]]:
    """Return the mask of the `studies` that remain, and a count for each reason in `exclusion_masks` that applies.

    A study is counted under the first reason that excludes it.
    """
    counts = []
    for reason, mask in exclusion_masks.items():
        if (excluded := studies & mask).any():
            counts.append(StudyCount(reason, int(excluded.sum()), int(cancer[excluded].sum())))
            studies = studies & ~excluded
    return studies, counts


def _group_by_reason(excluded: BoolArray, reasons: TextArray) -> dict[str, BoolArray]:
    """Split the mask `excluded` into one mask for each of the most common `reasons`, and one for the rest."""
    most_common = Counter(reasons[excluded]).most_common(_MAX_LISTED_REASONS)
    return {reason: excluded & (reasons == reason) for reason, _ in most_common} | {"Other reasons": excluded}


@dataclass(frozen=True, eq=False)
class Cases:
    """The exams, or the breasts, that are analysed for one kind of finding.

    A "study array" has one row per study, and the columns LEFT, RIGHT and EXAM.
    """

    level: Level
    finding: FindingKind
    indices: tuple[IndexArray, IndexArray]  # each case's row and column in a study array
    patients: IndexArray
    positive: BoolArray
    scores: Sequence[ScoreColumn]  # those that exist at this level

    @property
    def studies(self) -> IndexArray:
        """The study index of each case."""
        return self.indices[0]


@dataclass(frozen=True, eq=False)
class AuditCohort:
    """The studies of an audit, with their scores and labels."""

    cases: Sequence[Cases]  # the first is for malignancy: by exam, or by breast if no exam has a label
    flow: Flow
    patient_ids: Sequence[str]  # of the analysed studies
    bundles: Mapping[ModelRef, Bundle]
    sheet: ScoreSheet
    labels: Labels
    sources: Sequence[Source]  # the label tables, then the score tables
    cancer: FloatArray  # a study array of 1, 0 or NaN
    left_out: Mapping[str, BoolArray]  # by reason; a study counts under the first that applies

    @property
    def cancer_cases(self) -> list[Cases]:
        """The cases for malignancy, by exam and by breast."""
        return [cases for cases in self.cases if cases.finding == "malignant"]

    @cached_property
    def preprocessing_versions(self) -> dict[ModelRef, list[int]]:
        """The sorted preprocessing versions of each model's rows."""
        row_counts = count_rows_by_version(source.score_table for source in self.sheet.sources)
        return {model: sorted(counts) for model, counts in row_counts.items()}

    @cached_property
    def notices(self) -> list[str]:
        """The models' caveats from the score tables and the bundles, such as that the weights are unverified."""
        tables = [source.table for source in self.sheet.sources if source.table.find_column("model")]
        cells = {cell for table in tables if (column := table.find_column("notice")) for cell in table.columns[column]}
        table_notices = {cell.removeprefix(RESEARCH_ONLY).strip().removeprefix("Model: ").rstrip(".") for cell in cells}
        return sorted(filter(None, table_notices | {bundle.manifest.origin.caveat for bundle in self.bundles.values()}))

    @property
    def may_have_placeholder_model(self) -> bool:
        """Whether any model may be a placeholder. A site-trained model also has a notice, but is a real model."""
        return any(notice != Origin.SITE.caveat for notice in self.notices)

    @cached_property
    def exams(self) -> pd.DataFrame:
        """One row per study, in the order of the study arrays. It contains ids, so it must not be shared."""
        ids = self.labels.rows.exams
        try:
            dates = ids.dates
        except DicomAiError:  # ambiguous dates must not fail an analysis that does not use them
            dates = np.full(len(ids), "", object)
        return pd.DataFrame(
            {
                "study_instance_uid": ids.uids,
                "accession_number": ids.accessions,
                "patient_id": self.labels.patient_ids,
                "study_date": dates,
                "left_cancer": self.cancer[:, LEFT],
                "right_cancer": self.cancer[:, RIGHT],
                "cancer": self.cancer[:, EXAM],
                "left_out": select_first_reasons(self.left_out, len(ids)),
            }
        )

    def find_column(self, *names: str) -> tuple[str, TextArray] | None:
        """Return the name and the study array of the first of `names` that any table has, or None.

        Values from the label tables take precedence over those from the score tables.
        """
        for name in names:
            matches = [(column, self.labels.get_values(column))] if (column := self.labels.find_column(name)) else []
            for source in self.sheet.sources:
                if column := source.table.find_column(name):
                    matches.append((column, self.sheet.read_study_values(source, column)[:, None]))
            if matches:
                merged: TextArray = np.full((len(self.sheet.studies), 3), "", object)
                for _, values in matches:
                    merged = np.where(merged == "", values, merged)
                return matches[0][0], merged
        return None


def load_cohort(
    scores: Sequence[TableSource],
    labels: Sequence[TableSource],
    options: AuditOptions,
    label_options: LabelOptions,
    forbidden_uses: Collection[str] = ("trained", "tuned", "calibrated"),
) -> AuditCohort:
    """Read the tables `scores` and `labels`, and join them into a cohort.

    If `labels` is empty, the labels are read from the score tables. Raises DicomAiError if a model has seen any of the
    patients for one of the `forbidden_uses`, unless `options.exclude_seen` is set.
    """
    tables = _read_score_sheets(scores, bool(labels), options, label_options)
    tables, bundles = select_models(tables, options.models)
    tables, version_warnings = select_preprocessing_versions(tables, options.preprocessing_versions)
    output_specs = [spec for bundle in bundles.values() for spec in bundle.manifest.output_specs]
    sheet = pool_scores(tables, options.scores, output_specs, label_options)
    joined_labels = read_labels(
        labels, sheet.studies, label_options, [(source.table, source.study_of_row) for source in sheet.sources]
    )
    label_tables = joined_labels.tables if labels else []
    sources = [
        Source(table, joined_labels.get_row_exams(index), label_options) for index, table in enumerate(label_tables)
    ]
    patient_ids = joined_labels.patient_ids

    cancer_scores = [score for score in sheet.scores if score.finding == "malignant"]
    has_score: BoolArray = ~np.isnan(np.array([score.values for score in cancer_scores]))  # by score, study and slot
    imaged, scored_by_all = _find_scored_breasts(has_score)
    truth: dict[FindingKind, FloatArray] = {
        "malignant": joined_labels.malignant.to_slot_array(imaged),
        "benign": joined_labels.benign.to_slot_array(imaged),
    }
    cancer, has_label = joined_labels.malignant.anywhere, ~np.isnan(truth["malignant"])
    labelled_by_breast = (has_label[:, BREASTS] & scored_by_all).any(axis=1)
    labelled = has_label[:, EXAM] | labelled_by_breast

    unscored = _find_unscored_studies(sheet, has_score[:, :, EXAM])
    scored, not_scored = _apply_exclusions(np.ones_like(cancer), unscored, cancer)
    unlabelled = {
        "No row in the label table": ~joined_labels.is_listed & ~labelled,
        "The label is blank or incomplete": ~labelled,
    }
    exclusion_masks = {**joined_labels.exclusions, **unlabelled, **joined_labels.follow_up_exclusions}
    # The ids from the images are checked too, in case the user names a column of pseudonyms.
    ids = [patient_ids, *sheet.read_native_columns("patient_id")]
    remaining, _ = _apply_exclusions(scored, exclusion_masks, cancer)
    exclusion_masks |= find_leaked_studies(bundles, ids, remaining, forbidden_uses, options.exclude_seen)
    remaining, _ = _apply_exclusions(scored, exclusion_masks, cancer)
    exclusion_masks |= joined_labels.find_repeat_exams(remaining)
    included, left_out = _apply_exclusions(scored, exclusion_masks, cancer)

    patients = _assign_patient_indices(patient_ids, included)
    flow = Flow(
        studies=len(included),
        cancers=int(cancer.sum()),
        not_scored=not_scored,
        left_out=left_out,
        analysed=int(included.sum()),
        analysed_cancers=int(cancer[included].sum()),
        patients=int(patients.max()) + 1,
        without_patient_id=int((patient_ids[included] == "").sum()),
        by_breast_only=int((included & ~has_label[:, EXAM]).sum()),
        label_rows_without_study=len(joined_labels.unmatched_rows),
        cancer_rows_without_study=int(joined_labels.unmatched_rows["cancer"].sum()),
        label_remarks=[
            *version_warnings,
            *joined_labels.warnings,
            *_describe_unscored_cancers(joined_labels.malignant.breasts[included], imaged[included]),
        ],
    )
    cases = [
        finding_cases
        for finding in truth
        for finding_cases in _build_cases(finding, sheet.scores, truth[finding], patients)
    ]
    if not cases or cases[0].finding != "malignant":
        raise DicomAiError(_format_no_cases_error(flow, cancer_scores))
    return AuditCohort(
        cases=cases,
        flow=flow,
        patient_ids=patient_ids[included].tolist(),
        bundles=bundles,
        sheet=sheet,
        labels=joined_labels,
        sources=[*sources, *sheet.sources],
        cancer=truth["malignant"],
        left_out={**unscored, **exclusion_masks},
    )


def _read_score_sheets(
    sources: Sequence[TableSource], has_label_tables: bool, options: AuditOptions, label_options: LabelOptions
) -> list[ScoreTable]:
    """Return every visible sheet that has scores. `label_options.encoding` applies only if these hold the labels."""
    encoding = None if has_label_tables else label_options.encoding
    workbooks = [
        read_sheets(source, f"scores {position}" if len(sources) > 1 else "scores", encoding).tables
        for position, source in enumerate(sources, 1)
    ]
    all_sheets = iter(read_score_tables(chain.from_iterable(workbooks)))
    tables: list[ScoreTable] = []
    for workbook in workbooks:
        sheets = list(islice(all_sheets, len(workbook)))
        score_sheets = [sheet for sheet in sheets if sheet.find_score_columns(options.scores)] or sheets[:1]
        for sheet in sheets:
            if sheet in score_sheets:
                tables.append(sheet.select_malignancy_models())
            elif not has_label_tables and find_label_columns(sheet.table, label_options.label):
                raise DicomAiError(
                    f"{sheet.table.name} has labels but no scores. To use it, give the workbook as `labels` too, "
                    "and name the sheets that hold them with `sheet`."
                )
    if not tables:
        raise DicomAiError("There is no table of scores to audit.")
    return tables


def _find_scored_breasts(has_score: BoolArray) -> tuple[BoolArray, BoolArray]:
    """Return masks of the breasts that were imaged, and of those that every breast-level score covers."""
    has_breast_score = has_score[:, :, BREASTS]
    scores_by_breast = has_breast_score[has_breast_score.any(axis=(1, 2))]
    scored_by_any = np.asarray(scores_by_breast.any(axis=0))
    # An exam-level score with no breast scores is assumed to cover both breasts.
    imaged = scored_by_any | ~scored_by_any.any(axis=1, keepdims=True)
    return imaged, scored_by_any & scores_by_breast.all(axis=0)


def _find_unscored_studies(sheet: ScoreSheet, has_score: BoolArray) -> dict[str, BoolArray]:
    """Return masks of the studies that lack a score, keyed by reason. `has_score` has one row per score."""
    reasons = np.full(len(sheet.studies), "No score", object)
    reasons[has_score.any(axis=0)] = "Scored by only some of the models"
    for table_reasons in sheet.read_native_columns("reason"):  # another program's reasons might name the patient
        reasons = np.where(table_reasons == "", reasons, table_reasons)
    return _group_by_reason(has_score.sum(axis=0) < len(has_score), reasons)


def _describe_unscored_cancers(breasts: FloatArray, imaged: BoolArray) -> Iterator[str]:
    """Yield a warning about cancers in unscored breasts. They stay in the cohort, as the model would miss them too."""
    cancer = breasts == 1
    if count := int((cancer.any(axis=1) & ~(cancer & imaged).any(axis=1)).sum()):
        yield f"Studies whose cancer is in a breast with no score, analysed with the other breast's: {count:,}."


def _assign_patient_indices(patient_ids: TextArray, included: BoolArray) -> IndexArray:
    """Return each study's patient index, or -1 if excluded. Indices follow the sorted ids, so row order is ignored."""
    anonymous, identified = included & (patient_ids == ""), included & (patient_ids != "")
    patients = np.full(len(patient_ids), -1)
    patients[anonymous] = np.arange(anonymous.sum())
    patients[identified] = anonymous.sum() + pd.factorize(patient_ids[identified], sort=True)[0]
    return patients


def _build_cases(
    finding: FindingKind, scores: Sequence[ScoreColumn], truth: FloatArray, patients: IndexArray
) -> Iterator[Cases]:
    levels: dict[Level, list[int]] = {"exam": [EXAM], "breast": [LEFT, RIGHT]}
    for level, slots in levels.items():
        level_scores = [
            score for score in scores if score.finding == finding and not np.isnan(score.values[:, slots]).all()
        ]
        has_label_and_scores = ~np.isnan(np.array([truth, *(score.values for score in level_scores)])).any(axis=0)
        is_included, is_of_level = (patients >= 0)[:, None], np.isin([LEFT, RIGHT, EXAM], slots)
        studies, slot = np.nonzero(has_label_and_scores & is_included & is_of_level)
        positive = truth[studies, slot] == 1
        if level_scores and positive.any() and not positive.all():
            yield Cases(level, finding, (studies, slot), patients[studies], positive, level_scores)


def _format_no_cases_error(flow: Flow, scores: Sequence[ScoreColumn]) -> str:
    details = [f"{count.reason.rstrip('.')}: {count.studies:,}." for count in (*flow.not_scored, *flow.left_out)]
    models = {score.model for score in scores}
    if len(models) > 1 and flow.not_scored:
        titles = ", ".join(score.title for score in scores)
        if len({model and model.name for model in models}) > 1:
            details.append(f"To audit one of {titles} alone, name it with `model`.")
        else:
            details.append(f"{titles} differ in their weights or device settings, so audit their rows separately.")
    return " ".join(
        [
            f"An AUC needs exams with and without cancer, but of {pluralize(flow.studies, 'study', 'studies')} "
            f"{flow.analysed:,} can be analysed, {flow.analysed_cancers:,} of them with cancer.",
            *details,
            *flow.list_warnings(),
        ]
    )
