import cv2
import numpy as np
import pytest

from dicom_ai.models.common.crop import crop_breast
from dicom_ai.training.phantom import GEOMETRY
from tests.mammogram.images import INPUT_SPEC, UPRIGHT_ORIENTATIONS, make_breast, make_image, read_image

OPPOSITE_DIRECTIONS = str.maketrans("APLRFH", "PARLHF")


@pytest.mark.parametrize("seed", range(192))
def test_placement_maps_lesion_to_stored_pixels_in_every_orientation(seed):
    """Every view in each of its eight orientations, at random sizes, with random padding and polarity."""
    rng = np.random.default_rng(seed)
    view = list(UPRIGHT_ORIENTATIONS)[seed % 4]
    transposed, upside_down, mirrored = (bool(seed >> bit & 1) for bit in (2, 3, 4))
    rows, columns = rng.integers(200, 700), rng.integers(150, 300)
    margins = rng.integers(0, 60, (2, 2)) * rng.integers(0, 2, (2, 2))
    upright = np.pad(make_breast(rows, columns, depth=rng.uniform(0.4, 0.9)) // 4, margins)
    top, left = (rng.uniform([0.3, 0.05], [0.6, 0.25]) * (rows, columns)).astype(int) + margins[:, 0]
    upright[top : top + 9, left : left + 9] = 4095

    stored, (row_direction, column_direction) = upright[:, :: 1 if view[0] == "L" else -1], UPRIGHT_ORIENTATIONS[view]
    if upside_down:
        stored, column_direction = stored[::-1], column_direction.translate(OPPOSITE_DIRECTIONS)
    if mirrored:
        stored, row_direction = stored[:, ::-1], row_direction.translate(OPPOSITE_DIRECTIONS)
    if transposed:
        stored, row_direction, column_direction = stored.T, column_direction, row_direction
    lesion = np.argwhere(stored == 4095).mean(axis=0) + 0.5
    padded, negative = rng.integers(0, 2, 2)
    values = np.where((stored == 0) & padded, 9000, 4095 - stored if negative else stored)
    dataset = make_image(
        view, values, 14, PatientOrientation=[row_direction, column_direction], WindowCenter=2048, WindowWidth=4096
    )
    dataset.PhotometricInterpretation = "MONOCHROME1" if negative else "MONOCHROME2"
    dataset.add_new("PixelPaddingValue", "US", 9000)

    mammogram = read_image(dataset)
    cropped = crop_breast(mammogram.pixels, mammogram.view, GEOMETRY)
    measured_centre = np.argwhere(cropped.pixels > 0.6 * cropped.pixels.max()).mean(axis=0) + 0.5 + cropped.corner
    scale = len(upright) / len(mammogram.pixels)
    assert mammogram.view == view
    assert len(mammogram.pixels) == (len(upright) if len(upright) <= INPUT_SPEC.max_rows else INPUT_SPEC.working_rows)
    assert abs(measured_centre * scale - (top + 4.5, left + 4.5)).max() <= scale / 2 + 0.25
    assert abs(mammogram.placement.to_stored(measured_centre[None])[0] - lesion).max() <= scale / 2 + 0.25
    assert mammogram.display[tuple(lesion.astype(int))] == 255
    assert np.array_equal(mammogram.placement.to_working_orientation(stored), upright)
    assert np.array_equal(mammogram.placement.to_stored_orientation(upright), stored)
    assert not any("chest wall" in note or "on its side" in note for note in mammogram.notes)


@pytest.mark.parametrize("view", UPRIGHT_ORIENTATIONS)
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("orientation", [None, "", ["A"], ["L", "F"], ["A", "P"]])
def test_pixels_determine_mirroring_when_orientation_is_unusable(view, step, orientation):
    mammogram = read_image(make_image(view, make_breast()[:, ::step], PatientOrientation=orientation))
    assert np.array_equal(mammogram.pixels, make_breast())
    assert not any("disagree" in note for note in mammogram.notes)


def test_pixels_override_header_orientation_with_note():
    mammogram = read_image(make_image("L-CC", make_breast()[:, ::-1]))
    assert np.array_equal(mammogram.pixels, make_breast())
    assert any("Header and pixels disagree" in note for note in mammogram.notes)


def test_bright_label_at_far_edge_does_not_cause_mirroring():
    stored = make_breast(depth=0.25) // 4
    stored[20:50, -30:] = stored[:, -1:] = 4095
    assert np.array_equal(read_image(make_image(stored=stored, PatientOrientation=None)).pixels, stored)


def test_field_of_view_rotation_is_not_applied_again():
    assert np.array_equal(
        read_image(make_image(FieldOfViewRotation=180, FieldOfViewHorizontalFlip="YES")).pixels, make_breast()
    )


@pytest.mark.parametrize("quarter_turns", [1, 3])
def test_rotated_mlo_is_oriented_from_pixels(quarter_turns):
    mlo = make_breast(360, 200)[80:]
    mammogram = read_image(make_image("L-MLO", np.rot90(mlo, quarter_turns), PatientOrientation=None))
    assert np.array_equal(mammogram.pixels, mlo)
    assert any("on its side" in note for note in mammogram.notes)


def test_tall_image_is_downscaled_bicubically_and_clipped():
    tall = make_breast(515, 400)
    tall[200:220, 50:70] = 4095
    expected = np.rint(cv2.resize(tall.astype(np.float32), (249, 320), interpolation=cv2.INTER_CUBIC).clip(0, 4095))
    mammogram = read_image(make_image("R-CC", tall[:, ::-1]))
    assert abs(mammogram.pixels - expected).max() <= 1
    assert mammogram.pixels.max() == 4095
    assert mammogram.display.shape == (515, 400)


@pytest.mark.parametrize(("rows", "expected"), [(390, 256), (240, 240)])
def test_device_working_rows_downscales_but_never_upscales(rows, expected):
    mammogram = read_image(
        make_image(stored=make_breast(rows)), devices=[{"manufacturer": "sample", "working_rows": 256}]
    )
    assert len(mammogram.pixels) == expected
