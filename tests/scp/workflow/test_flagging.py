"""Partial and tiled exams, from their arrival to the archive and the worklist, with the phantom model's networks."""

import shutil
from contextlib import closing
from copy import deepcopy

import numpy as np
import pytest
from pydicom import dcmread

from dicom_ai.analyser import Analyser
from dicom_ai.mammogram.views import Side
from dicom_ai.models.bundle import PHANTOM_DIRECTORY, find_bundle, update_manifest
from dicom_ai.phantom import Finding, Kind, make_study
from dicom_ai.phantom.study import get_view
from reports.settings import ResultKind
from scp.settings import Destination
from tests.models.tiles import create_tile
from tests.reports.analyses import OPERATING_POINT, count_mark_pixels, iterate_content_items
from tests.scp.workflow.local_node import LocalNode
from tests.scp.worklist import Worklist


@pytest.fixture(scope="module")
def cancer_study():
    return make_study(50, findings=[Finding(Side.LEFT, Kind.MASS, malignant=True)])


@pytest.fixture(scope="module")
def calibrated_model(tmp_path_factory):
    """The directory of the phantom model with a threshold of 0.4 that was set on complete exams."""
    bundle = find_bundle(shutil.copytree(PHANTOM_DIRECTORY, tmp_path_factory.mktemp("calibrated") / "model"))
    return update_manifest(bundle, bundle.manifest.model_copy(update={"operating_point": OPERATING_POINT})).directory


@pytest.fixture
def process_exam(tmp_path, calibrated_model):
    """A function that sends images to a node, and returns its table row, its DICOM results and its HL7 message."""

    def process_images(images):
        with Worklist() as worklist, closing(LocalNode(tmp_path / "node", calibrated_model)) as node:
            archive = Destination(name="pacs", folder=node.archive, kinds=list(ResultKind))
            node.restart_node(destinations=[archive, worklist.to_destination()])
            node.analyser = Analyser(calibrated_model, reading=node.state.settings)
            (record,) = node.records.list_analyses(node.process_images(deepcopy(images)).id)
            (message,) = worklist.results
            return record.row, list(map(dcmread, node.archive.rglob("*.dcm"))), message

    return process_images


def find_result(results, series_name):
    (result,) = (result for result in results if result.SeriesDescription.startswith(series_name))
    return result


@pytest.mark.parametrize(
    ("views", "expected_description"),
    [(("L-CC", "R-CC", "L-MLO"), "ABOVE, view missing"), (("L-CC", "L-MLO"), "ABOVE, one breast only")],
)
def test_partial_exam_with_cancer_is_flagged_in_every_result(process_exam, cancer_study, views, expected_description):
    row, results, message = process_exam([image for image in cancer_study.datasets if get_view(image) in views])
    assert (row["method"], row["verdict"], row["rank"]) == ("one-image", "above", None)
    assert len({result.SeriesInstanceUID for result in results}) == len(ResultKind)
    assert all(expected_description in result.SeriesDescription for result in results)
    assert count_mark_pixels(find_result(results, "AI summary").pixel_array)
    assert (message.verdict, message.obx["verdict"].obx_8.value) == ("above", "A")
    values = {name: float(value) for name, (value, _) in message.numeric_values.items() if value}
    assert values["exam-malignant"] == values["left-malignant"] == row["malignant"]
    assert values["threshold"] == 0.4 and values.keys().isdisjoint({"rank", "percentile"})
    assert "another scale" in row["notes"] and "another scale" in message.notes
    assert "R-MLO was never received" in message.notes


def test_partial_exam_without_cancer_is_not_cleared(process_exam, cancer_study):
    row, results, message = process_exam([image for image in cancer_study.datasets if image.ImageLaterality == "R"])
    assert row["verdict"] == message.verdict == "partial"
    assert all("PARTIAL, one breast only" in result.SeriesDescription for result in results)
    assert not any(value for value, _ in message.numeric_values.values())


@pytest.mark.parametrize("cancer_index", range(3))
def test_tiled_exam_is_flagged_and_marked_on_tile_with_cancer(process_exam, cancer_study, cancer_index):
    sources = [cancer_study if index == cancer_index else make_study(51 + index, findings=[]) for index in range(3)]
    images, cancer_views = [], {}
    for original in cancer_study.datasets:
        if original.ImageLaterality == "R":
            images.append(original)
            continue
        tiles = [create_tile(original, source, minute) for minute, source in enumerate(sources)]
        del tiles[0].PartialView
        images += tiles
        cancer_views[tiles[cancer_index].SOPInstanceUID] = get_view(original)

    row, results, message = process_exam(images)
    assert row["verdict"] == message.verdict == "above"
    summary = find_result(results, "AI summary")
    assert cancer_views.keys() <= {source.ReferencedSOPInstanceUID for source in summary.SourceImageSequence}
    cad_items = list(iterate_content_items(find_result(results, "AI marks")))
    library = [item.ReferencedSOPSequence[0] for item in cad_items if item.get("ValueType") == "IMAGE"]
    first_centre = next(item for item in cad_items if item.get("GraphicType") == "POINT")
    marked_image = library[first_centre.ContentSequence[0].ReferencedContentItemIdentifier[-1] - 1]
    marked_view = cancer_views[marked_image.ReferencedSOPInstanceUID]
    (lesion,) = (lesion for lesion in cancer_study.lesions if lesion.view is marked_view)
    assert np.linalg.norm(np.subtract(first_centre.GraphicData[::-1], lesion.centre)) < lesion.radius
