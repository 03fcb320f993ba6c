"""Embedding of the weights that an ONNX file keeps in other files.

`onnx.load` refuses a data file that is a symlink, as every file in Hugging Face's cache is.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from dicom_ai.errors import DicomAiError


def embed_external_data(model: ModelProto, model_path: Path, max_bytes: int) -> set[Path]:
    """Copy the external data of `model` into it, and return the resolved paths of the files that were read.

    Raises:
        DicomAiError: A data file is missing, truncated or outside the directory of `model_path`, or the total size
            exceeds `max_bytes`. No data has been read then.
    """
    tensors = list(_walk_external_tensors(model))
    byte_ranges = [_locate_data(tensor, model_path) for tensor in tensors]
    total_bytes = model_path.stat().st_size + sum(length for _, _, length in byte_ranges)
    if total_bytes > max_bytes:
        raise DicomAiError(f"{model_path} and its weights have {total_bytes} bytes, over the limit of {max_bytes}.")
    for tensor, (path, offset, length) in zip(tensors, byte_ranges, strict=True):
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]
    return {path for path, _, _ in byte_ranges}


def check_no_external_data(model: ModelProto) -> None:
    """Raise DicomAiError if `model`, the graph of a bundle, refers to another file.

    ONNX Runtime would read that file from the working directory, and the bundle's hash would not cover it.
    """
    if (tensor := next(_walk_external_tensors(model), None)) is not None:
        raise DicomAiError(
            f"The bundle's graph keeps the tensor '{tensor.name}' in another file. Import the original ONNX file with "
            "'dicom-ai models import', which embeds its data."
        )


def _walk_external_tensors(message: Any) -> Iterator[TensorProto]:
    """Yield the external tensors at any depth of the protobuf `message`: in subgraphs, functions and attributes."""
    if isinstance(message, TensorProto):
        if uses_external_data(message):
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _walk_external_tensors(child)


def _locate_data(tensor: TensorProto, model_path: Path) -> tuple[Path, int, int]:
    """Return the resolved path, the offset and the length of the data of `tensor`.

    The model may name only an entry of its directory or of a subdirectory. That entry may be a symlink to a file.
    """
    info = ExternalDataInfo(tensor)
    path = model_path.parent / info.location
    prefix = f"{model_path} keeps the tensor '{tensor.name}' in {info.location!r}, which"
    if Path(info.location).is_absolute() or not path.parent.resolve().is_relative_to(model_path.parent.resolve()):
        raise DicomAiError(f"{prefix} is not a relative path inside the model's directory.")
    if not path.is_file():
        raise DicomAiError(f"{prefix} is missing or is not a regular file.")
    file_size, offset = path.stat().st_size, int(info.offset or 0)
    length = max(file_size - offset, 0) if info.length is None else int(info.length)
    if offset + length > file_size:
        raise DicomAiError(f"{prefix} is truncated: it has {file_size} bytes, and needs {offset + length}.")
    return path.resolve(), offset, length
