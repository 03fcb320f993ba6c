"""Benchmarks of retraining: building a cohort, loading an exam, an optimiser step and refitting heads."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.harness import BenchmarkRunner, ExamSize, Measurement, register_case
from dicom_ai.cohort.store import open_cohort
from dicom_ai.jobs.progress import NO_PROGRESS
from dicom_ai.mammogram.find import find_studies
from dicom_ai.mammogram.views import View
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.common.devices import select_device
from dicom_ai.models.gmic.config import GmicConfig
from dicom_ai.models.gmic.model import load_ensemble
from dicom_ai.models.nyu.config import NyuConfig
from dicom_ai.models.nyu.model import load_networks
from dicom_ai.models.nyu.networks import FourViewHeads
from dicom_ai.settings.options import Device, Precision
from dicom_ai.tables.writing import write_csv
from dicom_ai.training import gmic as gmic_trainer
from dicom_ai.training.job import SPLITS, ProcessTopology, TrainingJob
from dicom_ai.training.loop import FullTraining, select_batch_size, select_training_dtype
from dicom_ai.training.nyu import features as nyu_features
from dicom_ai.training.nyu import trainer as nyu_trainer
from dicom_ai.training.nyu.heads import LabelledExams, ViewFeatures, fit_heads
from dicom_ai.training.recipe import Recipe
from dicom_ai.training.targets import Targets


@register_case("cohort")
def measure_cohort(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time `cohort build`, `train --mode head` and `cohort score` on small exams."""
    for exam_count in (30, 300):
        command = _prepare_build_command(
            runner, f"cohort-{exam_count}", runner.get_studies(ExamSize.SMALL, exam_count), "phantom"
        )
        yield runner.time_command(f"cohort build, {exam_count} small exams, phantom model", *command, repeats=1)
        yield runner.time_command("the same again, with nothing to prepare", *command)
        cohort_directory, retrained_name = runner.work_directory / f"cohort-{exam_count}", f"retrained-{exam_count}"
        with patch.dict(os.environ, DICOM_AI_HOME=str(runner.work_directory / "cohort-home")):
            train_command = ("dicom-ai", "train", cohort_directory, "--from=phantom", f"--name={retrained_name}")
            label = f"train --mode head, {exam_count} small exams"
            yield runner.time_command(label, *train_command, "--mode=head", "--keep-statistics", repeats=1)
            scores_path = runner.work_directory / f"cohort-{exam_count}-scores.csv"
            score_command = ["dicom-ai", "cohort", "score", cohort_directory, "--output", scores_path]
            score_command += ["--model=phantom", f"--model={retrained_name}"]
            score_command += ["--split=train", "--split=validation", "--split=test"]
            yield runner.time_command(f"cohort score, {exam_count} small exams, two models", *score_command, repeats=1)


@register_case("training")
def measure_training(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time each step of full training, per typical exam."""
    bundle, device = find_bundle(runner.model), select_device(Device.AUTO)
    command = _prepare_build_command(runner, "cohort-typical", [runner.get_study(ExamSize.TYPICAL)], runner.model)
    build_measurement = runner.time_command("cohort build, typical exam", *command, repeats=1)
    cohort = open_cohort(runner.work_directory / "cohort-typical")
    prepared_path = cohort.directory / cohort.members[0].prepared_file
    yield replace(build_measurement, note=f"{prepared_path.stat().st_size / 2**20:.1f} MB in the store")

    if bundle.manifest.family == "gmic":
        ensemble = load_ensemble(bundle)
        plan = gmic_trainer.create_plan(load_ensemble(bundle), GmicConfig.from_manifest(bundle.manifest), scratch=False)
        compute_features = partial(gmic_trainer.extract_features, ensemble=ensemble, exams=cohort.members)
    else:
        plan = nyu_trainer.create_plan(load_networks(bundle), NyuConfig.from_manifest(bundle.manifest))
        networks = load_networks(bundle)

        def compute_features(job: TrainingJob) -> object:
            return nyu_features.FeatureExtractor(job, networks).extract_inference_features(cohort.members)

    exam = replace(cohort.members[0], malignant=cohort.members[0].malignant._replace(anywhere=True))
    job = TrainingJob(cohort, bundle, "bench", Recipe(), device, Precision.FAST, ProcessTopology(), NO_PROGRESS, {})
    job = replace(job, members=dict.fromkeys(SPLITS, (exam,)))
    assert job.feature_precision  # Loads the parent model, which must not count towards the exam's time.
    yield runner.time_call("features for validation, typical exam", partial(compute_features, job), repeats=1)

    dtype = select_training_dtype(device, Precision.FAST, plan.backbone_width)
    batch_size = select_batch_size(device, plan.estimate_exam_bytes(dtype))
    job = replace(job, members=dict.fromkeys(SPLITS, (exam,) * batch_size))
    run = FullTraining(job, plan).create_run(
        {split: Targets.from_members(members) for split, members in job.members.items()}
    )
    read_windows = partial(run.loader.load_exam, run.train_set.get_sample(0, 1))
    yield runner.time_call("read and augment, typical exam", read_windows, 5 * runner.repeats)

    def train_step() -> None:
        run.step_losses.clear()
        run.train_epoch(NO_PROGRESS)

    train_step()  # Warm-up: the first step selects the kernels.
    for label, function in (
        ("training", train_step),
        ("validation", partial(run.compute_validation_loss, NO_PROGRESS)),
    ):
        measurement = runner.time_call(f"{label}, typical exam", function)
        yield replace(measurement, seconds=measurement.seconds / batch_size, note=f"batches of {batch_size}, {dtype}")


@register_case("heads")
def measure_heads(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time refitting the four-view heads on simulated features."""
    width = 16 * NyuConfig().architecture.tower_width
    torch.manual_seed(0)

    def simulate_features(exam_count: int, rounds: int) -> LabelledExams:
        labels = (torch.rand(exam_count, 2, 2) < 0.1).float()
        features = torch.randn(exam_count, 1, 4, width) + 0.2 * torch.randn(exam_count, rounds, 4, width)
        features[..., :4] += labels[:, 1].repeat(1, 2)[:, None, :, None]
        by_view = dict(zip(View, map(ViewFeatures.from_single_images, features.unbind(2)), strict=True))
        return LabelledExams(by_view, Targets(labels, labels.any(-1)))

    for exam_count in (500, 5000):
        refit_heads = partial(
            fit_heads,
            FourViewHeads(width),
            simulate_features(exam_count, nyu_features.select_train_round_count(exam_count)),
            simulate_features(exam_count // 5, 10),
        )
        yield runner.time_call(
            f"refit the four-view heads, {exam_count:,} exams of simulated features", refit_heads, repeats=1
        )


def _prepare_build_command(runner: BenchmarkRunner, name: str, studies: list[Path], model: str) -> list[object]:
    """Write alternating labels for `studies`, and return the `cohort build` command for the cohort `name`."""
    labels = runner.work_directory / f"{name}.csv"
    rows = [
        {"study": study.study_instance_uid, "cancer": index % 2} for index, study in enumerate(find_studies(studies))
    ]
    write_csv(labels, ["study", "cancer"], rows)
    options = ["--labels", labels, "--model", model, "--output", runner.work_directory / name]
    return ["dicom-ai", "cohort", "build", *studies, *options]
