"""Converting GMIC's checkpoint files into a bundle's content."""

from dataclasses import replace

from dicom_ai.models.common.checkpoints import (
    Checkpoint,
    find_checkpoints,
    get_origin_and_licence,
    load_checkpoint,
    read_checkpoint,
    serialize_weights,
)
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.models.gmic.config import GmicConfig
from dicom_ai.models.gmic.networks import Ensemble, EnsembleMember
from dicom_ai.models.gmic.published import MEMBER_FILES, REPOSITORY
from dicom_ai.models.manifest import Manifest
from dicom_ai.models.protocol import Imported, ImportRequest

_UNUSED_KEY = "shared_rep_filter.weight"
_KEY_RULES = [
    (r"ds_net\.(.*downsample)\.0", r"tower.\1"),
    (r"ds_net", "tower"),
    (r"dn_resnet\.(.*)downsample\.0", r"patch_network.\1shortcut"),
    (r"dn_resnet\.(.*)downsample\.1", r"patch_network.\1shortcut_bn"),
    (r"dn_resnet", "patch_network"),
    (r"left_postprocess_net\.gn_conv_last", "heads.saliency"),
    (r"mil_attn_U", "heads.attention_gate"),
    (r"mil_attn_V", "heads.attention_value"),
    (r"mil_attn_w", "heads.attention_weight"),
    (r"classifier_linear", "heads.local"),
    (r"fusion_dnn", "heads.fusion"),
]


def import_checkpoints(request: ImportRequest) -> Imported:
    """Return a bundle's content from the directory of `request`, which must hold all five members' checkpoints."""
    config = GmicConfig()
    ensemble = Ensemble(config)
    checkpoints = []
    for member, file in zip(ensemble.members, find_checkpoints(request.folder, MEMBER_FILES), strict=True):
        checkpoint = read_checkpoint(file, REPOSITORY, request.name)
        load_member(member, checkpoint)
        checkpoints.append(replace(checkpoint, tensors={}))
    origin, licence = get_origin_and_licence(checkpoints, REPOSITORY)
    manifest = Manifest(
        name=request.name, family="gmic", origin=origin, licence=licence, design=config.to_dict(), input=NYU_INPUT_NEEDS
    )
    return Imported(manifest, serialize_weights(ensemble))


def load_member(member: EnsembleMember, checkpoint: Checkpoint) -> None:
    """Copy `checkpoint`, which has the keys of NYU's files, into `member`."""
    tensors = {key: value for key, value in checkpoint.tensors.items() if key != _UNUSED_KEY}
    load_checkpoint(member, replace(checkpoint, tensors=tensors), _KEY_RULES)
