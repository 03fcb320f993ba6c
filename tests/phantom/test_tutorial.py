"""Runs every command of docs/tutorial.md, on fewer exams."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread

from dicom_ai.inference import score
from dicom_ai.tables.reading import read_table
from tests.commands import run_dicom_ai
from tests.peers import find_free_port, wait_until
from tests.scp.harness import COMMAND, run_node_process

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def read_column(table_path, name):
    table = read_table(Path(table_path))
    return dict(zip(table.columns["study_instance_uid"], table.parse_numbers(name), strict=True))


def compute_mean_squared_error(scores_path):
    """Return the mean squared error of the breast scores at `scores_path`. There are too few exams for an AUC."""
    errors = []
    for name in ("left_malignant", "right_malignant"):
        truth = read_column("cohort/exams.csv", name)
        errors += [(value - truth[study]) ** 2 for study, value in read_column(scores_path, name).items()]
    return np.mean(errors)


def test_tutorial_commands_succeed_and_node_serves_retrained_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    port, text = find_free_port(), TUTORIAL.read_text(encoding="utf-8")
    for original, replacement in {
        "--exams 100": "--exams 10",
        "--exams 500": "--exams 80",
        ":11112": f":{port}",
    }.items():
        assert original in text
        text = text.replace(original, replacement)
    *commands, serve, send, export = (shlex.split(line)[1:] for line in re.findall(r"^    dicom-ai.*", text, re.M))

    for arguments in commands:
        outcome = run_dicom_ai(capsys, *arguments)
        assert outcome.code == 0, outcome.text
    for retrained in ("site-head.csv", "site-full.csv"):
        assert compute_mean_squared_error(retrained) < compute_mean_squared_error("phantom.csv")
    assert Path("audit/report.html").is_file()

    Path("quick.toml").write_text("quiet_s = 0.2\nlimits.free_disk_mb = 0")
    with run_node_process(Path("log"), *serve[1:], "--port", port, "--status-port", 0, "--settings", "quick.toml"):
        subprocess.run([*COMMAND, *send], check=True)
        wait_until(lambda: len(list(Path("results").rglob("*.dcm"))) == 6)
        subprocess.run([*COMMAND, *export], check=True)
    for path in Path("results").rglob("*.dcm"):
        assert dcmread(path).ContributingEquipmentSequence[0].ManufacturerModelName == "site-head"
    (expected,) = score(send[1], "site-head")
    assert read_table(Path("served.csv")).parse_numbers("malignant") == [pytest.approx(expected["malignant"], abs=1e-5)]
