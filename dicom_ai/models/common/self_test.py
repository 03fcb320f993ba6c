"""Self-tests of a model on a phantom exam.

A model runs in bfloat16 only after its scores have agreed with fp32 for the same weights on the same hardware.
"""

import hashlib
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dicom_ai import __version__
from dicom_ai.io.files import get_home_directory, write_atomic
from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.needs import InputNeeds
from dicom_ai.mammogram.read import read_exam
from dicom_ai.mammogram.views import Side
from dicom_ai.models.common.config import CropGeometry
from dicom_ai.models.common.crop import Crop, crop_exam
from dicom_ai.models.manifest import Manifest
from dicom_ai.phantom import Finding, Kind, make_study
from dicom_ai.settings.reading import ReadingSettings

SCORE_TOLERANCE = 0.02
_AGREES, _DISAGREES = "agrees", "disagrees"

log = logging.getLogger(__name__)


def create_test_exam(input_spec: InputNeeds) -> Exam:
    """Return a phantom exam at the size of `input_spec`, with small breasts and every kind of cancer on the left."""
    findings = [Finding(Side.LEFT, kind, malignant=True) for kind in Kind]
    phantom = make_study(0, findings=findings, rows=input_spec.working_rows, breast_size=0.6)
    relaxed_spec = replace(input_spec, coarsest_pitch_mm=math.inf, min_rows=0)  # a small phantom has large pixels
    return read_exam(build_study(phantom.datasets), relaxed_spec, ReadingSettings())


def create_test_crops(input_spec: InputNeeds, geometry: CropGeometry) -> list[Crop]:
    """Return the two crops by `geometry` of the left breast of the test exam for `input_spec`."""
    _, crops = crop_exam(create_test_exam(input_spec), geometry)
    return [crop for crop in crops if crop.view.side is Side.LEFT]


def check_fast_precision(manifest: Manifest, hardware: str, compare_precisions: Callable[[], bool]) -> bool:
    """Return whether bfloat16 agrees with fp32 for the weights of `manifest` on `hardware`.

    The result of `compare_precisions` is cached on disk, so the comparison runs only once.
    """
    cache_path = _get_cache_path(manifest, hardware)
    if cache_path.is_file():
        agrees = cache_path.read_text(encoding="ascii") == _AGREES
    else:
        log.warning("First use of %s on this machine: checking its fast path against fp32.", manifest.name)
        agrees = compare_precisions()
        save_precision_check(manifest, hardware, agrees=agrees)
    if not agrees:
        log.warning("The fast path of %s disagrees with fp32 on this machine, so fp32 is used.", manifest.name)
    return agrees


def save_precision_check(manifest: Manifest, hardware: str, *, agrees: bool) -> None:
    """Cache whether bfloat16 `agrees` with fp32 for `manifest` on `hardware`, unless the cache is read-only."""
    result = _AGREES if agrees else _DISAGREES
    with suppress(OSError):
        write_atomic(_get_cache_path(manifest, hardware), result.encode(), unique_temp_name=True, shareable=True)


def _get_cache_path(manifest: Manifest, hardware: str) -> Path:
    key = repr((manifest.weights_hash, "bfloat16", hardware, __version__))
    return get_home_directory() / "checks" / hashlib.sha256(key.encode()).hexdigest()[:32]
