"""Benchmarks of inference: start-up, the `score` command, a loaded model, its stages, marks and result objects."""

import resource
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import fmean, median
from unittest.mock import patch

import numpy as np
import torch
from pydicom.uid import UID

from benchmarks.harness import BenchmarkRunner, ExamSize, Measurement, register_case
from dicom_ai.analyser import Analyser
from dicom_ai.analyser.marks import mark_images
from dicom_ai.mammogram.find import build_study, find_studies
from dicom_ai.mammogram.read import read_exam
from dicom_ai.models.common.crop import Crop, crop_exam
from dicom_ai.models.common.fused import Conv
from dicom_ai.models.common.threads import run_parallel
from dicom_ai.models.gmic.model import GmicModel
from dicom_ai.models.nyu.model import NyuModel
from dicom_ai.phantom.cohort import draw_studies
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC, TRAINED_VENDORS
from dicom_ai.settings.reading import ReadingSettings
from reports.build import build_results
from reports.compress import LOSSLESS_SYNTAXES, compress_image
from reports.settings import ResultKind, ResultSettings

MARKS_EXAM_COUNT, MARKS_SEED = 200, 15


@register_case("startup")
def measure_startup(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time the commands that load no model."""
    for program in ("dicom-ai", "dicom-ai-scp"):
        yield runner.time_command(f"{program} --help", program, "--help")
    yield runner.time_command("dicom-ai models list", "dicom-ai", "models", "list")


@register_case("score")
def measure_score(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time `dicom-ai score` on exams of several sizes and counts."""
    command = ["dicom-ai", "score", "--output", runner.work_directory / "scores.csv"]
    typical_command = [*command, runner.get_study(ExamSize.TYPICAL), "--model", runner.model]
    yield runner.time_command("score, typical exam", *typical_command)
    yield runner.time_command("score, typical exam, fp32", *typical_command, "--precision", "fp32", repeats=1)
    yield runner.time_command(
        "score, large exam", *command, runner.get_study(ExamSize.LARGE), "--model", runner.model, repeats=1
    )
    two_models = ["--model=phantom", f"--model={runner.model}"]
    yield runner.time_command(
        "score, typical exam, with the phantom model too",
        *command,
        runner.get_study(ExamSize.TYPICAL),
        *two_models,
        repeats=1,
    )
    for count in (20, 200):
        studies = runner.get_studies(ExamSize.SMALL, count)
        yield runner.time_command(
            f"score, {count} small exams, phantom model", *command, *studies, "--model=phantom", repeats=1
        )


@register_case("exams")
def measure_exams(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time a loaded model from DICOM files to scores and maps, on a GPU if one is available.

    Each phantom has crop shapes that the model has not seen, so shape-specific set-up is included.
    """
    analyser = Analyser(runner.model)
    analyser.analyse(*find_studies([runner.get_study(ExamSize.TYPICAL, seed=100)]))
    for size in (ExamSize.TYPICAL, ExamSize.LARGE):
        directories = (
            [runner.get_study(size)] * runner.repeats if size is ExamSize.TYPICAL and runner.typical_study else None
        )
        studies = iter(
            [find_studies([directory])[0] for directory in directories or runner.get_studies(size, runner.repeats)]
        )
        measurement = runner.time_call(
            f"analyse, {size.name.lower()} exam", lambda studies=studies: analyser.analyse(next(studies))
        )
        gpu_note = f", {torch.cuda.max_memory_allocated() >> 20} MB on the GPU" if torch.cuda.is_available() else ""
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        yield Measurement(measurement.label, measurement.seconds, peak_mb, analyser.model.arithmetic + gpu_note)


@register_case("stages")
def measure_stages(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time each stage of inference on the CPU, beside a lower bound.

    The lower bound is the stage's multiplication count divided by this machine's peak convolution rate.
    """
    analyser, (study,) = Analyser(runner.model, device="cpu"), find_studies([runner.get_study(ExamSize.TYPICAL)])
    model = analyser.model
    assert isinstance(model, GmicModel | NyuModel), f"`stages` needs an NYU or GMIC model (model={runner.model!r})"
    geometry = model.engine.config.geometry if isinstance(model, GmicModel) else model.engine.geometry

    def read_and_crop() -> tuple[Crop, ...]:
        return crop_exam(read_exam(study, analyser.manifest.input, analyser.reading), geometry)[1]

    crops, analysis = read_and_crop(), analyser.analyse(study)
    yield runner.time_call("read and crop", read_and_crop)
    if isinstance(model, GmicModel):
        stages = {"members": partial(model.engine.run_members, crops)}
    else:
        compute_grids = partial(model.engine.compute_patch_grids, crops)
        stages = {"heatmaps": compute_grids, "backbones": partial(model.engine.score_exam, crops, compute_grids())}
    for label, stage in stages.items():
        seconds, multiplications = _profile_stage(runner, stage)
        lower_bound_s = sum(count / _measure_peak_rate(dtype) for dtype, count in multiplications.items())
        note = f"{sum(multiplications.values()) / 1e9:.0f} G multiplications, lower bound {lower_bound_s:.2f} s"
        yield Measurement(f"{label}, {model.arithmetic}", seconds, note=note)
    yield runner.time_call("result objects", lambda: build_results(analysis))


def _profile_stage(runner: BenchmarkRunner, stage: Callable[[], object]) -> tuple[float, Counter[torch.dtype]]:
    """Return the duration of `stage` in seconds, and the multiplications of its convolutions by dtype."""
    calls, original_call = [], Conv.__call__

    def count_multiplications(layer: Conv, inputs: torch.Tensor) -> torch.Tensor:
        outputs = original_call(layer, inputs)
        calls.append((inputs.dtype, outputs.numel() * layer._weight.shape[1:].numel()))
        return outputs

    with patch.object(Conv, "__call__", count_multiplications):
        seconds = runner.time_call("", stage).seconds
    totals = Counter()
    for dtype, count in calls:
        totals[dtype] += count / runner.repeats
    return seconds, totals


def _measure_peak_rate(dtype: torch.dtype) -> float:
    """Return the highest rate of a `dtype` convolution on this machine, in multiplications per second."""
    conv, inputs = Conv(torch.randn(128, 128, 3, 3), None, dtype), torch.randn(1, 66, 66, 128).to(dtype)
    rates = []
    for _ in range(5):
        start = time.perf_counter()
        run_parallel(lambda _: conv(inputs).shape, range(64))
        rates.append(64 * 64 * 64 * 128 * 128 * 9 / (time.perf_counter() - start))
    return max(rates)


@register_case("marks")
def measure_marks(_: BenchmarkRunner) -> Iterator[Measurement]:
    """Time the selection of marks, and count how many lie on the cancers of phantoms unseen in training.

    A mark is a hit if its centre lies within the cancer's radius. A normal image is one that shows no cancer.
    """
    analyser = Analyser("phantom", reading=ReadingSettings())
    hits, mark_counts, normal_peaks, durations = [], [], [], []
    for study in islice(draw_studies(MARKS_SEED, TRAINED_VENDORS, [PHANTOM_INPUT_SPEC.working_rows]), MARKS_EXAM_COUNT):
        analysis = analyser.analyse(build_study(study.datasets))
        start = time.perf_counter()
        images = mark_images(analysis)
        durations.append(time.perf_counter() - start)
        cancers = {lesion.view: lesion for lesion in study.lesions if lesion.malignant}
        for marked_image in images:
            if cancer := cancers.get(marked_image.image.view):
                distances = [np.linalg.norm(np.subtract(mark.centre, cancer.centre)) for mark in marked_image.marks]
                hits.append(bool(distances and distances[0] < cancer.radius))
            elif marked_image.prediction.heat:
                mark_counts.append(len(marked_image.marks))
                normal_peaks.append(float(marked_image.prediction.heat.cells.max()))
    note = (
        f"first mark on the cancer in {sum(hits)} of {len(hits)} images; {fmean(mark_counts):.3f} marks in each of "
        f"{len(mark_counts)} normal images, whose median peak heat is {median(normal_peaks):.2f}"
    )
    yield Measurement(f"choose marks, each of {MARKS_EXAM_COUNT} phantoms", median(durations), note=note)


@register_case("results")
def measure_results(runner: BenchmarkRunner) -> Iterator[Measurement]:
    """Time building DICOM result objects from an analysis, and compressing them."""
    analyser = Analyser(runner.model)
    typical, large = (
        analyser.analyse(find_studies([runner.get_study(size)])[0]) for size in (ExamSize.TYPICAL, ExamSize.LARGE)
    )
    yield runner.time_call("default results, one exam", partial(build_results, typical))
    yield runner.time_call("default results, one large exam", partial(build_results, large))
    exam = replace(typical.exam, images=typical.exam.images * 10)
    repeated_analysis = replace(typical, outcome=replace(typical.outcome, exam=exam, images=typical.images * 10))
    yield runner.time_call("default results, 40 images", partial(build_results, repeated_analysis))
    yield runner.time_call("every kind of result, one exam", partial(build_results, typical, list(ResultKind)))
    full_resolution = ResultSettings(full_resolution=True)
    yield runner.time_call(
        "results at full resolution, one exam", partial(build_results, typical, settings=full_resolution)
    )
    images = [result.dataset for result in build_results(typical) if "PixelData" in result.dataset]

    def compute_compressed_mb(syntax: UID) -> float:
        return sum(len(compress_image(image, syntax).PixelData) for image in images) / 1e6

    for syntax in LOSSLESS_SYNTAXES:
        measurement = runner.time_call(f"compress as {syntax.keyword}", partial(compute_compressed_mb, syntax))
        yield replace(measurement, note=f"{compute_compressed_mb(syntax):.1f} MB")
