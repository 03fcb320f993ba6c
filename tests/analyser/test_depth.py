"""The depth of marks that a synthetic heatmap puts at known anatomical locations."""

import cv2
import numpy as np
import pytest

from dicom_ai.analyser.analysis import Analysis
from dicom_ai.analyser.depth import compute_depth_fraction
from dicom_ai.analyser.marks import Depth, mark_images
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.read import read_exam
from dicom_ai.mammogram.views import Projection, View
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.models.common.crop import crop_exam
from dicom_ai.models.method import Method
from dicom_ai.models.nyu.config import Geometry
from dicom_ai.models.prediction import Box, ImageMap, ImagePrediction, Prediction, Score
from dicom_ai.phantom.anatomy import GRID_PITCH_MM, draw_breast, draw_outline
from dicom_ai.phantom.scanner import StudyMetadata, build_dataset, build_identity_presentation
from dicom_ai.settings.reading import ReadingSettings
from tests.analyser.test_marks import make_gaussian_map
from tests.reports.analyses import MODEL

SQUARE_CELL = np.ones(2)


def draw_tissue_mask(projection, size, seed):
    generator = np.random.default_rng(seed)
    outline = draw_outline(projection, size, generator)
    return outline, draw_breast(outline, 0.4, generator)[1] > 0


@pytest.mark.parametrize("size", [0.6, 1, 1.3])
@pytest.mark.parametrize("seed", range(4))
def test_phantom_axilla_is_posterior_up_to_its_skin(size, seed):
    _, mask = draw_tissue_mask(Projection.MLO, size, seed)
    for row in range(0, round(40 / GRID_PITCH_MM), 4):
        skin_point = np.array([row, mask[row].sum()])
        assert compute_depth_fraction(skin_point, mask, SQUARE_CELL, Projection.MLO) < 1 / 3


@pytest.mark.parametrize("projection", Projection)
@pytest.mark.parametrize("size", [0.6, 1, 1.3])
@pytest.mark.parametrize("seed", range(4))
def test_depth_on_phantom_nipple_line_is_fraction_of_its_length(projection, size, seed):
    outline, mask = draw_tissue_mask(projection, size, seed)
    for anterior in 0.15, 0.5, 0.85:
        point = np.divide(outline.to_field_mm(0, anterior), GRID_PITCH_MM)
        assert compute_depth_fraction(point, mask, SQUARE_CELL, projection) == pytest.approx(anterior, abs=0.08)


def test_inframammary_fold_is_posterior_and_abdominal_wall_is_not_the_nipple():
    mask = np.zeros((300, 200), np.uint8)
    cv2.ellipse(mask, (0, 120), (50, 70), 0, 0, 360, 1, cv2.FILLED)
    mask[:120, :35] = mask[120:, :15] = 1
    fold_depth, nipple_depth = (
        compute_depth_fraction(np.array(point), mask > 0, SQUARE_CELL, Projection.MLO)
        for point in ((185, 12), (135, 47))
    )
    assert fold_depth < 1 / 3 and nipple_depth > 0.85


def test_depth_does_not_depend_on_cell_shape_or_margin_at_chest_wall():
    _, mask = draw_tissue_mask(Projection.MLO, 1, 0)
    expected = compute_depth_fraction(np.array([120, 90]), mask, SQUARE_CELL, Projection.MLO)
    coarse_mask = np.pad(mask[2::4], [(0, 0), (30, 0)])
    depth_fraction = compute_depth_fraction(np.array([30, 120]), coarse_mask, np.array([4, 1]), Projection.MLO)
    assert depth_fraction == pytest.approx(expected, abs=0.02)


# Model-labelled (row, distance from the chest wall edge) in pixels. The axilla is nearly as wide as this small breast.
REAL_LANDMARKS = [
    ((200, 730), Depth.POSTERIOR),  # the axilla, in front of the pectoral muscle
    ((600, 550), Depth.POSTERIOR),  # the pectoral muscle
    ((1400, 600), Depth.MIDDLE),  # the upper gland
    ((1750, 480), Depth.MIDDLE),  # the central gland
    ((1900, 780), Depth.ANTERIOR),  # behind the nipple
    ((2400, 130), Depth.POSTERIOR),  # above the inframammary fold
]


@pytest.mark.parametrize("view", [View.L_MLO, View.R_MLO])
def test_marks_on_real_mlo_have_depth_of_their_landmarks(shared, view):
    pixels = cv2.imread(str(shared / "exams" / "a" / f"{view}.png"), cv2.IMREAD_UNCHANGED)
    metadata = StudyMetadata("a", "NYU^Sample", "NYU-0", "NYU sample exam", manufacturer="")
    source = build_dataset(metadata, view, pixels, 0.07, build_identity_presentation(12))
    exam, (crop,) = crop_exam(read_exam(build_study([source]), NYU_INPUT_NEEDS, ReadingSettings()), Geometry())
    (image,), (top, left) = exam.images, crop.corner
    box = Box(top, top + crop.shape[0], left, left + crop.shape[1]).on_stored(image)

    def compute_mark_depth(row, column):
        heat = ImageMap.sampled(image, make_gaussian_map((row, column, 0.9), width=60), 16)
        breasts = {view.side: Score(malignant=0.9)}
        prediction = Prediction(exam, breasts, Method.PER_IMAGE, (ImagePrediction(image, box, heat),))
        (mark,) = mark_images(Analysis(prediction, MODEL.identity, "fp32"))[0].marks
        assert image.placement.to_working(np.array([mark.centre]))[0] == pytest.approx((row, column), abs=16)
        return mark.depth

    assert [(point, compute_mark_depth(*point)) for point, _ in REAL_LANDMARKS] == REAL_LANDMARKS
