"""Input types and layouts, external data, versions, timeouts and devices."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from dicom_ai import DicomAiError, score
from dicom_ai.analyser import Analyser
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.read import read_exam
from dicom_ai.models.bundle import find_bundle, write_bundle
from dicom_ai.models.installing import import_model
from dicom_ai.models.protocol import DeviceUnavailableError, ImportRequest
from dicom_ai.phantom import make_study
from dicom_ai.settings.reading import ReadingSettings
from tests.models.onnx.exports import Network, export_network
from tests.models.onnx.graphs import DESCRIPTION, GRAPH, write_onnx

onnx_model = pytest.importorskip("dicom_ai.models.onnx.model")
importing = pytest.importorskip("dicom_ai.models.onnx.importing")
onnx = pytest.importorskip("onnx")

ROOT = Path(__file__).parents[3]
EXTERNAL_DATA = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.data"}


def import_directory(directory, name="mine"):
    return import_model(ImportRequest(directory, name))


def predict_phantom(directory):
    """Import `directory`, and return the breast scores and the maps for a phantom exam."""
    bundle = import_directory(directory, directory.name).bundle
    exam = read_exam(build_study(make_study(0).datasets), bundle.manifest.input, ReadingSettings())
    model = bundle.load("fp32", "cpu")
    prediction = model.predict(exam)
    return [breast.malignant for breast in prediction.breasts.values()], [image.heat for image in prediction.images]


def set_data_location(directory, location):
    model = onnx.load(directory / "spots.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = str(location)
    (directory / "spots.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("channels", "is_input_last", "is_map_last", "dtype", "tolerance"),
    [
        (1, True, True, torch.float32, 1e-5),
        (3, True, False, torch.float32, 1e-5),
        (3, False, False, torch.float16, 2e-3),  # float16 has 11 significant bits
        (3, True, True, torch.float16, 2e-3),
    ],
)
def test_layout_and_dtype_are_detected_and_preserve_results(
    tmp_path, channels, is_input_last, is_map_last, dtype, tolerance
):
    description = DESCRIPTION.replace(
        "crop =", f"channels = {channels}\nsubtract = {[0.1, 0.2, 0.4][:channels]}\ncrop ="
    )
    reference = Network(channels=channels).eval()
    variant = Network(channels=channels, is_input_last=is_input_last, is_map_last=is_map_last).to(dtype).eval()
    expected_scores, expected_maps = predict_phantom(export_network(tmp_path / "reference", reference, description))
    scores, maps = predict_phantom(export_network(tmp_path / "variant", variant, description))
    assert scores == pytest.approx(expected_scores, abs=tolerance)
    for heatmap, expected_heatmap in zip(maps, expected_maps, strict=True):
        np.testing.assert_allclose(heatmap.cells, expected_heatmap.cells, atol=tolerance)


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [('layout = "channels-last"', r"gives \(1, 256, 160, 1\)"), ('dtype = "float16"', "input is float32")],
)
def test_import_refuses_explicit_setting_that_contradicts_graph(tmp_path, setting, expected_message):
    with pytest.raises(DicomAiError, match=expected_message):
        import_directory(write_onnx(tmp_path, DESCRIPTION.replace("crop =", f"{setting}\ncrop =")))


def test_import_reads_hugging_face_cache_layout(tmp_path):
    network = Network(nn.Conv2d(2, 64, 3, padding=1), nn.Conv2d(64, 2, 3, padding=1)).eval()
    original = export_network(tmp_path / "original", network, external_data=True)
    assert (original / "model.onnx.data").stat().st_size > 0
    (snapshot := tmp_path / "snapshots" / "revision").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for index, path in enumerate(original.iterdir()):
        shutil.copy(path, tmp_path / "blobs" / str(index))
        (snapshot / path.name).symlink_to(f"../../blobs/{index}")
    result = import_directory(snapshot)
    assert result.bundle.read_weights() == onnx.load(original / "model.onnx").SerializeToString(deterministic=True)
    assert not result.warnings


def test_import_reports_symlink_target_in_another_directory(tmp_path):
    directory = write_onnx(tmp_path / "model", **EXTERNAL_DATA)
    (directory / "weights.data").symlink_to((directory / "weights.data").rename(tmp_path / "moved.data"))
    (warning,) = import_directory(directory).warnings
    assert "moved.data" in warning


@pytest.mark.parametrize("location", ["../outside.data", "{root}/outside.data", "link/outside.data"])
def test_import_refuses_data_location_outside_model_directory(tmp_path, location):
    directory = write_onnx(tmp_path / "model", **EXTERNAL_DATA)
    (directory / "weights.data").rename(tmp_path / "outside.data")
    (directory / "link").symlink_to(tmp_path)
    set_data_location(directory, location.format(root=tmp_path))
    with pytest.raises(DicomAiError, match="not a relative path inside the model's directory"):
        import_directory(directory)


def test_load_refuses_bundle_whose_graph_has_external_data(tmp_path, monkeypatch):
    """ONNX Runtime resolves a location against the working directory, and the weights hash does not cover that file."""
    manifest = import_directory(write_onnx(tmp_path / "model", **EXTERNAL_DATA)).bundle.manifest
    bundle = write_bundle(tmp_path / "bundle", manifest, (tmp_path / "model" / "spots.onnx").read_bytes())
    monkeypatch.chdir(tmp_path / "model")
    with pytest.raises(DicomAiError, match="keeps the tensor 'weight' in another file"):
        bundle.load("fp32", "cpu")


def test_import_names_oversized_truncated_or_missing_data(tmp_path, monkeypatch):
    write_onnx(tmp_path, **EXTERNAL_DATA)
    monkeypatch.setattr(importing, "MAX_MODEL_BYTES", (tmp_path / "spots.onnx").stat().st_size + 1)
    with pytest.raises(DicomAiError, match="over the limit"):
        import_directory(tmp_path)
    (tmp_path / "weights.data").write_bytes(b"1234")
    with pytest.raises(DicomAiError, match=r"weights\.data', which is truncated"):
        import_directory(tmp_path)
    (tmp_path / "weights.data").unlink()
    with pytest.raises(DicomAiError, match=r"weights\.data', which is missing"):
        import_directory(tmp_path)


@pytest.mark.parametrize(
    ("ir_version", "opset", "expected_version"),
    [(8, 99, "opset 99"), (99, 17, "IR version 99"), (99, 98, "opset 98")],
)
def test_import_names_version_that_is_too_new(tmp_path, ir_version, opset, expected_version):
    graph = GRAPH.replace("ir_version: 8", f"ir_version: {ir_version}").replace(": 17", f": {opset}")
    with pytest.raises(DicomAiError, match=rf"^The model uses .*{expected_version}.* too new.* supports up to"):
        import_directory(write_onnx(tmp_path, graph=graph))


@pytest.mark.parametrize("operator", ["Neg", "Identity"])
def test_import_times_out_on_endless_loop_only(tmp_path, monkeypatch, operator):
    def write_loop(trip_count):
        loop = f"""count = Constant <value_int = 2> ()  flag = Constant <value = bool {{{{1}}}}> ()
        looped = Loop ({trip_count}, flag, image) <body = step (int64 i, bool c, float[] x) => (bool d, float[] y) {{{{
            d = Identity(c)  y = {operator}(x) }}}}>
        pooled = """
        return write_onnx(tmp_path, graph=GRAPH.replace("(image)", "(looped)").replace("pooled = ", loop))

    import_directory(write_loop("count"), "finite")
    monkeypatch.setattr(importing, "LOOP_TIMEOUT_S", 0.2)
    with pytest.raises(DicomAiError, match=r"^The model timed out after 0\.2 s.*endless Loop"):
        import_directory(write_loop('""'), "endless")


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "cuda:1"])
def test_requested_gpu_never_falls_back_to_cpu(tmp_path, monkeypatch, device):
    monkeypatch.setattr(onnx_model.onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    import_directory(write_onnx(tmp_path))
    with pytest.raises(DeviceUnavailableError, match=f"device={device}"):
        Analyser("mine", device=device)


def test_stored_bundle_keeps_scores_and_hash(tmp_path):
    """The sample and these scores come from the importer before it had `resize`, `layout` and `dtype`."""
    sample = find_bundle(ROOT / "tests" / "formats" / "bundle-2-onnx")
    (row,) = score(ROOT / "sample_studies" / "left_cancer", str(sample.directory))
    assert (row["left_malignant"], row["right_malignant"]) == pytest.approx((0.008208, 0.024926), abs=1e-6)
    assert row["model_hash"].startswith("2b10c90129f08ff5")

    description = DESCRIPTION.replace("crop =", 'facing = "as hung"\ncrop =')
    manifest = import_directory(write_onnx(tmp_path, description, **EXTERNAL_DATA)).bundle.manifest
    assert (manifest.weights_hash, manifest.design) == (sample.manifest.weights_hash, sample.manifest.design)
