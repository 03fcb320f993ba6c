"""Detection of an image's background: the air around the breast, display shutters and unexposed borders.

Most measurements use a subsample of the image, from `sample_pixels`. A `sample` parameter holds its grey levels.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from dicom_ai.arrays import BoolArray, StoredPixelArray, UInt8Array, UInt16Array
from dicom_ai.mammogram.headers.attributes import get_numbers, get_text_values

_SAMPLE_SIZE = 256
_SKIN_MARGIN = 0.03  # as a fraction of the longer side; faint skin can extend this far beyond definite tissue
_TISSUE_THRESHOLD = 0.1  # as a fraction of the range from the darkest level to the brightest
_VISIBILITY_THRESHOLD = 0.02  # as a fraction of the brightest level
_FIT_ITERATIONS = 4
_MAX_FIT_RESIDUAL = 0.2  # relative to the air's standard deviation; dark tissue fits a smooth surface worse
MIN_AIR_FRACTION = 0.02  # of the image area

_MIN_OPENING_FRACTION = 0.25  # a shutter with a smaller opening is a placeholder, or belongs to another image
_WHITE_THRESHOLD = 0.9  # as a fraction of the range from the darkest level to the brightest
_MIN_BORDER_LINES = 2  # in rows or columns of the subsample; the crop removes a thinner border anyway
_EDGE_LINES = 3  # in rows or columns of the subsample: the maximum width of the edge of a collimator's shadow
_MIN_LINE_FRACTION = 0.95  # of a row or column; scratches and labels may cover the rest of a band or a margin
_MIN_BLACK_OUTLINE_FRACTION = 0.7  # of the outline of a label or another opaque object
_MAX_OBJECT_FRACTION = 0.25  # of the image area; a larger white region may be a negative's air inside a black frame
_SHUTTER_EDGES = ("UpperHorizontal", "LowerHorizontal", "LeftVertical", "RightVertical")


@dataclass(frozen=True)
class AirLevel:
    """The grey level of the air."""

    level: int
    ceiling: int  # the upper bound of the noise; equal to `level` if there is no noise


def sample_pixels[Pixel: np.generic](pixels: NDArray[Pixel]) -> NDArray[Pixel]:
    """Return every nth row and column of `pixels`. Averaging would hide the noise and blur padding into tissue."""
    step = get_sample_step(pixels)
    return np.ascontiguousarray(pixels[step // 2 :: step, step // 2 :: step])


def get_sample_step(pixels: NDArray[np.generic]) -> int:
    """Return the stride that `sample_pixels` uses for `pixels`."""
    return max(1, max(pixels.shape) // _SAMPLE_SIZE)


def find_breast_mask(sample: UInt16Array) -> BoolArray:
    """Return the largest tissue region in `sample`, whose air is 0. Burned-in labels and thin lines are excluded."""
    tissue = cv2.morphologyEx((sample != 0).view(np.uint8), cv2.MORPH_OPEN, np.ones((7, 7), np.uint8))
    return find_largest_component(tissue > 0)


def find_largest_component(mask: BoolArray) -> BoolArray:
    """Return the largest connected component of `mask`, or `mask` itself if it is empty."""
    count, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    if count < 2:
        return mask
    return np.asarray(labels == 1 + np.argmax(statistics[1:, cv2.CC_STAT_AREA]))


def is_negative(sample: UInt16Array, padding: BoolArray) -> bool:
    """Return whether the corners of `sample`, where the air is, are white. `padding` pixels count as black.

    White corners must outnumber black ones, because muscle can make the two corners at the chest wall white. Labels
    and unexposed film are white too, and are not counted.
    """
    if padding.all():
        return False
    dark_level, bright_level = np.quantile(sample[~padding], [0.005, 0.995])
    tolerance = _TISSUE_THRESHOLD * (bright_level - dark_level)
    white, black = (sample > bright_level - tolerance) & ~padding, (sample < dark_level + tolerance) | padding
    rows, columns = (slice(size // 25, size // 10) for size in sample.shape)  # inset, to skip an unexposed border

    def count_corners(mask: BoolArray) -> int:
        """Return how many corners are mostly inside `mask`. Each flip moves another corner to the top left."""
        flips = mask, np.flipud(mask), np.fliplr(mask), np.flip(mask)
        return sum(float(flipped[rows, columns].mean()) > 0.75 for flipped in flips)

    min_corner_count = max(2, count_corners(black) + 1)
    return count_corners(white) >= min_corner_count and (
        count_corners(_remove_opaque_objects(white, black)) >= min_corner_count
    )


def _remove_opaque_objects(white: BoolArray, black: BoolArray) -> BoolArray:
    """Return `white` without the small components whose surroundings are mostly `black`, such as labels.

    The white air of a negative image borders on skin, which is grey.
    """
    inner, outer = (
        cv2.dilate(white.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8))
        for radius in (_EDGE_LINES, _EDGE_LINES + 1)
    )
    count, components, statistics, _ = cv2.connectedComponentsWithStats(outer)
    labels = np.asarray(components, np.int32)
    outline = outer > inner
    outline_lengths, black_lengths = (np.bincount(labels[mask], minlength=count) for mask in (outline, outline & black))
    is_small = statistics[:, cv2.CC_STAT_AREA] < _MAX_OBJECT_FRACTION * white.size
    is_opaque = is_small & (black_lengths > _MIN_BLACK_OUTLINE_FRACTION * outline_lengths)
    return np.asarray(white & ~is_opaque[labels])


def measure_air(sample: UInt16Array, padding: BoolArray) -> AirLevel | None:
    """Return the level of the dark region of `sample` that is far from all tissue.

    Return None if there is no such region, or if the scanner has already set the air to `padding` or to 0.
    """
    blank = _find_blank_mask(sample, padding)
    if blank.all():
        return None
    smoothed = _apply_median_filter(sample)
    if np.ptp(np.quantile(smoothed, [0.01, 0.995])) < 3 * np.median(cv2.absdiff(sample, smoothed)):
        return AirLevel(0, 2**16 - 1)  # the image contains only noise

    air_mask, tissue_threshold, bright_level = _find_air_mask(smoothed, blank)
    if air_mask.mean() < MIN_AIR_FRACTION:
        return None
    level, ceiling = _estimate_level_and_ceiling(sample[air_mask], smoothed[air_mask])

    # If the scanner masked the air, the remaining dark pixels are tissue, unless they are too faint to be visible.
    # A mask follows the skin line, unlike a collimator's shadow or the padding around a film.
    collimated = blank.all(axis=0, keepdims=True) | blank.all(axis=1, keepdims=True)
    is_air_masked = np.mean(blank & ~collimated) >= MIN_AIR_FRACTION
    max_ceiling = _VISIBILITY_THRESHOLD * bright_level if is_air_masked else tissue_threshold
    if is_air_masked and level > max_ceiling:
        return None
    return AirLevel(level, max(level, int(min(ceiling, max_ceiling))))


def estimate_air_gradient(sample: UInt16Array, padding: BoolArray) -> UInt16Array | None:
    """Return the air level above its minimum at each pixel of `sample`, or None unless it varies visibly and smoothly.

    A quadratic surface is fitted to the darkest air, ignoring `padding`. Subtracting it reveals more of the air, so the
    fit is iterated.
    """
    blank, smoothed = _find_blank_mask(sample, padding), _apply_median_filter(sample)
    y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in sample.shape), indexing="ij")
    terms = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=-1)
    surface = np.zeros(sample.shape)
    for _ in range(_FIT_ITERATIONS):
        air_mask, _, bright_level = _find_air_mask((smoothed - surface).astype(np.float32), blank)
        if (
            air_mask.mean() < MIN_AIR_FRACTION
            or np.ptp(np.quantile(smoothed[air_mask], [0.01, 0.99])) < _VISIBILITY_THRESHOLD * bright_level
        ):
            return None
        surface = terms @ np.linalg.lstsq(terms[air_mask], smoothed[air_mask])[0]
    if np.std((smoothed - surface)[air_mask]) > _MAX_FIT_RESIDUAL * np.std(smoothed[air_mask]):
        return None
    # Limit the extrapolation under the tissue.
    surface = surface.clip(surface[air_mask].min(), smoothed[air_mask].max() + _TISSUE_THRESHOLD * bright_level)
    return np.asarray(np.rint(surface - surface.min()), np.uint16)


def _find_blank_mask(sample: UInt16Array, padding: BoolArray) -> BoolArray:
    return np.asarray(padding | (cv2.morphologyEx(sample, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8)) == 0))


def _find_field(background: BoolArray) -> tuple[slice, slice]:
    """Return the rows and columns that remain without the margins that are almost entirely `background`."""
    top, bottom, left, right = map(_count_leading_rows, _get_edge_aligned_views(background))
    return slice(top, len(background) - bottom), slice(left, background.shape[1] - right)


def _apply_median_filter(sample: UInt16Array) -> UInt16Array:
    return np.asarray(cv2.medianBlur(sample, 5), np.uint16)


def _find_air_mask(smoothed: NDArray[np.uint16 | np.float32], blank: BoolArray) -> tuple[BoolArray, float, float]:
    """Return the mask of pixels far from tissue, the threshold for definite tissue, and the brightest tissue level."""
    kernel = np.ones((2 * round(_SKIN_MARGIN * max(smoothed.shape)) + 1,) * 2, np.uint8)
    dark_level = np.quantile(smoothed[~blank], 0.01)
    bright_level = float(cv2.erode(np.where(blank, 0, smoothed), kernel).max())  # erosion ignores labels and markers
    tissue_threshold = float(dark_level + _TISSUE_THRESHOLD * (bright_level - dark_level))
    air_mask = (cv2.dilate(((smoothed > tissue_threshold) & ~blank).view(np.uint8), kernel) == 0) & ~blank
    return air_mask, tissue_threshold, bright_level


def _estimate_level_and_ceiling(air: UInt16Array, smoothed: UInt16Array) -> tuple[int, float]:
    """Return the median of `air` and its noise ceiling, which is 4.5 standard deviations higher for Gaussian noise."""
    level, upper_level = np.quantile(air, [0.5, 0.9], method="nearest").tolist()
    specks = air[(air > level) & (smoothed <= level)]
    if upper_level == level and specks.size > 0.005 * air.size:  # the noise is smaller than one grey level
        upper_level = np.median(specks)
    return int(level), level + 3.5 * (upper_level - level)


def remove_specks(pixels: UInt16Array) -> None:
    """Zero, in place, the isolated noise pixels in `pixels` that exceeded the air's ceiling."""
    pixels *= cv2.morphologyEx((pixels > 0).view(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8)).view(np.uint8)


def find_shutter_mask(header: Dataset, shape: tuple[int, ...]) -> BoolArray | None:
    """Return a mask of size `shape` of the pixels that the shutters in `header` hide (PS3.3 C.7.6.11), or None."""
    openings = [
        _draw_shutter_opening(header, shutter_shape.upper(), shape)
        for shutter_shape in get_text_values(header, "ShutterShape")
    ]
    masks = [
        opening == 0
        for opening in openings
        if opening is not None and sample_pixels(opening).mean() >= _MIN_OPENING_FRACTION
    ]
    combined_mask: BoolArray = np.logical_or.reduce(masks)
    return combined_mask if combined_mask.any() else None


def find_unexposed_mask(levels: UInt16Array, codes: StoredPixelArray, shutter: BoolArray | None) -> BoolArray | None:
    """Return the union of `shutter` and the white border of `codes`, or None if there is neither.

    `levels` is the lookup table from codes to grey levels.
    """
    border = _find_white_border(levels, codes)
    if border is None or shutter is None:
        return shutter if border is None else border
    return border | shutter


def sample_exposed_region(codes: StoredPixelArray, hidden: BoolArray | None) -> StoredPixelArray:
    """Return the subsample of `codes`, without the rows and columns that are entirely inside the `hidden` mask."""
    if hidden is None or sample_pixels(hidden).all():
        return sample_pixels(codes)
    return sample_pixels(codes)[np.ix_(~sample_pixels(hidden).all(axis=1), ~sample_pixels(hidden).all(axis=0))]


def _find_white_border(levels: UInt16Array, codes: StoredPixelArray) -> BoolArray | None:
    """Return the mask of the white bands along the edges of `codes`, with any dark margin outside them, or None.

    A band has a straight inner edge, unlike a bright breast or the white air of a negative image.
    """
    sample, step = levels[sample_pixels(codes)], get_sample_step(codes)
    dark_level, bright_level = np.quantile(sample, [0.005, 0.995])
    is_white = levels > dark_level + _WHITE_THRESHOLD * (bright_level - dark_level)
    rows, columns = _find_field(sample < dark_level + _TISSUE_THRESHOLD * (bright_level - dark_level))
    white = is_white[sample_pixels(codes)[rows, columns]]
    if not white.size:
        return None
    top, bottom, left, right = line_counts = [_measure_band(view) for view in _get_edge_aligned_views(white)]
    inside = white[top : len(white) - bottom, left : white.shape[1] - right]
    if min(inside.shape) <= _EDGE_LINES:
        return None

    border = np.zeros(codes.shape, bool)
    margins = rows.start, len(sample) - rows.stop, columns.start, sample.shape[1] - columns.stop
    spans = columns, columns, rows, rows
    edges = zip(line_counts, margins, spans, *map(_get_edge_aligned_views, (inside, codes, border)), strict=True)
    for line_count, margin, span, inside_from_edge, codes_from_edge, border_from_edge in edges:
        if line_count and inside_from_edge[_EDGE_LINES].mean() < 0.25:
            # Locate the inner edge at full resolution.
            lines = codes_from_edge[: (margin + line_count + 2) * step, step // 2 :: step][:, span]
            border_from_edge[: _measure_band(is_white[lines], (margin + _EDGE_LINES) * step)] = True
    return border if border.any() else None


def _measure_band(white: NDArray[np.generic], max_offset: int = _EDGE_LINES) -> int:
    """Return the index after the first band of rows that are set in `white`, or 0 if none starts by `max_offset`."""
    offset = int(np.argmax(white[: max_offset + 1].mean(axis=1) > _MIN_LINE_FRACTION))
    row_count = _count_leading_rows(white[offset:])
    return offset + row_count if row_count >= _MIN_BORDER_LINES else 0


def _draw_shutter_opening(header: Dataset, kind: str, shape: tuple[int, ...]) -> UInt8Array | None:
    """Return an array that is 1 inside the shutter, or None if `header` lacks its geometry, which is 1-based."""

    def get_integers(*keywords: str) -> list[int]:
        return [
            round(np.clip(value, -30_000, 30_000)) for keyword in keywords for value in get_numbers(header, keyword)
        ]

    opening = np.zeros(shape, np.uint8)
    if kind == "RECTANGULAR" and len(edges := get_integers(*(f"Shutter{edge}Edge" for edge in _SHUTTER_EDGES))) == 4:
        top, bottom, left, right = edges
        cv2.rectangle(opening, (left - 1, top - 1), (right - 1, bottom - 1), 1, cv2.FILLED)
    elif kind == "CIRCULAR" and len(circle := get_integers("CenterOfCircularShutter", "RadiusOfCircularShutter")) == 3:
        row, column, radius = circle
        cv2.circle(opening, (column - 1, row - 1), abs(radius), 1, cv2.FILLED)
    elif kind == "POLYGONAL" and len(vertices := get_integers("VerticesOfThePolygonalShutter")) in range(6, 2000, 2):
        columns_and_rows = np.array(vertices, np.int32).reshape(-1, 2)[:, ::-1] - 1
        cv2.fillPoly(opening, [columns_and_rows], 1)
    else:
        return None
    return opening


def _get_edge_aligned_views(pixels: NDArray[np.generic]) -> tuple[NDArray[np.generic], ...]:
    """Return four NumPy views of `pixels`, whose first rows are its top, bottom, left and right edges."""
    return pixels, pixels[::-1], pixels.T, pixels.T[::-1]


def _count_leading_rows(mask: NDArray[np.generic]) -> int:
    """Return the number of consecutive rows at the start of `mask` that are almost entirely set."""
    return int(np.logical_and.accumulate(mask.mean(axis=1) > _MIN_LINE_FRACTION).sum())
