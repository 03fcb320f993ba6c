"""Fits the quantile mapping of a unit's scores to a reference, and stores or removes it in a model's bundle."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dicom_ai.errors import DicomAiError
from dicom_ai.labels.options import LabelOptions
from dicom_ai.models.alignment import Alignment
from dicom_ai.models.bundle import Bundle, find_bundle, update_manifest
from dicom_ai.models.manifest import Manifest, OperatingPoint
from dicom_ai.models.preprocessing_version import format_preprocessing_versions
from dicom_ai.monitor.change_detection import compute_wilson_interval, find_steady_periods
from dicom_ai.monitor.exams import Exams, Reference, ReferenceSample, Signal
from dicom_ai.monitor.formatting import format_unit_name
from dicom_ai.monitor.tables import Stream, check_not_sorted_by_score, parse_tables, read_cancer_labels
from dicom_ai.plurals import pluralize
from dicom_ai.tables import names
from dicom_ai.tables.reading import TableSource
from dicom_ai.tables.table import Table

# With this many exams, 95% of mappings restore a flagged fraction of 10% to within about 3 percentage points.
MIN_ALIGNMENT_EXAM_COUNT = 300
SCREENING_CANCER_FRACTION = 0.01  # assumed for exams without labels
ENRICHMENT_MARGIN = 0.05  # by which the cancer fraction of one set must exceed that of the other


class AlignmentError(DicomAiError):
    """The exams would give an invalid mapping. The message is a clause that follows "Not aligned: "."""


@dataclass(frozen=True)
class StoredAlignment:
    """A new mapping, and the fraction of the exams it was fitted to that the threshold flags without and with it."""

    alignment: Alignment
    manifest: Manifest
    raw_flagged_fraction: float
    aligned_flagged_fraction: float
    preprocessing_versions: tuple[int, ...]  # of those exams


def fit_alignment(
    unit: str, software_version: str, exams: Exams, reference: ReferenceSample, reference_cancer_fraction: float
) -> Alignment:
    """Return the mapping of the scores of `exams`, from `unit` and `software_version`, to `reference`.

    Raises:
        AlignmentError: If either set is too small, or is enriched with cancers relative to the other, according
            to the known labels of `exams` and to `reference_cancer_fraction`.
    """
    scores = exams.scores[~np.isnan(exams.scores)]
    if len(scores) < MIN_ALIGNMENT_EXAM_COUNT:
        subject = pluralize(len(scores), "scored exam is", "scored exams are")
        raise AlignmentError(f"{subject} too few, as a map needs {MIN_ALIGNMENT_EXAM_COUNT}")
    if reference.exam_count < MIN_ALIGNMENT_EXAM_COUNT:
        subject = pluralize(reference.exam_count, "exam is", "exams are")
        raise AlignmentError(f"the reference's {subject} too few, as a map needs {MIN_ALIGNMENT_EXAM_COUNT}")
    cancer_fraction = float(exams.has_known_cancer.mean())
    if _is_enriched(cancer_fraction, len(exams), reference_cancer_fraction):
        raise AlignmentError(
            f"these exams are enriched with cancers ({cancer_fraction:.0%}), so the map would lower every score and "
            "hide cancers. Use consecutive screening exams"
        )
    if _is_enriched(reference_cancer_fraction, reference.exam_count, cancer_fraction):
        raise AlignmentError(
            f"the reference is enriched with cancers ({reference_cancer_fraction:.0%}), so the map would raise every "
            "score. Use consecutive screening exams"
        )
    return Alignment.fit(unit, software_version, scores, reference.values)


def store_alignment(
    model: str | Path,
    tables: Sequence[Table],
    unit: str | None,
    software_version: str | None,
    labels: Sequence[TableSource],
    label_options: LabelOptions,
    pooled_versions: Collection[int] = (),
) -> StoredAlignment:
    """Align `unit` with the calibration of `model`, replacing any earlier mapping, and return the new one.

    The mapping is fitted to the exams in `tables` since the last shift. `software_version` defaults to the unit's
    latest. `labels`, read with `label_options`, are used only to reject a cohort that is enriched with cancers.
    The exams are those with the unit's highest preprocessing version, or with any of `pooled_versions` if it is given.
    """
    bundle = find_bundle(model)
    point = _require_operating_point(bundle)
    for table in tables:
        if not table.find_column(*names.UNIT) or not table.find_column("model_hash"):
            raise DicomAiError(
                f"{table.name} lacks the unit column or the model_hash column. "
                "Use a table from 'dicom-ai score' or 'dicom-ai-scp export'."
            )
    parsed_tables, _ = parse_tables(tables, pooled_versions=pooled_versions)
    streams = [stream for stream in parsed_tables.streams if stream.model.has_weights_of(bundle.manifest)]
    if not streams:
        raise DicomAiError(f"None of these scores is from the model {model}, according to their model_hash column.")
    streams = [stream for stream in streams if parsed_tables.find_calibration(stream.model, bundle)]
    if not streams:
        raise DicomAiError(f"These scores were computed with other device settings than the calibration of {model}.")

    *omitted_streams, stream = _select_streams(streams, unit, software_version)
    check_not_sorted_by_score(stream)
    reference = Reference.from_calibration(point)
    exams = stream.exams.mask_uncovered_scores(reference)
    if labels:
        exams = replace(exams, has_known_cancer=read_cancer_labels(labels, label_options, parsed_tables, stream))
    last_period = find_steady_periods(exams.scores)[-1]
    exams = exams.select_subset(np.array(last_period))
    try:
        alignment = fit_alignment(
            stream.unit, stream.software_version, exams, reference.samples[Signal.SCORE], reference.cancer_fraction
        )
    except AlignmentError as error:
        scope = f" on the exams since its scores shifted at exam {last_period.start + 1:,}" if last_period.start else ""
        unit_name = format_unit_name(stream.unit, stream.software_version)
        message = f"{unit_name} cannot be aligned{scope}: {error}."
        omitted_versions = {version for other in omitted_streams for version in other.preprocessing_versions}
        if omitted_versions := omitted_versions.difference(stream.preprocessing_versions):
            message += (
                f" Only the exams with {format_preprocessing_versions(stream.preprocessing_versions)} were used. To "
                f"add those with {format_preprocessing_versions(omitted_versions)}, score them again, or give "
                "`preprocessing_version` for each version."
            )
        raise DicomAiError(message) from None
    previous_alignment = point.get_alignment(stream.unit, stream.software_version)
    other_alignments = [stored for stored in point.alignments if stored is not previous_alignment]
    manifest = _write_alignments(bundle, point, [*other_alignments, alignment]).manifest
    scores = exams.scores[~np.isnan(exams.scores)]
    raw, aligned = (float(np.mean(values >= point.threshold)) for values in (scores, alignment.apply(scores)))
    return StoredAlignment(alignment, manifest, raw, aligned, stream.preprocessing_versions)


def remove_alignments(model: str | Path, unit: str, software_version: str | None = None) -> list[Alignment]:
    """Remove the mappings of `unit` from `model`, or only that of `software_version`, and return the removed ones."""
    bundle = find_bundle(model)
    point = _require_operating_point(bundle)
    matches = [
        alignment
        for alignment in point.alignments
        if alignment.unit == unit and software_version in (None, alignment.software_version)
    ]
    if not matches:
        available = "; ".join(format_unit_name(stored.unit, stored.software_version) for stored in point.alignments)
        raise DicomAiError(
            f"The model {bundle.manifest.name} has no alignment for {format_unit_name(unit, software_version or '')}. "
            f"It has: {available or 'none'}."
        )
    _write_alignments(bundle, point, [alignment for alignment in point.alignments if alignment not in matches])
    return matches


def _is_enriched(cancer_fraction: float, exam_count: int, other_cancer_fraction: float) -> bool:
    lower_bound, _ = compute_wilson_interval(cancer_fraction, exam_count, standard_errors=2)
    return lower_bound > max(other_cancer_fraction, SCREENING_CANCER_FRACTION) + ENRICHMENT_MARGIN


def _require_operating_point(bundle: Bundle) -> OperatingPoint:
    if bundle.manifest.operating_point is None:
        raise DicomAiError(
            f"The model {bundle.manifest.name} has no threshold, which an alignment requires. "
            "Set one first with 'dicom-ai models calibrate'."
        )
    return bundle.manifest.operating_point


def _select_streams(streams: Sequence[Stream], unit: str | None, software_version: str | None) -> list[Stream]:
    """Return the streams of the most recent matching software version, in order of preprocessing version.

    The matching streams must all belong to one unit. None matches any `unit` or `software_version`.
    """
    matches = [
        stream
        for stream in streams
        if unit in (None, stream.unit) and software_version in (None, stream.software_version)
    ]
    if len({stream.unit for stream in matches}) != 1:
        available = "; ".join(
            dict.fromkeys(format_unit_name(stream.unit, stream.software_version) for stream in streams)
        )
        raise DicomAiError(f"Choose one `unit` of those in these scores: {available}.")
    matches.sort(key=lambda stream: (stream.exams.days[-1], stream.row_indices[-1]))
    return sorted(
        (stream for stream in matches if stream.software_version == matches[-1].software_version),
        key=lambda stream: stream.preprocessing_versions,
    )


def _write_alignments(bundle: Bundle, point: OperatingPoint, alignments: Sequence[Alignment]) -> Bundle:
    point = point.model_copy(update={"alignments": tuple(alignments)})
    return update_manifest(bundle, bundle.manifest.model_copy(update={"operating_point": point}))
