import pytest

from dicom_ai.tables.cells import parse_age


@pytest.mark.parametrize(
    ("texts", "years"),
    [
        (("61", "61.9", "61,5", "061Y", "61 years", "6.1E+01", "732M"), 61),
        (("90+", "090Y+", ">89", ">=90"), 90),
        (("", "0", "999", "50-59", "<50", "withheld", "61 kg"), None),
    ],
)
def test_parse_age_returns_completed_years_or_none(texts, years):
    assert {parse_age(text) for text in texts} == {years}
