from dataclasses import dataclass

import pytest

from dicom_ai.errors import DicomAiError
from dicom_ai.labels.options import LabelOptions
from dicom_ai.labels.reading import read_labels
from dicom_ai.labels.truth import EXAM, GroundTruth
from dicom_ai.mammogram.views import Side

LEFT, RIGHT, NEITHER = GroundTruth(True, False, True), GroundTruth(False, True, True), GroundTruth(False, False)
UNKNOWN, SIDE_UNKNOWN = GroundTruth(), GroundTruth(anywhere=True)


@dataclass
class Study:
    study_instance_uid: str
    accession_number: str
    patient_id: str
    study_date: str = ""


STUDIES = [Study("1.1", "A1", "007", "20240201"), Study("1.2", "A2", "8", "20240313")]
STUDIES_WITH_REVISIT = [*STUDIES, Study("1.3", "A3", "007", "20240102")]


def get_exam_values(labels, column):
    return labels.get_values(column)[:, EXAM].tolist()


def read_csv_labels(directory, text, studies=STUDIES, **options):
    """Return the labels in the CSV `text`, whose lines are separated by " / "."""
    path = directory / "labels.csv"
    path.write_text(text.replace(" / ", "\n"))
    return read_labels([path], studies, LabelOptions(**options))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("StudyInstanceUID,cancer / 1.1,1.0 / 1.2,0", [SIDE_UNKNOWN, NEITHER]),
        ("Accession Number;Cancer / A1;YES / A2;no / A9;yes", [SIDE_UNKNOWN, NEITHER]),
        ("patient_id,outcome / 007,Cancer / 8,", [SIDE_UNKNOWN, UNKNOWN]),
        ("study_uid,accession,label / 1.1,,1 / ,A2,0", [SIDE_UNKNOWN, NEITHER]),
        ("study,accession,label / S1,A1,1 / S2,A2,0", [SIDE_UNKNOWN, NEITHER]),
        ("patient,side,label / 007,Left,1 / 007,R,0 / 8,l,0", [LEFT, GroundTruth(False, None)]),
        ("patient,side,label / 007,both,1 / 8,,0", [GroundTruth(True, True, True), NEITHER]),
        ("patient,cancer_left,cancer_right / 007,1,0 / 8,0,1", [LEFT, RIGHT]),
        ("patient,cancer,left_cancer,right_cancer / 007,1,1,0 / 8,1,,0", [LEFT, GroundTruth(None, False, True)]),
        ("patient,label / 007,benign / 007,malignant / 8,benign", [SIDE_UNKNOWN, NEITHER]),
        (
            "patient,lesion_id,side,label / 007,1,L,0 / 007,2,L,1 / 8,1,L,0 / 8,2,L,",
            [GroundTruth(True, None, True), UNKNOWN],
        ),
    ],
)
def test_read_labels_parses_supported_layouts(tmp_path, text, expected):
    assert read_csv_labels(tmp_path, text).malignant.to_ground_truths() == expected


def test_read_labels_parses_rsna_table(tmp_path):
    labels = read_csv_labels(
        tmp_path,
        "site_id,patient_id,image_id,laterality,view,age,cancer,biopsy,invasive,density"
        " / 1,007,1,L,CC,61,1,1,1,B / 1,007,2,L,MLO,61,1,1,1,B / 1,007,3,R,CC,61,0,0,0,B"
        " / 2,8,4,L,CC,,0,0,0, / 2,8,5,R,CC,,0,1,0,",
    )
    assert (labels.malignant.to_ground_truths(), labels.benign.to_ground_truths()) == (
        [LEFT, NEITHER],
        [NEITHER, RIGHT],
    )
    assert (get_exam_values(labels, "invasive"), get_exam_values(labels, "Age")) == (["1", "0"], ["61", ""])
    assert labels.get_values("invasive")[:, 1].tolist() == ["0", "0"]
    assert get_exam_values(labels, "biopsy") == ["1", "1"]  # not "0 + 1", for the patient with one side biopsied


def test_read_labels_leaves_unlisted_breasts_unknown_in_cmmd_table(tmp_path):
    text = "ID1,LeftRight,Age,abnormality,classification / 007,R,44,mass,Malignant / 8,L,40,calcification,Benign"
    labels = read_csv_labels(tmp_path, text)
    assert [truth.get_exam_label() for truth in labels.malignant.to_ground_truths()] == [True, None]
    assert labels.malignant.to_ground_truths()[1].get_exam_label([Side.LEFT]) is False
    assert read_csv_labels(tmp_path, text, unlisted_normal=True).malignant.to_ground_truths() == [RIGHT, NEITHER]


def test_read_labels_merges_lesions_in_cbis_ddsm_table(tmp_path):
    labels = read_csv_labels(
        tmp_path,
        "patient_id,left or right breast,abnormality type,pathology / 007,LEFT,mass,MALIGNANT"
        " / 007,LEFT,calcification,BENIGN / 8,RIGHT,mass,BENIGN_WITHOUT_CALLBACK / 8,RIGHT,calcification,BENIGN",
    )
    assert labels.malignant.to_ground_truths() == [GroundTruth(True, None, True), GroundTruth(None, False)]
    assert labels.benign.to_ground_truths() == [GroundTruth(True, None, True), GroundTruth(None, True, True)]
    assert get_exam_values(labels, "abnormality type") == ["mass", "calcification + mass"]


def test_label_values_replace_default_terms(tmp_path):
    text = "acc,path_severity / A1,0 / A2,4"
    labels = read_csv_labels(tmp_path, text, label="path_severity", label_values=("0,1=malignant", "2,3,4=benign"))
    assert labels.malignant.to_ground_truths() == [SIDE_UNKNOWN, NEITHER]
    with pytest.raises(DicomAiError, match="row 2: path_severity '0' is not a known label"):
        read_csv_labels(tmp_path, text, label="path_severity", label_values=("4=benign",))


@pytest.mark.parametrize(
    "dates",
    [
        ("2024-02-01", "2024-03-13 09:30"),
        ("20240201", "13 March 2024"),
        ("1.2.2024", "13.3.2024"),
        ("02/01/2024", "03/13/2024"),
    ],
)
def test_read_labels_distinguishes_visits_by_date(tmp_path, dates):
    labels = read_csv_labels(
        tmp_path, "patient,exam date,cancer / 007,{},1 / 8,{},0".format(*dates), STUDIES_WITH_REVISIT
    )
    assert labels.malignant.to_ground_truths() == [SIDE_UNKNOWN, NEITHER, UNKNOWN]


def test_read_labels_takes_patient_id_from_table_when_study_has_none(tmp_path):
    labels = read_csv_labels(
        tmp_path, "accession,patient,cancer / A1,P,1 / A9,Q,0", [Study("1.1", "A1", ""), Study("1.2", "A2", "")]
    )
    assert (list(labels.patient_ids), len(labels.unmatched_rows)) == (["P", ""], 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("accession,cancer / A1,1 / A2,-1", "row 3: cancer '-1' is not a known label"),
        ("accession,cancer / A1,cancer?", "row 2: cancer 'cancer\\?' is not a known label"),
        ("accession,side,cancer / A1,1,1", "row 2: side '1' is not a side"),
        ("accession,side,cancer / A1,L,1 / A1,L,0", "row 2 says that there is a malignant finding, and row 3"),
        ("accession,side,cancer / A1,,0 / A1,L,1", "row 3 says that there is a malignant finding, and row 2"),
        ("accession,cancer,left_cancer,right_cancer / A1,1,0,0", "row 2 says"),
        ("accession,cancer,pathology / A1,1,benign", "Choose one with `label`"),
        ("accession,birads / A1,4", "Name one with `label`"),
        ("name,cancer / X,1", "Name the column with `study` or `patient`"),
        ("accession,cancer / B1,1", "No row of .* matches a study by accession"),
        ("accession,cancer / 1.23E+11,1", "a spreadsheet has rounded"),
        ("patient,cancer / 8,0 / 007,1", "row 3: patient '007' fits 2 studies"),
        ("patient,cancer / 8,0 / 7,1", "row 3: patient '7' matches no study, but '007' does"),
        ("accession,patient,cancer / A1,8,1", "row 2: accession 'A1' is a study of another patient"),
        ("patient,study_date,cancer / 007,01/02/2024,1", "row 2: .* could have the day or the month first"),
        ("patient,study_date,cancer / 007,13/02/2024,1 / 8,03/13/2024,0", "day or the month first"),
        ("patient,study_date,cancer / 007,01/02/24,1", "not a date with a full year"),
    ],
)
def test_read_labels_raises_when_input_is_ambiguous(tmp_path, text, message):
    with pytest.raises(DicomAiError, match=message):
        read_csv_labels(tmp_path, text, STUDIES_WITH_REVISIT)


def test_read_labels_raises_when_several_dates_match_one_undated_study(tmp_path):
    with pytest.raises(DicomAiError, match=r"row 3: .* several dates"):
        read_csv_labels(
            tmp_path, "patient,study_date,label / 7,2020-01-01,benign / 7,2022-01-01,malignant", [Study("1", "", "7")]
        )
