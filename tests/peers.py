"""Real DICOM programs for tests. A test skips if one is missing, or fails if DICOM_AI_REQUIRE_PEERS is set."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

DICOMWEB_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")


def skip_missing_dependency(name):
    """Skip the test because `name` is not installed, or fail it if DICOM_AI_REQUIRE_PEERS is set."""
    if os.environ.get("DICOM_AI_REQUIRE_PEERS"):
        pytest.fail(f"{name} is missing")
    pytest.skip(f"{name} is missing")


def find_program(name):
    """Return the path of the program `name`, ignoring pynetdicom's scripts that share DCMTK's names."""
    directories = [directory for directory in os.get_exec_path() if not Path(directory, "..", "pyvenv.cfg").exists()]
    search_path = os.pathsep.join(["/usr/bin", "/usr/sbin", *directories])
    return shutil.which(name, path=search_path) or skip_missing_dependency(name)


def find_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


def wait_until(condition, timeout_s=120):
    """Poll `condition` until it returns a truthy value, and return that. Fail after `timeout_s` seconds."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_s} s"
        time.sleep(0.05)
    return value


def is_port_listening(port):
    with socket.socket() as probe_socket:
        return probe_socket.connect_ex(("127.0.0.1", port)) == 0


@dataclass(frozen=True)
class Orthanc:
    """A running Orthanc, whose AE title is PACS."""

    dicom_port: int
    http_port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.http_port}"

    def request_bytes(self, path, body=None):
        with urllib.request.urlopen(self.url + path, body) as response:
            return response.read()

    def request_json(self, path, body=None):
        return json.loads(self.request_bytes(path, body))


@contextmanager
def run_orthanc(directory, **settings):
    """Run Orthanc with its database in `directory` and DICOMweb at /dicom-web. `settings` override the defaults."""
    executable = find_program("Orthanc")
    if not DICOMWEB_PLUGIN.exists():
        skip_missing_dependency("Orthanc's DICOMweb plug-in")
    directory.mkdir(parents=True, exist_ok=True)
    settings = {
        "StorageDirectory": "db",
        "IndexDirectory": "db",
        "Plugins": [str(DICOMWEB_PLUGIN)],
        "HttpPort": find_free_port(),
        "RemoteAccessAllowed": False,
        "DicomAet": "PACS",
        "DicomPort": find_free_port(),
        "DicomWeb": {"Enable": True, "Root": "/dicom-web/"},
    } | settings
    (directory / "orthanc.json").write_text(json.dumps(settings))
    with (directory / "orthanc.log").open("a") as log:
        process = subprocess.Popen([executable, "orthanc.json"], cwd=directory, stdout=log, stderr=log)
    try:
        wait_until(lambda: is_port_listening(settings["HttpPort"]))
        yield Orthanc(settings["DicomPort"], settings["HttpPort"])
    finally:
        process.kill()
        process.wait()
