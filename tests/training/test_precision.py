"""The TF32 settings of a training run. They can be set and read without a GPU."""

import pytest
import torch
from lightning.fabric.accelerators import cuda

from dicom_ai.settings.options import Precision
from dicom_ai.training import loop
from dicom_ai.training.distributed import start_fabric
from dicom_ai.training.job import ProcessTopology
from dicom_ai.training.nyu import batch_norm
from dicom_ai.training.recipe import Mode, Recipe
from dicom_ai.training.train import train


def get_fp32_precisions():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


@pytest.fixture(autouse=True)
def host_tf32():
    """Enable TF32 as a host program does, after which torch's legacy TF32 getters raise."""
    previous_precisions = get_fp32_precisions()
    torch.backends.cudnn.conv.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision = previous_precisions


@pytest.mark.parametrize(("precision", "expected"), [(Precision.FP32, "ieee"), (Precision.FAST, "tf32")])
def test_full_training_disables_tf32_only_during_fp32_run(cohort, parent, monkeypatch, precision, expected):
    observed, train_epoch = [], loop.TrainingRun.train_epoch
    monkeypatch.setattr(
        loop.TrainingRun, "train_epoch", lambda *args: observed.append(get_fp32_precisions()) or train_epoch(*args)
    )
    train(cohort, parent, "local", Recipe(epochs=1), precision=precision)
    assert observed == [(expected, expected)]
    assert get_fp32_precisions() == ("tf32", "tf32")


def test_head_mode_disables_tf32_and_restores_it_when_interrupted(cohort, parent, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt(get_fp32_precisions())

    monkeypatch.setattr(batch_norm, "update_bn", interrupt)
    with pytest.raises(KeyboardInterrupt) as interruption:
        train(cohort, parent, "local", Recipe(Mode.HEAD), precision=Precision.FP32)
    assert interruption.value.args == (("ieee", "ieee"),)
    assert get_fp32_precisions() == ("tf32", "tf32")


def test_start_fabric_selects_gpu_when_host_has_enabled_tf32(monkeypatch):
    selected_devices = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(torch.cuda, "set_device", selected_devices.append)
    gpu = torch.device("cuda", 1)
    with pytest.raises(RuntimeError, match="matmul precision"):  # the reason for replacing Lightning's accelerator
        cuda.CUDAAccelerator().setup_device(gpu)

    assert start_fabric(ProcessTopology(), gpu, torch.float32).device == gpu
    assert selected_devices == [gpu]
