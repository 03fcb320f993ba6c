"""Decoding and validation of pixel data in every transfer syntax that is in clinical use.

The result is an array of *codes*: the unsigned words in the file, before masking to BitsStored and sign extension.
"""

import hashlib
import struct
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames

from dicom_ai.arrays import StoredPixelArray
from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.headers.attributes import get_number, get_term, get_text
from dicom_ai.mammogram.headers.parsing import read_pixel_data, translate_parse_errors

type _Shape = tuple[int, int]

MAX_DIMENSION = 10_000  # the largest mammograms have 7080 rows
MIN_DIMENSION = 32
_MAX_OVERSHOOT = 1.25  # how far lossy compression can exceed the maximum code, as a factor


_SIZE_MISMATCH = "corrupt pixel data: the compressed picture's size is not the header's"

_MAX_COMPARED_ROWS = 256
_MAX_LABEL_FRACTION = 0.02  # of the image area

_MAX_SEGMENTS = 100_000
_MAX_TILES = 4096
_MAX_BLOCKS = 200_000  # the largest mammogram has 10,000 code-blocks of the default 64 × 64 pixels
_START_OF_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)
_COD, _COC, _SOT, _SOD = 0x52, 0x53, 0x90, 0x93


def get_stored_shape(header: Dataset) -> _Shape:
    """Return the rows and columns in `header`.

    Raises:
        UnusableImageError: Unless `header` describes a greyscale image within the size and bit-depth limits.
    """
    rows, columns = int(get_number(header, "Rows", 0)), int(get_number(header, "Columns", 0))
    if not rows or not columns:
        raise UnusableImageError("the file holds no image")
    if not MIN_DIMENSION <= min(rows, columns) <= max(rows, columns) <= MAX_DIMENSION:
        raise UnusableImageError(f"{rows} × {columns} pixels: a side must have {MIN_DIMENSION} to {MAX_DIMENSION:,}")
    is_greyscale = get_term(header, "PhotometricInterpretation") in ("MONOCHROME1", "MONOCHROME2")
    if not is_greyscale or get_number(header, "SamplesPerPixel", 1) != 1:
        raise UnusableImageError("not a greyscale image")
    bits_allocated = get_number(header, "BitsAllocated", 0)
    if bits_allocated not in (8, 16) or not 8 <= get_number(header, "BitsStored", bits_allocated) <= bits_allocated:
        raise UnusableImageError("the pixels do not have 8 to 16 bits")
    return rows, columns


def get_transfer_syntax(header: Dataset) -> str:
    """Return the transfer syntax UID of `header`, or DICOM's default transfer syntax if it has none."""
    return get_text(header.file_meta, "TransferSyntaxUID") or uid.ImplicitVRLittleEndian


def get_byte_order(header: Dataset) -> str:
    """Return the NumPy byte-order character for the transfer syntax of `header`."""
    return ">" if get_transfer_syntax(header) == uid.ExplicitVRBigEndian else "<"


def is_lossy(header: Dataset) -> bool:
    """Return whether the attributes or the transfer syntax of `header` indicate lossy compression at any time."""
    return get_term(header, "LossyImageCompression") in ("01", "1") or get_transfer_syntax(header) in _LOSSY_SYNTAXES


def decode_pixels(header: Dataset, source: Path | Dataset) -> StoredPixelArray:
    """Return the stored codes of `source`, whose pixel format `header` describes.

    Raises:
        UnusableImageError: If the pixel data is absent or corrupt, or exceeds a limit.
    """
    shape, syntax = get_stored_shape(header), get_transfer_syntax(header)
    if syntax not in TRANSFER_SYNTAXES:
        raise UnusableImageError("the transfer syntax is not supported")
    if isinstance(source, Path):
        data = read_pixel_data(source)
    else:
        with translate_parse_errors():
            data = source.get("PixelData")
    if not data or not isinstance(data, bytes | bytearray):
        raise UnusableImageError("the pixel data is missing or cut off")
    bytes_per_pixel = int(get_number(header, "BitsAllocated", 0)) // 8
    if syntax in _NATIVE_SYNTAXES:
        return _decode_native(data, shape, np.dtype(f"{get_byte_order(header)}u{bytes_per_pixel}"))
    try:
        frame = next(generate_frames(bytes(data), number_of_frames=1))
        if syntax == uid.RLELossless:
            return _decode_rle(frame, shape, bytes_per_pixel)
        # Decoders silently pad a truncated stream, so check for the end marker.
        if b"\xff\xd9" not in frame.rstrip(b"\0")[-16:]:
            raise UnusableImageError("truncated pixel data: the compressed picture has no end")
        parse_frame_header, decoder = _CODECS[syntax]
        frame_header = parse_frame_header(frame)
        if (frame_header.rows, frame_header.columns, frame_header.components) != (*shape, 1):
            raise UnusableImageError(_SIZE_MISMATCH)
        codes: StoredPixelArray = decoder(frame)
    except RuntimeError, ValueError, IndexError, StopIteration, struct.error:
        raise UnusableImageError("corrupt pixel data: it cannot be decompressed") from None
    if codes.shape != shape or codes.itemsize > 2:
        raise UnusableImageError(_SIZE_MISMATCH)
    return _enforce_code_range(header, codes, frame_header.bits)


def hash_pixels(codes: StoredPixelArray) -> str:
    """Return the hexadecimal SHA-256 of `codes`, which is the same in every lossless transfer syntax."""
    return hashlib.sha256(np.ascontiguousarray(codes, "<u2").data).hexdigest()


def _enforce_code_range(header: Dataset, decoded: NDArray[Any], stream_bits: int) -> StoredPixelArray:
    """Return `decoded` as unsigned codes. Values that exceed HighBit are accepted, clipped or rejected."""
    codes: StoredPixelArray = decoded.view(f"u{decoded.itemsize}")
    if get_number(header, "PixelRepresentation", 0):
        return codes
    if decoded.dtype.kind == "i":  # the encoder treated the top bit as a sign, and the decoder extended it
        codes = np.asarray(codes & min(2**stream_bits - 1, np.iinfo(codes.dtype).max), codes.dtype)
    max_code, syntax = _get_max_code(header), get_transfer_syntax(header)
    if codes.max() <= max_code:
        return codes
    fits_stream_bits = int(codes.max()) < 2**stream_bits
    if syntax not in _LOSSLESS_CODECS:
        # Clip compression overshoot, which would wrap from white to black when the high bits are masked.
        return codes if fits_stream_bits and codes.max() > _MAX_OVERSHOOT * max_code else codes.clip(max=max_code)
    # Lossless JPEG has no checksum, but it codes differences between pixels, so corruption puts values out of range.
    # Many encoders always declare 16 bits, so a 16-bit stream is no evidence of more bits than BitsStored.
    may_be_corrupt = _LOSSLESS_CODECS[syntax] is not _JPEG_2000 and stream_bits == 16
    if fits_stream_bits and (not may_be_corrupt or _has_overlay_in_high_bits(codes, max_code)):
        return codes
    raise UnusableImageError("corrupt pixel data: values have more bits than the header allows")


def _decode_native(data: bytes | bytearray, shape: _Shape, dtype: np.dtype[Any]) -> StoredPixelArray:
    pixel_count = shape[0] * shape[1]
    excess_bytes = len(data) - pixel_count * dtype.itemsize
    if excess_bytes < 0:
        raise UnusableImageError(f"truncated pixel data: {len(data):,} of {len(data) - excess_bytes:,} bytes")
    # Trailing zeros are padding (PS3.5 8.1.1), unless they suggest that Columns is too small, which shears the image.
    fills_whole_columns = excess_bytes % (shape[0] * dtype.itemsize) == 0
    is_padding = not fills_whole_columns and data.count(0, len(data) - excess_bytes) == excess_bytes
    if excess_bytes >= min(shape) * dtype.itemsize and not is_padding:
        raise UnusableImageError("corrupt pixel data: there is more than Rows and Columns describe")
    return np.frombuffer(data, dtype, pixel_count).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _decode_rle(frame: bytes, shape: _Shape, bytes_per_pixel: int) -> StoredPixelArray:
    """Decode one PackBits segment per byte plane (PS3.5 G). `imagecodecs.dicomrle_decode` crashes on bad offsets."""
    segment_count, *offsets = struct.unpack_from(f"<{bytes_per_pixel + 1}I", frame)
    if segment_count != bytes_per_pixel:
        raise ValueError(f"segment_count is {segment_count}, but bytes_per_pixel is {bytes_per_pixel}")
    pixel_count = shape[0] * shape[1]
    codes = np.zeros(pixel_count, f"u{bytes_per_pixel}")
    for start, end in pairwise([*offsets, len(frame)]):
        segment = np.frombuffer(imagecodecs.packbits_decode(frame[start:end], out=pixel_count + 1), np.uint8)
        codes <<= 8
        codes |= segment[:pixel_count].reshape(pixel_count)
    return codes.reshape(shape)


# Bits above HighBit. They can hold a retired overlay, garbage, or part of the image.


def _get_max_code(header: Dataset) -> int:
    """Return the largest code that the HighBit of `header` allows."""
    high_bit = get_number(header, "HighBit", get_number(header, "BitsAllocated", 16) - 1)
    return int(2 ** (int(high_bit) % 16 + 1)) - 1


def _has_overlay_in_high_bits(codes: StoredPixelArray, max_code: int) -> bool:
    """Return whether the low bits of `codes` are continuous wherever the bits above `max_code` change."""
    _, low_bit_differences = _compute_differences_at_high_bit_edges(codes, max_code)
    return low_bit_differences.size > 0 and bool(np.quantile(low_bit_differences, 0.75) < max_code / 8)


def correct_bit_depth(header: Dataset, codes: StoredPixelArray) -> Dataset:
    """Return `header`, or a copy with a larger BitsStored if masking `codes` would wrap from white to black."""
    max_code = _get_max_code(header)
    if get_number(header, "PixelRepresentation", 0) or codes.max() <= max_code:
        return header
    code_differences, low_bit_differences = _compute_differences_at_high_bit_edges(codes, max_code)
    if not code_differences.size or _has_overlay_in_high_bits(codes, max_code):
        return header
    is_continuous = np.median(code_differences) < np.median(low_bit_differences)
    if not is_continuous and np.mean(codes > max_code) < _MAX_LABEL_FRACTION:  # a burned-in label with all bits set
        return header
    bits = int(codes.max()).bit_length()
    corrected = Dataset(dict(header.items()))  # a shallow copy, so changed elements must be replaced
    corrected.file_meta = header.file_meta
    corrected.add_new("BitsStored", "US", bits)
    corrected.add_new("HighBit", "US", bits - 1)
    return corrected


def _compute_differences_at_high_bit_edges(
    codes: StoredPixelArray, max_code: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the differences in whole codes, and in low bits only, between neighbours whose high bits differ."""
    row_indices = np.flatnonzero(codes.max(axis=1) > max_code)
    rows = codes[row_indices[:: 1 + len(row_indices) // _MAX_COMPARED_ROWS]].astype(np.int32)
    changes = np.diff(rows & ~max_code) != 0
    return np.abs(np.diff(rows)[changes]), np.abs(np.diff(rows & max_code)[changes])


# Codestream headers. Decoders allocate memory from these and not from the DICOM header, so they are validated first.
# Each parser raises ValueError, IndexError or struct.error for a corrupt stream.


class _FrameHeader(NamedTuple):
    """The image dimensions that a codestream declares."""

    rows: int
    columns: int
    components: int
    bits: int


def _parse_jpeg_header(stream: bytes) -> _FrameHeader:
    """Return the frame header of the JPEG or JPEG-LS `stream` (ITU-T T.81 B.2.2, T.87 C.2.2)."""
    offset = 2
    for _ in range(_MAX_SEGMENTS):
        marker, length = struct.unpack_from(">xBH", stream, offset)
        if marker in _START_OF_FRAME_MARKERS:
            bits, rows, columns, components = struct.unpack_from(">BHHB", stream, offset + 4)
            return _FrameHeader(rows, columns, components, bits)
        offset += 1 if marker == 0xFF else 2 + length
    raise ValueError(f"no frame header in the first {_MAX_SEGMENTS} segments")


def _strip_jp2_boxes(stream: bytes) -> bytes:
    """Return the JPEG 2000 codestream in `stream`, without the JP2 boxes that some encoders prepend."""
    return stream[stream.index(b"\xff\x4f\xff\x51") :]


def _parse_jpeg_2000_header(stream: bytes) -> _FrameHeader:
    """Return the frame header of `stream` (ITU-T T.800 A.5.1).

    Tiny tiles, code-blocks or precincts are rejected, because decoding them would allocate gigabytes.
    """
    stream = _strip_jp2_boxes(stream)
    right, bottom, left, top, tile_width, tile_height, components, depth = struct.unpack_from(">8x6I8xHB", stream)
    if right * bottom > _MAX_TILES * tile_width * tile_height:
        raise ValueError(f"more than {_MAX_TILES} tiles")
    for levels, block_width, block_height, _, _, *precincts in _iter_coding_styles(stream):
        # Sizes are exponents of 2, and each level has a quarter of the next one's pixels (A.6.1).
        exponents = [size % 16 + size // 16 + 2 * (levels - level) for level, size in enumerate(precincts)]
        if right * bottom >> min([block_width + block_height + 4, *exponents]) > _MAX_BLOCKS:
            raise ValueError(f"more than {_MAX_BLOCKS} code-blocks or precincts")
    return _FrameHeader(bottom - top, right - left, components, depth % 128 + 1)


def _iter_coding_styles(stream: bytes) -> Iterator[bytes]:
    """Yield the parameters of each COD and COC segment in the main header and the tile headers of `stream`."""
    offset, tile_end = 2, 0
    for _ in range(_MAX_SEGMENTS):
        if offset + 4 > len(stream) or stream[offset : offset + 2] == b"\xff\xd9":
            return
        marker, length = struct.unpack_from(">xBH", stream, offset)
        if marker in (_COD, _COC):
            yield stream[offset + (9 if marker == _COD else 6) : offset + 2 + length][:38]
        elif marker == _SOT:
            tile_end = offset + (struct.unpack_from(">I", stream, offset + 6)[0] or len(stream))
        offset = tile_end if marker == _SOD else offset + 2 + length
    raise ValueError(f"more than {_MAX_SEGMENTS} segments")


_NATIVE_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
)
type _Codec = tuple[Callable[[bytes], _FrameHeader], Callable[[bytes], Any]]
_JPEG: _Codec = _parse_jpeg_header, lambda frame: imagecodecs.jpeg8_decode(frame)
_JPEG_LS: _Codec = _parse_jpeg_header, lambda frame: imagecodecs.jpegls_decode(frame)
_JPEG_2000: _Codec = (
    _parse_jpeg_2000_header,
    lambda frame: imagecodecs.jpeg2k_decode(_strip_jp2_boxes(frame)),
)
_LOSSLESS_CODECS: dict[str, _Codec] = {
    uid.JPEGLosslessSV1: _JPEG,
    uid.JPEGLossless: _JPEG,
    uid.JPEGLSLossless: _JPEG_LS,
    uid.JPEG2000Lossless: _JPEG_2000,
    uid.HTJ2KLossless: _JPEG_2000,
    uid.HTJ2KLosslessRPCL: _JPEG_2000,
}
_CODECS: dict[str, _Codec] = _LOSSLESS_CODECS | {
    uid.JPEGLSNearLossless: _JPEG_LS,
    uid.JPEG2000: _JPEG_2000,
    uid.HTJ2K: _JPEG_2000,
    uid.JPEGExtended12Bit: _JPEG,
    uid.JPEGBaseline8Bit: _JPEG,
}
_LOSSY_SYNTAXES = (uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit)

# Lossless first, so that an SCP that accepts the first match never negotiates lossy compression.
TRANSFER_SYNTAXES = tuple(uid.UID(syntax) for syntax in (*_NATIVE_SYNTAXES, uid.RLELossless, *_CODECS))
