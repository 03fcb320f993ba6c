"""NYU's four sample exams with the real NYU2's patch grids and published scores, from ../shared.

Only two of the images are available. Each other one is a half ellipse of noise with the size of the real crop.
"""

import json
from dataclasses import replace

import cv2
import numpy as np

from dicom_ai.analyser.analysis import Analysis
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.read import read_exam
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.models.common.crop import crop_exam
from dicom_ai.models.common.maps import PatchGrid
from dicom_ai.models.manifest import ModelRef, Origin
from dicom_ai.models.method import Method
from dicom_ai.models.nyu.config import Geometry
from dicom_ai.models.nyu.model import create_image_prediction
from dicom_ai.models.prediction import Prediction, Score
from dicom_ai.phantom.scanner import StudyMetadata, build_dataset, build_identity_presentation
from dicom_ai.settings.reading import ReadingSettings

NYU2 = ModelRef("nyu2", "ab" * 32, "ab" * 32, Origin.NYU, 0.1)
GEOMETRY = Geometry()


def load_real_exam(shared, exam_index):
    """Return the source images of exam `exam_index` and their analysis, which has heatmaps but no evidence maps."""
    grid_arrays = np.load(shared / "nyu" / "real_grids.npz")
    metadata = StudyMetadata(
        f"NYU {exam_index}", f"NYU^Sample{exam_index}", f"NYU-{exam_index}", "NYU sample exam", manufacturer=""
    )
    sources, grids = [], []
    for view in View:
        name = f"{exam_index}_{view.name}"
        rows, columns, probabilities = (grid_arrays[f"{name}/{part}"] for part in ("rows", "columns", "probabilities"))
        grids.append(PatchGrid(rows, columns, GEOMETRY.patch, probabilities))
        path = shared / "exams" / f"nyu_{name}.png"
        pixels = (
            cv2.imread(str(path), cv2.IMREAD_UNCHANGED) if path.exists() else _create_synthetic_breast(view, grids[-1])
        )
        sources.append(build_dataset(metadata, view, pixels, 0.07, build_identity_presentation(16)))
    exam, crops = crop_exam(read_exam(build_study(sources), NYU_INPUT_NEEDS, ReadingSettings()), GEOMETRY)
    for crop, grid in zip(crops, grids, strict=True):
        assert np.allclose(crop.shape, _get_crop_shape(grid), rtol=0.01)
    images = tuple(
        replace(create_image_prediction(*arguments, []), evidence=None)
        for arguments in zip(exam.images, crops, grids, strict=True)
    )
    published = json.loads((shared / "nyu" / "published.json").read_text())
    scores = dict(zip(published["columns"], published["nyu2"][exam_index], strict=True))
    breasts = {
        side: Score(malignant=scores[f"{side.name.lower()}_malignant"], benign=scores[f"{side.name.lower()}_benign"])
        for side in Side
    }
    return sources, Analysis(Prediction(exam, breasts, Method.FOUR_VIEW, images), NYU2, "fp32")


def _get_crop_shape(grid):
    return grid.rows[-1] + grid.patch_size, grid.columns[-1] + grid.patch_size


def _create_synthetic_breast(view, grid):
    height, width = _get_crop_shape(grid)
    margin = GEOMETRY.crop_margin
    pixels = np.zeros((height + 100, width + 300), np.uint16)
    axes = int(width - margin), int(height // 2 - margin)
    cv2.ellipse(pixels, (0, int(50 + height // 2)), axes, 0, 0, 360, 1, cv2.FILLED)
    noise = np.random.default_rng(list(View).index(view)).integers(15_000, 45_000, (60, 40), np.uint16)
    pixels *= cv2.resize(noise, pixels.shape[::-1])
    return pixels if view.side is Side.LEFT else np.ascontiguousarray(pixels[:, ::-1])
