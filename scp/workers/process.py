"""The worker process, which keeps the models loaded and analyses studies.

It writes nothing to disk, so it can be killed at any time. Importing this module does not import torch.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from io import BytesIO
from multiprocessing.connection import Connection
from pathlib import Path

from pydicom import Dataset
from pydicom.filereader import read_dataset

from dicom_ai.analyser import Analyser
from dicom_ai.analyser.analysis import SHIFTED_NOTE, Analysis
from dicom_ai.errors import DicomAiError
from dicom_ai.inference.writer import build_score_row, is_row_unchanged
from dicom_ai.jobs.memory import keep_freed_memory
from dicom_ai.mammogram.coverage import is_partial_view
from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.headers.attributes import get_age_years, get_date, get_term, get_text
from dicom_ai.mammogram.headers.eligibility import is_synthetic
from dicom_ai.mammogram.headers.parsing import read_header
from dicom_ai.mammogram.pixels.decoding import hash_pixels
from dicom_ai.mammogram.read import StudyReader
from dicom_ai.mammogram.view_selection import EARLIER_SET, RELABELLED
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.manifest import Manifest, ModelRef
from dicom_ai.models.prediction import Refusal
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION_COLUMN
from dicom_ai.models.protocol import DeviceUnavailableError
from dicom_ai.settings.options import Device
from reports.build import Result, build_results
from reports.sources import copy_identity, encode_dataset, get_patient_sex
from scp import disk, logs
from scp.database import migrated_rows, migration
from scp.database.rows import AnalysisRecord
from scp.database.schema import VERSIONS_PER_LOSS, Cause, Outcome
from scp.settings import NodeSettings
from scp.workflow.messages import (
    Failure,
    Job,
    ResultFile,
    ShiftedUnit,
    StudyAttributes,
    StudyInspection,
    Task,
    TaskResult,
)

type ModelLoader = Callable[[NodeSettings, str], tuple[Analyser, int]]


@dataclass(frozen=True)
class ModelLoaded:
    """The worker's message that it has loaded one of its models."""

    gpu_count: int  # the number of GPUs that the node may use


@dataclass(frozen=True)
class WorkerFailure:
    """The worker's message that it could not load a model or handle a request."""

    message: str  # contains no patient details


@dataclass(frozen=True)
class InstalledModel:
    """A model from the settings, with the manifest that its bundle had when the node started."""

    source: str  # as in the settings: an installed name, or a path
    manifest: Manifest
    silent: bool

    @property
    def name(self) -> str:
        """The model's name in the database."""
        return self.manifest.name


def find_installed_models(settings: NodeSettings) -> list[InstalledModel]:
    """Return the models in `settings`. Raise DicomAiError if a bundle is missing or two have the same name."""
    models = [InstalledModel(entry.model, find_bundle(entry.model).manifest, entry.silent) for entry in settings.models]
    for name, count in Counter(model.name for model in models).items():
        if count > 1:
            raise DicomAiError(f"The settings have two models named {name}, whose results could not be told apart.")
    return models


def describe_models(models: Sequence[InstalledModel], settings: NodeSettings) -> str:
    """Return the name, visibility and hash of each of `models` under `settings`, for the log and the node's history."""
    descriptions = []
    for model in models:
        model_hash = ModelRef.from_manifest(model.manifest, settings).model_hash
        descriptions.append(f"{model.name} ({'silent' if model.silent else 'shown'}, hash {model_hash[:12]})")
    return ", ".join(descriptions)


def load_model(settings: NodeSettings, device: str) -> tuple[Analyser, int]:
    """Return an analyser for `settings.model` on `device`, and the number of GPUs that the node may use."""
    keep_freed_memory()  # must run before torch is imported
    from dicom_ai.models.common.devices import count_usable_gpus  # noqa: PLC0415, because only workers may import torch

    try:
        analyser = Analyser(settings.model, precision=settings.precision, device=device, reading=settings)
    except DeviceUnavailableError:  # the GPU was assigned from torch's count, and the model has another runtime
        if settings.device is not Device.AUTO:
            raise
        analyser = Analyser(settings.model, precision=settings.precision, device=Device.AUTO, reading=settings)
    return analyser, 0 if settings.device is Device.CPU else count_usable_gpus()


def run_worker(
    pipe: Connection, settings: NodeSettings, models: Sequence[InstalledModel], device: str, loader: ModelLoader
) -> None:
    """Load `models` on `device` with `loader`, then answer the requests on `pipe` until the node closes it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and the node handles it
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logs.silence_library_logs()
    try:
        analysers = {}
        for model in models:
            analyser, gpu_count = loader(settings.model_copy(update={"model": model.source}), device)
            if analyser.manifest != model.manifest:
                raise DicomAiError("its bundle has changed since the node started. Restart the node to use it")
            analysers[model.name] = analyser
            pipe.send(ModelLoaded(gpu_count))
        while True:
            request = pipe.recv()
            if isinstance(request, Job):
                runner = JobRunner(request, analysers, settings)
                pipe.send(runner.inspect_study())
            elif request is None:  # the job has ended, so free its pixels
                del runner
            else:
                pipe.send(runner.run_task(request))
    except EOFError, ConnectionError:
        pass
    except Exception as error:  # the process then exits, because a GPU or an allocator may be in a bad state
        pipe.send(WorkerFailure(logs.describe_error(error)))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


class JobRunner:
    """Runs the tasks of one job, and decodes the study's pixels once for all models."""

    def __init__(self, job: Job, analysers: Mapping[str, Analyser], settings: NodeSettings) -> None:
        self._job, self._analysers, self._settings = job, analysers, settings
        self._default_analyser = next(iter(analysers.values()))
        self._start_time = time.monotonic()
        intact_files = [file for file in job.inputs if disk.compute_checksum(file.path) == file.checksum]
        self._image_ids = {file.path: file.image_id for file in intact_files}
        study = build_study([file.path for file in intact_files], [file.round for file in intact_files])
        self._reader = StudyReader(study)

    def inspect_study(self) -> StudyInspection:
        """Read the study without running a model, and return what the node needs to plan the tasks."""
        damaged_ids = tuple(file.image_id for file in self._job.inputs if file.path not in self._image_ids)
        if reason := self._job.abort_reason:  # decoding the pixels may be what crashes the worker
            return StudyInspection(
                damaged_ids, attributes=_get_study_attributes(self._reader.read_refused_exam(reason))
            )
        analyser = self._default_analyser
        exam = self._reader.read_exam(analyser.manifest.input, analyser.reading)
        digests, relabelled_ids = self._compute_digests(exam), self._get_excluded_ids(exam, RELABELLED)
        return StudyInspection(
            damaged_ids,
            digests,
            relabelled_ids,
            _get_study_attributes(exam),
            whole_view_ids=self._get_image_ids(image.path for image in exam.images if not is_partial_view(image)),
            synthetic_ids=self._get_image_ids(image.path for image in exam.images if is_synthetic(image.header)),
        )

    def run_task(self, task: Task) -> TaskResult:
        """Return the result of `task`. The duration of a job's first task includes reading the study."""
        result = self._create_withdrawal(task) if task.outcome is Outcome.WITHDRAWN else self._create_result(task)
        start_time, self._start_time = self._start_time, time.monotonic()
        return replace(result, duration_s=self._start_time - start_time)

    def _compute_digests(self, exam: Exam) -> dict[int, str]:
        """Return the pixel digests by image id. Excluded views have one too, except blank ones, which all match."""
        digests = {image.path: image.digest for image in exam.images if image.path}
        for path, pixels in self._reader.get_decoded_pixels().items():
            if path not in digests and pixels.min() < pixels.max():
                digests[path] = hash_pixels(pixels)
        # A de-identified research copy does not replace the patient's images, so its digests must not match theirs.
        is_anonymous = get_term(exam.header or Dataset(), "PatientIdentityRemoved") == "YES"
        prefix = "anonymous " if is_anonymous else ""
        return {self._image_ids[path]: prefix + pixel_digest for path, pixel_digest in digests.items()}

    def _create_result(self, task: Task) -> TaskResult:
        analysis = self._analyse_study(task)
        unit = ShiftedUnit(*analysis.unit, aligned=analysis.alignment is not None)
        analysis = replace(analysis, unit_shifted=unit in task.shifted_units)
        header = analysis.exam.header
        failure = None
        if header is None and task.outcome is not Outcome.PASSED_OVER:
            failure = Failure(Cause.UNCERTAIN_PATIENT, f"{analysis.reason}; nothing was sent")
            if task.analysis_to_withdraw:
                withdrawal_task = replace(task, refusal=f"withdrawn: {analysis.reason}", outcome=Outcome.WITHDRAWN)
                failure = replace(failure, reason=f"{analysis.reason}; its result is withdrawn")
                return replace(self._create_withdrawal(withdrawal_task), failure=failure)
        result = TaskResult(
            outcome=task.outcome or _classify_outcome(analysis),
            row=build_score_row(analysis),
            identity=None if header is None else _encode_identity(header),
            used_image_ids=self._get_image_ids(image.path for image in analysis.exam.images),
            replaced_image_ids=self._get_excluded_ids(analysis.exam, EARLIER_SET),
            threshold=analysis.scores.threshold,
            failure=failure,
        )
        if repeat := self._reproduce_current_version(task, analysis, result):
            return repeat
        return replace(result, files=self._build_files(task, analysis, task.version, task.analysed_at))

    def _get_image_ids(self, paths: Iterable[Path | None]) -> tuple[int, ...]:
        return tuple(sorted(self._image_ids[path] for path in paths if path))

    def _get_excluded_ids(self, exam: Exam, reason: str) -> tuple[int, ...]:
        return self._get_image_ids(exclusion.path for exclusion in exam.left_out if exclusion.reason == reason)

    def _analyse_study(self, task: Task) -> Analysis:
        analyser = self._analysers[task.model]
        if task.refusal is None:
            return analyser.analyse_with_reader(self._reader)
        analysis = analyser.refuse_study(self._reader, task.refusal)
        if task.outcome is Outcome.PASSED_OVER:  # the rule overrides any reason that the headers give
            return replace(analysis, outcome=Refusal(analysis.exam, task.refusal))
        return analysis

    def _reproduce_current_version(self, task: Task, analysis: Analysis, result: TaskResult) -> TaskResult | None:
        """Return `result` as a repeat of the current version, with the same UIDs, or None if they differ."""
        current = task.current_analysis
        if current is None:
            return None
        if migrated_rows.is_migrated(current):
            is_repeat = not task.redo and migrated_rows.matches_migrated_row(current.row, result.row)
            return replace(result, is_repeat=True) if is_repeat else None
        # A drift alarm that started or ended after the current version must not cause a new version.
        analysis = replace(analysis, unit_shifted=SHIFTED_NOTE in current.row.get("notes", ""))
        result = replace(result, row=build_score_row(analysis))
        has_same_row = is_row_unchanged(current.row, result.row)
        if not has_same_row or (current.identity, current.used_image_ids) != (result.identity, result.used_image_ids):
            return None
        files = self._build_files(task, analysis, current.version, current.analysed_at)
        if task.current_uids and not task.current_uids >= {file.reference.sop_instance_uid for file in files}:
            return None
        return replace(result, files=files, is_repeat=True)

    def _create_withdrawal(self, task: Task) -> TaskResult:
        """Return a result without scores, addressed to the patient of the analysis that it withdraws."""
        assert task.analysis_to_withdraw and task.refusal
        header, row = decode_identity(task.analysis_to_withdraw), task.analysis_to_withdraw.row
        exam = Exam(header.StudyInstanceUID, header, images=(), refusal=task.refusal)
        if task.model in self._analysers:
            model = self._analysers[task.model].model_ref
        else:  # the model is retired, so its outputs are unknown
            model = replace(self._default_analyser.model_ref, outputs=())
        weights_hash = migrated_rows.get_weights_hash(row)
        model = replace(model, name=task.model, model_hash=row["model_hash"], weights_hash=weights_hash)
        analysis = Analysis(Refusal(exam, task.refusal), model, compute_precision="none")
        files = self._build_files(task, analysis, task.version, task.analysed_at)
        withdrawal_row = build_score_row(analysis)
        withdrawal_row[PREPROCESSING_VERSION_COLUMN] = migrated_rows.get_preprocessing_version(
            task.analysis_to_withdraw
        )
        return TaskResult(Outcome.WITHDRAWN, withdrawal_row, files, _encode_identity(header))

    def _build_files(self, task: Task, analysis: Analysis, version: int, analysed_at: float) -> tuple[ResultFile, ...]:
        if not task.kinds:
            return ()
        predecessors = [reference for reference in task.sent_results if reference.version < version]
        # If every earlier version was silent, readers must see this one as the first.
        has_predecessor = bool(predecessors) or version > VERSIONS_PER_LOSS
        results = build_results(
            analysis,
            task.kinds,
            self._settings.results,
            predecessors,
            analysed_at=datetime.fromtimestamp(analysed_at),
            version=version if has_predecessor else 1,
            withdrawn=task.outcome is Outcome.WITHDRAWN,
        )
        return tuple(map(encode_result, results))


def encode_result(result: Result) -> ResultFile:
    """Return `result` encoded as a DICOM file."""
    buffer = BytesIO()
    result.dataset.save_as(buffer, enforce_file_format=True)
    return ResultFile(result.reference, result.satisfied_kinds, buffer.getvalue())


def _encode_identity(header: Dataset) -> bytes:
    """Return the patient and study attributes of `header`, which the database keeps after the images expire."""
    return encode_dataset(copy_identity(header))


def decode_identity(analysis: AnalysisRecord) -> Dataset:
    """Return the patient and study attributes under which the results of `analysis` were sent."""
    if analysis.identity:
        header = read_header(read_dataset(BytesIO(analysis.identity), is_implicit_VR=False, is_little_endian=True))
    else:
        header = migration.build_minimal_header(analysis)
    header.StudyInstanceUID = analysis.row["study_instance_uid"]
    return header


def _get_study_attributes(exam: Exam) -> StudyAttributes:
    study_header = exam.header or Dataset()
    headers = [study_header, *(image.header for image in exam.images)]
    return StudyAttributes(
        patient_id=get_text(study_header, "PatientID"),
        sex=get_patient_sex(study_header),
        age_years=get_age_years(study_header),
        study_date=get_date(study_header, "StudyDate"),
        description=get_text(study_header, "StudyDescription"),
        stations=frozenset(get_text(header, "StationName") for header in headers),
    )


def _classify_outcome(analysis: Analysis) -> Outcome:
    if analysis.is_analysed:
        return Outcome.SCORED if analysis.exam.complete else Outcome.PARTIAL
    has_standard_view = analysis.exam.images or any(exclusion.view for exclusion in analysis.exam.left_out)
    return Outcome.NOT_ANALYSED if has_standard_view else Outcome.NO_USABLE_IMAGE
