"""The order of the findings in the outputs of NYU's networks."""

from collections.abc import Sequence

from dicom_ai.mammogram.views import Side
from dicom_ai.models.prediction import Score

BENIGN, MALIGNANT = FINDINGS = (0, 1)  # indices into any axis that has one value or one map for each finding
FOUR_VIEW_OUTPUTS = tuple((finding, side) for finding in FINDINGS for side in Side)


def to_score(outputs: Sequence[float]) -> Score:
    """Return the score for `outputs`, which has one value for each of `FINDINGS`."""
    return Score(benign=float(outputs[BENIGN]), malignant=float(outputs[MALIGNANT]))


def to_breast_scores(outputs: Sequence[float]) -> dict[Side, Score]:
    """Return each breast's score for `outputs`, which has one value for each of `FOUR_VIEW_OUTPUTS`."""
    values = dict(zip(FOUR_VIEW_OUTPUTS, outputs, strict=True))
    return {side: to_score([values[finding, side] for finding in FINDINGS]) for side in Side}
