import subprocess

import cv2
import numpy as np
import pytest
from pydicom import uid

from dicom_ai.mammogram.pixels.presentation import WHITE, present_image
from tests.mammogram.images import (
    get_exclusion_reason,
    make_breast,
    make_image,
    make_lut_item,
    read_image,
    save_dataset,
)
from tests.peers import find_program

BREAST = make_breast()
AIR = BREAST == 0
NOISE = np.random.default_rng(1).normal(size=BREAST.shape)
GAMMA = 4095 * np.linspace(0, 1, 3000) ** 0.7
MONOCHROME1 = {"PhotometricInterpretation": "MONOCHROME1"}
NAMED_WINDOWS = {
    "WindowCenter": [1400, 2048, 1500],
    "WindowWidth": [2800, 4096, 3000],
    "WindowCenterWidthExplanation": ["Bright", "STANDARD", "Dark"],
}


def make_window(centre, width, function=None):
    return {"WindowCenter": centre, "WindowWidth": width, "VOILUTFunction": function}


# Stored values, attributes, and the DCMTK options that select the expected VOI transform.
VOI_CASES = {
    "no window": (BREAST, {}, []),
    "linear": (BREAST, make_window(1900, 2801), ["+Wi", "1"]),
    "linear, inverted": (4095 - BREAST, make_window(2300, 3000) | MONOCHROME1, ["+Wi", "1"]),
    "inverse restated": (
        4095 - BREAST,
        make_window(2300, 3000) | MONOCHROME1 | {"PresentationLUTShape": "INVERSE"},
        ["+Wi", "1"],
    ),
    "named window": (BREAST, NAMED_WINDOWS, ["+Wi", "2"]),
    "sigmoid": (BREAST, make_window(2000, 1800, "SIGMOID"), ["+Wi", "1"]),
    "sigmoid, inverted": (4095 - BREAST, make_window(2000, 1800, "SIGMOID") | MONOCHROME1, ["+Wi", "1"]),
    "8-bit sigmoid": (BREAST // 16, {"bits": 8} | make_window(128, 256, "SIGMOID"), ["+Wi", "1"]),
    "10 bits": (BREAST // 4, {"bits": 10} | make_window(512, 900), ["+Wi", "1"]),
    "16 bits": (BREAST * 16, {"bits": 16} | make_window(30000, 50000), ["+Wi", "1"]),
    "unused bits set": (BREAST + 0xA000, make_window(1900, 2801), ["+Wi", "1"]),
    "high bits used": (BREAST * 16 + 5, {"HighBit": 15} | make_window(1900, 2801), ["+Wi", "1"]),
    "signed": (BREAST - 2048, {"PixelRepresentation": 1} | make_window(-100, 3000), ["+Wi", "1"]),
    "rescaled": (BREAST, {"RescaleSlope": 2, "RescaleIntercept": -1000} | make_window(2800, 6000), ["+Wi", "1"]),
    "negative slope": (
        4095 - BREAST,
        {"RescaleSlope": -1, "RescaleIntercept": 4095} | make_window(1900, 2801),
        ["+Wi", "1"],
    ),
    "modality table": (
        BREAST,
        {"ModalityLUTSequence": [make_lut_item(GAMMA, 200)]} | make_window(2100, 4000),
        ["+Wi", "1"],
    ),
    "table as OW": (BREAST, {"VOILUTSequence": [make_lut_item(GAMMA, 200)]}, ["+Wl", "1"]),
    "table as US": (BREAST, {"VOILUTSequence": [make_lut_item(GAMMA, 200, vr="US")]}, ["+Wl", "1"]),
    "table, inverted": (4095 - BREAST, {"VOILUTSequence": [make_lut_item(GAMMA, 600)]} | MONOCHROME1, ["+Wl", "1"]),
    "table of 65536": (
        BREAST * 16,
        {"bits": 16, "VOILUTSequence": [make_lut_item(np.arange(2**16), 0, 16)]},
        ["+Wl", "1"],
    ),
    "signed table": (
        BREAST - 2048,
        {"PixelRepresentation": 1, "VOILUTSequence": [make_lut_item(GAMMA, -1800)]},
        ["+Wl", "1"],
    ),
    "named table over window": (
        BREAST,
        NAMED_WINDOWS
        | {"VOILUTSequence": [make_lut_item(GAMMA, 900, name="HARDER"), make_lut_item(GAMMA, 200, name="normal")]},
        ["+Wl", "2"],
    ),
}


@pytest.mark.parametrize("form", VOI_CASES)
def test_every_voi_form_matches_dcmtk(form, tmp_path):
    stored, attributes, options = VOI_CASES[form]
    dataset = make_image(stored=stored, **attributes)
    subprocess.run(
        [find_program("dcmj2pnm"), *options, "+on2", save_dataset(dataset, tmp_path / "a"), tmp_path / "a.png"],
        check=True,
    )
    expected = cv2.imread(str(tmp_path / "a.png"), cv2.IMREAD_UNCHANGED) / 65535
    # Without a window, DCMTK widens 12-bit values by a bit shift, which is up to one 12-bit level too low.
    tolerance = 3 / 65535 if "+Wi" in options else 1.1 / 4095
    black = expected.min()  # DCMTK does not subtract the air level

    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # the reader must then infer the LUTs' VRs
    for path in (tmp_path / "a", save_dataset(dataset, tmp_path / "b")):
        mammogram = read_image(path)
        assert abs(mammogram.pixels / (WHITE if options else 4095) - (expected - black)).max() < tolerance
        assert abs(mammogram.display - 255 * (expected - black) / (1 - black)).max() < 0.6


def test_linear_exact_window_matches_standard_formula():
    mammogram = read_image(make_image(**make_window(1500, 3000, "LINEAR_EXACT"))).pixels
    assert np.array_equal(mammogram, np.rint((BREAST / 3000).clip(0, 1) * WHITE))


@pytest.mark.parametrize("vr", ["OW", "US"])
def test_packed_8_bit_lut_is_unpacked(vr):
    entries = (np.arange(4096) // 16).astype(np.uint8)
    packed = make_lut_item(entries.view("<u2"), bits=8, vr=vr)
    packed.LUTDescriptor = [4096, 0, 8]
    assert np.array_equal(read_image(make_image(VOILUTSequence=[packed])).display, BREAST // 16)


@pytest.mark.parametrize("manufacturer", ["HOLOGIC, Inc.", "LORAD", "Siemens Healthineers"])
def test_unwindowed_manufacturer_gets_window_only_for_display(manufacturer):
    mammogram = read_image(make_image(Manufacturer=manufacturer, **make_window(1000, 2001)))
    assert np.array_equal(mammogram.pixels, BREAST)
    assert mammogram.presentation == "no window"
    assert (mammogram.display[BREAST > 2000] == 255).all()
    assert mammogram.voi.centre == 1000


def test_unwindowed_manufacturer_gets_window_when_monochrome1():
    mammogram = read_image(
        make_image(stored=4095 - BREAST, Manufacturer="SIEMENS", **MONOCHROME1, **make_window(2048, 4096))
    )
    assert np.array_equal(mammogram.pixels, BREAST * 16)
    assert mammogram.inverted


@pytest.mark.parametrize("empty", [make_window("", ""), make_window(0, 0), {"VOILUTSequence": [], "RescaleSlope": ""}])
def test_empty_attributes_are_treated_as_absent(empty):
    assert np.array_equal(read_image(make_image(**empty)).pixels, BREAST)


@pytest.mark.parametrize(
    ("setting", "applied"),
    [("none", "no window"), ("DARK", "window Dark"), (1, "window Bright"), ("header", "window STANDARD")],
)
def test_first_matching_device_selects_window(setting, applied):
    devices = [
        {"manufacturer": "hologic", "model": "another", "window": 3},
        {"manufacturer": "hologic", "station": "room 2", "window": setting},
        {"manufacturer": "hologic", "window": 3},
    ]
    mammogram = read_image(make_image(Manufacturer="HOLOGIC", StationName="ROOM 2", **NAMED_WINDOWS), devices=devices)
    assert applied in mammogram.presentation
    assert "device settings" in mammogram.presentation


def test_image_is_excluded_when_configured_window_is_absent():
    assert "window 'soft'" in get_exclusion_reason(
        make_image(**NAMED_WINDOWS), devices=[{"manufacturer": "sample", "window": "soft"}]
    )


@pytest.mark.parametrize(
    ("stored", "padding", "attributes"),
    [
        (np.where(AIR, 16383, BREAST + 200), [16383], {"bits": 14}),
        (np.where(AIR, 5000 + abs(NOISE) * 50, BREAST + 200), [6000, 5000], {"bits": 14}),
        (np.where(AIR, -2000, BREAST), [2**16 - 2000], {"bits": 16, "PixelRepresentation": 1}),  # written as US, not SS
    ],
)
def test_padding_is_zeroed_and_pedestal_is_subtracted(stored, padding, attributes):
    dataset = make_image(stored=stored, **attributes)
    for keyword, value in zip(["PixelPaddingValue", "PixelPaddingRangeLimit"], padding, strict=False):
        dataset.add_new(keyword, "US", value)
    assert np.array_equal(read_image(dataset).pixels, (BREAST - BREAST[~AIR].min() + 1).clip(0))


def test_small_pedestal_is_not_subtracted():
    fading = np.where(AIR, 0, BREAST - BREAST[~AIR].min() + 5)
    assert np.array_equal(
        read_image(make_image(stored=np.where(AIR, 4095, fading), PixelPaddingValue=4095)).pixels, fading
    )


def add_border(pixels, value):
    return np.where(np.arange(pixels.shape[1]) > 185, value, pixels)


def add_label(pixels):
    pixels = pixels.copy()
    pixels[30:70, 170:182] = 65535
    return pixels


@pytest.mark.parametrize(
    "stored",
    [
        BREAST + 150 + 4 * NOISE,
        BREAST + 300 + 25 * NOISE,
        BREAST + 100 + 0.3 * NOISE,
        (BREAST + 6 * NOISE).clip(0),
        (BREAST + 4 * NOISE - 4).clip(0),
        BREAST + np.linspace(100, 180, 200) + 3 * NOISE,
        add_border(BREAST + 150 + 4 * NOISE, 0),
        add_label(BREAST + 150 + 4 * NOISE),
    ],
    ids=["noisy", "very noisy", "barely noisy", "clipped", "mostly clipped", "sloping", "collimated", "bright label"],
)
def test_noisy_air_is_zeroed(stored):
    mammogram = read_image(make_image(stored=stored, bits=16))
    assert not mammogram.pixels[AIR & (stored < 65535)].any()
    assert not mammogram.display[AIR & (stored < 65535)].any()
    assert abs(np.median((mammogram.pixels - BREAST)[~AIR])) < 50
    assert mammogram.pixels[BREAST > 400].all()


ROWS, COLUMNS = np.mgrid[-1:1:260j, -1:1:200j]


@pytest.mark.parametrize(
    "level",
    [230 + 170 * ROWS, 400 + 300 * COLUMNS, 60 + 200 * (ROWS**2 + COLUMNS**2)],
    ids=["downwards", "forwards", "vignetted"],
)
def test_air_gradient_is_subtracted_from_air_and_tissue(level):
    mammogram = read_image(make_image(stored=0.85 * BREAST + level + 8 * NOISE))
    assert not mammogram.pixels[AIR].any()
    assert not mammogram.display[AIR].any()
    assert np.quantile(abs(mammogram.pixels - 0.85 * BREAST)[~AIR], 0.95) < 40


@pytest.mark.parametrize("seed", range(16))
def test_white_border_is_zeroed_and_does_not_affect_orientation(seed):
    rng = np.random.default_rng(seed)
    upright = make_breast(390, 300, depth=rng.uniform(0.25, 0.6))
    top, bottom, right = rng.integers(4, 50, 3) * rng.integers(0, 2, 3)
    is_border = np.pad(
        np.zeros((390 - top - bottom, 300 - right), bool), [(top, bottom), (0, right)], constant_values=True
    )
    view, step = ("L-CC", 1) if seed % 2 else ("R-CC", -1)
    stored = np.where(is_border, rng.integers(4050, 4096, upright.shape), upright)[:, ::step]
    mammogram = read_image(make_image(view, 4095 - stored, **MONOCHROME1) if seed % 4 > 1 else make_image(view, stored))
    assert np.array_equal(mammogram.pixels, np.where(is_border, 0, upright))
    assert not any("disagree" in note for note in mammogram.notes)


def make_rectangular_shutter(top, bottom, left, right):
    edges = {"UpperHorizontal": top, "LowerHorizontal": bottom, "LeftVertical": left, "RightVertical": right}
    return {"ShutterShape": "RECTANGULAR"} | {f"Shutter{edge}Edge": position for edge, position in edges.items()}


Y, X = np.ogrid[1:261, 1:201]


@pytest.mark.parametrize(
    ("shutter", "is_hidden"),
    [
        (make_rectangular_shutter(11, 240, 1, 150), (Y < 11) | (Y > 240) | (X > 150)),
        (
            {"ShutterShape": "CIRCULAR", "CenterOfCircularShutter": [120, 1], "RadiusOfCircularShutter": 140},
            np.hypot(Y - 120, X - 1) > 141,
        ),
        (
            {"ShutterShape": "POLYGONAL", "VerticesOfThePolygonalShutter": [1, 1, 1, 150, 260, 150, 260, 1]},
            (X > 150) & (Y > 0),
        ),
        (make_rectangular_shutter(0, 0, 0, 0), False),
        ({"ShutterShape": "RECTANGULAR"}, False),
    ],
)
def test_pixels_behind_shutter_are_zeroed(shutter, is_hidden):
    assert np.array_equal(
        read_image(make_image(stored=np.where(is_hidden, 2000 + 100 * NOISE, BREAST), **shutter)).pixels, BREAST
    )


@pytest.mark.parametrize("bits", [12, 14])
def test_lut_brightness_is_unaffected_by_overstated_bit_depth(bits):
    entries = np.linspace(0, 2**bits - 1, 4096)
    correct, overstated = (
        read_image(make_image(VOILUTSequence=[make_lut_item(entries, bits=declared_bits)]))
        for declared_bits in (bits, 16)
    )
    assert np.array_equal(overstated.display, correct.display)


def test_dark_tissue_is_not_classified_as_air():
    dark = np.ceil(BREAST / 20)
    dark[60:160, :40] = 4000
    assert np.array_equal(present_image(make_image(), dark.astype(np.uint16)).pixels, dark)


def test_image_without_air_gets_note():
    assert any(
        "No air" in note for note in read_image(make_image(stored=make_breast(780, 600)[250:510, :200] + 300)).notes
    )


def test_noise_only_image_is_excluded_as_blank():
    assert "blank" in get_exclusion_reason(make_image(stored=2000 + 20 * NOISE))


@pytest.mark.parametrize("depth", [0.3, 0.6, 1.0])
def test_negative_image_is_excluded(depth):
    assert "air shows brighter" in get_exclusion_reason(make_image(stored=4095 - make_breast(depth=depth)))
    assert "air shows brighter" in get_exclusion_reason(make_image(stored=make_breast(depth=depth), **MONOCHROME1))


@pytest.mark.parametrize("stored", [BREAST, 4095 - BREAST])
def test_pixels_determine_polarity_when_monochrome2_has_inverse_shape(stored):
    assert np.array_equal(read_image(make_image(stored=stored, PresentationLUTShape="INVERSE")).pixels, BREAST)


@pytest.mark.parametrize("slope", [0.0001, 1 / 4096, 0.001])
def test_narrow_window_spans_fractional_values(slope):
    window = make_window(f"{2048 * slope:.8g}", f"{4096 * slope:.8g}")
    pixels = read_image(make_image(RescaleSlope=f"{slope:.10g}", **window)).pixels
    assert abs(pixels - BREAST * WHITE / 4096).max() <= 1


@pytest.mark.parametrize(("centre", "width"), [(5000, 0.4), (-3000, 2000)])
def test_window_outside_all_values_is_named_in_reason(centre, width):
    reason = get_exclusion_reason(make_image(**make_window(centre, width)))
    assert f"WindowCenter {centre}, WindowWidth {width}" in reason
