"""The commands of `dicom-ai-scp`, run as an administrator runs them."""

import re
import signal
import socket
import subprocess

import psutil
import pytest
from pydicom import dcmread
from typer.testing import CliRunner

from dicom_ai.inference import score
from dicom_ai.phantom import make_study
from dicom_ai.tables.reading import read_table
from scp.cli.app import app
from scp.database.schema import Stage
from tests.peers import find_free_port, find_program, wait_until
from tests.scp.harness import (
    COMMAND,
    Archive,
    create_stub_node,
    find_study_record,
    load_stub_model,
    open_records,
    run_command,
    run_node_process,
    wait_until_finished,
)


def get_comparable_content(result):
    """Return the parts of `result` that do not depend on when it was created."""
    sources = [source.ReferencedSOPInstanceUID for source in result.get("SourceImageSequence", [])]
    numeric_values = [element.value for element in result.iterall() if element.keyword == "NumericValue"]
    return result.SOPClassUID, result.SeriesDescription, sources, numeric_values


def test_serve_matches_analyze_and_score_when_storescu_sends_a_study(tiny_model, tmp_path):
    study, port, data_dir = make_study(1), find_free_port(), tmp_path / "node"
    paths = study.save(tmp_path / "study")
    (tmp_path / "settings.toml").write_text("quiet_s = 0.3\n[limits]\nfree_disk_mb = 0")
    options = ["--model", tiny_model, "--results", "overlay,cad", "--settings", tmp_path / "settings.toml"]
    with (
        Archive() as archive,
        socket.create_server(("127.0.0.1", 0)) as unresponsive_server,
        run_node_process(
            tmp_path / "log",
            *("--port", port, "--status-port", 0, "--ae-title", "AI", "--data-dir", data_dir, *options),
            *("--destination", archive.to_destination().address),
            *("--destination", f"SILENT@127.0.0.1:{unresponsive_server.getsockname()[1]}"),
        ) as node,
        open_records(data_dir) as records,
    ):
        subprocess.run([find_program("storescu"), "-aec", "AI", "127.0.0.1", str(port), *paths], check=True)
        wait_until(lambda: any(destination.delivered for destination in records.list_destinations()))
        assert "is running" in run_command("status", "--data-dir", data_dir)
        assert not any("torch" in region.path for region in psutil.Process(node.pid).memory_maps())
        children = psutil.Process(node.pid).children()
        node.send_signal(signal.SIGTERM)
        assert node.wait(60) == 0
        wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    log = (tmp_path / "log").read_text()
    assert log.endswith("Stopped\n") and "Traceback" not in log
    assert not any(str(study.datasets[0].get(key)) in log for key in ("PatientID", "PatientName", "StudyInstanceUID"))
    status = run_command("status", "--data-dir", data_dir)
    assert "is not running" in status and "1 delivering" in status

    assert "files: 5; Malignant score 0." in run_command("analyze", *paths, "--output", tmp_path / "out", *options)
    offline_results = list(map(dcmread, (tmp_path / "out").glob("*/*.dcm")))
    assert sorted(map(get_comparable_content, offline_results)) == sorted(map(get_comparable_content, archive.received))
    run_command("export", "--data-dir", data_dir, "--output", tmp_path / "scores.csv")
    (tmp_path / "labels.csv").write_text("patient_id,cancer\n")
    assert "Choose another" in run_command("export", "--data-dir", data_dir, "--output", tmp_path / "labels.csv")
    assert (tmp_path / "labels.csv").read_text() == "patient_id,cancer\n"
    (row,), table = score(paths, tiny_model), read_table(tmp_path / "scores.csv")
    assert list(table.columns)[: len(row)] == list(row)
    assert (table.columns["patient_id"], table.parse_numbers("malignant")) == (["PHANTOM-01"], [row["malignant"]])


@pytest.mark.parametrize(("marking_level", "is_side_named"), [(0.39, True), (0.41, False)])
def test_analyze_names_a_side_only_when_it_reaches_the_site_marking_level(
    tiny_model, tmp_path, home, monkeypatch, marking_level, is_side_named
):
    monkeypatch.setattr("scp.workers.process.load_model", load_stub_model)  # scores each breast 0.4
    (home / "settings.toml").write_text(f"[results]\nmarking_level = {marking_level}")
    paths = make_study(1).save(tmp_path / "study")
    output = run_command("analyze", *paths, "--model", tiny_model, "--results", "report", "--output", tmp_path / "out")
    assert "Malignant score 0.4" in output
    assert ("Highest in the" in output) == is_side_named


def test_send_retry_and_discard_take_effect_when_the_node_is_running(tiny_model, tmp_path, home):
    first_study, second_study = make_study(1), make_study(2)
    for name, study in (("a", first_study), ("b", second_study)):
        study.save(tmp_path / "studies" / name)
    with Archive() as archive, create_stub_node(tiny_model, tmp_path, destinations=[archive.to_destination()]) as node:
        (home / "settings.toml").write_text(f'port = {node.port}\ndata_dir = "{node.settings.data_dir}"')
        archive.status = 0xA900
        assert "Files sent to DICOM_AI@127.0.0.1" in run_command("send", tmp_path / "studies")
        for study in (first_study, second_study):
            assert wait_until_finished(node.records, study.datasets).stage is Stage.FAILED
        assert "archive: it refused" in run_command("status").partition("Failed studies")[2]
        assert "has no study #3" in run_command("discard", "#2", "#3")
        run_command("discard", "#2")
        archive.status = 0
        assert "queue: 1" in run_command("retry")
        assert wait_until_finished(node.records, first_study.datasets).stage is Stage.DELIVERED
        assert find_study_record(node.records, second_study.datasets).stage is Stage.IGNORED
        run_command("retry", first_study.datasets[0].StudyInstanceUID)
        wait_until_finished(node.records, first_study.datasets)
    results = archive.get_study_results(first_study.datasets)
    assert (len(results), len({result.SOPInstanceUID for result in results})) == (6, 2)


def test_init_writes_settings_and_check_reports_an_unreachable_destination(tiny_model, home):
    assert "Wrote" in run_command("init")
    assert "exists already" in run_command("init")
    assert "dicom-ai models fetch" in run_command("check")
    with Archive() as archive:
        ports = {"up": archive.port, "down": find_free_port()}
        with (home / "settings.toml").open("a") as file:
            file.write("[limits]\nfree_disk_mb = 0\n")
            for name, port in ports.items():
                file.write(f'[[destinations]]\nname = "{name}"\nae_title = "A"\nhost = "127.0.0.1"\nport = {port}\n')
        output = run_command("check", "--model", tiny_model)
    assert [line.split()[0] for line in output.splitlines()[:6]] == ["ok"] * 5 + ["FAILED"]
    assert "destination down: cannot connect" in output and "1 of 6 checks failed" in output
    assert not archive.received


@pytest.mark.parametrize(
    ("text", "exposed"),
    [
        ("", None),
        ('[[destinations]]\nname = "a"\nurl = "http://127.0.0.1:PORT/"\ntoken = "secret"', "settings.toml"),
        ('[[destinations]]\nname = "a"\nurl = "http://127.0.0.1:PORT/"\ntoken = { file = "other" }', "other"),
        ('[tls]\ncertificate = "settings.toml"\nkey = "other"\ntrusted = "settings.toml"', "other"),
        ('[[rules]]\nname = "opted out"\naction = "pass-over"\npatients = "other"', "other"),
    ],
)
def test_check_reports_secret_files_that_other_users_can_read(tmp_path, text, exposed):
    arguments = ("check", "--settings", tmp_path / "settings.toml", "--data-dir", tmp_path / "node", "--model", "none")
    for name, content in (("settings.toml", text), ("other", "123")):
        (tmp_path / name).write_text(content.replace("PORT", str(find_free_port())))
        (tmp_path / name).chmod(0o644)
    assert re.findall(r"chmod o-r?w .*/(\S+)", run_command(*arguments)) == ([exposed] if exposed else [])
    (tmp_path / "settings.toml").chmod(0o646)
    assert re.search(r"chmod o-r?w .*/settings.toml", run_command(*arguments))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve --host 0.0.0.0", "senders must list"),
        ("serve --allow 192.0.2.1", "is not AE@ADDRESS"),
        ("serve --destination PACS", "is none of"),
        ("analyze . --output out --results heat", "'heat' is not one of overlay"),
        ("analyze . --output out", "dicom-ai models fetch"),
        ("status", "No node has run in"),
        ("send .", "no DICOM files"),
        ("pull --output out", "either --accessions"),
        ("pull --output out --since 2020-01-01", "Name the PACS"),
        ("pull --output out --since 2020-01-01 --pacs ./folder", "is not AE@HOST:PORT"),
    ],
)
def test_command_prints_the_error_when_arguments_are_wrong(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message.lower() in run_command(*arguments.split()).lower()


@pytest.mark.parametrize(
    "arguments",
    [
        "serve --port 70000",
        "serve --allow PACS",
        "send . --to PACS",
        "pull --output out --since 2020-01-01 --pacs 127.0.0.1:1",
        "pull --output out --since 2020-01-02 --until 2020-01-01 --pacs PACS@127.0.0.1:1",
        "export --output scores.xlsx",
    ],
)
def test_command_exits_with_2_when_an_option_value_is_invalid(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(app, arguments.split()).exit_code == 2


def test_serve_fails_when_the_default_model_is_not_installed(home):
    result = subprocess.run([*COMMAND, "serve"], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: The model nyu2 is not installed")
    assert not list(home.iterdir())
