"""Create or update `.venv` for the Makefile: `python3 tools/create_environment.py [EXTRA]`.

This file must stay valid on old Python versions, so that it can report that they are too old.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

MIN_VERSION = (3, 14)
ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / "bin" / "python"
STAMP = ENVIRONMENT / "installed.txt"


def check_python_version() -> None:
    """Exit with a message if this interpreter is older than `MIN_VERSION`."""
    if sys.version_info < MIN_VERSION:
        version = sys.version.split()[0]
        sys.exit(f"dicom-ai needs Python 3.14 or later, not {version}. Install it and run make with PYTHON=python3.14.")


def check_compiler() -> None:
    """Exit with a message if there is no C++ compiler, before pip downloads gigabytes and then fails on pyjpegls."""
    compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")[0]
    if not shutil.which(compiler):
        sys.exit(f"dicom-ai needs a C++ compiler to build pyjpegls, but {compiler} was not found. Install g++.")
    header = Path(sysconfig.get_path("include")) / "Python.h"
    if not header.is_file():
        sys.exit(f"dicom-ai needs {header} to build pyjpegls. Install Python's development package.")


def is_environment_current() -> bool:
    """Return whether `.venv` exists, runs, and has this interpreter's minor version."""
    if not PYTHON.exists():
        return False
    check = f"import sys; sys.exit(sys.version_info[:2] != {sys.version_info[:2]})"
    return subprocess.call([PYTHON, "-c", check], stderr=subprocess.DEVNULL) == 0


def main() -> None:
    """Install the project with the extra named on the command line, unless that installation is up to date."""
    check_python_version()
    requirement = f".[{sys.argv[1]}]" if len(sys.argv) > 1 else "."
    inputs = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    digest = hashlib.sha256(inputs + bytes(ROOT)).hexdigest()
    is_current = is_environment_current()
    # Any installation satisfies ".", since that is the start of every requirement.
    if is_current and STAMP.exists() and STAMP.read_text().startswith(f"{digest} {requirement}"):
        return
    check_compiler()
    if not is_current:
        venv.create(ENVIRONMENT, clear=True, symlinks=True, with_pip=True)
    options = ["--quiet", "--constraint", "constraints.txt", "--only-binary", ":all:", "--no-binary", "pyjpegls"]
    if subprocess.call([PYTHON, "-m", "pip", "install", *options, "--editable", requirement], cwd=ROOT):
        sys.exit("pip could not install dicom-ai. Its error is above.")
    STAMP.write_text(f"{digest} {requirement}")


if __name__ == "__main__":
    main()
