"""Small networks that are exported by torch.onnx."""

import warnings

import torch
from torch import nn

from tests.models.onnx.graphs import DESCRIPTION, SHAPE, skip_without_onnx


class Network(nn.Module):
    """Returns two logits and their map. The axes of the input and of the map can be channels-last."""

    def __init__(self, *layers, channels=1, is_input_last=False, is_map_last=False):
        super().__init__()
        self.is_input_last, self.is_map_last = is_input_last, is_map_last
        self.body = nn.Sequential(nn.Conv2d(channels, 2, 4, stride=4), *layers)
        with torch.no_grad():
            self.body[0].weight.copy_(torch.linspace(-0.1, 0.4, 32 * channels).view(2, channels, 4, 4) / channels)
            self.body[0].bias.fill_(-1)

    def forward(self, image):
        saliency = self.body(image.permute(0, 3, 1, 2) if self.is_input_last else image)
        return saliency.mean(dim=(2, 3)), saliency.permute(0, 2, 3, 1) if self.is_map_last else saliency


class StochasticDepth(nn.Module):
    """A residual branch that is dropped so rarely that trial runs would agree."""

    def forward(self, features):
        mask = torch.empty(1, 1, 1, 1).bernoulli_(0.99999) if self.training else 1
        return features + features.relu() * mask


def export_network(directory, network, description=DESCRIPTION, **export_options):
    """Write `network`, in its current mode, and `description` to `directory`, and return `directory`."""
    skip_without_onnx()
    weight = network.body[0].weight
    shape = (1, *SHAPE, weight.shape[1]) if network.is_input_last else (1, weight.shape[1], *SHAPE)
    directory.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):  # about training mode and the TorchScript exporter
        torch.onnx.export(
            network,
            (torch.zeros(shape, dtype=weight.dtype),),
            directory / "model.onnx",
            output_names=["logits", "saliency"],
            verbose=False,
            **export_options,
        )
    (directory / "model.toml").write_text(description)
    return directory
