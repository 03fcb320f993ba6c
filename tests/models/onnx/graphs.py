"""A small ONNX model whose map peaks at the brightest region, and its model.toml."""

from importlib.util import find_spec

import numpy as np
import pytest

SHAPE = (256, 160)
DESCRIPTION = """
[input]
rows = 256
columns = 160
crop = "breast"
scaling = "0-1"

[malignant]
output = "logits"
index = 1
activation = "sigmoid"

[map]
output = "saliency"
index = 1
activation = "sigmoid"

[images]
working_rows = 416
min_rows = 300
coarsest_pitch_mm = 1.0
"""
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
spots (float[n, {channels}, 256, 160] image)
    => (float[n, 2] logits, float[n, 2] chances, float[n, 2, 64, 40] saliency) {{
    pooled = AveragePool <kernel_shape = [8, 8], strides = [4, 4], pads = [2, 2, 2, 2]> (image)
    saliency = Conv(pooled, weight, bias)
    logits = ReduceMean <axes = [2, 3], keepdims = 0> (saliency)
    chances = Softmax(logits)
}}
"""


def skip_without_onnx():
    """Skip the test if a package is missing. This does not import ONNX Runtime, which would start its telemetry."""
    for package in ("onnx", "onnxruntime"):
        if find_spec(package) is None:
            pytest.skip(f"{package} is not installed")


def write_onnx(directory, description=DESCRIPTION, *, graph=GRAPH, gain=12.0, channels=1, **save_options):
    skip_without_onnx()
    import onnx
    from onnx import numpy_helper, parser

    model = parser.parse_model(graph.format(channels=channels))
    weight = np.float32([-1, gain]).reshape(2, 1, 1, 1).repeat(channels, axis=1) / np.float32(channels)
    tensors = {"weight": weight, "bias": np.float32([0, -8])}
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in tensors.items())
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(model, directory / "spots.onnx", **save_options)
    (directory / "model.toml").write_text(description)
    return directory
