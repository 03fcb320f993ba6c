"""Reading and writing network weights: PyTorch checkpoint files, and a bundle's safetensors file."""

import io
import pickle
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import safetensors.torch
import torch
from torch import Tensor, nn

from dicom_ai.errors import DicomAiError
from dicom_ai.models.common.threads import global_state_lock
from dicom_ai.models.download import Repository, find_local_file
from dicom_ai.models.manifest import Origin
from dicom_ai.models.registry import PUBLISHED_MODELS

MAX_FILE_BYTES = 512 * 2**20  # the published files are under 64 MiB
_LEGACY_SIGNATURE = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)

type KeyRules = Sequence[tuple[str, str]]  # a pattern for the start of a checkpoint's key, and its replacement


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The state dict of a checkpoint file, under the file's own keys."""

    file_name: str
    tensors: Mapping[str, Tensor]
    is_published: bool


def serialize_weights(module: nn.Module) -> bytes:
    """Return the weights of `module` as the content of a bundle's safetensors file."""
    return safetensors.torch.save({key: value.cpu().contiguous() for key, value in module.state_dict().items()})


def load_module[Module: nn.Module](create_module: Callable[[], Module], weights: bytes) -> Module:
    """Return the module from `create_module` with the safetensors `weights`, in evaluation mode on the CPU."""
    with global_state_lock, torch.device("meta"):
        module = create_module()
    module.load_state_dict(safetensors.torch.load(weights), assign=True)
    return module.eval()


def find_checkpoints(directory: Path, paths: Sequence[str]) -> list[Path]:
    """Return the file in `directory` for each of the repository's `paths`.

    Raises:
        DicomAiError: Files are missing. The message names all of them.
    """
    files = {path: find_local_file(directory, path) for path in paths}
    if missing := [PurePosixPath(path).name for path, file in files.items() if file is None]:
        raise DicomAiError(f"{directory} lacks {' and '.join(missing)}.")
    return [file for file in files.values() if file]


def read_checkpoint(file: Path, repository: Repository, model_name: str, key: str | None = None) -> Checkpoint:
    """Return the state dict in `file`, or under `key` in it.

    Raises:
        DicomAiError: The file cannot be read safely, or `model_name` is that of a published model and the file is
            not the one in `repository`.
    """
    if file.stat().st_size > MAX_FILE_BYTES:
        raise DicomAiError(f"{file} is over {MAX_FILE_BYTES >> 20} MiB, so it is not a checkpoint of this model.")
    content = file.read_bytes()
    is_published = repository.has_content(f"models/{file.name}", content)
    if model_name in PUBLISHED_MODELS and not is_published:
        raise DicomAiError(
            f"{file.name} is not NYU's published file: it has another blob id. Copy it again, or import it under a "
            f"name other than {model_name}; its results will say 'unverified weights'."
        )
    state = _unpickle_checkpoint(file.name, content, trusted=is_published)
    if key:
        state = state.get(key) if isinstance(state, Mapping) else None
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise DicomAiError(f"{file.name} does not hold a state dict where NYU's file has one.")
    return Checkpoint(file.name, state, is_published)


def get_origin_and_licence(checkpoints: Sequence[Checkpoint], repository: Repository) -> tuple[Origin, str]:
    """Return the origin and licence of a model made of `checkpoints`, which are NYU's if `repository` has them all."""
    if all(checkpoint.is_published for checkpoint in checkpoints):
        return Origin.NYU, repository.licence
    return Origin.UNVERIFIED, "unknown"


def load_checkpoint(module: nn.Module, checkpoint: Checkpoint, key_rules: KeyRules) -> None:
    """Copy the tensors of `checkpoint` into `module`, with their keys renamed by `key_rules`.

    Raises:
        DicomAiError: A tensor is missing, unexpected, of the wrong shape or not finite.
    """
    file_name, expected = checkpoint.file_name, module.state_dict()
    state: dict[str, Tensor] = {}
    for key, value in checkpoint.tensors.items():
        module_key = _rename_key(str(key), key_rules)
        if module_key not in expected:
            raise DicomAiError(f"{file_name} has a tensor that the model does not: {key}")
        if module_key.endswith("num_batches_tracked"):
            continue
        if value.shape != (shape := expected[module_key].shape):
            raise DicomAiError(f"{file_name}: {key} has shape {tuple(value.shape)}, not {tuple(shape)}.")
        if not value.isfinite().all():
            raise DicomAiError(f"{file_name}: {key} holds values that are not finite.")
        if not torch.equal(state.setdefault(module_key, value), value):
            raise DicomAiError(f"{file_name}: {key} differs from the other copy of the same backbone.")
    missing = [key for key in expected if key not in state and not key.endswith("num_batches_tracked")]
    if missing:
        raise DicomAiError(f"{file_name} lacks {len(missing)} of the model's tensors, the first being {missing[0]}.")
    module.load_state_dict(state, strict=False)


def _rename_key(key: str, key_rules: KeyRules) -> str:
    for pattern, replacement in key_rules:
        if re.match(pattern, key):
            return re.sub(pattern, replacement, key, count=1)
    return key


def _unpickle_checkpoint(file_name: str, content: bytes, *, trusted: bool) -> object:
    """Return the object in `content`. Unpickling can run code, so set `trusted` only after checking its hash."""
    if not trusted and content.startswith(_LEGACY_SIGNATURE):
        raise DicomAiError(
            f"{file_name} is in the checkpoint format from before PyTorch 1.6, and loading that format can run code. "
            "If you trust the file, keep a copy of it, and convert it by running this Python in its directory: "
            f"torch.save(torch.load({file_name!r}, map_location='cpu', weights_only=False), {file_name!r})"
        )
    try:
        with global_state_lock, warnings.catch_warnings(action="ignore"):  # torch warns about the legacy format
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=not trusted)
    except pickle.UnpicklingError as error:
        raise DicomAiError(f"{file_name} is not NYU's file, and is damaged or holds more than tensors.") from error
    except Exception as error:  # torch raises many exception types for a damaged file
        raise DicomAiError(f"{file_name} is not a complete PyTorch checkpoint ({type(error).__name__}).") from error
