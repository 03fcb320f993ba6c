"""The experiment of Condon et al. on a local cohort: each model as published, from scratch and retrained."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

import pandas as pd

from dicom_ai.audit.options import DEFAULT_RESAMPLES
from dicom_ai.audit.run import Audit, run_audit
from dicom_ai.audit.statistics.subgroups import AucRow
from dicom_ai.cohort.members import Member, Split
from dicom_ai.cohort.processing import score_members
from dicom_ai.cohort.store import Cohort
from dicom_ai.cohort.summary import build_label_table, select_low_prevalence_test_set
from dicom_ai.errors import DicomAiError
from dicom_ai.inference.writer import ScoreRow
from dicom_ai.io.files import write_atomic
from dicom_ai.jobs.progress import NO_PROGRESS, Progress
from dicom_ai.models.bundle import Bundle, check_name_available, find_bundle, get_models_directory
from dicom_ai.models.manifest import find_seen_patients
from dicom_ai.outputs import STANDARD_COLUMNS
from dicom_ai.settings.options import Device, Precision
from dicom_ai.training.feature_cache import FeatureCache
from dicom_ai.training.job import compute_run_hash
from dicom_ai.training.recipe import Recipe
from dicom_ai.training.record import Record
from dicom_ai.training.train import check_can_retrain, train

TEST, LOW_PREVALENCE = "test", "low_prevalence"  # the names of the two test sets
_DRY_RUN_RESAMPLES = 100

log = logging.getLogger(__name__)


class Arm(StrEnum):
    """An arm of the experiment: whether and how a parent model is trained."""

    PUBLISHED = "as published"
    SCRATCH = "from scratch"
    RETRAINED = "retrained"


class Variant(NamedTuple):
    """One of the compared models: the name of a parent, and an arm."""

    parent: str
    arm: Arm


@dataclass(frozen=True)
class Experiment:
    """The cohort, the parent models and the options of a replication."""

    cohort: Cohort
    parents: Sequence[Bundle]
    prefix: str = "local"  # of the names of the new models
    recipe: Recipe = field(default_factory=Recipe)
    low_prevalence: float | None = None  # None puts the whole reserve split into the second test set
    subgroups: Mapping[str, Any] = field(default_factory=dict)  # the audit options `by`, `bands` and `compare`
    device: str = Device.AUTO
    precision: Precision = Precision.FAST

    def get_model_name(self, variant: Variant) -> str:
        """Return the name under which the model of `variant` is installed."""
        suffix = {Arm.SCRATCH: "scratch", Arm.RETRAINED: "retrained"}.get(variant.arm)
        return f"{self.prefix}-{variant.parent}-{suffix}" if suffix else variant.parent

    def get_recipe(self, variant: Variant) -> Recipe:
        """Return the recipe with which the model of `variant` is trained."""
        return replace(self.recipe, scratch=variant.arm is Arm.SCRATCH)


@dataclass(frozen=True, eq=False)
class Replication:
    """The models and audits of a completed experiment."""

    cohort: Cohort
    models: Mapping[Variant, Bundle]
    audits: Mapping[str, Audit]  # by test set; each audit covers all models

    @property
    def parents(self) -> list[str]:
        """The names of the parent models."""
        return list(dict.fromkeys(variant.parent for variant in self.models))

    @property
    def notice(self) -> str:
        """The disclaimer that accompanies every table and figure."""
        return " ".join(dict.fromkeys(bundle.manifest.origin.notice for bundle in self.models.values()))

    def get_auc_rows(self, test_set: str, variant: Variant) -> list[AucRow]:
        """Return the exam-level cancer AUCs of `variant`: on all of `test_set`, and then on each subgroup."""
        results, name = self.audits[test_set].results, self.models[variant].manifest.name
        model_rows = [row for row in results.aucs if results.titles[row.score] == name]
        return [row for row in model_rows if (row.finding, row.level) == ("malignant", "exam")]

    def get_auc_row(self, test_set: str, variant: Variant) -> AucRow:
        """Return the exam-level cancer AUC of `variant` on all of `test_set`."""
        return self.get_auc_rows(test_set, variant)[0]


def run_experiment(experiment: Experiment, progress: Progress = NO_PROGRESS) -> Replication:
    """Train and audit the models of `experiment`, reporting to `progress`, and return the results.

    Models and scores from an earlier run are reused. All validation precedes training, which may take days.
    """
    cohort = experiment.cohort
    test_sets = {TEST: cohort.require_both_classes(Split.TEST)}
    low_prevalence_members = select_low_prevalence_test_set(cohort, experiment.low_prevalence)
    if len(low_prevalence_members) > len(test_sets[TEST]):
        test_sets[LOW_PREVALENCE] = low_prevalence_members

    parents = {parent.manifest.name: parent for parent in experiment.parents}
    for parent in parents.values():
        check_can_retrain(cohort, parent)
        _check_no_leakage(parent, low_prevalence_members)
    variants = [Variant(parent, arm) for parent in parents for arm in Arm]
    existing_models = {variant: _find_model(experiment, variant, parents[variant.parent]) for variant in variants}
    if not all(existing_models.values()) and any(experiment.subgroups.values()):
        # A dry run on the parents' scores raises for an unknown subgroup column. Its results are discarded.
        for members in test_sets.values():
            _audit_models(experiment, parents.values(), members, progress, _DRY_RUN_RESAMPLES)

    models = {
        variant: bundle or _train_model(experiment, variant, parents[variant.parent], progress)
        for variant, bundle in existing_models.items()
    }
    audits = {
        name: _audit_models(experiment, models.values(), members, progress) for name, members in test_sets.items()
    }
    return Replication(cohort, models, audits)


def _check_no_leakage(parent: Bundle, test_members: Sequence[Member]) -> None:
    patients = [member.patient for member in test_members]
    if leaked_patients := set().union(*(find_seen_patients(seen, patients) for seen in parent.manifest.seen)):
        raise DicomAiError(
            f"{parent.manifest.name} was trained, tuned or calibrated on {len(leaked_patients)} of the test sets' "
            "patients. If the model is from another hospital whose patient ids coincide with yours, use a copy from "
            "'dicom-ai models export'."
        )


def _find_model(experiment: Experiment, variant: Variant, parent: Bundle) -> Bundle | None:
    """Return the installed model of `variant`, or None. Raise if a model from a different run has its name."""
    if variant.arm is Arm.PUBLISHED:
        return parent
    name, recipe = experiment.get_model_name(variant), experiment.get_recipe(variant)
    if not (get_models_directory() / name).exists():
        check_name_available(name)
        return None
    bundle = find_bundle(name)
    record = Record.of(bundle.manifest) if bundle.manifest.training else None
    if record is None or record.history is None or record.run != compute_run_hash(experiment.cohort, parent, recipe):
        difference = "was trained with a different parent, recipe or set of exams"
    elif not record.history.is_complete_run(recipe):
        difference = (
            f"stopped after epoch {record.history.epoch_count}, which does not match `epochs` {recipe.epochs} and "
            f"`patience` {recipe.patience}"
        )
    else:
        return bundle
    raise DicomAiError(f"The installed model {name} {difference}. Choose another `name`, or delete {bundle.directory}.")


def _train_model(experiment: Experiment, variant: Variant, parent: Bundle, progress: Progress) -> Bundle:
    name, recipe = experiment.get_model_name(variant), experiment.get_recipe(variant)
    log.info("Training %s", name)
    train(experiment.cohort, parent, name, recipe, progress, experiment.device, experiment.precision)
    return find_bundle(name)


def _audit_models(
    experiment: Experiment,
    bundles: Iterable[Bundle],
    members: Sequence[Member],
    progress: Progress,
    resamples: int = DEFAULT_RESAMPLES,
) -> Audit:
    bundle_directories, rows = [], []
    for bundle in bundles:
        bundle_directories.append(bundle.directory)
        rows += _load_scores(experiment.cohort, members, bundle, experiment.device, progress)
    return run_audit(
        pd.DataFrame(rows),
        labels=build_label_table(members),
        progress=progress,
        models=bundle_directories,
        # The models were trained on this cohort as it is. The audit's summary says so if it mixes versions.
        preprocessing_version=sorted({int(str(row["preprocessing_version"])) for row in rows}),
        resamples=resamples,
        seed=experiment.recipe.seed,
        **experiment.subgroups,
    )


def _load_scores(
    cohort: Cohort, members: Sequence[Member], bundle: Bundle, device: str, progress: Progress
) -> list[ScoreRow]:
    """Return the score row of `bundle` for each of `members`, computing only the rows that are not cached.

    Rows contain patient ids, so they are cached in the cohort, where withdrawing an exam deletes its row.
    """
    cache = FeatureCache.from_key(cohort, f"{bundle.manifest.model_dump_json()} {STANDARD_COLUMNS}".encode())
    paths = {member.study_instance_uid: cache.get_path(member, ".json") for member in members}
    if unscored_members := [member for member in members if not paths[member.study_instance_uid].exists()]:
        for row in score_members(cohort, unscored_members, bundle, device, progress=progress):
            write_atomic(paths[str(row["study_instance_uid"])], json.dumps(row).encode())
    return [json.loads(path.read_bytes()) for path in paths.values()]
