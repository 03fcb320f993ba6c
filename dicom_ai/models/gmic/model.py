"""GMIC as a `Model`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from dicom_ai.arrays import Float32Array
from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.bundle import Bundle
from dicom_ai.models.common.checkpoints import load_module
from dicom_ai.models.common.crop import Crop, CroppedExam, crop_breast, preprocess_exam
from dicom_ai.models.common.devices import FP32, describe_device
from dicom_ai.models.common.findings import BENIGN, MALIGNANT, to_score
from dicom_ai.models.common.maps import interpolate_map
from dicom_ai.models.common.self_test import SCORE_TOLERANCE, check_fast_precision, create_test_crops
from dicom_ai.models.common.threads import run_on_worker
from dicom_ai.models.common.windows import select_window
from dicom_ai.models.download import orient_sample_image, read_sample_image
from dicom_ai.models.gmic.config import GmicConfig
from dicom_ai.models.gmic.engine import GmicEngine
from dicom_ai.models.gmic.networks import Ensemble
from dicom_ai.models.gmic.published import REPOSITORY, SAMPLE_SCORES, get_sample_path
from dicom_ai.models.manifest import Manifest
from dicom_ai.models.method import Method
from dicom_ai.models.prediction import ImagePrediction, Prediction, Refusal, Score, breast_means
from dicom_ai.models.protocol import PreparedImages, StagedModel
from dicom_ai.models.published import SampleScores
from dicom_ai.settings.options import Precision

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class EnsembleOutput:
    """The mean of the members' outputs for one image."""

    scores: Float32Array  # one for each finding
    saliency: Float32Array  # (findings, rows, columns), whose cells tile the central window


class GmicModel(StagedModel[CroppedExam, list[EnsembleOutput]]):
    """A `TrainableModel` that scores each image separately, and so accepts exams with any views."""

    def __init__(self, manifest: Manifest, weights: bytes, precision: Precision, device: str) -> None:
        ensemble = run_on_worker(lambda: _load_weights(manifest, weights))
        engine = GmicEngine(ensemble, GmicConfig.from_manifest(manifest), precision, device)
        is_accurate = engine.compute_precision == FP32 or check_fast_precision(
            manifest, describe_device(engine.device), lambda: _compare_precisions(manifest, ensemble, engine)
        )
        self.engine = engine if is_accurate else GmicEngine(ensemble, engine.config, Precision.FP32, device)
        self.arithmetic = self.engine.compute_precision

    def preprocess(self, exam: Exam) -> CroppedExam | Refusal:
        """Return the crops of `exam`, or a refusal if no image shows a breast."""
        return preprocess_exam(exam, self.engine.config.geometry)

    def infer(self, batch: Sequence[CroppedExam]) -> list[list[EnsembleOutput]]:
        """Return the ensemble's output for each crop of each exam in `batch`."""
        outputs = iter(_run_ensemble(self.engine, [crop for inputs in batch for crop in inputs.crops]))
        return [list(islice(outputs, len(inputs.crops))) for inputs in batch]

    def postprocess(self, inputs: CroppedExam, outputs: list[EnsembleOutput]) -> Prediction:
        """Return the prediction for `inputs`, with breast scores and saliency maps from each image's `outputs`."""
        images = tuple(map(self._create_image_prediction, inputs.exam.images, inputs.crops, outputs, strict=True))
        return Prediction(inputs.exam, _compute_breast_scores(inputs.crops, outputs), Method.PER_IMAGE, images)

    def prepare(self, exam: Exam) -> tuple[Exam, PreparedImages] | Refusal:
        """Return the crops of `exam` for a cohort."""
        inputs = self.preprocess(exam)
        if isinstance(inputs, Refusal):
            return inputs
        return inputs.exam, PreparedImages(inputs.crops, [None] * len(inputs.crops))

    def score_prepared(self, images: PreparedImages) -> tuple[Mapping[Side, Score], Method]:
        """Return the scores that `predict` gives the exam that `images` were prepared from."""
        return _compute_breast_scores(images.crops, _run_ensemble(self.engine, images.crops)), Method.PER_IMAGE

    def score_samples(self, directory: Path | None) -> Iterator[SampleScores]:
        """Yield the scores of NYU's 16 sample images, which are read from `directory` or downloaded."""
        geometry = self.engine.config.geometry
        for exam_index, published_scores in enumerate(SAMPLE_SCORES):
            images = {
                view: read_sample_image(REPOSITORY, get_sample_path(exam_index, view), directory) for view in View
            }
            crops = [crop_breast(orient_sample_image(image, view), view, geometry) for view, image in images.items()]
            for view, published, output in zip(View, published_scores, _run_ensemble(self.engine, crops), strict=True):
                yield SampleScores(f"exam {exam_index}, {view}", published, tuple(output.scores.tolist()))

    def _create_image_prediction(self, image: Mammogram, crop: Crop, output: EnsembleOutput) -> ImagePrediction:
        window = select_window(crop, self.engine.config.geometry, None).to_working_box(crop)
        return ImagePrediction(
            image,
            crop.box.on_stored(image),
            heat=interpolate_map(image, output.saliency[MALIGNANT], window, crop.box),
            benign_heat=interpolate_map(image, output.saliency[BENIGN], window, crop.box),
        )


def load_ensemble(bundle: Bundle) -> Ensemble:
    """Return the trainable networks of `bundle`."""
    return _load_weights(bundle.manifest, bundle.read_weights())


def _load_weights(manifest: Manifest, weights: bytes) -> Ensemble:
    return load_module(lambda: Ensemble(GmicConfig.from_manifest(manifest)), weights)


def _run_ensemble(engine: GmicEngine, crops: Sequence[Crop]) -> list[EnsembleOutput]:
    return [
        EnsembleOutput(
            scores=np.mean([member.scores.numpy() for member in members], axis=0),
            saliency=np.mean([member.saliency.numpy() for member in members], axis=0),
        )
        for members in engine.run_members(crops)
    ]


def _compute_breast_scores(crops: Sequence[Crop], outputs: Sequence[EnsembleOutput]) -> dict[Side, Score]:
    return breast_means([crop.view for crop in crops], [to_score(output.scores.tolist()) for output in outputs])


def _compare_precisions(manifest: Manifest, ensemble: Ensemble, fast_engine: GmicEngine) -> bool:
    """Return whether `fast_engine` agrees with fp32 on a phantom breast with lesions."""
    crops = create_test_crops(manifest.input, fast_engine.config.geometry)
    fp32_engine = GmicEngine(ensemble, fast_engine.config, Precision.FP32, str(fast_engine.device))
    scores = [[output.scores for output in _run_ensemble(engine, crops)] for engine in (fast_engine, fp32_engine)]
    error = float(np.ptp(scores, axis=0).max())
    log.info("Fast against fp32: scores within %.4f.", error)
    return error <= SCORE_TOLERANCE
