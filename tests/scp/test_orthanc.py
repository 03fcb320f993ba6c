"""The node and `pull` with a real Orthanc."""

import time
from copy import deepcopy
from datetime import date, datetime
from io import BytesIO

import pytest
from pydicom import dcmread, uid
from typer.testing import CliRunner

from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.find import find_studies
from dicom_ai.mammogram.read import read_exam
from dicom_ai.phantom import make_study
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC
from dicom_ai.settings.reading import ReadingSettings
from scp.cli.app import app
from scp.database.schema import Stage
from scp.delivery import probe_destination, send_files
from scp.errors import RejectedError
from scp.network.query import query_image_uids, query_studies_since
from scp.network.retrieve import retrieve_study
from scp.network.store_handler import StoreHandler
from scp.settings import Destination, Limits, Pacs
from tests.mammogram.images import make_rejection_note
from tests.peers import find_free_port, run_orthanc, wait_until
from tests.scp.harness import Archive, create_stub_node, get_study_uid, wait_until_finished
from tests.scp.workflow.local_node import copy_images, create_exam, retake_exam

FORWARD_ALL_SCRIPT = "function OnStoredInstance(id, tags, metadata, origin) SendToModality(id, 'ai') end"


def upload_datasets(pacs, datasets):
    for dataset in datasets:
        content = BytesIO()
        dataset.save_as(content, enforce_file_format=True)
        pacs.request_bytes("/instances", content.getvalue())


def build_orthanc_tls_settings(tls):
    return {
        "DicomTlsEnabled": True,
        "DicomTlsCertificate": str(tls.certificate),
        "DicomTlsPrivateKey": str(tls.key),
        "DicomTlsTrustedCertificates": str(tls.trusted),
    }


def download_results(pacs):
    datasets = [
        dcmread(BytesIO(pacs.request_bytes(f"/instances/{name}/file"))) for name in pacs.request_json("/instances")
    ]
    return sorted((dataset for dataset in datasets if dataset.Modality != "MG"), key=lambda dataset: dataset.Modality)


@pytest.mark.parametrize("transport", ["C-STORE over TLS", "STOW-RS"])
def test_node_does_not_loop_when_the_pacs_forwards_every_object(
    tiny_model, tmp_path, new_study, tls_factory, transport
):
    (tmp_path / "route.lua").write_text(FORWARD_ALL_SCRIPT)
    port, use_tls, study = find_free_port(), "TLS" in transport, new_study()
    settings = {
        "LuaScripts": [str(tmp_path / "route.lua")],
        "DicomModalities": {"ai": {"AET": "DICOM_AI", "Host": "127.0.0.1", "Port": port, "UseDicomTls": use_tls}},
        **build_orthanc_tls_settings(tls_factory("peer")),
        "DicomTlsEnabled": use_tls,
    }
    with run_orthanc(tmp_path / "orthanc", **settings) as pacs:
        tls = tls_factory("node") if use_tls else None
        address = {"ae_title": "PACS", "host": "127.0.0.1", "port": pacs.dicom_port, "tls": tls}
        destination = Destination(name="pacs", **(address if use_tls else {"url": f"{pacs.url}/dicom-web"}))
        senders = [{"ae_title": "PACS", "address": "127.0.0.1"}]
        with create_stub_node(
            tiny_model, tmp_path, port=port, tls=tls, senders=senders, destinations=[destination]
        ) as node:
            probe_destination(destination, "DICOM_AI")
            upload_datasets(pacs, study)
            record = wait_until_finished(node.records, study)
            wait_until(lambda: node.get_health().object_counts == {"kept": 4, "passed over": 2})
            time.sleep(3 * node.settings.quiet_s)
            assert (record.stage, node.records.list_studies()) == (Stage.DELIVERED, [record])
        summary_image, report = download_results(pacs)
    assert summary_image.file_meta.TransferSyntaxUID == uid.JPEGLSLossless
    assert (report.StudyInstanceUID, report.SOPClassUID) == (get_study_uid(study), uid.ComprehensiveSRStorage)


@pytest.fixture(scope="module")
def populated_pacs(tmp_path_factory):
    """An Orthanc with three studies on three days. The first also has a For Processing image and a compressed view."""
    studies, move_port = [list(make_study(seed).datasets) for seed in (1, 2, 3)], find_free_port()
    for day, study in enumerate(studies, 1):
        for image in study:
            image.update({"StudyDate": f"2020010{day}", "AccessionNumber": f"00{day}"})
    studies[0][0].compress(uid.JPEGLSLossless, generate_instance_uid=False)
    raw_image = deepcopy(studies[0][1])
    raw_image.update({"SOPClassUID": uid.DigitalMammographyXRayImageStorageForProcessing, "SOPInstanceUID": "2.25.1"})
    modalities = {"pull": ["DICOM_AI_PULL", "127.0.0.1", move_port]}
    with run_orthanc(tmp_path_factory.mktemp("orthanc"), DicomModalities=modalities) as pacs:
        upload_datasets(pacs, [*studies[0], raw_image, *studies[1], *studies[2]])
        yield pacs, studies, move_port


def run_pull(pacs, output, *options):
    arguments = ["pull", "--pacs", f"PACS@127.0.0.1:{pacs.dicom_port}", "--output", output, "--pause-s", 0, *options]
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_pull_stops_and_names_the_directory_when_the_disk_is_full(populated_pacs, tmp_path, home):
    (home / "settings.toml").write_text("[limits]\nfree_disk_mb = 1_000_000_000\n")
    error = run_pull(populated_pacs[0], tmp_path / "pulled", "--since", "2020-01-01", "--until", "2020-01-03").exception
    assert error.filename == str(tmp_path / "pulled") and "limits.free_disk_mb" in error.strerror


@pytest.mark.parametrize("use_move", [False, True])
def test_pull_retrieves_by_date_and_by_accession_number_without_duplicates(populated_pacs, tmp_path, use_move):
    pacs, studies, move_port = populated_pacs
    options, output = ["--move-port", move_port] * use_move, tmp_path / "pulled"
    result = run_pull(pacs, output, "--since", "2019-12-31", "--until", "20200102", *options)
    assert "2 fetched, 0 already there, 0 failed" in result.output, result.exception
    (tmp_path / "list.txt").write_text("001\n003\n\n404\n")
    result = run_pull(pacs, output, "--accessions", tmp_path / "list.txt", *options)
    assert "1 fetched, 1 already there, 0 failed, 1 not found" in result.output, result.exception
    file_counts = {study.study_instance_uid: len(study.files) for study in find_studies([output])}
    assert file_counts == dict(zip(map(get_study_uid, studies), (5, 4, 4), strict=True))
    for image in studies[0]:
        pulled = dcmread(output / get_study_uid(studies[0]) / f"{image.SOPInstanceUID}.dcm")
        assert (pulled.pixel_array == image.pixel_array).all()
    assert not download_results(pacs)


def test_pull_retrieves_a_study_that_the_previous_pull_missed(populated_pacs, tmp_path):
    pacs, studies, move_port = populated_pacs
    date_options = ["--since", "2020-01-02", "--until", "2020-01-02"]
    result = run_pull(pacs, tmp_path, *date_options, "--move-port", find_free_port())
    assert isinstance(result.exception, DicomAiError) and "check that it sends DICOM_AI_PULL to port" in result.output
    with pytest.raises(DicomAiError, match="no DICOM files"):
        find_studies([tmp_path])
    with Archive(classes=[studies[1][0].SOPClassUID]) as node:
        result = run_pull(
            pacs, tmp_path, *date_options, "--move-port", move_port, "--forward-to", node.to_destination().address
        )
    assert "1 fetched" in result.output
    assert len(node.get_study_results(studies[1])) == 4


def test_pull_fails_when_the_pacs_does_not_know_the_ae_title(populated_pacs, tmp_path, home):
    pacs, *_ = populated_pacs
    (home / "settings.toml").write_text('[pacs]\nae_title = "P"\nhost = "p"\nport = 1\nown_ae_title = "STRANGER"')
    assert isinstance(
        run_pull(pacs, tmp_path, "--since", "2020-01-01", "--until", "2020-01-01").exception, DicomAiError
    )


def test_stow_authenticates_with_a_password(tmp_path, new_study):
    new_study()[0].save_as(path := tmp_path / "image.dcm", enforce_file_format=True)
    with run_orthanc(tmp_path / "orthanc", AuthenticationEnabled=True, RegisteredUsers={"ai": "pâss word"}) as pacs:
        address = {"name": "web", "url": f"{pacs.url}/dicom-web", "user": "ai"}
        with pytest.raises(DicomAiError, match="401") as refusal:
            send_files([path], Destination(**address, password="wrong"))
        assert not isinstance(refusal.value, RejectedError)
        probe_destination(Destination(**address, password="pâss word"), "DICOM_AI")
        send_files([path], Destination(**address, password="pâss word"))


@pytest.mark.parametrize("use_move", [False, True])
def test_pull_retrieves_over_tls(tmp_path, home, new_study, tls_factory, use_move):
    port, study = find_free_port(), new_study(StudyDate="20200101")
    modality = {"AET": "DICOM_AI_PULL", "Host": "127.0.0.1", "Port": port, "UseDicomTls": True}
    with run_orthanc(
        tmp_path / "orthanc", DicomModalities={"pull": modality}, **build_orthanc_tls_settings(tls_factory("peer"))
    ) as pacs:
        upload_datasets(pacs, study)
        tls_keys = "".join(f"{key} = '{path}'\n" for key, path in tls_factory("node"))
        (home / "settings.toml").write_text(f"[pacs]\nae_title = 'P'\nhost = 'p'\nport = 1\n[pacs.tls]\n{tls_keys}")
        date_options = ["--since", "2020-01-01", "--until", "2020-01-01"]
        result = run_pull(pacs, tmp_path / "pulled", *date_options, *["--move-port", port] * use_move)
    assert "1 fetched" in result.output, result.exception
    assert [len(pulled_study.files) for pulled_study in find_studies([tmp_path / "pulled"])] == [4]


@pytest.mark.parametrize("admitted", [False, True])
def test_pull_keeps_synthetic_2d_pixels_only_when_admitted(populated_pacs, tmp_path, home, new_study, admitted):
    pacs, *_ = populated_pacs
    accession_number = f"80{admitted:d}"
    synthetic = {"ImageType": ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"], "SeriesDescription": "C-View"}
    upload_datasets(pacs, new_study(AccessionNumber=accession_number, StudyDate="20220101", **synthetic))
    (home / "settings.toml").write_text(
        f"[[devices]]\nmanufacturer = 'phantom'\nsynthetic_2d = {str(admitted).lower()}"
    )
    (tmp_path / "list.txt").write_text(accession_number)
    assert "1 fetched" in run_pull(pacs, tmp_path / "pulled", "--accessions", tmp_path / "list.txt").output
    assert ["PixelData" in dcmread(file) for file in (tmp_path / "pulled").rglob("*.dcm")] == [admitted] * 4


def test_pull_fails_a_study_that_has_no_mammography_series(populated_pacs, tmp_path, new_study):
    pacs, *_ = populated_pacs
    upload_datasets(pacs, new_study(Modality="US", AccessionNumber="900", StudyDate="20210101")[:1])
    (tmp_path / "list.txt").write_text("900\n")
    result = run_pull(pacs, tmp_path / "pulled", "--accessions", tmp_path / "list.txt")
    assert "0 fetched" in result.output and "no series" in result.output


@pytest.mark.parametrize("use_move", [False, True])
def test_retrieve_study_receives_the_images_that_the_query_lists(populated_pacs, tmp_path, use_move):
    server, studies, move_port = populated_pacs
    pacs = Pacs(ae_title="PACS", host="127.0.0.1", port=server.dicom_port, move_port=move_port if use_move else None)
    listed_uids, received_objects = query_image_uids(pacs, get_study_uid(studies[1])), []
    retrieve_study(
        pacs, get_study_uid(studies[1]), StoreHandler(tmp_path, Limits(free_disk_mb=0), received_objects.append)
    )
    assert (
        listed_uids
        == {image.SOPInstanceUID for image in studies[1]}
        == {received_object.sop_uid for received_object in received_objects}
    )
    assert query_image_uids(pacs, "2.25.404") == set()


def test_query_bisects_by_time_of_day_when_the_response_is_truncated(tmp_path, new_study):
    today = f"{date.today():%Y%m%d}"
    times = {
        today: ["", "000000", "0800", "080001.5", "115959.999", "12", "1200", "120001", "235959.9"],
        "20200101": ["093000"] * 4,
        "20200102": ["093000"],
    }
    study_datetimes = [(day, study_time) for day in times for study_time in times[day]]
    image, study_uids = new_study()[0], {day: set() for day in times}
    limits = {"LimitFindResults": 3, "LimitFindInstances": 1, "DicomAlwaysAllowFind": True, "DicomAlwaysAllowGet": True}
    with run_orthanc(tmp_path / "orthanc", **limits) as server:
        for index, (day, study_time) in enumerate(study_datetimes, 1):
            uids = {f"{level}InstanceUID": f"2.25.{index}.{len(level)}" for level in ("Study", "Series", "SOP")}
            image.update({"StudyDate": day, "StudyTime": study_time, **uids})
            study_uids[day].add(image.StudyInstanceUID)
            upload_datasets(server, [image])
        pacs = Pacs(ae_title="PACS", host="127.0.0.1", port=server.dicom_port)
        assert sorted(query_studies_since(pacs, datetime.now())) == sorted(study_uids[today])

        result = run_pull(server, tmp_path / "pulled", "--since", "2020-01-01", "--until", "2020-01-02")
        assert "4 fetched" in result.output and "truncated its response for 20200101" in result.output
        assert isinstance(result.exception, DicomAiError)

        image.SOPInstanceUID = "2.25.99"
        upload_datasets(server, [image])
        with pytest.raises(DicomAiError, match="in full"):
            query_image_uids(pacs, image.StudyInstanceUID)


def test_pull_retrieves_rejection_notes_so_that_rejected_images_are_excluded(populated_pacs, tmp_path, new_study):
    pacs, *_ = populated_pacs
    study = new_study(StudyDate="20230101")
    note = make_rejection_note(study[0], SeriesInstanceUID="2.25.4", StudyDate="20230101")
    upload_datasets(pacs, [*study, note])
    assert "1 fetched" in run_pull(pacs, tmp_path, "--since", "2023-01-01", "--until", "2023-01-01").output
    (pulled,) = find_studies([tmp_path])
    assert list(read_exam(pulled, PHANTOM_INPUT_SPEC, ReadingSettings()).missing_views) == ["L-CC"]


def test_pull_forwards_implant_views_so_that_the_study_is_not_scored(populated_pacs, tiny_model, tmp_path):
    pacs, *_ = populated_pacs
    images = create_exam(datetime(2023, 2, 1, 9))
    upload_datasets(
        pacs, [*images, *copy_images(retake_exam(images, datetime(2023, 2, 1, 9, 4))[:1], ViewPosition="CCID")]
    )
    with create_stub_node(tiny_model, tmp_path, quiet_s=1) as node:
        date_options = ["--since", "2023-02-01", "--until", "2023-02-01"]
        result = run_pull(pacs, tmp_path / "pulled", *date_options, "--forward-to", f"DICOM_AI@127.0.0.1:{node.port}")
        assert "1 fetched" in result.output
        assert "implants" in wait_until_finished(node.records, images).reason
