import pickle
import struct
import zlib

import numpy as np
import pydicom
import pytest
from pydicom import uid

from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.headers import parsing
from dicom_ai.mammogram.headers.attributes import get_age_years
from dicom_ai.mammogram.headers.parsing import read_header
from tests.mammogram.images import get_exclusion_reason, make_breast, make_dataset, make_image, read_image, save_dataset

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # pydicom warns about the invalid values
UNDEFINED_LENGTH = 0xFFFFFFFF


def encode_element(tag, vr, value, length=None):
    return struct.pack("<2H2s2xI", tag >> 16, tag & 0xFFFF, vr, len(value) if length is None else length) + value


def encode_item(value, length=None):
    return struct.pack("<2HI", 0xFFFE, 0xE000, len(value) if length is None else length) + value


def save_with_inserted_bytes(tag, inserted, path):
    """Save an image to `path` with the bytes `inserted` before the element `tag`, and return `path`."""
    data = save_dataset(make_image(), path).read_bytes()
    offset = data.index(struct.pack("<2H", tag >> 16, tag & 0xFFFF))
    path.write_bytes(data[:offset] + inserted + data[offset:])
    return path


@pytest.mark.parametrize("depth", [17, 3000])
@pytest.mark.parametrize("length", [None, UNDEFINED_LENGTH])
def test_deeply_nested_sequences_are_rejected(depth, length, tmp_path):
    nested_sequence = b""
    item_end, sequence_end = (struct.pack("<2HI", 0xFFFE, tag, 0) if length else b"" for tag in (0xE00D, 0xE0DD))
    for _ in range(depth):
        nested_sequence = encode_element(
            0x00081140, b"SQ", encode_item(nested_sequence + item_end, length) + sequence_end, length
        )
    assert "nested over 16 deep" in get_exclusion_reason(
        save_with_inserted_bytes(0x00100020, nested_sequence, tmp_path / "a")
    )


@pytest.mark.parametrize("length", [None, UNDEFINED_LENGTH])
def test_excessive_element_count_is_rejected(length, tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_ELEMENTS", 500)
    long_sequence = encode_element(0x00081140, b"SQ", encode_item(b"") * 3000, length)
    assert "elements" in get_exclusion_reason(save_with_inserted_bytes(0x00100020, long_sequence, tmp_path / "a"))


def test_large_private_element_is_skipped(tmp_path):
    large_element = encode_element(0x00091010, b"OB", bytes(parsing.MAX_HEADER_BYTES + 2))
    assert np.array_equal(
        read_image(save_with_inserted_bytes(0x00100020, large_element, tmp_path / "a")).pixels, make_breast()
    )


def test_oversized_file_is_excluded_but_header_is_readable(tmp_path):
    path = save_dataset(make_image(), tmp_path / "a")
    with path.open("r+b") as file:
        file.truncate(parsing.MAX_FILE_BYTES + 1)
    assert get_exclusion_reason(path) == "the file is larger than 256 MB"
    assert read_header(path).PatientID == "P1"


def test_inflation_stops_at_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_FILE_BYTES", 2 * parsing.MAX_HEADER_BYTES)
    dataset = make_image(PixelData=bytes(parsing.MAX_FILE_BYTES))
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    monkeypatch.setattr(zlib, "decompress", lambda *_: pytest.fail("inflated with no limit"))
    assert "inflates to more than 32 MB" in get_exclusion_reason(save_dataset(dataset, tmp_path / "a"))


@pytest.mark.parametrize("implicit", [True, False])
def test_dataset_without_file_meta_is_read(implicit, tmp_path):
    dataset = make_image()
    del dataset.file_meta
    dataset.save_as(tmp_path / "a", implicit_vr=implicit, little_endian=True)
    assert np.array_equal(read_image(tmp_path / "a").pixels, make_breast())


@pytest.mark.parametrize(
    ("character_set", "name"), [("ISO_IR 100", "Müller^Zoë"), (["", "ISO 2022 IR 87"], "Mihon^Hanako=見本^花子")]
)
def test_non_ascii_names_are_decoded_and_survive_pickling(character_set, name, tmp_path):
    header = read_header(save_dataset(make_image(SpecificCharacterSet=character_set, PatientName=name), tmp_path / "a"))
    assert pickle.loads(pickle.dumps(header)).PatientName == name


@pytest.mark.parametrize("character_set", [b"ISO_IR 999", b"ISO_IR 192", b"ISO IR 100", b"UTF-8     "])
@pytest.mark.filterwarnings("error")
def test_invalid_character_set_is_tolerated_without_later_errors(character_set, tmp_path):
    path = save_dataset(make_image(SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë"), tmp_path / "a")
    path.write_bytes(path.read_bytes().replace(b"ISO_IR 100", character_set))
    header = read_image(path).header
    assert header.PatientID == "P1"
    assert "ller^Zo" in str(header)


def test_decimal_comma_is_parsed_and_non_numeric_value_is_rejected(tmp_path):
    path = save_dataset(make_image(), tmp_path / "a")
    data = path.read_bytes()
    path.write_bytes(data.replace(b"0.8\\0.8", b"0,8\\0,7"))
    assert read_image(path).pitch_mm == (0.8, 0.7)
    path.write_bytes(data.replace(b"0.8\\0.8", b"abc\\nan"))
    assert get_exclusion_reason(path) == "corrupt header: ImagerPixelSpacing is not a number"


def test_reading_does_not_modify_input_dataset(tmp_path):
    dataset = pydicom.dcmread(save_dataset(make_image(), tmp_path / "a"), defer_size=100)
    header = read_image(dataset).header
    header.PatientID = "changed"
    assert (dataset.PatientID, "PixelData" in dataset, "PixelData" in header) == ("P1", True, False)


@pytest.mark.parametrize(
    ("content", "expected"), [(None, "cannot be read: No such file"), (b"text" * 99, "not a DICOM")]
)
def test_read_header_raises_when_file_is_missing_or_not_dicom(content, expected, tmp_path):
    if content:
        (tmp_path / "a").write_bytes(content)
    with pytest.raises(UnusableImageError, match=expected):
        read_header(tmp_path / "a")


@pytest.mark.parametrize(
    ("patient_age", "birth_date", "age"),
    [
        ("054Y", "19000101", 54),
        ("541M", "", 45),
        ("61", "", 61),
        ("", "19640312", 61),
        ("000Y", "1964.01.05", 62),
        ("", "00000000", None),
        ("", "19000101", None),
    ],
)
def test_get_age_years_prefers_patient_age_over_birth_date(patient_age, birth_date, age):
    assert get_age_years(make_dataset(PatientAge=patient_age, PatientBirthDate=birth_date, StudyDate="20260105")) == age


def test_lut_sequence_with_wrong_vr_is_rejected():
    dataset = make_image()
    dataset.add_new("VOILUTSequence", "OB", bytes(100))
    assert get_exclusion_reason(dataset) == "corrupt header: VOILUTSequence is unreadable or too long"


@pytest.mark.parametrize("table_count", [1, 3, 12])
@pytest.mark.parametrize("is_in_memory", [False, True])
def test_sequence_with_vr_un_is_parsed_at_any_length(table_count, is_in_memory, tmp_path):
    entries = np.arange(2**14, dtype="<u2")
    elements = {0x3002: struct.pack("<3H", len(entries), 0, 14), 0x3006: entries.tobytes()}
    item = b"".join(struct.pack("<2HI", 0x0028, tag, len(value)) + value for tag, value in elements.items())
    sequence = encode_element(0x00283010, b"UN", encode_item(item) * table_count)
    path = save_with_inserted_bytes(0x7FE00010, sequence, tmp_path / "a")
    mammogram = read_image(pydicom.dcmread(path) if is_in_memory else path)
    assert len(mammogram.header.VOILUTSequence) == table_count
    assert mammogram.presentation == "table 1"
