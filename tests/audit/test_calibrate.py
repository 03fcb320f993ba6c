import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

from benchmarks.audit import write_simulated_site
from dicom_ai.audit.calibrate import calibrate_model
from dicom_ai.audit.options import AuditOptions
from dicom_ai.audit.run import run_audit
from dicom_ai.audit.statistics.pathways import EXTRA_READ, SECOND_READER, TRIAGE
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.options import LabelOptions
from dicom_ai.models.bundle import MANIFEST_FILE, find_bundle, get_models_directory, update_manifest
from dicom_ai.models.manifest import Manifest, ModelRef, Origin, hash_patients
from dicom_ai.models.method import Method
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC
from dicom_ai.settings.reading import ReadingSettings
from dicom_ai.tables.reading import read_table


def format_patient_ids(indices):
    return [f"PHANTOM-{index:06d}" for index in indices]


@pytest.fixture
def bundle():
    """A model trained on patients 0 to 2 and tuned on 1000 and 1001."""
    seen = (
        hash_patients("trained", format_patient_ids(range(3))),
        hash_patients("tuned", format_patient_ids([1000, 1001])),
    )
    manifest = Manifest(
        name="local",
        family="nyu",
        design={},
        input=PHANTOM_INPUT_SPEC,
        weights_hash="abc123",
        origin=Origin.PHANTOM,
        licence="none",
        seen=seen,
    )
    directory = get_models_directory() / "local"
    directory.mkdir(parents=True)
    (directory / MANIFEST_FILE).write_text(manifest.model_dump_json())
    return directory


@pytest.fixture
def site_writer(tmp_path):
    def write_site_tables(first_patient, exams=100, model_hash="abc123"):
        scores, labels = write_simulated_site(tmp_path / "site", exams, 0.3, "local", model_hash, first_patient)
        return scores, "--labels", labels

    return write_site_tables


def test_audit_rejects_seen_patients_unless_exclude_seen_is_set(audit_runner, bundle, site_writer):
    with pytest.raises(DicomAiError, match="local was trained on 3 of these 78 patients"):
        audit_runner(*site_writer(0))
    with pytest.raises(DicomAiError, match="local was tuned on 2 of"):
        audit_runner(*site_writer(1000))
    result = audit_runner(*site_writer(0), "--exclude-seen")
    assert [(exclusion["studies"], exclusion["reason"]) for exclusion in result.flow["left_out"]] == [
        (4, "The model local was trained on this patient")
    ]
    assert result.flow["clients"] == 75
    assert Origin.PHANTOM.caveat in result.console_output


def test_audit_raises_when_bundle_is_unavailable(audit_runner, bundle, site_writer, tmp_path):
    with pytest.raises(DicomAiError, match="not installed here"):
        audit_runner(*site_writer(0, model_hash="ffffff"))
    with pytest.raises(DicomAiError, match="None of these scores is from the model"):
        audit_runner(*site_writer(0, model_hash="ffffff"), "--model", bundle)
    moved_bundle = bundle.rename(tmp_path / "carried")
    with pytest.raises(DicomAiError, match="not installed here"):
        audit_runner(*site_writer(0))
    with pytest.raises(DicomAiError, match="trained on 3"):
        audit_runner(*site_writer(0), "--model", moved_bundle)


def test_leakage_check_covers_pseudonyms_and_missing_ids(audit_runner, bundle, table_writer):
    header = "study_uid,patient_id,code,cancer,malignant,model,model_hash"
    rows = f"{header} / 1,a,A,1,0.9,local,abc123 / 2,b,B,0,0.1,local,abc123 / 3,{{}},C,1,0.9,local,abc123"
    with pytest.raises(DicomAiError, match="trained on 1 of"):
        audit_runner(table_writer(rows.format("PHANTOM-000001")), "--patient", "code")
    (excluded,) = audit_runner(table_writer(rows.format(""))).flow["left_out"]
    assert excluded == {"reason": "No patient id, so the model may have seen this patient", "studies": 1, "cancers": 1}


def test_calibrate_stores_threshold_that_only_other_patients_can_test(audit_runner, bundle, cli_runner, site_writer):
    scores, _, labels = arguments = site_writer(1000)
    assert Origin.PHANTOM.caveat in cli_runner("models", "calibrate", "local", *arguments)
    point = find_bundle("local").manifest.operating_point
    values = np.array(read_table(scores).parse_numbers("malignant"))
    cancer = (np.array(read_table(labels).columns["outcome"]) == "malignant").reshape(-1, 2).any(axis=1)
    cancers, non_cancers = (values[group & ~np.isnan(values)] for group in (cancer, ~cancer))
    assert (point.exams, point.cancers) == (98, len(cancers))
    assert 0.9 <= point.sensitivity == (cancers >= point.threshold).mean()
    assert point.specificity == (non_cancers < point.threshold).mean()
    assert point.specificity == max(
        (non_cancers < threshold_candidate).mean()
        for threshold_candidate in cancers
        if (cancers >= threshold_candidate).mean() >= 0.9
    )
    assert (point.percentiles[0], point.percentiles[100]) == (np.nanmin(values), np.nanmax(values))
    assert (non_cancers <= point.percentiles[50]).mean() == pytest.approx(0.5, abs=0.03)

    with pytest.raises(DicomAiError, match="calibrated on"):
        audit_runner(*site_writer(1010))
    stored = audit_runner(*site_writer(2000)).read_numbers(
        "operating_points.csv", "threshold", rule="the model's stored threshold"
    )
    assert stored == [point.threshold]

    output = cli_runner("models", "calibrate", "local", *site_writer(2000), "--specificity", 0.95)
    assert f"It replaces the threshold of {point.threshold}," in output
    manifest = find_bundle("local").manifest
    assert manifest.operating_point.specificity >= 0.95
    assert [seen.use for seen in manifest.seen] == ["trained", "tuned", "calibrated"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0,), "trained on 3"), ((50, 12), "at least 10 patients"), ((50, 100, "ffffff"), "None of these scores")],
)
def test_calibrate_raises_when_data_is_leaked_too_small_or_from_another_model(
    bundle, cli_runner, site_writer, arguments, message
):
    with pytest.raises(DicomAiError, match=message):
        cli_runner("models", "calibrate", "local", *site_writer(*arguments))
    assert find_bundle("local").manifest.operating_point is None


def simulate_scores(cancers, non_cancers, seed=0, shift=0, **columns):
    """Return labelled scores of the model `local`. On a probit scale, non-cancers have the mean `shift`."""
    cancer = np.arange(cancers + non_cancers) < cancers
    ids = [f"{seed}-{index}" for index in range(len(cancer))]
    values = ndtr(np.random.default_rng(seed).normal(2 * cancer + shift))
    model = {"model": "local", "model_hash": "abc123", "weights_hash": "abc123", "method": "four-view"}
    return pd.DataFrame(
        {"study_uid": ids, "patient_id": ids, "cancer": cancer, "malignant": values, **model, **columns}
    )


def calibrate_on_tables(*tables):
    return calibrate_model("local", [pd.concat(tables)], [], AuditOptions(), LabelOptions(), by_specificity=False)


def audit_stored_threshold(table):
    audit = run_audit(table, resamples=100)
    return audit.tables["operating_points"].query("rule.str.contains('stored')"), audit


@pytest.mark.parametrize(
    ("cancers", "non_cancers", "shift", "expected_warning"),
    [(0, 40, 0, "it would take 10"), (9, 40, 0, "it would take 10"), (20, 40, -2, "clearly worse"), (20, 40, 0, None)],
)
def test_threshold_covers_one_image_scores_only_when_noninferior(bundle, cancers, non_cancers, shift, expected_warning):
    complete = simulate_scores(50, 200)
    four_view_point = calibrate_on_tables(complete).operating_point
    result = calibrate_on_tables(complete, simulate_scores(cancers, non_cancers, 1, shift, method="one-image"))
    assert result.operating_point.covers(Method.ONE_IMAGE) == (expected_warning is None)
    if expected_warning:
        assert result.operating_point == four_view_point
        assert expected_warning in " ".join(result.warnings)


def test_calibration_uses_one_preprocessing_version_unless_several_are_selected(bundle, cli_runner, tmp_path):
    current = simulate_scores(50, 200, preprocessing_version=PREPROCESSING_VERSION)
    pd.concat([simulate_scores(20, 80, 1, shift=-1), current]).to_csv(tmp_path / "scores.csv", index=False)
    command = ("models", "calibrate", "local", tmp_path / "scores.csv")
    with pytest.raises(DicomAiError, match=f"preprocessing versions 2 and {PREPROCESSING_VERSION}"):
        cli_runner(*command)
    assert find_bundle("local").manifest.operating_point is None

    command += ("--preprocessing-version", PREPROCESSING_VERSION)
    assert "score them again" not in " ".join(cli_runner(*command).split())
    assert find_bundle("local").manifest.operating_point == calibrate_on_tables(current).operating_point
    output = " ".join(cli_runner(*command, "--preprocessing-version", 2).split())
    assert "On these 350 exams" in output and "selected on scores with preprocessing version 2" in output


def test_one_image_threshold_does_not_cover_four_view_scores(bundle):
    point = calibrate_on_tables(simulate_scores(20, 40, method="one-image")).operating_point
    assert (point.covers(Method.ONE_IMAGE), point.covers(Method.FOUR_VIEW)) == (True, False)


def test_audit_applies_stored_threshold_only_to_exams_that_it_covers(bundle):
    threshold = calibrate_on_tables(simulate_scores(50, 200)).operating_point.threshold
    complete, incomplete = simulate_scores(30, 100, 1), simulate_scores(5, 20, 2, shift=3, method="one-image")
    local_scores = pd.concat([complete, incomplete])
    gmic_scores = local_scores.assign(model="gmic", model_hash="f", weights_hash="f", method="per-image")
    rows, audit = audit_stored_threshold(pd.concat([gmic_scores, local_scores]))
    (row,) = rows.itertuples()
    expected_specificity = (complete.query("not cancer")["malignant"] < threshold).mean()
    assert (row.n, row.positives, row.specificity) == (130, 30, pytest.approx(expected_specificity))
    assert "does not cover 25 of the exams (5 with cancer)" in audit.summary

    rows, audit = audit_stored_threshold(complete.assign(model_hash="def456"))
    assert rows.empty
    assert "was chosen under other device settings" in audit.summary


def test_calibration_and_audit_count_uncovered_exams_that_node_flags(bundle):
    uncovered = {"method": "one-image", "malignant": [1, 0, 0, 1, 1, 0, 0, 0]}
    expected_note = "The threshold flags 3 of them (1 with cancer), and clears none."
    result = calibrate_on_tables(simulate_scores(50, 200), simulate_scores(3, 5, 1, **uncovered))
    assert expected_note in " ".join(result.warnings)
    _, audit = audit_stored_threshold(pd.concat([simulate_scores(30, 100, 2), simulate_scores(3, 5, 3, **uncovered)]))
    assert expected_note in audit.summary


def test_pathways_apply_flags_on_uncovered_exams_but_clear_none(bundle):
    calibrate_on_tables(simulate_scores(50, 200))
    complete = simulate_scores(30, 100, 1, malignant=0.0)
    uncovered = simulate_scores(3, 5, 2, method="one-image", malignant=[1, 0, 0, 1, 1, 0, 0, 0])
    table = pd.concat([complete, uncovered]).assign(first="no", second="no")
    audit = run_audit(table, first_reader="first", second_reader="second", resamples=100)
    rows = audit.tables["pathways"].query("rule.str.contains('stored')").set_index("pathway")
    assert rows[["cancers_found", "recalls", "reads"]].T.to_dict("list") == {
        SECOND_READER: [1, 3, 130 + 3 + 2 * 5],
        TRIAGE: [0, 0, 130 + 2 * 8],
        EXTRA_READ: [1, 3, 2 * 138 + 3],
    }


def test_audit_applies_stored_threshold_when_only_weights_hash_changed(bundle):
    """Adding the one-image network changes both hashes, but no score of a complete exam."""

    def get_hashes():
        model = ModelRef.from_manifest(find_bundle("local").manifest, ReadingSettings())
        return {"model_hash": model.model_hash, "weights_hash": model.weights_hash}

    result = calibrate_on_tables(simulate_scores(50, 200, **get_hashes()))
    update_manifest(find_bundle("local"), result.manifest.model_copy(update={"weights_hash": "def456"}))
    rows, _ = audit_stored_threshold(simulate_scores(30, 100, 1, **get_hashes()))
    assert rows["threshold"].tolist() == [result.operating_point.threshold]


def test_calibrate_stores_model_only_when_table_identifies_device_settings(bundle):
    table = simulate_scores(50, 200, model_hash="def456")
    assert calibrate_on_tables(table).operating_point.scored_by == ModelRef(model_hash="def456", weights_hash="abc123")
    release_0_1_table = simulate_scores(50, 200).drop(columns="weights_hash")
    assert calibrate_on_tables(release_0_1_table).operating_point.scored_by is None


def test_audit_reports_aligned_and_raw_scores(bundle):
    calibrate_on_tables(simulate_scores(50, 200))
    table = simulate_scores(30, 100, 1, shift=1).assign(aligned=simulate_scores(30, 100, 1)["malignant"], benign=np.nan)
    rows, audit = audit_stored_threshold(table)
    raw, aligned = rows["specificity"]
    assert raw < aligned - 0.2
    assert "local, aligned had an AUC" in audit.summary
    assert set(audit.tables["auc_details"]["finding"]) == {"malignant"}


def test_calibrate_rejects_test_split(bundle):
    with pytest.raises(DicomAiError, match="3 exams are in the test split"):
        calibrate_on_tables(simulate_scores(50, 200, split="validation"), simulate_scores(1, 2, 1, split="Test"))
    assert find_bundle("local").manifest.operating_point is None


@pytest.mark.parametrize("built", [False, True])
def test_percentiles_match_screening_population_when_cohort_is_enriched(bundle, built):
    """In screening, 0.7% of exams have a cancer and as many a benign finding. A built cohort has all of both."""
    tables = [simulate_scores(2000, 4000, benign=0)]
    if built:
        tables = [
            table.assign(prepared_file="a") for table in (*tables, simulate_scores(0, 2000, 1, shift=1, benign=1))
        ]
    labels = pd.concat(tables).drop(columns=["malignant", "model", "model_hash", "weights_hash", "method"])
    scores = pd.concat(tables).drop(columns=["cancer", "benign", "prepared_file"], errors="ignore")
    point = calibrate_model(
        "local", [scores], [labels], AuditOptions(), LabelOptions(), by_specificity=False
    ).operating_point
    screening = pd.concat([simulate_scores(700, 98_600, 2), simulate_scores(0, 700, 3, shift=1)])["malignant"]
    fractions_below = [(screening < point.percentiles[percentile]).mean() for percentile in range(10, 100, 10)]
    assert fractions_below == pytest.approx(np.arange(1, 10) / 10, abs=0.02)


def test_exported_model_omits_seen_patients_and_can_be_audited_elsewhere(cli_runner, tiny_model, tmp_path):
    original = find_bundle(tiny_model)
    seen = hash_patients("trained", ["0-1", "0-2"])
    installed = shutil.copytree(original.directory, get_models_directory() / "local")
    update = {"name": "local", "seen": (seen,), "training": {}}
    update_manifest(find_bundle(installed), original.manifest.model_copy(update=update))
    hashes = {"model_hash": original.manifest.weights_hash, "weights_hash": original.manifest.weights_hash}
    calibrate_on_tables(simulate_scores(20, 40, 1, **hashes))

    copy = tmp_path / "copy"
    cli_runner("models", "export", "local", "--output", copy)
    assert find_bundle(copy).read_weights() == original.read_weights()
    assert (find_bundle(copy).manifest.seen, find_bundle(copy).manifest.operating_point) == ((), None)
    with pytest.raises(DicomAiError, match="not empty"):
        cli_runner("models", "export", "local", "--output", copy)
    with pytest.raises(DicomAiError, match="trained on 2 of"):  # the installed original still lists them
        run_audit(simulate_scores(20, 40, **hashes), model=copy)
    shutil.rmtree(installed)
    audit = run_audit(simulate_scores(20, 40, **hashes), model=copy, resamples=100)
    assert audit.auc["n"][0] == 60
    assert not audit.record["models"][0]["checked_for_seen_clients"]
