import cv2
import numpy as np
import pytest

from dicom_ai.mammogram.summary import compute_image_statistics, get_header_columns
from tests.mammogram.images import make_image, read_sources

TISSUE = np.random.default_rng(0).normal(2000, 200, (1024, 400))


@pytest.mark.parametrize(
    ("attributes", "unit", "version"),
    [
        ({}, "", ""),
        ({"StationName": "ROOM 2 ", "DeviceSerialNumber": "81", "SoftwareVersions": "3.1"}, "ROOM 2", "3.1"),
        ({"StationName": "", "DeviceSerialNumber": "81", "SoftwareVersions": ["A:1.8", "", "B:2"]}, "81", "A:1.8, B:2"),
    ],
)
def test_header_columns_take_unit_from_used_images(attributes, unit, version):
    columns = get_header_columns(
        read_sources(make_image(ViewPosition="ML", StationName="OTHER"), make_image(**attributes))
    )
    assert (columns["unit"], columns["software_version"], columns["synthetic_2d"]) == (unit, version, "no")


def test_header_columns_report_synthetic_2d_when_used():
    exam = read_sources(
        make_image(ProtocolName="L CC C-View"), devices=[{"manufacturer": "sample", "synthetic_2d": True}]
    )
    assert get_header_columns(exam)["synthetic_2d"] == "yes"


def test_header_columns_contain_only_study_uid_when_patients_differ():
    columns = get_header_columns(read_sources(make_image(), make_image("R-CC", PatientID="P2")))
    assert [column for column, value in columns.items() if value] == ["study_instance_uid"]


def compute_named_statistics(tissue):
    names = ("brightness", "contrast", "sharpness", "tissue_share")
    return dict(zip(names, compute_image_statistics(np.pad(tissue, ((0, 0), (0, 400))).astype(np.uint16)), strict=True))


def test_image_statistics_match_definitions_at_any_bit_depth():
    expected = {"brightness": 1 / 1.2326, "contrast": 0.1, "sharpness": 0.2 / np.sqrt(np.pi), "tissue_share": 0.5}
    assert compute_named_statistics(TISSUE) == pytest.approx(expected, rel=0.03)
    assert compute_named_statistics(TISSUE * 16) == pytest.approx(compute_named_statistics(TISSUE), rel=0.001)


def test_smoothing_reduces_sharpness_more_than_contrast():
    smoothed = compute_named_statistics(cv2.GaussianBlur(TISSUE, (0, 0), 1.5))
    assert smoothed["sharpness"] < smoothed["contrast"] / 2 < 0.05


def test_image_statistics_are_none_without_tissue():
    assert compute_image_statistics(np.zeros((300, 200), np.uint16)) is None
