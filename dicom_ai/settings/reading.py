"""The settings that control how images are read, and the loader of the settings file."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self, overload

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, field_validator, model_validator

from dicom_ai.errors import DicomAiError
from dicom_ai.io.config import format_validation_error, read_toml
from dicom_ai.io.files import get_home_directory

type _NonEmptyString = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class DeviceSettings(BaseModel):
    """How to read the images of one scanner type. Names match as case-insensitive substrings of the attribute."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    manufacturer: _NonEmptyString | None = None
    model: _NonEmptyString | None = None
    station: _NonEmptyString | None = None
    window: int | str | None = None  # "none", "header", or the name or number of a window or VOI LUT
    working_rows: Annotated[int, Field(ge=256, le=8192)] | None = None  # taller images are downscaled to this height
    synthetic_2d: bool = False  # whether to accept 2D images synthesized from tomosynthesis
    # Whether to upsample images that are coarser than the model's training data. Stored only if set, so that bundles
    # and cohorts that do not use it keep their format.
    enlarge: bool = Field(default=False, exclude_if=lambda enlarge: not enlarge)

    @field_validator("window", mode="before")
    @classmethod
    def _validate_window(cls, window: object) -> object:
        if isinstance(window, str) and window.strip():
            return window.strip().casefold()
        if window is None or (type(window) is int and window > 0):
            return window
        raise ValueError('give "none", "header", a window\'s name, or its number counted from 1')

    @model_validator(mode="after")
    def _require_device_name(self) -> Self:
        if not (self.manufacturer or self.model or self.station):
            raise ValueError("name the device by manufacturer, model or station")
        return self


class ReadingSettings(BaseModel):
    """The settings that determine a model's input. Other keys are ignored: the node's subclass defines them."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    devices: tuple[DeviceSettings, ...] = ()  # the first entry that matches an image applies

    @model_validator(mode="before")
    @classmethod
    def _reject_misspelled_devices(cls, content: Any) -> Any:
        """Reject a misspelling of `devices`, which would be ignored as an unknown key and silently change scores."""
        for key, value in content.items() if isinstance(content, dict) else ():
            is_table = isinstance(value, list | dict)  # unlike the node's `device = "cpu"`
            if is_table and key != "devices" and difflib.get_close_matches(key.casefold(), ["devices"], cutoff=0.8):
                raise ValueError(f"{key}: no such setting; write [[devices]]")
        return content


@overload
def load_settings(path: Path | None) -> ReadingSettings: ...
@overload
def load_settings[Settings: ReadingSettings](path: Path | None, model: type[Settings]) -> Settings: ...
def load_settings(path: Path | None, model: type[ReadingSettings] = ReadingSettings) -> ReadingSettings:
    """Return the TOML file at `path` as an instance of `model`.

    If `path` is None, read settings.toml in the home directory, or return the defaults if that file does not exist.
    """
    file = path or get_home_directory() / "settings.toml"
    try:
        content = read_toml(file) if path or file.exists() else {}
        settings = model.model_validate(content, context={"base_directory": file.parent})  # the base of relative paths
    except OSError as error:
        raise DicomAiError(f"Cannot read the settings file {file}: {error.strerror}.") from error
    except ValidationError as error:
        raise DicomAiError(f"{file}: {format_validation_error(error, model.model_fields)}.") from error
    if messages := list(_find_coercion_errors(content, settings, "")):
        raise DicomAiError(f"{file}: {'; '.join(messages)}.")
    return settings


def _find_coercion_errors(raw: object, parsed: object, key: str) -> Iterator[str]:
    """Yield a message for each invalid value that pydantic accepts: a boolean as a number, or a control character."""
    if isinstance(raw, dict) and isinstance(parsed, BaseModel):
        for name, value in parsed:
            yield from _find_coercion_errors(raw.get(name), value, f"{key}.{name}".lstrip("."))
    elif isinstance(raw, list) and isinstance(parsed, tuple | list):
        for index, (raw_item, parsed_item) in enumerate(zip(raw, parsed, strict=False), 1):
            yield from _find_coercion_errors(raw_item, parsed_item, f"{key}[{index}]")
    elif isinstance(raw, bool) and not isinstance(parsed, bool):
        yield f"{key}: true and false are not valid for this setting"
    elif isinstance(raw, str) and isinstance(parsed, Path | str) and _CONTROL_CHARACTER.search(str(parsed)):
        yield f"{key}: holds a control character. Text with a backslash, such as a Windows path, needs single quotes"
