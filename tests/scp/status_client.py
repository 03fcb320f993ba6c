"""Helpers that use the status page as an administrator does, in a browser."""

import shlex

from prometheus_client.parser import text_string_to_metric_families
from pydicom.uid import DigitalMammographyXRayImageStorageForProcessing
from typer.testing import CliRunner

from scp.cli.app import app
from scp.status.server import get_access_key, read_page_url
from tests.scp.harness import request_page

FOR_PROCESSING_ATTRIBUTES = {
    "SOPClassUID": DigitalMammographyXRayImageStorageForProcessing,
    "PresentationIntentType": "FOR PROCESSING",
}


def get_keyed_path(node, path="/"):
    """Return `path` prefixed with the access key of `node`."""
    return f"/{get_access_key(node.settings.data_dir)}{path}"


def open_page(page, node, path="/"):
    page.goto(read_page_url(node.settings.data_dir) + path.removeprefix("/"))
    return page


def submit_search(page, node, identifier):
    open_page(page, node, "/refusals").get_by_role("searchbox").fill(identifier)
    with page.expect_navigation():
        page.get_by_role("button", name="Find").click()
    return page


def read_text(page, selector):
    """Expand all collapsed sections of `page`, and return the text of `selector` with normalised whitespace."""
    for collapsed_summary in page.locator("details:not([open]) summary").element_handles():
        collapsed_summary.click()
    return " ".join(page.inner_text(selector).split())


def get_suggested_commands(page, subcommand):
    """Return the commands in the remediation steps on `page` that run `subcommand`."""
    return [line for line in page.locator(".remediation code").all_text_contents() if line.split()[1] == subcommand]


def run_command_line(command_line):
    """Run `command_line` with shell quoting, in which an unquoted # starts a comment, and return its output."""
    program, *arguments = shlex.split(command_line, comments=True)
    result = CliRunner().invoke(app, arguments)
    assert (program, result.exit_code) == ("dicom-ai-scp", 0), (result.output, result.exception)
    return result.output


def scrape_metrics(node):
    """Return the metric values of `node`, by name and label values."""
    families = text_string_to_metric_families(request_page(node.status_port, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name.removeprefix("dicom_ai_"), *sample.labels.values()): sample.value for sample in samples}
