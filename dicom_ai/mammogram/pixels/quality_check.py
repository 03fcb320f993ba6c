"""Checks that an image is suitable for the model. A failed check excludes the image, and a lesser issue adds a note.

Each pixel metric is a fraction or a ratio on a subsample of fixed size, so it does not depend on the resolution.
docs/input.md gives the failure rates on real mammograms.
"""

import cv2
import numpy as np
from pydicom import Dataset

from dicom_ai.arrays import BoolArray, UInt16Array
from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.headers.attributes import get_pitch_mm, get_term, get_text
from dicom_ai.mammogram.headers.descriptions import Procedure, find_study_procedures, get_informative_term
from dicom_ai.mammogram.headers.eligibility import (
    GREYSCALE_CAPTURE_CLASSES,
    is_synthetic,
    parse_side,
    parse_view,
    parse_view_from_description,
)
from dicom_ai.mammogram.image import Placement
from dicom_ai.mammogram.needs import InputNeeds
from dicom_ai.mammogram.pixels.background import find_breast_mask, sample_pixels
from dicom_ai.mammogram.pixels.decoding import get_stored_shape, is_lossy
from dicom_ai.mammogram.views import View

BLANK = "blank image: no breast was found in it"
NOT_BREAST = "much of what the model would see is not breast: the air could not be told from tissue"
NO_CONTRAST = "the tissue has no contrast, as under a window that does not fit the values"
BLACK_TISSUE = "much of the tissue is black, as under a window that does not fit the values"
NOISE = "the tissue looks like noise, as when its bytes or bits are not what the header says"
NO_CHEST_WALL = "no chest wall was found at the edge of the tissue"

_MAX_FEATURELESS_FRACTION = 0.3  # of the breast mask
_MIN_DETAIL = 0.15  # relative to the 90th percentile of the detail in bright tissue
_MAX_BLACK_FRACTION = 0.25
_MAX_MODAL_FRACTION = 0.4
_MIN_SPREAD = 0.02  # from the 10th to the 90th percentile, relative to the median
_MAX_ROUGHNESS = 0.3  # the difference between adjacent pixels, relative to their level; pure noise has 0.67
_MIN_CHEST_WALL_HEIGHT = 0.5  # relative to the breast's maximum height

# No detector is this small. A smaller field means that the image was downscaled without updating its pixel pitch.
MIN_FIELD_MM = 120


def check_working_image(pixels: UInt16Array) -> None:
    """Raise UnusableImageError, with the cause, if a score for the working image `pixels` would be meaningless."""
    sample = sample_pixels(pixels)
    breast = find_breast_mask(sample)
    if not breast.any():
        raise UnusableImageError(BLANK)
    if _compute_featureless_fraction(sample, breast) > _MAX_FEATURELESS_FRACTION:
        raise UnusableImageError(NOT_BREAST)
    if _compute_modal_fraction(sample[breast]) > _MAX_MODAL_FRACTION or _compute_spread(sample[breast]) < _MIN_SPREAD:
        raise UnusableImageError(NO_CONTRAST)
    if _compute_black_fraction(sample) > _MAX_BLACK_FRACTION:
        raise UnusableImageError(BLACK_TISSUE)
    if _compute_roughness(pixels) > _MAX_ROUGHNESS:
        raise UnusableImageError(NOISE)
    if _compute_chest_wall_height(breast) < _MIN_CHEST_WALL_HEIGHT:
        raise UnusableImageError(NO_CHEST_WALL)


def _compute_featureless_fraction(sample: UInt16Array, breast: BoolArray) -> float:
    """Return the fraction of the `breast` mask that is probably air.

    In each row of `sample`, the last pixel with detail is the skin line, so the pixels after it are air. If the image
    was mirrored by mistake, the air comes first, so dark pixels before the first detail count as air too.
    """
    chest_wall_index = breast.any(axis=0).argmax()  # the step from any padding before it is not detail
    sample, breast = sample[:, chest_wall_index:], breast[:, chest_wall_index:]
    smoothed = cv2.GaussianBlur(sample.astype(np.float32), (0, 0), 1.5)
    detail = np.abs(smoothed - cv2.GaussianBlur(smoothed, (0, 0), 3))
    is_bright = breast & (sample >= 0.5 * np.quantile(sample[breast], 0.98))
    has_detail = breast & (detail > _MIN_DETAIL * np.quantile(detail[is_bright], 0.9))
    after_last = ~np.logical_or.accumulate(has_detail[:, ::-1], axis=1)[:, ::-1]
    before_first = ~np.logical_or.accumulate(has_detail, axis=1)
    return float(np.mean((after_last | (before_first & ~is_bright))[breast]))


def _compute_modal_fraction(tissue: UInt16Array) -> float:
    """Return the fraction of `tissue` in its modal histogram bin.

    A bin is 0.2% of the median wide, because a saturated sigmoid window gives nearly equal values, not equal ones.
    """
    return float(np.bincount(tissue // (1 + int(np.median(tissue)) // 500)).max() / tissue.size)


def _compute_spread(tissue: UInt16Array) -> float:
    low, median, high = np.quantile(tissue, [0.1, 0.5, 0.9])
    return float((high - low) / median)


def _compute_black_fraction(sample: UInt16Array) -> float:
    """Return the black fraction of the breast in `sample`, after morphological closing joins its tissue fragments."""
    closed_mask = find_breast_mask(
        np.asarray(cv2.morphologyEx(sample, cv2.MORPH_CLOSE, np.ones((21, 21), np.uint8)), np.uint16)
    )
    return float(np.mean(sample[closed_mask] == 0))


def _compute_roughness(pixels: UInt16Array) -> float:
    rows = pixels[:: 1 + len(pixels) // 64].astype(np.float32)
    return float(np.abs(np.diff(rows)).sum() / np.maximum(rows.sum(), 1))


def _compute_chest_wall_height(breast: BoolArray) -> float:
    """Return the height of the first columns of `breast`, relative to its maximum height.

    The detector's edge cuts a breast at almost its full height. Other objects, such as specimens, taper.
    """
    heights = breast.sum(axis=0)[breast.any(axis=0)]
    return float(heights[: 1 + len(heights) // 20].mean() / heights.max())


def check_resolution(header: Dataset, input_spec: InputNeeds) -> None:
    """Raise UnusableImageError if the resolution in `header` is too low for `input_spec`."""
    length, pitch = max(get_stored_shape(header)), max(get_pitch_mm(header) or [0])
    if pitch > input_spec.coarsest_pitch_mm:
        raise UnusableImageError(
            f"too coarse: pixels of {pitch:.3g} mm; the model needs {input_spec.coarsest_pitch_mm:g}"
        )
    if length < input_spec.min_rows and length * pitch < MIN_FIELD_MM:
        raise UnusableImageError(
            f"too coarse: {length} pixels on the longer side; the model needs {input_spec.min_rows}"
        )


def get_domain_notes(header: Dataset, placement: Placement, input_spec: InputNeeds) -> list[str]:
    """Return a note for each way in which the image differs from the training data that `input_spec` describes.

    `placement` converts the pixel pitch in `header` to that of the working image.
    """
    notes = []
    manufacturer = get_text(header, "Manufacturer")
    if input_spec.trained_makers and not any(name in manufacturer.casefold() for name in input_spec.trained_makers):
        notes.append(
            f"The model was not trained on images from this manufacturer ({manufacturer[:64]})."
            if manufacturer
            else "The header names no manufacturer, so the device may be unlike those that the model was trained on."
        )
    if input_spec.trained_pitch_mm and (pitch := get_pitch_mm(header)):
        finest, coarsest = input_spec.trained_pitch_mm
        scale_factor = max(placement.stored_shape) / max(placement.working_shape)
        if out_of_range := [mm for mm in (round(mm * scale_factor, 3) for mm in pitch) if not finest <= mm <= coarsest]:
            notes.append(
                f"The model saw pixels of {out_of_range[0]:g} mm, but was trained on {finest:g} to {coarsest:g} mm."
            )
    if is_synthetic(header):
        notes.append("The image is synthetic 2D, computed from tomosynthesis, which may change the scores.")
    if _is_film(header):
        notes.append("The image was scanned from film, which may change the scores.")
    elif get_text(header, "SOPClassUID") in GREYSCALE_CAPTURE_CLASSES:
        notes.append("The image is a Secondary Capture, such as scanned film, which may change the scores.")
    if is_lossy(header):
        notes.append("The image was compressed with loss, which may change the scores.")
    return notes


def _is_film(header: Dataset) -> bool:
    return get_term(header, "DetectorType") == "FILM" or get_term(header, "ConversionType") == "DF"


def get_label_notes(header: Dataset, view: View) -> list[str]:
    """Return notes on the attributes of `header` that cast doubt on `view`, or that mark a partial view."""
    notes = []
    sides = parse_side(get_term(header, "Laterality")), parse_view_from_description(header).side
    if any(side not in (None, view.side) for side in sides):
        notes.append("The series is labelled with the other side. The image's own label was followed: check the side.")
    position = get_informative_term(header, "ViewPosition")
    if position and parse_view(position).projection is not view.projection:
        notes.append("ViewPosition differs from the view's code, which was followed.")
    if get_term(header, "PartialView") == "YES":
        notes.append("The image shows only part of the breast.")
    procedures = find_study_procedures(header)
    for procedure, name in ((Procedure.SPECIMEN, "specimen"), (Procedure.BIOPSY, "biopsy")):
        if procedure in procedures:
            notes.append(f"The study's description names a {name}. Check that the image is a screening view.")
    return notes
