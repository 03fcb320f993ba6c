"""The attributes that all results have apart from their content: identity, equipment, times, series and UIDs.

highdicom's constructors for whole objects read the clock and reject sparse headers. Results are therefore plain data
sets, and highdicom builds only their content.
"""

from collections.abc import Sequence
from hashlib import sha256

from highdicom.sr import CodedConcept
from pydicom import Dataset, FileMetaDataset
from pydicom.dataset import validate_file_meta
from pydicom.sr.codedict import codes
from pydicom.uid import ExplicitVRLittleEndian

from dicom_ai import __version__
from dicom_ai.analyser.analysis import VerdictStatus
from dicom_ai.mammogram.headers.uids import derive_result_uid
from reports.codes import REPLACED_RESULT, SCHEME
from reports.findings import Findings, to_ascii
from reports.settings import ResultKind
from reports.sources import (
    MANUFACTURER,
    Instance,
    copy_identity,
    create_dataset,
    create_study_references,
    encode_dataset,
)

# A series description must not name a side or a view, because hanging protocols match on those.
_SERIES_NAMES = {
    ResultKind.OVERLAY: "AI overlay",
    ResultKind.SUMMARY: "AI summary",
    ResultKind.REPORT: "AI report",
    ResultKind.CAD: "AI marks",
    ResultKind.PRESENTATION_STATE: "AI outlines",
    ResultKind.HEATMAPS: "AI heatmaps",
}
_SERIES_PER_MODEL, _SERIES_PER_VERSION = 10, 100_000
_MAX_LO_LENGTH = 64  # the limit of the VR Long String


def create_envelope(findings: Findings, kind: ResultKind, sop_class_uid: str, modality: str) -> Dataset:
    """Return a result of `kind` for `findings` that lacks only its content and its UIDs."""
    result = copy_identity(findings.header)
    result.StudyInstanceUID = findings.analysis.exam.study_instance_uid
    result.SOPClassUID, result.Modality = sop_class_uid, modality
    result.SeriesNumber = _compute_series_number(findings, kind)
    result.SeriesDescription = _format_series_description(findings, kind)
    date_and_time = f"{findings.analysed_at:%Y%m%d}", f"{findings.analysed_at:%H%M%S}"
    result.SeriesDate, result.SeriesTime = date_and_time
    if modality == "PR":
        result.PresentationCreationDate, result.PresentationCreationTime = date_and_time
    else:
        result.ContentDate, result.ContentTime = date_and_time
    result.ContentQualification = "RESEARCH"
    result.Manufacturer = result.ManufacturerModelName = MANUFACTURER
    result.SoftwareVersions = __version__
    result.ContributingEquipmentSequence = [_create_equipment_item(findings)]
    result.CodingSchemeIdentificationSequence = [
        create_dataset(CodingSchemeDesignator=SCHEME, CodingSchemeResponsibleOrganization=MANUFACTURER)
    ]
    _add_replaced_references(result, findings, kind)
    return result


def assign_uids(series: Sequence[Dataset]) -> None:
    """Add instance numbers, file meta information and content-derived UIDs to the finished objects of `series`."""
    digest = sha256()
    for instance_number, result in enumerate(series, 1):
        result.InstanceNumber = instance_number
        digest.update(encode_dataset(result))
    for result in series:
        result.SeriesInstanceUID = derive_result_uid(digest.hexdigest())
        result.SOPInstanceUID = derive_result_uid(digest.hexdigest(), result.InstanceNumber)
        result.preamble = bytes(128)
        result.file_meta = FileMetaDataset()
        result.file_meta.FileMetaInformationGroupLength = 0  # pydicom sets the value when it writes the file
        result.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        result.file_meta.MediaStorageSOPClassUID = result.SOPClassUID
        result.file_meta.MediaStorageSOPInstanceUID = result.SOPInstanceUID
        validate_file_meta(result.file_meta)


def _compute_series_number(findings: Findings, kind: ResultKind) -> int:
    """Return a number that increases with the version. Each model's hash selects a block of ten within a version."""
    model = findings.analysis.model
    block_index = int(_hash_text(f"{model.name} {model.model_hash}"), 16) % (_SERIES_PER_VERSION // _SERIES_PER_MODEL)
    offset = _SERIES_PER_MODEL * block_index + list(ResultKind).index(kind)
    return findings.settings.first_series_number + _SERIES_PER_VERSION * (findings.version - 1) + offset


def _format_series_description(findings: Findings, kind: ResultKind) -> str:
    """Return the description, shortening only the model's name. The verdict precedes it because worklists truncate."""
    version = f" v{findings.version}" if findings.version > 1 else ""
    verdict = _format_short_verdict(findings)
    prefix = f"{_SERIES_NAMES[kind]}{version}: " + (f"{verdict}, " if verdict else "")
    model_name = to_ascii(findings.analysis.model.name)
    for suffix in " (research only)", " (research)":
        if len(prefix + model_name + suffix) <= _MAX_LO_LENGTH:
            return prefix + model_name + suffix
    suffix = f"~{_hash_text(model_name)[:4]}{suffix}"  # distinguishes names that differ only in the truncated part
    return (prefix + model_name)[: _MAX_LO_LENGTH - len(suffix)] + suffix


def _format_short_verdict(findings: Findings) -> str:
    """Return the verdict for a series description, without a side or a view."""
    if findings.withdrawn:
        return "result WITHDRAWN"
    verdict = findings.verdict
    missing_part = "one breast only" if verdict.missing_breast else "view missing"
    return {
        VerdictStatus.ABOVE: f"ABOVE, {missing_part}" if verdict.is_partial else "ABOVE threshold",
        VerdictStatus.BELOW: "below threshold",
        VerdictStatus.NO_THRESHOLD: "",
        VerdictStatus.PARTIAL: f"PARTIAL, {missing_part}",
        VerdictStatus.NOT_ANALYSED: "not analysed",
        VerdictStatus.NOT_ASSESSED: "not assessed",
    }[verdict.status]


def _hash_text(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()


def _create_equipment_item(findings: Findings) -> Dataset:
    """Return the Contributing Equipment item that identifies the model, as the IHE AI Results profile requires."""
    model = findings.analysis.model
    return create_dataset(
        PurposeOfReferenceCodeSequence=[CodedConcept.from_code(codes.DCM.ProcessingEquipment)],
        Manufacturer=MANUFACTURER,
        ManufacturerModelName=to_ascii(model.name)[:_MAX_LO_LENGTH],
        SoftwareVersions=[__version__, model.model_hash],
        DeviceUID=derive_result_uid(model.model_hash),
        ContributionDescription=" ".join([*findings.warnings, f"Arithmetic: {findings.analysis.compute_precision}."]),
    )


def _add_replaced_references(result: Dataset, findings: Findings, kind: ResultKind) -> None:
    """Make `result` refer to the earlier results of the same `kind`."""
    replaced_results = sorted(
        (reference for reference in findings.replaces if reference.kind == kind),
        key=lambda reference: (reference.version, reference.sop_instance_uid),
    )
    if not replaced_results:
        return
    if result.Modality == "SR":
        documents = map(Instance.from_reference, replaced_results)
        result.PredecessorDocumentsSequence = create_study_references(result.StudyInstanceUID, documents)
    else:
        result.RelatedSeriesSequence = [
            create_dataset(
                StudyInstanceUID=result.StudyInstanceUID,
                SeriesInstanceUID=series_uid,
                PurposeOfReferenceCodeSequence=[CodedConcept.from_code(REPLACED_RESULT)],
            )
            for series_uid in dict.fromkeys(reference.series_instance_uid for reference in replaced_results)
        ]
