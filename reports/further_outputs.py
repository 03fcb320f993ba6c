"""The report items and text for a model's further outputs: those other than the malignant and benign scores.

A score is a NUM item and a category is a CODE item. The items have a container of their own, which OHIF ignores and
from which `reports.worklist` builds HL7 segments. Detections have outlines, so they are measurement groups instead.
"""

from typing import cast

from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from dicom_ai.analyser.analysis import STORED_DECIMALS, Analysis
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.prediction import CategoryValue, Target, Value
from dicom_ai.outputs import DicomCode, OutputKind, OutputLevel, OutputSpec
from reports.codes import FURTHER_OUTPUTS, LATERALITY, OUT_OF_ONE
from reports.content_tree import (
    CONTAINS,
    HAS_CONCEPT_MOD,
    add_children,
    create_code_item,
    create_container,
    create_text_item,
)
from reports.findings import Findings, format_breast_name, format_score
from reports.sources import Instance, create_dataset

type _ItemTarget = Target | View  # a `View` stands for the image of a view that was not analysed


def to_code(code: DicomCode) -> Code:
    """Return the declared `code` as a pydicom code."""
    return Code(code.value, code.scheme_designator, code.meaning)


def create_output_containers(findings: Findings) -> list[sr.ContentItem]:
    """Return the container of the further scores and categories in `findings`, or an empty list if none is declared.

    Every declared output has an item for each target, even without a value, so that an HL7 correction or withdrawal
    deletes the earlier value.
    """
    values = _index_values(findings.analysis)
    items = []
    for spec in _list_scalar_specs(findings.analysis):
        for target, name in _get_target_names(findings, spec.level).items():
            item = _create_value_item(spec, values.get((spec.name, target)))
            items.append(item if target is None else add_children(item, _create_target_items(target, name)))
    return [create_container(FURTHER_OUTPUTS, items)] if items else []


def create_scheme_items(analysis: Analysis) -> list[Dataset]:
    """Return a Coding Scheme Identification item for each other private scheme in the outputs of `analysis`."""
    designators = {
        code.scheme_designator
        for spec in analysis.model.outputs
        for code in (spec.code, *(category.code for category in spec.categories))
    }
    return [
        create_dataset(CodingSchemeDesignator=designator)
        for designator in sorted(designators - {FURTHER_OUTPUTS.scheme_designator})
        if designator.startswith("99")
    ]


def describe_outputs(analysis: Analysis) -> list[str]:
    """Return one line for each further exam- or breast-level output of `analysis`, such as "Texture: Coarse"."""
    values = _index_values(analysis)
    lines = []
    for spec in _list_scalar_specs(analysis) if analysis.is_analysed else ():
        if spec.level is OutputLevel.EXAM:
            lines.append(f"{spec.code.meaning}: {_format_value(spec, values.get((spec.name, None)))}")
        elif spec.level is OutputLevel.BREAST:
            right, left = (_format_value(spec, values.get((spec.name, side))) for side in (Side.RIGHT, Side.LEFT))
            lines.append(f"{spec.code.meaning}: right {right}, left {left}")
    return lines


def _list_scalar_specs(analysis: Analysis) -> list[OutputSpec]:
    scalar_kinds = OutputKind.SCORE, OutputKind.CATEGORY
    return [spec for spec in analysis.model.outputs if spec.kind in scalar_kinds and not spec.is_standard]


def _index_values(analysis: Analysis) -> dict[tuple[str, _ItemTarget], Value]:
    return {(spec.name, target): value for spec, target, value in analysis.iter_outputs()}


def _get_target_names(findings: Findings, level: OutputLevel) -> dict[_ItemTarget, str]:
    """Return the name of each target that an output of `level` can describe. The exam's name is empty."""
    match level:
        case OutputLevel.EXAM:
            return {None: ""}
        case OutputLevel.BREAST:
            return {side: format_breast_name(side) for side in Side}
        case OutputLevel.IMAGE:
            analysed_views = {marked_image.image.view for marked_image in findings.images}
            return {
                **{marked_image.image: marked_image.name for marked_image in findings.images},
                **{view: str(view) for view in View if view not in analysed_views},
            }


def _format_value(spec: OutputSpec, value: Value | None) -> str:
    if isinstance(value, CategoryValue):
        return spec.get_category(value.name).code.meaning
    return "not analysed" if value is None else format_score(_to_float(value))


def _to_float(score: Value) -> float:
    return float(cast(float, score))  # a model may return a NumPy scalar


def _create_value_item(spec: OutputSpec, value: Value | None) -> sr.ContentItem:
    name, unknown = to_code(spec.code), codes.DCM.ValueUnknown
    if spec.kind is OutputKind.CATEGORY:
        category = to_code(spec.get_category(value.name).code) if isinstance(value, CategoryValue) else unknown
        return create_code_item(name, category)
    if value is not None:
        return sr.NumContentItem(name, round(_to_float(value), STORED_DECIMALS), OUT_OF_ONE, None, CONTAINS)
    item = sr.NumContentItem(name, 0, OUT_OF_ONE, unknown, CONTAINS)
    item.MeasuredValueSequence = []  # DICOM allows a NUM item without a value, but highdicom's constructor does not
    return item


def _create_target_items(target: Side | View | Mammogram, name: str) -> list[sr.ContentItem]:
    """Return the child items that state the `name`, the side and the image of `target`."""
    view_or_side = target.view if isinstance(target, Mammogram) else target
    side = view_or_side.side if isinstance(view_or_side, View) else view_or_side
    items: list[sr.ContentItem] = [
        create_text_item(codes.DCM.TrackingIdentifier, name, sr.RelationshipTypeValues.HAS_OBS_CONTEXT),
        create_code_item(codes.SCT.Laterality, LATERALITY[side], HAS_CONCEPT_MOD),
    ]
    if isinstance(target, Mammogram):
        image = Instance.from_image(target)
        uids = image.sop_class_uid, image.sop_instance_uid
        items.append(sr.ImageContentItem(codes.SCT.Source, *uids, relationship_type="INFERRED FROM"))
    return items
