"""The Grayscale Softcopy Presentation States, which annotate the source images and keep their default appearance."""

from dataclasses import astuple

import numpy as np
from highdicom import pr
from highdicom.color import CIELabColor
from pydicom import Dataset
from pydicom.uid import GrayscaleSoftcopyPresentationStateStorage
from pydicom.valuerep import format_number_as_ds

from dicom_ai.analyser.marks import Mark, MarkedImage
from dicom_ai.mammogram.headers.attributes import get_items, get_number
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.pixels import presentation
from reports.envelope import create_envelope
from reports.findings import Findings, describe_breast_score, to_ascii
from reports.images.drawing import MARK_COLOUR, compute_brackets, format_mark_label
from reports.settings import ResultKind
from reports.sources import Instance, create_dataset, create_series_references, to_column_row

_LAYER_NAME = "AI"


def build_presentation_states(findings: Findings) -> list[Dataset]:
    """Return a presentation state for each analysed image of `findings`."""
    return [_build_presentation_state(findings, marked_image) for marked_image in findings.images]


def _build_presentation_state(findings: Findings, marked_image: MarkedImage) -> Dataset:
    image, marks = marked_image.image, marked_image.marks
    source = Instance.from_image(image)
    result = create_envelope(findings, ResultKind.PRESENTATION_STATE, GrayscaleSoftcopyPresentationStateStorage, "PR")
    result.ContentLabel, result.ContentDescription = "AI_OUTLINES", result.SeriesDescription
    result.ContentCreatorName = None
    result.Laterality = None  # the series covers both breasts
    result.ReferencedSeriesSequence = create_series_references([source], "ReferencedImageSequence")
    result.DisplayedAreaSelectionSequence = [_create_displayed_area(image)]
    result.update(_create_greyscale_transforms(image))

    annotation = create_dataset(GraphicLayer=_LAYER_NAME, ReferencedImageSequence=[source.to_dataset()])
    annotation.TextObjectSequence = [_create_caption(findings, marked_image), *map(_create_mark_label, marks)]
    if marks:
        brackets = [bracket for mark in marks for bracket in compute_brackets(mark, marks)]
        annotation.GraphicObjectSequence = [
            pr.GraphicObject("POLYLINE", to_column_row(bracket), "PIXEL") for bracket in brackets
        ]
    result.GraphicAnnotationSequence = [annotation]
    layer = pr.GraphicLayer(_LAYER_NAME, 1, "Marks and scores", CIELabColor.from_rgb(*MARK_COLOUR))
    layer.GraphicLayerRecommendedDisplayGrayscaleValue = 0xFFFF
    result.GraphicLayerSequence = [layer]
    return result


def _create_displayed_area(image: Mammogram) -> Dataset:
    """Return a Displayed Area Selection item that covers the whole of `image`."""
    row_count, column_count = image.placement.stored_shape
    area = create_dataset(
        DisplayedAreaTopLeftHandCorner=[1, 1],
        DisplayedAreaBottomRightHandCorner=[column_count, row_count],
        PresentationSizeMode="SCALE TO FIT",
    )
    if image.pitch_mm:
        area.PresentationPixelSpacing = list(map(format_number_as_ds, image.pitch_mm))
    else:
        area.PresentationPixelAspectRatio = [1, 1]
    return area


def _create_greyscale_transforms(image: Mammogram) -> Dataset:
    """Return the transforms that the overlay of `image` uses. A presentation state overrides the image's own."""
    header, voi = image.header, image.voi
    transforms = create_dataset(PresentationLUTShape="INVERSE" if image.inverted else "IDENTITY")
    if isinstance(voi, presentation.VoiTable) or get_items(header, "ModalityLUTSequence"):
        transforms.SoftcopyVOILUTSequence = [create_dataset(VOILUTSequence=[_create_voi_lut(image)])]
        return transforms
    transforms.RescaleSlope = format_number_as_ds(float(get_number(header, "RescaleSlope", 1) or 1))
    transforms.RescaleIntercept = format_number_as_ds(float(get_number(header, "RescaleIntercept", 0)))
    transforms.RescaleType = "US"
    if voi:
        centre, width = map(format_number_as_ds, (voi.centre, voi.width))
        window = create_dataset(WindowCenter=centre, WindowWidth=width, VOILUTFunction=voi.function)
        transforms.SoftcopyVOILUTSequence = [window]
    return transforms


def _create_voi_lut(image: Mammogram) -> Dataset:
    """Return one 16-bit LUT from stored values to grey levels. Scanners' LUTs of 10 to 14 bits are invalid here."""
    curve = presentation.build_grey_curve(image.header, image.voi)
    stored_values, indices = np.unique(presentation.compute_stored_values(image.header), return_index=True)
    brightness = curve.levels[indices] / curve.white
    entries = np.rint(0xFFFF * (1 - brightness if curve.inverted else brightness)).astype("<u2")
    first_value = int(stored_values[0])
    lut = Dataset()
    lut.add_new("LUTDescriptor", "SS" if first_value < 0 else "US", [len(stored_values) % 2**16, first_value, 16])
    lut.add_new("LUTData", "OW", entries.tobytes())
    return lut


def _create_caption(findings: Findings, marked_image: MarkedImage) -> pr.TextObject:
    """Return the verdict and the warnings, in the upper corner opposite the chest wall."""
    lines = [
        *astuple(findings.headline),
        f"{marked_image.name}. {describe_breast_score(findings.analysis, marked_image.image.view.side)}",
        findings.model_label,
        *findings.replacement_notices,
        *findings.warnings,
    ]
    placement = marked_image.image.placement
    corners = placement.to_stored(np.array([[0.01, 0.55], [0.13, 0.99]]) * placement.working_shape)
    (top, left), (bottom, right) = np.sort(corners, axis=0).tolist()
    caption = "\r\n".join(to_ascii(line) for line in lines if line)
    return pr.TextObject(caption, "PIXEL", bounding_box=(left, top, right, bottom), text_justification="LEFT")


def _create_mark_label(mark: Mark) -> pr.TextObject:
    """Return the label of `mark`, anchored at its top right corner because viewers draw text to the right."""
    anchor = float(mark.ring[:, 1].max()), float(mark.ring[:, 0].min())
    return pr.TextObject(format_mark_label(mark), "PIXEL", anchor_point=anchor, anchor_point_visible=False)
