"""Getters that return attribute values in a normalized form. An empty attribute is treated as absent.

Dates and times are in the scanner's local time, with no time zone.
"""

import re
from datetime import date, datetime, time

from pydicom import Dataset, Sequence
from pydicom.multival import MultiValue

from dicom_ai.errors import UnusableImageError
from dicom_ai.settings.reading import DeviceSettings, ReadingSettings
from dicom_ai.tables.cells import MAX_AGE_YEARS, parse_age

_TIME_PATTERN = re.compile(r"([01]\d|2[0-3])([0-5]\d)?([0-5]\d)?")
_TIMESTAMP_PREFIXES = ("Acquisition", "Content", "Series", "Study")  # closest to the exposure first


def get_text_values(dataset: Dataset, keyword: str) -> list[str]:
    """Return every value of the attribute `keyword` of `dataset`, without padding."""
    element_value = dataset.get(keyword)
    values = element_value if isinstance(element_value, MultiValue | list | tuple) else [element_value]
    stripped = ["" if value is None else str(value).strip(" \0") for value in values]
    return stripped if any(stripped) else []


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return the values of the attribute `keyword` of `dataset`, joined by backslashes, or "" if it is absent."""
    return "\\".join(get_text_values(dataset, keyword))


def get_term(dataset: Dataset, keyword: str) -> str:
    """Return the defined term or description in the attribute `keyword` of `dataset`, after `normalize_term`."""
    return normalize_term(get_text(dataset, keyword))


def normalize_term(text: str) -> str:
    """Return `text` in upper case, with single spaces in place of punctuation and underscores."""
    return re.sub(r"[\W_]+", " ", text).strip().upper()


def get_numbers(dataset: Dataset, keyword: str) -> list[float]:
    """Return the values of the attribute `keyword` of `dataset` as numbers. A decimal comma is accepted.

    Raises:
        UnusableImageError: If a value is not a number, or its magnitude is 1e12 or more.
    """
    try:
        numbers = [float(value.replace(",", ".")) for value in get_text_values(dataset, keyword) if value]
        if all(abs(value) < 1e12 for value in numbers):
            return numbers
    except ValueError:
        pass
    raise UnusableImageError(f"corrupt header: {keyword} is not a number")


def get_number(dataset: Dataset, keyword: str, default: float) -> float:
    """Return the first number in the attribute `keyword` of `dataset`, or `default` if it is absent."""
    return next(iter(get_numbers(dataset, keyword)), default)


def get_items(dataset: Dataset, keyword: str) -> list[Dataset]:
    """Return the items of the sequence `keyword` of `dataset`, or [] if it is absent or is not a sequence."""
    value = dataset.get(keyword)
    return list(value) if isinstance(value, Sequence) else []


def get_date(header: Dataset, keyword: str) -> date | None:
    """Return the DA attribute `keyword` of `header`, or None for a placeholder such as 00000000.

    The ACR-NEMA format YYYY.MM.DD is accepted too.
    """
    try:
        return date.fromisoformat(get_text(header, keyword).replace(".", ""))
    except ValueError:
        return None


def get_datetime(header: Dataset, keyword: str) -> datetime | None:
    """Return the DT attribute `keyword` of `header`, or None unless it includes at least the hour."""
    value = get_text(header, keyword)
    try:
        date_part, time_part = date.fromisoformat(value[:8]), _parse_time(value[8:])
    except ValueError:
        return None
    return datetime.combine(date_part, time_part) if time_part else None


def get_timestamp(header: Dataset, prefix: str) -> datetime | None:
    """Return the combined attributes `prefix` + "Date" and `prefix` + "Time" of `header`, or None if one is absent."""
    date_part, time_part = _get_date_and_time(header, prefix)
    return datetime.combine(date_part, time_part) if date_part and time_part else None


def get_acquisition_date_and_time(header: Dataset) -> tuple[date | None, time | None]:
    """Return the date and time of the exposure, or the closest approximation that `header` contains."""
    if exposure := get_datetime(header, "AcquisitionDateTime"):
        return exposure.date(), exposure.time()
    pairs = [_get_date_and_time(header, prefix) for prefix in _TIMESTAMP_PREFIXES]
    acquisition_date = next((date_part for date_part, _ in pairs if date_part), None)
    times = (time_part for date_part, time_part in pairs if time_part and date_part in (acquisition_date, None))
    return acquisition_date, next(times, None)


def _get_date_and_time(header: Dataset, prefix: str) -> tuple[date | None, time | None]:
    return get_date(header, f"{prefix}Date"), _parse_time(get_text(header, f"{prefix}Time"))


def _parse_time(value: str) -> time | None:
    """Parse the TM `value` to whole seconds. The ACR-NEMA format HH:MM:SS is accepted too."""
    match = _TIME_PATTERN.match(value.replace(":", ""))
    return time(int(match[1]), int(match[2] or 0), int(match[3] or 0)) if match else None


def get_age_years(header: Dataset) -> int | None:
    """Return the patient's age at the study, or None if `header` has no plausible one.

    PatientAge takes precedence over PatientBirthDate, which de-identification often alters.
    """
    years = parse_age(get_text(header, "PatientAge")) or 0
    birth_date, study_date = get_date(header, "PatientBirthDate"), get_date(header, "StudyDate")
    if not years and birth_date and study_date:
        is_before_birthday = (study_date.month, study_date.day) < (birth_date.month, birth_date.day)
        years = study_date.year - birth_date.year - is_before_birthday
    return years if 0 < years <= MAX_AGE_YEARS else None


def get_pitch_mm(header: Dataset) -> tuple[float, float] | None:
    """Return the row spacing and the column spacing in `header`, or None if it has none.

    As in viewers, PixelSpacing (in the patient) takes precedence over ImagerPixelSpacing (at the detector).
    """
    for keyword in ("PixelSpacing", "ImagerPixelSpacing"):
        spacing = get_numbers(header, keyword)
        if spacing and min(spacing) > 0:
            return spacing[0], spacing[-1]
    return None


def get_device_name(header: Dataset) -> str:
    """Return the manufacturer and the model name in `header`, or "" if it has neither."""
    return " ".join(filter(None, [get_text(header, "Manufacturer"), get_text(header, "ManufacturerModelName")]))


def get_unit_name(header: Dataset) -> str:
    """Return the station name in `header`, or else the serial number. It distinguishes scanners of the same model."""
    return get_text(header, "StationName") or get_text(header, "DeviceSerialNumber")


def get_software_version(header: Dataset) -> str:
    """Return all software versions in `header`, joined, since an update of any component can change the images."""
    return ", ".join(filter(None, get_text_values(header, "SoftwareVersions")))


def find_device_settings(header: Dataset, reading: ReadingSettings) -> DeviceSettings | None:
    """Return the first entry of `reading.devices` whose manufacturer, model and station all match `header`."""
    for device in reading.devices:
        filters = {
            "Manufacturer": device.manufacturer,
            "ManufacturerModelName": device.model,
            "StationName": device.station,
        }
        if all(name.casefold() in get_text(header, keyword).casefold() for keyword, name in filters.items() if name):
            return device
    return None
