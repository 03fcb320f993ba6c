"""A real exam for demonstrating any model: NYU's sample exam 1, which has a cancer in the right breast."""

import logging
from pathlib import Path

from pydicom import Dataset

from dicom_ai.mammogram.views import View
from dicom_ai.models.download import MissingFileError, read_sample_image
from dicom_ai.models.nyu.published import REPOSITORY, get_sample_path
from dicom_ai.phantom.scanner import StudyMetadata, build_dataset, build_identity_presentation

SAMPLE_NAME = "nyu_sample_1"
_EXAM_INDEX = 1
_BITS = 16
_PIXEL_SPACING_MM = 0.07  # nominal, since DICOM requires a spacing and NYU's PNG files have none

log = logging.getLogger(__name__)


def load_sample_study(directory: Path | None) -> tuple[Dataset, ...]:
    """Return the exam as DICOM images with unchanged pixel values, read from `directory` or downloaded.

    A view that is unavailable is skipped with a warning.
    """
    metadata = StudyMetadata(
        f"NYU {_EXAM_INDEX}", f"NYU^Sample{_EXAM_INDEX}", f"NYU-{_EXAM_INDEX}", "NYU sample exam", manufacturer=""
    )
    images, missing = [], []
    for view in View:
        try:
            pixels = read_sample_image(REPOSITORY, get_sample_path(_EXAM_INDEX, view), directory)
            images.append(build_dataset(metadata, view, pixels, _PIXEL_SPACING_MM, build_identity_presentation(_BITS)))
        except MissingFileError as error:
            missing.append((view, error))
    if not images:
        raise missing[0][1]
    for view, cause in missing:
        log.warning("Continuing without the %s view. %s", view, cause)
    return tuple(images)
