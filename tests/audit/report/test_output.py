import io
import json
import os
import shutil
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.audit import write_simulated_site
from benchmarks.coverage import simulate_cohort
from dicom_ai.audit.report.output import replace_audit
from dicom_ai.audit.run import run_audit
from dicom_ai.errors import DicomAiError
from dicom_ai.tables.names import is_personal_column
from tests.peers import find_program

FORMAT_1_DIRECTORY = Path(__file__).parents[2] / "formats" / "audit-1"
LONG_NAME = "a_model_with_a_name_that_is_rather_longer_than_most"


@pytest.fixture(scope="module")
def written_audit(tmp_path_factory):
    """The output directory and the result of an audit with every section."""
    table = simulate_cohort(np.random.default_rng(0), 60, 300).rename(columns={"b": LONG_NAME})
    table = table.assign(Surname="Phantomsdottir", DOB="1961-02-03", opinion=table["a"].round())
    readers = {"first_reader": "first", "second_reader": "second", "arbitration": "third", "reader": "opinion"}
    directory = tmp_path_factory.mktemp("audit")
    return directory, run_audit(table, str(directory), score=["a", LONG_NAME], by="clinic", resamples=200, **readers)


def test_run_audit_matches_command_for_dataframes_and_string_paths(audit_runner, tmp_path):
    scores, labels = write_simulated_site(tmp_path, 100, prevalence=0.2)
    expected = pd.read_csv(audit_runner(scores, "--labels", labels, "--by", "side", "--seed", 3).directory / "auc.csv")
    before = set(tmp_path.rglob("*"))
    for inputs in ((str(scores), str(labels)), (pd.read_csv(scores), [pd.read_csv(labels)])):
        actual = run_audit(inputs[0], labels=inputs[1], by="side", seed=3, resamples=200, unlisted_normal=False)
        pd.testing.assert_frame_equal(actual.auc, expected, check_dtype=False)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([[]], {}, "nothing to audit"),
        (["scores.csv", pd.DataFrame()], {}, "Give a table of labels as `labels`"),
        (["scores.csv"], {"resample_count": 5}, "no option resample_count. It has: arbitration"),
        (["scores.csv"], {"resamples": 5}, "from 100 to 100,000"),
        ([FORMAT_1_DIRECTORY / "scores.csv"], {"bands": "age=60,50"}, "rising edges"),
    ],
)
def test_run_audit_raises_when_arguments_are_invalid(arguments, options, message):
    with pytest.raises(DicomAiError, match=message):
        run_audit(*arguments, **options)


def test_each_figure_is_written_as_svg_png_and_csv(written_audit):
    directory, audit = written_audit
    assert {"flow", "roc_malignant_exam", "subgroups_exam", "calibration"} <= audit.figures.keys()
    for name, figure in audit.figures.items():
        assert isinstance(figure, Figure)
        assert ElementTree.parse(directory / "figures" / f"{name}.svg").getroot().tag.endswith("svg")
        image = Image.open(directory / "figures" / f"{name}.png")
        assert image.width > 600 and image.info["dpi"] == pytest.approx((200, 200), abs=0.01)
        assert image.convert("L").getextrema()[0] < 64
        assert len(pd.read_csv(directory / "figures" / f"{name}.csv")) == len(audit.points[name]) > 0
        for box in (legend.get_window_extent() for legend in figure.legends):
            assert not box.overlaps(figure.axes[0].get_tightbbox())
            assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
    curve = pd.read_csv(directory / "figures" / "roc_malignant_exam.csv").query("series == 'a'")
    auc = audit.auc.iloc[0]
    assert np.trapezoid(curve["sensitivity"], 1 - curve["specificity"]) == pytest.approx(auc["auc"], abs=1e-6)
    entry = audit.figures["roc_malignant_exam"].legends[0].texts[0].get_text()
    assert entry == f"a: AUC {auc['auc']:.3f} ({auc['ci_low']:.3f} to {auc['ci_high']:.3f})"
    assert Image.open(io.BytesIO(audit.figures["flow"]._repr_png_())).format == "PNG"


def test_summary_names_better_model_and_auc_difference():
    table = simulate_cohort(np.random.default_rng(0), 100, 300)
    table = table.assign(twin=table["a"] + np.sin(table.index) / 10, noise=np.sin(table.index))
    audit = run_audit(table, score=["noise", "a"], resamples=200)
    (pair,) = audit.tables["comparisons"].itertuples()
    expected_text = f"{pair.difference:.3f} ({pair.difference_ci_low:.3f} to {pair.difference_ci_high:.3f})"
    for result in (audit, run_audit(table, score=["a", "noise"], resamples=200)):
        assert f"a was better than noise: its AUC was higher by {expected_text}, p < 0.0001." in result.summary
    assert "was not clearly better than" in run_audit(table, score=["a", "twin"], resamples=200).summary


def test_report_has_no_horizontal_overflow_at_phone_width(written_audit):
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=find_program("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.goto((written_audit[0] / "report.html").as_uri())
        overflow_count_script = (
            "[...document.querySelectorAll('html, .scroll')].filter(e => e.scrollWidth > e.clientWidth).length"
        )
        assert page.locator("table").count() > 12
        assert page.evaluate(overflow_count_script) == 0


def test_output_contains_no_name_or_birth_date(written_audit):
    for path in written_audit[0].rglob("*.*"):
        assert b"Phantomsdottir" not in path.read_bytes() and b"1961-02" not in path.read_bytes()


def test_is_personal_detects_identifying_column_names():
    personal = "DOB, D.O.B., Date of Birth, PatientBirthDate, birth_year, Surname, first_name, Patient's Name, NHS No"
    assert all(map(is_personal_column, [*personal.split(", "), "postcode", "Geburtsdatum", "MRN", "e-mail"]))
    assert not any(map(is_personal_column, ["clinic_name", "reader name", "age at first birth", "unit", "mobile_unit"]))


def test_audit_rejects_exclusion_rule_on_personal_column():
    table = simulate_cohort(np.random.default_rng(0), 20, 30).assign(Surname="Phantom")
    with pytest.raises(DicomAiError, match="shown in the report"):
        run_audit(table, score="a", exclude="surname=Phantom")


def test_report_names_score_when_file_name_is_not_utf_8(tmp_path):
    paths = [
        shutil.copy(FORMAT_1_DIRECTORY / "scores.csv", tmp_path / os.fsdecode(name))
        for name in (b"caf\xe9.csv", b"b.csv")
    ]
    assert "caf\ufffd:score had an AUC" in run_audit(paths, resamples=100).render_files()["report.html"].decode()


@pytest.mark.parametrize(
    "options", [{"by": "DOB"}, {"compare": "all vs dob=1961-02-03"}, {"bands": "DOB=1"}, {"by": "geb"}, {"by": "who"}]
)
def test_audit_rejects_subgroups_that_identify_patients(options):
    """A registry lists only the cancers, so it has few distinct names relative to the cohort's size."""
    table = simulate_cohort(np.random.default_rng(0), 20, 300)
    table["who"] = ("Phantom " + table["patient"].astype(str)).where(table["cancer"])
    table["DOB"] = table["geb"] = np.where(table["cancer"], "03.02.1961", "04.02.1961")
    with pytest.raises(DicomAiError, match="identif") as error_info:
        run_audit(table, score="a", **options)
    assert "1961" not in str(error_info.value) and "Phantom" not in str(error_info.value)


def test_write_replaces_only_audit_files_when_record_has_no_file_list(tmp_path):
    directory = Path(shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "audit"))
    (directory / "readers.csv").write_text("of the earlier audit")
    (directory / "summary.txt").write_text("the user's")
    audit = run_audit(directory / "scores.csv", resamples=100)
    with pytest.raises(DicomAiError, match=r"would overwrite .*summary\.txt"):
        audit.write(directory)
    (directory / "summary.txt").rename(directory / "notes.txt")
    audit.write(directory)
    listed = json.loads((directory / "audit.json").read_text())["files"]
    present = {path.relative_to(directory).as_posix() for path in directory.rglob("*.*")}
    assert present == {*listed, "audit.json", "notes.txt", "scores.csv"}
    assert "readers.csv" not in present


def test_replace_audit_keeps_previous_files_when_disk_is_full(tmp_path, monkeypatch):
    record = json.dumps({"flow": {}, "files": ["a.csv", "b.csv"]}).encode()
    replace_audit(tmp_path, {"audit.json": record, "a.csv": b"old", "b.csv": b"old"}, [])
    real_open = os.open

    def open_on_full_disk(name, *arguments):
        return real_open("/dev/full", os.O_WRONLY) if "b.csv" in str(name) else real_open(name, *arguments)

    monkeypatch.setattr(os, "open", open_on_full_disk)
    with pytest.raises(OSError, match=r"No space left.*b\.csv"):
        replace_audit(tmp_path, {"audit.json": record, "a.csv": b"new", "b.csv": b"new"}, [])
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*.csv*")} == {"a.csv": b"old", "b.csv": b"old"}
