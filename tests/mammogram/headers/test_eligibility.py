import pytest
from pydicom import uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import snomed_mapping

from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.headers.eligibility import classify_view
from tests.mammogram.images import make_code_item, make_image

CC, MLO = "399162004", "399368009"


@pytest.mark.parametrize(
    ("attributes", "view"),
    [
        ({"ViewCodeSequence": [make_code_item(MLO)]}, "L-MLO"),
        ({"ViewCodeSequence": [make_code_item("R-10226", "SRT")], "ViewPosition": None}, "L-MLO"),
        ({"ViewCodeSequence": [make_code_item("R-10242", "SNM3")], "ViewPosition": ""}, "L-CC"),
        ({"ViewCodeSequence": [make_code_item("17", "99LOCAL")], "ViewPosition": "MLO"}, "L-MLO"),
        ({"ViewCodeSequence": [make_code_item(CC, ViewModifierCodeSequence=[make_code_item("")])]}, "L-CC"),
        ({"ViewCodeSequence": []}, "L-CC"),
        ({"ImageLaterality": "", "Laterality": "R"}, "R-CC"),
        ({"ImageLaterality": "RIGHT", "Laterality": "L"}, "R-CC"),
        ({"ImageLaterality": None, "ViewPosition": "RMLO"}, "R-MLO"),
        ({"ImageLaterality": None, "ViewPosition": None, "SeriesDescription": "r mlo"}, "R-MLO"),
        ({"ImageType": ["DERIVED", "SECONDARY"], "SeriesDescription": "L CC view"}, "L-CC"),
        ({"SeriesDescription": "Routine screening with tomo", "ContrastBolusAgent": "none"}, "L-CC"),
        ({"ContrastBolusAgent": "N"}, "L-CC"),
        ({"SOPClassUID": uid.ComputedRadiographyImageStorage, "Modality": "CR", "BodyPartExamined": "BREAST"}, "L-CC"),
        ({"ViewPosition": None, "AcquisitionDeviceProcessingDescription": "L MAMMOGRAPHY,MLO"}, "L-MLO"),
        ({"ProtocolName": "2D + Insight 2D"}, "L-CC"),
        ({"SOPClassUID": None, "Modality": None}, "L-CC"),
        ({"EstimatedRadiographicMagnificationFactor": 1.073, "NumberOfFrames": 1}, "L-CC"),
    ],
)
def test_classify_view_accepts_each_encoding_of_standard_view(attributes, view):
    assert classify_view(make_image(**attributes)) == view


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"SOPClassUID": uid.DigitalMammographyXRayImageStorageForProcessing}, "For Processing"),
        ({"PresentationIntentType": "FOR PROCESSING"}, "For Processing"),
        ({"SOPClassUID": uid.BreastTomosynthesisImageStorage}, "tomosynthesis"),
        ({"SOPClassUID": uid.BreastProjectionXRayImageStorageForPresentation}, "tomosynthesis"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "TOMO_PROJ"]}, "projections"),
        ({"ProtocolName": "L CC C-View"}, "synthetic"),
        ({"ViewPosition": None, "AcquisitionDeviceProcessingDescription": "L MAMMOGRAPHY,XCC"}, "no view"),
        ({"NumberOfFrames": 40}, "several frames"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage}, "Secondary Capture"),
        ({"SOPClassUID": uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage}, "Secondary Capture"),
        ({"SOPClassUID": uid.MammographyCADSRStorage}, "not a mammogram: Mammography CAD SR"),
        ({"SOPClassUID": "2.25.5"}, "unknown SOP class"),
        ({"SOPClassUID": None, "Modality": "US"}, "another modality"),
        ({"SOPClassUID": uid.ComputedRadiographyImageStorage, "Modality": "CR", "BodyPartExamined": "CHEST"}, "body"),
        ({"ImageType": ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"]}, "synthetic"),
        ({"ImageType": ["DERIVED", "PRIMARY", "TOMO_2D"]}, "synthetic"),
        *(
            ({"SeriesDescription": name}, "synthetic")
            for name in ["L CC C-View", "s-view", "2D_V-Preview", "Intelligent 2D"]
        ),
        *(
            ({"ImageType": ["ORIGINAL", "PRIMARY", kind]}, "biopsy")
            for kind in ["STEREO_MINUS", "PREFIRE_PLUS", "POSTFIRE", "POSTBIOPSY", "POSTMARKER_MINUS"]
        ),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "POST_CONTRAST", "", "LOW_ENERGY"]}, "contrast"),
        ({"ContrastBolusAgent": "Iodine"}, "contrast"),
        ({"QualityControlImage": "YES"}, "quality-control"),
        ({"ViewPosition": "SPECIMEN"}, "specimen"),
        ({"PaddleDescription": "10CM SPOT"}, "spot"),
        ({"EstimatedRadiographicMagnificationFactor": 1.8}, "magnification"),
        ({"ViewCodeSequence": [make_code_item("Y-X1770", "SNM3")]}, "exaggerated laterally"),
        ({"ViewCodeSequence": [make_code_item("R-99999", "SRT")]}, "not a standard view: unknown code"),
        ({"ViewPosition": "XCCL"}, "not a standard view: XCCL"),
        ({"ViewPosition": None}, "no view"),
        ({"ImageLaterality": "B"}, "no side"),
        ({"ImageLaterality": None}, "no side"),
        ({"ViewPosition": "RCC"}, "both the left and the right"),
        ({"ImageLaterality": None, "Laterality": "L", "SeriesDescription": "R CC"}, "both the left and the right"),
    ],
)
def test_classify_view_rejects_ineligible_image_with_reason(attributes, reason):
    with pytest.raises(UnusableImageError, match=reason):
        classify_view(make_image(**attributes))


def make_current_and_legacy_codes(concept):
    return make_code_item(concept.value), make_code_item(snomed_mapping["SCT"][concept.value], "SNM3")


def test_classify_view_names_every_nonstandard_view_and_modifier():
    for concept in codes.cid4014.concepts.values():
        for view in make_current_and_legacy_codes(concept) if concept.value not in (CC, MLO) else ():
            with pytest.raises(UnusableImageError, match=f"not a standard view: {concept.meaning.lower()}$"):
                classify_view(make_image(ViewCodeSequence=[view]))
    for concept in codes.cid4015.concepts.values():
        for modifier in make_current_and_legacy_codes(concept):
            with pytest.raises(UnusableImageError, match=f"modified view: {concept.meaning.lower()}$"):
                classify_view(make_image(ViewCodeSequence=[make_code_item(CC, ViewModifierCodeSequence=[modifier])]))
