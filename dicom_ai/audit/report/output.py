"""The audit's output directory: report.html, audit.json, and the replacement of a previous audit's files."""

import hashlib
import json
import platform
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from dicom_ai import RESEARCH_ONLY, __version__
from dicom_ai.audit.data.cohort import MIN_PATIENTS
from dicom_ai.audit.data.leakage import has_training_patient_record
from dicom_ai.audit.data.strata import ALL
from dicom_ai.audit.report.figures import Chart
from dicom_ai.audit.report.text import create_report_environment, format_interval, format_threshold, summarise_results
from dicom_ai.audit.statistics.bootstrap import MAX_CLUSTERS
from dicom_ai.audit.statistics.comparisons import MEAN_OF_READERS
from dicom_ai.audit.statistics.pathways import ASSUME_RECALLED
from dicom_ai.audit.statistics.results import AuditResults
from dicom_ai.audit.statistics.subgroups import ALL_NON_CANCERS, CONTRAST_NON_CANCERS
from dicom_ai.errors import DicomAiError, OptionError
from dicom_ai.io.files import open_atomic
from dicom_ai.tables.reading import TableSource
from dicom_ai.tables.table import Table, decode_file_name

REPORT_FILE, RECORD_FILE, SUMMARY_FILE, FIGURES_DIRECTORY = "report.html", "audit.json", "summary.txt", "figures"
REVIEW_PAGE_FILE, REVIEW_EXAMS_FILE = "review.html", "exams.csv"

# The tables that belong to an audit whose audit.json has no "files" key.
_DEFAULT_TABLE_NAMES = (
    *("auc", "auc_details", "cohort", "comparisons", "published", "operating_points", "calibration"),
    *("readers", "reader_calls", "triage", "reader_triage"),
)

FORMAT_VERSION = 1
_JSON_KEYS = {"patients": "clients"}


def replace_audit(directory: Path, files: Mapping[str, bytes], input_files: Sequence[Path]) -> None:
    """Write `files` to their relative paths in `directory`, and delete the rest of the previous audit there.

    Raises DicomAiError if that would overwrite one of `input_files`, or any file that no audit wrote.
    """
    previous_files = [
        path for path in _list_previous_audit_files(directory) if not any(map(path.samefile, input_files))
    ]
    targets = {directory / name: content for name, content in files.items()}
    for target in targets:
        if target.exists() and target not in previous_files:
            raise DicomAiError(f"The audit would overwrite {target}. Choose another directory with `output`.")
    write_files_atomically(targets, shareable=True)
    for path in set(previous_files) - set(targets):
        path.unlink()


def write_files_atomically(files: Mapping[Path, bytes], *, shareable: bool) -> None:
    """Write all `files` to temporary names before renaming any. Unless `shareable`, only the owner can read them."""
    with ExitStack() as stack:
        for path, content in files.items():
            file = stack.enter_context(open_atomic(path, shareable=shareable))
            file.write(content)
            file.flush()


def validate_review_directory(directory: Path, output_directory: Path | None, input_files: Sequence[Path]) -> None:
    """Raise if the review `directory` is inside `output_directory`, or if the review would overwrite another file.

    A review contains ids and images, and `output_directory` is meant to be shared.
    """
    if output_directory is not None and directory.resolve().is_relative_to(output_directory.resolve()):
        raise OptionError(
            f"A review contains patient ids and images. Give `review` a directory outside `output`, not {directory}."
        )
    page, exams = directory / REVIEW_PAGE_FILE, directory / REVIEW_EXAMS_FILE
    if page.exists() != exams.exists() or (exams.exists() and any(map(exams.samefile, input_files))):
        existing_path = exams if exams.exists() else page
        raise DicomAiError(f"The review would overwrite {existing_path}. Choose another directory with `review`.")


def _list_previous_audit_files(directory: Path) -> list[Path]:
    try:
        record = json.loads((directory / RECORD_FILE).read_bytes())
    except FileNotFoundError, ValueError:
        return []
    if not isinstance(record, dict) or "flow" not in record:
        return []
    recorded_names = {
        RECORD_FILE,
        *record.get("files", [REPORT_FILE, *(f"{name}.csv" for name in _DEFAULT_TABLE_NAMES)]),
    }
    existing_paths = (*directory.iterdir(), *directory.glob(f"{FIGURES_DIRECTORY}/*"))
    return [path for path in existing_paths if path.relative_to(directory).as_posix() in recorded_names]


def render_report(results: AuditResults, record: Mapping[str, Any], charts: Mapping[str, Chart]) -> str:
    """Return the report of `results` as one HTML page with `charts` embedded. It contains no patient-level data."""
    values = {score.name: score.values for cases in results.cohort.cases for score in cases.scores}
    environment = create_report_environment()
    environment.filters |= {
        "score_title": results.titles.__getitem__,
        "threshold": lambda row: format_threshold(row.threshold, values[row.score]),
    }
    return environment.get_template("report.html").render(
        results=results,
        record=record,
        flow=results.cohort.flow,
        primary_cases=results.cohort.cases[0],
        summary=summarise_results(results),
        charts=charts,
        format_interval=format_interval,
        MIN_PATIENTS=MIN_PATIENTS,
        MAX_CLUSTERS=MAX_CLUSTERS,
        ALL=ALL,
        ALL_NON_CANCERS=ALL_NON_CANCERS,
        CONTRAST_NON_CANCERS=CONTRAST_NON_CANCERS,
        MEAN_OF_READERS=MEAN_OF_READERS,
        ASSUME_RECALLED=ASSUME_RECALLED,
    )


def build_record(results: AuditResults, scores: Sequence[TableSource], labels: Sequence[TableSource]) -> dict[str, Any]:
    """Return the content of audit.json, which has what is needed to reproduce `results` from `scores` and `labels`.

    File names are recorded without their directories, which may be named after people.
    """
    cohort = results.cohort
    models = dict.fromkeys(score.model for score in cohort.cases[0].scores if score.model)
    checked_models = [model for model, bundle in cohort.bundles.items() if has_training_patient_record(bundle)]
    label_inputs = list(map(_describe_input, labels))
    label_names = ", ".join(description["file"] for description in label_inputs) or None
    terms = [_describe_input(results.label_options.terms)] if results.label_options.terms else []
    files = {
        "labels": label_names,
        "terms": terms[0]["file"] if terms else None,
        "models": [Path(model).name for model in results.options.models],
        "details": [Path(name).name for name in results.label_options.details],
    }
    return {
        "format_version": FORMAT_VERSION,
        "notices": [RESEARCH_ONLY, *cohort.notices],
        "date": date.today().isoformat(),
        "inputs": [*map(_describe_input, scores), *label_inputs, *terms],
        "models": [
            {
                "name": model.name,
                "weights_hash": model.weights_hash,
                "hash": model.model_hash,
                "checked_for_seen_clients": model in checked_models,
                "preprocessing_versions": cohort.preprocessing_versions[model],
            }
            for model in models
        ],
        "options": asdict(results.options) | asdict(results.label_options) | files,
        "versions": {"dicom-ai": __version__, "python": platform.python_version()}
        | {name: version(name) for name in ("numpy", "scipy", "pandas")},
        "flow": {_JSON_KEYS.get(name, name): value for name, value in asdict(cohort.flow).items()},
    }


def _describe_input(source: TableSource) -> dict[str, str]:
    if isinstance(source, Table):
        source = pd.DataFrame(dict(source.columns))
    if isinstance(source, pd.DataFrame):
        return {"file": "a DataFrame", "sha256": hashlib.sha256(source.to_csv().encode()).hexdigest()}
    with Path(source).open("rb") as file:
        return {"file": decode_file_name(Path(source).name), "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
