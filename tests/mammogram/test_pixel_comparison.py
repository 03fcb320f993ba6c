"""Lossy copies are recognized, and other exposures are not taken for copies."""

import cv2
import numpy as np
import pytest

from dicom_ai.mammogram.pixel_comparison import is_same_exposure
from dicom_ai.mammogram.pixels.decoding import decode_pixels
from dicom_ai.phantom import make_study
from tests.mammogram.images import make_breast, make_image, read_sources


def to_8_bits(pixels):
    return (pixels >> 4).astype(np.uint8)


def compress_jpeg(pixels, quality):
    _, stream = cv2.imencode(".jpg", to_8_bits(pixels), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.imdecode(stream, cv2.IMREAD_UNCHANGED)


@pytest.fixture(params=["phantom", "CC", "MLO"])
def breasts(request):
    """The 12-bit left and right images of one projection."""
    if request.param == "phantom":
        return [decode_pixels(dataset, dataset) for dataset in make_study(3).datasets if dataset.ViewPosition == "CC"]
    directory = request.getfixturevalue("shared") / "exams" / "a"
    return [cv2.imread(str(directory / f"{side}-{request.param}.png"), cv2.IMREAD_UNCHANGED) for side in "LR"]


@pytest.mark.parametrize("quality", [90, 60, 40])
def test_jpeg_copy_is_same_exposure(breasts, quality):
    for pixels in breasts:
        copy = compress_jpeg(pixels, quality)
        assert is_same_exposure(to_8_bits(pixels), copy, lossy=True)
        assert is_same_exposure(pixels, copy[:, ::-1], lossy=True)


def test_other_breast_is_another_exposure(breasts):
    assert not is_same_exposure(*(compress_jpeg(pixels, 60) for pixels in breasts), lossy=True)


@pytest.mark.parametrize("shift_px", [2, 10])
def test_shifted_repeat_is_another_exposure(breasts, shift_px):
    """The repeat even has the same noise and compression of the breast, so it is more similar than any real one."""
    for pixels in breasts:
        repeat = compress_jpeg(np.roll(pixels, shift_px, axis=0), 60)
        assert not is_same_exposure(compress_jpeg(pixels, 60), repeat, lossy=True)


def test_exam_uses_original_and_excludes_its_jpeg_copy():
    pixels = cv2.GaussianBlur(make_breast().astype(np.uint16), (0, 0), 0.7)
    original = make_image(stored=pixels)
    copy = make_image(stored=compress_jpeg(pixels, 60), bits=8, LossyImageCompression="01")
    (image,) = read_sources(copy, original).images
    assert image.header.SOPInstanceUID == original.SOPInstanceUID
