"""The data loader, which turns prepared exams into batches of network input."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dicom_ai.cohort.prepared import read_prepared_exam
from dicom_ai.mammogram.views import View
from dicom_ai.models.common.config import CropGeometry
from dicom_ai.models.common.window_input import WindowInput, extract_window
from dicom_ai.models.common.windows import sample_round, select_window
from dicom_ai.training.targets import SIDES

MAX_THREADS = 8

type ViewGroup = tuple[View, ...]


@dataclass(frozen=True)
class ExamSample:
    """A prepared exam and the seed that determines its augmentation, so that any process can reproduce it."""

    path: Path
    seed: int | None  # None selects the central windows, without noise


@dataclass(frozen=True, eq=False)
class WindowBatch:
    """The input windows of a batch: one for each view of each exam, ordered by exam and then by view."""

    pixels: Tensor  # (windows, channels, rows, columns); initially the first image of each view
    exam_indices: Tensor  # for each window, the index of its exam in the batch
    side_indices: Tensor  # for each window, the index of its side in `SIDES`
    views: Sequence[View] = ()  # for each window
    # By window index, a function for each image of a view that has several. It returns that image's pixels.
    alternatives: Mapping[int, Sequence[Callable[[], Tensor]]] = field(default_factory=dict)

    def iterate_images(self, window_index: int) -> Iterator[Tensor]:
        """Yield each image of the view at `window_index`, as a batch of one window."""
        if window_index in self.alternatives:
            for load_pixels in self.alternatives[window_index]:
                yield load_pixels()[None].contiguous(memory_format=torch.channels_last)
        else:
            yield self.pixels[window_index : window_index + 1]

    def set_images(self, image_indices: Mapping[int, int]) -> None:
        """Overwrite `pixels` with the alternatives at `image_indices`, whose keys are window indices."""
        for window_index in image_indices.keys() & self.alternatives.keys():
            self.pixels[window_index] = self.alternatives[window_index][image_indices[window_index]]()


@dataclass(frozen=True, eq=False)
class LoadedExam:
    """The windows of an exam. Alternatives stay in compact form on the host until they are needed."""

    first_windows: dict[View, Tensor]
    alternatives: Mapping[View, Sequence[WindowInput]]  # all images of each view that has several
    seed: int | None


@dataclass(frozen=True)
class Loader:
    """Extracts windows with the same code as inference, and adds Gaussian noise."""

    geometry: CropGeometry
    has_heatmaps: bool
    noise_std: float
    device: torch.device
    dtype: torch.dtype = torch.float32

    def load_windows(self, sample: ExamSample) -> dict[View, list[WindowInput]]:
        """Return a window on each image of `sample`, by view."""
        exam = read_prepared_exam(sample.path, self.has_heatmaps)
        if sample.seed is None:
            windows = [select_window(crop, self.geometry, None) for crop in exam.crops]
        else:
            windows = sample_round(exam.crops, self.geometry, np.random.RandomState(sample.seed))
        inputs: dict[View, list[WindowInput]] = {view: [] for view in View}
        for crop, grid, window in zip(exam.crops, exam.grids, windows, strict=True):
            inputs[crop.view].append(extract_window(crop, grid, window))
        return {view: view_inputs for view, view_inputs in inputs.items() if view_inputs}

    def load_batches(
        self, batches: Sequence[Sequence[ExamSample]], view_groups: Collection[ViewGroup]
    ) -> Iterator[dict[ViewGroup, WindowBatch]]:
        """Yield the windows of each of `batches` on the device, with one `WindowBatch` for each of `view_groups`."""
        exams = self._prefetch_exams([sample for batch in batches for sample in batch])
        for batch in batches:
            yield self._collate_batch(batch, exams, view_groups)

    def load_exam(self, sample: ExamSample) -> LoadedExam:
        """Return the windows of `sample` on the host, without noise."""
        inputs = self.load_windows(sample)
        return LoadedExam(
            first_windows={view: torch.from_numpy(windows[0].to_array()) for view, windows in inputs.items()},
            alternatives={view: windows for view, windows in inputs.items() if len(windows) > 1},
            seed=sample.seed,
        )

    def _collate_batch(
        self, batch: Sequence[ExamSample], exams: Iterator[LoadedExam], view_groups: Collection[ViewGroup]
    ) -> dict[ViewGroup, WindowBatch]:
        noisy_exams = [self._transfer_exam(next(exams)) for _ in batch]
        return {views: self._stack_windows(noisy_exams, views) for views in view_groups}

    def _transfer_exam(self, exam: LoadedExam) -> LoadedExam:
        generator = self._create_generator(exam.seed)
        windows = {view: self._transfer_window(window, generator) for view, window in exam.first_windows.items()}
        return LoadedExam(windows, exam.alternatives, exam.seed)

    def _load_alternative(self, window: WindowInput, view: View, exam_seed: int | None) -> Tensor:
        """Return the pixels of `window`. Its noise is the same in every call, and for every image of `view`."""
        generator = self._create_generator(None if exam_seed is None else exam_seed + 1 + list(View).index(view))
        return self._transfer_window(torch.from_numpy(window.to_array()), generator)

    def _create_generator(self, seed: int | None) -> torch.Generator | None:
        return None if seed is None else torch.Generator(self.device).manual_seed(seed)

    def _transfer_window(self, window: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return `window` on the device in `dtype`, with noise from `generator` if there is one."""
        window = window.to(self.device)
        if generator:
            window += torch.empty_like(window).normal_(0, self.noise_std, generator=generator)
        return window.to(self.dtype)

    def _stack_windows(self, exams: Sequence[LoadedExam], views: ViewGroup) -> WindowBatch:
        """Stack the windows of `views`, removing each from `exams` so that the batch is not in memory twice."""
        keys = [(index, view) for index, exam in enumerate(exams) for view in views if view in exam.first_windows]
        first_exam_index, first_view = keys[0]
        shape = (len(keys), *exams[first_exam_index].first_windows[first_view].shape)
        pixels = torch.empty(shape, device=self.device, dtype=self.dtype, memory_format=torch.channels_last)
        alternatives = {}
        for window_index, (exam_index, view) in enumerate(keys):
            exam = exams[exam_index]
            pixels[window_index] = exam.first_windows.pop(view)
            if view in exam.alternatives:
                alternatives[window_index] = [
                    partial(self._load_alternative, window, view, exam.seed) for window in exam.alternatives[view]
                ]
        exam_indices = torch.tensor([exam_index for exam_index, _ in keys], device=self.device)
        side_indices = torch.tensor([SIDES.index(view.side) for _, view in keys], device=self.device)
        return WindowBatch(pixels, exam_indices, side_indices, [view for _, view in keys], alternatives)

    def _prefetch_exams(self, samples: Sequence[ExamSample]) -> Iterator[LoadedExam]:
        # OpenCV and NumPy release the GIL, so threads suffice. Worker processes would transfer 250 MB per exam.
        thread_count = 1 if self.device.type == "cpu" else min(os.cpu_count() or 1, MAX_THREADS)
        with ThreadPoolExecutor(thread_count) as pool:
            yield from pool.map(self.load_exam, samples, buffersize=thread_count)
