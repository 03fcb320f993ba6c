"""Selection of the preprocessing versions whose scores an audit or a calibration may pool."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from dicom_ai.errors import DicomAiError
from dicom_ai.inference.reader import ScoreTable, validate_preprocessing_versions
from dicom_ai.models.manifest import ModelRef
from dicom_ai.models.preprocessing_version import format_preprocessing_versions
from dicom_ai.plurals import pluralize


def count_rows_by_version(tables: Iterable[ScoreTable]) -> dict[ModelRef, Counter[int]]:
    """Return the row count of each preprocessing version, for each model in `tables` that has a model hash."""
    row_counts: defaultdict[ModelRef, Counter[int]] = defaultdict(Counter)
    for table in tables:
        for model, version in zip(table.models, table.preprocessing_versions, strict=True):
            if model.model_hash:
                row_counts[model][version] += 1
    return dict(row_counts)


def select_preprocessing_versions(
    tables: Sequence[ScoreTable], versions: Collection[int]
) -> tuple[list[ScoreTable], list[str]]:
    """Return `tables` restricted to the preprocessing `versions`, and warnings about the pooled and omitted rows.

    Raises:
        DicomAiError: `versions` is empty and a model has several versions, or one of `versions` has no row.
    """
    validate_preprocessing_versions(tables, versions)
    warnings = []
    for model, row_counts in count_rows_by_version(tables).items():
        subject = f"scores of {model.name or model.model_hash[:8]}"
        if not versions and len(row_counts) > 1:
            raise DicomAiError(
                f"The {subject} have {_describe_row_counts(row_counts, row_counts)}, which can give one exam different "
                "scores. Score the older studies again, or select a version with `preprocessing_version`. To pool "
                "versions, give that option for each of them."
            )
        if len(pooled_versions := row_counts.keys() & versions) > 1:
            warnings.append(f"The {subject} pool {_describe_row_counts(row_counts, pooled_versions)}.")
        if versions and (omitted_versions := row_counts.keys() - versions):
            warnings.append(f"Not used: the {subject} with {_describe_row_counts(row_counts, omitted_versions)}.")
    if not versions:
        return list(tables), warnings
    row_indices = (np.flatnonzero(table.match_preprocessing_versions(versions)).tolist() for table in tables)
    return list(map(ScoreTable.select_rows, tables, row_indices, strict=True)), warnings


def _describe_row_counts(row_counts: Counter[int], versions: Collection[int]) -> str:
    counts_text = ", ".join(pluralize(row_counts[version], "row") for version in sorted(versions))
    return f"{format_preprocessing_versions(versions)} ({counts_text})"
