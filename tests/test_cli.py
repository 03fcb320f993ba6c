"""Behaviour that `dicom-ai` and `dicom-ai-scp` share."""

import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from dicom_ai.cli.app import app as dicom_ai_app
from dicom_ai.cli.common import print_table
from scp.cli.app import app as scp_app
from tests.commands import run_dicom_ai

SAMPLE_STUDY = Path(__file__).parents[1] / "sample_studies" / "normal"


@pytest.mark.parametrize(
    ("app", "group"), [(scp_app, ""), *((dicom_ai_app, group) for group in ("", "models", "cohort", "phantom"))]
)
def test_help_lists_commands_without_truncating_summaries(app, group):
    listing = CliRunner().invoke(app, [*group.split(), "-h"], terminal_width=78).output.partition("Commands:")[2]
    assert listing
    assert re.findall(r".*\.\.\.", listing) == []


def test_print_table_does_not_wrap_long_rows(capsys):
    print_table(["name", "note"], [["local-nyu2-retrained", "word " * 40 + "end"]])
    assert capsys.readouterr().out.splitlines()[1] == "local-nyu2-retrained  " + "word " * 40 + "end"


def test_command_names_path_when_output_is_unwritable(capsys, tmp_path):
    (tmp_path / "file").touch()
    output = tmp_path / "file" / "scores.csv"
    result = run_dicom_ai(capsys, "score", SAMPLE_STUDY, "--model", "phantom", "--output", output)
    assert result.code == 1
    assert result.text.endswith(f"Error: Cannot use {output}: Not a directory.\n")


def test_score_rejects_output_with_workbook_suffix(capsys, tmp_path):
    result = run_dicom_ai(capsys, "score", SAMPLE_STUDY, "--model", "phantom", "--output", tmp_path / "scores.XLSX")
    assert result.code == 2
    assert "End the name in .csv" in result.text
    assert not (tmp_path / "scores.XLSX").exists()


def test_audit_exits_with_usage_error_when_sensitivity_is_a_percentage(capsys, tmp_path):
    (tmp_path / "scores.csv").touch()
    assert run_dicom_ai(capsys, "audit", tmp_path / "scores.csv", "--output", tmp_path, "--sensitivity", 90).code == 2
