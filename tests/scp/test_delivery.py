"""Sending files to a destination, and classifying its responses."""

import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from pydicom import Dataset, dcmread, uid
from pynetdicom import build_context
from pynetdicom.dimse_primitives import C_STORE

from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.find import build_study
from dicom_ai.phantom import make_study
from dicom_ai.settings.reading import load_settings
from reports.build import build_results
from reports.settings import ResultKind
from scp.delivery import probe_destination, send_files
from scp.errors import DeliveryError, RejectedError
from scp.network import associations
from scp.network.associations import RESULT_CLASSES, create_server_ssl_context
from scp.settings import Destination, NodeSettings
from tests.scp.harness import Archive, create_stub_analyser

STORED, TRANSIENT, PERMANENT = None, DeliveryError, RejectedError


@pytest.fixture(scope="module")
def result_paths(tiny_model, tmp_path_factory):
    """The paths of a summary image and a report."""
    directory = tmp_path_factory.mktemp("results")
    analysis = create_stub_analyser(tiny_model, NodeSettings()).analyse(build_study(make_study(1).datasets))
    for result in build_results(analysis, list(ResultKind)):
        assert result.dataset.SOPClassUID == RESULT_CLASSES[result.kind]
        result.dataset.save_as(directory / result.kind, enforce_file_format=True)
    return [directory / "summary", directory / "report"]


def get_send_error_type(paths, destination):
    try:
        return send_files(paths, destination)
    except DicomAiError as error:
        return type(error)


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (0xB007, STORED),
        (0x0111, STORED),
        (0xA7FF, TRANSIENT),
        (0x0124, TRANSIENT),
        (0xA778, PERMANENT),
        (0xC123, PERMANENT),
    ],
)
def test_cstore_classifies_each_status(result_paths, status, expected):
    with Archive() as archive:
        archive.status = status
        assert get_send_error_type(result_paths[1:], archive.to_destination()) is expected


@pytest.mark.parametrize(
    ("accepted", "compress", "expected"),
    [
        ([uid.ExplicitVRLittleEndian, uid.JPEGLSLossless], True, uid.JPEGLSLossless),
        ([uid.ExplicitVRLittleEndian, uid.JPEGLSLossless], False, uid.ExplicitVRLittleEndian),
        ([uid.ImplicitVRLittleEndian], True, uid.ImplicitVRLittleEndian),
    ],
)
def test_cstore_compresses_images_losslessly_when_the_peer_accepts_it(result_paths, accepted, compress, expected):
    with Archive(syntaxes=accepted) as archive:
        send_files(result_paths, archive.to_destination(compress=compress))
    summary_image, report = archive.received
    assert summary_image.file_meta.TransferSyntaxUID == expected
    assert summary_image.SOPInstanceUID == dcmread(result_paths[0]).SOPInstanceUID
    assert (summary_image.pixel_array == dcmread(result_paths[0]).pixel_array).all()
    assert report.Modality == "SR"


def test_association_does_not_lose_a_response_to_the_reactor_thread():
    contexts = [build_context(uid.ComprehensiveSRStorage)]
    with (
        Archive() as archive,
        associations.open_association(archive.to_destination().peer, "DICOM_AI", contexts) as association,
    ):
        response = C_STORE()
        association.dimse.msg_queue.put((1, response))
        time.sleep(0.2)
        assert association.dimse.msg_queue.get_nowait() == (1, response)


def test_cstore_reports_a_rejected_context_and_sends_the_other_files(result_paths):
    with Archive(classes=[uid.ComprehensiveSRStorage]) as archive:
        for attempt in (
            lambda: send_files(result_paths, archive.to_destination()),
            lambda: send_files(result_paths[:1], archive.to_destination()),
            lambda: probe_destination(archive.to_destination(), "DICOM_AI"),
        ):
            with pytest.raises(RejectedError, match="Secondary Capture"):
                attempt()
        with pytest.raises(RejectedError, match="Key Object"):
            probe_destination(archive.to_destination(kinds=["report"], rejection_notes=True), "DICOM_AI")
    assert [result.Modality for result in archive.received] == ["SR"]


@pytest.fixture
def web_server(request, tls_factory):
    """An HTTP server that returns the queued `responses` in order, and records the `requests`."""
    responses, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            status, body = responses.pop(0)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            if status == 429:
                self.send_header("Retry-After", "42")
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        scheme = getattr(request, "param", "http")
        if scheme == "https":
            server.socket = create_server_ssl_context(tls_factory("peer")).wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(
            url=f"{scheme}://127.0.0.1:{server.server_port}/web", responses=responses, requests=requests
        )
        server.shutdown()


def build_json_response(sequence, **attributes):
    dataset, item = Dataset(), Dataset()
    item.update(attributes)
    dataset.update({sequence: [item]})
    return dataset.to_json()


def build_xml_response(sequence, tag, value):
    return f"""<?xml version="1.0" encoding="UTF-8"?>
    <NativeDicomModel xmlns="http://dicom.nema.org/PS3.19/models/NativeDICOM" xml:space="preserve">
      <DicomAttribute tag="{sequence}" vr="SQ"><Item number="1">
        <DicomAttribute tag="{tag}"><Value number="1">{value}</Value></DicomAttribute>
      </Item></DicomAttribute>
    </NativeDicomModel>"""


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (200, "", STORED),
        (200, "<html>Please log in</html>", TRANSIENT),
        (200, build_json_response("FailedSOPSequence", FailureReason=0xC000), PERMANENT),
        (202, build_json_response("FailedSOPSequence", FailureReason=0xA700), TRANSIENT),
        (202, build_json_response("ReferencedSOPSequence", ReferencedSOPInstanceUID="1.2.3"), TRANSIENT),
        (409, build_json_response("FailedSOPSequence", FailureReason=0x0122), PERMANENT),
        (409, build_json_response("FailedSOPSequence", FailureReason=0x0111), STORED),
        (409, build_json_response("FailedSOPSequence", FailureReason=0x0110), TRANSIENT),
        (409, build_json_response("FailedSOPSequence", FailureReason=45070), STORED),
        (409, build_json_response("FailedSOPSequence", FailureReason=45071), TRANSIENT),
        (409, build_json_response("FailedSOPSequence", FailureReason=0xA778), PERMANENT),
        (202, f"[{build_json_response('FailedSOPSequence', FailureReason=0xA900)}]", PERMANENT),
        (201, "", STORED),
        (204, "", STORED),
        (200, build_xml_response("00081199", "00081155", "1.2.3"), STORED),
        (202, build_xml_response("00081198", "00081197", 0xA700), TRANSIENT),
        (202, build_xml_response("00081198", "00081197", 0xC000), PERMANENT),
        (200, '<?xml version="1.0"?><error>No</error>', TRANSIENT),
        (400, "no", PERMANENT),
        (401, "", TRANSIENT),
        (307, "", TRANSIENT),
        (503, json.dumps([1]), TRANSIENT),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_stow_classifies_each_response(result_paths, web_server, status, body, expected):
    web_server.responses.append((status, body))
    assert get_send_error_type(result_paths[1:], Destination(name="web", url=web_server.url)) is expected
    assert [path for path, *_ in web_server.requests] == ["/web/studies"]


def test_delivery_error_keeps_the_peer_comment_out_of_the_message(result_paths, web_server):
    status_dataset = Dataset()
    status_dataset.ErrorComment = "Patient ID 4711 differs"
    web_server.responses.append(
        (409, build_json_response("FailedSOPSequence", FailureReason=0xA778, FailedAttributesSequence=[status_dataset]))
    )
    with Archive() as archive:
        archive.status, status_dataset.Status = status_dataset, 0xA778
        for destination in (archive.to_destination(), Destination(name="web", url=web_server.url)):
            with pytest.raises(RejectedError, match="A778: it holds this study under another patient id") as refusal:
                send_files(result_paths[1:], destination)
            assert refusal.value.comment == "Patient ID 4711 differs" and "4711" not in str(refusal.value)


def test_stow_honours_retry_after_and_reports_a_proxy_block_page(result_paths, web_server):
    web_server.responses += [(429, ""), (403, "<!DOCTYPE html><title>Blocked by policy</title>")]
    with pytest.raises(DeliveryError, match="pause of 42 s") as raised:
        send_files(result_paths, Destination(name="web", url=web_server.url))
    assert (raised.value.retry_after_s, len(web_server.requests)) == (42, 1)
    with pytest.raises(DeliveryError, match=r"Blocked by policy.*proxy's block page"):
        send_files(result_paths[1:], Destination(name="web", url=web_server.url))


def test_stow_reads_the_token_from_a_file_or_the_environment_at_each_delivery(
    result_paths, web_server, tmp_path, monkeypatch
):
    sources = {"a": "{ file = 'token' }", "b": "{ env = 'PACS_TOKEN' }"}
    tables = [
        f"[[destinations]]\nname = '{name}'\nurl = '{web_server.url}'\ntoken = {source}\n"
        for name, source in sources.items()
    ]
    (tmp_path / "settings.toml").write_text("".join(tables))
    destinations = load_settings(tmp_path / "settings.toml", NodeSettings).destinations
    for destination, expected_message in zip(
        destinations, ("cannot read .*token", "PACS_TOKEN does not hold"), strict=True
    ):
        with pytest.raises(DeliveryError, match=expected_message):
            send_files(result_paths[1:], destination)
    (tmp_path / "token").write_text("\ufeffone\r\n")
    monkeypatch.setenv("PACS_TOKEN", "two")
    for destination in destinations:
        web_server.responses.append((200, ""))
        send_files(result_paths[1:], destination)
    assert [headers["Authorization"] for _, headers, _ in web_server.requests] == ["Bearer one", "Bearer two"]


def test_stow_falls_back_to_uncompressed_and_treats_a_warning_as_stored(result_paths, web_server):
    warning_body = build_json_response(
        "ReferencedSOPSequence", ReferencedSOPInstanceUID=dcmread(result_paths[0]).SOPInstanceUID
    )
    web_server.responses += [(415, ""), (202, warning_body)]
    send_files(result_paths[:1], Destination(name="web", url=web_server.url, token="secret"))
    assert [uid.JPEGLSLossless.encode() in body for *_, body in web_server.requests] == [True, False]
    assert web_server.requests[0][1]["Authorization"] == "Bearer secret"


@pytest.mark.parametrize("web_server", ["https"], indirect=True)
def test_stow_verifies_certificates_on_both_sides_over_tls(result_paths, web_server, tls_factory, monkeypatch):
    for tls in (None, tls_factory("stranger"), tls_factory("node", trusted="stranger")):
        with pytest.raises(DicomAiError):
            send_files(result_paths[1:], Destination(name="web", url=web_server.url, tls=tls))
    assert not web_server.requests
    web_server.responses.append((200, ""))
    send_files(result_paths[1:], Destination(name="web", url=web_server.url, tls=tls_factory("node")))
    assert len(web_server.requests) == 1
    monkeypatch.setenv("SSL_CERT_FILE", str(tls_factory("node").trusted))  # the system's store
    web_server.responses.append((200, ""))
    send_files(
        result_paths[1:], Destination(name="web", url=web_server.url, tls=dict(tls_factory("node")) | {"trusted": None})
    )
    with pytest.raises(DicomAiError, match="no TLS"):  # `trusted` replaces the system's store
        send_files(
            result_paths[1:], Destination(name="web", url=web_server.url, tls=tls_factory("node", trusted="stranger"))
        )


def test_directory_destination_stores_each_file_once_when_sent_twice(result_paths, tmp_path):
    for _ in range(2):
        send_files(result_paths, Destination(name="folder", folder=tmp_path / "out"))
    (directory,) = (tmp_path / "out").iterdir()
    assert {path.read_bytes() for path in directory.iterdir()} == {path.read_bytes() for path in result_paths}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        (["", "ISO 2022 IR 87"], b"Mihon=\x1b$B8+K\\\x1b(J^\x1b$B2V;R\x1b(J"),
        ("ISO_IR 13", "ﾐﾎﾝ^見本".encode("shift_jis")),  # IR 13 has no ideographs, but scanners write them
        ("ISO_IR 192", "Phantôm^Zoë".encode("latin-1")),
    ],
)
def test_cstore_preserves_the_source_bytes_of_a_name(tiny_model, tmp_path, character_set, name, syntax):
    source, name = make_study(1).datasets[0], name + b" " * (len(name) % 2)
    source.update({"SpecificCharacterSet": character_set, "PatientName": name, "StudyDescription": name})
    source.save_as(path := tmp_path / "image.dcm", enforce_file_format=True)
    assert path.read_bytes().count(name) == 2
    analysis = create_stub_analyser(tiny_model, NodeSettings()).analyse(build_study([path]))
    [result] = build_results(analysis, [ResultKind.SUMMARY])
    result.dataset.save_as(path, enforce_file_format=True)
    with Archive(syntaxes=[syntax]) as archive:
        send_files([path], archive.to_destination())
    [received] = archive.received
    assert [received.get_item(keyword).value for keyword in ("PatientName", "StudyDescription")] == [name, name]
    assert received.SpecificCharacterSet == character_set


@pytest.mark.parametrize(("mode", "readable"), [(None, False), (0o755, False), (0o750, True)])
def test_directory_destination_is_group_readable_only_when_closed_to_other_users(
    result_paths, tmp_path, mode, readable
):
    root = tmp_path / "watched directory"
    if mode:
        root.mkdir()
        root.chmod(mode)
    umask = os.umask(0o022)
    try:
        send_files(result_paths, Destination(name="copies", folder=root))
    finally:
        os.umask(umask)
    assert {bool(path.stat().st_mode & 0o044) for path in root.rglob("*")} == {readable}
