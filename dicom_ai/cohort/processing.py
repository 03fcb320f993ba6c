"""Runs a model on a cohort's exams, locally or on a Dask cluster, to prepare them and to score the prepared files."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from dicom_ai.analyser.analysis import ExamScores
from dicom_ai.cohort.members import Member
from dicom_ai.cohort.prepared import PreparedExam, read_exam_attributes, read_prepared_exam, write_prepared_exam
from dicom_ai.cohort.store import SETTINGS_FILE, Cohort
from dicom_ai.errors import DicomAiError
from dicom_ai.inference.pipeline import Scorer
from dicom_ai.inference.writer import (
    ScoreRow,
    build_score_cells,
    build_standard_row,
    build_verdict_cells,
    lock_score_table,
    write_score_table,
)
from dicom_ai.jobs.cluster import map_unordered
from dicom_ai.jobs.progress import NO_PROGRESS, Progress, track_progress
from dicom_ai.mammogram.find import Study
from dicom_ai.mammogram.summary import compute_input_statistics, get_header_columns
from dicom_ai.mammogram.views import View
from dicom_ai.models.alignment import get_unit_and_version
from dicom_ai.models.bundle import Bundle
from dicom_ai.models.manifest import ModelRef
from dicom_ai.models.prediction import Refusal
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION, PREPROCESSING_VERSION_COLUMN

_IMAGE_DIGESTS_KEY = "image_digests"
_ID_COLUMNS = ("study_instance_uid", "patient_id")  # stored in the cohort's exam table, not in prepared files


class ExamPreparer:
    """Prepares each requested exam once, and records the exams that are unusable."""

    def __init__(
        self, directory: Path, studies: Mapping[str, Study], scorer: Scorer, cluster: str | None, progress: Progress
    ) -> None:
        self._directory, self._studies, self._scorer = directory, studies, scorer
        self._cluster, self._progress = cluster, progress
        self._verified_files: set[str] = set()
        self._patient_by_digest: dict[str, str] = {}
        self.failure_reasons: dict[str, str] = {}  # by prepared file

    def filter_usable(self, members: Iterable[Member]) -> list[Member]:
        """Return the `members` that have not failed so far."""
        return [member for member in members if member.prepared_file not in self.failure_reasons]

    def prepare_members(self, members: Sequence[Member]) -> bool:
        """Prepare the `members` that have no valid file yet, and return whether all of them are usable."""
        unverified = [member for member in members if member.prepared_file not in self._verified_files]
        jobs = [
            (self._studies[member.study_instance_uid], member.prepared_file)
            for member in unverified
            if member.study_instance_uid in self._studies
            and read_exam_attributes(self._directory / member.prepared_file) is None
        ]
        if jobs:
            results = map_unordered(partial(prepare_study, self._scorer, self._directory), jobs, self._cluster)
            for prepared_file, reason in track_progress(self._progress, results, "Preparing", len(jobs)):
                if reason:
                    self.failure_reasons[prepared_file] = reason
        for member in self.filter_usable(unverified):
            self._verify_file(member)
        return all(member.prepared_file in self._verified_files for member in unverified)

    def _verify_file(self, member: Member) -> None:
        attributes = read_exam_attributes(self._directory / member.prepared_file)
        digests = attributes[_IMAGE_DIGESTS_KEY].split() if attributes else []
        if not digests:
            self.failure_reasons[member.prepared_file] = "its prepared file is lost, and its images were not given"
        elif any(self._patient_by_digest.get(digest, member.patient) != member.patient for digest in digests):
            # A patient with two IDs could otherwise be in both the training and the test split.
            self.failure_reasons[member.prepared_file] = "holds the same image as another patient's exam"
        else:
            self._patient_by_digest |= dict.fromkeys(digests, member.patient)
            self._verified_files.add(member.prepared_file)


def prepare_study(scorer: Scorer, directory: Path, job: tuple[Study, str]) -> tuple[str, str | None]:
    """Preprocess a study as the node does, and write its crops and patch grids into the cohort `directory`.

    `job` is the study and the relative path of its prepared file. Return that path, and the reason if the study is
    unusable.
    """
    study, prepared_file = job
    # A worker without the shared directories would report every study as unreadable, or write to its local disk.
    for path in (directory / SETTINGS_FILE, study.files[0]):
        if not path.exists():
            raise DicomAiError(f"{path} does not exist. On a cluster, every worker must see the same directories.")
    prepared = scorer.get_analyser().prepare_study(study)
    if isinstance(prepared, Refusal):
        return prepared_file, prepared.reason
    exam, images = prepared
    cells = {
        **get_header_columns(exam),
        **compute_input_statistics(exam),
        PREPROCESSING_VERSION_COLUMN: PREPROCESSING_VERSION,
    }
    attributes = {name: "" if cell is None else str(cell) for name, cell in cells.items() if name not in _ID_COLUMNS}
    attributes[_IMAGE_DIGESTS_KEY] = " ".join(image.digest for image in exam.images)
    write_prepared_exam(directory / prepared_file, PreparedExam(images.crops, images.grids, attributes))
    return prepared_file, None


def count_preprocessing_versions(directory: Path, members: Iterable[Member]) -> Counter[int]:
    """Return the number of `members` that each preprocessing version prepared in `directory`, ignoring lost files."""
    exam_attributes = (read_exam_attributes(directory / member.prepared_file) for member in members)
    return Counter(int(attributes[PREPROCESSING_VERSION_COLUMN]) for attributes in exam_attributes if attributes)


def score_members(
    cohort: Cohort,
    members: Sequence[Member],
    bundle: Bundle,
    device: str,
    cluster: str | None = None,
    progress: Progress = NO_PROGRESS,
) -> list[ScoreRow]:
    """Score the prepared files of `members` with `bundle` on `device`, and return the rows in order of study UID.

    The rows equal those of `dicom-ai score` at the precision and device settings of `cohort`. Stored heatmaps are
    reused if `bundle` has the cohort's patch classifier. Each row has the preprocessing version that prepared its exam.
    """
    cohort.check_compatibility(bundle, heatmaps=False)
    scorer = Scorer.from_model(bundle.directory.resolve(), cohort.settings.precision, device, cohort.reading)
    score_member = partial(_score_member, scorer, cohort.directory.resolve(), cohort.has_heatmaps_of(bundle))
    rows = map_unordered(score_member, members, cluster)
    tracked_rows = track_progress(progress, rows, f"Scoring with {bundle.manifest.name}", len(members))
    return sorted(tracked_rows, key=lambda row: str(row["study_instance_uid"]))


def write_member_scores(
    path: Path,
    cohort: Cohort,
    members: Sequence[Member],
    bundles: Sequence[Bundle],
    device: str,
    cluster: str | None,
    progress: Progress,
) -> None:
    """Score `members` with each of `bundles` in turn, as `score_members` does, and write one table to `path`."""
    for bundle in bundles:
        cohort.check_compatibility(bundle, heatmaps=False)
    models = [ModelRef.from_manifest(bundle.manifest, cohort.reading) for bundle in bundles]
    with lock_score_table(path, models):
        rows = [row for bundle in bundles for row in score_members(cohort, members, bundle, device, cluster, progress)]
        write_score_table(path, rows, models)


def _score_member(scorer: Scorer, directory: Path, use_stored_heatmaps: bool, member: Member) -> ScoreRow:
    analyser = scorer.get_analyser()
    exam = read_prepared_exam(directory / member.prepared_file, use_stored_heatmaps)
    breasts, method = analyser.score_prepared(exam)
    views = {crop.view for crop in exam.crops}
    missing_views = tuple(view for view in View if view not in views)
    scores = ExamScores(breasts, method, missing_views, get_unit_and_version(exam.attributes), analyser.calibration)
    cells = build_score_cells(analyser.model_ref, scores)
    # If scores are aligned per unit, the verdict depends on the exam's unit.
    needs_unit = scores.operating_point and scores.operating_point.alignments
    if exam.is_unit_known or not needs_unit:
        cells |= build_verdict_cells(scores)
    cells[PREPROCESSING_VERSION_COLUMN] = int(exam.attributes[PREPROCESSING_VERSION_COLUMN])
    ids = {"study_instance_uid": member.study_instance_uid, "patient_id": member.patient_id}
    return build_standard_row({**exam.attributes, **ids, **cells})
