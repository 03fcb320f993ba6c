"""Summaries of an exam: its metadata columns in a score table, and its text report."""

from pathlib import Path
from statistics import fmean

import numpy as np
from pydicom import Dataset

from dicom_ai.arrays import UInt16Array
from dicom_ai.mammogram.exam import Exam, ExcludedObject, format_no_image_refusal
from dicom_ai.mammogram.headers.attributes import (
    get_age_years,
    get_date,
    get_device_name,
    get_software_version,
    get_text,
    get_unit_name,
)
from dicom_ai.mammogram.headers.eligibility import is_synthetic
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.wrapping import get_accession_number

# Statistics of the model's input, from which the monitor can tell what changed when the scores drift.
INPUT_COLUMNS = ("input_brightness", "input_contrast", "input_sharpness", "input_tissue_share")

_SAMPLE_ROW_COUNT = 128


def get_header_columns(exam: Exam) -> dict[str, str | float | None]:
    """Return the patient, study and device columns of `exam`. Only the UID is set if the patient is ambiguous."""
    header = exam.header or Dataset()
    image_header = exam.images[0].header if exam.images else header
    study_date = get_date(header, "StudyDate")
    return {
        "study_instance_uid": exam.study_instance_uid,
        "patient_id": get_text(header, "PatientID"),
        "accession_number": get_accession_number(header),
        "study_date": study_date.isoformat() if study_date else "",
        "manufacturer": get_text(image_header, "Manufacturer"),
        "device": get_device_name(image_header),
        "unit": get_unit_name(image_header),
        "software_version": get_software_version(image_header),
        "synthetic_2d": _format_synthetic_2d(exam),
        "age": get_age_years(header),
    }


def _format_synthetic_2d(exam: Exam) -> str:
    if not exam.images:
        return ""
    return "yes" if any(is_synthetic(image.header) for image in exam.images) else "no"


def compute_input_statistics(exam: Exam) -> dict[str, float | None]:
    """Return the mean of each of `INPUT_COLUMNS` over the working images of `exam`, or None if it has none."""
    per_image = [statistics for image in exam.images if (statistics := compute_image_statistics(image.pixels))]
    if not per_image:
        return dict.fromkeys(INPUT_COLUMNS)
    means = (round(fmean(values), 5) for values in zip(*per_image, strict=True))
    return dict(zip(INPUT_COLUMNS, means, strict=True))


def compute_image_statistics(pixels: UInt16Array) -> tuple[float, float, float, float] | None:
    """Return the values of `INPUT_COLUMNS` for a subsample of `pixels`, or None if it contains no tissue.

    All four are ratios, so they do not depend on the bit depth.
    """
    step = max(len(pixels) // _SAMPLE_ROW_COUNT, 1)
    sample = pixels[::step, :-1:step].astype(np.float32)
    neighbours = pixels[::step, 1::step].astype(np.float32)
    is_tissue = (sample > 0) & (neighbours > 0)
    if not is_tissue.any():
        return None
    tissue = sample[is_tissue]
    mean_level = tissue.mean()
    brightness = mean_level / np.quantile(tissue, 0.99)
    contrast = tissue.std() / mean_level
    sharpness = np.abs(tissue - neighbours[is_tissue]).mean() / mean_level
    return float(brightness), float(contrast), float(sharpness), float(is_tissue.mean())


def describe_usability(exam: Exam) -> str:
    """Return a short phrase that says whether a model can score `exam`."""
    if exam.refusal or not exam.images:
        return f"cannot be scored: {exam.refusal or format_no_image_refusal(exam.left_out)}"
    missing_views = ", ".join(exam.missing_views)
    return f"lacks {missing_views}; only a one-image model can score it" if missing_views else "all four views"


def describe_exam(exam: Exam, directory: Path) -> list[str]:
    """Return the lines of a report on `exam`: a heading, a table of its files relative to `directory`, and its notes.

    The lines are not wrapped, so that they can be searched.
    """

    def build_row(entry: Mammogram | ExcludedObject, outcome: str) -> tuple[str, ...]:
        name = str(entry.path.absolute().relative_to(directory)) if entry.path else "-"
        return name, entry.view or "-", get_device_name(entry.header) or "-", outcome

    rows = [
        ("File", "View", "Device", "Outcome"),
        *(build_row(image, f"used: {image.presentation}") for image in exam.images),
        *(build_row(entry, f"left out: {entry.reason}") for entry in exam.left_out),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"Study {exam.study_instance_uid} in {directory}: {describe_usability(exam)}",
        *("  " + "  ".join(map(str.ljust, cells, widths, strict=True)).rstrip() for cells in rows),
        *(f"  Note: {note}" for note in exam.notes),
    ]
    return list(map(replace_unprintable, lines))


def replace_unprintable(line: str) -> str:
    """Return `line` with "?" for each unprintable character, so that a header or path cannot control the terminal."""
    return "".join(character if character.isprintable() else "?" for character in line)
