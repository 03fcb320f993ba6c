from dicom_ai.mammogram.headers.uids import derive_result_uid, derive_study_uid
from dicom_ai.phantom.scanner import StudyMetadata


def test_derived_uids_match_previously_stored_values():
    assert derive_study_uid("folder") == "1.2.826.0.1.3680043.8.498.16394330164904587055432889702631356816"
    assert derive_result_uid("model", 1) == "2.25.95458646281759185277081223051291797843"
    assert StudyMetadata("key", "", "", "", "").derive_uid("study") == "2.25.142100734196448629382331888198618814909"
