"""Converting NYU's checkpoint files into a bundle's content."""

from dataclasses import replace

import torch
from torch import nn

from dicom_ai.errors import DicomAiError
from dicom_ai.models.common.checkpoints import (
    Checkpoint,
    find_checkpoints,
    get_origin_and_licence,
    load_checkpoint,
    read_checkpoint,
    serialize_weights,
)
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.models.download import find_local_file
from dicom_ai.models.manifest import Manifest
from dicom_ai.models.nyu.config import Architecture, NyuConfig, OneImageForm
from dicom_ai.models.nyu.networks import Networks
from dicom_ai.models.nyu.published import NYU1, NYU2, REPOSITORY, NyuPublication
from dicom_ai.models.protocol import Imported, ImportRequest

_PATCH_KEY_RULES = [(r"features\.(?=dense|transition)", "body."), (r"features\.", "")]
# Each backbone is stored three times; `l_cc` and `r_cc` are the same tensors as `cc`.
_EXAM_KEY_RULES = [
    (r"four_view_resnet\.(?:[lr]_)?(.*?)(?:(downsample)\.0(.*))?$", r"towers.\1\2\3"),
    (r"(fc1|output_layer)_(\w+)(?:\.fc_layer)?\.", r"heads.\2.\1."),
]
_USED_ROW_COUNT = 4  # of a one-image output layer: absent and present, for benign and malignant


def import_checkpoints(request: ImportRequest) -> Imported:
    """Return a bundle's content from the directory of `request`.

    If the one-image checkpoint is missing or invalid, the result is a model for complete exams, with a warning.
    """
    publication = _select_publication(request)
    four_view_file, *patch_file = find_checkpoints(request.folder, publication.required)
    architecture = Architecture(heatmaps=bool(patch_file))
    networks = Networks(replace(architecture, one_image=OneImageForm.SEPARATE_BACKBONES))

    checkpoints = [read_checkpoint(four_view_file, REPOSITORY, request.name, key="model")]
    load_checkpoint(
        nn.ModuleDict({"towers": networks.towers, "heads": networks.heads}), checkpoints[0], _EXAM_KEY_RULES
    )
    if networks.patch:
        checkpoints.append(read_checkpoint(patch_file[0], REPOSITORY, request.name))
        load_checkpoint(networks.patch, checkpoints[-1], _PATCH_KEY_RULES)

    warnings = []
    try:
        checkpoints.append(_load_one_image_form(networks, request, publication))
        architecture = replace(architecture, one_image=OneImageForm.SEPARATE_BACKBONES)
    except DicomAiError as error:
        networks.one_image_towers = networks.one_image_heads = None
        warnings.append(f"{request.name} has no one-image form, so it scores only exams with all four views. {error}")

    origin, licence = get_origin_and_licence(checkpoints, REPOSITORY)
    config = NyuConfig(architecture=architecture).to_dict()
    manifest = Manifest(
        name=request.name, family="nyu", origin=origin, licence=licence, design=config, input=NYU_INPUT_NEEDS
    )
    return Imported(manifest, serialize_weights(networks), tuple(warnings))


def _select_publication(request: ImportRequest) -> NyuPublication:
    """Return NYU1 if `request` asks for it or its directory holds only NYU1's file, and otherwise NYU2."""
    if request.name == NYU2.name and request.image_only:
        raise DicomAiError("The model without heatmaps is nyu1, not nyu2.")
    if request.name == NYU2.name:
        return NYU2
    has_only_nyu1 = find_local_file(request.folder, NYU1.four_view) and not find_local_file(
        request.folder, NYU2.four_view
    )
    return NYU1 if request.name == NYU1.name or request.image_only or has_only_nyu1 else NYU2


def _load_one_image_form(networks: Networks, request: ImportRequest, publication: NyuPublication) -> Checkpoint:
    (file,) = find_checkpoints(request.folder, [publication.one_image])
    checkpoint = read_checkpoint(file, REPOSITORY, request.name, key="model")
    assert networks.one_image_towers and networks.one_image_heads
    modules = nn.ModuleDict({"towers": networks.one_image_towers, "heads": networks.one_image_heads})
    load_checkpoint(modules, _pad_output_layers(checkpoint), _EXAM_KEY_RULES)
    return checkpoint


def _pad_output_layers(checkpoint: Checkpoint) -> Checkpoint:
    """Pad output layers to eight rows. A one-image checkpoint may store only the four rows that are used."""
    tensors = dict(checkpoint.tensors)
    for key, value in tensors.items():
        if str(key).startswith("output_layer_") and value.shape[:1] == (_USED_ROW_COUNT,):
            tensors[key] = torch.cat([value, torch.zeros_like(value)])
    return replace(checkpoint, tensors=tensors)
