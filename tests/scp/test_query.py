from datetime import date

import pytest

from dicom_ai.errors import DicomAiError
from scp.network.query import build_date_queries, read_accession_queries


@pytest.mark.parametrize(
    "text", ["007\nA12\n007\n", "Accession No.\r\n007\r\n\r\nA12", "Recalls\n\nname;ACCESSION NUMBER\na;007\nb;\nc;A12"]
)
def test_read_accession_queries_accepts_lists_and_tables(tmp_path, text):
    (tmp_path / "list.csv").write_text(text)
    assert read_accession_queries(tmp_path / "list.csv") == [{"AccessionNumber": "007"}, {"AccessionNumber": "A12"}]


@pytest.mark.parametrize(("text", "message"), [("accession\n12*", "cannot be"), ("id,name\n1,a", "no column")])
def test_read_accession_queries_rejects_wildcards_and_a_missing_column(tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(DicomAiError, match=message):
        read_accession_queries(tmp_path / "list.csv")


def test_build_date_queries_returns_one_query_per_day():
    queries = build_date_queries(date(2020, 2, 28), date(2020, 3, 1), "MG")
    assert [query["StudyDate"] for query in queries] == ["20200228", "20200229", "20200301"]
    with pytest.raises(DicomAiError, match="before it begins"):
        build_date_queries(date(2020, 2, 2), date(2020, 2, 1), "MG")
