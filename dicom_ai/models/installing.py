"""Installation of a model from local files, or from files that are downloaded first."""

from dataclasses import dataclass

from dicom_ai.errors import DicomAiError
from dicom_ai.jobs.progress import NO_PROGRESS, Progress, track_progress
from dicom_ai.models.bundle import MANIFEST_FILE, Bundle, check_name_available, get_models_directory, install_bundle
from dicom_ai.models.download import download_file
from dicom_ai.models.protocol import Family, ImportRequest
from dicom_ai.models.published import find_published_family
from dicom_ai.models.registry import PUBLISHED_MODELS, find_family, list_family_names


@dataclass(frozen=True)
class InstallResult:
    """A newly installed bundle, and the warnings to show its user."""

    bundle: Bundle
    warnings: tuple[str, ...]


def import_model(request: ImportRequest) -> InstallResult:
    """Install the model that `request` names. Its family is detected from the files."""
    if request.name not in PUBLISHED_MODELS:
        check_name_available(request.name)
    imported = _detect_family(request).import_folder(request)
    return InstallResult(install_bundle(imported.manifest, imported.weights), imported.warnings)


def fetch_model(name: str, progress: Progress = NO_PROGRESS) -> InstallResult:
    """Download and install the published model `name`, reporting to `progress`. A failed optional file is a warning."""
    family = find_published_family(name)
    files, warnings = family.files[name], []
    paths = [*files.required, *files.optional]
    for path in track_progress(progress, paths, f"Downloading {name}", len(paths)):
        try:
            download_file(family.repository, path)
        except DicomAiError as error:
            if path in files.required:
                raise
            warnings.append(str(error))
    result = import_model(ImportRequest(family.repository.download_directory, name))
    return InstallResult(result.bundle, (*warnings, *result.warnings))


def fetch_samples(name: str, progress: Progress = NO_PROGRESS) -> None:
    """Download the sample images that verify the published model `name`, reporting to `progress`."""
    repository = find_published_family(name).repository
    paths = [path for path in repository.blob_ids if path.endswith(".png")]
    for path in track_progress(progress, paths, "Downloading samples", len(paths)):
        download_file(repository, path)


def _detect_family(request: ImportRequest) -> Family:
    directory = request.folder
    if (directory / MANIFEST_FILE).is_file():
        raise DicomAiError(
            f"{directory} is a bundle already, and needs no import. Give that directory as the `model`, "
            f"or copy it into {get_models_directory()}."
        )
    if request.name in PUBLISHED_MODELS:
        return find_published_family(request.name)
    matches = [name for name in list_family_names() if find_family(name).recognises(directory)]
    if not matches:
        raise DicomAiError(
            f"{directory} holds no model of a known family. It should hold NYU's or GMIC's checkpoint files "
            "under their published names, or an ONNX file with its model.toml."
        )
    if len(matches) > 1:
        raise DicomAiError(
            f"{directory} holds models of the families {' and '.join(matches)}. Put each in its own directory."
        )
    return find_family(matches[0])
