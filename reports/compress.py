"""Lossless compression of result images, for destinations that accept it."""

from copy import deepcopy

import imagecodecs
from pydicom import Dataset
from pydicom.encaps import encapsulate
from pydicom.pixels.utils import pixel_array
from pydicom.uid import UID, JPEG2000Lossless, JPEGLSLossless

LOSSLESS_SYNTAXES = (JPEGLSLossless, JPEG2000Lossless)  # in order of preference


def compress_image(image: Dataset, syntax: UID) -> Dataset:
    """Return a copy of `image` in `syntax`, which is one of `LOSSLESS_SYNTAXES`. The copy keeps the instance's UID."""
    compressed_image = deepcopy(image)
    if syntax != JPEG2000Lossless:
        compressed_image.compress(syntax, generate_instance_uid=False)
        return compressed_image
    # DICOM forbids the JP2 container, and a colour transform would make the image YBR_RCT (PS3.5 8.2.4).
    codestream = imagecodecs.jpeg2k_encode(pixel_array(image), codecformat="J2K", mct=False, reversible=True)
    compressed_image.add_new("PixelData", "OB", encapsulate([bytes(codestream)]))
    compressed_image["PixelData"].is_undefined_length = True
    compressed_image.file_meta.TransferSyntaxUID = syntax
    return compressed_image
