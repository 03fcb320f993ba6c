"""Drawing a compressed breast: its outline, pectoral muscle, tissue, lesions and lesion mimics.

The breast faces right: y runs down from the top of the field, and x from the chest wall toward the nipple. Normal
tissue is drawn on a fixed coarse grid, so that a seed gives the same breast at every image size.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from dicom_ai.arrays import FloatArray
from dicom_ai.mammogram.views import Projection
from dicom_ai.phantom.spec import Finding, Kind

GRID_SHAPE = (416, 320)
GRID_PITCH_MM = 0.7
FIELD_MM = (GRID_SHAPE[0] * GRID_PITCH_MM, GRID_SHAPE[1] * GRID_PITCH_MM)

MIN_TISSUE_LEVEL = 0.02  # as a fraction of white; only air is 0

_Y_MM, _X_MM = ((axis.astype(np.float32) + 0.5) * GRID_PITCH_MM for axis in np.ogrid[: GRID_SHAPE[0], : GRID_SHAPE[1]])

type _Offsets = NDArray[np.complex64]  # x + iy from a lesion's centre, in units of its radius

_LESION_EXTENT = 2  # spicules end within this many radii

_GRAIN_MM = 0.7  # similar to fine calcifications, to which the patch classifier responds


@dataclass(frozen=True)
class Outline:
    """A half-ellipse based on the chest wall, sheared so that the nipple is lower than the centre of its base."""

    projection: Projection
    centre_y_mm: float  # from the top of the field
    half_width_mm: float
    length_mm: float  # from the chest wall to the nipple
    shear: float  # mm downward per mm toward the nipple

    def to_field_mm(self, transverse: float, anterior: float) -> tuple[float, float]:
        """Return (y, x) in mm of the point (`transverse`, `anterior`) of the unit half-disc. The nipple is (0, 1)."""
        x_mm = anterior * self.length_mm
        return self.centre_y_mm + transverse * self.half_width_mm + self.shear * x_mm, x_mm


def draw_outline(projection: Projection, size: float, generator: np.random.Generator) -> Outline:
    """Return a random outline for `projection`. A `size` of 1 is about 120 mm from the chest wall to the nipple."""
    half_width_mm, length_mm, shift_mm = generator.normal((98 * size, 120 * size, 0), (2, 2, 4))
    if projection is Projection.CC:
        return Outline(projection, FIELD_MM[0] / 2 + shift_mm, half_width_mm, length_mm, generator.normal(0, 0.04))
    return Outline(projection, 135 + shift_mm, 0.92 * half_width_mm, length_mm, generator.normal(0.27, 0.03))


def draw_breast(outline: Outline, density: float, generator: np.random.Generator) -> tuple[FloatArray, FloatArray]:
    """Return random tissue of the given `density` inside `outline`, as two arrays on the grid.

    The first is the brightness, from 0 to about 0.75. The second is the depth below the skin in mm, negative in air.
    """
    transverse = (_Y_MM - outline.centre_y_mm - outline.shear * _X_MM) / outline.half_width_mm
    anterior = _X_MM / outline.length_mm
    depth_mm: FloatArray = (1 - np.sqrt(transverse**2 + anterior**2)) * outline.half_width_mm
    muscle: FloatArray = np.zeros(GRID_SHAPE, np.float32)
    if outline.projection is Projection.MLO:
        lowest_mm = outline.centre_y_mm + outline.half_width_mm + 25
        axilla_mm = 0.62 * outline.length_mm * (1 - (_Y_MM / lowest_mm) ** 3) - _X_MM
        depth_mm = _compute_smooth_union(depth_mm, axilla_mm, np.maximum(50 - 0.2 * _Y_MM, 10))
        slope = _Y_MM / (outline.centre_y_mm + generator.uniform(10, 40))
        muscle = _apply_smoothstep(generator.uniform(0.4, 0.48) * outline.length_mm * (1 - slope**1.3) - _X_MM, 2.5)
    nipple_y_mm, nipple_x_mm = outline.to_field_mm(0, 0.995)
    depth_mm = _compute_smooth_union(depth_mm, 5 - np.sqrt((_Y_MM - nipple_y_mm) ** 2 + (_X_MM - nipple_x_mm) ** 2), 3)

    # The gland is a cone behind the nipple. Ligaments are the zero crossings of smooth noise.
    cone = np.exp(-((transverse / 0.62) ** 2) - ((anterior - 0.58) / 0.42) ** 2)
    texture = sum(
        _draw_smooth_noise(length_mm, generator) * weight for length_mm, weight in ((22, 0.5), (9, 0.45), (4, 0.35))
    )
    gland = (
        _apply_smoothstep(cone + 0.24 * texture + density - 1, 0.6) * _apply_smoothstep(depth_mm - 9, 9) * (1 - muscle)
    )
    ligaments = sum(np.maximum(1 - 4 * np.abs(_draw_smooth_noise(length_mm, generator)), 0) for length_mm in (13, 8, 5))
    tissue = 0.28 + 0.25 * gland + 0.18 * muscle + 0.02 * texture + 0.03 * ligaments * (0.6 + cone) * (1 - 0.7 * muscle)

    thickness = np.sqrt(1 - np.clip(1 - depth_mm / 20, 0, 1) ** 2)
    skin = np.clip(1 - np.abs(depth_mm) / 2.5, 0, 1)
    return (tissue * (0.35 + 0.65 * thickness) + 0.1 * skin).astype(np.float32), depth_mm.astype(np.float32)


def resize_image(pixels: FloatArray, shape: tuple[int, int]) -> FloatArray:
    """Return `pixels` resized to `shape` (rows, columns) by bicubic interpolation."""
    return np.asarray(cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_CUBIC), np.float32)


def _draw_smooth_noise(length_mm: float, generator: np.random.Generator) -> FloatArray:
    """Return smooth noise of about unit variance at scale `length_mm`, elongated toward the nipple like tissue."""
    shape = round(FIELD_MM[0] / length_mm), round(FIELD_MM[1] / length_mm / 1.7)
    return resize_image(generator.standard_normal(shape, np.float32), GRID_SHAPE)


def _apply_smoothstep(values: FloatArray, half_width: float) -> FloatArray:
    """Return a smooth step from 0 to 1 as `values` go from -`half_width` to `half_width`."""
    fraction = np.clip(values / (2 * half_width) + 0.5, 0, 1)
    return np.asarray(fraction * fraction * (3 - 2 * fraction))


def _compute_smooth_union(first_mm: FloatArray, second_mm: FloatArray, fillet_mm: FloatArray | float) -> FloatArray:
    """Return the depth inside the union of two shapes, with the corner between them rounded by `fillet_mm`."""
    closeness_mm = np.maximum(fillet_mm - np.abs(first_mm - second_mm), 0)
    return np.asarray(np.maximum(first_mm, second_mm) + closeness_mm**2 / (4 * fillet_mm))


def add_lesion(
    pixels: FloatArray,
    pitch_mm: float,
    finding: Finding,
    centre_mm: tuple[float, float],
    radius_mm: float,
    generator: np.random.Generator,
) -> None:
    """Add `finding` to `pixels` in place, at `centre_mm` (y, x) and with `radius_mm`.

    Lesions are larger than real ones, so that they remain visible at the phantom model's pixel pitch of 0.7 mm.
    """
    y, x = (
        ((np.arange(length) + 0.5) * pitch_mm - axis_centre_mm) / radius_mm
        for length, axis_centre_mm in zip(pixels.shape, centre_mm, strict=True)
    )
    rows, columns = np.abs(y) < _LESION_EXTENT, np.abs(x) < _LESION_EXTENT
    offsets = (x[columns] + 1j * y[rows, None]).astype(np.complex64)
    if finding.kind is Kind.MASS:
        intensity = (_draw_spiculated_mass if finding.malignant else _draw_smooth_mass)(offsets, generator)
    elif finding.malignant:
        intensity = _draw_calcifications(offsets, int(generator.integers(16, 26)), 0.6 / radius_mm, generator)
    else:
        intensity = 1.5 * _draw_calcifications(offsets, int(generator.integers(2, 5)), 1.5 / radius_mm, generator)
    pixels[np.ix_(rows, columns)] += generator.uniform(0.24, 0.32) * intensity


def _draw_smooth_mass(offsets: _Offsets, generator: np.random.Generator) -> FloatArray:
    rotated = offsets * np.exp(1j * generator.uniform(0, np.pi))
    squared = rotated.real**2 + (rotated.imag / generator.uniform(0.7, 0.95)) ** 2
    return np.asarray(0.85 * np.clip(1 - squared, 0, 1) ** 0.35, np.float32)


def _draw_spiculated_mass(offsets: _Offsets, generator: np.random.Generator) -> FloatArray:
    distance, angle = np.abs(offsets), np.angle(offsets)
    edge = 0.8 + sum(0.08 * np.cos(lobes * angle + generator.uniform(0, 2 * np.pi)) for lobes in (2, 3, 5))
    intensity = np.exp(-((distance / edge) ** 3))
    spicule_count = generator.integers(9, 14)
    for direction in (np.arange(spicule_count) + generator.uniform(0, 0.7, spicule_count)) * 2 * np.pi / spicule_count:
        rotated = offsets * np.exp(-1j * direction)
        taper = np.clip(1 - rotated.real / generator.uniform(1.5, _LESION_EXTENT), 0, 1) * (rotated.real > 0)
        intensity = np.maximum(intensity, 0.9 * np.sqrt(taper) * np.exp(-((rotated.imag / 0.1) ** 2)))
    return np.asarray(1.15 * intensity, np.float32)


def _draw_calcifications(offsets: _Offsets, count: int, size: float, generator: np.random.Generator) -> FloatArray:
    """Return `count` bright spots of radius about `size`, scattered over the unit disc of `offsets`."""
    centres = np.sqrt(generator.uniform(0, 0.9, count)) * np.exp(2j * np.pi * generator.random(count))
    sizes = size * generator.uniform(0.9, 1.4, count)
    return np.asarray(1.3 * np.exp(-(np.abs((offsets[..., None] - centres) / sizes) ** 2)).max(axis=-1), np.float32)


def draw_mimics(outline: Outline, density: float, generator: np.random.Generator) -> FloatArray:
    """Return the brightness that islands of dense gland and axillary nodes add to the breast inside `outline`.

    This normal tissue looks suspicious in a small patch, and real heatmaps respond to it in every breast. Without it,
    the heatmap alone would identify a phantom's cancer. The number of islands increases with `density`.
    """
    grain = cv2.GaussianBlur(generator.standard_normal(GRID_SHAPE, np.float32), (0, 0), _GRAIN_MM / GRID_PITCH_MM)
    grain = np.clip(grain / grain.std(), -2, 2)
    islands = np.max([_draw_gland_island(outline, generator) for _ in range(3 + int(8 * density))], axis=0)
    brightness = islands * (0.09 + 0.046 * grain)
    if outline.projection is Projection.MLO:
        nodes = np.max([_draw_lymph_node(outline, generator) for _ in range(generator.integers(1, 4))], axis=0)
        brightness += nodes * (0.17 + 0.057 * grain)
    return np.asarray(brightness, np.float32)


def _draw_gland_island(outline: Outline, generator: np.random.Generator) -> FloatArray:
    """Return a soft oval in the gland, elongated toward the nipple, with values from 0 to 1."""
    y_mm, x_mm = outline.to_field_mm(generator.uniform(-0.45, 0.45), generator.uniform(0.3, 0.7))
    radius_mm = generator.uniform(10, 16)
    y, x = (_Y_MM - y_mm) / radius_mm, (_X_MM - x_mm) / (1.3 * radius_mm)
    return np.asarray(generator.uniform(0.8, 1) * _compute_gaussian(y) * _compute_gaussian(x))


def _draw_lymph_node(outline: Outline, generator: np.random.Generator) -> FloatArray:
    """Return a node on the pectoral muscle, notched at its fatty hilum, with values from 0 to 1."""
    y_mm, x_mm = generator.uniform(20, 75), generator.uniform(0.1, 0.24) * outline.length_mm
    rotation = np.exp(1j * generator.uniform(0, 2 * np.pi)) / generator.uniform(6, 9)
    offsets = ((_X_MM - x_mm + 1j * (_Y_MM - y_mm)) * rotation).astype(np.complex64)
    body = _compute_gaussian(offsets.real**2 + (offsets.imag / 0.75) ** 2)
    hilum = _compute_gaussian(np.abs(offsets - 0.5j) / 0.3)
    return np.asarray(body * (1 - 0.7 * hilum))


def _compute_gaussian(distance: FloatArray) -> FloatArray:
    """Return exp(-`distance`²), clamped above 0 because arithmetic on subnormal numbers is slow."""
    return np.asarray(np.exp(-np.minimum(distance**2, 30)))
