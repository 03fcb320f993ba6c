"""Compares the new weights with the parent's on the validation split, and builds the training record."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from dicom_ai import __version__
from dicom_ai.audit.statistics import roc
from dicom_ai.audit.statistics.bootstrap import Estimate
from dicom_ai.cohort.members import Member, Split, SplitCounts
from dicom_ai.cohort.prepared import read_exam_attributes
from dicom_ai.models.common.findings import MALIGNANT
from dicom_ai.models.manifest import Manifest, SeenPatients, find_seen_patients
from dicom_ai.training.job import TrainingJob, TrainingResult, ValidationScores
from dicom_ai.training.record import Comparison, Interval, Record


def evaluate_result(job: TrainingJob, result: TrainingResult) -> Record:
    """Return the training record of `job`, with the validation AUCs of `result`."""
    validation_members, recipe = job.members[Split.VALIDATION], job.recipe
    patients = [member.patient for member in validation_members]
    leaked_patients = set().union(
        *(find_seen_patients(seen, patients) for seen in get_inherited_patients(job.parent.manifest))
    )
    return Record(
        release=__version__,
        run=job.run_hash,
        settings={"mode": recipe.mode, "scratch": recipe.scratch, "seed": recipe.seed, **result.settings},
        reading=job.cohort.settings.reading,
        data={split: SplitCounts.from_members(members) for split, members in job.members.items()},
        devices=dict(Counter(read_train_column(job, "device")).most_common()),
        benign_labelled=job.has_benign_labels,
        validation_clients_parent_saw=len(leaked_patients),
        four_view=compare_aucs(validation_members, result.four_view) if result.four_view else None,
        one_image=compare_aucs(validation_members, result.one_image),
        history=result.history,
    )


def compare_aucs(members: Sequence[Member], scores: ValidationScores) -> Comparison:
    """Return the exam-level cancer AUC of the retrained and the parent `scores` for `members`."""
    has_cancer = [member.malignant.anywhere for member in members]
    patients = [member.patient for member in members]
    positive_patients = {member.patient for member in members if member.malignant.anywhere}
    negative_patients = {member.patient for member in members if not member.malignant.anywhere}
    case_count = min(len(positive_patients), len(negative_patients))

    retrained = roc.estimate_auc(compute_exam_scores(scores.retrained).numpy(), has_cancer, patients)
    if scores.parent is None:
        return Comparison(case_count, _to_interval(retrained))
    # Both estimates use the same seeded bootstrap resamples of patients, so their difference is paired.
    parent = roc.estimate_auc(compute_exam_scores(scores.parent).numpy(), has_cancer, patients)
    return Comparison(case_count, _to_interval(retrained), _to_interval(parent), _to_interval(retrained - parent))


def compute_exam_scores(breast_scores: Tensor) -> Tensor:
    """Return each exam's highest malignant score in `breast_scores`, ignoring a breast that has no image."""
    return breast_scores[:, MALIGNANT].nan_to_num(0).amax(dim=1)


def get_inherited_patients(parent: Manifest) -> list[SeenPatients]:
    """Return the patients on which `parent` was trained or tuned.

    Calibration patients are excluded, because a retrained model does not inherit the threshold.
    """
    return [seen for seen in parent.seen if seen.use != "calibrated"]


def read_train_column(job: TrainingJob, column: str) -> list[str]:
    """Return the value of the score table's `column` for each exam in the train split of `job`."""
    paths = map(job.get_prepared_path, job.members[Split.TRAIN])
    return [metadata[column] for path in paths if (metadata := read_exam_attributes(path))]


def _to_interval(estimate: Estimate) -> Interval:
    return Interval(round(estimate.value, 4), round(estimate.low, 4), round(estimate.high, 4))
