"""Options for reading label tables. `--help` imports this module, so it must not import large libraries."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

from dicom_ai.errors import OptionError

DEFAULT_OUTCOME_MONTHS = 12
_MAX_MONTHS = 600


@dataclass(frozen=True)
class LabelOptions:
    """The options of every command that reads labels. A column option of None selects the default names."""

    label: str | None = None
    patient: str | None = None
    side: str | None = None
    study: str | None = None
    label_values: tuple[str, ...] = ()  # such as "0,1=malignant"; these replace the default terms
    unlisted_normal: bool = False  # implies the next two options, for a table that lists only findings
    other_breast_normal: bool = False  # an exam with a row for one breast has no finding in the other
    unlisted_exams_normal: bool = False  # an exam with no row has no finding
    terms: str | Path | None = None  # a table of the site's pathology terms and their meanings
    encoding: str = "utf-8"
    sheet: tuple[str, ...] = ()  # the sheets to read; empty selects all visible sheets
    details: tuple[str, ...] = ()  # the files and sheets that describe exams, but contain no labels
    exam_date: str | None = None
    diagnosis_date: str | None = None
    ignore_diagnosis_dates: bool = False
    outcome_months: int = DEFAULT_OUTCOME_MONTHS
    screen_detected_days: int | None = None
    follow_up_months: int = 0
    follow_up_until: str | None = None  # YYYY-MM-DD
    exclude: tuple[str, ...] = ()  # such as "implants=yes" or "age<50"
    one_exam_each: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.outcome_months <= _MAX_MONTHS:
            raise OptionError(f"`outcome_months` must be from 1 to {_MAX_MONTHS}, not {self.outcome_months}.")
        if not 0 <= self.follow_up_months <= _MAX_MONTHS:
            raise OptionError(f"`follow_up_months` must be from 0 to {_MAX_MONTHS}, not {self.follow_up_months}.")
        if self.screen_detected_days is not None and self.screen_detected_days < 0:
            raise OptionError(f"`screen_detected_days` cannot be negative, but is {self.screen_detected_days}.")
        if self.diagnosis_date and self.ignore_diagnosis_dates:
            raise OptionError("Give `diagnosis_date` or `ignore_diagnosis_dates`, not both.")
        if self.follow_up_until and not self.follow_up_months:
            raise OptionError("`follow_up_until` needs `follow_up_months`, the minimum duration of follow-up.")
        if self.follow_up_until:
            try:
                date.fromisoformat(str(self.follow_up_until))
            except ValueError:
                raise OptionError(f"Write `follow_up_until` as YYYY-MM-DD, not '{self.follow_up_until}'.") from None
