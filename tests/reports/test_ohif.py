"""Tests of the results in a real viewer."""

import itertools
import re

import numpy as np
import pytest

from dicom_ai.mammogram.views import Side, View
from dicom_ai.phantom import Finding, Kind
from reports.build import build_results
from reports.settings import ResultKind
from tests.peers import wait_until
from tests.reports.analyses import (
    CALIBRATED_MODEL,
    analyse_images,
    create_lesion_locator,
    create_phantom,
    edit_headers,
    find_warm_regions,
)
from tests.reports.ohif import GRID_PROTOCOL, start_ohif

STUDY = create_phantom(findings=[Finding(Side.LEFT, Kind.MASS, malignant=True)])
IMPLANTS = edit_headers(create_phantom(2), BreastImplantPresent="YES")
IMAGE_RESULTS_ONLY = create_phantom(3).datasets
NO_RESULTS = create_phantom(4).datasets


def locate_adjacent_spots(image, crop):
    """Yield two peaks in the same row, since the labels of such marks are the most likely to overlap."""
    for class_index, row, column in create_lesion_locator(STUDY)(image, crop):
        yield from [(class_index, row, column), (class_index, row, column + (50 if column < 80 else -50))]


@pytest.fixture(scope="module")
def result_images():
    results = build_results(
        analyse_images(IMAGE_RESULTS_ONLY), [ResultKind.OVERLAY, ResultKind.SUMMARY, ResultKind.HEATMAPS]
    )
    return [result.dataset for result in results]


@pytest.fixture(scope="module")
def viewer(tmp_path_factory, result_images):
    results = [
        *build_results(analyse_images(STUDY.datasets, locate_adjacent_spots, CALIBRATED_MODEL), list(ResultKind)),
        *build_results(analyse_images(IMPLANTS)),
    ]
    sources = [*STUDY.datasets, *IMPLANTS, *IMAGE_RESULTS_ONLY, *NO_RESULTS]
    with start_ohif(
        tmp_path_factory.mktemp("pacs"), [*(result.dataset for result in results), *result_images, *sources]
    ) as viewer:
        yield viewer


def count_yellow_pixels(screenshot):
    """Return the number of pixels near the colour of a mark, which the viewer's resampling blurs."""
    return ((screenshot[..., :2].min(axis=2) > 235) & (screenshot[..., 2] < 30)).sum()


def test_ohif_hangs_originals_first_and_draws_results(viewer):
    originals = [dataset.SOPInstanceUID for dataset in STUDY.datasets]
    viewer.open_study(STUDY.datasets[0].StudyInstanceUID, GRID_PROTOCOL)
    assert viewer.wait_for_images(4) == originals
    assert not find_warm_regions(viewer.take_screenshot(0), 9).any()
    assert not count_yellow_pixels(viewer.take_screenshot(0))

    viewer.show_series("AI overlay: ABOVE threshold", 0)
    wait_until(lambda: count_yellow_pixels(viewer.take_screenshot(0)) > 100)

    viewer.split_viewport()
    viewer.show_series("AI report", 1)
    first_outline = viewer.wait_for_outline(1, "Mark 1")
    labels = viewer.get_labels(1)
    other_label = next(text[:6] for text in labels if re.match("Mark [2-9]", text))
    displayed_uid = viewer.wait_for_images(2)[1]
    [lesion] = [lesion for lesion in STUDY.lesions if originals[list(View).index(lesion.view)] == displayed_uid]
    centres = [
        (ring.min(axis=0) + ring.max(axis=0)) / 2 for ring in (first_outline, viewer.wait_for_outline(1, other_label))
    ]
    assert min(np.hypot(*(centre - lesion.centre[::-1])) for centre in centres) < lesion.radius / 2

    label_text = " ".join(labels)
    for expected in (
        "ABOVE threshold, rank 10 of 10",
        "Malignant score 0.821, left breast",
        "Research use only",
        "Demonstration model, trained on phantoms",
        f"Mark 1: {lesion.view}, ",
    ):
        assert expected in label_text
    assert not re.search(r"[{}]|\bmm\b", label_text)
    for first_box, second_box in itertools.combinations(labels.values(), 2):
        assert (np.minimum(first_box[1], second_box[1]) <= np.maximum(first_box[0], second_box[0])).any(), (
            "two labels overlap"
        )


def test_ohif_shows_reason_when_study_was_not_analysed(viewer):
    viewer.open_study(IMPLANTS[0].StudyInstanceUID, "default")
    assert viewer.wait_for_images(1) == [IMPLANTS[0].SOPInstanceUID]
    viewer.show_series("AI report: not analysed", 0)
    cautions = viewer.get_pane(0).get_by_text("does not mean that the study is normal")
    assert cautions.first.inner_text().startswith("NOT ANALYSED.")
    assert "Breast implants" in cautions.last.inner_text()


def test_result_images_fill_only_empty_viewport_in_mammography_protocol(viewer, result_images):
    """OHIF's own matching rules exclude every standard R-MLO from the third viewport."""
    left_cc, right_cc, left_mlo, _ = (dataset.SOPInstanceUID for dataset in NO_RESULTS)
    viewer.open_study(NO_RESULTS[0].StudyInstanceUID, "@ohif/hpMammo")
    assert viewer.wait_for_images(3) == [right_cc, left_cc, left_mlo]

    left_cc, right_cc, left_mlo, _ = (dataset.SOPInstanceUID for dataset in IMAGE_RESULTS_ONLY)
    viewer.open_study(IMAGE_RESULTS_ONLY[0].StudyInstanceUID, "@ohif/hpMammo")
    assert viewer.wait_for_images(4) == [right_cc, left_cc, result_images[0].SOPInstanceUID, left_mlo]
