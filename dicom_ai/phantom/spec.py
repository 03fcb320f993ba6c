"""The options of a phantom, and the phantom model's input specification.

The command line imports this module for `--help`, so it must not import a heavy library.
"""

from dataclasses import dataclass
from enum import StrEnum

from dicom_ai.mammogram.needs import InputNeeds
from dicom_ai.mammogram.views import Side


class Vendor(StrEnum):
    """Fictitious manufacturers. The first three encode the same image in different ways."""

    WINDOW = "window"  # MONOCHROME2 with a linear window
    SIGMOID = "sigmoid"  # MONOCHROME1 with four named sigmoid windows, and air at 1% of white
    TABLE = "table"  # MONOCHROME2 with a VOI table
    SHIFTED = "shifted"  # noisier and sharpened, by `scanner.TYPICAL_SHIFT`; not in the training data

    @property
    def manufacturer(self) -> str:
        """The value of the Manufacturer attribute, such as "Phantom Window"."""
        return f"Phantom {self.title()}"


class Kind(StrEnum):
    """The type of a lesion."""

    MASS = "mass"  # benign: oval and smooth; malignant: lobed and spiculated
    CALCIFICATIONS = "calcifications"  # benign: a few coarse ones; malignant: a cluster of fine ones


@dataclass(frozen=True)
class Finding:
    """A lesion to draw in both views of one breast."""

    side: Side
    kind: Kind
    malignant: bool


TRAINED_VENDORS = (Vendor.WINDOW, Vendor.SIGMOID, Vendor.TABLE)

# NYU's input at one eighth of the resolution.
PHANTOM_INPUT_SPEC = InputNeeds(
    max_rows=416,
    working_rows=416,
    coarsest_pitch_mm=1.0,
    min_rows=300,
    unwindowed_makers=("hologic", "lorad", "siemens"),
    trained_pitch_mm=(0.6, 0.8),
    trained_makers=tuple(vendor.manufacturer.lower() for vendor in TRAINED_VENDORS),
)
