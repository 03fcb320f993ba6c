"""The configuration that the model families share, with NYU's values as the defaults."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, ConfigDict, JsonValue

from dicom_ai.mammogram.needs import InputNeeds
from dicom_ai.mammogram.views import Projection

if TYPE_CHECKING:
    from dicom_ai.models.manifest import Manifest

BACKBONE_STRIDE_PX = 64  # input pixels between two adjacent positions of the backbone's output

_NYU_MANUFACTURERS = ("hologic", "lorad", "siemens")
NYU_INPUT_NEEDS = InputNeeds(
    unwindowed_makers=_NYU_MANUFACTURERS, trained_pitch_mm=(0.06, 0.1), trained_makers=_NYU_MANUFACTURERS
)


@dataclass(frozen=True)
class CropGeometry:
    """The sizes of the breast crop and of the input window, in working-image pixels. Shapes are (rows, columns)."""

    cc_window: tuple[int, int] = (2677, 1942)
    mlo_window: tuple[int, int] = (2974, 1748)
    erosion: int = 100  # a structure thinner than twice this radius does not count as breast
    crop_margin: int = 50
    jitter: int = 100  # the maximum distance by which augmentation moves a window, and each of its edges

    def get_window_shape(self, projection: Projection) -> tuple[int, int]:
        """Return the shape of the network's input for `projection`."""
        return self.cc_window if projection is Projection.CC else self.mlo_window


class FamilyConfig(BaseModel):
    """The base class of a family's configuration, which a manifest stores under `design`.

    The field names of subclasses are stored in bundles and covered by `weights_hash`, so they cannot be renamed.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """Return the configuration stored in `manifest`."""
        return cls.model_validate(manifest.design)

    def to_dict(self) -> dict[str, JsonValue]:
        """Return the JSON values that a manifest stores."""
        return self.model_dump(mode="json")
