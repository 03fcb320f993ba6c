"""The file format of a prepared exam: its crops and patch grids, in a safetensors file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from dicom_ai.cohort.migration import migrate_prepared_metadata
from dicom_ai.errors import DicomAiError
from dicom_ai.io.files import write_atomic
from dicom_ai.mammogram.views import View
from dicom_ai.models.common.crop import Crop
from dicom_ai.models.common.maps import PatchGrid
from dicom_ai.models.protocol import PreparedImages


@dataclass(frozen=True, eq=False)
class PreparedExam(PreparedImages):
    """The prepared images of an exam, with its metadata."""

    attributes: Mapping[str, str]  # the model-independent columns of the exam's row in a score table
    is_unit_known: bool = True  # whether `attributes` identify the mammography unit


def write_prepared_exam(path: Path, exam: PreparedExam) -> None:
    """Write `exam` to `path` as safetensors. It is not compressed, so that training needs no time to decode it."""
    arrays: dict[str, np.ndarray] = {}
    images = []
    for index, (crop, grid) in enumerate(zip(exam.crops, exam.grids, strict=True)):
        images.append(
            {"view": crop.view, "corner": crop.corner, "centre": crop.centre, "patch": grid and grid.patch_size}
        )
        arrays[f"{index}.pixels"] = crop.pixels
        if grid:
            arrays[f"{index}.rows"] = grid.rows
            arrays[f"{index}.columns"] = grid.columns
            arrays[f"{index}.probabilities"] = grid.probabilities
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {"images": json.dumps(images, default=int), "facts": json.dumps(exam.attributes)}
    write_atomic(path, save(arrays, metadata), unique_temp_name=True)


def read_exam_attributes(path: Path) -> dict[str, str] | None:
    """Return the attributes of the exam at `path` without loading its pixels, or None if it is missing or truncated."""
    try:
        with safe_open(path, "numpy") as file:
            return dict(_parse_metadata(file.metadata())["facts"])
    except FileNotFoundError, SafetensorError:
        return None


def read_prepared_exam(path: Path, heatmaps: bool = True) -> PreparedExam:
    """Return the prepared exam at `path`. Its patch grids are loaded only if `heatmaps` is true."""
    crops: list[Crop] = []
    grids: list[PatchGrid | None] = []
    try:
        with safe_open(path, "numpy") as file:
            metadata = _parse_metadata(file.metadata())
            for index, image in enumerate(metadata["images"]):
                pixels = file.get_tensor(f"{index}.pixels")
                crops.append(Crop(View(image["view"]), pixels, tuple(image["corner"]), tuple(image["centre"])))
                if heatmaps and image["patch"]:
                    rows, columns = file.get_tensor(f"{index}.rows"), file.get_tensor(f"{index}.columns")
                    grids.append(PatchGrid(rows, columns, image["patch"], file.get_tensor(f"{index}.probabilities")))
                else:
                    grids.append(None)
    except (FileNotFoundError, SafetensorError) as error:
        raise DicomAiError(f"{path} is missing or damaged. 'dicom-ai cohort build' prepares it again.") from error
    return PreparedExam(crops, grids, metadata["facts"], metadata["is_unit_known"])


def _parse_metadata(metadata: Mapping[str, str]) -> dict[str, Any]:
    return migrate_prepared_metadata({name: json.loads(text) for name, text in metadata.items()})
