import numpy as np
import pytest

from dicom_ai.mammogram.pixels import quality_check
from dicom_ai.phantom import Vendor, make_study
from tests.mammogram.images import get_exclusion_reason, make_image, read_sources

STORED = make_study(3).datasets[0].pixel_array.astype(np.int64)
ROWS, COLUMNS = np.mgrid[-1 : 1 : STORED.shape[0] * 1j, -1 : 1 : STORED.shape[1] * 1j]
NOISE = np.random.default_rng(0).normal(0, 8, STORED.shape)
FIBRES = 2500 + 500 * np.sin(70 * ROWS)
TEXTURE = np.random.default_rng(0).uniform(2000, 3000, STORED.shape)


@pytest.mark.parametrize(
    ("stored", "attributes", "cause"),
    [
        (16 * STORED, {"bits": 16, "WindowCenter": 2048, "WindowWidth": 4096}, quality_check.NO_CONTRAST),
        (STORED, {"WindowCenter": 500, "WindowWidth": 400, "VOILUTFunction": "SIGMOID"}, quality_check.NO_CONTRAST),
        (np.where(STORED, 60_000 + STORED // 8, 0), {"bits": 16}, quality_check.NO_CONTRAST),
        (np.where(STORED, FIBRES, 0), {"WindowCenter": 3000, "WindowWidth": 1000}, quality_check.BLACK_TISSUE),
        (0.7 * STORED + 500 + 400 * np.sin(5 * ROWS) + NOISE, {}, quality_check.NOT_BREAST),
        (STORED.astype(np.uint16).byteswap(), {"bits": 16}, quality_check.NOISE),
        (np.where(np.hypot(ROWS, COLUMNS) < 0.6, TEXTURE, 0), {}, quality_check.NO_CHEST_WALL),
        (0 * STORED, {}, quality_check.BLANK),
    ],
    ids=["stale window", "sigmoid", "faint", "blackened", "banded air", "swapped bytes", "specimen", "blank"],
)
def test_degraded_image_is_excluded_with_cause(stored, attributes, cause):
    assert get_exclusion_reason(make_image(stored=stored, **attributes)) == cause


@pytest.mark.parametrize("vendor", Vendor)
@pytest.mark.parametrize("size", [0.6, 1.4])
def test_valid_phantoms_pass_quality_check(vendor, size):
    assert read_sources(*make_study(4, vendor=vendor, breast_size=size).datasets).complete
