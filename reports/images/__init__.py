"""The results that a viewer displays as images: Secondary Captures, and presentation states of the source images."""

from collections.abc import Sequence

from highdicom.sr import CodedConcept
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import SecondaryCaptureImageStorage

from dicom_ai.arrays import UInt8Array
from dicom_ai.mammogram.headers.attributes import get_term
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.pixels.decoding import is_lossy
from reports.codes import RESULT_IMAGE
from reports.envelope import create_envelope
from reports.findings import Findings
from reports.settings import ResultKind
from reports.sources import Instance


def create_secondary_capture(
    findings: Findings, kind: ResultKind, pixel_array: UInt8Array, source_images: Sequence[Mammogram]
) -> Dataset:
    """Return a Secondary Capture of `kind` with the RGB `pixel_array`, in which `source_images` are visible."""
    result = create_envelope(findings, kind, SecondaryCaptureImageStorage, "OT")
    result.set_pixel_data(pixel_array, "RGB", 8, generate_instance_uid=False)
    result.ImageType, result.ConversionType = ["DERIVED", "SECONDARY"], "WSD"
    result.BodyPartExamined, result.PatientOrientation = "BREAST", None
    result.ImageLaterality = _get_laterality(source_images)
    # With the source's view code, the result would compete with the source in a hanging protocol. With no view code,
    # OHIF's mammography protocol displays nothing.
    result.ViewCodeSequence = [CodedConcept.from_code(RESULT_IMAGE)]
    result.ImageComments = " ".join(findings.warnings)
    if burned_in_annotation := _get_burned_in_annotation(kind, source_images):
        result.BurnedInAnnotation = burned_in_annotation
    if any(is_lossy(image.header) for image in source_images):
        result.LossyImageCompression = "01"
    if source_images:
        result.SourceImageSequence = [Instance.from_image(image).to_dataset() for image in source_images]
        for reference in result.SourceImageSequence:
            purpose = codes.DCM.SourceImageForImageProcessingOperation
            reference.PurposeOfReferenceCodeSequence = [CodedConcept.from_code(purpose)]
    return result


def _get_burned_in_annotation(kind: ResultKind, source_images: Sequence[Mammogram]) -> str | None:
    """Return YES for the summary, which identifies the exam, and otherwise what `source_images` declare.

    De-identification tools trust NO, so the result is None unless every source declares NO or one declares YES.
    """
    source_values = [get_term(image.header, "BurnedInAnnotation") for image in source_images]
    if kind is ResultKind.SUMMARY or "YES" in source_values:
        return "YES"
    return "NO" if all(value == "NO" for value in source_values) else None


def _get_laterality(source_images: Sequence[Mammogram]) -> str:
    """Return L or R if `source_images` show only that breast. Otherwise return B, even if there are no images."""
    sides = {image.view.side for image in source_images}
    return sides.pop().value if len(sides) == 1 else "B"
