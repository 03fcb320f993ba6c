"""Inference options. `--help` imports this module, so it must not import large libraries."""

from enum import StrEnum

DEFAULT_MODEL = "nyu2"


class Precision(StrEnum):
    """The floating-point precision of inference."""

    FAST = "fast"  # the fastest precision that agrees with fp32 on this machine
    FP32 = "fp32"  # reproduces the published code


class Device(StrEnum):
    """The device for inference. AUTO selects a GPU if one is available."""

    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"
