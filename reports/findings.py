"""What the results of a study say. It is computed and phrased here once, so that all kinds of result agree."""

import unicodedata
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from pydicom import Dataset

from dicom_ai import RESEARCH_ONLY
from dicom_ai.analyser.analysis import STORED_DECIMALS, Analysis, Verdict, VerdictStatus, compute_verdict
from dicom_ai.analyser.marks import Mark, MarkedImage, get_marking_level, is_breast_marked
from dicom_ai.mammogram.exam import ExcludedObject
from dicom_ai.mammogram.headers.uids import derive_result_uid
from dicom_ai.mammogram.views import Side
from reports.settings import ResultReference, ResultSettings
from reports.sources import Instance

UNVERIFIED_NOTICE = "Made by a machine. No person has verified it."
NOT_NORMAL_NOTICE = "This does not mean that the study is normal."
NOT_ASSESSED_NOTICE = "The model gave no malignant score."
BENIGN_EXPLANATION = "A high benign finding score suggests a benign finding. It does not speak against a cancer."
_SCORE_EXPLANATION = "Scores rank exams from 0 to 1. They are not a risk of cancer."
_RANK_EXPLANATION = (
    "The rank is the tenth of the site's screening exams that the score falls in. 10 is the most suspicious."
)
_MARK_EXPLANATION = "A mark points to where a score comes from. It shows no lesion's size or shape."

_ASCII_PUNCTUATION = str.maketrans("×–−’", "x--'")


@dataclass(frozen=True)
class Headline:
    """The verdict as phrases without full stops. A phrase that does not apply is empty."""

    title: str
    missing_views: str = ""  # of a partial exam
    score: str = ""
    threshold: str = ""

    def __str__(self) -> str:
        phrases = self.title, self.missing_views, self.score, self.threshold
        return " ".join(to_sentence(phrase) for phrase in phrases if phrase)


@dataclass(frozen=True, eq=False)
class Findings:
    """The input from which every kind of result is built."""

    analysis: Analysis
    header: Dataset  # supplies the patient and study attributes
    verdict: Verdict
    images: tuple[MarkedImage, ...]  # empty if the exam was not analysed
    settings: ResultSettings
    replaces: tuple[ResultReference, ...]
    version: int
    analysed_at: datetime  # in the study's time zone
    withdrawn: bool  # the results say only that the earlier results are invalid

    @property
    def headline(self) -> Headline:
        """The verdict that every kind of result starts with."""
        return _build_headline(self.analysis, self.withdrawn, self.settings.marking_level)

    @property
    def has_maps(self) -> bool:
        """Whether the model shows where its scores come from."""
        return any(marked_image.colour for marked_image in self.images)

    @property
    def has_heatmaps(self) -> bool:
        """Whether the model outputs raw heatmaps."""
        return any(marked_image.prediction.heat for marked_image in self.images)

    @property
    def marks(self) -> list[tuple[MarkedImage, Mark]]:
        """Every mark with its image, sorted by mark number."""
        pairs = [(marked_image, mark) for marked_image in self.images for mark in marked_image.marks]
        return sorted(pairs, key=lambda pair: pair[1].number)

    @property
    def model_label(self) -> str:
        """The model's name, with enough of its hash to distinguish two models of the same name."""
        return f"Model {self.analysis.model.name} ({self.analysis.model.model_hash[:8]})"

    @property
    def warnings(self) -> list[str]:
        """The sentences that every result must contain."""
        caveat = self.analysis.model.origin.caveat
        return [RESEARCH_ONLY, to_sentence(caveat)] if caveat else [RESEARCH_ONLY]

    @property
    def replacement_notices(self) -> list[str]:
        """The sentence that these results replace earlier ones. The list is empty for the first version."""
        if self.version > 1:
            return [f"Version {self.version}: replaces all earlier results of this model for this study."]
        return []

    @property
    def notices(self) -> list[str]:
        """The sentences that every Structured Report contains, whatever the verdict."""
        return [*self.warnings, UNVERIFIED_NOTICE, *self.replacement_notices]

    @property
    def explanations(self) -> list[str]:
        """The explanations of the scores, the rank and the marks, for those that the results show."""
        applicability = {
            _SCORE_EXPLANATION: bool(self.analysis.breasts),
            _RANK_EXPLANATION: bool(self.verdict.ranking),
            _MARK_EXPLANATION: bool(self.marks),
        }
        return [explanation for explanation, applies in applicability.items() if applies]

    @property
    def marking_rule(self) -> str:
        """The sentence that says which breasts get marks."""
        if self.analysis.scores.threshold is not None:
            return "A breast is marked only if its score reaches the site threshold."
        marking_level = get_marking_level(self.analysis, self.settings.marking_level)
        return f"A breast is marked only if its score is {_format_unrounded(marking_level)} or more."

    def compute_tracking_uid(self, name: str) -> str:
        """Return the UID of the finding `name`, which changes whenever the images, the model or the marks change."""
        images = [(Instance.from_image(marked_image.image), marked_image.image.digest) for marked_image in self.images]
        return derive_result_uid(name, images, self.analysis.model.model_hash, [mark.centre for _, mark in self.marks])


def to_ascii(text: str) -> str:
    """Return `text` in printable ASCII, which every DICOM character set contains and the default font can draw."""
    decomposed = unicodedata.normalize("NFKD", text.translate(_ASCII_PUNCTUATION))
    return "".join(
        character if " " <= character <= "~" else "?"
        for character in decomposed
        if not unicodedata.combining(character)
    )


def to_sentence(text: str) -> str:
    """Return `text` with an initial capital and exactly one full stop at the end."""
    return text[:1].upper() + text[1:].rstrip(".") + "."


def format_score(score: float) -> str:
    """Return `score` with three decimals."""
    return f"{score:.3f}"


def format_breast_name(side: Side) -> str:
    """Return "Left breast" or "Right breast" for `side`."""
    return f"{side.name.capitalize()} breast"


def format_mark_name(mark: Mark) -> str:
    """Return the name of `mark`, such as "Mark 1"."""
    return f"Mark {mark.number}"


def describe_mark(marked_image: MarkedImage, mark: Mark) -> str:
    """Return the name and depth of `mark`, with the side and view of `marked_image`."""
    return f"{format_mark_name(mark)}: {marked_image.name}, {mark.depth} third"


def describe_breast_score(analysis: Analysis, side: Side) -> str:
    """Return the malignant score of the breast on `side` in `analysis`, or say that it was not analysed."""
    score = analysis.breasts.get(side)
    description = f"malignant score {format_score(score.malignant)}" if score else "not analysed"
    return f"{format_breast_name(side)}: {description}"


def describe_benign_scores(analysis: Analysis) -> list[str]:
    """Return the benign scores of `analysis`, if it has any, and a sentence that they do not rule out cancer."""
    scores = [
        f"{side.name.lower()} {format_score(score.benign)}"
        for side in (Side.RIGHT, Side.LEFT)
        if (score := analysis.breasts.get(side)) and score.benign is not None
    ]
    return [f"Benign finding score: {', '.join(scores)}.", BENIGN_EXPLANATION] if scores else []


def describe_missing_views(analysis: Analysis) -> list[str]:
    """Return a sentence for each view that `analysis` lacks, or an empty list if the exam was not analysed.

    A view that was never received can still be sent, whereas an unusable one must be corrected, so the two differ.
    """
    return [
        f"{view} came but was not usable: {to_sentence(reason)}" if reason else f"{view} was never received."
        for view, reason in (analysis.exam.missing_views if analysis.is_analysed else {}).items()
    ]


def describe_refusal(analysis: Analysis) -> str:
    """Return the reason why the exam of `analysis` was not analysed, as a sentence."""
    return to_sentence(analysis.reason or "no reason was recorded")


def describe_exclusion(image: ExcludedObject) -> str:
    """Return the reason why `image` was excluded, preceded by its view if that is known."""
    return f"{image.view}: {image.reason}" if image.view else image.reason


def summarise_analysis(analysis: Analysis, *, withdrawn: bool = False, marking_level: float | None = None) -> str:
    """Return the headline of `analysis` and the reasons for anything that was not analysed, in one line.

    Args:
        withdrawn: Whether the analysis only withdraws earlier results.
        marking_level: The site's override of the model's marking level.
    """
    reasons = describe_missing_views(analysis) if analysis.is_analysed else [describe_refusal(analysis)]
    cautions = [NOT_NORMAL_NOTICE] if compute_verdict(analysis).is_inconclusive else []
    return " ".join([str(_build_headline(analysis, withdrawn, marking_level)), *reasons, *cautions])


def _build_headline(analysis: Analysis, withdrawn: bool, marking_level: float | None) -> Headline:
    """Return the headline of `analysis`. An unflagged partial exam shows a breast's score, never an exam score."""
    if withdrawn:
        return Headline("RESULT WITHDRAWN")
    verdict = compute_verdict(analysis)
    if verdict.status is VerdictStatus.NOT_ASSESSED:
        return Headline("MALIGNANCY NOT ASSESSED")
    if verdict.score is None or verdict.side is None:
        return Headline("NOT ANALYSED")
    missing_views, breast_name = _describe_unanalysed_part(verdict), format_breast_name(verdict.side)
    score = format_score(verdict.score)
    if verdict.status is VerdictStatus.PARTIAL:
        return Headline("PARTIAL EXAM", missing_views, f"{breast_name}: malignant score {score}")

    # The higher of two low scores is noise, and naming its side would make the reader search that breast.
    location = breast_name.lower() if is_breast_marked(analysis, verdict.side, marking_level) else ""
    if verdict.threshold is None:
        return Headline(f"Malignant score {score}", score=location and f"Highest in the {location}")

    comparison = "ABOVE" if verdict.status is VerdictStatus.ABOVE else "Below"
    site_score = analysis.scores.get_site_score(verdict.side)
    scores = _format_site_score(site_score, verdict.threshold)
    if site_score != round(verdict.score, STORED_DECIMALS):
        scores = f"{score}, aligned to {scores}"
    scale_suffix = ", set on another scale" if analysis.scores.is_on_other_scale else ""
    return Headline(
        title=f"{comparison} threshold" + (f", rank {verdict.ranking.rank} of 10" if verdict.ranking else ""),
        missing_views=missing_views and f"PARTIAL EXAM: {missing_views}",
        score=f"Malignant score {scores}" + (location and f", {location}"),
        threshold=f"Site threshold {_format_unrounded(verdict.threshold)}{scale_suffix}",
    )


def _describe_unanalysed_part(verdict: Verdict) -> str:
    """Return a phrase that names the missing breast and any other missing views, or an empty string."""
    missing_side = verdict.missing_breast
    other_views = [view for view in verdict.missing_views if view.side is not missing_side]
    names = [format_breast_name(missing_side), *other_views] if missing_side else other_views
    return f"{' and '.join(names)} NOT ANALYSED" if names else ""


def _format_site_score(score: float, threshold: float) -> str:
    """Return `score` with three decimals, or with all its digits if rounding would move it across `threshold`."""
    rounded_score = format_score(score)
    is_above, appears_above = score >= threshold, float(rounded_score) >= threshold
    return rounded_score if appears_above == is_above else _format_unrounded(score)


def _format_unrounded(value: float) -> str:
    """Return every digit of `value`, without an exponent. A rounded threshold could exceed the score that set it."""
    return np.format_float_positional(value, trim="0")
