"""The registry of model families. A family is imported only when it is used."""

from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from dicom_ai.errors import DicomAiError

if TYPE_CHECKING:
    from dicom_ai.models.protocol import Family

ENTRY_POINT_GROUP = "dicom_ai.families"
# The family of each published model. No other weights can be installed under these names.
PUBLISHED_MODELS = {"nyu2": "nyu", "nyu1": "nyu", "gmic": "gmic"}

_BUILT_IN_FAMILIES = {
    "nyu": "dicom_ai.models.nyu.family:FAMILY",
    "gmic": "dicom_ai.models.gmic.family:FAMILY",
    "onnx": "dicom_ai.models.onnx:FAMILY",
}
_BUILT_IN_ENTRY_POINTS = {
    name: EntryPoint(name, reference, ENTRY_POINT_GROUP) for name, reference in _BUILT_IN_FAMILIES.items()
}


def list_family_names() -> list[str]:
    """Return the names of the built-in families, followed by those that other packages register."""
    return list(_get_entry_points())


def find_family(name: str) -> Family:
    """Return the family called `name`. Raise DicomAiError if no installed package provides it."""
    entry_point = _BUILT_IN_ENTRY_POINTS.get(name) or _get_entry_points().get(name)
    if entry_point is None:
        raise DicomAiError(
            f"There is no model family '{name}' here, only {', '.join(list_family_names())}. Install its package."
        )
    try:
        family: Family = entry_point.load()
    except (ImportError, AttributeError) as error:
        raise DicomAiError(f"The model family '{name}' cannot be loaded from {entry_point.value}: {error}") from error
    return family


def _get_entry_points() -> dict[str, EntryPoint]:
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    return _BUILT_IN_ENTRY_POINTS | {plugin.name: plugin for plugin in plugins if plugin.name not in _BUILT_IN_FAMILIES}
