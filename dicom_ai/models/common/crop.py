"""Cropping the breast from a working image, and finding the centre of the network's input window."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from dicom_ai.arrays import Float32Array, UInt16Array
from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.exam import Exam, ExcludedObject, format_no_image_refusal
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.views import Projection, Side, View
from dicom_ai.models.common.config import CropGeometry
from dicom_ai.models.prediction import Box, Refusal


@dataclass(frozen=True, eq=False)
class Crop:
    """The breast, cropped from its working image."""

    view: View
    pixels: UInt16Array
    corner: tuple[int, int]  # (top, left) in the working image
    centre: tuple[int, int]  # (row, column) of the window's centre in the crop; may be negative

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self.pixels.shape[0], self.pixels.shape[1]

    @property
    def box(self) -> Box:
        """The crop's bounding box in the working image."""
        (top, left), (height, width) = self.corner, self.shape
        return Box(top, top + height, left, left + width)


@dataclass(frozen=True, eq=False)
class CroppedExam:
    """A preprocessed exam, with one crop for each of `exam.images`."""

    exam: Exam
    crops: tuple[Crop, ...]


@dataclass(frozen=True)
class BreastExtent:
    """The half-open bounding box of the breast mask in the working image."""

    top: int
    bottom: int
    left: int
    right: int
    front_column: int  # the mask's last column in the lower two thirds of the crop


def preprocess_exam(exam: Exam, geometry: CropGeometry) -> CroppedExam | Refusal:
    """Return `exam` cropped by `geometry`, or a refusal if none of its images shows a breast."""
    exam, crops = crop_exam(exam, geometry)
    return CroppedExam(exam, crops) if crops else Refusal(exam, format_no_image_refusal(exam.left_out))


def crop_exam(exam: Exam, geometry: CropGeometry) -> tuple[Exam, tuple[Crop, ...]]:
    """Return `exam` without the images that show no breast, and the crop by `geometry` of each remaining image."""
    return crop_images(exam, lambda _: geometry)


def crop_images(exam: Exam, get_geometry: Callable[[Mammogram], CropGeometry]) -> tuple[Exam, tuple[Crop, ...]]:
    """Crop `exam` as `crop_exam` does, with the geometry that `get_geometry` returns for each image."""
    images, crops, excluded = [], [], list(exam.left_out)
    for image in exam.images:
        try:
            crops.append(crop_breast(image.pixels, image.view, get_geometry(image)))
            images.append(image)
        except UnusableImageError as error:
            excluded.append(ExcludedObject(image.header, str(error), image.view, image.path))
    return replace(exam, images=tuple(images), left_out=tuple(excluded)), tuple(crops)


def crop_breast(image: UInt16Array, view: View, geometry: CropGeometry) -> Crop:
    """Return the crop of `image`, a working image of `view` in which the breast faces right."""
    extent = find_breast(image, geometry)
    top, bottom = _add_row_margin(extent.top, extent.bottom, len(image), geometry)
    pixels = image[top:bottom, extent.left : extent.right + geometry.crop_margin].copy()
    # The published code measures a right breast before mirroring it, which gives one column more.
    front_column = extent.front_column - extent.left + (view.side is Side.RIGHT)
    height, width = geometry.get_window_shape(view.projection)
    column = front_column - width // 2 - 1
    if view.projection is Projection.MLO:
        last_row = int(np.flatnonzero(pixels[:, -width:].any(axis=1))[-1])
        row = min(extent.bottom - 1 - top, last_row) - height // 2 - 1
    else:
        first_column = max(0, column - width // 2)
        row = _find_centre_row(pixels[:, first_column : first_column + width], height)
    return Crop(view, pixels, (top, extent.left), (row, column))


def find_breast(image: UInt16Array, geometry: CropGeometry) -> BreastExtent:
    """Return the extent of the largest component of `image` after erosion and dilation by `geometry.erosion`.

    Raises:
        UnusableImageError: No tissue is left after the erosion.
    """
    radius = geometry.erosion
    tissue = (image > 0).view(np.uint8)
    x, y, width, height = cv2.boundingRect(tissue)
    padded = np.pad(tissue[y : y + height, x : x + width], 1)
    # The 8-bit distance transform is several times faster than the float one, and is exact below 255.
    distance = cv2.distanceTransform(padded, cv2.DIST_L1, 3, dstType=cv2.CV_8U if radius < 255 else cv2.CV_32F)
    label_count, labels, stats, _ = cv2.connectedComponentsWithStats((distance > radius).view(np.uint8), connectivity=4)
    if label_count < 2:
        raise UnusableImageError("blank image: no breast was found in it")
    largest_label = 1 + int(np.argmax(stats[1:, cv2.CC_STAT_AREA]))
    left, top, width, height = (int(value) for value in stats[largest_label, :4])
    eroded = labels[top : top + height, left : left + width] == largest_label
    top, left = top + y - 1, left + x - 1

    # The dilation is not carried out. With an L1 distance, it extends a row's last pixel by the radius, less that
    # row's distance to the lower two thirds of the crop.
    crop_top, crop_bottom = _add_row_margin(top - radius, top + height + radius, len(image), geometry)
    row_distances = np.maximum(crop_top + (crop_bottom - crop_top) // 3 - np.arange(top, top + height), 0)
    last_columns = left + width - 1 - eroded[:, ::-1].argmax(axis=1) + radius - row_distances
    front_column = int(last_columns[row_distances <= radius].max())
    return BreastExtent(top - radius, top + height + radius, left - radius, left + width + radius, front_column)


def compute_mean_and_std(values: UInt16Array | Float32Array, pixel_count: int) -> tuple[float, float]:
    """Return the mean and standard deviation of `pixel_count` pixels, which are `values` and otherwise 0."""
    mean = cv2.sumElems(values)[0] / pixel_count
    return mean, max(max(cv2.norm(values, cv2.NORM_L2SQR) / pixel_count - mean**2, 0.0) ** 0.5, 1e-5)


def _add_row_margin(top: int, bottom: int, row_count: int, geometry: CropGeometry) -> tuple[int, int]:
    return max(top - geometry.crop_margin, 0), min(bottom + geometry.crop_margin, row_count)


def _find_centre_row(band: UInt16Array, height: int) -> int:
    """Return the centre row of the window with the most tissue. Ties go to the middle of `band`, then to the top."""
    middle = len(band) // 2
    if len(band) <= height:
        return middle
    cumulative_counts = np.concatenate([[0], np.cumsum(np.count_nonzero(band, axis=1))])
    tissue_counts = cumulative_counts[height:] - cumulative_counts[:-height]
    centres = np.flatnonzero(tissue_counts == tissue_counts.max()) + height // 2
    return int(centres[np.argmin(np.abs(centres - middle))])
