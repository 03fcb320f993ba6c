from dataclasses import replace

import cv2
import numpy as np
import pytest
from pydicom import Dataset

from dicom_ai.analyser.analysis import Analysis
from dicom_ai.analyser.marks import Depth, mark_images
from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.image import Mammogram, Placement
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.method import Method
from dicom_ai.models.prediction import Box, ImageMap, ImagePrediction, Prediction, Score
from tests.reports.analyses import CALIBRATED_MODEL, MODEL, analyse_images, create_phantom, replace_scores
from tests.reports.real_exams import load_real_exam

UPRIGHT = Placement((1000, 800), (1000, 800))
CROP = Box(100, 900, 0, 600)


def make_gaussian_map(*peaks, background=0.0, width=30):
    """Return a map function with a Gaussian at each (row, column, height) in `peaks`, in working coordinates."""

    def sample_values(rows, columns):
        gaussians = (
            height * np.exp(-((np.hypot(rows[:, None] - y, columns - x) / width) ** 2)) for y, x, height in peaks
        )
        return background + sum(gaussians, np.zeros((len(rows), len(columns))))

    return sample_values


def mark_single_image(placement=UPRIGHT, air=None, **maps):
    """Return the marked image of a left breast that scores 0.9. Its crop is all tissue, except the slice `air`."""
    pixels = np.ones(placement.working_shape, np.uint16)
    if air:
        pixels[air] = 0
    image = Mammogram(Dataset(), View.L_CC, pixels, placement, pixels.astype(np.uint8), "", "")
    sampled = {name: ImageMap.sampled(image, values_at, 4) for name, values_at in maps.items()}
    images = (ImagePrediction(image, CROP.on_stored(image), **sampled),)
    prediction = Prediction(Exam("1", Dataset(), (image,)), {Side.LEFT: Score(malignant=0.9)}, Method.PER_IMAGE, images)
    return mark_images(Analysis(prediction, MODEL.identity, "fp32"))[0]


def assert_marks_at(image, *expected_centres):
    assert len(image.marks) == len(expected_centres)
    for mark, expected_centre in zip(image.marks, expected_centres, strict=True):
        assert mark.centre == pytest.approx(expected_centre, abs=8)


@pytest.mark.parametrize("map_name", ["heat", "evidence"])
def test_single_map_is_marked_at_two_strongest_peaks(map_name):
    image = mark_single_image(**{map_name: make_gaussian_map((300, 100, 0.8), (700, 500, 0.9), (500, 300, 0.75))})
    assert_marks_at(image, (700, 500), (300, 100))
    assert [(mark.number, mark.depth) for mark in image.marks] == [(1, Depth.ANTERIOR), (2, Depth.POSTERIOR)]


def test_heatmap_maximum_is_not_marked_when_evidence_is_negative():
    heat = make_gaussian_map((300, 100, 0.9), (600, 300, 0.5))
    evidence = make_gaussian_map((300, 100, -2), (620, 320, 1), (200, 450, 3), background=-0.01, width=90)
    image = mark_single_image(heat=heat, evidence=evidence)
    assert_marks_at(image, (600, 300))
    assert image.marks[0].depth is Depth.MIDDLE
    assert image.colour.pixels()[300, 100] == 0


def test_second_mark_is_omitted_for_weak_peak_or_slope_of_broad_peak():
    assert_marks_at(mark_single_image(heat=make_gaussian_map((300, 100, 0.9), (700, 500, 0.4))), (300, 100))
    assert_marks_at(mark_single_image(heat=make_gaussian_map((500, 300, 0.9), width=300)), (500, 300))


@pytest.mark.parametrize(
    "maps",
    [{}, {"heat": make_gaussian_map(background=0.6)}, {"evidence": make_gaussian_map((300, 100, 0.5), background=-1)}],
)
def test_image_has_no_marks_when_map_has_no_peak(maps):
    image = mark_single_image(**maps)
    assert image.marks == ()
    assert not image.colour.cells.any() if maps else image.colour is None


def test_air_and_burned_in_label_are_not_marked():
    heat = make_gaussian_map((300, 100, 0.5), (500, 430, 0.9), (700, 560, 0.9))
    assert_marks_at(mark_single_image(air=np.s_[:, 300:520], heat=heat), (300, 100))


def test_ring_is_clipped_to_image_at_chest_wall():
    [mark] = mark_single_image(heat=make_gaussian_map((500, 0, 0.9))).marks
    assert mark.ring.min() == 0 and mark.centre == pytest.approx((500, 0), abs=20)


@pytest.mark.parametrize("seed", range(24))
def test_mark_and_colour_are_at_stored_coordinates_of_peak(seed):
    """The expected location comes from rotating and resizing an image, independently of the point transform."""
    generator = np.random.default_rng(seed)
    transposed, rows_flipped, columns_flipped = (bool(seed >> bit & 1) for bit in range(3))
    working = tuple(generator.integers([1000, 700], [1300, 900]))
    stored_size = tuple(np.rint(np.multiply(working, scale := generator.uniform(1, 1.7))).astype(int))
    placement = Placement(
        stored_size[::-1] if transposed else stored_size, working, transposed, rows_flipped, columns_flipped
    )
    row, column = generator.integers([200, 80], [800, 520])
    dot = cv2.circle(np.zeros(working, np.uint8), (int(column), int(row)), 5, 1, cv2.FILLED)
    expected = np.argwhere(placement.to_stored_orientation(cv2.resize(dot, stored_size[::-1]))).mean(axis=0)

    image = mark_single_image(placement, heat=make_gaussian_map((row, column, 0.8)))
    [mark] = image.marks
    assert mark.centre == pytest.approx(expected, abs=4 * scale)
    assert mark.ring[:-1].mean(axis=0) == pytest.approx(expected, abs=4 * scale)
    assert np.argwhere(image.colour.pixels() > 0.5).mean(axis=0) == pytest.approx(expected, abs=4 * scale)
    assert mark.depth is list(Depth)[column // 200] or min(column % 200, -column % 200) < 4


def get_mark_numbers(analysis, level=None):
    return [[mark.number for mark in image.marks] for image in mark_images(analysis, level)]


def test_marks_use_threshold_or_else_marking_level():
    calibrated = analyse_images(create_phantom().datasets, model=CALIBRATED_MODEL)  # with the same heat in every image
    uncalibrated = replace(calibrated, calibration=None)
    assert [len(mark_numbers) for mark_numbers in get_mark_numbers(replace_scores(uncalibrated, 0.1, 0.0999))] == [
        1,
        0,
        1,
        0,
    ]
    assert [len(mark_numbers) for mark_numbers in get_mark_numbers(replace_scores(uncalibrated, 0.3, 0.5), 0.5)] == [
        0,
        1,
        0,
        1,
    ]
    assert [len(mark_numbers) for mark_numbers in get_mark_numbers(replace_scores(calibrated, 0.39, 0.4), 0.01)] == [
        0,
        1,
        0,
        1,
    ]
    left_cc, right_cc, left_mlo, right_mlo = get_mark_numbers(replace_scores(uncalibrated, 0.2, 0.6))
    assert (sorted(right_cc + right_mlo), sorted(left_cc + left_mlo)) == ([1, 2], [3, 4])


def test_colour_intensity_increases_with_breast_score():
    analysis = analyse_images(create_phantom().datasets[:1])
    peaks = [
        mark_images(replace_scores(analysis, score))[0].colour.cells.max() for score in (0, 0.02, 0.09, 0.1, 0.5, 1)
    ]
    assert (np.diff(peaks) > 0).all()
    assert (peaks[0], peaks[-1]) == (0, pytest.approx(1)) and peaks[1] < 0.02


@pytest.mark.parametrize(("exam_index", "side"), [(0, None), (1, Side.RIGHT), (2, Side.LEFT), (3, Side.LEFT)])
def test_real_heatmaps_mark_small_area_of_high_scoring_breast_only(shared, exam_index, side):
    _, analysis = load_real_exam(shared, exam_index)
    for image in mark_images(analysis):
        assert image.prediction.heat.cells.max() > 0.3
        assert len(image.marks) in ((1, 2) if image.image.view.side is side else (0,))
        marked_area = sum(cv2.contourArea(mark.ring.astype(np.float32)) for mark in image.marks)
        assert marked_area < 0.05 * np.prod(image.prediction.breast.shape)
        if analysis.breasts[image.image.view.side].malignant <= 0.01:
            assert image.colour.cells.max() < 0.01
