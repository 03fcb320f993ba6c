"""Finding DICOM files, whatever their names, and listed raster files, and grouping them into studies."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydicom import Dataset, uid

from dicom_ai.errors import DicomAiError, UnusableImageError
from dicom_ai.mammogram.headers.attributes import get_date, get_text
from dicom_ai.mammogram.headers.images_table import ImageRow, RasterRow, has_raster_suffix, match_rows
from dicom_ai.mammogram.headers.parsing import is_dicom, read_header
from dicom_ai.mammogram.headers.uids import derive_study_uid
from dicom_ai.mammogram.wrapping import derive_raster_study_uid, get_accession_number, get_raster_exam_id

_IDENTITY_KEYWORDS = (
    *("SOPInstanceUID", "StudyDate", "AccessionNumber", "PatientID", "StudyInstanceUID"),
    *("SecondaryCaptureDeviceManufacturer", "ImageComments"),  # for `get_accession_number`
)
SPLIT_STUDY_NOTE = (
    "This study holds one image, as do others that seem to be of the same visit. "
    "If an anonymiser gave each image its own StudyInstanceUID, the views are scored apart until they share one."
)
UNGROUPED_IMAGE_NOTE = "The images table names no patient or exam for this file, so it is analysed as a separate study."


@dataclass(frozen=True)
class Study:
    """The files of one study, before any pixel data is read."""

    study_instance_uid: str  # derived from other attributes if the files have none
    files: tuple[Path, ...] = ()
    patient_id: str = ""  # empty unless the files have exactly one patient id
    accession_number: str = ""
    study_date: str = ""  # YYYYMMDD, or empty
    datasets: tuple[Dataset, ...] = ()  # in-memory images
    rows: tuple[ImageRow | None, ...] = ()  # parallel to `files`, if the images table lists any of them
    # Parallel to `files`, set by the node: the index of the batch in which each file first arrived. Higher is newer.
    arrival_rounds: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class _SourceIdentity:
    """The attributes by which a file or an in-memory dataset is assigned to a study."""

    source: Path | Dataset
    instance_uid: str = ""
    header_study_uid: str = ""
    header_patient_id: str = ""
    accession_number: str = ""
    study_date: str = ""
    is_dicomdir: bool = False
    row: ImageRow | None = None

    @property
    def directory(self) -> str:
        return os.path.normpath(self.source.absolute().parent) if isinstance(self.source, Path) else ""

    @property
    def patient_id(self) -> str:
        return self.header_patient_id or (self.row.patient_id if self.row else "")

    @property
    def visit_key(self) -> tuple[str, str] | None:
        """The patient (or else the directory) and the study date, which identify a visit without the study UID."""
        patient_key = self.patient_id or self.directory
        return (patient_key, self.study_date) if patient_key else None

    @property
    def study_uid(self) -> str:
        """The header's study UID, or else a derived one. Empty if the file has no identifying attribute."""
        if self.header_study_uid:
            return self.header_study_uid
        if isinstance(self.row, RasterRow) and isinstance(self.source, Path):
            return derive_raster_study_uid(self.row, self.source)
        if not (self.instance_uid or self.patient_id or self.row):
            return ""
        row = self.row or ImageRow()
        study_ids = row.study_id, self.accession_number, self.study_date
        ids_identify_study = row.patient_id or (self.patient_id and any(study_ids))
        location = "" if ids_identify_study else self.directory
        return str(derive_study_uid(self.patient_id, row.patient_id, *study_ids, location))


def find_studies(paths: Sequence[Path | str], images_table: Path | None = None) -> list[Study]:
    """Return the studies in `paths`, which are files or directories, sorted by the path of each study's first file.

    `images_table` gives the side and view of files whose headers lack them, and lists the PNG, JPEG and PGM files to
    read. Other non-DICOM files, hidden directories and DICOMDIR are skipped.

    Raises:
        DicomAiError: If there is no DICOM file or listed raster file in `paths`.
    """
    files = sorted(_walk_files(map(Path, paths)))
    identities = {file: _read_identity(file) for file in files if _is_possibly_dicom(file)}
    raster_files = [file for file in files if file not in identities and has_raster_suffix(file)]
    if images_table:
        patient_ids = {file: identity.patient_id for file, identity in identities.items()}
        for file, row in match_rows(images_table, patient_ids, raster_files).items():
            if isinstance(row, RasterRow):
                identities[file] = _SourceIdentity(
                    file, accession_number=get_raster_exam_id(row, file), study_date=row.study_date, row=row
                )
            else:
                identities[file] = _attach_row(identities[file], row)
    if not (studies := _group_into_studies(identities[file] for file in files if file in identities)):
        hint = " To analyse PNG, JPEG or PGM files, list them in an `images` table." if raster_files else ""
        raise DicomAiError(f"There are no DICOM files in {', '.join(map(str, paths))}.{hint}")
    return studies


def group_datasets(datasets: Iterable[Dataset]) -> list[Study]:
    """Return the in-memory `datasets`, grouped into studies."""
    return _group_into_studies(map(_read_identity, datasets))


def build_study(sources: Sequence[Path | Dataset], arrival_rounds: Sequence[int] = ()) -> Study:
    """Return `sources`, which are known to belong together, as one study. `arrival_rounds` has one entry per file."""
    study = _assemble_study([_read_identity(source) for source in sources])
    if arrival_rounds and len(arrival_rounds) != len(study.files):
        raise ValueError(f"arrival_rounds has {len(arrival_rounds)} entries, but there are {len(study.files)} files.")
    return replace(study, arrival_rounds=tuple(arrival_rounds))


def _walk_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield each file once, even if `paths` overlap or symlinks form a cycle. An unreadable directory raises."""
    visited = set()
    # stat() raises if one of `paths` does not exist. Broken symlinks below them are skipped.
    stack = [path for path in sorted(paths, reverse=True) if path.stat()]
    resolve_path = functools.cache(Path.resolve)
    while stack:
        path = stack.pop()
        is_directory = path.is_dir()
        if (real_path := resolve_path(path) if is_directory else resolve_path(path.parent) / path.name) in visited:
            continue
        visited.add(real_path)
        if is_directory:
            entries = (entry for entry in path.iterdir() if not (entry.name.startswith(".") and entry.is_dir()))
            stack += sorted(entries, reverse=True)
        elif path.is_file():
            yield path


def _is_possibly_dicom(path: Path) -> bool:
    try:
        return is_dicom(path)
    except OSError:
        return not has_raster_suffix(path)  # the file is then reported as excluded, with the cause


def _read_identity(source: Path | Dataset) -> _SourceIdentity:
    try:
        header = read_header(source, _IDENTITY_KEYWORDS)
    except UnusableImageError:
        return _SourceIdentity(source)
    study_date = get_date(header, "StudyDate")
    return _SourceIdentity(
        source,
        instance_uid=get_text(header, "SOPInstanceUID"),
        header_study_uid=get_text(header, "StudyInstanceUID"),
        header_patient_id=get_text(header, "PatientID"),
        accession_number=get_accession_number(header),
        study_date=f"{study_date:%Y%m%d}" if study_date else "",
        is_dicomdir=get_text(header.file_meta, "MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage,
    )


def _attach_row(identity: _SourceIdentity, row: ImageRow) -> _SourceIdentity:
    if row.matches_per_image_id(identity.header_patient_id):  # ignore the header's ids, which differ per image
        return _SourceIdentity(identity.source, identity.instance_uid, row=row)
    return replace(identity, row=row)


def _group_into_studies(identities: Iterable[_SourceIdentity]) -> list[Study]:
    """Group `identities` by study UID.

    A file with no UID joins the study in its directory if there is exactly one, so that the study's result reports the
    file. Otherwise such files form a separate study.
    """
    members = [(member, member.study_uid, member.directory) for member in identities if not member.is_dicomdir]
    uids_by_directory: defaultdict[str, set[str]] = defaultdict(set)
    for _, study_uid, directory in members:
        uids_by_directory[directory] |= {study_uid} - {""}
    studies: defaultdict[str, list[_SourceIdentity]] = defaultdict(list)
    for member, study_uid, directory in members:
        if not study_uid:
            sibling_uids = uids_by_directory[directory]
            study_uid = min(sibling_uids) if len(sibling_uids) == 1 else str(derive_study_uid(directory))
        studies[study_uid].append(member)
    single_file_counts = Counter(members[0].visit_key for members in studies.values() if len(members) == 1)

    def get_notes(members: Sequence[_SourceIdentity]) -> tuple[str, ...]:
        first_member = members[0]
        if isinstance(row := first_member.row, RasterRow) and not (row.patient_id or row.study_id):
            return (UNGROUPED_IMAGE_NOTE,)
        is_split = (
            len(members) == 1
            and first_member.header_study_uid
            and first_member.visit_key
            and single_file_counts[first_member.visit_key] > 1
        )
        return (SPLIT_STUDY_NOTE,) if is_split else ()

    return [replace(_assemble_study(members), notes=get_notes(members)) for members in studies.values()]


def _assemble_study(members: Sequence[_SourceIdentity]) -> Study:
    def get_first_nonempty(values: Iterable[str]) -> str:
        return next(filter(None, values), "")

    patient_ids = {member.patient_id for member in members} - {""}
    file_rows = [(member.source, member.row) for member in members if isinstance(member.source, Path)]
    study_uid = get_first_nonempty(member.study_uid for member in members)
    directory = get_first_nonempty(member.directory for member in members)
    return Study(
        study_instance_uid=study_uid or str(derive_study_uid(directory)),
        files=tuple(path for path, _ in file_rows),
        patient_id=patient_ids.pop() if len(patient_ids) == 1 else "",
        accession_number=get_first_nonempty(member.accession_number for member in members),
        study_date=get_first_nonempty(member.study_date for member in members),
        datasets=tuple(member.source for member in members if isinstance(member.source, Dataset)),
        rows=tuple(row for _, row in file_rows) if any(row for _, row in file_rows) else (),
    )
