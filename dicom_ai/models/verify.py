"""Verifying an installed model against the scores that its published code gives the sample images."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dicom_ai.errors import DicomAiError
from dicom_ai.models.bundle import Bundle
from dicom_ai.models.common.devices import FP32, describe_device, select_device
from dicom_ai.models.common.self_test import SCORE_TOLERANCE, save_precision_check
from dicom_ai.models.published import PublishedFamily, PublishedModel, SampleScores
from dicom_ai.models.registry import PUBLISHED_MODELS
from dicom_ai.settings.options import Precision

TOLERANCES = {Precision.FP32: 0.001, Precision.FAST: SCORE_TOLERANCE}


@dataclass(frozen=True)
class VerificationResult:
    """The scores of one sample at one precision."""

    precision: Precision
    compute_precision: str
    scores: SampleScores

    @property
    def max_error(self) -> float:
        """The largest absolute difference between a computed score and the published one."""
        return float(np.abs(np.subtract(self.scores.computed, self.scores.published)).max())

    @property
    def passed(self) -> bool:
        """Whether every score is within the tolerance of this precision."""
        return self.max_error <= TOLERANCES[self.precision]


def verify_bundle(bundle: Bundle, samples_directory: Path | None, device: str) -> Iterator[VerificationResult]:
    """Yield the result of each sample for `bundle` on `device`, first in fp32 and then at the default precision.

    The samples are read from `samples_directory`, or downloaded if it is None. If only the default precision fails,
    the model runs in fp32 on this hardware from then on.
    """
    family, manifest = bundle.family, bundle.manifest
    if not isinstance(family, PublishedFamily) or manifest.training or not family.has_published_geometry(manifest):
        raise DicomAiError(
            f"NYU published no scores for {manifest.name}. "
            f"Verify one of {', '.join(PUBLISHED_MODELS)}, and audit this model."
        )
    failed_precisions = set()
    for precision in TOLERANCES:
        model = bundle.load(precision, device)
        assert isinstance(model, PublishedModel)
        for scores in model.score_samples(samples_directory):
            result = VerificationResult(precision, model.arithmetic, scores)
            if not result.passed:
                failed_precisions.add(precision)
            yield result
    if failed_precisions == {Precision.FAST} and model.arithmetic != FP32:
        save_precision_check(manifest, describe_device(select_device(device)), agrees=False)
