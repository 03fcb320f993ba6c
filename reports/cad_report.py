"""The Mammography CAD SR (TID 4000), which mammography workstations read."""

from collections.abc import Iterable
from typing import cast

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import MammographyCADSRStorage

from dicom_ai.analyser.analysis import VerdictStatus
from dicom_ai.analyser.marks import Mark, MarkedImage
from dicom_ai.arrays import Float64Array
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.views import Projection, Side
from reports.codes import BREAST, MICROMETRE
from reports.content_tree import (
    CONTAINS,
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
    Findings,
    describe_benign_scores,
    describe_breast_score,
    describe_mark,
    format_mark_name,
    summarise_analysis,
    to_sentence,
)
from reports.further_outputs import describe_outputs
from reports.settings import ResultKind
from reports.sources import Instance, create_dataset, get_patient_orientation, list_study_images, to_column_row

HAS_PROPERTIES = sr.RelationshipTypeValues.HAS_PROPERTIES
INFERRED_FROM = sr.RelationshipTypeValues.INFERRED_FROM
HAS_ACQ_CONTEXT = sr.RelationshipTypeValues.HAS_ACQ_CONTEXT

_VIEW_CODES = {Projection.CC: codes.cid4014.CranioCaudal, Projection.MLO: codes.cid4014.MedioLateralObliqueProjection}
_LIBRARY_POSITION = (1, 2)  # in the content tree: the root's second child, after the language
# The maps do not distinguish a mass from calcifications, so no more specific finding of CID 6014 is justified.
_FINDING = codes.DCM.SelectedRegion
# pydicom's meanings of these two codes contain a zero-width space, which most character sets lack.
_INDIVIDUAL_IMPRESSION = Code("111034", "DCM", "Individual Impression/Recommendation")
_OVERALL_ANALYSIS = Code("111234", "DCM", "Overall Impression/Recommendation Analysis")


def build_cad_report(findings: Findings) -> list[Dataset]:
    """Return the series of one Mammography CAD SR for `findings`."""
    images = findings.analysis.exam.images
    # The image library must not be empty, even if no image was usable.
    evidence = (
        list(map(Instance.from_image, images))
        or list_study_images(findings.analysis)
        or [Instance.from_header(findings.header)]
    )
    entries = list(map(_create_library_entry, images)) or list(map(_create_image_item, evidence))
    children = [
        create_container(codes.DCM.ImageLibrary, entries),
        _create_findings_summary(findings),
        *_create_processing_summaries(findings, len(entries)),
    ]
    root = create_root(codes.DCM.MammographyCADReport, "4000", children)
    return [create_document(findings, ResultKind.CAD, MammographyCADSRStorage, root, evidence)]


def _create_image_item(image: Instance) -> sr.ContentItem:
    item = sr.ImageContentItem(codes.SCT.Source, image.sop_class_uid, image.sop_instance_uid, None, None, CONTAINS)
    del item.ConceptNameCodeSequence  # TID 4020 gives the item no concept name
    return item


def _create_library_entry(image: Mammogram) -> sr.ContentItem:
    """Return the CAD Image Library Entry (TID 4020) of `image`."""
    context: list[sr.ContentItem] = [
        create_code_item(codes.DCM.ImageLaterality, BREAST[image.view.side], HAS_ACQ_CONTEXT),
        create_code_item(codes.DCM.ImageView, _VIEW_CODES[image.view.projection], HAS_ACQ_CONTEXT),
    ]
    axes = codes.DCM.PatientOrientationRow, codes.DCM.PatientOrientationColumn
    for axis, direction in zip(axes, get_patient_orientation(image.header), strict=False):
        context.append(create_text_item(axis, direction, HAS_ACQ_CONTEXT))
    if image.pitch_mm:
        vertical_um, horizontal_um = (round(spacing_mm * 1000.0, 3) for spacing_mm in image.pitch_mm)
        context += [
            sr.NumContentItem(codes.DCM.HorizontalPixelSpacing, horizontal_um, MICROMETRE, None, HAS_ACQ_CONTEXT),
            sr.NumContentItem(codes.DCM.VerticalPixelSpacing, vertical_um, MICROMETRE, None, HAS_ACQ_CONTEXT),
        ]
    return add_children(_create_image_item(Instance.from_image(image)), context)


def _create_library_references(entry_numbers: Iterable[int], relationship: str) -> list[Dataset]:
    """Return by-reference items (PS3.3 C.17.3.4) for the library entries `entry_numbers`, which count from 1."""
    return [
        create_dataset(
            RelationshipType=relationship, ReferencedContentItemIdentifier=[*_LIBRARY_POSITION, entry_number]
        )
        for entry_number in entry_numbers
    ]


def _create_findings_summary(findings: Findings) -> sr.ContentItem:
    """Return the Overall Impression/Recommendation (TID 4001), whose description states the scores."""
    analysis = findings.analysis
    sentences = [
        summarise_analysis(analysis, withdrawn=findings.withdrawn, marking_level=findings.settings.marking_level)
    ]
    if analysis.score:
        sentences += [to_sentence(describe_breast_score(analysis, side)) for side in Side]
        sentences += [*findings.explanations, *describe_benign_scores(analysis)]
    sentences += [*map(to_sentence, describe_outputs(analysis)), *analysis.notes, *findings.notices]
    children = [
        create_text_item(codes.DCM.ImpressionDescription, " ".join(sentences), HAS_PROPERTIES),
        *create_algorithm_items(findings, HAS_PROPERTIES),
        *(_create_mark_item(findings, marked_image, mark) for marked_image, mark in findings.marks),
    ]
    summary = create_code_item(codes.DCM.CADProcessingAndFindingsSummary, _select_summary_code(findings))
    return add_children(summary, children)


def _select_summary_code(findings: Findings) -> Code:
    """Return the processing and findings summary, which is often all that a workstation shows of the impression."""
    dcm = codes.DCM
    if findings.analysis.score is None:
        return cast(Code, dcm.NoAlgorithmsSucceededWithoutFindings)
    if findings.verdict.is_partial:
        with_findings = dcm.NotAllAlgorithmsSucceededWithFindings
        without_findings = dcm.NotAllAlgorithmsSucceededWithoutFindings
    else:
        with_findings = dcm.AllAlgorithmsSucceededWithFindings
        without_findings = dcm.AllAlgorithmsSucceededWithoutFindings
    # A model without maps can flag an exam and mark nothing, which must not be reported as "without findings".
    is_flagged = findings.verdict.status is VerdictStatus.ABOVE
    return cast(Code, with_findings if findings.marks or is_flagged else without_findings)


def _create_mark_item(findings: Findings, marked_image: MarkedImage, mark: Mark) -> sr.ContentItem:
    """Return an Individual Impression (TID 4003) that contains `mark` as a Single Image Finding (TID 4006).

    Presentation is required, so that a workstation shows the same marks as the other kinds of result.
    """
    intent = codes.DCM.PresentationRequiredRenderingDeviceIsExpectedToPresent
    name, entry_number = format_mark_name(mark), 1 + findings.images.index(marked_image)
    properties = [
        create_code_item(codes.DCM.RenderingIntent, intent, HAS_CONCEPT_MOD),
        *sr.TrackingIdentifier(findings.compute_tracking_uid(name), name),
        *create_algorithm_items(findings, HAS_PROPERTIES),
        _create_coordinates(codes.DCM.Center, "POINT", np.array([mark.centre]), entry_number),
        _create_coordinates(codes.DCM.Outline, "POLYLINE", mark.ring, entry_number),
        create_text_item(codes.DCM.SelectedRegionDescription, describe_mark(marked_image, mark), HAS_PROPERTIES),
    ]
    children = [
        create_code_item(codes.DCM.RenderingIntent, intent, HAS_CONCEPT_MOD),
        add_children(create_code_item(codes.DCM.SingleImageFinding, _FINDING), properties),
    ]
    return create_container(_INDIVIDUAL_IMPRESSION, children, INFERRED_FROM)


def _create_coordinates(name: Code, graphic_type: str, points: Float64Array, entry_number: int) -> sr.ContentItem:
    coordinates = sr.ScoordContentItem(name, graphic_type, to_column_row(points), relationship_type=HAS_PROPERTIES)
    return add_children(coordinates, _create_library_references([entry_number], "SELECTED FROM"))


def _create_processing_summaries(findings: Findings, entry_count: int) -> list[sr.ContentItem]:
    """Return the summaries of detections (the marks) and of analyses (the scores), following TID 4015 to 4018."""
    dcm = codes.DCM
    if findings.verdict.status is VerdictStatus.NOT_ASSESSED:
        return [create_code_item(name, dcm.NotAttempted) for name in (dcm.SummaryOfDetections, dcm.SummaryOfAnalyses)]

    def create_summary(name: Code, success: Code, failure: Code, performed: Code, task: Code) -> sr.ContentItem:
        task_item = add_children(create_code_item(performed, task), create_algorithm_items(findings, HAS_PROPERTIES))
        add_children(task_item, _create_library_references(range(1, entry_count + 1), HAS_PROPERTIES.value))
        status, heading = (dcm.Succeeded, success) if findings.analysis.score else (dcm.Failed, failure)
        return add_children(create_code_item(name, status), [create_container(heading, [task_item], INFERRED_FROM)])

    detection_codes = dcm.SuccessfulDetections, dcm.FailedDetections, dcm.DetectionPerformed, _FINDING
    analysis_codes = dcm.SuccessfulAnalyses, dcm.FailedAnalyses, dcm.AnalysisPerformed, _OVERALL_ANALYSIS
    return [
        create_summary(dcm.SummaryOfDetections, *detection_codes)
        if findings.has_maps or not findings.analysis.score
        else create_code_item(dcm.SummaryOfDetections, dcm.NotAttempted),
        create_summary(dcm.SummaryOfAnalyses, *analysis_codes),
    ]
