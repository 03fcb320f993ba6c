import csv
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from typer.testing import CliRunner

from dicom_ai.cli.app import app


@dataclass
class AuditOutput:
    """The output directory and the console output of one `dicom-ai audit`."""

    directory: Path
    console_output: str

    def read_rows(self, name, **filters):
        with (self.directory / name).open(encoding="utf-8") as file:
            return [row for row in csv.DictReader(file) if filters.items() <= row.items()]

    def read_numbers(self, name, columns, **filters):
        """Return the space-separated `columns` of the only row of the CSV file `name` that matches `filters`."""
        (row,) = self.read_rows(name, **filters)
        return [float(row[column] or "nan") for column in columns.split()]

    @property
    def flow(self):
        return json.loads((self.directory / "audit.json").read_text())["flow"]

    @property
    def report(self):
        return " ".join((self.directory / "report.html").read_text(encoding="utf-8").split())


@pytest.fixture
def cli_runner():
    def run_command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run_command


@pytest.fixture
def audit_runner(cli_runner, tmp_path):
    def run_audit_command(*arguments, resamples=200):
        directory = tmp_path / "audit"
        return AuditOutput(directory, cli_runner("audit", *arguments, "--output", directory, "--resamples", resamples))

    return run_audit_command


@pytest.fixture
def table_writer(tmp_path):
    """A function that writes a CSV file from text in which " / " separates the rows."""

    def write_table(text, name="scores.csv"):
        (tmp_path / name).write_text(text.replace(" / ", "\n"), encoding="utf-8")
        return tmp_path / name

    return write_table
