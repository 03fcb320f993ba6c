"""The Measurement Report (TID 1500), which is the default Structured Report.

Its measurement groups have the only form that OHIF draws: TID 1501, with coordinates in the first measurement. OHIF
draws nothing if any group lacks coordinates. It labels a shape with at most five lines, taken from the group's comments
and then its measurements, and puts the label to the right of the shape's first two points.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import ComprehensiveSRStorage

from dicom_ai.analyser.analysis import VerdictStatus
from dicom_ai.analyser.marks import Mark, MarkedImage
from dicom_ai.arrays import Float64Array
from dicom_ai.mammogram.exam import ExcludedObject
from dicom_ai.mammogram.headers.uids import derive_result_uid
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.prediction import Box, Detection, Target
from dicom_ai.outputs import OutputKind, OutputSpec
from reports import codes as result_codes
from reports.content_tree import (
    HAS_CONCEPT_MOD,
    add_children,
    create_algorithm_items,
    create_code_item,
    create_container,
    create_document,
    create_root,
    create_text_item,
)
from reports.findings import (
    BENIGN_EXPLANATION,
    NOT_ASSESSED_NOTICE,
    NOT_NORMAL_NOTICE,
    Findings,
    describe_benign_scores,
    describe_exclusion,
    describe_mark,
    describe_missing_views,
    describe_refusal,
    format_breast_name,
    format_mark_name,
    to_ascii,
)
from reports.further_outputs import create_output_containers, create_scheme_items, to_code
from reports.settings import ResultKind
from reports.sources import MANUFACTURER, Instance, has_valid_uids, list_study_images, to_column_row

_IMAGING_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")  # CID 100 has no code for mammography
_VERDICT_CODES = {
    VerdictStatus.ABOVE: result_codes.ABOVE,
    VerdictStatus.BELOW: result_codes.BELOW,
    VerdictStatus.PARTIAL: result_codes.PARTIAL,
    VerdictStatus.NOT_ASSESSED: result_codes.NOT_ASSESSED,
}
_OHIF_LABEL_LINE_COUNT = 5


def build_measurement_report(findings: Findings) -> list[Dataset]:
    """Return the series of one Measurement Report for `findings`."""
    analysis = findings.analysis
    observer = sr.DeviceObserverIdentifyingAttributes(
        derive_result_uid(analysis.model.model_hash),
        manufacturer_name=MANUFACTURER,
        model_name=to_ascii(analysis.model.name),
    )
    children = [
        create_text_item(codes.DCM.Impression, _format_impression(findings)),
        *sr.ObserverContext(codes.DCM.Device, observer),
        create_code_item(codes.DCM.ProcedureReported, _IMAGING_PROCEDURE, HAS_CONCEPT_MOD),
    ]
    measurements = create_algorithm_items(findings, HAS_CONCEPT_MOD)
    if analysis.is_analysed:
        children.append(_create_image_library(findings))
        measurements += _create_measurement_groups(findings)
    children += [
        create_container(codes.DCM.ImagingMeasurements, measurements),
        create_container(result_codes.QUALITATIVE_EVALUATIONS, _create_evaluations(findings)),
        *create_output_containers(findings),
    ]
    # OHIF shows a report without outlines as an empty viewport under the standard title, and as text under any other.
    title = codes.DCM.ImagingMeasurementReport if analysis.is_analysed else _select_unanalysed_code(findings)
    root = create_root(title, "1500", children)
    report = create_document(findings, ResultKind.REPORT, ComprehensiveSRStorage, root, list_study_images(analysis))
    report.CodingSchemeIdentificationSequence.extend(create_scheme_items(analysis))
    return [report]


def _format_impression(findings: Findings) -> str:
    """Return the result in one line. It includes the warnings, because it may be copied without the rest."""
    sentences = [str(findings.headline)]
    if findings.marks:
        image_names = dict.fromkeys(marked_image.name for marked_image, _ in findings.marks)
        sentences.append(f"Marked in {', '.join(image_names)}.")
    if findings.verdict.is_inconclusive:
        sentences.append(NOT_NORMAL_NOTICE)
    return " ".join([*sentences, *findings.warnings])


def _select_unanalysed_code(findings: Findings) -> Code:
    return result_codes.WITHDRAWN if findings.withdrawn else result_codes.NOT_ANALYSED


def _create_image_library(findings: Findings) -> sr.ContentItem:
    images = [Instance.from_image(marked_image.image) for marked_image in findings.images]
    entries = [
        sr.ImageContentItem(codes.SCT.Source, image.sop_class_uid, image.sop_instance_uid, relationship_type="CONTAINS")
        for image in images
    ]
    return create_container(codes.DCM.ImageLibrary, [create_container(codes.DCM.ImageLibraryGroup, entries)])


def _create_evaluations(findings: Findings) -> list[sr.ContentItem]:
    """Return the report's notes as TEXT items, starting with anything that was not analysed."""
    analysis, verdict = findings.analysis, findings.verdict
    notes: list[tuple[Code, str]] = []
    if verdict.status is VerdictStatus.NOT_ANALYSED:
        notes.append((_select_unanalysed_code(findings), f"{describe_refusal(analysis)} {NOT_NORMAL_NOTICE}"))
    elif verdict.status is VerdictStatus.NOT_ASSESSED:
        notes.append((result_codes.NOT_ASSESSED, f"{NOT_ASSESSED_NOTICE} {NOT_NORMAL_NOTICE}"))
    elif verdict.status is VerdictStatus.PARTIAL:
        notes.append((result_codes.PARTIAL, f"{findings.headline.missing_views}. {NOT_NORMAL_NOTICE}"))
    elif verdict.is_partial:
        notes.append((result_codes.PARTIAL, f"{findings.headline.missing_views}."))
    notes += [(result_codes.MISSING_VIEW, line) for line in describe_missing_views(analysis)]
    notes += [(result_codes.NOTICE, notice) for notice in findings.notices + findings.explanations]
    if describe_benign_scores(analysis):
        notes.append((result_codes.NOTICE, BENIGN_EXPLANATION))
    notes += [(codes.DCM.Comment, note) for note in analysis.notes]
    exclusions = sorted(map(_describe_exclusion_with_uid, analysis.exam.left_out))
    notes += [(result_codes.EXCLUDED_IMAGE, exclusion) for exclusion in exclusions]
    notes += [
        (result_codes.PRESENTATION, f"{marked_image.name}: {marked_image.image.presentation}")
        for marked_image in findings.images
    ]
    return [create_text_item(name, note) for name, note in notes]


def _describe_exclusion_with_uid(image: ExcludedObject) -> str:
    """Return why `image` was excluded. The UID of a superseded image is omitted, as it may be another patient's."""
    includes_uid = has_valid_uids(image.header) and not image.superseded
    return describe_exclusion(image) + (f" ({image.header.SOPInstanceUID})" if includes_uid else "")


def _create_measurement_groups(findings: Findings) -> list[sr.ContentItem]:
    """Return the groups of the exam, the marks, the breasts and the detections.

    Viewers open on the image of the first group, so the exam's group refers to the image that has mark 1.
    """
    breasts = findings.analysis.breasts
    sides = sorted(breasts, key=lambda side: breasts[side].malignant, reverse=True)
    if findings.marks:
        opening_image, _ = findings.marks[0]
    else:
        opening_image = _filter_images(findings, sides[0])[0] if sides else findings.images[0]

    def select_least_labelled_image(side: Side) -> MarkedImage:
        return min(_filter_images(findings, side), key=lambda image: (image is opening_image, len(image.marks)))

    return [
        _create_exam_group(findings, opening_image),
        *(_create_mark_group(findings, marked_image, mark) for marked_image, mark in findings.marks),
        *(_create_breast_group(findings, select_least_labelled_image(side)) for side in sides),
        *_create_detection_groups(findings),
    ]


def _filter_images(findings: Findings, side: Side) -> list[MarkedImage]:
    return [marked_image for marked_image in findings.images if marked_image.image.view.side is side]


def _create_exam_group(findings: Findings, marked_image: MarkedImage) -> sr.ContentItem:
    """Return the exam's group. An unflagged partial exam has no score, which would sort it among the normal exams."""
    analysis, verdict = findings.analysis, findings.verdict
    view_count = len(View) - len(analysis.exam.missing_views)
    coordinates = _create_coordinates(marked_image, _compute_image_outline(marked_image))
    measurements = [_create_measurement(result_codes.VIEWS_ANALYSED, view_count, result_codes.VIEWS, coordinates)]
    if analysis.score and verdict.status is not VerdictStatus.PARTIAL:
        measurements.append(_create_measurement(result_codes.EXAM_MALIGNANT_SCORE, analysis.score.malignant))
        if analysis.score.benign is not None:
            measurements.append(_create_measurement(result_codes.EXAM_BENIGN_SCORE, analysis.score.benign))
    if ranking := verdict.ranking:
        if analysis.alignment:
            measurements.append(_create_measurement(result_codes.ALIGNED_SCORE, ranking.score))
        measurements += [
            _create_measurement(result_codes.RANK, ranking.rank, result_codes.ONE_TO_TEN),
            _create_measurement(result_codes.PERCENTILE, ranking.percentile, result_codes.PERCENT),
        ]
    if verdict.threshold is not None:
        measurements.append(_create_measurement(result_codes.THRESHOLD, verdict.threshold))
    evaluations: list[sr.ContentItem] = [
        create_text_item(codes.DCM.Comment, line) for line in _format_exam_label(findings)
    ]
    if verdict_code := _VERDICT_CODES.get(verdict.status):
        evaluations.append(create_code_item(result_codes.VERDICT_STATUS, verdict_code))
    return _create_group(findings, "Exam", None, measurements, evaluations)


def _format_exam_label(findings: Findings) -> list[str]:
    """Return enough lines to fill OHIF's label, which would otherwise add measurements rounded to two decimals."""
    headline = findings.headline
    warnings = [warning.rstrip(".") for warning in findings.warnings]
    verdict_lines = [line for line in (headline.title, headline.missing_views, headline.score) if line]
    if findings.verdict.status is VerdictStatus.NOT_ASSESSED:
        verdict_lines.append(NOT_NORMAL_NOTICE.rstrip("."))
    padding = headline.threshold, findings.model_label, "Scores are not a risk", "Not verified by a person"
    padding_count = _OHIF_LABEL_LINE_COUNT - len(verdict_lines) - len(warnings)
    return [*verdict_lines, *[line for line in padding if line][:padding_count], *warnings]


def _create_mark_group(findings: Findings, marked_image: MarkedImage, mark: Mark) -> sr.ContentItem:
    coordinates = _create_coordinates(marked_image, _compute_mark_outline(marked_image, mark))
    depth = _create_measurement(result_codes.DEPTH, round(100 * mark.depth_fraction), result_codes.PERCENT, coordinates)
    label = create_text_item(codes.DCM.Comment, describe_mark(marked_image, mark))
    side = marked_image.image.view.side
    return _create_group(findings, format_mark_name(mark), side, [depth], [label], result_codes.MARK)


def _create_breast_group(findings: Findings, marked_image: MarkedImage) -> sr.ContentItem:
    side = marked_image.image.view.side
    score, name = findings.analysis.breasts[side], format_breast_name(side)
    coordinates = _create_coordinates(marked_image, _compute_breast_outline(marked_image))
    measurements = [_create_measurement(result_codes.MALIGNANT_SCORE, score.malignant, coordinates=coordinates)]
    if score.benign is not None:
        measurements.append(_create_measurement(result_codes.BENIGN_SCORE, score.benign))
    label = create_text_item(codes.DCM.Comment, f"{name} (research only)")
    return _create_group(findings, name, side, measurements, [label])


def _create_detection_groups(findings: Findings) -> list[sr.ContentItem]:
    marked_images: dict[Target, MarkedImage] = {marked_image.image: marked_image for marked_image in findings.images}
    return [
        _create_detection_group(findings, spec, marked_images[target], detection, detection_number)
        for spec, target, value in findings.analysis.iter_outputs()
        if spec.kind is OutputKind.DETECTIONS
        for detection_number, detection in enumerate(cast(tuple[Detection, ...], value), 1)
    ]


def _create_detection_group(
    findings: Findings, spec: OutputSpec, marked_image: MarkedImage, detection: Detection, detection_number: int
) -> sr.ContentItem:
    name = f"{spec.code.meaning} {detection_number}, {marked_image.name}"
    outline = _scale_to_box([(0, 0), (0, 1), (1, 1), (1, 0), (0, 0)], detection.box)
    coordinates = _create_coordinates(marked_image, outline)
    score = _create_measurement(result_codes.DETECTION_SCORE, detection.score, coordinates=coordinates)
    label = create_text_item(codes.DCM.Comment, f"{name} (research only)")
    return _create_group(findings, name, marked_image.image.view.side, [score], [label], to_code(spec.code))


def _compute_mark_outline(marked_image: MarkedImage, mark: Mark) -> Float64Array:
    """Return the ring of `mark`, starting at its top for the upper of two marks and otherwise at its bottom.

    OHIF puts a label at the start of its outline, so this keeps the labels of two marks apart.
    """
    vertices = mark.ring[:-1]
    is_upper = any(other_mark.centre > mark.centre for other_mark in marked_image.marks)
    start_index = np.argmin(vertices[:, 0]) if is_upper else np.argmax(vertices[:, 0])
    vertices = np.roll(vertices, -start_index, axis=0)
    return np.vstack([vertices, vertices[:1]])


def _compute_image_outline(marked_image: MarkedImage) -> Float64Array:
    """Return the border of the image, starting where its label lies near the top and over the background."""
    row_count, column_count = marked_image.image.placement.stored_shape
    fractions: list[tuple[float, float]]
    if _has_background_on_left(marked_image):
        fractions = [(0.08, 0), (0.07, 0), (0, 0), (0, 1), (1, 1), (1, 0), (0.08, 0)]
    else:
        fractions = [(0, 0.44), (0, 0.45), (0, 1), (1, 1), (1, 0), (0, 0), (0, 0.44)]
    return _scale_to_box(fractions, Box(0, row_count, 0, column_count))


def _compute_breast_outline(marked_image: MarkedImage) -> Float64Array:
    """Return the border of the breast's crop, starting near the bottom on the side opposite the chest wall."""
    anterior, posterior = (0, 1) if _has_background_on_left(marked_image) else (1, 0)
    corners = [(1, anterior), (1, posterior), (0, posterior), (0, anterior)]
    fractions = [(0.87, anterior), (0.88, anterior), *corners, (0.87, anterior)]
    return _scale_to_box(fractions, marked_image.prediction.breast)


def _has_background_on_left(marked_image: MarkedImage) -> bool:
    box, (_, column_count) = marked_image.prediction.breast, marked_image.image.placement.stored_shape
    left_margin, right_margin = box.left, column_count - box.right
    return left_margin > right_margin


def _scale_to_box(fractions: Sequence[tuple[float, float]], box: Box) -> Float64Array:
    """Return the (row, column) points that lie at `fractions` of the height and width of `box`."""
    return np.asarray([box.top, box.left] + np.array(fractions, np.float64) * box.shape)


def _create_group(
    findings: Findings,
    name: str,
    side: Side | None,
    measurements: list[sr.Measurement],
    evaluations: list[sr.ContentItem],
    finding_type: Code | None = None,
) -> sr.ContentItem:
    template = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(findings.compute_tracking_uid(name), name),
        finding_type=finding_type,
        finding_sites=[sr.FindingSite(codes.SCT.Breast, result_codes.LATERALITY[side])] if side else None,
        measurements=measurements,
    )
    group = cast(sr.ContainerContentItem, template[0])
    group.ContinuityOfContent = "SEPARATE"
    return add_children(group, evaluations)


def _create_measurement(
    name: Code,
    value: float,
    unit: Code = result_codes.OUT_OF_ONE,
    coordinates: sr.CoordinatesForMeasurement | None = None,
) -> sr.Measurement:
    referenced_coordinates = [coordinates] if coordinates else None
    return sr.Measurement(name, round(float(value), 6), unit, referenced_coordinates=referenced_coordinates)


def _create_coordinates(marked_image: MarkedImage, outline: Float64Array) -> sr.CoordinatesForMeasurement:
    image = Instance.from_image(marked_image.image)
    source_image = sr.SourceImageForRegion(image.sop_class_uid, image.sop_instance_uid)
    return sr.CoordinatesForMeasurement("POLYLINE", to_column_row(outline), source_image)
