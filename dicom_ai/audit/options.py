"""The options of an audit. This module has no heavy imports, so that `--help` can show the defaults."""

import math
from dataclasses import dataclass
from os import PathLike

from dicom_ai.errors import OptionError

DEFAULT_RESAMPLES = 10_000
DEFAULT_TARGET = 0.9  # for sensitivity and for specificity
DEFAULT_PREVALENCE = 0.007
DEFAULT_REVIEW_COUNT = 10  # false negatives, and as many false positives


@dataclass(frozen=True)
class AuditOptions:
    """The options of `dicom-ai audit` that affect the statistics. Each field has the name of its option."""

    scores: tuple[str, ...] = ()  # columns
    models: tuple[str, ...] = ()  # names or bundle directories
    preprocessing_versions: tuple[int, ...] = ()  # to select and pool; if empty, each model must have only one
    by: tuple[str, ...] = ()
    bands: tuple[str, ...] = ()  # such as "age=50,60,70"
    compare: tuple[str, ...] = ()
    readers: tuple[str, ...] = ()
    reader_threshold: float | None = None
    first_reader: str | None = None
    second_reader: str | None = None
    arbitration: str | None = None
    threshold: float | None = None
    sensitivity: float = DEFAULT_TARGET
    specificity: float = DEFAULT_TARGET
    prevalence: float = DEFAULT_PREVALENCE
    exclude_seen: bool = False
    resamples: int = DEFAULT_RESAMPLES
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in (("sensitivity", self.sensitivity), ("specificity", self.specificity)):
            if not 0 < value <= 1:
                raise OptionError(f"`{name}` must be a fraction in (0, 1], not {value}: for 90%, give 0.9.")
        if not 0 < self.prevalence <= 0.2:
            raise OptionError(
                f"`prevalence` must be a fraction in (0, 0.2], not {self.prevalence}: for 7 in 1,000, give 0.007."
            )
        for name, threshold in (("threshold", self.threshold), ("reader_threshold", self.reader_threshold)):
            if threshold is not None and not math.isfinite(threshold):
                raise OptionError(f"`{name}` must be a finite number, not {threshold}.")
        if not 100 <= self.resamples <= 100_000:
            raise OptionError(f"`resamples` must be from 100 to 100,000, not {self.resamples}.")
        if self.seed < 0:
            raise OptionError(f"`seed` must be 0 or more, not {self.seed}.")
        call_columns = [column for column in (self.first_reader, self.second_reader, self.arbitration) if column]
        if call_columns and not (
            self.first_reader and self.second_reader and len(set(call_columns)) == len(call_columns)
        ):
            raise OptionError(
                f"Pathways need `first_reader` and `second_reader`, and a different column for each. "
                f"The columns given are: {', '.join(call_columns)}."
            )


@dataclass(frozen=True)
class ReviewOptions:
    """The options of `dicom-ai audit` for the private review of a model's errors."""

    review: str | PathLike[str] | None = None  # the output directory
    review_images: tuple[str, ...] = ()  # DICOM files, or directories to search for them
    review_count: int = DEFAULT_REVIEW_COUNT
    settings: str | PathLike[str] | None = None  # `settings` and `images` are as for `dicom-ai score`
    images: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.review_images and self.review is None:
            raise OptionError("`review_images` requires `review`, the output directory of the review.")
        if not 1 <= self.review_count <= 200:
            raise OptionError(f"`review_count` must be from 1 to 200, not {self.review_count}.")
