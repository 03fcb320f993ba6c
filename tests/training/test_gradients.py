"""Gradients of narrow networks in the channels-last layout of training, on more threads than the other tests use."""

import copy

import pytest
import torch

from dicom_ai.models.common.backbone import ResidualBlock, Shortcut
from dicom_ai.models.gmic.networks import PatchBlock


@pytest.fixture
def two_threads():
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous_thread_count)


def test_shortcut_equals_strided_convolution():
    torch.manual_seed(0)
    shortcut, x = Shortcut(4, 8, stride=2), torch.randn(2, 4, 9, 6)
    torch.testing.assert_close(shortcut(x), torch.nn.functional.conv2d(x, shortcut.weight, stride=2))


@pytest.mark.parametrize("channels", [2, 4, 8])
@pytest.mark.parametrize(
    "create_block", [lambda c: ResidualBlock(c, 2 * c, 2, is_first=True), lambda c: PatchBlock(c, 2 * c, 2)]
)
def test_narrow_block_gradients_match_float64(create_block, channels, two_threads):
    torch.manual_seed(0)
    for shape in [(96, 64), (48, 32), (93, 61), (32, 32)] * 3:  # heap corruption appears only in a later call
        block, x = create_block(channels).eval(), torch.randn(3, channels, *shape)
        float64_block = copy.deepcopy(block).double()
        float64_block(x.double()).square().mean().backward()
        block.to(memory_format=torch.channels_last)
        block(x.contiguous(memory_format=torch.channels_last)).square().mean().backward()
        for actual, expected in zip(block.parameters(), float64_block.parameters(), strict=True):
            torch.testing.assert_close(actual.grad, expected.grad.float(), rtol=1e-3, atol=1e-5)
