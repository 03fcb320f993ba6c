import numpy as np
import pytest

from dicom_ai.mammogram.pixels.presentation import present_image
from tests.mammogram.images import get_exclusion_reason, make_breast, make_image, read_image

BREAST = make_breast()
AIR = BREAST == 0
NOISE = np.random.default_rng(1).normal(size=BREAST.shape)


def present_pixels(stored):
    return present_image(make_image(), np.rint(stored).clip(0, 4095).astype(np.uint16)).pixels


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("margin", [4, 90])
@pytest.mark.parametrize("scale", [1, 4])
def test_inset_white_band_is_zeroed_on_any_edge(quarter_turns, margin, scale):
    upright = make_breast(260 * scale, 200 * scale)
    is_breast = np.pad(upright > 0, [(0, 0), (0, margin)])
    film = upright + 0.0
    film[:, -30 * scale :] = np.random.default_rng(0).normal(4000, 15, (len(film), 30 * scale))
    film[:, -1] = 2000  # the digitiser blurs the film's edge
    pixels = present_pixels(np.rot90(np.pad(film, [(0, 0), (0, margin)]), quarter_turns))
    assert np.array_equal(np.rot90(pixels, -quarter_turns)[is_breast], upright[upright > 0])
    assert not np.rot90(pixels, -quarter_turns)[~is_breast].any()


def test_white_band_is_zeroed_in_film_that_is_padded_on_every_edge():
    film = np.where(np.arange(200) >= 170, 4000, BREAST)
    assert np.array_equal(read_image(make_image(stored=np.pad(film, 25))).pixels, np.pad(BREAST, 25))


@pytest.mark.parametrize("padding", [[(0, 0), (0, 230)], [(0, 0), (120, 120)], [(150, 150), (0, 0)]])
def test_grey_air_inside_zero_padding_is_zeroed(padding):
    film = (0.9 * BREAST + 300 + 8 * NOISE)[:, :125]
    pixels, breast = present_pixels(np.pad(film, padding)), np.pad(BREAST[:, :125], padding)
    assert not pixels[breast == 0].any()
    assert pixels[breast > 400].all()


def test_faint_air_is_zeroed_when_part_of_it_is_clipped():
    fog = np.linspace(-30, 62, 260)[:, np.newaxis] + 3 * NOISE
    pixels = present_pixels(np.where(AIR, fog.clip(0, 60), BREAST))
    assert not pixels[AIR].any()
    assert pixels[BREAST > 100].all()


def test_dark_tissue_is_preserved_when_air_is_masked_inside_padding():
    dark = np.ceil(BREAST / 20)
    dark[60:160, :40] = 4000
    padded = np.pad(dark[:, :125], [(0, 0), (0, 230)])
    assert np.array_equal(present_pixels(padded), padded)


def test_padding_at_chest_wall_does_not_make_smooth_tissue_featureless():
    thickness = (1 - np.linspace(-1.1, 1.1, 260)[:, np.newaxis] ** 2 - np.arange(200) / 45).clip(0)
    film = 3600 * thickness * (1 + 0.02 * NOISE)
    assert np.array_equal(
        read_image(make_image(stored=np.pad(film, [(0, 0), (60, 0)]))).pixels[:, 60:],
        read_image(make_image(stored=film)).pixels,
    )


def test_label_and_muscle_in_corners_do_not_indicate_negative_image():
    rows, columns = np.ogrid[:260, :200]
    film = np.where(rows + 2 * columns < 120, 3900, np.maximum(BREAST, 1500 * (columns < 50)))
    film[5:40, 170:198] = 3950
    assert np.array_equal(read_image(make_image(stored=film)).pixels, film)


@pytest.mark.parametrize("depth", [0.2, 0.6])
def test_negative_image_inside_black_frame_is_excluded(depth):
    assert "air shows brighter" in get_exclusion_reason(make_image(stored=np.pad(4095 - make_breast(depth=depth), 6)))
