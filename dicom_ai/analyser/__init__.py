"""The single path from a study's files to a model's result, which the node, scoring and cohorts share."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from dicom_ai.analyser.analysis import Analysis
from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.find import Study
from dicom_ai.mammogram.read import StudyReader
from dicom_ai.mammogram.views import Side
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.manifest import ModelRef, get_site_calibration, merge_reading_settings
from dicom_ai.models.method import Method
from dicom_ai.models.prediction import Prediction, Refusal, Score, find_output_error
from dicom_ai.models.protocol import PreparedImages, TrainableModel
from dicom_ai.outputs import BENIGN, MALIGNANT
from dicom_ai.settings.options import DEFAULT_MODEL, Device, Precision
from dicom_ai.settings.reading import ReadingSettings, load_settings

INVALID_SCORE_REASON = "the model's output is not a number from 0 to 1"
NO_OUTPUT_REASON = "the model returned none of its declared outputs"
SETTINGS_MISMATCH_NOTE = "The site's threshold was chosen under other device settings, so it is not applied."


class Analyser:
    """A loaded model with the site's settings. Create one and reuse it for many studies."""

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        *,
        precision: Precision = Precision.FAST,
        device: str = Device.AUTO,
        reading: ReadingSettings | None = None,
    ) -> None:
        """Load `model` on `device` at `precision`. If `reading` is None, the site's settings file is used."""
        bundle = find_bundle(model)
        site = load_settings(None) if reading is None else reading
        self.manifest = bundle.manifest
        self.model_ref = ModelRef.from_manifest(self.manifest, site)
        self.reading = merge_reading_settings(self.manifest, site)
        self.calibration = get_site_calibration(self.manifest, site)
        self.model = bundle.load(precision, device)

    def analyse(self, study: Study) -> Analysis:
        """Return the analysis of `study`. Invalid input does not raise: the analysis then has a `reason`."""
        return self.analyse_with_reader(StudyReader(study))

    def analyse_with_reader(self, reader: StudyReader) -> Analysis:
        """Return the analysis of the study in `reader`. Analysers that share a reader decode each image once."""
        exam = self._read_exam(reader)
        outcome = Refusal(exam, exam.refusal) if exam.refusal else self.model.predict(exam)
        if isinstance(outcome, Prediction):
            outcome = self._validate_prediction(outcome)
        return self._create_analysis(outcome)

    def refuse_study(self, reader: StudyReader, reason: str) -> Analysis:
        """Return an analysis that refuses the study in `reader` for `reason`, without reading pixel data."""
        return self._create_analysis(Refusal(reader.read_refused_exam(reason), reason))

    def prepare_study(self, study: Study) -> tuple[Exam, PreparedImages] | Refusal:
        """Return `study` after the preprocessing that retraining does not change, or a refusal."""
        exam = self._read_exam(StudyReader(study))
        return Refusal(exam, exam.refusal) if exam.refusal else self._get_trainable_model().prepare(exam)

    def score_prepared(self, images: PreparedImages) -> tuple[Mapping[Side, Score], Method]:
        """Return the scores that `analyse` gives the study from which `images` were prepared."""
        breasts, method = self._get_trainable_model().score_prepared(images)
        return self._drop_undeclared_scores(breasts), method

    def _read_exam(self, reader: StudyReader) -> Exam:
        return reader.read_exam(self.manifest.input, self.reading)

    def _create_analysis(self, outcome: Prediction | Refusal) -> Analysis:
        has_settings_mismatch = self.manifest.operating_point is not None and self.calibration is None
        notes = (SETTINGS_MISMATCH_NOTE,) if has_settings_mismatch and isinstance(outcome, Prediction) else ()
        return Analysis(outcome, self.model_ref, self.model.arithmetic, self.calibration, notes)

    def _validate_prediction(self, prediction: Prediction) -> Prediction | Refusal:
        breasts = self._drop_undeclared_scores(prediction.breasts)
        values = [value for score in breasts.values() for value in (score.malignant, score.benign or 0)]
        if not all(0 <= value <= 1 for value in values):
            return Refusal(prediction.exam, INVALID_SCORE_REASON)
        if reason := find_output_error(prediction, self.model_ref.outputs):
            return Refusal(prediction.exam, reason)
        if not breasts and not prediction.outputs:
            return Refusal(prediction.exam, NO_OUTPUT_REASON)
        return replace(prediction, breasts=breasts)

    def _drop_undeclared_scores(self, breasts: Mapping[Side, Score]) -> Mapping[Side, Score]:
        """Return `breasts` without undeclared scores. A network may have an output that was never trained."""
        if MALIGNANT not in self.model_ref.outputs:
            return {}
        if BENIGN not in self.model_ref.outputs:
            return {side: Score(malignant=score.malignant) for side, score in breasts.items()}
        return breasts

    def _get_trainable_model(self) -> TrainableModel:
        if not isinstance(self.model, TrainableModel):
            raise DicomAiError(f"The model {self.manifest.name} cannot be retrained, so it cannot prepare a cohort.")
        return self.model
