"""Workers are assigned GPUs from torch's count, which ONNX Runtime may be unable to use."""

from pathlib import Path

import pytest

from dicom_ai import score
from dicom_ai.inference import pipeline
from dicom_ai.models.installing import import_model
from dicom_ai.models.protocol import DeviceUnavailableError, ImportRequest
from scp.settings import NodeSettings
from scp.workers import process
from tests.models.onnx.graphs import write_onnx

onnx_model = pytest.importorskip("dicom_ai.models.onnx.model")

STUDY = Path(__file__).parents[3] / "sample_studies" / "left_cancer"


@pytest.fixture(autouse=True)
def install_cpu_only_model(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_model.onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    import_model(ImportRequest(write_onnx(tmp_path), "mine"))


def test_node_worker_falls_back_to_cpu_only_for_auto(monkeypatch):
    monkeypatch.setattr(process, "keep_freed_memory", lambda: None)
    analyser, _ = process.load_model(NodeSettings(model="mine", device="auto"), "cuda:1")
    assert analyser.manifest.name == "mine"
    with pytest.raises(DeviceUnavailableError):
        process.load_model(NodeSettings(model="mine", device="cuda"), "cuda:1")


def test_cluster_worker_falls_back_to_cpu_only_for_auto(monkeypatch):
    monkeypatch.setattr(pipeline, "_select_worker_device", lambda device: "cuda:1")
    assert score(STUDY, "mine", device="auto")[0]["status"] == "scored"
    with pytest.raises(DeviceUnavailableError):
        score(STUDY, "mine", device="cuda")
