import math
from datetime import datetime

import openpyxl
import pandas as pd
import pytest

from dicom_ai.errors import DicomAiError
from dicom_ai.tables import reading
from dicom_ai.tables.reading import read_sheets, read_table


def read_content(directory, content, name="table.csv"):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path)


@pytest.mark.parametrize(
    "text",
    [
        "id,side,score\n007,L,0.25\n8,R,0.5\n",
        "\ufeffid;side;score\r\n007;L;0,25\r\n8;R;0,5\r\n",
        "sep=;\nid;side;score\n007;L;0,25\n8;R;0,5",
        "id\tside\tscore\r007\tL\t25%\r8\tR\t50 %\r",
        'Scores, March\n\nid, side, score\n"007", L, .25\n\n,,\n8, R, 5e-1\n',
        "Export,,,\nMade by:,Radiology,,\n,,,\n,id,side,score\n,007,L,0.25\n,8,R,0.5\n",
        ',id,side,score\n0,="007",L,"0,25"\n1,\'8,R,"0,5"\n',
        "id,side,score,\n007,L,0.25,\nid,side,score,\n8,R,0.5\nTotal,,0.75\n",
        "id,side,score\n,-,(%)\n007,L,25%\n8,R,50%\n",
    ],
)
def test_read_table_returns_same_columns_for_common_layouts(tmp_path, text):
    table = read_content(tmp_path, text)
    assert list(table.columns) == ["id", "side", "score"]
    assert (table.columns["id"], table.columns["side"]) == (["007", "8"], ["L", "R"])
    assert table.parse_numbers("score") == [0.25, 0.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("id,name\n1,Zoë\n".encode("cp1252"), "not UTF-8 text. Save it as"),
        ("id,score\n1,2\n".encode("utf-16"), "not UTF-8 text. Save it as"),
        ("id,score\n1,0.5\n2,0,5\n3,0.1\n", "row 3 has more cells"),
        ("id,score,score\n1,2,3\n", "'score' twice"),
        ('id,score\n1,"0.5\n2,0.1\n', "row 2 is not valid CSV"),
        ("Title\n\nid,score\n1,0.5\n2,high\n", "row 5: score 'high' is not a number"),
        ("id,score\n1,inf\n", "'inf' is not a number"),
        ("id;score\n1;1,234\n", "decimal comma or a thousands separator"),
        ("id,points\n1,2\n", "no column score. Its columns are: id, points"),
        ("id,Score,SCORE\n1,2,3\n", "could both be score"),
    ],
)
def test_read_table_error_names_cause(tmp_path, content, message):
    with pytest.raises(DicomAiError, match=message):
        table = read_content(tmp_path, content)
        table.parse_numbers(table.require_column("score"))


def test_find_column_ignores_case_and_punctuation(tmp_path):
    table = read_content(tmp_path, "Patient ID,x\n1,NA\n")
    assert table.find_column("accession", "patient_id") == "Patient ID"
    assert table.find_column("accession") is None
    assert math.isnan(table.parse_numbers("x")[0])


def test_read_table_returns_displayed_workbook_values(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["Outcomes"], [], ["id", "date", "cancer"], [7, datetime(2024, 2, 1), True], ["008", None, 0.0]):
        workbook.active.append(row)
    workbook.active["A4"].number_format = "000"
    workbook.save(tmp_path / "labels.xlsx")
    table = read_table(tmp_path / "labels.xlsx")
    assert table.columns == {"id": ["007", "008"], "date": ["2024-02-01", ""], "cancer": ["True", "0"]}
    assert table.describe_row(1).endswith("labels.xlsx, row 5")


def test_read_table_raises_when_table_continues_on_another_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    for sheet in (workbook.active, workbook.create_sheet("2024")):
        sheet.append(["id", "cancer"])
    workbook.save(tmp_path / "labels.xlsx")
    with pytest.raises(DicomAiError, match="'Sheet' and '2024' have the same columns"):
        read_table(tmp_path / "labels.xlsx")


def test_read_table_raises_when_workbook_is_corrupt(tmp_path):
    with pytest.raises(DicomAiError, match="not a readable workbook"):
        read_content(tmp_path, "id,score\n", "labels.xlsx")


@pytest.mark.parametrize(("limit", "message"), [("MAX_BYTES", "holds over"), ("MAX_CELLS", "over 4 cells")])
def test_read_table_raises_when_size_limit_is_exceeded(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(reading, limit, 4)
    with pytest.raises(DicomAiError, match=message):
        read_content(tmp_path, "a,b\n" + "1,2\n" * 5)


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float64", "Float64"])
def test_read_sheets_preserves_float_digits_for_every_dtype(dtype):
    frame = pd.DataFrame({"score": [0.7, None, 1]}, dtype=dtype)
    assert read_sheets(frame).tables[0].columns["score"] == ["0.7", "", "1"]
