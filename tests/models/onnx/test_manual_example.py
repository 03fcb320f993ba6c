"""Runs the example in docs/models.md, from a torch model to results in a real PACS."""

import re
import shlex
import subprocess
import sys
from io import BytesIO
from pathlib import Path

from pydicom import dcmread

from dicom_ai.tables.reading import read_table
from tests.commands import run_dicom_ai
from tests.models.onnx.graphs import skip_without_onnx
from tests.peers import find_free_port, run_orthanc, wait_until
from tests.scp.harness import run_node_process

ROOT = Path(__file__).parents[3]


def test_manual_example_delivers_results_to_pacs(tmp_path, monkeypatch, capsys):
    skip_without_onnx()
    page = (ROOT / "docs" / "models.md").read_text(encoding="utf-8")
    section = page.partition("## Your own model")[2].partition("### The description")[0]
    monkeypatch.chdir(tmp_path)
    Path("sample_studies").symlink_to(ROOT / "sample_studies")
    export, description = (
        re.sub(r"^   ", "", block, flags=re.M) for block in re.findall(r"```\w+\n(.*?)```", section, re.S)
    )
    subprocess.run([sys.executable, "-c", export], check=True)
    Path("spots/model.toml").write_text(description)
    (serve,) = map(shlex.split, re.findall(r"^ +dicom-ai-scp (.*)", section, re.M))
    for arguments in map(shlex.split, re.findall(r"^ +dicom-ai (.*)", section, re.M)):
        outcome = run_dicom_ai(capsys, *arguments)
        assert outcome.code == 0 and "Warning" not in outcome.text, outcome.text
    assert read_table(Path("spots.csv")).columns["status"] == ["scored"] * 3

    port = find_free_port()
    Path("quick.toml").write_text("quiet_s = 0.2\nlimits.free_disk_mb = 0")
    node = {"ai": {"AET": "DICOM_AI", "Host": "127.0.0.1", "Port": port}}
    with run_orthanc(tmp_path / "orthanc", DicomModalities=node) as pacs:
        options = [argument.replace("192.0.2.10:4242", f"127.0.0.1:{pacs.dicom_port}") for argument in serve[1:]]
        assert options != serve[1:], "the example's PACS address was not replaced with the loopback address"
        with run_node_process(Path("log"), *options, "--port", port, "--status-port", 0, "--settings", "quick.toml"):
            for path in Path("sample_studies/left_cancer").glob("*.dcm"):
                pacs.request_bytes("/instances", path.read_bytes())
            pacs.request_bytes("/modalities/ai/store", pacs.request_json("/studies")[0].encode())
            wait_until(lambda: len(pacs.request_json("/instances")) == 4 + 6)
        stored = [
            dcmread(BytesIO(pacs.request_bytes(f"/instances/{name}/file"))) for name in pacs.request_json("/instances")
        ]
    results = [dataset for dataset in stored if dataset.Modality != "MG"]
    assert {result.ContributingEquipmentSequence[0].ManufacturerModelName for result in results} == {"spots"}
    assert all(
        "site's own model" in result.ContributingEquipmentSequence[0].ContributionDescription for result in results
    )
