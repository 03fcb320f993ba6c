"""Wrapping raster files and arrays as Secondary Capture data sets, which are then read like any other DICOM image."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.valuerep import format_number_as_ds

from dicom_ai.arrays import UInt16Array
from dicom_ai.errors import OptionError, UnusableImageError
from dicom_ai.mammogram.headers.attributes import get_text, normalize_term
from dicom_ai.mammogram.headers.eligibility import get_declared_view, parse_view
from dicom_ai.mammogram.headers.images_table import RasterRow, complete_header, parse_pixel_spacing, parse_polarity
from dicom_ai.mammogram.headers.parsing import translate_parse_errors
from dicom_ai.mammogram.headers.uids import derive_study_uid, derive_uid_from_name
from dicom_ai.mammogram.pixels.background import sample_pixels
from dicom_ai.mammogram.pixels.decoding import hash_pixels
from dicom_ai.mammogram.pixels.presentation import present_image
from dicom_ai.mammogram.pixels.raster_files import convert_to_greyscale, decode_raster, read_raster_info
from dicom_ai.tables.cells import format_cell, is_blank

_MODEL_NAME = "raster image"  # the ManufacturerModelName, by which a `[[devices]]` entry selects wrapped images
_CAPTURE_MANUFACTURER = "dicom-ai"
_MAX_ACCESSION_BYTES = 16  # the limit of VR SH, which validators apply to the encoded value
_BIT_DEPTHS = (8, 10, 12, 14, 16)
_EXTREME_LEVEL_TOLERANCE = 0.05  # the fraction of an image's value range that counts as white, or as black
# The ratio of white to black area was under 1 in 3,154 real positives, and over 12 in 99% of 551 real negatives.
_MIN_WHITE_TO_BLACK_RATIO = 4

DETECTED_POLARITY_NOTE = "No polarity was given and the air is white, so the image was inverted."


def wrap_array(
    pixels: ArrayLike,
    view: str,
    patient_id: str | int,
    *,
    study_id: str | int = "",
    pixel_spacing_mm: float | Sequence[float] | None = None,
    polarity: str | None = None,
) -> Dataset:
    """Return `pixels` as a DICOM data set that `score` and `analyse` accept. The same arguments give the same UIDs.

    Args:
        pixels: Rows × columns, with an optional last axis of channels. The values are whole numbers from 0 to 65,535,
            or floats from 0 to 1.
        view: The side and the projection: "L-CC", "R-CC", "L-MLO" or "R-MLO".
        patient_id: The patient. Images with the same `patient_id` and `study_id` form one study.
        study_id: The exam, if the patient has several.
        pixel_spacing_mm: One spacing, or the row spacing and the column spacing.
        polarity: "MONOCHROME2" if air is black, or "MONOCHROME1" if air is white. By default the pixels decide.

    Raises:
        DicomAiError: If an argument is invalid, or the image is in colour.
    """
    side, projection = parse_view(normalize_term(view))
    if side is None or projection is None:
        raise OptionError(f"`view` must be L-CC, R-CC, L-MLO or R-MLO, not '{view}'.")
    if is_blank(format_cell(patient_id)):
        raise OptionError("`patient_id` is empty. It is required, because it groups the images into studies.")
    try:
        spacing_text = "" if pixel_spacing_mm is None else " ".join(map(str, np.ravel(pixel_spacing_mm)))
        pitch_mm = parse_pixel_spacing(spacing_text)
    except ValueError as error:
        raise OptionError(f"`pixel_spacing_mm` {pixel_spacing_mm} {error}.") from None
    try:
        inverted = parse_polarity(polarity or "")
    except ValueError as error:
        raise OptionError(f"`polarity` '{polarity}' {error}.") from None
    row = RasterRow(
        side, str(projection), format_cell(patient_id), format_cell(study_id), pitch_mm=pitch_mm, inverted=inverted
    )
    return _add_pixels(create_header(row), convert_to_greyscale(np.asarray(pixels), inverted=bool(inverted)), row)


def wrap_file(path: Path, row: RasterRow) -> Dataset:
    """Return the raster file at `path` as a data set with the attributes in `row`.

    Raises:
        UnusableImageError: If the file is corrupt, is in colour or exceeds a limit.
    """
    info = read_raster_info(path)
    dataset = create_header(row, path)
    if info.is_lossy:
        dataset.LossyImageCompression = "01"
    return _add_pixels(dataset, decode_raster(path, info, inverted=bool(row.inverted)), row)


def is_wrapped(header: Dataset) -> bool:
    """Return whether this module created `header`."""
    return get_text(header, "SecondaryCaptureDeviceManufacturer") == _CAPTURE_MANUFACTURER


def get_wrapping_notes(header: Dataset) -> list[str]:
    """Return a note if the polarity in `header` was inferred from the pixels to be inverted."""
    return [DETECTED_POLARITY_NOTE] if get_text(header, "DerivationDescription") == DETECTED_POLARITY_NOTE else []


def get_accession_number(header: Dataset) -> str:
    """Return the accession number for score tables and labels: for a wrapped `header`, the exam id of any length."""
    return (is_wrapped(header) and get_text(header, "ImageComments")) or get_text(header, "AccessionNumber")


def set_exam_id(header: Dataset, exam_id: str) -> None:
    """Store `exam_id` in the wrapped `header` for `get_accession_number`, in an attribute that results do not copy."""
    with translate_parse_errors():  # pydicom's warning about an invalid value would quote it
        header.ImageComments = exam_id


def get_raster_exam_id(row: RasterRow, path: Path | None) -> str:
    """Return the exam id in `row`. If `row` has no id at all, the file at `path` is a separate exam under its name."""
    return row.study_id or (path.name if path and not row.patient_id else "")


def derive_raster_study_uid(row: RasterRow, path: Path | None) -> str:
    """Return the Study Instance UID for `row` and the file at `path`.

    Exam ids may repeat between patients, so the directory takes the place of a missing patient id.
    """
    directory = os.path.normpath(path.absolute().parent) if path and not row.patient_id else ""
    return derive_study_uid("raster", row.patient_id, directory, get_raster_exam_id(row, path), row.study_date)


def create_header(row: RasterRow, path: Path | None = None) -> Dataset:
    """Return the attributes that follow from `row`, without those that describe the pixels.

    The file's `path` affects only the Study Instance UID, because a file name may contain a patient's name.
    """
    header = Dataset()
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if not (row.patient_id + row.study_id).isascii():
        header.SpecificCharacterSet = "ISO_IR 192"
    type_2_keywords = (
        *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "PatientOrientation", "Manufacturer"),
        *("AccessionNumber", "StudyTime", "StudyID", "ReferringPhysicianName", "SeriesNumber", "InstanceNumber"),
    )
    for keyword in type_2_keywords:
        setattr(header, keyword, "")
    if _is_valid_accession_number(row.study_id):
        header.AccessionNumber = row.study_id
    else:  # a truncated id could be another exam's
        set_exam_id(header, row.study_id)
    header.SOPClassUID, header.ImageType = uid.SecondaryCaptureImageStorage, ["DERIVED", "SECONDARY"]
    header.Modality, header.BodyPartExamined, header.ConversionType = "MG", "BREAST", "WSD"
    header.ManufacturerModelName, header.SecondaryCaptureDeviceManufacturer = _MODEL_NAME, _CAPTURE_MANUFACTURER
    header.StudyInstanceUID, header.StudyDate = derive_raster_study_uid(row, path), row.study_date
    if row.pitch_mm:
        header.PixelSpacing = list(map(format_number_as_ds, row.pitch_mm))
    with suppress(UnusableImageError):  # a non-standard view, which the header scan reports
        complete_header(header, row)
    if view := get_declared_view(header):
        header.SeriesDescription = str(view)  # a viewer's only label for an image without PatientOrientation
    return header


def _is_valid_accession_number(exam_id: str) -> bool:
    return exam_id.isprintable() and "\\" not in exam_id and len(exam_id.encode()) <= _MAX_ACCESSION_BYTES


def _add_pixels(dataset: Dataset, codes: UInt16Array, row: RasterRow) -> Dataset:
    """Return `dataset` after adding `codes`, and the UIDs that derive from `codes` and `row`."""
    _set_pixel_data(dataset, codes, inverted=bool(row.inverted))
    if row.inverted is None and _is_negative(codes):
        dataset.PhotometricInterpretation, dataset.DerivationDescription = "MONOCHROME1", DETECTED_POLARITY_NOTE
    labels = get_declared_view(dataset) or row.view, row.pitch_mm, dataset.PhotometricInterpretation
    name = " ".join(map(str, (dataset.StudyInstanceUID, *labels, codes.shape, hash_pixels(codes))))
    dataset.SOPInstanceUID = derive_uid_from_name(f"dicom-ai image {name}")
    dataset.SeriesInstanceUID = derive_uid_from_name(f"dicom-ai series {name}")
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    return dataset


def _set_pixel_data(dataset: Dataset, codes: UInt16Array, *, inverted: bool) -> None:
    # A 16-bit file often has 12-bit values, which a viewer would display as almost black.
    bit_depth = next(depth for depth in _BIT_DEPTHS if int(codes.max()) < 2**depth)
    stored_codes = codes.astype(np.uint8) if bit_depth == 8 else codes
    photometric_interpretation = "MONOCHROME1" if inverted else "MONOCHROME2"
    dataset.set_pixel_data(stored_codes, photometric_interpretation, bit_depth, generate_instance_uid=False)


def _is_negative(codes: UInt16Array) -> bool:
    """Return whether `codes` have much more white than black, and the reader accepts them only as MONOCHROME1.

    The reader's check alone does not suffice: it rejects some positives whose corners are white.
    """
    sample = np.ascontiguousarray(sample_pixels(codes))
    black_level, white_level = np.quantile(sample, [0.005, 0.995])
    tolerance = _EXTREME_LEVEL_TOLERANCE * (white_level - black_level)
    white_area, black_area = np.sum(sample >= white_level - tolerance), np.sum(sample <= black_level + tolerance)
    if white_area < _MIN_WHITE_TO_BLACK_RATIO * black_area:
        return False

    def is_accepted(*, inverted: bool) -> bool:
        dataset = Dataset()
        _set_pixel_data(dataset, sample, inverted=inverted)
        with suppress(UnusableImageError):
            present_image(dataset, sample)
            return True
        return False

    return not is_accepted(inverted=False) and is_accepted(inverted=True)
