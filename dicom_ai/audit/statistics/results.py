"""Computation of all the statistics of an audit from one bootstrap."""

from collections.abc import Sequence
from dataclasses import dataclass

from dicom_ai.audit.data.cohort import AuditCohort
from dicom_ai.audit.data.readers import find_readers
from dicom_ai.audit.data.strata import ALL, Strata
from dicom_ai.audit.options import AuditOptions
from dicom_ai.audit.statistics.bootstrap import Bootstrap
from dicom_ai.audit.statistics.comparisons import (
    CallRow,
    ComparisonRow,
    PublishedRow,
    ReaderRow,
    compare_calls,
    compare_models,
    compare_published,
    compare_readers,
)
from dicom_ai.audit.statistics.pathways import PathwayRow, compare_pathways
from dicom_ai.audit.statistics.subgroups import (
    AccuracyRow,
    AucRow,
    CohortRow,
    EqualityRow,
    add_accuracy_rows,
    add_auc_rows,
    compute_cohort_rows,
    compute_equality_rows,
)
from dicom_ai.audit.statistics.thresholds import (
    CalibrationRow,
    OperatingRow,
    ReaderTriageRow,
    TriageRow,
    add_operating_rows,
    add_triage_rows,
    compute_calibration_rows,
    compute_reader_triage_rows,
    generate_threshold_warnings,
)
from dicom_ai.jobs.progress import Progress
from dicom_ai.labels.options import LabelOptions


@dataclass(frozen=True, eq=False)
class AuditResults:
    """The rows of every result table. Their estimates retain the resamples, so paired differences can be computed."""

    cohort: AuditCohort
    options: AuditOptions
    label_options: LabelOptions
    cohort_table: Sequence[CohortRow]
    aucs: Sequence[AucRow]
    subgroups: Sequence[AccuracyRow]
    subgroup_tests: Sequence[EqualityRow]
    comparisons: Sequence[ComparisonRow]
    published: Sequence[PublishedRow]
    operating_points: Sequence[OperatingRow]
    calibration: Sequence[CalibrationRow]
    readers: Sequence[ReaderRow]
    reader_calls: Sequence[CallRow]
    triage: Sequence[TriageRow]
    reader_triage: Sequence[ReaderTriageRow]
    pathways: Sequence[PathwayRow]
    warnings: Sequence[str]  # what was not measured, and the reason

    @property
    def overall_aucs(self) -> list[AucRow]:
        """The AUCs of the whole cohort."""
        return [row for row in self.aucs if row.stratum == ALL]

    @property
    def titles(self) -> dict[str, str]:
        """The display name of each score, keyed by its name in the CSV files."""
        return {score.name: score.title for cases in self.cohort.cases for score in cases.scores}


def compute_results(
    cohort: AuditCohort, options: AuditOptions, label_options: LabelOptions, progress: Progress
) -> AuditResults:
    """Return every statistic of `cohort`. All are added to one bootstrap, so they share the same resamples."""
    bootstrap = Bootstrap(cohort.flow.patients, options.resamples, options.seed)
    strata = Strata(cohort, options, label_options)
    readers, reader_warnings = find_readers(cohort, options)
    aucs = [row for cases in cohort.cases for row in add_auc_rows(cases, strata, bootstrap)]
    subgroups = list(add_accuracy_rows(cohort, strata, bootstrap, options))
    operating_rows = list(add_operating_rows(cohort, bootstrap, options))
    reader_aucs = list(compare_readers(cohort, readers, bootstrap))
    reader_calls = list(compare_calls(cohort, readers, bootstrap))
    triage_rows = list(add_triage_rows(cohort, bootstrap, options.prevalence))
    pathways = list(compare_pathways(cohort, bootstrap, options))
    bootstrap.run_resampling(progress)
    return AuditResults(
        cohort,
        options,
        label_options,
        cohort_table=list(compute_cohort_rows(cohort.cases[0], strata)),
        aucs=aucs,
        subgroups=subgroups,
        subgroup_tests=list(compute_equality_rows(aucs, subgroups)),
        comparisons=list(compare_models(cohort, aucs)),
        published=list(compare_published(aucs)),
        operating_points=operating_rows,
        calibration=list(compute_calibration_rows(cohort)),
        readers=reader_aucs,
        reader_calls=reader_calls,
        triage=triage_rows,
        reader_triage=list(compute_reader_triage_rows(cohort, readers, triage_rows)),
        pathways=pathways,
        warnings=[*generate_threshold_warnings(cohort), *strata.warnings, *reader_warnings],
    )
