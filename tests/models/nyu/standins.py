"""Stand-ins for trained weights. Run as a module, it makes the full-size ones that the agreement tests use."""

from dataclasses import replace

import torch

from dicom_ai.models.bundle import write_bundle
from dicom_ai.models.common.checkpoints import serialize_weights
from dicom_ai.models.manifest import Manifest, Origin
from dicom_ai.models.nyu.networks import Networks
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC
from dicom_ai.training.phantom import CONFIG
from tests.models.reference import get_cached_directory


def create_random_networks(architecture, seed=0):
    return create_random_module(lambda: Networks(architecture), seed)


def create_random_module(create_module, seed):
    """Return a module with random weights whose output depends on its input, as with trained weights."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        networks = create_module()
        for module in networks.modules():
            if isinstance(module, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
            elif isinstance(module, torch.nn.BatchNorm2d):
                module.weight.data.normal_(0.9, 0.5)  # some are negative
                module.bias.data.normal_(0, 0.3)
                module.running_mean.normal_(0, 0.3)
                module.running_var.uniform_(0.5, 2)
    return networks.eval()


def write_random_bundle(directory, seed=0, *, config=CONFIG, networks=None, **fields):
    """Write a bundle with random weights, at the phantom model's sizes unless `config` says otherwise."""
    fields = {"name": "tiny", "origin": Origin.UNVERIFIED, "licence": "none", "input": PHANTOM_INPUT_SPEC} | fields
    manifest = Manifest(family="nyu", design=config.to_dict(), **fields)
    return write_bundle(
        directory, manifest, serialize_weights(networks or create_random_networks(config.architecture, seed))
    )


def replace_architecture(config=CONFIG, **architecture):
    return config.model_copy(update={"architecture": replace(config.architecture, **architecture)})


def get_full_size_checkpoints():
    """Return the directory of the reference stand-ins. The first call creates them, and downloads a public DenseNet."""
    return get_cached_directory("standins", "make_weights.py")


if __name__ == "__main__":
    get_full_size_checkpoints()
