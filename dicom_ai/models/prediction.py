"""What a model returns for an exam. All coordinates refer to the DICOM file's `pixel_array`. Does not import torch."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from statistics import fmean

import cv2
import numpy as np

from dicom_ai.arrays import Float32Array, Float64Array
from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.method import Method
from dicom_ai.outputs import OutputKind, OutputLevel, OutputSpec

PROBABILITY_SUM_TOLERANCE = 0.01  # allows for a softmax in bfloat16


@dataclass(frozen=True, kw_only=True)
class Score:
    """Scores from 0 to 1. They rank exams, and are not probabilities."""

    malignant: float
    benign: float | None = None  # for a benign finding, with or without cancer; None if the model has no such output

    @classmethod
    def combine(cls, scores: Sequence[Score], reduce: Callable[[Iterable[float]], float]) -> Score:
        """Return the result of applying `reduce`, such as `max`, to each field of `scores`."""
        benign = [score.benign for score in scores if score.benign is not None]
        return cls(malignant=reduce(score.malignant for score in scores), benign=reduce(benign) if benign else None)


@dataclass(frozen=True)
class Box:
    """A half-open rectangle in pixel coordinates, in which the first pixel spans 0 to 1."""

    top: float
    bottom: float
    left: float
    right: float

    @property
    def shape(self) -> tuple[float, float]:
        """The height and width."""
        return self.bottom - self.top, self.right - self.left

    def on_stored(self, image: Mammogram) -> Box:
        """Return this box converted from the working coordinates of `image` to its stored coordinates."""
        return self._transform(image.placement.to_stored)

    def on_working(self, image: Mammogram) -> Box:
        """Return this box converted from the stored coordinates of `image` to its upright working coordinates."""
        return self._transform(image.placement.to_working)

    def _transform(self, transform_points: Callable[[Float64Array], Float64Array]) -> Box:
        corners = transform_points(np.array([[self.top, self.left], [self.bottom, self.right]], np.float64))
        (top, left), (bottom, right) = np.sort(corners, axis=0).tolist()  # a flip swaps the corners
        return Box(top, bottom, left, right)


@dataclass(frozen=True, eq=False)
class ImageMap:
    """A low-resolution map whose cells tile an image evenly, in the orientation of the stored image."""

    cells: Float32Array
    shape: tuple[int, int]  # of the stored image

    @classmethod
    def sampled(
        cls, image: Mammogram, values_at: Callable[[Float64Array, Float64Array], Float32Array], cell_px: float
    ) -> ImageMap:
        """Return a map of `image` with cells of about `cell_px` working pixels.

        `values_at` receives the row and column coordinates of the cell centres in the working image, and returns the
        values on that grid.
        """
        cell_counts = [max(round(length / cell_px), 1) for length in image.placement.working_shape]
        rows, columns = (
            (np.arange(count) + 0.5) * length / count
            for count, length in zip(cell_counts, image.placement.working_shape, strict=True)
        )
        cells = image.placement.to_stored_orientation(values_at(rows, columns))
        return cls(np.ascontiguousarray(cells, np.float32), image.placement.stored_shape)

    def pixels(self) -> Float32Array:
        """Return the map resized to the stored image, so that it aligns with the file's `pixel_array`."""
        return np.asarray(cv2.resize(self.cells, self.shape[::-1], interpolation=cv2.INTER_LINEAR), np.float32)


@dataclass(frozen=True)
class CategoryValue:
    """The value of a category output."""

    probabilities: Mapping[str, float]  # by category name, for every declared category

    @property
    def name(self) -> str:
        """The name of the most probable category."""
        return max(self.probabilities, key=self.probabilities.__getitem__)


@dataclass(frozen=True)
class Detection:
    """One element of the value of a detections output."""

    box: Box
    score: float  # from 0 to 1


type Value = float | CategoryValue | ImageMap | tuple[Detection, ...]
type Target = Side | Mammogram | None  # what a value describes: a breast, an image, or (None) the exam


@dataclass(frozen=True, eq=False)
class OutputValue:
    """One value of a declared output other than the malignant and benign scores."""

    name: str  # of the `OutputSpec`
    value: Value
    target: Target = None


@dataclass(frozen=True, eq=False)
class ImagePrediction:
    """A model's crop and malignancy maps for one image. Each map is optional, and all have the same cells."""

    image: Mammogram
    breast: Box  # the region that the model cropped from the stored image
    heat: ImageMap | None = None  # the model's malignant heatmap or saliency map, from 0 to 1
    benign_heat: ImageMap | None = None
    evidence: ImageMap | None = None  # each cell's contribution to the logit of its breast's malignant score


@dataclass(frozen=True, eq=False)
class Prediction:
    """The result for an exam that a model analysed."""

    exam: Exam  # images that the model could not use have been moved to `exam.left_out`
    breasts: Mapping[Side, Score]  # omits a breast with no usable image; empty if the model has no malignant output
    method: Method
    images: tuple[ImagePrediction, ...]  # one for each of `exam.images`
    outputs: tuple[OutputValue, ...] = ()


@dataclass(frozen=True, eq=False)
class Refusal:
    """The result for an exam that a model did not analyse."""

    exam: Exam
    reason: str  # contains no patient details


def breast_means(views: Sequence[View], scores: Sequence[Score]) -> dict[Side, Score]:
    """Return each breast's score, given the `views` and `scores` of images that were scored separately.

    A breast's score is the mean over its views. A view's score is the maximum over its images, so that a tile or a
    repeat that does not show a cancer cannot hide it.
    """
    scores_by_view = [
        (view, [score for image_view, score in zip(views, scores, strict=True) if image_view is view]) for view in View
    ]
    view_scores = {view: Score.combine(image_scores, max) for view, image_scores in scores_by_view if image_scores}
    by_side = {side: [score for view, score in view_scores.items() if view.side is side] for side in Side}
    return {side: Score.combine(side_scores, fmean) for side, side_scores in by_side.items() if side_scores}


def compute_exam_score(breasts: Mapping[Side, Score]) -> Score | None:
    """Return the maximum of the scores in `breasts`, or None if it is empty."""
    return Score.combine(list(breasts.values()), max) if breasts else None


def find_output_error(prediction: Prediction, specs: Sequence[OutputSpec]) -> str | None:
    """Return the reason why `prediction.outputs` does not match `specs`, or None if it does. Values may be absent."""
    specs_by_name = {spec.name: spec for spec in specs if not spec.is_standard}
    seen_keys = set()
    for output in prediction.outputs:
        spec, key = specs_by_name.get(output.name), (output.name, id(output.target))
        if spec is None:
            return f"the model's output '{output.name}' is not declared in its manifest"
        if not _is_valid_target(output.target, spec, prediction.exam):
            return f"the model's output '{spec.name}' does not describe an analysed {spec.level}"
        if not _is_valid_value(output, spec):
            return f"the model's output '{spec.name}' is not a valid {spec.kind} value"
        if key in seen_keys:
            return f"the model's output '{spec.name}' has two values for one {spec.level}"
        seen_keys.add(key)
    return None


def _is_valid_target(target: Target, spec: OutputSpec, exam: Exam) -> bool:
    match spec.level:
        case OutputLevel.EXAM:
            return target is None
        case OutputLevel.BREAST:
            return any(image.view.side is target for image in exam.images)
        case OutputLevel.IMAGE:
            return any(image is target for image in exam.images)


def _is_valid_value(output: OutputValue, spec: OutputSpec) -> bool:
    match spec.kind, output.value, output.target:
        case OutputKind.SCORE, score, _:
            return _is_in_unit_interval(score)
        case OutputKind.CATEGORY, CategoryValue(probabilities), _:
            return (
                set(probabilities) == {category.name for category in spec.categories}
                and all(map(_is_in_unit_interval, probabilities.values()))
                and math.isclose(sum(probabilities.values()), 1, abs_tol=PROBABILITY_SUM_TOLERANCE)
            )
        case OutputKind.MAP, ImageMap(cells, shape), Mammogram() as image:
            return shape == image.placement.stored_shape and cells.ndim == 2 and bool(np.isfinite(cells).all())
        case OutputKind.DETECTIONS, tuple() as detections, Mammogram() as image:
            return all(_is_valid_detection(detection, image) for detection in detections)
    return False


def _is_valid_detection(detection: object, image: Mammogram) -> bool:
    if not isinstance(detection, Detection):
        return False
    box, (row_count, column_count) = detection.box, image.placement.stored_shape
    is_inside_image = 0 <= box.top < box.bottom <= row_count and 0 <= box.left < box.right <= column_count
    return is_inside_image and _is_in_unit_interval(detection.score)


def _is_in_unit_interval(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) <= 1
