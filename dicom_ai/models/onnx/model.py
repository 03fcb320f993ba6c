"""Running an ONNX model and decoding its outputs. Only this module imports ONNX Runtime, with telemetry disabled."""

import os
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import override

import numpy as np
import onnx

from dicom_ai.arrays import Float32Array, Float64Array, FloatArray
from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.exam import Exam, format_no_image_refusal
from dicom_ai.mammogram.pixels.threads import map_images
from dicom_ai.models.manifest import Manifest
from dicom_ai.models.method import Method
from dicom_ai.models.onnx.config import Activation, Layout, OnnxConfig, OnnxMap, OnnxOutput
from dicom_ai.models.onnx.determinism import check_inference_mode
from dicom_ai.models.onnx.external_data import check_no_external_data
from dicom_ai.models.onnx.preprocessing import FramedImage, frame_exam
from dicom_ai.models.prediction import ImagePrediction, Prediction, Refusal, Score, breast_means
from dicom_ai.models.protocol import DeviceUnavailableError, StagedModel
from dicom_ai.plurals import pluralize
from dicom_ai.settings.options import Device

# The library reads this variable when it loads. It then starts no uploader and stores no machine id (its Privacy.md).
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.disable_telemetry_events()  # for Windows event tracing, and for a host program that loaded it first

ROUNDING_TOLERANCE = 1e-5  # a float32 softmax or mean inside the network may be this far outside 0 to 1
_CPU_PROVIDER, _CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"

type NetworkOutputs = dict[str, Float32Array]  # for one image, by output name


class OnnxTimeoutError(DicomAiError):
    """A graph did not finish in time."""


class OnnxSession:
    """A loaded ONNX graph. It is thread-safe."""

    def __init__(self, graph: bytes, device: str, timeout_s: float | None = None) -> None:
        """Load the serialised `graph` on `device`. If `timeout_s` is set, it limits each run, in seconds."""
        self._timeout_s = timeout_s
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # one thread per image, so that scores do not depend on the core count
        options.log_severity_level = 4  # errors are also raised as exceptions
        try:
            self._session = onnxruntime.InferenceSession(graph, options, providers=_select_providers(device))
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise DicomAiError(_describe_load_error(str(error), graph)) from error
        # If the CUDA libraries are missing, ONNX Runtime lists the GPU but silently falls back to the CPU.
        if device.partition(":")[0] == Device.CUDA and _CUDA_PROVIDER not in self._session.get_providers():
            raise DeviceUnavailableError(
                f"ONNX Runtime cannot use a GPU here (device={device}). Set `device` to cpu or auto, or install "
                "onnxruntime-gpu."
            )
        self._session.disable_fallback()  # a fallback would replace the session while other threads use it
        self.inputs = self._session.get_inputs()
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, tensor: FloatArray, output_names: list[str]) -> NetworkOutputs:
        """Return the outputs in `output_names` for the input `tensor`, as float32."""
        options = onnxruntime.RunOptions()
        timer = None
        if self._timeout_s is not None:
            timer = threading.Timer(self._timeout_s, setattr, (options, "terminate", True))  # checked between nodes
            timer.start()
        try:
            values = self._session.run(output_names, {self.inputs[0].name: tensor}, options)
            return {name: np.asarray(value, np.float32) for name, value in zip(output_names, values, strict=True)}
        except Exception as error:
            if options.terminate:
                raise OnnxTimeoutError(
                    f"The model timed out after {self._timeout_s:g} s on one image. It may have an endless Loop."
                ) from error
            raise DicomAiError(f"The model fails on an input of shape {tensor.shape}: {error}") from error
        finally:
            if timer:
                timer.cancel()


@dataclass(frozen=True, eq=False)
class OnnxExamInputs:
    """A preprocessed exam, with a framed image and a tensor for each of `exam.images`."""

    exam: Exam
    framed_images: Sequence[FramedImage]
    tensors: Sequence[FloatArray]


class OnnxModel(StagedModel[OnnxExamInputs, list[NetworkOutputs]]):
    """Scores each image separately, so it accepts any views.

    A breast's score is the mean over its views of each view's highest image score.
    """

    arithmetic = "as exported"

    def __init__(self, manifest: Manifest, weights: bytes, device: str) -> None:
        """Load the graph in `weights` on `device`, with the configuration in `manifest`."""
        self._config = OnnxConfig.from_manifest(manifest)
        model = onnx.load_model_from_string(weights)
        check_no_external_data(model)  # the bundle may come from another site
        self.session = OnnxSession(weights, device)
        check_inference_mode(model, self._config.output_names)  # earlier releases imported models without this check

    @override
    def preprocess(self, exam: Exam) -> OnnxExamInputs | Refusal:
        """Return a tensor for each usable image of `exam`, or a refusal if there is none."""
        exam, framed_images = frame_exam(exam, self._config.input)
        if not framed_images:
            return Refusal(exam, format_no_image_refusal(exam.left_out))
        return OnnxExamInputs(exam, framed_images, map_images(FramedImage.to_tensor, framed_images))

    @override
    def infer(self, batch: Sequence[OnnxExamInputs]) -> list[list[NetworkOutputs]]:
        """Return the outputs for each image of each exam in `batch`. The graph may require a batch size of 1."""
        tensors = [tensor for inputs in batch for tensor in inputs.tensors]
        outputs = iter(map_images(lambda tensor: self.session.run(tensor, self._config.output_names), tensors))
        return [list(islice(outputs, len(inputs.tensors))) for inputs in batch]

    @override
    def postprocess(self, inputs: OnnxExamInputs, outputs: list[NetworkOutputs]) -> Prediction:
        """Return the breast scores and the maps that `outputs` give for the exam in `inputs`."""
        pairs = zip(inputs.framed_images, outputs, strict=True)
        scores, images = zip(*map_images(lambda pair: self._decode_image(*pair), pairs), strict=True)
        views = [image.view for image in inputs.exam.images]
        return Prediction(inputs.exam, breast_means(views, scores), Method.PER_IMAGE, images)

    def _decode_image(self, framed_image: FramedImage, outputs: NetworkOutputs) -> tuple[Score, ImagePrediction]:
        config, image = self._config, framed_image.image
        score = Score(
            malignant=decode_score(outputs[config.malignant.output], config.malignant),
            benign=decode_score(outputs[config.benign.output], config.benign) if config.benign else None,
        )
        heatmap = None
        if config.map:
            cells = np.nan_to_num(decode_map(outputs[config.map.output], config.map)).clip(0, 1)
            heatmap = framed_image.to_stored_map(cells)
        return score, ImagePrediction(image, framed_image.framing.crop.on_stored(image), heat=heatmap)


def decode_score(values: Float32Array, config: OnnxOutput) -> float:
    """Return the score that `config` selects from `values`, which has one element per class."""
    if values.squeeze().ndim > 1:
        raise DicomAiError(f"The output '{config.output}' has the shape {values.shape}, so it holds no scores.")
    score = float(_select_class(values.reshape(-1), config))
    clipped_score = min(max(score, 0.0), 1.0)
    return clipped_score if abs(score - clipped_score) <= ROUNDING_TOLERANCE else score


def decode_map(values: Float32Array, config: OnnxMap) -> Float32Array:
    """Return the map that `config` selects from `values`, which has a batch axis and may have a class axis."""
    values_by_class = to_channels_first(values, config.layout)
    if values.ndim not in (3, 4) or len(values) != 1 or min(values_by_class.shape[-2:]) < 2:
        raise DicomAiError(
            f"The output '{config.output}' has the shape {values.shape}. A map has (1, classes, rows, columns), or "
            f"(1, rows, columns, classes) if its layout is {Layout.CHANNELS_LAST}."
        )
    return _select_class(values_by_class.reshape(-1, *values_by_class.shape[-2:]), config)


def to_channels_first(values: Float32Array, layout: Layout) -> Float32Array:
    """Return a view of the map `values`, which is in `layout`, whose last two axes are the rows and the columns."""
    return np.moveaxis(values, -1, 1) if layout is Layout.CHANNELS_LAST and values.ndim == 4 else values


def _select_class(values_by_class: Float32Array, config: OnnxOutput) -> Float32Array:
    class_count, name = len(values_by_class), config.output
    if config.index is None and class_count > 1:
        raise DicomAiError(f"The output '{name}' has {class_count} classes. Select one with index, which starts at 0.")
    index = config.index or 0
    if index >= class_count:
        classes = pluralize(class_count, "class", "classes")
        raise DicomAiError(
            f"The output '{name}' has {classes}, so index must be from 0 to {class_count - 1}, not {index}."
        )
    if config.activation is Activation.SOFTMAX and class_count == 1:
        raise DicomAiError(f"The output '{name}' has one class, so its softmax would always be 1.")
    return np.asarray(_apply_activation(values_by_class.astype(np.float64), index, config.activation), np.float32)


def _apply_activation(values_by_class: Float64Array, index: int, activation: Activation) -> Float64Array:
    values: Float64Array = values_by_class[index]
    match activation:
        case Activation.SIGMOID:
            return np.asarray(np.exp(-np.logaddexp(0, -values)))
        case Activation.SOFTMAX:
            return np.asarray(np.exp(values - np.logaddexp.reduce(values_by_class, axis=0)))
        case Activation.PEAK:
            return np.asarray(values.clip(min=0) / max(values.max(), 1e-12))
        case Activation.NONE:
            return values


def _describe_load_error(message: str, graph: bytes) -> str:
    """Return the error `message` about `graph` for a user. Only that message gives the supported versions."""
    runtime = f"ONNX Runtime {onnxruntime.__version__}"
    if match := re.search(r"Opset (\d+) is under development.*domain (\S+) is till opset (\d+)", message, re.DOTALL):
        opset, domain, max_opset = match.groups()
        return (
            f"The model uses opset {opset} of {domain}, which is too new: {runtime} supports up to opset {max_opset}. "
            f"Export it with opset {max_opset} or lower, or upgrade onnxruntime."
        )
    if match := re.search(r"IR version: (\d+), max supported IR version: (\d+)", message):
        opsets = onnx.load_model_from_string(graph).opset_import
        opset_names = ", ".join(f"opset {entry.version} of {entry.domain or 'ai.onnx'}" for entry in opsets)
        return (
            f"The model uses IR version {match[1]} ({opset_names}), which is too new: {runtime} supports up to IR "
            f"version {match[2]}. Export it with an older opset and IR version, or upgrade onnxruntime."
        )
    return f"ONNX Runtime cannot load the model: {message}"


def _select_providers(device: str) -> list[str | tuple[str, dict[str, str]]]:
    """Return an explicit list of providers, because the default list has one that sends its input to a server."""
    device_type, _, device_index = device.partition(":")
    if device_type != Device.CPU and _CUDA_PROVIDER in onnxruntime.get_available_providers():
        return [(_CUDA_PROVIDER, {"device_id": device_index or "0", "use_tf32": "0"}), _CPU_PROVIDER]
    return [_CPU_PROVIDER]
