"""Installs a model of the plugin family in plugin/tissue.py, which declares outputs other than malignancy."""

import json
from pathlib import Path

from dicom_ai.models.installing import import_model
from dicom_ai.models.protocol import ImportRequest

PLUGIN_DIRECTORY = Path(__file__).parent / "plugin"
TISSUE_COLUMNS = ("texture", "texture_smooth", "texture_coarse", "left_coverage", "right_coverage")


def install_tissue_model(monkeypatch, directory, *, name="tissue", has_malignant_score=False):
    """Register the plugin, write its weights to `directory`, and return the bundle that is installed as `name`."""
    monkeypatch.syspath_prepend(PLUGIN_DIRECTORY)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "tissue.json").write_text(json.dumps({"malignant": has_malignant_score}))
    return import_model(ImportRequest(directory, name)).bundle
