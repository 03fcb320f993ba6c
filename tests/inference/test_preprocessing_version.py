"""The column `preprocessing_version`: how it is written, read and inferred for the rows of earlier releases."""

from pathlib import Path

import pandas as pd
import pytest

from dicom_ai import DicomAiError, score
from dicom_ai.inference.reader import NO_PREPROCESSING_VERSION, read_score_tables
from dicom_ai.inference.writer import check_replaceable
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION
from dicom_ai.phantom import make_study
from dicom_ai.tables.reading import read_sheets, read_table

FORMATS = Path(__file__).parents[1] / "formats"
SCORE_SAMPLES = [FORMATS / f"scores-{version}" / "scores.csv" for version in (1, 2, 3)]


def read_versions(path):
    (table,) = read_score_tables([read_table(path)])
    return table.preprocessing_versions


def test_score_records_version_and_retains_model_hash_of_release_0_2():
    (row,) = score(make_study(0).datasets, "phantom")
    assert row["preprocessing_version"] == PREPROCESSING_VERSION
    assert row["model_hash"] == "87cce9c41e9435dd3c3930409289f05ca26a556d7c57938350fe5e14f90bcdf6"


@pytest.mark.parametrize(
    ("sample", "expected_versions"),
    [
        ("scores-1/scores.csv", [1] * 4),
        ("scores-2/scores.csv", [2] * 7),
        ("scores-2/export.csv", [1] * 5 + [2] * 6),
        ("scores-3/scores.csv", [3]),
        ("scores-3/export.csv", [2] * 4 + [3] * 2),
    ],
)
def test_reader_returns_version_of_each_stored_row(sample, expected_versions):
    assert read_versions(FORMATS / sample) == expected_versions


def test_versions_are_retained_when_pandas_concatenates_tables_of_three_releases(tmp_path):
    pd.concat(map(pd.read_csv, SCORE_SAMPLES)).to_csv(tmp_path / "all.csv", index=False, na_rep="NA")
    assert read_table(tmp_path / "all.csv").columns["preprocessing_version"][-1] == "3.0"
    assert read_versions(tmp_path / "all.csv") == [1] * 4 + [2] * 7 + [3]


def test_check_replaceable_accepts_table_with_version():
    check_replaceable(SCORE_SAMPLES[-1])


@pytest.mark.parametrize("cell", ["new", "2.5", "0", "-1", "1" * 30])
def test_reader_names_invalid_version(cell, tmp_path):
    pd.read_csv(SCORE_SAMPLES[-1]).assign(preprocessing_version=cell).to_csv(tmp_path / "scores.csv", index=False)
    with pytest.raises(DicomAiError, match=f"preprocessing_version '{cell}' is not an integer"):
        read_versions(tmp_path / "scores.csv")


def test_reader_ignores_version_column_of_another_program():
    frame = pd.DataFrame({"score": [0.1], "preprocessing_version": ["2024b"]})
    (table,) = read_score_tables(read_sheets(frame).tables)
    assert table.preprocessing_versions == [NO_PREPROCESSING_VERSION]
