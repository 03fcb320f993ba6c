"""The configuration of a GMIC model. The defaults are those of the published model."""

from typing import Self

from pydantic import Field, model_validator

from dicom_ai.models.common.config import BACKBONE_STRIDE_PX, CropGeometry, FamilyConfig


class GmicConfig(FamilyConfig):
    """The `design` in the manifest of a model of this family."""

    geometry: CropGeometry = CropGeometry(cc_window=(2944, 1920), mlo_window=(2944, 1920))
    # For each member, the top fraction of a saliency map that is averaged into the global output used in training.
    top_shares: tuple[float, ...] = Field(default=(0.02, 0.03, 0.03, 0.05, 0.1), min_length=1)
    tower_width: int = 16  # channels of the backbone's first stage; each of its other four stages doubles them
    patch_width: int = 64  # channels of the patch network's first stage, of four
    patches: int = 6
    patch_cells: int = 4  # the side length of a patch, in cells of the saliency map

    @property
    def member_count(self) -> int:
        """The number of networks in the ensemble."""
        return len(self.top_shares)

    @property
    def patch_px(self) -> int:
        """The side length of a patch, in pixels."""
        return self.patch_cells * BACKBONE_STRIDE_PX

    @model_validator(mode="after")
    def _validate_window(self) -> Self:
        cc_window, mlo_window = self.geometry.cc_window, self.geometry.mlo_window
        if cc_window != mlo_window or any(side % BACKBONE_STRIDE_PX or side < self.patch_px for side in cc_window):
            raise ValueError(
                f"cc_window={cc_window} and mlo_window={mlo_window} must be equal, with sides that are multiples of "
                f"{BACKBONE_STRIDE_PX} and at least the patch size of {self.patch_px}"
            )
        return self
