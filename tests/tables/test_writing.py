import math
import random

import pytest

from dicom_ai.tables.reading import read_table
from dicom_ai.tables.writing import write_columns, write_csv


def test_write_csv_escapes_formulas_and_round_trips(tmp_path):
    generator = random.Random(0)
    texts = ["".join(generator.choices("=+-@'\",;a1\n", k=generator.randint(1, 6))).strip() for _ in range(2000)]
    texts += ['="007"', "'007"]
    path = tmp_path / "out.csv"
    write_csv(path, ["n", "text"], ({"n": -index, "text": text} for index, text in enumerate(texts)))
    assert read_table(path).columns["text"] == texts
    write_csv(path, ["a", "b", "c", "d"], [{"a": "=1+1", "b": -0.5, "c": math.nan}])
    assert path.read_text() == "a,b,c,d\n'=1+1,-0.5,,\n"


def test_write_csv_keeps_old_file_when_write_fails(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_csv(path, ["a"], ({"a": 1 / divisor} for divisor in (1, 0)))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_write_columns_round_trips_across_blocks(tmp_path):
    special_texts = ["=1+1", "'007", 'a "b", c', "two\nlines", "-0.5", "-x", "", "2025-01-02"]
    columns = {"id": [str(index) for index in range(1200)], "text": special_texts * 150, "last": [""] * 1199 + ["1.5"]}
    write_columns(tmp_path / "table.csv", columns)
    assert read_table(tmp_path / "table.csv").columns == columns
    assert "\n4,-0.5,\n5,'-x,\n" in (tmp_path / "table.csv").read_text()
