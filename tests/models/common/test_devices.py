import logging

import pytest
import torch

from dicom_ai.errors import DicomAiError
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.common import devices
from dicom_ai.settings.options import Precision


@pytest.fixture
def gpu_without_kernels(monkeypatch):
    """A GPU that torch lists but has no kernels for, such as a V100 with a build for later cards."""
    ones = torch.ones

    def create_ones(*shape, device=None, **options):
        if device and torch.device(device).type == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for ...")
        return ones(*shape, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", create_ones)
    devices._select_default_device.cache_clear()
    yield
    devices._select_default_device.cache_clear()


def test_auto_falls_back_to_the_cpu_and_logs_the_cause(gpu_without_kernels, caplog):
    with caplog.at_level(logging.WARNING):
        assert find_bundle("phantom").load(Precision.FAST, "auto").engine.device.type == "cpu"
    assert "no kernel image" in caplog.text and "Using the CPU instead" in caplog.text
    assert devices.count_usable_gpus() == 0
    with pytest.raises(DicomAiError, match="cannot run on this GPU"):
        devices.select_device("cuda")


def test_select_device_names_a_missing_gpu():
    with pytest.raises(DicomAiError, match="no GPU 'cuda:99'"):
        devices.select_device("cuda:99")
