"""View selection in studies that contain corrections, repeated views and rejection notes."""

import copy
import random

import numpy as np
import pytest
from pydicom import uid

from dicom_ai.mammogram import view_selection
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.headers.eligibility import read_rejection
from dicom_ai.mammogram.pixels.decoding import hash_pixels
from dicom_ai.mammogram.read import read_exam
from dicom_ai.settings.reading import ReadingSettings
from tests.mammogram.images import (
    INPUT_SPEC,
    make_breast,
    make_dataset,
    make_four_views,
    make_image,
    make_rejection_note,
    read_sources,
    save_dataset,
)

pytestmark = pytest.mark.filterwarnings("ignore:Invalid value for VR")


def copy_with_changes(dataset, **attributes):
    """Return a copy of `dataset` with `attributes` and a new UID, as an archive makes for a correction."""
    dataset = copy.deepcopy(dataset)
    dataset.update({"SOPInstanceUID": uid.generate_uid()} | attributes)
    return dataset


def set_acquisition_times(datasets, minutes, day="20260105"):
    """Set the acquisition times of `datasets` to `minutes` after 09:00 on `day`, and return them."""
    for dataset, minute in zip(datasets, minutes, strict=True):
        dataset.AcquisitionDate, dataset.AcquisitionTime = day, f"{9 + minute // 60:02}{minute % 60:02}00"
    return datasets


def get_uids(datasets):
    return {dataset.SOPInstanceUID for dataset in datasets}


def get_used_uids(exam):
    return get_uids(image.header for image in exam.images)


def get_superseded_uids(exam):
    return get_uids(entry.header for entry in exam.left_out if entry.superseded)


def read_batches(directory, *batches):
    """Return the exam of a study whose `batches` arrived in separate rounds."""
    indexed_datasets = [(index, dataset) for index, batch in enumerate(batches) for dataset in batch]
    files = [save_dataset(dataset, directory / dataset.SOPInstanceUID) for _, dataset in indexed_datasets]
    return read_exam(build_study(files, [index for index, _ in indexed_datasets]), INPUT_SPEC, ReadingSettings())


def make_modification_record(modified_at, **old_values):
    return [
        make_dataset(AttributeModificationDateTime=modified_at, ModifiedAttributesSequence=[make_dataset(**old_values)])
    ]


@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"PixelData": make_breast()[:, ::-1].astype("<u2").tobytes()},
        {"PixelData": make_breast()[::-1, ::-1].astype("<u2").tobytes()},
        {"PixelData": (make_breast() // 16 * 16).astype("<u2").tobytes(), "LossyImageCompression": "01"},
    ],
    ids=["same", "mirrored", "rotated", "lossy"],
)
@pytest.mark.parametrize("label", [{"ImageLaterality": "R"}, {"ViewPosition": "MLO"}])
def test_duplicates_with_conflicting_labels_are_excluded_when_neither_is_newer(label, stored):
    views = make_four_views()
    exam = read_sources(*views, copy_with_changes(views[0], **label, **stored))
    assert get_used_uids(exam) == get_uids(views[1:])
    assert exam.missing_views == {"L-CC": view_selection.AMBIGUOUS_LABEL}


def test_lossy_or_blank_exposures_are_not_duplicates():
    assert read_sources(*make_four_views(LossyImageCompression="01")).complete
    blank = read_sources(*(make_image(view, np.zeros((260, 200))) for view in ("L-CC", "R-CC")))
    assert view_selection.AMBIGUOUS_LABEL not in blank.missing_views.values()


def make_creation_timestamp(time):
    return {"InstanceCreationDate": "20260105", "InstanceCreationTime": time}


@pytest.mark.parametrize(
    ("old", "new", "is_known"),
    [
        ({}, {"SourceImageSequence": [make_dataset(ReferencedSOPInstanceUID="2.25.77")]}, True),
        ({}, {"OriginalAttributesSequence": make_modification_record("", SOPInstanceUID="2.25.77")}, True),
        (
            {},
            {"OriginalAttributesSequence": make_modification_record("20260106101500+0100", ImageLaterality="R")},
            True,
        ),
        (make_creation_timestamp("0901"), make_creation_timestamp("09:20:00.5"), True),
        ({}, {"OriginalAttributesSequence": make_modification_record("20260106101500", AccessionNumber="A")}, False),
        (make_creation_timestamp("090100"), make_creation_timestamp("090102"), False),
        ({}, make_creation_timestamp("0920"), False),
    ],
)
def test_newer_label_is_determined_from_headers(old, new, is_known):
    corrected, *rest = make_four_views()
    wrong = copy_with_changes(corrected, ImageLaterality="R", SOPInstanceUID="2.25.77", **old)
    corrected.update(new)
    exam = read_sources(wrong, corrected, *rest)
    assert get_used_uids(exam) == get_uids(rest + [corrected] * is_known)
    assert get_superseded_uids(exam) == get_uids([wrong] * is_known)


def test_arrival_order_determines_newer_label_only_when_headers_do_not(tmp_path):
    correct = make_four_views()
    swapped = [copy_with_changes(view, ImageLaterality="R" if view.ImageLaterality == "L" else "L") for view in correct]
    assert get_used_uids(read_batches(tmp_path, swapped, correct)) == get_uids(correct)
    assert not read_batches(tmp_path, swapped + correct).images
    for new, old in zip(correct, swapped, strict=True):
        new.SourceImageSequence = [make_dataset(ReferencedSOPInstanceUID=old.SOPInstanceUID)]
    assert get_used_uids(read_batches(tmp_path, correct, swapped)) == get_uids(correct)


@pytest.mark.parametrize("identity", [{"PatientID": "P2"}, {"PatientName": "Phantom^02"}])
def test_corrected_patient_is_accepted_when_every_view_is_resent(identity, tmp_path):
    old = make_four_views(PatientName="Phantom^01")
    raw = make_image(PresentationIntentType="FOR PROCESSING")
    new = [copy_with_changes(view, **identity) for view in old]
    exam = read_batches(tmp_path, [*old, raw], new)
    assert get_used_uids(exam) == get_uids(new)
    assert exam.header.SOPInstanceUID in get_uids(new)
    assert get_superseded_uids(exam) == get_uids(old + [raw] * ("PatientID" in identity))
    for ambiguous in (read_batches(tmp_path, old, new[:3]), read_batches(tmp_path, old + new)):
        assert (ambiguous.refusal, ambiguous.header) == (view_selection.MULTIPLE_PATIENTS, None)


def test_new_patient_id_with_different_pixels_refuses_exam(tmp_path):
    exam = read_batches(
        tmp_path,
        set_acquisition_times(make_four_views(), range(4)),
        set_acquisition_times(make_four_views(1, PatientID="P2"), range(20, 24)),
    )
    assert exam.refusal == view_selection.MULTIPLE_PATIENTS


@pytest.mark.parametrize(
    ("first", "second", "expected_sets", "note"),
    [
        ([0, 1, 2, 3], [10, 11, 12, 13], "second", view_selection.LATEST_SET_NOTE),
        ([0, 1, 2, 3], [20, 21, 30, 31], "second", view_selection.LATEST_SET_NOTE),
        ([0, 1], [10, 11, 12, 13], "second", view_selection.LATEST_SET_NOTE),
        ([0, 2, 4, 6], [1, 3, 5, 7], "both", None),
        ([0, 1, 2, 3], [4], "both", None),
        ([0, 1, 2, 3], [4, 5, 6, 7], "both", view_selection.AMBIGUOUS_SETS_NOTE),
        ([0, 1, 2, 3], [0, 1, 2, 3], "both", view_selection.AMBIGUOUS_SETS_NOTE),
        ([0, 1, 2, 3], [30, 31], "both", view_selection.MULTIPLE_SESSIONS_NOTE),
        ([0, 1, 10, 11], [20, 21], "both", view_selection.MULTIPLE_SESSIONS_NOTE),
    ],
)
def test_acquisition_times_distinguish_sets_from_tiles(first, second, expected_sets, note):
    first, second = (
        set_acquisition_times(make_four_views()[: len(first)], first),
        set_acquisition_times(make_four_views(1)[: len(second)], second),
    )
    exam = read_sources(*second, *first)
    assert get_used_uids(exam) == get_uids(second if expected_sets == "second" else first + second)
    assert exam.study_notes == ((note,) if note else ())


@pytest.mark.parametrize(
    ("first", "second", "is_replaced"),
    [
        ({"AcquisitionDateTime": "20260105235000"}, {"AcquisitionDateTime": "20260106001000.5+0100"}, True),
        ({"ContentTime": "09:00:00"}, {"ContentTime": "0930"}, True),
        ({"StudyDate": "20260105"}, {"StudyDate": "2026.01.09", "StudyTime": "08"}, True),
        ({"StudyDate": "20260105", "StudyTime": "0900"}, {"StudyDate": "20260105", "SeriesTime": "0930"}, True),
        ({"StudyDate": "20260105"}, {"StudyDate": "20260105", "AcquisitionTime": "0930"}, False),
        ({}, {"AcquisitionDate": "20260105"}, False),
        ({"StationName": "A"}, {"StationName": "B"}, False),
    ],
)
def test_session_detection_falls_back_to_any_available_timestamp(first, second, is_replaced):
    exam = read_sources(*make_four_views(**first), *(later := make_four_views(1, **second)))
    assert (get_used_uids(exam) == get_uids(later)) == is_replaced
    assert exam.study_notes == (view_selection.LATEST_SET_NOTE if is_replaced else view_selection.AMBIGUOUS_SETS_NOTE,)


def test_marked_tiles_are_all_used_despite_time_gap():
    exam = read_sources(
        *set_acquisition_times(make_four_views(), range(4)),
        *set_acquisition_times(make_four_views(1, PartialView="YES"), range(10, 14)),
    )
    assert len(exam.images) == 8


def test_earlier_set_does_not_replace_corrupt_view_of_later_set():
    later = set_acquisition_times(make_four_views(1), range(20, 24))
    later[0].PixelData = bytes(100)
    exam = read_sources(*set_acquisition_times(make_four_views(), range(4)), *later)
    assert get_used_uids(exam) == get_uids(later[1:])
    assert "truncated" in exam.missing_views["L-CC"]


def test_exam_is_refused_when_sets_arrive_out_of_acquisition_order(tmp_path):
    earlier, later = (
        set_acquisition_times(make_four_views(), range(4)),
        set_acquisition_times(make_four_views(1), range(20, 24)),
    )
    assert (
        get_used_uids(read_batches(tmp_path, earlier, later))
        == get_used_uids(read_batches(tmp_path, later + earlier))
        == get_uids(later)
    )
    assert read_batches(tmp_path, later, earlier).refusal == view_selection.SETS_OUT_OF_ORDER
    assert get_used_uids(read_batches(tmp_path, later, earlier, [make_rejection_note(*later)])) == get_uids(earlier)


def make_left_cc(pixels, minute=0, **attributes):
    return set_acquisition_times([make_image("L-CC", pixels, **attributes)], [minute])[0]


WHOLE_BREAST = make_breast(seed=9)
POSTERIOR_TILE = make_breast(columns=400, seed=9)[:, :200]  # truncated before the nipple
SYNTHETIC = {"ImageType": ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"], "StationName": "TOMO"}
SYNTHETIC_DEVICES = [{"station": "tomo", "synthetic_2d": True}]
UNUSABLE_OR_PARTIAL_IMAGES = {
    "marked tile": (WHOLE_BREAST, {"PartialView": "YES"}),
    "posterior tile": (POSTERIOR_TILE, {}),
    "anterior tile": (np.pad(WHOLE_BREAST[:, 40:], ((0, 0), (0, 40))), {}),
    "inferior tile": (make_breast(rows=520, seed=9)[260:], {"PartialView": "NO"}),
    "blank": (np.zeros((260, 200)), {}),
    "corrupt": (WHOLE_BREAST, {"PixelData": bytes(100)}),
    "too coarse": (WHOLE_BREAST, {"ImagerPixelSpacing": [3, 3]}),
}


@pytest.mark.parametrize(
    ("pixels", "attributes"),
    [(WHOLE_BREAST, {}), (make_breast(130, 100, seed=9), {"ImagerPixelSpacing": [1.6, 1.6]})],
    ids=["same unit", "larger pixels"],
)
def test_whole_view_from_later_visit_supersedes_earlier_view(pixels, attributes):
    views, repeat = set_acquisition_times(make_four_views(), range(4)), make_left_cc(pixels, 300, **attributes)
    exam = read_sources(repeat, *views)
    assert (get_used_uids(exam), get_superseded_uids(exam)) == (get_uids([repeat, *views[1:]]), get_uids(views[:1]))


@pytest.mark.parametrize("case", [*UNUSABLE_OR_PARTIAL_IMAGES, "synthetic"])
def test_later_image_replaces_nothing_when_it_cannot_stand_in(case):
    pixels, attributes = UNUSABLE_OR_PARTIAL_IMAGES.get(case, (WHOLE_BREAST, SYNTHETIC))
    views = set_acquisition_times(make_four_views(), range(4))
    exam = read_sources(make_left_cc(pixels, 300, **attributes), *views, devices=SYNTHETIC_DEVICES)
    assert get_used_uids(exam) >= get_uids(views)
    assert (len(exam.images), get_superseded_uids(exam)) == (4 + ("tile" in case), set())


@pytest.mark.parametrize("case", UNUSABLE_OR_PARTIAL_IMAGES)
def test_true_2d_image_does_not_replace_synthetic_image_when_it_cannot_stand_in(case):
    pixels, attributes = UNUSABLE_OR_PARTIAL_IMAGES[case]
    synthetic = make_left_cc(make_breast(), **SYNTHETIC)
    exam = read_sources(synthetic, make_left_cc(pixels, **attributes), devices=SYNTHETIC_DEVICES)
    assert synthetic.SOPInstanceUID in get_used_uids(exam)


@pytest.mark.parametrize("earlier_pixels", [[make_breast(seed=1), make_breast(seed=2)], [POSTERIOR_TILE]])
def test_later_image_does_not_replace_unmarked_tiles(earlier_pixels):
    images = [*map(make_left_cc, earlier_pixels), make_left_cc(make_breast(depth=0.95), 300)]
    assert get_used_uids(read_sources(*images)) == get_uids(images)


@pytest.mark.parametrize("delay_minutes", [10, 300])
@pytest.mark.parametrize("tiles_first", [False, True])
def test_set_of_unmarked_tiles_is_used_with_other_set(tiles_first, delay_minutes):
    tiles, views = make_four_views(1), make_four_views()
    for seed, tile in enumerate(tiles):
        set_working_pixels(tile, make_breast(columns=400, seed=seed)[:, :200])
    images = tiles + views if tiles_first else views + tiles
    exam = read_sources(*set_acquisition_times(images, [*range(4), *range(delay_minutes, delay_minutes + 4)]))
    assert (get_used_uids(exam), exam.study_notes) == (get_uids(images), (view_selection.MULTIPLE_SESSIONS_NOTE,))


def set_working_pixels(dataset, pixels):
    dataset.PixelData = pixels[:, :: 1 if dataset.ImageLaterality == "L" else -1].astype("<u2").tobytes()


@pytest.mark.parametrize("truncated_count", [1, 2, 3])
def test_anterior_tiles_do_not_replace_set_with_truncated_view(truncated_count):
    earlier, later = make_four_views(), make_four_views(1)
    for seed, image in enumerate(earlier[:truncated_count]):
        set_working_pixels(image, make_breast(columns=400, seed=seed)[:, :200])
    for seed, image in enumerate(later, 10):
        set_working_pixels(image, np.pad(make_breast(seed=seed)[:, 40:], ((0, 0), (0, 40))))
    exam = read_sources(*set_acquisition_times(earlier + later, [*range(4), *range(10, 14)]))
    assert get_used_uids(exam) == get_uids(earlier + later)


@pytest.mark.parametrize("set_index", [0, 1])
def test_axilla_of_small_breast_does_not_mix_two_sets(set_index):
    earlier, later = sets = make_four_views(), make_four_views(1)
    pixels = make_breast(depth=0.35, seed=9)
    pixels[:100, :60] = np.maximum(pixels[:100, :60], make_breast(520, 400, seed=10)[200:300, :60])
    set_working_pixels(sets[set_index][2], pixels)  # the axilla is almost as deep as the breast at the top edge
    exam = read_sources(*set_acquisition_times(earlier + later, [*range(4), *range(10, 14)]))
    assert get_used_uids(exam) == get_uids(later)


def test_later_set_replaces_earlier_set_only_when_it_covers_every_view():
    earlier = set_acquisition_times(make_four_views(), range(4))
    later = set_acquisition_times(make_four_views(1), range(20, 24))
    later[0].PartialView = "YES"
    assert get_used_uids(read_sources(*earlier, *later)) == get_uids(earlier + later)
    later.append(make_left_cc(WHOLE_BREAST, 24, PartialView="YES"))
    assert get_used_uids(read_sources(*earlier, *later)) == get_uids(later)


@pytest.mark.parametrize("pixel_data", [bytes(100), bytes(2 * 260 * 200)], ids=["corrupt", "blank"])
def test_later_set_without_usable_image_replaces_nothing(pixel_data):
    earlier = set_acquisition_times(make_four_views(), range(4))
    exam = read_sources(*earlier, *set_acquisition_times(make_four_views(PixelData=pixel_data), range(20, 24)))
    assert (get_used_uids(exam), exam.study_notes) == (get_uids(earlier), (view_selection.MULTIPLE_SESSIONS_NOTE,))


def test_tiles_with_same_uid_are_all_used():
    tiles = [make_left_cc(make_breast(seed=seed), SOPInstanceUID="2.25.7") for seed in range(2)]
    assert len(read_sources(*tiles).images) == 2


@pytest.mark.parametrize("arrival", ["together", "copy last", "original last"])
@pytest.mark.parametrize("timestamps", ["none", "acquisition", "Content", "InstanceCreation", "coercion"])
def test_image_copied_over_other_side_is_not_a_correction(timestamps, arrival, tmp_path):
    original, overwritten, *rest = views = make_four_views()
    overwritten.PixelData = original.PixelData
    for minute, image in enumerate(views):
        time = f"09{minute:02}00"
        if timestamps == "acquisition":
            image.AcquisitionDate = image.ContentDate = "20260105"
            image.AcquisitionTime = image.ContentTime = time
        elif timestamps == "coercion":
            image.OriginalAttributesSequence = make_modification_record(f"20260105{time}", PatientName="")
        elif timestamps != "none":
            image.update({f"{timestamps}Date": "20260105", f"{timestamps}Time": time})
    batches = {
        "together": [views],
        "copy last": [[original, *rest], [overwritten]],
        "original last": [[overwritten, *rest], [original]],
    }[arrival]
    exam = read_batches(tmp_path, *batches)
    assert exam.missing_views == dict.fromkeys(["L-CC", "R-CC"], view_selection.AMBIGUOUS_LABEL)


def test_both_views_copied_over_other_side_are_not_a_correction(tmp_path):
    views = set_acquisition_times(make_four_views(), range(4))
    views[1].PixelData, views[3].PixelData = views[0].PixelData, views[2].PixelData
    assert not read_batches(tmp_path, views[::2], views[1::2]).images


@pytest.mark.parametrize(
    ("view_indices", "moved_indices"),
    [([0, 1, 2, 3], [0, 1]), ([0, 1, 2], [0, 1, 2]), ([0, 2], [0, 2])],
    ids=["two views swapped", "partial exam swapped", "one breast moved"],
)
def test_unrecorded_side_correction_is_accepted_when_it_arrives_later(view_indices, moved_indices, tmp_path):
    views = set_acquisition_times(make_four_views(), range(4))
    copies = [copy_with_changes(views[index], ImageLaterality="RL"[index % 2]) for index in moved_indices]
    exam = read_batches(tmp_path, [views[index] for index in view_indices], copies)
    unchanged = [views[index] for index in view_indices if index not in moved_indices]
    assert get_used_uids(exam) == get_uids(copies + unchanged)


def test_recorded_side_correction_is_accepted_despite_acquisition_time_and_missing_view():
    wrong, _, *rest = set_acquisition_times(make_four_views(), range(4))
    record = make_modification_record("20260106101500", ImageLaterality="L")
    corrected = copy_with_changes(wrong, ImageLaterality="R", AcquisitionTime="0904", OriginalAttributesSequence=record)
    assert get_used_uids(read_sources(wrong, corrected, *rest)) == get_uids([corrected, *rest])


@pytest.mark.parametrize("seed", range(15))
def test_image_order_depends_only_on_time_partial_view_and_pixels(seed, tmp_path):
    rng = random.Random(seed)
    images, sort_keys = [], []
    for index in range(rng.randint(3, 8)):
        view, pixels = rng.choice(["L-CC", "L-MLO"]), make_breast(seed=100 * seed + index)
        time, partial = rng.choice(["0900", "0900", "0901", None]), rng.choice(["YES", "NO", None])
        images.append(make_image(view, pixels, AcquisitionTime=time, PartialView=partial))
        sort_keys.append((view, time or "2400", partial == "YES", hash_pixels(pixels)))
    for _ in range(3):  # `read_batches` names each file by its new random UID
        copies = [copy_with_changes(image, SOPInstanceUID=f"2.25.{rng.getrandbits(60)}") for image in images]
        exam = read_batches(tmp_path, rng.sample(copies, len(copies)))
        assert [image.digest for image in exam.images] == [digest for *_, digest in sorted(sort_keys)]


@pytest.mark.parametrize(
    ("title", "withdraws"), [("113001", 1), ("113037", 1), ("113038", 1), ("113039", 0), ("113000", 0)]
)
def test_rejection_note_withdraws_referenced_images(title, withdraws):
    views = make_four_views()
    exam = read_sources(make_rejection_note(views[0], title=title), *views)
    assert get_used_uids(exam) == get_uids(views[withdraws:])
    assert ["withdrawn by a rejection note" in reason for reason in exam.missing_views.values()] == [True] * withdraws


@pytest.mark.parametrize("absent", ["ContentSequence", "CurrentRequestedProcedureEvidenceSequence"])
def test_read_rejection_accepts_content_or_evidence_alone(absent):
    views = make_four_views()
    assert read_rejection(make_rejection_note(*views, **{absent: []})).instance_uids == get_uids(views)


def test_withdrawn_images_do_not_affect_exam():
    other_patient, views = make_four_views(1, PatientID="P2", BreastImplantPresent="YES"), make_four_views()
    exam = read_sources(*other_patient, make_rejection_note(*other_patient, title="113038"), *views)
    assert (get_used_uids(exam), exam.header.PatientID, exam.study_notes) == (get_uids(views), "P1", ())
    all_withdrawn = read_sources(*views, make_rejection_note(*views))
    assert "withdrawn by a rejection note (rejected for patient safety reasons)" in all_withdrawn.refusal
    assert all_withdrawn.header.PatientID == "P1"


def test_missing_views_distinguishes_absent_from_unusable():
    raw = make_image("R-CC", PresentationIntentType="FOR PROCESSING")
    exam = read_sources(
        make_image(), raw, make_image("L-MLO", PixelData=bytes(100)), make_image("L-MLO", PaddleDescription="SPOT")
    )
    causes = {view: reason and reason.split(":")[0] for view, reason in exam.missing_views.items()}
    assert causes == {"R-CC": "For Processing image", "L-MLO": "truncated pixel data", "R-MLO": None}


@pytest.mark.parametrize(
    ("patient", "expected_word"),
    [
        ({"PatientSex": "M"}, "male"),
        ({"PatientAge": "015Y"}, "child"),
        ({"PatientBirthDate": "20100101", "StudyDate": "20260105"}, "child"),
        ({"PatientSex": "F", "PatientAge": "018Y"}, None),
        ({"PatientSex": "O", "PatientAge": "000Y"}, None),
    ],
)
def test_male_or_child_patient_adds_note(patient, expected_word):
    assert [expected_word in note for note in read_sources(make_image(**patient)).study_notes] == (
        [True] if expected_word else []
    )


def test_synthetic_2d_is_allowed_per_device_and_true_2d_is_preferred():
    synthetic = make_four_views(ImageType=["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"], StationName="TOMO 1")
    true_2d = make_four_views(1)[:1]
    assert not read_sources(*synthetic, devices=[{"station": "tomo 2", "synthetic_2d": True}]).images
    exam = read_sources(*synthetic, *true_2d, devices=[{"station": "tomo 1", "synthetic_2d": True}])
    assert get_used_uids(exam) == get_uids(true_2d + synthetic[1:])
    assert any(note.startswith("R-CC, L-MLO, R-MLO: The image is synthetic 2D") for note in exam.notes)


@pytest.mark.parametrize("seed", range(25))
def test_selection_is_independent_of_file_order_and_uses_no_duplicates(seed):
    rng = random.Random(seed)
    objects = []
    for session_index in range(rng.randint(1, 3)):
        start, day = rng.choice([0, 4, 30, 400]), rng.choice(["20260105", "20260105", "20260112"])
        objects += rng.sample(
            set_acquisition_times(make_four_views(session_index), range(start, start + 4), day),
            rng.choice([1, 3, 4, 4]),
        )
    for original in rng.choices(objects, k=rng.randint(0, 3)):
        label = rng.choice([{}, {"ImageLaterality": "R"}, {"ViewPosition": "MLO"}, {"PaddleDescription": "SPOT"}])
        evidence = rng.choice(
            [{}, {"OriginalAttributesSequence": make_modification_record("2026020109", ViewPosition="")}]
        )
        objects.append(copy_with_changes(original, **label, **evidence))
    rejected = rng.sample(objects, rng.randint(0, 1))
    objects += map(make_rejection_note, rejected)

    def summarize_exam(exam):
        images = [(image.header.SOPInstanceUID, image.view) for image in exam.images]
        return images, [(entry.header.SOPInstanceUID, entry.reason) for entry in exam.left_out], exam.notes

    exam = read_sources(*objects)
    assert summarize_exam(exam) == summarize_exam(read_sources(*rng.sample(objects, len(objects))))
    assert len({image.digest for image in exam.images}) == len(exam.images)
    assert len(exam.images) + len(exam.left_out) == len(objects)
    assert not get_used_uids(exam) & get_uids(rejected)
