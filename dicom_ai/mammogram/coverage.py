"""How much of the breast an image shows. Many tiles lack the PartialView attribute, so the pixels count too."""

import math

import numpy as np
from pydicom import Dataset

from dicom_ai.mammogram.headers.attributes import get_term
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.pixels.background import find_breast_mask, sample_pixels

# The longest contact between the breast and an edge of a whole view, relative to the breast's extent along that edge.
_MAX_ANTERIOR_CONTACT = 0.25  # the nipple touches the edge of a tightly cropped export
_MAX_TOP_OR_BOTTOM_CONTACT = 0.8  # the axilla and the abdominal wall cross these edges, but only near the chest wall
# Relative to the breast's height. A small breast's axilla spans most of its depth, but only large breasts are tiled.
_MAX_AXILLA_CONTACT = 0.4
_MIN_AREA_RATIO = 0.9  # allows for a difference in compression


def is_marked_partial(header: Dataset) -> bool:
    """Return whether `header` declares a partial view."""
    return get_term(header, "PartialView") == "YES"


def is_partial_view(image: Mammogram) -> bool:
    """Return whether `image` is marked as a partial view, or an edge other than the chest wall truncates its breast."""
    mask = find_breast_mask(sample_pixels(image.pixels))
    height, depth = np.count_nonzero(mask.any(axis=1)), np.count_nonzero(mask.any(axis=0))
    max_top_or_bottom_contact = max(_MAX_TOP_OR_BOTTOM_CONTACT * depth, _MAX_AXILLA_CONTACT * height)
    return bool(
        is_marked_partial(image.header)
        or mask[:, -1].sum() > _MAX_ANTERIOR_CONTACT * height
        or max(mask[0].sum(), mask[-1].sum()) > max_top_or_bottom_contact
    )


def covers_same_tissue(image: Mammogram, other: Mammogram) -> bool:
    """Return whether `image` shows all that `other`, an image of the same view, shows.

    Both must be whole views: an anterior tile has the outline of a whole breast, so it is recognizable only by its
    smaller area, or by the truncation of the image that it complements.
    """
    if is_partial_view(image) or is_partial_view(other):
        return False
    area_ratio = _count_breast_pixels(image) / _count_breast_pixels(other)
    if image.pitch_mm and other.pitch_mm:
        area_ratio *= math.prod(image.pitch_mm) / math.prod(other.pitch_mm)
    return area_ratio >= _MIN_AREA_RATIO


def _count_breast_pixels(image: Mammogram) -> float:
    """Return the estimated number of stored pixels in the breast of `image`."""
    return float(find_breast_mask(sample_pixels(image.pixels)).mean()) * math.prod(image.placement.stored_shape)
