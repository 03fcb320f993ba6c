"""The coded concepts of the results: standard codes where they exist, and otherwise one private coding scheme."""

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from dicom_ai.mammogram.views import Side

SCHEME = "99DICOMAI"

MALIGNANT_SCORE = Code("malignant", SCHEME, "Malignant score")
BENIGN_SCORE = Code("benign", SCHEME, "Benign finding score")
EXAM_MALIGNANT_SCORE = Code("exam-malignant", SCHEME, "Exam malignant score")
EXAM_BENIGN_SCORE = Code("exam-benign", SCHEME, "Exam benign finding score")
ALIGNED_SCORE = Code("aligned", SCHEME, "Exam malignant score on the site's scale")
VIEWS_ANALYSED = Code("views", SCHEME, "Standard views analysed")
THRESHOLD = Code("threshold", SCHEME, "Site threshold")
PERCENTILE = Code("percentile", SCHEME, "Percentile at this site")
RANK = Code("rank", SCHEME, "Rank at this site")
VERDICT_STATUS = Code("standing", SCHEME, "Exam score against the site threshold")
ABOVE = Code("above", SCHEME, "At or above the site's threshold")
BELOW = Code("below", SCHEME, "Below the site's threshold")
PARTIAL = Code("partial", SCHEME, "Only part of the exam was analysed")
MARK = Code("mark", SCHEME, "Place that a malignant score comes from")
DEPTH = Code("depth", SCHEME, "Depth from chest wall")
MISSING_VIEW = Code("missing", SCHEME, "Missing view")
NOT_ANALYSED = Code("not-analysed", SCHEME, "Not analysed")
NOT_ASSESSED = Code("not-assessed", SCHEME, "Malignancy was not assessed")
WITHDRAWN = Code("withdrawn", SCHEME, "The earlier result is withdrawn")
FURTHER_OUTPUTS = Code("outputs", SCHEME, "Further outputs of the model")
DETECTION_SCORE = Code("detection-score", SCHEME, "Detection score")
NOTICE = Code("notice", SCHEME, "Notice")
EXCLUDED_IMAGE = Code("left-out", SCHEME, "Image left out")
PRESENTATION = Code("presentation", SCHEME, "Presentation applied")
RESULT_IMAGE = Code("picture", SCHEME, "Result picture")
REPLACED_RESULT = Code("replaced", SCHEME, "Replaced result")

QUALITATIVE_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")

# Viewers print a unit's code after the value, and "0.8 /1" is clearer than the usual "0.8 {0:1}".
OUT_OF_ONE = Code("/1", "UCUM", "out of 1")
ONE_TO_TEN = Code("{1:10}", "UCUM", "range: 1:10")
VIEWS = Code("{views}", "UCUM", "views")
PERCENT = Code("%", "UCUM", "percent")
MICROMETRE = Code("um", "UCUM", "micrometer")

LATERALITY = {Side.LEFT: codes.cid244.Left, Side.RIGHT: codes.cid244.Right}
BREAST = {Side.LEFT: codes.cid6022.LeftBreast, Side.RIGHT: codes.cid6022.RightBreast}
