"""The Secondary Captures that show one analysed image each: the overlay with its marks, and the raw heatmaps."""

import math

import cv2
import numpy as np
from pydicom import Dataset
from pydicom.valuerep import format_number_as_ds

from dicom_ai.analyser.marks import MarkedImage
from dicom_ai.arrays import BoolArray, UInt8Array
from reports.findings import Findings, describe_breast_score, describe_mark, format_breast_name, format_score, to_ascii
from reports.images import create_secondary_capture
from reports.images.drawing import (
    GREY,
    WHITE,
    YELLOW,
    HangingLayout,
    Palette,
    StoredLayout,
    add_margin,
    apply_palette,
    compute_levels,
    create_blank,
    draw_marks,
    has_visible_colour,
    paste_block,
    render_colour_bar,
    render_marked_image,
    render_score_bar,
    render_text,
    render_thumbnail,
    render_verdict,
    stack_horizontally,
    to_rgb,
)
from reports.settings import ResultKind
from reports.sources import get_patient_orientation

_MAX_STUDY_PIXELS = 6_100_000  # of all overlays together: 18.3 MB, which keeps a study's results under 25 MB
_MIN_OVERLAY_PIXELS = 600_000  # smaller sources are enlarged so that the caption is legible
_CAPTION_WIDTH, _THUMBNAIL_HEIGHT = 17, 10  # in multiples of the caption's font size
_MAX_ST_LENGTH = 1024  # the limit of the VR Short Text

_PANEL_PIXELS = 380_000
_MIN_PANEL_WIDTH = 400
_HEATMAP_FONT_SIZE = 20
_HEATMAP_MARGIN = 24
_HEATMAP_CAUTION = "Raw heat covers much ordinary tissue, also in a breast that scores low. It is no finding."


def build_overlays(findings: Findings) -> list[Dataset]:
    """Return an overlay for each image of `findings` that has a map: the stored image with its marks and a caption."""
    return [_build_overlay(findings, marked_image) for marked_image in findings.images if marked_image.colour]


def _build_overlay(findings: Findings, marked_image: MarkedImage) -> Dataset:
    image = marked_image.image
    max_pixels = math.inf if findings.settings.full_resolution else _MAX_STUDY_PIXELS / max(len(findings.images), 4)
    pixel_count = min(max(image.display.size, _MIN_OVERLAY_PIXELS), max_pixels)
    mammogram_shape, overlay = _render_overlay(findings, marked_image, pixel_count)
    while (total_pixels := overlay.size / 3) > max_pixels:  # the caption needed a margin, which enlarged the overlay
        pixel_count *= 0.99 * max_pixels / total_pixels
        mammogram_shape, overlay = _render_overlay(findings, marked_image, pixel_count)

    result = create_secondary_capture(findings, ResultKind.OVERLAY, overlay, [image])
    result.PatientOrientation = get_patient_orientation(image.header)
    description = to_ascii(f"Overlay on {marked_image.name}. Presentation: {image.presentation}")
    result.DerivationDescription = description[:_MAX_ST_LENGTH]
    if image.pitch_mm:
        pixel_spacing = np.multiply(image.pitch_mm, image.display.shape) / mammogram_shape
        result.PixelSpacing = [format_number_as_ds(round(float(spacing_mm), 6)) for spacing_mm in pixel_spacing]
    return result


def _render_overlay(
    findings: Findings, marked_image: MarkedImage, pixel_count: float
) -> tuple[tuple[int, int], UInt8Array]:
    """Return the shape of the mammogram when it is resized to `pixel_count` pixels, and the captioned overlay."""
    scale = math.sqrt(pixel_count / marked_image.image.display.size)
    height, width = (int(length * scale) for length in marked_image.image.display.shape)
    mammogram = render_marked_image(marked_image, StoredLayout(marked_image.image, (height, width)))
    caption = _render_caption(findings, marked_image, font_size=math.sqrt(pixel_count) / 54)
    return (height, width), _add_caption(mammogram, caption)


def _add_caption(mammogram: UInt8Array, caption: UInt8Array) -> UInt8Array:
    """Return `mammogram` with `caption` over an entirely black area, or else in a new margin on the right."""
    height, width, _ = caption.shape
    max_top, max_left = mammogram.shape[0] - height, mammogram.shape[1] - width
    if min(max_top, max_left) >= 0:
        for top in 0, max_top, max_top // 2:
            for left in max_left, 0:
                if not mammogram[top : top + height, left : left + width].any():
                    paste_block(mammogram, caption, top, left)
                    return mammogram
    return stack_horizontally([mammogram, caption], gap=0)


def _render_caption(findings: Findings, marked_image: MarkedImage, font_size: float) -> UInt8Array:
    analysis, side = findings.analysis, marked_image.image.view.side
    width, small_font_size = round(_CAPTION_WIDTH * font_size), 0.85 * font_size
    gap = create_blank(0.6 * font_size, width)
    blocks = [
        render_text(marked_image.name, width, 2.2 * font_size),
        render_text(f"{format_breast_name(side)}, malignant score", width, font_size, GREY),
        render_text(format_score(analysis.breasts[side].malignant), width, 1.8 * font_size),
        *(render_text(describe_mark(marked_image, mark), width, font_size) for mark in marked_image.marks),
        gap,
        render_text("The exam", width, font_size, GREY),
        render_verdict(findings, width, 1.15 * font_size, font_size),
        gap,
    ]
    if has_visible_colour(marked_image):
        thumbnail = _render_caption_thumbnail(marked_image, width, _THUMBNAIL_HEIGHT * font_size)
        blocks += [thumbnail, render_score_bar(width, small_font_size), gap]
    notes = [findings.model_label, *findings.replacement_notices]
    if analysis.notes:
        notes.append("See the notes in the summary or report.")
    blocks += [render_text(note, width, small_font_size, GREY) for note in notes]
    blocks += [render_text(warning, width, small_font_size, YELLOW) for warning in findings.warnings]
    return add_margin(np.vstack(blocks), round(font_size))


def _render_caption_thumbnail(marked_image: MarkedImage, width: int, max_height: float) -> UInt8Array:
    """Return the colour map of `marked_image`, oriented like the overlay and centred in a block of `width`."""
    row_count, column_count = marked_image.image.display.shape
    scale = min(max_height / row_count, width / column_count)
    shape = math.ceil(row_count * scale), max(int(column_count * scale), 1)
    thumbnail = render_thumbnail(marked_image, StoredLayout(marked_image.image, shape))
    return _centre_block(thumbnail, 1.03 * len(thumbnail), width)


def _centre_block(block: UInt8Array, height: float, width: int) -> UInt8Array:
    """Return `block` at the top centre of a black block of `height` and `width`."""
    canvas = create_blank(height, width)
    paste_block(canvas, block, 0, (width - block.shape[1]) // 2)
    return canvas


def build_heatmaps(findings: Findings) -> list[Dataset]:
    """Return each image of `findings` beside its raw heatmaps, whatever its score, as in Figure 2 of Condon et al."""
    return [
        create_secondary_capture(
            findings, ResultKind.HEATMAPS, _render_heatmaps(findings, marked_image), [marked_image.image]
        )
        for marked_image in findings.images
        if marked_image.prediction.heat
    ]


def _render_heatmaps(findings: Findings, marked_image: MarkedImage) -> UInt8Array:
    panels = stack_horizontally(_render_panels(marked_image, findings.settings.outline_level), _HEATMAP_MARGIN)
    width, font_size = panels.shape[1], _HEATMAP_FONT_SIZE
    breast_score = describe_breast_score(findings.analysis, marked_image.image.view.side)
    blocks = [
        render_text(str(findings.headline), width, 1.2 * font_size, YELLOW if findings.verdict.is_partial else WHITE),
        render_text(f"{marked_image.name}. {breast_score}.", width, font_size),
        create_blank(font_size, width),
        panels,
        create_blank(font_size, width),
        render_text(f"{_HEATMAP_CAUTION} {findings.model_label}.", width, 0.9 * font_size, GREY),
        render_text(" ".join(findings.warnings + findings.replacement_notices), width, 0.9 * font_size, YELLOW),
    ]
    return add_margin(np.vstack(blocks), _HEATMAP_MARGIN)


def _render_panels(marked_image: MarkedImage, outline_level: float | None) -> list[UInt8Array]:
    """Return the plain image and a tinted copy for each heatmap, each above its legend."""
    prediction, font_size = marked_image.prediction, _HEATMAP_FONT_SIZE
    crop_pixels = math.prod(prediction.breast.on_working(marked_image.image).shape)
    layout = HangingLayout(prediction, math.sqrt(_PANEL_PIXELS / crop_pixels))
    greyscale = layout.transform_image(marked_image.image.display)
    height, width = len(greyscale) + font_size // 2, max(greyscale.shape[1], _MIN_PANEL_WIDTH)
    panels = [(to_rgb(greyscale), render_text(marked_image.name, width, 1.4 * font_size))]
    for title, heatmap, palette in (
        ("Benign heat", prediction.benign_heat, Palette.BENIGN_HEATMAP),
        ("Malignant heat", prediction.heat, Palette.MALIGNANT_HEATMAP),
    ):
        if heatmap is None:
            continue
        levels = compute_levels(heatmap, layout)
        canvas = apply_palette(greyscale, levels, palette)
        if outline_level:
            _draw_contours(canvas, (levels >= 255 * outline_level) & (greyscale > 0))
        if palette is Palette.MALIGNANT_HEATMAP:
            draw_marks(canvas, marked_image.marks, layout)
        panels.append((canvas, render_colour_bar(title, ("0", "1"), palette, width, font_size)))
    return [np.vstack([_centre_block(canvas, height, width), legend]) for canvas, legend in panels]


def _draw_contours(canvas: UInt8Array, mask: BoolArray) -> None:
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(canvas, contours, -1, GREY, 1, cv2.LINE_AA)
