"""The kinds of result and the site's settings for them. The CLI imports this module, so keep its imports light."""

from dataclasses import dataclass
from enum import StrEnum

from pydantic import BaseModel, ConfigDict, Field


class ResultKind(StrEnum):
    """A kind of result, which forms one series. The order of the members determines the series numbers."""

    OVERLAY = "overlay"
    SUMMARY = "summary"
    REPORT = "report"
    CAD = "cad"
    PRESENTATION_STATE = "presentation-state"
    HEATMAPS = "heatmaps"


DEFAULT_KINDS = (ResultKind.OVERLAY, ResultKind.SUMMARY, ResultKind.REPORT)


@dataclass(frozen=True)
class ResultReference:
    """The identifiers by which a later result for the same study refers to an earlier one."""

    kind: ResultKind
    version: int  # 1 for a study's first results, 2 for those that replace them
    sop_class_uid: str
    series_instance_uid: str
    sop_instance_uid: str


class ResultSettings(BaseModel):
    """The table `[results]` of the settings file."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    full_resolution: bool = False  # overlays have the size of their sources, with no limit on the study's total size
    marking_level: float | None = Field(None, ge=0, le=1)  # overrides the model's level if no threshold applies
    outline_level: float | None = Field(None, ge=0.05, le=0.95)  # the value at which raw heatmaps get a contour
    first_series_number: int = Field(9000, ge=1, le=1_000_000)  # high, so that results sort after the scanner's series
