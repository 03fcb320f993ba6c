"""The locations and hashes of GMIC's published files, and the scores of its sample images."""

from dicom_ai.mammogram.views import View
from dicom_ai.models.download import Repository

NAME = "gmic"
MEMBER_FILES = tuple(f"models/sample_model_{index}.p" for index in range(1, 6))
BLOB_IDS = {
    "models/sample_model_1.p": "04e473379a8313daa426c38e69bad392fc0be769",
    "models/sample_model_2.p": "98074a24bbebdbf030eb2bd9c27e96f4683d336b",
    "models/sample_model_3.p": "9304d4b3224ecd4b9bd6717095ef819c779efae5",
    "models/sample_model_4.p": "4e87f6453d71e9e9be01504ee8b64ff077c254ee",
    "models/sample_model_5.p": "ec942dd65a99aaa3fce8cf00bcd10bdb0ee40e2c",
    "sample_data/images/0_L-CC.png": "d56dcb335be44a3caf433676ea42a4daaf4fc9d1",
    "sample_data/images/0_L-MLO.png": "8705440c77a2b6f7658ce0e13c65cabde6c08fa2",
    "sample_data/images/0_R-CC.png": "1c224db36fcaf44bf95997e39fec9de64ac93754",
    "sample_data/images/0_R-MLO.png": "9db231fa8a57bf38cc80b0a51f9a1335b9fd9096",
    "sample_data/images/1_L-CC.png": "81a5447498e89969a566d007442923111cde8f65",
    "sample_data/images/1_L-MLO.png": "a233ae4588344374fb28c3e5985479cf7525d37b",
    "sample_data/images/1_R-CC.png": "caba1c1cc4fa1da9d14740579395a0f884e5343c",
    "sample_data/images/1_R-MLO.png": "dcdec558d214075769a01580aac1c9865e2a5bf2",
    "sample_data/images/2_L-CC.png": "5ed0ea342155c629da1f62bb1cc177bfdb9f8dfe",
    "sample_data/images/2_L-MLO.png": "f742384c1702c1f1516cbf54ea5e282af0d48f19",
    "sample_data/images/2_R-CC.png": "9b1d544812941ca03b0545123aaf1e4867ecea2f",
    "sample_data/images/2_R-MLO.png": "7e4785aadb19874fa7ff5fe64903181a7a33eb86",
    "sample_data/images/3_L-CC.png": "6c7e07d0be539aa1f4c0c4dbb0e9a3e2fb15a161",
    "sample_data/images/3_L-MLO.png": "716d35236bbce8ed438dc6e80c54faaccbd6acd7",
    "sample_data/images/3_R-CC.png": "c4f33f30da14fbc19ba9d9a4adcd008797e36480",
    "sample_data/images/3_R-MLO.png": "739279f1ba23ee568da73f95661539aea808f33e",
}
REPOSITORY = Repository(
    name="nyukat/GMIC",
    commit="594029efe6184bcca3a151fa1dd46c5fd620cb25",
    blob_ids=BLOB_IDS,
    licence="AGPL-3.0",
    citation="Shen et al., 'An interpretable classifier for high-resolution breast cancer screening images utilizing "
    "weakly supervised localization', Medical Image Analysis, 2021",
    mirror_variable="DICOM_AI_GMIC_SOURCE",
    subdirectory="gmic",
)
# The mean of all five members from NYU's code, as (benign, malignant) for each sample exam and each view in order.
# The table in NYU's README differs: it is for the first member alone, on images that were later replaced.
SAMPLE_SCORES = (
    ((0.1721, 0.0063), (0.8094, 0.1795), (0.3006, 0.0276), (0.7979, 0.0785)),
    ((0.0512, 0.0079), (0.5721, 0.7572), (0.067, 0.0079), (0.5187, 0.5275)),
    ((0.0863, 0.014), (0.5933, 0.0834), (0.0907, 0.0086), (0.4377, 0.0204)),
    ((0.6606, 0.6289), (0.4184, 0.0844), (0.6395, 0.4904), (0.074, 0.0162)),
)


def get_sample_path(exam_index: int, view: View) -> str:
    """Return the repository path of the sample image for `exam_index` and `view`."""
    return f"sample_data/images/{exam_index}_{view}.png"
