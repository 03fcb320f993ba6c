"""The summary: one Secondary Capture with the verdict in its header, the four views, and details in its footer."""

from collections import Counter

import cv2
import numpy as np
from pydicom import Dataset

from dicom_ai.analyser.marks import MarkedImage
from dicom_ai.arrays import UInt8Array
from dicom_ai.mammogram.headers.attributes import get_date, get_text
from dicom_ai.mammogram.views import Side, View
from reports.findings import (
    UNVERIFIED_NOTICE,
    Findings,
    describe_benign_scores,
    describe_exclusion,
    describe_mark,
    describe_missing_views,
    describe_refusal,
    format_breast_name,
    format_score,
    to_sentence,
)
from reports.further_outputs import describe_outputs
from reports.images import create_secondary_capture
from reports.images.drawing import (
    GREY,
    WHITE,
    YELLOW,
    HangingLayout,
    add_margin,
    create_blank,
    has_visible_colour,
    paste_block,
    render_line,
    render_marked_image,
    render_score_bar,
    render_text,
    render_thumbnail,
    render_verdict,
    stack_horizontally,
)
from reports.settings import ResultKind

_VIEW_PAIRS = ((View.R_CC, View.L_CC), (View.R_MLO, View.L_MLO))  # each pair is displayed back to back
_IMAGE_WIDTH, _MAX_IMAGE_HEIGHT = 1680, 1260
_MARGIN = 32
_CONTENT_WIDTH = _IMAGE_WIDTH - 2 * _MARGIN
_FONT_SIZE = 21
_LABEL_HEIGHT = 44
_MAX_FOOTER_HEIGHT = 420
_THUMBNAIL_HEIGHT = 120
_MIN_TILE_ASPECT_RATIO = 0.4  # width to height, so that a label fits above the narrowest breast


def build_summary(findings: Findings) -> list[Dataset]:
    """Return the series of one summary image for `findings`."""
    images_by_view = _select_view_images(findings)
    header = _render_header(findings)
    footer = _shrink_to_height(_render_footer(findings, images_by_view), _MAX_FOOTER_HEIGHT)
    if images_by_view:
        body = _render_views(findings, images_by_view, _MAX_IMAGE_HEIGHT - len(header) - len(footer) - 4 * _MARGIN)
    else:
        heading = render_text("Reason", _CONTENT_WIDTH, _FONT_SIZE, GREY)
        reason = render_text(describe_refusal(findings.analysis), _CONTENT_WIDTH, 1.8 * _FONT_SIZE)
        body = np.vstack([heading, reason])
    gap = create_blank(_MARGIN, _CONTENT_WIDTH)
    pixel_array = add_margin(np.vstack([header, gap, body, gap, footer]), _MARGIN)
    source_images = [images_by_view[view].image for view in View if view in images_by_view]
    return [create_secondary_capture(findings, ResultKind.SUMMARY, pixel_array, source_images)]


def _select_view_images(findings: Findings) -> dict[View, MarkedImage]:
    """Return one image for each view. Of several, it is the one with the first mark, or else the strongest colour."""
    images_with_marks = [marked_image for marked_image, _ in findings.marks]
    images_by_colour = sorted(findings.images, key=lambda image: -image.colour.cells.max() if image.colour else 0)
    images_by_view: dict[View, MarkedImage] = {}
    for marked_image in (*images_with_marks, *images_by_colour):
        images_by_view.setdefault(marked_image.image.view, marked_image)
    return images_by_view


def _count_view_images(findings: Findings) -> Counter[View]:
    return Counter(marked_image.image.view for marked_image in findings.images)


def _describe_hidden_images(findings: Findings) -> list[str]:
    """Return a note that names the views with several images, or an empty list if every image is shown."""
    image_counts = _count_view_images(findings)
    views = [f"{view} has {image_counts[view]} images" for view in View if image_counts[view] > 1]
    return [f"{', '.join(views)}. All were analysed, and one image of each view is shown."] if views else []


def _render_header(findings: Findings) -> UInt8Array:
    """Return the verdict, beside the exam's identifiers, the time of the analysis, the model and the warnings."""
    details_width = 480
    study_date = get_date(findings.header, "StudyDate")
    details = [
        f"Accession {get_text(findings.header, 'AccessionNumber')[:64] or 'not given'}",
        f"Exam date {study_date.isoformat() if study_date else 'not given'}",
        f"Analysed {findings.analysed_at:%Y-%m-%d %H:%M}",
        findings.model_label,
    ]
    warnings = findings.warnings + findings.replacement_notices
    detail_blocks = [render_text(detail, details_width, _FONT_SIZE) for detail in details]
    detail_blocks += [render_text(warning, details_width, _FONT_SIZE, YELLOW) for warning in warnings]
    verdict_width = _CONTENT_WIDTH - details_width - _MARGIN
    verdict_blocks = [
        render_text("Mammography AI", verdict_width, _FONT_SIZE, GREY),
        render_verdict(findings, verdict_width, 3.2 * _FONT_SIZE, 1.7 * _FONT_SIZE),
    ]
    return stack_horizontally([np.vstack(verdict_blocks), np.vstack(detail_blocks)], _MARGIN)


def _render_views(findings: Findings, images_by_view: dict[View, MarkedImage], max_height: int) -> UInt8Array:
    """Return the four views at one scale, which is the largest that fits in `max_height`."""
    crop_shapes = {view: _get_crop_shape(marked_image) for view, marked_image in images_by_view.items()}
    height = max(crop_height for crop_height, _ in crop_shapes.values())
    widths = {view: max(crop_shapes.get(view, (0, 0))[1], _MIN_TILE_ASPECT_RATIO * height) for view in View}
    scale = min((max_height - _LABEL_HEIGHT) / height, (_CONTENT_WIDTH - 2 * _MARGIN) / sum(widths.values()))
    tile_shapes = {view: (int(height * scale), int(widths[view] * scale)) for view in View}
    tiles = {view: _render_tile(findings, view, images_by_view.get(view), scale, tile_shapes[view]) for view in View}
    pairs = [stack_horizontally([tiles[view] for view in pair], 2) for pair in _VIEW_PAIRS]
    unused_width = _CONTENT_WIDTH - sum(pair.shape[1] for pair in pairs)
    views = stack_horizontally(pairs, max(unused_width // 3, _MARGIN))
    canvas = create_blank(len(views), _CONTENT_WIDTH)
    paste_block(canvas, views, 0, (_CONTENT_WIDTH - views.shape[1]) // 2)
    return canvas


def _get_crop_shape(marked_image: MarkedImage) -> tuple[float, float]:
    return marked_image.prediction.breast.on_working(marked_image.image).shape


def _render_tile(
    findings: Findings, view: View, marked_image: MarkedImage | None, scale: float, shape: tuple[int, int]
) -> UInt8Array:
    """Return `view` below its name, with the chest wall at the edge that adjoins the other breast."""
    height, width = shape
    tile, is_right = create_blank(height, width), view.side is Side.RIGHT
    if marked_image:
        breast = render_marked_image(marked_image, HangingLayout(marked_image.prediction, scale))
        paste_block(tile, breast, top=(height - len(breast)) // 2, left=width - breast.shape[1] if is_right else 0)
    else:
        reason = "Not usable" if findings.analysis.exam.missing_views[view] else "Never received"
        placeholder = render_line([(reason, 0.5, "m")], width, 1.2 * _FONT_SIZE, YELLOW)
        paste_block(tile, placeholder, height // 2 - _FONT_SIZE, 0)
    name, label = marked_image.name if marked_image else view, create_blank(_LABEL_HEIGHT, width)
    if (image_count := _count_view_images(findings)[view]) > 1:
        name = f"{name} of {image_count}"
    cell = (name, 0.95, "r") if is_right else (name, 0.05, "l")  # above the chest wall
    paste_block(label, render_line([cell], width, 1.2 * _FONT_SIZE, WHITE if marked_image else YELLOW), 0, 0)
    return np.vstack([label, tile])


def _render_footer(findings: Findings, images_by_view: dict[View, MarkedImage]) -> UInt8Array:
    if findings.analysis.score is None:
        return np.vstack([*_render_output_lines(findings, _CONTENT_WIDTH), _render_notes(findings, _CONTENT_WIDTH)])
    blocks = [_render_scores(findings, 400), _render_mark_list(findings, images_by_view, 330)]
    images = [images_by_view[view] for pair in _VIEW_PAIRS for view in pair if view in images_by_view]
    if coloured_images := list(filter(has_visible_colour, images)):
        blocks.append(_render_thumbnails(coloured_images, 320))
    remaining_width = _CONTENT_WIDTH - sum(block.shape[1] + _MARGIN for block in blocks)
    return stack_horizontally([*blocks, _render_notes(findings, remaining_width)], _MARGIN)


def _render_scores(findings: Findings, width: int) -> UInt8Array:
    blocks = [render_text("Malignant score", width, 0.9 * _FONT_SIZE, GREY)]
    for side in Side.RIGHT, Side.LEFT:
        score = findings.analysis.breasts.get(side)
        value, colour = (format_score(score.malignant), WHITE) if score else ("not analysed", YELLOW)
        cells = [(format_breast_name(side), 0, "l"), (value, 0.9, "r")]
        blocks.append(render_line(cells, width, 1.2 * _FONT_SIZE, colour))
    blocks.append(create_blank(_FONT_SIZE / 3, width))
    blocks += [render_text(line, width, 0.75 * _FONT_SIZE, GREY) for line in describe_benign_scores(findings.analysis)]
    return np.vstack([*blocks, *_render_output_lines(findings, width)])


def _render_output_lines(findings: Findings, width: int) -> list[UInt8Array]:
    return [render_text(line, width, _FONT_SIZE) for line in describe_outputs(findings.analysis)]


def _render_mark_list(findings: Findings, images_by_view: dict[View, MarkedImage], width: int) -> UInt8Array:
    if not findings.has_maps:
        message = "This model does not show where its scores come from, so nothing is marked."
        return render_text(message, width, 0.9 * _FONT_SIZE)
    descriptions = [describe_mark(image, mark) for image, mark in findings.marks if image in images_by_view.values()]
    if hidden_numbers := [str(mark.number) for image, mark in findings.marks if image not in images_by_view.values()]:
        descriptions.append(f"On images not shown: mark {', '.join(hidden_numbers)}")
    return np.vstack(
        [
            render_text("Marks", width, 0.9 * _FONT_SIZE, GREY),
            *(render_text(description, width, _FONT_SIZE) for description in descriptions or ["None"]),
            create_blank(_FONT_SIZE / 3, width),
            render_text(findings.marking_rule, width, 0.75 * _FONT_SIZE, GREY),
        ]
    )


def _render_thumbnails(images: list[MarkedImage], width: int) -> UInt8Array:
    """Return the colour maps of `images` side by side, above their names and the colour bar."""
    cell_width, font_size = width // len(images), 0.75 * _FONT_SIZE
    canvas, names = create_blank(_THUMBNAIL_HEIGHT, width), []
    for index, marked_image in enumerate(images):
        crop_height, crop_width = _get_crop_shape(marked_image)
        scale = min(_THUMBNAIL_HEIGHT / crop_height, (cell_width - 4) / crop_width)
        thumbnail = render_thumbnail(marked_image, HangingLayout(marked_image.prediction, scale))
        centre = (index + 0.5) * cell_width
        paste_block(canvas, thumbnail, (_THUMBNAIL_HEIGHT - len(thumbnail)) // 2, int(centre - thumbnail.shape[1] / 2))
        names.append((marked_image.name, centre / width, "m"))
    return np.vstack([canvas, render_line(names, width, font_size), render_score_bar(width, font_size)])


def _render_notes(findings: Findings, width: int) -> UInt8Array:
    analysis = findings.analysis
    stated_reasons = {analysis.reason} if analysis.reason else set(analysis.exam.missing_views.values())
    exclusion_counts = Counter(
        sorted(describe_exclusion(image) for image in analysis.exam.left_out if image.reason not in stated_reasons)
    )
    exclusions = [
        f"Left out{f', {count} images' if count > 1 else ''}: {to_sentence(reason)}"
        for reason, count in exclusion_counts.items()
    ]
    notes = [*_describe_hidden_images(findings), *analysis.notes, *exclusions]
    return np.vstack(
        [
            *(render_text(line, width, 0.85 * _FONT_SIZE, YELLOW) for line in describe_missing_views(analysis)),
            *(render_text(note, width, 0.85 * _FONT_SIZE) for note in notes),
            render_text(" ".join([*findings.explanations, UNVERIFIED_NOTICE]), width, 0.75 * _FONT_SIZE, GREY),
        ]
    )


def _shrink_to_height(block: UInt8Array, max_height: int) -> UInt8Array:
    """Return `block` scaled down to at most `max_height` and padded to its width, so that no text is cut off."""
    if len(block) <= max_height:
        return block
    canvas = create_blank(max_height, block.shape[1])
    target_size = block.shape[1] * max_height // len(block), max_height
    paste_block(canvas, np.asarray(cv2.resize(block, target_size, interpolation=cv2.INTER_AREA)), 0, 0)
    return canvas
