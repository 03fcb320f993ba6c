"""A DICOM-native research plug-in for screening mammography. Not for diagnosis.

The names in `__all__` are the public API, which docs/python.md describes. Each is imported when it is first used, so
that the commands start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dicom_ai.analyser.analysis import Analysis
    from dicom_ai.audit.run import Audit, run_audit
    from dicom_ai.errors import DicomAiError
    from dicom_ai.inference import analyse, score
    from dicom_ai.mammogram.views import Side, View
    from dicom_ai.mammogram.wrapping import wrap_array
    from dicom_ai.monitor.run import run_monitor

__all__ = [
    "Analysis",
    "Audit",
    "DicomAiError",
    "Side",
    "View",
    "analyse",
    "run_audit",
    "run_monitor",
    "score",
    "wrap_array",
]
__version__ = "0.2.0"

RESEARCH_ONLY = "Research use only. Not for diagnosis."

_EXPORT_MODULES = {
    "Analysis": "analyser.analysis",
    "Audit": "audit.run",
    "DicomAiError": "errors",
    "Side": "mammogram.views",
    "View": "mammogram.views",
    "analyse": "inference",
    "run_audit": "audit.run",
    "run_monitor": "monitor.run",
    "score": "inference",
    "wrap_array": "mammogram.wrapping",
}


if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelled name

    def __getattr__(name: str) -> object:
        if name not in _EXPORT_MODULES:
            raise AttributeError(f"module 'dicom_ai' has no attribute '{name}'")
        return getattr(import_module(f"dicom_ai.{_EXPORT_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_EXPORT_MODULES]
