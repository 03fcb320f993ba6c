"""The inputs that the published code was run on: stand-in weights, a real exam, and a stretched copy of that exam."""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np

from dicom_ai.mammogram.views import Projection, Side, View
from tests.conftest import SHARED


def get_cached_directory(name, tool):
    """Return the cache directory `name`, which the reference script `tool` fills on first use."""
    directory = Path(__file__).parents[2] / ".cache" / name
    if not directory.is_dir():
        partial_directory = directory.with_suffix(".part")
        subprocess.run([sys.executable, SHARED / "tools" / tool, partial_directory], check=True)
        partial_directory.rename(directory)
    return directory


def read_facing_right(path, view):
    return cv2.imread(str(path), cv2.IMREAD_UNCHANGED)[:, :: 1 if view.side is Side.LEFT else -1]


def stretch_image(image, view):
    large = image[np.ix_(np.arange(4096) * 2 // 3, np.arange(3328) // 3)]
    return np.pad(large, [(0, 0), (40 * (view.projection is Projection.MLO), 0)])[:, :3328]


def get_stored_box(crop, column_count):
    (top, left), (height, width) = crop.corner, crop.shape
    column_range = (
        [left, left + width] if crop.view.side is Side.LEFT else [column_count - left - width, column_count - left]
    )
    return [top, top + height, *column_range]


def read_reference_images(shared):
    """Return the four right-facing images of each reference exam, by the exam's name."""
    images = [read_facing_right(shared / "exams" / "a" / f"{view}.png", view) for view in View]
    return {"original": images, "large": list(map(stretch_image, images, View, strict=True))}
