"""Decoding of PNG, JPEG and PGM files, and conversion of arrays to greyscale codes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dicom_ai.arrays import UInt16Array
from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.headers.parsing import MAX_FILE_BYTES, MB, translate_parse_errors
from dicom_ai.mammogram.pixels.decoding import MAX_DIMENSION, MIN_DIMENSION

_PILLOW_FORMATS = ("PNG", "JPEG", "PPM")  # the PPM plugin reads PGM
_MAX_CODE = 2**16 - 1
# JPEG compression adds small differences between the channels of a grey image, and a burned-in label may be coloured.
_MAX_CHANNEL_DIFFERENCE = 0.04  # relative to the image's maximum
_MAX_COLOURED_FRACTION = 0.01  # of the image area


class RasterInfo(NamedTuple):
    """The properties of a raster file that are known without decoding it."""

    pixel_count: int
    file_format: str  # Pillow's name for it
    exif_orientation: int

    @property
    def is_lossy(self) -> bool:
        """Whether the file format compresses with loss."""
        return self.file_format == "JPEG"


def read_raster_info(path: Path) -> RasterInfo:
    """Return the properties in the header of the raster file at `path`.

    Raises:
        UnusableImageError: If the file is unreadable, has several frames or exceeds a size limit.
    """
    with translate_parse_errors(), _translate_decoder_errors():  # the first also suppresses Pillow's warnings
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UnusableImageError(f"the file is larger than {MAX_FILE_BYTES // MB} MB")
        with Image.open(path, formats=_PILLOW_FORMATS) as image:
            _check_dimensions(image.height, image.width)
            if getattr(image, "n_frames", 1) > 1:
                raise UnusableImageError("image with several frames")
            exif = Image.Image.getexif(image)  # the PNG plugin's override would decode the pixels
            return RasterInfo(image.height * image.width, image.format or "", exif.get(ExifTags.Base.Orientation, 1))


def decode_raster(path: Path, info: RasterInfo, *, inverted: bool) -> UInt16Array:
    """Return the greyscale codes of the file at `path`, which `info` describes, with its EXIF orientation applied.

    For `inverted`, see `convert_to_greyscale`.

    Raises:
        UnusableImageError: If the file is corrupt, or the image is in colour.
    """
    with _translate_decoder_errors():
        if info.file_format == "PNG":  # Pillow would reduce 16-bit RGB and grey with alpha to 8 bits
            samples = imagecodecs.png_decode(path.read_bytes())
        else:
            with Image.open(path, formats=_PILLOW_FORMATS) as image:
                samples = np.asarray(image.convert("RGB") if image.mode == "CMYK" else image)
    greyscale = Image.fromarray(convert_to_greyscale(samples, inverted=inverted))
    greyscale.getexif()[ExifTags.Base.Orientation] = info.exif_orientation
    return np.asarray(ImageOps.exif_transpose(greyscale), np.uint16)


def convert_to_greyscale(samples: NDArray[Any], *, inverted: bool) -> UInt16Array:
    """Return `samples` as one channel of unsigned codes.

    Args:
        samples: Rows × columns, with an optional last axis of grey, grey and alpha, RGB or RGBA. The values are whole
            numbers from 0 to 65,535, or floats from 0 to 1.
        inverted: Whether air is white. Transparent pixels become air.

    Raises:
        UnusableImageError: If the shape or the values are unsupported, or the image is in colour.
    """
    if samples.ndim not in (2, 3) or (samples.ndim == 3 and not 1 <= samples.shape[2] <= 4):
        raise UnusableImageError(f"the shape is {samples.shape}, not (rows, columns) or (rows, columns, channels)")
    _check_dimensions(*samples.shape[:2])
    channels = np.atleast_3d(_convert_to_codes(samples))
    codes = _merge_rgb_channels(channels[..., :3]) if channels.shape[2] >= 3 else channels[..., 0]
    if channels.shape[2] in (2, 4):
        is_visible = channels[..., -1] > 0
        codes = np.where(is_visible, codes, codes.max(where=is_visible, initial=0) if inverted else 0)
    return np.ascontiguousarray(codes, np.uint16)


def _check_dimensions(row_count: int, column_count: int) -> None:
    if not MIN_DIMENSION <= min(row_count, column_count) <= max(row_count, column_count) <= MAX_DIMENSION:
        raise UnusableImageError(
            f"{row_count} × {column_count} pixels: a side must have {MIN_DIMENSION} to {MAX_DIMENSION:,}"
        )


def _convert_to_codes(samples: NDArray[Any]) -> UInt16Array:
    if samples.dtype.kind not in "uif":
        raise UnusableImageError(f"the pixels have dtype {samples.dtype}, not an integer or floating-point dtype")
    minimum, maximum = float(samples.min()), float(samples.max())
    is_float = samples.dtype.kind == "f"
    if is_float and 0 <= minimum <= maximum <= 1:
        return np.rint(samples.astype(np.float32) * _MAX_CODE).astype(np.uint16)
    if not 0 <= minimum <= maximum <= _MAX_CODE or (is_float and (samples % 1).any()):
        raise UnusableImageError(
            f"the pixel values range from {minimum:g} to {maximum:g}, "
            f"but must be whole numbers from 0 to {_MAX_CODE:,}, or floats from 0 to 1"
        )
    return samples.astype(np.uint16, copy=False)


def _merge_rgb_channels(rgb: UInt16Array) -> UInt16Array:
    """Return the luma of `rgb`, or raise if it is in colour: the luma of a colour map is not the original value."""
    red, green, blue = np.moveaxis(rgb, 2, 0)
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    if np.mean(brightest - darkest > _MAX_CHANNEL_DIFFERENCE * brightest.max()) > _MAX_COLOURED_FRACTION:
        raise UnusableImageError("not a greyscale image")
    return np.asarray(cv2.cvtColor(np.ascontiguousarray(rgb), cv2.COLOR_RGB2GRAY), np.uint16)


@contextmanager
def _translate_decoder_errors() -> Iterator[None]:
    """Convert a decoder's exception, whose message may contain the file name, into UnusableImageError."""
    try:
        yield
    except Image.DecompressionBombError:
        raise UnusableImageError(f"a side has over {MAX_DIMENSION:,} pixels") from None
    except UnidentifiedImageError:
        raise UnusableImageError("not a readable PNG, JPEG or PGM file") from None
    except (OSError, RuntimeError, SyntaxError, ValueError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise UnusableImageError(f"the file cannot be read: {error.strerror}") from None
        raise UnusableImageError("corrupt or truncated pixel data: it cannot be decompressed") from None
