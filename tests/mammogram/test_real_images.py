"""Real mammograms, in the encodings that scanners and archives use."""

import json
import runpy

import cv2
import numpy as np
import pytest

from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.models.common.crop import crop_exam
from dicom_ai.models.nyu.config import Geometry
from tests.mammogram.images import read_sources

# (case, crop tolerance in pixels, minimum correlation with the original). Each case is tested on one view.
CASES = [
    *((case, 0, 0.999999) for case in ["plain", "monochrome1_linear", "monochrome1_sigmoid", "sixteen_bit_no_window"]),
    *((case, 0, 0.999999) for case in ["old_codes", "rotated_180", "mirrored_no_orientation", "white_padding"]),
    *((case, 0, 0.9999) for case in ["monochrome1_padded", "sigmoid_and_table"]),
    *((case, 20, 0.99) for case in ["fine_pitch", "noisy_air"]),
]


def read_and_crop(*sources):
    return crop_exam(read_sources(*sources, input_spec=NYU_INPUT_NEEDS), Geometry())


@pytest.mark.parametrize(("case", "tolerance_px", "min_correlation"), CASES)
def test_each_encoding_reproduces_original_image(case, tolerance_px, min_correlation, shared):
    generator_module = runpy.run_path(str(shared / "tools" / "make_studies.py"))
    study = [generator_module["base"]("R-MLO", shared / "exams" / "a", case)]
    generator_module["CASES"][case](study)
    original = cv2.imread(str(shared / "exams" / "a" / "R-MLO.png"), cv2.IMREAD_UNCHANGED)[:, ::-1]
    top, bottom, left, right = json.loads((shared / "exams/a/expected.json").read_text())["views"]["R-MLO"]["crop"]

    exam, (crop,) = read_and_crop(*study)
    pixels, box = exam.images[0].pixels, np.s_[top:bottom, : right - left]
    assert abs(np.subtract([*crop.corner, *crop.shape], [top, 0, bottom - top, right - left])).max() <= tolerance_px
    assert np.corrcoef(pixels[box].ravel(), original[box].ravel())[0, 1] >= min_correlation
    near_tissue = cv2.dilate((original > 0).view(np.uint8), np.ones((tolerance_px + 1, tolerance_px + 1), np.uint8))
    assert not pixels[:, : original.shape[1]][near_tissue == 0].any()
    if case in ("plain", "white_padding"):
        assert np.array_equal(pixels, original * 16)


def test_scanner_files_are_used_or_excluded_as_expected(shared):
    directory = shared / "exams" / "scanner_files"
    (image,) = read_and_crop(directory / "l_cc.dcm")[0].images
    assert (image.view, image.presentation) == ("L-CC", "table NORMAL, padding zeroed")
    assert "exaggerated laterally" in read_and_crop(directory / "r_xccl.dcm")[0].refusal
    assert "biopsy" in read_and_crop(directory / "biopsy_scout.dcm")[0].refusal
