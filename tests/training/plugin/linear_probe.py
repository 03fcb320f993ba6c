"""A family and its trainer from another package: logistic regression on two statistics of each input window.

It implements only the parts of `TrainableFamily` that training calls, and accepts the cohorts of the phantom geometry.
"""

from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from pydantic import BaseModel
from safetensors.torch import load, save
from torch import nn
from torch.nn import functional

from dicom_ai.cohort.members import Split
from dicom_ai.mammogram.views import View
from dicom_ai.models.protocol import Preparation
from dicom_ai.training.feature_cache import load_features
from dicom_ai.training.head_fitting import fit_regularized
from dicom_ai.training.job import SPLITS, TrainingResult, ValidationScores
from dicom_ai.training.loader import ExamSample, Loader
from dicom_ai.training.phantom import GEOMETRY
from dicom_ai.training.recipe import Mode
from dicom_ai.training.targets import SIDES, Targets, compute_negative_log_likelihoods
from dicom_ai.training.trainers import Branch, TrainingPlan

VIEWS = tuple(view for view in View if view.projection == "CC")  # left, right
MAX_IMAGES_PER_VIEW = 4


class LinearProbeConfig(BaseModel):
    geometry: dict


class LinearProbeFamily:
    design = LinearProbeConfig
    weights_file = "weights.safetensors"
    recognises = import_folder = load = abilities = frame = NotImplemented

    def preparation(self, manifest, weights_path):
        return Preparation(manifest.design["geometry"])


class LinearProbe(Branch):
    views = VIEWS

    def __init__(self, weights):
        super().__init__()
        self.head = nn.Linear(2, 2)
        self.load_state_dict(load(weights))

    def forward(self, pixels):
        return self.compute_logits(compute_statistics(pixels).view(-1, len(SIDES), 1, 2))

    def compute_logits(self, features):
        """Return each view's highest logit as (exams, findings, sides). `features` is (exams, sides, images, 2)."""
        return self.head(features).amax(dim=2).transpose(1, 2)

    def compute_losses(self, outputs, windows, targets):
        log_present, log_absent = functional.logsigmoid(outputs), functional.logsigmoid(-outputs)
        return compute_negative_log_likelihoods(log_present, log_absent, targets.breast_labels)

    def select_images(self, images):
        maxima = [
            torch.cat([self.head(compute_statistics(pixels)) for pixels in images[view]]).max(0) for view in VIEWS
        ]
        indices = {
            view: maximum.indices[:, None].expand(-1, len(SIDES)) for view, maximum in zip(VIEWS, maxima, strict=True)
        }
        return indices, torch.stack([maximum.values for maximum in maxima], dim=1).sigmoid()


class LinearProbeTrainer:
    def select_additional_outputs(self, job):
        """Return the outputs of the parent in head mode, and none otherwise, as if full training invalidated them."""
        return job.parent.manifest.output_specs if job.recipe.mode is Mode.HEAD else ()

    def train_full(self, job, create_loop):
        model = LinearProbe(job.parent.read_weights())
        plan = TrainingPlan(
            branches={"probe": model},
            geometry=GEOMETRY,
            has_heatmaps=False,
            backbone_width=1,
            estimate_exam_bytes=lambda dtype: 1,
            learning_rate=0.05,
        )
        history, settings = create_loop(plan).fit({split: Targets.from_members(job.members[split]) for split in SPLITS})
        return create_result(job, model, settings, history)

    def refit_heads(self, job):
        model = LinearProbe(job.parent.read_weights())

        def compute_loss_terms(split):
            logits = model.compute_logits(load_split_features(job, split))
            yield model.compute_losses(logits, None, Targets.from_members(job.members[split])).sum(dim=(1, 2)).mean()

        penalty = fit_regularized(model, [model.head.bias], *(partial(compute_loss_terms, split) for split in SPLITS))
        return create_result(job, model, {"penalty": penalty}, history=None)


def compute_statistics(pixels):
    """Return the standard deviation and the maximum of each window, in the shape (windows, 2)."""
    values = pixels.flatten(1)
    return torch.stack([values.std(dim=1), values.amax(dim=1)], dim=1)


def load_split_features(job, split):
    loader = Loader(GEOMETRY, has_heatmaps=False, noise_std=0, device=torch.device("cpu"))

    def compute_exam_features(member):
        windows = loader.load_windows(ExamSample(job.get_prepared_path(member), None))
        # Repeating images gives every view the same length, and leaves its maximum unchanged.
        pixels = [window.to_array() for view in VIEWS for window in islice(cycle(windows[view]), MAX_IMAGES_PER_VIEW)]
        return compute_statistics(torch.from_numpy(np.stack(pixels))).view(len(SIDES), -1, 2).numpy()

    features = load_features(job, job.members[split], b"linear_probe", compute_exam_features)
    return torch.from_numpy(np.stack(features))


@torch.no_grad()
def create_result(job, model, settings, history):
    features, parent = load_split_features(job, Split.VALIDATION), LinearProbe(job.parent.read_weights())
    return TrainingResult(
        config=job.parent.manifest.design,
        weights=save(model.state_dict()),
        settings=settings,
        history=history,
        four_view=None,
        one_image=ValidationScores(model.compute_logits(features).sigmoid(), parent.compute_logits(features).sigmoid()),
        card_rows={"Retrained": "the linear probe"},
    )


FAMILY = LinearProbeFamily()
TRAINER = LinearProbeTrainer()
