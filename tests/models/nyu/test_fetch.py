import ssl
import subprocess
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.bundle import find_bundle, get_models_directory, update_manifest
from dicom_ai.models.common.crop import crop_breast
from dicom_ai.models.manifest import OperatingPoint
from dicom_ai.models.nyu import model, published
from dicom_ai.models.nyu.config import Geometry, NyuConfig
from dicom_ai.models.nyu.engine import NyuEngine, RandomGenerators
from dicom_ai.models.nyu.model import load_networks
from dicom_ai.models.nyu.published import get_sample_path
from dicom_ai.settings.options import Precision
from tests.commands import run_dicom_ai
from tests.models.mirror import Response, serve_mirror
from tests.peers import find_program

OPERATING_POINT = OperatingPoint(
    threshold=0.1, sensitivity=0.9, specificity=0.6, exams=99, cancers=20, percentiles=(0, 1)
)
PATCH_MODEL = published.NYU2.patch


@pytest.fixture
def server(repository, publish, monkeypatch):
    publish(repository[0])
    with serve_mirror(repository[0]) as server:
        monkeypatch.setenv("DICOM_AI_NYU_SOURCE", server.address)
        yield server


def test_fetch_installs_both_models_and_shows_the_licence(server, capsys):
    result = run_dicom_ai(capsys, "models", "fetch")
    assert result.code == 0
    assert "Affero" in result.text
    assert [NyuConfig.from_manifest(find_bundle(name).manifest).architecture.heatmaps for name in ("nyu2", "nyu1")] == [
        True,
        False,
    ]
    assert find_bundle("nyu2").manifest.origin.caveat is None


def test_fetching_again_downloads_nothing_and_keeps_the_operating_point(server, capsys):
    run_dicom_ai(capsys, "models", "fetch")
    bundle = find_bundle("nyu2")
    update_manifest(bundle, bundle.manifest.model_copy(update={"operating_point": OPERATING_POINT}))
    assert run_dicom_ai(capsys, "models", "fetch").code == 0
    assert len(server.requested_paths) == 5
    assert find_bundle("nyu2").manifest.operating_point == OPERATING_POINT


BLOCK_PAGE = b"<!DOCTYPE html><html><head><title>Access denied</title></head><body>Category: file sharing</body></html>"


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (Response(200, b"start", {"Content-Length": "1000"}), "Could not download"),
        (Response(200, b"other bytes"), "corrupt"),
        (Response(200, BLOCK_PAGE), """a web page ("Access denied"), such as a proxy's block page"""),
        (Response(403, BLOCK_PAGE), "block page"),
        (Response(404, b""), "HTTP 404"),
        (Response(429, b"", {"Retry-After": "900"}), "asks for a pause of 900 s"),
    ],
)
def test_failed_download_names_its_cause_leaves_no_file_and_can_be_retried(server, capsys, response, cause):
    server.responses[PATCH_MODEL] = [response]
    result = run_dicom_ai(capsys, "models", "fetch")
    assert result.code == 1
    assert cause in result.text and (cause == "corrupt" or "corrupt" not in result.text)
    assert len(list((published.REPOSITORY.download_directory / "models").iterdir())) == 1
    assert not get_models_directory().exists()
    assert run_dicom_ai(capsys, "models", "fetch").code == 0
    assert server.requested_paths.count(published.NYU2.four_view) == 1


def test_fetch_honours_retry_after(server, capsys, monkeypatch):
    server.responses[PATCH_MODEL] = [Response(429, b"", {"Retry-After": "7"}), Response(503, b"", {"Retry-After": "2"})]
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=(delays := []).append))
    assert run_dicom_ai(capsys, "models", "fetch", "nyu2").code == 0
    assert delays == [7, 2]


def test_fetch_continues_without_an_optional_file_and_retries_it_next_time(server, capsys):
    server.responses[published.NYU2.one_image] = [Response(404, b"")]
    result = run_dicom_ai(capsys, "models", "fetch")
    assert result.code == 0 and "HTTP 404" in result.text and "nyu2 has no one-image form" in result.text
    assert load_networks(find_bundle("nyu1")).one_image_heads
    run_dicom_ai(capsys, "models", "fetch")
    assert load_networks(find_bundle("nyu2")).one_image_heads


def test_interrupted_bundle_replacement_loses_nothing(server, capsys, monkeypatch):
    run_dicom_ai(capsys, "models", "fetch", "nyu2")
    bundle = find_bundle("nyu2")
    update_manifest(bundle, bundle.manifest.model_copy(update={"operating_point": OPERATING_POINT}))
    rename = Path.rename

    def interrupt_final_rename(path, target):
        if target == bundle.directory:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", interrupt_final_rename)
        assert run_dicom_ai(capsys, "models", "fetch", "nyu2").code == 130
    assert find_bundle("nyu2").read_weights() and find_bundle("nyu2").manifest.operating_point == OPERATING_POINT
    run_dicom_ai(capsys, "models", "fetch", "nyu2")
    assert (find_bundle("nyu2").directory, find_bundle("nyu2").manifest.operating_point) == (
        bundle.directory,
        OPERATING_POINT,
    )


@pytest.fixture
def samples(repository, server, publish, monkeypatch):
    """Small sample exams, whose published scores are replaced by those of one run over all four."""
    directory, sources = repository
    (directory / "sample_data" / "images").mkdir(parents=True)
    generator, generators, scores = np.random.default_rng(0), RandomGenerators(), []
    engine = NyuEngine(sources["nyu2"], Geometry(rounds=1), Precision.FP32, "cpu")
    monkeypatch.setattr(
        model, "NyuEngine", lambda networks, geometry, *rest: NyuEngine(networks, Geometry(rounds=1), *rest)
    )
    for exam in range(4):
        images = {view: np.pad(generator.integers(1, 2**16, (300, 220), np.uint16), (0, 60)) for view in View}
        for view, image in images.items():
            cv2.imwrite(str(directory / get_sample_path(exam, view)), image[:, :: 1 if view.side is Side.LEFT else -1])
        crops = [crop_breast(image, view, Geometry()) for view, image in images.items()]
        scores.append(engine.score_exam(crops, engine.compute_patch_grids(crops, generators), generators).outputs)
        if exam == 0:
            one_image_scores = engine.score_image(crops[0], engine.compute_patch_grids(crops[:1])[0]).outputs
    publish(directory)
    monkeypatch.setitem(published.NYU2.__dict__, "sample_scores", scores)
    monkeypatch.setitem(published.NYU2.__dict__, "one_image_scores", one_image_scores)
    return directory / "sample_data" / "images", scores


def test_verify_compares_with_the_published_scores(samples, server, capsys):
    directory, scores = samples
    run_dicom_ai(capsys, "models", "fetch")
    result = run_dicom_ai(capsys, "models", "verify", "nyu2")
    assert (result.code, result.text.count("ok    ")) == (0, 10)
    assert len(server.requested_paths) == 5 + 16

    scores[2] = scores[2] + 0.002
    result = run_dicom_ai(capsys, "models", "verify", "nyu2", "--samples", directory)
    assert (result.code, result.text.count("FAILED fp32"), result.text.count("FAILED")) == (1, 1, 1)

    (directory / "3_R_CC.png").write_bytes(b"another image")
    assert "3_R_CC.png is not NYU's" in run_dicom_ai(capsys, "models", "verify", "nyu2", "--samples", directory).text
    assert "published no scores" in run_dicom_ai(capsys, "models", "verify", "phantom").text


def test_fetch_trusts_a_certificate_authority_in_the_system_store(repository, publish, capsys, monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=proxy",
        "-keyout",
        key,
        "-out",
        certificate,
    ]
    subprocess.run([find_program("openssl"), *request, "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    publish(repository[0])
    with serve_mirror(repository[0], context) as server:
        monkeypatch.setenv("DICOM_AI_NYU_SOURCE", server.address)
        assert "add its certificate authority" in run_dicom_ai(capsys, "models", "fetch", "nyu1").text
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))  # where OpenSSL finds the system's store
        assert run_dicom_ai(capsys, "models", "fetch", "nyu1").code == 0
