"""Selection of a site's operating point on validation data, and its storage in the model's bundle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dicom_ai.arrays import BoolArray, FloatArray
from dicom_ai.audit.data.cohort import MIN_PATIENTS, AuditCohort, Cases, load_cohort
from dicom_ai.audit.data.scores import ScoreColumn
from dicom_ai.audit.options import AuditOptions
from dicom_ai.audit.statistics.bootstrap import compute_binomial_interval, count_patients
from dicom_ai.audit.statistics.roc import RocCurve
from dicom_ai.audit.statistics.thresholds import describe_uncovered_flags, find_one_image_cases
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.options import LabelOptions
from dicom_ai.models.bundle import find_bundle, update_manifest
from dicom_ai.models.manifest import Manifest, ModelRef, OperatingPoint, hash_patients
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION, format_preprocessing_versions
from dicom_ai.plurals import pluralize
from dicom_ai.tables.cells import normalize_name
from dicom_ai.tables.reading import TableSource, to_list


@dataclass(frozen=True)
class CalibrationResult:
    """The stored operating point, the updated manifest, and warnings for the user."""

    operating_point: OperatingPoint
    manifest: Manifest
    warnings: Sequence[str]


def calibrate_model(
    model: str,
    scores: Sequence[TableSource],
    labels: Sequence[TableSource] | None,
    options: AuditOptions,
    label_options: LabelOptions,
    *,
    by_specificity: bool,
) -> CalibrationResult:
    """Select a threshold for `model` from `scores` and `labels`, and store it in the bundle, replacing any other.

    The threshold meets `options.specificity` if `by_specificity` is true, and otherwise `options.sensitivity`.
    """
    bundle = find_bundle(model)
    options = replace(options, models=(str(bundle.directory),))
    cohort = load_cohort(scores, to_list(labels), options, label_options, forbidden_uses=("trained",))
    cases = cohort.cases[0]
    score, scored_by = _get_single_raw_score(cohort)
    _validate_calibration_cohort(cohort)
    values, cancer = score.values[cases.indices], cases.positive

    def select_threshold(exams: BoolArray) -> float:
        curve = RocCurve.from_scores(values[exams], cancer[exams])
        if by_specificity:
            return curve.find_threshold_for_specificity(options.specificity)
        return curve.find_threshold_for_sensitivity(options.sensitivity)

    # The one-image network has its own scale, so its exams share a threshold only if it does as well on them.
    one_image = find_one_image_cases(cohort, cases, score)
    complete = ~one_image
    if _has_enough_patients(cases, complete):
        is_correct = (values >= select_threshold(complete)) == cancer
        is_shared = _has_enough_patients(cases, one_image) and _is_one_image_noninferior(is_correct, cancer, one_image)
        covered = complete | one_image if is_shared else complete
    elif _has_enough_patients(cases, one_image):
        covered = one_image
    else:
        raise DicomAiError(_format_too_few_patients_error(cases, one_image))
    threshold = select_threshold(covered)
    if np.isinf(threshold):
        raise DicomAiError(f"No threshold finds any cancer at a `specificity` of {options.specificity:g}.")

    weights = _compute_screening_weights(
        cancer[covered], _find_oversampled_benign_exams(cohort)[covered], options.prevalence
    )
    point = OperatingPoint(
        threshold=threshold,
        sensitivity=(values[covered & cancer] >= threshold).mean(),
        specificity=(values[covered & ~cancer] < threshold).mean(),
        exams=int(covered.sum()),
        cancers=int(cancer[covered].sum()),
        percentiles=tuple(np.percentile(values[covered], range(101), weights=weights, method="inverted_cdf")),
        covers_one_image=bool(one_image[covered].any()),
        covers_complete=not one_image[covered].all(),
        scored_by=scored_by,
    )
    seen = [record for record in bundle.manifest.seen if record.use != "calibrated"]
    update = {"operating_point": point, "seen": (*seen, hash_patients("calibrated", cohort.patient_ids))}
    manifest = update_manifest(bundle, bundle.manifest.model_copy(update=update)).manifest
    warnings = [
        *_describe_replaced_threshold(bundle.manifest.operating_point),
        *_describe_uncovered_exams(cases, score, ~covered, point),
        *_describe_other_preprocessing(cohort),
    ]
    return CalibrationResult(point, manifest, [*warnings, *cohort.flow.list_warnings()])


def _get_single_raw_score(cohort: AuditCohort) -> tuple[ScoreColumn, ModelRef | None]:
    """Return the only unaligned score in `cohort`, and its model if the tables identify its device settings."""
    score, *others = (score for score in cohort.cases[0].scores if not score.aligned)
    if score.model is None or any(other.model is None for other in others):
        raise DicomAiError(
            "Calibration needs tables from 'dicom-ai score', whose model_hash column identifies the model."
        )
    if others:
        raise DicomAiError(
            f"The scores {score.title} and {others[0].title} were made under different device settings. Give only one."
        )
    has_settings_hash = any(source.score_table.has_settings_hash for source in cohort.sheet.sources)
    return score, score.model if has_settings_hash else None


def _validate_calibration_cohort(cohort: AuditCohort) -> None:
    cases = cohort.cases[0]
    if cohort.flow.without_patient_id:
        without_id = pluralize(cohort.flow.without_patient_id, "study has", "studies have")
        raise DicomAiError(f"{without_id} no patient id. A later audit needs it to leave those patients out.")
    if cases.level != "exam":
        raise DicomAiError("A threshold is selected on exam-level labels, but these tables have labels only by breast.")
    column = cohort.find_column("split")
    splits = column[1][cases.indices] if column else ()
    if test_exam_count := sum(normalize_name(split) in ("test", "testing") for split in splits):
        raise DicomAiError(
            f"{pluralize(test_exam_count, 'exam is', 'exams are')} in the test split, which must not be used to "
            "select a threshold. Calibrate on the scores of the validation split."
        )


def _count_patients_by_class(cases: Cases, exams: BoolArray) -> tuple[int, int]:
    """Return the numbers of patients with and without cancer among `exams`."""
    with_cancer, without_cancer = cases.patients[exams & cases.positive], cases.patients[exams & ~cases.positive]
    return count_patients(with_cancer), count_patients(without_cancer)


def _has_enough_patients(cases: Cases, exams: BoolArray) -> bool:
    return min(_count_patients_by_class(cases, exams)) >= MIN_PATIENTS


def _format_too_few_patients_error(cases: Cases, one_image: BoolArray) -> str:
    counts_text = "The tables have {:,} and {:,}".format(*_count_patients_by_class(cases, ~one_image))
    if one_image.any():
        counts_text += " with all four views, and {:,} and {:,} with fewer".format(
            *_count_patients_by_class(cases, one_image)
        )
    return (
        f"A threshold needs exams of at least {MIN_PATIENTS} patients with cancer and as many without. {counts_text}."
    )


def _is_one_image_noninferior(is_correct: BoolArray, cancer: BoolArray, one_image: BoolArray) -> bool:
    """Return whether neither sensitivity nor specificity is significantly lower on the `one_image` exams."""

    def is_noninferior(class_mask: BoolArray) -> bool:
        one_image_correct = is_correct[class_mask & one_image]
        _, upper_limit = compute_binomial_interval(int(one_image_correct.sum()), len(one_image_correct))
        return bool(upper_limit >= is_correct[class_mask & ~one_image].mean())

    return is_noninferior(cancer) and is_noninferior(~cancer)


def _find_oversampled_benign_exams(cohort: AuditCohort) -> BoolArray:
    """Return the mask of benign exams if the labels are a built cohort's, which has all findings but few normals."""
    exams = cohort.cases[0]
    is_built_cohort = any(source.table.find_column("prepared_file") for source in cohort.sources)
    return cohort.labels.benign.anywhere[exams.studies] & ~exams.positive & is_built_cohort


def _compute_screening_weights(cancer: BoolArray, oversampled: BoolArray, prevalence: float) -> FloatArray:
    """Return weights that make the exams represent a screening population with `prevalence`, for the percentiles."""
    weights: FloatArray = np.where(cancer, prevalence / cancer.sum(), (1 - prevalence) / (~cancer).sum())
    normal = ~cancer & ~oversampled
    if normal.any():
        weights[oversampled] = np.minimum(weights[oversampled], prevalence / cancer.sum())
        weights[normal] = (1 - weights[~normal].sum()) / normal.sum()
    return weights


def _describe_replaced_threshold(previous: OperatingPoint | None) -> list[str]:
    if previous is None:
        return []
    warning = (
        f"It replaces the threshold of {previous.threshold}, which was chosen on {previous.exams:,} exams with a "
        f"sensitivity of {previous.sensitivity:.1%} and a specificity of {previous.specificity:.1%}."
    )
    if previous.alignments:
        units = ", ".join(dict.fromkeys(alignment.unit for alignment in previous.alignments))
        warning += f" The alignments of {units} ended with it. If they are still needed, run 'dicom-ai models align'."
    return [warning]


def _describe_uncovered_exams(
    cases: Cases, score: ScoreColumn, uncovered: BoolArray, point: OperatingPoint
) -> list[str]:
    if not uncovered.any():
        return []
    kind = "a view missing" if point.covers_complete else "all four views"
    reason = f"it would take {MIN_PATIENTS} patients with cancer and as many without"
    if _has_enough_patients(cases, uncovered):
        reason = "it did clearly worse on them"
    counts_text = (
        f"{pluralize(int(uncovered.sum()), 'such exam')}, {np.count_nonzero(uncovered & cases.positive):,} with cancer"
    )
    flags_text = describe_uncovered_flags(cases, score, point.threshold, uncovered)
    return [f"It does not cover exams with {kind}. These data have {counts_text}, and {reason}. {flags_text}"]


def _describe_other_preprocessing(cohort: AuditCohort) -> list[str]:
    other_versions = set().union(*cohort.preprocessing_versions.values()) - {PREPROCESSING_VERSION}
    if not other_versions:
        return []
    return [
        f"It was selected on scores with {format_preprocessing_versions(other_versions)}, and will be applied to "
        f"version {PREPROCESSING_VERSION}. If you still have the images, score them again and repeat the calibration."
    ]
