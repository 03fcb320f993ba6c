"""A family from another package. It has an output of each kind and level, and optionally a malignant score."""

import json

import numpy as np
from pydantic import BaseModel

from dicom_ai.mammogram.needs import InputNeeds
from dicom_ai.models.manifest import Manifest, Origin
from dicom_ai.models.method import Method
from dicom_ai.models.prediction import (
    Box,
    CategoryValue,
    Detection,
    ImageMap,
    ImagePrediction,
    OutputValue,
    Prediction,
    Score,
)
from dicom_ai.models.protocol import Abilities, Framing, Imported, StagedModel
from dicom_ai.outputs import MALIGNANT, Category, DicomCode, OutputSpec


def make_code(value):
    return DicomCode(value=value, scheme_designator="99TISSUE", meaning=value.capitalize())


def make_spec(name, kind, level, category_names=()):
    categories = [Category(name=category_name, code=make_code(category_name)) for category_name in category_names]
    return OutputSpec(name=name, kind=kind, level=level, code=make_code(name), categories=categories)


def get_full_box(image):
    return Box(0, image.pixels.shape[0], 0, image.pixels.shape[1])


OUTPUTS = (
    make_spec("texture", "category", "exam", ["smooth", "coarse"]),
    make_spec("coverage", "score", "breast"),
    make_spec("mask", "map", "image"),
    make_spec("regions", "detections", "image"),
)


class TissueConfig(BaseModel):
    pass


class TissueModel(StagedModel):
    arithmetic = "fp32"

    def preprocess(self, exam):
        return exam

    def infer(self, batch):
        return [[np.mean(image.pixels > 0) for image in exam.images] for exam in batch]

    def postprocess(self, inputs, outputs):
        coverages = {image.view.side: coverage for image, coverage in zip(inputs.images, outputs, strict=True)}
        values = [OutputValue("texture", CategoryValue({"smooth": 0.25, "coarse": 0.75}))]
        values += [OutputValue("coverage", coverage, side) for side, coverage in coverages.items()]
        images = tuple(ImagePrediction(image, get_full_box(image).on_stored(image)) for image in inputs.images)
        for image in inputs.images:
            mask = ImageMap(np.ones((4, 4), np.float32), image.placement.stored_shape)
            values.append(OutputValue("mask", mask, image))
            values.append(OutputValue("regions", (Detection(Box(10, 20, 10, 20), 0.5),), image))
        breasts = {side: Score(malignant=0.5) for side in coverages}  # dropped unless the manifest declares it
        return Prediction(inputs, breasts, Method.PER_IMAGE, images, tuple(values))


class TissueFamily:
    design = TissueConfig
    weights_file = "tissue.json"

    def recognises(self, folder):
        return (folder / self.weights_file).is_file()

    def import_folder(self, request):
        weights = (request.folder / self.weights_file).read_bytes()
        manifest = Manifest(
            name=request.name,
            family="tissue",
            origin=Origin.SITE,
            licence="none",
            design={},
            input=InputNeeds(max_rows=416, working_rows=416, coarsest_pitch_mm=1, min_rows=300),
            outputs=(MALIGNANT, *OUTPUTS) if json.loads(weights)["malignant"] else OUTPUTS,
        )
        return Imported(manifest, weights)

    def load(self, manifest, weights, precision, device):
        return TissueModel()

    def abilities(self, manifest):
        return Abilities(heatmaps=False, any_views=True)

    def frame(self, manifest, exam):
        return exam, [Framing(get_full_box(image), get_full_box(image)) for image in exam.images]


FAMILY = TissueFamily()
