import itertools
from contextlib import closing

import pytest
from playwright.sync_api import sync_playwright

from dicom_ai.phantom import make_study
from scp.settings import Tls
from tests.peers import find_program
from tests.scp.harness import create_certificates
from tests.scp.workflow.local_node import LocalNode

_seeds = itertools.count(100)


@pytest.fixture(scope="session")
def new_study():
    """A function that returns the four data sets of a unique study, with its keyword arguments as attributes."""

    def create_study(**attributes):
        datasets = list(make_study(next(_seeds)).datasets)
        for dataset in datasets:
            dataset.update(attributes)
        return datasets

    return create_study


@pytest.fixture(scope="session")
def tls_factory(tmp_path_factory):
    """A function that returns the TLS settings of "node" or "peer" (CA-signed), or of "stranger" (self-signed)."""
    directory = tmp_path_factory.mktemp("certificates")
    create_certificates(directory)
    return lambda name, trusted="ca": Tls(
        certificate=directory / f"{name}.pem", key=directory / f"{name}.key", trusted=directory / f"{trusted}.pem"
    )


@pytest.fixture
def local_node(tmp_path, tiny_model):
    """A database and the worker's code, without a running node."""
    with closing(LocalNode(tmp_path / "node", tiny_model)) as instance:
        yield instance


@pytest.fixture(scope="module")
def browser():
    chromium = find_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    with browser.new_page() as browser_page:
        yield browser_page
