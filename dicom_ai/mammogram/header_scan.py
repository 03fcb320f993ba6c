"""The first stage of reading a study: its objects are classified by their headers as standard views or as excluded."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, time
from itertools import zip_longest
from pathlib import Path

from pydicom import Dataset

from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.exam import ExcludedObject
from dicom_ai.mammogram.find import Study
from dicom_ai.mammogram.headers.attributes import get_acquisition_date_and_time, get_text
from dicom_ai.mammogram.headers.eligibility import classify_view, get_declared_view, read_rejection
from dicom_ai.mammogram.headers.images_table import ImageRow, RasterRow, complete_header
from dicom_ai.mammogram.headers.parsing import read_header
from dicom_ai.mammogram.pixels.decoding import get_stored_shape
from dicom_ai.mammogram.pixels.raster_files import read_raster_info
from dicom_ai.mammogram.pixels.threads import map_images
from dicom_ai.mammogram.views import View
from dicom_ai.mammogram.wrapping import create_header, get_raster_exam_id, is_wrapped, set_exam_id, wrap_file
from dicom_ai.settings.reading import ReadingSettings

MAX_IMAGES = 64  # standard views per study, including duplicates; a tiled exam of large breasts needs up to 20
MAX_PIXELS = 1_000_000_000  # summed over the standard views of a study
STUDY_TOO_LARGE = f"the study has over {MAX_IMAGES} standard views, or over {MAX_PIXELS:,} pixels in them"
REJECTION_NOTE = "a rejection note"


@dataclass(frozen=True, eq=False)
class StudyObject:
    """A file or an in-memory dataset of a study, with its header."""

    source: Path | Dataset
    header: Dataset  # empty if the file could not be read
    arrival_round: int  # see `Study.arrival_rounds`
    in_images_table: bool  # also set for a wrapped array, whose view the user named in the same way
    error: str = ""  # why the header could not be read, or conflicts with the images table
    wrapped_dataset: Dataset | None = None  # a raster file as DICOM, with its pixel data

    @property
    def path(self) -> Path | None:
        """The file's path, or None for an in-memory dataset."""
        return self.source if isinstance(self.source, Path) else None


@dataclass(frozen=True, eq=False)
class Candidate:
    """An image whose header declares a standard view. View selection or preprocessing may still exclude it."""

    source: Path | Dataset
    header: Dataset
    view: View
    arrival_round: int = 0  # see `Study.arrival_rounds`

    @property
    def path(self) -> Path | None:
        """The file's path, or None for an in-memory dataset."""
        return self.source if isinstance(self.source, Path) else None

    @property
    def instance_uid(self) -> str:
        """The image's SOP Instance UID."""
        return get_text(self.header, "SOPInstanceUID")

    def get_sort_key(self) -> tuple[int, date, time, str]:
        """Return a key that sorts by view, then by acquisition time, then by SOP Instance UID."""
        date_part, time_part = get_acquisition_date_and_time(self.header)
        return list(View).index(self.view), date_part or date.min, time_part or time.min, self.instance_uid

    def to_excluded(self, reason: str, *, superseded: bool = False) -> ExcludedObject:
        """Return the record that excludes this image for `reason`. For `superseded`, see `ExcludedObject`."""
        return ExcludedObject(self.header, reason, self.view, self.path, superseded)


def read_headers(study: Study) -> list[StudyObject]:
    """Return each object of `study` with its header, completed from the images table. Raster files are decoded."""
    raster_objects = _read_raster_objects(study)
    files = [
        raster_objects.get(file) or _read_object(file, row, arrival_round or 0)
        for file, row, arrival_round in zip_longest(study.files, study.rows, study.arrival_rounds)
    ]
    return files + [_read_object(dataset, None, 0) for dataset in study.datasets]


def find_candidates(
    objects: Sequence[StudyObject], reading: ReadingSettings
) -> tuple[list[Candidate], list[ExcludedObject]]:
    """Return the standard views in `objects` that no rejection note withdraws, in exam order, and the other objects.

    `reading` may allow synthetic 2D images.
    """
    rejections = {entry: rejection for entry in objects if (rejection := read_rejection(entry.header))}
    sorted_rejections = sorted(rejections.values(), key=lambda rejection: rejection.code)
    reasons_by_uid = {uid: rejection.reason for rejection in sorted_rejections for uid in rejection.instance_uids}
    candidates, excluded = [], []
    for entry in objects:
        if entry in rejections:  # superseded, since it copies the withdrawn images' possibly wrong patient identity
            excluded.append(ExcludedObject(entry.header, REJECTION_NOTE, None, entry.path, superseded=True))
        elif reason := reasons_by_uid.get(get_text(entry.header, "SOPInstanceUID")):
            view = get_declared_view(entry.header)
            excluded.append(ExcludedObject(entry.header, reason, view, entry.path, superseded=True))
        elif isinstance(outcome := _classify_object(entry, reading), Candidate):
            candidates.append(outcome)
        else:
            excluded.append(outcome)
    excluded.sort(key=lambda entry: (entry.reason, get_text(entry.header, "SOPInstanceUID")))
    return sorted(candidates, key=Candidate.get_sort_key), excluded


def _read_raster_objects(study: Study) -> dict[Path, StudyObject]:
    """Return the object of each raster file in `study`. None is decoded if together they exceed a study's limits."""
    rows = {file: row for file, row in zip(study.files, study.rows, strict=False) if isinstance(row, RasterRow)}
    too_large = len(rows) > MAX_IMAGES or sum(map(_count_raster_pixels, rows)) > MAX_PIXELS

    def read_raster_object(file: Path) -> StudyObject:
        try:
            if too_large:
                raise UnusableImageError(STUDY_TOO_LARGE)
            dataset = wrap_file(file, rows[file])
        except UnusableImageError as error:
            entry = StudyObject(file, create_header(rows[file], file), 0, in_images_table=True, error=str(error))
        else:
            entry = replace(_read_object(dataset, rows[file], 0), source=file, wrapped_dataset=dataset)
        # The id may be the file's name, so it is set in the header's copy, and not in the data set that is exported.
        set_exam_id(entry.header, get_raster_exam_id(rows[file], file))
        return entry

    return dict(zip(rows, map_images(read_raster_object, list(rows)), strict=True))


def _count_raster_pixels(file: Path) -> int:
    with suppress(UnusableImageError):
        return read_raster_info(file).pixel_count
    return 0


def _read_object(source: Path | Dataset, row: ImageRow | None, arrival_round: int) -> StudyObject:
    header, message = Dataset(), ""
    try:
        header = read_header(source)
        if row:
            complete_header(header, row)
    except UnusableImageError as error:
        message = str(error)
    return StudyObject(source, header, arrival_round, row is not None or is_wrapped(header), message)


def _classify_object(entry: StudyObject, reading: ReadingSettings) -> Candidate | ExcludedObject:
    if entry.error:
        return ExcludedObject(entry.header, entry.error, None, entry.path)
    view = None
    try:
        view = classify_view(entry.header, reading, in_images_table=entry.in_images_table)
        get_stored_shape(entry.header)  # raises if the pixel format is unsupported
    except UnusableImageError as error:
        return ExcludedObject(entry.header, str(error), view, entry.path)
    return Candidate(entry.source, entry.header, view, entry.arrival_round)
