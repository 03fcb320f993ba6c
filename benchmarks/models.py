"""Benchmarks of the commands that modify a model, and of the overhead added to an imported ONNX network."""

import os
import shutil
from collections.abc import Iterator
from unittest.mock import patch

import pandas as pd

from benchmarks.audit import write_simulated_site
from benchmarks.harness import BenchmarkRunner, ExamSize, Measurement, register_case
from dicom_ai.models.bundle import PHANTOM_NAME, find_bundle
from dicom_ai.models.manifest import ModelRef
from dicom_ai.settings.reading import ReadingSettings


@register_case("calibration")
def measure_calibration(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time `models calibrate` and `models align` on a copy of the phantom model, with simulated scores."""
    phantom = find_bundle(PHANTOM_NAME)
    model_hash = ModelRef.from_manifest(phantom.manifest, ReadingSettings()).model_hash
    for exam_count in (2_000, 20_000, 200_000):
        directory = runner.work_directory / f"calibration-{exam_count}"
        scores, labels = write_simulated_site(directory, exam_count, 0.007, PHANTOM_NAME, model_hash)
        table = pd.read_csv(scores).assign(weights_hash=phantom.manifest.weights_hash, study_date="2025-01-01")
        table.assign(unit=table.device, method="four-view").to_csv(scores, index=False)
        bundle_directory = shutil.copytree(phantom.directory, directory / "model")
        calibrate_arguments = ("calibrate", bundle_directory, scores, "--labels", labels)
        yield runner.time_command(
            f"models calibrate, {exam_count:,} exams", "dicom-ai", "models", *calibrate_arguments, repeats=1
        )
        align_arguments = ("align", bundle_directory, scores, "--unit", "Unit 1")
        yield runner.time_command(
            f"models align, {exam_count:,} exams", "dicom-ai", "models", *align_arguments, repeats=1
        )


@register_case("onnx")
def measure_onnx(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time import and scoring with the tests' ONNX network, whose own run time is negligible."""
    from tests.models.onnx.graphs import write_onnx

    with patch.dict(os.environ, DICOM_AI_HOME=str(runner.work_directory / "onnx-home")):
        directory = write_onnx(runner.work_directory / "onnx")
        yield runner.time_command(
            "models import, ONNX", "dicom-ai", "models", "import", directory, "--name=spots", repeats=1
        )
        score_command = ("dicom-ai", "score", "--model=spots", "--output", runner.work_directory / "onnx.csv")
        yield runner.time_command("score by ONNX, one typical exam", *score_command, runner.get_study(ExamSize.TYPICAL))
        yield runner.time_command(
            "score by ONNX, ten typical exams", *score_command, *runner.get_studies(ExamSize.TYPICAL, 10), repeats=1
        )
