import subprocess

import cv2
import numpy as np
import pytest

from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.read import read_exam
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.common.crop import crop_exam
from dicom_ai.phantom import Finding, Kind, Vendor, make_study
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC, TRAINED_VENDORS
from dicom_ai.settings.reading import ReadingSettings
from dicom_ai.training.phantom import GEOMETRY
from tests.peers import find_program


def read_phantom(study):
    return read_exam(build_study(study.datasets), PHANTOM_INPUT_SPEC, ReadingSettings())


def read_normalized_pixels(study):
    pixel_arrays = np.array([image.pixels for image in read_phantom(study).images], float)
    return pixel_arrays / pixel_arrays.mean()


def test_make_study_is_deterministic_and_uids_depend_on_arguments():
    assert make_study(5).datasets == make_study(5).datasets
    cancer = [Finding(Side.LEFT, Kind.MASS, malignant=True)]
    changes = [{}, {"vendor": Vendor.TABLE}, {"rows": 400}, {"breast_size": 0.8}, {"findings": cancer}]
    studies = [make_study(6, findings=()), *(make_study(5, **{"findings": ()} | change) for change in changes)]
    keywords = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
    uids = {image[keyword].value for study in studies for image in study.datasets for keyword in keywords}
    assert len(uids) == len(studies) * (1 + 4 + 4)


@pytest.mark.parametrize("vendor", Vendor)
def test_datasets_pass_dciodvfy(vendor, tmp_path):
    for path in make_study(1, vendor=vendor).save(tmp_path):
        report = subprocess.run([find_program("dciodvfy"), path], capture_output=True, text=True).stderr
        assert "MammographyImageForPresentation" in report
        assert "Error" not in report


def test_anatomy_is_independent_of_size_and_vendor_except_shifted():
    def compute_distance(**change):
        return np.abs(read_normalized_pixels(make_study(2, **change)) - reference).mean()

    reference = read_normalized_pixels(make_study(2))
    assert all(compute_distance(vendor=vendor) < 0.002 for vendor in TRAINED_VENDORS)
    assert compute_distance(rows=832) < 0.03
    assert compute_distance(vendor=Vendor.SHIFTED) > 0.06


@pytest.mark.parametrize("seed", range(16))
def test_lesion_is_drawn_only_at_reported_location(seed):
    finding = Finding(list(Side)[seed % 2], list(Kind)[seed // 2 % 2], malignant=bool(seed // 4 % 2))
    options = {"rows": 300 + 23 * seed, "breast_size": 0.6 + 0.8 * seed / 15}
    study, healthy = make_study(seed, findings=[finding], **options), make_study(seed, findings=(), **options)
    lesions = {lesion.view: lesion for lesion in study.lesions}
    assert set(lesions) == {view for view in View if view.side is finding.side}

    for view, image, healthy_image in zip(View, study.datasets, healthy.datasets, strict=True):
        difference = image.pixel_array.astype(int) - healthy_image.pixel_array
        if view in lesions:
            relative_distances = (
                np.linalg.norm(np.argwhere(difference > 400) + 0.5 - lesions[view].centre, axis=1)
                / lesions[view].radius
            )
            assert relative_distances.min() < 1 and relative_distances.max() < 2
            assert healthy_image.pixel_array[tuple(map(int, lesions[view].centre))] > 0
        else:
            assert not difference.any()


def test_lesion_has_same_size_and_depth_in_both_views():
    for seed in range(8):
        cc, mlo = make_study(seed, findings=[Finding(Side.LEFT, Kind.MASS, malignant=True)]).lesions
        assert cc.radius == mlo.radius
        assert cc.centre[1] == pytest.approx(mlo.centre[1], rel=0.1)


@pytest.mark.parametrize("size", [0.6, 1.0, 1.4])
def test_breast_of_any_size_is_read_in_standard_orientation(size):
    exam, crops = crop_exam(read_phantom(make_study(3, breast_size=size)), GEOMETRY)
    assert exam.complete and not exam.notes
    for image, crop in zip(exam.images, crops, strict=True):
        assert not image.notes
        assert image.placement.columns_flipped == (image.view.side is Side.RIGHT)
        assert not image.placement.rows_flipped
        assert cv2.boundingRect((crop.pixels > 0).view(np.uint8))[2] * 0.7 == pytest.approx(120 * size + 4, abs=9)
