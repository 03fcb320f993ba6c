"""Tests of file permissions, write failures, non-UTF-8 paths, Ctrl-C and concurrent runs of the commands."""

import os
import resource
import signal
import stat
import subprocess
import sys

import pytest

from dicom_ai.inference.writer import lock_score_table
from dicom_ai.io.files import write_atomic
from dicom_ai.phantom import make_study
from dicom_ai.tables.reading import read_table
from tests.commands import run_dicom_ai

COMMAND = [sys.executable, "-c", "from dicom_ai.cli.start import main; main()"]
NODE_COMMAND = [sys.executable, "-c", "from scp.cli.start import main; main()"]


@pytest.fixture
def images(tmp_path):
    make_study(0).save(tmp_path / "images")
    return tmp_path / "images"


def get_permissions(path):
    return stat.S_IMODE(path.stat().st_mode)


def run_with_file_size_limit(*command):
    """Run `command` with a 100-byte file size limit, which simulates a full disk."""

    def set_file_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    return subprocess.run(command, preexec_fn=set_file_size_limit, capture_output=True, text=True)


def test_output_is_owner_only_by_default_and_retains_changed_permissions(images, tmp_path, capsys):
    command = ["score", images, "--model", "phantom", "--output", output := tmp_path / "scores.csv"]
    run_dicom_ai(capsys, *command)
    assert get_permissions(output) == 0o600
    output.chmod(0o640)
    run_dicom_ai(capsys, *command)
    assert get_permissions(output) == 0o640
    write_atomic(shareable_path := tmp_path / "figure.svg", b"", shareable=True)
    shareable_path.chmod(0o600)
    write_atomic(shareable_path, b"again", shareable=True)
    assert get_permissions(shareable_path) == 0o600


def test_score_fails_when_another_run_locks_the_output(images, tmp_path, capsys):
    command = ["score", images, "--model", "phantom", "--output", tmp_path / "scores.csv"]
    with lock_score_table(tmp_path / "scores.csv"):
        assert "Another run is writing" in run_dicom_ai(capsys, *command).text
    assert run_dicom_ai(capsys, *command).code == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "scores.csv"]


def test_score_names_the_output_and_preserves_it_when_disk_is_full(images, tmp_path, capsys):
    command = ["score", images, "--model", "phantom", "--output", output := tmp_path / "scores.csv"]
    run_dicom_ai(capsys, *command)
    original_bytes = output.read_bytes()
    process = run_with_file_size_limit(*COMMAND, *command)
    assert process.returncode == 1 and f"Cannot use {output}" in process.stderr and "Traceback" not in process.stderr
    assert output.read_bytes() == original_bytes


def test_init_leaves_no_partial_settings_file_when_disk_is_full(tmp_path):
    process = run_with_file_size_limit(*NODE_COMMAND, "init", "--settings", path := tmp_path / "settings.toml")
    assert process.returncode == 1 and f"Cannot use {path}" in process.stderr
    assert not path.exists()


def test_phantom_cohort_names_the_output_when_disk_is_full(tmp_path):
    process = run_with_file_size_limit(*COMMAND, "phantom", "cohort", "--exams", "2", "--output", tmp_path / "site")
    assert process.returncode == 1
    assert f"Cannot use {tmp_path / 'site'}" in process.stderr
    assert "Traceback" not in process.stderr


def test_commands_read_and_print_non_utf8_paths(tmp_path):
    directory = tmp_path / os.fsdecode(b"M\xfcller")
    make_study(0).save(directory / "images")
    (directory / "images" / "L-CC.dcm").rename(directory / "images" / os.fsdecode(b"\xe4.dcm"))
    (directory / "images" / os.fsdecode(b"\xf6.dcm")).write_bytes(
        (directory / "images" / "R-CC.dcm").read_bytes()[:2000]
    )
    strict_environment = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    for *arguments, expected_exit_code in [
        ("score", directory, "--model", "phantom", "--output", directory / "s.csv", 0),
        ("inspect", directory, "--model", "phantom", "--output", directory / "sheet.png", 0),
        ("score", directory, "--model", directory / "none", "--output", directory / "s.csv", 1),
    ]:
        process = subprocess.run([*COMMAND, *arguments], env=strict_environment, capture_output=True, text=True)
        assert process.returncode == expected_exit_code
        assert "ller" in process.stdout + process.stderr
        assert "Traceback" not in process.stderr
    assert read_table(directory / "s.csv").columns["method"] == ["four-view"]


@pytest.mark.parametrize("module_name", ["typer", "numpy._core.multiarray", "torch._C"])
def test_ctrl_c_exits_without_traceback_when_a_library_is_importing(images, tmp_path, module_name):
    interrupt_hook = f"""
import os, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == {module_name!r} and os.kill(os.getpid(), 2))
"""
    command = [
        sys.executable,
        "-c",
        interrupt_hook + COMMAND[-1],
        "score",
        images,
        "--model",
        "phantom",
        "--output",
        "s.csv",
    ]
    process = subprocess.run(
        command, cwd=tmp_path, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL), capture_output=True, text=True
    )
    assert process.returncode == 130 and "Interrupted" in process.stderr and "Traceback" not in process.stderr
    assert not (tmp_path / "s.csv").exists()


def test_python_api_does_not_configure_the_allocator(images):
    program = f"""
import os, sys
sys.addaudithook(lambda event, args: event == "ctypes.dlsym" and args[1] == "mallopt" and print("mallopt"))
import dicom_ai
dicom_ai.score({str(images)!r}, "phantom")
print(os.environ.get("THP_MEM_ALLOC_ENABLE"))
"""
    environment = {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "None\n"
