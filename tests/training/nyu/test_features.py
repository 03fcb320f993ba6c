import numpy as np
import pytest
import torch

from dicom_ai.models.nyu.networks import PATCH_BENIGN, PATCH_MALIGNANT, PatchClassifier
from dicom_ai.training.nyu.batch_norm import HEATMAP_OFFSETS
from dicom_ai.training.nyu.features import add_logit_offset, shift_probabilities
from dicom_ai.training.phantom import ARCHITECTURE


@pytest.mark.parametrize("offset", HEATMAP_OFFSETS)
@torch.no_grad()
def test_shift_probabilities_matches_classifier_with_logit_offset(offset):
    torch.manual_seed(0)
    network, patches = PatchClassifier(ARCHITECTURE), torch.randn(64, 1, 32, 32)
    network.classifier.weight *= 20  # so that some patches have a probability close to 1

    def compute_probabilities():
        return network(patches).softmax(-1).T[[PATCH_BENIGN, PATCH_MALIGNANT]].view(2, 8, 8).numpy()

    stored_probabilities = compute_probabilities()
    assert stored_probabilities.sum(axis=0).max() > 0.999
    add_logit_offset(network, offset)
    np.testing.assert_allclose(shift_probabilities(stored_probabilities, offset), compute_probabilities(), atol=1e-3)
