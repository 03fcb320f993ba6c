"""Images that arrive after the files of their study have expired."""

from datetime import datetime

import numpy as np
import pytest

from scp.database.schema import Cause, Stage
from scp.network.store_handler import StoreHandler
from scp.workflow import SECONDS_PER_DAY
from scp.workflow.scheduling import find_missing_images
from tests.mammogram.images import make_rejection_note
from tests.scp.workflow.local_node import copy_images, create_exam, retake_exam, score_offline, select_scores

DAYS_LATER = datetime(2024, 1, 19, 9)
each_exam_type = pytest.mark.parametrize("sides", ["LR", "L"], ids=["both breasts", "one breast"])


def select_sides(images, sides):
    return [image for image in images if image.ImageLaterality in sides]


def mark_as_partial(images):
    return copy_images(images, PartialView="YES")


def mark_as_synthetic(images):
    return copy_images(images, ImageType=["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"])


def transform_pixels(images, transform):
    copies = copy_images(images)
    for image in copies:
        pixels = transform(image.pixel_array)
        (image.Rows, image.Columns), image.PixelData = pixels.shape, pixels.tobytes()
    return copies


def crop_to_tiles(images):
    """Return the lower half of each of `images`, without the PartialView attribute."""
    return transform_pixels(images, lambda pixels: pixels[len(pixels) // 2 :])


def erase_pixels(images):
    return transform_pixels(images, np.zeros_like)


def process_and_expire(node, images):
    study = node.process_images(images)
    node.advance_clock(30 * SECONDS_PER_DAY)
    assert not node.spool_contents
    return study


def assert_matches_offline_scores(node, study, images):
    assert study.stage is Stage.DELIVERED
    assert select_scores(study.scores) == score_offline(images, node.analyser)


@each_exam_type
@pytest.mark.parametrize("transform", [mark_as_partial, crop_to_tiles, mark_as_synthetic, erase_pixels])
def test_result_stands_until_resend_when_later_images_cannot_replace_expired_ones(local_node, sides, transform):
    local_node.restart_node(devices=[{"manufacturer": "sample", "synthetic_2d": True}])
    images = select_sides(create_exam(), sides)
    later_images = transform(select_sides(retake_exam(images, DAYS_LATER), sides))
    expected_scores = process_and_expire(local_node, images).scores
    study = local_node.process_images(later_images)
    assert (study.stage, study.cause, study.scores) == (Stage.FAILED, Cause.IMAGES_MISSING, expected_scores)
    assert "send the whole study again" in study.reason
    assert len(local_node.read_delivered(images)) == 1
    assert_matches_offline_scores(local_node, local_node.process_images(images), images + later_images)


def test_expired_image_is_missing_when_its_repeat_and_only_the_other_views_arrive(local_node):
    process_and_expire(local_node, images := create_exam())
    study = local_node.process_images(retake_exam(images, DAYS_LATER)[:1] + images[1:])
    assert study.cause == Cause.IMAGES_MISSING


def test_expired_images_are_retrieved_from_pacs_when_tiles_arrive(local_node, monkeypatch):
    process_and_expire(local_node, images := create_exam())
    tiles = mark_as_partial(retake_exam(images, DAYS_LATER))
    pacs_uids = {image.SOPInstanceUID for image in images + tiles}
    monkeypatch.setattr("scp.workflow.receiving.query_image_uids", lambda *_: pacs_uids)
    monkeypatch.setattr("scp.workflow.receiving.retrieve_study", lambda *_: local_node.send_images(images))
    local_node.restart_node(pacs={"ae_title": "PACS", "host": "127.0.0.1", "port": 104})
    local_node.send_images(tiles)
    local_node.advance_clock(300)
    settings = local_node.state.settings
    handler = StoreHandler(local_node.database.spool, settings.limits, local_node.inbox.record_object, settings)
    assert local_node.pacs_sync.sync_next_study(handler)
    local_node.run_until_idle()
    assert len(local_node.get_study(images).analyses[0].used_image_ids) == 8


def test_complete_later_set_replaces_expired_images_even_after_it_loses_a_view(local_node):
    process_and_expire(local_node, images := create_exam())
    later_set = retake_exam(images, DAYS_LATER)
    assert_matches_offline_scores(local_node, local_node.process_images(later_set), later_set)
    assert not find_missing_images(local_node.state, local_node.get_study(images).id)
    study = local_node.process_images([make_rejection_note(later_set[0])])
    assert_matches_offline_scores(local_node, study, later_set[1:])
    assert local_node.process_images([make_rejection_note(*later_set[1:])]).cause == Cause.IMAGES_MISSING


@each_exam_type
def test_same_pixels_under_new_uids_replace_expired_tiles(local_node, sides):
    process_and_expire(local_node, tiles := mark_as_partial(select_sides(create_exam(), sides)))
    assert_matches_offline_scores(local_node, local_node.process_images(copy_images(tiles)), tiles)


@each_exam_type
def test_expired_image_without_digest_is_replaced_by_whole_view_but_not_by_tile(local_node, sides, monkeypatch):
    images = select_sides(create_exam(), sides)
    with monkeypatch.context() as patcher:  # as in a database that was migrated from release 0.1.0
        patcher.setattr("scp.workers.process.JobRunner._compute_digests", lambda *_: {})
        process_and_expire(local_node, images)
    tiles = mark_as_partial(select_sides(retake_exam(images, DAYS_LATER), sides))
    assert local_node.process_images(tiles).cause == Cause.IMAGES_MISSING
    assert_matches_offline_scores(local_node, local_node.process_images(copy_images(images)), images + tiles)
    assert not find_missing_images(local_node.state, local_node.get_study(images).id)
