"""The locations and hashes of NYU's published files, and the scores of its sample exams."""

from dataclasses import dataclass

from dicom_ai.mammogram.views import View
from dicom_ai.models.download import Repository

BLOB_IDS = {
    "models/ImageHeatmaps__ModeImage_weights.p": "75c1717238e281d6d59084c45bfe1abd85751eb5",
    "models/ImageOnly__ModeImage_weights.p": "a903386d93ace753f57e12320b4a2681329f0310",
    "models/sample_image_model.p": "286ec862ac532d27d3d63ba77ed3a46b9705f53c",
    "models/sample_imageheatmaps_model.p": "312ea110370017eaf9b2ddeb7571d2f99bcfd4d1",
    "models/sample_patch_model.p": "44ce52382562085dcd5becde74fff087b2f31cd4",
    "sample_data/images/0_L_CC.png": "ed4628b41470f3dc3225245abc33a02c34c93155",
    "sample_data/images/0_L_MLO.png": "95f28aea9d7f83f03b9de8d24b41a04423e25d84",
    "sample_data/images/0_R_CC.png": "acbac4426a9a57efb80b2bf78bb18df50ef687e3",
    "sample_data/images/0_R_MLO.png": "55da274c9708271793de0d555b80ec5e800f8671",
    "sample_data/images/1_L_CC.png": "d991850b04ef733c5cbd6ab2df8406a731e72dab",
    "sample_data/images/1_L_MLO.png": "d07db5af188ea074d3498b9667f8fc959ef080c3",
    "sample_data/images/1_R_CC.png": "5b74beb243852b5831237ec66d6a0e4fd685526f",
    "sample_data/images/1_R_MLO.png": "81033b43b21004cec5fbbcd6153d975ddf3c7c6e",
    "sample_data/images/2_L_CC.png": "75dcea7f360a55d6a5f74a39d7dfa74921312f13",
    "sample_data/images/2_L_MLO.png": "adca907171577ecec0f618b84775b50416deb9f7",
    "sample_data/images/2_R_CC.png": "6595a0e6270413e859fb436dbee6d04c8bf0215a",
    "sample_data/images/2_R_MLO.png": "34262edef5d145f6ff30a2fa5c3fed2ad4608292",
    "sample_data/images/3_L_CC.png": "140731f1aee8abfcdba6b5704fbda9e570736631",
    "sample_data/images/3_L_MLO.png": "21d8223a48d368e4ea52e3e58987a5301ac5f1d1",
    "sample_data/images/3_R_CC.png": "556683c44dd56e8de3cf791564caf19b3ec3593f",
    "sample_data/images/3_R_MLO.png": "9710744a5d472ae65a6fc734293575e028d19424",
}
REPOSITORY = Repository(
    name="nyukat/breast_cancer_classifier",
    commit="de2b0855d02984df0f516008bb4513ff71460e21",
    blob_ids=BLOB_IDS,
    licence="AGPL-3.0",
    citation="Wu et al., 'Deep Neural Networks Improve Radiologists' Performance in Breast Cancer Screening', "
    "IEEE Transactions on Medical Imaging, 2019",
    mirror_variable="DICOM_AI_NYU_SOURCE",
)


@dataclass(frozen=True)
class NyuPublication:
    """The file paths and the sample scores of NYU1 or NYU2."""

    name: str
    four_view: str
    one_image: str
    patch: str | None
    sample_scores: tuple[tuple[float, float, float, float], ...]  # for each sample exam, the `FOUR_VIEW_OUTPUTS`
    one_image_scores: tuple[float, float]  # benign and malignant, for the first exam's L-CC

    @property
    def required(self) -> tuple[str, ...]:
        """The paths of the files that the model cannot be imported without."""
        return (self.four_view, self.patch) if self.patch else (self.four_view,)


NYU2 = NyuPublication(
    "nyu2",
    "models/sample_imageheatmaps_model.p",
    "models/ImageHeatmaps__ModeImage_weights.p",
    "models/sample_patch_model.p",
    (
        (0.0612, 0.0555, 0.0099, 0.0063),
        (0.0507, 0.8025, 0.0009, 0.9),
        (0.2877, 0.2286, 0.2524, 0.0461),
        (0.4181, 0.3172, 0.3174, 0.0485),
    ),
    (0.05237, 0.00551),
)
NYU1 = NyuPublication(
    "nyu1",
    "models/sample_image_model.p",
    "models/ImageOnly__ModeImage_weights.p",
    None,
    (
        (0.058, 0.0754, 0.0091, 0.0179),
        (0.0646, 0.9536, 0.0012, 0.7258),
        (0.4388, 0.3526, 0.2325, 0.1061),
        (0.3765, 0.6483, 0.0909, 0.2597),  # as NYU's code gives it; NYU's README swaps two digits of the last score
    ),
    (0.04019, 0.00805),
)


def get_sample_path(exam_index: int, view: View) -> str:
    """Return the repository path of the sample image for `exam_index` and `view`."""
    return f"sample_data/images/{exam_index}_{view.side}_{view.projection}.png"
