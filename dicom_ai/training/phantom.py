"""Trains the phantom model: first its patch classifier, and then its backbones and heads from random weights."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from dicom_ai.arrays import Float32Array, IndexArray
from dicom_ai.cohort.build import BuildOptions, build_cohort
from dicom_ai.jobs.progress import Progress, track_progress
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.read import read_exam
from dicom_ai.models.bundle import PHANTOM_NAME, Bundle, find_bundle, write_bundle
from dicom_ai.models.common.checkpoints import serialize_weights
from dicom_ai.models.common.crop import Crop, compute_mean_and_std, crop_exam
from dicom_ai.models.manifest import Manifest, Origin
from dicom_ai.models.nyu.config import Architecture, Geometry, NyuConfig, OneImageForm
from dicom_ai.models.nyu.model import load_networks
from dicom_ai.models.nyu.networks import PATCH_BENIGN, PATCH_MALIGNANT, Networks, PatchClassifier
from dicom_ai.phantom.cohort import IMAGES_DIRECTORY, LABELS_FILE, SAMPLE_ROWS, draw_studies, write_cohort
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC, TRAINED_VENDORS
from dicom_ai.phantom.study import Lesion, PhantomStudy
from dicom_ai.settings.options import Device
from dicom_ai.settings.reading import ReadingSettings
from dicom_ai.training.recipe import Recipe
from dicom_ai.training.train import train

# NYU's configuration at an eighth of the resolution, with narrower networks.
GEOMETRY = Geometry(
    cc_window=(335, 243), mlo_window=(372, 218), erosion=12, crop_margin=6, patch=32, stride=12, jitter=12, rounds=4
)
ARCHITECTURE = Architecture(
    one_image=OneImageForm.SHARED_BACKBONES, tower_width=4, patch_stem=16, patch_growth=8, patch_blocks=(2, 2, 2, 2)
)
CONFIG = NyuConfig(architecture=ARCHITECTURE, geometry=GEOMETRY)

_COHORT_SEED = 1000  # `dicom-ai phantom cohort` accepts only smaller seeds, so its patients are never training patients
# Studies cycle through these heights. One is larger, as a downsampled image is sharper than one rendered small.
_IMAGE_ROWS = (PHANTOM_INPUT_SPEC.working_rows,) * 3 + (SAMPLE_ROWS,)
_MARKING_LEVEL = 0.4  # a fifth of the training breasts have a cancer, so scores are much higher than in screening

_NORMAL_CLASS = 2
_PATCH_STEPS_PER_EXAM = 6
_PATCHES_PER_IMAGE = 48
_CANDIDATES_PER_IMAGE = 2000
_NEAR_LESION_WEIGHT = 25  # sampling weight of a patch on or beside a lesion, relative to other patches
_PATCH_BATCH_SIZE = 128

type LabelledPatches = tuple[Float32Array, IndexArray]  # pixels of shape (patches, size, size), and classes


def train_phantom_bundle(
    output_directory: Path, exam_count: int, epochs: int, progress: Progress, *, keep_patch_classifier: bool = False
) -> Bundle:
    """Train on `exam_count` phantoms for at most `epochs`, and return the bundle written to `output_directory`.

    Args:
        progress: Receives the progress of each stage.
        keep_patch_classifier: Reuse the patch classifier of the shipped phantom model, so that the new bundle is
            compatible with the cohorts that were built for that model.
    """

    def generate_studies(description: str, has_mimics: bool = True) -> Iterator[PhantomStudy]:
        studies = islice(draw_studies(_COHORT_SEED, TRAINED_VENDORS, _IMAGE_ROWS, has_mimics), exam_count)
        return track_progress(progress, studies, description, exam_count)

    torch.manual_seed(0)
    networks = Networks(ARCHITECTURE)
    assert networks.patch
    if keep_patch_classifier:
        networks.patch = load_networks(find_bundle(PHANTOM_NAME)).patch
    else:
        # Mimics are normal structures that resemble lesions. A classifier that is trained without them gives false
        # positives on them, as NYU's does on dense tissue.
        patches = _extract_patches(generate_studies("Cutting patches", has_mimics=False), np.random.default_rng(0))
        _train_patch_classifier(networks.patch, patches, _PATCH_STEPS_PER_EXAM * exam_count, progress)
    manifest = Manifest(
        name=PHANTOM_NAME,
        origin=Origin.PHANTOM,
        licence="Apache-2.0",
        family="nyu",
        design=CONFIG.to_dict(),
        input=PHANTOM_INPUT_SPEC,
        marking_level=_MARKING_LEVEL,
    )
    with _use_temporary_home() as home:
        parent = write_bundle(home / "start", manifest, serialize_weights(networks))
        write_cohort(home / "site", generate_studies("Drawing studies"))
        options = BuildOptions(model=str(parent.directory), device=Device.CPU)
        build = build_cohort(
            [home / "site" / IMAGES_DIRECTORY], [home / "site" / LABELS_FILE], home / "cohort", options, progress
        )
        recipe = Recipe(
            scratch=True, epochs=epochs, learning_rate=0.003, decay_after=3, effective_batch=12, batch_size=12
        )
        bundle = train(build.cohort, parent, "trained", recipe, progress, Device.CPU)
        assert bundle
        manifest = manifest.model_copy(update={"training": bundle.manifest.training, "seen": bundle.manifest.seen})
        return write_bundle(output_directory, manifest, bundle.read_weights())


@contextmanager
def _use_temporary_home() -> Iterator[Path]:
    """Set a temporary DICOM_AI_HOME, so that the user's settings are not read and no model is installed for them."""
    previous_home = os.environ.get("DICOM_AI_HOME", "")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["DICOM_AI_HOME"] = directory
        try:
            yield Path(directory)
        finally:
            os.environ["DICOM_AI_HOME"] = previous_home


def _extract_patches(studies: Iterable[PhantomStudy], generator: np.random.Generator) -> LabelledPatches:
    """Return labelled patches of the crops of `studies`. Only phantoms have the lesion positions that this needs."""
    by_image = []
    for study in studies:
        exam, crops = crop_exam(read_exam(build_study(study.datasets), PHANTOM_INPUT_SPEC, ReadingSettings()), GEOMETRY)
        for image, crop in zip(exam.images, crops, strict=True):
            lesions = [lesion for lesion in study.lesions if lesion.view is crop.view]
            by_image.append(_sample_patches(image, crop, lesions, generator))
    return np.concatenate([pixels for pixels, _ in by_image]), np.concatenate([classes for _, classes in by_image])


def _sample_patches(
    image: Mammogram, crop: Crop, lesions: list[Lesion], generator: np.random.Generator
) -> LabelledPatches:
    """Return random patches of `crop`, each with the class of the lesion whose centre it contains."""
    size, placement = GEOMETRY.patch, image.placement
    corners = generator.integers(0, np.array(crop.shape) - size + 1, (_CANDIDATES_PER_IMAGE, 2))
    centres = placement.to_stored(corners + size / 2 + crop.corner)
    stored_size = size * placement.stored_shape[0] / placement.working_shape[0]
    classes, weights = np.full(_CANDIDATES_PER_IMAGE, _NORMAL_CLASS), np.ones(_CANDIDATES_PER_IMAGE)
    for lesion in sorted(lesions, key=lambda lesion: lesion.malignant):  # a malignant lesion overrides a benign one
        distances = np.abs(centres - lesion.centre).max(axis=1) / stored_size
        classes[distances < 0.5] = PATCH_MALIGNANT if lesion.malignant else PATCH_BENIGN
        weights[distances < 0.7] = _NEAR_LESION_WEIGHT
    indices = generator.choice(_CANDIDATES_PER_IMAGE, _PATCHES_PER_IMAGE, replace=False, p=weights / weights.sum())
    mean, deviation = compute_mean_and_std(crop.pixels, crop.pixels.size)
    pixels = np.stack([crop.pixels[top : top + size, left : left + size] for top, left in corners[indices]])
    return ((pixels - mean) / deviation).astype(np.float32), classes[indices]


def _train_patch_classifier(
    network: PatchClassifier, patches: LabelledPatches, step_count: int, progress: Progress
) -> None:
    """Train `network` on `patches` with AdamW and a one-cycle schedule of `step_count` steps."""
    pixels, classes = map(torch.from_numpy, patches)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=step_count)
    network.train()
    for step in track_progress(progress, range(step_count), "Patch classifier", step_count):
        indices = torch.randint(len(classes), (_PATCH_BATCH_SIZE,))
        batch = pixels[indices, None]
        if step % 2:
            batch = batch.flip(2)  # vertical flip
        optimizer.zero_grad()
        functional.cross_entropy(network(batch), classes[indices]).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        scheduler.step()
    network.eval()
