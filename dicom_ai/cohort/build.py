"""Building of a cohort from DICOM files and label tables, and incremental rebuilding."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dicom_ai.cohort import store
from dicom_ai.cohort.members import UNMATCHED_CONTROL_REASON, Exclusion, Member, OutcomeClass, Split, list_patients
from dicom_ai.cohort.processing import ExamPreparer, count_preprocessing_versions
from dicom_ai.cohort.selection import MemberSelector, assign_splits, count_missing_controls, find_candidates
from dicom_ai.cohort.store import Cohort, CohortSettings, ModelInput
from dicom_ai.errors import DicomAiError, OptionError
from dicom_ai.inference.pipeline import Scorer
from dicom_ai.jobs.progress import NO_PROGRESS, Progress
from dicom_ai.labels.options import LabelOptions
from dicom_ai.labels.reading import ANOTHER_EXAM_USED, Labels, read_labels
from dicom_ai.mammogram.find import find_studies
from dicom_ai.mammogram.views import Side
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.manifest import merge_reading_settings
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION, format_preprocessing_versions
from dicom_ai.plurals import pluralize
from dicom_ai.settings.options import DEFAULT_MODEL, Device, Precision
from dicom_ai.settings.reading import load_settings
from dicom_ai.tables.reading import TableSource, to_table_sources


@dataclass(frozen=True)
class BuildOptions:
    """The options of `dicom-ai cohort build`, under the same names."""

    model: str = DEFAULT_MODEL
    labels: LabelOptions = field(default_factory=LabelOptions)
    split: str | None = None  # None selects the column "split", if there is one
    controls: int | None = None
    seed: int = 0
    precision: Precision = Precision.FAST
    device: str = Device.AUTO
    settings: Path | None = None
    images: Path | None = None
    cluster: str | None = None
    low_prevalence: float | None = None
    allow_lost_cancers: bool = False
    allow_mixed_preprocessing: bool = False

    def __post_init__(self) -> None:
        if self.low_prevalence is not None and not 0 < self.low_prevalence < 1:
            raise OptionError(
                f"`low_prevalence` is a fraction between 0 and 1, not {self.low_prevalence}: for 5%, give 0.05."
            )
        if self.low_prevalence is not None and self.controls is None:
            raise OptionError("`low_prevalence` needs `controls`, or else every control is in a split already.")


@dataclass(frozen=True)
class LabelChange:
    """A description of an exam's label before and after a rebuild."""

    study_instance_uid: str
    before: str
    after: str  # or the reason for the exam's exclusion
    is_cancer_lost: bool


@dataclass(frozen=True, eq=False)
class BuildResult:
    """A cohort, and the information about its build to show to the user."""

    cohort: Cohort
    exclusions: Sequence[Exclusion]
    unmatched_row_count: int  # label rows that match no study
    missing_control_count: int
    changes: Sequence[LabelChange]  # of the exams that were in the cohort before
    warnings: Sequence[str]  # about the label tables


def build_cohort(
    paths: Sequence[Path],
    labels: TableSource | list[TableSource],
    folder: Path,
    options: BuildOptions,
    progress: Progress = NO_PROGRESS,
) -> BuildResult:
    """Create or update a cohort, and return it with a summary of the build.

    Args:
        paths: DICOM files or directories. Every study in them is labelled again; the cohort's other exams are kept.
        labels: One or several label tables.
        folder: The cohort's directory.
        options: The model, and how to read labels and select exams.
        progress: The receiver of progress updates.
    """
    bundle = find_bundle(options.model)
    reading = merge_reading_settings(bundle.manifest, load_settings(options.settings))
    settings = CohortSettings(
        model=bundle.manifest.name,
        input=ModelInput.from_bundle(bundle),
        reading=reading.model_dump(mode="json", exclude_defaults=True),
        precision=options.precision,
        seed=options.seed,
        controls=options.controls,
    )
    directory = folder.resolve()
    with store.lock_cohort(directory):
        settings = _resolve_settings(directory, settings)
        studies = find_studies([path.resolve() for path in paths], options.images)
        study_by_uid = {study.study_instance_uid: study for study in studies}
        exam_labels = read_labels(to_table_sources(labels), studies, options.labels)
        split_column = _find_split_column(exam_labels, options)
        candidates, exclusions = find_candidates(studies, exam_labels, split_column, options.controls is not None)
        exclusions += [exam for exam in store.read_exclusions(directory) if exam.study_instance_uid not in study_by_uid]

        withdrawals = store.read_withdrawals(directory)
        candidates, exclusions = withdrawals.remove_from(candidates), withdrawals.remove_from(exclusions)
        previous_members = withdrawals.remove_from(store.read_members(directory))
        fixed_splits = store.read_patient_splits(directory)
        if split_column:
            fixed_splits = _add_table_splits(fixed_splits, candidates)
        retained_members = [member for member in previous_members if member.study_instance_uid not in study_by_uid]
        if candidates and not options.allow_mixed_preprocessing:
            _reject_mixed_preprocessing(directory, retained_members)
        candidates = _sort_candidates([*candidates, *retained_members], previous_members)
        if not options.allow_lost_cancers:  # fail early, because preparation can take hours
            changes = _find_label_changes(previous_members, candidates, exclusions)
            _reject_lost_cancers(previous_members, changes, exam_labels.warnings)

        store.write_settings(directory, settings)
        scorer = Scorer.from_model(options.model, options.precision, options.device, reading)
        preparer = ExamPreparer(directory, study_by_uid, scorer, options.cluster, progress)
        date_ranks = None
        if options.labels.one_exam_each:
            date_ranks = dict(zip(study_by_uid, exam_labels.rank_by_date().tolist(), strict=True))
        selector = MemberSelector(candidates, preparer, options.seed, date_ranks)
        members = _select_and_split(selector, previous_members, fixed_splits, options)
        exclusions += _exclude_unselected(candidates, members, preparer)
        changes = _find_label_changes(previous_members, members, exclusions)
        if not options.allow_lost_cancers:
            _reject_lost_cancers(previous_members, changes, exam_labels.warnings)

        store.write_patient_splits(directory, fixed_splits | {member.patient: member.split for member in members})
        store.write_exclusions(directory, exclusions)
        store.write_members(directory, members)
        store.delete_unused_files(directory, members)
    return BuildResult(
        cohort=Cohort(directory, settings, members),
        exclusions=exclusions,
        unmatched_row_count=len(exam_labels.unmatched_rows),
        missing_control_count=count_missing_controls(members, options.controls),
        changes=changes,
        warnings=exam_labels.warnings,
    )


def _resolve_settings(directory: Path, settings: CohortSettings) -> CohortSettings:
    """Return the stored settings, which must be equivalent to `settings`, or `settings` for a new cohort."""
    stored_settings = store.read_settings(directory)
    if stored_settings is None:
        return settings
    if differences := stored_settings.find_differences(settings):
        raise DicomAiError(
            f"The cohort in {directory} was built with {stored_settings.model}, and this run differs in: "
            f"{', '.join(differences)}. Use the values in its {store.SETTINGS_FILE}, or build into a new directory; "
            f"copy {store.PATIENTS_FILE} and any {store.WITHDRAWALS_FILE} there first, to keep the splits and "
            "withdrawals."
        )
    return stored_settings


def _reject_mixed_preprocessing(directory: Path, retained_members: Sequence[Member]) -> None:
    """Raise if another preprocessing version prepared any of `retained_members`, whose images this build lacks."""
    exam_counts = count_preprocessing_versions(directory, retained_members)
    del exam_counts[PREPROCESSING_VERSION]
    if exam_counts:
        raise DicomAiError(
            f"The cohort in {directory} has {pluralize(exam_counts.total(), 'exam')} with "
            f"{format_preprocessing_versions(exam_counts)}, and this release prepares exams with version "
            f"{PREPROCESSING_VERSION}. Its exams are unchanged. Give the images and labels of all its exams, so that "
            "they are prepared again or, to mix the versions, use `allow_mixed_preprocessing`."
        )


def _find_split_column(labels: Labels, options: BuildOptions) -> str | None:
    column = labels.find_column(options.split or "split")
    if options.split and not column:
        labels.tables[0].require_column(options.split)
    if column and options.low_prevalence is not None:
        raise DicomAiError(
            f"`low_prevalence` cannot be used, because the label column {column} assigns every patient's split. "
            f"Write '{Split.RESERVE}' in that column for the additional controls."
        )
    return column


def _add_table_splits(stored_splits: Mapping[str, Split], candidates: Sequence[Member]) -> dict[str, Split]:
    splits = dict(stored_splits)
    for member in candidates:
        if (other_split := splits.setdefault(member.patient, member.split)) is not member.split:
            source = "the cohort already has her" if member.patient in stored_splits else "also"
            raise DicomAiError(
                f"The label table puts patient '{member.patient_id}' in {member.split}, and {source} in {other_split}. "
                "No patient may be in two splits."
            )
    return splits


def _sort_candidates(candidates: Sequence[Member], previous_members: Sequence[Member]) -> list[Member]:
    """Put previous members first, so that of two exams with the same image the new one is excluded."""
    index_by_uid = {member.study_instance_uid: index for index, member in enumerate(previous_members)}
    return sorted(
        candidates,
        key=lambda member: (index_by_uid.get(member.study_instance_uid, len(index_by_uid)), member.prepared_file),
    )


def _select_and_split(
    selector: MemberSelector,
    previous_members: Sequence[Member],
    fixed_splits: Mapping[str, Split],
    options: BuildOptions,
) -> list[Member]:
    reserve_ids = {patient_id for patient_id, split in fixed_splits.items() if split is Split.RESERVE}
    members = selector.select_members(options.controls, {member.patient for member in previous_members}, reserve_ids)
    patients = [patient for patient in list_patients(members) if patient.id not in reserve_ids]
    splits = assign_splits(patients, fixed_splits, options.seed)
    members = [replace(member, split=splits[member.patient]) for member in members]
    if options.low_prevalence is not None:
        members += selector.select_reserve(members, splits, options.low_prevalence)
    return members


def _exclude_unselected(
    candidates: Sequence[Member], members: Sequence[Member], preparer: ExamPreparer
) -> list[Exclusion]:
    uids, patient_ids = {member.study_instance_uid for member in members}, {member.patient for member in members}

    def get_reason(candidate: Member) -> str:
        default = ANOTHER_EXAM_USED.lower() if candidate.patient in patient_ids else UNMATCHED_CONTROL_REASON
        return preparer.failure_reasons.get(candidate.prepared_file, default)

    return [
        Exclusion(
            candidate.study_instance_uid, candidate.patient_id, get_reason(candidate), candidate.malignant.anywhere
        )
        for candidate in candidates
        if candidate.study_instance_uid not in uids
    ]


def _find_label_changes(
    previous_members: Sequence[Member], members: Sequence[Member], exclusions: Sequence[Exclusion]
) -> list[LabelChange]:
    """Return a change for each of `previous_members` that has a different label or is no longer in `members`."""
    member_by_uid = {member.study_instance_uid: member for member in members}
    reason_by_uid = {exclusion.study_instance_uid: exclusion.reason for exclusion in exclusions}
    changes = []
    for previous in previous_members:
        uid, before = previous.study_instance_uid, _describe_label(previous)
        current = member_by_uid.get(uid)
        if current is None:
            # The exam of a withdrawn patient leaves no exclusion.
            reason = reason_by_uid.get(uid, "its patient is now one who was withdrawn")
            changes.append(LabelChange(uid, before, f"left out ({reason})", previous.malignant.anywhere))
        elif (after := _describe_label(current)) != before:
            is_cancer_lost = previous.malignant.anywhere and not current.malignant.anywhere
            changes.append(LabelChange(uid, before, after, is_cancer_lost))
    return changes


def _reject_lost_cancers(
    previous_members: Sequence[Member], changes: Sequence[LabelChange], warnings: Sequence[str]
) -> None:
    """Raise if `changes` lose a cancer, as a table of only the newest exams or an incorrect option would cause."""
    if lost_counts := Counter(change.after for change in changes if change.is_cancer_lost):
        cancer_count = sum(member.malignant.anywhere for member in previous_members)
        breakdown = "; ".join(f"{count:,} would be {after}" for after, count in lost_counts.most_common())
        message = (
            f"This would lose {lost_counts.total():,} of the cohort's {pluralize(cancer_count, 'exam')} with cancer: "
            f"{breakdown}. Its exams are unchanged. Give every label table again or, if the loss is intended, use "
            "`allow_lost_cancers`."
        )
        raise DicomAiError(" ".join([message, *warnings]))


def _describe_label(member: Member) -> str:
    if member.outcome is OutcomeClass.CONTROL:
        return "negative"
    truth = member.malignant if member.outcome is OutcomeClass.MALIGNANT else member.benign
    sides = " and ".join(side.name.lower() for side in Side if truth.get_breast_label(side))
    return f"{member.outcome} ({sides or 'side unknown'})"
