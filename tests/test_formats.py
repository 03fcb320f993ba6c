"""Backward compatibility with sample files, each written from phantoms by the release that introduced its format.

The samples of cohorts and of the node's data directory are tested with those packages.
"""

import json
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest

from dicom_ai import DicomAiError, run_audit, run_monitor
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.manifest import get_site_calibration
from dicom_ai.models.nyu.model import load_networks
from dicom_ai.outputs import STANDARD_COLUMNS
from dicom_ai.settings.reading import ReadingSettings, load_settings
from dicom_ai.training.record import Record
from scp.settings import NodeSettings

FORMATS = Path(__file__).parent / "formats"
# Only the manifest is stored. This model produced the sample scores and was calibrated on them.
RETRAINED_BUNDLE = FORMATS / "bundle-1-retrained"
SCORES_V1, SCORES_V2 = FORMATS / "scores-1" / "scores.csv", FORMATS / "scores-2" / "scores.csv"
NODE_EXPORT = FORMATS / "scores-2" / "export.csv"  # from a node that was upgraded after five studies
LABELS = FORMATS / "scores-1" / "labels.csv"


def read_column_names(path):
    return list(pd.read_csv(path, nrows=0))


def test_format_1_bundle_retains_training_record_threshold_and_patients():
    manifest = find_bundle(RETRAINED_BUNDLE).manifest
    assert Record.of(manifest).four_view.retrained.value == pytest.approx(0.921, abs=0.001)
    site_settings = load_settings(FORMATS / "settings-1" / "settings.toml")
    assert get_site_calibration(manifest, site_settings).threshold == 0.383192
    with pytest.raises(DicomAiError, match="was calibrated on 11 of these 11 patients"):
        run_audit([SCORES_V1, SCORES_V2], labels=LABELS, model=[RETRAINED_BUNDLE], preprocessing_version=[1, 2])


def test_format_2_bundle_loads_weights_and_every_manifest_field():
    bundle = find_bundle(FORMATS / "bundle-2")
    load_networks(bundle)  # verifies the weights hash
    calibration = get_site_calibration(bundle.manifest, ReadingSettings())
    assert (calibration.threshold, calibration.get_alignment("ROOM2", "2.0").aligned) == (0.25, (0.0, 0.25, 1.0))
    assert get_site_calibration(bundle.manifest, ReadingSettings(devices=[{"station": "ROOM1", "window": 2}])) is None
    stored_manifest = json.loads((bundle.directory / "manifest.json").read_text())
    assert bundle.manifest.seen[0].salt == next(bundle.directory.glob("*.salt")).read_text().strip()
    stored_manifest["seen"][0]["salt"] = bundle.manifest.seen[0].salt
    assert json.loads(bundle.manifest.model_dump_json()).items() >= stored_manifest.items()


@pytest.mark.parametrize("table", [SCORES_V1, SCORES_V2, FORMATS / "scores-3" / "scores.csv"])
def test_score_columns_retain_their_order(table):
    assert list(STANDARD_COLUMNS[: len(read_column_names(table))]) == read_column_names(table)


@pytest.mark.parametrize("tables", [[SCORES_V1, SCORES_V2], [NODE_EXPORT]])
def test_audit_pools_scores_of_releases_0_1_and_0_2_only_on_request(tables, tmp_path):
    manifest = json.loads((RETRAINED_BUNDLE / "manifest.json").read_text()) | {"seen": []}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DicomAiError, match="local have preprocessing versions 1 and 2"):
        run_audit(tables, labels=LABELS, model=[tmp_path])
    auc = run_audit(tables, labels=LABELS, model=[tmp_path], resamples=100, preprocessing_version=[1, 2]).auc
    (row,) = auc.query("score == 'malignant' and level == 'exam' and stratum == 'all'").itertuples()
    assert (row.n, row.positives, row.auc) == (11, 3, 1)


@pytest.mark.parametrize("sample", ["settings-1", "settings-2"])
def test_load_settings_accepts_every_key_of_each_format(sample):
    path = FORMATS / sample / "settings.toml"
    settings = load_settings(path, NodeSettings)  # raises on an unknown key
    assert settings.model_fields_set == tomllib.loads(path.read_text()).keys()
    assert load_settings(path).devices == settings.devices


def test_audit_replaces_format_1_output_and_retains_its_columns(tmp_path):
    directory = Path(shutil.copytree(FORMATS / "audit-1-with-figures", tmp_path / "audit"))
    original_columns = {
        name: read_column_names(directory / name) for name in ("auc.csv", "figures/roc_malignant_exam.csv")
    }
    run_audit(FORMATS / "audit-1" / "scores.csv", directory, resamples=100)
    assert all(
        read_column_names(directory / name)[: len(expected)] == expected for name, expected in original_columns.items()
    )


def test_monitor_reproduces_format_1_tables(tmp_path):
    sample = FORMATS / "monitor-1"
    directory = Path(shutil.copytree(sample, tmp_path / "monitoring"))
    run_monitor(SCORES_V2, directory, model=RETRAINED_BUNDLE)
    for name in ("monitor.csv", "aligned.csv"):
        expected = pd.read_csv(sample / name)
        pd.testing.assert_frame_equal(pd.read_csv(directory / name)[list(expected)], expected)
