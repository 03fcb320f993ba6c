"""Building and writing score tables, which have one row for each study and model."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from filelock import FileLock, Timeout

from dicom_ai.analyser.analysis import STORED_DECIMALS, Analysis, ExamScores
from dicom_ai.errors import DicomAiError
from dicom_ai.inference.migration import find_extra_columns
from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.summary import compute_input_statistics, get_header_columns
from dicom_ai.mammogram.views import Side
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.manifest import ModelRef
from dicom_ai.models.prediction import CategoryValue, compute_exam_score
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION, PREPROCESSING_VERSION_COLUMN
from dicom_ai.outputs import STANDARD_COLUMNS, get_table_columns
from dicom_ai.tables.writing import write_csv

SCORED, NOT_SCORED = "scored", "not_scored"

type ScoreRow = dict[str, str | float | None]


def build_score_row(analysis: Analysis) -> ScoreRow:
    """Return the row for `analysis`: the standard columns, then those of its model's other outputs."""
    exam = analysis.exam
    cells: ScoreRow = {
        **get_header_columns(exam),
        **compute_input_statistics(exam),
        **build_score_cells(analysis.model, analysis.scores),
        **build_verdict_cells(analysis.scores),
        "reason": analysis.reason or "",
        "notes": " ".join([*analysis.notes, *_describe_excluded_images(exam)]),
        PREPROCESSING_VERSION_COLUMN: PREPROCESSING_VERSION,
    }
    return build_standard_row(cells) | _build_output_cells(analysis)


def build_standard_row(cells: Mapping[str, str | float | None]) -> ScoreRow:
    """Return the standard columns of `cells` in table order. Absent columns are empty."""
    return {column: cells.get(column, "") for column in STANDARD_COLUMNS}


def build_score_cells(model: ModelRef, scores: ExamScores) -> ScoreRow:
    """Return the cells that identify `model`, and the status and the malignant and benign values of `scores`."""
    breasts = scores.breasts
    cells: ScoreRow = {
        "status": SCORED if scores.method else NOT_SCORED,
        "method": str(scores.method or ""),
        "model": model.name,
        "model_hash": model.model_hash,
        "weights_hash": model.weights_hash,
        "notice": model.origin.notice,
    }
    by_prefix = {"left_": breasts.get(Side.LEFT), "right_": breasts.get(Side.RIGHT), "": compute_exam_score(breasts)}
    for prefix, score in by_prefix.items():
        cells[f"{prefix}benign"] = _round_score(score.benign if score else None)
        cells[f"{prefix}malignant"] = _round_score(score.malignant if score else None)
    return cells


def build_verdict_cells(scores: ExamScores) -> ScoreRow:
    """Return the aligned score, the verdict and the rank that follow from `scores`."""
    verdict = scores.compute_verdict()
    return {
        "aligned": scores.get_site_score(verdict.side) if scores.alignment and verdict.side else None,
        "verdict": verdict.status.value,
        "rank": verdict.ranking.rank if verdict.ranking else None,
    }


def pad_rows(rows: Sequence[ScoreRow]) -> list[ScoreRow]:
    """Return `rows` with the union of their columns. A model has None in the columns of other models' outputs."""
    columns = dict.fromkeys(column for row in rows for column in row)
    return [{column: row.get(column) for column in columns} for row in rows]


def is_row_unchanged(stored_row: Mapping[str, object], row: Mapping[str, object]) -> bool:
    """Return whether `row` has all the values of `stored_row`.

    A column that only `row` has is not a change, nor is a new preprocessing version that gives the same values.
    """
    columns = stored_row.keys() - {PREPROCESSING_VERSION_COLUMN}
    return all(column in row and row[column] == stored_row[column] for column in columns)


def write_score_table(path: Path, rows: Iterable[Mapping[str, object]], models: Iterable[ModelRef]) -> None:
    """Write `rows` atomically to `path`, with the standard columns and those of the outputs of `models`."""
    write_csv(path, get_table_columns(spec for model in models for spec in model.outputs), rows)


@contextmanager
def lock_score_table(output: Path, models: Sequence[ModelRef] = ()) -> Iterator[None]:
    """Check that a run of `models` may replace `output`, and lock it. Enter this before any study is scored."""
    check_replaceable(output, models)
    output.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(output.with_name(f".{output.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise DicomAiError(f"Another run is writing {output}. Wait for it, or choose another output.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def check_replaceable(output: Path, models: Sequence[ModelRef] = ()) -> None:
    """Raise DicomAiError unless `output` is absent, empty or a score table to which no user has added columns.

    Scores can be computed again, but labels, images and added columns cannot. A non-standard column is accepted if a
    model that has rows in the table declares it. That model must be among `models`, or installed.
    """
    with suppress(FileNotFoundError), output.open(encoding="utf-8", errors="replace", newline="") as file:
        if not (header_line := file.readline(2**16)):
            return
        header = header_line.removesuffix("\n").split(",")
        extra_columns = find_extra_columns(header)
        if extra_columns:
            with suppress(csv.Error):
                model_names = {row["model"] for row in csv.DictReader(file, header)}
                extra_columns -= {column for name in model_names for column in _get_model_columns(name, models)}
        if extra_columns is None or extra_columns:
            raise DicomAiError(f"{output} exists and is not a table that this command wrote. Choose another output.")


def _get_model_columns(name: str | None, models: Sequence[ModelRef]) -> tuple[str, ...]:
    specs = [spec for model in models if model.name == name for spec in model.outputs]
    if name and not specs:
        with suppress(DicomAiError):
            specs += find_bundle(name).manifest.output_specs
    return get_table_columns(specs)


def _build_output_cells(analysis: Analysis) -> ScoreRow:
    cells: ScoreRow = dict.fromkeys(column for spec in analysis.model.outputs for column in spec.columns)
    for spec, target, value in analysis.iter_outputs():
        if not spec.columns:
            continue
        side = target if isinstance(target, Side) else None
        if isinstance(value, CategoryValue):
            cells[spec.get_column(side)] = value.name
            for category_name, probability in value.probabilities.items():
                cells[spec.get_column(side, category_name)] = _round_score(float(probability))
        else:
            cells[spec.get_column(side)] = _round_score(float(cast(float, value)))
    return cells


def _round_score(score: float | None) -> float | None:
    return None if score is None else round(score, STORED_DECIMALS)


def _describe_excluded_images(exam: Exam) -> list[str]:
    sentences = []
    for (view, reason), count in Counter((image.view, image.reason) for image in exam.left_out).items():
        view_text = f" {view}" if view else ""
        count_text = f" ({count} images)" if count > 1 else ""
        sentences.append(f"Left out{view_text}{count_text}: {reason}.")
    return sentences
