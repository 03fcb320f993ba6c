import pytest

from reports.build import build_results
from reports.settings import ResultKind
from tests.reports.analyses import ANALYSED_AT, CALIBRATED_MODEL, analyse_phantom


@pytest.fixture(scope="session")
def analysis():
    """An analysis of a left cancer and a right benign mass, by a model with an operating point."""
    return analyse_phantom(CALIBRATED_MODEL)


@pytest.fixture(scope="session")
def results(analysis):
    return build_results(analysis, list(ResultKind), analysed_at=ANALYSED_AT)
