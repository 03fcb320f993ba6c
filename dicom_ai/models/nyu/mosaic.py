"""The layout of a mosaic: one image that holds every distinct value of many overlapping patches.

If two patches are a whole number of cells apart, a convolution gives the same values in both, except near their edges,
where each has its own zero padding. Each layer spreads that difference one cell further in. Along one axis, a mosaic
therefore has one *span* for each *run* of such patches, followed by a short *strip* for each adjacent pair in a run:

    [ span ] 0 [ span ] 0 [ start of patch 1 ] [ end of patch 0 ] 0 [ start of patch 2 ] [ end of patch 1 ] 0 ...

Here 0 is a line of zeros that acts as the padding. The mosaic is the product of its two axes, so an edge is computed
once for a whole row or column of patches, and only the corners are computed for each patch. Where a start meets an end
inside a strip, a convolution mixes the two. Those cells also occur in the span, and are copied from there after each
layer.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dicom_ai.arrays import BoolArray, IndexArray

CELL_PX = 4  # pixels for each cell of the patch classifier's first dense block
_STEM_START_CELLS, _STEM_END_CELLS = 1, 2  # how many cells at a patch's start and end the stem's padding affects


@dataclass(frozen=True, eq=False)
class MosaicAxis:
    """A mosaic's layout along one axis. A position is the index of a cell along that axis."""

    starts: IndexArray  # of the patches, in pixels, ordered by run
    patch_cells: int  # the side length of a patch
    layer_count: int  # the number of 3 × 3 convolutions after the stem

    @cached_property
    def is_zero(self) -> BoolArray:
        """Whether each position, and one more past the end, is a line of zeros."""
        is_zero = np.zeros(self._spans_length + self._is_joined.sum() * self._strip_length + 1, bool)
        is_zero[self._offsets[~self._is_joined] + self.patch_cells] = True
        is_zero[self._spans_length :: self._strip_length] = True
        return is_zero

    def locate_cells(self, patch_indices: IndexArray) -> IndexArray:
        """Return the position of each cell of `patch_indices` after the last layer, as (patches, cells)."""
        cells, patches = np.arange(self.patch_cells), patch_indices[:, None]
        strips = self._spans_length + (np.cumsum(self._is_joined) - self._is_joined)[patches] * self._strip_length
        is_start = (cells < _STEM_START_CELLS + self.layer_count) & self._is_joined[patches - 1]
        is_end = (cells >= self.patch_cells - _STEM_END_CELLS - self.layer_count) & self._is_joined[patches]
        in_strips = [strips - self._strip_length + 1 + cells, strips + self._strip_length - self.patch_cells + cells]
        return np.select([is_start, is_end], in_strips, self._offsets[patches] + cells)

    def find_shared_cells(self, depth: int) -> tuple[IndexArray, IndexArray]:
        """Return the strip positions that no padding affects after `depth` layers, and the equal span positions."""
        strip_positions, span_positions, cells = self._strip_cells
        is_shared = (cells >= _STEM_START_CELLS + depth) & (cells < self.patch_cells - _STEM_END_CELLS - depth)
        return strip_positions[:, is_shared].ravel(), span_positions[:, is_shared].ravel()

    def compute_pixel_indices(self) -> IndexArray:
        """Return the image's pixel indices for each entry of `is_zero`. Those for a line of zeros are arbitrary."""
        first_pixels, cells = np.zeros(len(self.is_zero), np.int64), np.arange(self.patch_cells)
        first_pixels[self._offsets[:, None] + cells] = self.starts[:, None] + cells * CELL_PX
        strip_positions, span_positions, _ = self._strip_cells
        first_pixels[strip_positions] = first_pixels[span_positions]
        return np.ravel(first_pixels[:, None] + np.arange(CELL_PX))

    def find_runs(self) -> list[IndexArray]:
        """Return the patch indices of each run, whose patches share one span."""
        return np.split(np.arange(len(self.starts)), np.flatnonzero(~self._is_joined[:-1]) + 1)

    def split_patches(self, max_length: int) -> list[IndexArray]:
        """Return groups of patch indices whose layouts have at most about `max_length` positions.

        A run is split only if it does not fit into one group.
        """
        groups: list[IndexArray] = []
        free_length = 0
        for run in self.find_runs():
            length = len(replace(self, starts=self.starts[run]).is_zero)
            if length <= free_length:
                groups[-1], free_length = np.append(groups[-1], run), free_length - length
            else:
                groups += np.array_split(run, min(-(-length // max_length), len(run)))
                free_length = max_length - length
        return groups

    @cached_property
    def _is_joined(self) -> BoolArray:
        """Whether each patch is in the same run as the next one."""
        cells, remainder = np.divmod(np.diff(self.starts), CELL_PX)
        return np.append((remainder == 0) & (cells > 0) & (cells + self._strip_length <= self.patch_cells), False)

    @cached_property
    def _strip_cells(self) -> tuple[IndexArray, IndexArray, IndexArray]:
        """Each strip's positions, the corresponding span positions, and the index of each cell within its patch."""
        start = np.arange(_STEM_START_CELLS + self.layer_count + 1)
        end = np.arange(-_STEM_END_CELLS - self.layer_count - 1, 0) + self.patch_cells
        joined = np.flatnonzero(self._is_joined)[:, None]
        span_positions = np.hstack([self._offsets[joined + 1] + start, self._offsets[joined] + end])
        strip_starts = self._spans_length + np.arange(len(joined))[:, None] * self._strip_length
        return strip_starts + np.arange(1, self._strip_length), span_positions, np.concatenate([start, end])

    @cached_property
    def _offsets(self) -> IndexArray:
        """The position of each patch's first cell in its span."""
        steps = np.where(self._is_joined[:-1], np.diff(self.starts) // CELL_PX, self.patch_cells + 1)
        return np.concatenate([[0], np.cumsum(steps)])

    @property
    def _spans_length(self) -> int:
        return int(self._offsets[-1]) + self.patch_cells

    @property
    def _strip_length(self) -> int:
        """A line of zeros, a start and an end. Both have the cells that padding affects, and one cell of context."""
        return 1 + (_STEM_START_CELLS + self.layer_count + 1) + (_STEM_END_CELLS + self.layer_count + 1)
