"""The size to which the device setting `enlarge` resamples an image that is coarser than a model's training data."""

from statistics import fmean

from pydicom import Dataset

from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.headers.attributes import get_pitch_mm
from dicom_ai.mammogram.needs import InputNeeds
from dicom_ai.mammogram.pixels.decoding import MAX_DIMENSION, get_stored_shape
from dicom_ai.mammogram.pixels.quality_check import MIN_FIELD_MM


def compute_enlarged_shape(header: Dataset, input_spec: InputNeeds) -> tuple[int, int] | None:
    """Return the stored shape in `header` at the pixel pitch of `input_spec`, or None if the image is not coarser.

    If `header` has no plausible pitch, an image below `min_rows` gets `working_rows` pixels on its longer side.

    Raises:
        UnusableImageError: If a side would exceed `MAX_DIMENSION`.
    """
    shape, pitch_mm = get_stored_shape(header), _get_plausible_pitch_mm(header)
    trained_pitch_mm = input_spec.trained_pitch_mm or (input_spec.coarsest_pitch_mm,)
    if pitch_mm:
        if max(pitch_mm) <= min(max(trained_pitch_mm), input_spec.coarsest_pitch_mm):
            return None
        scale_factors = [spacing / fmean(trained_pitch_mm) for spacing in pitch_mm]
    elif max(shape) < input_spec.min_rows:
        scale_factors = [max(input_spec.working_rows, input_spec.min_rows) / max(shape)] * 2
    else:
        return None
    rows, columns = (max(1, round(length * factor)) for length, factor in zip(shape, scale_factors, strict=True))
    if max(rows, columns) > MAX_DIMENSION:
        raise UnusableImageError(
            f"enlarging would give {rows} × {columns} pixels, over {MAX_DIMENSION:,} on a side: check the pixel spacing"
        )
    return rows, columns


def format_enlargement_note(header: Dataset) -> str:
    """Return the note for the enlarged image with this `header`. Images of one device get the same note."""
    if pitch_mm := _get_plausible_pitch_mm(header):
        enlargement = f"from pixels of {max(pitch_mm):.3g} mm to the model's pixel spacing"
    else:
        enlargement = "to the model's image size, because its pixel spacing is unknown"
    return f"The image was enlarged {enlargement}. Fine detail is missing, so a cancer may get a low score."


def _get_plausible_pitch_mm(header: Dataset) -> tuple[float, float] | None:
    pitch_mm = get_pitch_mm(header)
    return pitch_mm if pitch_mm and max(get_stored_shape(header)) * max(pitch_mm) >= MIN_FIELD_MM else None
