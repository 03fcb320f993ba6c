"""Parsing of DICOM files, with size limits so that no file can exhaust memory or time."""

import io
import threading
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from pydicom import DataElement, Dataset, FileMetaDataset, config, uid
from pydicom.datadict import dictionary_has_tag, dictionary_VR, keyword_for_tag
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_dataset, read_preamble
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR

from dicom_ai.errors import UnusableImageError

MB = 2**20
MAX_FILE_BYTES = 256 * MB  # also limits the inflated size; the largest 2D mammograms are about 80 MB
MAX_HEADER_BYTES = 16 * MB
MAX_VALUE_BYTES = MB  # longer values in a header are skipped
MAX_ELEMENTS = 50_000
MAX_NESTING_DEPTH = 16
END_OF_HEADER = 0x5000_0000  # higher tags hold curves, functional groups, overlays, private bulk data and pixel data

_TOO_MANY_ELEMENTS = f"the header has over {MAX_ELEMENTS:,} elements"
_NESTED_TOO_DEEP = f"the header's sequences are nested over {MAX_NESTING_DEPTH} deep"
# The tag groups for patient, view and presentation. An unreadable element in one of them excludes the image.
_CRITICAL_GROUPS = (0x0010, 0x0020, 0x0028, 0x0054)
_UNDEFINED_LENGTH = 0xFFFFFFFF

_warnings_lock = threading.RLock()  # warnings.catch_warnings is not thread-safe


class StoredText(DataElement):
    """A decoded text element that retains its original bytes, which are not plain ASCII.

    pydicom re-encodes text when it writes. That changes escape sequences, and replaces characters outside the declared
    character set with "?". Scanners do write such names, and archives match them byte for byte.
    """

    stored_bytes: bytes


def is_dicom(path: Path) -> bool:
    """Return whether the file at `path` has the DICM prefix, or starts with an element of group 2 or 8."""
    with path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or (start[:2] in (b"\2\0", b"\x08\0") and start[3:4] == b"\0" and len(start) == 132)


@contextmanager
def translate_parse_errors() -> Iterator[None]:
    """Convert every exception into UnusableImageError, and suppress warnings.

    The messages of pydicom's exceptions and warnings can contain patient data, so they must not be logged.
    """
    with _warnings_lock, warnings.catch_warnings(action="ignore"):
        try:
            yield
        except UnusableImageError:
            raise
        except Exception as error:
            # pydicom re-raises an exception from inside a sequence as OSError.
            causes = (error, error.__context__)
            if any(isinstance(cause, RecursionError) for cause in causes):
                raise UnusableImageError(_NESTED_TOO_DEEP) from None
            if isinstance(error.__context__, UnusableImageError):
                raise error.__context__ from None
            if isinstance(error, OSError) and error.strerror:
                raise UnusableImageError(f"the file cannot be read: {error.strerror}") from None
            raise UnusableImageError("corrupt file: its DICOM structure is broken") from None


def read_header(source: Path | Dataset, keywords: Sequence[str] = ()) -> Dataset:
    """Return a new dataset with the public attributes of `source` that precede the pixel data.

    If `keywords` is not empty, other attributes may be omitted. pydicom decodes values lazily, but this function
    decodes them all, so that no later access can raise.

    Raises:
        UnusableImageError: If the header is corrupt or exceeds a limit.
    """
    with translate_parse_errors():
        if isinstance(source, Dataset):
            raw = source
        else:
            end_tag = max(map(Tag, keywords)) + 1 if keywords else END_OF_HEADER
            raw = _parse_file(source, keywords, end_tag, MAX_HEADER_BYTES, MAX_VALUE_BYTES)
        header = _decode_dataset(raw, 0, _ElementCounter())
        header.file_meta = FileMetaDataset(_decode_dataset(getattr(raw, "file_meta", Dataset()), 0, _ElementCounter()))
    return header


def read_pixel_data(path: Path) -> bytes:
    """Return the encoded PixelData of the file at `path`, or b"" if it has none.

    Raises:
        UnusableImageError: If the file is corrupt or exceeds a limit.
    """
    with translate_parse_errors():
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UnusableImageError(f"the file is larger than {MAX_FILE_BYTES // MB} MB")
        return _parse_file(path, ["PixelData"], Tag("PixelData") + 1, MAX_FILE_BYTES, None).get("PixelData") or b""


def restore_stored_bytes(dataset: Dataset) -> None:
    """Replace the non-ASCII text in `dataset` with its original bytes, which every transfer syntax writes unchanged."""
    for tag in list(dataset.keys()):
        raw, element = dataset.get_item(tag), dataset[tag]
        if element.VR == "SQ":
            for item in element.value:
                restore_stored_bytes(item)
        elif isinstance(text := _copy_element(element, raw), StoredText):
            dataset[tag] = DataElement(tag, text.VR, text.stored_bytes, validation_mode=config.IGNORE)


def _parse_file(path: Path, keywords: Sequence[str], end_tag: int, max_bytes: int, defer_size: int | None) -> Dataset:
    """Parse `path` up to `end_tag`. This replaces pydicom's `dcmread`, which inflates without a size limit."""
    if not is_dicom(path):
        raise UnusableImageError("not a DICOM file")
    with path.open("rb") as file:
        read_preamble(file, force=True)
        stream = cast(BinaryIO, _LimitedReader(file, max_bytes))
        file_meta = FileMetaDataset(read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2))
        syntax = file_meta.get("TransferSyntaxUID")
        if syntax == uid.DeflatedExplicitVRLittleEndian:
            inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(max_bytes), max_bytes + 1)
            if len(inflated) > MAX_FILE_BYTES:
                raise UnusableImageError(f"the file inflates to more than {MAX_FILE_BYTES // MB} MB")
            stream = cast(BinaryIO, _LimitedReader(io.BytesIO(inflated), max_bytes))
        dataset = read_dataset(
            stream,
            is_implicit_VR=syntax in (None, uid.ImplicitVRLittleEndian),  # pydicom corrects this if it is wrong
            is_little_endian=syntax != uid.ExplicitVRBigEndian,
            stop_when=lambda tag, *_: int(tag) >= end_tag,
            defer_size=defer_size,
            specific_tags=[Tag(keyword) for keyword in keywords],
        )
    dataset.file_meta = file_meta
    return dataset


class _LimitedReader:
    """A file wrapper that raises after `max_bytes` bytes, or after more reads than `MAX_ELEMENTS` elements need."""

    def __init__(self, file: BinaryIO, max_bytes: int) -> None:
        self._file, self._max_bytes = file, max_bytes
        self._byte_count = self._read_count = 0
        self.seek, self.tell = file.seek, file.tell

    def read(self, size: int) -> bytes:
        data = self._file.read(min(size, self._max_bytes + 1))
        self._byte_count += len(data)
        self._read_count += 1
        if self._byte_count > self._max_bytes:
            raise UnusableImageError(f"the file's elements take over {self._max_bytes // MB} MB")
        if self._read_count > 4 * MAX_ELEMENTS:
            raise UnusableImageError(_TOO_MANY_ELEMENTS)
        return data


class _ElementCounter:
    """Counts elements and sequence items at every depth, and raises above `MAX_ELEMENTS`."""

    def __init__(self) -> None:
        self._count = 0

    def add_elements(self, count: int) -> None:
        self._count += count
        if self._count > MAX_ELEMENTS:
            raise UnusableImageError(_TOO_MANY_ELEMENTS)


def _decode_dataset(raw: Dataset, depth: int, counter: _ElementCounter) -> Dataset:
    if depth > MAX_NESTING_DEPTH:
        raise UnusableImageError(_NESTED_TOO_DEEP)
    decoded = Dataset()
    tags = [tag for tag in sorted(raw.keys()) if not tag.is_private and tag < END_OF_HEADER]
    for tag in tags:
        raw_element = raw.get_item(tag, keep_deferred=True)
        element = _decode_element(raw, tag, raw_element)
        if element is None:
            continue
        items = element.value if element.VR == "SQ" else ()
        counter.add_elements(1 + len(items))
        if element.VR == "SQ":
            decoded.add_new(tag, "SQ", [_decode_dataset(item, depth + 1, counter) for item in items])
        else:
            decoded.add(_copy_element(element, raw_element))
    return decoded


def _decode_element(raw: Dataset, tag: BaseTag, raw_element: DataElement | RawDataElement | None) -> DataElement | None:
    """Return the element `tag` of `raw`, or None if it is unreadable. Raise if it is in `_CRITICAL_GROUPS`."""
    is_too_long = isinstance(raw_element, RawDataElement) and MAX_VALUE_BYTES < raw_element.length < _UNDEFINED_LENGTH
    if not is_too_long:
        with suppress(Exception):  # pydicom raises exceptions of many types
            element = raw[tag]
            should_be_sequence = dictionary_has_tag(tag) and dictionary_VR(tag) == "SQ"
            if should_be_sequence and element.VR == "UN" and 0 < len(element.value or b"") <= MAX_VALUE_BYTES:
                # pydicom restores the VR only below 64 KiB. It detects that the items have implicit VR (PS3.5 6.2.2).
                raw[tag] = RawDataElement(tag, "SQ", len(element.value), element.value, 0, False, True)
                element = raw[tag]
            if element.VR == "SQ" or element.is_empty or not should_be_sequence:
                return element
    if tag.group in _CRITICAL_GROUPS and keyword_for_tag(tag):
        raise UnusableImageError(f"corrupt header: {keyword_for_tag(tag)} is unreadable or too long")
    return None


def _copy_element(element: DataElement, raw: DataElement | RawDataElement | None) -> DataElement:
    """Return a copy of `element`, as a `StoredText` with the bytes of `raw` if pydicom could encode it differently."""
    stored = raw.value if isinstance(raw, RawDataElement) else getattr(raw, "stored_bytes", None)
    if element.VR not in CUSTOMIZABLE_CHARSET_VR or not stored or (stored.isascii() and b"\x1b" not in stored):
        return DataElement(element.tag, element.VR, element.value, already_converted=True)
    text = StoredText(element.tag, element.VR, element.value, already_converted=True)
    text.stored_bytes = stored
    return text
