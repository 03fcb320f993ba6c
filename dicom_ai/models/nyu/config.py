"""The configuration of an NYU model. The defaults are NYU's, and the phantom model has smaller sizes."""

from dataclasses import dataclass
from enum import StrEnum

from dicom_ai.models.common.config import CropGeometry, FamilyConfig


@dataclass(frozen=True)
class Geometry(CropGeometry):
    """The crop geometry, with the patch size and stride in pixels, and the number of test-time augmentation rounds."""

    patch: int = 256  # a multiple of 32
    stride: int = 70
    rounds: int = 10


class OneImageForm(StrEnum):
    """The kind of a model's *one-image form*: the network that scores each image separately if a view is missing."""

    NONE = "none"
    SEPARATE_BACKBONES = "own towers"
    SHARED_BACKBONES = "shared towers"


@dataclass(frozen=True)
class Architecture:
    """The widths and depths of the networks."""

    heatmaps: bool = True  # NYU2 if true, NYU1 if not
    one_image: OneImageForm = OneImageForm.NONE
    tower_width: int = 16  # channels of the backbone's first stage; each of its other four stages doubles them
    patch_stem: int = 64
    patch_growth: int = 32
    patch_blocks: tuple[int, int, int, int] = (6, 12, 24, 16)


class NyuConfig(FamilyConfig):
    """The `design` in the manifest of a model of this family."""

    architecture: Architecture = Architecture()
    geometry: Geometry = Geometry()
