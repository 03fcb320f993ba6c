"""Fixtures with checkpoint files in NYU's format that contain narrow random networks."""

import re
from functools import partial

import pytest
import torch

from dicom_ai.models.download import compute_blob_id
from dicom_ai.models.nyu import checkpoints, published
from dicom_ai.models.nyu.config import Architecture, OneImageForm
from tests.models.nyu.standins import create_random_networks

NARROW_ARCHITECTURE = partial(Architecture, tower_width=1, patch_stem=4, patch_growth=2, patch_blocks=(1, 1, 1, 1))


def to_nyu_checkpoint(backbones, heads):
    """Return a checkpoint with each backbone under three names, and no `num_batches_tracked` (after PyTorch 0.4.0)."""
    state = {
        f"four_view_resnet.{alias}{key.replace('downsample', 'downsample.0')}": value
        for key, value in backbones.state_dict().items()
        for alias in ("", "l_", "r_")
        if "num_batches_tracked" not in key
    }
    for key, value in heads.state_dict().items():
        view, layer, kind = key.split(".")
        state[f"{layer}_{view}{'.fc_layer' * (layer == 'output_layer')}.{kind}"] = value
    return {"model": state, "epoch": 3}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A directory with the layout of NYU's repository, and its networks by model name."""
    monkeypatch.setattr(checkpoints, "Architecture", NARROW_ARCHITECTURE)
    directory = tmp_path / "repository"
    (directory / "models").mkdir(parents=True)
    networks_by_model = {}
    for files in (published.NYU2, published.NYU1):
        networks = networks_by_model[files.name] = create_random_networks(
            NARROW_ARCHITECTURE(bool(files.patch), OneImageForm.SEPARATE_BACKBONES)
        )
        contents = {
            files.four_view: to_nyu_checkpoint(networks.towers, networks.heads),
            files.one_image: to_nyu_checkpoint(networks.one_image_towers, networks.one_image_heads),
        }
        if files.patch:
            state = networks.patch.state_dict()
            contents[files.patch] = {re.sub(r"^(?!classifier)(body\.)?", "features.", k): v for k, v in state.items()}
        for name, content in contents.items():
            torch.save(content, directory / name)
    return directory, networks_by_model


@pytest.fixture
def publish(monkeypatch):
    """A function that registers the blob ids of a directory's files as the published ones."""

    def register_blob_ids(directory):
        for path in published.BLOB_IDS:
            if (directory / path).exists():
                monkeypatch.setitem(published.BLOB_IDS, path, compute_blob_id((directory / path).read_bytes()))

    return register_blob_ids
