"""Tests for reading PNG, JPEG and PGM files and arrays, and for the device setting `enlarge`."""

import struct
import unicodedata
import zlib
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image

from dicom_ai import DicomAiError, wrap_array
from dicom_ai.mammogram import header_scan
from dicom_ai.mammogram.find import UNGROUPED_IMAGE_NOTE, find_studies, group_datasets
from dicom_ai.mammogram.read import StudyReader, read_exam
from dicom_ai.mammogram.summary import get_header_columns
from dicom_ai.mammogram.wrapping import DETECTED_POLARITY_NOTE
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.models.manifest import compute_model_hash
from dicom_ai.settings.reading import ReadingSettings
from tests.mammogram.images import INPUT_SPEC, make_breast, make_image, read_image, save_dataset

PIXELS_12_BIT = make_breast().astype(np.uint16)
PIXELS_8_BIT = (PIXELS_12_BIT // 16).astype(np.uint8)
ENLARGE = [{"model": "raster", "enlarge": True}]


def save_png(path, pixels=PIXELS_12_BIT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def find_listed_studies(directory, *lines):
    (directory / "table.csv").write_text("\n".join(lines), encoding="utf-8")
    return find_studies([directory], directory / "table.csv")


def read_listed_exams(directory, *lines):
    return [read_exam(study, INPUT_SPEC, ReadingSettings()) for study in find_listed_studies(directory, *lines)]


def read_single_exam(directory):
    (exam,) = read_listed_exams(directory, "patient_id,image_id,view", "P1,1,L-CC")
    return exam


def get_file_names(studies):
    return [[file.name for file in study.files] for study in studies]


def stack_channels(pixels, colour_count, *, alpha=False):
    return np.dstack([pixels] * colour_count + [np.full_like(pixels, np.iinfo(pixels.dtype).max)] * alpha)


# File formats


@pytest.mark.parametrize("pixels", [PIXELS_8_BIT, PIXELS_12_BIT, PIXELS_12_BIT * 16], ids=["8", "12", "16"])
@pytest.mark.parametrize(("colour_count", "alpha"), [(1, False), (1, True), (3, False), (3, True)])
def test_png_gives_same_input_as_dicom(pixels, colour_count, alpha, tmp_path):
    save_png(tmp_path / "1.PNG", stack_channels(pixels, colour_count, alpha=alpha))
    expected = read_image(make_image(stored=pixels, bits=int(pixels.max()).bit_length()))
    (image,) = read_single_exam(tmp_path).images
    assert np.array_equal(image.pixels, expected.pixels)
    assert np.array_equal(image.display, expected.display)
    assert image.path == tmp_path / "1.PNG"


def test_palette_is_applied(tmp_path):
    grey_by_index = np.random.default_rng(0).permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(grey_by_index).astype(np.uint8)[PIXELS_8_BIT])
    image.putpalette(grey_by_index.repeat(3).tobytes())
    image.save(tmp_path / "1.png")
    assert np.array_equal(read_single_exam(tmp_path).images[0].pixels, PIXELS_8_BIT)


def test_transparent_pixels_are_air(tmp_path):
    is_air = PIXELS_8_BIT == 0
    save_png(tmp_path / "1.png", np.dstack([np.where(is_air, 255, PIXELS_8_BIT), 255 * ~is_air]).astype(np.uint8))
    assert np.array_equal(read_single_exam(tmp_path).images[0].pixels, PIXELS_8_BIT)


@pytest.mark.parametrize("pixels", [PIXELS_8_BIT, PIXELS_12_BIT * 16], ids=["8", "16"])
def test_pgm_is_read(pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "1.pgm")
    assert np.array_equal(read_single_exam(tmp_path).images[0].pixels, pixels)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpeg_is_read_with_lossy_note(mode, tmp_path):
    Image.fromarray(PIXELS_8_BIT).convert(mode).save(tmp_path / "1.JPEG", quality=95)
    exam = read_single_exam(tmp_path)
    assert np.corrcoef(exam.images[0].pixels.ravel(), PIXELS_8_BIT.ravel())[0, 1] > 0.99
    assert any("compressed with loss" in note for note in exam.notes)


@pytest.mark.parametrize("name", ["1.png", "1.jpg"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, 3), (0, 0)])
def test_exif_orientation_is_applied(name, orientation, quarter_turns, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.rot90(PIXELS_8_BIT, quarter_turns)).save(tmp_path / name, exif=exif, quality=95)
    (image,) = read_single_exam(tmp_path).images
    assert image.placement.stored_shape == PIXELS_8_BIT.shape
    assert np.corrcoef(image.pixels.ravel(), PIXELS_8_BIT.ravel())[0, 1] > 0.99


def test_colour_map_is_excluded_but_coloured_label_is_not(tmp_path):
    save_png(tmp_path / "1.png", np.dstack([PIXELS_8_BIT, PIXELS_8_BIT // 2, PIXELS_8_BIT // 4]))
    assert read_single_exam(tmp_path).refusal == "no usable image (not a greyscale image)"
    labelled = stack_channels(PIXELS_8_BIT, 3)
    labelled[5:15, -25:-5] = (255, 255, 0)
    save_png(tmp_path / "1.png", labelled)
    assert len(read_single_exam(tmp_path).images) == 1


@pytest.mark.parametrize("name", ["1.png", "1.jpg", "1.pgm"])
@pytest.mark.parametrize(("retained_fraction", "reason"), [(0, "not a readable PNG"), (0.6, "corrupt or truncated")])
def test_truncated_file_is_excluded_under_its_patient(name, retained_fraction, reason, tmp_path):
    Image.fromarray(PIXELS_8_BIT).save(tmp_path / name)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * retained_fraction)])
    exam = read_single_exam(tmp_path)
    assert reason in exam.missing_views["L-CC"]
    assert exam.header.PatientID == "P1"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side_length", [10_001, 100_000])
def test_oversized_png_is_excluded_by_its_header(side_length, tmp_path):
    content = bytearray(imagecodecs.png_encode(PIXELS_8_BIT))
    content[16:24] = struct.pack(">II", side_length, side_length)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "1.png").write_bytes(content)
    assert "10,000" in read_single_exam(tmp_path).refusal


@pytest.mark.parametrize(("limit", "value"), [("MAX_IMAGES", 1), ("MAX_PIXELS", PIXELS_8_BIT.size)])
def test_oversized_study_is_refused_without_decoding(limit, value, monkeypatch, tmp_path):
    save_png(tmp_path / "1.png")
    save_png(tmp_path / "2.png")
    monkeypatch.setattr(header_scan, limit, value)
    monkeypatch.setattr(header_scan, "wrap_file", lambda *_: pytest.fail("a file was decoded"))
    (exam,) = read_listed_exams(tmp_path, "patient_id,file,view", "P1,1,LCC", "P1,2,RCC")
    assert header_scan.STUDY_TOO_LARGE in exam.refusal


# The images table


def test_polarity_and_pixel_spacing_come_from_table(tmp_path):
    for name in "123":
        save_png(tmp_path / f"{name}.png", 4095 - PIXELS_12_BIT)
    inverted, contradicted, coarse = read_listed_exams(
        tmp_path,
        "patient_id;file;view;polarity;PixelSpacing",
        "A;1;LCC;MONOCHROME1;0,8",
        "B;2;LCC;MONOCHROME2;",
        "C;3;LCC;inverted;[2.5, 2.5]",
    )
    assert np.array_equal(inverted.images[0].pixels, PIXELS_12_BIT)
    assert inverted.images[0].pitch_mm == (0.8, 0.8)
    assert "the air shows brighter" in contradicted.refusal
    assert "too coarse: pixels of 2.5 mm" in coarse.refusal
    assert "enlarge" in coarse.refusal


@pytest.mark.parametrize("inverted", [False, True])
@pytest.mark.parametrize("border_width", [0, 12])
def test_pixels_decide_polarity_if_table_omits_it(inverted, border_width, tmp_path):
    pixels = PIXELS_12_BIT.copy()
    pixels[:border_width] = 4095  # unexposed film is white in a positive
    save_png(tmp_path / "1.png", 4095 - pixels if inverted else pixels)
    (image,) = read_single_exam(tmp_path).images
    assert np.array_equal(image.pixels[20:], PIXELS_12_BIT[20:])
    assert (DETECTED_POLARITY_NOTE in image.notes) == inverted


def test_positive_with_white_corners_is_not_inverted():
    pixels = PIXELS_12_BIT.copy()
    for rows in (slice(None, 40), slice(-40, None)):  # a label or unexposed film, which fades into the air
        pixels[rows] = np.maximum(pixels[rows], np.interp(np.arange(200), [30, 80, 120, 170], [4095, 0, 0, 4095]))
    assert wrap_array(pixels, "L-CC", "P1").PhotometricInterpretation == "MONOCHROME2"


@pytest.mark.parametrize(
    ("column", "cell"), [("pixel_spacing", "70"), ("pixel_spacing", "0.1 cm"), ("polarity", "RGB"), ("study_date", "x")]
)
def test_invalid_raster_column_raises_only_for_raster_files(column, cell, tmp_path):
    lines = f"file,view,{column}", f"1,LCC,{cell}"
    save_png(tmp_path / "1.png")
    with pytest.raises(DicomAiError, match=f"row 2: {column} '{cell}' is not a"):
        find_listed_studies(tmp_path, *lines)
    save_dataset(make_image(), tmp_path / "1.dcm")
    assert get_file_names(find_listed_studies(tmp_path, *lines)) == [["1.dcm"]]


def test_previews_and_unlisted_files_are_skipped(tmp_path):
    save_dataset(make_image(), tmp_path / "1.dcm")
    for name in ("1.png", "2.png", "summary.png"):
        save_png(tmp_path / name)
    assert get_file_names(find_studies([tmp_path])) == [["1.dcm"]]
    studies = find_listed_studies(tmp_path, "patient_id,file,view", "P1,1,LCC", "P2,2,LCC")
    assert get_file_names(studies) == [["1.dcm"], ["2.png"]]
    # Existing cohorts have hashed this text into the paths of their prepared files.
    assert repr(studies[0].rows[0]).endswith("study_id='', age_years=None, implant=False)")


def test_error_without_table_names_images_option(tmp_path):
    save_png(tmp_path / "1.png")
    with pytest.raises(DicomAiError, match="list them in an `images` table"):
        find_studies([tmp_path])


@pytest.mark.parametrize("name", ["101.png", "10/101.jpg", "10_101.png", f"0/10_101_png.rf.{'0f' * 16}.jpg"])
def test_rsna_table_matches_exported_names(name, tmp_path):
    save_png(tmp_path / name)
    lines = "patient_id,image_id,laterality,view,age", "10,101,R,MLO,61", "0,102,L,CC,50"
    (exam,) = read_listed_exams(tmp_path, *lines)
    assert (exam.header.PatientID, exam.header.PatientAge, exam.images[0].view) == ("10", "061Y", "R-MLO")


@pytest.mark.parametrize(("file_form", "table_form"), [("NFD", "NFC"), ("NFC", "NFD")])
@pytest.mark.parametrize("cell", ["Zoë_1.png", "1"])
def test_file_name_matches_in_either_unicode_form(cell, file_form, table_form, tmp_path):
    save_png(tmp_path / unicodedata.normalize(file_form, "Zoë_1.png"))
    row = unicodedata.normalize(table_form, f"Zoë,{cell},LCC")
    (study,) = find_listed_studies(tmp_path, "patient_id,file,view", row)
    assert len(study.files) == 1


def test_directory_with_other_patients_id_is_an_error_unless_table_names_it(tmp_path):
    save_png(tmp_path / "1" / "a.png")
    with pytest.raises(DicomAiError, match=r"row 2 matches .* another patient's id"):
        find_listed_studies(tmp_path, "patient_id,file,view", "2,a.png,LCC", "1,b.png,LCC")
    (study,) = find_listed_studies(tmp_path, "patient_id,file,view", "2,1/a.png,LCC", "1,1/b.png,LCC")
    assert study.patient_id == "2"


def test_row_that_matches_image_and_mask_is_an_error(tmp_path):
    save_png(tmp_path / "images" / "1.png")
    save_png(tmp_path / "masks" / "1.png")
    with pytest.raises(DicomAiError, match="row 2 matches both"):
        read_single_exam(tmp_path)


@pytest.mark.parametrize(
    ("column_names", "cells", "expected"),
    [
        ("patient_id", ["A", "A", "B"], [["1.png", "2.png"], ["3.png"]]),
        ("patient_id", ["A", "", ""], [["1.png"], ["2.png"], ["3.png"]]),
        ("patient_id,exam_id", ["A,1", "A,2", "B,1"], [["1.png"], ["2.png"], ["3.png"]]),
        ("patient_id,study_date", ["A,2020-01-02", "A,2022-01-02", "A,2022-01-02"], [["1.png"], ["2.png", "3.png"]]),
        ("study_id", ["x", "x", "y"], [["1.png", "2.png"], ["3.png"]]),
    ],
)
def test_files_are_grouped_by_patient_exam_and_date(column_names, cells, expected, tmp_path):
    for name in "123":
        save_png(tmp_path / f"{name}.png")
    rows = [f"{name},LCC,{cell}" for name, cell in zip("123", cells, strict=True)]
    assert get_file_names(find_listed_studies(tmp_path, f"file,view,{column_names}", *rows)) == expected


def test_files_without_ids_are_separate_studies_with_note(tmp_path):
    for name in ("a/1.png", "a/2.png", "b/1.png"):
        save_png(tmp_path / name)
    exams = read_listed_exams(tmp_path, "file,view", "a/1,LCC", "a/2,RCC", "b/1,LMLO")
    assert [get_header_columns(exam)["accession_number"] for exam in exams] == ["1.png", "2.png", "1.png"]
    assert all(UNGROUPED_IMAGE_NOTE in exam.notes for exam in exams)


def test_file_name_is_absent_from_dicom_identity_and_reasons(tmp_path):
    save_png(tmp_path / "Doe_1.png")
    (tmp_path / "Doe_2.png").write_bytes(b"truncated")
    readers = list(map(StudyReader, find_listed_studies(tmp_path, "file,view", "Doe_1,LCC", "Doe_2,LCC")))
    exams = [reader.read_exam(INPUT_SPEC, ReadingSettings()) for reader in readers]
    (dataset,) = readers[0].get_wrapped_datasets()
    assert "Doe" not in f"{dataset} {[(exam.header.AccessionNumber, exam.refusal, exam.notes) for exam in exams]}"
    assert [get_header_columns(exam)["accession_number"] for exam in exams] == ["Doe_1.png", "Doe_2.png"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("exam_id", "is_valid"), [("E" * 16, True), ("É1", True), ("E" * 17, False), ("É" * 9, False), ("2024\\1", False)]
)
def test_exam_id_is_accession_number_only_if_valid_but_is_always_in_score_table(exam_id, is_valid, tmp_path):
    save_png(tmp_path / "1.png")
    (png_study,) = find_listed_studies(tmp_path, "file,patient_id,exam_id,view", f"1,P1,{exam_id},LCC")
    dataset = wrap_array(PIXELS_12_BIT, "L-CC", "P1", study_id=exam_id)
    (dicom_study,) = find_studies([save_dataset(dataset, tmp_path / "image.dcm")])
    for study in (png_study, dicom_study, *group_datasets([dataset])):
        exam = read_exam(study, INPUT_SPEC, ReadingSettings())
        assert exam.header.AccessionNumber == (exam_id if is_valid else "")
        assert study.accession_number == get_header_columns(exam)["accession_number"] == exam_id


def test_nonstandard_view_is_excluded(tmp_path):
    save_png(tmp_path / "1.png")
    (exam,) = read_listed_exams(tmp_path, "patient_id,file,side,view", "P1,1,L,AT")
    assert exam.refusal == "no usable image (not a standard view: AT)"


def test_uids_depend_on_ids_and_pixels_but_not_on_directory(tmp_path):
    def get_uids(directory, patient_id, pixels):
        save_png(tmp_path / directory / "1.png", pixels)
        (study,) = find_listed_studies(tmp_path / directory, "patient_id,file,view", f"{patient_id},1,LCC")
        (dataset,) = StudyReader(study).get_wrapped_datasets()
        assert dataset.StudyInstanceUID == study.study_instance_uid
        return {dataset.StudyInstanceUID, dataset.SeriesInstanceUID, dataset.SOPInstanceUID}

    uids, wrapped_array = get_uids("a", "P1", PIXELS_12_BIT), wrap_array(PIXELS_12_BIT, "L-CC", "P1")
    assert uids == get_uids("b", "P1", PIXELS_12_BIT)
    assert uids.isdisjoint(get_uids("c", "P2", PIXELS_12_BIT))
    assert uids & get_uids("d", "P1", PIXELS_8_BIT) == {wrapped_array.StudyInstanceUID}
    assert wrapped_array.SOPInstanceUID in uids


# Arrays


@pytest.mark.parametrize(
    "pixels", [make_breast(), PIXELS_12_BIT.astype(np.float32), PIXELS_12_BIT / 65535, PIXELS_12_BIT.astype(">u2")]
)
def test_array_of_any_numeric_dtype_is_read(pixels):
    assert np.array_equal(read_image(wrap_array(pixels, "L-CC", 7)).pixels, PIXELS_12_BIT)


def test_arrays_are_grouped_by_patient_and_study():
    ids = [("A", 1), ("A", "1"), ("A", 2), ("B", 1)]
    datasets = [wrap_array(PIXELS_8_BIT, "L-CC", patient_id, study_id=study_id) for patient_id, study_id in ids]
    assert [len(study.datasets) for study in group_datasets(datasets)] == [2, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"view": "CC"}, "`view` must be"),
        ({"patient_id": float("nan")}, "`patient_id` is empty"),
        ({"pixel_spacing_mm": 70}, "`pixel_spacing_mm` 70 is not"),
        ({"polarity": "dark"}, "`polarity` 'dark' is not"),
        ({"pixels": PIXELS_12_BIT[None]}, r"the shape is \(1, 260, 200\)"),
        ({"pixels": PIXELS_12_BIT / 1000 - 1}, "range from -1 to"),
        ({"pixels": np.full((64, 64), np.nan)}, "range from nan"),
        ({"pixels": PIXELS_12_BIT > 0}, "dtype bool"),
    ],
)
def test_invalid_array_argument_raises(arguments, message):
    with pytest.raises(DicomAiError, match=message):
        wrap_array(**{"pixels": PIXELS_12_BIT, "view": "L-CC", "patient_id": "P1"} | arguments)


# Enlargement

FINE_INPUT_SPEC = replace(
    INPUT_SPEC, max_rows=800, working_rows=650, min_rows=400, coarsest_pitch_mm=0.7, trained_pitch_mm=(0.3, 0.5)
)


@pytest.mark.parametrize(
    ("pixel_spacing_mm", "expected_shape"),
    [
        (0.8, (520, 400)),
        (0.6, (390, 300)),  # usable without enlargement, but coarser than the training data
        ((0.8, 0.6), (520, 300)),
        (1.6, (650, 500)),  # over max_rows at the model's spacing
        (None, (650, 500)),
        (0.07, (650, 500)),  # the spacing before the image was downscaled
    ],
)
def test_enlarge_resamples_to_model_spacing_with_note(pixel_spacing_mm, expected_shape):
    dataset = wrap_array(PIXELS_12_BIT, "L-CC", "P1", pixel_spacing_mm=pixel_spacing_mm)
    image = read_image(dataset, input_spec=FINE_INPUT_SPEC, devices=ENLARGE)
    assert image.pixels.shape == expected_shape
    assert f"enlarged to {expected_shape[0]} × {expected_shape[1]}" in image.presentation
    assert "shrunk" not in image.presentation
    assert sum("enlarged" in note or "model saw" in note for note in image.notes) == 1
    assert np.allclose(image.placement.to_stored(np.array([expected_shape])), [PIXELS_12_BIT.shape])


def test_enlarge_applies_to_transposed_dicom_image():
    dataset = make_image(stored=PIXELS_12_BIT.T, PatientOrientation=["R", "A"], ImagerPixelSpacing=[0.6, 0.8])
    image = read_image(dataset, input_spec=FINE_INPUT_SPEC, devices=[{"manufacturer": "sample", "enlarge": True}])
    assert image.pixels.shape == (520, 300)


def test_enlarge_leaves_fine_image_unchanged():
    dataset = wrap_array(PIXELS_12_BIT, "L-CC", "P1", pixel_spacing_mm=0.5)
    image = read_image(dataset, input_spec=FINE_INPUT_SPEC, devices=ENLARGE)
    assert np.array_equal(image.pixels, PIXELS_12_BIT)
    assert not any("enlarged" in note for note in image.notes)


def test_enlargement_beyond_size_limit_is_excluded():
    (study,) = group_datasets([wrap_array(PIXELS_12_BIT, "L-CC", "P1", pixel_spacing_mm=5)])
    assert "check the pixel spacing" in read_exam(study, NYU_INPUT_NEEDS, ReadingSettings(devices=ENLARGE)).refusal


def test_enlarge_changes_model_hash_only_when_set():
    def get_hash(input_spec=NYU_INPUT_NEEDS, **device):
        return compute_model_hash("0", input_spec, ReadingSettings(devices=[{"model": "raster", **device}]))

    hash_before_setting_existed = "f0cac4e0ac6b192b6d9b65c5170ba0c2bfc9342be110e6fcc6688d079e124f35"
    assert get_hash(enlarge=True) != get_hash(enlarge=False) == hash_before_setting_existed
    other_spec = replace(NYU_INPUT_NEEDS, trained_pitch_mm=(0.05, 0.07))
    assert get_hash(other_spec, enlarge=True) != get_hash(enlarge=True)
    assert get_hash(other_spec) == hash_before_setting_existed
