"""Selecting the device that a model runs on, and the floating-point type that it computes in."""

import logging
import warnings
from functools import cache

import torch
from torch.nn import functional

from dicom_ai.errors import DicomAiError
from dicom_ai.models.common.threads import global_state_lock
from dicom_ai.settings.options import Device, Precision

FP32 = "fp32"  # the compute precision of the published code
MIN_WIDTH_FOR_16_BITS = 16  # channels of the backbone's first stage; narrower layers are no faster in 16 bits

log = logging.getLogger(__name__)


def select_device(name: str) -> torch.device:
    """Return the device for `name`, which is `auto`, `cpu`, `cuda`, or a GPU's index as in `cuda:1`.

    Raises:
        DicomAiError: The GPU does not exist, or fails a test convolution.
    """
    if name == Device.AUTO:
        return _select_default_device()
    device = torch.device(str(name))
    if device.type == Device.CUDA:
        if (device.index or 0) >= torch.cuda.device_count():
            raise DicomAiError(f"torch {torch.__version__} finds no GPU '{name}' here. Use the device cpu or auto.")
        if error := _find_gpu_error(device):
            raise DicomAiError(f"{error} Use the device cpu or auto, or install a torch that is built for this GPU.")
    return device


def count_usable_gpus() -> int:
    """Return the number of GPUs that the device `auto` can use."""
    return torch.cuda.device_count() if _select_default_device().type == Device.CUDA else 0


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 in hardware. Emulated bfloat16 is slower than fp32."""
    if device.type == Device.CUDA:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # ATEN_CPU_CAPABILITY can turn it off
    return uses_avx512 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def select_dtype(precision: Precision, backbone_width: int, device: torch.device) -> torch.dtype:
    """Return bfloat16 if `precision` allows it and it is faster for `backbone_width` on `device`, or else float32."""
    is_faster = backbone_width >= MIN_WIDTH_FOR_16_BITS and has_bfloat16(device)
    return torch.bfloat16 if precision == Precision.FAST and is_faster else torch.float32


def format_dtype(dtype: torch.dtype) -> str:
    """Return the name by which results report `dtype`."""
    return FP32 if dtype is torch.float32 else str(dtype).removeprefix("torch.")


def describe_device(device: torch.device) -> str:
    """Return the hardware of `device` and torch's version, which together determine the rounding of results."""
    is_gpu = device.type == Device.CUDA
    hardware = torch.cuda.get_device_name(device) if is_gpu else torch.backends.cpu.get_cpu_capability()
    return f"{hardware}, torch {torch.__version__}"


@cache
def _select_default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device(Device.CPU.value)
    gpu = torch.device(Device.CUDA.value)
    if error := _find_gpu_error(gpu):
        log.warning("%s Using the CPU instead.", error)
        return torch.device(Device.CPU.value)
    return gpu


def _find_gpu_error(gpu: torch.device) -> str | None:
    """Return the error of a test convolution on `gpu`, or None. torch also lists GPUs for which it has no kernels."""
    try:
        with global_state_lock, warnings.catch_warnings(action="ignore"):  # torch's warning repeats the error
            ones = torch.ones((1, 1, 3, 3), device=gpu)
            functional.conv2d(ones, ones).relu().item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return f"torch {torch.__version__} cannot run on this GPU ({cause})."
    return None
