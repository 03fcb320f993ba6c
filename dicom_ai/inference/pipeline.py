"""Scoring studies with one or more models, in this process or on a cluster, with a journal for resuming."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from dicom_ai import __version__
from dicom_ai.analyser import Analyser
from dicom_ai.errors import DicomAiError, OptionError
from dicom_ai.inference.writer import ScoreRow, build_score_row, lock_score_table, pad_rows, write_score_table
from dicom_ai.io.files import attach_path_to_errors, open_with_permissions
from dicom_ai.jobs.cluster import IS_WORKER, claim_gpu, map_unordered
from dicom_ai.jobs.progress import NO_PROGRESS, Progress
from dicom_ai.mammogram.find import Study
from dicom_ai.mammogram.read import StudyReader
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.manifest import ModelRef
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION
from dicom_ai.models.protocol import DeviceUnavailableError
from dicom_ai.outputs import STANDARD_COLUMNS
from dicom_ai.settings.options import Device, Precision
from dicom_ai.settings.reading import ReadingSettings

MAX_MODELS = 8  # per run; also the number of models that stay loaded

_RESULT_FIELDS = {"operating_point", "origin", "marking_level", "benign"}  # manifest fields outside the model hash


@dataclass(frozen=True)
class Scorer:
    """A picklable description of a model and how to run it. Each process loads the model once."""

    directory: Path
    model_ref: ModelRef
    precision: Precision
    device: str
    reading: ReadingSettings
    manifest_hash: str  # of `_RESULT_FIELDS`, so that a new threshold reloads the model and invalidates a journal

    @classmethod
    def from_model(cls, model: str | Path, precision: Precision, device: str, reading: ReadingSettings) -> Scorer:
        """Return a scorer that runs `model`, a name or a directory, with `precision`, `device` and `reading`."""
        bundle = find_bundle(model)
        model_ref = ModelRef.from_manifest(bundle.manifest, reading)
        manifest_hash = hashlib.sha256(bundle.manifest.model_dump_json(include=_RESULT_FIELDS).encode()).hexdigest()
        return cls(bundle.directory.resolve(), model_ref, precision, device, reading, manifest_hash)

    def get_analyser(self) -> Analyser:
        """Return the analyser, and load it if this process has not done so yet."""
        return _load_analyser(self)


def create_scorers(
    models: Sequence[str | Path], precision: Precision, device: str, reading: ReadingSettings
) -> tuple[Scorer, ...]:
    """Return a scorer with `precision`, `device` and `reading` for each distinct model in `models`."""
    scorers = tuple(dict.fromkeys(Scorer.from_model(model, precision, device, reading) for model in models))
    if not 1 <= len(scorers) <= MAX_MODELS:
        raise OptionError(f"Give from 1 to {MAX_MODELS} models, not {len(scorers)}.")
    return scorers


def score_study(scorers: Sequence[Scorer], study: Study) -> list[ScoreRow]:
    """Return a row for each of `scorers`, all with the same columns. The files of `study` are read once."""
    reader = StudyReader(study)
    return pad_rows([build_score_row(scorer.get_analyser().analyse_with_reader(reader)) for scorer in scorers])


def write_scores(
    studies: Sequence[Study],
    scorers: Sequence[Scorer],
    output: Path,
    cluster: str | None = None,
    progress: Progress = NO_PROGRESS,
) -> list[ScoreRow]:
    """Score `studies` with `scorers`, on `cluster` if given, write the table atomically to `output`, and return it.

    Each study's rows are appended to a journal beside `output` and reported to `progress`. An interrupted run resumes
    from the journal.
    """
    journal_path = output.with_name(f"{output.name}.unfinished")
    models = [scorer.model_ref for scorer in scorers]
    with lock_score_table(output, models):
        keys = [_compute_journal_key(study, scorers) for study in studies]
        rows_by_key = _read_journal(journal_path)
        pending = [(key, study) for key, study in zip(keys, studies, strict=True) if key not in rows_by_key]
        task = progress.add_task("Scoring", total=len(studies), completed=len(studies) - len(pending))
        with attach_path_to_errors(journal_path), open_with_permissions(journal_path, "ab") as journal:
            for key, study_rows in map_unordered(partial(_run_task, tuple(scorers)), pending, cluster):
                rows_by_key[key] = study_rows
                # The newline comes first, because an interruption may have truncated the previous line.
                journal.write(f"\n{json.dumps([key, study_rows])}".encode())
                journal.flush()
                progress.advance(task)
        rows = [row for key in keys for row in rows_by_key[key]]
        write_score_table(output, rows, models)
        journal_path.unlink()
    return rows


@lru_cache(maxsize=MAX_MODELS)
def _load_analyser(scorer: Scorer) -> Analyser:
    name = scorer.model_ref.name
    model = scorer.directory if scorer.directory.is_dir() else name
    device = _select_worker_device(scorer.device)
    try:
        analyser = Analyser(model, precision=scorer.precision, device=device, reading=scorer.reading)
    except DeviceUnavailableError:  # the GPU was assigned from torch's count, and the model has another runtime
        if scorer.device != Device.AUTO:
            raise
        analyser = Analyser(model, precision=scorer.precision, device=Device.AUTO, reading=scorer.reading)
    if analyser.model_ref.model_hash != scorer.model_ref.model_hash:
        raise DicomAiError(
            f"A worker's copy of the model {name} has model_hash={analyser.model_ref.model_hash}, not "
            f"{scorer.model_ref.model_hash}. Copy the bundle to that worker."
        )
    return analyser


def _select_worker_device(device: str) -> str:
    """Return a different GPU for each cluster worker on a machine with several GPUs, and otherwise `device`."""
    if not IS_WORKER.get() or device not in (Device.AUTO, Device.CUDA):
        return device
    from dicom_ai.models.common.devices import count_usable_gpus  # noqa: PLC0415 (it imports torch)

    gpu_count = count_usable_gpus()
    return f"{Device.CUDA}:{claim_gpu(gpu_count)}" if gpu_count > 1 else device


def _run_task(scorers: Sequence[Scorer], task: tuple[str, Study]) -> tuple[str, list[ScoreRow]]:
    key, study = task
    if study.files and not any(file.exists() for file in study.files):
        raise DicomAiError(
            f"The files in {study.files[0].parent} are missing. On a cluster, every worker needs them at that path."
        )
    return key, score_study(scorers, study)


def _compute_journal_key(study: Study, scorers: Sequence[Scorer]) -> str:
    """Return a hash of everything that can change the rows of `study`."""
    file_stats = [(stat.st_size, stat.st_mtime_ns) for stat in (file.stat() for file in study.files)]
    dependencies = (__version__, PREPROCESSING_VERSION, STANDARD_COLUMNS, tuple(scorers), study, file_stats)
    return hashlib.sha256(ascii(dependencies).encode()).hexdigest()


def _read_journal(path: Path) -> dict[str, list[ScoreRow]]:
    rows_by_key = {}
    with suppress(FileNotFoundError), path.open("rb") as journal:
        for line in journal:
            with suppress(ValueError):  # an empty or truncated line
                key, rows = json.loads(line)
                rows_by_key[key] = rows
    return rows_by_key
