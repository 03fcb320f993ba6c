"""Conversion of stored codes into an image with bright tissue and air at exactly 0.

The header's greyscale transforms (PS3.3 C.11) and the air level are combined into one lookup table with an entry for
each code, so that the image is converted in a single pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from dicom_ai.arrays import BoolArray, Float64Array, StoredPixelArray, UInt8Array, UInt16Array
from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.headers.attributes import (
    get_items,
    get_number,
    get_numbers,
    get_term,
    get_text,
    get_text_values,
)
from dicom_ai.mammogram.pixels.background import (
    MIN_AIR_FRACTION,
    AirLevel,
    estimate_air_gradient,
    find_shutter_mask,
    find_unexposed_mask,
    is_negative,
    measure_air,
    remove_specks,
    sample_exposed_region,
    sample_pixels,
)
from dicom_ai.mammogram.pixels.decoding import get_byte_order

WHITE = 16 * 4095  # just under 2**16, so that a full-range window scales 12-bit values without rounding
NO_WINDOW = "none"
HEADER_WINDOW = "header"

# LINEAR assumes integers, and narrows the window by 1. A window under this width is meant for fractional values.
_MIN_LINEAR_WIDTH = 16

_MIN_PEDESTAL = (
    0.0025  # as a fraction of white; a lower pedestal (constant offset of the grey levels) is not subtracted
)


@dataclass(frozen=True, eq=False)
class VoiTable:
    """A VOI lookup table from a header."""

    name: str
    item: Dataset  # an item of VOILUTSequence


@dataclass(frozen=True)
class VoiWindow:
    """A VOI window from a header."""

    name: str
    centre: float
    width: float
    function: str  # a defined term of VOILUTFunction


@dataclass(frozen=True, eq=False)
class GreyCurve:
    """A lookup table from each stored code to a grey level between 0 and `white`."""

    levels: UInt16Array
    white: int
    steps: tuple[str, ...]  # a description of each transform
    voi: VoiTable | VoiWindow | None
    inverted: bool = False

    def to_inverted(self) -> GreyCurve:
        """Return this curve with black and white swapped."""
        return replace(self, levels=self.white - self.levels, steps=(*self.steps, "inverted"), inverted=True)


def compute_stored_values(header: Dataset) -> NDArray[np.int64]:
    """Return the value of each of the 65,536 codes under `header`, with unused bits masked and the sign extended."""
    bits = int(get_number(header, "BitsStored", get_number(header, "BitsAllocated", 16)))
    unused_low_bits = int(get_number(header, "HighBit", 0)) + 1 - bits
    values = (np.arange(2**16) >> (unused_low_bits if 0 < unused_low_bits <= 16 - bits else 0)) % 2**bits
    return _extend_sign(values, bits) if get_number(header, "PixelRepresentation", 0) else values


def _find_padding_codes(header: Dataset) -> BoolArray:
    """Return whether each code is padding. The limits take the pixels' signedness, as writers confuse US and SS."""
    values = compute_stored_values(header)
    limits = get_numbers(header, "PixelPaddingValue")[:1]
    if not limits:
        return np.zeros(len(values), bool)
    bounds = np.array([int(limit) % 2**16 for limit in limits + get_numbers(header, "PixelPaddingRangeLimit")[:1]])
    bounds = _extend_sign(bounds, 16) if values.min() < 0 else bounds
    return np.asarray((bounds.min() <= values) & (values <= bounds.max()))


def build_grey_curve(header: Dataset, voi: VoiTable | VoiWindow | None) -> GreyCurve:
    """Return the curve that applies the modality transform of `header`, then `voi`, then MONOCHROME1 inversion."""
    stored = compute_stored_values(header).astype(np.float64)
    values, steps = _apply_modality_transform(header, stored)
    white = WHITE
    if isinstance(voi, VoiTable):
        table_output, table_white = _apply_header_lut(header, voi.item, values)
        fraction, name = table_output / table_white, f"table {voi.name}"
    elif voi:
        fraction = _apply_window(voi, values)
        name = f"{voi.function.lower()} window {voi.name} ({voi.centre:g}/{voi.width:g})"
    else:
        fraction, name = (values - values.min()) / np.ptp(values), "no window"
        white = WHITE if steps else int(np.ptp(stored))
    curve = GreyCurve(np.rint(fraction * white).astype(np.uint16), white, (*steps, name), voi)
    # PresentationLUTShape INVERSE only restates MONOCHROME1.
    return curve.to_inverted() if get_term(header, "PhotometricInterpretation") == "MONOCHROME1" else curve


def _apply_modality_transform(header: Dataset, stored: Float64Array) -> tuple[Float64Array, tuple[str, ...]]:
    slope, intercept = get_number(header, "RescaleSlope", 1) or 1, get_number(header, "RescaleIntercept", 0)
    if tables := _get_lut_items(header, "ModalityLUTSequence"):
        values, name = _apply_header_lut(header, tables[0], stored)[0], "modality table"
    elif (slope, intercept) != (1, 0):
        values, name = stored * slope + intercept, f"rescaled by {slope:g} and {intercept:+g}"
    else:
        return stored, ()
    if not np.ptp(values):
        raise UnusableImageError("corrupt header: the modality transform makes all pixels alike")
    return values, (name,)


def _select_voi(header: Dataset, selector: int | str = HEADER_WINDOW) -> VoiTable | VoiWindow | None:
    """Return the VOI table or window of `header` with the name or 1-based index `selector`. Tables take precedence.

    `HEADER_WINDOW` selects the one named Normal or Standard, or else the first.
    """
    if selector == NO_WINDOW:
        return None
    tables = _get_lut_items(header, "VOILUTSequence")
    names = [get_text(table, "LUTExplanation") for table in tables]
    if (index := _find_voi_index(names, selector)) is not None:
        return VoiTable(_format_voi_name(names, index), tables[index])

    windows = list(zip(get_numbers(header, "WindowCenter"), get_numbers(header, "WindowWidth"), strict=False))
    names = (get_text_values(header, "WindowCenterWidthExplanation") + [""] * len(windows))[: len(windows)]
    index = _find_voi_index(names, selector)
    if index is None and selector != HEADER_WINDOW:
        raise UnusableImageError(f"the settings ask for window {selector!r}, which the image does not have")
    if index is None or windows[index][1] <= 0:  # some writers use a width of 0 for "no window"
        return None
    function = get_term(header, "VOILUTFunction").replace(" ", "_")
    centre, width = windows[index]
    if function not in ("LINEAR_EXACT", "SIGMOID"):
        function = "LINEAR" if width >= _MIN_LINEAR_WIDTH else "LINEAR_EXACT"
    return VoiWindow(_format_voi_name(names, index), centre, width, function)


def _apply_window(window: VoiWindow, values: Float64Array) -> Float64Array:
    """Return `values` mapped through `window` to the range 0 to 1 (PS3.3 C.11.2.1.2 and C.11.2.1.3)."""
    with np.errstate(over="ignore"):
        if window.function == "SIGMOID":
            return np.asarray(1 / (1 + np.exp(-4 * (values - window.centre) / window.width)))
        if window.function == "LINEAR_EXACT":
            return ((values - window.centre) / window.width + 0.5).clip(0, 1)
        return ((values - (window.centre - 0.5)) / (window.width - 1) + 0.5).clip(0, 1)


def _find_voi_index(names: Sequence[str], selector: int | str) -> int | None:
    if isinstance(selector, int):
        return selector - 1 if selector <= len(names) else None
    is_default = selector == HEADER_WINDOW
    accepted_names = ("normal", "standard") if is_default else (selector,)
    matches = (index for index, name in enumerate(names) if name.casefold() in accepted_names)
    return next(matches, 0 if is_default and names else None)


def _format_voi_name(names: Sequence[str], index: int) -> str:
    return names[index][:32] or str(index + 1)


def _get_lut_items(header: Dataset, keyword: str) -> list[Dataset]:
    return [table for table in get_items(header, keyword) if table.get("LUTData")]


def _apply_header_lut(header: Dataset, table: Dataset, values: Float64Array) -> tuple[Float64Array, float]:
    """Return `values` mapped through `table` (PS3.3 C.11.2.1.1), and the table's white level."""
    descriptor = [int(value) % 2**16 for value in get_numbers(table, "LUTDescriptor")]
    if len(descriptor) != 3 or not 8 <= descriptor[2] <= 16:
        raise UnusableImageError("corrupt header: a lookup table's descriptor is wrong")
    length, first_input, bits = descriptor[0] or 2**16, descriptor[1], descriptor[2]
    if values.min() < 0 and first_input >= 2**15:
        first_input -= 2**16
    data = table.LUTData
    if isinstance(data, bytes):
        entry_size = 1 if bits == 8 and len(data) < 2 * length else 2
        dtype = f"{get_byte_order(header)}u{entry_size}"
        entries = np.frombuffer(data, dtype, len(data) // entry_size).astype(np.float64)
    else:
        entries = np.array(get_numbers(table, "LUTData")) % 2**16
        if bits == 8 and len(entries) == (length + 1) // 2:  # two entries per 16-bit word
            entries = entries.astype("<u2").view(np.uint8).astype(np.float64)
    if len(entries) < length:
        raise UnusableImageError("corrupt header: a lookup table is shorter than its descriptor says")
    max_entry = int(entries.max())
    if 0 < max_entry < 2**bits / 4:  # some descriptors declare 16 bits for entries of 12 or 14 bits
        bits = max_entry.bit_length()
    return entries[(values - first_input).clip(0, length - 1).astype(np.intp)], max(2**bits - 1, max_entry)


def _extend_sign(values: NDArray[np.int64], bits: int) -> NDArray[np.int64]:
    return np.where(values >= 2 ** (bits - 1), values - 2**bits, values)


@dataclass(frozen=True, eq=False)
class PresentedImage:
    """The model's `pixels` and the viewer's `display` image, both in the stored size and orientation."""

    pixels: UInt16Array
    white: int
    display: UInt8Array
    display_curve: GreyCurve  # the curve that was applied to `display`
    steps: tuple[str, ...]  # a description of each transform
    notes: tuple[str, ...]


def present_image(
    header: Dataset,
    codes: StoredPixelArray,
    window: int | str | None = None,
    unwindowed_manufacturers: Sequence[str] = (),
) -> PresentedImage:
    """Return the image converted to grey levels, with its background set to 0.

    Args:
        header: The header that defines the greyscale transforms.
        codes: The decoded pixel data.
        window: The name or 1-based index of the VOI transform, `NO_WINDOW` or `HEADER_WINDOW`.
        unwindowed_manufacturers: See `InputNeeds.unwindowed_makers`. It applies only if `window` is None.

    Raises:
        UnusableImageError: If the air is brighter than the breast, or a transform is invalid or absent.
    """
    if window is None:
        window = NO_WINDOW if _should_skip_window(header, unwindowed_manufacturers) else HEADER_WINDOW
    curve, padding = build_grey_curve(header, _select_voi(header, window)), _find_padding_codes(header)
    display_curve = build_grey_curve(header, _select_voi(header)) if window == NO_WINDOW else curve
    sampled_codes = sample_pixels(codes)
    _check_window_range(curve, sampled_codes)
    shutter = find_shutter_mask(header, codes.shape)
    notes: tuple[str, ...] = ()

    def is_displayed_negative(curve: GreyCurve, hidden: BoolArray | None) -> bool:
        exposed_codes = sample_exposed_region(codes, hidden)
        return is_negative(curve.levels[exposed_codes], padding[exposed_codes])

    hidden = find_unexposed_mask(curve.levels, codes, shutter)
    if is_displayed_negative(curve, hidden):
        declares_inverse = get_term(header, "PresentationLUTShape") == "INVERSE" and not curve.inverted
        curve, display_curve = curve.to_inverted(), display_curve.to_inverted()
        hidden = find_unexposed_mask(curve.levels, codes, shutter)
        if not declares_inverse or is_displayed_negative(curve, hidden):
            raise UnusableImageError("header and pixels disagree: the air shows brighter than the breast")
        notes = ("The header says both MONOCHROME2 and INVERSE. The pixels bear out INVERSE, which was followed.",)

    ignored_mask = padding[sampled_codes] if hidden is None else padding[sampled_codes] | sample_pixels(hidden)
    sample = curve.levels[sampled_codes]
    air = measure_air(sample, ignored_mask) or _estimate_pedestal(curve, padding, codes, ignored_mask)
    is_noisy = air.ceiling > air.level
    steps = [*curve.steps]
    if padding[sampled_codes].any():
        steps.append("padding zeroed")
    if is_noisy and (gradient := estimate_air_gradient(sample, ignored_mask)) is not None:
        pixels = _apply_lut(np.where(padding, 0, curve.levels), codes)
        pixels, air = _subtract_air_gradient(pixels, gradient, ignored_mask)
        is_air = padding | (curve.levels <= air.level)
        max_air_level = air.level + int(gradient.max())
        steps.append(f"uneven air at {air.level / curve.white:.1%} to {max_air_level / curve.white:.1%} zeroed")
    else:
        is_air = padding | (curve.levels <= air.ceiling)
        pixels = _apply_lut(np.where(is_air, 0, curve.levels - air.level), codes)
        if is_noisy or air.level:
            steps.append(f"{'noisy air' if is_noisy else 'air'} at {air.level / curve.white:.1%} zeroed")
    display = _apply_lut(_compute_display_levels(display_curve, is_air, curve.levels <= air.level), codes)
    if hidden is not None:
        pixels[hidden] = display[hidden] = 0
        steps.append("unexposed border zeroed")
    if is_noisy:
        remove_specks(pixels)
        display *= pixels > 0
    if np.mean(sample_pixels(pixels) == 0) < MIN_AIR_FRACTION:
        notes += ("No air was found round the breast, so the whole image was taken for tissue.",)
    return PresentedImage(pixels, curve.white - air.level, display, display_curve, tuple(steps), notes)


def _check_window_range(curve: GreyCurve, codes: StoredPixelArray) -> None:
    """Raise UnusableImageError if `codes` vary, but the window of `curve` maps them all to one grey level."""
    if isinstance(curve.voi, VoiWindow) and np.ptp(codes) and not np.ptp(curve.levels[codes]):
        raise UnusableImageError(
            f"all values lie outside the window (WindowCenter {curve.voi.centre:g}, WindowWidth {curve.voi.width:g})"
        )


def _subtract_air_gradient(
    pixels: UInt16Array, gradient: UInt16Array, ignored_mask: BoolArray
) -> tuple[UInt16Array, AirLevel]:
    """Return `pixels` minus `gradient` and the remaining air level, and that level. `gradient` is subsampled."""
    flattened = np.asarray(cv2.subtract(pixels, cv2.resize(gradient, pixels.shape[::-1])), np.uint16)
    air = measure_air(sample_pixels(flattened), ignored_mask) or AirLevel(0, 0)
    return np.where(flattened <= air.ceiling, 0, flattened - air.level), air


def _apply_lut[Pixel: np.generic](table: NDArray[Pixel], codes: StoredPixelArray) -> NDArray[Pixel]:
    """Return `table[codes]`. NumPy widens indices to 64 bits, so blocks of rows keep them in the CPU cache."""
    result = np.empty(codes.shape, table.dtype)
    for row in range(0, len(codes), 32):
        table.take(codes[row : row + 32], out=result[row : row + 32], mode="wrap")
    return result


def _should_skip_window(header: Dataset, manufacturers: Sequence[str]) -> bool:
    manufacturer = get_text(header, "Manufacturer").casefold()
    is_monochrome2 = get_term(header, "PhotometricInterpretation") == "MONOCHROME2"
    return is_monochrome2 and any(name in manufacturer for name in manufacturers)


def _estimate_pedestal(
    curve: GreyCurve, padding: BoolArray, codes: StoredPixelArray, ignored_mask: BoolArray
) -> AirLevel:
    """Return the level of the darkest non-padding pixel, for an image with no measurable air.

    `padding` is indexed by code. `ignored_mask` marks the padding and the unexposed border in the subsample.
    """
    sample = curve.levels[sample_pixels(codes)]
    is_padded = ignored_mask.mean() >= MIN_AIR_FRACTION
    if not sample[~ignored_mask].all() or (is_padded and not sample[ignored_mask].any()):
        return AirLevel(0, 0)
    level = int(_apply_lut(np.where(padding, curve.white, curve.levels), codes).min())
    if is_padded and level < _MIN_PEDESTAL * curve.white:
        level = 0
    elif is_padded:  # the darkest pixel is then tissue, and must remain one level above 0
        level = int(curve.levels[curve.levels < level].max(initial=curve.levels.min()))
    return AirLevel(level, level)


def _compute_display_levels(display_curve: GreyCurve, is_air: BoolArray, is_at_or_below_air: BoolArray) -> UInt8Array:
    """Return `display_curve` in 8 bits, stretched so that the codes at or below the air level are black."""
    black = int(display_curve.levels[is_at_or_below_air].max(initial=0))
    fraction = (display_curve.levels.astype(np.float64) - black) / max(display_curve.white - black, 1)
    return np.where(is_air, 0, np.rint(255 * fraction.clip(0, 1))).astype(np.uint8)
