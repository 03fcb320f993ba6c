import re
from dataclasses import replace
from io import BytesIO
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread
from pydicom.encaps import get_frame
from pydicom.pixels import pixel_array
from pydicom.uid import JPEG2000Lossless, JPEGLSLossless

from dicom_ai.analyser.marks import Mark, mark_images
from dicom_ai.mammogram.read import MAX_IMAGES
from dicom_ai.models.common.findings import MALIGNANT
from dicom_ai.settings.reading import load_settings
from reports.build import build_results
from reports.compress import LOSSLESS_SYNTAXES, compress_image
from reports.findings import to_ascii
from reports.images import drawing
from reports.images.drawing import (
    MARK_COLOUR,
    HangingLayout,
    Palette,
    StoredLayout,
    apply_palette,
    compute_brackets,
    draw_marks,
    render_marked_image,
    render_thumbnail,
)
from reports.settings import ResultKind, ResultSettings
from scp.settings import NodeSettings
from tests.models.tiles import create_tile
from tests.reports.analyses import (
    ANALYSED_AT,
    CALIBRATED_MODEL,
    EVIDENCE_ONLY_MODEL,
    HEATMAP_ONLY_MODEL,
    MODEL_WITHOUT_MAPS,
    ONE_IMAGE_CALIBRATED_MODEL,
    analyse_images,
    analyse_partial_exam,
    analyse_phantom,
    analyse_refused_exam,
    build_datasets,
    count_mark_pixels,
    create_phantom,
    edit_headers,
    encode_file,
    find_warm_regions,
    replace_outcome,
    replace_scores,
)
from tests.reports.real_exams import load_real_exam
from tests.reports.validators import find_errors

FULL_RESOLUTION = ResultSettings(full_resolution=True)
IMAGE_KINDS = [ResultKind.OVERLAY, ResultKind.SUMMARY, ResultKind.HEATMAPS]


@pytest.fixture(scope="module")
def large_analysis():
    """An analysis of one image that is large enough not to be resized in a full-resolution overlay."""
    return analyse_images(create_phantom(rows=1000).datasets[:1])


def render_overlay(analysis, score):
    return build_datasets(replace_scores(analysis, score), ResultKind.OVERLAY, settings=FULL_RESOLUTION)[0].pixel_array


def test_overlay_leaves_tissue_unaltered_when_score_is_low(large_analysis):
    display, pixels = large_analysis.exam.images[0].display, render_overlay(large_analysis, 0.05)
    assert large_analysis.images[0].heat.cells.max() > 0.5
    assert pixels.shape == (*display.shape, 3)
    assert (pixels[display > 0] == display[display > 0, None]).all()
    assert pixels[display == 0].any()


def test_thumbnail_colours_only_high_scoring_breast_of_real_exam(shared):
    _, analysis = load_real_exam(shared, 1)
    for marked_image in mark_images(analysis):
        image = marked_image.image
        thumbnail = render_thumbnail(marked_image, StoredLayout(image, image.display.shape))
        coloured_fraction = (np.ptp(thumbnail[image.display > 0], axis=1) > 0).mean()
        assert 0.02 < coloured_fraction < 0.4 if image.view.side == "R" else coloured_fraction == 0


def test_overlay_leaves_tissue_unaltered_apart_from_brackets_and_label(large_analysis):
    [marked_image] = mark_images(replace_scores(large_analysis, 0.9))
    display, [mark] = marked_image.image.display, marked_image.marks
    pixels = render_overlay(large_analysis, 0.9)[:, : display.shape[1]]
    is_altered = (pixels != display[..., None]).any(axis=2) & (display > 0)
    rows, columns = np.indices(display.shape)
    radius = np.ptp(mark.ring, axis=0).min() / 2
    assert not is_altered[np.hypot(rows - mark.centre[0], columns - mark.centre[1]) < radius].any()
    assert 0 < is_altered.sum() < 0.4 * (2 * radius) ** 2


def test_summary_tile_leaves_marked_tissue_unaltered(analysis):
    marked_image = mark_images(analysis)[0]
    layout, [mark] = HangingLayout(marked_image.prediction, scale=2), marked_image.marks
    tile, grey = render_marked_image(marked_image, layout), layout.transform_image(marked_image.image.display)
    polygon = np.rint(layout.transform_points(mark.ring)[:, ::-1]).astype(np.int32)
    is_inside = cv2.erode(cv2.fillPoly(np.zeros_like(grey), [polygon], 1), np.ones((3, 3), np.uint8)) > 0
    assert count_mark_pixels(tile) and (tile[is_inside] == grey[is_inside, None]).all()


def create_mark(mark_number, row, column, radius=40):
    angles = np.linspace(0, 2 * np.pi, 33)
    ring = (row, column) + radius * np.stack([np.sin(angles), np.cos(angles)], axis=1)
    return Mark(mark_number, 0.5, (row, column), ring.clip(0, 300))


def draw_on_uniform_tissue(marks, grey_level):
    image = np.full((300, 300, 3), grey_level, np.uint8)
    draw_marks(image, marks, SimpleNamespace(transform_points=lambda points: points))
    return image


@pytest.mark.parametrize("grey_level", [0, 128, 226, 255])
def test_mark_has_high_contrast_on_greyscale_display(grey_level):
    luminance = cv2.cvtColor(draw_on_uniform_tissue([create_mark(1, 150, 150)], grey_level), cv2.COLOR_RGB2GRAY)
    assert np.ptp(luminance[185:195, 185:195]) > 200  # the bottom right corner
    assert (luminance[140:160] == grey_level).all(), "a closed outline would resemble a skin marker"


@pytest.mark.parametrize("centre", [(150, 150), (10, 10), (10, 290), (290, 10), (290, 290)])
def test_mark_label_stays_inside_image_and_off_lesion(centre):
    image = draw_on_uniform_tissue([create_mark(1, *centre)], 128)
    _, _, boxes, _ = cv2.connectedComponentsWithStats((image == MARK_COLOUR).all(axis=2).view(np.uint8))
    assert boxes[1:, cv2.CC_STAT_AREA].max() > 400
    rows, columns = np.indices(image.shape[:2])
    is_inside = (np.hypot(rows - centre[0], columns - centre[1]) < 35) & (np.minimum(rows, columns) > 4)
    assert (image[is_inside & (np.maximum(rows, columns) < 295)] == 128).all()


def test_mark_does_not_cover_lesion_of_adjacent_mark():
    marks = [create_mark(1, 120, 120), create_mark(2, 177, 177)]
    assert [len(compute_brackets(mark, marks)) for mark in marks] == [3, 3]
    image = draw_on_uniform_tissue(marks, 128)
    rows, columns = np.indices(image.shape[:2])
    for mark in marks:
        assert (image[np.hypot(rows - mark.centre[0], columns - mark.centre[1]) < 36] == 128).all()


@pytest.mark.parametrize("kind", IMAGE_KINDS)
def test_mark_label_says_ai(record_drawn_text, analysis, kind):
    assert {"AI 1", "AI 2"} == set(re.findall(r"AI \d", record_drawn_text(analysis, kind)))


@pytest.mark.parametrize("kind", [ResultKind.OVERLAY, ResultKind.SUMMARY])
def test_colour_map_thumbnail_is_shown_only_for_high_score(record_drawn_text, analysis, kind):
    for score, is_expected in (0.9, True), (0.001, False):
        rescored = replace_scores(analysis, score, 0.001)
        assert ("Source of the score" in record_drawn_text(rescored, kind)) == is_expected
        assert has_colour_map(build_datasets(rescored, kind)[0].pixel_array) == is_expected


def has_colour_map(image):
    """Return whether `image` has a reddish area that is thicker than the strokes of text."""
    is_reddish = (image[..., 0].astype(int) - image[..., 1] > 15) & (image[..., 0] < 250)
    return cv2.erode(is_reddish.view(np.uint8), np.ones((5, 5), np.uint8)).any()


def test_summary_states_marking_rule_in_plain_words(record_drawn_text, analysis):
    assert "marked only if its score reaches the site threshold." in record_drawn_text(analysis, ResultKind.SUMMARY)
    assert "marked only if its score is 0.1 or more." in record_drawn_text(analyse_phantom(), ResultKind.SUMMARY)


@pytest.mark.parametrize("palette", Palette)
def test_palette_keeps_background_black_and_tissue_contrast(large_analysis, palette):
    display = large_analysis.exam.images[0].display
    tinted_image = apply_palette(display, np.full_like(display, 230), palette)
    assert not tinted_image[display == 0].any()
    inner = cv2.erode(display, np.ones((15, 15), np.uint8)) > 0
    lightness = cv2.cvtColor(tinted_image, cv2.COLOR_RGB2GRAY)[inner]
    assert np.corrcoef(lightness, display[inner])[0, 1] > 0.99
    assert lightness.std() > 0.6 * display[inner].std()


@pytest.mark.parametrize("palette", [Palette.SCORE, Palette.MALIGNANT_HEATMAP])
def test_palette_increases_along_blue_yellow_axis(palette):
    """People with red-green colour blindness can still distinguish this axis."""
    level = np.rint(255 * np.array([[0.45, 0.6, 0.75, 0.9]])).astype(np.uint8)
    [colours] = apply_palette(np.full_like(level, 120), level, palette).astype(int)
    assert (np.diff([(red + green) / 2 - blue for red, green, blue in colours]) > 10).all()


def count_blue_pixels(pixels):
    return (pixels[..., 2].astype(int) - pixels[..., 0] > 40).sum()


def test_raw_heatmaps_appear_at_any_score_and_only_in_heatmaps_kind(large_analysis):
    low_score_analysis = replace_scores(large_analysis, 0.001)
    [pixels] = (dataset.pixel_array for dataset in build_datasets(low_score_analysis, ResultKind.HEATMAPS))
    plain, benign, malignant = np.array_split(pixels[: len(pixels) * 3 // 4], 3, axis=1)
    assert [count_blue_pixels(panel) > 400 for panel in (plain, benign, malignant)] == [False, True, False]
    assert [find_warm_regions(panel).sum() > 400 for panel in (plain, benign, malignant)] == [False, False, True]
    for kind in ResultKind.OVERLAY, ResultKind.SUMMARY:
        assert not count_blue_pixels(build_datasets(large_analysis, kind)[0].pixel_array)


def test_outline_level_setting_changes_only_heatmaps(large_analysis, tmp_path):
    (path := tmp_path / "settings.toml").write_text("[results]\noutline_level = 0.3")
    settings = load_settings(path, NodeSettings).results
    changed = [
        kind
        for kind in IMAGE_KINDS
        if len(
            {
                build_datasets(large_analysis, kind, settings=variant, analysed_at=ANALYSED_AT)[0].PixelData
                for variant in (settings, ResultSettings())
            }
        )
        > 1
    ]
    assert changed == [ResultKind.HEATMAPS]


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        (HEATMAP_ONLY_MODEL, set(ResultKind)),
        (EVIDENCE_ONLY_MODEL, set(ResultKind) - {ResultKind.HEATMAPS}),
        (MODEL_WITHOUT_MAPS, {ResultKind.SUMMARY, ResultKind.REPORT, ResultKind.CAD}),
    ],
)
def test_result_kinds_depend_on_model_maps(model, kinds):
    results = build_results(analyse_phantom(model), list(ResultKind))
    assert {result.kind for result in results} == kinds
    [summary] = (result.dataset.pixel_array for result in results if result.kind is ResultKind.SUMMARY)
    assert has_colour_map(summary) == bool(count_mark_pixels(summary)) == bool(model.maps)


def test_caption_goes_in_margin_when_breast_fills_image(large_analysis):
    [image] = large_analysis.images
    full = replace(image.image, display=np.maximum(image.image.display, 1))
    pixels = render_overlay(replace_outcome(large_analysis, images=(replace(image, image=full),)), 0)
    assert (pixels[:, : full.display.shape[1]] == full.display[..., None]).all()
    assert pixels[:, full.display.shape[1] :].any()


@pytest.mark.parametrize("repeats", [1, 5, MAX_IMAGES // 4])
def test_results_stay_under_25_mb_when_images_are_large(repeats):
    small = analyse_phantom()
    images = []
    for image in small.images:
        display = np.maximum(cv2.resize(image.image.display, (1600, 2080)), len(images) % 2)  # half have no black
        placement = replace(image.image.placement, stored_shape=display.shape)
        images.append(replace(image, image=replace(image.image, display=display, placement=placement)))
    results = build_results(replace_outcome(small, images=tuple(images) * repeats))
    assert len(results) == 4 * repeats + 2
    assert 20e6 < sum(len(encode_file(result.dataset)) for result in results) < 25e6


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_compression_is_lossless_and_keeps_uid(results, syntax, tmp_path):
    original = results[0].dataset
    compress_image(original, syntax).save_as(path := tmp_path / "overlay.dcm")
    compressed_image = dcmread(path)
    assert (compressed_image.SOPInstanceUID, compressed_image.file_meta.TransferSyntaxUID) == (
        original.SOPInstanceUID,
        syntax,
    )
    assert (compressed_image.pixel_array == pixel_array(original)).all()
    assert len(compressed_image.PixelData) < len(original.PixelData) / 3
    assert find_errors("dciodvfy", path) == []


def test_jpeg_2000_is_bare_rgb_codestream_that_pillow_decodes(results):
    original = results[0].dataset
    compressed_image = compress_image(original, JPEG2000Lossless)
    codestream = get_frame(compressed_image.PixelData, 0, number_of_frames=1)
    assert codestream.startswith(b"\xff\x4f\xff\x51")  # the SOC and SIZ markers, with no JP2 box before them
    uses_colour_transform = codestream[codestream.index(b"\xff\x52") + 8]  # in the COD marker segment
    assert (compressed_image.PhotometricInterpretation, uses_colour_transform) == ("RGB", 0)
    assert np.array_equal(Image.open(BytesIO(codestream)), pixel_array(original))


def test_dcmtk_decodes_jpeg_ls_result(results, tmp_path):
    compress_image(results[0].dataset, JPEGLSLossless).save_as(tmp_path / "small.dcm")
    assert find_errors("dcmdjpls", tmp_path / "small.dcm", tmp_path / "plain.dcm") == []
    assert (dcmread(tmp_path / "plain.dcm").pixel_array == pixel_array(results[0].dataset)).all()


def test_lossy_and_burned_in_flags_are_copied_from_source():
    analysis = analyse_images(edit_headers(create_phantom(), LossyImageCompression="01", BurnedInAnnotation="YES"))
    for kind in ResultKind.OVERLAY, ResultKind.SUMMARY:
        dataset = build_datasets(analysis, kind)[0]
        assert (dataset.LossyImageCompression, dataset.BurnedInAnnotation) == ("01", "YES")


@pytest.mark.parametrize("source_value", ["NO", None])
def test_burned_in_annotation_is_no_only_when_source_declares_no(source_value):
    analysis = analyse_images(edit_headers(create_phantom(), BurnedInAnnotation=source_value)[:1])
    assert build_datasets(analysis, ResultKind.OVERLAY)[0].get("BurnedInAnnotation") == source_value
    assert build_datasets(analysis, ResultKind.SUMMARY)[0].BurnedInAnnotation == "YES"  # it shows the accession number


@pytest.fixture
def record_drawn_text(monkeypatch):
    """A function that builds results and returns all the text that was drawn in them."""

    def build_and_record(analysis, kind, **options):
        lines, draw_text = [], drawing.ImageDraw.ImageDraw.text

        def record_text(canvas, position, text, *arguments, **keywords):
            lines.append(text)
            draw_text(canvas, position, text, *arguments, **keywords)

        with monkeypatch.context() as patch:
            patch.setattr(drawing.ImageDraw.ImageDraw, "text", record_text)
            build_results(analysis, [kind], **options)
        return " ".join(lines)

    return build_and_record


@pytest.mark.parametrize("kind", IMAGE_KINDS)
def test_images_state_warnings_model_verdict_and_version(record_drawn_text, analysis, results, kind):
    text = record_drawn_text(analysis, kind, replaces=[result.reference for result in results])
    for expected in (
        "Research use only. Not for diagnosis.",
        "Demonstration model, trained on phantoms.",
        "Model made-up (c0ffee42)",
        "ABOVE threshold, rank 10 of 10",
        "Malignant score 0.821, left breast",
        "Site threshold 0.4",
        "Version 2",
    ):
        assert expected in text
    assert "probab" not in text.lower()
    assert "threshold" not in record_drawn_text(analyse_phantom(), kind)


def test_scores_are_drawn_beside_their_breast(record_drawn_text, analysis):
    summary, captions = record_drawn_text(analysis, ResultKind.SUMMARY), record_drawn_text(analysis, ResultKind.OVERLAY)
    assert "Right breast 0.037 Left breast 0.821 Benign finding score: right 0.610, left 0.125." in summary
    assert re.search(r"L-MLO Left breast, malignant score 0.821 Mark \d: L-MLO, \w+ third The exam", captions)
    assert "R-CC Right breast, malignant score 0.037 The exam" in captions


def test_summary_starts_with_verdict_and_identifies_exam(record_drawn_text):
    analysis = analyse_images(edit_headers(create_phantom(), AccessionNumber="A-17", StudyDate="20190607"))
    text = record_drawn_text(analysis, ResultKind.SUMMARY, analysed_at=ANALYSED_AT)
    assert "Mammography AI Malignant score 0.821 Highest in the left breast" in text
    assert "Accession A-17 Exam date 2019-06-07 Analysed 2027-03-04 05:06" in text


@pytest.mark.parametrize("kind", IMAGE_KINDS)
def test_images_never_say_below_when_exam_is_partial(record_drawn_text, kind):
    text = record_drawn_text(analyse_partial_exam(ONE_IMAGE_CALIBRATED_MODEL), kind)
    assert "PARTIAL EXAM" in text and "Left breast NOT ANALYSED" in text
    assert "below" not in text.lower() and "rank 1" not in text


@pytest.mark.parametrize("kind", IMAGE_KINDS)
def test_images_flag_partial_exam_when_threshold_has_other_scale(record_drawn_text, kind):
    text = record_drawn_text(replace_scores(analyse_partial_exam(CALIBRATED_MODEL), right=0.94), kind)
    for expected in "ABOVE threshold", "PARTIAL EXAM", "score 0.940, right breast", "0.4, set on another scale":
        assert expected in text
    assert " of 10" not in text


def analyse_tiled_exam(spot_tile_indices):
    """Return the three L-CC tiles of an exam, and an analysis with heat only in those at `spot_tile_indices`."""
    first_tile, *other_views = create_phantom().datasets
    tiles = [first_tile, *(create_tile(first_tile, create_phantom(seed), seed) for seed in (2, 3))]
    spot_uids = {tiles[index].SOPInstanceUID for index in spot_tile_indices}

    def locate_spots(image, crop):
        centre = crop.corner + np.multiply(crop.shape, 0.45)
        return [(MALIGNANT, *centre)] if image.header.SOPInstanceUID in spot_uids else []

    return tiles, analyse_images([*tiles, *other_views], locate_spots, CALIBRATED_MODEL)


@pytest.mark.parametrize("score", [0.3, 0.9], ids=["unmarked", "marked"])
@pytest.mark.parametrize("tile_index", range(3))
def test_summary_shows_most_suspicious_tile_and_tile_count(record_drawn_text, tile_index, score):
    tiles, analysis = analyse_tiled_exam([tile_index])
    analysis = replace_scores(analysis, score, 0.0)
    [summary] = build_datasets(analysis, ResultKind.SUMMARY)
    assert summary.SourceImageSequence[0].ReferencedSOPInstanceUID == tiles[tile_index].SOPInstanceUID
    assert bool(count_mark_pixels(summary.pixel_array)) == (score == 0.9)
    text = record_drawn_text(analysis, ResultKind.SUMMARY)
    assert re.findall(r"(\S+) #\d of (\d)", text) == [("L-CC", "3")]
    assert "L-CC has 3 images. All were analysed" in text and "not shown" not in text


def test_summary_lists_marks_on_tiles_that_it_does_not_show(record_drawn_text):
    text = record_drawn_text(analyse_tiled_exam(range(3))[1], ResultKind.SUMMARY)
    assert re.findall(r"Mark (\d):", text) == ["1"] and "On images not shown: mark 2, 3" in text


def test_summary_distinguishes_unusable_view_from_unreceived_view(record_drawn_text):
    text = record_drawn_text(analyse_partial_exam(), ResultKind.SUMMARY)
    for expected in "Not usable L-CC", "Never received L-MLO", "For Processing", "one-image model":
        assert expected in text


def test_summary_shrinks_notes_when_there_are_many(analysis):
    notes = tuple(f"Note {index} " + "is long " * 40 for index in range(30))
    [summary] = build_datasets(replace(analysis, model_notes=notes), ResultKind.SUMMARY)
    assert summary.Rows <= 1260 and count_mark_pixels(summary.pixel_array)


def test_summary_gives_reason_when_not_analysed(record_drawn_text):
    text = record_drawn_text(analyse_refused_exam(), ResultKind.SUMMARY)
    assert "NOT ANALYSED This does not mean that the study is normal." in text
    assert "Reason Breast implants" in text


def test_wrapped_text_fits_width_and_keeps_all_characters():
    text = "Grüße " + "x" * 90 + " 3328 × 2560"
    lines = drawing._wrap_text(to_ascii(text), 200, 20)
    assert "".join(lines).replace(" ", "") == "Gru?e" + "x" * 90 + "3328x2560"
    assert max(map(drawing._load_font(20).getlength, lines)) <= 200
