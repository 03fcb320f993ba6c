"""Import of an ONNX file and its model.toml. A smoke test rejects a description that does not match the network."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
from pydantic import Field, StrictFloat, StrictInt, ValidationError

from dicom_ai.arrays import Float32Array, FloatArray
from dicom_ai.errors import DicomAiError
from dicom_ai.io.config import format_validation_error, read_toml
from dicom_ai.mammogram.exam import format_no_image_refusal
from dicom_ai.mammogram.needs import InputNeeds
from dicom_ai.models.common.self_test import create_test_exam
from dicom_ai.models.manifest import Manifest, Origin
from dicom_ai.models.onnx.config import Activation, Layout, OnnxConfig, OnnxInput, OnnxMap, OnnxOutput, TomlSection
from dicom_ai.models.onnx.determinism import check_inference_mode
from dicom_ai.models.onnx.external_data import embed_external_data
from dicom_ai.models.onnx.model import (
    ROUNDING_TOLERANCE,
    OnnxSession,
    OnnxTimeoutError,
    decode_map,
    decode_score,
    to_channels_first,
)
from dicom_ai.models.onnx.preprocessing import frame_exam
from dicom_ai.models.protocol import Imported, ImportRequest
from dicom_ai.settings.options import Device

DESCRIPTION_FILE = "model.toml"
MAX_DESCRIPTION_BYTES = 2**16
MAX_MODEL_BYTES = 2**31 - 1  # the size limit of one ONNX file
LOOP_TIMEOUT_S = 60.0  # for one image of the smoke test, if the graph has a Loop

_INPUT_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16"}

# A logit may be between 0 and 1 for a few images by chance, but not for an image multiplied by each of these factors.
_EXTREME_FACTORS = (30, -30, 1000, -1000)


class ImagesSection(TomlSection):
    """The [images] section, which says which images the model accepts."""

    working_rows: Annotated[StrictInt, Field(ge=256, le=8192)] | None = None
    min_rows: Annotated[StrictInt, Field(ge=0)] = InputNeeds.min_rows
    coarsest_pitch_mm: Annotated[StrictFloat, Field(gt=0)] = InputNeeds.coarsest_pitch_mm

    def to_input_spec(self) -> InputNeeds:
        """Return the value of the manifest's `input`."""
        input_spec = InputNeeds(min_rows=self.min_rows, coarsest_pitch_mm=self.coarsest_pitch_mm)
        if self.working_rows:
            return replace(input_spec, max_rows=self.working_rows, working_rows=self.working_rows)
        return input_spec


class ModelDescription(OnnxConfig):
    """A complete model.toml."""

    licence: str = "unknown"
    marking_level: Annotated[StrictFloat, Field(ge=0, le=1)] = 0.5
    images: ImagesSection = ImagesSection()


def import_onnx(request: ImportRequest, onnx_files: list[Path]) -> Imported:
    """Return the bundle contents for `request`. `onnx_files` lists the ONNX files in its directory."""
    if len(onnx_files) != 1:
        raise DicomAiError(
            f"{request.folder} must hold one .onnx file beside its {DESCRIPTION_FILE}, not {len(onnx_files)}."
        )
    description_path = request.folder / DESCRIPTION_FILE
    description, model_path = _read_description(description_path), onnx_files[0]
    model, warnings = _read_model(model_path)
    graph = bytes(model.SerializeToString(deterministic=True))
    session = OnnxSession(graph, Device.CPU, LOOP_TIMEOUT_S if _has_loop(model) else None)
    check_inference_mode(model, description.output_names)
    input_spec = description.images.to_input_spec()
    try:
        description = description.model_copy(update={"input": _match_input(session, description.input)})
        description = description.model_copy(update={"map": _run_smoke_test(session, description, input_spec)})
    except OnnxTimeoutError:
        raise
    except DicomAiError as error:
        raise DicomAiError(f"{description_path} does not match {model_path.name}. {error}") from error
    manifest = Manifest(
        name=request.name,
        family="onnx",
        origin=Origin.SITE,
        licence=description.licence,
        design=description.model_dump(mode="json", include=set(OnnxConfig.model_fields)),
        input=input_spec,
        benign=description.benign is not None,
        marking_level=description.marking_level,
    )
    return Imported(manifest, graph, warnings)


def _read_description(path: Path) -> ModelDescription:
    if not path.is_file():
        raise DicomAiError(f"{path} is missing. It describes the model's input, and says which outputs are scores.")
    if path.stat().st_size > MAX_DESCRIPTION_BYTES:
        raise DicomAiError(f"{path} is over {MAX_DESCRIPTION_BYTES >> 10} KiB, so it is not a model's description.")
    try:
        return ModelDescription.model_validate(read_toml(path))
    except ValidationError as error:
        raise DicomAiError(f"{path}: {format_validation_error(error, ModelDescription.model_fields)}.") from error


def _read_model(path: Path) -> tuple[onnx.ModelProto, tuple[str, ...]]:
    """Return the model in `path`, and warnings. External data is embedded, so the bundle's hash covers all weights."""
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise DicomAiError(f"{path} is over 2 GiB.")
    try:
        model = onnx.load(path, load_external_data=False)
        data_paths = embed_external_data(model, path, MAX_MODEL_BYTES)
    except DicomAiError, OSError:
        raise
    except Exception as error:  # the exceptions of protobuf and of onnx have no common base class
        raise DicomAiError(f"{path} is not a valid ONNX model: {error}") from error
    model_directories = path.parent.resolve(), path.resolve().parent
    return model, tuple(
        f"The bundle includes data from {data_path}, the target of a symlink in {path.parent}."
        for data_path in sorted(data_paths)
        if not any(map(data_path.is_relative_to, model_directories))
    )


def _has_loop(model: onnx.ModelProto) -> bool:
    """Return whether `model` has a Loop at any depth. A network without one may be slow, but it terminates."""
    nodes = [node for body in (model.graph, *model.functions) for node in body.node]
    while nodes:
        if (node := nodes.pop()).op_type == "Loop":
            return True
        nodes += [child for attribute in node.attribute for child in attribute.g.node]
    return False


def _run_smoke_test(session: OnnxSession, config: OnnxConfig, input_spec: InputNeeds) -> OnnxMap | None:
    """Run `session` on a phantom of `input_spec`, and return `config.map` with the layout that the network uses.

    Raises:
        DicomAiError: The network does not behave as `config` describes.
    """
    for section, output_config in config.outputs.items():
        if output_config.output not in session.output_names:
            raise DicomAiError(
                f"[{section}] names the output '{output_config.output}'. "
                f"The model has: {', '.join(session.output_names)}."
            )
    exam, framed_images = frame_exam(create_test_exam(input_spec), config.input)
    if not framed_images:
        raise DicomAiError(f"[images] leaves a phantom with {exam.refusal or format_no_image_refusal(exam.left_out)}.")
    tensors = [framed_image.to_tensor() for framed_image in framed_images]
    normal_runs = [session.run(tensor, config.output_names) for tensor in tensors]
    extreme_runs = [session.run(_amplify_tensor(tensors[0], gain), config.output_names) for gain in _EXTREME_FACTORS]

    map_config = config.map and _match_map(normal_runs[0][config.map.output], config.map, config.input)
    for section, output_config in config.model_copy(update={"map": map_config}).outputs.items():
        normal_outputs = [run[output_config.output] for run in normal_runs]
        extreme_outputs = [run[output_config.output] for run in extreme_runs]
        if isinstance(output_config, OnnxMap):
            _check_map(normal_outputs, output_config, config.input)
        else:
            _check_score(normal_outputs, output_config, section)
        _check_activation([*normal_outputs, *extreme_outputs], output_config, section)
    return map_config


def _amplify_tensor(tensor: FloatArray, gain: float) -> FloatArray:
    """Return `tensor` multiplied by `gain`, saturated at the limits of its dtype."""
    limit = np.finfo(tensor.dtype).max
    return (tensor.astype(np.float32) * np.float32(gain)).clip(-limit, limit).astype(tensor.dtype)


def _match_input(session: OnnxSession, config: OnnxInput) -> OnnxInput:
    """Return `config` with the dtype and the layout of the input of `session`, or raise DicomAiError on a mismatch."""
    if len(session.inputs) != 1:
        raise DicomAiError(f"The model has {len(session.inputs)} inputs. It must have one, for the image.")
    (graph_input,) = session.inputs
    dtype = _INPUT_DTYPES.get(graph_input.type)
    if dtype is None:
        raise DicomAiError(f"The model's input is a {graph_input.type}. Export it for float32 or float16.")
    if "dtype" in config.model_fields_set and config.dtype != dtype:
        raise DicomAiError(f"The model's input is {dtype}, but [input] gives dtype={config.dtype}.")
    layouts = [config.layout] if "layout" in config.model_fields_set else list(Layout)
    candidates = [config.model_copy(update={"dtype": dtype, "layout": layout}) for layout in layouts]
    for candidate in candidates:
        if len(graph_input.shape) == len(candidate.shape) and all(
            not isinstance(size, int) or size == expected_size  # a dynamic axis has a name instead of a size
            for size, expected_size in zip(graph_input.shape, candidate.shape, strict=True)
        ):
            return candidate
    shapes = " or ".join(f"{candidate.shape} as {candidate.layout}" for candidate in candidates)
    raise DicomAiError(f"The model's input has the shape {tuple(graph_input.shape)}, but [input] gives {shapes}.")


def _match_map(values: Float32Array, config: OnnxMap, input_config: OnnxInput) -> OnnxMap:
    """Return `config` with the layout in which the map `values` tiles the input. The input's layout takes priority."""
    if "layout" in config.model_fields_set or values.ndim != 4:
        return config
    layouts = [layout for layout in Layout if _is_tiling(to_channels_first(values, layout).shape[-2:], input_config)]
    return config.model_copy(update={"layout": layouts[0] if len(layouts) == 1 else input_config.layout})


def _is_tiling(map_shape: tuple[int, ...], input_config: OnnxInput) -> bool:
    """Return whether a map of `map_shape` has the aspect ratio of the input in `input_config`."""
    row_count, column_count = map_shape
    aspect_ratio = input_config.columns / input_config.rows
    tolerance = 1 + aspect_ratio  # the network rounds each dimension of the map
    return min(map_shape) > 1 and abs(row_count * aspect_ratio - column_count) <= tolerance


def _check_score(outputs: Sequence[Float32Array], config: OnnxOutput, section: str) -> None:
    scores = [decode_score(values, config) for values in outputs]
    if not np.isfinite(scores).all():
        raise DicomAiError(f"The {section} score is not finite on a phantom ({scores}). Check the scaling in [input].")
    if len(set(scores)) == 1:
        raise DicomAiError(
            f"The {section} score is {scores[0]:g} on each of {len(scores)} different images. "
            f"Check the scaling in [input], and the output in [{section}]."
        )


def _check_map(outputs: Sequence[Float32Array], config: OnnxMap, input_config: OnnxInput) -> None:
    maps = [decode_map(values, config) for values in outputs]
    if not np.isfinite(np.array(maps)).all():
        raise DicomAiError(f"The map '{config.output}' is not finite on a phantom. Check the scaling in [input].")
    if not _is_tiling(maps[0].shape, input_config):
        row_count, column_count = maps[0].shape
        raise DicomAiError(
            f"The map has {row_count} × {column_count} cells, which do not tile an input of "
            f"{input_config.rows} × {input_config.columns}."
        )


def _check_activation(outputs: Sequence[Float32Array], config: OnnxOutput, section: str) -> None:
    raw_config = config.model_copy(update={"activation": Activation.NONE})
    raw_values = np.array(
        [
            decode_map(values, raw_config) if isinstance(raw_config, OnnxMap) else decode_score(values, raw_config)
            for values in outputs
        ]
    )
    minimum, maximum = np.nanmin(raw_values), np.nanmax(raw_values)
    is_bounded = minimum >= -ROUNDING_TOLERANCE and maximum <= 1 + ROUNDING_TOLERANCE
    if config.activation is Activation.NONE and not is_bounded:
        raise DicomAiError(
            f"The output in [{section}] ranged from {minimum:.3g} to {maximum:.3g}, so it needs an activation."
        )
    if config.activation in (Activation.SIGMOID, Activation.SOFTMAX) and is_bounded:
        # A second sigmoid would map every score to 0.5 or more, so every breast would be marked.
        raise DicomAiError(
            f"The output in [{section}] stayed between 0 and 1 on every input, so it already includes an activation. "
            f'Set activation to "none" instead of "{config.activation}", or export the network with its activation.'
        )
