"""Drawing primitives: text blocks, the layout of a mammogram, colour maps and marks.

A block is an RGB array with a black background. Points are (row, column), and the first pixel spans 0 to 1.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache
from typing import Protocol

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dicom_ai.analyser.analysis import VerdictStatus
from dicom_ai.analyser.marks import Mark, MarkedImage
from dicom_ai.arrays import Float64Array, UInt8Array
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.views import Side
from dicom_ai.models.prediction import Box, ImageMap, ImagePrediction
from reports.findings import NOT_NORMAL_NOTICE, Findings, to_ascii

type Colour = tuple[int, int, int]

BLACK, WHITE, GREY, YELLOW, ORANGE = (0, 0, 0), (255, 255, 255), (185, 185, 185), (240, 228, 66), (255, 150, 60)
MARK_COLOUR = (255, 255, 0)  # nearly white on a greyscale display
# No verdict is green, because no score shows that an exam is normal.
_VERDICT_COLOURS = {
    VerdictStatus.ABOVE: ORANGE,
    VerdictStatus.PARTIAL: YELLOW,
    VerdictStatus.NOT_ANALYSED: YELLOW,
    VerdictStatus.NOT_ASSESSED: YELLOW,
}
_LINE_SPACING = 1.3
_BRACKET_ARM_FRACTION = 0.25  # of the side of a mark's bounding box
_MIN_SCORE_LEVEL = 0.2  # maps of real mammograms are broad, so lower values are not coloured


class Palette(Enum):
    """A colour scale from 0 to 1 that is readable with red-green colour blindness."""

    SCORE = auto()  # the contribution of each location to a score
    MALIGNANT_HEATMAP = auto()
    BENIGN_HEATMAP = auto()


class Layout(Protocol):
    """A geometric transform from a stored image to a rendered image."""

    def transform_image(self, values: UInt8Array) -> UInt8Array:
        """Return the transform of `values`, which cover the stored image at any resolution."""

    def transform_points(self, points: Float64Array) -> Float64Array:
        """Return the locations in the rendered image of the stored image's `points`."""


@dataclass(frozen=True, eq=False)
class StoredLayout:
    """The whole image in its stored orientation, resized to `shape`."""

    image: Mammogram
    shape: tuple[int, int]

    def transform_image(self, values: UInt8Array) -> UInt8Array:
        """Return `values` resized, without rotation or mirroring."""
        return _resize_image(values, self.shape)

    def transform_points(self, points: Float64Array) -> Float64Array:
        """Return `points` scaled like the image."""
        return np.asarray(points * np.divide(self.shape, self.image.placement.stored_shape))


@dataclass(frozen=True, eq=False)
class HangingLayout:
    """The breast's crop as radiologists hang it: upright, with a left breast facing right and vice versa."""

    prediction: ImagePrediction
    scale: float  # relative to the model's working resolution

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the rendered image."""
        row_count, column_count = (max(int(length * self.scale), 1) for length in self._crop.shape)
        return row_count, column_count

    def transform_image(self, values: UInt8Array) -> UInt8Array:
        """Return `values` in the model's orientation, cropped, resized, and mirrored for a right breast."""
        placement, crop = self.prediction.image.placement, self._crop
        upright = np.asarray(placement.to_working_orientation(values), np.uint8)
        row_scale, column_scale = np.divide(upright.shape, placement.working_shape)
        rows = slice(round(crop.top * row_scale), round(crop.bottom * row_scale))
        columns = slice(round(crop.left * column_scale), round(crop.right * column_scale))
        resized = _resize_image(upright[rows, columns], self.shape)
        return np.ascontiguousarray(np.fliplr(resized)) if self._is_mirrored else resized

    def transform_points(self, points: Float64Array) -> Float64Array:
        """Return `points` after the same steps as `transform_image`."""
        crop = self._crop
        upright = self.prediction.image.placement.to_working(points)
        crop_fractions = (upright - (crop.top, crop.left)) / crop.shape
        if self._is_mirrored:
            crop_fractions[:, 1] = 1 - crop_fractions[:, 1]
        return np.asarray(crop_fractions * self.shape)

    @property
    def _crop(self) -> Box:
        return self.prediction.breast.on_working(self.prediction.image)

    @property
    def _is_mirrored(self) -> bool:
        return self.prediction.image.view.side is Side.RIGHT


def _resize_image(values: UInt8Array, shape: tuple[int, int]) -> UInt8Array:
    interpolation = cv2.INTER_AREA if shape < values.shape else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(values, shape[::-1], interpolation=interpolation), np.uint8)


def create_blank(height: float, width: float) -> UInt8Array:
    """Return a black block of `height` by `width` pixels."""
    return np.zeros((round(height), round(width), 3), np.uint8)


def paste_block(canvas: UInt8Array, block: UInt8Array, top: int, left: int) -> None:
    """Copy `block` into `canvas` with its corner at `top` and `left`. The block must fit."""
    canvas[top : top + block.shape[0], left : left + block.shape[1]] = block


def stack_horizontally(blocks: Sequence[UInt8Array], gap: int) -> UInt8Array:
    """Return `blocks` from left to right, aligned at the top and `gap` pixels apart."""
    canvas = create_blank(max(map(len, blocks)), sum(block.shape[1] + gap for block in blocks) - gap)
    left = 0
    for block in blocks:
        paste_block(canvas, block, 0, left)
        left += block.shape[1] + gap
    return canvas


def add_margin(block: UInt8Array, margin: int) -> UInt8Array:
    """Return `block` with a black border of `margin` pixels."""
    return np.pad(block, [(margin, margin), (margin, margin), (0, 0)])


def render_text(text: str, width: int, font_size: float, colour: Colour = WHITE) -> UInt8Array:
    """Return `text` as a left-aligned paragraph that is wrapped to `width`."""
    lines = _wrap_text(to_ascii(text), width, font_size)
    return np.vstack([render_line([(line, 0, "l")], width, font_size, colour) for line in lines])


def render_line(
    cells: Sequence[tuple[str, float, str]], width: int, font_size: float, colour: Colour = WHITE
) -> UInt8Array:
    """Return one line of text.

    Args:
        cells: For each piece of text, the text, its position as a fraction of `width`, and its Pillow anchor: "l", "m"
            or "r".
    """
    canvas = Image.new("RGB", (width, round(font_size * _LINE_SPACING)))
    draw = ImageDraw.Draw(canvas)
    for text, fraction, anchor in cells:
        draw.text((round(fraction * width), round(font_size)), text, colour, _load_font(font_size), anchor=f"{anchor}s")
    return np.array(canvas)


def render_verdict(findings: Findings, width: int, title_font_size: float, font_size: float) -> UInt8Array:
    """Return the headline of `findings`, with its title in `title_font_size` and the other lines in `font_size`."""
    verdict, headline = findings.verdict, findings.headline
    lines = [
        (headline.title, title_font_size, _VERDICT_COLOURS.get(verdict.status, WHITE)),
        (headline.missing_views, font_size, YELLOW),
        (headline.score, font_size, WHITE),
        (NOT_NORMAL_NOTICE if verdict.is_inconclusive else "", 0.75 * font_size, WHITE),
        (headline.threshold, 0.75 * font_size, GREY),
    ]
    return np.vstack([render_text(line, width, size, colour) for line, size, colour in lines if line])


@lru_cache(maxsize=32)
def _load_font(font_size: float) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(round(font_size))


def _wrap_text(text: str, width: int, font_size: float) -> list[str]:
    """Return `text` as lines of at most `width` pixels, broken at spaces where possible."""
    font, lines = _load_font(font_size), []
    while font.getlength(text) > width:
        max_length = bisect_right(range(len(text)), float(width), key=lambda end: font.getlength(text[: end + 1]))
        space_index = text.rfind(" ", 1, max_length + 1)
        break_index = space_index if space_index > 0 else max(max_length, 1)
        lines.append(text[:break_index])
        text = text[break_index:].lstrip()
    return [*lines, text]


def render_marked_image(marked_image: MarkedImage, layout: Layout) -> UInt8Array:
    """Return `marked_image` in `layout` with its marks. It has no colour map, which would hide a lesion's margins."""
    canvas = to_rgb(layout.transform_image(marked_image.image.display))
    draw_marks(canvas, marked_image.marks, layout)
    return canvas


def has_visible_colour(marked_image: MarkedImage) -> bool:
    """Return whether the colour map of `marked_image` is strong enough anywhere to tint its thumbnail."""
    return marked_image.colour is not None and bool(marked_image.colour.cells.max() > _MIN_SCORE_LEVEL)


def render_thumbnail(marked_image: MarkedImage, layout: Layout) -> UInt8Array:
    """Return `marked_image` in `layout`, tinted to show where its score comes from."""
    greyscale = layout.transform_image(marked_image.image.display)
    if marked_image.colour is None:
        return to_rgb(greyscale)
    return apply_palette(greyscale, compute_levels(marked_image.colour, layout), Palette.SCORE)


def to_rgb(greyscale: UInt8Array) -> UInt8Array:
    """Return an RGB copy of `greyscale`."""
    return np.asarray(cv2.cvtColor(greyscale, cv2.COLOR_GRAY2RGB), np.uint8)


def compute_levels(image_map: ImageMap, layout: Layout) -> UInt8Array:
    """Return `image_map` in `layout`, with its range of 0 to 1 scaled to 0 to 255."""
    return layout.transform_image(np.rint(image_map.cells.clip(0, 1) * 255).astype(np.uint8))


def apply_palette(greyscale: UInt8Array, levels: UInt8Array, palette: Palette) -> UInt8Array:
    """Return `greyscale` tinted with the colours of `palette` at `levels`. Black pixels stay black."""
    tinted: UInt8Array = _build_lookup_table(palette).take(levels.astype(np.uint16) * 256 + greyscale, axis=0)
    return tinted


def render_colour_bar(
    title: str, end_labels: tuple[str, str], palette: Palette, width: int, font_size: float
) -> UInt8Array:
    """Return `palette` as it appears on dense tissue, with `title` between `end_labels` below it."""
    levels = np.tile(np.rint(np.linspace(0, 255, width)).astype(np.uint8), (round(font_size * 0.7), 1))
    labels = render_line([(end_labels[0], 0, "l"), (title, 0.5, "m"), (end_labels[1], 1, "r")], width, font_size, GREY)
    return np.vstack([apply_palette(np.full_like(levels, 170), levels, palette), labels])


def render_score_bar(width: int, font_size: float) -> UInt8Array:
    """Return the legend of `render_thumbnail`, `width` pixels wide."""
    return render_colour_bar("Source of the score", ("less", "more"), Palette.SCORE, width, font_size)


@cache
def _build_lookup_table(palette: Palette) -> UInt8Array:
    """Return the RGB colour at index `256 * level + grey`. At every level, brighter tissue stays brighter."""
    levels = np.linspace(0, 1, 256)
    # Opacity rises steeply from `min_level` to `knee_level`. Raw heatmaps are shown from close to 0.
    min_level, knee_level, max_opacity = (_MIN_SCORE_LEVEL, 0.6, 0.6) if palette is Palette.SCORE else (0.1, 0.4, 0.75)
    if palette is Palette.BENIGN_HEATMAP:
        channel_ranges = (30, 60), (100, 230), (255, 255)
        hues = np.stack([np.interp(levels, [min_level, 1], limits) for limits in channel_ranges], axis=1)
    else:
        # Plasma from magenta upwards has no blue, and its lightness rises steadily, which suits any colour vision.
        indices = np.interp(levels, [min_level, 1], [100, 240]).astype(np.uint8)
        hues = cv2.applyColorMap(indices[:, None], cv2.COLORMAP_PLASMA)[:, 0, ::-1].astype(np.float64)
    opacity = np.interp(levels, [min_level, knee_level, 1], [0, 0.73 * max_opacity, max_opacity])[:, None, None]
    greys = np.arange(256)[None, :, None]
    brightness = np.interp(greys, [0, 1, 200, 255], [0, 0.5, 1.05, 1.1])
    colours = (1 - opacity) * greys + opacity * hues[:, None] * brightness
    return np.asarray(np.rint(colours.clip(0, 255)).reshape(-1, 3), np.uint8)


def format_mark_label(mark: Mark) -> str:
    """Return the text that is drawn beside `mark`."""
    return f"AI {mark.number}"


def compute_brackets(mark: Mark, image_marks: Sequence[Mark]) -> list[Float64Array]:
    """Return the corners of the bounding box of `mark`, each as a polyline of three points in the stored image.

    Skin markers appear in mammograms as rings, dots, lines, triangles and squares, so a mark has none of those shapes.
    A corner that would cover the tissue inside another of `image_marks` is omitted.
    """
    (top, left), (bottom, right) = mark.ring.min(axis=0), mark.ring.max(axis=0)
    arm_height, arm_width = _BRACKET_ARM_FRACTION * (bottom - top), _BRACKET_ARM_FRACTION * (right - left)
    brackets = [
        np.array([(row + row_offset, column), (row, column), (row, column + column_offset)])
        for row, row_offset in ((top, arm_height), (bottom, -arm_height))
        for column, column_offset in ((left, arm_width), (right, -arm_width))
    ]
    other_rings = [other_mark.ring.astype(np.float32) for other_mark in image_marks if other_mark is not mark]
    return [
        bracket
        for bracket in brackets
        if not any(cv2.pointPolygonTest(ring, point, False) > 0 for ring in other_rings for point in bracket.tolist())
    ]


def draw_marks(canvas: UInt8Array, marks: Sequence[Mark], layout: Layout) -> None:
    """Draw the brackets and labels of `marks` on `canvas`, with black edges so that they show on white tissue."""
    rings = [layout.transform_points(mark.ring) for mark in marks]
    mark_boxes = [np.array([ring.min(axis=0), ring.max(axis=0)]) for ring in rings]
    occupied_boxes = list(mark_boxes)
    for mark, box in zip(marks, mark_boxes, strict=True):
        side_length = float(np.ptp(box, axis=0).max())
        line_width = max(round(side_length / 44), 2)
        edge_width = line_width + 3
        # OpenCV takes (x, y) from the centre of the first pixel, here in units of 1/16 pixel (`shift=4`).
        polylines = [
            np.rint((layout.transform_points(bracket)[:, ::-1] - 0.5) * 16).astype(np.int32)
            for bracket in compute_brackets(mark, marks)
        ]
        for colour, thickness in (BLACK, edge_width), (MARK_COLOUR, line_width):
            cv2.polylines(canvas, polylines, False, colour, thickness, cv2.LINE_8, shift=4)
        label = _render_mark_label(mark, max(0.2 * side_length, 16))[: canvas.shape[0], : canvas.shape[1]]
        label_box = _locate_label(box, label.shape[:2], edge_width, occupied_boxes, canvas.shape[:2])
        paste_block(canvas, label, *label_box[0].astype(int))
        occupied_boxes.append(label_box)


def _render_mark_label(mark: Mark, font_size: float) -> UInt8Array:
    """Return the label of `mark` in black on a filled rectangle, which no radiopaque marker resembles."""
    label, font = format_mark_label(mark), _load_font(font_size)
    width, height = round(font.getlength(label) + 0.6 * font_size), round(_LINE_SPACING * font_size)
    canvas = Image.new("RGB", (width, height), MARK_COLOUR)
    ImageDraw.Draw(canvas).text((width / 2, height / 2), label, BLACK, font, "mm", stroke_width=font_size / 40)
    return add_margin(np.asarray(canvas), 2)


def _locate_label(
    mark_box: Float64Array,
    label_shape: Sequence[int],
    gap: int,
    occupied_boxes: Sequence[Float64Array],
    canvas_shape: Sequence[int],
) -> Float64Array:
    """Return the box beside `mark_box` and inside the canvas that overlaps `occupied_boxes` least.

    A box is its top left and bottom right points.
    """
    (top, left), (bottom, right) = mark_box
    height, width = label_shape
    corners = [(row, column) for row in (top - gap - height, bottom + gap) for column in (left, right - width)]
    corners += [(top, right + gap), (top, left - gap - width)]
    top_lefts = np.rint(corners).clip(0, np.subtract(canvas_shape, label_shape))
    # Without these annotations, mypy needs minutes to resolve NumPy's overloads.
    candidates: Float64Array = np.stack([top_lefts, top_lefts + label_shape], axis=1)
    occupied: Float64Array = np.array(occupied_boxes)
    starts: Float64Array = np.maximum(candidates[:, None, 0], occupied[:, 0])
    ends: Float64Array = np.minimum(candidates[:, None, 1], occupied[:, 1])
    overlaps = ends - starts
    return np.asarray(candidates[overlaps.clip(0).prod(axis=2).sum(axis=1).argmin()])
