import numpy as np
import pytest
from scipy import ndimage

from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.views import Projection, Side, View
from dicom_ai.models.common.crop import crop_breast
from dicom_ai.models.nyu.config import Geometry

GEOMETRY = Geometry(cc_window=(61, 44), mlo_window=(70, 39), erosion=5, crop_margin=3)


def create_random_blobs(generator):
    """Return an image of ellipses, with thin bridges and specks like those that markers cause."""
    rows, columns = np.indices(generator.integers(60, 140, 2))
    image = np.zeros(rows.shape, bool)
    for _ in range(generator.integers(1, 4)):
        y, x = generator.uniform(15, np.subtract(rows.shape, 15))
        height, width = generator.uniform(12, 60, 2)
        image |= ((rows - y) / height) ** 2 + ((columns - x) / width) ** 2 < 1
    image[generator.integers(len(image))] = True
    image |= generator.random(image.shape) < 0.01
    return (image * generator.integers(1, 4096, image.shape)).astype(np.uint16)


def crop_naively(image, view):
    """Crop by the literal algorithm: erode and dilate one pixel at a time, and try every window."""
    components, _ = ndimage.label(ndimage.binary_erosion(image > 0, iterations=5))
    mask = ndimage.binary_dilation(components == 1 + np.bincount(components.ravel())[1:].argmax(), iterations=5)
    rows, columns = mask.nonzero()
    box = np.s_[max(rows.min() - 3, 0) : rows.max() + 4, columns.min() : columns.max() + 4]
    pixels, mask = image[box], mask[box]
    height, width = GEOMETRY.get_window_shape(view.projection)
    x = mask[len(mask) // 3 :].nonzero()[1].max() + (view.side is Side.RIGHT) - width // 2 - 1
    if view.projection is Projection.MLO:
        y = min(mask.nonzero()[0].max(), pixels[:, -width:].nonzero()[0].max()) - height // 2 - 1
    else:
        band = pixels[:, max(0, x - width // 2) :][:, :width] > 0
        y = min(
            range(height // 2, len(band) - height + height // 2 + 1),
            key=lambda y: (-band[y - height // 2 :][:height].sum(), abs(y - len(band) // 2), y),
            default=len(band) // 2,
        )
    return pixels, (box[0].start, box[1].start), (y, x)


@pytest.mark.parametrize("view", View)
def test_crop_and_centre_equal_the_literal_algorithm(view):
    generator = np.random.default_rng(list(View).index(view))
    for _ in range(60):
        image = create_random_blobs(generator)
        crop, (pixels, corner, centre) = crop_breast(image, view, GEOMETRY), crop_naively(image, view)
        np.testing.assert_array_equal(crop.pixels, pixels)
        assert (crop.corner, crop.centre) == (corner, centre)


@pytest.mark.parametrize("width", [0, 10])
def test_crop_rejects_an_image_with_nothing_as_thick_as_a_breast(width):
    image = np.zeros((80, 80), np.uint16)
    image[:, :width] = 7
    with pytest.raises(UnusableImageError, match="no breast"):
        crop_breast(image, View.L_CC, GEOMETRY)
