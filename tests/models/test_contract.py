"""The contract that every model family must satisfy. Add a new family to `PEAK_TOLERANCES`."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from dicom_ai import Side, View, analyse, score
from dicom_ai.analyser import Analyser
from dicom_ai.analyser.contact_sheet import Framer
from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.read import read_exam
from dicom_ai.models.bundle import find_bundle, write_bundle
from dicom_ai.models.installing import import_model
from dicom_ai.models.manifest import ModelRef
from dicom_ai.models.protocol import ImportRequest, StagedModel
from dicom_ai.models.registry import list_family_names
from dicom_ai.phantom import Finding, Kind, make_study
from dicom_ai.settings.reading import DeviceSettings, ReadingSettings
from reports.build import build_results
from reports.settings import ResultKind
from tests.models.gmic.standins import SMALL_CONFIG, create_random_ensemble, write_random_gmic_bundle
from tests.models.onnx.graphs import DESCRIPTION, write_onnx
from tests.models.tiles import create_tile

CANCER = [Finding(Side.RIGHT, Kind.MASS, malignant=True)]


def make_nyu(directory):
    return find_bundle("phantom")


@torch.no_grad()
def make_gmic(directory):
    """Return a bundle whose backbone is a blur filter, so that its saliency is highest where the image is brightest."""
    ensemble = create_random_ensemble(SMALL_CONFIG)
    for member in ensemble.members:
        for name, module in member.tower.named_modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.reset_parameters()
            elif isinstance(module, torch.nn.Conv2d):
                module.weight.fill_(0 if name.endswith("downsample") else 1 / module.weight[0].numel())
        member.heads.saliency.weight.fill_(0.001)
        member.heads.fusion.weight.mul_(0.05)
    return write_random_gmic_bundle(directory, ensemble=ensemble)


def make_onnx(directory, description=DESCRIPTION):
    return import_model(ImportRequest(write_onnx(directory, description), "own")).bundle


def make_onnx_as_hung(directory):
    return make_onnx(
        directory, DESCRIPTION.replace('crop = "breast"', 'crop = "none"\nfit = "stretch"\nfacing = "as hung"')
    )


def make_brightest(directory):
    (directory / "gain.json").write_text("0.9")
    return import_model(ImportRequest(directory, "plugin")).bundle


# For each bundle factory: the maximum distance from the map's peak to a lesion's edge, in pixels of a 416-row image.
# A cell of GMIC's map is 64 pixels wide.
PEAK_TOLERANCES = {make_nyu: 6, make_gmic: 64, make_onnx: 6, make_onnx_as_hung: 6, make_brightest: 6}


@pytest.fixture(params=PEAK_TOLERANCES, ids=lambda bundle_factory: bundle_factory.__name__.removeprefix("make_"))
def bundle_factory(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "plugin")
    return request.param


@pytest.fixture
def bundle(bundle_factory, tmp_path):
    return bundle_factory(tmp_path)


def replace_pixels(dataset, pixels):
    dataset = deepcopy(dataset)
    dataset.Rows, dataset.Columns = pixels.shape
    dataset.PixelData = np.ascontiguousarray(pixels).tobytes()
    return dataset


def transform_dataset(dataset, transform_name):
    """Return `dataset` as another scanner would store it, and the function that was applied to its pixels."""
    opposite = str.maketrans("APLRHF", "PARLFH")
    across, down = dataset.PatientOrientation
    transform, orientation = {
        "mirrored": (np.fliplr, [across.translate(opposite), down]),
        "upside down": (np.flipud, [across, down.translate(opposite)]),
        "turned left": (np.rot90, [down, across.translate(opposite)]),
        "turned right": (lambda pixels: np.rot90(pixels, -1), [down.translate(opposite), across]),
        "finer": (lambda pixels: pixels.repeat(2, axis=0).repeat(2, axis=1), [across, down]),
    }[transform_name]
    transformed = replace_pixels(dataset, transform(dataset.pixel_array))
    transformed.PatientOrientation = orientation
    if transform_name == "finer":
        transformed.ImagerPixelSpacing = [f"{pitch / 2:.6g}" for pitch in dataset.ImagerPixelSpacing]
    return transformed, transform


def test_contract_covers_every_registered_family(bundle_factory):
    assert set(list_family_names()) <= {factory.__name__.removeprefix("make_") for factory in PEAK_TOLERANCES}


@pytest.mark.parametrize("transform_name", ["mirrored", "upside down", "turned left", "turned right", "finer"])
def test_maps_and_boxes_follow_stored_orientation_and_size(bundle, transform_name):
    datasets = make_study(3, findings=CANCER, mimics=False).datasets
    transformed, transforms = zip(*(transform_dataset(dataset, transform_name) for dataset in datasets), strict=True)
    (original_analysis,), (transformed_analysis,) = (
        analyse(study, bundle.directory) for study in (datasets, transformed)
    )
    assert transformed_analysis.score.malignant == pytest.approx(
        original_analysis.score.malignant, abs=0.02 if transform_name == "finer" else 1e-6
    )
    for before, after, dataset, transform in zip(
        original_analysis.images, transformed_analysis.images, transformed, transforms, strict=True
    ):
        assert after.heat
        for name in ("heat", "benign_heat", "evidence"):
            if getattr(before, name):
                expected, actual = transform(getattr(before, name).pixels()), getattr(after, name).pixels()
                assert actual.shape == dataset.pixel_array.shape
                if transform_name != "finer":
                    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())
                elif (
                    name == "evidence" or expected.max() > 0.5
                ):  # a map with no finding is noise, which downscaling changes
                    assert np.corrcoef(expected.ravel(), actual.ravel())[0, 1] > 0.97
        box = after.breast
        inside = dataset.pixel_array[round(box.top) : round(box.bottom), round(box.left) : round(box.right)]
        assert np.count_nonzero(inside) > 0.95 * np.count_nonzero(dataset.pixel_array)


@pytest.mark.parametrize("side", Side)
def test_heatmap_peaks_at_lesion(bundle_factory, bundle, side):
    """The phantom model detects the cancer unaided. For the other models, the lesion is made the brightest region."""
    study = make_study(4, findings=[replace(CANCER[0], side=side)], mimics=False)
    datasets, lesions = dict(zip(View, study.datasets, strict=True)), {lesion.view: lesion for lesion in study.lesions}
    for view, lesion in lesions.items() if bundle_factory is not make_nyu else ():
        lesion_mask = np.zeros(datasets[view].pixel_array.shape, np.uint8)
        cv2.circle(
            lesion_mask,
            np.rint(lesion.centre[::-1]).astype(int).tolist(),
            40 if bundle_factory is make_gmic else 8,
            1,
            cv2.FILLED,
        )
        dimmed = datasets[view].pixel_array // 2
        datasets[view] = replace_pixels(
            datasets[view], np.where(lesion_mask & (dimmed > 0), 4095, dimmed).astype(np.uint16)
        )
    (analysis,) = analyse(list(datasets.values()), bundle.directory)
    assert len(lesions) == 2
    for image in analysis.images:
        if lesion := lesions.get(image.image.view):
            heat = image.heat.pixels()
            peak = np.argwhere(heat >= 0.999 * heat.max()).mean(axis=0)
            assert np.linalg.norm(peak - lesion.centre) < lesion.radius + PEAK_TOLERANCES[bundle_factory]


@pytest.mark.parametrize("seed", range(4))
def test_added_tiles_never_lower_a_score_and_file_order_never_matters(bundle, seed):
    """The tiles come from breasts of other sizes. Odd seeds lack a view, which selects NYU's one-image form."""
    generator = np.random.default_rng(seed)
    originals = list(make_study(seed, findings=CANCER).datasets)[seed % 2 :]
    datasets = list(originals)
    (previous,) = analyse(datasets, bundle.directory)
    for minute in range(1, 5):
        source = make_study(100 * minute + seed, findings=[], breast_size=generator.uniform(0.6, 1.4))
        datasets.append(create_tile(originals[generator.integers(len(originals))], source, minute))
        (current,) = analyse(datasets, bundle.directory)
        assert len(current.images) == len(datasets)
        for side in Side:
            assert current.breasts[side].malignant >= previous.breasts[side].malignant
        previous = current
    (shuffled,) = analyse([datasets[index] for index in generator.permutation(len(datasets))], bundle.directory)
    assert shuffled.breasts == current.breasts


def test_model_hash_changes_with_every_input_that_affects_scores(bundle, tmp_path):
    manifest, weights = bundle.manifest, bundle.read_weights()
    device = DeviceSettings(manufacturer="Phantom", window="none")

    def compute_hash(weights=weights, site=(), **fields):
        written = write_bundle(tmp_path / "variant", manifest.model_copy(update=fields), weights)
        return ModelRef.from_manifest(written.manifest, ReadingSettings(devices=site)).model_hash

    design = bundle.family.design.model_validate(manifest.design).model_dump(mode="json")
    section, key = {"onnx": (design.get("input"), "rows"), "brightest": (design, "blur_px")}.get(
        manifest.family, (design.get("geometry"), "erosion")
    )
    section[key] += 1
    variant_hashes = [
        compute_hash(weights + b" "),
        compute_hash(design=design),
        compute_hash(input=replace(manifest.input, working_rows=400)),
        compute_hash(input=replace(manifest.input, unwindowed_makers=("phantom",))),
        compute_hash(site=(device,)),
    ]
    assert len({compute_hash(), *variant_hashes}) == 1 + len(variant_hashes)
    assert compute_hash(devices=(device,)) == compute_hash(site=(device,))
    assert compute_hash(name="other", input=replace(manifest.input, trained_makers=("any",))) == compute_hash()


def test_loading_fails_when_weights_were_changed(bundle, tmp_path):
    copy = write_bundle(tmp_path / "copy", bundle.manifest, bundle.read_weights())
    copy.weights_path.write_bytes(bundle.read_weights() + b" ")
    with pytest.raises(DicomAiError, match="damaged"):
        Analyser(copy.directory)


@pytest.mark.parametrize("fault", ["blank", "cut off", "two patients"])
def test_invalid_input_gives_reportable_refusal(bundle, fault):
    datasets = make_study(0).datasets
    for index, dataset in enumerate(datasets):
        if fault == "two patients":
            dataset.PatientID = str(index % 2)
        else:
            dataset.PixelData = bytes(len(dataset.PixelData)) if fault == "blank" else dataset.PixelData[:1000]
    (analysis,) = analyse(datasets, bundle.directory)
    assert analysis.reason and analysis.score is None and not analysis.images
    assert bool(build_results(analysis)) == (fault != "two patients")


def test_breast_has_no_score_when_it_has_no_image(bundle):
    (analysis,) = analyse(make_study(0).datasets[1::2], bundle.directory)
    assert list(analysis.breasts) == [Side.RIGHT]


def test_model_supports_every_result_kind_and_framing_matches_crop(bundle):
    study = build_study(make_study(3, findings=CANCER).datasets)
    analysis = Analyser(bundle.directory).analyse(study)
    built_kinds = {kind for result in build_results(analysis, list(ResultKind)) for kind in result.satisfied_kinds}
    assert built_kinds == set(ResultKind)
    _, framings = Framer(str(bundle.directory), ReadingSettings()).frame(study)
    for image, framing in zip(analysis.images, framings, strict=True):
        assert framing.crop.on_stored(image.image) == image.breast


def test_threads_stay_alive_after_scoring(bundle):
    """An exiting thread holds an OpenCV lock. A child that is forked at that moment would deadlock on it."""
    started = set()
    threading.setprofile(lambda *_: (started.add(threading.current_thread()), sys.setprofile(None)))
    try:
        score(make_study(1).datasets, bundle.directory)
    finally:
        threading.setprofile(None)
    assert all(thread.is_alive() for thread in started)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_score_is_unchanged_after_other_exams_and_in_forked_child(bundle):
    datasets = make_study(1).datasets
    first = score(datasets, bundle.directory)
    score(make_study(2).datasets, bundle.directory)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(score, (datasets, bundle.directory)).get(timeout=120) == first


def read_two_exams(analyser):
    """Return a complete exam and an exam with one breast, so that a batch mixes image counts and methods."""
    studies = make_study(3, findings=CANCER).datasets, make_study(1).datasets[1::2]
    return [read_exam(build_study(datasets), analyser.manifest.input, analyser.reading) for datasets in studies]


def assert_predictions_equal(actual, expected):
    assert (actual.breasts, actual.method) == (expected.breasts, expected.method)
    for actual_image, expected_image in zip(actual.images, expected.images, strict=True):
        assert actual_image.breast == expected_image.breast
        np.testing.assert_array_equal(actual_image.heat.cells, expected_image.heat.cells)


def test_staged_model_gives_same_predictions_in_batch_as_separately(bundle):
    analyser = Analyser(bundle.directory)
    model, exams = analyser.model, read_two_exams(analyser)
    if not isinstance(model, StagedModel):
        pytest.skip("the model implements only predict")
    batch = [model.preprocess(exam) for exam in exams]
    for exam, inputs, outputs in zip(exams, batch, model.infer(batch), strict=True):
        assert_predictions_equal(model.postprocess(inputs, outputs), model.predict(exam))


def test_predict_gives_same_predictions_in_concurrent_threads(bundle):
    analyser = Analyser(bundle.directory)
    exams, barrier = read_two_exams(analyser), threading.Barrier(2)

    def predict_concurrently(exam):
        barrier.wait(timeout=60)
        return analyser.model.predict(exam)

    with ThreadPoolExecutor(2) as pool:
        predictions = list(pool.map(predict_concurrently, exams))
    for exam, prediction in zip(exams, predictions, strict=True):
        assert_predictions_equal(prediction, analyser.model.predict(exam))
