import struct

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import generate_frames

from dicom_ai.mammogram.pixels.decoding import TRANSFER_SYNTAXES
from tests.mammogram.images import (
    get_exclusion_reason,
    make_breast,
    make_image,
    make_lut_item,
    read_image,
    save_dataset,
)
from tests.mammogram.syntaxes import IMAGECODECS_ENCODERS, make_encapsulated_image, save_encoded_image

LOSSY_SYNTAXES = (uid.JPEGLSNearLossless, uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit)
LOSSLESS_SYNTAXES = [uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.HTJ2KLossless]


def encode_stream(syntax, directory):
    return next(
        generate_frames(pydicom.dcmread(save_encoded_image(syntax, directory / "a")).PixelData, number_of_frames=1)
    )


@pytest.mark.parametrize("syntax", TRANSFER_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_every_supported_transfer_syntax_is_decoded(syntax, tmp_path):
    mammogram = read_image(save_encoded_image(syntax, tmp_path / "a"))
    assert mammogram.header.file_meta.TransferSyntaxUID == syntax
    assert any("with loss" in note for note in mammogram.notes) == (syntax in LOSSY_SYNTAXES)
    if syntax in LOSSY_SYNTAXES:
        assert np.corrcoef(mammogram.pixels.ravel(), make_breast().ravel())[0, 1] > 0.999
        assert not mammogram.pixels[:, 150:].any()
    else:
        assert np.array_equal(mammogram.pixels, make_breast())
        assert mammogram.digest == read_image(make_image()).digest


def test_big_endian_voi_lut_is_applied(tmp_path):
    path = save_encoded_image(uid.ExplicitVRBigEndian, tmp_path / "a", VOILUTSequence=[make_lut_item(np.arange(4096))])
    assert np.array_equal(read_image(path).pixels, make_breast() * 16)


@pytest.mark.parametrize("syntax", [uid.JPEG2000Lossless, uid.HTJ2KLossless])
@pytest.mark.parametrize(
    ("values", "bits"), [((make_breast() - 2048).astype(np.int16), 12), ((make_breast() // 16).astype(np.uint8), 8)]
)
def test_signed_and_8_bit_compressed_data_is_decoded(syntax, values, bits):
    dataset = make_encapsulated_image(
        syntax, IMAGECODECS_ENCODERS[syntax](values), bits=bits, PixelRepresentation=int(values.min() < 0)
    )
    assert np.array_equal(read_image(dataset).pixels, values - values.min())


def test_earlier_lossy_compression_adds_note():
    assert any("with loss" in note for note in read_image(make_image(LossyImageCompression="01")).notes)


def test_out_of_range_values_are_clipped_when_lossy_and_rejected_when_lossless():
    values = make_breast().astype(np.uint16)
    values[100, 20] = 4100
    stream = imagecodecs.jpegls_encode(values)
    assert read_image(make_encapsulated_image(uid.JPEGLSNearLossless, stream)).pixels[100, 20] == 4095
    assert "more bits" in get_exclusion_reason(make_encapsulated_image(uid.JPEGLSLossless, stream))


def encode_jpeg_2000(values, bits):
    return imagecodecs.jpeg2k_encode(values, level=0, codecformat="j2k", bitspersample=bits)


def encode_jpeg_lossless(values, bits):
    return imagecodecs.jpeg8_encode(values, lossless=True, predictor=1, bitspersample=bits)


ENCODERS = [
    (uid.JPEG2000, encode_jpeg_2000),
    (uid.JPEG2000Lossless, encode_jpeg_2000),
    (uid.JPEGLosslessSV1, encode_jpeg_lossless),
]


@pytest.mark.parametrize(("syntax", "encode"), ENCODERS)
def test_stream_bit_depth_overrides_smaller_bits_stored(syntax, encode):
    mammogram = read_image(make_encapsulated_image(syntax, encode(4 * make_breast().astype(np.uint16), 14)))
    assert np.array_equal(mammogram.pixels, 4 * make_breast())
    assert mammogram.presentation.startswith("14 bits, not the header's 12")


def test_uncompressed_values_above_bits_stored_do_not_wrap():
    assert np.array_equal(read_image(make_image(stored=16 * make_breast())).pixels, 16 * make_breast())


@pytest.mark.parametrize(("syntax", "encode"), ENCODERS)
@pytest.mark.parametrize("bit", [12, 15])
def test_overlay_in_high_bit_is_masked(syntax, encode, bit):
    values = make_breast().astype(np.uint16)
    values[60:80, 20:180] |= 1 << bit
    assert np.array_equal(read_image(make_encapsulated_image(syntax, encode(values, 16))).pixels, make_breast())


def test_lossless_jpeg_with_out_of_range_offset_is_rejected():
    values = make_breast().astype(np.uint16)
    values[150:] += 2000
    assert "more bits" in get_exclusion_reason(
        make_encapsulated_image(uid.JPEGLosslessSV1, encode_jpeg_lossless(values, 16))
    )


def test_signed_stream_is_decoded_when_header_is_unsigned():
    values = np.where(make_breast() < 2048, make_breast(), make_breast() - 4096).astype(np.int16)
    assert np.array_equal(
        read_image(make_encapsulated_image(uid.JPEG2000Lossless, encode_jpeg_2000(values, 12))).pixels, make_breast()
    )


def test_trailing_zeros_are_accepted_as_padding():
    assert np.array_equal(read_image(make_image(PixelData=make_image().PixelData + bytes(4096))).pixels, make_breast())


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_truncated_or_wrongly_sized_stream_is_rejected(syntax, tmp_path):
    stream = encode_stream(syntax, tmp_path)
    assert "pixel data" in get_exclusion_reason(make_encapsulated_image(syntax, stream[: len(stream) * 3 // 4]))
    assert "corrupt pixel data" in get_exclusion_reason(make_encapsulated_image(syntax, stream, Rows=250))


def test_rle_offset_outside_stream_is_rejected(tmp_path):
    stream = bytearray(encode_stream(uid.RLELossless, tmp_path))
    struct.pack_into("<I", stream, 8, 0x7F000000)
    assert "corrupt pixel data" in get_exclusion_reason(make_encapsulated_image(uid.RLELossless, stream))


def test_jpeg_2000_with_tiny_precincts_is_rejected_before_decoding(tmp_path, monkeypatch):
    stream = bytearray(imagecodecs.jpeg2k_encode(np.zeros((1000, 1000), np.uint16), codecformat="j2k", reversible=True))
    cod_offset = stream.index(b"\xff\x52")
    resolution_count = stream[cod_offset + 9] + 1
    stream[cod_offset + 3] += resolution_count
    stream[cod_offset + 4] |= 1
    stream[cod_offset + 14 : cod_offset + 14] = b"\x11" * resolution_count
    monkeypatch.setattr(imagecodecs, "jpeg2k_decode", lambda stream: pytest.fail("jpeg2k_decode was called"))
    assert "corrupt pixel data" in get_exclusion_reason(
        make_encapsulated_image(uid.JPEG2000, stream, Rows=1000, Columns=1000)
    )


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"PixelData": bytes(1000)}, "truncated pixel data: 1,000 of 104,000 bytes"),
        ({"PixelData": None}, "missing"),
        ({"Columns": 198}, "more than Rows and Columns"),
        ({"PixelData": make_breast().astype("<u2").tobytes() + b"\1" * 4096}, "more than Rows and Columns"),
        ({"Rows": 65535, "Columns": 65535}, "a side must have 32 to 10,000"),
        ({"Rows": None}, "no image"),
        ({"PhotometricInterpretation": "RGB", "SamplesPerPixel": 3}, "not a greyscale"),
        ({"BitsAllocated": 32}, "8 to 16 bits"),
    ],
)
def test_pixel_data_inconsistent_with_header_is_rejected(attributes, expected, tmp_path):
    assert expected in get_exclusion_reason(save_dataset(make_image(**attributes), tmp_path / "a"))


def test_unsupported_transfer_syntax_is_rejected():
    assert "not supported" in get_exclusion_reason(make_encapsulated_image(uid.MPEG2MPML, bytes(100)))
