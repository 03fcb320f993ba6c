"""NYU's four-view classifier, with or without heatmaps, as a `Model`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dicom_ai.arrays import Float32Array, Float64Array
from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.bundle import Bundle
from dicom_ai.models.common.checkpoints import load_module
from dicom_ai.models.common.crop import Crop, CroppedExam, crop_breast, crop_exam, preprocess_exam
from dicom_ai.models.common.devices import FP32, describe_device
from dicom_ai.models.common.findings import BENIGN, MALIGNANT, to_breast_scores, to_score
from dicom_ai.models.common.maps import PatchGrid, compute_cell_size_px
from dicom_ai.models.common.self_test import SCORE_TOLERANCE, check_fast_precision, create_test_crops
from dicom_ai.models.common.threads import run_on_worker
from dicom_ai.models.download import orient_sample_image, read_sample_image
from dicom_ai.models.manifest import Manifest
from dicom_ai.models.method import Method
from dicom_ai.models.nyu.config import NyuConfig
from dicom_ai.models.nyu.engine import NyuEngine, RandomGenerators
from dicom_ai.models.nyu.evidence import WindowEvidence, compute_evidence_map
from dicom_ai.models.nyu.networks import Networks
from dicom_ai.models.nyu.published import NYU1, NYU2, REPOSITORY, get_sample_path
from dicom_ai.models.prediction import ImageMap, ImagePrediction, Prediction, Refusal, Score, breast_means
from dicom_ai.models.protocol import PreparedImages, StagedModel
from dicom_ai.models.published import SampleScores
from dicom_ai.settings.options import Precision

MEAN_PATCH_TOLERANCE = 0.01  # for the mean difference between patch probabilities in bfloat16 and in fp32

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ExamOutputs:
    """The networks' outputs for one exam. `grids` and `evidence` have one item for each crop."""

    breasts: Mapping[Side, Score]
    method: Method
    grids: Sequence[PatchGrid | None]
    evidence: Sequence[Sequence[WindowEvidence]]


class NyuModel(StagedModel[CroppedExam, ExamOutputs]):
    """A `TrainableModel` that uses the four-view network for complete exams, and the one-image form for others."""

    def __init__(self, manifest: Manifest, weights: bytes, precision: Precision, device: str) -> None:
        self._name, geometry = manifest.name, NyuConfig.from_manifest(manifest).geometry
        networks = run_on_worker(lambda: _load_weights(manifest, weights))
        engine = NyuEngine(networks, geometry, precision, device)
        is_accurate = engine.compute_precision == FP32 or check_fast_precision(
            manifest, describe_device(engine.device), lambda: _compare_precisions(manifest, engine)
        )
        self.engine = engine if is_accurate else NyuEngine(networks, geometry, Precision.FP32, device)
        self.arithmetic = self.engine.compute_precision

    def preprocess(self, exam: Exam) -> CroppedExam | Refusal:
        """Return the crops of `exam`, or a refusal if this model cannot score the views that are usable."""
        inputs = preprocess_exam(exam, self.engine.geometry)
        if isinstance(inputs, Refusal) or inputs.exam.complete or self.engine.networks.one_image_heads:
            return inputs
        missing = ", ".join(view for view in View if all(crop.view is not view for crop in inputs.crops))
        causes = "; ".join(dict.fromkeys(image.reason for image in inputs.exam.left_out if image.view))
        reason = f"no usable {missing} view, and the model {self._name} has no one-image form"
        return Refusal(inputs.exam, f"{reason} (left out: {causes})" if causes else reason)

    def infer(self, batch: Sequence[CroppedExam]) -> list[ExamOutputs]:
        """Return the networks' outputs for each exam in `batch`."""
        return [
            self._infer_four_views(inputs.crops) if inputs.exam.complete else self._infer_each_image(inputs.crops)
            for inputs in batch
        ]

    def postprocess(self, inputs: CroppedExam, outputs: ExamOutputs) -> Prediction:
        """Return the prediction for `inputs`, with the heatmaps and evidence of `outputs` as maps of each image."""
        images = map(
            create_image_prediction, inputs.exam.images, inputs.crops, outputs.grids, outputs.evidence, strict=True
        )
        return Prediction(inputs.exam, outputs.breasts, outputs.method, tuple(images))

    def prepare(self, exam: Exam) -> tuple[Exam, PreparedImages] | Refusal:
        """Return the crops and patch grids of `exam` for a cohort. Retraining does not change the patch classifier."""
        exam, crops = crop_exam(exam, self.engine.geometry)
        if not exam.complete:
            return Refusal(exam, "not all four views are usable")
        return exam, PreparedImages(crops, self.engine.compute_patch_grids(crops))

    def score_prepared(self, images: PreparedImages) -> tuple[Mapping[Side, Score], Method]:
        """Return the scores of `images`. Missing grids are computed, and a model without heatmaps ignores grids."""
        can_use_stored_grids = self.engine.networks.patch is not None and all(images.grids)
        grids = images.grids if can_use_stored_grids else self.engine.compute_patch_grids(images.crops)
        return to_breast_scores(self.engine.score_exam(images.crops, grids).outputs.tolist()), Method.FOUR_VIEW

    def score_samples(self, directory: Path | None) -> Iterator[SampleScores]:
        """Yield the scores of NYU's four sample exams, which are read from `directory` or downloaded.

        If the model has a one-image form, the first image is also scored by that.
        """
        engine = self.engine
        publication = NYU2 if engine.networks.patch else NYU1
        generators = RandomGenerators()  # NYU's published run did not reset them between exams
        for exam_index, published in enumerate(publication.sample_scores):
            images = {
                view: read_sample_image(REPOSITORY, get_sample_path(exam_index, view), directory) for view in View
            }
            crops = [
                crop_breast(orient_sample_image(image, view), view, engine.geometry) for view, image in images.items()
            ]
            grids = engine.compute_patch_grids(crops, generators)
            outputs = engine.score_exam(crops, grids, generators).outputs
            yield SampleScores(f"exam {exam_index}", published, tuple(outputs.tolist()))
            if exam_index == 0 and engine.networks.one_image_heads:
                # The first image's grid came from a new generator, as the one-image form requires.
                outputs = engine.score_image(crops[0], grids[0]).outputs
                yield SampleScores("exam 0, L-CC alone", publication.one_image_scores, tuple(outputs.tolist()))

    def _infer_four_views(self, crops: Sequence[Crop]) -> ExamOutputs:
        grids = self.engine.compute_patch_grids(crops)
        result = self.engine.score_exam(crops, grids)
        return ExamOutputs(to_breast_scores(result.outputs.tolist()), Method.FOUR_VIEW, grids, result.evidence)

    def _infer_each_image(self, crops: Sequence[Crop]) -> ExamOutputs:
        grids = [self.engine.compute_patch_grids([crop])[0] for crop in crops]
        results = list(map(self.engine.score_image, crops, grids, strict=True))
        breasts = breast_means([crop.view for crop in crops], [to_score(result.outputs.tolist()) for result in results])
        return ExamOutputs(breasts, Method.ONE_IMAGE, grids, [result.evidence[0] for result in results])


def create_image_prediction(
    image: Mammogram, crop: Crop, grid: PatchGrid | None, evidence: Sequence[WindowEvidence]
) -> ImagePrediction:
    """Return the maps of `image` in stored pixels, from `grid` and `evidence` in the coordinates of `crop`."""
    return ImagePrediction(
        image,
        crop.box.on_stored(image),
        heat=_compute_heatmap(image, crop, grid, MALIGNANT) if grid else None,
        benign_heat=_compute_heatmap(image, crop, grid, BENIGN) if grid else None,
        evidence=compute_evidence_map(image, crop, evidence),
    )


def load_networks(bundle: Bundle) -> Networks:
    """Return the trainable networks of `bundle`."""
    return _load_weights(bundle.manifest, bundle.read_weights())


def _load_weights(manifest: Manifest, weights: bytes) -> Networks:
    return load_module(lambda: Networks(NyuConfig.from_manifest(manifest).architecture), weights)


def _compute_heatmap(image: Mammogram, crop: Crop, grid: PatchGrid, finding: int) -> ImageMap:
    def sample_values(rows: Float64Array, columns: Float64Array) -> Float32Array:
        top, left = crop.corner
        heatmaps = grid.sample_heatmaps(np.floor(rows - top).astype(int), np.floor(columns - left).astype(int))
        return np.asarray(heatmaps[finding])

    return ImageMap.sampled(image, sample_values, compute_cell_size_px(image))


def _compare_precisions(manifest: Manifest, fast_engine: NyuEngine) -> bool:
    """Return whether both precisions agree on a phantom. Its left breast is used for both sides, to halve the work."""
    geometry = replace(fast_engine.geometry, rounds=2)
    left_crops = create_test_crops(manifest.input, geometry)
    crops = [replace(crop, view=View.from_parts(side, crop.view.projection)) for crop in left_crops for side in Side]
    scores, patches = [], []
    for precision in Precision:
        engine = NyuEngine(fast_engine.networks, geometry, precision, str(fast_engine.device))
        grids = [grid for grid in engine.compute_patch_grids(left_crops) for _ in Side]
        one_image = [engine.score_image(crops[0], grids[0]).outputs] if engine.networks.one_image_heads else []
        scores.append(np.concatenate([engine.score_exam(crops, grids).outputs, *one_image]))
        patches.append(np.concatenate([grid.probabilities.ravel() if grid else [0] for grid in grids]))
    score_error, patch_error = np.ptp(scores, axis=0).max(), np.ptp(patches, axis=0).mean()
    log.info("Fast against fp32: scores within %.4f, mean patch error %.4f.", score_error, patch_error)
    return bool(score_error <= SCORE_TOLERANCE and patch_error < MEAN_PATCH_TOLERANCE)
