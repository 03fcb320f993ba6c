"""The marks and colour overlay of each image, from the model's maps and the breast's score. Does not import torch.

A mark is a ring whose area is a fixed fraction of the crop. It indicates a location, not a lesion's size or shape.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

import cv2
import numpy as np

from dicom_ai.analyser.analysis import Analysis
from dicom_ai.analyser.depth import compute_depth_fraction
from dicom_ai.arrays import BoolArray, Float32Array, Float64Array, FloatArray
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.pixels.background import find_largest_component
from dicom_ai.mammogram.views import Side
from dicom_ai.models.prediction import Box, ImageMap, ImagePrediction

RING_AREA_FRACTION = 0.022  # of the crop's area
RING_VERTEX_COUNT = 32
MIN_PEAK_STRENGTHS = (0.3, 0.7)  # for an image's first and second mark, as fractions of the breast's maximum saliency
# The Gaussian's sigma, as a fraction of the square root of the crop's area. About 3 mm, which removes patch grid edges.
SMOOTHING_FRACTION = 0.025
BASELINE_PERCENTILE = 10  # of the evidence over the tissue
_RIPPLE_FACTOR = 1.0001  # rounding errors from smoothing a constant map stay below this factor


class Depth(StrEnum):
    """Thirds of the distance from the chest wall to the front of the breast, as projected in the image."""

    POSTERIOR = "posterior"
    MIDDLE = "middle"
    ANTERIOR = "anterior"


@dataclass(frozen=True, eq=False)
class Mark:
    """A marked location. Points are (row, column) in the stored image, in which the first pixel spans 0 to 1."""

    number: int  # from 1 within the exam: the higher-scoring breast first, then by decreasing saliency
    depth_fraction: float  # of the distance from the chest wall to the front of the breast
    centre: tuple[float, float]
    ring: Float64Array  # a closed polygon, clipped to the image

    @property
    def depth(self) -> Depth:
        """The third of the breast that contains the mark."""
        if self.depth_fraction < 1 / 3:
            return Depth.POSTERIOR
        return Depth.MIDDLE if self.depth_fraction < 2 / 3 else Depth.ANTERIOR


@dataclass(frozen=True, eq=False)
class MarkedImage:
    """An analysed image with the overlay and marks that every kind of result shows."""

    prediction: ImagePrediction
    name: str  # "L-CC", or "L-CC #2" if the view was acquired more than once
    colour: ImageMap | None  # the overlay's intensity, from 0 to 1; None if the model returned no map
    marks: tuple[Mark, ...]

    @property
    def image(self) -> Mammogram:
        """The image that the model received."""
        return self.prediction.image


@dataclass(frozen=True, eq=False)
class _Saliency:
    """Where an image contributes to its breast's score. The cells tile the working image: chest wall at column 0."""

    strength: Float32Array  # non-negative, and 0 outside the tissue; comparable only between images of one breast
    tissue_mask: BoolArray
    crop: Box  # in cells


@dataclass(frozen=True, eq=False)
class _Peak:
    image_index: int  # in `Analysis.images`
    cell: tuple[int, int]
    strength: float  # as a fraction of the breast's maximum saliency


def mark_images(analysis: Analysis, marking_level: float | None = None) -> tuple[MarkedImage, ...]:
    """Return the overlay and marks for each image of `analysis`. `marking_level` overrides the model's level."""
    images = [prediction.image for prediction in analysis.images]
    saliencies = {
        index: saliency
        for index, prediction in enumerate(analysis.images)
        if (saliency := _compute_saliency(prediction))
    }
    level = get_marking_level(analysis, marking_level)
    colours: dict[int, ImageMap] = {}
    peaks: list[_Peak] = []
    for side in sorted(analysis.breasts, key=lambda side: -analysis.breasts[side].malignant):
        side_saliencies = {index: saliency for index, saliency in saliencies.items() if images[index].view.side is side}
        max_strength = max((float(saliency.strength.max()) for saliency in side_saliencies.values()), default=0) or 1
        intensity = _compute_peak_intensity(analysis.scores.get_site_score(side), level)
        for index, saliency in side_saliencies.items():
            colours[index] = _to_stored_map(images[index], saliency.strength / max_strength * intensity)
        if is_breast_marked(analysis, side, marking_level):
            side_peaks = [
                peak
                for index, saliency in side_saliencies.items()
                for peak in _find_peaks(index, saliency, max_strength)
            ]
            peaks += sorted(side_peaks, key=lambda peak: -peak.strength)

    marks: list[list[Mark]] = [[] for _ in images]
    for mark_number, peak in enumerate(peaks, 1):
        index = peak.image_index
        marks[index].append(_create_mark(mark_number, peak.cell, saliencies[index], images[index]))
    return tuple(
        MarkedImage(prediction, name, colours.get(index), tuple(marks[index]))
        for index, (prediction, name) in enumerate(zip(analysis.images, _generate_names(images), strict=True))
    )


def get_marking_level(analysis: Analysis, marking_level: float | None = None) -> float:
    """Return the minimum malignant score for marking a breast.

    This is the site's threshold if `analysis` has one, and otherwise `marking_level` or the model's own level.
    """
    if (threshold := analysis.scores.threshold) is not None:
        return threshold
    return analysis.model.marking_level if marking_level is None else marking_level


def is_breast_marked(analysis: Analysis, side: Side, marking_level: float | None = None) -> bool:
    """Return whether the score of `side` reaches the level that follows from `analysis` and `marking_level`."""
    return analysis.scores.get_site_score(side) >= get_marking_level(analysis, marking_level)


def _compute_saliency(prediction: ImagePrediction) -> _Saliency | None:
    """Return the saliency from the maps in `prediction`, or None if it has none.

    The heatmap shows regions that look suspicious, which on real images includes all dense tissue. The evidence shows
    regions that raised the score, but at a low resolution. If both exist, the heatmap is weighted by the evidence.
    """
    primary_map = prediction.heat or prediction.evidence
    if primary_map is None:
        return None
    image = prediction.image
    cells = _to_working_cells(image, primary_map)
    crop = _to_cell_coordinates(prediction.breast.on_working(image), image, cells.shape)
    tissue_mask = _compute_tissue_mask(image, crop, cells.shape)
    smoothed = _smooth_cells(cells, crop)
    background = max(float(np.median(smoothed[tissue_mask])), 0) if tissue_mask.any() else 0
    strength = np.maximum(smoothed - _RIPPLE_FACTOR * background, 0) * tissue_mask
    if prediction.heat and prediction.evidence:
        # The square root lets the finer heatmap decide between locations that have similar evidence.
        strength *= np.sqrt(_compute_excess_evidence(_to_working_cells(image, prediction.evidence), crop, tissue_mask))
    return _Saliency(np.asarray(strength, np.float32), tissue_mask, crop)


def _compute_excess_evidence(evidence: Float32Array, crop: Box, tissue_mask: BoolArray) -> Float32Array:
    """Return how far `evidence` exceeds that of normal tissue, which is often negative."""
    is_covered = tissue_mask & (evidence != 0)  # cells outside every network window have no evidence
    baseline = min(float(np.percentile(evidence[is_covered], BASELINE_PERCENTILE)), 0) if is_covered.any() else 0
    return np.maximum(_smooth_cells((evidence - np.float32(baseline)) * (evidence != 0), crop), 0)


def _smooth_cells(cells: Float32Array, crop: Box) -> Float32Array:
    """Blur `cells` with zero padding. Border values come from few patches, and would otherwise often be the maximum."""
    sigma_cells = SMOOTHING_FRACTION * np.sqrt(np.prod(crop.shape))
    return np.asarray(cv2.GaussianBlur(cells, (0, 0), sigma_cells, borderType=cv2.BORDER_CONSTANT), np.float32)


def _compute_tissue_mask(image: Mammogram, crop: Box, shape: tuple[int, ...]) -> BoolArray:
    """Return the largest connected non-air component in `crop`, which excludes burned-in labels."""
    rows, columns = (np.arange(count) + 0.5 for count in shape)
    crop_mask = np.outer((rows >= crop.top) & (rows < crop.bottom), (columns >= crop.left) & (columns < crop.right))
    height, width = image.pixels.shape
    centre_indices = np.ix_((rows * height / shape[0]).astype(int), (columns * width / shape[1]).astype(int))
    return find_largest_component(crop_mask & (image.pixels[centre_indices] > 0))


def _compute_peak_intensity(score: float, level: float) -> float:
    """Return the overlay intensity at a breast's maximum: 0 at a `score` of 0, faint below `level`, and 1 at 1."""
    if score < level:
        return 0.35 * (score / level) ** 2
    return 0.6 + 0.4 * score


def _find_peaks(image_index: int, saliency: _Saliency, max_strength: float) -> Iterator[_Peak]:
    """Yield the strongest local maxima whose rings do not overlap."""
    radius = _compute_ring_radius(saliency)
    strength = saliency.strength / max_strength
    kernel = np.ones((2 * round(radius / 2) + 1,) * 2, np.uint8)
    maxima = np.where(strength >= cv2.dilate(strength, kernel), strength, 0)
    rows, columns = np.ogrid[: maxima.shape[0], : maxima.shape[1]]
    for min_strength in MIN_PEAK_STRENGTHS:
        row, column = map(int, np.unravel_index(np.argmax(maxima), maxima.shape))
        if maxima[row, column] < min_strength:
            return
        yield _Peak(image_index, (row, column), float(maxima[row, column]))
        maxima[np.hypot(rows - row, columns - column) < 2 * radius] = 0


def _create_mark(mark_number: int, cell: tuple[int, int], saliency: _Saliency, image: Mammogram) -> Mark:
    centre = np.add(cell, 0.5)
    angles = np.linspace(0, 2 * np.pi, RING_VERTEX_COUNT, endpoint=False)
    ring = centre + _compute_ring_radius(saliency) * np.stack([np.sin(angles), np.cos(angles)], axis=1)
    cell_px = np.divide(image.placement.working_shape, saliency.strength.shape)
    stored_ring = image.placement.to_stored(ring * cell_px).clip(0, image.placement.stored_shape)
    row, column = image.placement.to_stored(centre[None] * cell_px)[0].tolist()
    closed_ring = np.concatenate([stored_ring, stored_ring[:1]])
    depth_fraction = compute_depth_fraction(centre, saliency.tissue_mask, cell_px, image.view.projection)
    return Mark(mark_number, depth_fraction, (row, column), closed_ring)


def _compute_ring_radius(saliency: _Saliency) -> float:
    """Return the radius in cells."""
    return float(np.sqrt(RING_AREA_FRACTION * np.prod(saliency.crop.shape) / np.pi))


def _to_working_cells(image: Mammogram, image_map: ImageMap) -> Float32Array:
    return np.ascontiguousarray(image.placement.to_working_orientation(image_map.cells), np.float32)


def _to_stored_map(image: Mammogram, working_cells: FloatArray) -> ImageMap:
    cells = np.ascontiguousarray(image.placement.to_stored_orientation(working_cells), np.float32)
    return ImageMap(cells, image.placement.stored_shape)


def _to_cell_coordinates(box: Box, image: Mammogram, shape: tuple[int, ...]) -> Box:
    row_scale, column_scale = np.divide(shape, image.placement.working_shape).tolist()
    return Box(box.top * row_scale, box.bottom * row_scale, box.left * column_scale, box.right * column_scale)


def _generate_names(images: Sequence[Mammogram]) -> Iterator[str]:
    view_counts = Counter(image.view for image in images)
    running_counts: Counter[str] = Counter()
    for image in images:
        running_counts[image.view] += 1
        yield f"{image.view} #{running_counts[image.view]}" if view_counts[image.view] > 1 else str(image.view)
