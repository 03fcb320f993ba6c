"""Configuration files: user-written TOML, and the versioned JSON that describes a bundle or a cohort."""

import tomllib
from collections.abc import Container
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from dicom_ai.errors import DicomAiError
from dicom_ai.io.files import write_atomic

_MESSAGE_BY_ERROR_TYPE = {
    "extra_forbidden": "no such setting",
    "ip_any_network": "give an IP address, or a network by its first address, such as 192.0.2.0/24",
    "tuple_type": "must be a list, of values as in [1, 2] or of tables as in [[name]]",
}


def read_toml(path: Path) -> dict[str, Any]:
    """Return the content of the TOML file at `path`.

    Raises:
        DicomAiError: The file is not UTF-8 or not valid TOML. The message lists the most common causes.
    """
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise DicomAiError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "A string needs straight quotes (single quotes if it contains a backslash), and keys must be unique."
        raise DicomAiError(f"{path} is not TOML: {error}. {hint}") from error


def read_json[Model: BaseModel](path: Path, model: type[Model]) -> Model:
    """Return the JSON file at `path` as an instance of the pydantic `model`.

    Raises:
        DicomAiError: The file is invalid, or `model` does not support its `format_version`.
    """
    try:
        return model.model_validate_json(path.read_bytes())
    except ValidationError as error:
        if any(detail["loc"] == ("format_version",) for detail in error.errors()):
            raise DicomAiError(f"{path} was made by a later release. Upgrade dicom-ai.") from error
        raise DicomAiError(f"{path} is damaged: {format_validation_error(error)}.") from error


def write_json(path: Path, content: BaseModel) -> None:
    """Write `content` to `path` atomically. The file is shareable, so `content` must contain no patient IDs."""
    write_atomic(path, f"{content.model_dump_json(indent=1)}\n".encode(), unique_temp_name=True, shareable=True)


def format_validation_error(error: ValidationError, top_level_keys: Container[str] = ()) -> str:
    """Return a message that lists the failures in `error` with their keys, such as `devices[2].window`.

    Values are omitted, because one may be a password. If one of `top_level_keys` is rejected inside a TOML table,
    the message says where that key belongs.
    """
    messages = []
    for detail in error.errors():
        key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in detail["loc"]).lstrip(".")
        message = _MESSAGE_BY_ERROR_TYPE.get(detail["type"], detail["msg"].removeprefix("Value error, "))
        if detail["type"] == "extra_forbidden" and detail["loc"][-1] in top_level_keys:
            message += " in this table (the file's own keys go above its first table)"
        messages.append(f"{key}: {message}" if key else message)
    return "; ".join(messages)
