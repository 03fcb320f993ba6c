"""The rejection note, which asks an archive to hide superseded results (IHE RAD IOCM; PS3.16 TID 2010)."""

from collections.abc import Sequence
from datetime import datetime

from pydicom import Dataset, FileMetaDataset
from pydicom.sr.codedict import codes
from pydicom.uid import ExplicitVRLittleEndian, KeyObjectSelectionDocumentStorage, SecondaryCaptureImageStorage

from dicom_ai import __version__
from dicom_ai.mammogram.headers.uids import derive_result_uid
from reports.settings import ResultReference
from reports.sources import (
    MANUFACTURER,
    Instance,
    copy_identity,
    create_dataset,
    create_study_references,
    to_study_timezone,
)

_SERIES_NUMBER = 9999


def build_rejection_note(
    header: Dataset, results: Sequence[ResultReference], timestamp: float, *, for_safety: bool
) -> Dataset:
    """Return a Key Object Selection Document that rejects `results`.

    Args:
        header: The patient and study under which the results were filed.
        timestamp: The creation time of the note, in seconds since the epoch.
        for_safety: True for results that were wrong, which an archive must hide. False for results that were only
            superseded, which are rejected for quality reasons and which an archive may be configured to show.
    """
    instances = [Instance.from_reference(reference) for reference in results]
    note = copy_identity(header)
    note.StudyInstanceUID = header.StudyInstanceUID
    note.SOPClassUID, note.Modality = KeyObjectSelectionDocumentStorage, "KO"
    note.SeriesInstanceUID = derive_result_uid("rejection of", *instances, for_safety, timestamp)
    note.SOPInstanceUID = derive_result_uid(note.SeriesInstanceUID)
    note.SeriesNumber, note.InstanceNumber = _SERIES_NUMBER, 1
    note.SeriesDescription = "AI results rejected (research only)"
    note.ReferencedPerformedProcedureStepSequence = []
    note.Manufacturer, note.SoftwareVersions = MANUFACTURER, __version__
    created_at = to_study_timezone(datetime.fromtimestamp(timestamp), header)
    note.ContentDate, note.ContentTime = f"{created_at:%Y%m%d}", f"{created_at:%H%M%S}"

    note.ValueType, note.ContinuityOfContent = "CONTAINER", "SEPARATE"
    # The note has no Document Title Modifier, because no reason in CID 7011 describes a superseded result.
    title = codes.DCM.RejectedForPatientSafetyReasons if for_safety else codes.DCM.RejectedForQualityReasons
    note.ConceptNameCodeSequence = [
        create_dataset(CodeValue=title.value, CodingSchemeDesignator=title.scheme_designator, CodeMeaning=title.meaning)
    ]
    note.ContentTemplateSequence = [create_dataset(MappingResource="DCMR", TemplateIdentifier="2010")]
    note.ContentSequence = [_create_content_item(instance) for instance in instances]
    note.CurrentRequestedProcedureEvidenceSequence = create_study_references(note.StudyInstanceUID, instances)
    note.file_meta = FileMetaDataset(create_dataset(TransferSyntaxUID=ExplicitVRLittleEndian))
    return note


def _create_content_item(instance: Instance) -> Dataset:
    value_type = "IMAGE" if instance.sop_class_uid == SecondaryCaptureImageStorage else "COMPOSITE"
    return create_dataset(
        RelationshipType="CONTAINS", ValueType=value_type, ReferencedSOPSequence=[instance.to_dataset()]
    )
