import random

import cv2
import numpy as np
import pytest

from dicom_ai.mammogram.views import View
from dicom_ai.models.common.crop import Crop
from dicom_ai.models.common.maps import PatchGrid
from dicom_ai.models.common.window_input import extract_window
from dicom_ai.models.common.windows import select_window
from dicom_ai.models.nyu.config import Geometry
from dicom_ai.models.nyu.engine import sample_windows
from dicom_ai.models.nyu.heatmaps import compute_patch_starts

GEOMETRY = Geometry(cc_window=(167, 121), mlo_window=(186, 109), patch=32, stride=9, jitter=8)


def create_random_crop(generator, view):
    shape = generator.integers(32, 260, 2)
    centre = tuple(generator.integers(-50, shape).tolist())
    crop = Crop(view, generator.integers(0, 4096, shape).astype(np.uint16), (0, 0), centre)
    rows, columns = (compute_patch_starts(length, GEOMETRY, random.Random(0)) for length in crop.shape)
    return crop, PatchGrid(rows, columns, 32, generator.random((2, len(rows), len(columns)), np.float32))


def test_patch_starts_span_the_axis_in_nearly_equal_steps():
    generator = random.Random(0)
    for length in range(200, 1200):
        starts = compute_patch_starts(length, Geometry(), generator)
        steps = np.diff(starts)
        assert (starts[0], starts[-1]) == (0, max(length - 256, 0))
        assert len(steps) == -(-starts[-1] // 70)
        assert not len(steps) or (steps.max() <= 70 and np.ptp(steps) <= 1)


def test_heatmap_pixel_is_the_mean_of_the_covering_patches():
    generator = np.random.default_rng(0)
    for _ in range(10):
        crop, grid = create_random_crop(generator, View.L_CC)
        total, count = np.zeros((2, *crop.shape)), np.zeros(crop.shape)
        for i, top in enumerate(grid.rows):
            for j, left in enumerate(grid.columns):
                total[:, top : top + 32, left : left + 32] += grid.probabilities[:, i, j, None, None]
                count[top : top + 32, left : left + 32] += 1
        np.testing.assert_allclose(grid.compute_heatmaps(crop.shape), total / count, atol=1e-6)


@pytest.mark.parametrize("view", [View.L_CC, View.R_MLO])
def test_extract_window_equals_cropping_and_resizing_full_heatmaps(view):
    generator, window_generator = np.random.default_rng(1), np.random.RandomState(1)
    for iteration in range(40):
        crop, grid = create_random_crop(generator, view)
        window = select_window(crop, GEOMETRY, window_generator if iteration else None)
        canvas = np.pad(np.dstack([crop.pixels, *grid.compute_heatmaps(crop.shape)]), [(300, 300), (300, 300), (0, 0)])
        pixels = canvas[300 + window.top : 300 + window.bottom, 300 + window.left : 300 + window.right]
        expected = cv2.resize(pixels, window.shape[::-1], interpolation=cv2.INTER_CUBIC).transpose(2, 0, 1)
        expected[0] = (expected[0] - expected[0].mean()) / expected[0].std()
        np.testing.assert_allclose(extract_window(crop, grid, window).to_array(), expected, atol=2e-4)
        np.testing.assert_allclose(extract_window(crop, None, window).to_array(), expected[:1], atol=2e-4)


def test_select_window_is_determined_by_the_seed():
    """Worked by hand from RandomState(0): 0.0976, 0.4304, then 0.2055, 0.0898, -0.1527, 0.2918."""
    crop = Crop(View.L_CC, np.ones((2000, 800), np.uint16), (0, 0), (1000, -200))
    window = select_window(crop, Geometry(), np.random.RandomState(0))
    top = 200 + 10 - (3077 - 2000) // 2
    assert (window.top, window.bottom, window.left, window.right) == (top + 9, top + 2677 + 4, 43 - 5, 43 + 1942 + 9)


def test_sample_windows_covers_every_crop_independently_of_the_others():
    generator = np.random.default_rng(0)
    first, tile, *others = (create_random_crop(generator, view)[0] for view in (View.L_CC, *View))
    together, with_first, with_tile = (
        sample_windows([*crops, *others], GEOMETRY, np.random.RandomState(0))
        for crops in ([first, tile], [first], [tile])
    )
    assert [len(windows) for windows in together] == [GEOMETRY.rounds] * 5
    assert together == [with_first[0], *with_tile] == [with_first[0], with_tile[0], *with_first[1:]]
