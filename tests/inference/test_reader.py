from pathlib import Path

import pandas as pd
import pytest

from dicom_ai import DicomAiError, Side, score
from dicom_ai.inference.reader import read_score_tables
from dicom_ai.inference.writer import check_replaceable
from dicom_ai.models.manifest import ModelRef
from dicom_ai.phantom import make_study
from dicom_ai.tables.reading import read_sheets, read_table
from tests.inference.tissue_model import install_tissue_model

FORMATS = Path(__file__).parents[1] / "formats"
OLD_SCORES, NEW_SCORES = (FORMATS / name / "scores.csv" for name in ("scores-1", "scores-2"))


def read_frame(data):
    (table,) = read_score_tables(read_sheets(pd.DataFrame(data)).tables)
    return table


def test_release_0_1_rows_have_weights_hash_as_both_hashes():
    (table,) = read_score_tables([read_table(OLD_SCORES)])
    weights_hash = read_table(OLD_SCORES).columns["model_hash"][0]
    assert set(table.models) == {ModelRef("local", weights_hash, weights_hash)} and not table.has_settings_hash


def test_release_0_1_rows_take_model_hash_of_later_rows_with_same_weights():
    old_table, new_table = read_score_tables(map(read_table, (OLD_SCORES, NEW_SCORES)))
    (model,) = {*old_table.models, *new_table.models}
    assert model.model_hash != model.weights_hash and old_table.has_settings_hash


@pytest.mark.parametrize("path", [OLD_SCORES, NEW_SCORES])
def test_check_replaceable_accepts_tables_of_earlier_releases(path):
    check_replaceable(path)


def test_native_table_offers_only_malignancy_columns_and_rows(monkeypatch, tmp_path):
    install_tissue_model(monkeypatch, tmp_path)
    table = read_frame(score(make_study(0).datasets, ["phantom", "tissue"]))
    assert [(columns.name, columns.finding) for columns in table.find_score_columns()] == [
        ("malignant", "malignant"),
        ("benign", "benign"),
        ("aligned", "malignant"),
    ]
    assert [model.name for model in table.select_malignancy_models().models] == ["phantom"]
    with pytest.raises(DicomAiError, match="only its malignant columns"):
        table.find_score_columns(["coverage"])


def test_foreign_table_gives_conventional_score_and_defaults():
    table = read_frame({"left_probability": [0.1, 0.8], "right_probability": [0.3, None], "malignant": [0, 1]})
    (columns,) = table.find_score_columns()
    assert columns.by_side == {Side.LEFT: "left_probability", Side.RIGHT: "right_probability"}
    assert table.read_row_scores(columns).tolist() == [0.3, 0.8]
    assert (table.models, table.read_units("clinic")) == ([ModelRef()] * 2, ["clinic"] * 2)
    assert not table.is_native and not table.one_image_mask.any() and not table.find_score_columns(["other"])
