"""The listener's access control and its handling of invalid input. No worker runs in these tests."""

import errno
import os
import socket
import struct
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydicom import config, dcmread, uid
from pynetdicom import build_context, evt
from pynetdicom.pdu import P_DATA_TF

from dicom_ai.errors import DicomAiError
from dicom_ai.io.files import open_with_permissions
from scp import disk
from scp.delivery import cstore
from scp.delivery.common import OutgoingFile
from scp.errors import UnreachableError
from scp.network import internals
from scp.network.associations import STUDY_ROOT_FIND, VERIFICATION
from scp.network.listener import Listener
from scp.network.store_handler import StoreHandler
from scp.settings import Limits, Peer, Tls, parse_sender
from tests.peers import find_program, wait_until
from tests.scp.harness import request_association, store_datasets

MAMMOGRAM = uid.DigitalMammographyXRayImageStorageForPresentation


@pytest.fixture
def listener_factory(tmp_path):
    @contextmanager
    def run_listener(senders=(), tls=None, **limits):
        directory, received_objects = tmp_path / "spool", []
        directory.mkdir(exist_ok=True)
        store_handler = StoreHandler(
            directory,
            Limits(**{"free_disk_mb": 0} | limits),
            lambda received_object: not received_objects.append(received_object),
        )
        listener = Listener("DICOM_AI", [parse_sender(text) for text in senders], tls, store_handler)
        with listener.listen_on("127.0.0.1", 0) as port:
            yield SimpleNamespace(
                port=port,
                received_objects=received_objects,
                directory=directory,
                rejection_counts=listener.rejection_counts,
            )

    return run_listener


def send_echo(port, **options):
    association = request_association(port, [build_context(VERIFICATION)], **options)
    if not association.is_established:
        return None
    status = association.send_c_echo().Status
    association.release()
    return status


def test_listener_fsyncs_an_image_before_responding_and_stores_it_unchanged(listener_factory, new_study, monkeypatch):
    synced_stats, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (fsync(descriptor), synced_stats.append(os.fstat(descriptor))))
    image = new_study()[0]
    with listener_factory() as server:
        assert store_datasets(server.port, [image]) == [0]
        path = server.received_objects[0].path
        assert [stat.st_ino for stat in synced_stats] == [path.stat().st_ino, server.directory.stat().st_ino]
        assert synced_stats[0].st_size == path.stat().st_size
        assert dcmread(path) == image


@pytest.mark.parametrize("syntax", ["-xi", "-xb", "-xd"])
def test_listener_accepts_every_uncompressed_syntax_from_dcmtk(listener_factory, new_study, tmp_path, syntax):
    view, raw_image = new_study()[:2]
    raw_image.PresentationIntentType = "FOR PROCESSING"
    for name, dataset in (("a.dcm", view), ("b.dcm", raw_image)):
        dataset.save_as(tmp_path / name, enforce_file_format=True)
    with listener_factory() as server:
        command = [find_program("storescu"), "-R", "+C", syntax, "-aec", "DICOM_AI", "127.0.0.1", str(server.port)]
        subprocess.run([*command, "a.dcm", "b.dcm"], cwd=tmp_path, check=True)
    assert [received_object.view for received_object in server.received_objects] == ["L-CC", None]
    assert (dcmread(server.received_objects[0].path).pixel_array == view.pixel_array).all()
    assert dcmread(server.received_objects[1].path).PresentationIntentType == "FOR PROCESSING"


def test_listener_accepts_only_storage_contexts_and_prefers_lossless_syntaxes(listener_factory):
    proposed = [
        build_context(MAMMOGRAM, [uid.JPEGBaseline8Bit, uid.JPEGLosslessSV1, uid.ExplicitVRLittleEndian]),
        build_context(uid.ComputedRadiographyImageStorage, [uid.MPEG2MPML]),
        build_context(uid.VideoEndoscopicImageStorage, [uid.MPEG2MPML]),
        build_context(STUDY_ROOT_FIND),
        build_context("1.2.840.10008.1.20.1"),  # storage commitment
    ]
    with listener_factory() as server:
        association = request_association(server.port, proposed)
        accepted = [(context.abstract_syntax, *context.transfer_syntax) for context in association.accepted_contexts]
        association.release()
    assert accepted == [(MAMMOGRAM, uid.JPEGLosslessSV1), (uid.VideoEndoscopicImageStorage, uid.MPEG2MPML)]


def test_listener_rejects_unlisted_senders_and_a_wrong_called_title(listener_factory):
    with listener_factory(senders=["SCANNER@127.0.0.1", "ELSEWHERE@192.0.2.0/24"]) as server:
        assert send_echo(server.port) == 0
        assert send_echo(server.port, calling="STRANGER") is None
        assert send_echo(server.port, calling="ELSEWHERE") is None
        assert send_echo(server.port, called="OTHER") is None
        wait_until(lambda: server.rejection_counts.total() == 3)
    with listener_factory(senders=["SCANNER@192.0.2.10"]) as server:
        assert send_echo(server.port) is None
        assert server.rejection_counts == {"Address not among the senders": 1}


def test_listener_rejects_transiently_when_the_association_limit_is_reached(listener_factory):
    with listener_factory(associations=2) as server:
        first, second, third = (request_association(server.port, [build_context(VERIFICATION)]) for _ in range(3))
        assert first.is_established and second.is_established and third.is_rejected
        assert third.acceptor.primitive.result_str == "Rejected Transient"
        first.release()
        wait_until(lambda: send_echo(server.port) == 0)


@pytest.mark.parametrize(
    "invalid_bytes",
    [b"", b"GET / HTTP/1.1\r\n\r\n", struct.pack(">BBL", 1, 0, 2**32 - 1), struct.pack(">BBL", 1, 0, 90) + bytes(90)],
)
def test_listener_frees_the_association_slot_when_the_request_is_invalid(listener_factory, invalid_bytes):
    with listener_factory(associations=1) as server:
        for _ in range(12):
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.sendall(invalid_bytes)
        wait_until(lambda: send_echo(server.port) == 0, timeout_s=20)  # less than the 30 s that pynetdicom would wait


def encode_association_request(title, version_name):
    def encode_item(item_type, value):
        return struct.pack(">BxH", item_type, len(value)) + value

    context = encode_item(
        0x20, b"\1\0\0\0" + encode_item(0x30, VERIFICATION.encode() + b"\0") + encode_item(0x40, b"1.2.840.10008.1.2")
    )
    user_information = encode_item(
        0x50,
        encode_item(0x51, struct.pack(">L", 16384)) + encode_item(0x52, b"1.2.3") + encode_item(0x55, version_name),
    )
    body = (
        struct.pack(">H2x16s16s32x", 1, b"DICOM_AI", title)
        + encode_item(0x10, b"1.2.840.10008.3.1.1.1")
        + context
        + user_information
    )
    return struct.pack(">BxL", 1, len(body)) + body


@pytest.mark.parametrize(
    ("title", "version_name"), [(b"OLD", b"V1.0\0\0"), (b"OLD\0\xcd\xcd", b"A NAME OF MORE THAN SIXTEEN")]
)
def test_listener_accepts_nul_padded_titles_and_version_names(listener_factory, title, version_name):
    with (
        listener_factory(senders=["OLD@127.0.0.1"]) as server,
        socket.create_connection(("127.0.0.1", server.port)) as connection,
    ):
        connection.sendall(encode_association_request(title, version_name))
        assert connection.recv(1) == b"\2"  # A-ASSOCIATE-AC


def test_listener_logs_a_malformed_request(listener_factory, caplog):
    with listener_factory() as server, socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(encode_association_request(b"BAD\\TITLE", b"V1"))
        wait_until(lambda: "127.0.0.1: Malformed message" in caplog.text)


ONE_BYTE_COMMAND_FRAGMENT = struct.pack(">BxLLBBB", 4, 7, 3, 1, 1, 0)


@pytest.mark.parametrize(
    ("prefix", "chunk"),
    [
        (struct.pack(">BxL", 1, 9999), b"\0"),
        (encode_association_request(b"SLOW", b"V1") + struct.pack(">BxL", 4, 9999), b"\0"),
        (encode_association_request(b"SLOW", b"V1"), ONE_BYTE_COMMAND_FRAGMENT),
    ],
    ids=["in its request", "in a PDU", "in a message"],
)
def test_listener_aborts_when_the_sender_is_too_slow(listener_factory, monkeypatch, prefix, chunk):
    monkeypatch.setattr(internals, "NEGOTIATION_TIMEOUT_S", 1)
    monkeypatch.setattr(internals, "IDLE_TIMEOUT_S", 1)
    with listener_factory(associations=1) as server, socket.create_connection(("127.0.0.1", server.port)) as connection:
        request_length = 6 + struct.unpack_from(">L", prefix, 2)[0]
        connection.sendall(prefix[:request_length])
        if len(prefix) >= request_length:
            assert connection.recv(1) == b"\2"
            connection.sendall(prefix[request_length:])
        with suppress(ConnectionError):
            for _ in range(200):
                connection.sendall(chunk)
                time.sleep(0.1)
        assert server.rejection_counts == {"Too slow": 1}
        wait_until(lambda: send_echo(server.port) == 0, timeout_s=20)


def test_listener_deletes_the_partial_file_when_a_transfer_is_interrupted(listener_factory, new_study):
    image = new_study()[0]
    image.PixelData = bytes(5 << 20)
    with listener_factory() as server:
        fragments = []

        def interrupt_transfer(event):
            fragments.extend([event.pdu] * isinstance(event.pdu, P_DATA_TF))
            if len(fragments) == 3:
                wait_until(lambda: list(server.directory.iterdir()))
                event.assoc.dul.socket.socket.shutdown(socket.SHUT_RDWR)

        assert store_datasets(server.port, [image], evt_handlers=[(evt.EVT_PDU_SENT, interrupt_transfer)]) == [None]
        wait_until(lambda: not list(server.directory.iterdir()))
        assert not server.received_objects
        assert store_datasets(server.port, [image]) == [0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("keyword", ["StudyInstanceUID", "SOPInstanceUID"])
@pytest.mark.parametrize("malformed_uid", ["../../escaped", "1.2/3", "1.2'; DROP TABLE studies;--", ".."])
def test_listener_refuses_a_malformed_uid(listener_factory, new_study, tmp_path, keyword, malformed_uid):
    image = new_study()[0]
    with config.disable_value_validation(), listener_factory() as server:
        setattr(image, keyword, malformed_uid)
        assert store_datasets(server.port, [image]) == [0xC000]
    assert list(tmp_path.rglob("*")) == [server.directory]
    assert disk.to_safe_name(malformed_uid).isalnum()


def test_listener_accepts_an_unknown_character_set(listener_factory, new_study, tmp_path):
    image = new_study(SpecificCharacterSet="ISO_IR 100")[0]
    image.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    (tmp_path / "a.dcm").write_bytes((tmp_path / "a.dcm").read_bytes().replace(b"ISO_IR 100", b"ISO_IR 999"))
    with listener_factory() as server:
        command = [find_program("storescu"), "-aec", "DICOM_AI", "127.0.0.1", str(server.port), "a.dcm"]
        subprocess.run(command, cwd=tmp_path, check=True)
    assert server.received_objects[0].view == "L-CC"


def test_listener_applies_the_size_limit_to_views_but_not_to_tomosynthesis(listener_factory, new_study):
    image, tomosynthesis = new_study(PixelData=bytes(4 << 20))[:2]
    tomosynthesis.SOPClassUID = uid.BreastTomosynthesisImageStorage
    with listener_factory(object_mb=1) as server:
        assert store_datasets(server.port, [image, tomosynthesis]) == [0xA700, 0]
    assert [path.stat().st_size < 10_000 for path in server.directory.iterdir()] == [True]


def test_listener_refuses_images_when_the_disk_is_nearly_full(listener_factory, new_study):
    with listener_factory(free_disk_mb=10**12) as server:
        assert store_datasets(server.port, new_study()) == [0xA700] * 4
    assert not list(server.directory.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_listener_refuses_one_image_and_continues_when_the_disk_fills_during_a_transfer(
    listener_factory, new_study, monkeypatch, caplog
):
    openers = iter([lambda path, mode: open_with_permissions(Path("/dev/full"), "wb"), open_with_permissions])
    monkeypatch.setattr("scp.network.store_handler.open_with_permissions", lambda path, mode: next(openers)(path, mode))
    with listener_factory() as server:
        assert store_datasets(server.port, new_study()[:2]) == [0xA700, 0]
    assert os.strerror(errno.ENOSPC) in caplog.text
    assert len(server.received_objects) == 1


def test_listener_requires_valid_tls_certificates_on_both_sides(listener_factory, new_study, tls_factory, tmp_path):
    new_study()[0].save_as(tmp_path / "a.dcm", enforce_file_format=True)

    def send_image(port, tls, host="127.0.0.1"):
        peer = Peer(ae_title="DICOM_AI", host=host, port=port, tls=tls)
        return list(cstore.store_files([OutgoingFile.from_path(tmp_path / "a.dcm", compress=False)], peer, "SCANNER"))

    with (
        listener_factory(tls=tls_factory("node")) as server,
        socket.create_connection(("127.0.0.1", server.port)),  # an idle connection
    ):
        for tls in (
            None,
            tls_factory("stranger"),
            Tls(trusted=tls_factory("peer").trusted),
            tls_factory("peer", trusted="stranger"),
        ):
            with pytest.raises(UnreachableError):
                send_image(server.port, tls)
        with pytest.raises(UnreachableError, match="host name"):
            send_image(server.port, tls_factory("peer"), host="localhost")
        assert not server.received_objects
        assert send_image(server.port, tls_factory("peer")) == [None]


def test_listener_reports_a_port_in_use_and_a_mismatched_key(listener_factory, tls_factory):
    with (
        listener_factory() as server,
        pytest.raises(DicomAiError, match=f"Cannot listen on 127.0.0.1 port {server.port}"),
    ):
        Listener("OTHER", [], None, StoreHandler(server.directory, Limits(), bool)).listen_on(
            "127.0.0.1", server.port
        ).__enter__()
    mismatched_tls = tls_factory("node").model_copy(update={"key": tls_factory("peer").key})
    with pytest.raises(DicomAiError, match=r"peer\.key"), listener_factory(tls=mismatched_tls):
        pass
