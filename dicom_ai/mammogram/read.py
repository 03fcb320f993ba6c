"""Reading a study into an exam: header scan, decoding, view selection and preprocessing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from pydicom import Dataset

from dicom_ai.arrays import StoredPixelArray
from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.enlargement import compute_enlarged_shape, format_enlargement_note
from dicom_ai.mammogram.exam import Exam, ExcludedObject, format_no_image_refusal
from dicom_ai.mammogram.find import Study
from dicom_ai.mammogram.header_scan import (
    MAX_IMAGES,
    MAX_PIXELS,
    STUDY_TOO_LARGE,
    Candidate,
    find_candidates,
    read_headers,
)
from dicom_ai.mammogram.headers.attributes import find_device_settings, get_pitch_mm, get_text
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.needs import InputNeeds
from dicom_ai.mammogram.pixels.decoding import correct_bit_depth, decode_pixels, get_stored_shape, hash_pixels
from dicom_ai.mammogram.pixels.orientation import (
    apply_placement,
    describe_placement,
    detect_orientation,
    scale_placement,
)
from dicom_ai.mammogram.pixels.presentation import present_image
from dicom_ai.mammogram.pixels.quality_check import (
    check_resolution,
    check_working_image,
    get_domain_notes,
    get_label_notes,
)
from dicom_ai.mammogram.pixels.threads import map_images
from dicom_ai.mammogram.view_selection import MULTIPLE_PATIENTS, Preprocessor, ViewSelection, select_views
from dicom_ai.mammogram.wrapping import get_wrapping_notes, is_wrapped
from dicom_ai.settings.reading import DeviceSettings, ReadingSettings


class StudyReader:
    """Reads a study for any number of models. Headers are parsed once, and pixel data is decoded once.

    Invalid input raises no exception: the image is excluded with a reason, or the exam has a `refusal`.
    """

    def __init__(self, study: Study) -> None:
        self._study = study
        self._objects = read_headers(study)
        # Both are keyed by `id(header)`, which is stable because `_objects` keeps the headers alive.
        self._pixel_arrays: dict[int, StoredPixelArray] = {}
        self._decode_errors: dict[int, str] = {}
        self._exams: dict[tuple[InputNeeds, tuple[DeviceSettings, ...]], Exam] = {}

    def read_exam(self, input_spec: InputNeeds, reading: ReadingSettings) -> Exam:
        """Return the exam for a model's `input_spec` and the `reading` settings. The result is cached."""
        key = input_spec, reading.devices
        if key not in self._exams:
            self._exams[key] = self._build_exam(input_spec, reading)
        return self._exams[key]

    def read_refused_exam(self, reason: str) -> Exam:
        """Return an exam that is refused for `reason`, without decoding. A refusal from the headers overrides it."""
        return self._build_refused_exam(self._select_views(ReadingSettings(), preprocess=None), reason)

    def get_decoded_pixels(self) -> dict[Path, StoredPixelArray]:
        """Return the stored pixels of each file that has been decoded so far, including excluded files."""
        decoded = (entry for entry in self._objects if id(entry.header) in self._pixel_arrays)
        return {entry.path: self._pixel_arrays[id(entry.header)] for entry in decoded if entry.path}

    def get_wrapped_datasets(self) -> list[Dataset]:
        """Return each readable raster file as the DICOM data set to which the study's results refer."""
        return [entry.wrapped_dataset for entry in self._objects if entry.wrapped_dataset]

    def _build_exam(self, input_spec: InputNeeds, reading: ReadingSettings) -> Exam:
        @cache
        def preprocess_or_exclude(candidate: Candidate) -> Mammogram | ExcludedObject:
            try:
                enlarged_shape = _plan_enlargement(candidate.header, input_spec, reading)
                if decode_error := self._decode_errors.get(id(candidate.header)):
                    return candidate.to_excluded(decode_error)
                codes = self._pixel_arrays[id(candidate.header)]
                return _preprocess_image(candidate, codes, input_spec, reading, enlarged_shape)
            except UnusableImageError as error:
                return candidate.to_excluded(str(error))

        selection = self._select_views(reading, preprocess_or_exclude)
        if selection.refusal:
            return self._build_refused_exam(selection, selection.refusal)
        outcomes = map_images(preprocess_or_exclude, selection.selected)
        images = tuple(outcome for outcome in outcomes if isinstance(outcome, Mammogram))
        excluded = (*selection.excluded, *(outcome for outcome in outcomes if isinstance(outcome, ExcludedObject)))
        refusal = None if images else format_no_image_refusal(excluded)
        notes = (*selection.notes, *self._study.notes)
        return Exam(self._study.study_instance_uid, selection.header, images, excluded, refusal, notes)

    def _select_views(self, reading: ReadingSettings, preprocess: Preprocessor | None) -> ViewSelection:
        candidates, other_objects = find_candidates(self._objects, reading)
        pixel_count = sum(math.prod(get_stored_shape(candidate.header)) for candidate in candidates)
        too_large = len(candidates) > MAX_IMAGES or pixel_count > MAX_PIXELS
        pixel_arrays = self._decode_candidates(candidates) if preprocess and not too_large else {}
        selection = select_views(candidates, other_objects, pixel_arrays, None if too_large else preprocess)
        if len({row.patient_id for row in self._study.rows if row and row.patient_id}) > 1:
            return replace(selection, header=None, refusal=MULTIPLE_PATIENTS)
        return replace(selection, refusal=selection.refusal or STUDY_TOO_LARGE) if too_large else selection

    def _decode_candidates(self, candidates: Sequence[Candidate]) -> dict[Candidate, StoredPixelArray]:
        """Return the stored pixels of the `candidates` that can be decoded."""
        sources = {id(entry.header): entry.wrapped_dataset or entry.source for entry in self._objects}

        def decode_into_cache(candidate: Candidate) -> None:
            try:
                self._pixel_arrays[id(candidate.header)] = decode_pixels(
                    candidate.header, sources[id(candidate.header)]
                )
            except UnusableImageError as error:
                self._decode_errors[id(candidate.header)] = str(error)

        cached_ids = self._pixel_arrays.keys() | self._decode_errors.keys()
        map_images(decode_into_cache, [candidate for candidate in candidates if id(candidate.header) not in cached_ids])
        decoded = (candidate for candidate in candidates if id(candidate.header) in self._pixel_arrays)
        return {candidate: self._pixel_arrays[id(candidate.header)] for candidate in decoded}

    def _build_refused_exam(self, selection: ViewSelection, reason: str) -> Exam:
        reason = selection.refusal or reason
        excluded = (*selection.excluded, *(candidate.to_excluded(reason) for candidate in selection.selected))
        return Exam(self._study.study_instance_uid, selection.header, (), excluded, reason)


def read_exam(study: Study, input_spec: InputNeeds, reading: ReadingSettings) -> Exam:
    """Return the exam of `study` for one model's `input_spec` and the `reading` settings. See `StudyReader`."""
    return StudyReader(study).read_exam(input_spec, reading)


def _plan_enlargement(header: Dataset, input_spec: InputNeeds, reading: ReadingSettings) -> tuple[int, int] | None:
    """Return the shape to which `reading` enlarges the image, or None. Raise if it is too coarse for `input_spec`."""
    device = find_device_settings(header, reading)
    if device and device.enlarge and (enlarged_shape := compute_enlarged_shape(header, input_spec)):
        return enlarged_shape
    try:
        check_resolution(header, input_spec)
    except UnusableImageError as error:
        if is_wrapped(header):
            raise UnusableImageError(f'{error}; a [[devices]] entry with model = "raster" can set enlarge') from None
        raise
    return None


def _preprocess_image(
    candidate: Candidate,
    codes: StoredPixelArray,
    input_spec: InputNeeds,
    reading: ReadingSettings,
    enlarged_shape: tuple[int, int] | None,
) -> Mammogram:
    """Convert the decoded `codes` of `candidate` into its working image, or raise UnusableImageError.

    `enlarged_shape` is in the stored orientation. The limit on the working image's height applies after it.
    """
    header = correct_bit_depth(candidate.header, codes)
    device = find_device_settings(header, reading)
    presented = present_image(header, codes, device.window if device else None, input_spec.unwindowed_makers)
    placement, orientation_notes = detect_orientation(header, candidate.view, presented.pixels)
    unscaled_placement = placement
    if enlarged_shape:
        placement = replace(placement, working_shape=enlarged_shape[::-1] if placement.transposed else enlarged_shape)
    device_rows = device.working_rows if device else None
    if placement.working_shape[0] > (device_rows or input_spec.max_rows):
        placement = scale_placement(placement, device_rows or input_spec.working_rows)
    if enlarged_shape and math.prod(placement.working_shape) > math.prod(placement.stored_shape):
        rows, columns = placement.working_shape
        steps = [*presented.steps, *describe_placement(unscaled_placement), f"enlarged to {rows} × {columns}"]
        # The enlargement note replaces the note on the pixel pitch.
        domain_notes = get_domain_notes(header, placement, replace(input_spec, trained_pitch_mm=None))
        domain_notes.append(format_enlargement_note(header))
    else:
        steps = [*presented.steps, *describe_placement(placement)]
        domain_notes = get_domain_notes(header, placement, input_spec)
    if header is not candidate.header:
        steps.insert(0, f"{header.BitsStored} bits, not the header's {get_text(candidate.header, 'BitsStored')}")
    pixels = apply_placement(presented.pixels, placement, presented.white)
    check_working_image(pixels)
    return Mammogram(
        header=header,
        view=candidate.view,
        pixels=pixels,
        placement=placement,
        display=presented.display,
        presentation=", ".join(steps) + (" (device settings)" if device else ""),
        digest=hash_pixels(codes),
        pitch_mm=get_pitch_mm(header),
        notes=(
            *domain_notes,
            *get_label_notes(header, candidate.view),
            *get_wrapping_notes(header),
            *presented.notes,
            *orientation_notes,
        ),
        path=candidate.path,
        voi=presented.display_curve.voi,
        inverted=presented.display_curve.inverted,
    )
