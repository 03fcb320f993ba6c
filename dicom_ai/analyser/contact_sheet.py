"""A preview of a model's input: thumbnails with the crop and the network's window drawn in. It needs no weights."""

import textwrap
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dicom_ai import RESEARCH_ONLY
from dicom_ai.arrays import FloatArray
from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.find import Study
from dicom_ai.mammogram.headers.attributes import get_device_name
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.read import read_exam
from dicom_ai.mammogram.summary import describe_usability, replace_unprintable
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.models.manifest import Manifest, Origin, merge_reading_settings
from dicom_ai.models.protocol import Framing, TensorInputFamily
from dicom_ai.models.registry import PUBLISHED_MODELS, find_family
from dicom_ai.settings.options import DEFAULT_MODEL
from dicom_ai.settings.reading import ReadingSettings

CROP_COLOUR, WINDOW_COLOUR = (255, 176, 0), (86, 180, 233)  # distinguishable with colour vision deficiency
_BACKGROUND_COLOUR, _TEXT_COLOUR = (32, 32, 32), (230, 230, 230)
_COLUMN_COUNT, _TILE_WIDTH, _TILE_HEIGHT, _GAP, _LINE_HEIGHT, _CAPTION_LINE_COUNT = 4, 380, 440, 12, 18, 4
_SHEET_WIDTH = _COLUMN_COUNT * (_TILE_WIDTH + _GAP) + _GAP
_FONT = ImageFont.load_default(14)

# A family's default design is the published one, so the default model can be previewed without being installed.
_DEFAULT_MANIFEST = Manifest(
    name=DEFAULT_MODEL,
    family=PUBLISHED_MODELS[DEFAULT_MODEL],
    origin=Origin.NYU,
    licence="",
    design={},
    input=NYU_INPUT_NEEDS,
)


class Framer:
    """Reads and crops studies as a model does, without loading its weights."""

    def __init__(self, model: str | None, site: ReadingSettings) -> None:
        """Use the manifest of `model`, or of the default model if it is None, with the device settings of `site`."""
        self._manifest = find_bundle(model).manifest if model else _DEFAULT_MANIFEST
        self._family = find_family(self._manifest.family)
        self._reading = merge_reading_settings(self._manifest, site)

    def frame(self, study: Study) -> tuple[Exam, Sequence[Framing]]:
        """Return the exam that the model would receive for `study`, and the framing of each of its images."""
        exam = read_exam(study, self._manifest.input, self._reading)
        return self._family.frame(self._manifest, exam)

    def describe_input(self) -> str | None:
        """Return the shape and the preprocessing of the input tensor, or None if the family does not provide them."""
        return self._family.describe_input(self._manifest) if isinstance(self._family, TensorInputFamily) else None

    def build_input_tensors(self, exam: Exam) -> Sequence[FloatArray]:
        """Return the network input for each image of `exam`, which `frame` returned.

        Raises:
            DicomAiError: The model's family does not provide one tensor for each image.
        """
        if not isinstance(self._family, TensorInputFamily):
            raise DicomAiError(
                f"`tensors` needs a `model` with one input tensor for each image, such as an ONNX model. "
                f"{self._manifest.name} is of the family {self._manifest.family}."
            )
        return self._family.build_input_tensors(self._manifest, exam)


def render_strip(exam: Exam, framings: Sequence[Framing]) -> Image.Image:
    """Return the part of a sheet for `exam`: a heading, its notes, and a tile for each of `framings`."""
    heading = [f"Study {exam.study_instance_uid}: {describe_usability(exam)}", *exam.notes]
    heading += [f"Left out: {reason}" for reason in dict.fromkeys(entry.reason for entry in exam.left_out)]
    top = _GAP + len(heading) * _LINE_HEIGHT + _GAP // 2
    row_height = _TILE_HEIGHT + _CAPTION_LINE_COUNT * _LINE_HEIGHT + _GAP
    row_count = -(-len(framings) // _COLUMN_COUNT)
    strip = Image.new("RGB", (_SHEET_WIDTH, top + row_count * row_height), _BACKGROUND_COLOUR)
    _draw_text(strip, _GAP, _GAP, heading)
    for index, (image, framing) in enumerate(zip(exam.images, framings, strict=True)):
        row, column = divmod(index, _COLUMN_COUNT)
        x, y = _GAP + column * (_TILE_WIDTH + _GAP), top + row * row_height
        strip.paste(_render_tile(image, framing), (x, y))
        caption = [f"{image.view}  {get_device_name(image.header)}"[:52], *textwrap.wrap(image.presentation, 54)]
        _draw_text(strip, x, y + _TILE_HEIGHT + 4, caption[:_CAPTION_LINE_COUNT])
    return strip


def render_sheet(strips: Sequence[Image.Image]) -> Image.Image:
    """Return `strips` stacked vertically below a legend."""
    y = _GAP + _LINE_HEIGHT
    sheet = Image.new("RGB", (_SHEET_WIDTH, y + sum(strip.height for strip in strips)), _BACKGROUND_COLOUR)
    _draw_text(sheet, _GAP, _GAP, [f"The model's input. Orange: the crop. Blue: the network's window. {RESEARCH_ONLY}"])
    for strip in strips:
        sheet.paste(strip, (0, y))
        y += strip.height
    return sheet


def _render_tile(image: Mammogram, framing: Framing) -> Image.Image:
    """Return a thumbnail of the working image, scaled so that the window fits even if it extends past the image."""
    row_count, column_count = image.pixels.shape
    outlines = [[(box.left, box.top), (box.right, box.bottom)] for box in (framing.window, framing.crop)]
    boxes = np.array([[(0, 0), (column_count, row_count)], *outlines])  # two corners each, as (x, y)
    crop = framing.crop
    max_value = image.pixels[int(crop.top) : int(crop.bottom), int(crop.left) : int(crop.right)].max()
    boxes -= boxes.min(axis=(0, 1))
    scale = min((_TILE_WIDTH, _TILE_HEIGHT) / boxes.max(axis=(0, 1)))
    image_box, window_box, crop_box = np.rint(boxes * scale).astype(int)
    thumbnail_size = np.maximum(image_box[1] - image_box[0], 1).tolist()
    thumbnail = cv2.resize(image.pixels, thumbnail_size, interpolation=cv2.INTER_AREA)
    tile = Image.new("RGB", (_TILE_WIDTH, _TILE_HEIGHT), _BACKGROUND_COLOUR)
    tile.paste(Image.fromarray(cv2.convertScaleAbs(thumbnail, alpha=255 / int(max_value))), image_box[0].tolist())
    for box, colour, width in ((window_box, WINDOW_COLOUR, 3), (crop_box, CROP_COLOUR, 1)):
        ImageDraw.Draw(tile).rectangle([*box[0], *np.maximum(box[1] - 1, box[0])], outline=colour, width=width)
    return tile


def _draw_text(canvas: Image.Image, x: int, y: int, lines: Sequence[str]) -> None:
    for index, line in enumerate(lines):
        text = replace_unprintable(line[:240]).replace("×", "x")  # Pillow's default font has no multiplication sign
        ImageDraw.Draw(canvas).text((x, y + index * _LINE_HEIGHT), text, _TEXT_COLOUR, _FONT)
