"""Whether an image is a usable standard view, and why not. All decisions are based on headers alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydicom import Dataset, uid

from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.headers.attributes import (
    find_device_settings,
    get_date,
    get_items,
    get_number,
    get_term,
    get_text,
    normalize_term,
)
from dicom_ai.mammogram.headers.descriptions import (
    Procedure,
    find_image_procedure,
    get_informative_term,
    has_contrast_agent,
)
from dicom_ai.mammogram.views import Projection, Side, View
from dicom_ai.settings.reading import ReadingSettings

_FOR_PROCESSING = "For Processing image: raw data, not meant for display"
_TOMOSYNTHESIS = "tomosynthesis or one of its projections"
_SYNTHETIC = "synthetic 2D image, computed from tomosynthesis"

_MAMMOGRAM_CLASS = uid.DigitalMammographyXRayImageStorageForPresentation
_RADIOGRAPH_CLASSES = (uid.ComputedRadiographyImageStorage, uid.DigitalXRayImageStorageForPresentation)
GREYSCALE_CAPTURE_CLASSES = (
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
)
_REASONS_BY_CLASS_NAME = {
    "For Processing": _FOR_PROCESSING,
    "Secondary Capture": "Secondary Capture, not a scanner's own image",
    "Tomosynthesis|Breast Projection": _TOMOSYNTHESIS,
}

# (keyword, pattern in the normalized value, reason). Image types are from PS3.3 C.8.11.7.1.4 and from manufacturers.
_EXCLUSION_RULES = (
    ("PresentationIntentType", r"PROCESSING", _FOR_PROCESSING),
    ("ImageType", r"\b(STEREO|(PRE|POST) ?(FIRE|BIOPSY|MARKER))", Procedure.BIOPSY),
    ("ImageType", r"\b((PRE|POST) ?CONTRAST|(LOW|HIGH) ?ENERGY|ADDITION|SUBTRACTION|RECOMBINED)\b", Procedure.CONTRAST),
    ("QualityControlImage", r"^(YES|BOTH)$", "quality-control image"),
)
_SYNTHETIC_TYPE_PATTERN = re.compile(r"\b(GENERATED|TOMO|INSIGHT) ?2D|\bSYNTH")
_SYNTHETIC_NAME_PATTERN = re.compile(r"\b([CS] ?VIEW|V ?PREVIEW|(INTELLIGENT|INSIGHT|GENERATED) ?2D)\b|\bSYNTH")
_MAX_MAGNIFICATION = 1.3  # contact views declare up to about 1.15, and magnification views 1.5 or more

_SNOMED_SCHEMES = ("SCT", "SRT", "SNM3", "99SDM", "")
_PROJECTIONS_BY_CODE = {
    "399162004": Projection.CC,
    "R-10242": Projection.CC,
    "399368009": Projection.MLO,
    "R-10226": Projection.MLO,
}
_RETIRED_CODES = {"Y-X1770": "R-1024A", "Y-X1771": "R-1024B"}
_IMPLANT_DISPLACED_CODES = ("399209000", "R-102D5")
# Latin, Romance, Germanic, Finnish, Polish and Japanese names follow the English ones.
_SIDE_PATTERNS = {
    Side.LEFT: (
        "L|LT|LEFT|SIN|SINIST(?:ER|R[AO])|S[XN]|G|GAUCHE|IZQ|IZD[AO]|IZQUIERD[AO]|ESQ|ESQUERD[AO]"
        "|LI|LINKS|V[AÄ]NSTER|VENSTRE|VASEN|LEWA|左"
    ),
    Side.RIGHT: (
        "R|RT|RIGHT|DEX|DEXT(?:ER|R[AO])?|DXT?|DESTR[AO]|D|DROITE?|DER|DCH[AO]|DERECH[AO]|DIR|DIREIT[AO]"
        "|RE|RECHTS|H[OÖ]GER|H[OØ][JY]RE|OIKEA|PRAWA|右"
    ),
}
_SIDE_PATTERN = "|".join(_SIDE_PATTERNS.values())
# Only English and Japanese sides may be joined to the projection: SXCC, for example, is a spot view of an XCC.
_VIEW_NAME_PATTERN = re.compile(
    rf"(?:(?P<side_before>{_SIDE_PATTERN}) |(?P<side_joined>L|LT|LEFT|R|RT|RIGHT|左|右))?"
    r"(?:(?P<cc>CC|CRANIO ?CAUDAL)|MLO|MEDIO ?LATERAL OBLIQUE)"
    rf"(?: (?P<side_after>{_SIDE_PATTERN}))?"
)
# In a view's name, these may also mean "diagnostic", "grid" and, before the projection, "repeated".
_AMBIGUOUS_SIDES = ("D", "DX", "G")
_AMBIGUOUS_SIDE_PREFIX = "RE"
_BREAST_WORD_PATTERN = re.compile(r"\b(MAMM?[AO]\w*|BREAST\w*|SEIN|BRUST)\b")

# Document titles from PS3.16 CID 7010. 113039 (retention period expired) is omitted: it does not invalidate an image.
_REJECTION_REASONS = {
    "113001": "rejected for quality reasons",
    "113037": "rejected for patient safety reasons",
    "113038": "incorrect modality worklist entry",
}


@dataclass(frozen=True)
class Rejection:
    """The content of a rejection note, by which an archive withdraws images (IHE Imaging Object Change Management)."""

    code: str  # the code value of the document title
    instance_uids: frozenset[str]  # the withdrawn SOP Instance UIDs

    @property
    def reason(self) -> str:
        """The exclusion reason of the withdrawn images."""
        return f"withdrawn by a rejection note ({_REJECTION_REASONS[self.code]})"


class ParsedView(NamedTuple):
    """The side and the projection parsed from a text. Either is None if the text omits it."""

    side: Side | None = None
    projection: Projection | None = None


def classify_view(header: Dataset, reading: ReadingSettings | None = None, *, in_images_table: bool = False) -> View:
    """Return the standard view of the image with this `header`.

    Args:
        header: The header of the image.
        reading: Settings that may allow synthetic 2D images from the image's device.
        in_images_table: Whether the user's images table lists the image. If so, it may be a Secondary Capture.

    Raises:
        UnusableImageError: With the reason, unless the image is a 2D For Presentation screening view.
    """
    _check_sop_class(header, in_images_table)
    for keyword, pattern, reason in _EXCLUSION_RULES:
        if re.search(pattern, get_term(header, keyword)):
            raise UnusableImageError(reason)
    if procedure := Procedure.CONTRAST if has_contrast_agent(header) else find_image_procedure(header):
        raise UnusableImageError(procedure)
    if is_synthetic(header):
        device = find_device_settings(header, reading) if reading else None
        if not (device and device.synthetic_2d):
            raise UnusableImageError(_SYNTHETIC)
    elif _is_tomosynthesis(header):
        raise UnusableImageError(_TOMOSYNTHESIS)
    if get_number(header, "NumberOfFrames", 1) > 1:
        raise UnusableImageError("image with several frames, such as tomosynthesis")
    if modifiers := _get_view_modifiers(header):
        raise UnusableImageError(f"modified view: {_get_code_meaning(modifiers[0])}")
    if get_number(header, "EstimatedRadiographicMagnificationFactor", 1) > _MAX_MAGNIFICATION:
        raise UnusableImageError(Procedure.MAGNIFICATION)
    projection, side = get_declared_projection(header), get_declared_side(header)
    if not (projection and side) and "Rows" not in header:
        raise UnusableImageError("the file holds no image, or is cut off")
    if projection is None:
        raise UnusableImageError("the header names no view")
    if side is None:
        raise UnusableImageError("the header names no side")
    return View.from_parts(side, projection)


def is_synthetic(header: Dataset) -> bool:
    """Return whether `header` describes a 2D image that was computed from tomosynthesis."""
    names = [get_term(header, "SeriesDescription")]
    # A combined protocol name such as "2D + C-View" also appears on the conventional 2D image.
    if not re.search(r"\+|COMBO", get_text(header, "ProtocolName").upper()):
        names.append(get_term(header, "ProtocolName"))
    return bool(_SYNTHETIC_TYPE_PATTERN.search(get_term(header, "ImageType"))) or any(
        map(_SYNTHETIC_NAME_PATTERN.search, names)
    )


def has_implant(header: Dataset) -> bool:
    """Return whether `header` declares an implant or an implant-displaced view."""
    return (
        get_term(header, "BreastImplantPresent") in ("YES", "Y")
        or any(get_text(code, "CodeValue") in _IMPLANT_DISPLACED_CODES for code in _get_view_modifiers(header))
        or any(
            re.search(r"(CC|MLO|ML|LM) ?ID\b|\bIMPLANT DISPLACED", get_term(header, keyword))
            for keyword in ("ViewPosition", "SeriesDescription")
        )
    )


def get_declared_view(header: Dataset) -> View | None:
    """Return the standard view that `header` declares, even if the image is unusable, or None if it declares none."""
    try:
        side, projection = get_declared_side(header), get_declared_projection(header)
    except UnusableImageError:
        return None
    return View.from_parts(side, projection) if side and projection else None


def get_declared_side(header: Dataset) -> Side | None:
    """Return the side that `header` declares, or None if it declares none.

    Raises:
        UnusableImageError: If the laterality contradicts the side in the view's name.
    """
    image_laterality = get_informative_term(header, "ImageLaterality")
    series_laterality = get_informative_term(header, "Laterality")
    view_position_side = parse_view(get_term(header, "ViewPosition")).side
    view_name_side = view_position_side or parse_view_from_description(header).side
    if image_laterality:
        # ImageLaterality takes precedence over the side in the series description.
        side, expected_side = parse_side(image_laterality), view_position_side
    elif series_laterality:
        side, expected_side = parse_side(series_laterality), view_name_side
    else:
        return view_name_side
    if side and expected_side and side is not expected_side:
        raise UnusableImageError("the header names both the left and the right side")
    return side


def get_declared_projection(header: Dataset) -> Projection | None:
    """Return the projection that `header` declares, or None if it declares none. CodeMeaning is ignored.

    Raises:
        UnusableImageError: If the projection is neither CC nor MLO.
    """
    for code in get_items(header, "ViewCodeSequence"):
        value = get_text(code, "CodeValue").upper()
        if value in _PROJECTIONS_BY_CODE:
            return _PROJECTIONS_BY_CODE[value]
        if value and (value in _RETIRED_CODES or get_term(code, "CodingSchemeDesignator") in _SNOMED_SCHEMES):
            raise UnusableImageError(f"not a standard view: {_get_code_meaning(code)}")
    position = get_informative_term(header, "ViewPosition")
    if not position:
        return parse_view_from_description(header).projection
    projection = parse_view(position).projection
    if projection is None:
        raise build_nonstandard_view_error(position)
    return projection


def parse_view_from_description(header: Dataset) -> ParsedView:
    """Return the view in the SeriesDescription of `header`, or else in its processing description.

    Fujifilm, for example, writes the processing description "L MAMMOGRAPHY,CC".
    """
    series_view = parse_view(get_term(header, "SeriesDescription"))
    if series_view.side:
        return series_view
    description = _BREAST_WORD_PATTERN.sub("", get_term(header, "AcquisitionDeviceProcessingDescription"))
    processing_view = parse_view(normalize_term(description))
    return processing_view if series_view.projection in (None, processing_view.projection) else series_view


def build_nonstandard_view_error(name: str) -> UnusableImageError:
    """Return the error for the non-standard view `name`. A long `name` is omitted, as it may contain patient data."""
    return UnusableImageError(f"not a standard view: {name if len(name) <= 8 else 'neither CC nor MLO'}")


def parse_side(name: str) -> Side | None:
    """Return the side if the whole of `name` is a side, such as L, RT or SIN. Otherwise return None."""
    return next((side for side, pattern in _SIDE_PATTERNS.items() if re.fullmatch(pattern, name)), None)


def parse_view(name: str) -> ParsedView:
    """Return the side and the projection if the whole of `name` is a standard view, such as CC, LMLO or CC DEX.

    The side is None if `name` has an ambiguous side, or both sides.
    """
    match = _VIEW_NAME_PATTERN.fullmatch(name)
    if not match:
        return ParsedView()
    prefix = match["side_before"] or match["side_joined"]
    side_names = None if prefix == _AMBIGUOUS_SIDE_PREFIX else prefix, match["side_after"]
    sides = {parse_side(side_name) for side_name in side_names if side_name and side_name not in _AMBIGUOUS_SIDES}
    return ParsedView(sides.pop() if len(sides) == 1 else None, Projection.CC if match["cc"] else Projection.MLO)


def has_multiple_patients(image_headers: Sequence[Dataset], other_headers: Sequence[Dataset] = ()) -> bool:
    """Return whether `image_headers` and `other_headers` identify more than one patient.

    Only PatientID is compared in `other_headers`, because other systems reformat names and the remaining attributes.
    """
    values_by_attribute: list[set[object]] = [
        {get_text(header, "PatientID") for header in (*image_headers, *other_headers)},
        {get_text(header, "IssuerOfPatientID") for header in image_headers},
        {get_date(header, "PatientBirthDate") for header in image_headers},
        {_get_family_and_given_name(header) for header in image_headers},
    ]
    return any(len(values - {"", None}) > 1 for values in values_by_attribute)


def read_rejection(header: Dataset) -> Rejection | None:
    """Return the rejection in `header`, or None for any other object, including other Key Object Selections."""
    if get_text(header, "SOPClassUID") != uid.KeyObjectSelectionDocumentStorage:
        return None
    for title in get_items(header, "ConceptNameCodeSequence"):
        code = get_text(title, "CodeValue")
        if code in _REJECTION_REASONS and get_term(title, "CodingSchemeDesignator") in ("DCM", ""):
            return Rejection(code, _get_referenced_uids(header))
    return None


def _get_referenced_uids(note: Dataset) -> frozenset[str]:
    """Return the UIDs in both the content and the evidence of `note`, since some writers omit one of the two."""
    studies = get_items(note, "CurrentRequestedProcedureEvidenceSequence")
    series = [series for study in studies for series in get_items(study, "ReferencedSeriesSequence")]
    parents = [*get_items(note, "ContentSequence"), *series]
    references = [reference for parent in parents for reference in get_items(parent, "ReferencedSOPSequence")]
    return frozenset(get_text(reference, "ReferencedSOPInstanceUID") for reference in references) - {""}


def _get_family_and_given_name(header: Dataset) -> str:
    alphabetic = get_text(header, "PatientName").split("=")[0]
    return normalize_term(" ".join(alphabetic.split("^")[:2]))


def _check_sop_class(header: Dataset, in_images_table: bool) -> None:
    sop_class = get_text(header, "SOPClassUID")
    if sop_class == _MAMMOGRAM_CLASS or (in_images_table and sop_class in GREYSCALE_CAPTURE_CLASSES):
        return
    if sop_class and sop_class not in _RADIOGRAPH_CLASSES:
        name = header.SOPClassUID.name if isinstance(header.SOPClassUID, uid.UID) else sop_class
        reason = next((reason for pattern, reason in _REASONS_BY_CLASS_NAME.items() if re.search(pattern, name)), None)
        raise UnusableImageError(reason or f"not a mammogram: {'unknown SOP class' if name == sop_class else name}")
    if get_term(header, "Modality") not in ("MG", "CR", "DX", ""):
        raise UnusableImageError("not a mammogram: another modality")
    body_part = get_informative_term(header, "BodyPartExamined")
    if get_term(header, "Modality") != "MG" and not re.search("BREAST|MAMM|^$", body_part):
        raise UnusableImageError("not a mammogram: another part of the body")


def _is_tomosynthesis(header: Dataset) -> bool:
    by_type = re.search(r"\b(TOMO|VOLUME\b)", get_term(header, "ImageType"))
    by_name = re.search(r"\bTOMO\w* (PROJ|RECON|SLICE|SLAB)", get_term(header, "SeriesDescription"))
    return bool(by_type or by_name)


def _get_view_modifiers(header: Dataset) -> list[Dataset]:
    parents = [header, *get_items(header, "ViewCodeSequence")]
    codes = [code for parent in parents for code in get_items(parent, "ViewModifierCodeSequence")]
    return [code for code in codes if get_text(code, "CodeValue")]


def _get_code_meaning(item: Dataset) -> str:
    """Return the meaning of `item` in CID 4014 or 4015. Its own CodeMeaning is free text, which must not be logged."""
    from pydicom.sr import codedict, coding  # noqa: PLC0415 (slow to import, and unused for a routine exam)

    value = get_text(item, "CodeValue").upper()
    code = coding.Code(_RETIRED_CODES.get(value, value), "SCT" if value.isdigit() else "SRT", "")
    concepts = [*codedict.codes.cid4014.concepts.values(), *codedict.codes.cid4015.concepts.values()]
    return next((str(concept.meaning).lower() for concept in concepts if concept == code), "unknown code")
