"""Analyses with synthetic heatmaps and scores, of images that the real reader has decoded."""

import random
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import datetime
from io import BytesIO

import cv2
import numpy as np
from pydicom import DataElement, config, dcmread
from pydicom.datadict import dictionary_VR

from dicom_ai.analyser.analysis import Analysis
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.needs import InputNeeds
from dicom_ai.mammogram.read import read_exam
from dicom_ai.mammogram.views import Side
from dicom_ai.models.common.crop import crop_exam
from dicom_ai.models.common.findings import BENIGN, MALIGNANT
from dicom_ai.models.common.maps import PatchGrid
from dicom_ai.models.manifest import ModelRef, OperatingPoint, Origin
from dicom_ai.models.method import Method
from dicom_ai.models.nyu.config import Geometry
from dicom_ai.models.nyu.heatmaps import compute_patch_starts
from dicom_ai.models.nyu.model import create_image_prediction
from dicom_ai.models.prediction import Prediction, Refusal, Score
from dicom_ai.phantom import Finding, Kind, make_study
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC
from dicom_ai.settings.reading import ReadingSettings
from dicom_ai.training.phantom import GEOMETRY
from reports.build import build_results
from reports.images.drawing import MARK_COLOUR


@dataclass(frozen=True)
class FakeModel:
    origin: Origin = Origin.PHANTOM
    needs: InputNeeds = PHANTOM_INPUT_SPEC
    geometry: Geometry = GEOMETRY
    maps: tuple[str, ...] = ("heat", "benign_heat", "evidence")
    point: OperatingPoint | None = None
    name: str = "made-up"
    hash: str = "c0ffee42" * 8

    @property
    def identity(self):
        return ModelRef(self.name, self.hash, self.hash, self.origin, 0.1)


MODEL = FakeModel()
OPERATING_POINT = OperatingPoint(
    threshold=0.4, sensitivity=0.9, specificity=0.6, exams=500, cancers=50, percentiles=np.linspace(0, 1, 101) ** 2
)
CALIBRATED_MODEL = FakeModel(point=OPERATING_POINT)
ONE_IMAGE_CALIBRATED_MODEL = FakeModel(point=OPERATING_POINT.model_copy(update={"covers_one_image": True}))
MODEL_WITHOUT_MAPS = FakeModel(maps=())
EVIDENCE_ONLY_MODEL = FakeModel(maps=("evidence",))
HEATMAP_ONLY_MODEL = FakeModel(maps=("heat",))
ANALYSED_AT = datetime(2027, 3, 4, 5, 6, 7)
SCORES = {Side.LEFT: Score(benign=0.125, malignant=0.8214), Side.RIGHT: Score(benign=0.61, malignant=0.0372)}
FINDINGS = (Finding(Side.LEFT, Kind.MASS, malignant=True), Finding(Side.RIGHT, Kind.MASS, malignant=False))


def create_phantom(seed=1, findings=FINDINGS, **options):
    return make_study(seed, findings=findings, **options)


def analyse_images(sources, locate_spots=None, model=MODEL):
    """Return an analysis of `sources` by the fake `model`.

    `locate_spots(image, crop)` returns the heatmap's peaks as (BENIGN or MALIGNANT, row, column) at working resolution.
    """
    exam, crops = crop_exam(read_exam(build_study(sources), model.needs, ReadingSettings()), model.geometry)
    if exam.refusal or not crops:
        return Analysis(Refusal(exam, exam.refusal or "no usable image"), model.identity, "fp32", model.point)
    images = tuple(
        _create_image_prediction(image, crop, list((locate_spots or locate_default_spots)(image, crop)), model)
        for image, crop in zip(exam.images, crops, strict=True)
    )
    breasts = {image.view.side: SCORES[image.view.side] for image in exam.images}
    method = Method.FOUR_VIEW if exam.complete else Method.ONE_IMAGE
    return Analysis(Prediction(exam, breasts, method, images), model.identity, "fp32", model.point)


def _create_image_prediction(image, crop, spots, model):
    """Return a prediction whose evidence map equals its malignant heatmap."""
    prediction = create_image_prediction(image, crop, _create_patch_grid(crop, spots, model), [])
    maps = {"heat": prediction.heat, "benign_heat": prediction.benign_heat, "evidence": prediction.heat}
    return replace(prediction, **{name: image_map if name in model.maps else None for name, image_map in maps.items()})


def replace_scores(analysis, left=None, right=None):
    """Return `analysis` with the malignant scores `left` and `right`, and without benign scores."""
    scores = {Side.LEFT: left, Side.RIGHT: right}
    return replace_outcome(analysis, breasts={side: Score(malignant=scores[side]) for side in analysis.breasts})


def replace_outcome(analysis, **changes):
    return replace(analysis, outcome=replace(analysis.outcome, **changes))


def locate_default_spots(image, crop):
    relative_spots = (MALIGNANT, 0.6, 0.45), (BENIGN, 0.35, 0.3)
    return [
        (class_index, *(crop.corner + np.multiply(crop.shape, fractions))) for class_index, *fractions in relative_spots
    ]


def create_lesion_locator(study):
    """Return a `locate_spots` function for the lesions of `study`, which does not use the code under test."""

    def locate_spots(image, crop):
        scale = len(image.pixels) / study.datasets[0].Rows
        for lesion in study.lesions:
            if lesion.view is image.view:
                row, column = lesion.centre
                column = column if lesion.view.side is Side.LEFT else study.datasets[0].Columns - column
                yield MALIGNANT if lesion.malignant else BENIGN, row * scale, column * scale

    return locate_spots


def analyse_phantom(model=MODEL, **options):
    study = create_phantom(**options)
    return analyse_images(study.datasets, create_lesion_locator(study), model)


def _create_patch_grid(crop, spots, model):
    patch = model.geometry.patch
    rows, columns = (compute_patch_starts(length, model.geometry, random.Random(0)) for length in crop.shape)
    probabilities = np.full((2, len(rows), len(columns)), 0.02, np.float32)
    for class_index, row, column in spots:
        row_offsets, column_offsets = (
            rows + patch / 2 + crop.corner[0] - row,
            columns + patch / 2 + crop.corner[1] - column,
        )
        probabilities[class_index] += 0.97 * np.exp(
            -((np.hypot(row_offsets[:, None], column_offsets) / (0.6 * patch)) ** 4)
        )
    return PatchGrid(rows, columns, patch, probabilities.clip(0, 1))


def edit_headers(study, **attributes):
    """Return copies of the images of `study` with `attributes` set. A value of None deletes the attribute."""
    datasets = deepcopy(study.datasets)
    for dataset in datasets:
        for keyword, value in attributes.items():
            if value is None:
                dataset.pop(keyword, None)
            else:
                dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=config.IGNORE))
    return datasets


def analyse_partial_exam(model=MODEL):
    """Return `model`'s analysis of an exam with a left cancer, an unusable L-CC and no L-MLO."""
    left_cc, right_cc, _, right_mlo = create_phantom().datasets
    left_cc.PresentationIntentType = "FOR PROCESSING"
    return analyse_images([left_cc, right_cc, right_mlo], model=model)


def analyse_refused_exam():
    return analyse_images(edit_headers(create_phantom(), BreastImplantPresent="YES"))


def build_datasets(analysis, kind, **options):
    """Return the results of `kind` for `analysis`, after writing and reading them as a receiver would."""
    return [dcmread(BytesIO(encode_file(result.dataset))) for result in build_results(analysis, [kind], **options)]


def encode_file(dataset):
    dataset.save_as(file := BytesIO())
    return file.getvalue()


def iterate_content_items(dataset):
    for item in dataset.get("ContentSequence", ()):
        yield item
        yield from iterate_content_items(item)


def join_text_values(document):
    return "\n".join(item.TextValue for item in iterate_content_items(document) if "TextValue" in item)


def find_warm_regions(image, min_thickness=17):
    """Return a mask of the warm colours in the RGB `image`, ignoring text and other shapes under `min_thickness`."""
    is_warm = image[..., 0].astype(int) - image[..., 2] > 40
    return cv2.morphologyEx(is_warm.view(np.uint8), cv2.MORPH_OPEN, np.ones((min_thickness, min_thickness), np.uint8))


def find_bracket_centre(image):
    """Return the (x, y) centre of the one mark in `image`, from its four brackets."""
    _, _, boxes, _ = cv2.connectedComponentsWithStats((image == MARK_COLOUR).all(axis=2).view(np.uint8))
    # A bracket is as wide as it is high. The label is wider, and the holes in its letters are tiny.
    brackets = np.array([box[:4] for box in boxes[1:] if box[2] > 6 and abs(box[2] - box[3]) <= 2])
    assert len(brackets) == 4
    return (brackets[:, :2] + brackets[:, 2:] / 2).mean(axis=0)


def count_mark_pixels(image):
    return (image == MARK_COLOUR).all(axis=2).sum()
