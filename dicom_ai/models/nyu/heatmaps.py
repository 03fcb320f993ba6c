"""Computing the patch grids of an exam's crops: where the patches lie, and how they are grouped into tiles."""

import itertools
import random
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial

import numpy as np

from dicom_ai.arrays import BoolArray, IndexArray
from dicom_ai.models.common.crop import Crop, compute_mean_and_std
from dicom_ai.models.common.maps import PatchGrid
from dicom_ai.models.common.threads import run_on_device, run_parallel
from dicom_ai.models.nyu.config import Geometry
from dicom_ai.models.nyu.fast_patches import FastPatchClassifier, StandardisedCrop
from dicom_ai.models.nyu.networks import PATCH_BENIGN, PATCH_MALIGNANT


@dataclass(frozen=True, eq=False)
class _Tile:
    """Patches that are classified in one call, and the entries of `grid` that receive their probabilities."""

    image: StandardisedCrop
    grid: PatchGrid
    rows: IndexArray
    columns: IndexArray
    patch_mask: BoolArray  # selects the patches to classify among `rows` × `columns`
    grid_indices: tuple[IndexArray, ...]  # one entry for each selected patch, or any number for a single patch

    def classify_patches(self, classifier: FastPatchClassifier) -> None:
        logits = classifier(self.image, self.grid.rows[self.rows], self.grid.columns[self.columns], self.patch_mask)
        rows, columns = self.grid_indices
        self.grid.probabilities[:, rows, columns] = logits.softmax(-1).T[[PATCH_BENIGN, PATCH_MALIGNANT]].numpy()


def compute_patch_grids(
    crops: Sequence[Crop], geometry: Geometry, classifier: FastPatchClassifier, generator: random.Random
) -> list[PatchGrid]:
    """Return the probabilities of `classifier` over each of `crops`. `generator` determines where patches start."""
    grids: list[PatchGrid] = []
    for _, view_crops in itertools.groupby(crops, key=lambda crop: crop.view):
        # Every crop of a view starts from the same state, and only the first advances `generator`. A later tile or
        # repeat therefore leaves the grids of the other images unchanged.
        first, *others = view_crops
        generators = [generator, *(copy(generator) for _ in others)]
        grids += map(partial(_create_grid, geometry), [first, *others], generators, strict=True)
    crop_tiles = run_parallel(lambda pair: list(_plan_tiles(*pair, classifier)), zip(crops, grids, strict=True))
    # The largest tiles run first, so that the threads finish at about the same time.
    tiles = sorted(itertools.chain(*crop_tiles), key=lambda tile: -tile.patch_mask.sum())
    run_parallel(lambda tile: run_on_device(classifier.device, lambda: tile.classify_patches(classifier)), tiles)
    classifier.release_buffers()
    return grids


def compute_patch_starts(length: int, geometry: Geometry, generator: random.Random) -> IndexArray:
    """Return the starts of patches that span an axis of `length` from edge to edge, in nearly equal steps.

    `generator` selects the steps that are one pixel shorter than the others.
    """
    step_count, leftover = divmod(max(length - geometry.patch, 0), geometry.stride)
    steps = np.full(step_count + bool(leftover), geometry.stride)
    if leftover:
        reduction, shorter_count = divmod(geometry.stride - leftover, len(steps))
        steps -= reduction
        steps[generator.sample(range(len(steps)), shorter_count)] -= 1
    return np.concatenate([[0], np.cumsum(steps)])


def _create_grid(geometry: Geometry, crop: Crop, generator: random.Random) -> PatchGrid:
    rows, columns = (compute_patch_starts(length, geometry, generator) for length in crop.shape)
    return PatchGrid(rows, columns, geometry.patch, np.empty((2, len(rows), len(columns)), np.float32))


def _plan_tiles(crop: Crop, grid: PatchGrid, classifier: FastPatchClassifier) -> Iterator[_Tile]:
    pixels, size = crop.pixels, grid.patch_size
    if min(crop.shape) < size:
        pixels = np.pad(pixels, [(0, max(size - length, 0)) for length in crop.shape])
    image = StandardisedCrop(pixels, *compute_mean_and_std(pixels, pixels.size))
    bands = np.stack([pixels[top : top + size].max(axis=0) for top in grid.rows])
    has_tissue = np.stack([bands[:, left : left + size].any(axis=1) for left in grid.columns], axis=1)

    if not has_tissue.all():  # all background patches are equal, so only the first is classified
        background = np.nonzero(~has_tissue)
        yield _Tile(image, grid, background[0][:1], background[1][:1], np.ones((1, 1), bool), background)
    for rows, columns in itertools.product(classifier.group_patches(grid.rows), classifier.group_patches(grid.columns)):
        patch_mask = has_tissue[np.ix_(rows, columns)]
        rows, columns = rows[patch_mask.any(axis=1)], columns[patch_mask.any(axis=0)]
        patch_mask = has_tissue[np.ix_(rows, columns)]
        if patch_mask.any():
            row_indices, column_indices = patch_mask.nonzero()
            yield _Tile(image, grid, rows, columns, patch_mask, (rows[row_indices], columns[column_indices]))
