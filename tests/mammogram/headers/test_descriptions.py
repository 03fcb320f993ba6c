import pytest
from pydicom import uid

from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.headers.eligibility import classify_view
from tests.mammogram.images import make_code_item, make_image, read_image

DUMMY_VALUES = [
    *("ANONYMIZED", "Anonymised", "anonymous", "REMOVED", "[redacted]", "De-identified", "Dummy value"),
    *("UNKNOWN", "n/a", "XXXX", "0", "Removed by CTP"),
]


@pytest.mark.parametrize(
    ("keyword", "value", "reason"),
    [
        ("PaddleDescription", "7.5CM SPTMAG", "magnification"),
        ("PaddleDescription", "10CMSPOT", "spot"),
        ("PaddleDescription", "SPT10", "spot"),
        ("PaddleDescription", "15CM OPEN LOC", "biopsy"),
        ("PaddleDescription", "5x5 biopsy", "biopsy"),
        ("SeriesDescription", "L CC Stereo Scout", "biopsy"),
        ("SeriesDescription", "L CC post-fire", "biopsy"),
        ("SeriesDescription", "Vakuumbiopsie", "biopsy"),
        ("SeriesDescription", "LCCMag1.8", "magnification"),
        ("SeriesDescription", "LMCC", "magnification"),
        ("SeriesDescription", "L SMLO", "spot"),
        ("SeriesDescription", "Vergrößerung links", "magnification"),
        ("SeriesDescription", "L CC w/o grid mag", "magnification"),
        ("SeriesDescription", "No. 2 spot", "spot"),
        ("SeriesDescription", "Screening recall, L CC spot", "spot"),
        ("SeriesDescription", "L CC CESM", "contrast"),
        ("ProtocolName", "STEREO", "biopsy"),
        ("ProtocolName", "L CC SpotComp", "spot"),
        ("AcquisitionDeviceProcessingDescription", "L MAMMOGRAPHY,SPOT", "spot"),
        ("StudyDescription", "XR Soft tissue specimen", "specimen"),
        ("StudyDescription", "Präparatradiographie", "specimen"),
        ("StudyDescription", "Pièce opératoire", "specimen"),
    ],
)
def test_description_of_other_procedure_excludes_image(keyword, value, reason):
    with pytest.raises(UnusableImageError, match=reason):
        classify_view(make_image(**{keyword: value}))


@pytest.mark.parametrize("keyword", ["StudyDescription", "SeriesDescription", "ProtocolName", "PaddleDescription"])
@pytest.mark.parametrize(
    "value",
    [
        *("screening mammogram, history of biopsy", "Mammo bilat, hx stereotactic bx", "Z.n. Biopsie"),
        *("non-contrast", "non contrast-enhanced", "High contrast", "non-mag", "no spot views"),
        *("24X29 FAST", "18CMX24CM", "SMALL BREAST", "24X29 SMARTCURVE", "ROUTINE", "LMLO"),
        *("Image preparation", "Magdeburg", "Spotswood MCC"),
    ],
)
def test_ordinary_description_causes_no_exclusion_or_note(keyword, value):
    assert read_image(make_image(**{keyword: value})).notes == read_image(make_image()).notes


@pytest.mark.parametrize(
    "attributes",
    [
        {"StudyDescription": "Mammogram, spot and magnification views"},
        {"ProtocolName": "Bilateral w/ mag"},
        {"ProtocolName": "Recall spot", "StudyDescription": "Recall spot"},
    ],
)
def test_additional_views_in_study_description_do_not_exclude_standard_view(attributes):
    assert classify_view(make_image(**attributes)) == "L-CC"


@pytest.mark.parametrize(
    ("keyword", "value", "expected"),
    [
        ("StudyDescription", "Mammogram with specimen", "specimen"),
        ("RequestedProcedureDescription", "Surgical specimen", "specimen"),
        ("StudyDescription", "Stereotactic biopsy", "biopsy"),
    ],
)
def test_procedure_that_may_apply_to_other_images_adds_note(keyword, value, expected):
    assert any(expected in note for note in read_image(make_image(**{keyword: value})).notes)


@pytest.mark.parametrize("agent", [*DUMMY_VALUES, "P1", "9e107d9d372bb6826bd81d3542a419d6"])
def test_dose_decides_when_contrast_agent_is_dummy_value(agent):
    assert classify_view(make_image(ContrastBolusAgent=agent, ContrastBolusVolume="0.0")) == "L-CC"
    with pytest.raises(UnusableImageError, match="contrast"):
        classify_view(make_image(ContrastBolusAgent=agent, ContrastBolusVolume=90))


@pytest.mark.parametrize("agent", ["No contrast", "non-contrast", "ohne Kontrastmittel"])
def test_negated_contrast_agent_is_ignored(agent):
    assert classify_view(make_image(ContrastBolusAgent=agent)) == "L-CC"


@pytest.mark.parametrize("agent", ["Omnipaque 350", "YES", "non-ionic iodine", "Xenetix"])
def test_any_other_contrast_agent_excludes_image(agent):
    with pytest.raises(UnusableImageError, match="contrast"):
        classify_view(make_image(ContrastBolusAgent=agent))


@pytest.mark.parametrize("value", ["ANONYMIZED", "REMOVED", "UNKNOWN", "XXXX"])
def test_dummy_value_is_treated_as_absent(value):
    radiograph = {"SOPClassUID": uid.ComputedRadiographyImageStorage, "Modality": "CR", "BodyPartExamined": value}
    labels = {"ImageLaterality": value, "Laterality": "R", "ViewPosition": value, "SeriesDescription": "MLO"}
    assert classify_view(make_image(**radiograph, **labels)) == "R-MLO"
    coded = make_image(ViewPosition=value, ViewCodeSequence=[make_code_item("399162004")])
    assert read_image(coded).notes == read_image(make_image()).notes


@pytest.mark.parametrize("keyword", ["SeriesDescription", "AcquisitionDeviceProcessingDescription"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("MLO SIN", "MLO DEX"),
        ("sin. MLO", "dxt. MLO"),
        ("MLO sinistra", "MLO destra"),
        ("MLO li", "MLO re"),
        ("links MLO", "rechts MLO"),
        ("MLO gauche", "MLO droit"),
        ("MLO IZQ", "MLO DCHA"),
        ("MLO vänster", "MLO höger"),
        ("左MLO", "右MLO"),
    ],
)
def test_side_is_read_in_other_languages(keyword, left, right):
    for description, expected in ((left, "L-MLO"), (right, "R-MLO")):
        assert classify_view(make_image(ImageLaterality=None, ViewPosition=None, **{keyword: description})) == expected
    with pytest.raises(UnusableImageError, match="both the left and the right"):
        classify_view(make_image(ImageLaterality=None, Laterality="R", **{keyword: left}))


@pytest.mark.parametrize("description", ["DX MLO", "MLO DX", "MLO D", "MLO G", "Re-MLO", "L MLO DEX"])
def test_ambiguous_side_is_not_guessed(description):
    attributes = {"ViewPosition": None, "SeriesDescription": description}
    assert classify_view(make_image(**attributes)) == "L-MLO"
    with pytest.raises(UnusableImageError, match="no side"):
        classify_view(make_image(ImageLaterality=None, **attributes))


def test_processing_description_supplies_side_that_series_description_lacks():
    descriptions = {"SeriesDescription": "MLO DX", "AcquisitionDeviceProcessingDescription": "MAMMA SIN,MLO"}
    assert classify_view(make_image(ImageLaterality=None, ViewPosition=None, **descriptions)) == "L-MLO"
