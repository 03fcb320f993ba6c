"""The outputs that a model declares, and the columns of a score table that follow from them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from dicom_ai.mammogram.summary import INPUT_COLUMNS
from dicom_ai.mammogram.views import Side
from dicom_ai.tables import names
from dicom_ai.tables.cells import normalize_name

# Every score table starts with these columns. A new column is appended, so that an older header is a prefix of them.
STANDARD_COLUMNS = (
    *("study_instance_uid", "patient_id", "accession_number", "study_date", "status", "reason"),
    *("left_benign", "right_benign", "left_malignant", "right_malignant", "benign", "malignant"),
    *("method", "model", "model_hash", "manufacturer", "device", "age", "notes", "notice"),
    *("weights_hash", "unit", "software_version", "synthetic_2d"),
    *("aligned", *INPUT_COLUMNS),
    *("verdict", "rank", "preprocessing_version"),
)

# The node's export, the audit and the monitor give these column names a meaning, so no output may use them.
_RESERVED_COLUMNS = frozenset(
    normalize_name(column)
    for columns in (
        STANDARD_COLUMNS,
        ("analysed_at", "version", "threshold", "shown", "delivered_at", "outcome", "standing", "withdrawn_because"),
        *(names.STUDY, names.ACCESSION, names.PATIENT, names.DATE, names.SIDE, names.IMAGE, names.VIEW),
        *(names.SCORE, names.LABEL, names.RECALL, names.UNIT, names.AGE),
    )
    for column in columns
)
_SIDE_AFFIX = re.compile(r"^(left|right)_?|_?(left|right)$")


class OutputKind(StrEnum):
    """The type of an output's values."""

    SCORE = "score"  # a float from 0 to 1
    CATEGORY = "category"  # a `CategoryValue`
    MAP = "map"  # an `ImageMap`
    DETECTIONS = "detections"  # a tuple of `Detection`


class OutputLevel(StrEnum):
    """What one value of an output describes."""

    EXAM = "exam"
    BREAST = "breast"
    IMAGE = "image"


class DicomCode(BaseModel):
    """A coded concept. Its fields are the arguments of pydicom's `Code`, within DICOM's length limits."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    value: str = Field(pattern=r"^[A-Za-z0-9._-]{1,16}$")
    scheme_designator: str = Field(pattern=r"^[A-Za-z0-9._-]{1,16}$")
    meaning: str = Field(pattern=r"^[ -\[\]-~]{1,64}$")  # printable ASCII without DICOM's separator, the backslash


class Category(BaseModel):
    """One possible value of a category output."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(pattern=r"^[a-z0-9][a-z0-9_]{0,31}$")
    code: DicomCode


class OutputSpec(BaseModel):
    """The declaration of one output in a manifest."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(pattern=r"^[a-z][a-z0-9_]{0,31}$")
    kind: OutputKind
    level: OutputLevel
    code: DicomCode
    categories: tuple[Category, ...] = ()  # only for the kind `category`

    @property
    def is_standard(self) -> bool:
        """Whether this is the malignant or the benign score, which `Prediction.breasts` holds."""
        return self in (MALIGNANT, BENIGN)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that this output adds to a score table.

        A row describes a study, so an image-level output adds none. The standard outputs are in `STANDARD_COLUMNS`.
        """
        if self.is_standard or self.level is OutputLevel.IMAGE:
            return ()
        sides = list(Side) if self.level is OutputLevel.BREAST else [None]
        category_names = [None, *(category.name for category in self.categories)]
        return tuple(self.get_column(side, category_name) for side in sides for category_name in category_names)

    def get_column(self, side: Side | None = None, category_name: str | None = None) -> str:
        """Return the column of the value for `side`, or of the probability of `category_name` for that side."""
        return "_".join(filter(None, (side.name.lower() if side else None, self.name, category_name)))

    def get_category(self, category_name: str) -> Category:
        """Return the category called `category_name`. Raise KeyError if it is not declared."""
        return {category.name: category for category in self.categories}[category_name]

    @model_validator(mode="after")
    def _validate_kind(self) -> Self:
        category_names = [category.name for category in self.categories]
        if self.kind is OutputKind.CATEGORY:
            if not len(set(category_names)) == len(category_names) >= 2:
                raise ValueError(f"output '{self.name}' needs two or more distinct categories, not {category_names}")
        elif category_names:
            raise ValueError(f"output '{self.name}' has kind={self.kind}, so it cannot have categories")
        if self.kind in (OutputKind.MAP, OutputKind.DETECTIONS) and self.level is not OutputLevel.IMAGE:
            raise ValueError(f"output '{self.name}' has kind={self.kind}, which needs level=image, not {self.level}")
        return self


MALIGNANT = OutputSpec(
    name="malignant",
    kind=OutputKind.SCORE,
    level=OutputLevel.BREAST,
    code=DicomCode(value="malignant", scheme_designator="99DICOMAI", meaning="Malignant score"),
)
BENIGN = OutputSpec(
    name="benign",
    kind=OutputKind.SCORE,
    level=OutputLevel.BREAST,
    code=DicomCode(value="benign", scheme_designator="99DICOMAI", meaning="Benign finding score"),
)


def validate_output_specs(specs: Sequence[OutputSpec]) -> None:
    """Raise ValueError unless one model can declare all of `specs`."""
    if BENIGN in specs and MALIGNANT not in specs:
        raise ValueError("the output 'benign' requires the output 'malignant'")
    for spec in specs:
        for name in () if spec.is_standard else (spec.name, *spec.columns):
            if {normalize_name(name), normalize_name(_SIDE_AFFIX.sub("", name))} & _RESERVED_COLUMNS:
                raise ValueError(f"output '{spec.name}' uses the name '{name}', which is reserved in score tables")
    # Tables are read without regard to punctuation, so names must differ in more than that.
    name_counts = Counter(normalize_name(name) for spec in specs for name in {spec.name, *spec.columns})
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise ValueError(f"the output or column name '{duplicates[0]}' is used twice")


def get_table_columns(specs: Iterable[OutputSpec]) -> tuple[str, ...]:
    """Return the header of a score table: the standard columns, then each column of `specs` once."""
    return tuple(dict.fromkeys([*STANDARD_COLUMNS, *(column for spec in specs for column in spec.columns)]))
