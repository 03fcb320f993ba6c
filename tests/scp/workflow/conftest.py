from contextlib import closing

import pytest

from tests.scp.workflow.driver import WorkflowDriver


@pytest.fixture
def driver(tmp_path):
    """The workflow steps on an empty database, without a worker."""
    (tmp_path / "node").mkdir()
    with closing(WorkflowDriver(tmp_path / "node")) as instance:
        yield instance
