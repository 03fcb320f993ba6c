"""The implementation of `dicom-ai monitor`, from score tables to a directory of results."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dicom_ai import RESEARCH_ONLY, __version__
from dicom_ai.arrays import Float64Array
from dicom_ai.errors import DicomAiError, OptionError
from dicom_ai.io.files import write_atomic
from dicom_ai.models.alignment import Alignment
from dicom_ai.models.bundle import Bundle, find_bundle
from dicom_ai.models.manifest import ModelRef, OperatingPoint
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION_COLUMN, format_preprocessing_versions
from dicom_ai.monitor import change_detection, formatting
from dicom_ai.monitor.alignment import AlignmentError, fit_alignment
from dicom_ai.monitor.exams import INPUT_SIGNALS, Reference, ReferenceSample, ReferenceSource, Signal
from dicom_ai.monitor.tables import ParsedTables, Stream, check_not_sorted_by_score, parse_tables, read_tables
from dicom_ai.monitor.verdict import MIN_EXAM_COUNT, UnitStatus, UnitVerdict, compute_unit_verdicts
from dicom_ai.tables import names
from dicom_ai.tables.cells import normalize_name
from dicom_ai.tables.reading import TableSource, to_list, to_table_sources
from dicom_ai.tables.writing import write_columns, write_csv

REPORT_FILE, UNITS_FILE, ALIGNED_FILE = "report.html", "monitor.csv", "aligned.csv"

_REPORT_ORDER = (UnitStatus.SHIFTED, UnitStatus.STEADY, UnitStatus.TOO_FEW)


class _Scale(NamedTuple):
    """A model and the preprocessing versions whose scores are compared with each other."""

    model: ModelRef
    preprocessing_versions: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class UnitResult:
    """The verdict of one stream, and the effect that alignment would have."""

    model: ModelRef
    preprocessing_versions: tuple[int, ...]
    verdict: UnitVerdict
    aligned_flagged_fraction: float  # in the last steady period; NaN if that could not be aligned
    alignment_errors: tuple[str, ...]  # one sentence for each period that could not be aligned

    def to_row(self) -> dict[str, object]:
        """Return this result as a row of monitor.csv."""
        verdict, exams = self.verdict, self.verdict.exams
        scores, flagged = verdict.series.get(Signal.SCORE), verdict.series.get(Signal.FLAGGED)
        return {
            "unit": verdict.unit,
            "software_version": verdict.software_version,
            "model": self.model.name,
            "status": str(verdict.status),
            "exams": len(exams),
            "alarm_at": verdict.alarm_at,
            "alarm_date": exams.get_date(verdict.active_alarm.raised_index) if verdict.active_alarm else None,
            "threshold": flagged.threshold if flagged else None,
            "flagged_reference": round(verdict.reference_flagged_fraction, 4),
            "flagged": round(verdict.flagged_fraction, 4),
            "flagged_aligned": round(self.aligned_flagged_fraction, 4),
            "not_analysed": round(float(np.mean(~exams.is_analysed)), 4),
            "input_changes": "; ".join(formatting.describe_input_changes(verdict)),
            "reference": str(scores.sample.source) if scores else "",
            "reference_exams": scores.sample.exam_count if scores else None,
            "first_date": exams.get_date(0),
            "last_date": exams.get_date(len(exams) - 1),
            "model_hash": self.model.model_hash,
            PREPROCESSING_VERSION_COLUMN: "+".join(map(str, self.preprocessing_versions)),
        }


@dataclass(frozen=True, eq=False)
class MonitorResult:
    """The result of `run_monitor`."""

    results: Sequence[UnitResult]
    models: Sequence[ModelRef]
    aligned: Float64Array  # for each input row; NaN if it has no score or could not be aligned
    notices: tuple[str, ...]  # the distinct values of the `notice` column for the monitored models

    @property
    def units(self) -> pd.DataFrame:
        """The rows of monitor.csv."""
        return pd.DataFrame([result.to_row() for result in self.results]).astype({"alarm_at": "Int64"})


def run_monitor(
    scores: TableSource | Sequence[TableSource],
    output: str | os.PathLike[str] | None = None,
    *,
    reference: TableSource | None = None,
    model: str | Path | None = None,
    score: str | None = None,
    threshold: float | None = None,
    encoding: str = "utf-8",
    preprocessing_version: int | Sequence[int] | None = None,
) -> MonitorResult:
    """Test each unit and software version in `scores` for drift, and return the verdicts and the aligned scores.

    Args:
        scores: Score tables, as paths, DataFrames, or the rows that `dicom_ai.score` returns. Within a date, rows must
            be in order of acquisition.
        output: The directory for the report and the tables. Nothing is written if it is None.
        reference: A table of the expected scores. The default is the model's calibration, or each unit's first exams.
        model: The name or bundle directory of the only model to monitor.
        score: The name of the score column.
        threshold: The score from which an exam is flagged. The default is the model's threshold, or the 90th percentile
            of the reference.
        encoding: The encoding of CSV files.
        preprocessing_version: The only preprocessing version to use, or several to pool. By default, each version is
            tested separately.
    """
    if threshold is not None and not math.isfinite(threshold):
        raise OptionError(f"The `threshold` must be a finite number, but is {threshold}.")
    sources = to_table_sources(scores)
    if not sources:
        raise OptionError("There is nothing to monitor: give at least one score table.")
    if output is not None:
        _check_can_overwrite(Path(output), [*sources, *to_table_sources(reference)])
    pooled_versions = tuple(sorted(set(to_list(preprocessing_version))))
    monitored_tables, reference_tables = parse_tables(
        read_tables(sources, "scores", encoding, score),
        read_tables(to_table_sources(reference), "reference", encoding, score),
        score,
        pooled_versions,
    )
    streams_by_scale: dict[_Scale, list[Stream]] = defaultdict(list)
    for stream in monitored_tables.streams:
        streams_by_scale[_Scale(stream.model, pooled_versions or stream.preprocessing_versions)].append(stream)
    references: dict[_Scale, Reference] = {}
    for model_ref, bundle in _select_models(monitored_tables, model).items():
        calibration = monitored_tables.find_calibration(model_ref, bundle)
        scales = [scale for scale in streams_by_scale if scale.model == model_ref]
        references |= _create_references(scales, monitored_tables, reference_tables, calibration, threshold)
    monitor_result = _evaluate_streams(monitored_tables, streams_by_scale, references)
    if output is not None:
        _write_results(Path(output), monitor_result, monitored_tables)
    return monitor_result


def format_title(result: UnitResult, monitor_result: MonitorResult) -> str:
    """Return the unit and software version of `result`, with what distinguishes it within `monitor_result`.

    That is its model if there are several, and its preprocessing versions if its model has several.
    """
    name, model = formatting.format_unit_name(result.verdict.unit, result.verdict.software_version), result.model
    qualifiers = []
    if len(monitor_result.models) > 1:
        is_name_ambiguous = sum(other.name == model.name for other in monitor_result.models) > 1
        qualifiers.append(f"{model.name} {model.model_hash[:8]}" if is_name_ambiguous else model.name)
    model_results = (other for other in monitor_result.results if other.model == model)
    model_versions = {version for other in model_results for version in other.preprocessing_versions}
    if result.preprocessing_versions and len(model_versions) > 1:
        qualifiers.append(format_preprocessing_versions(result.preprocessing_versions))
    return f"{name} ({', '.join(qualifiers)})" if qualifiers else name


def _select_models(monitored_tables: ParsedTables, requested_model: str | Path | None) -> dict[ModelRef, Bundle | None]:
    """Return the models to monitor, each with its bundle if `requested_model` resolves to one.

    Rows without a model hash are attributed to that bundle.
    """
    models = dict.fromkeys(stream.model for stream in monitored_tables.streams)
    if requested_model is None:
        return models
    if name_matches := [model for model in models if model.name == str(requested_model) and model.model_hash]:
        return dict.fromkeys(name_matches)
    bundle = find_bundle(requested_model)
    hash_matches = [model for model in models if model.has_weights_of(bundle.manifest) or not model.model_hash]
    if not hash_matches:
        raise DicomAiError(
            f"None of these scores is from the model {requested_model}, according to their model_hash column."
        )
    return dict.fromkeys(hash_matches, bundle)


def _create_references(
    scales: Sequence[_Scale],
    monitored_tables: ParsedTables,
    reference_tables: ParsedTables | None,
    calibration: OperatingPoint | None,
    threshold: float | None,
) -> dict[_Scale, Reference]:
    """Return the reference of each of one model's `scales`. `reference_tables` and `threshold` override `calibration`.

    `reference_tables` must have scores with the highest preprocessing version. An earlier version that they lack keeps
    the default reference, because its exams cannot be scored in that way again.
    """
    default_reference = Reference.from_calibration(calibration)
    threshold = default_reference.threshold if threshold is None else threshold
    references = dict.fromkeys(scales, default_reference)
    if reference_tables:
        model, latest_versions = max(scales, key=lambda scale: scale.preprocessing_versions)
        streams = _select_reference_streams(model, model in monitored_tables.models_with_settings, reference_tables)
        table_name = reference_tables.tables[0].name
        for scale in scales:
            versions = set(scale.preprocessing_versions)
            matches = [stream for stream in streams if not versions or versions >= set(stream.preprocessing_versions)]
            if matches:
                _check_one_preprocessing_version(matches, versions, table_name)
                references[scale] = _create_table_reference(matches, table_name)
            elif scale.preprocessing_versions == latest_versions:
                raise DicomAiError(
                    f"The reference {table_name} has {format_preprocessing_versions(_get_versions(streams))}, but the "
                    f"monitored scores have {format_preprocessing_versions(versions)}. Score the reference's exams "
                    "again or, to compare these versions, give `preprocessing_version` for each of them."
                )
    return {scale: replace(reference, threshold=threshold) for scale, reference in references.items()}


def _get_versions(streams: Sequence[Stream]) -> set[int]:
    return {version for stream in streams for version in stream.preprocessing_versions}


def _check_one_preprocessing_version(streams: Sequence[Stream], monitored_versions: set[int], table_name: str) -> None:
    """Raise if the reference `streams` have several versions, and `monitored_versions` does not select among them."""
    if not monitored_versions and len(versions := _get_versions(streams)) > 1:
        raise DicomAiError(
            f"The reference {table_name} has {format_preprocessing_versions(versions)}. Select one with "
            "`preprocessing_version`, or give that option for each version to pool them."
        )


def _select_reference_streams(model: ModelRef, has_settings_hash: bool, tables: ParsedTables) -> list[Stream]:
    """Return the streams in `tables` that `model` could have produced. Raise unless they are from exactly one model."""

    def is_same_model(other: ModelRef) -> bool:
        """Compare the most specific identifier that both models have."""
        if has_settings_hash and other in tables.models_with_settings:
            return model.model_hash == other.model_hash
        if model.weights_hash and other.weights_hash:
            return model.weights_hash == other.weights_hash
        return model.name == other.name or not model.name or not other.name

    streams = [stream for stream in tables.streams if is_same_model(stream.model)]
    table_name = tables.tables[0].name
    if not streams:
        raise DicomAiError(
            f"The reference {table_name} has no scores from the model {model.name} under the same settings, according "
            "to its model_hash column. Score the reference's exams with that model, or choose another `model`."
        )
    if len({stream.model for stream in streams}) > 1:
        raise DicomAiError(
            f"The reference {table_name} has scores from several models. Keep only the rows of the monitored model."
        )
    return streams


def _create_table_reference(streams: Sequence[Stream], table_name: str) -> Reference:
    samples = {}
    for signal in (Signal.SCORE, Signal.NOT_ANALYSED, *INPUT_SIGNALS):
        values = np.concatenate([stream.exams.get_measurements(signal) for stream in streams])
        sample = ReferenceSample.from_values(ReferenceSource.TABLE, values)
        if sample.exam_count >= MIN_EXAM_COUNT:
            samples[signal] = sample
    if Signal.SCORE not in samples:
        raise DicomAiError(
            f"The reference {table_name} has fewer than {MIN_EXAM_COUNT} scored exams. 1,000 or more are best."
        )
    if not samples[Signal.NOT_ANALYSED].values.any():
        del samples[Signal.NOT_ANALYSED]  # the rows without a score may have been filtered out of the table
    cancer_count = sum(int(stream.exams.has_known_cancer.sum()) for stream in streams)
    return Reference(samples, cancer_fraction=cancer_count / sum(len(stream.exams) for stream in streams))


def _evaluate_streams(
    monitored_tables: ParsedTables,
    streams_by_scale: Mapping[_Scale, Sequence[Stream]],
    references: Mapping[_Scale, Reference],
) -> MonitorResult:
    """Test and align the streams of the scales in `references`."""
    streams_by_unit: dict[tuple[_Scale, str], list[Stream]] = defaultdict(list)
    for scale in references:
        for stream in streams_by_scale[scale]:
            check_not_sorted_by_score(stream)
            streams_by_unit[scale, stream.unit].append(stream)

    results = []
    aligned_scores = np.full(len(monitored_tables.row_scores), np.nan)
    for (scale, unit), streams in sorted(streams_by_unit.items(), key=lambda item: _get_sort_key(*item[0])):
        reference = references[scale]
        verdicts = compute_unit_verdicts(unit, {stream.software_version: stream.exams for stream in streams}, reference)
        target, cancer_fraction = _select_alignment_target(reference, verdicts)
        for stream, verdict in zip(streams, verdicts, strict=True):
            alignments, errors = _align_periods(verdict, target, cancer_fraction)
            is_covered = ~np.isnan(verdict.exams.scores[stream.exam_index_by_row])
            for period, alignment in alignments.items():
                is_in_period = (period.start <= stream.exam_index_by_row) & (stream.exam_index_by_row < period.stop)
                row_indices = stream.row_indices[is_in_period & is_covered]
                aligned_scores[row_indices] = alignment.apply(monitored_tables.row_scores[row_indices])
            flagged_fraction = _compute_aligned_flagged_fraction(verdict, alignments.get(verdict.steady_periods[-1]))
            results.append(
                UnitResult(scale.model, stream.preprocessing_versions, verdict, flagged_fraction, tuple(errors))
            )
    notices = (notice for streams in streams_by_unit.values() for stream in streams for notice in stream.notices)
    models = list(dict.fromkeys(scale.model for scale in references))
    return MonitorResult(results, models, aligned_scores, tuple(dict.fromkeys(notices)))


def _get_sort_key(scale: _Scale, unit: str) -> tuple[str, str, str, str, tuple[int, ...]]:
    return scale.model.name, scale.model.model_hash, scale.model.weights_hash, unit, scale.preprocessing_versions


def _select_alignment_target(reference: Reference, verdicts: Sequence[UnitVerdict]) -> tuple[ReferenceSample, float]:
    """Return the scores to align with and their cancer fraction: the reference, or else the unit's first period."""
    if sample := reference.get_sample(Signal.SCORE):
        return sample, reference.cancer_fraction
    periods = [
        verdict.exams.select_subset(np.array(period)) for verdict in verdicts for period in verdict.steady_periods
    ]
    baseline = next((exams for exams in periods if len(exams) >= MIN_EXAM_COUNT), periods[0])
    sample = ReferenceSample.from_values(ReferenceSource.FIRST_EXAMS, baseline.scores)
    return sample, float(baseline.has_known_cancer.mean())


def _align_periods(
    verdict: UnitVerdict, target: ReferenceSample, cancer_fraction: float
) -> tuple[dict[range, Alignment], list[str]]:
    """Return a mapping for each steady period, and an error message for each period that has none.

    A single mapping across a shift would fit the exams on neither side of it.
    """
    alignments, errors = {}, []
    for period in verdict.steady_periods:
        exams = verdict.exams.select_subset(np.arange(period.start, period.stop))
        try:
            alignments[period] = fit_alignment(verdict.unit, verdict.software_version, exams, target, cancer_fraction)
        except AlignmentError as error:
            has_several_periods = len(verdict.steady_periods) > 1
            prefix = f"Exams {period.start + 1:,} to {period.stop:,} are not" if has_several_periods else "Not"
            errors.append(f"{prefix} aligned: {error}.")
    return alignments, errors


def _compute_aligned_flagged_fraction(verdict: UnitVerdict, alignment: Alignment | None) -> float:
    flagged = verdict.series.get(Signal.FLAGGED)
    if alignment is None or flagged is None or flagged.threshold is None:
        return math.nan
    scores = verdict.exams.scores[verdict.steady_periods[-1].start :]
    return float(np.mean(alignment.apply(scores[~np.isnan(scores)]) >= flagged.threshold))


def _check_can_overwrite(output_directory: Path, sources: Sequence[TableSource]) -> None:
    """Raise if an output file would replace an input, or a file that is not from an earlier run (an audit's report)."""
    input_paths = [source for source in sources if isinstance(source, str | os.PathLike)]
    for path in filter(Path.exists, (output_directory / name for name in (REPORT_FILE, UNITS_FILE, ALIGNED_FILE))):
        if not (output_directory / UNITS_FILE).exists() or any(map(path.samefile, input_paths)):
            raise DicomAiError(f"This would overwrite {path}. Choose another directory as the `output`.")


def _write_results(output_directory: Path, monitor_result: MonitorResult, monitored_tables: ParsedTables) -> None:
    report = _render_report(monitor_result)
    rows = [result.to_row() for result in monitor_result.results]
    write_csv(output_directory / UNITS_FILE, list(rows[0]), rows)  # first, because `_check_can_overwrite` looks for it
    write_atomic(output_directory / REPORT_FILE, report.encode(errors="replace"), shareable=True)
    aligned_cells = ["" if math.isnan(value) else f"{value:.9g}" for value in monitor_result.aligned.tolist()]
    write_columns(output_directory / ALIGNED_FILE, _concatenate_tables(monitored_tables) | {"aligned": aligned_cells})


def _render_report(monitor_result: MonitorResult) -> str:
    """Return the report as self-contained HTML, with shifted units first. It contains no patient data."""
    results = sorted(monitor_result.results, key=lambda result: _REPORT_ORDER.index(result.verdict.status))
    return formatting.TEMPLATES.get_template("report.html").render(
        results=results,
        shifted=[result for result in results if result.verdict.status is UnitStatus.SHIFTED],
        steady=[result for result in results if result.verdict.status is UnitStatus.STEADY],
        format_title=lambda result: format_title(result, monitor_result),
        notices=[notice for notice in monitor_result.notices if notice != RESEARCH_ONLY],
        today=date.today(),
        version=__version__,
        RESEARCH_ONLY=RESEARCH_ONLY,
        change_detection=change_detection,
        formatting=formatting,
    )


def _concatenate_tables(monitored_tables: ParsedTables) -> dict[str, Sequence[str]]:
    """Return the concatenated columns without `aligned`, adding a unit column if only file names identified units."""
    tables = monitored_tables.tables
    column_by_key: dict[str, str] = {}
    for table in tables:
        for column in table.columns:
            column_by_key.setdefault(normalize_name(column) if len(tables) > 1 else column, column)
    columns: dict[str, Sequence[str]] = {}
    for name in column_by_key.values():
        if normalize_name(name) != "aligned":
            cells = (
                table.columns[match] if (match := table.find_column(name)) else [""] * len(table) for table in tables
            )
            columns[name] = list(chain.from_iterable(cells))
    if len(tables) > 1 and not all(table.find_column(*names.UNIT) for table in tables):
        columns[column_by_key.get("unit", "unit")] = monitored_tables.row_units
    return columns
