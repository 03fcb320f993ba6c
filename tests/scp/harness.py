"""Test nodes, senders and a mock archive."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager
from unittest.mock import patch

from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, build_context, evt
from typer.testing import CliRunner

from dicom_ai.analyser import Analyser
from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.views import View
from dicom_ai.models.bundle import Bundle
from dicom_ai.models.method import Method
from dicom_ai.models.prediction import Box, ImagePrediction, Prediction, Score
from scp.cli.app import app
from scp.database import Database
from scp.database.queries import RecordReader
from scp.database.schema import ACTIVE_STAGES
from scp.network import internals
from scp.network.associations import RESULT_CLASSES
from scp.node import Node
from scp.settings import Destination, NodeSettings
from tests.peers import find_free_port, find_program, wait_until

COMMAND = [sys.executable, "-c", "from scp.cli.app import main; main()"]


class StubModel:
    """A model without a neural network, so that a worker starts without importing torch.

    The study description "crash", "hang" or "raise" injects that fault into the worker, and "slow" adds 2 s.
    """

    arithmetic = "none"

    def predict(self, exam):
        match exam.header.get("StudyDescription"):
            case "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            case "slow":
                time.sleep(2)
            case "hang":
                time.sleep(3600)
            case "raise":
                raise ValueError(str(exam.header.PatientName))
        breasts = {image.view.side: Score(benign=0.1, malignant=len(exam.images) / 10) for image in exam.images}
        images = tuple(
            ImagePrediction(image, Box(0, image.header.Rows, 0, image.header.Columns)) for image in exam.images
        )
        return Prediction(exam, breasts, Method.FOUR_VIEW if exam.complete else Method.ONE_IMAGE, images)


def create_stub_analyser(model, settings):
    """Return the real analyser for the bundle `model`, with a `StubModel` in place of its network."""
    with patch.object(Bundle, "load", return_value=StubModel()):
        return Analyser(model, reading=settings)


def load_stub_model(settings, device):
    return create_stub_analyser(settings.model, settings), 0


def load_with_three_gpus(settings, device):
    (settings.data_dir.parent / f"loaded on {device}").touch()
    return create_stub_analyser(settings.model, settings), 3


def load_with_faults(settings, device):
    analyser, gpu_count = load_stub_model(settings, device)
    if analyser.manifest.name == "unloadable":
        raise DicomAiError("its weights are damaged")
    if analyser.manifest.name == "crashing":
        analyser.model.predict = lambda exam: os.kill(os.getpid(), signal.SIGKILL)
    return analyser, gpu_count


def fail_model_loading(settings, device):
    raise DicomAiError("there is no GPU")


def create_node_settings(model, directory, **overrides):
    defaults = {"port": 0, "status_port": 0, "quiet_s": 0.3, "incomplete_quiet_s": 60, "data_dir": directory / "node"}
    limits = {"free_disk_mb": 0, "retry_s": 0.2} | overrides.pop("limits", {})
    return NodeSettings(model=str(model), limits=limits, **defaults | overrides)


def create_stub_node(model, directory, **overrides):
    return Node(create_node_settings(model, directory, **overrides), load_stub_model)


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exception is None or isinstance(result.exception, DicomAiError | SystemExit), result.exception
    return result.output + str(result.exception or "")


def copy_bundle(model, directory, name):
    """Copy the bundle `model` into `directory` under the model name `name`, and return the copy's path."""
    bundle_directory = shutil.copytree(model, directory / f"bundle-{name}")
    manifest = json.loads((bundle_directory / "manifest.json").read_text())
    (bundle_directory / "manifest.json").write_text(json.dumps(manifest | {"name": name}))
    return bundle_directory


def get_study_uid(datasets):
    return datasets[0].StudyInstanceUID


def find_study_record(records, datasets):
    return next(iter(records.find_studies(get_study_uid(datasets))), None)


def wait_until_finished(records, datasets):
    """Wait until the study of `datasets` reaches a final stage in `records`, and return its record."""
    return wait_until(
        lambda: (record := find_study_record(records, datasets)) and record.stage not in ACTIVE_STAGES and record
    )


@contextmanager
def open_records(data_dir):
    with closing(Database(data_dir)) as database:
        yield RecordReader(database)


def add_finished_study(database, at, row, sender="PACS", destination="pacs", threshold=None):
    """Insert a delivered study with the score `row`, whose images have expired. `database` must be in a transaction."""
    study_id = 1 + (database.fetch_scalar("SELECT max(id) FROM studies") or 0)
    ids = {"patient_id": f"P{study_id}", "accession_number": f"A{study_id}"}
    row = {"study_instance_uid": f"2.25.{study_id}", "model": "tiny", "model_hash": "0", "reason": ""} | ids | row
    times = dict.fromkeys(("first_at", "known_at", "last_at"), at) | {"finished_at": at + 20}
    database.insert_row(
        "studies", id=study_id, uid=f"2.25.{study_id}", sender=sender, stage="delivered", outcome="scored", **times
    )
    shared_columns = {"study": study_id, "at": at}
    for index, view in enumerate(View):
        image = {"sop_uid": f"2.25.{study_id}.{index}", "view": view, "label": "0" * 32, "checksum": "0"}
        database.insert_row(
            "images", round=1, sender=sender, mammography=True, decisive=True, **image, **shared_columns, **ids
        )
    shared_columns["model"] = row["model"]
    database.insert_row("visibility", shown=True, reason="", **shared_columns)
    analysis_id = database.insert_row(
        "analyses",
        version=1,
        outcome="scored",
        software="",
        threshold=threshold,
        used="[]",
        row=json.dumps(row),
        **shared_columns,
        **ids,
    )
    database.insert_row(
        "deliveries",
        analysis=analysis_id,
        destination=destination,
        stage="delivered",
        tried_at=at + 20,
        **shared_columns,
    )


def request_association(port, contexts, calling="SCANNER", called="DICOM_AI", evt_handlers=()):
    entity = AE(calling)
    entity.acse_timeout = entity.dimse_timeout = 20
    handlers = [(evt.EVT_CONN_OPEN, lambda event: internals.patch_association(event.assoc)), *evt_handlers]
    return entity.associate("127.0.0.1", port, contexts, called, evt_handlers=handlers)


def store_datasets(port, datasets, **options):
    """Send `datasets` to `port` on one association, and return each status, or None where there was no response."""
    pairs = dict.fromkeys((dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID) for dataset in datasets)
    association = request_association(port, [build_context(*pair) for pair in pairs], **options)
    statuses = []
    for dataset in datasets:
        try:
            statuses.append(association.send_c_store(dataset).get("Status"))
        except RuntimeError:  # the association was aborted
            statuses.append(None)
    association.release()
    return statuses


def request_page(port, path, host=None, form=None):
    """Return the HTTP status and body of `path` on `port`. `host` overrides the Host header, and `form` is posted."""
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}", form and form.encode(), {"Host": host} if host else {}
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class Archive:
    """A storage SCP that can be stopped and restarted on the same port, and responds with `status`."""

    def __init__(self, classes=None, syntaxes=ALL_TRANSFER_SYNTAXES, ssl_context=None):
        self.port, self.received, self.status, self._server = find_free_port(), [], 0, None
        self._contexts = [build_context(sop_class, syntaxes) for sop_class in classes or set(RESULT_CLASSES.values())]
        self._ssl_context = ssl_context

    def __enter__(self):
        self._server = AE("ARCHIVE").start_server(
            ("127.0.0.1", self.port),
            block=False,
            contexts=self._contexts,
            ssl_context=self._ssl_context,
            evt_handlers=[(evt.EVT_C_STORE, self._handle_store)],
        )
        return self

    def __exit__(self, *_):
        associations = self._server.active_associations
        self._server.shutdown()
        for association in associations:
            association.abort()

    def _handle_store(self, event):
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        self.received.append(dataset)
        return self.status

    def to_destination(self, name="archive", **overrides):
        return Destination(name=name, ae_title="ARCHIVE", host="127.0.0.1", port=self.port, **overrides)

    def get_study_results(self, datasets):
        return [result for result in self.received if result.StudyInstanceUID == get_study_uid(datasets)]


def start_node_process(log, *arguments):
    """Start `dicom-ai-scp serve` with `arguments`, appending to `log`, and return the process once it is listening."""
    with log.open("a") as file:
        log_offset = file.tell()
        process = subprocess.Popen([*COMMAND, "serve", *map(str, arguments)], stderr=file)
    wait_until(lambda: "Status page" in log.read_text()[log_offset:] or process.poll() is not None)
    assert process.poll() is None, log.read_text()
    return process


@contextmanager
def run_node_process(log, *arguments):
    process = start_node_process(log, *arguments)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def create_certificates(directory):
    """Write to `directory` a CA (ca), two certificates that it signs (node, peer) and a self-signed one (stranger)."""
    for name in ("ca", "stranger", "node", "peer"):
        leaf_options = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
        ca_options = ["-addext", "keyUsage=keyCertSign,digitalSignature"]
        arguments = f"req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name} -keyout {name}.key -out {name}.pem"
        subprocess.run(
            [find_program("openssl"), *arguments.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
            + (leaf_options if name in ("node", "peer") else ca_options),
            cwd=directory,
            check=True,
            capture_output=True,
        )
