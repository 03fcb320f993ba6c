"""The depth of a point in a breast, from 0 at the chest wall to 1 at the nipple. Does not import torch.

Depth is measured along the posterior nipple line, which runs from the nipple to the chest wall at a right angle. In an
MLO view the chest wall is the oblique pectoral muscle above that line, and the edge of the image below it.
"""

import numpy as np

from dicom_ai.arrays import BoolArray, Float64Array
from dicom_ai.mammogram.views import Projection

# The typical angle between the chest wall and the edge of the image. The pectoral muscle is not segmented.
CHEST_WALL_ANGLE_DEGREES = {Projection.CC: 0, Projection.MLO: 25}


def compute_depth_fraction(
    point: Float64Array, tissue_mask: BoolArray, cell_size: Float64Array, projection: Projection
) -> float:
    """Return the distance of `point` from the chest wall, as a fraction of the nipple's distance from it.

    A point on the pectoral muscle or in the axilla is behind the chest wall, and has a depth of 0.

    Args:
        point: The (row, column) in `tissue_mask`, in which the first cell spans 0 to 1.
        tissue_mask: The upright breast, with the chest wall on the left. It must not be empty.
        cell_size: The height and width of a cell of `tissue_mask`, in any one unit.
        projection: The projection of the image.
    """
    angle = np.radians(CHEST_WALL_ANGLE_DEGREES[projection])
    anterior_direction = np.array([np.sin(angle), np.cos(angle)])
    origin = np.array([0, tissue_mask.any(axis=0).argmax()])
    skin_points = (_find_skin_points(tissue_mask) - origin) * cell_size
    location = (point - origin) * cell_size

    nipple = _estimate_nipple(skin_points, anterior_direction)
    nipple_line_length = nipple[1] / np.cos(angle)
    depth_from_muscle = 1 - (nipple - location) @ anterior_direction / nipple_line_length
    depth_from_edge = location[1] / nipple[1]
    return float(np.clip(min(depth_from_muscle, depth_from_edge), 0, 1))


def _find_skin_points(tissue_mask: BoolArray) -> Float64Array:
    """Return the (row, column) of the anterior end of the tissue, for each row of `tissue_mask` that has any."""
    rows = np.flatnonzero(tissue_mask.any(axis=1))
    return np.column_stack([rows + 0.5, tissue_mask.shape[1] - tissue_mask[rows, ::-1].argmax(axis=1)])


def _estimate_nipple(skin_points: Float64Array, anterior_direction: Float64Array) -> Float64Array:
    """Return the one of `skin_points` that is furthest along `anterior_direction`.

    Only the wider half of the rows are candidates, since the abdominal wall below a small breast can be further.
    """
    candidates = skin_points[skin_points[:, 1] >= np.median(skin_points[:, 1])]
    return np.asarray(candidates[np.argmax(candidates @ anterior_direction)])
