"""Content items and the document header, which both kinds of Structured Report use."""

from collections.abc import Iterable

from highdicom.sr import CodeContentItem, ContainerContentItem, ContentItem, RelationshipTypeValues, TextContentItem
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from dicom_ai import __version__
from dicom_ai.analyser.marks import get_marking_level
from reports.envelope import create_envelope
from reports.findings import Findings, to_ascii
from reports.settings import ResultKind
from reports.sources import MANUFACTURER, Instance, create_study_references

CONTAINS = RelationshipTypeValues.CONTAINS
HAS_CONCEPT_MOD = RelationshipTypeValues.HAS_CONCEPT_MOD


def create_document(
    findings: Findings, kind: ResultKind, sop_class_uid: str, root: ContentItem, evidence: list[Instance]
) -> Dataset:
    """Return a Structured Report with the content tree `root`. `evidence` lists the images that the tree refers to."""
    document = create_envelope(findings, kind, sop_class_uid, "SR")
    document.update(root)
    document.CompletionFlag, document.VerificationFlag = "COMPLETE", "UNVERIFIED"
    document.ReferencedPerformedProcedureStepSequence = []
    document.PerformedProcedureCodeSequence = []
    if evidence:
        study_references = create_study_references(document.StudyInstanceUID, evidence)
        document.CurrentRequestedProcedureEvidenceSequence = study_references
    return document


def add_children[Parent: ContentItem](parent: Parent, children: Iterable[Dataset]) -> Parent:
    """Append `children` to `parent` and return `parent`.

    The children go into a plain sequence, because highdicom's `ContentSequence` rejects unnamed and by-reference items.
    """
    parent.add_new("ContentSequence", "SQ", [*parent.get("ContentSequence", ()), *children])
    return parent


def create_container(
    name: Code, children: Iterable[ContentItem], relationship: RelationshipTypeValues = CONTAINS
) -> ContainerContentItem:
    """Return a CONTAINER item called `name`, whose `children` are separate statements."""
    container = ContainerContentItem(name, is_content_continuous=False, relationship_type=relationship)
    return add_children(container, children)


def create_root(title: Code, template_id: str, children: Iterable[ContentItem]) -> ContainerContentItem:
    """Return the root of an English content tree with `title` and `children` that follows TID `template_id`."""
    english = Code("en", "RFC5646", "English")
    language = create_code_item(codes.DCM.LanguageOfContentItemAndDescendants, english, HAS_CONCEPT_MOD)
    return add_children(ContainerContentItem(title, False, template_id), [language, *children])


def create_text_item(name: Code, text: str, relationship: RelationshipTypeValues = CONTAINS) -> TextContentItem:
    """Return a TEXT item called `name`, with `text` converted to ASCII."""
    return TextContentItem(name, to_ascii(text), relationship)


def create_code_item(name: Code, value: Code, relationship: RelationshipTypeValues = CONTAINS) -> CodeContentItem:
    """Return a CODE item called `name`, with `value`."""
    return CodeContentItem(name, value, relationship)


def create_algorithm_items(findings: Findings, relationship: RelationshipTypeValues) -> list[ContentItem]:
    """Return the Algorithm Identification (TID 4019) of the model behind `findings`."""
    analysis = findings.analysis
    parameters = [f"weights: {analysis.model.model_hash}"]
    if analysis.method:
        parameters += [f"method: {analysis.method}", f"arithmetic: {analysis.compute_precision}"]
    if findings.has_maps and analysis.scores.threshold is None:
        parameters.append(f"marking level: {get_marking_level(analysis, findings.settings.marking_level):g}")
    return [
        create_text_item(codes.DCM.AlgorithmName, f"{MANUFACTURER} {analysis.model.name}", relationship),
        create_text_item(codes.DCM.AlgorithmVersion, __version__, relationship),
        *(create_text_item(codes.DCM.AlgorithmParameters, parameter, relationship) for parameter in parameters),
    ]
