"""A cancer in any one of a view's images, scored by the phantom model."""

from copy import deepcopy

import numpy as np
import pytest

from dicom_ai import Side, analyse
from dicom_ai.analyser.marks import mark_images
from dicom_ai.phantom import Finding, Kind, make_study
from dicom_ai.phantom.study import get_view
from tests.models.tiles import create_tile


@pytest.mark.parametrize("cancer_index", range(4))
@pytest.mark.parametrize("seed", [50, 51])
def test_cancer_keeps_its_score_and_its_mark_in_any_tile(seed, cancer_index):
    study = make_study(seed, findings=[Finding(Side.LEFT, Kind.MASS, malignant=True)])
    sources = [study if index == cancer_index else make_study(seed + 10 + index, findings=[]) for index in range(4)]
    datasets = [dataset for dataset in study.datasets if get_view(dataset).side is Side.RIGHT]
    for original, first_source in zip(study.datasets, sources[0].datasets, strict=True):
        if get_view(original).side is Side.LEFT:
            first = deepcopy(original)
            first.PixelData = first_source.PixelData
            datasets += [
                first,
                *(create_tile(original, source, minute) for minute, source in enumerate(sources[1:], 1)),
            ]

    (untiled,), (tiled,) = analyse(study.datasets, "phantom"), analyse(datasets, "phantom")
    assert len(tiled.images) == 10
    assert untiled.breasts[Side.LEFT].malignant > 0.8
    assert tiled.breasts[Side.LEFT].malignant == pytest.approx(untiled.breasts[Side.LEFT].malignant, abs=0.1)

    ((image, mark),) = ((item.image, mark) for item in mark_images(tiled) for mark in item.marks if mark.number == 1)
    (lesion,) = (lesion for lesion in study.lesions if lesion.view is image.view)
    (cancer_uid,) = (
        dataset.SOPInstanceUID
        for dataset in datasets
        if get_view(dataset) is image.view and dataset.PixelData in [item.PixelData for item in study.datasets]
    )
    assert image.header.SOPInstanceUID == cancer_uid
    assert np.linalg.norm(np.subtract(mark.centre, lesion.centre)) < lesion.radius + 6
