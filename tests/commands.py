"""Runs `dicom-ai` in the test process and captures its output."""

import sys
from dataclasses import dataclass

import pytest

from dicom_ai.cli.app import main


@dataclass(frozen=True)
class CommandResult:
    code: int  # the exit code
    text: str  # standard output and standard error


def run_dicom_ai(capsys, *arguments):
    """Run `dicom-ai` with `arguments` and return its exit code and output."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(sys, "argv", ["dicom-ai", *map(str, arguments)])
        main()
    return CommandResult(exit_info.value.code or 0, "".join(capsys.readouterr()))
