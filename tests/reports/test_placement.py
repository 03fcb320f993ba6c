"""Tests that every kind of result marks the lesion's stored location, whatever flips and resizing were applied."""

from copy import deepcopy
from io import BytesIO

import cv2
import highdicom as hd
import numpy as np
import pytest

from dicom_ai.analyser.marks import mark_images
from dicom_ai.mammogram.views import Side
from dicom_ai.phantom import Finding, Kind, Vendor
from reports import codes
from reports.images.drawing import HangingLayout, StoredLayout, render_marked_image, render_thumbnail
from reports.settings import ResultKind
from tests.reports.analyses import (
    analyse_images,
    build_datasets,
    count_mark_pixels,
    create_lesion_locator,
    create_phantom,
    encode_file,
    find_bracket_centre,
    find_warm_regions,
    iterate_content_items,
    replace_scores,
)

OPPOSITE = str.maketrans("APLRFH", "PARLHF")


def reverse_direction(direction):
    return direction.translate(OPPOSITE)


# Each entry transforms the pixels and PatientOrientation.
TRANSFORMS = {
    "upright": (lambda pixels: pixels, lambda row_direction, column_direction: [row_direction, column_direction]),
    "half turn": (
        lambda pixels: pixels[::-1, ::-1],
        lambda row_direction, column_direction: [reverse_direction(row_direction), reverse_direction(column_direction)],
    ),
    "quarter turn": (
        np.rot90,
        lambda row_direction, column_direction: [column_direction, reverse_direction(row_direction)],
    ),
    "mirrored without orientation": (np.fliplr, lambda row_direction, column_direction: ""),
}
# The model downsamples images of over 416 rows.
CASES = [(transform, rows) for transform in TRANSFORMS for rows in (416, 701)]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: f"{case[0]}, {case[1]} rows")
def case(request):
    """An analysis, and a map from SOP Instance UID to the source, its lesion's (x, y) and the lesion's pixel radius."""
    (transform_pixels, transform_orientation), rows = TRANSFORMS[request.param[0]], request.param[1]
    cancers = [Finding(side, Kind.MASS, malignant=True) for side in Side]
    study = create_phantom(request.param_index, cancers, rows=rows, vendor=list(Vendor)[request.param_index % 3])
    ground_truth = {}
    for dataset, lesion in zip(deepcopy(study.datasets), sorted(study.lesions, key=get_view_index), strict=True):
        lesion_mask = np.zeros(dataset.pixel_array.shape, bool)
        lesion_mask[int(lesion.centre[0]), int(lesion.centre[1])] = True
        pixels = transform_pixels(dataset.pixel_array)
        dataset.PixelData, (dataset.Rows, dataset.Columns) = pixels.tobytes(), pixels.shape
        dataset.PatientOrientation = transform_orientation(*dataset.PatientOrientation)
        ground_truth[dataset.SOPInstanceUID] = (
            dataset,
            np.argwhere(transform_pixels(lesion_mask))[0, ::-1] + 0.5,
            lesion.radius,
        )
    return replace_scores(
        analyse_images([source for source, *_ in ground_truth.values()], create_lesion_locator(study)), 0.9, 0.8
    ), ground_truth


def get_view_index(lesion):
    return list(type(lesion.view)).index(lesion.view)


def assert_encloses(outline, centre, radius):
    outline = np.asarray(outline, np.float32).reshape(-1, 2)
    assert (outline[0] == outline[-1]).all()
    assert cv2.pointPolygonTest(outline, tuple(centre), measureDist=True) > radius / 2
    moments = cv2.moments(outline)
    assert np.hypot(*(np.array([moments["m10"], moments["m01"]]) / moments["m00"] - centre)) < radius / 2


def test_report_outlines_enclose_lesions(case):
    analysis, ground_truth = case
    [report] = build_datasets(analysis, ResultKind.REPORT)
    groups = hd.sr.srread(BytesIO(encode_file(report))).content.get_image_measurement_groups(finding_type=codes.MARK)
    referenced_uids = []
    for group in groups:
        [depth] = group.get_measurements()
        [outline] = depth.referenced_coordinates
        referenced_uids.append(outline.ContentSequence[0].referenced_sop_instance_uid)
        source, centre, radius = ground_truth[referenced_uids[-1]]
        assert_encloses(outline.value, centre, radius)
        assert group.finding_sites[0].laterality == codes.LATERALITY[Side(source.ImageLaterality)]
    assert sorted(referenced_uids) == sorted(ground_truth)


def test_cad_marks_reference_library_entries_and_enclose_lesions(case):
    analysis, ground_truth = case
    [report] = build_datasets(analysis, ResultKind.CAD)
    shapes = [item for item in iterate_content_items(report) if item.get("ValueType") == "SCOORD"]
    assert len(shapes) == 8
    for shape in shapes:
        entry = report
        for position in shape.ContentSequence[0].ReferencedContentItemIdentifier[1:]:
            entry = entry.ContentSequence[position - 1]
        source, centre, radius = ground_truth[entry.ReferencedSOPSequence[0].ReferencedSOPInstanceUID]
        assert entry.ContentSequence[0].ConceptCodeSequence[0].CodeMeaning[0] == source.ImageLaterality
        if shape.GraphicType == "POINT":
            assert np.hypot(*(shape.GraphicData - centre)) < radius
        else:
            assert_encloses(shape.GraphicData, centre, radius)


def test_presentation_state_brackets_enclose_lesions(case):
    analysis, ground_truth = case
    states = build_datasets(analysis, ResultKind.PRESENTATION_STATE)
    assert len(states) == 4
    for state in states:
        _, centre, radius = ground_truth[
            state.ReferencedSeriesSequence[0].ReferencedImageSequence[0].ReferencedSOPInstanceUID
        ]
        brackets = np.array(
            [graphic.GraphicData for graphic in state.GraphicAnnotationSequence[0].GraphicObjectSequence]
        )
        assert brackets.shape == (4, 6)
        top_left, top_right, bottom_left, bottom_right = brackets[:, 2:4]
        assert_encloses([top_left, top_right, bottom_right, bottom_left, top_left], centre, radius)


def test_overlays_align_with_sources(case):
    analysis, ground_truth = case
    overlays = build_datasets(analysis, ResultKind.OVERLAY)
    assert len(overlays) == 4
    for overlay in overlays:
        source, centre, radius = ground_truth[overlay.SourceImageSequence[0].ReferencedSOPInstanceUID]
        assert overlay.ImageLaterality == source.ImageLaterality
        assert overlay.PatientOrientation == source.PatientOrientation
        scale = source.ImagerPixelSpacing[0] / overlay.PixelSpacing[0]
        assert np.hypot(*(find_bracket_centre(overlay.pixel_array) / scale - centre)) < radius / 2


def test_overlay_thumbnail_has_colour_on_lesion(case):
    analysis, ground_truth = case
    for marked_image in mark_images(analysis):
        _, centre, radius = ground_truth[marked_image.image.header.SOPInstanceUID]
        thumbnail = render_thumbnail(marked_image, StoredLayout(marked_image.image, marked_image.image.display.shape))
        assert np.hypot(*(np.argwhere(find_warm_regions(thumbnail, 5)).mean(axis=0)[::-1] + 0.5 - centre)) < radius / 2


def find_breast_boxes(image):
    """Return the (x, y, width, height) of each breast in `image`, from left to right."""
    _, _, boxes, _ = cv2.connectedComponentsWithStats((image.max(axis=2) > 0).view(np.uint8), connectivity=4)
    return sorted(tuple(box[:4]) for box in boxes[1:] if box[4] > 50_000)


def test_summary_shows_large_breasts_back_to_back():
    """Only the left breast has a cancer, and it is on the reader's right."""
    study = create_phantom()
    [summary] = build_datasets(analyse_images(study.datasets, create_lesion_locator(study)), ResultKind.SUMMARY)
    boxes = find_breast_boxes(summary.pixel_array)
    for view, (x, y, width, height) in zip(["R-CC", "L-CC", "R-MLO", "L-MLO"], boxes, strict=True):
        breast = summary.pixel_array[y : y + height, x : x + width]
        assert (count_mark_pixels(breast) > 400) == (view[0] == "L")
        chest_wall, nipple = (0, -1) if view[0] == "L" else (-1, 0)
        assert breast[:, chest_wall].any(axis=1).mean() > 0.9 and breast[:, nipple].any(axis=1).mean() < 0.1
    assert sum(width for _, _, width, _ in boxes) > 0.8 * summary.Columns
    assert max(height for *_, height in boxes) > 0.55 * summary.Rows


def test_hanging_layout_puts_brackets_and_colour_on_lesion(case):
    """A dot at the lesion's stored location goes through the layout, and must coincide with both."""
    analysis, ground_truth = case
    for marked_image in mark_images(analysis):
        _, centre, radius = ground_truth[marked_image.image.header.SOPInstanceUID]
        dot = cv2.circle(np.zeros_like(marked_image.image.display), centre.astype(int).tolist(), 3, 255, cv2.FILLED)
        layout = HangingLayout(marked_image.prediction, scale=2)
        expected = np.argwhere(layout.transform_image(dot) > 127).mean(axis=0)[::-1]
        image = render_marked_image(marked_image, layout)
        radius *= 2 * len(marked_image.image.pixels) / max(marked_image.image.display.shape)
        assert np.hypot(*(find_bracket_centre(image) - expected)) < radius / 2
        assert (
            np.hypot(
                *(
                    np.argwhere(find_warm_regions(render_thumbnail(marked_image, layout), 5)).mean(axis=0)[::-1]
                    - expected
                )
            )
            < radius / 2
        )
