"""Conversion of manifests in earlier formats, which happens in memory as they are read. The file is not changed.

Format 2 needs no conversion: it is format 3 without the key `outputs`.
"""

from typing import Any

from dicom_ai.models.common.config import NYU_INPUT_NEEDS


def migrate_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the stored `fields` of a manifest in a format that `Manifest` can validate."""
    return _migrate_format_1(fields) if fields.get("format_version") == 1 else fields


def _migrate_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Add what format 1 left implicit: the NYU family, its windowing, and whether the benign score was trained."""
    training = fields.get("training") or {}
    is_benign_untrained = training.get("settings", {}).get("scratch") and not training.get("benign_labelled", True)
    design = {key: fields[key] for key in ("architecture", "geometry") if key in fields}
    return {key: value for key, value in fields.items() if key not in design} | {
        "format_version": 2,
        "family": "nyu",
        "design": design,
        "input": vars(NYU_INPUT_NEEDS) | fields.get("input", {}),
        "devices": training.get("reading", {}).get("devices", []),
        "benign": not is_benign_untrained,
    }
