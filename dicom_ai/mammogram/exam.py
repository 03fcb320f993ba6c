"""The images selected from a study, and the objects that were excluded."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset

from dicom_ai.mammogram.headers.eligibility import get_declared_view
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.views import View


@dataclass(frozen=True, eq=False)
class ExcludedObject:
    """A DICOM object of the study that is not passed to the model."""

    header: Dataset  # empty if the file could not be read
    reason: str  # contains no patient details
    view: View | None = None
    path: Path | None = None  # None for an in-memory dataset
    # Withdrawn or replaced. The object may belong to another patient, so no result may display or reference it.
    superseded: bool = False


@dataclass(frozen=True, eq=False)
class Exam:
    """A study, preprocessed for one model."""

    study_instance_uid: str
    header: Dataset | None  # identifies the patient and the study; None if the patient is ambiguous
    images: tuple[Mammogram, ...]  # by view, then by acquisition time, then whole views first, then by digest
    left_out: tuple[ExcludedObject, ...] = ()
    refusal: str | None = None  # why the whole exam must not be scored; contains no patient details
    study_notes: tuple[str, ...] = ()  # notes that apply to the study and not to a single image

    @property
    def complete(self) -> bool:
        """Whether the exam has all four standard views."""
        return {image.view for image in self.images} == set(View)

    @property
    def missing_views(self) -> dict[View, str | None]:
        """Each missing view, with the reason why its image was excluded, or None if the study has no such image."""
        # If several excluded images have the same view, report the standard view first, then a For Processing or
        # modified view, then a superseded image.
        by_priority = sorted(self.left_out, key=lambda entry: (entry.superseded, entry.view is None, entry.reason))
        reasons = {entry.view or get_declared_view(entry.header): entry.reason for entry in reversed(by_priority)}
        present_views = {image.view for image in self.images}
        return {view: reasons.get(view) for view in View if view not in present_views}

    @property
    def notes(self) -> tuple[str, ...]:
        """The study's notes, then each distinct image note, prefixed with its views unless all images have it."""
        views_by_note: dict[str, list[str]] = {}
        for image in self.images:
            for note in image.notes:
                views_by_note.setdefault(note, []).append(image.view)
        return self.study_notes + tuple(
            note if len(views) == len(self.images) else f"{', '.join(dict.fromkeys(views))}: {note}"
            for note, views in views_by_note.items()
        )


def format_no_image_refusal(excluded: Iterable[ExcludedObject]) -> str:
    """Return the refusal for an exam with no usable image, which lists up to five distinct reasons from `excluded`."""
    reasons = "; ".join(list(dict.fromkeys(entry.reason for entry in excluded))[:5])
    return f"no usable image ({reasons})" if reasons else "no usable image"
