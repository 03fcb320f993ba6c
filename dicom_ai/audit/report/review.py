"""The private review of a model's largest errors: a page with images and marks, and the table of exams."""

import io
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from dicom_ai.analyser import Analyser
from dicom_ai.analyser.marks import Mark, mark_images
from dicom_ai.arrays import Float64Array, FloatArray
from dicom_ai.audit.data.scores import ScoreColumn
from dicom_ai.audit.options import ReviewOptions
from dicom_ai.audit.report.output import REVIEW_EXAMS_FILE, REVIEW_PAGE_FILE, write_files_atomically
from dicom_ai.audit.report.tables import Misclassifications, encode_csv, find_misclassifications
from dicom_ai.audit.report.text import create_report_environment, format_threshold
from dicom_ai.audit.statistics.results import AuditResults
from dicom_ai.audit.statistics.thresholds import STORED_THRESHOLD_RULE, Threshold
from dicom_ai.jobs.progress import Progress, track_progress
from dicom_ai.labels.truth import EXAM, LEFT, RIGHT
from dicom_ai.mammogram.find import Study, find_studies
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.read import read_exam
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.bundle import Bundle
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.settings.reading import ReadingSettings, load_settings
from dicom_ai.tables.cells import normalize_id

MARK_COLOUR = (255, 176, 0)
_NO_MODEL_NOTE = "There are no marks, as the model that made these scores is not installed here."

_HEIGHT_PX = 1000
_HANGING_ORDER = (View.R_CC, View.L_CC, View.R_MLO, View.L_MLO)
_DISPLAY_INPUT_SPEC = replace(NYU_INPUT_NEEDS, min_rows=100, coarsest_pitch_mm=2.0)  # for images that go to no model
_SCORE_TOLERANCE = 0.02  # the largest difference between machines at fast precision

_STUDY_NOT_FOUND_NOTE = "No one study among the files has this exam's ids."


@dataclass(frozen=True, eq=False)
class RenderedView:
    """One view as a JPEG image, with the marks that are drawn on it."""

    view: View
    jpeg: bytes
    marks: Sequence[Mark]


@dataclass(frozen=True, eq=False)
class RenderedExam:
    """An exam's views in hanging order (the CC views back to back, then the MLO views), and notes on them."""

    views: Sequence[RenderedView] = ()
    notes: Sequence[str] = ()


@dataclass(eq=False)
class ExamRenderer:
    """Renders the exams of one score. The score's model is loaded on first use."""

    score: ScoreColumn
    threshold: Threshold
    bundle: Bundle | None
    settings: ReadingSettings

    def render_study(self, study: Study, audited_score: float) -> RenderedExam:
        """Render `study`. Marks are drawn only if analysing it again reproduces `audited_score`."""
        if self._analyser is None:
            exam = read_exam(study, _DISPLAY_INPUT_SPEC, self.settings)
            return _render_views([(image, ()) for image in exam.images], [exam.refusal or _NO_MODEL_NOTE])
        analysis = self._analyser.analyse(study)
        if analysis.score is None:
            return _render_views(
                [(image, ()) for image in analysis.exam.images], [f"Not analysed now: {analysis.reason}"]
            )
        current_score = (
            analysis.to_site_scale(analysis.score.malignant) if self.score.aligned else analysis.score.malignant
        )
        if abs(current_score - audited_score) > _SCORE_TOLERANCE:
            note = (
                f"There are no marks, as these files now score {current_score:.3f}. Check the files and the settings."
            )
            return _render_views([(image, ()) for image in analysis.exam.images], [note])
        if self.threshold.rule != STORED_THRESHOLD_RULE:
            analysis = replace(analysis, calibration=None)
        marked = mark_images(analysis, self.threshold.value)
        return _render_views([(marked_image.image, marked_image.marks) for marked_image in marked], analysis.notes)

    @cached_property
    def _analyser(self) -> Analyser | None:
        if self.bundle is None or not self.bundle.weights_path.exists():
            return None
        return Analyser(self.bundle.directory, reading=self.settings)


def draw_marked_image(image: Mammogram, marks: Sequence[Mark]) -> Image.Image:
    """Return `image` with `marks`, upright, with the chest wall on the left for a left breast and vice versa."""
    mirrored = image.view.side is Side.RIGHT
    upright = image.placement.to_working_orientation(image.display)
    rows, columns = image.placement.working_shape
    size = round(_HEIGHT_PX * columns / rows), _HEIGHT_PX
    canvas = Image.fromarray(np.ascontiguousarray(upright[:, ::-1] if mirrored else upright))
    canvas = canvas.resize(size, Image.Resampling.BILINEAR).convert("RGB")

    def to_canvas_points(stored_points: Float64Array) -> list[tuple[float, float]]:
        y, x = (image.placement.to_working(stored_points) / (rows, columns)).T
        return list(zip((1 - x if mirrored else x) * size[0], y * size[1], strict=True))

    drawing, font = ImageDraw.Draw(canvas), ImageFont.load_default(44)
    for mark in marks:
        ring = to_canvas_points(mark.ring)
        drawing.line(ring, MARK_COLOUR, width=4, joint="curve")
        label_position, anchor = (min(ring), "rm") if mirrored else (max(ring), "lm")
        drawing.text(label_position, f" {mark.number} ", MARK_COLOUR, font, anchor, stroke_width=2, stroke_fill="black")
    return canvas


def _render_views(images: Sequence[tuple[Mammogram, Sequence[Mark]]], notes: Sequence[str]) -> RenderedExam:
    views = []
    for image, marks in images:
        file = io.BytesIO()
        draw_marked_image(image, marks).save(file, "JPEG", quality=85)
        views.append(RenderedView(image.view, file.getvalue(), marks))
    views.sort(key=lambda rendered: _HANGING_ORDER.index(rendered.view))
    return RenderedExam(views, notes)


@dataclass(frozen=True, eq=False)
class ReviewedExam:
    """One misclassified exam on the review page."""

    ids: Mapping[Hashable, Any]  # its row of the joined table
    details: Mapping[str, str]  # its subgroups
    score: float
    scores: Mapping[Side, float]  # NaN where a breast has none
    cancer: Mapping[Side, float]  # 1, 0 or NaN
    rendering: RenderedExam


def write_review(
    results: AuditResults, exams: pd.DataFrame, directory: Path, options: ReviewOptions, progress: Progress
) -> None:
    """Write the page of the largest errors in `results`, and the table `exams`, to `directory`.

    With `options.review_images`, each exam on the page is analysed again to get its marks.
    """
    cohort = results.cohort
    image_table = Path(options.images) if options.images else None
    studies = find_studies(options.review_images, image_table) if options.review_images else []
    settings = load_settings(Path(options.settings) if options.settings else None)
    subgroups = dict.fromkeys(row.column for row in results.cohort_table)

    def build_reviewed_exam(errors: Misclassifications, index: int, renderer: ExamRenderer) -> ReviewedExam:
        row, values = exams.iloc[index], errors.score.values[index]
        rendering = RenderedExam(notes=[_STUDY_NOT_FOUND_NOTE] if studies else [])
        if study := _find_matching_study(row, exams, studies):
            rendering = renderer.render_study(study, values[EXAM])
        details = {name: str(row[name]) for name in subgroups if row.get(name)}
        scores, cancer = _split_by_side(values), _split_by_side(cohort.cancer[index])
        return ReviewedExam(row.to_dict(), details, values[EXAM], scores, cancer, rendering)

    sections = []
    for errors in _prefer_aligned_scores(find_misclassifications(results)):
        bundle = cohort.bundles.get(errors.score.model) if errors.score.model else None
        renderer = ExamRenderer(errors.score, errors.threshold, bundle, settings)
        for kind, study_indices in (("Misses", errors.false_negatives), ("False alarms", errors.false_positives)):
            worst_indices = study_indices[: options.review_count].tolist()
            tracked = track_progress(progress, worst_indices, f"{kind} of {errors.score.title}", len(worst_indices))
            sections.append(
                (errors, kind, len(study_indices), [build_reviewed_exam(errors, index, renderer) for index in tracked])
            )

    template = create_report_environment().get_template("review.html")
    page = template.render(
        sections=sections,
        notices=cohort.notices,
        with_images=bool(studies),
        format_threshold=format_threshold,
        Side=Side,
    )
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_files_atomically(
        {directory / REVIEW_EXAMS_FILE: encode_csv(exams), directory / REVIEW_PAGE_FILE: page.encode()}, shareable=False
    )


def _prefer_aligned_scores(all_errors: Sequence[Misclassifications]) -> list[Misclassifications]:
    """Drop the raw score of each model that also has an aligned score, since the node uses the aligned one."""
    aligned_models = {errors.score.model for errors in all_errors if errors.score.aligned and errors.score.model}
    return [errors for errors in all_errors if errors.score.aligned or errors.score.model not in aligned_models]


def _split_by_side(values: FloatArray) -> dict[Side, float]:
    return {Side.LEFT: values[LEFT], Side.RIGHT: values[RIGHT]}


def _find_matching_study(exam: pd.Series[Any], exams: pd.DataFrame, studies: Sequence[Study]) -> Study | None:
    """Return the study that matches the most specific id of `exam`.

    An ambiguous match returns None, so that another patient's images are never shown.
    """
    patient, study_date = normalize_id(exam["patient_id"]), exam["study_date"].replace("-", "")
    patient_studies = (study for study in studies if patient and normalize_id(study.patient_id) == patient)
    if exam["study_instance_uid"]:
        matches = [study for study in studies if study.study_instance_uid == exam["study_instance_uid"]]
    elif exam["accession_number"]:
        matches = [
            study
            for study in (patient_studies if patient else studies)
            if study.accession_number == exam["accession_number"]
        ]
    elif study_date:
        matches = [study for study in patient_studies if study.study_date == study_date]
    else:
        matches = list(patient_studies) if (exams["patient_id"] == exam["patient_id"]).sum() == 1 else []
    return matches[0] if len(matches) == 1 else None
