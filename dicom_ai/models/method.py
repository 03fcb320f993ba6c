"""How an exam's score was computed. This module imports no heavy library."""

from enum import StrEnum


class Method(StrEnum):
    """The values of the `method` column of a score table."""

    FOUR_VIEW = "four-view"  # one network received all four views together
    ONE_IMAGE = "one-image"  # a four-view model's fallback network, used if a view is missing; it has its own scale
    PER_IMAGE = "per-image"  # the model always scores each image separately
