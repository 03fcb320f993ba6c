"""A model's input specification. The reader takes every model-specific parameter from it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InputNeeds:
    """The `input` section of a bundle's manifest. The default sizes accept every full-field mammogram."""

    max_rows: int = 4096  # upright images with more rows are downscaled to `working_rows`
    working_rows: int = 3328
    coarsest_pitch_mm: float = 0.15  # images with a larger pixel pitch are excluded
    min_rows: int = 1500  # the resolution limit for images whose pixel pitch is missing or implausible
    # Lower-case substrings of Manufacturer. No VOI transform is applied to these manufacturers' MONOCHROME2 images.
    unwindowed_makers: tuple[str, ...] = ()
    trained_pitch_mm: tuple[float, float] | None = None  # a working pixel pitch outside this range adds a note
    trained_makers: tuple[str, ...] = ()  # lower-case substrings of Manufacturer; any other manufacturer adds a note

    def get_preprocessing_fields(self) -> dict[str, object]:
        """Return the fields that affect the model's input. The `trained_*` fields only add notes."""
        return {name: value for name, value in vars(self).items() if not name.startswith("trained_")}
