"""Model bundles on disk. A bundle is a directory with a manifest and weights. Finding one does not import torch."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from pydantic import ValidationError

from dicom_ai.errors import DicomAiError
from dicom_ai.io.config import format_validation_error, read_json, write_json
from dicom_ai.io.files import get_home_directory, sync_directory, write_atomic
from dicom_ai.models.manifest import Manifest, Origin, SeenPatients, compute_salt_id
from dicom_ai.models.registry import PUBLISHED_MODELS, find_family
from dicom_ai.settings.options import Precision

if TYPE_CHECKING:
    from dicom_ai.models.protocol import Family, Model

MANIFEST_FILE = "manifest.json"
PHANTOM_NAME = "phantom"
PHANTOM_DIRECTORY = Path(__file__).parent.parent / "phantom" / "bundle"


@dataclass(frozen=True)
class Bundle:
    """A model on disk."""

    directory: Path
    manifest: Manifest

    @property
    def family(self) -> Family:
        """The family that can load this bundle."""
        return find_family(self.manifest.family)

    @property
    def weights_path(self) -> Path:
        """The path of the weights file, whose name depends on the family."""
        return self.directory / self.family.weights_file

    def read_weights(self) -> bytes:
        """Return the weights. Raise DicomAiError if they do not match the hash in the manifest."""
        weights = self.weights_path.read_bytes()
        if compute_weights_hash(weights, self.manifest) != self.manifest.weights_hash:
            raise DicomAiError(
                f"The model in {self.directory} is damaged: its weights or design do not match the hash in its "
                "manifest."
            )
        return weights

    def load(self, precision: Precision, device: str) -> Model:
        """Return the model, loaded on `device` at `precision`."""
        return self.family.load(self.manifest, self.read_weights(), precision, device)


def get_models_directory() -> Path:
    """Return the directory in which bundles are installed."""
    return get_home_directory() / "models"


def find_bundle(model: str | Path) -> Bundle:
    """Return the bundle for `model`, which is an installed model's name or a bundle directory.

    A Path, or a string such as "./NAME", is tried as a directory first, and a bare name as an installed model first.
    """
    name = str(model)
    is_path = isinstance(model, Path) or Path(name).name != name
    if is_path and Path(name, MANIFEST_FILE).is_file():
        return _open_bundle(Path(name))
    if name == PHANTOM_NAME:
        return _open_bundle(PHANTOM_DIRECTORY)
    # A local directory that has the name of a published model must never be used in place of that model.
    fallback_directory = _get_backup_directory(name) if name in PUBLISHED_MODELS else Path(name)
    if bundle := _open_first_bundle(get_models_directory() / name, fallback_directory):
        return bundle
    if name in PUBLISHED_MODELS:
        raise DicomAiError(
            f"The model {name} is not installed. Run 'dicom-ai models fetch {name}' or, with no internet, "
            f"'dicom-ai models import FOLDER --name {name}'."
        )
    installed_names = [*(directory.name for directory in _list_installed_directories()), PHANTOM_NAME]
    raise DicomAiError(f"There is no model '{name}'. Installed: {', '.join(installed_names)}.")


def list_installed_bundles() -> list[Bundle]:
    """Return the installed bundles sorted by name, followed by the phantom model."""
    return [_open_bundle(directory) for directory in (*_list_installed_directories(), PHANTOM_DIRECTORY)]


def check_name_available(name: str) -> None:
    """Raise DicomAiError unless a new model can be installed as `name`."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,47}", name):
        raise DicomAiError(f"'{name}' cannot be a model's name: use up to 48 letters, digits, '.', '_' and '-'.")
    if name.lower() in (*PUBLISHED_MODELS, PHANTOM_NAME):
        raise DicomAiError(f"The name {name} is reserved for the published model. Choose another name.")
    if (directory := get_models_directory() / name).exists():
        raise DicomAiError(f"There is a model named {name} already. Choose another name, or delete {directory}.")


def install_bundle(manifest: Manifest, weights: bytes, extra_files: Mapping[str, bytes] | None = None) -> Bundle:
    """Install `manifest`, `weights` and `extra_files` atomically, and return the bundle.

    Only a published model can replace an installed model of the same name.
    """
    target = get_models_directory() / manifest.name
    is_published = manifest.name in PUBLISHED_MODELS and _has_published_weights(manifest)
    if not is_published:
        check_name_available(manifest.name)
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.parent / ".lock"), tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as staging:
        bundle = write_bundle(Path(staging, "bundle"), manifest, weights, extra_files)
        if is_published:
            return _replace_bundle(bundle, target)
        check_name_available(manifest.name)
        bundle.directory.rename(target)
        sync_directory(target.parent)
    return Bundle(target, bundle.manifest)


def write_bundle(
    directory: Path, manifest: Manifest, weights: bytes, extra_files: Mapping[str, bytes] | None = None
) -> Bundle:
    """Write `manifest`, `weights` and `extra_files` to `directory`, and return the bundle with its weights hash set."""
    for name, content in {find_family(manifest.family).weights_file: weights, **(extra_files or {})}.items():
        write_atomic(directory / name, content, shareable=True)
    weights_hash = compute_weights_hash(weights, manifest)
    return _write_manifest(directory, manifest.model_copy(update={"weights_hash": weights_hash}))


def update_manifest(bundle: Bundle, manifest: Manifest) -> Bundle:
    """Replace the manifest of `bundle` with `manifest`, and return the updated bundle."""
    if bundle.directory == PHANTOM_DIRECTORY:
        raise DicomAiError("The phantom model ships with the package and cannot be changed. Use one retrained from it.")
    return _write_manifest(bundle.directory, manifest)


def export_bundle(bundle: Bundle, directory: Path) -> Bundle:
    """Copy `bundle` and its model card to `directory`, without this site's patient hashes and calibration.

    Short ids can be recovered from their hashes. At another site, the hashes would also match different patients who
    have the same ids.
    """
    if directory.exists() and any(directory.iterdir()):
        raise DicomAiError(f"{directory} is not empty. Choose a new directory with `output`.")
    manifest = Manifest(**bundle.manifest.model_dump(exclude=set(bundle.manifest.get_site_fields())))
    card_files = {path.name: path.read_bytes() for path in bundle.directory.glob("*.md")}
    return write_bundle(directory, manifest, bundle.read_weights(), card_files)


def compute_weights_hash(weights: bytes, manifest: Manifest) -> str:
    """Return the SHA-256 of `weights` and of the design and declared outputs in `manifest`.

    Fields that have their default value are omitted, so that adding a field does not change existing hashes.
    """
    try:
        design = find_family(manifest.family).design.model_validate(manifest.design)
    except ValidationError as error:
        raise DicomAiError(
            f"The design of the model {manifest.name} is damaged: {format_validation_error(error)}."
        ) from error
    digest = hashlib.sha256(weights)
    for config in (design, *manifest.outputs):
        digest.update(json.dumps(config.model_dump(mode="json", exclude_defaults=True), sort_keys=True).encode())
    return digest.hexdigest()


def _has_published_weights(manifest: Manifest) -> bool:
    return manifest.origin is Origin.NYU and manifest.training is None


def _replace_bundle(new_bundle: Bundle, target: Path) -> Bundle:
    """Move `new_bundle` to `target`, and preserve the calibration of the published model that is installed there.

    The old bundle is kept as a backup until the move is complete. After a crash, `find_bundle` opens the backup.
    """
    backup_directory = _get_backup_directory(target.name)
    if old_bundle := _open_first_bundle(target, backup_directory):
        if not _has_published_weights(old_bundle.manifest):
            raise DicomAiError(
                f"{target} holds a model of your own. Rename that directory, and change the name in its manifest."
            )
        # The copy keeps each file's mode. Another user's salt file raises PermissionError here, so it is not lost.
        for salt_path in _list_salt_files(old_bundle.directory):
            shutil.copy(salt_path, new_bundle.directory)
        manifest = new_bundle.manifest.model_copy(update=old_bundle.manifest.get_site_fields())
        new_bundle = _write_manifest(new_bundle.directory, manifest)
    if target.exists():
        shutil.rmtree(backup_directory, ignore_errors=True)
        target.rename(backup_directory)
    new_bundle.directory.rename(target)
    sync_directory(target.parent)
    shutil.rmtree(backup_directory, ignore_errors=True)
    return Bundle(target, new_bundle.manifest)


def _get_backup_directory(name: str) -> Path:
    return get_models_directory() / f".{name}.replaced"


def _list_installed_directories() -> list[Path]:
    return sorted(path.parent for path in get_models_directory().glob(f"[!.]*/{MANIFEST_FILE}"))


def _list_salt_files(directory: Path) -> list[Path]:
    return list(directory.glob("*.salt"))


def _write_manifest(directory: Path, manifest: Manifest) -> Bundle:
    """Write `manifest` as a world-readable file and each salt as a private file, then delete unused salt files.

    Scoring needs no salt, so any user can run the model.
    """
    for seen in manifest.seen:
        if seen.salt is not None and not (directory / seen.salt_file).exists():
            write_atomic(directory / seen.salt_file, f"{seen.salt}\n".encode())
    without_salts = tuple(seen.model_copy(update={"salt": None}) for seen in manifest.seen)
    write_json(directory / MANIFEST_FILE, manifest.model_copy(update={"seen": without_salts}))
    used_salt_files = {seen.salt_file for seen in manifest.seen}
    for salt_path in _list_salt_files(directory):
        if salt_path.name not in used_salt_files:
            salt_path.unlink()
    return Bundle(directory, manifest)


def _open_first_bundle(*directories: Path) -> Bundle | None:
    return next((_open_bundle(directory) for directory in directories if (directory / MANIFEST_FILE).is_file()), None)


def _open_bundle(directory: Path) -> Bundle:
    manifest = read_json(directory / MANIFEST_FILE, Manifest)
    with_salts = tuple(_load_salt(seen, directory) for seen in manifest.seen)
    return Bundle(directory, manifest.model_copy(update={"seen": with_salts}))


def _load_salt(seen: SeenPatients, directory: Path) -> SeenPatients:
    """Return `seen` with its salt, or unchanged if the salt file is missing, unreadable or damaged."""
    with suppress(FileNotFoundError, PermissionError):
        salt = (directory / seen.salt_file).read_text(encoding="ascii", errors="replace").strip()
        if compute_salt_id(salt) == seen.salt_id:
            return seen.model_copy(update={"salt": salt})
    return seen
