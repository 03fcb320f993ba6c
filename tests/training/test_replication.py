import shutil

import pandas as pd
import pytest

from dicom_ai.audit.statistics.roc import compute_auc
from dicom_ai.cohort.store import open_cohort
from dicom_ai.errors import DicomAiError
from dicom_ai.models.bundle import find_bundle, write_bundle
from dicom_ai.models.manifest import hash_patients
from dicom_ai.training import replication
from tests.cohort.sites import add_study, build_from_rows
from tests.commands import run_dicom_ai

MODEL_NAMES = ["tiny", "local-tiny-scratch", "local-tiny-retrained"]


def run_replicate(capsys, cohort, output, *options):
    return run_dicom_ai(capsys, "replicate", cohort.directory, "--output", output, "--epochs=1", *options).text


@pytest.fixture
def registry_cohort(site, cohort, tiny_model, tmp_path):
    """The site's cohort with three controls in the reserve split, and with the additional columns of a registry."""
    images = shutil.copytree(site / "images", tmp_path / "images")
    rows = pd.read_csv(site / "cohort-labels.csv").to_dict("records")
    rows += [add_study(images, index, split="reserve") for index in (14, 16, 18)]
    for index, row in enumerate(rows):
        row |= {"age": 50 + index, "clinic": "<north>" if index % 4 < 2 else "=south"}
        row["finding"] = "mass" if row["left_malignant"] or row["right_malignant"] else ""
    build_from_rows(images, rows, cohort.directory, tiny_model)
    # Release 0.1 stored such columns.
    exams = pd.read_csv(cohort.directory / "exams.csv", dtype=str)
    exams.assign(Surname="Secret", DOB="1961-02-03", remarks="Unasked").to_csv(
        cohort.directory / "exams.csv", index=False
    )
    return open_cohort(cohort.directory)


def test_replicate_resumes_and_writes_complete_report_without_patient_data(
    registry_cohort, tiny_model, tmp_path, monkeypatch, capsys
):
    cohort, output, calls = registry_cohort, tmp_path / "paper", []
    train, score = replication.train, replication.score_members

    def train_and_fail(*args):
        calls.append(train(*args).manifest.name)
        raise DicomAiError("stopped")

    def record_and_score(cohort, members, *args, **kwargs):
        calls.append(len(members))
        return score(cohort, members, *args, **kwargs)

    monkeypatch.setattr(replication, "train", train_and_fail)
    monkeypatch.setattr(replication, "score_members", record_and_score)
    options = [f"--from={tiny_model}", "--by=clinic", "--bands=age=62", "--compare=finding=mass vs clinic=<north>"]
    for _ in range(2):
        assert "Error: stopped" in run_replicate(capsys, cohort, output, *options)
    command_output = run_replicate(capsys, cohort, output, *options)
    assert calls == [4, 3, *MODEL_NAMES[1:], 4, 4, 3, 3]
    assert "from scratch" in command_output and "unverified weights" in command_output

    table_1 = pd.read_csv(output / "table1.csv", index_col=["group", "row"])
    assert list(table_1) == ["train", "validation", "test", "reserve", "all"]
    assert list(table_1.loc["total", "patients"]) == list(table_1.loc["vendor", "Phantom Window"]) == [8, 2, 4, 3, 17]
    assert "total,exams,8,2,4,3,17" in (output / "table1.csv").read_text()
    assert list(table_1.loc["malignant finding", "mass"]) == [4, 1, 2, 0, 7]
    assert list(table_1.loc["age", "mean"].fillna(0)) == [53.5, 0, 0, 0, 58]

    table_2 = pd.read_csv(output / "table2.csv")
    assert list(table_2.model) == MODEL_NAMES * 2
    assert (list(table_2.n), list(table_2.positives)) == ([4] * 3 + [7] * 3, [2] * 6)
    assert list(table_2.epochs.fillna(0)) == [0, 1, 1] * 2
    score_options = [
        *(f"--model={model}" for model in (tiny_model, *MODEL_NAMES[1:])),
        "--split=test",
        "--split=reserve",
    ]
    run_dicom_ai(capsys, "cohort", "score", cohort.directory, "--output", tmp_path / "scores.csv", *score_options)
    score_table = pd.read_csv(tmp_path / "scores.csv").assign(
        patient_index=lambda rows: rows.patient_id.str[-2:].astype(int)
    )
    for row in table_2.itertuples():
        model_rows = score_table[
            (score_table.model == row.model) & (score_table.patient_index < (14 if row.test_set == "test" else 20))
        ]
        assert row.auc == pytest.approx(compute_auc(model_rows.malignant, model_rows.patient_index % 2))
        curves = pd.read_csv(output / "figures" / f"roc_{row.test_set}_tiny.csv")
        assert set(curves.threshold[curves.series == row.arm][1:]) <= set(model_rows.malignant)
    assert list(table_2.gain[1:3]) == pytest.approx(list(table_2.auc[1:3] - table_2.auc[0]))
    strata = set(pd.read_csv(output / "table3.csv").stratum)
    assert {"clinic=<north>", "age=under 62", "finding=mass vs clinic=<north>"} < strata

    assert list(pd.read_csv(output / "figures" / "flow.csv").patients) == [17, 17, 8, 2, 4, 3]
    assert len(list(output.glob("figures/*"))) == 3 * 3
    assert all((output / name / "audit" / "report.html").exists() for name in ("test", "low_prevalence"))
    assert "<north>" not in (output / "paper.html").read_text()
    private_values = [
        "PHANTOM-1",
        "Secret",
        "1961-02",
        "Unasked",
        *(member.study_instance_uid for member in cohort.members),
    ]
    for output_path in filter(lambda path: path.is_file(), output.rglob("*")):
        assert not [value for value in private_values if value.encode() in output_path.read_bytes()], output_path

    error_text = run_replicate(capsys, cohort, output, *options, "--epochs=100")
    assert "local-tiny-scratch stopped after epoch 1, which does not match --epochs 100 and --patience 6" in error_text


def test_replicate_rejects_invalid_arguments_before_training(cohort, tiny_model, tmp_path, capsys):
    bundle, output = find_bundle(tiny_model), tmp_path / "paper"
    manifest = bundle.manifest.model_copy(update={"seen": (hash_patients("tuned", ["PHANTOM-13"]),)})
    parent = write_bundle(tmp_path / "seen", manifest, bundle.read_weights()).directory
    assert "on 1 of the test sets' patients" in run_replicate(capsys, cohort, output, f"--from={parent}")
    assert "No table has a column clinic" in run_replicate(
        capsys, cohort, output, f"--from={tiny_model}", "--by=clinic"
    )
    assert "identifies patients" in run_replicate(capsys, cohort, output, f"--from={tiny_model}", "--by=DOB")
    (output / "scores").mkdir(parents=True)
    assert "has patients' data from an earlier run" in run_replicate(capsys, cohort, output, f"--from={tiny_model}")
    assert not (cohort.directory / "runs").exists()
